"""Counts the work of a stage on the device that has the most of it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from sharded.planner.cost import kernel_work
from sharded.planner.values import rules_of
from sharded.stages import ir
from sharded.stages.cost import Work
from sharded.stages.limits import Limits
from sharded.stages.needs import extents_needed
from sharded.stages.tuning import Tuning


def work_of(stage: ir.Stage, limits: Limits) -> Work:
    work = Work(memory_bytes=sum(read.layout.shard_size * dtype.itemsize for read, dtype in stage.outputs))
    for loop in stage.loops:
        extent = tuple(max(1, min(each)) for each in zip(loop.block, loop.layout.largest_shard))
        blocks = loop.layout.shard_size / math.prod(extent)
        for step, own, copies in zip(loop.steps, *extents_needed(loop.steps, loop.operands, extent)):
            work = work.plus(rules_of(step.op).work(step, loop.steps, copies * blocks * math.prod(own), limits))
        work = work.plus(Work(blocks=ir.count_blocks(loop)))
    return work.plus(OWN_WORK[type(stage)](stage, limits.tuning))


def _compute(stage: ir.ComputeStage, tuning: Tuning) -> Work:
    layout = stage.loop.layout
    points = [math.prod(call.map.of_extent(layout.largest_shard, call.shape)) for call in stage.calls]
    written = [dtype.itemsize for target, dtype in stage.calls[0].stores if isinstance(target, ir.Write)]
    kernels = (kernel_work(call.kernel, own, tuning) for call, own in zip(stage.calls, points))
    return Work(file_bytes=layout.shard_size * sum(written)).plus(*kernels)


def _merge(stage: ir.MergeStage, tuning: Tuning) -> Work:
    parts, target = max(map(len, stage.groups)), stage.sink.target
    nbytes = target.layout.shard_size * stage.sink.monoid.state_itemsize
    return Work(memory_bytes=2 * parts * nbytes, blocks=parts * ir.count_blocks(target))


def _shuffle(stage: ir.ShuffleStage, tuning: Tuning) -> Work:
    return Work(stage.loop.layout.shard_size * tuning.opaque_cost)


def _sort(stage: ir.SortStage, tuning: Tuning) -> Work:
    layout = stage.loop.layout
    return Work(layout.shard_size * (tuning.opaque_cost + tuning.sort_cost * math.log2(layout.shape[stage.op.axis])))


def _look_up(stage: ir.LookUpStage, tuning: Tuning) -> Work:
    (length,) = stage.loop.layout.shape
    halved = stage.needles.layout.shard_size + length * stage.op.kernel.index_copies
    return Work(halved * tuning.sort_cost * math.log2(1 + length))


OWN_WORK: dict[type, Callable[[Any, Tuning], Work]] = {
    ir.ComputeStage: _compute,
    ir.MergeStage: _merge,
    ir.ScanStage: lambda stage, tuning: Work(stage.loop.layout.shard_size * tuning.scan_cost),
    ir.SelectStage: _shuffle,
    ir.ScatterStage: _shuffle,
    ir.SortStage: _sort,
    ir.LookUpStage: _look_up,
}
"""What each kind of stage does besides evaluating the operands of its loops."""
