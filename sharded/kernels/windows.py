"""Kernels over neighbouring elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sharded.kernels.compiled.routines.moving import can_move, moving_variance
from sharded.kernels.compiled.routines.sliding_dot import can_slide, is_worth_compiling, sliding_dot
from sharded.kernels.dtypes import working_dtype
from sharded.kernels.libraries.resources import BLAS_THREADS, empty
from sharded.kernels.monoids import Monoid, State, UfuncMonoid, Variance
from sharded.kernels.tiles import tile_size
from sharded.sharding.box import Shape, as_slices, blocks, fit_block, whole

_OVERHANGS = 1024
"""How many overhanging windows share the zeros that they are padded with."""
_WINDOWS_IN_A_TILE = 4
"""Along an axis that slides, so that most of a tile is not halo."""
_VARIANCE_COST = 16


@dataclass(frozen=True)
class Windows:
    """Every window of a block, along new last axes, without a copy."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    def __call__(self, block: np.ndarray) -> np.ndarray:
        return sliding_window_view(block, self.shape, self.axes)


@dataclass(frozen=True)
class Moving:
    """A ufunc's reduction over each window, in the order of its elements, or the variance along one axis."""

    monoid: Monoid
    window: Shape
    axes: tuple[int, ...]

    @staticmethod
    def cost(monoid: Monoid, window: Shape) -> int:
        """For each element, in additions."""
        merges = sum(width.bit_length() + width.bit_count() - 2 for width in window)
        return _VARIANCE_COST if isinstance(monoid, Variance) else merges

    @staticmethod
    def fits(monoid: Monoid, window: Shape, nbytes: int) -> bool:
        """Whether the smallest tile does. Larger ones take no more than their block."""
        return math.prod((1 + _WINDOWS_IN_A_TILE) * width for width in window) * _tile_bytes(monoid) <= nbytes

    @property
    def _dtype(self) -> np.dtype:
        """Sums are pairwise, so only narrow floats need more."""
        return working_dtype(self.monoid.dtype)

    def __call__(self, *operands: np.ndarray) -> np.ndarray:
        x, halo = operands[0], [0] * operands[0].ndim
        for width, axis in zip(self.window, self.axes):
            halo[axis] += width - 1
        out = empty(tuple(length - extra for length, extra in zip(x.shape, halo)), self.monoid.dtype)
        grain = tuple(1 + _WINDOWS_IN_A_TILE * extra for extra in halo)
        order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
        size = min(tile_size(2 * x.itemsize), out.nbytes // _tile_bytes(self.monoid))
        for box in blocks(whole(out.shape), fit_block(out.shape, size, grain, order), order):
            around = tuple(slice(span.start, span.stop + extra) for span, extra in zip(box, halo))
            out[as_slices(box)] = self._of_tile(*(each[around] for each in operands))
        return out

    def _of_tile(self, *operands: np.ndarray) -> np.ndarray:
        monoid = self.monoid
        if isinstance(monoid, UfuncMonoid):
            state: State = (operands[0].astype(self._dtype, copy=False),)
            for width, axis in zip(self.window, self.axes):
                state = _by_doubling(lambda a, b: (monoid.ufunc(a[0], b[0]),), state, width, axis)
            return state[0]
        (width,), (axis,) = self.window, self.axes
        if isinstance(monoid, Variance) and can_move(monoid):
            rows = [np.moveaxis(each, axis, 0) for each in operands]
            result = moving_variance(monoid, width, *(each.reshape(len(each), -1) for each in rows))
            return np.moveaxis(result.reshape(-1, *rows[0].shape[1:]), 0, axis)
        state = monoid.lift([each[..., None] for each in operands], (operands[0].ndim,), (), ())
        return monoid.finish(_by_doubling(functools.partial(_merged_copy, monoid), state, width, axis))


def _tile_bytes(monoid: Monoid) -> int:
    """For each element: the states of a total, of some spans, and of the next of each."""
    return 4 * monoid.state_itemsize


def _merged_copy(monoid: Monoid, a: State, b: State) -> State:
    return monoid.merge(tuple(map(np.array, a)), b)


def _by_doubling(merge: Callable[[State, State], State], state: State, width: int, axis: int) -> State:
    """Joins a window from spans whose lengths are powers of two, so its bits do not depend on where a block starts."""

    def part(start: int, length: int) -> State:
        return tuple(each[*[slice(None)] * axis, start : start + length] for each in state)

    length, span = state[0].shape[axis], 1
    total: State = ()
    while True:
        if width & span:
            own = part(width % span, length - width + 1)
            total = merge(total, own) if total else own
        if 2 * span > width:
            return total
        state = merge(part(0, length - 2 * span + 1), part(span, length - 2 * span + 1))
        span *= 2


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
