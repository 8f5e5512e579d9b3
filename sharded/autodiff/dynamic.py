"""Dynamic slices and updates as gathers and scatters, which is what they are when each instance has its own starts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sharded.autodiff.moving import flattened, positions
from sharded.autodiff.terms import Term, call, where
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.kernels.indexing import CheckIndex
from sharded.sharding.box import Shape


def _indices(op: p.Dynamic, starts: Sequence[Node], part: Shape, whole: Shape) -> list[Node]:
    """Of each element of the part, along the axes that have starts. They lack those of length 1."""
    long, indices = [axis for axis in op.axes if part[axis] > 1], []
    shape = tuple(part[axis] for axis in long)
    for axis, given in zip(op.axes, starts):
        start, length = Term(given).cast(build.INDEX), whole[axis]
        if op.checked:
            start = Term(build.blockwise(p.Blockwise(CheckIndex(length, axis), ((),), ()), [start.node], build.INDEX))
        else:
            start = where(call(np.less, start, 0), start + length, start)
            start = call(np.minimum, call(np.maximum, start, 0), length - part[axis])
        index = start + Term(positions(shape, long.index(axis), given)) if axis in long else start
        indices.append(build.broadcast(index.node, shape))
    return indices


def by_indices(op: p.Dynamic, inputs: Sequence[Node], shape: Shape) -> Node:
    order = [*op.axes, *(axis for axis in range(len(shape)) if axis not in op.axes)]
    back = [order.index(axis) for axis in range(len(shape))]
    if isinstance(op, p.DynamicSlice):
        x, *starts = inputs
        taken = build.gather(x, _indices(op, starts, shape, x.shape), op.axes)
        return build.transpose(build.reshape(taken, tuple(shape[axis] for axis in order)), back)
    piece, base, *starts = inputs
    indices = [flattened(index, index.ndim) for index in _indices(op, starts, piece.shape, shape)]
    rows = flattened(build.transpose(piece, order), len(op.axes))
    return build.transpose(build.scatter(None, build.transpose(base, order), rows, indices), back)
