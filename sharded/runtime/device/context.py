"""One run on one device: its bindings, and reading any box of any array, wherever that lies."""

from __future__ import annotations

import functools
import operator
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from sharded.kernels.fused.copying import Copier, plain_copy
from sharded.kernels.points import empty_selection, take_by_cells
from sharded.runtime.backend import Peers
from sharded.runtime.device.patterns.trees import branch_of
from sharded.runtime.device.patterns.window import in_window, rotation
from sharded.runtime.device.script import CALL_BYTES, Memo, Script
from sharded.runtime.device.state import DeviceState
from sharded.runtime.device.timeline import Timeline
from sharded.runtime.memory.block_store import Block
from sharded.runtime.protocol import FromPeer, Leg, Message, Name, Order, Parts, Position, R, message
from sharded.sharding.box import Box, blocks, clip, contains, fit_block, index_within, shape_of, size_of, whole
from sharded.stages.limits import BORROWED_FROM
from sharded.stages.loop import Read
from sharded.stages.stage import Stage
from sharded.storage.remote.uploads import Uploads

S = TypeVar("S")

_READ = FromPeer.read.__name__
Piece = tuple[int, int, Box]
"""An owner, a slot and a box."""
Fill = tuple[int, np.ndarray, Message[Parts]]
"""An owner, where its answer goes, and the request."""
_BRANCH_PASSED, _ALL_PASSED = -3, -2
"""Added to a position, they come after it and before any stage or step that follows."""


