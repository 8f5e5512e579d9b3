"""Indices that only count along an axis, as the first of `x[arange(n), labels]` does. They keep indexing local."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.kernels.indexing import CheckIndex
from sharded.sharding.box import Shape
from sharded.sharding.index_map import Index


def counted_axes(axes: Sequence[int], indices: Sequence[Node], shape: Shape) -> dict[int, int]:
    """For an axis of the points, the one that it runs along of a table of this shape."""
    counted: dict[int, int] = {}
    for axis, index in zip(axes, indices):
        lengths = (own for own, length in enumerate(index.shape) if length == shape[axis] and own not in counted)
        if (own := next((own for own in lengths if counts_along(index, own)), None)) is not None:
            counted[own] = axis
    return counted


def counts_along(index: Node, axis: int) -> bool:
    """Whether each element is plainly its own position along an axis."""
    while (value := index.value) is None:
        op, inputs = index.op, index.inputs
        if isinstance(op, p.View) and Index(axis) in op.map and inputs[0].shape[op.map.index(Index(axis))] > 1:
            axis = op.map.index(Index(axis))
        elif not isinstance(op, p.Pin) and not isinstance(getattr(op, "kernel", None), CheckIndex):
            return isinstance(op, p.Iota)
        index = inputs[0]
    return bool((np.moveaxis(value, axis, -1) == np.arange(value.shape[axis])).all())
