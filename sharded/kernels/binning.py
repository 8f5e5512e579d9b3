"""Combining a block's elements into numbered bins. Index `length`, one past the last bin, discards an element."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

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
        rest = values.shape[index.ndim :]
        width = math.prod(rest)
        totals = np.full((self.length + 1) * width, neutral(self.ufunc, values.dtype))
        if width > 1:  # `at` is many times faster on flat arrays
            index = index[..., None] * width + np.arange(width)
        self.ufunc.at(totals, index.ravel(), values.ravel())
        return totals.reshape(-1, *rest)[:-1]
