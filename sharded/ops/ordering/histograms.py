"""Histograms. The edges are chosen on the driver from a few summaries, and the devices count."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence, Sized
from typing import Any

import numpy as np

from sharded.array import Array, wrap
from sharded.kernels.dtypes import kind_of
from sharded.ops.base import ufuncs
from sharded.ops.base.elementwise import clip, where
from sharded.ops.base.operands import INDEX, ArrayLike, as_array, promoted
from sharded.ops.base.ufunc_reduce import extremes
from sharded.ops.ordering.quantiles import percentile
from sharded.ops.ordering.searching import searchsorted
from sharded.ops.reductions import reductions
from sharded.ops.reductions.segments import binned

__all__ = ["histogram", "histogram2d", "histogram_bin_edges", "histogramdd"]


def _doane_width(x: Array, span: float) -> float:
    n = x.size
    if n <= 2 or not (spread := float(reductions.std(x))):
        return 0
    skew = float(reductions.mean(((x - reductions.mean(x)) / spread) ** 3))
    return span / (1 + math.log2(n) + math.log2(1 + abs(skew) / math.sqrt(6 * (n - 2) / ((n + 1) * (n + 3)))))


def _auto_width(x: Array, span: float) -> float:
    return min(max(_WIDTHS["fd"](x, span), _WIDTHS["sqrt"](x, span) / 2), _WIDTHS["sturges"](x, span))


_WIDTHS: dict[str, Callable[[Array, float], float]] = {
    "auto": _auto_width,
    "doane": _doane_width,
    "fd": lambda x, span: 2 * float(np.ptp(np.asarray(percentile(x, [25, 75])))) * x.size ** (-1 / 3),
    "rice": lambda x, span: span / (2 * x.size ** (1 / 3)),
    "scott": lambda x, span: (24 * math.sqrt(math.pi) / x.size) ** (1 / 3) * float(reductions.std(x)),
    "sqrt": lambda x, span: span / math.sqrt(x.size),
    "sturges": lambda x, span: span / (math.log2(x.size) + 1),
}
"""The bin width that each estimator gives for data, and the distance between their extremes."""


def _on_host(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_host(item) for item in value]
    return np.asarray(value)[()] if isinstance(value, Array) else value


def _outlines(columns: Sequence[Array], bins: Sequence[Any], ranges: Sequence[Any]) -> list[np.ndarray]:
    """For each column, the least data from which NumPy derives the same edges: its extremes, if they matter."""
    needed = [x.size and span is None and not np.ndim(own) for x, own, span in zip(columns, bins, ranges)]
    found = iter(extremes(*(x for x, is_needed in zip(columns, needed) if is_needed)))
    return [next(found) if is_needed else np.empty(0, x.dtype) for x, is_needed in zip(columns, needed)]


def _estimated_count(x: Array, estimator: str, outline: np.ndarray, span: Any) -> int:
    first, last = np.histogram_bin_edges(outline, 1, span).tolist()
    if span is not None:
        x = x[(x >= first) & (x <= last)]
    if not x.size:
        return 1
    least, greatest = (outline if span is None else extremes(x)[0]).tolist()
    width = _WIDTHS[estimator](x, greatest - least)
    return math.ceil((last - first) / (max(width, 1) if x.dtype.kind in "iu" else width)) if width else 1


def _edges(x: Array, bins: Any, span: Any, weights: Array | None) -> np.ndarray:
    bins, span = _on_host(bins), _on_host(span)
    if isinstance(bins, str):
        if bins not in _WIDTHS:
            raise ValueError(f"{bins!r} is not a valid estimator for `bins`: use one of {', '.join(_WIDTHS)}")
        if weights is not None:
            raise TypeError("Automated estimation of the number of bins is not supported for weighted data")
    (outline,) = _outlines([x], [bins], [span])
    return np.histogram_bin_edges(
        outline, _estimated_count(x, bins, outline, span) if isinstance(bins, str) else bins, span
    )


def _data(a: ArrayLike, weights: ArrayLike) -> tuple[Array, Array | None]:
    x = as_array(a)
    if weights is not None and (weights := as_array(weights)).shape != x.shape:
        raise ValueError(f"weights should have the same shape as the data, {x.shape}, not {weights.shape}")
    return as_array(x, np.uint8) if x.dtype.kind == "b" else x, weights


def _even_bin(x: Array, edges: np.ndarray) -> Array | None:
    """Finds bins by arithmetic, which fuses, if that is certain to agree with a search among the edges."""
    count = len(edges) - 1
    if (
        kind_of(edges.dtype) != "f"
        or kind_of(x.dtype) not in "iuf"
        or not 0 < float(edges[-1]) - float(edges[0]) < math.inf
    ):
        return None
    first = np.float64(edges[0])
    density, numbers = count / (edges[-1] - first), np.arange(count + 1)
    if not np.isin(numbers - np.floor((edges - first) * density), (0, 1)).all():
        return None
    for dtype in (first.dtype, edges.dtype):
        start = dtype.type(first)
        step = (dtype.type(edges[-1]) - start) / count

        def edge(number: Any, dtype: np.dtype = dtype, start: Any = start, step: Any = step) -> Any:
            return (number.astype(dtype) * step + start).astype(edges.dtype)

        if np.array_equal(edge(numbers[:-1]), edges[:-1]):
            guess = clip(ufuncs.floor((x - first) * density), 0, count - 1)
            return ufuncs.minimum(guess - (x < edge(guess)) + (x >= edge(guess + 1)), count - 1)
    return None


def _bin_of(x: Array, edges: np.ndarray) -> tuple[Array, Array]:
    """Each element's bin, and whether it lies in any. The last bin includes its upper edge."""
    index = _even_bin(x, edges)
    if index is None:
        index = searchsorted(edges[1:-1], x, side="right")
    return index, (x >= edges[0]) & (x <= edges[-1])


