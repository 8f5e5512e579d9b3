"""Counts the work of a stage on the device that has the most of it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from sharded.planner.cost.loops import LoopWork, mean_subblock
from sharded.stages.control import BranchStage, RepeatStage, SerialStage
from sharded.stages.cost import Work, total
from sharded.stages.kinds import (
    ComputeStage,
    GatherStage,
    LookUpStage,
    MergeStage,
    RankedStage,
    RoutingStage,
    ScanStage,
    ScatterStage,
    SelectStage,
    ShuffleStage,
    SortStage,
)
from sharded.stages.limits import Limits
from sharded.stages.loop import Write, count_blocks
from sharded.stages.stage import Stage
from sharded.stages.tuning import Tuning


def work_of(stage: Stage, limits: Limits) -> Work:
    calls = stage.calls if isinstance(stage, ComputeStage) else ()
    writes = [(target, dtype) for call in calls for target, dtype in call.stores if isinstance(target, Write)]
    stored = [read.layout.shard_size * dtype.itemsize for read, dtype in stage.outputs]
    works = [
        OWN_WORK[type(stage)](stage, limits.tuning),
        Work(spilled_bytes=limits.share_spilled(sum(stored)) * sum(stored)),
    ]
    works += [Work(pieces=count_blocks(read)) for read, _ in stage.outputs]
    if not calls:
        works.append(Work(memory_bytes=sum(stored)))
    for loop in stage.loops:
        block = tuple(max(1, min(each)) for each in zip(loop.block, loop.layout.largest_shard))
        counter = LoopWork(loop.layout, loop.order, loop.steps, loop.operands, calls, writes, limits)
        works.append(counter.of(mean_subblock(block, loop.seams), loop.chunk_cache, block))
    return total(works)


def _merge(stage: MergeStage, tuning: Tuning) -> Work:
    parts, target = max(map(len, stage.groups)), stage.sink.target
    nbytes = target.layout.shard_size * stage.sink.part_itemsize
    return Work(memory_bytes=2 * parts * nbytes, blocks=parts * count_blocks(target))


def _shuffle(stage: ShuffleStage, tuning: Tuning) -> Work:
    return Work(stage.loop.layout.shard_size * tuning.opaque_cost)


def _routing(stage: RoutingStage, tuning: Tuning) -> Work:
    work = Work().plus(*(route.rounds.work for route in stage.routes))
    return Work(work.additions, memory_bytes=work.memory_bytes, blocks=work.blocks)


def _sort(stage: SortStage, tuning: Tuning) -> Work:
    layout = stage.loop.layout
    return Work(layout.shard_size * (tuning.opaque_cost + tuning.sort_cost * math.log2(layout.shape[stage.op.axis])))


def _ranked(stage: RankedStage, tuning: Tuning) -> Work:
    ordered = stage.samples + stage.target.layout.shape[0] / stage.loop.layout.grid[0]
    comparisons = 4 * stage.loop.layout.shard_size * stage.target.layout.shape[0] // stage.op.width
    return Work(comparisons + ordered * (tuning.opaque_cost + tuning.sort_cost * math.log2(1 + ordered)))


def _look_up(stage: LookUpStage, tuning: Tuning) -> Work:
    (length,) = stage.loop.layout.shape
    halved = stage.needles.layout.shard_size + length * stage.op.kernel.index_copies
    return Work(halved * tuning.sort_cost * math.log2(1 + length))


OWN_WORK: dict[type, Callable[[Any, Tuning], Work]] = {
    ComputeStage: lambda stage, tuning: Work(),
    MergeStage: _merge,
    ScanStage: lambda stage, tuning: Work(stage.loop.layout.shard_size * tuning.scan_cost),
    SelectStage: _shuffle,
    ScatterStage: _routing,
    GatherStage: _routing,
    SortStage: _sort,
    RankedStage: _ranked,
    LookUpStage: _look_up,
    **dict.fromkeys([SerialStage, RepeatStage, BranchStage], lambda stage, tuning: stage.work),
}
"""What each kind of stage does besides its loops."""
