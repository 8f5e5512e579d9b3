"""Steps, and which part of its inputs a part of one needs: exactly, as boxes, and as a bound, from extents alone."""

from __future__ import annotations

import functools
import heapq
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from sharded.graph import primitives as p
from sharded.sharding.box import Box, Shape, intersect, intersect_spans, size_of, span_within, within
from sharded.sharding.index_map import Index, IndexMap, irregular
from sharded.sharding.reshape import axis_groups, source_pieces

Operands = Sequence[tuple[int, IndexMap]]
"""The steps that a loop evaluates for each block, each with the map from the loop's indices to its own."""


class Step(NamedTuple):
    """A value that a device evaluates box by box."""

    op: p.Primitive
    inputs: tuple[int, ...]
    maps: tuple[IndexMap, ...]
    needs: Needs
    shape: Shape
    dtype: np.dtype
    origin: int
    """The entry of the snapshot that it comes from, to name the user's line in an error."""
    accesses: int = 1
    """How many different boxes of it one block may need."""


class Needs:
    """What a step needs of its inputs, where its index maps say all. Subclasses are for those that do not."""

    by_maps = True
    tables = 0
    """How many of its first inputs the step reads by itself, at indices that the data decides."""

    def boxes(self, step: Step, steps: Sequence[Step], box: Box) -> list[tuple[int, Box]]:
        """The steps and boxes that a non-empty box is computed from, tables aside."""
        return [(i, own.of_box(box, steps[i].shape)) for i, own in zip(step.inputs, step.maps)][self.tables :]

    def extents(self, step: Step, steps: Sequence[Step], extent: Shape) -> list[tuple[int, Shape, float]]:
        """For any box of this extent: the steps that it may need, a bound on each extent, and a weight.

        Weights are below 1 where no one box can need all those inputs at once.
        """
        return [(i, own.of_extent(extent, steps[i].shape), 1) for i, own in zip(step.inputs, step.maps)]


