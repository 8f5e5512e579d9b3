"""The transpose of a gather that picks one element from each fiber, as a loss picks each row's label."""

from __future__ import annotations

import functools
import math
import operator

from sharded.autodiff.moving import positions
from sharded.autodiff.terms import Term, where
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.counting import counted_axes
from sharded.graph.node import Node


def put_back(op: p.Gather, indices: list[Node], ct: Node, zeros: Node) -> Node | None:
    """The table's cotangent by a `where`, which moves no data as a scatter would. None for any other gather."""
    shape, rank = indices[0].shape, indices[0].ndim
    counted = counted_axes(op.axes, indices, zeros.shape)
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
