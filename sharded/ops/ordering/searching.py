"""Finding places in a sorted table, and what follows from them: bins and linear interpolation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.array import Array, wrap
from sharded.autodiff.moving import flip
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise
from sharded.graph.results import ResultType
from sharded.kernels.monoids import UfuncMonoid
from sharded.kernels.ordering.lookups import SearchSorted, Side, interpolate
from sharded.ops.base.array_steps import rows_at
from sharded.ops.base.composite import Operation, shortcut
from sharded.ops.base.elementwise import clip, complex_parts, from_parts, where
from sharded.ops.base.joining import concatenate
from sharded.ops.base.operands import INDEX, ArrayLike, as_array, as_node
from sharded.ops.base.ufunc_reduce import refuse_where
from sharded.ops.base.ufuncs import isfinite, isnan
from sharded.ops.ordering.sorting import argsort
from sharded.stages.limits import Limits

__all__ = ["digitize", "interp", "searchsorted"]

_FLOAT, _COMPLEX = np.dtype(float), np.dtype(complex)


@dataclass(frozen=True)
class LookUp(Operation):
    """Looks needles up in a table, by sending whichever fits in a block to each block of the other."""

    kernel: Callable[..., np.ndarray]
    combine: UfuncMonoid
    """Merges the answers from the blocks of a table."""
    workspace: int
    by_sorting: Callable[[Any, Node, Node], Node]
    """From the kernel, the table and the needles, if neither fits."""

    def apply(self, table: Node, needles: Node) -> Array:
        if not table.size or not needles.size:
            return wrap(build.full(0, needles.shape, self.combine.dtype, needles.placement))
        inputs = wrap(table), wrap(needles)
        return self(inputs, ResultType.of(as_node(self.definition(*inputs))))[0]

    def _sending(self, table: Array, needles: Array, sends_table: bool) -> Array:
        labels = tuple(range(needles.ndim))
        whole, combine = (["table"], None) if sends_table else (labels, self.combine)
        op = Blockwise(self.kernel, (("table",), labels), labels, frozenset(whole), combine, self.workspace)
        return wrap(build.blockwise(op, [as_node(table), as_node(needles)], self.combine.dtype))

    def definition(self, table: Array, needles: Array) -> Array:  # type: ignore[override]
        return self._sending(table, needles, table.size <= needles.size)

    def fast_form(self, limits: Limits, table: Array, needles: Array) -> Array:  # type: ignore[override]
        sends_table = table.size <= min(limits.elements(table.itemsize), needles.size)
        if sends_table or needles.size <= limits.elements(needles.itemsize):
            return self._sending(table, needles, sends_table)
        return wrap(self.by_sorting(self.kernel, as_node(table), as_node(needles)))

    def batched(self, mapped: tuple[bool, ...]) -> LookUp | None:
        return self if mapped == (False, True) else None


def unsorted(values: Node, order: Node) -> Node:
    """Sends `values[i]` back to place `order[i]`, where `order` is a permutation."""
    return build.scatter(None, build.full(0, values.shape, values.dtype, values.placement), values, [order])


def _search_by_sorting(kernel: SearchSorted, table: Node, needles: Node) -> Node:
    """In a stable sort of both, a needle's place less the needles before it is the entries before it."""
    flat, count, fleet = build.reshape(needles, (needles.size,)), needles.size, needles.placement.fleet
    order = argsort(wrap(build.concatenate([flat, table] if kernel.side == "left" else [table, flat], 0)))
    which = order if kernel.side == "left" else order - table.size
    is_needle = as_node((which >= 0) & (which < count))
    places = build.select(build.iota(order.size, fleet), is_needle, count)
    entries_before = as_node(wrap(places) - wrap(build.iota(count, fleet)))
    found = unsorted(entries_before, build.select(as_node(which), is_needle, count))
    return build.reshape(found, needles.shape)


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
    return LookUp(SearchSorted(side), UfuncMonoid(np.add, INDEX), 1, _search_by_sorting).apply(table, needles)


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


def _interpolate(x: Array, xp: Array, segment: Array | None, fp: Array, left: Array, right: Array) -> Array:
    inside = fp[0] if segment is None else _between_knots(x, xp, fp, segment)
    return where(x > xp[-1], right, where(x < xp[0], left, inside))


def _interpolated(x: Array, xp: Array, *values: Array) -> Array:
    """`values` are those at the knots, to their left and to their right."""
    segment = clip(searchsorted(xp, x, "right") - 1, 0, xp.size - 2) if xp.size > 1 else None
    if values[0].dtype == _FLOAT:
        return wrap(as_node(_interpolate(x, xp, segment, *values)))
    return from_parts(*(_interpolate(x, xp, segment, *parts) for parts in zip(*map(complex_parts, values))))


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
    values = [fp, *(fp[end] if given is None else _safely(given, fp.dtype) for end, given in ((0, left), (-1, right)))]
    if shapes := [end.shape for end in values[1:] if end.ndim]:
        raise TypeError(f"left and right must be scalars, not of shape {shapes[0]}")
    if fp.size > x.size:  # sending the knots to every block would cost more than looking them up
        return _interpolated(x, xp, *values)
    labels = tuple(range(x.ndim))
    op = Blockwise(interpolate, (labels, ("knot",), ("knot",), (), ()), labels, frozenset(["knot"]))
    fast = build.blockwise(op, list(map(as_node, [x, xp, *values])), fp.dtype)
    return shortcut(fast, fp.nbytes, _interpolated, stacks=(True, False, False, False, False))
