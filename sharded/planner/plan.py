"""The account of a run that `sh.explain` gives."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sharded.graph import primitives as p
from sharded.graph.node import Node, Site
from sharded.planner.cluster import ClusterModel, Estimator
from sharded.planner.planning import Blueprint, Planner
from sharded.planner.resident import with_resident_inputs
from sharded.planner.routes import routes_of
from sharded.planner.snapshot import Snapshot
from sharded.planner.stages import Compute, Fused, Limits, Merge, Read, Stage, Sweep, SweepStage, Write
from sharded.planner.traffic import Transfer
from sharded.planner.work import count_blocks, merge_rounds, work_of
from sharded.sharding.box import Shape
from sharded.sharding.layout import Layout
from sharded.sizes import format_bytes


@dataclass(frozen=True)
class Collective:
    """Data that crosses devices in one stage.

    `kind` is "tree_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute" or "broadcast".
    `bytes` counts what all devices receive. It is an estimate, and not `exact`, where the data decides, or where
    a very large number of blocks read irregular boxes.
    """

    kind: str
    bytes: int
    exact: bool
    line: str
    """The user's line that causes it."""
    axes: tuple[str, ...]
    """The mesh axes along which the data travels; none if no one mesh has all its devices."""
    seconds: float | None = None

    def __str__(self) -> str:
        over = f" over {', '.join(map(repr, self.axes))}" if self.axes else ""
        size = f"{'' if self.exact else 'about '}{format_bytes(self.bytes)}"
        return f"{self.kind} of {size}{over} at {self.line}{_about(self.seconds)}"


@dataclass(frozen=True)
class PlanStage:
    """One loop that each device runs over its own blocks."""

    operations: tuple[str, ...]
    shape: Shape
    block: Shape
    blocks_per_device: int
    devices: int
    collectives: tuple[Collective, ...]
    line: str
    bytes_per_device: int
    """The most array data that a device has during it, in memory or spilled."""
    seconds: float | None
    """With its collectives, on the cluster that the plan is for."""
    layout: Layout = field(repr=False)

    def __str__(self) -> str:
        return (
            f"{', '.join(self.operations)} over {self.shape}: "
            f"{self.devices} x {self.blocks_per_device} blocks of {self.block}{_about(self.seconds)}"
        )


@dataclass(frozen=True, repr=False)
class Plan:
    """What computing some arrays would take. It has no stages if they are all computed."""

    stages: tuple[PlanStage, ...]
    peak_bytes_per_device: int
    """A bound on the array data in any one device's memory: the inputs, the results and all between."""
    spill_bytes_per_device: int
    """A bound on what a device writes to disk because it does not fit."""
    seconds: float | None = None
    """An estimate of the run's time, if the plan is for a `ClusterModel`."""

    @property
    def collectives(self) -> tuple[Collective, ...]:
        return tuple(collective for stage in self.stages for collective in stage.collectives)

    @property
    def bytes_moved(self) -> int:
        return sum(collective.bytes for collective in self.collectives)

    def __repr__(self) -> str:
        lines = [summary(self)]
        for number, stage in enumerate(self.stages, 1):
            lines += [f"{number:3}. {stage}", *(f"       {collective}" for collective in stage.collectives)]
        return "\n".join(lines)


def summary(plan: Plan) -> str:
    if not plan.stages:
        return "Plan: nothing to compute"
    return (
        f"Plan: {len(plan.stages)} stage{'s' * (len(plan.stages) > 1)}, {format_bytes(plan.bytes_moved)} moved, "
        f"peak {format_bytes(plan.peak_bytes_per_device)} and "
        f"{format_bytes(plan.spill_bytes_per_device)} spilled per device{_about(plan.seconds)}"
    )


def _about(seconds: float | None) -> str:
    if seconds is None:
        return ""
    scale, unit = (1e3, "ms") if seconds < 1 else (1, "s") if seconds < 7200 else (1 / 3600, "h")
    return f", about {float(f'{seconds * scale:.3g}'):g} {unit}"


def describe_site(site: Site | None, full: bool = False) -> str:
    return "an unknown line" if site is None else f"{site[0] if full else os.path.basename(site[0])}:{site[1]}"


def estimate(nodes: Sequence[Node], model: ClusterModel) -> Plan:
    """The plan that a cluster would follow, with its own memory and nodes."""
    estimator = Estimator(model, max((len(node.placement.fleet.devices) for node in nodes), default=1))
    snapshot = Snapshot(with_resident_inputs(nodes, estimator.limits))
    blueprint = Planner(estimator.limits).blueprint(snapshot.structure)
    if (last := max(blueprint.devices, default=0)) >= model.devices:
        raise ValueError(
            f"the arrays use device {last}, but the cluster has only {model.nodes} x {model.devices_per_node} "
            "devices: give ClusterModel more nodes, or put the arrays on a smaller mesh"
        )
    return describe(blueprint, snapshot, estimator.limits, estimator)


