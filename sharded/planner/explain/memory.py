"""Follows what a device holds as a run goes on."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace

from sharded.graph.primitives import Blockwise, Elementwise
from sharded.planner.traffic.transfers import Transfer
from sharded.planner.values import rules_of
from sharded.stages.kinds import ComputeStage, MergeStage
from sharded.stages.limits import Limits
from sharded.stages.loop import Fused, Loop, Read
from sharded.stages.needs import extents_needed
from sharded.stages.schedule import Release, Schedule
from sharded.stages.stage import Stage

Use = tuple[str, str]
"""What some memory is for: its role, and the user's line that made it."""
INPUTS, RESULTS, TEMPORARIES, SCRATCH = "inputs", "results", "temporaries", "scratch"


class Stored:
    """The arrays that exist, each with the bytes of its largest shard."""

    def __init__(self, besides: int = 0) -> None:
        self.sizes: dict[int, int] = {}
        self.total = besides
        self._uses: dict[int, Use] = {}
        self._changes: list[tuple[Use, int]] = []
        self._unspilled: set[int] = set()

    def add(self, read: Read, itemsize: int, use: Use) -> None:
        if read.slot not in self.sizes:
            self.sizes[read.slot], self._uses[read.slot] = 0, use
            self._grow(read.slot, read.layout.shard_size * itemsize)
            self._unspilled.add(read.slot)

    def _grow(self, slot: int, nbytes: int) -> None:
        self.sizes[slot] += nbytes
        self.total += nbytes
        self._changes.append((self._uses[slot], nbytes))

    def overwrite(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._grow(slot, -self.sizes[slot])

    def release(self, release: Release) -> None:
        self.overwrite(release.slots)
        for slot in release.slots:
            del self.sizes[slot]
        self._unspilled.difference_update(release.slots)
        for halo in release.halos:
            self._grow(halo.slot, -int(self.sizes[halo.slot] * (1 - halo.share)))

    def spill(self) -> int:
        """The most that spilling now can write: any block may be pushed out, but none is written twice."""
        slots, self._unspilled = self._unspilled, set()
        return sum(self.sizes[slot] for slot in slots)

    @property
    def moment(self) -> int:
        return len(self._changes)

    def uses_at(self, moment: int, others: Iterable[tuple[Use, int]]) -> Counter[Use]:
        uses: Counter[Use] = Counter()
        for use, nbytes in (*self._changes[:moment], *others):
            uses[use] += nbytes
        return +uses


def with_inputs_freed(schedule: Schedule, slots: Set[int]) -> Schedule:
    """Each of these inputs goes after its last stage."""
    last = {read.slot: number for number, stage in enumerate(schedule.stages) for read in stage.inputs}
    releases = list(schedule.releases)
    for slot in slots & last.keys():
        releases[last[slot]] = releases[last[slot]]._replace(slots=(*releases[last[slot]].slots, slot))
    return replace(schedule, releases=tuple(releases))


def updated_in_place(stage: Stage, slots: Set[int]) -> list[int]:
    """Those of these slots that the stage reads only element for element, each with an output to take its place."""
    if not (slots and isinstance(stage, ComputeStage) and all(isinstance(call.kernel, Fused) for call in stage.calls)):
        return []
    steps, mixed = stage.loop.steps, set[int]()
    for index, step in reversed(list(enumerate(steps))):
        if index in mixed or not isinstance(step.op, Elementwise | Fused):
            mixed.update(step.inputs)
    reads = [(index, step.op, step.dtype) for index, step in enumerate(steps) if isinstance(step.op, Read)]
    slots = slots - {read.slot for index, read, _ in reads if index in mixed}
    kinds = {read.slot: (read.layout, dtype) for _, read, dtype in reads if read.slot in slots}
    outputs, found = Counter((read.layout, dtype) for read, dtype in stage.outputs), []
    for slot, kind in kinds.items():
        if outputs[kind]:
            outputs[kind] -= 1
            found.append(slot)
    return found


def scratch_without_blocks(stage: Stage, transfers: Sequence[Transfer], limits: Limits) -> int:
    """What an accelerator needs besides stored arrays: what it fetches, and what one kernel hands to the next."""
    fetched = sum(max(each.received.values(), default=0) for each in transfers)
    if isinstance(stage, ComputeStage) and all(call.is_copy for call in stage.calls):
        loop = stage.loop
        if not any(isinstance(step.op, Blockwise | Fused) for step in loop.steps):
            return 0  # what is only moved lands in its place
        return fetched + _between_kernels(loop, limits, {index for index, _ in loop.operands})
    if isinstance(stage, MergeStage):
        return 0
    return fetched + max((_between_kernels(loop, limits, set()) for loop in stage.loops), default=0)


def _between_kernels(loop: Loop, limits: Limits, stored: Set[int]) -> int:
    """The most at once, for whole shards. Reads, and the steps that are `stored`, need no room of their own."""
    steps = loop.steps
    if all(isinstance(step.op, Read) for step in steps):
        return 0
    extents, copies = extents_needed(steps, loop.operands, loop.layout.largest_shard)
    held = [
        0 if isinstance(step.op, Read) else rules_of(step.op).scratch(step, extent, 0, limits)[0] * count
        for step, extent, count in zip(steps, extents, copies)
    ]
    last_use = list(range(len(steps)))
    for index, _ in loop.operands:
        last_use[index] = len(steps)
    for index in reversed(range(len(steps))):
        for source in steps[index].inputs:  # a step that holds nothing is a view, which keeps its input alive
            last_use[source] = max(last_use[source], index if held[index] else last_use[index])
    released, live, peak = [0.0] * (len(steps) + 1), 0.0, 0.0
    for index, nbytes in enumerate(held):
        nbytes *= index not in stored
        live += nbytes
        peak = max(peak, live)
        released[last_use[index]] += nbytes
        live -= released[index]
    return math.ceil(peak)
