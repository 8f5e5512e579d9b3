"""Combining a block's elements into numbered bins. Index `length`, one past the last bin, discards an element."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.kernels.indexing import CombineRows
from sharded.kernels.monoids import neutral


@dataclass(frozen=True)
class BinCounts:
    length: int

    def __call__(self, index: np.ndarray) -> np.ndarray:
        return np.bincount(index.ravel(), minlength=self.length + 1)[:-1]


@dataclass(frozen=True)
class BinTotals:
    """The values have the index's axes, then any others, which the bins have too."""

    ufunc: np.ufunc
    length: int

    def __call__(self, index: np.ndarray, values: np.ndarray) -> np.ndarray:
        rows = values.reshape(index.size, *values.shape[index.ndim :])
        start: Any = neutral(self.ufunc, values.dtype)
        return CombineRows(self.ufunc, self.length + 1, start)(rows, index.ravel())[:-1]
