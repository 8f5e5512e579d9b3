"""The runtime on the driver: plans a graph, sends each device one call, and records what they now hold."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from sharded.graph.backlog import Backlog
from sharded.graph.node import Node, topological
from sharded.graph.primitives import KNOWN, File
from sharded.graph.sharding_rules import StaleArrayError
from sharded.planner.explain.cost_model import ClusterModel
from sharded.planner.explain.explain import describe, estimate, with_drivers_work
from sharded.planner.explain.lines import describe_site
from sharded.planner.explain.report import Plan
from sharded.planner.explain.resident import as_if_sent
from sharded.planner.planner import Planner, with_constants
from sharded.planner.snapshot import Snapshot
from sharded.runtime.backend import COMPUTE_THREAD_PREFIX, Backend, DeviceInfo, DeviceLostError, Peers, Replaceable
from sharded.runtime.backends.local import LocalBackend
from sharded.runtime.device.worker import Worker
from sharded.runtime.driver import finished_chunks, host_transfer
from sharded.runtime.driver.dispatcher import RIDES_ON_REPLY, Dispatcher, Held, Unawaited
from sharded.runtime.driver.launch import Run, launch
from sharded.runtime.driver.profiling import RECORDINGS
from sharded.runtime.driver.spill_check import require_spill_space
from sharded.runtime.memory.spill import SpillFolder, require_writable
from sharded.runtime.recovery.dispatcher import RecoveringDispatcher
from sharded.runtime.settings import DRY_RUN, Settings
from sharded.runtime.stats import Stats
from sharded.sharding.box import Box
from sharded.sharding.mesh import Device, Fleet
from sharded.sharding.placement import Placement, layout_of
from sharded.stages.limits import Limits
from sharded.stages.loop import Write
from sharded.stages.schedule import Schedule
from sharded.storage.draft import Destination, Receipts
from sharded.storage.resuming.journal import Journaled
from sharded.storage.stored import StoredArray

Rescue = Callable[[Callable[[StoredArray], bool]], None]


class _WorkerFactory:
    """Builds workers. Those of one process share their limits, which list every device."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._limits: Limits | None = None

    def __call__(self, device: int, infos: Sequence[DeviceInfo], peers: Peers) -> Worker:
        self._limits = self._limits or self._settings.limits(infos)
        return Worker(device, self._limits, peers, self._settings.spill_dir, infos[device].cores)


def _start_backend(settings: Settings) -> Backend:
    factory = _WorkerFactory(settings)
    if settings.backend == "local":
        return LocalBackend(factory, settings.devices)
    from sharded.runtime.backends.ray.backend import RayBackend

    return RayBackend(factory, settings.devices, settings.address, settings.memory_limit)


