"""Parts of a node: a range or some computed indices along each axis."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from sharded.graph import build
from sharded.graph.node import Node
from sharded.kernels.elementwise import ufunc_kernel
from sharded.sharding.box import Box, Shape, span_within
from sharded.sharding.index_map import IndexMap


class Picks(NamedTuple):
    """The indices `start + step * line`."""

    line: Node
    ordered: bool
    start: int = 0
    step: int = 1

    def node(self) -> Node:
        x = self.line
        for ufunc, operand, neutral in ((np.multiply, self.step, 1), (np.add, self.start, 0)):
            if operand != neutral:
                scalar = build.scalar(operand, build.INDEX, x.placement.fleet)
                x = build.elementwise(ufunc_kernel(ufunc), [x, scalar], build.INDEX)
        return x


Part = tuple[range | Picks, ...]
"""Its picks have one length, and name points together. The node for a part keeps every axis: the points lie along the
first that is picked, and the other picked ones have length 1."""


def picked_axes(part: Part) -> list[int]:
    return [axis for axis, own in enumerate(part) if isinstance(own, Picks)]


def part_shape(part: Part) -> Shape:
    first = picked_axes(part)[:1]
    return tuple(len(own) if isinstance(own, range) else own.line.size ** (a in first) for a, own in enumerate(part))


def part_size(part: Part) -> int:
    return math.prod(part_shape(part))


def without_picks(part: Part, shape: Shape) -> Box:
    return tuple(own if isinstance(own, range) else range(length) for own, length in zip(part, shape))


def hull(boxes: list[Box]) -> Box:
    """The smallest box that has them all."""

    def around(*spans: range) -> range:
        start, last = min(span[0] for span in spans), max(span[-1] for span in spans)
        step = math.gcd(*(span[0] - start for span in spans), *(span.step for span in spans if len(span) > 1))
        return range(start, last + 1, step or 1)

    return tuple(map(around, *boxes))


def part_behind(part: Part, index_map: IndexMap, shape: Shape) -> Part:
    """The part of an input that a part of the output needs."""
    if Picks not in map(type, part):
        return index_map.of_box(part, shape)  # type: ignore[arg-type]
    behind: list[range | Picks] = []
    for index, length in zip(index_map, shape):
        if index.axis is not None and isinstance(own := part[index.axis], Picks):
            behind.append(own._replace(start=index.start + index.step * own.start, step=index.step * own.step))
        else:
            behind.append(index.of_box(part, length))  # type: ignore[arg-type]
    return tuple(behind)


def shown(x: Node, index_map: IndexMap, part: Part) -> Node:
    """A part of a view, from the node for the part behind it."""
    points = picked_axes(part)[:1]
    axes: list[tuple[int | None, int, int]] = []
    for (axis, _, step, *_), length in zip(index_map, x.shape):
        if axis is not None and isinstance(part[axis], range):
            axes.append((axis, 0, 1) if step > 0 else (axis, length - 1, -1))
        else:
            axes.append((points.pop(), 0, 1) if axis is not None and points else (None, 0, 0))
    return build.view(x, axes, part_shape(part))


def taken(x: Node, cover: Part, part: Part) -> Node:
    """A part of an array, from the node `x` for a larger one. That has the same picks, or all of the picked axes."""
    box = [
        span_within(own, outer) if isinstance(own, range) and isinstance(outer, range) else range(length)
        for own, outer, length in zip(part, cover, x.shape)
    ]
    x, axes = build.take_box(x, box), picked_axes(part)
    if not axes or picked_axes(cover):
        return x
    picks = [own for own in part if isinstance(own, Picks)]
    rows = build.gather(x, [own.node() for own in picks], axes, picks[0].ordered)
    order = [axes[0], *(axis for axis in range(x.ndim) if axis not in axes)]
    return build.view(rows, [(axis, 0, 1) for axis in order], part_shape(part))


def as_rows(x: Node, part: Part) -> Node:
    """The node for a part with picks, in the form that a gather gives: the points, and then the other axes."""
    axes = picked_axes(part)
    order = [axes[0], *(axis for axis in range(x.ndim) if axis not in axes)]
    indices = [(order.index(axis), 0, 1) if axis in order else (None, 0, 0) for axis in range(x.ndim)]
    return build.view(x, indices, tuple(x.shape[axis] for axis in order))
