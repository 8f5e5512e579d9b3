"""What a dynamic slice or update is once its starts are known."""

from __future__ import annotations

from collections.abc import Sequence

from sharded.graph import primitives as p
from sharded.kernels.indexing import check_range
from sharded.sharding.box import Shape
from sharded.sharding.index_map import Index, IndexMap


def clamped(op: p.Dynamic, start: int, span: int, length: int, axis: int) -> int:
    """Where a part begins that spans so much of an axis."""
    if 0 <= start <= length - span:
        return start
    if op.checked:
        check_range(start, start, length, axis)
    return max(0, min(start + length if start < 0 else start, length - span))


def _placed_map(op: p.Dynamic, starts: Sequence[int], part: Shape, whole: Shape) -> IndexMap:
    indices = list(op.map)
    for axis, start in zip(op.axes, starts):
        own, _, step, *_ = indices[axis]
        span = 1 if own is None or step < 0 else 1 + step * (part[own] - 1)
        indices[axis] = Index(own, clamped(op, start, span, whole[axis], axis), step)
    return IndexMap(indices)


def as_view(op: p.DynamicSlice, starts: Sequence[int], shape: Shape, source: Shape) -> p.View:
    return p.View(_placed_map(op, starts, shape, source))


def as_assemble(op: p.DynamicUpdate, starts: Sequence[int], piece: Shape, shape: Shape) -> p.Assemble:
    spans = zip(_placed_map(op, starts, piece, shape), piece)
    return p.Assemble((tuple([range(own.start, own.start + (n - 1) * own.step + 1, own.step) for own, n in spans]),))
