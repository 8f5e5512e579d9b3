"""Stages that only move data between devices: copies, broadcasts and trees of partial results."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from sharded.graph.primitives import Scan
from sharded.kernels.monoids import Monoid, UfuncMonoid
from sharded.kernels.program import Program
from sharded.planner.cost.reading import Walk, reading_blocks
from sharded.planner.lowering.levels import runs_by_host, shared_out, stops_between, team_size, totals_of_groups
from sharded.planner.lowering.stops import reading_by_stops, stops_on_the_way, with_all_parts
from sharded.sharding.box import Shape, fit_block
from sharded.sharding.index_map import IndexMap
from sharded.sharding.layout import Layout, even_cuts
from sharded.stages.cost import Work
from sharded.stages.hops import hop, is_crowded
from sharded.stages.kinds import ComputeStage, FoldSink, KernelCall, MergeStage, ScanStage
from sharded.stages.limits import Limits
from sharded.stages.loop import Fused, Loop, Read
from sharded.stages.needs import BY_MAPS, Step
from sharded.stages.stage import Stage


@functools.lru_cache(maxsize=256)
def parts_layout(space: Layout, reduced: tuple[int, ...], in_any_order: bool = False) -> Layout:
    """The layout of the partial results of a reduction: a first axis numbers the non-empty parts.

    Those that merge `in_any_order` go by their devices, so that a host's are together.
    """
    kept = [axis for axis in range(len(space.grid)) if axis not in reduced]
    cells = sorted(
        ([cell[axis] for axis in (*reduced, *kept)], owners)
        for cell, owners in space.cells()
        if all(space.cuts[axis][cell[axis]] < space.cuts[axis][cell[axis] + 1] for axis in reduced)
    )
    count = math.prod(space.grid[axis] for axis in kept)
    parts = [[owners for _, owners in cells[first : first + count]] for first in range(0, len(cells), count)]
    owners = [own for part in (sorted(parts) if in_any_order else parts) for own in part]
    return Layout([range(len(parts) + 1), *(space.cuts[axis] for axis in kept)], owners)


def with_batched_merges(stages: Sequence[Stage], limits: Limits) -> tuple[Stage, ...]:
    """The stages, with small merges in batches. Sibling reductions then wait for their peers once, not once each."""
    result, start = list(stages), 0
    while start < len(stages):
        batch: list[MergeStage] = []
        nbytes = 0
        made: set[tuple[Read, ...]] = set()
        for stage in map(stages.__getitem__, range(start, len(stages))):
            if not isinstance(stage, MergeStage) or stage.sources in made:
                break
            own = max(map(len, stage.groups)) * stage.sink.target.layout.shard_size * stage.sink.part_itemsize
            if nbytes + own > min(limits.tuning.batched_bytes, limits.memory // 64):
                break
            batch.append(stage)
            made.add(stage.sink.targets)
            nbytes += own
        if len(batch) > 1:
            result[start] = replace(batch[0], batch=tuple(batch))
        start += max(1, len(batch))
    return tuple(result)


def _merging(count: int, nbytes: float) -> Work:
    return Work(memory_bytes=2 * count * nbytes, moved_bytes=(count - 1) * nbytes, messages=count - 1, blocks=1)


def _reading(source: Read, dtype: np.dtype, layout: Layout, block: Shape, origin: int, order: tuple[int, ...]) -> Loop:
    step = Step(source, (), (), BY_MAPS, layout.shape, dtype, origin)
    return Loop(layout, block, order, (step,), ((0, IndexMap.identity(len(block))),))


class StageList:
    """The stages of a program so far, and the slots that they use."""

    def __init__(self, limits: Limits, first_slot: int) -> None:
        self.limits = limits
        self.stages: list[Stage] = []
        self._slots = itertools.count(first_slot)

    def new_array(self, layout: Layout, block: Shape) -> Read:
        return Read(next(self._slots), layout, block)

    def new_sink(self, layout: Layout, block: Shape, monoid: Monoid, axes: tuple[int, ...], partial: bool) -> FoldSink:
        count = len(monoid.state_dtypes) if partial else 1
        return FoldSink(tuple(self.new_array(layout, block) for _ in range(count)), monoid, axes, partial)

    def move(self, source: Read, dtype: np.dtype, layout: Layout, origin: int) -> Read:
        """The same array in another layout. Data that several devices of a host need crosses to it once."""
        if source.layout == layout:
            return source
        for stop in (*stops_between(source.layout, layout, dtype.itemsize, self.limits), layout):
            if stop != source.layout:
                stops = stops_on_the_way(source.layout, stop, dtype.itemsize, self.limits)
                source = self._through(source, dtype, (*stops, stop), origin)
        return source

    def _through(self, source: Read, dtype: np.dtype, stops: Sequence[Layout], origin: int) -> Read:
        for stop in stops:
            source = self._copy(source, dtype, stop, origin)
        return source

    def add(self, stage: Stage) -> None:
        """After any stages that bring its loops' inputs nearer, so that no device exchanges small pieces with all."""

        def copied(step: Any, stops: Sequence[Layout]) -> Read:
            return self._through(step.op, step.dtype, stops, step.origin)

        loops = {own.name: loop for own in fields(stage) if isinstance(loop := getattr(stage, own.name), Loop)}
        nearer: dict[str, Any] = {name: reading_by_stops(loop, self.limits, copied) for name, loop in loops.items()}
        self.stages.append(
            stage if all(map(operator.is_, nearer.values(), loops.values())) else replace(stage, **nearer)
        )

    def running_totals(self, totals: Sequence[Read], monoid: UfuncMonoid, origin: int) -> tuple[Read, ...]:
        """For each of many parts, the state of all up to it. A few devices scan the totals, and trees carry them."""
        limits, parts, dtypes = self.limits, totals[0].layout, monoid.state_dtypes
        if (layout := with_all_parts(parts, [dtype.itemsize for dtype in dtypes], limits)) is None:
            return ()
        running, order = [], (*range(1, len(layout.grid)), 0)
        for source, dtype in zip(totals, dtypes):
            extent = fit_block(layout.largest_shard, limits.elements(dtype.itemsize), order=order)
            target = self.new_array(layout, layout.as_period(extent))
            loop = _reading(source, dtype, layout, target.block, origin, order)
            op, scratch = Scan(monoid.ufunc, 0), 5 * math.prod(extent) * dtype.itemsize
            results = ((target, dtype),)
            self.add(
                ScanStage(loop=loop, results=results, op=op, totals=(), relay=None, scratch=scratch, origin=origin)
            )
            running.append(
                self._through(target, dtype, stops_on_the_way(layout, parts, dtype.itemsize, limits), origin)
            )
        return tuple(running)

    def _copy(self, source: Read, dtype: np.dtype, layout: Layout, origin: int) -> Read:
        """In standard blocks, unless those would each take a sliver of many of the source's."""
        limits, shard, elements = self.limits, layout.largest_shard, self.limits.elements(dtype.itemsize)

        def cost(extent: Shape) -> float:
            work = reading_blocks(extent, source.block, source.layout, dtype, Walk.aligned(len(extent)), limits)
            return limits.cost(work.plus(Work(memory_bytes=work.memory_bytes, blocks=1))) / math.prod(extent)

        extent = fit_block(shard, elements)
        if layout.shard_size > elements:
            along = fit_block(shard, elements, tuple(map(min, source.block, source.layout.largest_shard)))
            if math.prod(along) <= elements and cost(along) < cost(extent) / 2:
                extent = along
        block = layout.as_period(extent)
        return self._add_copy(source, dtype, self.new_array(layout, block), block, origin)

    def recut(self, source: Read, dtype: np.dtype, block: Shape, pieces: Shape, origin: int) -> Read:
        """The same array on the same devices, read in `block`s and stored as `pieces`."""
        target = self.new_array(source.layout, source.layout.as_period(pieces))
        return self._add_copy(source, dtype, target, source.layout.as_period(block), origin)

    def _add_copy(self, source: Read, dtype: np.dtype, target: Read, block: Shape, origin: int) -> Read:
        layout, same = target.layout, IndexMap.identity(len(block))
        loop = _reading(source, dtype, layout, block, origin, tuple(range(len(block))))
        kernel = Fused(Program((dtype,), (), (0,)), layout.shape, large=False)
        call = KernelCall(kernel, 1, layout.shape, same, stores=((target, dtype),))
        nbytes = math.prod(map(min, block, layout.largest_shard)) * dtype.itemsize
        scratch = 2 * nbytes + min(nbytes, 2 * self.limits.transfer_bytes)
        self.stages.append(ComputeStage(loop=loop, calls=(call,), scratch=scratch, origin=origin))
        return target

    def tree_reduce(self, sink: FoldSink, layout: Layout, origin: int) -> Read:
        """Merges partial results in a fixed order, within each host before across hosts.

        The result may lie with only some replicas of each cell of `layout`, or be shared out among them.
        """
        # A few devices are quicker to merge the same parts each than to wait for a broadcast.
        few = len(layout.owners[0]) <= self.limits.tuning.fan_in and self._are_alone_or_together(layout.devices)
        is_shared_out = self._is_worth_sharing_out(sink, layout, few)
        is_split = is_shared_out or len(layout.owners) > 1
        root = layout.without_replicas() if not few else layout
        root = shared_out(layout, self.limits) if is_shared_out or (is_split and not few) else root
        if is_split and self._scattered_within_hosts(sink) > 1:
            groups = tuple(runs_by_host(parts := sink.target.layout, self.limits))
            sink = self._merge(sink, totals_of_groups(parts, root, groups), groups, origin, partial=True)
        # A split result needs no tree across hosts, since each owner merges only its share: a reduce-scatter.
        while len(groups := self._next_level(parts := sink.target.layout, within_hosts=is_split)) > 1:
            per_part = len(parts.owners) // parts.grid[0]
            owners = [parts.owners[group.start * per_part + i] for group in groups for i in range(per_part)]
            level = Layout([range(len(groups) + 1), *parts.cuts[1:]], owners)
            sink = self._merge(sink, level, groups, origin, partial=True)
        while is_split and (groups := self._scattered_in_groups(sink, root)):
            sink = self._merge(sink, totals_of_groups(sink.target.layout, root, groups), groups, origin, partial=True)
        return self._merge(sink, root, (range(sink.target.layout.grid[0]),), origin, partial=False).target

    def _scattered_in_groups(self, sink: FoldSink, root: Layout) -> tuple[range, ...]:
        """Groups that each merge their parts first, if there are so many parts that this saves more than it moves."""
        limits, parts = self.limits, sink.target.layout
        count, nbytes = parts.grid[0], parts.shard_size * sink.part_itemsize
        size = min(math.isqrt(count), limits.tuning.hop_messages, max(parts.largest_shard))
        share, groups = root.shard_size * sink.part_itemsize, count // size
        first = hop(limits, size, nbytes).plus(limits.storing(nbytes / size), Work(blocks=1))
        both, direct = first.plus(hop(limits, groups, groups * share)), hop(limits, count, count * share)
        if size == 1 or not is_crowded(limits, count) or limits.cost(both) >= limits.cost(direct):
            return ()
        return tuple(itertools.starmap(range, itertools.pairwise(even_cuts(count, groups))))

    def _scattered_within_hosts(self, sink: FoldSink) -> int:
        """How many devices of each host share the merging of its parts. 1 on one host, or if a tree is quicker."""
        parts = sink.target.layout
        size, *others = map(len, runs_by_host(parts, self.limits))
        if set(others) != {size} or parts.shard_size < size:
            return 1
        nbytes = parts.shard_size * sink.part_itemsize
        return (
            size if self.limits.cost(_merging(size, nbytes / size)) <= self.limits.cost(self._tree(size, nbytes)) else 1
        )

    def _tree(self, count: int, nbytes: float) -> Work:
        work, fan_in = Work(), self.limits.tuning.fan_in
        while count > 1:
            work, count = work.plus(_merging(min(count, fan_in), nbytes)), -(-count // fan_in)
        return work

    def _is_worth_sharing_out(self, sink: FoldSink, layout: Layout, few: bool) -> bool:
        """Whether each replica should merge a share and gather the others: more messages, and fewer bytes."""
        parts, replicas = sink.target.layout.grid[0], len(layout.owners[0])
        if replicas == 1 or not layout.shape:
            return False
        state, result = (layout.shard_size * size for size in (sink.part_itemsize, sink.monoid.dtype.itemsize))
        team = team_size(layout, self.limits)
        peers = team + replicas // team - 2
        gathering = Work(memory_bytes=2 * result, moved_bytes=result, messages=peers, blocks=1)
        tree = self._tree(parts, state)
        if not few:  # the root sends it to every other
            tree = tree.plus(gathering._replace(moved_bytes=peers * result, messages=1))
        scattering = _merging(parts, state / replicas)._replace(messages=team + parts / team - 2)
        return self.limits.cost(scattering.plus(gathering)) < self.limits.cost(tree)

    def _are_alone_or_together(self, devices: Sequence[int]) -> bool:
        return len({self.limits.hosts[device] for device in devices}) in (1, len(devices))

    def _next_level(self, parts: Layout, within_hosts: bool) -> tuple[range, ...]:
        count, runs, fan_in = parts.grid[0], runs_by_host(parts, self.limits), self.limits.tuning.fan_in
        if within_hosts and len(runs) in (1, count):
            return (range(count),)
        runs = [range(count)] if len(runs) == count else runs
        return tuple(run[first : first + fan_in] for run in runs for first in range(0, len(run), fan_in))

    def _merge(
        self, parts: FoldSink, layout: Layout, groups: tuple[range, ...], origin: int, partial: bool
    ) -> FoldSink:
        monoid = parts.monoid
        per_element = monoid.state_itemsize * (4 + len(groups[0]).bit_length())
        elements = min(self.limits.elements(monoid.dtype.itemsize), max(1, self.limits.scratch // per_element))
        sink = self.new_sink(layout, layout.standard_block(elements), monoid, (), partial)
        scratch = min(elements, layout.shard_size) * per_element
        self.stages.append(MergeStage(sources=parts.targets, sink=sink, groups=groups, scratch=scratch, origin=origin))
        return sink
