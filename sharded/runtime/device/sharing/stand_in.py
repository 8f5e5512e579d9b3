"""Lets a device read arrays just as another would: from the same peers, and with the same strides."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from sharded.kernels.fused.copying import Copier, plain_copy
from sharded.runtime.device.context import Execution
from sharded.runtime.device.script import Memo
from sharded.runtime.device.state import DeviceState
from sharded.runtime.memory.block_store import Shard
from sharded.runtime.protocol import FromPeer, Message, Name, Parts, R, message
from sharded.sharding.box import Box, shape_of, size_of
from sharded.stages.limits import BORROWED_FROM
from sharded.stages.loop import Loop


def count_taken(execution: Execution, nbytes: int) -> None:
    execution.state.counts["bytes_moved_by_taking"] += nbytes


def fetch(execution: Execution, holder: int, name: Name, box: Box, out: np.ndarray) -> np.ndarray:
    """A box of a peer's array that no plan has asked for."""
    hosts, run = execution.limits.hosts, execution.order.run
    is_near = out.nbytes >= BORROWED_FROM and hosts[holder] == hosts[execution.device]
    if not (is_near and execution.peers.borrow(holder, out, message(FromPeer.parts, run, name, box), plain_copy)):
        out[...] = execution.peers.request(holder, message(FromPeer.read, run, name, box))
    count_taken(execution, out.nbytes)
    return out


def standing_in(execution: Execution, owner: int, loop: Loop, room: int) -> Execution:
    """The owner's run of a loop, on this device. Up to `room` bytes of the owner's blocks are kept."""
    state, copies = StandIn(execution, owner), _Copies(execution, owner, room)
    for index, read in loop.reads.items():
        name, box = execution.name(read.slot), read.layout.boxes.get(owner)
        if box is None or not all(box) or name in state.shards:
            continue
        if box == read.layout.boxes.get(execution.device):
            state.shards[name] = execution.state.shards[name]
            continue
        shard = state.shards[name] = Shard(loop.steps[index].dtype)
        boxes = execution.peers.request(owner, message(FromPeer.block_boxes, execution.order.run, name))
        shard.blocks = {box: _Copy(copies, name, box, shard.dtype) for box in boxes}  # type: ignore[misc]
    other = object.__new__(Execution)
    vars(other).update(vars(execution), state=state, device=owner, peers=state.peers, memo=Memo())
    other.asked, other.preloaded = {}, {}
    return other


class StandIn(DeviceState):
    """The state of a device, but with the number and the shards of another. Its blocks count as the other's."""

    def __init__(self, execution: Execution, owner: int) -> None:
        self._state = execution.state
        self.device, self.shards, self.peers, self.blocks_done = owner, {}, _Peers(execution), 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)


class _Peers:
    """The owner's peers, of which this device is one. Those on the owner's host need not be on this one's."""

    def __init__(self, execution: Execution) -> None:
        self._execution, self._peers = execution, execution.peers
        self.gives_views = execution.peers.gives_views

    def request(self, device: int, message: Message[R]) -> R:
        is_here = device == self._execution.device
        return message.deliver(self._execution.state) if is_here else self._peers.request(device, message)

    def begin(self, device: int, message: Message[R]) -> Callable[[], R]:
        is_here = device == self._execution.device
        return (lambda: self.request(device, message)) if is_here else self._peers.begin(device, message)

    def borrow(self, device: int, out: np.ndarray, message: Message[Parts], copy: Copier) -> bool:
        hosts, own = self._execution.limits.hosts, self._execution.device
        return device != own and hosts[device] == hosts[own] and self._peers.borrow(device, out, message, copy)


class _Copies:
    """The owner's blocks that were used last. They come whole, since the last bits of a sum can depend on strides."""

    def __init__(self, execution: Execution, owner: int, room: int) -> None:
        self._execution, self._owner, self._room = execution, owner, room
        self._kept: OrderedDict[tuple[Name, Box], np.ndarray] = OrderedDict()
        self._lock = threading.Lock()  # a loop may read ahead on another thread

    def get(self, name: Name, box: Box, dtype: np.dtype) -> np.ndarray:
        with self._lock:
            if (data := self._kept.get((name, box))) is not None:
                self._kept.move_to_end((name, box))
                return data
            self._room -= size_of(box) * dtype.itemsize
            while self._room < 0 and self._kept:
                self._room += self._kept.popitem(last=False)[1].nbytes
            out = self._execution.empty(shape_of(box), dtype)
            self._kept[name, box] = fetch(self._execution, self._owner, name, box, out)
            return out


class _Copy:
    """To a store, a block that is always in memory."""

    __slots__ = ("_copies", "_key")

    def __init__(self, copies: _Copies, name: Name, box: Box, dtype: np.dtype) -> None:
        self._copies, self._key = copies, (name, box, dtype)

    @property
    def data(self) -> np.ndarray:
        return self._copies.get(*self._key)
