"""Kernels over neighbouring elements."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


@dataclass(frozen=True)
class Windows:
    """Every window of a block, along new last axes, without a copy."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    def __call__(self, block: np.ndarray) -> np.ndarray:
        return sliding_window_view(block, self.shape, self.axes)


@dataclass(frozen=True)
class SlidingDot:
    """The dot product of the weights with each window, with no conjugate."""

    def __call__(self, block: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.convolve(block, weights[::-1], "valid")


@dataclass(frozen=True)
class OverhangingDot:
    """As `SlidingDot`, for the windows that overhang the start of a block, by `count` elements down to 1."""

    count: int

    def __call__(self, block: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.convolve(block, weights[::-1])[len(weights) - 1 - self.count : len(weights) - 1]
