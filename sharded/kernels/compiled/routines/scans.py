"""A scan along any axis of a block, in memory order and with the very bits of `ufunc.accumulate`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from sharded.kernels.compiled.arithmetic import OPERATIONS
from sharded.kernels.compiled.ir import Lanes, is_representable
from sharded.kernels.compiled.routines.routine import can_compile, routine
from sharded.kernels.elementwise import LATEST

_SCANNED = (np.add, np.multiply, np.maximum, np.minimum, LATEST)
_VECTOR_BYTES = 64
_ROWS = 64
"""A scan that is wider than a vector goes down this many rows with each, so that they stay in cache for the next."""


def can_scan(ufunc: object, x: np.ndarray, out: np.ndarray) -> bool:
    plain = x.dtype == out.dtype and x.shape == out.shape and x.flags.c_contiguous and out.flags.c_contiguous
    is_known = x.dtype.kind != "b" and is_representable(x.dtype) and any(ufunc is own for own in _SCANNED)
    return plain and is_known and can_compile()


def continue_scan(ufunc: np.ufunc, x: np.ndarray, axis: int, out: np.ndarray) -> None:
    """Fills `out`, which has its first element along the axis already."""
    length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    lanes = _VECTOR_BYTES // x.itemsize
    scan = _compiled(ufunc.__name__, x.dtype, lanes * (inner >= lanes), inner % lanes)
    row = inner * x.itemsize
    height = _ROWS if inner > lanes else length
    bands, rest = divmod(length - 1, height)
    for start, count, rows in (1, bands, height), (length - rest, 1, rest):
        if count and rows:
            addresses = x.ctypes.data + start * row, out.ctypes.data + start * row
            scan(*addresses, row, length * row, math.prod(x.shape[:axis]), count, rows, inner // lanes)


@functools.cache
def _compiled(name: str, dtype: np.dtype, lanes: int, rest: int) -> Callable[..., None]:
    combine = OPERATIONS[name][1]

    def emit(
        x: Lanes, out: Lanes, row: Lanes, slab: Lanes, slabs: Lanes, bands: Lanes, rows: Lanes, vectors: Lanes
    ) -> None:
        code = x.code

        def down(offset: Lanes, width: int) -> list[Lanes]:
            def step(_: Lanes, carried: Sequence[Lanes]) -> list[Lanes]:
                at, total = carried
                total = combine(total, (x + at).load(dtype, width))
                (out + at).store(total)
                return [at + row, total]

            code.loop(rows, [offset, (out + offset - row).load(dtype, width)], step)
            return []

        def across(offset: Lanes) -> list[Lanes]:
            if lanes:
                code.loop(vectors, [], lambda at, _: down(offset + at * _VECTOR_BYTES, lanes))
            return down(offset + vectors * _VECTOR_BYTES, rest) if rest else []

        code.loop(slabs, [], lambda s, _: code.loop(bands, [], lambda band, _: across(s * slab + band * rows * row)))

    return routine(8, emit)
