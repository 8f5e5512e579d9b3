"""Runs a shared stage: a device does its own blocks, collects those that were taken, and then helps the others."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Sequence

from sharded.kernels.libraries.resources import lending
from sharded.kernels.tallies import Tally
from sharded.runtime.device.compute import Pending, outputs_of, run_compute, scripts_of, taken_scripts
from sharded.runtime.device.context import Execution
from sharded.runtime.device.evaluator import Evaluator
from sharded.runtime.device.outputs import Output, finished_blocks, prepare_state_put
from sharded.runtime.device.sharing.handover import Outbox, arrays_of
from sharded.runtime.device.sharing.ledger import Ledger, SharingState, arithmetic_of
from sharded.runtime.device.sharing.stand_in import count_taken, standing_in
from sharded.runtime.protocol import Bid, FromPeer, Portion, message
from sharded.sharding.box import Box
from sharded.stages.course import Course
from sharded.stages.kinds import ComputeStage

_WAITS_IN_A_PORTION = 8
"""A portion should take this many times as long as the wait for it, which is long if the owner is often paused."""


def run_loop(stage: ComputeStage, execution: Execution) -> None:
    if stage.sharing is None:
        return run_compute(stage, execution)
    state, skips = execution.state, finished_blocks(stage, execution)
    assert isinstance(state, SharingState)
    ledger = Ledger(stage, state, (execution.order.run, *execution.path, execution.stage), skips)
    outputs, pending = outputs_of(stage, execution), Pending()
    with state.sharing(ledger), execution.uploads as uploads:
        uploads.room = stage.loop.upload_bytes
        _do_own_blocks(stage, execution, ledger, pending, outputs)
        if ledger.given:
            _collect(stage, execution, ledger, pending, outputs)
        for output in outputs:
            output.publish()
        _Helper(stage, execution, ledger).run()
    return None


def _do_own_blocks(
    stage: ComputeStage, execution: Execution, ledger: Ledger, pending: Pending, outputs: Sequence[Output]
) -> None:
    evaluator = Evaluator(stage.loop, execution, ledger)
    for script in scripts_of(stage, execution, ledger.skips):
        if not ledger.claim(script.block):
            break
        script.run(execution, evaluator, None, pending, *outputs)
    ledger.finish()
    if ledger.given:
        execution.asked.clear()
        evaluator.close()


def _collect(
    stage: ComputeStage, execution: Execution, ledger: Ledger, pending: Pending, outputs: Sequence[Output]
) -> None:
    """Takes in what the taken blocks gave, in the order of the blocks."""
    by_slot = {output.target.slot: output for output in outputs}
    sinks = {sink.target.slot: sink for call in stage.calls for sink in call.folds}

    def complete(slot: int, box: Box) -> None:
        put = prepare_state_put(sinks[slot], execution.device, box)
        put(pending.pop((slot, box)).result(), *(by_slot[target.slot] for target, _ in sinks[slot].outputs))

    for tally in pending.values():
        tally.close_table()
    for taker, blocks in reversed(ledger.given):
        ask = message(FromPeer.handovers, ledger.position, execution.device, blocks.start)
        arrays = arrays_of(execution, taker, handovers := execution.peers.request(taker, ask))
        for slot, box, count, parcels in handovers:
            execution.check()
            if slot not in sinks:
                by_slot[slot].put(box, next(arrays))
            elif parcels:
                tally = pending.setdefault((slot, box), Tally(sinks[slot].monoid))
                tally.add(tuple(itertools.islice(arrays, len(parcels))), count)
            else:
                complete(slot, box)
    for key in list(pending):
        complete(*key)
    ledger.is_collected = True
    execution.state._notify()


class _Helper:
    """A device that has finished its own blocks, until no other has any left to give.

    The devices form a ring, and each knows of a span of them, from itself on, that have none. It asks the first one
    beyond that for its own span, so the spans double. One that is behind answers with itself, and whoever is helping
    it passes that on.
    """

    def __init__(self, stage: ComputeStage, execution: Execution, ledger: Ledger) -> None:
        assert stage.sharing is not None
        self._stage, self._execution, self._ledger, self._room = stage, execution, ledger, stage.sharing.room
        self._outbox, self._owed = Outbox(execution), set[int]()
        self._serials, self._pace = itertools.count(), ledger.pace
        self._scratch = execution.store.scratch

    def run(self) -> None:
        execution, ledger = self._execution, self._ledger
        devices, tried = ledger.devices, [execution.device]
        own = devices.index(execution.device)
        while (rest := len(devices) - ledger.span) > 0:
            ledger.is_searching = True
            ask = message(FromPeer.find_blocks, ledger.position, min(ledger.span, rest), tuple(tried))
            lead = execution.peers.request(devices[own - rest], ask)
            if lead is None or lead.device is None:
                ledger.span += rest if lead is None else lead.span
                execution.state._notify()
            else:
                ledger.is_searching, ledger.lead = False, lead.device
                execution.state._notify()
                tried.append(lead.device)
                self._help(lead.device)
        for owner in self._owed:
            execution.peers.request(owner, message(FromPeer.wait_until_collected, ledger.position))
        if self._owed:
            self._outbox.free()

    def _help(self, owner: int) -> None:
        execution, ledger = self._execution, self._ledger
        other, waited = None, 0.0
        while True:
            seconds = max(execution.limits.tuning.lag_s, _WAITS_IN_A_PORTION * waited)
            least = math.ceil(seconds / self._pace) if self._pace else 1
            arithmetic, is_slow = arithmetic_of(self._stage), bool(ledger.given)
            bid = Bid(execution.device, next(self._serials), arithmetic, least, self._pace, is_slow)
            start = time.monotonic()
            portion = execution.peers.request(owner, message(FromPeer.take_blocks, ledger.position, bid))
            waited = time.monotonic() - start
            if portion is None:
                ledger.lead = None
            if portion is None or not portion.blocks:
                break
            other = other or self._stand_in(owner)
            self._do(other, portion)
            self._pace = (time.monotonic() - start - waited) / len(portion.blocks)
        if other:
            other.state.shards.clear()  # scripts may be in cycles, which would keep the copies

    def _stand_in(self, owner: int) -> Execution:
        with contextlib.suppress(OSError):  # a full spill disk must not fail a save that needs none
            self._execution.store.reserve(self._scratch + self._room)
        return standing_in(self._execution, owner, self._stage.loop, self._room)

    def _do(self, other: Execution, portion: Portion) -> None:
        stage, execution, outbox, owner = self._stage, self._execution, self._outbox, other.device
        course = Course(stage.loop, owner, portion.blocks, self._ledger.skips)
        evaluator, pending = Evaluator(stage.loop, other, course), Pending()
        try:
            with lending(portion.cores, execution.empty):
                for script in taken_scripts(stage, other.state, course, outbox.add):
                    script.run(other, evaluator, None, pending)
        except Exception:
            execution.origin = other.origin
            raise
        counts = execution.state.counts
        counts["blocks_taken"] += len(portion.blocks)
        for (read, box), data in evaluator.fixed.items():  # which the owner has fetched too
            counts["bytes_moved"] -= (nbytes := read.layout.count_elsewhere(box, owner) * data.itemsize)
            count_taken(execution, nbytes)
        if outbox.handovers:
            self._owed.add(owner)
        self._ledger.handovers[owner, portion.blocks.start], outbox.handovers = outbox.handovers, []
        execution.state._notify()
