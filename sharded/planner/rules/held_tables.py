"""The rewrite that decides how a gather reads a held table: from its owners, from a copy, or along routes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.build import INDEX
from sharded.graph.node import Node
from sharded.kernels.monoids import without_axes
from sharded.planner.rules.fewer_devices import cheapest_count, on_devices, some_devices
from sharded.sharding.box import Shape, fit_block
from sharded.sharding.placement import Placement, place, split_axes
from sharded.stages.cost import Work
from sharded.stages.hops import Spread, cheapest_path, is_crowded
from sharded.stages.limits import Limits
from sharded.stages.loop import Read
from sharded.stages.routes import GROUPING_COST, cheapest_rounds

_Choice = tuple[Work, Callable[[Any], Node] | None]


def by_cheapest_taking(node: Any, limits: Limits) -> list[Node] | None:
    """Indices are taken to be shuffled, unless they plainly are not."""
    op, (table, *indices) = node.op, node.inputs
    if op.ordered or op.at_points:
        return None
    base = table.inputs[0] if isinstance(table.op, p.View) else table
    block, grid = _block_of(table, base, limits), table.placement.grid
    shuffled = [axis for axis, index in zip(op.axes, indices) if not _is_range(index)]
    blocks = math.prod(-(-table.shape[axis] // block[axis]) for axis in op.axes)
    owners = math.prod(grid[axis] for axis in shuffled)
    on_disk = not limits.fits(base.shard_bytes)
    choices: list[_Choice] = [(_asked(node, blocks, owners, on_disk, limits), None)]
    if owners > 1 and limits.fits(nbytes := table.nbytes // math.prod(without_axes(grid, op.axes))):
        own = nbytes / owners
        copying = Work(memory_bytes=2 * own, moved_bytes=nbytes - own, messages=owners, blocks=blocks)
        choices.append((copying.plus(_asked(node, blocks, 1, False, limits)), _from_copy))
    if any(table.shape[axis] > block[axis] * grid[axis] for axis in shuffled):
        choices.append((_routed(node, blocks, on_disk, limits), _along_routes))
    if is_crowded(limits, owners) and indices[0].ndim:
        if not node.placement.is_split:
            choices[:1] = _without_replicas(node, blocks, owners, on_disk, limits)
        if fewer := cheapest_count(
            node, limits, lambda n: _asked(node, max(1, blocks // owners) * n, n, False, limits, n)
        ):
            axes = [shuffled[0]] + [0] * len(indices)
            choices.append((fewer[1], lambda node: on_devices(node, fewer[0], axes, 0)[0]))
    _, form = min(choices, key=lambda choice: limits.cost(choice[0]))
    return None if form is None else [form(node)]


def _without_replicas(node: Any, blocks: int, owners: int, on_disk: bool, limits: Limits) -> list[_Choice]:
    """Rather than all replicas of the result asking all owners, one takes the points, or each takes some."""
    own, rank, choices = node.placement, node.inputs[1].ndim, list[_Choice]()
    if (count := own.mesh.size) == 1:
        return [(_asked(node, blocks, owners, on_disk, limits), None)]
    alone = place(some_devices(own.mesh, 1), own.axes, True)
    for parts, placement in (1, alone), (count, own.with_axes(split_axes(own.mesh, node.shape, range(rank)))):
        sharing = cheapest_path(limits, node.nbytes, Spread((parts,)), Spread((1,), count)).work
        form = functools.partial(_made_on, placement)
        choices.append((_asked(node, blocks, owners, on_disk, limits, parts).plus(sharing), form))
    return choices


def _made_on(placement: Placement, node: Any) -> Node:
    made = Node(node.op, node.inputs, node.shape, node.dtype, placement)
    return Node(p.Pin(is_late=True), (made,), node.shape, node.dtype, node.placement)


def _from_copy(node: Any) -> Node:
    table, *indices = node.inputs
    copied = table.placement.with_axes([() if a in node.op.axes else own for a, own in enumerate(table.placement.axes)])
    return Node(node.op, (build.pin(table, copied), *indices), node.shape, node.dtype, node.placement)


def _along_routes(node: Any) -> Node:
    axes, (table, *indices) = node.op.axes, node.inputs
    count, rest = indices[0].size, node.shape[indices[0].ndim :]
    table = build.transpose(table, [*axes, *(axis for axis in range(table.ndim) if axis not in axes)])
    plain = build.gather(table, [build.reshape(index, (count,)) for index in indices], range(len(axes)))
    placement = node.placement if plain.shape == node.shape else plain.placement
    return build.reshape(Node(p.RoutedGather(), plain.inputs, (count, *rest), node.dtype, placement), node.shape)


def _block_of(table: Node, base: Node, limits: Limits) -> Shape:
    """How the table is stored, or would be."""
    if not isinstance(base.op, Read):
        return fit_block(table.shape, limits.elements(table.dtype.itemsize))
    follows = table.op.map.follows if isinstance(table.op, p.View) else range(table.ndim)
    periods = dict(zip(follows, base.op.block))
    return tuple(periods.get(axis, length) for axis, length in enumerate(table.shape))


def _is_range(index: Node) -> bool:
    while isinstance(index.op, p.View | p.Reshape | p.Pin):
        index = index.inputs[0]
    return isinstance(index.op, p.Iota)


def _asked(node: Any, blocks: int, owners: int, on_disk: bool, limits: Limits, parts: int = 0) -> Work:
    """Each block of the result asks each owner, which visits the table's blocks, and on a disk its pages.

    The points are split as the result is, unless into so many `parts`.
    """
    grid, rank = node.placement.grid, node.inputs[1].ndim
    grid = (parts,) if parts else grid
    table, points = node.inputs[0], node.inputs[1].size / math.prod(grid[:rank])
    row = node.size / node.inputs[1].size / math.prod(grid[rank:])
    visitors = math.ceil(points * row / limits.elements(node.dtype.itemsize))
    work = Work(points * GROUPING_COST * (blocks > owners), pieces=min(points, visitors * blocks) / 2)
    if owners > 1:
        nbytes = points * (len(node.op.axes) * INDEX.itemsize + row * node.dtype.itemsize)
        # The owner writes its answer, and the asker reads that back into the order of the points.
        asking = Work(points * GROUPING_COST, memory_bytes=4 * nbytes, moved_bytes=nbytes * (1 - 1 / owners))
        work = work.plus(asking._replace(messages=min(points, visitors * (owners - 1))))
    page = max(limits.tuning.disk_read_bytes, row * node.dtype.itemsize)
    seeks = on_disk * min(points, visitors * table.nbytes / page)
    return work._replace(seeks=seeks, spilled_bytes=seeks * page)


def _routed(node: Any, blocks: int, on_disk: bool, limits: Limits) -> Work:
    table, *indices = node.inputs
    cells, elements = len(node.placement.mesh.device_set), limits.elements(node.dtype.itemsize)
    points, row = indices[0].size / cells, node.size // indices[0].size
    batch, own = max(1, elements // row), -(-blocks // cells)
    there = cheapest_rounds(limits, points, (len(indices) + 1) * INDEX.itemsize, batch, cells, own)
    results = math.ceil(points / batch)
    back = cheapest_rounds(limits, points, INDEX.itemsize + row * node.dtype.itemsize, batch, cells, results)
    nbytes = table.nbytes / blocks * min(own, points) + node.nbytes / cells
    passes = Work(memory_bytes=nbytes, spilled_bytes=on_disk * nbytes, blocks=min(own, points) + results)
    return passes.plus(there.work, back.work)
