"""Which box an excerpt should have, and which nodes that box lies in."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sharded.graph.node import Node
from sharded.graph.primitives import Assemble, Pin, View
from sharded.sharding.box import Box, intersect, size_of, span_within

Bounds = list[tuple[int, int]]
"""The first index along each axis, and the one after the last."""


def layers_of(node: Node, box: Box) -> list[tuple[Node, Box, Box]]:
    """Boxes of nodes, each with its place in `box`, which give that box of `node` when laid one over another."""
    layers: list[tuple[Node, Box, Box]] = []
    while not node.is_known:
        op, inputs = node.op, node.inputs
        if isinstance(op, Pin) and inputs:
            node = inputs[0]
        elif isinstance(op, View) and inputs and not inputs[0].ndim:
            return [(inputs[0], (), box), *layers]
        elif (
            isinstance(op, Assemble) and len(inputs) == 2 > len(op.boxes) and all(own.step == 1 for own in op.boxes[0])
        ):
            if all(place := intersect(box, op.boxes[0])):
                layers.insert(0, (inputs[0], tuple(map(span_within, place, op.boxes[0])), place))
                if place == box:
                    return layers
            node = inputs[1]
        else:
            break
    return [(node, box, box), *layers]


def ends_of(span: range) -> tuple[int, int]:
    return (min(span[0], span[-1]), max(span[0], span[-1]) + 1) if span else (0, 0)


def _hull(boxes: Sequence[Bounds]) -> Bounds:
    return [(min(low for low, _ in own), max(high for _, high in own)) for own in zip(*boxes)]


def spread_of(boxes: Sequence[Bounds]) -> int:
    return math.prod([high - low for low, high in _hull(boxes)])


def box_ahead(recent: Sequence[Bounds], axes: Box, most: float, latency: float) -> Box | None:
    """A box of at most so many elements, around the latest slices and as far along their way as pays."""
    if size_of(axes) <= most:
        return axes
    half = len(recent) // 2
    earlier, later = _hull(recent[: half or 1]), _hull(recent[half:])

    def extended(times: int) -> Box:
        return tuple(
            range(max(0, low + times * min(0, low - old[0])), min(len(axis), high + times * max(0, high - old[1])))
            for axis, (low, high), old in zip(axes, later, earlier)
        )

    best, times = extended(1), 1
    if size_of(best) > most:
        return None
    # Twice as far must make each step a tenth cheaper.
    while (box := extended(times := 2 * times)) != best and size_of(box) <= most:
        if latency + size_of(box) > 1.8 * (latency + size_of(best)):
            break
        best = box
    return best
