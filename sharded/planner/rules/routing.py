"""What the stages that send records along routes have in common: their senders, their scratch and their rounds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sharded.graph.build import INDEX
from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.lowering.lowering import Lowering
from sharded.planner.values import Value
from sharded.sharding.box import Shape
from sharded.sharding.layout import Layout, even_cuts
from sharded.stages.kinds import Route
from sharded.stages.loop import Loop
from sharded.stages.routes import cheapest_rounds

_GROUPING_BYTES = 12
"""For a record's cell, and its place in the order."""


def senders_for(target: Layout, rank: int, count: int, shared: bool = True) -> Layout:
    """Divides rows among the owners of a layout's first axes. The other axes are cut alike, so no part of a row
    goes to a device that lacks its place. Replicas take different rows if the work is `shared`."""
    owners = np.reshape(target.owners, (math.prod(target.grid[:rank]), math.prod(target.grid[rank:]), -1))
    if shared:
        owners = owners.swapaxes(1, 2).reshape(-1, owners.shape[1], 1)
    return Layout([even_cuts(count, len(owners)), *target.cuts[rank:]], owners.reshape(-1, owners.shape[2]).tolist())


class Records:
    """The records of a stage that makes `value`: some `indices`, and a part of a row that has `rest` axes."""

    def __init__(self, value: Value, indices: int, rest: int, itemsize: int) -> None:
        self._value, self._indices, self._rest, self._itemsize = value, indices, rest, itemsize
        self._limits = value.limits

    def _split(self, extent: Shape) -> tuple[int, int]:
        """A block's rows, and the elements in each."""
        first = len(extent) - self._rest
        return math.prod(extent[:first]), math.prod(extent[first:])

    def _columns(self, extent: Shape) -> tuple[int, int]:
        """The bytes of a record's indices, and of its last column."""
        return self._indices * INDEX.itemsize, max(INDEX.itemsize, self._split(extent)[1] * self._itemsize)

    def _row_bytes(self, extent: Shape) -> int:
        """A batch is there as it arrives, as it is put together, and as it leaves."""
        return 3 * sum(self._columns(extent)) + _GROUPING_BYTES

    def _reserved(self, extent: Shape) -> int:
        """For packing a whole block, with a copy of one column if that is strided; or for receiving one row."""
        indices, last = self._columns(extent)
        return max(self._split(extent)[0] * (indices + 2 * last + _GROUPING_BYTES), self._row_bytes(extent))

    def sink_bytes(self, extent: Shape) -> tuple[int, int]:
        return math.prod(extent) * self._value.dtype.itemsize + self._reserved(extent), 0

    def own_bytes(self, blocking: Blocking) -> int:
        """What a loop needs besides records."""
        return blocking.scratch - self._reserved(blocking.extent)

    def batch(self, loops: Sequence[Blocking], count: int, beside: int = 0) -> tuple[int, int]:
        """The most records that fit beside any one of the loops, and the scratch with them but without the tables."""
        room = self._limits.scratch - beside
        needs = [(self.own_bytes(each), self._row_bytes(each.extent)) for each in loops]
        full = self._limits.elements(self._itemsize) // min(self._split(each.extent)[1] for each in loops)
        batch = max(1, min(count, full, *((room - own) // row for own, row in needs)))
        return batch, beside + max(own + batch * row for own, row in needs)


def new_route(
    lowering: Lowering, senders: Layout, columns: Sequence[np.dtype], target: Layout, block: Shape, batch: int
) -> Route:
    """The last column has the layout of the `senders`, and the others have only its first axis."""
    rank = len(block) - len(senders.shape) + 1
    layouts = [senders.select_axes([0], senders.shape[:1])] * (len(columns) - 1) + [senders]
    pieces = tuple((lowering.new_array(own, own.as_period(own.largest_shard)), x) for own, x in zip(layouts, columns))
    spans = [_most_blocks(points, period) for points, period in zip(target.cuts, block)]
    cells, strips = math.prod(target.grid[:rank]), math.prod(spans[rank:])
    lane = math.prod(map(min, block[rank:], target.largest_shard[rank:]))
    record_bytes = sum(dtype.itemsize for dtype in columns[:-1]) + lane * columns[-1].itemsize
    records = strips * senders.shape[0] / cells
    rounds = cheapest_rounds(lowering.limits, records, record_bytes, batch, cells, math.prod(spans[:rank]))
    return Route(target, block, rank, pieces, batch, rounds)


def _most_blocks(points: Sequence[int], period: int) -> int:
    return max(-(-stop // period) - start // period for start, stop in zip(points, points[1:]))  # noqa: RUF007


def in_any_order(blocking: Blocking) -> Loop:
    """A loop whose blocks come as a route gives them."""
    return replace(blocking.loop(), looks_ahead=False)


def with_tables(scratch: int, routes: Sequence[Route], lowering: Lowering) -> int:
    """Those that pass the scratch are few enough for the slack that a device keeps."""
    tables = sum(route.rounds.table_bytes for route in routes)
    return max(scratch, min(scratch + tables, lowering.limits.scratch))
