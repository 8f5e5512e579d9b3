"""One run on one device: its bindings, and reading any box of any array, wherever that lies."""

from __future__ import annotations

import functools
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from sharded.kernels.points import take_by_cells
from sharded.runtime.device.timeline import Span, Timeline
from sharded.runtime.memory.block_store import Block, Shard
from sharded.sharding.box import Box, blocks, contains, fit_block, index_within, shape_of, size_of, whole
from sharded.stages.ir import Read, Schedule
from sharded.storage.draft import Destination

if TYPE_CHECKING:
    from sharded.runtime.device.worker import Worker

Name = tuple[int, int]
"""An array's name on the devices: the run that made it, and its slot there."""
BORROWED_FROM = 128 << 10
"""The bytes from which a box is worth taking straight from the memory of a device on the same host."""


@dataclass
class Order:
    """What the driver sends a device for one run."""

    run: int
    number: int
    """Of its schedule."""
    schedule: Schedule | None
    """None if the device has it already."""
    inputs: Sequence[Name]
    arguments: Sequence[np.ndarray]
    drafts: Sequence[Destination] = ()
    fetch: Sequence[tuple[int, Box]] = ()
    """Slots and boxes to send back with the reply."""
    free: Sequence[Name | str] = ()
    forget: Sequence[int] = ()
    """Schedules that the device need not remember."""
    profiled: bool = False


@dataclass
class Reply:
    counts: Counter[str] = field(default_factory=Counter)
    """What has happened since the last reply."""
    peak_bytes: int = 0
    held_bytes: int = 0
    fetched: Sequence[np.ndarray] = ()
    spans: Sequence[Span] = ()


class Execution:
    def __init__(self, worker: Worker, order: Order, constants: Sequence[np.ndarray] = ()) -> None:
        self.arguments = (*order.arguments, *constants)
        self.worker, self.order = worker, order
        self.device, self.store, self.limits = worker.device, worker.store, worker.limits
        self.empty = worker.store.pool.empty
        self.origin: int | None = None
        """The entry that an error came from."""
        self.timeline = Timeline(worker.totals) if order.profiled else None
        self.request: Callable[..., Any] = worker.peers.request
        self._borrow: Callable[..., bool] = worker.peers.borrow
        if self.timeline:
            self.request = functools.partial(self.timeline.request, self.request)
            self._borrow = functools.partial(self.timeline.borrow, self._borrow)
        self._counting = threading.Lock()  # a loop may read ahead on another thread
        self._preloaded: dict[tuple[Name, Box], np.ndarray] = {}

    def name(self, slot: int) -> Name:
        inputs = self.order.inputs
        return inputs[slot] if slot < len(inputs) else (self.order.run, slot)

    def check(self) -> None:
        """Raises if the driver has given this run up."""
        self.worker.check(self.order.run)

    def tick(self) -> None:
        """Called before each block."""
        self.check()
        self.worker.blocks_done += 1

    def new_shard(self, target: Read, dtype: np.dtype) -> Shard:
        return self.worker.begin(self.name(target.slot), dtype)

    def publish(self, target: Read) -> None:
        self.worker.publish(self.name(target.slot))

    def own_block(self, source: Read, box: Box) -> Block | None:
        shard = self.worker.shards.get(self.name(source.slot))
        return None if shard is None else shard.blocks.get(box)

    def read(self, source: Read, dtype: np.dtype, box: Box) -> np.ndarray:
        """A non-empty box, which must not be written to."""
        name = self.name(source.slot)
        if self._preloaded and (data := self._preloaded.pop((name, box), None)) is not None:
            return data
        own = source.layout.boxes.get(self.device)
        if own is not None and contains(own, box):
            return self.store.read(self.worker.shards[name], box)
        elements = self.limits.transfer_bytes // max(1, dtype.itemsize)
        parts = list(source.layout.locate(box))
        if len(parts) == 1 and size_of(box) <= elements:
            return np.asarray(self._fetch(parts[0][1], name, box, dtype), order="C")  # as it is off a wire
        out = self.empty(shape_of(box), dtype)
        for part, owners in parts:
            for positions in blocks(whole(shape_of(part)), fit_block(shape_of(part), elements)):
                piece = tuple(span[own.start : own.stop] for span, own in zip(part, positions))
                target = out[index_within(piece, box)]
                if (data := self._fetch(owners, name, piece, dtype, target)) is not target:
                    target[...] = data
        return out

    def preload(self, wanted: Iterable[tuple[Read, np.dtype, Box]]) -> None:
        """Fetches small boxes, each of which is then read once, with one call to each device that has any whole."""
        by_owner = defaultdict(list)
        for source, dtype, box in wanted:
            (_, owners), *others = source.layout.locate(box)
            if not others and self.device not in owners:
                by_owner[self._choose(owners)].append(((self.name(source.slot), box), dtype))
        for owner, own in by_owner.items():
            packed, offset = self._ask([owner], "read_packed", [key for key, _ in own]), 0
            for key, dtype in own:
                self._preloaded[key] = data = np.ndarray(shape_of(key[1]), dtype, packed, offset)
                offset += data.nbytes

    def _fetch(
        self, owners: Sequence[int], name: Name, box: Box, dtype: np.dtype, out: np.ndarray | None = None
    ) -> np.ndarray:
        """A box that one device has all of. It arrives in `out` where that spares a copy."""
        owner, hosts = self._choose(owners), self.limits.hosts
        if size_of(box) * dtype.itemsize >= BORROWED_FROM and hosts[owner] == hosts[self.device]:
            out = self.empty(shape_of(box), dtype) if out is None else out
            if owner == self.device:
                return self.store.read_into(self.worker.shards[name], box, out)
            if self._borrow(owner, out, "parts", self.order.run, name, box):
                return self._counted(out)
        return self._ask([owner], "read", name, box)

    def take(
        self, source: Read, dtype: np.dtype, axes: Sequence[int], indices: Sequence[np.ndarray], rest: Box
    ) -> np.ndarray:
        """The owners do the indexing, so only indices and the elements that they name travel."""

        def from_owner(cell: Sequence[int], own: Sequence[np.ndarray], part: Box) -> np.ndarray:
            return self._ask(source.layout.cell_owners(cell), "take", self.name(source.slot), axes, own, part)

        return take_by_cells(source.layout.cuts, axes, indices, rest, dtype, from_owner)

    def notes(self, source: Read) -> list[Any]:
        """The notes on each non-empty shard of an array, in order."""
        layout = source.layout
        cells = [owners for cell, owners in layout.cells() if math.prod(shape_of(layout.cell_box(cell)))]
        return [self._ask(owners, "notes", self.name(source.slot)) for owners in cells]

    def _choose(self, owners: Sequence[int]) -> int:
        if self.device in owners:
            return self.device
        hosts = self.limits.hosts
        near = [owner for owner in owners if hosts[owner] == hosts[self.device]] or owners
        return near[self.device % len(near)]

    def _ask(self, owners: Sequence[int], method: str, *args: Any) -> Any:
        if (owner := self._choose(owners)) == self.device:
            return getattr(self.worker, method)(self.order.run, *args)
        answer = self.request(owner, method, self.order.run, *args)
        return self._counted(answer) if isinstance(answer, np.ndarray) else answer

    def _counted(self, received: np.ndarray) -> np.ndarray:
        with self._counting:
            self.worker.counts["bytes_moved"] += received.nbytes
        return received
