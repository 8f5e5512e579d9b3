"""The in-memory workloads: each is written once, for any NumPy-like namespace `xp`."""

from collections.abc import Callable
from typing import NamedTuple

FIELD = (4096, 8192)  # 256 MiB of float64
SQUARE = (5792, 5792)
TALL = (1 << 20, 32)


class Workload(NamedTuple):
    shapes: list
    function: Callable
    steps: int = 1
    """With several, the result replaces the last input and is waited for, as in a loop that tests for convergence."""
    flops: Callable | None = None
    """Of one step, from the input shapes, for a workload that arithmetic rather than memory should bound."""


def jacobi(xp, u):
    return (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) * 0.25


def logistic_step(xp, x, y, w):
    p = 1 / (1 + xp.exp(-(x @ w)))
    return w - x.T @ (p - y) / x.shape[0]


def kmeans_step(xp, x, centres):
    distance = (centres * centres).sum(axis=1) - 2 * (x @ centres.T)
    member = (distance.argmin(axis=1)[:, None] == xp.arange(centres.shape[0])).astype(x.dtype)
    return member.T @ x / xp.maximum(member.sum(axis=0), 1)[:, None]


WORKLOADS = {
    "sum": Workload([FIELD], lambda xp, a: a.sum()),
    "std_axis0": Workload([FIELD], lambda xp, a: a.std(axis=0)),
    "argmax_axis0": Workload([FIELD], lambda xp, a: a.argmax(axis=0)),
    "chain_sum": Workload([FIELD] * 3, lambda xp, a, b, c: ((a * b + c) ** 2 - a).sum()),
    "exp_log_mean": Workload([FIELD] * 2, lambda xp, a, b: (xp.exp(-a * a) * xp.log(b + 1)).mean(axis=1)),
    "four_stats": Workload([FIELD], lambda xp, a: xp.stack([a.mean(), a.std(), a.min(), a.max()])),
    "zscore": Workload([FIELD], lambda xp, a: (a - a.mean(axis=0)) / a.std(axis=0)),
    "cumsum_axis0": Workload([FIELD], lambda xp, a: xp.cumsum(a, axis=0)),
    "mask_mean": Workload([FIELD], lambda xp, a: a[a > 0.5].mean()),
    "add_transpose": Workload([SQUARE], lambda xp, a: a + a.T),
    "matmul": Workload([(3072, 3072)] * 2, lambda xp, a, b: a @ b, flops=lambda a, b: 2 * a[0] * a[1] * b[1]),
    "sort": Workload([(1 << 23,)], lambda xp, a: xp.sort(a)),
    "stencil": Workload([(4096, 4096)], jacobi, 10),
    "logistic": Workload([TALL, TALL[:1], TALL[1:]], logistic_step, 10),
    "kmeans": Workload([TALL, (16, TALL[1])], kmeans_step, 5),
    "small_steps": Workload([(1 << 18,)], lambda xp, a: a - 0.5 * a.mean(), 100),
}


def scaled(shapes, factor):
    """Shapes with about `factor` times the elements: square ones grow along both axes, and small ones stay."""

    def grow(shape):
        if len(shape) == 2 and shape[0] == shape[1]:
            return (round(shape[0] * factor**0.5),) * 2
        return (round(shape[0] * factor), *shape[1:]) if shape[0] > 1024 else shape

    return [grow(shape) for shape in shapes]
