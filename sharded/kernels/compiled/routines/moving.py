"""The variance of every window down the rows of a matrix, in a time that does not depend on the windows' width.

The rows are cut into stretches of that width. Each window is then the end of one stretch and the start of the next.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from sharded.kernels.compiled.folds import lane_fold
from sharded.kernels.compiled.ir import BOOL, BYTE, FLOAT64, Lanes, is_representable, where
from sharded.kernels.compiled.routines.routine import can_compile, routine
from sharded.kernels.monoids import Variance

_LANES = 8


def can_move(monoid: Variance) -> bool:
    return is_representable(monoid.operand_dtype) and is_representable(monoid.dtype) and can_compile()


def moving_variance(monoid: Variance, width: int, x: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    x = np.ascontiguousarray(x, monoid.operand_dtype)
    mask = np.ones(x.shape, bool) if mask is None else np.ascontiguousarray(np.broadcast_to(mask, x.shape), bool)
    count, columns = len(x) - width + 1, x.shape[1]
    lanes = _LANES if columns >= _LANES else 1
    out, ends = np.empty((count, columns), monoid.dtype), np.empty((width, len(monoid.state_dtypes), lanes))
    addresses = (each.ctypes.data for each in (x, mask, out, ends))
    _compiled(monoid, lanes)(*addresses, count, columns, width, -(-count // width), -(-columns // lanes))
    return out


@functools.cache
def _compiled(monoid: Variance, lanes: int) -> Callable[..., None]:
    dtype, parts, vector = monoid.operand_dtype, range(len(monoid.state_dtypes)), lanes * FLOAT64.itemsize
    fold = lane_fold(monoid, [dtype, BOOL])

    def least(a: Lanes, b: Lanes) -> Lanes:
        return where(a < b, a, b)

    def emit(x: Lanes, mask: Lanes, out: Lanes, ends: Lanes, *sizes: Lanes) -> None:
        assert fold is not None
        code, (count, columns, width, stretches, groups) = x.code, sizes

        def stretch(first: Lanes, column: Lanes) -> list[Lanes]:
            def added(strip: Sequence[Lanes], row: Lanes) -> Sequence[Lanes]:
                at = row * columns + column
                counted = (mask + at).load(BYTE, lanes).differs(0)
                return fold.step(strip, [(x + at * dtype.itemsize).load(dtype, lanes), counted], row)

            def backwards(step: Lanes, strip: Sequence[Lanes]) -> Sequence[Lanes]:
                strip = added(strip, first + (row := width - 1 - step))
                for part, value in zip(parts, fold.close(strip, step, ())):
                    (ends + (row * len(parts) + part) * vector).store(value)
                return strip

            def forwards(row: Lanes, strip: Sequence[Lanes]) -> Sequence[Lanes]:
                end = [(ends + (row * len(parts) + part) * vector).load(FLOAT64, lanes) for part in parts]
                counted, _, squares = fold.merge(end, fold.close(strip, row, ()))
                freedom = counted - monoid.ddof
                variance = (squares / where(freedom > 0, freedom, 0)).astype(monoid.dtype)
                (out + ((first + row) * columns + column) * monoid.dtype.itemsize).store(variance)
                return added(strip, least(first + row, count - 2) + width)  # no window has the row after the last

            code.loop(width, fold.begin(code, lanes), backwards)
            code.loop(least(width, count - first), fold.begin(code, lanes), forwards)
            return []

        def across(number: Lanes, _: Sequence[Lanes]) -> list[Lanes]:
            return code.loop(groups, [], lambda at, _: stretch(number * width, least(at * lanes, columns - lanes)))

        code.loop(stretches, [], across)

    return routine(9, emit)
