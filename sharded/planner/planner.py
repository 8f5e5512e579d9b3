"""From a structure to its schedule, made once for each structure."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence, Set

import numpy as np

import sharded.planner.rules  # noqa: F401
from sharded.garbage import collector_paused
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.planner.blocking.refusal import refusal
from sharded.planner.cost.stages import work_of
from sharded.planner.fusion.fusion import Fusion
from sharded.planner.lowering.collectives import with_batched_merges
from sharded.planner.lowering.loose import with_loose_arrays
from sharded.planner.lowering.lowering import Lowering
from sharded.planner.lowering.ordering import in_waves, just_in_time, with_streamed_results
from sharded.planner.lowering.repeats import Forms, RepeatingLowering
from sharded.planner.outline import Outline
from sharded.planner.releases import releases_of
from sharded.planner.rewrites import Rewritten, rewrite
from sharded.planner.schedule_cache import ScheduleCache
from sharded.planner.sharing import with_shared_blocks
from sharded.planner.snapshot import Snapshot, Structure
from sharded.planner.spill_space import least_spill
from sharded.planner.templates.families import Families
from sharded.planner.templates.lengths import add_readers, for_any_lengths, rewritten_for_any_lengths
from sharded.planner.traffic.transfers import peer_readers, peer_transfers, readers_of
from sharded.planner.values import Value
from sharded.sharding.box import Shape
from sharded.stages.limits import Limits
from sharded.stages.loop import Read, Write
from sharded.stages.schedule import Schedule
from sharded.stages.stage import once_for_each_model

_numbers = itertools.count()


class Planner:
    """Turns structures into schedules for one set of limits, and remembers the latest."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._cache = ScheduleCache(limits)
        self._families = Families(limits, self._cache)
        self.cached: Set[int] = self._cache.numbers
        """The numbers of the schedules that it remembers, kept up to date."""

    @property
    def carried_bytes(self) -> int:
        return self._cache.carried_bytes

    def plan(
        self, roots: Sequence[Node], writes: Sequence[tuple[Node, Write]] = (), exactly: bool = False
    ) -> tuple[Snapshot, Schedule]:
        """What to run for these nodes. A loop's starts and lengths become arguments, unless it plans `exactly`."""
        return self._families.plan(Outline(roots, writes), self.schedule, exactly)

    def schedule(self, structure: Structure) -> Schedule:
        if (schedule := self._cache.get(structure)) is None:
            self._cache.put(structure, schedule := _plan(structure, self.limits))
            self._families.prune()
        return schedule


def with_constants(schedule: Schedule, values: Sequence[np.ndarray]) -> Schedule:
    """Another schedule, which has these values in place of its last arguments."""
    return dataclasses.replace(schedule, number=next(_numbers), constants=(*values, *schedule.constants))


def _lowered(
    rewritten: Rewritten, limits: Limits, stores_files: bool, forms: Forms, reblocked: dict[int, Shape]
) -> Lowering:
    values: list[Value] = []
    for index, entry in enumerate(rewritten.structure.entries):
        if not math.prod(entry.shape) and not isinstance(entry.op, Read):
            entry = entry._replace(op=p.Iota(), inputs=())  # any source will do for no elements
        inputs = [values[own] for own in entry.inputs]
        values.append(Value(index, rewritten.origins[index], entry, inputs, limits, index in reblocked))
    fusion = Fusion(values, rewritten.structure, rewritten.originals, stores_files)
    groups = fusion.groups()
    lowering = RepeatingLowering(
        forms, groups, values, limits=limits, kept=fusion.kept, reblocked=reblocked, slots=rewritten.slots
    )
    lowering.plan = functools.partial(_plan, limits=limits)
    for group in groups:
        first = len(lowering.stages)
        lowering.lower(group)
        if awaited := [lowering.reads[x].slot for x in group.awaited if x in lowering.reads]:
            lowering.awaited.update(dict.fromkeys(map(id, lowering.stages[first:]), awaited))
    return lowering


