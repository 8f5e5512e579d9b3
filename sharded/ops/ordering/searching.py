"""Finding places in a sorted table, and what follows from them: bins and linear interpolation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.array import Array, wrap
from sharded.autodiff.moving import flip
from sharded.graph import build
from sharded.graph.node import Node
from sharded.kernels.monoids import UfuncMonoid
from sharded.kernels.ordering.lookups import Interpolate, SearchSorted, Side
from sharded.ops.base.array_steps import flattened, joined, reshaped, rows_at
from sharded.ops.base.elementwise import clip, complex_parts, from_parts, where
from sharded.ops.base.joining import concatenate
from sharded.ops.base.operands import INDEX, ArrayLike, as_array, as_node
from sharded.ops.base.ufunc_reduce import refuse_where
from sharded.ops.base.ufuncs import isfinite, isnan
from sharded.ops.ordering import costs
from sharded.ops.ordering.sorting import argsort
from sharded.ops.ordering.tables import Search, parts_of, sorting_together, unsorted
from sharded.stages.cost import Work
from sharded.stages.limits import Limits

__all__ = ["digitize", "interp", "searchsorted"]

_FLOAT, _COMPLEX = np.dtype(float), np.dtype(complex)


@dataclass(frozen=True)
class _SearchSorted(Search):
    kernel: SearchSorted

    def definition(self, needles: Array, table: Array) -> Array:  # type: ignore[override]
        """In a stable sort of both, the entries before a needle are counted by a scan."""
        flat, is_left = flattened(needles), self.kernel.side == "left"
        order = argsort(joined([flat, table] if is_left else [table, flat], 0))
        is_entry = order >= flat.size if is_left else order < table.size
        found = wrap(unsorted(build.scan(np.add, as_node(is_entry, INDEX), 0), as_node(order)))
        return reshaped(found[: flat.size] if is_left else found[table.size :], needles.shape)

    def defined_work(self, limits: Limits, needles: Array, *table: Array) -> Work:
        return sorting_together(limits, needles, *table)


def _search_sorted(side: Side) -> _SearchSorted:
    return _SearchSorted(SearchSorted(side), UfuncMonoid(np.add, INDEX))


def _in_order(table: Node, sorter: Node) -> Node:
    if sorter.dtype.kind not in "iu" or sorter.ndim != 1:
        raise TypeError(f"sorter must be a 1-d array of integers, not {sorter.dtype} of shape {sorter.shape}")
    if sorter.size != table.size:
        raise ValueError(f"sorter.size must equal a.size, but they are {sorter.size} and {table.size}")
    order = as_array(wrap(sorter), INDEX)
    checked = refuse_where((order < 0) | (order >= table.size), as_node(order), ValueError, "Sorter index out of range")
    return as_node(wrap(table)[wrap(checked)])


def searchsorted(
    a: ArrayLike, v: ArrayLike, side: Side = "left", sorter: ArrayLike = None, *, method: str | None = None
) -> Array:
    """Where `v` would go in the sorted `a`. The sizes choose the algorithm, whatever `method` asks."""
    table, needles = as_node(a), as_node(v)
    if table.ndim != 1:
        raise ValueError(f"searchsorted needs a 1-d sorted array, not one of shape {table.shape}")
    np.searchsorted([], 0, side)  # NumPy's errors
    if sorter is not None:
        table = _in_order(table, as_node(sorter))
    dtype = np.promote_types(table.dtype, needles.dtype)
    table, needles = build.cast(table, dtype), build.cast(needles, dtype)
    return _search_sorted(side).apply(needles, table)


def _descends(edges: Node, compared_as: np.dtype) -> bool:
    values: Any = (wrap(edges) if edges.value is None else edges.value).astype(compared_as)
    if not (values[1:] < values[:-1]).any():
        return False
    if (values[1:] > values[:-1]).any():
        raise ValueError("bins must be monotonically increasing or decreasing")
    return True


def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Array:
    """The number of the bin that each value falls in."""
    values, edges = as_array(x), as_node(bins)
    if "c" in (values.dtype.kind, edges.dtype.kind):
        raise TypeError("x and bins may not be complex")
    if edges.ndim != 1:
        raise ValueError(f"bins must be 1-d, not of shape {edges.shape}")
    side: Side = "left" if right else "right"
    if _descends(edges, np.promote_types(edges.dtype, values.dtype)):
        return edges.size - searchsorted(wrap(flip(edges, 0)), values, side)
    return searchsorted(wrap(edges), values, side)


def _safely(x: ArrayLike, dtype: np.dtype) -> Array:
    node = as_node(x)
    if not np.can_cast(node.dtype, dtype):
        raise TypeError(f"Cannot cast array data from {node.dtype} to {dtype} according to the rule 'safe'")
    return wrap(build.cast(node, dtype))


def _between_knots(x: Array, xp: Array, fp: Array, segment: Array) -> Array:
    x0, x1, f0, f1 = (rows_at(table, index) for table in (xp, fp) for index in (segment, segment + 1))
    slope = (f1 - f0) / where(x1 == x0, 1.0, x1 - x0)
    from_left, from_right = slope * (x - x0) + f0, slope * (x - x1) + f1
    # Next to an infinite value, either end may still give an answer.
    rescued = where(isnan(from_left), where(isnan(from_right) & (f0 == f1), f0, from_right), from_left)
    inside = where(isfinite(from_left) | isnan(x), from_left, where(x == x0, f0, rescued))
    return where(x == x1, f1, inside)


def _interpolated(x: Array, xp: Array, segment: Array | None, fp: Array) -> Array:
    inside = fp[0] if segment is None else _between_knots(x, xp, fp, segment)
    return where(x > xp[-1], fp[-1], where(x < xp[0], fp[0], inside))


@dataclass(frozen=True)
class _Interpolate(Search):
    def definition(self, x: Array, xp: Array, fp: Array) -> Array:  # type: ignore[override]
        segment = clip(searchsorted(xp, x, "right") - 1, 0, xp.size - 2) if xp.size > 1 else None
        if fp.dtype == _FLOAT:
            return wrap(as_node(_interpolated(x, xp, segment, fp)))
        return from_parts(*(_interpolated(x, xp, segment, part) for part in complex_parts(fp)))

    def defined_work(self, limits: Limits, needles: Array, *table: Array) -> Work:
        search = min(
            (work for work, _ in _search_sorted("right").algorithms(limits, needles, table[0])), key=limits.cost
        )
        own = needles.size / parts_of(needles)
        gather = costs.shuffling(limits, own, table[1].itemsize, parts_of(table[1]))
        return search.plus(gather.plus(Work(own * limits.tuning.opaque_cost, misses=own)).times(4))


def interp(
    x: ArrayLike, xp: ArrayLike, fp: ArrayLike, left: ArrayLike = None, right: ArrayLike = None, period: Any = None
) -> Array:
    """The piecewise linear function through the points `(xp, fp)`, at `x`."""
    fp = as_array(fp)
    x, xp, fp = _safely(x, _FLOAT), _safely(xp, _FLOAT), _safely(fp, _COMPLEX if fp.dtype.kind == "c" else _FLOAT)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(f"xp and fp must be 1-d, of the same length and not empty, not {xp.shape} and {fp.shape}")
    if period is not None:
        if period == 0:
            raise ValueError("period must be a non-zero value")
        period, left, right = abs(period), None, None
        x, xp = x % period, xp % period
        order = argsort(xp)
        xp, fp = rows_at(xp, order), rows_at(fp, order)
        xp, fp = concatenate([xp[-1:] - period, xp, xp[:1] + period]), concatenate([fp[-1:], fp, fp[:1]])
    ends = {end: _safely(given, fp.dtype) for end, given in ((0, left), (-1, right)) if given is not None}
    if shapes := [value.shape for value in ends.values() if value.ndim]:
        raise TypeError(f"left and right must be scalars, not of shape {shapes[0]}")
    result = _Interpolate(Interpolate()).apply(*map(as_node, (x, xp, fp)))
    for end, value in ends.items():
        result = wrap(as_node(where(x > xp[end] if end else x < xp[end], value, result)))
    return result
