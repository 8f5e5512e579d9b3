"""Rearrangements of nodes that several passes need."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.sharding.box import Shape, whole
from sharded.sharding.index_map import IndexMap


def move_axis(x: Node, source: int, target: int) -> Node:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(target, source)
    return build.transpose(x, order)


def slice_axis(x: Node, axis: int, part: slice) -> Node:
    box = list(whole(x.shape))
    box[axis] = box[axis][part]
    return build.take_box(x, box)


def flip(x: Node, axis: int) -> Node:
    return slice_axis(x, axis, slice(None, None, -1))


def shift(x: Node, axis: int, count: int, filler: float) -> Node:
    """`x` moved `count` places along an axis, behind that many of `filler`."""
    front = slice_axis(build.full(filler, x.shape, x.dtype, x.placement), axis, slice(count))
    return build.placed(build.concatenate([front, slice_axis(x, axis, slice(-count))], axis), x.placement)


def positions(shape: Shape, axis: int, like: Node) -> Node:
    """Each element's index along `axis`. It has no placement of its own that could outweigh that of `like`."""
    unsplit = like.placement.with_axes([()])
    indices = build.source(p.Iota(), (shape[axis],), build.INDEX, unsplit)
    placement = like.placement if like.shape == shape else unsplit.with_axes([()] * len(shape))
    return Node(p.View(IndexMap.following((axis,))), (indices,), shape, build.INDEX, placement)


def flattened(x: Node, count: int) -> Node:
    """With its first `count` axes as one."""
    return build.reshape(x, (math.prod(x.shape[:count]), *x.shape[count:]))


def take_along(x: Node, indices: Node, axis: int) -> Node:
    coordinates = [indices if own == axis else positions(x.shape, own, indices) for own in range(x.ndim)]
    return build.gather(x, coordinates, range(x.ndim))


def rows(x: Node, indices: Sequence[Node]) -> Node:
    """What a scatter at these indices would touch."""
    return build.gather(x, indices, range(len(indices)))