class GatherNeeds(Needs):
    """A gather reads about as much of its table at a time as it returns."""

    tables = 1

    def extents(self, step: Step, steps: Sequence[Step], extent: Shape) -> list[tuple[int, Shape, float]]:
        (table, bound, _), *indices = super().extents(step, steps, extent)
        axes = [axis for axis, index in enumerate(step.maps[0]) if not index.step]
        spans, points = list(bound), math.prod(indices[0][1])
        for axis in reversed(axes):
            spans[axis], points = min(points, bound[axis]), -(-points // bound[axis])
        return [(table, tuple(spans), 1), *indices]


class AssembleNeeds(Needs):
    """A box needs only the pieces that it meets."""

    by_maps = False

    def boxes(self, step: Step, steps: Sequence[Step], box: Box) -> list[tuple[int, Box]]:
        op = step.op
        assert isinstance(op, p.Assemble)
        parts = overlapping_pieces(op, box)
        needs = [(step.inputs[i], within(part, op.boxes[i])) for i, part in parts]
        if sum(size_of(part) for _, part in parts) < size_of(box):
            needs.append((step.inputs[-1], box))
        return needs

    def extents(self, step: Step, steps: Sequence[Step], extent: Shape) -> list[tuple[int, Shape, float]]:
        shapes = [steps[i].shape for i in step.inputs]
        clipped = {shape: tuple(map(min, extent, shape)) for shape in set(shapes)}
        extents = list(map(clipped.__getitem__, shapes))
        weight = min(1, 2 * math.prod(extent) / max(1, sum(map(math.prod, extents))))
        return [(i, own, weight) for i, own in zip(step.inputs, extents)]


class SliceNeeds(Needs):
    """Until its starts are known, a box of a dynamic slice may need any indices along their axes."""

    by_maps = False

    def boxes(self, step: Step, steps: Sequence[Step], box: Box) -> list[tuple[int, Box]]:
        spans = zip(step.maps[0], steps[step.inputs[0]].shape)
        return [(step.inputs[0], tuple([range(n) if own.moves else own.of_box(box, n) for own, n in spans]))]

    def extents(self, step: Step, steps: Sequence[Step], extent: Shape) -> list[tuple[int, Shape, float]]:
        (source, needed, _), *starts = super().extents(step, steps, extent)
        return [(source, tuple(map(min, needed, steps[source].shape)), 1), *starts]


class UpdateNeeds(AssembleNeeds):
    """Until its starts are known, a box of a dynamic update may need its base, and its piece all along their axes."""

    def boxes(self, step: Step, steps: Sequence[Step], box: Box) -> list[tuple[int, Box]]:
        op, (piece, base, *_) = step.op, step.inputs
        assert isinstance(op, p.DynamicUpdate)
        needed = []
        for axis, (own, span, length) in enumerate(zip(op.map, box, steps[piece].shape)):
            filled = range(own.start, own.start + length * own.step, own.step)
            needed.append(range(length) if axis in op.axes else span_within(intersect_spans(span, filled), filled))
        return [(piece, tuple(needed)), (base, box)]


class ReshapeNeeds(Needs):
    """A box needs the intervals of row-major positions that it covers."""

    by_maps = False

    def boxes(self, step: Step, steps: Sequence[Step], box: Box) -> list[tuple[int, Box]]:
        return [(step.inputs[0], needed) for needed, _ in source_pieces(box, steps[step.inputs[0]].shape, step.shape)]

    def extents(self, step: Step, steps: Sequence[Step], extent: Shape) -> list[tuple[int, Shape, float]]:
        source = steps[step.inputs[0]].shape
        needed = [1] * len(source)
        for ins, outs in axis_groups(source, step.shape):
            remaining = math.prod(extent[axis] for axis in outs)
            for axis in reversed(ins):
                needed[axis] = min(source[axis], remaining)
                remaining = -(-remaining // source[axis])
        return [(step.inputs[0], tuple(needed), 1)]


class GroupNeeds(Needs):
    """Groups that follow each other along an axis need only their stretch of it."""

    def boxes(self, step: Step, steps: Sequence[Step], box: Box) -> list[tuple[int, Box]]:
        op, needs = step.op, super().boxes(step, steps, box)
        assert isinstance(op, p.ByGroup)
        if op.stretches is None:
            return needs
        starts, stops = np.frombuffer(op.stretches, np.intp).reshape(2, -1)
        stretch = range(starts[box[0][0]], stops[box[0][-1]])
        return [(i, _with_members(own, labels, stretch)) for (i, own), labels in zip(needs, op.inputs)]

    def extents(self, step: Step, steps: Sequence[Step], extent: Shape) -> list[tuple[int, Shape, float]]:
        op, needs = step.op, super().extents(step, steps, extent)
        assert isinstance(op, p.ByGroup)
        if op.stretches is None:
            return needs
        longest = longest_stretch(op.stretches, extent[0])
        return [(i, _with_members(own, labels, longest), 1) for (i, own, _), labels in zip(needs, op.inputs)]


def _with_members(items: tuple, labels: Sequence[p.Label], members: object) -> tuple:
    return tuple(members if label == p.MEMBER else item for item, label in zip(items, labels))


@functools.lru_cache(maxsize=256)
def longest_stretch(stretches: bytes, count: int) -> int:
    """The most members that so many indices in a row need."""
    starts, stops = np.frombuffer(stretches, np.intp).reshape(2, -1)
    return max(1, int((stops[count - 1 :] - starts[: len(starts) - count + 1]).max()))


BY_MAPS = Needs()
ASSEMBLING = AssembleNeeds()


def piece_map(box: Box) -> IndexMap:
    """From the indices of an assembly to those of the piece that fills this box."""
    return IndexMap(
        [Index(a, -span.start) if span.step == 1 else irregular((a,), span, along=a) for a, span in enumerate(box)]
    )


def starts_of(step: Step) -> tuple[int, ...]:
    """The inputs that a device reads before it begins the loop."""
    return step.inputs[-len(step.op.axes) :] if isinstance(step.op, p.Dynamic) else ()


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
    if isinstance(step.op, p.DynamicUpdate):
        return step.inputs[1]
    has_base = isinstance(step.op, p.Assemble) and len(step.inputs) > len(step.op.boxes)
    return step.inputs[-1] if has_base or isinstance(step.op, p.Pin) else None


def edited_step(steps: Sequence[Step], index: int) -> Step:
    """The step that this one is a changed copy of, or else itself."""
    while (base := shows_through(steps[index])) is not None:
        index = base
    return steps[index]


def read_at_points(steps: Sequence[Step], operands: Operands) -> set[int]:
    """The steps that a loop evaluates only at the points of its gathers, and never box by box."""
    boxed = {index for index, _ in operands}
    for index in reversed(range(len(steps))):
        if index in boxed:
            boxed.update(steps[index].inputs[steps[index].needs.tables :])
    return set(range(len(steps))) - boxed


def boxes_needed(steps: Sequence[Step], operands: Operands, box: Box, wanted: Collection[int]) -> list[tuple[int, Box]]:
    """The distinct boxes of the `wanted` steps that a box of a loop needs."""
    boxes: dict[int, dict[Box, None]] = defaultdict(dict)
    for index, own in operands if all(box) else ():
        boxes[index][own.of_box(box, steps[index].shape)] = None
    waiting, found = sorted(-index for index in boxes), []
    while waiting:  # only the steps that the box reaches, which may be few of a long stack
        index = -heapq.heappop(waiting)
        for part in filter(all, boxes[index]):
            if index in wanted:
                found.append((index, part))
            for source, needed in steps[index].needs.boxes(steps[index], steps, part):
                if source not in boxes:
                    heapq.heappush(waiting, -source)
                boxes[source][needed] = None
    return found


def extents_needed(steps: Sequence[Step], operands: Operands, extent: Shape) -> tuple[list[Shape], list[float]]:
    """For a block of this extent: each step's largest box, and how many of that size would hold all of its boxes."""
    boxes: list[dict[Shape, float]] = [{} for _ in steps]
    for index, operand in operands:
        needed = operand.of_extent(extent, steps[index].shape)
        boxes[index][needed] = boxes[index].get(needed, 0) + 1
    extents, copies = [], []
    for step, own in zip(reversed(steps), reversed(boxes)):
        accesses = step.accesses
        if len(own) == 1:
            ((first, count),) = largest = list(own.items())
            count = count if 0 not in first else 0
        else:
            largest = sorted(own.items(), key=lambda each: math.prod(each[0]), reverse=True)[:accesses]
            first = largest[0][0] if largest else ()  # nothing needs a start once it is bound
            count = sum(times * math.prod(each) for each, times in largest) / max(1, math.prod(first))
        for each, times in largest if step.inputs else ():
            times = min(times, accesses)
            for source, needed, weight in step.needs.extents(step, steps, each):
                boxes[source][needed] = boxes[source].get(needed, 0) + weight * times
        extents.append(first)
        copies.append(min(accesses, count))
    return extents[::-1], copies[::-1]