def _settled(lowered: Callable[[dict[int, Shape]], Lowering], reblocked: dict[int, Shape]) -> Lowering:
    """With these entries stored, and all that a loop would read badly, which shows only once its blocks are chosen."""
    while not (lowering := lowered(reblocked)).badly_read.keys() <= reblocked.keys():
        reblocked = lowering.badly_read | reblocked
    if not lowering.reblocked_reads.items() <= reblocked.items():  # free of the file's grain, a reader took others
        return lowered(reblocked | lowering.reblocked_reads)
    return lowering


def _cost(lowering: Lowering) -> float:
    cost = once_for_each_model(lambda stage: lowering.limits.cost(work_of(stage, lowering.limits)))
    return sum(map(cost, lowering.stages))


def _cheapest(rewritten: Rewritten, limits: Limits, stores_files: bool) -> Lowering:
    lowered = functools.partial(_lowered, rewritten, limits, stores_files, Forms())
    lowering = _settled(lowered, {})
    while not lowering.worth_trying.keys() <= lowering.reblocked.keys():
        other = _settled(lowered, lowering.worth_trying | lowering.reblocked)
        if not lowering.too_large and (other.too_large or _cost(other) >= _cost(lowering)):
            break
        lowering = other
    return lowering


def _stays_in_memory(lowering: Lowering) -> bool:
    """Whether each stage has room for its scratch beside the arrays that the run has made and still needs."""
    stages, limits = lowering.stages, lowering.limits
    kept = {read.slot for x, read in lowering.reads.items() if x in lowering.kept}
    sizes: dict[int, int] = {}
    for stage, release in zip(stages, releases_of(stages, peer_readers(stages), kept, limits)[0]):
        sizes.update((read.slot, read.layout.shard_size * dtype.itemsize) for read, dtype in stage.outputs)
        if sum(sizes.values()) > limits.room(stage.scratch):
            return False
        for slot in release.freed:
            sizes.pop(slot, None)
    return True


@collector_paused()  # it would go through all of a large graph again and again, and find nothing
def _plan(structure: Structure, limits: Limits) -> Schedule:
    if structure.repeats:
        limits = dataclasses.replace(limits, runs=limits.tuning.repeats)
    rewritten = rewritten_for_any_lengths(structure, limits) if structure.lengths else rewrite(structure, limits)
    lowering = _cheapest(rewritten, limits, stores_files=True)
    if any(x.decoded_once for x in lowering.reads) and not _stays_in_memory(lowering):
        lowering = _cheapest(rewritten, limits, stores_files=False)
    if lowering.too_large:
        raise refusal(max(lowering.too_large, key=lambda blocking: blocking.scratch))
    kept = {rewritten.originals[x.index]: read for x, read in lowering.reads.items() if x in lowering.kept}
    transfers = peer_transfers(lowering.stages)
    slots, readers = {read.slot for read in kept.values()}, readers_of(transfers)
    if structure.lengths:
        add_readers(readers, lowering.stages, dict(structure.lengths))
    ordered = in_waves(just_in_time(lowering.stages), readers, slots, limits, lowering.awaited)
    if structure.repeats and not structure.lengths:
        ordered = with_loose_arrays(ordered, readers, slots, limits)
    stages = with_shared_blocks(with_batched_merges(with_streamed_results(ordered, limits), limits), limits)
    releases, leftovers = releases_of(stages, readers, slots, limits, None if structure.lengths else transfers)
    devices = tuple(sorted(set().union(*{stage.devices for stage in stages})))
    carried = sum(op.carried_bytes for op in {entry.op for entry in structure.entries if entry.op.carried_bytes})
    carried += sum(constant.nbytes for constant in rewritten.constants if constant.nbytes > p.NEGLIGIBLE_BYTES)
    spill = least_spill(stages, releases, limits)
    constants = tuple(rewritten.constants)
    schedule = Schedule(
        next(_numbers), stages, releases, constants, devices, kept, leftovers, carried, spill, rewritten.shares
    )
    return for_any_lengths(schedule, structure.lengths) if structure.lengths else schedule
