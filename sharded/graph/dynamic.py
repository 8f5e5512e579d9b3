"""What a dynamic slice or update is once its starts are known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sharded.graph import primitives as p
from sharded.kernels.indexing import check_range
from sharded.sharding.box import Box, Shape
from sharded.sharding.index_map import Index, IndexMap


def clamped(op: p.Dynamic, start: int, span: int, length: int, axis: int) -> int:
    """Where a part begins that spans so much of an axis."""
    if 0 <= start <= length - span:
        return start
    if op.checked:
        check_range(start, start, length, axis)
    return max(0, min(start + length if start < 0 else start, length - span))


def _span(index: Index, part: Shape) -> int:
    return 1 if index.axis is None or index.step < 0 else 1 + index.step * (part[index.axis] - 1)


def _placed_map(op: p.Dynamic, starts: Sequence[int], part: Shape, whole: Shape) -> IndexMap:
    indices = list(op.map)
    for axis, start in zip(op.axes, starts):
        own, _, step, *_ = indices[axis]
        indices[axis] = Index(own, clamped(op, start, _span(indices[axis], part), whole[axis], axis), step)
    return IndexMap(indices)


def as_view(op: p.DynamicSlice, starts: Sequence[int], shape: Shape, source: Shape) -> p.View:
    return p.View(_placed_map(op, starts, shape, source))


def as_assemble(op: p.DynamicUpdate, starts: Sequence[int], piece: Shape, shape: Shape) -> p.Assemble:
    spans = zip(_placed_map(op, starts, piece, shape), piece)
    return p.Assemble((tuple([range(own.start, own.start + (n - 1) * own.step + 1, own.step) for own, n in spans]),))


def prepare_slice(op: p.Dynamic, part: Shape, whole: Shape, box: Box) -> Callable[[Sequence[Any]], Box]:
    """From the starts to the indices of the array that a box of the part has."""
    at_zero = _placed_map(op, [0] * len(op.axes), part, whole).of_box(box, whole)
    axes = [(axis, at_zero[axis], _span(op.map[axis], part), whole[axis]) for axis in op.axes]

    def moved(starts: Sequence[Any]) -> Box:
        spans = list(at_zero)
        for (axis, own, span, length), start in zip(axes, starts):
            start = clamped(op, int(start), span, length, axis)
            spans[axis] = range(own.start + start, own.stop + start, own.step)
        return tuple(spans)

    return moved
