"""Which part of its inputs a part of a step needs: exactly, as boxes, and as a bound, from extents alone."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

from sharded.graph import primitives as p
from sharded.sharding.box import Box, Shape, intersect, size_of, within
from sharded.sharding.reshape import axis_groups, source_pieces
from sharded.stages.ir import Follows, Step


def followed_box(follows: Follows, box: Box, shape: Shape) -> Box:
    return tuple([range(length) if axis is None else box[axis] for axis, length in zip(follows, shape)])


def followed_extent(follows: Follows, extent: Shape, shape: Shape) -> Shape:
    return tuple([length if axis is None else extent[axis] for axis, length in zip(follows, shape)])


def viewed_span(span: range, start: int, step: int) -> range:
    """The indices `start + step * i` for the `i` in a non-empty span, ascending."""
    first = start + step * (span[0] if step > 0 else span[-1])
    stride = abs(step) * span.step if len(span) > 1 else 1
    return range(first, first + (len(span) - 1) * stride + 1, stride)


def viewed_box(op: p.View, box: Box) -> Box:
    return tuple(
        [
            range(start, start + 1) if axis is None else viewed_span(box[axis], start, step)
            for axis, start, step in op.axes
        ]
    )


def overlapping_pieces(op: p.Assemble, box: Box) -> list[tuple[int, Box]]:
    """The pieces that meet a box, each with the part of the box that it fills."""
    candidates = range(len(op.boxes))
    if len(op.boxes) > 1:
        first, last = (
            bisect_right(op.boxes, box[op.axis][end], key=lambda piece: piece[op.axis].start) for end in (0, -1)
        )
        candidates = range(max(first - 1, 0), last)
    return [(i, part) for i in candidates if all(part := intersect(box, op.boxes[i]))]


def shows_through(step: Step) -> int | None:
    """The input that a step equals wherever it has no piece of its own."""
    has_base = isinstance(step.op, p.Assemble) and len(step.inputs) > len(step.op.boxes)
    return step.inputs[-1] if has_base or isinstance(step.op, p.Pin) else None


def computed_box(op: p.Blockwise, box: Box, shape: Shape) -> Box:
    """The box that a kernel returns when `box` is asked of it."""
    halo = op.halo or (0,) * len(box)
    return tuple(
        range(length) if label in op.whole else range(span[0], span[-1] + 1) if extra else span
        for label, span, length, extra in zip(op.output, box, shape, halo)
    )


def input_boxes(step: Step, steps: Sequence[Step], box: Box) -> list[tuple[int, Box]]:
    """The steps and boxes that a non-empty box of `step` is computed from. Gather reads its table itself."""
    op = step.op
    if isinstance(op, p.View):
        return [(step.inputs[0], viewed_box(op, box))]
    if isinstance(op, p.Assemble):
        parts = overlapping_pieces(op, box)
        needs = [(step.inputs[i], within(part, op.boxes[i])) for i, part in parts]
        if sum(size_of(part) for _, part in parts) < size_of(box):
            needs.append((step.inputs[-1], box))
        return needs
    if isinstance(op, p.Reshape):
        pieces = source_pieces(box, steps[step.inputs[0]].shape, step.shape)
        return [(step.inputs[0], needed) for needed, _ in pieces]
    if isinstance(op, p.Blockwise) and op.halo:
        spans = zip(computed_box(op, box, step.shape), op.halo)
        box = tuple(range(span.start, span.stop + extra) if extra else span for span, extra in spans)
    needs = [(i, followed_box(axes, box, steps[i].shape)) for i, axes in zip(step.inputs, step.follows or ())]
    return needs[1:] if isinstance(op, p.Gather) else needs


def input_extents(step: Step, steps: Sequence[Step], extent: Shape) -> list[tuple[int, Shape, float]]:
    """For any box of this extent: the steps that it may need, a bound on each extent, and a weight.

    Weights are below 1 where no one box can need all those inputs at once.
    """
    op = step.op
    if isinstance(op, p.View):
        return [(step.inputs[0], tuple(1 if axis is None else extent[axis] for axis, _, _ in op.axes), 1)]
    if isinstance(op, p.Assemble):
        extents = [tuple(map(min, extent, steps[i].shape)) for i in step.inputs]
        weight = min(1, 2 * math.prod(extent) / max(1, sum(map(math.prod, extents))))
        return [(i, own, weight) for i, own in zip(step.inputs, extents)]
    if isinstance(op, p.Reshape):
        source = steps[step.inputs[0]].shape
        needed = [1] * len(source)
        for ins, outs in axis_groups(source, step.shape):
            remaining = math.prod(extent[axis] for axis in outs)
            for axis in reversed(ins):
                needed[axis] = min(source[axis], remaining)
                remaining = -(-remaining // source[axis])
        return [(step.inputs[0], tuple(needed), 1)]
    if isinstance(op, p.Blockwise) and op.halo:
        extent = tuple(length + extra for length, extra in zip(extent, op.halo))
    needs = [
        (i, followed_extent(axes, extent, steps[i].shape), 1.0) for i, axes in zip(step.inputs, step.follows or ())
    ]
    if isinstance(op, p.Gather):  # it reads about as much of its table at a time as it returns
        table, bound, _ = needs[0]
        points = math.prod(needs[1][1])
        spans = [1 if axis in op.axes else length for axis, length in enumerate(bound)]
        spans[op.axes[-1]] = min(points, bound[op.axes[-1]])
        needs[0] = (table, tuple(spans), 1)
    return needs


def propagate_extents(
    steps: Sequence[Step], operands: Sequence[tuple[int, Follows]], extent: Shape
) -> tuple[list[Shape], list[float]]:
    """For a block of this extent: each step's largest box, and how many of that size would hold all of its boxes."""
    boxes: list[dict[Shape, float]] = [defaultdict(float) for _ in steps]
    for index, follows in operands:
        boxes[index][followed_extent(follows, extent, steps[index].shape)] += 1
    extents, copies = [], []
    for step, own in zip(reversed(steps), reversed(boxes)):
        largest = sorted(own, key=math.prod, reverse=True)[: step.accesses]
        for each in largest:
            for source, needed, weight in input_extents(step, steps, each):
                boxes[source][needed] += weight * min(own[each], step.accesses)
        extents.append(largest[0])
        elements = sum(own[each] * math.prod(each) for each in largest)
        copies.append(min(step.accesses, elements / max(1, math.prod(largest[0]))))
    return extents[::-1], copies[::-1]
