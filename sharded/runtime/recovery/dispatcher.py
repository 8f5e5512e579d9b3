"""What the driver does when a device is lost."""

from __future__ import annotations

import contextlib
import errno
import functools
import gc
import logging
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from sharded.graph import primitives as p
from sharded.graph.sharding_rules import StaleArrayError
from sharded.planner.explain.lines import describe_site
from sharded.planner.snapshot import Snapshot
from sharded.runtime.backend import DataLostError, DeviceLostError, Replaceable
from sharded.runtime.driver.dispatcher import RIDES_ON_REPLY, Dispatcher, Held
from sharded.runtime.recovery.checkpoint_policy import CheckpointPolicy
from sharded.runtime.recovery.checkpoints import Checkpoints
from sharded.runtime.recovery.lineage import (
    RECORD_BYTES,
    Ledger,
    Lineage,
    Retained,
    RunRecord,
    first_readers,
    runs_behind,
)
from sharded.runtime.recovery.replay import Replay
from sharded.runtime.settings import Settings
from sharded.runtime.stats import Stats
from sharded.sharding.mesh import Fleet
from sharded.stages.limits import Limits
from sharded.stages.schedule import Schedule
from sharded.storage.stored import StoredArray

T = TypeVar("T")

TRIES = 3
_ARGUMENT_BYTES = 128
_log = logging.getLogger("sharded")


