"""The account of a run that `sh.explain` gives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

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
    """One loop that each device runs over its own blocks; or, with no `devices`, a small result of the driver's."""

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
    bodies: tuple[tuple[PlanStage, ...], ...] | None = None
    """For a loop or a `cond`: the stages of one step or of each branch, whose `collectives` its own include."""

    def __str__(self) -> str:
        if not self.devices:
            return f"{self.shape} was computed at the call, on the driver"
        if self.bodies is not None:
            devices = f"{self.devices} device{'s' * (self.devices > 1)}"
            return f"{', '.join(self.operations)}: on {devices}{_about(self.seconds)}"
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
        return "\n".join([summary(self), *_lines(self.stages)])


def _lines(stages: Sequence[PlanStage], with_collectives: bool = True) -> Iterator[str]:
    for number, stage in enumerate(stages, 1):
        yield f"{number:3}. {stage}"
        for index, body in enumerate(stage.bodies or ()):
            yield from [f"     branch {index}:"] * (len(stage.bodies or ()) > 1)
            yield from (f"     {line}" for line in _lines(body, with_collectives=False))
        yield from (f"       {collective}" for collective in stage.collectives if with_collectives)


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