class Execution:
    """One run on one device: what its stages use to read their inputs and to store their results."""

    def __init__(
        self, state: DeviceState, order: Order, constants: Sequence[np.ndarray] = (), memo: Memo | None = None
    ) -> None:
        self.arguments = (*order.arguments, *constants)
        self.state, self.order, self.inputs = state, order, order.inputs
        self.path: tuple[int, ...] = ()
        """For each loop that it is inside: the stage before that, and the step."""
        self.stage = self.reserved = 0
        self.device, self.store, self.limits = state.device, state.store, state.limits
        self.memo = memo or Memo()
        self.empty = state.store.pool.empty
        self.origin: int | None = None
        """The entry that an error came from."""
        self.timeline = Timeline(state.peers, state.totals) if order.profiled else None
        self.peers: Peers = self.timeline or state.peers
        self.uploads = Uploads(check=functools.partial(state.check, order.run))
        self._counting = threading.Lock()  # a loop may read ahead on another thread
        self.preloaded: dict[tuple[Name, Box], np.ndarray] = {}
        self.asked: dict[tuple[Name, Box], Callable[[], np.ndarray]] = {}
        """The small boxes that are on their way."""
        self.loose: dict[int, np.ndarray] = {}
        """The blocks of the loose arrays, by slot. They count as `reserved`."""

    def name(self, slot: int) -> Name:
        inputs = self.inputs
        return inputs[slot] if 0 <= slot < len(inputs) else (self.order.run, slot, *self.path)

    def inner(self, path: tuple[int, ...], reserved: int) -> Execution:
        """That of one step of a loop, which keeps so much scratch of its own. The loop binds its inputs."""
        inner = object.__new__(Execution)
        vars(inner).update(vars(self), path=path, reserved=self.reserved + reserved, timeline=None, inputs=())
        inner.loose = {}
        return inner

    def check(self) -> None:
        """Raises if the driver has given this run up."""
        self.state.check(self.order.run)

    def tick(self) -> None:
        """Called before each block."""
        self.check()
        self.state.blocks_done += 1

    def scripts(self, stage: S, prepare: Callable[[S, DeviceState], Iterable[Script]]) -> Iterable[Script]:
        """Those of a stage: as they are remembered, or else each prepared just before it runs."""
        kept = self.memo.kept.get(id(stage))
        return self.memo.keeping(stage, prepare(stage, self.state)) if kept is None else kept

    def own_block(self, source: Read, box: Box) -> Block | None:
        shard = self.state.shards.get(self.name(source.slot))
        return None if shard is None else shard.blocks.get(box)

    def read(
        self, source: Read, dtype: np.dtype, box: Box, out: np.ndarray | None = None, copy: Copier = plain_copy
    ) -> np.ndarray:
        """A non-empty box, which must not be written to. If it has to be put together or fetched, that is in `out`."""
        return prepare_read(self.state, source, dtype, box, copy)(self, out)

    def ask_ahead(self, pieces: Iterable[Piece]) -> None:
        """Asks owners for small boxes of slots, which then come side by side, and while this device computes."""
        for owner, slot, box in pieces:
            if (key := (self.name(slot), box)) not in self.asked and key not in self.preloaded:
                self.asked[key] = self._begin(owner, *key)

    def _begin(self, owner: int, name: Name, box: Box) -> Callable[[], np.ndarray]:
        return self.peers.begin(owner, Message(_READ, (self.order.run, name, box)))

    def _in_window(self, name: Name, pieces: Sequence[tuple[int, Box]]) -> Iterator[np.ndarray]:
        """Small boxes of other devices, of which several are on their way at a time."""
        asked = self.asked
        waits = (asked.pop((name, box)) if (name, box) in asked else self._begin(at, name, box) for at, box in pieces)
        return map(self._count, in_window(waits, self.limits.tuning.fetches))

    def read_each(self, wanted: Sequence[tuple[Read, np.dtype, Box]]) -> Iterator[tuple[int, np.ndarray]]:
        """Boxes that each lie with one owner, and their numbers: in rotated order, and the small ones in a window."""
        owners = [self.limits.sender(next(source.layout.locate(box))[1], self.device) for source, _, box in wanted]

        def begin(number: int) -> Callable[[], tuple[int, np.ndarray]]:
            (source, dtype, box), owner = wanted[number], owners[number]
            if not _is_small(self.state, owner, box, dtype):
                return lambda: (number, self.read(source, dtype, box))
            wait = self._begin(owner, self.name(source.slot), box)
            return lambda: (number, self._count(np.asarray(wait(), order="C")))

        return in_window(map(begin, rotation(self.device, owners)), self.limits.tuning.fetches)

    def _piece(self, owner: int, name: Name, box: Box) -> np.ndarray:
        if self.asked and (wait := self.asked.pop((name, box), None)):
            return self._count(wait())
        return self.ask(owner, Message(_READ, (self.order.run, name, box)))

    def _fetch(self, owner: int, name: Name, box: Box, out: np.ndarray, copy: Copier) -> np.ndarray:
        """A large box that one device on this host has all of. It arrives in `out` where that spares a copy."""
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
        name, fills = self.name(source.slot), list[Fill]()

        def from_owner(cell: Sequence[int], own: Sequence[np.ndarray], part: Box, out: np.ndarray) -> None:
            owner = self.limits.sender(source.layout.cell_owners(cell), self.device)
            if owner == self.device:
                self.store.take(self.state.shards[name], axes, own, part, out)
            else:
                fills.append((owner, out, message(FromPeer.take, self.order.run, name, axes, own, part)))

        out = empty_selection(self.empty, axes, len(indices[0]), rest, dtype)
        finish = functools.partial(self.fill_all, fills)
        return take_by_cells(source.layout.cuts, axes, indices, rest, out, from_owner, self.empty, finish=finish)

    def fill_all(self, fills: Sequence[Fill]) -> None:
        """Puts the parts that other devices answer with in their places. The answers in flight are no larger."""
        limits = self.limits
        if self.peers.gives_views:  # nothing is in flight
            for owner, out, parts in fills:
                self._fill(out, self.peers.request(owner, parts))
            return

        def begin(owner: int, out: np.ndarray, parts: Message[Parts]) -> Callable[[], None]:
            is_near = limits.hosts[owner] == limits.hosts[self.device]
            wait = self.peers.begin(owner, parts) if out.nbytes < limits.small_piece_bytes(is_near) else None

            def fill() -> None:
                may_borrow = out.nbytes >= BORROWED_FROM and is_near
                if may_borrow and self.peers.borrow(owner, out, parts, plain_copy):
                    self._count(out)
                else:
                    self._fill(out, wait() if wait else self.peers.request(owner, parts))

            return fill

        order = rotation(self.device, [owner for owner, _, _ in fills])
        deque(in_window((begin(*fills[number]) for number in order), limits.tuning.fetches), 0)

    def _fill(self, out: np.ndarray, parts: Parts) -> None:
        for index, part in parts:
            out[index] = part
        self._count(out)

    def ask_all(self, owners: Sequence[int], message: Message[R]) -> list[R]:
        """For answers that are small, and have no array data."""
        if self.peers.gives_views or len(owners) <= 2:  # there is nothing to overlap
            return [self.ask(owner, message) for owner in owners]

        def begin(owner: int) -> Callable[[], R]:
            return (lambda: message.deliver(self.state)) if owner == self.device else self.peers.begin(owner, message)

        order = rotation(self.device, owners)
        answers = dict(zip(order, in_window((begin(owners[number]) for number in order), self.limits.tuning.fetches)))
        return [answers[number] for number in range(len(owners))]

    def notes(
        self, stage: Stage, source: Read, digest: Callable[[list[Any]], R], few: Sequence[tuple[int, ...]] | None = None
    ) -> R:
        """What `digest` makes of the notes on each non-empty shard, in order. Every device of the stage must ask.

        They go up some trees, whose roots digest them, and that comes down again. If they are few, or this device
        needs only those of a `few` cells, it asks their owners itself.
        """
        name, width, cells = self.name(source.slot), self.limits.tuning.fetches, source.layout.filled_owners

        def of(owners: Sequence[int], leg: Leg) -> list[Any]:
            return self.ask_all(owners, message(FromPeer.notes, self.order.run, name, leg))

        if few is not None or len(cells) <= width:
            return digest(
                of([self.limits.sender(own, self.device) for own in (cells if few is None else few)], Leg.OWN)
            )
        children, parent, roots = branch_of(self.device, stage.members, width)
        notes = {self.device: self.state.shards[name].notes[Leg.OWN]}
        self.state.pass_on(name, notes := functools.reduce(operator.ior, of(children, Leg.UP), notes))
        if parent is None:
            notes = functools.reduce(operator.ior, of(roots, Leg.UP), {})
            result = digest([notes[owners[0]] for owners in cells])
        else:
            (result,) = of([parent], Leg.DOWN)
        self.state.pass_on(name, result)
        return result

    def wait_for_all(self, readers: Sequence[int], position: Position, is_needed: bool) -> None:
        """Until the ascending `readers` have passed a position that this device has, if that `is_needed` here.

        Many wait along trees, so every one of them must call this.
        """

        def wait(devices: Sequence[int], *leg: int) -> None:
            others = [device for device in devices if device != self.device]
            self.ask_all(others, message(FromPeer.wait_until_passed, (*position, *leg)))

        if len(readers) <= (width := self.limits.tuning.fetches):
            wait(readers if is_needed else ())
        elif self.device not in readers:
            wait([readers[self.device % len(readers)]] if is_needed else (), _ALL_PASSED)
        else:
            children, parent, roots = branch_of(self.device, readers, width)
            wait(children, _BRANCH_PASSED)
            self.state.pass_to((*position, _BRANCH_PASSED))
            if parent is None:
                wait(roots, _BRANCH_PASSED)
            else:
                wait([parent], _ALL_PASSED)
            self.state.pass_to((*position, _ALL_PASSED))

    def ask(self, owner: int, message: Message[R]) -> R:
        if owner == self.device:
            return message.deliver(self.state)
        answer = self.peers.request(owner, message)
        if isinstance(answer, np.ndarray):
            self._count(answer)
        return answer

    def _count(self, received: np.ndarray) -> np.ndarray:
        with self._counting:
            self.state.counts["bytes_moved"] += received.nbytes
        return received


