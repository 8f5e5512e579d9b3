"""`reduceat`: reducing the segments between given positions along an axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.kernels.binning import SegmentTotals
from sharded.kernels.magnitudes import is_float_product
from sharded.kernels.monoids import UfuncMonoid, neutral
from sharded.ops.base.array_steps import counting, from_front, rows_at, to_front, with_length
from sharded.ops.base.composite import shortcut
from sharded.ops.base.operands import INDEX, ArrayLike, as_array, as_node
from sharded.ops.base.ufunc_call import call_ufunc
from sharded.ops.base.ufunc_reduce import ASSOCIATIVE, accumulate_by, filled, reduce_by
from sharded.running import fetch_nodes


def count_up_to(marks: Array, length: int) -> Array:
    """For each index below `length`, how many marks are at or before it. No mark is beyond `length`."""
    index = as_node(marks)
    counts = build.scatter(
        np.add, filled(0, (length + 1,), INDEX, index), filled(1, index.shape, INDEX, index), [index]
    )
    return wrap(build.scan(np.add, build.take_box(counts, [range(length)]), 0))


def _scattered_segments(rows: Array, positions: Array, starts: Array, ufunc: np.ufunc) -> Array:
    x, segment = as_node(rows), count_up_to(starts, len(positions)) - 1
    base = filled(neutral(ufunc, x.dtype), (len(starts), *x.shape[1:]), x.dtype, x)
    return wrap(build.scatter(ufunc, base, x, [as_node(segment)]))


def _adjoining_segments(ufunc: np.ufunc, x: Node, starts: Array, first: int) -> Node:
    """The segments cover the axis from `first` on, so no element needs to be looked up."""
    x = build.take_box(x, [range(first, x.shape[0]), *map(range, x.shape[1:])])
    (wide,) = UfuncMonoid(ufunc, x.dtype).state_dtypes
    inputs, rest = (wrap(build.cast(x, wide)), counting(x.shape[0], x), starts - first), tuple(range(1, x.ndim))
    if is_float_product(ufunc, wide):  # a block's own product may be out of range
        return as_node(_scattered_segments(*inputs, ufunc), x.dtype)
    labels = ((0, *rest), (0,), ("segment",))
    op = p.Blockwise(SegmentTotals(ufunc), labels, ("segment", *rest), frozenset(["segment"]), UfuncMonoid(ufunc, wide))
    tables = build.blockwise(op, list(map(as_node, inputs)), wide)
    table_bytes = tables.size * max(wide.itemsize, INDEX.itemsize)
    return as_node(shortcut(tables, table_bytes, _scattered_segments, ufunc), x.dtype)


def _any_segments(combine: Any, x: Node, starts: Array, lengths: Array) -> Node:
    """Each segment starts from its first element, and takes in the others in order."""
    others = call_ufunc(np.maximum, lengths - 1, 0)
    ends = accumulate_by(np.add, others)
    firsts = as_node(rows_at(wrap(x), starts))
    if not (total := int(reduce_by(np.add, others))):
        return firsts
    segment = count_up_to(ends, total)
    positions = counting(total, x) + rows_at(starts + 1 + others - ends, segment)
    return build.scatter(combine, firsts, as_node(rows_at(wrap(x), positions)), [as_node(segment)])


def reduce_segments(combine: Any, x: Node, indices: ArrayLike, axis: int) -> Node:
    """Segment `i` goes from `indices[i]` to the next index or the end, and has at least its first element."""
    starts = as_array(indices, None if isinstance(indices, Array | np.ndarray) else INDEX)
    if starts.ndim != 1:
        raise ValueError(f"reduceat needs 1-d indices, not shape {starts.shape}")
    if starts.dtype.kind not in "biu":
        raise TypeError(f"reduceat needs integer indices, not dtype {starts.dtype}")
    starts, count, length = as_array(starts, INDEX), len(starts), x.shape[axis]
    shape = with_length(x.shape, axis, count)
    if not count:
        return filled(0, shape, x.dtype, x)
    later = build.take_box(as_node(starts), [range(1, count)])
    lengths = wrap(build.concatenate([later, filled(length, (1,), INDEX, x)], 0)) - starts
    summaries = [reduce_by(np.minimum, starts), reduce_by(np.maximum, starts), reduce_by(np.minimum, lengths)]
    first, last, shortest = map(int, fetch_nodes(list(map(as_node, summaries))))
    if first < 0 or last >= length:
        raise IndexError(f"index {first if first < 0 else last} out-of-bounds in reduceat [0, {length})")
    if not x.size:
        return filled(0, shape, x.dtype, x)
    rows = to_front(x, [axis])
    if shortest > 0 and combine in ASSOCIATIVE - {np.hypot, np.gcd}:  # these two change a lone element's sign
        result = _adjoining_segments(combine, rows, starts, first)
    else:
        result = _any_segments(combine, rows, starts, lengths)
    return from_front(result, [axis])
