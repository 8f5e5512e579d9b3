"""The driver's calls to its devices: waiting for them, giving up on them, counting, and freeing."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sharded.graph.placing import StaleArrayError
from sharded.runtime.backend import Backend, DeviceLostError, Ticket
from sharded.runtime.execution import Name, Reply
from sharded.sharding.box import Shape
from sharded.sharding.layout import Layout

Call = tuple[int, str, tuple]
"""A device, a method of its worker, and the arguments."""

FREE_AFTER_S = 0.05
ABORT_PATIENCE_S = 1.0
WATCH_EVERY_S = 0.2


@dataclass(frozen=True)
class Stats:
    """Running totals since `sh.init`, over all devices. They can also be looked up by name, as in a dict."""

    bytes_moved: int = 0
    """Array data sent from device to device."""
    bytes_to_driver: int = 0
    bytes_read: int = 0
    """From files, after decompression."""
    bytes_spilled: int = 0
    driver_calls: int = 0
    """Calls to a device that run, upload or fetch something. Housekeeping is not counted."""
    recoveries: int = 0
    peak_bytes_per_device: int = 0
    """The most that any device has had in memory: its stored blocks, plus the scratch reserved for a stage."""
    bytes_held: int = 0
    """What the live arrays take now, in memory or spilled."""

    def __getitem__(self, name: str) -> int:
        return vars(self)[name]

    def keys(self) -> Iterable[str]:
        return vars(self).keys()


class Held:
    """A claim on an array that the devices hold. Its blocks are freed when this dies."""

    def __init__(self, dispatcher: Dispatcher, name: Name, layout: Layout, block: Shape) -> None:
        self.dispatcher, self.name, self.layout, self.block = dispatcher, name, layout, block

    def __del__(self) -> None:
        self.dispatcher.discard([self.name], self.layout.devices)


class Dispatcher:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.lock = threading.RLock()
        """Held for a whole run, so that threads take turns."""
        self.serials = itertools.count()
        self.totals: Counter[str] = Counter()
        self.closed = False
        self._peak_bytes = 0
        self._held_bytes = [0] * len(backend.hosts)
        # Finalizers run anywhere, even under a lock, so they touch only these two, which are reentrant.
        self._dead: deque[tuple[Sequence[Name], Sequence[int]]] = deque()
        self._deaths: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._unfreed: dict[int, list[Name]] = defaultdict(list)
        threading.Thread(target=self._free_when_idle, name="sharded-reaper", daemon=True).start()

    def discard(self, names: Sequence[Name], devices: Sequence[int]) -> None:
        """The names are freed with the next run, or shortly if none comes."""
        if not self.closed:
            self._dead.append((names, devices))
            if self._deaths.empty():
                self._deaths.put(None)

    def take_frees(self, devices: Iterable[int] | None = None) -> dict[int, list[Name]]:
        while self._dead:
            names, holders = self._dead.popleft()
            for device in holders:
                self._unfreed[device] += names
        return {
            device: self._unfreed.pop(device, []) for device in (list(self._unfreed) if devices is None else devices)
        }

    def free_now(self, devices: Iterable[int] | None = None) -> None:
        calls = [(device, "free", (names,)) for device, names in self.take_frees(devices).items()]
        for _ in self.replies(calls, counted=False):
            pass

    def _free_when_idle(self) -> None:
        while not self.closed:
            self._deaths.get()
            time.sleep(FREE_AFTER_S)
            with self.lock, contextlib.suppress(DeviceLostError, StaleArrayError):  # the next run will find out
                if not self.closed:
                    self.free_now()

    def replies(
        self,
        calls: Iterable[Call],
        *,
        run: int | None = None,
        window: int | None = None,
        watch: Callable[[], None] | None = None,
        counted: bool = True,
    ) -> Iterator[tuple[Call, Reply]]:
        """Makes calls, at most `window` at a time. On any failure, Ctrl-C included, aborts `run` everywhere."""
        backend, unsent = self.backend, iter(calls)
        pending: dict[Ticket, Call] = {}
        try:
            while True:
                for call in itertools.islice(unsent, window and window - len(pending)):
                    pending[backend.submit(call[0], call[1], *call[2])] = call
                    self.totals["driver_calls"] += counted
                if not pending:
                    return
                done = backend.wait(list(pending), WATCH_EVERY_S)
                if self.closed:
                    raise StaleArrayError
                if watch and not done:
                    watch()
                for ticket in done:
                    call = pending.pop(ticket)
                    yield call, self._account(call[0], backend.result(ticket))
        except BaseException:
            if run is not None:
                self._abort(run, pending)
            raise

    def _account(self, device: int, reply: Reply) -> Reply:
        self.totals.update(reply.counts)
        self.totals["bytes_to_driver"] += sum(array.nbytes for array in reply.fetched)
        self._peak_bytes = max(self._peak_bytes, reply.peak_bytes)
        self._held_bytes[device] = reply.held_bytes
        return reply

    def _abort(self, run: int, pending: dict[Ticket, Any]) -> None:
        """A device that is done, or has failed, may still have peers waiting on it, so all are told."""
        for device in range(len(self.backend.hosts)):
            self.backend.interject(device, "abort", run)
        deadline = time.monotonic() + ABORT_PATIENCE_S
        while pending and (left := deadline - time.monotonic()) > 0:
            for ticket in self.backend.wait(list(pending), left):
                del pending[ticket]

    def stats(self) -> Stats:
        with self.lock:
            self.free_now(range(len(self.backend.hosts)))
            return Stats(**self.totals, peak_bytes_per_device=self._peak_bytes, bytes_held=sum(self._held_bytes))

    def close(self) -> None:
        self.closed = True
        self._deaths.put(None)
        with self.lock, contextlib.closing(self.backend):  # a run on another thread sees `closed`, and gives up
            closing = {self.backend.submit(device, "close"): None for device in range(len(self.backend.hosts))}
            self._abort(next(self.serials), closing)
