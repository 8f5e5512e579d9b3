import numpy as np
import pytest

import sharded as sh
from sharded import P
from tests.harness import assert_same, integers, normal, use


@pytest.fixture(autouse=True)
def mesh():
    use(4)
    with sh.set_mesh(sh.make_mesh((4,), ("i",))):
        yield


@pytest.mark.parametrize("dtype", ["u1", "?", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize(
    ("shape", "spec", "axis", "k"),
    [
        ((50,), P("i"), 0, 3),
        ((3, 41), P(None, "i"), -1, 4),
        ((40, 3), P("i"), 0, 2),
        ((5, 6), P("i"), 1, 6),
        ((3, 9), P(None, "i"), 1, 0),
    ],
)
def test_ties_go_to_the_first(dtype, shape, spec, axis, k):
    x = abs(integers(*shape, high=9)).astype(dtype)
    order = np.argsort(-x.astype(float), axis, stable=True).take(range(k), axis)
    values, indices = sh.top_k(sh.device_put(x, spec), k, axis=axis)
    assert_same(indices, order.astype("i4"))
    assert values.dtype == dtype and values.tolist() == np.take_along_axis(x, order, axis).tolist()


def test_nan_is_largest_and_padding_never_wins():
    x = np.full((2, 21), -np.inf)
    x[0, 20] = np.nan
    assert sh.top_k(sh.device_put(x, P(None, "i")), 2)[1].tolist() == [[20, 0], [0, 1]]


def test_only_the_winners_move():
    value = normal(8, 80_000)
    (x,) = sh.compute(sh.device_put(value, P(None, "i")))
    values, indices = sh.top_k(x, 5)
    gradient = sh.grad(lambda x: sh.top_k(x, 5)[0].sum())(x)
    assert sh.explain(values, indices, gradient).bytes_moved < x.nbytes / 50
    assert sh.explain(sh.top_k(x[0], 5)).bytes_moved < x[0].nbytes / 50
    assert_same(values, np.sort(value)[:, :-6:-1])
    assert_same(gradient, (value >= np.sort(value)[:, -5:-4]).astype(float))
    assert_same(sh.vmap(lambda row: sh.top_k(row, 5)[1])(x), np.asarray(indices))


def test_bad_arguments():
    for k in -1, 4:
        with pytest.raises(ValueError, match="from 0 to the length of the axis, 3"):
            sh.top_k(sh.ones(3), k)
    with pytest.raises(TypeError, match="real numbers"):
        sh.top_k(sh.ones(3, complex), 1)
