"""The rewrite that decides how a gather reads a table that is not held: at its points, in order, or once stored."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.graph.results import call_of
from sharded.kernels.elementwise import ufunc_kernel
from sharded.kernels.indexing import CheckIndex
from sharded.planner.rules.common import SHUFFLE_COPIES
from sharded.planner.values import rules_of
from sharded.sharding.box import Shape, fit_block
from sharded.sharding.placement import Placement, split_axes
from sharded.stages.cost import Work
from sharded.stages.limits import Limits
from sharded.stages.loop import Argument, Read

_FOR_A_STAGE = Work(blocks=2, messages=2)
_MONOTONIC = frozenset(["add", "subtract", "multiply", "floor_divide", "negative", "cast", "minimum", "maximum"])


class _Source(NamedTuple):
    """An array behind a table that is read in units: chunks, pages or blocks. A cell is a unit's indexed axes."""

    share: float
    """Of the points, that lead to it."""
    cells: int
    stretches: int
    """The cells along the slowest indexed axis. Indices that ascend come to all the cells of each stretch at once."""
    across: int
    """The units in which one point's elements lie."""
    row: int
    """The elements for each point that a block should have, to use all of a unit."""
    unit: Work
    grain: dict[int, int]
    """A unit's length along the table's indexed axes. Empty if they are several of its own, as through a reshape."""
    is_held: bool


