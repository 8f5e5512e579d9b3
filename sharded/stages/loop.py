"""A loop over blocks, and the steps that the planner adds to it. Arrays are named by slots, which each run binds."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sharded.graph import primitives as p
from sharded.kernels.program import Program
from sharded.sharding.box import Box, Shape, regular_cuts, split
from sharded.sharding.index_map import IndexMap
from sharded.sharding.layout import Layout
from sharded.stages.needs import Step


@dataclass(frozen=True)
class Read(p.Primitive):
    """An array that the devices hold, cut into blocks at the multiples of `block`."""

    slot: int
    layout: Layout
    block: Shape


@dataclass(frozen=True)
class Argument(p.Primitive):
    """A small array that comes with the run."""

    number: int


@dataclass(frozen=True)
class Fused(p.Primitive):
    """A program over blocks of an array of shape `space`."""

    program: Program
    space: Shape
    large: bool


@dataclass(frozen=True)
class Write(p.Primitive):
    """Sends its input to the run's draft of this number, in whole `chunks` if those are given."""

    number: int
    chunks: Shape | None
    scratch: int
    upload_bytes: int = 0
    """The most that it could use for requests in flight."""


class Seam(NamedTuple):
    """Index `i` along `axis` reads index `start + i` of an input that is cut at `cuts` and every `period`."""

    axis: int
    start: int
    period: int
    cuts: tuple[int, ...]


def seam_cuts(span: range, seams: Iterable[Seam], axis: int) -> set[int]:
    cuts = {span.start, span.stop}
    for own, start, period, fixed in seams:
        if own == axis:
            first, last = span.start + start, span.stop + start
            points = (*regular_cuts(range(first, last), period), *(cut for cut in fixed if first < cut < last))
            cuts.update(point - start for point in points)
    return cuts


@dataclass(frozen=True)
class Loop:
    """A loop over each device's blocks of an index space, which evaluates the operands for each."""

    layout: Layout
    block: Shape
    order: tuple[int, ...]
    steps: tuple[Step, ...]
    operands: tuple[tuple[int, IndexMap], ...]
    seams: tuple[Seam, ...] = ()
    chunk_cache: int = 0
    looks_ahead: bool = False
    """Whether each subblock's boxes on other devices are fetched while the one before it is computed."""
    fixed: frozenset[tuple[int, IndexMap]] = frozenset()
    """The reads, by step and map, that give the same box for all subblocks. That is fetched once and kept."""
    window_bytes: int = 0
    """The room for the pieces of files that threads fetch ahead."""
    upload_bytes: int = 0
    """The room for writes in flight."""

    def fixed_boxes(self, device: int) -> set[tuple[int, Box]]:
        shard = self.layout.boxes[device]
        return {(index, own.of_box(shard, self.steps[index].shape)) for index, own in self.fixed if all(shard)}

    @cached_property
    def reads(self) -> dict[int, Read]:
        """The stored arrays that it reads, by their step's number."""
        return {index: step.op for index, step in enumerate(self.steps) if isinstance(step.op, Read)}

    @cached_property
    def dynamic(self) -> list[int]:
        """The steps whose starts only a run knows."""
        return [index for index, step in enumerate(self.steps) if isinstance(step.op, p.Dynamic)]

    def varies_fastest(self, axes: frozenset[int]) -> bool:
        return axes == set(self.order[len(self.order) - len(axes) :])

    def subblocks(self, block: Box) -> list[Box]:
        """The parts of a block between seams, which are evaluated one by one."""
        cuts = [seam_cuts(span, self.seams, axis) for axis, span in enumerate(block)] if self.seams else ()
        if all(len(points) == 2 for points in cuts):
            return [block]
        return [part for _, part in split(block, list(map(sorted, cuts)))]


def count_blocks(loop: Loop | Read) -> int:
    """On the device that has the most."""
    return math.prod(-(-length // own) for length, own in zip(loop.layout.largest_shard, loop.block))
