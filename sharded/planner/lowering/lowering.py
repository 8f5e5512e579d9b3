"""Makes the stages for each group, with the collectives that bring its inputs and finish its results."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from sharded.graph.primitives import Control
from sharded.kernels.monoids import UfuncMonoid, without_axes
from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.blocking.materialize import badly_read, reblocked_reads, worth_trying
from sharded.planner.blocking.reblocking import pieces_for, rounds
from sharded.planner.fusion.group import Group
from sharded.planner.fusion.loop_body import LoopBody
from sharded.planner.lowering.collectives import StageList, parts_layout
from sharded.planner.lowering.levels import stops_between
from sharded.planner.snapshot import Structure
from sharded.planner.traffic.box_table import shards_of
from sharded.planner.values import Parts, Space, Value
from sharded.sharding.box import Shape, fit_block
from sharded.sharding.layout import Layout
from sharded.stages.kinds import ComputeStage, FoldSink, KernelCall
from sharded.stages.limits import Limits
from sharded.stages.loop import Read, Write
from sharded.stages.schedule import Schedule


class Lowering(StageList):
    """The stages of the groups so far, with the stored array that each value is read from."""

    plan: Callable[[Structure], Schedule]
    """Makes the schedule of a loop's body."""

    def __init__(
        self, limits: Limits, values: list[Value], kept: set[Value], reblocked: dict[int, Shape], slots: int
    ) -> None:
        self.reads = {value: value.op for value in values if isinstance(value.op, Read)}
        super().__init__(limits, max([slots, *(read.slot + 1 for read in self.reads.values())]))
        self.kept, self.reblocked = kept, reblocked
        self.badly_read: dict[int, Shape] = {}
        """Entries that should be stored as well, and the plan made again."""
        self.worth_trying: dict[int, Shape] = {}
        """Entries that may be better stored, which only a plan that does so can tell."""
        self.reblocked_reads: dict[int, Shape] = {}
        self.awaited: dict[int, list[int]] = {}
        """By the `id` of a stage, the slots that must be made before it although it does not read them."""
        self.too_large: list[Blocking] = []
        self.states: dict[Value, tuple[Read, ...]] = {}
        """The arrays of each reduction that stops at its partial results."""

    def lower(self, group: Group) -> None:
        if isinstance(group.first.op, Control | Parts) and (lower := group.first.rules.lower):  # they have no blocks
            lower(self, group.first, group)
            return
        blocking = self.blocking(group)
        if (lower := group.first.rules.lower) and (stage := lower(self, group.first, blocking)):
            self.add(stage)
        else:
            self._compute(blocking)
        for value in filter(self.reads.__contains__, group.results or group.sinks):
            if value.read_in and _is_exchange(self.reads[value].layout, value.read_in):
                self.reads[value] = self.move(self.reads[value], value.dtype, value.read_in, value.origin)
            elif value in self.kept or not (value.reblocked or value.placement.is_split or self._is_pulled(value)):
                self.reads[value] = self.move(self.reads[value], value.dtype, value.layout, value.origin)

    def blocking(self, group: Group) -> Blocking:
        """That of a loop, after any stages that bring its inputs into a better form."""
        blocking = Blocking(LoopBody(group, self.reads))
        copies = {
            x: read
            for index, x in enumerate(blocking.body.values)
            if (read := self._gather_first(x, blocking) or self._reblock_first(index, blocking))
        }
        if copies:
            blocking = Blocking(LoopBody(group, self.reads | copies))
        self.badly_read |= badly_read(blocking)
        self.worth_trying |= worth_trying(blocking)
        self.reblocked_reads |= reblocked_reads(blocking)
        if not blocking.fits:
            self.too_large.append(blocking)
        return blocking

    def store(self, value: Value, layout: Layout, block: Shape) -> tuple[Read, np.dtype]:
        """A new array for a value."""
        self.reads[value] = self.new_array(layout, block)
        return self.reads[value], value.dtype

    def _gather_first(self, value: Value, blocking: Blocking) -> Read | None:
        """A local copy of what would otherwise be fetched again and again: by the blocks, or by a node's devices."""
        group, source = blocking.group, self.reads.get(value)
        access, *others = group.members[value]
        if source is None or others or (blocking.repeats(value) == 1 and not self.limits.spans_hosts):
            return None
        if (layout := group.layout_read(access, value.shape)) is None:
            return None
        if not self.limits.fits(layout.shard_size * value.dtype.itemsize) or _is_local(layout, source.layout):
            return None
        if blocking.repeats(value) == 1 and not stops_between(source.layout, layout, value.dtype.itemsize, self.limits):
            return None
        return self.move(source, value.dtype, layout, blocking.body.causes.get(value, group.first.origin))

    def _reblock_first(self, index: int, blocking: Blocking) -> Read | None:
        """A copy in other blocks, where the loop would read an array across the grain of its own."""
        group, source = blocking.group, blocking.body.steps[index].op
        if not isinstance(source, Read) or blocking.extent == blocking.shard or blocking.body.reads_tables:
            return None
        value, count = blocking.body.values[index], blocking.work.count(blocking.extent)
        asked = {extent: count * often for extent, often in blocking.work.boxes(blocking.extent)[index].items()}
        if not (needed := list(rounds(source.block, source.layout, asked, value.dtype, self.limits))):
            return None
        for block, pieces in needed:
            source = self.recut(source, value.dtype, block, pieces, group.first.origin)
        return source

    def _compute(self, blocking: Blocking) -> None:
        folds: dict[Value, FoldSink] = {}
        calls = tuple(self._with_targets(call, sinks, blocking, folds) for call, sinks in blocking.body.calls)
        loop, origin, idle = blocking.loop(), blocking.group.first.origin, _idle_devices(blocking.group)
        self.add(ComputeStage(loop=loop, calls=calls, scratch=blocking.scratch, origin=origin, idle=idle))
        for value, sink in folds.items():
            if value.partial:
                self.states[value] = sink.targets
            elif not sink.partial:
                self.reads[value] = sink.target
            else:
                self.reads[value] = self.tree_reduce(sink, value.layout, value.origin)
                if not self._is_pulled(value):
                    self.reads[value] = self.move(self.reads[value], value.dtype, value.layout, value.origin)

    def _is_pulled(self, value: Value) -> bool:
        """Whether a reduction's one user takes it from where it was merged, so that no replica needs a copy."""
        return value.is_read_once and value.monoid is not None and value not in self.kept

    def _with_targets(
        self, call: KernelCall, sinks: list[Value], blocking: Blocking, folds: dict[Value, FoldSink]
    ) -> KernelCall:
        group, stores = blocking.group, list[tuple[Read | Write, np.dtype]]()
        block = call.map.of_extent(blocking.block, call.shape)
        for value in sinks:
            if isinstance(value.op, Write):
                stores.append((value.op, value.dtype))
            elif value not in group.members:  # the loop evaluates what it reduces
                space = group.sinks[value]
                folds[value] = self._fold_sink(value, space, block if space.at is None else call.shape)
            else:
                layout = group.layout.select_axes(call.map.follows, call.shape) if group.results else group.layout
                stores.append(self.store(value, layout, self._stored_block(value, block)))
        return call._replace(stores=tuple(stores), folds=tuple(folds[x] for x in sinks if x in folds))

    def _fold_sink(self, value: Value, space: Space, block: Shape) -> FoldSink:
        monoid, axes = value.monoid, space.reduced
        assert monoid is not None
        is_sum = isinstance(monoid, UfuncMonoid) and monoid.ufunc is np.add and not value.partial
        parts, block = parts_layout(space.layout, axes, is_sum), without_axes(block, axes)
        if parts.grid[0] > 1 or value.partial:
            return self.new_sink(parts, (1, *self.capped(block, value)), monoid, axes, partial=True)
        layout = Layout(parts.cuts[1:], parts.owners)
        return self.new_sink(layout, self.capped(block, value), monoid, axes, partial=False)

    def capped(self, block: Shape, value: Value) -> Shape:
        """The loop's blocks, cut up if they are larger than a stored block may be."""
        if math.prod(map(min, block, value.layout.largest_shard)) * value.dtype.itemsize <= self.limits.block_bytes:
            return block
        return fit_block(block, self.limits.elements(value.dtype.itemsize))

    def _stored_block(self, value: Value, block: Shape) -> Shape:
        """A reblocked array is stored in the pieces that its reader will ask for, each in one place on disk."""
        if value.index in self.reblocked:
            block = pieces_for(block, self.reblocked[value.index], value.dtype, self.limits)
        return self.capped(block, value)


def _idle_devices(group: Group) -> frozenset[int]:
    """Those of the mesh that get nothing to do, because a kernel needs some axes whole."""
    mesh, layout = group.first.placement.mesh, group.layout
    busy = layout.filled_owners if group.whole else layout.owners
    if sum(map(len, busy)) >= mesh.size:
        return frozenset()
    return frozenset(device.id for device in mesh.device_set).difference(*busy)


def _is_exchange(held: Layout, needed: Layout) -> bool:
    return held.grid != needed.grid and not _is_local(needed, held)


def _is_local(needed: Layout, held: Layout) -> bool:
    return needed == held or not shards_of(needed).elsewhere(held).any()
