"""Makes the stages for each group, with the collectives that bring its inputs and finish its results."""

from __future__ import annotations

import math
from collections.abc import Mapping

from sharded.graph import primitives as p
from sharded.kernels.magnitudes import BoundedTotal
from sharded.kernels.monoids import without_axes
from sharded.planner.access import coverage
from sharded.planner.collectives import StageList, parts_layout, standard_block, without_parts
from sharded.planner.fusion import Group
from sharded.planner.misfits import misfits_of, staged_reads_of
from sharded.planner.reblocking import pieces_for, rounds
from sharded.planner.requests import shards_of
from sharded.planner.spaces import Space
from sharded.planner.stages import (
    Compute,
    FoldSink,
    Limits,
    Read,
    ScanStage,
    ScatterStage,
    SelectStage,
    SortStage,
    Stage,
    Write,
)
from sharded.planner.steps import Body
from sharded.planner.tiling import Tiling
from sharded.planner.values import OWN_STAGE, Value
from sharded.sharding.box import Shape, fit_block
from sharded.sharding.layout import Layout

SAMPLES_PER_MERGED_RUN = 4


class Lowering(StageList):
    def __init__(self, limits: Limits, values: list[Value], staged: Mapping[int, Shape]) -> None:
        self.reads = {value: value.op for value in values if isinstance(value.op, Read)}
        super().__init__(limits, max((read.slot + 1 for read in self.reads.values()), default=0))
        self.staged = staged
        self.misfits: dict[int, Shape] = {}
        """Entries that should be stored as well, and the plan made again."""
        self.staged_reads: dict[int, Shape] = {}
        self.too_large: list[Tiling] = []

    def lower(self, group: Group) -> None:
        tiling = self._tile(group)
        if isinstance(group.first.op, OWN_STAGE):
            self.stages.append(self._own_stage(group.first, tiling))
        else:
            self._compute(group, tiling)
        for value in (*group.sinks, *group.guests):
            spread_out = value.staged or value.placement.is_split
            if value.kept or not (spread_out or value.partial or isinstance(value.op, Write)):
                self.reads[value] = self.move(self.reads[value], value.dtype, value.layout, value.index)

    def _tile(self, group: Group) -> Tiling:
        tiling = Tiling(Body(group, self.limits, self.reads), self.limits)
        copies = {
            x: read
            for index, x in enumerate(tiling.body.values)
            if (read := self._gather_first(x, tiling) or self._reblock_first(index, tiling))
        }
        if copies:
            tiling = Tiling(Body(group, self.limits, self.reads | copies), self.limits)
        self.misfits |= misfits_of(tiling)
        self.staged_reads |= staged_reads_of(tiling)
        if not tiling.fits:
            self.too_large.append(tiling)
        return tiling

    def _gather_first(self, value: Value, tiling: Tiling) -> Read | None:
        """A local copy of what would otherwise be fetched again and again: by the blocks, or by a node's devices."""
        group, source = tiling.group, self.reads.get(value)
        access, *others = group.members[value]
        if source is None or others or (tiling.repeats(value) == 1 and not self.limits.spans_nodes):
            return None
        if (layout := group.layout_read(access, value.shape)) is None:
            return None
        if not self.limits.fits(layout.shard_size * value.dtype.itemsize) or _is_local(layout, source.layout):
            return None
        if tiling.repeats(value) == 1 and not self.node_leaders(source.layout, layout):
            return None
        return self.move(source, value.dtype, layout, tiling.body.causes.get(value, group.first.index))

    def _reblock_first(self, index: int, tiling: Tiling) -> Read | None:
        """A copy in other blocks, where the sweep would read a whole array across the grain of its own."""
        group, step, value = tiling.group, tiling.body.steps[index], tiling.body.values[index]
        source, (access, *others) = step.op, group.members[value]
        if not isinstance(source, Read) or others or coverage(access, value.shape, group.shape) <= 0.5:
            return None
        if any(isinstance(each.op, p.Gather) for each in tiling.body.steps):
            return None
        result, shard = None, source.layout.largest_shard
        for block, pieces in rounds(source.block, shard, tiling.extents[index], value.dtype, self.limits):
            result = self.recut(result or source, value.dtype, block, pieces, group.first.index)
        return result

    def _compute(self, group: Group, tiling: Tiling) -> None:
        stores: list[tuple[Read | Write, Value]] = []
        folds: dict[Value, FoldSink] = {}
        for value, space in group.sinks.items():
            if isinstance(value.op, Write):
                stores.append((value.op, value))
            elif isinstance(value.op, p.Reduce) or space.reduced:
                folds[value] = self._fold_sink(value, space, tiling.block)
            else:
                self.reads[value] = self.new_array(group.layout, self._stored_block(value, tiling))
                stores.append((self.reads[value], value))
        for value, (space, _) in group.guests.items():
            folds[value] = self._fold_sink(value, space, space.layout.shape)
        assert tiling.body.kernel is not None
        self.stages.append(
            Compute(
                sweep=tiling.sweep(),
                kernel=tiling.body.kernel,
                stores=tuple((target, value.dtype) for target, value in stores),
                folds=tuple(folds.values()),
                guests=tuple(tiling.body.guests),
                scratch=tiling.scratch,
                origin=group.first.index,
            )
        )
        for value, sink in folds.items():
            self.reads[value] = sink.target
            if sink.partial and not value.partial:
                self.reads[value] = self.tree_reduce(sink.target, sink.monoid, value.layout, value.index)

    def _fold_sink(self, value: Value, space: Space, block: Shape) -> FoldSink:
        monoid, axes = value.monoid, space.reduced
        assert monoid is not None
        parts, block = parts_layout(space.layout, axes), without_axes(block, axes)
        if parts.grid[0] > 1 or value.partial:
            return FoldSink(self.new_array(parts, (1, *self._capped(block, value))), monoid, axes, partial=True)
        return FoldSink(self.new_array(without_parts(parts), self._capped(block, value)), monoid, axes, partial=False)

    def _capped(self, block: Shape, value: Value) -> Shape:
        """The sweep's blocks, cut up if they are larger than a stored block may be."""
        if math.prod(map(min, block, value.layout.largest_shard)) * value.dtype.itemsize <= self.limits.block_bytes:
            return block
        return fit_block(block, self.limits.elements(value.dtype.itemsize))

    def _stored_block(self, value: Value, tiling: Tiling) -> Shape:
        """A staged array is stored in the pieces that its reader will ask for, each in one place on disk."""
        if value.index not in self.staged:
            return self._capped(tiling.block, value)
        return self._capped(pieces_for(tiling.block, self.staged[value.index], value.dtype, self.limits), value)

    def _own_stage(self, value: Value, tiling: Tiling) -> Stage:
        op, layout = value.op, tiling.group.layout
        common: dict = {
            "sweep": tiling.sweep(),
            "dtype": value.dtype,
            "scratch": tiling.scratch,
            "origin": value.index,
        }
        if isinstance(op, p.Scan):
            self.reads[value] = target = self.new_array(layout, tiling.block)
            totals, relay = self.reads[value.inputs[1]] if len(value.inputs) > 1 else None, None
            if layout.grid[op.axis] > 1 and (not totals or isinstance(value.inputs[1].monoid, BoundedTotal)):
                parts = parts_layout(layout, (op.axis,))
                relay = self.new_array(parts, (1, *without_axes(tiling.block, (op.axis,))))
            return ScanStage(target=target, op=op, carries=totals or relay, relay=relay, **common)
        if isinstance(op, p.Scatter):
            assert tiling.group.prelude is not None
            updates = self._tile(tiling.group.prelude)
            spread = updates.group.layout
            self.reads[value] = target = self.new_array(layout, tiling.block)
            common |= {"sweep": updates.sweep(), "scratch": max(tiling.scratch, updates.scratch)}
            positions = self.new_array(spread.select_axes([0], spread.shape[:1]), updates.block[:1])
            pieces = self.new_array(spread, updates.block)
            return ScatterStage(target=target, op=op, base=tiling.sweep(), pieces=pieces, positions=positions, **common)
        pieces = self.new_array(layout, tiling.block)
        if isinstance(op, p.Sort):
            self.reads[value] = target = self.new_array(layout, self._capped(tiling.block, value))
            indices = self.new_array(layout, tiling.block) if op.indices else None
            common |= _merge_settings(tiling, op.axis, value.inputs[0].dtype.itemsize)
            return SortStage(target=target, op=op, pieces=pieces, positions=indices, **common)
        elements = min(self.limits.elements(value.dtype.itemsize), math.prod(tiling.extent))
        self.reads[value] = target = self.new_array(value.layout, standard_block(value.layout, elements))
        return SelectStage(target=target, pieces=pieces, **common)


def _merge_settings(tiling: Tiling, axis: int, itemsize: int) -> dict[str, int]:
    """Merging more runs at once needs denser samples to bound their ranges, and those must fit in memory."""
    length, parts = tiling.extent[axis], tiling.group.layout.grid[axis]
    runs = parts * (tiling.shard[axis] // length + 1)
    affordable = tiling.limits.scratch // 8 // (SAMPLES_PER_MERGED_RUN * runs * (itemsize + 24))
    fan_in = max(4, parts, min(runs, affordable, length // 512))
    return {"fan_in": fan_in, "spacing": max(1, length // max(SAMPLES_PER_MERGED_RUN * fan_in, min(512, affordable)))}


def _is_local(needed: Layout, held: Layout) -> bool:
    return needed == held or not shards_of(needed).elsewhere(held).any()
