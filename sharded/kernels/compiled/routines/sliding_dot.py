"""The dot product of weights with each window of a vector, for many windows at once. NumPy makes a call for each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from sharded.kernels.compiled.ir import SCALAR, Lanes, fma, is_representable
from sharded.kernels.compiled.routines.routine import can_compile, routine
from sharded.kernels.libraries import resources

_VECTORS, _VECTOR_BYTES = 6, 64
"""The results that are summed in registers: twelve of the sixteen that AVX2 has."""
_ROUND = 128
"""So many products are summed before they join the total, which keeps the error of a long sum small."""
_FEWEST_PRODUCTS = 1 << 19


def is_worth_compiling(count: int, width: int, itemsize: int) -> bool:
    """For this many windows of this width."""
    return count * itemsize >= _VECTORS * _VECTOR_BYTES and count * width >= _FEWEST_PRODUCTS


def can_slide(x: np.ndarray, weights: np.ndarray) -> bool:
    return x.dtype == weights.dtype and x.dtype.kind != "b" and is_representable(x.dtype) and can_compile()


def sliding_dot(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    tile, count = _VECTORS * _VECTOR_BYTES, len(x) - len(weights) + 1
    if (missing := tile // x.itemsize - count) > 0:
        return sliding_dot(np.concatenate([x, np.zeros(missing, x.dtype)]), weights)[:count].copy()
    x, weights = np.ascontiguousarray(x), np.ascontiguousarray(weights)
    out, (rounds, first) = resources.empty((count,), x.dtype), divmod(len(weights) - 1, _ROUND)
    for start, tiles in (0, out.nbytes // tile), (out.nbytes - tile, 1):  # the last tile overlaps the one before
        addresses = x.ctypes.data + start, weights.ctypes.data, out.ctypes.data + start
        _compiled(x.dtype)(*addresses, tiles, rounds + 1, first + 1)
    return out


@functools.cache
def _compiled(dtype: np.dtype) -> Callable[..., None]:
    lanes, size = _VECTOR_BYTES // dtype.itemsize, dtype.itemsize
    add_product = fma if dtype.kind == "f" else lambda x, y, total: x * y + total

    def emit(x: Lanes, weights: Lanes, out: Lanes, tiles: Lanes, rounds: Lanes, first: Lanes) -> None:
        code = x.code
        zeros = [code.constant(0, dtype, lanes)] * _VECTORS

        def tile(number: Lanes, _: Sequence[Lanes]) -> list[Lanes]:
            start = number * (_VECTORS * _VECTOR_BYTES)
            windows = x + start

            def step(_: Lanes, carried: Sequence[Lanes]) -> list[Lanes]:
                at, *sums = carried
                weight, window = (weights + at).load(dtype, SCALAR).splat(lanes), windows + at
                vectors = [(window + own * _VECTOR_BYTES).load(dtype, lanes) for own in range(_VECTORS)]
                return [at + size, *(add_product(vector, weight, total) for vector, total in zip(vectors, sums))]

            def one_round(_: Lanes, carried: Sequence[Lanes]) -> list[Lanes]:
                at, length, *totals = carried
                at, *sums = code.loop(length, [at, *zeros], step)
                return [at, length.like(_ROUND), *map(Lanes.__add__, totals, sums)]

            for own, total in enumerate(code.loop(rounds, [first.like(0), first, *zeros], one_round)[2:]):
                (out + start + own * _VECTOR_BYTES).store(total)
            return []

        code.loop(tiles, [], tile)

    return routine(6, emit)
