"""The transpose of a gather that picks one element from each fiber, as a loss picks each row's label."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from sharded.autodiff.moving import positions
from sharded.autodiff.terms import Term, where
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.kernels.indexing import CheckIndex
from sharded.sharding.index_map import Index


def put_back(op: p.Gather, indices: list[Node], ct: Node, zeros: Node) -> Node | None:
    """The table's cotangent by a `where`, which moves no data as a scatter would. None for any other gather."""
    shape, rank = indices[0].shape, indices[0].ndim
    counted: dict[int, int] = {}  # for an axis of the points, the table's that it runs along
    for axis, index in zip(op.axes, indices):
        lengths = (own for own in range(rank) if shape[own] == zeros.shape[axis] and own not in counted)
        if (own := next((own for own in lengths if _counts_along(index, own)), None)) is not None:
            counted[own] = axis
    picking = [(axis, index) for axis, index in zip(op.axes, indices) if axis not in counted.values()]
    if not counted or not picking or math.prod(shape[own] for own in counted) != math.prod(shape):
        return None
    follows = [*map(counted.get, range(rank)), *(axis for axis in range(zeros.ndim) if axis not in op.axes)]

    def laid_out(x: Node) -> Term:
        own = follows[: x.ndim]
        lengths = tuple(length if axis in own else 1 for axis, length in enumerate(zeros.shape))
        return Term(build.view(x, [(axis, 0, int(axis is not None)) for axis in own], lengths))

    matches = [Term(positions(zeros.shape, axis, zeros)).equals(laid_out(index)) for axis, index in picking]
    return where(functools.reduce(operator.and_, matches), laid_out(ct), 0).node


def _counts_along(index: Node, axis: int) -> bool:
    """Whether each element is plainly its own position along an axis."""
    while (value := index.value) is None:
        op, inputs = index.op, index.inputs
        if isinstance(op, p.View) and Index(axis) in op.map and inputs[0].shape[op.map.index(Index(axis))] > 1:
            axis = op.map.index(Index(axis))
        elif not isinstance(op, p.Pin) and not isinstance(getattr(op, "kernel", None), CheckIndex):
            return isinstance(op, p.Iota)
        index = inputs[0]
    return bool((np.moveaxis(value, axis, -1) == np.arange(value.shape[axis])).all())
