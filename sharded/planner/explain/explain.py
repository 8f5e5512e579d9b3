"""Makes the `Plan` that `sh.explain` returns from the stages of a run."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sharded.graph.node import Node, Site
from sharded.graph.primitives import UNASKED
from sharded.planner.cost.stages import work_of
from sharded.planner.explain.cost_model import ClusterModel
from sharded.planner.explain.estimating import Estimator
from sharded.planner.explain.flows import flows_of
from sharded.planner.explain.report import Collective, Plan, PlanStage
from sharded.planner.explain.resident import with_resident_inputs
from sharded.planner.planner import Planner
from sharded.planner.rules.arithmetic import monoid_name
from sharded.planner.snapshot import Snapshot
from sharded.planner.traffic.transfers import Transfer, transfers_of
from sharded.planner.values import rules_of
from sharded.sharding.mesh import Mesh
from sharded.sharding.placement import layout_of
from sharded.stages.control import ControlStage, RepeatStage, SerialStage
from sharded.stages.ir import (
    ComputeStage,
    MergeStage,
    Read,
    Release,
    RoutingStage,
    Schedule,
    SortStage,
    Stage,
    Write,
    count_blocks,
)
from sharded.stages.limits import Limits


def describe_site(site: Site | None, full: bool = False) -> str:
    return "an unknown line" if site is None else f"{site[0] if full else os.path.basename(site[0])}:{site[1]}"


def with_drivers_work(plan: Plan, nodes: Sequence[Node]) -> Plan:
    """With a stage for each result that would still be pending, had it not been small."""
    seconds = None if plan.seconds is None else 0.0
    stages = [
        PlanStage((), x.shape, x.shape, 1, 0, (), describe_site(x.site), 0, seconds, layout_of(x.placement, x.shape))
        for x in dict.fromkeys(nodes)
        if x.op is UNASKED
    ]
    return replace(plan, stages=(*stages, *plan.stages))


def estimate(nodes: Sequence[Node], model: ClusterModel) -> Plan:
    """The plan that a cluster would follow, with its own memory and nodes."""
    estimator = Estimator(model, max((len(node.placement.fleet.devices) for node in nodes), default=1))
    snapshot = Snapshot(with_resident_inputs(nodes, estimator.limits), sends=False)
    schedule = Planner(estimator.limits).schedule(snapshot.structure)
    if (last := max(schedule.devices, default=0)) >= model.devices:
        raise ValueError(
            f"the arrays use device {last}, but the cluster has only {model.nodes} x {model.devices_per_node} "
            "devices: give ClusterModel more nodes, or put the arrays on a smaller mesh"
        )
    return describe(schedule, snapshot, estimator.limits, estimator)


def describe(schedule: Schedule, snapshot: Snapshot, limits: Limits, estimator: Estimator | None = None) -> Plan:
    stored = _Stored((entry.op, entry.dtype) for entry in snapshot.structure.entries if isinstance(entry.op, Read))
    plan = _describe(schedule, stored, functools.cache(functools.partial(_origin, snapshot)), limits, estimator)
    if estimator is None:
        return plan
    overhead = len(schedule.devices) * estimator.model.run_overhead
    return replace(plan, seconds=overhead + sum(each.seconds or 0 for each in plan.stages))


def _describe(
    schedule: Schedule, stored: _Stored, origin: Callable[[int], _Origin], limits: Limits, estimator: Estimator | None
) -> Plan:
    stages = []
    peak = spilled = 0
    for stage, release in zip(schedule.stages, schedule.releases):
        stored.add(stage.outputs)
        total, room = stored.total + schedule.carried_bytes, max(0, limits.room(stage.scratch))
        rounds, run_bytes = _rewritten_runs(stage)
        if rounds:  # a round has the old runs and the new, but not yet the result
            total += max(0, run_bytes - stored.sizes[stage.outputs[0][0].slot])
        if isinstance(stage, RoutingStage):  # later rounds hold a bucket of the round before
            later = [route for route in stage.routes if route.rounds.later]
            total += sum(2 * route.shard_bytes // route.rounds.first for route in later)
            rounds, run_bytes = 1, sum(route.rounds.later * route.shard_bytes for route in later)
        peak = max(peak, min(limits.memory, total + stage.scratch))
        if total > room:
            spilled += stored.spill() + rounds * run_bytes
        transfers = [each for each in transfers_of(stage) if each.received]
        collectives = tuple(_collective(each, origin(each.origin), estimator) for each in transfers)
        seconds = None
        if estimator:
            touched = sum(
                stored.sizes.get(read.slot, 0) for read in (*stage.inputs, *(read for read, _ in stage.outputs))
            )
            touched += 2 * rounds * run_bytes
            seconds = estimator.compute_seconds(work_of(stage, limits), touched * max(0, total - room) / max(1, total))
            seconds += sum(each.seconds or 0 for each in collectives)
        loop = stage.loops[0] if stage.loops else stage.outputs[0][0]
        described = PlanStage(
            operations=operations_of(stage),
            shape=loop.layout.shape,
            block=tuple(map(min, loop.block, loop.layout.largest_shard)),
            blocks_per_device=count_blocks(loop),
            devices=len(stage.devices),
            collectives=collectives,
            line=origin(stage.origin).line,
            bytes_per_device=total + stage.scratch,
            seconds=seconds,
            layout=loop.layout,
        )
        if isinstance(stage, ControlStage):
            own, given = origin(stage.origin), stage.parameters if isinstance(stage, RepeatStage) else ()
            besides = total + sum(x.layout.shard_size * dtype.itemsize for x, (_, dtype) in zip(given, stage.sources))
            plans = [
                _describe(body.schedule, _Stored((), besides), lambda _, own=own: own, limits, estimator)  # type: ignore[misc]
                for body in stage.bodies
            ]
            described = _with_bodies(described, stage, plans)
            peak = max([peak, *(plan.peak_bytes_per_device for plan in plans)])
            spilled += (stage.length or 1) * max((plan.spill_bytes_per_device for plan in plans), default=0)
            if described.bytes_per_device > limits.room(0):
                spilled += stored.spill()
        stages.append(described)
        stored.release(release)
    return Plan(tuple(stages), peak, spilled)


def _with_bodies(described: PlanStage, stage: ControlStage, plans: Sequence[Plan]) -> PlanStage:
    """A loop of unknown length counts for one step, and a choice for the branch that moves the most."""
    steps, is_exact = stage.length or 1, stage.is_loop and stage.length is not None
    repeated = tuple(
        replace(
            each, bytes=steps * each.bytes, exact=each.exact and is_exact, seconds=each.seconds and steps * each.seconds
        )
        for each in (max(plans, key=lambda plan: plan.bytes_moved).collectives if plans else ())
    )
    return replace(
        described,
        collectives=described.collectives + repeated,
        bytes_per_device=max(
            [described.bytes_per_device, *(each.bytes_per_device for plan in plans for each in plan.stages)]
        ),
        seconds=described.seconds and described.seconds + sum(each.seconds or 0 for each in repeated),
        bodies=tuple(plan.stages for plan in plans),
    )


def _rewritten_runs(stage: Stage) -> tuple[int, int]:
    """How often a sort rewrites a device's runs to make them fewer, and their bytes."""
    if not isinstance(stage, SortStage):
        return 0, 0
    return stage.merge_rounds(), stage.loop.layout.shard_size * sum(dtype.itemsize for _, dtype in stage.pieces)


