"""A bound on the memory that a device needs to evaluate one block of a loop."""

from __future__ import annotations

import math

from sharded.graph import primitives as p
from sharded.kernels.fused import scratch_bytes
from sharded.kernels.monoids import Accumulator
from sharded.planner.fusion.loop_body import LoopBody
from sharded.planner.fusion.row_fusion import state_bytes
from sharded.sharding.box import Shape
from sharded.stages.ir import Argument, Fused, Limits, Read, Step, Write
from sharded.stages.needs import followed_extent, propagate_extents

INDEX_BYTES = 8
SHUFFLE_COPIES = 4
"""Sorting or routing a block holds about this many arrays of its elements with their positions."""


def chunk_bytes(step: Step) -> int:
    chunks = step.op.stored.chunks if isinstance(step.op, p.File) else None
    return math.prod(chunks) * step.dtype.itemsize if chunks else 0


def hull_bytes(step: Step, extent: Shape) -> int:
    """The size of the chunks that one box of a file can touch."""
    if not isinstance(step.op, p.File) or not (chunks := step.op.stored.chunks):
        return 0
    return chunk_bytes(step) * math.prod(-(-length // chunk) for length, chunk in zip(extent, chunks))


def footprint(body: LoopBody, extent: Shape, small_folds: bool) -> int:
    """Small folds keep the state of all their blocks until the end of the loop."""
    steps = body.steps
    extents, copies = propagate_extents(steps, body.operands, extent)
    sizes = [math.prod(own) * step.dtype.itemsize for step, own in zip(steps, extents)]
    last_use = list(range(len(steps)))
    for index, _ in body.operands:
        last_use[index] = len(steps)
    for index in reversed(range(len(steps))):
        aliases = isinstance(steps[index].op, p.View | p.Pin)
        for source in steps[index].inputs:
            last_use[source] = max(last_use[source], last_use[index] if aliases else index)

    released = [0.0] * (len(steps) + 1)
    live = peak = 0.0
    for index, step in enumerate(steps):
        held, passing = _step_bytes(step, extents[index], sum(sizes[i] for i in step.inputs), body.limits)
        live += held * copies[index]
        peak = max(peak, live + passing)
        released[last_use[index]] += held * copies[index]
        live -= released[index]
    persistent, passing = _sink_bytes(body, extent, sum(sizes[index] for index, _ in body.operands), small_folds)
    return math.ceil(max(peak, live + passing)) + persistent


def bytes_fetched(body: LoopBody, extent: Shape) -> int:
    """A bound on what a block reads of the stored arrays that do not lie just where the loop wants them."""
    group, total = body.group, 0.0
    for step, value, own, copies in zip(body.steps, body.values, *propagate_extents(body.steps, body.operands, extent)):
        layouts = (group.layout_read(access, step.shape) for access in group.members[value])
        if isinstance(step.op, Read) and any(layout != step.op.layout for layout in layouts):
            held, passing = _step_bytes(step, own, 0, body.limits)
            total += held * copies + passing
    return math.ceil(total)


def _step_bytes(step: Step, extent: Shape, input_bytes: int, limits: Limits) -> tuple[int, int]:
    """What a box of a step holds for its users, and what making it needs meanwhile."""
    op = step.op
    size = math.prod(extent) * step.dtype.itemsize
    if isinstance(op, p.View | p.Pin | Argument):
        return 0, 0
    if isinstance(op, Fused):
        return size, scratch_bytes(op.program, _fused_extent(op, extent))
    if isinstance(op, p.Blockwise):
        spans = (n if label in op.whole else own for label, own, n in zip(op.output, extent, step.shape))
        size = math.prod(spans) * step.dtype.itemsize
        return size, op.workspace * max(size, input_bytes)
    if isinstance(op, p.Gather):
        return size, 2 * size + SHUFFLE_COPIES * input_bytes
    if isinstance(op, p.File):
        return size, op.stored.scratch_bytes if op.stored.chunks else size
    if isinstance(op, Read):
        return size, min(size, 2 * limits.transfer_bytes)
    return size, size if isinstance(op, p.Callback) else 0


def _fused_extent(op: Fused, extent: Shape) -> Shape:
    axes = op.program.folds[0].axes if op.program.folds else ()
    kept = iter(extent)
    return tuple(length if axis in axes else next(kept) for axis, length in enumerate(op.space))


def _sink_bytes(body: LoopBody, extent: Shape, operand_bytes: int, small_folds: bool) -> tuple[int, int]:
    """What the results of a loop hold throughout a block, and what its kernel needs meanwhile."""
    group, elements = body.group, math.prod(extent)
    shard = group.layout.largest_shard
    is_copy = isinstance(body.kernel, Fused) and body.kernel.is_copy
    persistent = passing = 0
    for value, space in group.sinks.items():
        size = elements * value.dtype.itemsize
        if space.reduced and (monoid := value.monoid):
            kept = [axis for axis in range(len(extent)) if axis not in space.reduced]
            state = math.prod(followed_extent(tuple(kept), shard if small_folds else extent, extent))
            merges = math.prod(-(-shard[axis] // extent[axis]) for axis in space.reduced)
            persistent += state * monoid.state_itemsize * (1 + Accumulator.most_states(monoid, merges))
            if isinstance(value.op, p.Blockwise):
                passing += state * value.dtype.itemsize + value.op.workspace * operand_bytes
        elif isinstance(value.op, p.Select | p.Scatter | p.Sort):
            positions = 0 if isinstance(value.op, p.Sort) and not value.op.indices else elements * INDEX_BYTES
            persistent += SHUFFLE_COPIES * (max(operand_bytes, size) + positions)
        elif isinstance(value.op, Write):
            persistent += 0 if is_copy else size
            passing = max(passing, value.op.scratch or size)
        else:
            persistent += size
            passing = max(passing, min(size, body.limits.block_bytes))
    if isinstance(body.kernel, Fused) and not is_copy:
        passing = max(passing, scratch_bytes(body.kernel.program, extent))
    for value, (kernel, _, shape, rows) in zip(group.guests, body.guests):
        monoid = value.monoid
        assert monoid is not None
        merges = math.prod(-(-length // own) for length, own in zip(shard, extent))
        persistent += state_bytes(value) * (1 + Accumulator.most_states(monoid, merges))
        if isinstance(kernel, Fused):
            passing = max(passing, scratch_bytes(kernel.program, followed_extent(rows, extent, shape)))
        else:
            passing = max(passing, value.nbytes + kernel.workspace * operand_bytes)
    return persistent, passing