def _counts(columns: Sequence[Array], edges: Sequence[np.ndarray], weights: Array | None) -> Array:
    shape = tuple(len(own) - 1 for own in edges)
    index, is_inside = _bin_of(columns[0], edges[0])
    for column, own in zip(columns[1:], edges[1:]):
        along, is_within = _bin_of(column, own)
        index, is_inside = index * (len(own) - 1) + along, is_inside & is_within
    length = math.prod(shape)
    return binned(as_array(where(is_inside, index, length), INDEX), length, weights).reshape(shape)


def histogram_bin_edges(a: ArrayLike, bins: Any = 10, range: Any = None, weights: ArrayLike = None) -> Array:
    """The edges that `histogram` would use."""
    x, weights = _data(a, weights)
    return as_array(_edges(x, bins, range, weights))


def histogram(
    a: ArrayLike, bins: Any = 10, range: Any = None, density: bool | None = None, weights: ArrayLike = None
) -> tuple[Array, Array]:
    """The count in each bin, and the edges. `bins` is a number, the edges, or any NumPy estimator but "stone"."""
    x, weights = _data(a, weights)
    edges = _edges(x, bins, range, weights)
    counts = _counts([x], [edges], weights)
    if density:
        counts = counts / np.diff(edges).astype(float) / reductions.sum(counts)
    return counts, as_array(edges)


def _columns(sample: ArrayLike) -> list[Array]:
    if isinstance(sample, list | tuple) and len(sample) and as_array(sample[0]).ndim:
        columns = list(map(wrap, promoted(*sample)))
    else:
        points = as_array(sample)
        columns = [points] if points.ndim < 2 else list(points.T)
    if any(column.shape != (columns[0].size,) for column in columns):
        raise ValueError(f"the coordinates must be 1-d and of one length, not {[column.shape for column in columns]}")
    return columns


def histogramdd(
    sample: ArrayLike, bins: Any = 10, range: Any = None, density: bool | None = None, weights: ArrayLike = None
) -> tuple[Array, list[Array]]:
    """The histogram of points, given as rows or as a list of coordinates, and the edges along each axis."""
    columns, bins = _columns(sample), _on_host(bins)
    bins = list(bins) if np.iterable(bins) else [operator.index(bins)] * len(columns)
    ranges: list[Any] = [None] * len(columns) if range is None else _on_host(range)
    if len(bins) != len(columns) or len(ranges) != len(columns):
        raise ValueError(f"bins and range must have one entry for each of the sample's {len(columns)} dimensions")
    edges = [
        np.histogramdd(outline[:, None], [own], [span])[1][0]
        for outline, own, span in zip(_outlines(columns, bins, ranges), bins, ranges)
    ]
    weights = _data(columns[0], weights)[1]
    counts = as_array(_counts(columns, edges, None if weights is None else as_array(weights, float)), float)
    if density:
        counts = counts / reductions.sum(counts)
        for widths in np.ix_(*map(np.diff, edges)):
            counts = counts / widths
    return counts, list(map(as_array, edges))


def histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: ArrayLike = None,
) -> tuple[Array, Array, Array]:
    """The histogram of points in the plane, and the edges along each axis."""
    bins = _on_host(bins)
    is_shared = isinstance(bins, Sized) and len(bins) > 2
    counts, edges = histogramdd([x, y], [bins, bins] if is_shared else bins, range, density, weights)
    return counts, edges[0], edges[1]
