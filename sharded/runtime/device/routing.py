"""Takes records to the blocks that their indices name, along a `Route`."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sharded.kernels.points import Grouping
from sharded.runtime.device.context import Execution
from sharded.runtime.device.outputs import Output
from sharded.runtime.memory.block_store import Shard
from sharded.runtime.memory.buckets import BYTE, Buckets, Columns, Record
from sharded.runtime.protocol import FromPeer, Message, Parts, message
from sharded.sharding.box import Box, Cuts, as_slices, blocks, intersect, shape_of, split, within
from sharded.stages.kinds import Route
from sharded.stages.limits import BORROWED_FROM
from sharded.stages.routes import bucket_cuts
from sharded.stages.stage import Stage


class _Remote(NamedTuple):
    """A bucket on another device."""

    sender: int
    bucket: int


Source = tuple[int, Callable[[range, float], Parts] | _Remote]
"""How many records one device has for a bucket. If that is this one: what reads some, as `Buckets.parts` does."""
Arrivals = dict[Box, list[Source]]
"""The records for a box, in order, by their lane: the part of a row, along the other axes, that they carry."""


class Router:
    """One device's part in a route. A record is an index for each of the first axes, and then any other columns."""

    def __init__(self, stage: Stage, route: Route, execution: Execution) -> None:
        self._stage = stage
        self._route, self._execution, self._rank = route, execution, route.rank
        self._cuts = bucket_cuts(route.layout.cuts[: self._rank], route.block, route.rounds.first)
        self._output = Output(execution, route.records, BYTE)
        self._lanes: dict[Box, Buckets] = {}

    def _record(self, lane: Box) -> Record:
        *indices, last = (dtype for _, dtype in self._route.pieces)
        return Record([*((dtype, ()) for dtype in indices), (last, shape_of(lane))])

    def _buckets(self, shard: Shard, lane: Box, cuts: Sequence[Cuts]) -> Buckets:
        return Buckets(self._execution.store, shard, self._record(lane), math.prod(len(own) - 1 for own in cuts))

    def send(self, columns: Columns, rest: Box = ()) -> None:
        """The last column has the box `rest` of each row."""
        route, rank = self._route, self._rank
        lanes = [lane for _, part in split(rest, route.layout.cuts[rank:]) for lane in blocks(part, route.block[rank:])]
        (*indices, last), grouping = columns, Grouping(columns[:rank], self._cuts)
        for lane in lanes:
            if lane not in self._lanes:
                self._lanes[lane] = self._buckets(self._output.shard, lane, self._cuts)
            self._lanes[lane].add(grouping, [*indices, last[:, *as_slices(within(lane, rest))]])

    def receive(self) -> Iterator[tuple[Box, Arrivals]]:
        """Ends the sending. Gives each of this device's blocks, with its records."""
        route, execution, rank = self._route, self._execution, self._rank
        self._output.shard.buckets = self._lanes
        self._output.publish((execution.device, [(lane, own.counts()) for lane, own in self._lanes.items()]))
        senders, shard = route.records.layout, route.layout.boxes.get(execution.device)
        shard = shard if shard and all(shard) else None
        few = None
        if min(senders.shape[0], senders.grid[0]) <= execution.limits.tuning.fetches:
            few = [owners for _, owners in senders.locate((range(senders.shape[0]), *shard[rank:]))] if shard else []
        tables = execution.notes(self._stage, route.records, _by_lane, few)
        if shard is None:
            return
        own = list(split(shard[:rank], self._cuts))
        numbers = np.ravel_multi_index(tuple(zip(*(cell for cell, _ in own))), [len(each) - 1 for each in self._cuts])
        strips: dict[Box, list[tuple[Box, list[int], np.ndarray]]] = defaultdict(list)
        for lane, (owners, counts) in tables.items():
            if all(intersect(lane, shard[rank:])):
                strips[_block_around(lane, route.block[rank:], shard[rank:])].append((lane, owners, counts[:, numbers]))
        del tables

        def source(owner: int, lane: Box, bucket: int) -> Callable[[range, float], Parts] | _Remote:
            sender = execution.limits.sender(senders.replicas[owner], execution.device)
            is_here = sender == execution.device
            return functools.partial(self._lanes[lane].parts, bucket) if is_here else _Remote(sender, bucket)

        for strip in blocks(shard[rank:], route.block[rank:]):
            for at, (bucket, (_, box)) in enumerate(zip(numbers.tolist(), own)):
                arrivals: Arrivals = defaultdict(list)
                for lane, owners, counts in strips[strip]:
                    for owner, count in itertools.compress(zip(owners, column := counts[:, at].tolist()), column):
                        arrivals[lane].append((count, source(owner, lane, bucket)))
                yield from self._divided(box + strip, arrivals)

    def batches(self, lane: Box, sources: Sequence[Source], least: float = BORROWED_FROM) -> Iterator[Columns]:
        """Pieces of about `least` bytes come one by one, without a copy. Several peers are asked at once."""
        execution, record = self._execution, self._record(lane)

        def asking(bucket: int, rows: range) -> Message[Parts]:
            return message(FromPeer.records, execution.order.run, self._output.name, lane, bucket, rows)

        for batch in _in_batches(sources, self._route.batch):
            execution.check()
            fills = deque(
                (own.sender, execution.empty((len(rows) * record.nbytes,), BYTE), asking(own.bucket, rows))
                for own, rows in batch
                if isinstance(own, _Remote)
            )
            execution.fill_all(list(fills))
            for own, rows in batch:
                yield from record.batches(
                    [((...,), fills.popleft()[1])] if isinstance(own, _Remote) else own(rows, least)
                )

    def _divided(self, box: Box, arrivals: Arrivals) -> Iterator[tuple[Box, Arrivals]]:
        """Depth first, so that few of the later rounds' records exist at once."""
        route, rank = self._route, self._rank
        cuts = bucket_cuts([(span.start, span.stop) for span in box[:rank]], route.block, route.rounds.fan_out)
        if not arrivals or all(len(points) == 2 for points in cuts):
            yield from ((block, arrivals) for block in blocks(box, route.block))
            return
        shard = Shard(BYTE)
        try:
            lanes = {lane: self._buckets(shard, lane, cuts) for lane in arrivals}
            for lane, buckets in lanes.items():
                for columns in self.batches(lane, arrivals[lane], math.inf):
                    buckets.add(Grouping(columns[:rank], cuts), columns)
                    del columns
            counts = {lane: buckets.counts().tolist() for lane, buckets in lanes.items()}
            for bucket, (_, part) in enumerate(split(box[:rank], cuts)):
                own: Arrivals = {
                    lane: [(counts[lane][bucket], functools.partial(buckets.parts, bucket))]
                    for lane, buckets in lanes.items()
                    if counts[lane][bucket]
                }
                yield from self._divided(part + box[rank:], own)
        finally:
            self._execution.store.free(shard)


def _by_lane(notes: list[Any]) -> dict[Box, tuple[list[int], np.ndarray]]:
    """The devices that have records of each lane, in order, and a row for each with its count for every bucket."""
    rows, tables = defaultdict(list), {}
    for device, lanes in notes:
        for lane, counts in lanes:
            rows[lane].append((device, counts))
    for lane, own in rows.items():
        devices, counts = zip(*own)
        table = np.array(counts)
        tables[lane] = list(devices), table.astype(np.min_scalar_type(table.max()))
    return tables


def _in_batches(sources: Sequence[Source], most: int) -> Iterator[list[tuple[Any, range]]]:
    """Ranges of the sources' records in order, which together are never more than a batch."""
    batch, room = list[tuple[Any, range]](), most
    for count, own in sources:
        for rows in (range(start, min(count, start + most)) for start in range(0, count, most)):
            if len(rows) > room:
                yield batch
                batch, room = [], most
            batch.append((own, rows))
            room -= len(rows)
    yield batch


def _block_around(part: Box, block: Sequence[int], shard: Box) -> Box:
    starts = (span.start - span.start % period for span, period in zip(part, block))
    return intersect(tuple(range(start, start + period) for start, period in zip(starts, block)), shard)
