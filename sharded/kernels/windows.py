"""Kernels over neighbouring elements."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sharded.kernels.compiled.routines.sliding_dot import can_slide, is_worth_compiling, sliding_dot
from sharded.kernels.libraries.resources import BLAS_THREADS

_OVERHANGS = 1024
"""How many overhanging windows share the zeros that they are padded with."""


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

    compiles: bool
    """Chosen for the whole array, since it changes the last bits."""

    @classmethod
    def for_windows(cls, count: int, width: int, itemsize: int) -> SlidingDot:
        return cls(is_worth_compiling(count, width, itemsize))

    def __call__(self, block: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if self.compiles and can_slide(block, weights):
            return sliding_dot(block, weights)
        with BLAS_THREADS:
            return np.convolve(block, weights[::-1], "valid")


@dataclass(frozen=True)
class OverhangingDot:
    """As `SlidingDot`, for the windows that overhang the start of a block, by `count` elements down to 1."""

    count: int

    def __call__(self, block: np.ndarray, weights: np.ndarray) -> np.ndarray:
        width = len(weights)
        if not np.isfinite(weights).all():  # such a weight times a zero is not zero
            with BLAS_THREADS:
                return np.convolve(block, weights[::-1])[width - 1 - self.count : width - 1]
        out = np.empty(self.count, block.dtype)
        for start in range(0, self.count, _OVERHANGS):
            part = out[start : start + _OVERHANGS]
            least = self.count - start - len(part) + 1
            padded = np.concatenate([np.zeros(len(part) - 1, block.dtype), block[: width - least]])
            part[...] = SlidingDot.for_windows(len(part), width - least, block.itemsize)(padded, weights[least:])
        return out
