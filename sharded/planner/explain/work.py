"""Counts the work of a stage on the device that has the most of it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise

from sharded.graph import primitives as p
from sharded.graph.build import label_sizes
from sharded.kernels.contraction import Contraction
from sharded.kernels.program import Program
from sharded.sharding.box import Shape, regular_cuts
from sharded.stages.ir import (
    ComputeStage,
    Fused,
    Loop,
    MergeStage,
    Read,
    ShuffleStage,
    SortStage,
    Stage,
    Step,
    Write,
    state_dtype,
)
from sharded.stages.needs import followed_extent, propagate_extents

OPAQUE_COST = 30
"""In additions per element, for a kernel that the planner cannot see into: an FFT, a gather, a user's function."""
SORT_COST = 2
"""Per element, and per halving of its lane."""


@dataclass
class Work:
    additions: float = 0
    """Elementwise arithmetic, in the units of `Kernel.cost`."""
    flops: float = 0
    """In matrix products."""
    memory_bytes: float = 0
    file_bytes: float = 0
    blocks: float = 0


def count_blocks(loop: Loop | Read) -> int:
    return math.prod(-(-length // own) for length, own in zip(loop.layout.largest_shard, loop.block))


def merge_rounds(stage: Stage) -> tuple[int, int]:
    """How often a sort rewrites a device's runs to make them fewer, and their bytes."""
    if not isinstance(stage, SortStage):
        return 0, 0
    layout, axis, rounds = stage.loop.layout, stage.op.axis, 0
    runs = max(len(regular_cuts(range(*ends), stage.loop.block[axis])) - 1 for ends in pairwise(layout.cuts[axis]))
    while runs * layout.grid[axis] > stage.fan_in:
        runs, rounds = -(-runs // stage.fan_in), rounds + 1
    return rounds, layout.shard_size * sum(dtype.itemsize for _, dtype in stage.exchanged)


def work_of(stage: Stage) -> Work:
    work = Work(memory_bytes=sum(read.layout.shard_size * dtype.itemsize for read, dtype in stage.outputs))
    for loop in stage.loops:
        work.blocks += count_blocks(loop)
        extent = tuple(max(1, min(each)) for each in zip(loop.block, loop.layout.largest_shard))
        extents, copies = propagate_extents(loop.steps, loop.operands, extent)
        for step, own, count in zip(loop.steps, extents, copies):
            _add_step(work, step, loop, own, count * loop.layout.shard_size / math.prod(extent))
    if isinstance(stage, MergeStage):
        parts, target = max(map(len, stage.groups)), stage.sink.target
        work.blocks += parts * count_blocks(target)
        work.memory_bytes += 2 * parts * target.layout.shard_size * state_dtype(stage.sink.monoid).itemsize
        return work
    layout = stage.loops[0].layout
    if isinstance(stage, ComputeStage):
        _add_kernel(work, stage.kernel, layout.shard_size)
        for kernel, _, shape, rows in stage.guests:
            _add_kernel(work, kernel, math.prod(followed_extent(rows, layout.largest_shard, shape)))
        written = [dtype.itemsize for target, dtype in stage.stores if isinstance(target, Write)]
        work.file_bytes += layout.shard_size * sum(written)
    elif isinstance(stage, SortStage):
        work.additions += layout.shard_size * (OPAQUE_COST + SORT_COST * math.log2(layout.shape[stage.op.axis]))
    else:
        work.additions += layout.shard_size * (OPAQUE_COST if isinstance(stage, ShuffleStage) else 4)
    return work


def _add_step(work: Work, step: Step, loop: Loop, extent: Shape, times: float) -> None:
    op, elements = step.op, times * math.prod(extent)
    if isinstance(op, p.File):
        work.file_bytes += elements * step.dtype.itemsize
    elif not isinstance(op, p.View | p.Pin | p.Reshape) and not (isinstance(op, p.Blockwise) and op.is_view):
        work.memory_bytes += elements * step.dtype.itemsize
    if isinstance(op, Fused):
        _add_kernel(work, op, elements * math.prod(op.space) / max(1, math.prod(step.shape)))
    elif isinstance(op, p.Blockwise) and not op.is_view:
        shapes = [loop.steps[index].shape for index in step.inputs]
        sizes = label_sizes(op, shapes)
        _add_kernel(work, op, elements * math.prod(n for label, n in sizes.items() if label not in op.output))
    elif isinstance(op, p.Gather | p.Callback):
        work.additions += elements * OPAQUE_COST


def _add_kernel(work: Work, kernel: Fused | p.Blockwise, points: float) -> None:
    """`points` counts the kernel's whole index space, with the axes that it reduces."""
    if isinstance(kernel, Fused):
        work.additions += points * _cost(kernel.program)
    elif isinstance(kernel.kernel, Contraction):
        work.flops += 2 * points
    else:
        work.additions += points * OPAQUE_COST


def _cost(program: Program) -> int:
    folds = sum(len(fold.monoid.state_dtypes) for fold in program.folds)
    return sum(instruction.kernel.cost for instruction in program.instructions) + folds
