"""The account of a run that `sh.explain` gives."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sharded.planner.explain.amounts import Table, counted, format_flops, format_seconds
from sharded.sharding.box import Shape
from sharded.sharding.layout import Layout
from sharded.sizes import format_bytes

MOST_ROWS = 8
"""Of a table, or of a folded list of stages. A plan with no more stages than this may need no tables."""
MOST_LINES = 50
"""Of a list of stages that is not folded."""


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
    backward: bool = False
    """Whether it belongs to the backward pass of that line."""

    def __str__(self) -> str:
        over = f" over {', '.join(map(repr, self.axes))}" if self.axes else ""
        size = f"{'' if self.exact else 'about '}{format_bytes(self.bytes)}"
        return f"{'backward ' * self.backward}{self.kind} of {size}{over} at {self.line}{_about(self.seconds)}"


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
    flops: float = field(default=0, compare=False)
    """In its products, on all its devices together."""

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


class Traffic(NamedTuple):
    """Some of a plan's collectives together: how many, what all devices receive, and the time with a model."""

    collectives: int
    bytes: int
    seconds: float | None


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
    memory_limit: int | None = field(default=None, compare=False)
    """Of each device that the plan is for."""
    _at_peak: tuple[tuple[str, str, int], ...] = field(default=(), compare=False)

    @property
    def needed_bytes_per_device(self) -> int:
        """The memory that a device needs if it spills nothing, whatever the limit."""
        return max((stage.bytes_per_device for stage in self.stages), default=0)

    @property
    def fits(self) -> bool:
        """Whether it runs within `memory_limit` without spilling. Devices that spill keep an eighth of that free."""
        is_above = self.memory_limit is not None and self.needed_bytes_per_device > self.memory_limit
        return not (is_above or self.spill_bytes_per_device)

    @property
    def flops(self) -> float:
        """In matrix products, on all devices together. What replicas repeat counts each time."""
        return sum(stage.flops for stage in self.stages)

    @property
    def collective_seconds(self) -> float | None:
        """The part of `seconds` that the collectives take."""
        return None if self.seconds is None else sum((each.seconds or 0 for each in self.collectives), 0.0)

    @property
    def compute_seconds(self) -> float | None:
        """The part of `seconds` that the stages take besides their collectives."""
        if (collectives := self.collective_seconds) is None:
            return None
        return max(0.0, sum(stage.seconds or 0 for stage in self.stages) - collectives)

    @property
    def collectives(self) -> tuple[Collective, ...]:
        return tuple(collective for stage in self.stages for collective in stage.collectives)

    @property
    def bytes_moved(self) -> int:
        return sum(collective.bytes for collective in self.collectives)

    def traffic(self, by: Literal["kind", "axes", "line"] = "kind") -> dict[Any, Traffic]:
        """For each "kind", tuple of mesh "axes" or "line": its `collectives`, `bytes` and `seconds`, most first."""
        if by not in ("kind", "axes", "line"):
            raise ValueError(f"traffic is totalled by 'kind', 'axes' or 'line', not by {by!r}")
        groups = defaultdict(list)
        for each in self.collectives:
            groups[getattr(each, by)].append(Traffic(1, each.bytes, each.seconds))
        totals = {key: _together(group) for key, group in groups.items()}
        return dict(sorted(totals.items(), key=lambda item: (-(item[1].seconds or 0), -item[1].bytes)))

    def memory(self, by: Literal["role", "line"] = "role") -> dict[str, int]:
        """A device's bytes when it needs the most, by the "line" that made them or by "role", most first. The roles
        are "inputs", "results", "temporaries" and "scratch"."""
        if by not in ("role", "line"):
            raise ValueError(f"memory is totalled by 'role' or 'line', not by {by!r}")
        totals: Counter[str] = Counter()
        for role, line, nbytes in self._at_peak:
            totals[role if by == "role" else line] += nbytes
        return dict(totals.most_common())

    def full_text(self) -> str:
        """The plan as it prints, but with all rows of its tables and all its stages."""
        return _text(self, tables(self, None), _lines(self.stages))

    def __repr__(self) -> str:
        return _text(self, tables(self), _lines(self.stages) if is_listed(self) else _folded_lines(self))


def _together(parts: Sequence[Traffic]) -> Traffic:
    counts, sizes, seconds = zip(*parts)
    return Traffic(sum(counts), sum(sizes), None if None in seconds else sum(seconds))


def _text(plan: Plan, tables: Sequence[Table], stages: Iterable[str]) -> str:
    return ("\n\n" if tables else "\n").join(
        filter(None, [summary(plan), *("\n".join(table.lines()) for table in tables), "\n".join(stages)])
    )


