"""einops takes sharded arrays, and JAX's arrays mix with them."""

import operator

import numpy as np
import pytest

import sharded as sh
from tests.harness import counted

X = np.arange(24, dtype="f4").reshape(4, 6)


def test_einops(put):
    einops = pytest.importorskip("einops")
    for call in [
        lambda x: einops.rearrange(x, "b (h k) -> h b k", h=2),
        lambda x: einops.rearrange([x, x + 1], "n b k -> b (n k)"),
        lambda x: einops.reduce(x, "b (h k) -> h", "mean", h=2),
        lambda x: einops.reduce(x > 9, "b k -> b 1", "any"),
        lambda x: einops.repeat(x, "b k -> (b 2) k n", n=3),
        lambda x: einops.einsum(x, x, "rows k, columns k -> rows columns"),
        lambda x: einops.unpack(*einops.pack([x, x[:, 0]], "b *"), "b *")[1],
    ]:
        results = []
        assert counted(lambda: results.append(call(put(X) + 0))).bytes_to_driver == 0  # noqa: B023
        assert type(results[0]) is sh.Array
        np.testing.assert_array_equal(einops.asnumpy(results[0]), call(X), strict=True)
    assert sh.grad(lambda x: einops.repeat(x, "b k -> b k 3").sum())(put(X)).min() == 3


def test_a_jax_array_is_taken_as_numpys_is(put):
    jnp = pytest.importorskip("jax.numpy")
    square, index = X[:, :4], np.array([2, 0, 2], "i4")
    operators = [operator.add, operator.sub, operator.mul, operator.matmul, operator.lt, operator.eq, operator.ne]
    for call in [
        *(lambda x, of, f=f: f(x, of(square.T)) for f in [*operators, operator.iadd]),
        *(lambda x, of, f=f: f(of(square.T), x) for f in operators),
        lambda x, of: x[of(index), of(index[0])],
        lambda x, of: x.at[of(square > 5)].set(of(X[0, 1])),
        lambda x, of: sh.concatenate([of(square), x]),
        lambda x, of: sh.device_put(of(square), x.sharding),
        lambda x, of: sh.jit(operator.add, replay=True)(of(square), x),
    ]:
        result = call(put(square), jnp.asarray)
        assert type(result) is sh.Array
        np.testing.assert_array_equal(np.asarray(result), np.asarray(call(put(square), np.asarray)), strict=True)
    x = put(square) + 1
    assert counted(lambda: sh.compute(jnp.ones(4) @ x, x == jnp.ones(4))).bytes_to_driver == 0
