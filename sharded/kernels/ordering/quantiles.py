"""Quantiles of sorted fibers, with NumPy's arithmetic step for step, and the kernel that sorts short fibers.

A fiber is the elements along some axes, at one index of the others.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.kernels.dtypes import FLOAT32, is_ml_float, kind_of, working_dtype
from sharded.kernels.ordering.sorting import WORTH_SELECTING, as_rows, fiber_tiles

MEDIAN = "median"
"""As a method: the mean of the middle two, which rounds differently from interpolating between them."""

_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
"""Hyndman and Fan's alpha and beta."""

_DISCRETE: dict[str, Callable[[Any, Any], Any]] = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
}
"""The rank that each method without interpolation takes."""

_TEMPORARY_BYTES = 96
"""What interpolation holds for each result: ranks, weights and values."""


def _fractional_rank(method: str, n: Any, q: Any) -> Any:
    if method == "linear":
        return (n - 1) * q
    if method == "midpoint":
        return 0.5 * (np.floor((n - 1) * q) + np.ceil((n - 1) * q))
    if method == "averaged_inverted_cdf":
        return n * q - 1
    alpha, beta = _PLOTTING_POSITIONS[method]
    return n * q + (alpha + q * (1 - alpha - beta)) - 1


@dataclass(frozen=True)
class QuantileRule:
    """Written in NumPy's functions, so that it serves for a tile and for a whole sharded array alike."""

    method: str
    skips_nan: bool
    weak: bool
    """Whether `q` was a Python number, which takes the precision of floating-point data."""
    dtype: np.dtype

    def __call__(self, take: Callable[[Any], Any], count: Any, q: Any) -> Any:
        """`take(ranks)` reads the sorted fibers. `count` is their length, or a column of the lengths without NaN."""

        def at(rank: Any) -> Any:
            found = take(np.maximum(np.minimum(np.atleast_1d(rank).astype(np.intp), count - 1), 0))
            return found.astype(FLOAT32) if is_ml_float(found.dtype) else found

        result = self._median(at, count) if self.method == MEDIAN else self._quantiles(at, count, q)
        result = result.astype(self.dtype, copy=False)
        if self.skips_nan or kind_of((last := at(count - 1)).dtype) not in "fcmM":
            return result
        return np.where(np.isnan(last), last.astype(self.dtype, copy=False), result)

    def first_ranks(self, count: int, q: np.ndarray) -> np.ndarray:
        """Each quantile depends on this rank and the next alone."""
        if self.method == MEDIAN:
            ranks = np.array([(count - 1) // 2])
        elif self.method in _DISCRETE:
            ranks = _DISCRETE[self.method](count, q)
        else:
            ranks = np.floor(_fractional_rank(self.method, count, q))
        return np.maximum(np.minimum(ranks.astype(np.intp), count - 2), 0)

    def _median(self, at: Callable[[Any], Any], count: Any) -> Any:
        wide = working_dtype(self.dtype)
        below, above = at((count - 1) // 2).astype(wide, copy=False), at(count // 2).astype(wide, copy=False)
        return np.where(count % 2 == 1, below, (below + above) / 2)

    def _quantiles(self, at: Callable[[Any], Any], count: Any, q: Any) -> Any:
        n = count if isinstance(count, int) else count.astype(q.dtype)
        if self.method in _DISCRETE:
            return at(_DISCRETE[self.method](n, q))
        rank = _fractional_rank(self.method, n, q)
        floor = np.floor(rank)
        share = rank - floor
        if self.method == "averaged_inverted_cdf":
            share = np.where(share == 0, 0.5, 1.0).astype(q.dtype)
        below, above = at(floor), at(floor + 1)
        precision = below.dtype if self.weak and below.dtype.kind == "f" else q.dtype
        gap = above - below
        return np.where(
            share >= 0.5, above - gap * (1 - share).astype(precision), below + gap * share.astype(precision)
        )


@dataclass(frozen=True)
class FiberQuantiles:
    """Takes a block whose last `fiber_axes` axes are whole, and the 1-d `q`, which comes first in the result."""

    rule: QuantileRule
    fiber_axes: int

    __name__ = "quantile"

    def workspace(self, fiber_bytes: int, quantiles: int) -> int:
        """A tile, its transpose and its marks of NaN, and the temporaries for its results."""
        return 3 + math.ceil(_TEMPORARY_BYTES * quantiles / max(fiber_bytes, quantiles * self.rule.dtype.itemsize))

    def __call__(self, x: np.ndarray, q: np.ndarray) -> np.ndarray:
        kept = x.shape[: x.ndim - self.fiber_axes]
        out = np.empty((len(q), *kept), self.rule.dtype)
        for index in fiber_tiles(x, self.fiber_axes):
            tile, target = as_rows(x[(*index, ...)], self.fiber_axes), out[(slice(None), *index)]
            self._order(tile, q)
            target[...] = self.of_sorted(tile, q).T.reshape(target.shape)
        return out

    def of_sorted(self, tile: np.ndarray, q: np.ndarray) -> np.ndarray:
        """A row of quantiles for each row."""
        with np.errstate(all="ignore"):
            return self.rule(functools.partial(_take, tile), self._count(tile), q)

    def _order(self, tile: np.ndarray, q: np.ndarray) -> None:
        """Puts the ranks that the rule reads in place. NumPy has SIMD for a sort and for one rank, not for several."""
        length = tile.shape[1]
        if is_ml_float(tile.dtype):
            self._order(wide := tile.astype(FLOAT32), q)
            tile[...] = wide
            return
        if len(q) > 1 or length < WORTH_SELECTING or tile.dtype.kind not in "iuf" or np.isnan(tile.max()):
            tile.sort()
            return
        rank = self.rule.first_ranks(length, q)[0] + 1
        tile.partition(rank)
        tile[:, rank - 1] = tile[:, :rank].max(axis=1)

    def _count(self, tile: np.ndarray) -> Any:
        if self.rule.skips_nan and np.isnan(tile[:, -1]).any():
            is_nan = np.isnan(tile)
            if not tile.flags.c_contiguous:
                return np.count_nonzero(~is_nan, axis=1)[:, None]
            return np.where(is_nan[:, -1], is_nan.argmax(axis=1), tile.shape[1])[:, None]
        return tile.shape[1]


def _take(tile: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    if ranks.ndim > 1:
        return np.take_along_axis(tile, ranks, axis=1)
    return tile.take(ranks, axis=1) if tile.flags.c_contiguous else tile.T[ranks].T


@dataclass(frozen=True)
class PairStarts:
    """Where the pairs of ranks start that some quantiles of one fiber need, given its count of elements."""

    rule: QuantileRule
    with_last: bool
    """Whether the last is needed too, to see if it is NaN."""

    def __call__(self, count: np.ndarray, q: np.ndarray) -> np.ndarray:
        starts = self.rule.first_ranks(int(count), q)
        return np.append(starts, count - 2) if self.with_last else starts


@dataclass(frozen=True)
class FromPairs:
    """The quantiles, from the elements at those ranks."""

    rule: QuantileRule

    __name__ = "quantile"

    def __call__(self, count: np.ndarray, q: np.ndarray, starts: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        known, places = np.unique(starts[:, None] + np.arange(2), return_index=True)
        with np.errstate(all="ignore"):
            return self.rule(lambda ranks: pairs[places.take(known.searchsorted(ranks), mode="clip")], int(count), q)
