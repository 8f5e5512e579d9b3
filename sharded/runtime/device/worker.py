"""A device: the same worker runs in a Ray actor and in a local thread."""

from __future__ import annotations

import errno
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from sharded.kernels.libraries.resources import lending
from sharded.machine import usable_cores
from sharded.runtime.backend import Peers
from sharded.runtime.device.binding import bound, needs_binding
from sharded.runtime.device.checkpoint_io import CheckpointFiles
from sharded.runtime.device.context import Execution
from sharded.runtime.device.control import run_branch, run_repeat, run_serial
from sharded.runtime.device.look_up import run_look_up
from sharded.runtime.device.merges import run_merge, run_scan
from sharded.runtime.device.ranked import run_ranked
from sharded.runtime.device.script import Memo, Memos
from sharded.runtime.device.sharing.ledger import SharingState
from sharded.runtime.device.sharing.stage import run_loop
from sharded.runtime.device.shuffle import run_gather, run_scatter, run_select
from sharded.runtime.device.sort import run_sort
from sharded.runtime.device.turns import TURNS
from sharded.runtime.net.process_memory import lend
from sharded.runtime.protocol import Copy, FromDriver, FromPeer, Name, Order, Place, Reply
from sharded.sharding.box import Box, Shape
from sharded.stages.control import BranchStage, RepeatStage, SerialStage
from sharded.stages.kinds import (
    ComputeStage,
    GatherStage,
    LookUpStage,
    MergeStage,
    RankedStage,
    ScanStage,
    ScatterStage,
    SelectStage,
    SortStage,
)
from sharded.stages.limits import Limits
from sharded.stages.schedule import Release, Schedule
from sharded.storage.remote.uploads import Uploads
from sharded.storage.resuming.journal import Journaled, Record

STAGES: dict[type, Callable[[Any, Execution], None]] = {
    ComputeStage: run_loop,
    MergeStage: run_merge,
    ScanStage: run_scan,
    SelectStage: run_select,
    ScatterStage: run_scatter,
    GatherStage: run_gather,
    SortStage: run_sort,
    RankedStage: run_ranked,
    LookUpStage: run_look_up,
    SerialStage: run_serial,
    RepeatStage: run_repeat,
    BranchStage: run_branch,
}