class Runtime:
    """The devices of one `sh.init`, with their planner: it turns pending nodes into runs, and moves whole arrays."""

    def __init__(self, settings: Settings) -> None:
        if settings.checkpoint_dir:
            require_writable(settings.checkpoint_dir, "checkpoint_dir")
        backend = _start_backend(settings)
        self.settings, self.limits = settings, settings.limits(backend.devices)
        self.fleet = Fleet(
            [(info.host, info.pid) for info in backend.devices],
            settings.split_above,
            settings.driver_memory(self.limits),
        )
        self.fleet.reproducible = settings.reproducible
        self.dispatcher = (
            RecoveringDispatcher(backend, settings, self.limits, self.fleet)
            if isinstance(backend, Replaceable)
            else Dispatcher(backend)
        )
        self.may_lose_devices = isinstance(backend, Replaceable)
        self.folder = SpillFolder(settings.spill_dir)
        """The driver's own, for the versions of sources that it keeps."""
        self.awaited_runs = 0
        self.fleet.driver.send = self.send
        self._plan_for(self.limits)
        try:
            self.dispatcher.open(settings)
        except BaseException:
            self.close()
            raise

    def add_devices(self, count: int, seconds: float) -> list[Device]:
        """With the limits of the others. Schedules that exist stay valid, since they name only those."""
        dispatcher, backend, memory = self.dispatcher, self.dispatcher.backend, self.limits.memory
        self._check([])
        backend.await_room(count, memory, seconds)  # while other threads go on computing
        factory = _WorkerFactory(dataclasses.replace(self.settings, memory_limit=memory))

        def introduce() -> Limits:
            dispatcher.open(self.settings)
            added = backend.devices[len(self.limits.hosts) :]
            limits = dataclasses.replace(self.limits, hosts=(*self.limits.hosts, *(info.host for info in added)))
            dispatcher.share(limits)
            return limits

        with dispatcher.lock:
            dispatcher.attempt(lambda: dispatcher.free_now(dispatcher.devices))  # so that none is busy or lost
            before = len(self.fleet.devices)
            try:
                backend.resize(before + count, factory, memory)
                dispatcher.note_resize()
                limits = dispatcher.attempt(introduce)
            except BaseException:
                backend.resize(before, factory, memory)
                dispatcher.note_resize()
                raise
            self._plan_for(limits)
            self.fleet.extend([(info.host, info.pid) for info in backend.devices[before:]])
            return list(self.fleet.devices[before:])

    def _plan_for(self, limits: Limits) -> None:
        self.limits, self._planner = limits, Planner(limits)
        self.dispatcher.cached_schedules = self._planner.cached

    def close(self) -> None:
        self.fleet.driver.send = None
        self.folder.remove()
        self.dispatcher.close()

    def stats(self) -> Stats:
        return self.dispatcher.stats(self._planner.carried_bytes)

    def upload(self, value: np.ndarray, placement: Placement) -> Node:
        node = Node(KNOWN, (), value.shape, value.dtype, placement)
        self._upload(node, value)
        node.backlog = Backlog.of(node, node.shard_bytes)
        return node

    def send(self, node: Node) -> None:
        """Has the devices hold an array of the driver's."""
        assert node.value is not None
        self._upload(node, node.value)
        self.fleet.driver.sent += node.nbytes

    def _upload(self, node: Node, value: np.ndarray) -> None:
        self._check([node])
        dispatcher, layout = self.dispatcher, layout_of(node.placement, value.shape)
        with dispatcher.lock:
            held = dispatcher.attempt(lambda: host_transfer.upload(dispatcher, self.limits, value, layout))
            dispatcher.record_upload(held, value)
            node.held = held

    def explain(self, nodes: Sequence[Node], cluster: ClusterModel | None = None) -> Plan:
        self._check(nodes)
        with self.dispatcher.lock:
            self.dispatcher.settle()
            if cluster is not None:
                return with_drivers_work(estimate(nodes, cluster), nodes)
            graph = as_if_sent(nodes, self.limits)
            snapshot, schedule = self._planner.plan(graph[: len(nodes)], exactly=True)
            return with_drivers_work(describe(schedule, snapshot, self.limits), nodes)

    def compute(self, nodes: Sequence[Node], fetch: bool = False) -> None:
        """Makes the nodes known. With `fetch`, small ones come home as well."""
        self._check(nodes)
        with self.dispatcher.lock:
            self.dispatcher.settle()
            if pending := [node for node in nodes if not node.is_known]:
                self._run(pending, fetch=fetch)

    def start(self, nodes: Sequence[Node]) -> None:
        """Has the devices compute the nodes, which stay pending until the next call that needs the devices."""
        self._check(nodes)
        dispatcher = self.dispatcher
        with dispatcher.lock:
            dispatcher.settle()
            if not (pending := [node for node in nodes if not node.is_known]):
                return
            began = time.time_ns()
            snapshot, schedule = self._planner.plan(pending)

            def finish(run: Run) -> None:
                try:
                    run.wait()
                except DeviceLostError:  # the same run again, since a loop that is cut elsewhere may round otherwise
                    run = dispatcher.attempt(lambda: self._launch(schedule, snapshot, (), {}).wait(), snapshot.held)
                self._record(run, schedule, snapshot, began)
                _resolve(snapshot, schedule, run.held, {})

            def start_run() -> None:
                run = self._launch(schedule, snapshot, (), {})
                dispatcher.unawaited = Unawaited(run.pending, functools.partial(finish, run), run.abandon)

            dispatcher.attempt(start_run, snapshot.held, snapshot)
            if RECORDINGS:
                dispatcher.settle()

    def fetch(self, nodes: Sequence[Node]) -> list[np.ndarray]:
        """Arrays that the caller may keep and change."""
        if any(node.value is None for node in nodes):
            self.compute(nodes, fetch=True)
        values = []
        for node in nodes:
            if node.value is None:
                download = functools.partial(
                    host_transfer.download, self.dispatcher, self.limits, node.held, node.dtype
                )
                value = self.dispatcher.attempt(download, [node.held])
                if value.nbytes > RIDES_ON_REPLY:
                    values.append(value)
                    continue
                node.value = value
                with self.dispatcher.lock:
                    self.dispatcher.record_value(node.held, value)
            values.append(node.value.copy())
        return values

    def fetch_box(self, node: Node, box: Box) -> np.ndarray:
        """A part of a held array, for which nothing is planned."""
        self._check([node])
        download = functools.partial(host_transfer.download, self.dispatcher, self.limits, node.held, node.dtype, box)
        return self.dispatcher.attempt(download, [node.held])

    def bring_home(self, nodes: Sequence[Node]) -> None:
        """Gives small nodes their values, so that operations on them can run at the call."""
        self.fleet.driver.receive((node, value) for node, value in zip(nodes, self.fetch(nodes)) if node.value is None)

    def write(self, nodes: Sequence[Node], drafts: Sequence[Destination], resume: bool = False) -> Receipts:
        """With `resume`, the drafts may have the finished chunks of an earlier call."""
        self._check(nodes)
        writes = [
            Write(number, each.chunks, each.scratch_bytes, each.upload_bytes) for number, each in enumerate(drafts)
        ]
        with self.dispatcher.lock:
            self.dispatcher.settle()
            if resume:
                drafts = self.dispatcher.attempt(
                    functools.partial(finished_chunks.with_progress, self.dispatcher, drafts)
                )
                if all(isinstance(each, Journaled) and each.is_whole for each in drafts):
                    return ()
            return self._run([], [pair for pair in zip(nodes, writes) if pair[0].size], drafts)

    def before_overwriting(
        self, paths: Iterable[str], nodes: Sequence[Node] = (), rescue: Rescue | None = None
    ) -> list[Node]:
        """Frees the recovery of computed arrays from these files. Returns the `nodes` that have still to read them.

        `rescue` may first read what is still needed of the stored arrays that pass the test it is given.
        """
        paths = [path for path in paths if os.path.exists(path) or not os.path.isabs(path)]  # or a store's label
        folders = tuple(os.path.realpath(path) + os.sep for path in paths)
        if not folders:
            return []
        resolve = functools.cache(os.path.realpath)

        def is_replaced(stored: StoredArray) -> bool:
            places = (resolve(f"{each.path}/{each.name or ''}") + os.sep for each in stored.members)
            return any(place.startswith(folders) for place in places)

        self.dispatcher.settle()
        if rescue is not None:
            rescue(is_replaced)
        self.dispatcher.preserve(is_replaced)
        readers: set[Node] = set()
        for node in topological(nodes, lambda node: node.is_known):
            reads = is_replaced(node.op.stored) if isinstance(node.op, File) else not readers.isdisjoint(node.inputs)
            if reads and not node.is_known:
                readers.add(node)
        return [node for node in nodes if node in readers]

    def _check(self, nodes: Sequence[Node]) -> None:
        if self.dispatcher.closed or any(node.placement.fleet is not self.fleet for node in nodes):
            raise StaleArrayError
        if threading.current_thread().name.startswith(COMPUTE_THREAD_PREFIX):
            raise RuntimeError("a function that runs on a device must use NumPy, not sharded arrays")

    def _run(
        self,
        nodes: Sequence[Node],
        writes: Sequence[tuple[Node, Write]] = (),
        drafts: Sequence[Destination] = (),
        fetch: bool = False,
    ) -> Receipts:
        if DRY_RUN.get() is True:
            raise RuntimeError("a value is needed, but nothing is computed inside sh.dry_run(): use it after the block")
        began = time.time_ns()
        snapshot, schedule = self._planner.plan(nodes, writes)
        roots = {entry: snapshot.nodes[entry][0] for entry in snapshot.structure.roots} if fetch else {}
        values = {entry: np.empty(x.shape, x.dtype) for entry, x in roots.items() if x.nbytes <= RIDES_ON_REPLY}
        run = self.execute(schedule, snapshot, drafts, values, began)
        _resolve(snapshot, schedule, run.held, values)
        return run.receipts

    def schedule_to_replay(self, snapshot: Snapshot) -> Schedule:
        """One that the devices remember for as long as it lives. It takes the snapshot's arguments in as constants."""
        schedule = self._planner.schedule(snapshot.structure._replace(repeats=True))
        if not schedule.carried_bytes:  # or the planner's cache bounds what the devices keep of it
            schedule = with_constants(schedule, snapshot.arguments)
            snapshot.arguments = []
            self.dispatcher.replayed_schedules[schedule.number] = schedule
        return schedule

    def execute(
        self,
        schedule: Schedule,
        snapshot: Snapshot,
        drafts: Sequence[Destination],
        values: Mapping[int, np.ndarray],
        began: int,
    ) -> Run:
        """Runs a schedule on what the snapshot binds to it, and waits for that."""
        dispatcher = self.dispatcher
        self.awaited_runs += 1
        attempts = finished_chunks.Attempts(dispatcher, drafts, schedule, snapshot.held)
        try:
            run = dispatcher.attempt(
                lambda: self._launch(schedule, snapshot, attempts.next_drafts(), values).wait(),
                snapshot.held,
                snapshot,
                attempts.progress,
            )
        except BaseException as error:
            _name_users_line(error, snapshot)
            raise
        self._record(run, schedule, snapshot, began, len(drafts))
        for entry, value in values.items():
            dispatcher.record_value(run.held[entry], value)
        return run

    def _launch(
        self, schedule: Schedule, snapshot: Snapshot, drafts: Sequence[Destination], values: Mapping[int, np.ndarray]
    ) -> Run:
        require_spill_space(self.dispatcher, schedule)
        return launch(self.dispatcher, schedule, snapshot.held, snapshot.arguments, drafts, values, bool(RECORDINGS))

    def _record(self, run: Run, schedule: Schedule, snapshot: Snapshot, began: int, drafts: int = 0) -> None:
        for recording in RECORDINGS:
            recording.add_run(began, schedule, snapshot, run.timelines)
        self.dispatcher.record_run(snapshot, schedule, drafts, run.held)


def _resolve(
    snapshot: Snapshot, schedule: Schedule, held: Mapping[int, Held], values: Mapping[int, np.ndarray]
) -> None:
    shares = schedule.shares
    for entry, nodes in enumerate(snapshot.nodes):
        for node in nodes:
            node.streamed += shares.get(entry, 1)
            if entry in held:
                node.resolve(held[entry], KNOWN)
                node.value = values.get(entry, node.value)  # the driver may have made it during an unawaited run


def _name_users_line(error: BaseException, snapshot: Snapshot) -> None:
    """An error on a device surfaces long after the call that caused it."""
    origin = vars(error).pop("sharded_origin", None)
    if origin is None:
        return
    where = f"in the operation at {describe_site(snapshot.nodes[origin][0].site, full=True)}"
    if len(error.args) == 1 and str(error) == error.args[0]:
        with contextlib.suppress(Exception):
            error.args = (f"{error} ({where})",)
    if where not in str(error):
        error.add_note(f"Raised on a device, {where}")
