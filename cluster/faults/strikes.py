"""Brings faults about, at their moments, in the processes, networks and disks of one local cluster."""

from __future__ import annotations

import bisect
import contextlib
import os
import shutil
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from cluster.faults.draw import BRIEF, Fault, Moment
from cluster.local_cluster import LocalCluster
from sharded.runtime import session
from sharded.runtime.net import liveness

DISKS = {"fill_spill": "spill", "fill_checkpoints": "checkpoints", "fill_target": "targets"}
"""Each is a folder, and a small file system of its own where it can be filled."""
_REPLAY_CALLS = 12
"""About as many as it takes to recover, and to make an array again."""
_HOUSEKEEPING = {"copy", "free", "sweep", "progress", "adopt_limits"}
"""Calls whose number depends on the clock."""


def impossible_faults(cluster: LocalCluster, disks: Path) -> set[str]:
    kinds = {kind for kind, disk in DISKS.items() if not os.path.ismount(disks / disk)}
    if not cluster.isolated:
        kinds |= {"cut_link", "drop_packets"}
    return kinds if cluster.isolated and shutil.which("ss") else kinds | {"cut_connections"}


def device_processes(cluster: LocalCluster, node: int) -> list[psutil.Process]:
    """Also those that are starting, and those that were given up."""
    found = []
    for process in cluster.processes(node):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name().startswith("ray::DeviceAct") and not has_ended(process):
                found.append(process)
    return found


def has_ended(process: psutil.Process) -> bool:
    try:  # the main thread is a zombie before the other threads have ended, and the locks have gone with them
        return not process.is_running() or (process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1)
    except psutil.NoSuchProcess:
        return True