Reader = Callable[[Execution, np.ndarray | None], np.ndarray]
"""Reads a box, as `Execution.read` does with this `out`."""


def prepare_read(
    state: DeviceState,
    source: Read,
    dtype: np.dtype,
    box: Box,
    copy: Copier,
    script: Script | None = None,
    ahead: list[Piece] | None = None,
) -> Reader:
    """A `script` is charged for what the reader holds of its parts. Those to `ask_ahead` for are added to `ahead`."""
    own = source.layout.boxes.get(state.device)
    if own is not None and contains(own, box):
        return _prepare_own_read(state, source, own, box, copy)
    limits, slot, make = state.limits, source.slot, state.store.pool.maker(shape_of(box), dtype)
    elements = limits.transfer_bytes // max(1, dtype.itemsize)
    pieces = []
    for part, owners in source.layout.locate(box):
        owner, shape = limits.sender(owners, state.device), shape_of(part)
        is_near = limits.hosts[owner] == limits.hosts[state.device]
        for positions in blocks(whole(shape), fit_block(shape, elements)) if size_of(part) > elements else [None]:
            piece = tuple(span[own.start : own.stop] for span, own in zip(part, positions)) if positions else part
            borrows = is_near and size_of(piece) * dtype.itemsize >= BORROWED_FROM
            borrows = borrows and (owner == state.device or not state.peers.gives_views)
            pieces.append((owner, piece, index_within(piece, box), borrows))
    pieces = [pieces[number] for number in rotation(state.device, [each[0] for each in pieces])]
    if script is not None:
        script.nbytes += CALL_BYTES * len(pieces)
    small = [each for each in pieces if not state.peers.gives_views and _is_small(state, *each[:2], dtype)]
    if ahead is not None:
        ahead += [(owner, slot, piece) for owner, piece, _, _ in small][: limits.tuning.fetches - len(ahead)]
    small = small if len(small) > 1 else []
    windowed = [(owner, piece) for owner, piece, _, _ in small]
    others = [each for each in pieces if not (small and _is_small(state, *each[:2], dtype))]

    def read(execution: Execution, out: np.ndarray | None) -> np.ndarray:
        name = execution.name(slot)
        if execution.preloaded and (data := execution.preloaded.pop((name, box), None)) is not None:
            return data
        if out is None and len(pieces) == 1:
            owner, _, _, borrows = pieces[0]
            if borrows:
                return np.asarray(execution._fetch(owner, name, box, make(), copy), order="C")
            return np.asarray(execution._piece(owner, name, box), order="C")  # as it is off a wire
        out = make() if out is None else out
        for (_, _, index, _), data in zip(small, execution._in_window(name, windowed)) if small else ():
            copy(out[index], data)
        for owner, piece, index, borrows in others:
            if not borrows:
                copy(out[index], execution._piece(owner, name, piece))
            elif (data := execution._fetch(owner, name, piece, target := out[index], copy)) is not target:
                copy(target, data)
        return out

    return read


