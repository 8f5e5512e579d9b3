"""The driver's calls to its devices: waiting for them, giving up on them, counting, and freeing."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import queue
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sharded.graph.sharding_rules import StaleArrayError
from sharded.planner.snapshot import Snapshot
from sharded.runtime.backend import Backend, DataLostError, DeviceInfo, DeviceLostError, Ticket
from sharded.runtime.protocol import FromDriver, Message, Name, Place, Reply, message
from sharded.runtime.settings import Settings
from sharded.runtime.stats import Stats
from sharded.sharding.box import Shape
from sharded.sharding.layout import Layout
from sharded.stages.limits import Limits
from sharded.stages.schedule import Schedule
from sharded.storage.stored import StoredArray

T = TypeVar("T")

Call = tuple[int, Message[Reply]]
"""A message, and the device that it goes to."""

RIDES_ON_REPLY = 64 << 10
"""A result up to this size that the user asks for comes back with the run, and the driver remembers it."""
FREE_AFTER_S = 0.05
ABORT_PATIENCE_S = 1.0
STUCK_AFTER_S = 5.0
"""How long after Ctrl-C a device may stay in one block before the next call gives it up."""
WATCH_EVERY_S = 0.2

_log = logging.getLogger("sharded")


class Held:
    """A claim on an array that the devices hold. Its blocks are freed when this dies."""

    lineage: Any
    """Set by the recovery, where devices can be lost."""

    def __init__(self, dispatcher: Dispatcher, name: Name, layout: Layout, block: Shape) -> None:
        self.dispatcher, self.name, self.layout, self.block = dispatcher, name, layout, block
        self._earlier_losses = len(dispatcher.losses)

    @property
    def missing(self) -> set[int]:
        """The devices that have been lost with their shards of it."""
        return self.layout.boxes.keys() & self.dispatcher.losses[self._earlier_losses :]

    def adopt(self, other: Held) -> Held:
        """Takes over the blocks of a rebuilt copy. The copy gets our damaged ones, and frees them when it dies."""
        self.name, other.name, self._earlier_losses = other.name, self.name, other._earlier_losses
        return self

    def __del__(self) -> None:
        self.dispatcher.discard([self.name], self.layout.devices)


class Unawaited(NamedTuple):
    """A run that goes on while the driver records."""

    tickets: Collection[Ticket]
    finish: Callable[[], object]
    """Waits for it, and records what it has made."""
    abandon: Callable[[], None]


class Dispatcher:
    """Sends messages to the devices and waits for them, one run at a time. It also frees arrays and keeps the totals.

    It is enough for devices that cannot be lost. `RecoveringDispatcher` adds what the others need.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend, self.devices = backend, range(len(backend.devices))
        self.lock = threading.RLock()
        """Held for a whole run, so that threads take turns."""
        self.serials = itertools.count()
        self.totals: Counter[str] = Counter()
        self.closed = False
        self.out_of_reach: list[DeviceInfo] = []
        """The devices whose memory the driver has found that it cannot read."""
        self.losses: list[int] = []
        """The devices that have been replaced, in order."""
        self.schedules: dict[int, set[int]] = defaultdict(set)
        """Those that each device remembers."""
        self.cached_schedules: Set[int] = frozenset()
        """Those that the planner remembers, and so may be run again."""
        self.replayed_schedules: weakref.WeakValueDictionary[int, Schedule] = weakref.WeakValueDictionary()
        """Those that replayed functions have, by number."""
        self.unawaited: Unawaited | None = None
        """At most one: a run may read its inputs on any device, so it starts only once all have ended the last."""
        self.has_failed = False
        """Whether an unawaited run has failed. Whoever starts those clears this."""
        self._device_error: int | None = None
        """The id of the latest exception that came from a device."""
        self._stuck_at: float | None = None
        """Set while devices may be busy with work that was aborted: when they are to be given up."""
        self._peak_bytes = 0
        self._held_bytes = [0] * len(backend.devices)
        self._cached_bytes = [0] * len(backend.devices)
        # Finalizers run anywhere, even under a lock, so they touch only these two, which are reentrant.
        self._dead: deque[tuple[Sequence[Place], Sequence[int]]] = deque()
        self._deaths: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._unfreed: dict[int, list[Place]] = defaultdict(list)
        threading.Thread(target=self._free_when_idle, name="sharded-reaper", daemon=True).start()

    def open(self, settings: Settings) -> None:
        """Has a device of each host check and sweep the spill_dir, which need not exist on the driver's."""
        hosts = {info.host: device for device, info in enumerate(self.backend.devices)}
        for host, device in hosts.items():
            check = self.backend.interject(device, message(FromDriver.check_spill_dir, bool(settings.spill_dir)))
            if folder := self.backend.result(check):
                _log.warning(
                    "%s is in memory on node %s, so spilling frees none: choose a spill_dir on a disk", folder, host
                )
        self.sweep(hosts.values())

    def note_resize(self) -> None:
        """Follows the backend, after that has added or ended devices."""
        self.devices = range(count := len(self.backend.devices))
        for figures in self._held_bytes, self._cached_bytes:
            figures[:] = (figures + [0] * count)[:count]

    def share(self, limits: Limits) -> None:
        """Gives all devices these limits."""
        calls = [(device, message(FromDriver.adopt_limits, limits)) for device in self.devices]
        list(self.replies(calls, counted=False))

    def attempt(
        self,
        action: Callable[[], T],
        needs: Sequence[Held] = (),
        snapshot: Snapshot | None = None,
        progress: Callable[[], int] = int,
    ) -> T:
        """Does something with the devices that `needs` some arrays, and that can safely be done again.

        It is not given up while its `progress` grows.
        """
        with self.lock:
            if self.closed:
                raise StaleArrayError
            self.settle()
            for device in self._give_up_stuck_devices():
                _log.warning("device %d was stuck in interrupted work, and goes on in a new thread", device)
            return action()

    def settle(self) -> None:
        """Waits for the unawaited run. If that fails its nodes stay pending, and the run that needs them will raise."""
        with self.lock:
            if (run := self.unawaited) is None or self.closed:
                return
            self._device_error = None
            try:
                self.unawaited = None
                run.finish()
            except BaseException as error:
                if id(error) != self._device_error and not isinstance(error, DeviceLostError | DataLostError):
                    raise
                self.has_failed = True

    def preserve(self, is_replaced: Callable[[StoredArray], bool]) -> None:
        """Called before stored arrays are overwritten, which live ones may have been computed from."""

    def replays_users_code(self, arrays: Sequence[Held]) -> bool:
        """Whether making any of them again would call a user's function."""
        return False

    def sweep(self, devices: Iterable[int], checkpoints: str | None = None) -> None:
        """Has these devices delete what dead processes have left on their disks."""
        list(self.replies([(device, message(FromDriver.sweep, checkpoints)) for device in devices], counted=False))

    def record_upload(self, held: Held, value: np.ndarray) -> None:
        """Called after the attempt that made it."""

    def record_run(self, snapshot: Snapshot, schedule: Schedule, drafts: int, made: Mapping[int, Held]) -> None:
        """Called after the attempt that made them."""

    def record_value(self, held: Held, value: np.ndarray) -> None:
        """Called when a small array has come home."""

    def discard(self, names: Sequence[Place], devices: Sequence[int]) -> None:
        """The names are freed with the next run, or shortly if none comes."""
        if not self.closed:
            self._dead.append((names, devices))
            if self._deaths.empty():
                self._deaths.put(None)

    def take_frees(self, devices: Iterable[int] | None = None) -> dict[int, list[Place]]:
        while self._dead:
            names, holders = self._dead.popleft()
            for device in holders:
                self._unfreed[device] += names
        return {
            device: self._unfreed.pop(device, []) for device in (list(self._unfreed) if devices is None else devices)
        }

    def free_now(self, devices: Iterable[int] | None = None) -> None:
        frees = self.take_frees(devices)
        try:
            calls = [(device, message(FromDriver.free, names)) for device, names in frees.items()]
            for (device, _), _ in self.replies(calls, counted=False):
                del frees[device]
        finally:
            for device, names in frees.items():
                self._unfreed[device] += names

    def _free_when_idle(self) -> None:
        while not self.closed:
            self._deaths.get()
            time.sleep(FREE_AFTER_S)
            with self.lock, contextlib.suppress(DeviceLostError, StaleArrayError):  # the next run will find out
                if self.closed:
                    return
                # It must not settle a run: which nodes are pending would then depend on the clock.
                if self.unawaited and not all(self.backend.wait([each], 0) for each in self.unawaited.tickets):
                    self.discard((), ())  # to look again
                elif not self._still_busy(ABORT_PATIENCE_S):
                    self.free_now()

    def submit(self, call: Call, pending: dict[Ticket, Call], counted: bool = True) -> None:
        pending[self.backend.submit(*call)] = call
        self.totals["driver_calls"] += counted

    def replies(
        self,
        calls: Iterable[Call],
        submitted: dict[Ticket, Call] | None = None,
        *,
        run: int | None = None,
        window: int | None = None,
        watch: Callable[[], None] | None = None,
        counted: bool = True,
    ) -> Iterator[tuple[Call, Reply]]:
        """Makes calls, at most `window` at a time. On any failure, Ctrl-C included, aborts `run` everywhere."""
        backend, unsent = self.backend, iter(calls)
        pending = {} if submitted is None else submitted
        failure = None
        try:
            while True:
                for call in itertools.islice(unsent, window and window - len(pending)):
                    self.submit(call, pending, counted)
                if not pending:
                    return
                done = backend.wait(pending, WATCH_EVERY_S)
                if self.closed:
                    raise StaleArrayError
                if watch and not done:
                    watch()
                for ticket in done:
                    call = pending.pop(ticket)
                    try:
                        reply = backend.result(ticket)
                    except (Exception, SystemExit) as error:  # a user's function may call sys.exit
                        failure = self._device_error = id(error)
                        raise
                    yield call, self._account(call[0], reply, counted)
        except BaseException as error:
            # After a device's error the others are waited for, since giving one up may cost arrays.
            self._give_up_after(math.inf if id(error) == failure else STUCK_AFTER_S)
            if run is not None:
                self._abort(run, pending)
            raise

    def interrupt(self, run: int, pending: dict[Ticket, Call]) -> None:
        self._give_up_after(STUCK_AFTER_S)
        self._abort(run, pending)

    def _give_up_after(self, seconds: float) -> None:
        self._stuck_at = min(self._stuck_at or math.inf, time.monotonic() + seconds)

    def is_idle(self) -> bool:
        """Whether all the devices are out of any work that was aborted."""
        with self.lock:
            return not self.closed and not self.unawaited and not self._still_busy(ABORT_PATIENCE_S)

    def _still_busy(self, patience: float) -> list[int]:
        """The devices that have not come out of aborted work after this many seconds."""
        if self._stuck_at is None:
            return []
        pending = {self.backend.submit(device, message(FromDriver.progress)): device for device in self.devices}
        self._wait_for(pending, patience)
        if not pending:
            self._stuck_at = None
        return list(pending.values())

    def _give_up_stuck_devices(self) -> list[int]:
        """Ends with no device in aborted work, and returns those that had to be forced out of it."""
        if self._stuck_at is None:
            return []
        warn_at = time.monotonic() + STUCK_AFTER_S
        try:
            while (busy := self._still_busy(ABORT_PATIENCE_S)) and (now := time.monotonic()) < self._stuck_at:
                if self.closed:
                    raise StaleArrayError
                if now > warn_at:
                    _log.warning("waiting for device %d to leave work that has failed; Ctrl-C gives it up", busy[0])
                    warn_at = math.inf
        except BaseException:
            self._give_up_after(0)
            raise
        for device in busy:
            self.backend.give_up(device)
        self._stuck_at = None
        return busy

    def _account(self, device: int, reply: Reply, counted: bool) -> Reply:
        for name, count in reply.counts.items():
            self.totals[name] += count
        if counted and reply.fetched:
            self.totals["bytes_to_driver"] += sum(array.nbytes for array in reply.fetched)
        self._peak_bytes = max(self._peak_bytes, reply.peak_bytes)
        self._held_bytes[device], self._cached_bytes[device] = reply.held_bytes, reply.cached_bytes
        return reply

    def _abort(self, run: int, pending: dict[Ticket, Any]) -> None:
        """A device that is done, or has failed, may still have peers waiting on it, so all are told."""
        for device in self.devices:
            self.backend.interject(device, message(FromDriver.abort, run))
        self._wait_for(pending, ABORT_PATIENCE_S)

    def _wait_for(self, pending: dict[Ticket, Any], seconds: float) -> None:
        """Removes the calls that are done in time."""
        deadline = time.monotonic() + seconds
        while pending and (left := deadline - time.monotonic()) > 0:
            for ticket in self.backend.wait(pending, left):
                del pending[ticket]

    def stats(self, cached_on_driver: int) -> Stats:
        with self.lock:
            self.attempt(lambda: self.free_now(self.devices))
            held, cached = sum(self._held_bytes), sum(self._cached_bytes) + cached_on_driver
            return Stats(**self.totals, peak_bytes_per_device=self._peak_bytes, bytes_held=held, bytes_cached=cached)

    def close(self) -> None:
        self.closed = True
        self._deaths.put(None)
        with self.lock, contextlib.closing(self.backend):  # a run on another thread sees `closed`, and gives up
            if run := self.unawaited:
                self.unawaited = None
                run.abandon()
            for device in self._still_busy(ABORT_PATIENCE_S):  # or it would never delete its files
                self.backend.give_up(device)
            closing = {self.backend.submit(device, message(FromDriver.close)): None for device in self.devices}
            self._abort(next(self.serials), closing)
