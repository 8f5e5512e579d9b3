"""A user's program. `.ci/types` checks it with mypy against the installed wheel, and the tests run it."""

from typing import NamedTuple, assert_type

import numpy as np

import sharded as sh
from sharded import Array

Pair = tuple[Array, Array]
Arrays = tuple[Array, ...]


class State(NamedTuple):
    weights: Array
    bias: Array


def members(x: Array) -> None:
    assert_type(x.sum(), Array)
    assert_type(x.std(axis=0, ddof=1, keepdims=True), Array)
    assert_type(x[0], Array)
    assert_type(x.T, Array)
    assert_type(x.reshape(-1, 1).astype(np.float32).copy(), Array)
    assert_type(x.at[0].set(1), Array)
    assert_type(x.flat[0], Array)
    assert_type(x.nonzero(), Arrays)
    assert_type(x.shape, tuple[int, ...])
    assert_type(x.flags.writeable, bool)
    assert_type(list(x), list[Array])
    assert_type(x.addressable_shards[0].data, Array)
    assert_type(x.sharding.spec, sh.PartitionSpec)


def operators(x: Array) -> None:
    assert_type(x + 1, Array)
    assert_type(2.0**x, Array)
    assert_type(x @ x, Array)
    assert_type(x * np.ones(4), Array)
    assert_type(~(x > 0) | (x == 1), Array)
    assert_type(abs(-x), Array)
    assert_type(divmod(x, 2), Pair)
    assert_type(float(x.max()), float)
    assert_type(max(x.sum(), x.mean()), Array)
    y = x.copy()
    y += 1
    y[y > 2] = 0
    y.real = 1
    assert_type(y, Array)


def functions(x: Array) -> None:
    assert_type(sh.exp(x), Array)
    assert_type(sh.add(x, 1, dtype=sh.float32), Array)
    assert_type(sh.add.reduce(x), Array)
    assert_type(sh.multiply.outer(x, x), Array)
    assert_type(sh.modf(x), Pair)
    assert_type(sh.where(x > 0, x, 0), Array)
    assert_type(sh.where(x > 0), Arrays)
    assert_type(sh.unique(x), Array)
    assert_type(sh.unique(x, return_counts=True), Arrays)
    assert_type(sh.linspace(0, 1, 5), Array)
    assert_type(sh.linspace(0, 1, retstep=True), Pair)
    assert_type(sh.atleast_2d(x), Array)
    assert_type(sh.r_[x, x], Array)
    assert_type(sh.linalg.svd(x).S, Array)
    assert_type(sh.linalg.svd(x, compute_uv=False), Array)
    assert_type(sh.linalg.qr(x).Q, Array)
    assert_type(sh.linalg.qr(x, "r"), Array)
    assert_type(sh.fft.rfft(x), Array)
    assert_type(sh.special.logsumexp(x, axis=0), Array)
    assert_type(sh.special.xlogy(x, sh.special.erf(x)), Array)
    assert_type(sh.float32(1), np.float32)
    assert_type(sh.pi, float)
    assert_type(sh.nn.softmax(x), Array)
    assert_type(sh.random.default_rng(0).normal(size=3), Array)
    assert_type(sh.sparse.from_dense(x).T.indptr, Array)
    assert_type(sh.quantile(x, 0.5, method="lower"), Array)
    assert_type(sh.add.at(x, 0, 1, inplace=False), Array)
    assert_type(sh.explain(x, cluster=sh.ClusterModel(1, 3, "1GB")).bytes_moved, int)


def out_sharding(x: Array) -> None:
    whole = sh.NamedSharding(x.sharding.mesh, sh.P())
    assert_type(sh.zeros(4, out_sharding=whole), Array)
    assert_type(sh.matmul(x, x, out_sharding=whole), Array)
    assert_type(x.reshape(16, out_sharding=whole), Array)
    assert_type(x.at[0].get(out_sharding=whole), Array)


def trees(x: Array, host: np.ndarray) -> None:
    assert_type(sh.device_put(x), Array)
    assert_type(sh.device_put(host), Array)
    assert_type(sh.device_put({"w": np.ones(3)}), dict[str, Array])
    assert_type(sh.device_put(State(x, x)), State)
    assert_type(sh.reshard([x, x], sh.P()), list[Array])
    assert_type(sh.block_until_ready({"w": [x]}), dict[str, list[Array]])
    assert_type(sh.compute(x, x + 1), Pair)
    assert_type(sh.stop_gradient((x, x)), Pair)
    assert_type(sh.device_get(x), np.ndarray)
    assert_type(sh.device_get({"w": x}), dict[str, np.ndarray])
    with sh.scope() as scope:
        assert_type(scope.keep(x + 1), Array)


def transforms(x: Array) -> None:
    def loss(state: State, scale: float = 1) -> Array:
        return (state.weights * state.bias).sum() * scale

    def double(row: Array) -> Array:
        return 2 * row

    assert_type(sh.grad(lambda w: (w**2).sum())(x), Array)
    assert_type(sh.grad(loss)(State(x, x), 2), State)
    assert_type(sh.value_and_grad(loss)(State(x, x)), tuple[Array, State])
    assert_type(sh.jit(loss)(State(x, x), scale=2), Array)
    assert_type(sh.jit(static_argnums=1)(loss)(State(x, x)), Array)
    assert_type(sh.vmap(double)(x), Array)
    assert_type(sh.jvp(double, [x], [x]), Pair)
    assert_type(sh.shard_map(double, x.sharding.mesh, sh.P(), sh.P())(x), Array)
    x.requires_grad = True
    x.sum().backward()
    assert_type(x - 0.1 * x.grad, Array)


def mistakes(x: Array) -> None:
    """mypy reports an `ignore` that hides no error."""
    x.summ()  # type: ignore[attr-defined]
    print(x.shpe)  # type: ignore[attr-defined]
    x.sum(axsi=0)  # type: ignore[call-arg]
    x.sum(out_sharding=None)  # type: ignore[call-arg]
    sh.expp(x)  # type: ignore[attr-defined]
    sh.quantile(x, 0.5, metod="lower")  # type: ignore[call-arg]
    sh.add(x)  # type: ignore[call-arg]
    sh.linalg.svd(x, compute_vu=False)  # type: ignore[call-overload]
