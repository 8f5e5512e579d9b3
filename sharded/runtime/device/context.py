"""One run on one device: its bindings, and reading any box of any array, wherever that lies."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sharded.kernels.fused.copying import Copier, plain_copy
from sharded.kernels.points import empty_selection, take_by_cells
from sharded.runtime.backend import Peers
from sharded.runtime.device.state import BORROWED_FROM, DeviceState
from sharded.runtime.device.timeline import Timeline
from sharded.runtime.memory.block_store import Block
from sharded.runtime.protocol import FromPeer, Message, Name, Order, Parts, R, message
from sharded.sharding.box import Box, blocks, contains, fit_block, index_within, shape_of, size_of, whole
from sharded.stages.ir import Read
from sharded.storage.remote.uploads import Uploads


class Execution:
    """One run on one device: what its stages use to read their inputs and to store their results."""

    def __init__(self, state: DeviceState, order: Order, constants: Sequence[np.ndarray] = ()) -> None:
        self.arguments = (*order.arguments, *constants)
        self.state, self.order = state, order
        self.device, self.store, self.limits = state.device, state.store, state.limits
        self.empty = state.store.pool.empty
        self.origin: int | None = None
        """The entry that an error came from."""
        self.timeline = Timeline(state.peers, state.totals) if order.profiled else None
        self.peers: Peers = self.timeline or state.peers
        self.uploads = Uploads(check=functools.partial(state.check, order.run))
        self._counting = threading.Lock()  # a loop may read ahead on another thread
        self._preloaded: dict[tuple[Name, Box], np.ndarray] = {}

    def name(self, slot: int) -> Name:
        inputs = self.order.inputs
        return inputs[slot] if slot < len(inputs) else (self.order.run, slot)

    def check(self) -> None:
        """Raises if the driver has given this run up."""
        self.state.check(self.order.run)

    def tick(self) -> None:
        """Called before each block."""
        self.check()
        self.state.blocks_done += 1

    def own_block(self, source: Read, box: Box) -> Block | None:
        shard = self.state.shards.get(self.name(source.slot))
        return None if shard is None else shard.blocks.get(box)

    def read(
        self, source: Read, dtype: np.dtype, box: Box, out: np.ndarray | None = None, copy: Copier = plain_copy
    ) -> np.ndarray:
        """A non-empty box, which must not be written to. If it has to be put together or fetched, that is in `out`."""
        name = self.name(source.slot)
        if self._preloaded and (data := self._preloaded.pop((name, box), None)) is not None:
            return data
        own = source.layout.boxes.get(self.device)
        if own is not None and contains(own, box):
            return self.store.read(self.state.shards[name], box, out, copy)
        elements = self.limits.transfer_bytes // max(1, dtype.itemsize)
        parts = list(source.layout.locate(box))
        if out is None and len(parts) == 1 and size_of(box) <= elements:
            return np.asarray(self._fetch(parts[0][1], name, box, dtype, None, copy), order="C")  # as it is off a wire
        out = self.empty(shape_of(box), dtype) if out is None else out
        for part, owners in parts:
            for positions in blocks(whole(shape_of(part)), fit_block(shape_of(part), elements)):
                piece = tuple(span[own.start : own.stop] for span, own in zip(part, positions))
                target = out[index_within(piece, box)]
                if (data := self._fetch(owners, name, piece, dtype, target, copy)) is not target:
                    copy(target, data)
        return out

    def preload(self, wanted: Iterable[tuple[Read, np.dtype, Box]]) -> None:
        """Fetches small boxes, each of which is then read once, with one call to each device that has any whole."""
        by_owner = defaultdict(list)
        for source, dtype, box in wanted:
            if (key := (self.name(source.slot), box)) in self._preloaded or dtype.hasobject:
                continue
            (_, owners), *others = source.layout.locate(box)
            if not others and self.device not in owners:
                by_owner[self.limits.sender(owners, self.device)].append((key, dtype))
        for owner, own in by_owner.items():
            packed, offset = self.ask(owner, message(FromPeer.read_packed, self.order.run, [key for key, _ in own])), 0
            for key, dtype in own:
                self._preloaded[key] = data = np.ndarray(shape_of(key[1]), dtype, packed, offset)
                offset += data.nbytes

    def _fetch(
        self, owners: Sequence[int], name: Name, box: Box, dtype: np.dtype, out: np.ndarray | None, copy: Copier
    ) -> np.ndarray:
        """A box that one device has all of. It arrives in `out` where that spares a copy."""
        owner, hosts = self.limits.sender(owners, self.device), self.limits.hosts
        if size_of(box) * dtype.itemsize >= BORROWED_FROM and hosts[owner] == hosts[self.device]:
            out = self.empty(shape_of(box), dtype) if out is None else out
            if owner == self.device:
                return self.store.read_into(self.state.shards[name], box, out, copy)
            if self.peers.borrow(owner, out, message(FromPeer.parts, self.order.run, name, box), copy):
                self._count(out)
                return out
        return self.ask(owner, message(FromPeer.read, self.order.run, name, box))

    def take(
        self, source: Read, dtype: np.dtype, axes: Sequence[int], indices: Sequence[np.ndarray], rest: Box
    ) -> np.ndarray:
        """The owners do the indexing, so only indices and the elements that they name travel."""
        name = self.name(source.slot)

        def from_owner(cell: Sequence[int], own: Sequence[np.ndarray], part: Box, out: np.ndarray) -> None:
            owner = self.limits.sender(source.layout.cell_owners(cell), self.device)
            if owner == self.device:
                self.store.take(self.state.shards[name], axes, own, part, out)
            else:
                self.fill(owner, out, message(FromPeer.take, self.order.run, name, axes, own, part))

        out = empty_selection(self.empty, axes, len(indices[0]), rest, dtype)
        return take_by_cells(source.layout.cuts, axes, indices, rest, out, from_owner, self.empty)

    def fill(self, owner: int, out: np.ndarray, parts: Message[Parts]) -> np.ndarray:
        """Puts the parts that another device answers with in their places."""
        is_near = self.limits.hosts[owner] == self.limits.hosts[self.device]
        if not (out.nbytes >= BORROWED_FROM and is_near and self.peers.borrow(owner, out, parts, plain_copy)):
            for index, part in self.peers.request(owner, parts):
                out[index] = part
        self._count(out)
        return out

    def notes(self, source: Read) -> list[Any]:
        """The notes on each non-empty shard of an array, in order."""
        ask = message(FromPeer.notes, self.order.run, self.name(source.slot))
        return [self.ask(self.limits.sender(owners, self.device), ask) for owners in source.layout.filled_owners]

    def ask(self, owner: int, message: Message[R]) -> R:
        if owner == self.device:
            return message.deliver(self.state)
        answer = self.peers.request(owner, message)
        if isinstance(answer, np.ndarray):
            self._count(answer)
        return answer

    def _count(self, received: np.ndarray) -> None:
        with self._counting:
            self.state.counts["bytes_moved"] += received.nbytes
