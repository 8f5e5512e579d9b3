"""The shards that a device holds, and how its peers wait for them."""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sharded.runtime.backend import THIS_THREAD, NotYet, Peers
from sharded.runtime.device.turns import TURNS, Sleeper
from sharded.runtime.memory.block_store import BlockStore, Shard
from sharded.runtime.protocol import Leg, Name, Parts, Position, Progress, R
from sharded.sharding.box import Box, shape_of
from sharded.stages.limits import BORROWED_FROM, Limits
from sharded.stages.schedule import Halo


class RunAbortedError(RuntimeError):
    """Ends a device's part in a run that the driver has given up."""


class DeviceState:
    """The part of a worker that its compute thread shares with the threads that answer peers."""

    def __init__(self, device: int, limits: Limits, peers: Peers, spill_dir: str | None) -> None:
        self.device, self.limits, self.peers = device, limits, peers
        self.store = BlockStore(limits, spill_dir)
        self.shards: dict[Name, Shard] = {}
        self.counts: Counter[str] = Counter()
        self.blocks_done = 0
        self._unfinished: dict[Name, Shard] = {}
        self._released: set[Name] = set()
        """What the latest run has made and freed again."""
        self._lock = threading.Lock()
        self._waiting: dict[Callable[[], None], Callable[[], bool]] = {}
        """What wakes each thread or parked request that waits for this device, with what it waits for."""
        self._aborted = -1
        self._began = (-1, 0, 0)
        """The last run and stage that this device has begun, and its `blocks_done` by then."""
        self._passed: Position = (-1, 0)
        """The last run and stage that this device has finished."""
        self.has_inner_arrays = False
        """Whether a loop may have left arrays behind, which the driver knows nothing of."""

    # On the compute thread.

    def pass_to(self, position: Position) -> None:
        self._passed = position
        self._notify()

    def begin(self, name: Name, dtype: np.dtype) -> Shard:
        shard = self._unfinished[name] = Shard(dtype)
        return shard

    def publish(self, name: Name) -> None:
        self.shards[name] = self._unfinished.pop(name)
        self._notify()

    def pass_on(self, name: Name, notes: object) -> None:
        """Lets peers have the notes of the next leg."""
        self.shards[name].notes += (notes,)
        self._notify()

    def trim(self, name: Name, halo: Halo) -> None:
        """Frees an array but for the halo, which peers may still read."""
        if (shard := self.shards.get(name)) is not None:
            self.shards[name] = self.store.remains(shard, halo.slabs(self.device))
            self.store.free(shard)

    def totals(self) -> Counter[str]:
        return self.counts + Counter(bytes_spilled=self.store.spilled_bytes, blocks=self.blocks_done)

    def check(self, run: int) -> None:
        if run <= self._aborted:
            raise RunAbortedError

    # Beside it.

    def abort(self, run: int) -> None:
        with self._lock:
            self._aborted = max(self._aborted, run)
        self._notify()

    def progress(self) -> Progress:
        run, stage, before = self._began
        blocks = max(0, self.blocks_done - before - 1)  # a block is counted as it begins
        return Progress(run, stage, blocks, self.counts["bytes_read"], self.store.spilled_bytes, self.store.used_bytes)

    def allocate(self, nbytes: int) -> np.ndarray:
        return self.store.pool.empty((nbytes,), np.dtype(np.uint8))

    def read(self, run: int, name: Name, box: Box) -> np.ndarray:
        return self._served(self.store.read, run, name, box)

    def read_packed(self, run: int, boxes: Sequence[tuple[Name, Box]]) -> np.ndarray:
        return np.frombuffer(b"".join([self.read(run, name, box).tobytes() for name, box in boxes]), np.uint8)

    def parts(self, run: int, name: Name, box: Box) -> Parts:
        return self._served(lambda shard, box: list(self.store.parts(shard, box)), run, name, box)

    def take(self, run: int, name: Name, axes: Sequence[int], at: Sequence[np.ndarray], rest: Box) -> Parts:
        shard = self._shard(run, name)
        out = self.store.pool.empty((len(at[0]), *shape_of(rest)), shard.dtype)
        return [((...,), self.store.take(shard, axes, at, rest, out))]

    def records(self, run: int, name: Name, lane: Box, bucket: int, rows: range) -> Parts:
        return self._shard(run, name).buckets[lane].parts(bucket, rows, BORROWED_FROM)

    def notes(self, run: int, name: Name, leg: Leg) -> Any:
        shard = self._shard(run, name)
        if len(shard.notes) <= leg:
            self._wait(run, lambda: len(shard.notes) > leg)
        return shard.notes[leg]

    def wait_until_passed(self, position: Position) -> None:
        self._wait(position[0], lambda: self._passed >= position)

    def _served(self, read: Callable[[Shard, Box], R], run: int, name: Name, box: Box) -> R:
        """Starts again if the shard was trimmed meanwhile, whatever came of reading it."""
        while True:
            shard = self.shards.get(name) or self._shard(run, name)
            try:
                answer = read(shard, box)
            except Exception:
                if self.shards.get(name) is shard:
                    raise
            else:
                if self.shards.get(name) is shard:
                    return answer

    def _shard(self, run: int, name: Name) -> Shard:
        """Waits only for an array that this run has yet to make here."""
        if name not in self.shards:
            self._wait(run, lambda: name in self.shards or name in self._released or name[0] != run)
        if (shard := self.shards.get(name)) is None:
            raise RuntimeError(
                f"device {self.device} freed array {name} before run {run} had read it: this is a bug in sharded"
            )
        return shard

    def _wait(self, run: int, ready: Callable[[], bool]) -> None:
        if not ready():
            subscribe = functools.partial(self._subscribe, lambda: ready() or run <= self._aborted)
            if THIS_THREAD.parks:
                self.check(run)
                raise NotYet(subscribe)
            sleeper = Sleeper(TURNS.mine)
            subscribe(functools.partial(TURNS.wake, sleeper))
            TURNS.sleep(sleeper)
        self.check(run)

    def _subscribe(self, ready: Callable[[], bool], wake: Callable[[], None]) -> Callable[[], None]:
        def cancel() -> None:
            with self._lock:
                self._waiting.pop(wake, None)

        with self._lock:
            self._waiting[wake] = ready
        self._notify()  # in case it has come about meanwhile
        return cancel

    def _notify(self) -> None:
        """Called after each change. It wakes only the threads that can go on, since each costs a switch."""
        if self._waiting:
            with self._lock:
                for wake in [wake for wake, ready in self._waiting.items() if ready()]:
                    del self._waiting[wake]
                    wake()