def _each(act: Callable[[psutil.Process], None], processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            act(process)


class Watch:
    """Follows the driver of the current runtime, so that a moment is a place in the program and not on the clock."""

    def __init__(self, start_seconds: float) -> None:
        dispatcher: Any = session.current().dispatcher
        self.backend, self._start_seconds = dispatcher.backend, start_seconds
        self._changed = threading.Condition()
        self._inside: Counter[str] = Counter()
        self.begin()
        submit = self.backend.submit

        def counting(device: int, message: Any) -> Any:
            ticket = submit(device, message)
            with self._changed:
                if message.method not in _HOUSEKEEPING:
                    self.calls.append(time.monotonic())
                self._calls_since_start += 1
                self._changed.notify_all()
                self._changed.wait_for(lambda: not any(map(self._has_replayed, self.holds.values())))
            return ticket

        self.backend.submit = counting
        for name in "replace", "resize":
            setattr(self.backend, name, self._starting()(getattr(self.backend, name)))
        for name in "_recover", "_rebuild":
            setattr(dispatcher, name, self.inside("recovery")(getattr(dispatcher, name)))

    def begin(self, rehearsal: Sequence[float] = ()) -> None:
        """`rehearsal` has the time of each call of the same work without faults, and of its end."""
        self._rehearsal, self.calls = rehearsal, list[float]()
        self._is_over = False
        self.holds: dict[Strike, Moment] = {}
        """The driver waits at these until their faults have struck, since a replay is over in milliseconds."""
        self.starts = self._started = self._calls_since_start = 0
        """How many times new devices have begun to start; the last of those that has succeeded; the calls since."""

    def end(self) -> None:
        """No moment is waited for any longer."""
        with self._changed:
            self._is_over = True
            self._changed.notify_all()

    @contextlib.contextmanager
    def inside(self, phase: str) -> Iterator[None]:
        self._inside[phase] += 1
        try:
            yield
        finally:
            self._inside[phase] -= 1

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        with self._changed:
            self.starts, began = self.starts + 1, time.monotonic()
            self._changed.notify_all()
        yield
        self._calls_since_start, self._started = 0, self.starts
        self._start_seconds = min(self._start_seconds, time.monotonic() - began)

    @property
    def phase(self) -> str:
        return next((phase for phase in ("recovery", "work") if self._inside[phase]), "neither")

    def wait_for(self, moment: Moment, timeout: float | None = None, earlier_starts: int = 0) -> None:
        def until(ready: Callable[[], object], seconds: float | None) -> None:
            with self._changed:
                self._changed.wait_for(lambda: ready() or self._is_over, seconds)

        if moment.phase == "work":
            times = self._rehearsal
            when = times[0] + moment.fraction * (times[-1] - times[0])
            call = bisect.bisect(times, when)
            until(lambda: len(self.calls) >= call, timeout)
            until(lambda: len(self.calls) > call, when - times[call - 1])
        elif moment.phase == "start":
            until(lambda: self.starts, timeout)
            until(lambda: self._started, moment.fraction * self._start_seconds)
        else:
            until(lambda: self._has_replayed(moment, earlier_starts), timeout)

    def _has_replayed(self, moment: Moment, earlier_starts: int = 0) -> bool:
        return self._started > earlier_starts and self._calls_since_start > moment.fraction * _REPLAY_CALLS

    def release(self, strike: Strike) -> None:
        with self._changed:
            self.holds.pop(strike, None)
            self._changed.notify_all()

    def sleep(self, seconds: float) -> bool:
        """Returns False if the round is over."""
        with self._changed:
            return not self._changed.wait_for(lambda: self._is_over, seconds)


class Strike(threading.Thread):
    """One fault, from its moment until it has been lifted. A node that it kills stays dead."""

    def __init__(self, fault: Fault, cluster: LocalCluster, disks: Path, watch: Watch) -> None:
        super().__init__(daemon=True)
        self.fault, self._cluster, self._disks, self._watch = fault, cluster, disks, watch
        self._found = self._find_victims()  # ahead, since a search takes as long as a run
        self.phase, self.time = "neither", 0.0
        """What the driver was in the midst of when it struck, if it found something to strike."""
        self.error: Exception | None = None
        if fault.moment.phase == "replay":
            watch.holds[self] = fault.moment

    def run(self) -> None:
        try:
            self._watch.wait_for(self.fault.moment)
            if self._watch.sleep(0):
                self._strike()
        except Exception as error:
            self.error = error
        finally:
            self._watch.release(self)

    def _find_victims(self) -> list[psutil.Process]:
        if self.fault.kind.endswith("_node"):
            return self._cluster.processes(self.fault.node)
        return device_processes(self._cluster, self.fault.node) if self.fault.kind.endswith("_device") else []

    def _strike(self) -> None:
        kind, node, cluster = self.fault.kind, self.fault.node, self._cluster
        victims = self._found if self.fault.moment.phase == "work" else self._find_victims()
        if kind in DISKS:
            self._fill(self._disks / DISKS[kind])
        elif kind == "cut_connections":
            self._note(self._cut_connections())
        elif kind in ("cut_link", "drop_packets"):
            cluster.cut_link(node)
            self._note(True)
            self._last()
            cluster.restore_link(node)
        else:
            _each(psutil.Process.suspend, victims)
            self._note(bool(victims))
            if kind == "kill_node":
                cluster.kill_node(node)
            elif kind == "kill_device":
                _each(psutil.Process.kill, victims)
            else:
                self._last()
                _each(psutil.Process.resume, victims)

    def _note(self, has_hit: bool) -> None:
        if has_hit:
            self.phase, self.time = self._watch.phase, time.time()
        self._watch.release(self)

    def _last(self) -> None:
        """What was given up wakes while its successor does the same work, or else once that is done."""
        if self.fault.kind in BRIEF:
            self._watch.sleep(self.fault.length * liveness.PATIENCE_SECONDS / 3)
            return
        longest = 2 * liveness.PATIENCE_SECONDS + 8
        if self.fault.length < 0.75:
            self._watch.wait_for(Moment("replay", self.fault.length / 0.75), longest, self._watch.starts)
        else:
            self._watch.sleep(longest)

    def _cut_connections(self) -> bool:
        """Resets those to the device's own port, and none of Ray's."""
        cluster, actors = self._cluster, self._watch.backend._actors
        addresses = [actor.endpoint.address for actor in actors if hasattr(actor, "endpoint")]
        cut = ""
        for ip, port in addresses:
            if ip == cluster.ip(self.fault.node):
                chosen = f"state established src {ip}:{port} dst {cluster.ip(self.fault.caller)}"
                command = [*cluster.inside(self.fault.node), "ss", "--kill", "--tcp", "-Hn", *chosen.split()]
                cut += subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return bool(cut)

    def _fill(self, disk: Path) -> None:
        """Takes what is free, and what comes free, for a moment or for the rest of the work."""
        deadline = time.monotonic() + (self.fault.length if self.fault.length < 0.3 else float("inf"))
        filler = os.open(disk, os.O_TMPFILE | os.O_WRONLY)
        try:
            while time.monotonic() < deadline or not self.time:
                with contextlib.suppress(OSError):
                    os.posix_fallocate(filler, os.fstat(filler).st_size, shutil.disk_usage(disk).free)
                self._note(not self.time and not shutil.disk_usage(disk).free)
                if not self._watch.sleep(0.01):
                    break
        finally:
            os.close(filler)
