"""Combining a block's elements into numbered bins. Index `length`, one past the last bin, discards an element."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sharded.kernels.indexing import CombineRows
from sharded.kernels.monoids import neutral


@dataclass(frozen=True)
class BinCounts:
    length: int

    def __call__(self, index: np.ndarray) -> np.ndarray:
        # `np.bincount` would copy a block that is read-only, and then go over it twice.
        return BinTotals(np.add, self.length)(index, np.broadcast_to(np.intp(1), index.shape))


@dataclass(frozen=True)
class BinTotals:
    """The values have the index's axes, then any others, which the bins have too."""

    ufunc: np.ufunc
    length: int

    def __call__(self, index: np.ndarray, values: np.ndarray) -> np.ndarray:
        rows = values.reshape(index.size, *values.shape[index.ndim :])
        totals = CombineRows(self.ufunc, self.length + 1)(rows, index.ravel())[:-1]
        return self.ufunc(totals, neutral(self.ufunc, values.dtype), out=totals)  # an empty sum is 0.0, not -0.0


@dataclass(frozen=True)
class SegmentTotals:
    """What consecutive rows, at the given positions, add to segments that adjoin and begin at ascending `starts`."""

    ufunc: np.ufunc

    def __call__(self, rows: np.ndarray, positions: np.ndarray, starts: np.ndarray) -> np.ndarray:
        totals = np.full((len(starts), *rows.shape[1:]), neutral(self.ufunc, rows.dtype))
        first, last = np.searchsorted(starts, positions[[0, -1]], side="right")
        cuts = np.maximum(starts[first - 1 : last] - positions[0], 0)
        self.ufunc.reduceat(rows, cuts, out=totals[first - 1 : last])
        return totals