def describe(blueprint: Blueprint, snapshot: Snapshot, limits: Limits, estimator: Estimator | None = None) -> Plan:
    stages = []
    peak, spilled, respilled = 0, {}, 0
    for stage, transfers, stored in zip(blueprint.schedule.stages, blueprint.transfers, _stored(blueprint, snapshot)):
        total, room = sum(stored.values()), max(0, limits.room(stage.scratch))
        rounds, run_bytes = merge_rounds(stage)
        if rounds:  # a round has the old runs and the new, but not yet the result
            total += max(0, run_bytes - stored[stage.outputs[0][0].slot])
        peak = max(peak, min(limits.memory, total + stage.scratch))
        if total > room:
            spilled.update(stored)  # any block may be pushed out, but none is written twice
            respilled += rounds * run_bytes
        collectives = tuple(_collective(each, snapshot, estimator) for each in transfers if each.received)
        seconds = None
        if estimator:
            touched = sum(stored[read.slot] for read in (*stage.inputs, *(read for read, _ in stage.outputs)))
            touched += 2 * rounds * run_bytes
            seconds = estimator.compute_seconds(work_of(stage), touched * max(0, total - room) / max(1, total))
            seconds += sum(each.seconds or 0 for each in collectives)
        loop: Sweep | Read = stage.sweep if isinstance(stage, SweepStage) else stage.outputs[0][0]
        stages.append(
            PlanStage(
                operations=operations_of(stage),
                shape=loop.layout.shape,
                block=tuple(map(min, loop.block, loop.layout.largest_shard)),
                blocks_per_device=count_blocks(loop),
                devices=len(stage.devices),
                collectives=collectives,
                line=line_of(stage.origin, snapshot),
                bytes_per_device=total + stage.scratch,
                seconds=seconds,
                layout=loop.layout,
            )
        )
    seconds = None
    if estimator:
        seconds = len(blueprint.devices) * estimator.model.run_overhead + sum(each.seconds or 0 for each in stages)
    return Plan(tuple(stages), peak, sum(spilled.values()) + respilled, seconds)


def line_of(entry: int, snapshot: Snapshot) -> str:
    return describe_site(snapshot.nodes[entry][0].site)


def _collective(transfer: Transfer, snapshot: Snapshot, estimator: Estimator | None) -> Collective:
    entries, routes = snapshot.structure.entries, routes_of(transfer)
    cause = entries[transfer.origin]
    meshes = [each.placement.mesh for each in (cause, *(entries[index] for index in cause.inputs))]
    return Collective(
        transfer.kind,
        sum(transfer.received.values()),
        transfer.exact,
        line_of(transfer.origin, snapshot),
        routes.mesh_axes(meshes),
        estimator.transfer_seconds(routes) if estimator else None,
    )


def _stored(blueprint: Blueprint, snapshot: Snapshot) -> Iterator[dict[int, int]]:
    """For each stage, the bytes of the largest shard of every array that exists by its end."""
    stored = {
        entry.op.slot: entry.op.layout.shard_size * entry.dtype.itemsize
        for entry in snapshot.structure.entries
        if isinstance(entry.op, Read)
    }
    for stage, release in zip(blueprint.schedule.stages, blueprint.schedule.releases):
        stored.update((read.slot, read.layout.shard_size * dtype.itemsize) for read, dtype in stage.outputs)
        yield stored
        for slot in release.slots:
            del stored[slot]


def operations_of(stage: Stage) -> tuple[str, ...]:
    if isinstance(stage, Merge):
        return (f"merge {_monoid_name(stage.sink.monoid)}",)
    names = [name for sweep in stage.sweeps for step in sweep.steps for name in _names(step.op)]
    if isinstance(stage, Compute):
        names += _names(stage.kernel) + [name for guest in stage.guests for name in _names(guest.kernel)]
        names += ["write" if isinstance(target, Write) else "store" for target, _ in stage.stores]
    else:
        names.append(type(stage).__name__.removesuffix("Stage").lower())
    return tuple(dict.fromkeys(names))


def _names(op: p.Primitive) -> list[str]:
    if isinstance(op, Fused):
        folds = [f"reduce {_monoid_name(fold.monoid)}" for fold in op.program.folds]
        return [step.kernel.name for step in op.program.instructions] + folds
    if isinstance(op, p.File):
        return [f"read {os.path.basename(op.stored.path)}"]
    shown = isinstance(op, p.Blockwise | p.Gather | p.Assemble | p.Reshape | p.Callback)
    return [op.name] if shown else []


def _monoid_name(monoid: object) -> str:
    return getattr(getattr(monoid, "ufunc", None), "__name__", type(monoid).__name__.lower())