def line_of(entry: int, snapshot: Snapshot) -> str:
    return describe_site(snapshot.nodes[entry][0].site)


class _Origin(NamedTuple):
    line: str
    meshes: list[Mesh]


def _origin(snapshot: Snapshot, entry: int) -> _Origin:
    entries = snapshot.structure.entries
    meshes = dict.fromkeys(entries[index].placement.mesh for index in (entry, *entries[entry].inputs))
    return _Origin(line_of(entry, snapshot), list(meshes))


def _collective(transfer: Transfer, origin: _Origin, estimator: Estimator | None) -> Collective:
    flows = flows_of(transfer)
    return Collective(
        transfer.kind,
        sum(transfer.received.values()),
        transfer.exact,
        origin.line,
        flows.mesh_axes(origin.meshes),
        estimator.transfer_seconds(flows) if estimator else None,
    )


class _Stored:
    """The arrays that exist as a run goes on, each with the bytes of its largest shard."""

    def __init__(self, inputs: Iterable[tuple[Read, np.dtype]], besides: int = 0) -> None:
        self.sizes: dict[int, int] = {}
        self.total = besides
        self._unspilled: set[int] = set()
        self.add(inputs)

    def add(self, arrays: Iterable[tuple[Read, np.dtype]]) -> None:
        for read, dtype in arrays:
            if read.slot not in self.sizes:
                self.sizes[read.slot] = read.layout.shard_size * dtype.itemsize
                self.total += self.sizes[read.slot]
                self._unspilled.add(read.slot)

    def release(self, release: Release) -> None:
        self.total -= sum(map(self.sizes.pop, release.slots))
        self._unspilled.difference_update(release.slots)
        for halo in release.halos:
            freed = int(self.sizes[halo.slot] * (1 - halo.share))
            self.sizes[halo.slot] -= freed
            self.total -= freed

    def spill(self) -> int:
        """The most that spilling now can write: any block may be pushed out, but none is written twice."""
        slots, self._unspilled = self._unspilled, set()
        return sum(self.sizes[slot] for slot in slots)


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