class _Table:
    """What evaluating a table takes, down to the arrays that are read or that will be stored."""

    def __init__(self, gather: Any, limits: Limits) -> None:
        self.gather, self.node, self.limits = gather, gather.inputs[0], limits
        self.sources: list[_Source] = []
        self.additions = 0.0
        self.detours = 0.0
        """How often a point is unravelled for a reshape, or sorted to the pieces of a join."""
        start = self.node, self.node.shape, tuple(a if a in gather.op.axes else None for a in range(self.node.ndim))
        waiting, seen = [(*start, 1.0)], {start}
        while waiting:
            x, extent, follows, share = waiting.pop()
            rules, op = rules_of(x.op), x.op
            if isinstance(op, Argument) or not x.size or all(axis is None for axis in follows):
                continue
            if isinstance(op, Read) or is_made_whole(x):
                self._add_held(x, extent, follows, share)
                continue
            if isinstance(op, p.File):
                self._add_file(x, extent, follows, share)
            elif isinstance(op, p.Callback):  # it is evaluated in a box around each few points
                self._add(fit_block(x.shape, 2048), Work(pieces=4), extent, follows, share)
            self.additions += share * rules.cost(op)
            self.detours += share * isinstance(op, p.Reshape | p.Assemble)
            for own, index_map in zip(x.inputs, rules.maps(x)):
                indexed = ([follows[a] for a in index.axes if follows[a] is not None] for index in index_map)
                needed = tuple(map(min, index_map.of_extent(extent, own.shape), own.shape))
                if (state := (own, needed, tuple(axes[0] if axes else None for axes in indexed))) not in seen:
                    seen.add(state)
                    waiting.append((*state, share * own.size / x.size if isinstance(op, p.Assemble) else share))

    def _add_file(self, x: Any, extent: Shape, follows: tuple[int | None, ...], share: float) -> None:
        stored, itemsize = x.op.stored, max(1, x.dtype.itemsize)
        pages = fit_block(stored.file_shape, self.limits.tuning.disk_read_bytes // itemsize, order=stored.order)
        nbytes = math.prod(stored.chunks or pages) * itemsize
        unit = Work(file_bytes=nbytes, coded_bytes=nbytes, pieces=2) if stored.chunks else Work(file_bytes=nbytes)
        self._add(stored.chunks or pages, unit, extent, follows, share, stored.order)

    def _add_held(self, x: Node, extent: Shape, follows: tuple[int | None, ...], share: float) -> None:
        limits = self.limits
        if limits.fits(x.shard_bytes):
            grain, unit = fit_block(x.shape, limits.elements(x.dtype.itemsize)), Work(pieces=1)
        else:
            grain = fit_block(x.shape, limits.tuning.disk_read_bytes // max(1, x.dtype.itemsize))
            unit = Work(spilled_bytes=math.prod(grain) * x.dtype.itemsize)
        self._add(grain, unit, extent, follows, share, is_held=True)

    def _add(
        self,
        grain: Shape,
        unit: Work,
        extent: Shape,
        follows: tuple[int | None, ...],
        share: float,
        order: tuple[int, ...] | None = None,
        is_held: bool = False,
    ) -> None:
        across = row = 1
        counts: list[int] = []
        lengths = {}
        for axis in order or range(len(extent)):
            count = -(-extent[axis] // grain[axis])
            if (own := follows[axis]) is None:
                across, row = across * count, row * (extent[axis] if counts else min(extent[axis], grain[axis]))
            else:
                counts.append(count)
                lengths[own] = grain[axis]
        lengths = lengths if len(lengths) == len(counts) else {}
        self.sources.append(_Source(share, math.prod(counts), counts[0], across, row, unit, lengths, is_held))

    def at_points(self, placement: Placement, ordered: bool, by_cells: bool = False) -> Work:
        """Each block of shuffled indices comes to the units again. Those sorted `by_cells` come to each about once."""
        gather, rank = self.gather, self.gather.inputs[1].ndim
        parts, slices = math.prod(placement.grid[:rank]), math.prod(placement.grid[rank:])
        points, elements = gather.inputs[1].size / parts, gather.size / (parts * slices)
        work, taking = Work(additions=self.additions * elements), self._taking(parts * slices)
        work = work.plus(Work(additions=2 * self.limits.tuning.opaque_cost * self.detours * points))
        block = self.limits.elements(gather.dtype.itemsize) / SHUFFLE_COPIES  # its scratch keeps its blocks small
        for source in self.sources:
            blocks = math.ceil(points * source.row / block)
            cells: float = source.cells * blocks
            if (ordered and source.cells == source.stretches) or (by_cells and source.grain):
                cells = min(source.cells, source.cells / parts + 1)
            elif ordered:
                cells = min(cells, (source.stretches / parts + blocks) * source.cells / source.stretches)
            visits = min(cells, math.ceil(points * source.share)) * -(-source.across // slices)
            work = work.plus(source.unit.times(visits), taking.times(source.is_held * source.share))
        return work

    def stored_first(self, parts: int) -> Work:
        """Storing all of it, and then taking from that."""
        x, own = self.node, math.prod(self.node.placement.grid)
        units = (source.unit.times(source.cells * source.across) for source in self.sources)
        making = Work(additions=self.additions * x.size).plus(*units).times(1 / own)
        if x.streamed and self.limits.fits(x.shard_bytes):  # it is used again and again, and will be kept
            making = making.times(1 / (1 + self.limits.tuning.uses_after_two))
        return making.plus(self._storing(x.nbytes / own), _FOR_A_STAGE, self._taking(parts))

    def sorting(self, placement: Placement) -> Work:
        """Putting the indices in order, and the rows back in theirs."""
        parts, points, tuning = math.prod(placement.grid), self.gather.inputs[1].size, self.limits.tuning
        sorting = Work(additions=points / parts * (tuning.opaque_cost + tuning.sort_cost * math.log2(points)) * 4)
        routing = self._storing(self.gather.nbytes / parts).plus(self._taking(parts), _FOR_A_STAGE.times(2))
        return sorting.plus(routing)

    def _storing(self, nbytes: float) -> Work:
        return self.limits.storing(nbytes)._replace(blocks=nbytes / self.limits.block_bytes)

    def _taking(self, parts: int) -> Work:
        return Work(misses=2 * self.gather.inputs[1].size / parts, moved_bytes=self.gather.nbytes / parts)


def is_made_whole(x: Node) -> bool:
    """Whether it is stored for a gather's sake, or in any case."""
    op = call_of(x)[0].op
    return rules_of(op).is_costly(op)


def by_cheapest_reading(node: Any, limits: Limits) -> list[Node] | None:
    op, (table, *indices) = node.op, node.inputs
    base = table.inputs[0] if isinstance(table.op, p.View) else table
    while isinstance(base.op, p.Pin):  # a copy of what the devices hold is stored too
        base = base.inputs[0]
    if op.at_points or isinstance(base.op, Read | Argument) or is_made_whole(base):
        return None
    costs, ordered = _Table(node, limits), op.ordered or _is_monotonic(indices[0])
    op, own, rank = replace(op, ordered=ordered, at_points=True), node.placement, indices[0].ndim
    by_points, by_rest = (
        own.with_axes(split_axes(own.mesh, node.shape, axes)) for axes in (range(rank), range(rank, node.ndim))
    )
    # One device would do all the reading for a small result, unless that is split and then shared.
    prices = {each: limits.cost(costs.at_points(each, ordered).plus(_FOR_A_STAGE)) for each in (by_points, by_rest)}
    prices = {**({} if own.is_split else prices), own: limits.cost(costs.at_points(own, ordered))}
    placement = min(prices, key=prices.__getitem__)
    reading, sorting = limits.cost(costs.at_points(by_points, True, True)), limits.cost(costs.sorting(by_points))
    # That is for points that lie everywhere. They often cluster, which saves nothing if all is stored.
    likely = reading * (1 + min(1, node.size / table.size)) / 2 + sorting * (not ordered)
    if limits.cost(costs.stored_first(math.prod(own.grid))) < min(prices[placement], likely):
        return None
    if costs.sources and sorting + reading < prices[placement]:
        return [_in_order(node, op, costs)]
    return [build.pin(Node(op, node.inputs, node.shape, node.dtype, placement), own)]


def _is_monotonic(index: Node) -> bool:
    """Whether it is plainly made from a range or by a sort. A mistake costs only time."""
    while not isinstance(op := call_of(index)[0].op, p.Iota | p.Sort):
        arrays = [x for x in index.inputs if x.size > 1]
        if isinstance(op, p.Select):
            arrays = arrays[:1]
        elif isinstance(op, p.Elementwise):
            arrays = arrays if op.kernel.name in _MONOTONIC else []
        elif not (isinstance(op, p.View | p.Pin) or isinstance(getattr(op, "kernel", None), CheckIndex)):
            return False
        if len(arrays) != 1 or arrays[0].size != max(arrays[0].shape) or index.size > arrays[0].size:
            return False
        index = arrays[0]
    return isinstance(op, p.Iota) or op.gives[call_of(index)[1]] == 0


def _in_order(node: Node, op: p.Gather, costs: _Table) -> Node:
    """Sorts the points by the unit that they lie in, so that each device reads a stretch of the table once."""
    table, *indices = node.inputs
    count, mesh = indices[0].size, node.placement.mesh
    shape = (count, *node.shape[indices[0].ndim :])
    line, rows = (node.placement.with_axes(split_axes(mesh, own, [0])) for own in ((count,), shape))
    indices = [build.placed(build.reshape(index, (count,)), line) for index in indices]

    def applied(ufunc: np.ufunc, x: Node, y: Node | int) -> Node:
        y = y if isinstance(y, Node) else build.scalar(y, build.INDEX, node.placement.fleet)
        return build.elementwise(ufunc_kernel(ufunc), [x, y], build.INDEX)

    keys = indices[0]
    if len(indices) == 1:
        *indices, places = build.sort_by(keys, [], 0, [0, None])
    else:
        grain = max(costs.sources, key=lambda source: source.share * costs.limits.cost(source.unit)).grain
        for number, (axis, length) in enumerate(grain.items()):
            cell = applied(np.floor_divide, indices[op.axes.index(axis)], length)
            keys = applied(np.add, applied(np.multiply, keys, table.shape[axis]), cell) if number else cell
        *indices, places = build.sort_by(keys, indices, 0, [*range(1, len(indices) + 1), None])
    taken = Node(replace(op, ordered=True), (table, *indices), shape, node.dtype, rows)
    blank = build.full(np.zeros((), node.dtype), shape, node.dtype, rows)
    return build.reshape(build.scatter(None, blank, taken, [places]), node.shape)
