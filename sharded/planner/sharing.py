"""Marks the loops in which an idle device may take over blocks from a slow one."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import replace

from sharded.graph import primitives as p
from sharded.kernels.monoids import FAN_IN, Accumulator, without_axes
from sharded.planner.cost.stages import work_of
from sharded.stages.cost import Work
from sharded.stages.kinds import ComputeStage, FoldSink, KernelCall, Sharing
from sharded.stages.limits import Limits
from sharded.stages.loop import Loop, count_blocks
from sharded.stages.needs import extents_needed
from sharded.stages.stage import Stage

_KEPT_SHARE = 64
"""A taker keeps all of an operand's shard that takes no more than this part of its memory."""
_TABLES_SHARE = 0.02
"""Of a loop's work, what it may spend on beginning and merging tables, whether or not any block is taken."""
_STATES_SHARE = 0.1
"""If to take in a block's state costs its owner more than this part of the block, takers had better merge some."""


def with_shared_blocks(stages: Sequence[Stage], limits: Limits) -> tuple[Stage, ...]:
    return tuple(_shared(stage, limits) if isinstance(stage, ComputeStage) else stage for stage in stages)


def _shared(stage: ComputeStage, limits: Limits) -> ComputeStage:
    """A loop that reads or writes a file, if what must travel for a taken block costs well below the block."""
    loop = stage.loop
    if not stage.uses_files or stage.loose or len(loop.layout.boxes) < 2 or (count := count_blocks(loop)) < 2:
        return stage
    cost, (room, fetched) = limits.cost(work_of(stage, limits)), _held_operands(loop, limits)
    results = sum(read.layout.shard_size * dtype.itemsize for read, dtype in stage.outputs)
    if 2 * limits.cost(Work(moved_bytes=fetched + results)) > cost or stage.scratch + room > limits.room(0):
        return stage
    folds = [(call, sink) for call in stage.calls for sink in call.folds]
    if tables := [(call, sink) for call, sink in folds if isinstance(call.kernel, p.ByGroup)]:
        return _with_segments(stage, tables, cost / count, room, limits)
    states = sum(_state_bytes(loop, *fold) for fold in folds)
    is_heavy = limits.cost(Work(moved_bytes=states, memory_bytes=2 * states)) > _STATES_SHARE * cost / count
    axes = folds[0][0].axes_of(folds[0][1]) if folds else frozenset()
    return replace(stage, sharing=Sharing(room, axes, batch=FAN_IN if is_heavy else 1))


def _with_segments(
    stage: ComputeStage, tables: list[tuple[KernelCall, FoldSink]], block_cost: float, room: int, limits: Limits
) -> ComputeStage:
    """What is added to one table must be added on one device, so a new one begins as often as costs next to nothing."""
    loop = stage.loop
    cut = [axis for axis in loop.order if loop.block[axis] < loop.layout.shape[axis]]
    axes, *others = {call.axes_of(sink).intersection(cut) for call, sink in tables}
    if others or axes != set(cut[len(cut) - len(axes) :]):
        return stage
    nbytes = sum(_state_bytes(loop, *table) for table in tables)
    segment = math.ceil(limits.cost(Work(memory_bytes=4 * nbytes, pieces=len(tables))) / (_TABLES_SHARE * block_cost))
    run = math.prod(-(-loop.layout.largest_shard[axis] // loop.block[axis]) for axis in axes)
    more = sum(
        _state_bytes(loop, call, sink) * Accumulator.most_states(sink.monoid, run // segment + 2)
        for call, sink in tables
    )
    if segment >= run or stage.scratch + more > min(limits.scratch, limits.room(room)):
        return replace(stage, sharing=Sharing(room, axes, sys.maxsize))
    return replace(stage, sharing=Sharing(room, axes, segment), scratch=stage.scratch + more, model=None)


def _state_bytes(loop: Loop, call: KernelCall, sink: FoldSink) -> int:
    """Of one block; or of the shard, where a loop keeps the states of all its boxes until it ends."""
    extent = tuple(map(min, loop.block, loop.layout.largest_shard))
    if not loop.varies_fastest(call.axes_of(sink)):
        extent = loop.layout.largest_shard
    return math.prod(without_axes(call.map.of_extent(extent, call.shape), sink.axes)) * sink.monoid.state_itemsize


def _held_operands(loop: Loop, limits: Limits) -> tuple[int, int]:
    """The room that a taker needs for whole blocks of the owner's arrays, and what the whole loop would fetch."""
    steps, tables = loop.steps, set[int]()
    for index in reversed(range(len(steps))):
        tables.update(steps[index].inputs[: None if index in tables else steps[index].needs.tables])
    extents = extents_needed(steps, loop.operands, tuple(map(min, loop.block, loop.layout.largest_shard)))[0]
    room = fetched = 0
    for index, read in loop.reads.items():
        layout, step = read.layout, steps[index]
        if len(layout.owners) == 1 and layout.device_set >= loop.layout.device_set:
            continue  # the taker has the same
        nbytes = layout.shard_size * step.dtype.itemsize
        if index in tables or nbytes <= limits.memory // _KEPT_SHARE:
            room, fetched = room + nbytes, fetched + nbytes
            continue
        block = tuple(map(min, read.block, layout.largest_shard))
        block_bytes = math.prod(block) * step.dtype.itemsize
        met = math.prod(-(-length // own) for length, own in zip(extents[index], block))
        room += min(nbytes, block_bytes * step.accesses)
        fetched += block_bytes * met * count_blocks(loop)
    return room, fetched
