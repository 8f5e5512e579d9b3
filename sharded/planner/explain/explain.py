"""Makes the `Plan` that `sh.explain` returns from the stages of a run."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sharded.garbage import collector_paused
from sharded.graph.node import DONATED, Node
from sharded.graph.primitives import UNASKED, Blockwise, Pin
from sharded.graph.sites import Site, at_one_site
from sharded.kernels.contraction import Contraction
from sharded.planner.cost.stages import work_of
from sharded.planner.explain.cost_model import ClusterModel
from sharded.planner.explain.estimating import Estimator
from sharded.planner.explain.flows import flows_of
from sharded.planner.explain.lines import Line, describe_site, lines_of
from sharded.planner.explain.memory import (
    INPUTS,
    RESULTS,
    SCRATCH,
    TEMPORARIES,
    Stored,
    Use,
    scratch_without_blocks,
    updated_in_place,
    with_inputs_freed,
)
from sharded.planner.explain.report import Collective, Plan, PlanStage
from sharded.planner.explain.resident import with_resident_inputs
from sharded.planner.planner import Planner
from sharded.planner.rules.arithmetic import monoid_name
from sharded.planner.snapshot import Snapshot
from sharded.planner.traffic.transfers import Traffic, Transfer
from sharded.planner.values import rules_of
from sharded.sharding.mesh import Mesh
from sharded.sharding.placement import layout_of
from sharded.stages.control import ControlStage, RepeatStage, SerialStage
from sharded.stages.kinds import ComputeStage, MergeStage, RoutingStage, SortStage
from sharded.stages.limits import Limits
from sharded.stages.loop import Read, Write, count_blocks
from sharded.stages.schedule import Schedule
from sharded.stages.stage import Stage, once_for_each_model


def with_drivers_work(plan: Plan, nodes: Sequence[Node]) -> Plan:
    """With a stage for each result that would still be pending, had it not been small."""
    seconds = None if plan.seconds is None else 0.0
    stages = [
        PlanStage((), x.shape, x.shape, 1, 0, (), describe_site(x.site), 0, seconds, layout_of(x.placement, x.shape))
        for x in dict.fromkeys(nodes)
        if x.op is UNASKED
    ]
    return replace(plan, stages=(*stages, *plan.stages))


@collector_paused()
def estimate(nodes: Sequence[Node], model: ClusterModel) -> Plan:
    """The plan that a cluster would follow, with its own memory and nodes."""
    estimator = Estimator(model, max((len(node.placement.fleet.devices) for node in nodes), default=1))
    snapshot = Snapshot(at_one_site(with_resident_inputs, nodes, estimator.limits), sends=False)
    schedule = Planner(estimator.limits).schedule(snapshot.structure)
    if (last := max(schedule.devices, default=0)) >= model.devices:
        raise ValueError(
            f"the arrays use device {last}, but the cluster has only {model.nodes} x {model.devices_per_node} "
            "devices: give ClusterModel more nodes, or put the arrays on a smaller mesh"
        )
    donated: set[int] = set()
    if not model.spills:
        for number, (entry, own) in enumerate(zip(snapshot.structure.entries, snapshot.nodes)):
            if isinstance(entry.op, Read) and number not in snapshot.structure.roots and any(x in DONATED for x in own):
                donated.add(entry.op.slot)
        schedule = with_inputs_freed(schedule, donated)
    return describe(schedule, snapshot, estimator.limits, estimator, donated)


@collector_paused()
def describe(
    schedule: Schedule,
    snapshot: Snapshot,
    limits: Limits,
    estimator: Estimator | None = None,
    donated: Set[int] = frozenset(),
) -> Plan:
    entries, sites = snapshot.structure.entries, [own[0].site for own in snapshot.nodes]
    computing = [site for site, entry in zip(sites, entries) if not isinstance(entry.op, Pin)]
    lines = lines_of([*computing, *_sites_in_bodies(schedule)], sites)

    @functools.cache
    def origin(entry: int) -> _Origin:
        meshes = dict.fromkeys(entries[index].placement.mesh for index in (entry, *entries[entry].inputs))
        return _Origin(lines[sites[entry]], tuple(meshes))

    stored = Stored()
    for entry, site in zip(entries, sites):
        if isinstance(entry.op, Read):
            stored.add(entry.op, entry.dtype.itemsize, (INPUTS, lines[site].name))
    results = {read.slot: (RESULTS, origin(entry).line.name) for entry, read in schedule.kept.items()}
    plan = _Describer(limits, estimator, lines).plan(schedule, stored, origin, results, donated)
    if estimator is None:
        return replace(plan, memory_limit=limits.memory)
    seconds = len(schedule.devices) * estimator.model.run_overhead + sum(each.seconds or 0 for each in plan.stages)
    return replace(plan, seconds=seconds, memory_limit=estimator.model.memory_limit)


class _Origin(NamedTuple):
    line: Line
    meshes: tuple[Mesh, ...]


def _sites_in_bodies(schedule: Schedule) -> Iterator[Site | None]:
    for stage in schedule.stages:
        for body in stage.bodies if isinstance(stage, ControlStage) else ():
            yield from body.sites
            yield from _sites_in_bodies(body.schedule)


class _Describer:
    """Goes through a schedule, and through those of its loops and branches."""

    def __init__(self, limits: Limits, estimator: Estimator | None, lines: Mapping[Site | None, Line]) -> None:
        self.limits, self.estimator, self.lines = limits, estimator, lines
        self.spills = estimator is None or estimator.model.spills
        self._traffic = traffic = Traffic()
        self._operations = once_for_each_model(operations_of)
        self._work = once_for_each_model(functools.partial(work_of, limits=limits))
        self._scratch = once_for_each_model(lambda stage: scratch_without_blocks(stage, traffic.of(stage), limits))
        self._measured: dict[Hashable, tuple[int, tuple[str, ...], float | None]] = {}

    def plan(
        self,
        schedule: Schedule,
        stored: Stored,
        origin: Callable[[int], _Origin],
        results: Mapping[int, Use],
        donated: Set[int] = frozenset(),
    ) -> Plan:
        limits, stages = self.limits, []
        peak = spilled = needed = 0
        at_peak: Callable[[], Counter[Use]] = Counter
        for stage, release in zip(schedule.stages, schedule.releases):
            line = origin(stage.origin).line.name
            for read, dtype in stage.outputs:
                stored.add(read, dtype.itemsize, results.get(read.slot, (TEMPORARIES, line)))
            stored.overwrite(updated_in_place(stage, {slot for slot in release.slots if slot in donated}))
            transfers = [each for each in self._traffic.of(stage) if each.received]
            scratch = stage.scratch if self.spills else self._scratch(stage)
            total, room = stored.total + schedule.carried_bytes, max(0, limits.room(scratch))
            rounds, run_bytes = _rewritten_runs(stage)
            if rounds:  # a round has the old runs and the new, but not yet the result
                total += max(0, run_bytes - stored.sizes[stage.outputs[0][0].slot])
            if isinstance(stage, RoutingStage):  # later rounds hold a bucket of the round before
                later = [route for route in stage.routes if route.rounds.later]
                total += sum(2 * route.shard_bytes // route.rounds.first for route in later)
                rounds, run_bytes = 1, sum(route.rounds.later * route.shard_bytes for route in later)
            peak, on_disk = max(peak, min(limits.memory, total + scratch)), 0.0
            if total > room:
                spilled += stored.spill() + rounds * run_bytes
                touched = [*stage.inputs, *(read for read, _ in stage.outputs)]
                on_disk = sum(stored.sizes.get(read.slot, 0) for read in touched) + 2 * rounds * run_bytes
                on_disk *= (total - room) / total
            collectives = tuple(self._collective(each, origin(each.origin)) for each in transfers)
            described = self._stage(stage, collectives, line, total + scratch, on_disk)
            inner: list[tuple[Use, int]] = []
            if isinstance(stage, ControlStage) and stage.bodies:
                plans = self._bodies(stage, total, origin(stage.origin))
                described = self._with_bodies(described, stage, plans)
                peak = max([peak, *(plan.peak_bytes_per_device for plan in plans)])
                spilled += (stage.length or 1) * max(plan.spill_bytes_per_device for plan in plans)
                fullest = max(plans, key=lambda plan: plan.needed_bytes_per_device)
                if fullest.needed_bytes_per_device == described.bytes_per_device:
                    inner = [((role, own), nbytes) for role, own, nbytes in fullest._at_peak]
            if isinstance(stage, ControlStage) and described.bytes_per_device > limits.room(0):
                spilled += stored.spill()
            if described.bytes_per_device > needed:
                needed = described.bytes_per_device
                rest = needed - stored.total - sum(nbytes for _, nbytes in inner)
                at_peak = functools.partial(stored.uses_at, stored.moment, [*inner, ((SCRATCH, line), rest)])
            stages.append(described)
            stored.release(release)
        return Plan(tuple(stages), peak, spilled, _at_peak=tuple((*use, n) for use, n in at_peak().most_common()))

    def _stage(
        self, stage: Stage, collectives: tuple[Collective, ...], line: str, nbytes: int, on_disk: float
    ) -> PlanStage:
        work, seconds = self._work(stage), None
        if self.estimator:
            seconds = self.estimator.compute_seconds(work, on_disk, _product_dtype(stage) if work.flops else None)
            seconds += sum(each.seconds or 0 for each in collectives)
        loop = stage.loops[0] if stage.loops else stage.outputs[0][0]
        layout = loop.layout
        shards = len(layout.owners[0]) * math.prod(layout.shape) / max(1, layout.shard_size)
        return PlanStage(
            operations=self._operations(stage),
            shape=layout.shape,
            block=tuple(map(min, loop.block, layout.largest_shard)),
            blocks_per_device=count_blocks(loop),
            devices=len(stage.devices),
            collectives=collectives,
            line=line,
            bytes_per_device=nbytes,
            seconds=seconds,
            layout=layout,
            bodies=() if isinstance(stage, ControlStage) else None,
            flops=work.flops * shards,
        )

    def _collective(self, transfer: Transfer, origin: _Origin) -> Collective:
        if (key := (transfer.pattern, origin.meshes)) not in self._measured:
            flows = flows_of(transfer)
            seconds = self.estimator.transfer_seconds(flows) if self.estimator else None
            self._measured[key] = sum(transfer.received.values()), flows.mesh_axes(origin.meshes), seconds
        nbytes, axes, seconds = self._measured[key]
        return Collective(transfer.kind, nbytes, transfer.exact, origin.line.name, axes, seconds, origin.line.backward)

    def _bodies(self, stage: ControlStage, total: int, own: _Origin) -> list[Plan]:
        given = stage.parameters if isinstance(stage, RepeatStage) else ()
        besides = total + sum(x.layout.shard_size * dtype.itemsize for x, (_, dtype) in zip(given, stage.sources))

        def origin(sites: Sequence[Site | None], entry: int) -> _Origin:
            return own._replace(line=self.lines[sites[entry]]) if sites[entry] else own

        return [
            self.plan(body.schedule, Stored(besides), functools.partial(origin, body.sites), {})
            for body in stage.bodies
        ]

    def _with_bodies(self, described: PlanStage, stage: ControlStage, plans: Sequence[Plan]) -> PlanStage:
        """A loop of unknown length counts for one step, and a choice for the branch that moves the most."""
        steps, is_exact = stage.length or 1, stage.is_loop and stage.length is not None
        repeated = tuple(
            replace(x, bytes=steps * x.bytes, exact=x.exact and is_exact, seconds=x.seconds and steps * x.seconds)
            for x in max(plans, key=lambda plan: plan.bytes_moved).collectives
        )
        collectives, seconds = described.collectives + repeated, described.seconds
        if seconds is not None:
            # The time of the bodies' stages, since each has a rate and a bottleneck of its own.
            own = steps * max(replace(plan, seconds=0).compute_seconds or 0 for plan in plans)
            before = seconds - sum(each.seconds or 0 for each in described.collectives)
            seconds = (before if self.spills else own) + sum(each.seconds or 0 for each in collectives)
        return replace(
            described,
            collectives=collectives,
            bytes_per_device=max(described.bytes_per_device, *(plan.needed_bytes_per_device for plan in plans)),
            seconds=seconds,
            bodies=tuple(plan.stages for plan in plans),
            flops=steps * max(plan.flops for plan in plans),
        )


def _product_dtype(stage: Stage) -> np.dtype | None:
    """That of the operands of its first product."""

    def is_product(op: object) -> bool:
        return isinstance(op, Blockwise) and isinstance(op.kernel, Contraction)

    for loop in stage.loops:
        operands = [step.inputs[0] for step in loop.steps if is_product(step.op)]
        first = 0
        for call in stage.calls if isinstance(stage, ComputeStage) else ():
            operands += [loop.operands[first][0]] if is_product(call.kernel) else []
            first += call.operands
        if operands:
            return loop.steps[operands[0]].dtype
    return None


def _rewritten_runs(stage: Stage) -> tuple[int, int]:
    """How often a sort rewrites a device's runs to make them fewer, and their bytes."""
    if not isinstance(stage, SortStage):
        return 0, 0
    return stage.merge_rounds(), stage.loop.layout.shard_size * sum(dtype.itemsize for _, dtype in stage.pieces)


def line_of(entry: int, snapshot: Snapshot) -> str:
    return describe_site(snapshot.nodes[entry][0].site)


def operations_of(stage: Stage) -> tuple[str, ...]:
    if isinstance(stage, ControlStage):
        steps = (
            f"{stage.length} x {stage.unrolled}"
            if isinstance(stage, RepeatStage) and stage.unrolled > 1
            else stage.length
        )
        kind = "cond" if not stage.is_loop else f"loop of {steps} steps" if stage.length else "while_loop"
        return (kind, *(stage.names if isinstance(stage, SerialStage) else ()))
    if isinstance(stage, MergeStage):
        return (f"merge {monoid_name(stage.sink.monoid)}",)
    ops = [step.op for loop in stage.loops for step in loop.steps]
    last = [type(stage).__name__.removesuffix("Stage").lower()]
    if isinstance(stage, ComputeStage):
        ops += [call.kernel for call in stage.calls]
        last = ["write" if isinstance(target, Write) else "store" for target, _ in stage.calls[0].stores]
    return tuple(dict.fromkeys([*(name for op in ops for name in rules_of(op).names(op)), *last]))
