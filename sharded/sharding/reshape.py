"""The geometry of a row-major reshape: which boxes of the input a box of the output needs."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from sharded.sharding.box import Box, Shape

Group = tuple[tuple[int, ...], tuple[int, ...]]
"""Axes of the input and of the output that span the same elements."""


@functools.lru_cache(maxsize=1024)
def axis_groups(source: Shape, target: Shape) -> tuple[Group, ...]:
    """The finest such groups, for non-empty shapes. Axes of length 1 belong to none."""
    ins = [axis for axis, length in enumerate(source) if length != 1]
    outs = [axis for axis, length in enumerate(target) if length != 1]
    groups = []
    while ins:
        left, right = [ins.pop(0)], [outs.pop(0)]
        while gap := math.prod(source[a] for a in left) - math.prod(target[a] for a in right):
            if gap < 0:
                left.append(ins.pop(0))
            else:
                right.append(outs.pop(0))
        groups.append((tuple(left), tuple(right)))
    return tuple(groups)


def runs(box: Box, shape: Shape) -> Iterator[tuple[int, int]]:
    """The intervals of flat indices that a box covers, in order."""
    axis, length = len(shape) - 1, 1
    while axis > 0 and len(box[axis]) == shape[axis]:
        axis, length = axis - 1, length * shape[axis]
    strides = [math.prod(shape[later:]) for later in range(1, axis + 2)]
    leading = list(box[: axis + 1])
    if leading[-1].step == 1:
        length *= len(leading[-1])
        leading[-1] = leading[-1][:1]
    for index in itertools.product(*leading):
        start = sum(i * stride for i, stride in zip(index, strides))
        yield start, start + length


def count_runs(extent: Shape, shape: Shape) -> int:
    """How many runs an unstrided box of this extent has."""
    partial = [axis for axis, length in enumerate(shape) if extent[axis] < length]
    return math.prod(extent[: partial[-1]]) if partial else 1


def boxes_of_run(start: int, stop: int, shape: Shape) -> Iterator[Box]:
    """Boxes that cover an interval of flat indices, in order."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        axis = next(a for a, stride in enumerate(strides) if start % stride == 0 and start + stride <= stop)
        index = [start // stride % length for stride, length in zip(strides, shape)]
        count = min((stop - start) // strides[axis], shape[axis] - index[axis])
        yield (
            *(range(i, i + 1) for i in index[:axis]),
            range(index[axis], index[axis] + count),
            *map(range, shape[axis + 1 :]),
        )
        start += count * strides[axis]


def source_pieces(box: Box, source: Shape, target: Shape) -> list[tuple[Box, Box]]:
    """The input boxes behind an output box, each with its place in the block, seen with one axis per group."""
    groups = axis_groups(source, target)
    choices: list[list[tuple[Box, range]]] = []
    for ins, outs in groups:
        spans = tuple(box[axis] for axis in outs)
        if len(ins) == len(outs) == 1:
            choices.append([(spans, range(len(spans[0])))])
            continue
        parts, filled = [], 0
        for start, stop in runs(spans, tuple(target[axis] for axis in outs)):
            for part in boxes_of_run(start, stop, tuple(source[axis] for axis in ins)):
                size = math.prod(map(len, part))
                parts.append((part, range(filled, filled + size)))
                filled += size
        choices.append(parts)
    pieces = []
    for choice in itertools.product(*choices):
        needed = [range(1)] * len(source)
        for (ins, _), (part, _) in zip(groups, choice):
            for axis, span in zip(ins, part):
                needed[axis] = span
        pieces.append((tuple(needed), tuple(place for _, place in choice)))
    return pieces
