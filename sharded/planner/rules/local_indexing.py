"""The rewrites for indexing within fibers, as `take_along_axis` and `vmap` make: a kernel where each fiber lies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.counting import counted_axes
from sharded.graph.node import Node, topological
from sharded.kernels.dtypes import kind_of
from sharded.kernels.indexing import TakeInFibers, TakeInStretch, UpdateInFibers
from sharded.kernels.monoids import KernelTotals
from sharded.planner.rules.common import SHUFFLE_COPIES
from sharded.planner.rules.gather_tables import is_made_whole
from sharded.sharding.box import Shape
from sharded.stages.cost import Work
from sharded.stages.limits import Limits


class _Fibers:
    """A table and indices, with the axes that those count along first. The table's picked axes come next."""

    def __init__(self, table: Node, axes: Sequence[int], indices: Sequence[Node]) -> None:
        counted = counted_axes(axes, indices, table.shape)
        picked = [axis for axis in axes if axis not in counted.values()]
        rest = [axis for axis in range(table.ndim) if axis not in axes]
        self.order = [*counted, *(axis for axis in range(indices[0].ndim) if axis not in counted)]
        """Of the points' axes."""
        self.table_order = [*counted.values(), *picked, *rest]
        self.table, self.shape, self.batch = table, indices[0].shape, len(counted)
        self._indices = [index for axis, index in zip(axes, indices) if axis in picked]
        self.owners, self.pieces = (
            math.prod(table.placement.grid[a] for a in own) for own in (counted.values(), picked)
        )
        """How many shards there are along the counted axes, and along the picked ones."""
        self.length = math.prod(table.shape[axis] for axis in picked)
        self.picks = math.prod(indices[0].shape[axis] for axis in self.order[self.batch :])
        """From each fiber."""
        batch, self.rest = tuple(range(self.batch)), tuple(("rest", axis) for axis in rest)
        self.picked = tuple(("picked", axis) for axis in picked)
        self.free = tuple(("free", axis) for axis in self.order[self.batch :])
        self.labels, self.point_labels = (*batch, *self.picked, *self.rest), (*batch, *self.free)

    def operands(self) -> list[Node]:
        return [build.transpose(self.table, self.table_order), *(build.transpose(x, self.order) for x in self._indices)]


def _unflattened(x: Node, shape: Shape) -> Node:
    is_flattened = isinstance(x.op, p.Reshape) and x.inputs[0].shape == shape
    return x.inputs[0] if is_flattened else build.reshape(x, shape)


def _fibers_of(table: Node, axes: Sequence[int], indices: Sequence[Node]) -> _Fibers | None:
    """If indices count along some axes and pick along others. Flattened ones are read in the shape that they had."""
    if len(indices) < 2 or all(table.placement.grid[axis] == 1 for axis in axes):
        return None
    shapes = dict.fromkeys((x.inputs[0] if isinstance(x.op, p.Reshape) else x).shape for x in indices)
    readings = (_Fibers(table, axes, [_unflattened(x, shape) for x in indices]) for shape in shapes)
    return max((own for own in readings if own.batch and own.picked), key=attrgetter("owners"), default=None)


def _is_in_memory(table: Node, limits: Limits) -> bool:
    """A file or a spilled shard is better read at the points alone."""
    below = topological([table], is_made_whole)
    return limits.fits(table.shard_bytes) and not any(isinstance(x.op, p.File | p.Callback) for x in below)


def taken_in_fibers(node: Any, limits: Limits) -> list[Node] | None:
    """Where fibers are split, each device picks from its stretch and the picks are summed, as in a loss."""
    (table, *indices), dtype = node.inputs, node.dtype
    if (fibers := _fibers_of(table, node.op.axes, indices)) is None or not _is_in_memory(table, limits):
        return None
    inputs, output = (fibers.labels, *[fibers.point_labels] * len(fibers.picked)), fibers.point_labels + fibers.rest
    operands, workspace = fibers.operands(), 2 + 2 * build.INDEX.itemsize // max(1, dtype.itemsize)
    if fibers.pieces == 1 and fibers.length * dtype.itemsize <= limits.fiber_bytes:
        op = p.Blockwise(TakeInFibers(fibers.batch), inputs, output, frozenset(fibers.picked), None, workspace, cost=1)
    elif kind_of(dtype) in "iuf" and fibers.picks * max(2, fibers.pieces) ** 2 <= 4 * fibers.length:
        anywhere, lengths = table.placement.with_axes([()]), operands[0].shape[fibers.batch :]
        operands += [build.source(p.Iota(), (n,), build.INDEX, anywhere) for n in lengths[: len(fibers.picked)]]
        inputs += tuple((label,) for label in fibers.picked)
        combine = KernelTotals(np.add, dtype)
        op = p.Blockwise(TakeInStretch(fibers.batch), inputs, output, combine=combine, workspace=workspace, cost=1)
    else:
        return None
    order = [*fibers.order, *range(len(fibers.order), len(output))]
    taken = build.blockwise(op, operands, dtype)
    if fibers.shape == indices[0].shape:
        taken = build.placed(taken, node.placement.with_axes([node.placement.axes[axis] for axis in order]))
    return [build.reshape(build.transpose(taken, np.argsort(order).tolist()), node.shape)]


def updated_in_fibers(node: Any, limits: Limits) -> list[Node] | None:
    """That copies the base, where a scatter changes a few rows in place but exchanges notes with every peer."""
    base, updates, *indices = node.inputs
    fibers = _fibers_of(build.pin(base, node.placement), range(len(indices)), indices)
    if fibers is None or fibers.pieces > 1 or not _is_in_memory(base, limits):
        return None
    record = updates.dtype.itemsize + len(indices) * build.INDEX.itemsize
    routing = Work(memory_bytes=2 * SHUFFLE_COPIES * updates.nbytes / fibers.owners, messages=2 * (fibers.owners - 1))
    if max(fibers.length * base.dtype.itemsize, fibers.picks * record) > limits.fiber_bytes:
        return None
    if limits.cost(Work(memory_bytes=2 * base.shard_bytes)) > limits.cost(routing):
        return None
    rows = _unflattened(updates, (*fibers.shape, *updates.shape[1:]))
    rows = build.transpose(rows, [*fibers.order, *range(len(fibers.shape), rows.ndim)])
    inputs = (fibers.point_labels + fibers.rest, fibers.labels, *[fibers.point_labels] * len(fibers.picked))
    kernel, whole = UpdateInFibers(fibers.batch, node.op.combine), frozenset(fibers.picked + fibers.free)
    op = p.Blockwise(kernel, inputs, fibers.labels, whole, workspace=2 + record // max(1, base.dtype.itemsize), cost=4)
    table, *points = fibers.operands()
    updated = Node(op, (rows, table, *points), table.shape, base.dtype, table.placement)
    return [build.transpose(updated, np.argsort(fibers.table_order).tolist())]
