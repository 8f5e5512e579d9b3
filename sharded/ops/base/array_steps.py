"""Unchecked steps on arrays, for the functions that compute values from positions or rearrange slices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Iota
from sharded.kernels.elementwise import WHERE
from sharded.ops.base.operands import BOOL, INDEX, ArrayLike, as_array, as_node, broadcast_to_shape, new_placement
from sharded.sharding.box import Shape
from sharded.sharding.placement import Placement


def positions(shape: Shape, axis: int, placement: Placement) -> Array:
    """The index along `axis` in an array of this shape and placement. The other axes have length 1."""
    line = build.source(Iota(), (shape[axis],), INDEX, placement.with_axes([placement.axes[axis]]))
    return laid_along(wrap(line), axis, len(shape))


def laid_along(vector: Array, axis: int, ndim: int) -> Array:
    """A vector as one axis of `ndim`. The others have length 1."""
    return wrap(build.expand_dims(node_of(vector), [other for other in range(ndim) if other != axis]))


def counting(length: int, like: Array | Node) -> Array:
    """`arange(length)` in the runtime of `like`."""
    node = node_of(like) if isinstance(like, Array) else like
    return wrap(build.iota(length, node.placement.fleet))


def placed(x: ArrayLike, device: Any = None) -> Array:
    """`x` as a new array, where `device` says or else in the default place for its shape."""
    node = as_node(x)
    if device is not None or not node.placement.committed:
        node = build.pin(node, new_placement(node.shape, node.dtype, device))
    return wrap(node, is_value=False)


def replaced(x: ArrayLike, condition: ArrayLike, value: ArrayLike) -> Array:
    """`x` in its own dtype, with `value` where the condition holds."""
    node = as_node(x)
    inputs = [as_node(condition, BOOL), as_node(value, node.dtype), node]
    return wrap(build.elementwise(WHERE, inputs, node.dtype))


def converted(x: ArrayLike, dtype: Any) -> Array:
    return wrap(as_node(x, np.dtype(dtype)))


def stretched(x: ArrayLike, shape: Shape) -> Array:
    return wrap(broadcast_to_shape(as_node(x), shape))


def reshaped(x: ArrayLike, shape: Shape) -> Array:
    return wrap(build.reshape(as_node(x), shape))


def flattened(x: ArrayLike) -> Array:
    node = as_node(x)
    return wrap(build.reshape(node, (node.size,)))


def with_axis(a: ArrayLike, axis: int | None) -> tuple[Array, int]:
    """No axis means the flattened array."""
    x = as_array(a)
    return (flattened(x), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))


def as_fibers(a: ArrayLike, axis: int | None) -> tuple[Array, int]:
    """As `with_axis`, for the functions in which NumPy takes a 0-d array for a vector."""
    x = as_array(a)
    return with_axis(x if x.ndim else flattened(x), axis)


def with_length(shape: Shape, axis: int, *lengths: int) -> Shape:
    """`shape` with one axis replaced by those of the given lengths."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def along(x: Array, axis: int, index: Any) -> Array:
    """`x` indexed along one axis."""
    return x[(*[slice(None)] * axis, index)]


def _others(x: Node, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in axes]


def to_back(x: Node, axes: Sequence[int]) -> Node:
    return build.transpose(x, [*_others(x, axes), *axes])


def to_front(x: Node, axes: Sequence[int]) -> Node:
    return build.transpose(x, [*axes, *_others(x, axes)])


def from_front(x: Node, axes: Sequence[int]) -> Node:
    """Undoes `to_front`."""
    order = [*axes, *_others(x, axes)]
    return build.transpose(x, sorted(range(x.ndim), key=order.__getitem__))


def rows_at(table: Array, index: Array) -> Array:
    """`table[index]`, for indices that are within bounds and not negative."""
    return wrap(build.gather(node_of(table), [node_of(index)], [0]))


def joined(parts: Sequence[Array], axis: int) -> Array:
    """The parts have one dtype."""
    return wrap(build.concatenate(list(map(node_of, parts)), axis))


def placed_like(x: Array, model: Array) -> Array:
    """A new array with the sharding of one that has as many axes."""
    return wrap(build.pin(node_of(x), node_of(model).placement), is_value=False)