def _is_small(state: DeviceState, owner: int, box: Box, dtype: np.dtype) -> bool:
    limits = state.limits
    is_near = limits.hosts[owner] == limits.hosts[state.device]
    return owner != state.device and size_of(box) * dtype.itemsize < limits.small_piece_bytes(is_near)


def small_pieces(state: DeviceState, source: Read, dtype: np.dtype, box: Box) -> list[Piece]:
    """Those of a box that are worth an `ask_ahead`."""
    pieces = ((state.limits.sender(owners, state.device), part) for part, owners in source.layout.locate(box))
    return [(owner, source.slot, part) for owner, part in pieces if _is_small(state, owner, part, dtype)]


def _prepare_own_read(state: DeviceState, source: Read, shard: Box, box: Box, copy: Copier) -> Reader:
    """The block that the box begins in is likely to be there, but some stages store smaller ones than they declare."""
    shards, store, slot = state.shards, state.store, source.slot
    block = shard
    if source.block != source.layout.shape:
        firsts = [span.start // length * length for span, length in zip(box, source.block)]
        block = tuple([clip(own, first, first + length) for own, first, length in zip(shard, firsts, source.block)])
        if not contains(block, box):
            return lambda execution, out: store.read(shards[execution.name(slot)], box, out, copy)
    index = None if block == box else index_within(box, block)

    def read(execution: Execution, out: np.ndarray | None) -> np.ndarray:
        shard = shards[execution.name(slot)]
        if (found := shard.blocks.get(block)) is None or (data := found.data) is None:
            return store.read(shard, box, out, copy)
        return data if index is None else data[index]

    def read_shard(execution: Execution, out: np.ndarray | None) -> np.ndarray:
        """A lone block of the shard's shape is the shard, and need not be looked up: boxes are slow to hash."""
        for found in shards[execution.name(slot)].blocks.values():
            if (data := found.data) is not None and data.shape == shape:
                return data if index is None else data[index]
            break
        return read(execution, out)

    shape = shape_of(shard)
    return read_shard if block == shard else read


def prepare_preload(state: DeviceState, wanted: Iterable[tuple[Read, np.dtype, Box]]) -> Callable[[Execution], None]:
    """Fetches small boxes, each of which is then read once, with one call to each device that has any whole."""
    by_owner = defaultdict(list)
    for source, dtype, box in wanted:
        (_, owners), *others = source.layout.locate(box)
        if not others and state.device not in owners and not dtype.hasobject:
            by_owner[state.limits.sender(owners, state.device)].append((source.slot, box, shape_of(box), dtype))

    def preload(execution: Execution) -> None:
        preloaded = execution.preloaded
        for owner, own in by_owner.items():
            keys = [(execution.name(slot), box) for slot, box, _, _ in own]
            if keys[0] in preloaded:  # with the batch of an earlier stage
                continue
            packed, offset = execution.ask(owner, message(FromPeer.read_packed, execution.order.run, keys)), 0
            for key, (_, _, shape, dtype) in zip(keys, own):
                preloaded[key] = data = np.ndarray(shape, dtype, packed, offset)
                offset += data.nbytes

    return preload
