"""Chooses the shape and order of a loop's blocks."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sharded.planner.blocking.footprint import bytes_fetched, footprint
from sharded.planner.blocking.search import Search, Wishes
from sharded.planner.blocking.window import window_wanted
from sharded.planner.cost.loops import LoopWork, mean_subblock
from sharded.planner.fusion.loop_body import LoopBody
from sharded.planner.values import Value, rules_of
from sharded.sharding.box import Shape
from sharded.sharding.index_map import IndexMap
from sharded.stages.cost import Work
from sharded.stages.loop import Fused, Loop, Read, Seam, Write
from sharded.stages.needs import edited_step, extents_needed

Preference = tuple[Shape, IndexMap]
"""A box that blocks should be multiples of, and the map to its axes from the loop's."""


class Blocking:
    """The blocks of one loop: their extent and order, and the scratch that they take.

    Steps are evaluated in boxes of `extent`. A block is larger than that only to hold whole chunks that it writes.
    """

    def __init__(self, body: LoopBody) -> None:
        self.body, self.group, self.limits, self.tuning = body, body.group, body.limits, body.limits.tuning
        group = self.group
        reductions = dict.fromkeys(space.reduced for space in group.spaces.values() if space.reduced)
        self.reduced, small_folds = next(iter(reductions), ()), len(reductions) > 1
        self.memory_order = self._memory_order()
        last = self.reduced if group.space.along is None else (group.space.along,)
        self.order = tuple(sorted(self.memory_order, key=lambda axis: axis in last))
        writes = [(x.op, x.dtype) for x in group.sinks if isinstance(x.op, Write)]
        calls = [call for call, _ in body.calls]
        self.work = LoopWork(group.layout, self.order, body.steps, body.operands, calls, writes, self.limits)
        self.shard = self.work.shard
        whole = tuple(length if axis in group.whole else 1 for axis, length in enumerate(self.shard))
        self._grain = _grain_with(whole, [(own.grain, group.identity) for own in group.spaces.values() if own.grain])
        # No method: in a cycle, the closures in the steps would outlive the plan until the next garbage collection.
        self._enclosing = enclosing = functools.partial(_enclosing, self._grain, self.shard)
        needed = functools.cache(lambda extent: footprint(body, extent, enclosing(extent), small_folds))
        self._search = search = Search(self.work, self._wishes(whole), needed, self._enclosing)
        shared = self._shared_block()
        self.extent = shared if shared and needed(shared) <= self.limits.scratch else search.best()
        # Without a window each request waits for the last, so blocks and the cache of chunks leave some room for it.
        self.window_bytes = window_wanted(self.work, self.extent)
        self.upload_bytes = max((op.upload_bytes for op, _ in writes), default=0)  # one window for all the writes
        least = min(self.window_bytes + self.upload_bytes, self.limits.scratch // 4)
        if least and needed(self.extent) + search.chunk_cache(self.extent) + least > self.limits.scratch:
            tighter = Search(self.work, search.wishes, lambda extent: needed(extent) + least, enclosing)
            if tighter.footprint(extent := tighter.best()) <= self.limits.scratch:
                self._search, search, self.extent = tighter, tighter, extent
        self.extents = extents_needed(body.steps, body.operands, self.extent)[0]
        self.fits = needed(self.extent) <= self.limits.scratch
        self.chunk_cache = search.chunk_cache(self.extent)
        self.scratch = needed(self.extent) + self.chunk_cache
        left = max(0, self.limits.scratch - self.scratch)
        self.upload_bytes = min(self.upload_bytes, left // 2)
        self.window_bytes = min(self.window_bytes, left - self.upload_bytes)
        self.scratch += self.window_bytes + self.upload_bytes
        self.ahead = self._bytes_ahead()
        self.scratch += self.ahead
        self._fixed: list[tuple[int, IndexMap]] = []
        for index, access in self._refetched():
            step = body.steps[index]
            nbytes = math.prod(access.of_extent(self.extent, step.shape)) * step.dtype.itemsize
            if nbytes <= min(self.limits.fiber_bytes, self.limits.scratch - self.scratch):
                self._fixed.append((index, access))
                self.scratch += nbytes

    def _refetched(self) -> Iterator[tuple[int, IndexMap]]:
        """The reads of split arrays that are the same for every block."""
        steps = self.body.steps
        if self.group.first.has_own_stage or not all(step.needs.by_maps for step in steps if step.inputs):
            return
        for index, step in enumerate(steps):
            if isinstance(step.op, Read) and len(step.op.layout.owners) > 1:
                for access in sorted(self.work.walks[index].accesses, key=repr):
                    is_same = all(self.extent[axis] == self.shard[axis] for axis in access.axes)
                    if is_same and self.group.repeated_axes(access) and not any(own.varies for own in access):
                        yield index, access

    def _bytes_ahead(self) -> int:
        """The room for fetching a block early: none unless that hides a network, and fits."""
        if not self.limits.spans_hosts or self.extent == self.shard:
            return 0
        nbytes = bytes_fetched(self.body, self.extent)
        return nbytes if self.scratch + nbytes <= self.limits.scratch else 0

    @property
    def block(self) -> Shape:
        return self.group.layout.as_period(self._enclosing(self.extent))

    @property
    def plain_extent(self) -> Shape:
        """The extent that it would take if its sources had no grain."""
        return self._search.slab(self._search.wishes.grains[-2])

    def _cost_in_place(self, extent: Shape) -> float:
        """Of evaluating the blocks in subblocks of this extent, if no box had to be put together."""
        work = self.work.of(extent, self.chunk_cache, self._enclosing(self.extent))
        return self.limits.cost(work._replace(assembled_bytes=0))

    @functools.cached_property
    def step_works(self) -> list[Work]:
        return self.work.by_step(self.extent, self.chunk_cache)

    def loop(self) -> Loop:
        group, body = self.group, self.body
        spans = enumerate(zip(self.extent, self._enclosing(self.extent), group.shape))
        seams = [Seam(axis, 0, own, (0, length)) for axis, (own, block, length) in spans if own < block]
        seams += () if group.first.has_own_stage else self._seams()
        steps, cut, looks_ahead = tuple(body.steps), {seam.axis for seam in seams}, self.ahead > 0
        fixed = frozenset(each for each in self._fixed if cut.isdisjoint(each[1].axes))
        fixed = fixed if seams or self.extent != self.shard else frozenset()  # one block reads it once anyway
        layout, operands = group.layout, body.operands
        loop = Loop(layout, self.block, self.order, steps, operands, tuple(seams), self.chunk_cache, looks_ahead, fixed)
        return replace(loop, upload_bytes=self.upload_bytes, window_bytes=self.window_bytes)

    def _operands(self) -> Iterator[tuple[Value, IndexMap]]:
        """What the loop evaluates, unless that is read from a store and so says nothing about its sources."""
        for space in self.group.sinks.values():
            yield from (each for each in self.group.operands(space) if each[0] not in self.group.stored_inputs)

    def _memory_order(self) -> tuple[int, ...]:
        x, _ = max(self._operands(), key=lambda operand: operand[0].size, default=(None, ()))
        is_plain = self.group.space.order is None and len(self.body.calls) <= 1 and not self.body.contracts
        if x is not None and is_plain and x.shape == self.group.shape and (self.reduced or x.grain):
            return x.order
        return self.group.space.order or tuple(range(len(self.group.shape)))

    def _wishes(self, whole: Shape) -> Wishes:
        limits, group, first, spaces = self.limits, self.group, self.group.first, self.group.spaces
        # With reductions over other spaces, the results of all folds are held whole, however small the blocks.
        states = group.folded_bytes if len(spaces) < len(group.sinks) else 0
        scratch = min(limits.scratch, self.tuning.blocks_in_cache * (limits.block_bytes + states))
        elements, order = limits.elements(max(value.dtype.itemsize for value in spaces)), self.memory_order
        if self.body.contracts:  # a block of its index space is never made, and the largest operand sets the order
            x, own = max(group.space.operands, key=lambda operand: operand[0].size)
            slowest = [axis for each in x.order if (axis := own.follows[each]) is not None]
            elements, order = math.prod(self.shard), tuple(dict.fromkeys([*slowest, *order]))
        elif first.reblocked and not group.space.elements:
            scratch, elements = limits.scratch, limits.scratch // 4 // first.dtype.itemsize  # for longer pieces
        elif group.space.elements:
            scratch, elements = limits.scratch, group.space.elements
        own_grains = [(grain, group.identity) for own in spaces.values() if (grain := own.preferred_grain)]
        of_sources = [(x.grain, access) for x, access in self._operands() if x.grain]
        grains = [self._grain, _grain_with(self._grain, own_grains), _grain_with(self._grain, own_grains + of_sources)]
        if not first.has_own_stage:  # which has no subblocks
            grains.insert(0, whole)
        has_own_blocks = first.has_own_stage and bool(group.space.order or group.space.elements)
        return Wishes(grains, order, elements, scratch, has_own_blocks)

    def _shared_block(self) -> Shape | None:
        """The block of the stored array that this one is a changed copy of, whose other blocks it can share."""
        steps = self.body.steps
        if len(self.body.operands) != 1 or self.reduced or not self.group.space.is_edit:
            return None
        step = edited_step(steps, self.body.operands[0][0])
        if not isinstance(step.op, Read) or step.op.layout != self.group.layout:
            return None
        block = tuple(map(min, step.op.block, self.shard))
        return block if block == self._enclosing(block) else None

    def _seams(self) -> list[Seam]:
        """Where to cut blocks further, so that each part is a view of one stored block, if a copy would cost more."""
        body, seams = self.body, list[Seam]()
        # A loop that only copies hands each block on as it was put together, so seams would cost another copy.
        is_written = bool(self.group.space.grain or self.group.space.preferred_grain)
        if body.only_copies and (is_written or not any(isinstance(step.op, Fused) for step in body.steps)):
            return seams
        for step, value, extent, boxes in zip(body.steps, body.values, self.extents, self.work.boxes(self.extent)):
            share = min(1, sum(boxes.values()))  # every block looks at a seam, though few may read a piece of a stack
            copy = self.limits.cost(Work(assembled_bytes=share * math.prod(extent) * step.dtype.itemsize))
            if copy < self.tuning.prices.blocks or not (grid := rules_of(step.op).cuts(step)):
                continue
            for access in self.group.members[value]:
                own = [
                    Seam(index.axes[0], index.start, period, cuts)
                    for index, (period, cuts) in zip(access, grid)
                    if index.step == 1 and index.axis not in self.group.whole and self._cuts(period, cuts)
                    if not index.moves
                ]
                if any(len(seam.cuts) - 1 > self.group.layout.grid[seam.axis] for seam in own):
                    continue  # most of it is on peers, and is copied in any case
                if own := [seam for seam in own if not self._is_cut_already(seam) and seam not in seams]:
                    before, after = (mean_subblock(self.extent, each) for each in (seams, seams + own))
                    if before == after or self._cost_in_place(after) - self._cost_in_place(
                        before
                    ) < copy * self.work.count(self.extent):
                        seams += own
        return seams

    @staticmethod
    def _cuts(period: int, cuts: tuple[int, ...]) -> bool:
        return period < cuts[-1] or len(cuts) > 2

    def _is_cut_already(self, seam: Seam) -> bool:
        on_grid = seam.period >= seam.cuts[-1] or seam.period % self.block[seam.axis] == 0
        return seam.start == 0 and on_grid and seam.cuts == self.group.layout.cuts[seam.axis]

    def repeats(self, value: Value) -> int:
        """How many times over a device's blocks ask for the same data."""
        return max(
            math.prod(-(-self.shard[axis] // self.extent[axis]) for axis in self.group.repeated_axes(access))
            for access in self.group.members[value]
        )


def _enclosing(grain: Shape, shard: Shape, extent: Shape) -> Shape:
    return tuple(min(most, -(-own // unit) * unit) for own, unit, most in zip(extent, grain, shard))


def _grain_with(required: Shape, wanted: Sequence[Preference]) -> Shape:
    grain = list(required)
    for lengths, access in wanted:
        for length, axis in zip(lengths, access.follows):
            if axis is not None:
                grain[axis] = max(grain[axis], -(-length // required[axis]) * required[axis])
    return tuple(grain)