class RecoveringDispatcher(Dispatcher):
    """A dispatcher that records lineage, replaces lost devices, rebuilds their arrays and tries again.

    Schedules stay as they were when a device moves, since its first host fixes the order of every tree-reduce.
    """

    backend: Replaceable

    def __init__(self, backend: Replaceable, settings: Settings, limits: Limits, fleet: Fleet) -> None:
        super().__init__(backend)
        self._limits, self._fleet = limits, fleet
        self._infos = list(backend.devices)
        self._ledger = Ledger(settings.spill_dir, limits.transfer_bytes)
        self._checkpoints = Checkpoints(self, limits, self._ledger, settings.checkpoint_dir)
        self._policy = CheckpointPolicy(self._ledger, moves_uploads=not self._checkpoints.on_driver)
        self._began = 0.0
        self._newest_schedule = -1
        self._retained_schedules: weakref.WeakKeyDictionary[Schedule, Retained] = weakref.WeakKeyDictionary()
        self._files: weakref.WeakKeyDictionary[Schedule, list[StoredArray]] = weakref.WeakKeyDictionary()

    def open(self, settings: Settings) -> None:
        super().open(settings)
        self._ledger.folder.sweep_abandoned()
        self._checkpoints.open()

    def note_resize(self) -> None:
        super().note_resize()
        self._infos = (self._infos + self.backend.devices[len(self._infos) :])[: len(self.devices)]
        self._checkpoints.note_hosts()
        self._policy.moves_uploads = not self._checkpoints.on_driver

    def share(self, limits: Limits) -> None:
        super().share(limits)
        self._limits = limits

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._checkpoints.close()
            self._ledger.close()

    def attempt(
        self,
        action: Callable[[], T],
        needs: Sequence[Held] = (),
        snapshot: Snapshot | None = None,
        progress: Callable[[], int] = int,
    ) -> T:
        with self.lock:
            tries, reached = 0, 0
            self.settle()
            if stuck := self._give_up_stuck_devices():
                self._recover(DeviceLostError(stuck[0], self.backend.lost_devices()[stuck[0]]), giving_up=False)
            while True:
                try:
                    self._prepare(needs, checkpoint=snapshot is not None and not tries)
                    self._began = time.perf_counter()
                    return action()
                except DeviceLostError as error:
                    # Without its traceback, which would keep the arrays of the failed attempt alive.
                    loss = DeviceLostError(error.device, self.backend.lost_devices().get(error.device, error.cause))
                tries = 1 if progress() > reached else tries + 1
                reached = max(reached, progress())
                was_rebuilding = any(held.missing for held in needs)
                self._recover(loss, giving_up=tries == TRIES)
                if tries == TRIES:
                    raise _given_up(loss, was_rebuilding, snapshot)

    def record_upload(self, held: Held, value: np.ndarray) -> None:
        try:
            source: Retained | str = self._ledger.retain(value, held)
        except OSError as error:
            source = f"its upload could not be retained ({error})"
            _log.warning("an array of shape %s would not survive the loss of a device: %s", value.shape, source)
        seconds = time.perf_counter() - self._began
        held.lineage = Lineage(held, value.dtype, source, seconds, 0)
        self._policy.add_work(seconds, [held.lineage.held])
        if value.nbytes > RIDES_ON_REPLY:  # a round that it makes due would else delay the next run, however short
            self.attempt(self._checkpoint_if_due)

    def record_value(self, held: Held, value: np.ndarray) -> None:
        held.lineage.cut(self._ledger.retain(value, held))

    def record_run(self, snapshot: Snapshot, schedule: Schedule, drafts: int, made: Mapping[int, Held]) -> None:
        seconds = time.perf_counter() - self._began
        if not made:  # nothing will refer to the record
            self._policy.add_work(seconds, [])
            return
        if (files := self._files.get(schedule)) is None:
            files = [op.stored for nodes in snapshot.nodes if type(op := nodes[0].op) is p.File]
            self._files[schedule] = files
        packed, records, nbytes = self._packed(schedule), 1 + len(made), 0
        if schedule.number > self._newest_schedule:  # lineages keep it alive after the planner has dropped it
            self._newest_schedule = schedule.number
            records += 8 * len(schedule.stages) + len(snapshot.nodes)
            nbytes = sum(file.metadata_bytes for file in files) + (schedule.carried_bytes if packed is schedule else 0)
        nbytes += RECORD_BYTES * records + sum([_ARGUMENT_BYTES + value.nbytes for value in snapshot.arguments])
        inputs = [held.lineage for held in snapshot.held]
        run = RunRecord(self._ledger, nbytes, next(self.serials), packed, inputs, snapshot.arguments, drafts, files)
        earlier, depth = 0.0, 0
        for lineage in inputs:
            earlier, depth = max(earlier, lineage.seconds), max(depth, lineage.depth)
        for entry, held in made.items():
            held.lineage = Lineage(held, snapshot.nodes[entry][0].dtype, run, earlier + seconds, depth + 1, entry)
            run.outputs.append(held.lineage.held)
        self._policy.add_work(seconds, run.outputs)

    def preserve(self, is_replaced: Callable[[StoredArray], bool]) -> None:
        with self.lock:
            for held in first_readers(self._policy.uncut(), is_replaced):  # singly, so one failure spares the rest
                take = functools.partial(self._checkpoints.take, [held])
                with contextlib.suppress(DataLostError):  # its next use will say so
                    self._try_to_checkpoint(functools.partial(self.attempt, take, [held]))

    def replays_users_code(self, arrays: Sequence[Held]) -> bool:
        return any(stage.calls_users_code for run in runs_behind(arrays) for stage in run.unpacked_schedule().stages)

    def stats(self, cached_on_driver: int) -> Stats:
        with self.lock:
            return super().stats(cached_on_driver + self._ledger.retained_bytes)

    def _still_busy(self, patience: float) -> list[int]:
        if busy := super()._still_busy(patience):
            # One that only the driver has lost has heard of no abort, and would keep its peers waiting for ever.
            for device in self.backend.lost_devices():
                self.backend.give_up(device)
        return busy

    def _packed(self, schedule: Schedule) -> Schedule | Retained:
        """As records keep it. Closures are retained as uploads are, since a loop may bring a new one in each step."""
        if schedule.carried_bytes <= 2 * RIDES_ON_REPLY:
            return schedule
        if schedule not in self._retained_schedules:
            with contextlib.suppress(OSError):  # the disk is full
                self._retained_schedules[schedule] = self._ledger.retain_schedule(schedule)
        return self._retained_schedules.get(schedule, schedule)

    def _prepare(self, needs: Sequence[Held], checkpoint: bool) -> None:
        if self.closed:
            raise StaleArrayError
        if self._infos != self.backend.devices:  # Ctrl-C came in the midst of a recovery
            self._note_replacements()
        if self.losses and (damaged := [held for held in needs if held.missing]):
            self._rebuild(damaged)
        # Before a run rather than after one: the last step's temporaries are gone, and a final result never pays.
        if checkpoint:
            self._checkpoint_if_due()

    def _checkpoint_if_due(self) -> None:
        if self._policy.is_due():
            began = time.perf_counter()
            if chosen := self._policy.choose():
                self._try_to_checkpoint(lambda: self._checkpoints.take(chosen))
            self._policy.charge(time.perf_counter() - began)

    def _try_to_checkpoint(self, write: Callable[[], None]) -> None:
        """The user's work goes on without a checkpoint that cannot be written."""
        try:
            write()
        except OSError as error:
            # As text: a handler that keeps its records would else keep the traceback, and with it arrays.
            _log.warning("a checkpoint could not be written, so a recovery may take longer or fail: %s", str(error))
            self._policy.charge(1.0)

    def _rebuild(self, damaged: Sequence[Held]) -> None:
        try:
            Replay(self, self._limits, self._checkpoints).rebuild(damaged)
        except (DeviceLostError, StaleArrayError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                error.add_note("An array that was lost with a device will be made again once there is room")
                raise
            held = next((held for held in damaged if held.missing), damaged[0])
            raise DataLostError(
                f"an array of shape {held.layout.shape} was lost with device {min(held.missing, default='?')}, "
                f"and cannot be made again: {error}. Other arrays are still usable"
            ) from error

    def _recover(self, loss: DeviceLostError, giving_up: bool) -> None:
        """Ends with every device running and idle. More losses may come to light on the way."""
        losses = {loss.device: loss.cause} | self.backend.lost_devices()
        what = "; ".join(str(DeviceLostError(*each)) for each in sorted(losses.items()))
        _log.warning("%s. %s", what, "Giving up the work" if giving_up else "Replacing it and replaying its work")
        failures = 0
        for attempts_left in reversed(range(TRIES + len(self._infos))):
            try:
                self.backend.replace(list(losses))
            except (RuntimeError, ConnectionError):
                failures += 1
                if failures == TRIES:
                    raise
                losses = self.backend.lost_devices()
                continue
            finally:
                self._note_replacements()
            try:
                self.share(self._limits)  # a successor has found its own, from where the devices are now
                self._try_to_checkpoint(lambda: self.sweep(self.devices, self._checkpoints.host_folder_name))
                self._try_to_checkpoint(self._checkpoints.repair)
                break
            except DeviceLostError as error:
                if not attempts_left:
                    raise
                losses = {error.device: error.cause}
        self.totals["recoveries"] += 1
        gc.collect()  # Ray's exceptions form cycles that reach our callers' frames, and would keep their arrays alive

    def _note_replacements(self) -> None:
        self._checkpoints.note_hosts()
        for number, info in enumerate(self.backend.devices):
            if info != self._infos[number]:
                self.losses.append(number)
                self.schedules[number].clear()
                for device in self._fleet.devices[number : number + 1]:  # none while it is being added
                    device.node, device.pid = info.host, info.pid
                self._infos[number] = info
                _log.info("device %d now runs on node %s, in process %d", number, info.host, info.pid)


def _given_up(loss: DeviceLostError, was_rebuilding: bool, snapshot: Snapshot | None) -> Exception:
    if was_rebuilding:
        return DataLostError(f"an array that was lost cannot be made again: after {TRIES} tries, {loss}")
    where = f" the work at {_suspect_lines(snapshot)}" if snapshot else ""
    return DeviceLostError(
        loss.device,
        f"{loss.cause}. Gave up{where} after {TRIES} tries, each of which lost a device: "
        "look for a function that crashes, or that takes more memory than its node has",
    )


def _suspect_lines(snapshot: Snapshot) -> str:
    """Where the run's functions were applied, since those may be the user's own; else its last line."""
    nodes = [each[0] for each in snapshot.nodes]
    suspects = [node for node in nodes if isinstance(node.op, p.Blockwise | p.Callback)] or nodes[-1:]
    return ", ".join(list(dict.fromkeys(describe_site(node.site, full=True) for node in suspects))[:3])
