"""The account of a run that `sh.explain` gives."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass

from sharded.graph import primitives as p
from sharded.graph.node import Site
from sharded.planner.planning import Blueprint
from sharded.planner.snapshot import Snapshot
from sharded.planner.stages import Compute, Fused, Limits, Merge, Read, Stage, Sweep, SweepStage, Write
from sharded.sharding.box import Shape
from sharded.sizes import format_bytes


@dataclass(frozen=True)
class Collective:
    """Data that crosses devices in one stage.

    `kind` is "tree_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute" or "broadcast".
    `bytes` counts what all devices receive; it is an estimate, and not `exact`, where the data decides.
    """

    kind: str
    bytes: int
    exact: bool
    line: str
    """The user's line that causes it."""

    def __str__(self) -> str:
        return f"{self.kind} of {'' if self.exact else 'about '}{format_bytes(self.bytes)} at {self.line}"


@dataclass(frozen=True)
class PlanStage:
    """One loop that each device runs over its own blocks."""

    operations: tuple[str, ...]
    shape: Shape
    block: Shape
    blocks_per_device: int
    devices: int
    collectives: tuple[Collective, ...]

    def __str__(self) -> str:
        return (
            f"{', '.join(self.operations)} over {self.shape}: "
            f"{self.devices} x {self.blocks_per_device} blocks of {self.block}"
        )


@dataclass(frozen=True, repr=False)
class Plan:
    """What computing some arrays would take. It has no stages if they are all computed."""

    stages: tuple[PlanStage, ...]
    peak_bytes_per_device: int
    """A bound on the array data in any one device's memory: the inputs, the results and all between."""
    spill_bytes_per_device: int
    """The disk space that a device needs for what does not fit."""

    @property
    def collectives(self) -> tuple[Collective, ...]:
        return tuple(collective for stage in self.stages for collective in stage.collectives)

    @property
    def bytes_moved(self) -> int:
        return sum(collective.bytes for collective in self.collectives)

    def __repr__(self) -> str:
        if not self.stages:
            return "Plan: nothing to compute"
        lines = [
            f"Plan: {len(self.stages)} stage{'s' * (len(self.stages) > 1)}, {format_bytes(self.bytes_moved)} moved, "
            f"peak {format_bytes(self.peak_bytes_per_device)} and "
            f"{format_bytes(self.spill_bytes_per_device)} spilled per device"
        ]
        for number, stage in enumerate(self.stages, 1):
            lines += [f"{number:3}. {stage}", *(f"       {collective}" for collective in stage.collectives)]
        return "\n".join(lines)


def describe_site(site: Site | None, full: bool = False) -> str:
    return "an unknown line" if site is None else f"{site[0] if full else os.path.basename(site[0])}:{site[1]}"


def describe(blueprint: Blueprint, snapshot: Snapshot, limits: Limits) -> Plan:
    stages = []
    for stage, transfers in zip(blueprint.schedule.stages, blueprint.transfers):
        collectives = tuple(
            Collective(each.kind, each.bytes, each.exact, describe_site(snapshot.nodes[each.origin][0].site))
            for each in transfers
        )
        loop: Sweep | Read = stage.sweep if isinstance(stage, SweepStage) else stage.outputs[0][0]
        block = tuple(map(min, loop.block, loop.layout.largest_shard))
        operations = tuple(dict.fromkeys(_operations(stage)))
        stages.append(
            PlanStage(operations, loop.layout.shape, block, count_blocks(loop), len(stage.devices), collectives)
        )
    return Plan(tuple(stages), *_memory(blueprint, snapshot, limits))


def count_blocks(loop: Sweep | Read) -> int:
    return math.prod(-(-length // own) for length, own in zip(loop.layout.largest_shard, loop.block))


def _memory(blueprint: Blueprint, snapshot: Snapshot, limits: Limits) -> tuple[int, int]:
    stored = {
        entry.op.slot: entry.op.layout.shard_size * entry.dtype.itemsize
        for entry in snapshot.structure.entries
        if isinstance(entry.op, Read)
    }
    peak = spill = 0
    for stage, release in zip(blueprint.schedule.stages, blueprint.schedule.releases):
        stored.update((read.slot, read.layout.shard_size * dtype.itemsize) for read, dtype in stage.outputs)
        total = sum(stored.values())
        peak = max(peak, min(limits.memory, total + stage.scratch))
        if total > limits.room(stage.scratch):
            spill = max(spill, total)  # a spill file shrinks only when its array dies
        for slot in release.slots:
            del stored[slot]
    return peak, spill


def _operations(stage: Stage) -> list[str]:
    if isinstance(stage, Merge):
        return [f"merge {_monoid_name(stage.sink.monoid)}"]
    names = [name for sweep in stage.sweeps for step in sweep.steps for name in _names(step.op)]
    if not isinstance(stage, Compute):
        return [*names, type(stage).__name__.removesuffix("Stage").lower()]
    names += _names(stage.kernel)
    return names + ["write" if isinstance(target, Write) else "store" for target, _ in stage.stores]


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
