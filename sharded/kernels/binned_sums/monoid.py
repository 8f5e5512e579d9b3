"""The binned sum as a monoid, in its NumPy form."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sharded.kernels.binned_sums import bins
from sharded.kernels.binned_sums.bins import FLOAT64, INT64, LEVEL
from sharded.kernels.monoids import State, UfuncMonoid
from sharded.kernels.program import Fold
from sharded.kernels.tiles import run_in_tiles
from sharded.sharding.box import Box, Shape, whole

_TILE = 1 << 13
"""It stays in cache, and its digits need no carries."""


@dataclass(frozen=True)
class BinnedSum(UfuncMonoid):
    """A sum of floats whose merges are exact. A complex one has the state of its real parts, then of the others."""

    carries: bool
    """Needed beyond `bins.MOST_UNCARRIED` terms. It changes the size of the state, and no result."""

    cost = 16

    @functools.cached_property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        real: list[np.dtype] = [LEVEL, *[INT64] * (self._length - 1)]
        return tuple(real) * (2 if self.dtype.kind == "c" else 1)

    @property
    def _length(self) -> int:
        return 1 + bins.BINS * (1 + self.carries)

    @property
    def exact(self) -> bool:
        return True

    def _real_states(self, state: State) -> list[State]:
        return [state[at : at + self._length] for at in range(0, len(state), self._length)]

    def lift(self, operands: Sequence[np.ndarray], axes: tuple[int, ...], box: Box, shape: Shape) -> State:
        x = np.asarray(operands[0])
        return (
            self._lift_real(x.real, axes) + self._lift_real(x.imag, axes)
            if x.dtype.kind == "c"
            else self._lift_real(x, axes)
        )

    def _lift_real(self, x: np.ndarray, axes: tuple[int, ...]) -> State:
        def of_tile(operands: Sequence[np.ndarray], *_: object) -> list[State]:
            terms = operands[0].astype(FLOAT64, copy=False)
            largest = abs(terms).max(axes, keepdims=True)
            scale = bins.scale_of(level := bins.level_of(largest))
            digits = bins.biased_digits(terms * scale if np.isfinite(largest).all() else bins.scaled(terms, scale))
            count = np.int64(math.prod(terms.shape[axis] for axis in axes))
            totals = [np.asarray(own.sum(axes) - count * bias) for own, bias in zip(digits, bins.BIASES)]
            return [(level.astype(LEVEL).reshape(totals[0].shape), *totals, *map(np.zeros_like, totals * self.carries))]

        fold = Fold(type(self)(np.add, FLOAT64, self.carries), (0,), axes)
        with np.errstate(all="ignore"):
            return run_in_tiles(of_tile, [fold], _TILE, [x], [], whole(x.shape), x.shape)[0]

    def merge(self, a: State, b: State) -> State:
        a = tuple([np.asarray(part, order="C") for part in a])
        for own, other in zip(self._real_states(a), self._real_states(b)):
            self._apply(bins.merged, (*own, *[np.asarray(part, order="C") for part in other]), own)
        return a

    def finish(self, state: State) -> np.ndarray:
        values = []
        for own in self._real_states(state):
            values.append(np.empty(own[0].shape, np.float32 if self.dtype.char in "fF" else FLOAT64))
            self._apply(bins.finished, [np.asarray(part, order="C") for part in own], values[-1:])
        if len(values) == 1:
            return values[0].astype(self.dtype, copy=False)
        result = np.empty(values[0].shape, self.dtype)
        result.real, result.imag = values
        return result

    def _apply(
        self, function: Callable[..., bins.Parts], parts: Sequence[np.ndarray], outs: Sequence[np.ndarray]
    ) -> None:
        """A function of `bins`, on contiguous arrays of one shape."""
        parts, outs = ([x.reshape(-1) for x in arrays] for arrays in (parts, outs))
        with np.errstate(all="ignore"):
            for start in range(0, outs[0].size, _TILE):
                tile = slice(start, start + _TILE)
                for out, result in zip(outs, function(*[part[tile] for part in parts])):
                    out[tile] = result
