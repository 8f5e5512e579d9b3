"""Takes records to the blocks that their indices name, along a `Route`."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sharded.kernels.points import Grouping
from sharded.runtime.device.context import Execution
from sharded.runtime.device.outputs import Output
from sharded.runtime.memory.block_store import Shard
from sharded.runtime.memory.buckets import BYTE, Buckets, Columns, Record
from sharded.runtime.protocol import FromPeer, Parts, message
from sharded.sharding.box import Box, Cuts, as_slices, blocks, intersect, shape_of, split, within
from sharded.stages.ir import Route
from sharded.stages.limits import BORROWED_FROM
from sharded.stages.routes import bucket_cuts

Source = tuple[int, Callable[[range, float], Parts]]
"""How many records one device has for a bucket, and what reads some of them, as `Buckets.parts` does."""
Arrivals = dict[Box, list[Source]]
"""The records for a box, in order, by their lane: the part of a row, along the other axes, that they carry."""


class Router:
    """One device's part in a route. A record is an index for each of the first axes, and then any other columns."""

    def __init__(self, route: Route, execution: Execution) -> None:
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
        self._output.publish([(lane, own.counts()) for lane, own in self._lanes.items()])
        if (shard := route.layout.boxes.get(execution.device)) is None or not all(shard):
            return
        own = list(split(shard[:rank], self._cuts))
        numbers = np.ravel_multi_index(tuple(zip(*(cell for cell, _ in own))), [len(each) - 1 for each in self._cuts])
        strips: dict[Box, list[tuple[Box, int, np.ndarray]]] = defaultdict(list)
        name, run = execution.name(route.records.slot), execution.order.run
        senders = route.records.layout
        for _, owners in senders.locate((range(senders.shape[0]), *shard[rank:])):
            sender = execution.limits.sender(owners, execution.device)
            for lane, counts in execution.ask(sender, message(FromPeer.notes, run, name)):
                strips[_block_around(lane, route.block[rank:], shard[rank:])].append((lane, sender, counts[numbers]))

        def pull(sender: int, lane: Box, bucket: int, rows: range, least: float) -> Parts:
            if sender == execution.device:
                return self._lanes[lane].parts(bucket, rows, least)
            out = execution.empty((len(rows) * self._record(lane).nbytes,), BYTE)
            return [((...,), execution.fill(sender, out, message(FromPeer.records, run, name, lane, bucket, rows)))]

        for strip in blocks(shard[rank:], route.block[rank:]):
            for at, (bucket, (_, box)) in enumerate(zip(numbers.tolist(), own)):
                arrivals: Arrivals = defaultdict(list)
                for lane, sender, counts in strips[strip]:
                    if count := int(counts[at]):
                        arrivals[lane].append((count, functools.partial(pull, sender, lane, bucket)))
                yield from self._divided(box + strip, arrivals)

    def batches(self, lane: Box, sources: Sequence[Source], least: float = BORROWED_FROM) -> Iterator[Columns]:
        """Pieces of about `least` bytes come one by one, without a copy."""
        record, batch = self._record(lane), self._route.batch
        for count, read in sources:
            for start in range(0, count, batch):
                self._execution.check()
                yield from record.batches(read(range(start, min(count, start + batch)), least))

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


def _block_around(part: Box, block: Sequence[int], shard: Box) -> Box:
    starts = (span.start - span.start % period for span, period in zip(part, block))
    return intersect(tuple(range(start, start + period) for start, period in zip(starts, block)), shard)