def tables(plan: Plan, most: int | None = MOST_ROWS) -> list[Table]:
    """None where a few stages tell it all. Rows beyond the `most` are added up."""
    if most and plan.fits and len(plan.stages) <= most and len(plan.collectives) <= 2:
        return []
    found = [*_time_table(plan), *_memory_tables(plan, most)]
    for by in ("kind", "axes", "line") if plan.collectives else ():
        found.append(_traffic_table(plan, by, most))
    return found


def _share(part: float, whole: float) -> str:
    return f"{part / (whole or 1):.0%}"


def _time_table(plan: Plan) -> Iterator[Table]:
    if seconds := plan.seconds:
        parts = {"computing": plan.compute_seconds or 0, "collectives": plan.collective_seconds or 0}
        parts["starting the run"] = seconds - sum(stage.seconds or 0 for stage in plan.stages)
        rows = [(name, format_seconds(own), _share(own, seconds)) for name, own in parts.items() if own > 0]
        yield Table(("Time", "seconds", "share"), rows)


def _memory_tables(plan: Plan, most: int | None) -> Iterator[Table]:
    if not plan._at_peak:
        return
    needed, rows = plan.needed_bytes_per_device, []
    for role, total in plan.memory().items():
        rows.append((role, total))
        lines = [(f"  {line}", nbytes) for own, line, nbytes in plan._at_peak if own == role]
        rows += [each for each in lines[: most // 2] if 50 * each[1] >= needed] if most else lines
    number = 1 + [stage.bytes_per_device for stage in plan.stages].index(needed)
    cells = [(name, format_bytes(nbytes), _share(nbytes, needed)) for name, nbytes in rows]
    yield Table((f"Memory at stage {number:,}", "a device", "share"), cells)


def _traffic_table(plan: Plan, by: Any, most: int | None) -> Table:
    rows = [
        (", ".join(map(repr, key)) or "across meshes" if by == "axes" else key, own)
        for key, own in plan.traffic(by).items()
    ]
    if most and len(rows) > most:
        rows[most - 1 :] = [(f"{len(rows) - most + 1} others", _together([own for _, own in rows[most - 1 :]]))]
    devices, timed = max(stage.devices for stage in plan.stages), plan.seconds is not None
    return Table(
        (f"Collectives by {by.replace('axes', 'mesh axis')}", "count", "bytes", "a device", *["seconds"] * timed),
        [
            (name, f"{count:,}", format_bytes(size), format_bytes(size / devices), *[format_seconds(time or 0)] * timed)
            for name, (count, size, time) in rows
        ],
    )


def is_listed(plan: Plan) -> bool:
    """Whether it is short enough to show every stage."""
    return len(plan.stages) <= MOST_LINES and len(list(_lines(plan.stages))) <= MOST_LINES


def folded(plan: Plan) -> tuple[str, list[tuple[int, PlanStage]]]:
    """A heading, and the stages that matter most, each with how many like it there are."""
    alike = defaultdict(list)
    for stage in plan.stages:
        moved = tuple((each.kind, each.bytes, each.line, each.backward) for each in stage.collectives)
        alike[stage.operations, stage.shape, stage.block, stage.line, moved].append(stage)

    def weight(group: list[PlanStage]) -> tuple[float, ...]:
        first = group[0]
        amounts = (
            first.seconds or 0,
            first.flops,
            sum(each.bytes for each in first.collectives),
            first.layout.shard_size,
        )
        return tuple(len(group) * amount for amount in amounts)

    groups = sorted(alike.values(), key=weight, reverse=True)[:MOST_ROWS]
    which = "largest" if plan.seconds is None else "longest"
    heading = f"The {which} stages, {sum(map(len, groups)):,} of {len(plan.stages):,}; plan.full_text() lists them all"
    return heading, [(len(group), group[0]) for group in groups]


def _folded_lines(plan: Plan) -> Iterator[str]:
    heading, groups = folded(plan)
    yield heading
    for count, stage in groups:
        yield f"{count:4} x {stage}, at {stage.line}"
        yield from (f"         {collective}" for collective in stage.collectives[:MOST_ROWS])
        if (more := len(stage.collectives) - MOST_ROWS) > 0:
            yield f"         and {more:,} more"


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
    needed, limit = plan.needed_bytes_per_device, plan.memory_limit
    memory = f"needs {format_bytes(needed)}{'' if limit is None else f' of {format_bytes(limit)}'} per device"
    remarks = [f"{format_bytes(needed - limit)} too much"] if limit is not None and needed > limit else []
    if plan.spill_bytes_per_device:
        remarks.append(f"spills up to {format_bytes(plan.spill_bytes_per_device)}")
    parts = [counted(len(plan.stages), "stage"), memory + (f" ({'; '.join(remarks)})" if remarks else "")]
    parts += [format_flops(plan.flops)] if plan.flops else []
    return f"Plan: {', '.join(parts)}, {format_bytes(plan.bytes_moved)} moved{_about(plan.seconds)}"


def _about(seconds: float | None) -> str:
    return "" if seconds is None else f", about {format_seconds(seconds)}"