class Worker(SharingState, FromDriver, FromPeer):
    """A device: it holds shards, runs its part of each schedule, and answers the messages of the protocol."""

    def __init__(self, device: int, limits: Limits, peers: Peers, spill_dir: str | None, cores: int = 1) -> None:
        super().__init__(device, limits, peers, spill_dir)
        self._cores, self._most_cores = cores, usable_cores()
        self._checkpoints = CheckpointFiles(self)
        self._schedules: dict[int, Schedule] = {}
        self._memos = Memos(limits.memory)
        self._cached_bytes = self._carried_bytes = 0
        """Of the schedules that it remembers; and of those with the one that it is running."""
        self._running = -1
        self._lent: list[np.ndarray] = []
        self._sweeps = False

    def run(self, order: Order) -> Reply:
        self._lent = []
        self._drop(order.free)
        schedule = self._schedules[order.number] if order.schedule is None else self._learn(order, order.schedule)
        is_remembered = order.number in self._schedules
        self._carried_bytes = self._cached_bytes + (0 if is_remembered else schedule.carried_bytes)
        execution = Execution(self, order, schedule.constants, self._memos.of(order.number) if is_remembered else None)
        self.blocks_done, self._running = 0, order.run
        self._released.clear()
        try:
            with np.errstate(all="ignore"), lending(self._cores, execution.empty):
                self.run_stages(schedule, execution)
            fetched = [self.store.read(self.shards[execution.name(slot)], box) for slot, box in order.fetch]
        finally:
            TURNS.leave()
            execution.asked.clear()
            if self._running == order.run:  # or this thread was given up, and another has the store
                self.store.reserve(0)
        reply = self._reply(fetched)
        reply.receipts = tuple(execution.uploads.receipts.items())
        if execution.timeline:
            reply.spans = execution.timeline.spans
        return reply

    def run_stages(self, schedule: Schedule, execution: Execution) -> None:
        run, path, timeline = execution.order.run, execution.path, execution.timeline
        for number, (stage, release) in enumerate(zip(schedule.stages, schedule.releases)):
            execution.stage = number
            if not path:
                self._began = (run, number, self.blocks_done)
            if self.device in stage.devices:
                TURNS.before(stage.duration(self.limits.tuning))
                if timeline is None:
                    self._run_stage(stage, execution)
                else:
                    with timeline.stage(number):
                        self._run_stage(stage, execution)
            self._passed = (run, *path, number)
            self._notify()
            for halo in release.halos:
                self.trim(execution.name(halo.slot), halo)
            if release.slots:
                self._release(release, execution)

    def _release(self, release: Release, execution: Execution) -> None:
        names = []
        for slot in release.slots:
            if (data := execution.loose.pop(slot, None)) is not None:
                execution.reserved -= data.nbytes
            elif (name := execution.name(slot)) in self.shards:
                names.append(name)
        if release.readers:
            execution.wait_for_all(release.readers, self._passed, is_needed=bool(names))
        if not execution.path:
            self._released.update(names)
        for name in names:
            self.store.free(self.shards.pop(name))

    def _learn(self, order: Order, schedule: Schedule) -> Schedule:
        known = self._schedules | {order.number: schedule}
        self._schedules = {number: known[number] for number in order.remember}
        self._memos.keep_only(self._schedules)
        self._cached_bytes = sum(each.carried_bytes for each in self._schedules.values())
        return schedule

    def _run_stage(self, stage: Any, execution: Execution) -> None:
        run, memo = STAGES[type(stage)], execution.memo
        try:
            self._reserve_for(stage, execution.reserved)
            if stage.is_dynamic and id(stage) not in memo.kept and needs_binding(stage):
                execution.memo, stage = Memo(), bound(stage, execution)
            if stage.idle:
                with lending(self._cores_for(stage), execution.empty):
                    run(stage, execution)
            else:
                run(stage, execution)
        except Exception as error:
            error.sharded_origin = stage.origin if execution.origin is None else execution.origin  # type: ignore[attr-defined]
            raise
        execution.memo = memo

    def _cores_for(self, stage: Any) -> int:
        """Its own, and its share of those that the stage leaves idle on this host."""
        hosts = self.limits.hosts
        idle, busy = (
            sum(hosts[device] == hosts[self.device] for device in own)
            for own in (stage.idle, stage.devices - stage.idle)
        )
        return max(self._cores, min(self._cores * (idle + busy), self._most_cores) // max(1, busy))

    def _reserve_for(self, stage: Any, reserved: int) -> None:
        """A stage that only saves may pass the limit when the spill disk is full: it is how data is rescued."""
        try:
            self.store.reserve(stage.scratch + reserved + self._carried_bytes)
        except OSError as error:
            if stage.outputs or error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self.store.pool.trim(0)

    def upload(self, name: Name, box: Box, data: np.ndarray, block: Shape, last: bool) -> Reply:
        shard = self._unfinished.get(name) or self.begin(name, data.dtype)
        self.store.reserve(data.nbytes + self._cached_bytes)
        self.store.put(shard, box, data, block)
        self.store.reserve(0)
        if last:
            self.publish(name)
        return self._reply()

    def download(self, name: Name, box: Box) -> Reply:
        return self._reply([self.store.read(self.shards[name], box)])

    def lend(self, name: Name, box: Box) -> Reply:
        reply = self._reply()
        indices, arrays = zip(*self.store.parts(self.shards[name], box))
        loan, self._lent = lend(arrays, self.allocate)
        reply.loan = indices, loan
        return reply

    def copy(self, run: int, copies: Sequence[Copy]) -> Reply:
        for copy in copies:
            self._checkpoints.copy(run, copy)
        return self._reply()

    def adopt_limits(self, limits: Limits) -> Reply:
        """They differ only by the hosts of devices that have been added."""
        self.limits = limits
        return self._reply()

    def check_written(self, draft: Journaled, records: Sequence[Record]) -> Reply:
        room = min(draft.upload_bytes, self.limits.scratch // 2)
        with suppress(OSError):  # the spill disk is full, and the save may be a rescue
            self.store.reserve(room + draft.scratch_bytes + self._cached_bytes)
        try:
            intact = draft.journal.intact(draft, records, Uploads(room))
        finally:
            self.store.reserve(0)
        reply = self._reply()
        reply.intact = intact
        return reply

    def check_spill_dir(self, is_chosen: bool) -> str | None:
        return self.store.folder.check(is_chosen)

    def spill_space(self) -> tuple[str, int | None]:
        return self.store.folder.space()

    def can_write_in(self, folder: str) -> bool:
        return os.access(folder, os.W_OK | os.X_OK)

    def sweep(self, checkpoints: str | None) -> Reply:
        """Deletes what dead processes have left on this host's disk, but for the folder of our `checkpoints`."""
        self._sweeps = True
        if checkpoints:
            self._checkpoints.folder.hold(checkpoints)
        self.store.folder.sweep_abandoned()
        return self._reply()

    def free(self, names: Sequence[Place]) -> Reply:
        self._lent = []
        self._drop(names)
        self.store.pool.trim()
        return self._reply()

    def close(self) -> None:
        self._drop([*self.shards, *self._unfinished])
        self._memos.keep_only(())
        self.store.chunks.trim(0)
        self.store.pool.trim(0)
        self.store.folder.remove()
        if self._checkpoints.folder.release() or self._sweeps:
            self.store.folder.sweep_abandoned()

    def _drop(self, names: Sequence[Place]) -> None:
        if self.has_inner_arrays:  # of a loop that has failed or was interrupted
            names = [*names, *(name for name in (*self.shards, *self._unfinished) if len(name) > 2)]
            self.has_inner_arrays = False
        for name in names:
            if isinstance(name, str):
                self._checkpoints.delete(name)
            elif shard := self.shards.pop(name, None) or self._unfinished.pop(name, None):
                self.store.free(shard)

    def _reply(self, fetched: Sequence[np.ndarray] = ()) -> Reply:
        self._lent = []
        counts, self.counts = dict(self.counts), Counter()  # which is slow to pickle
        counts["bytes_spilled"], self.store.spilled_bytes = self.store.spilled_bytes, 0
        return Reply(counts, self.store.peak_bytes, self.store.held_bytes, fetched, cached_bytes=self._cached_bytes)

    def read_checkpoint(self, file: str, offset: int, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return self._checkpoints.read(file, offset, shape, dtype)
