"""A bound on the memory that a device needs to evaluate one block of a loop."""

from __future__ import annotations

import math

from sharded.graph.primitives import ByGroup
from sharded.kernels.fused.runner import scratch_bytes
from sharded.kernels.monoids import Accumulator, without_axes
from sharded.planner.fusion.loop_body import LoopBody
from sharded.planner.values import rules_of
from sharded.sharding.box import Shape
from sharded.stages.loop import Fused, Read
from sharded.stages.needs import extents_needed


def footprint(body: LoopBody, extent: Shape, block: Shape, small_folds: bool) -> int:
    """The most bytes that a block takes at once, in subblocks of this extent. Small folds keep all their states."""
    steps = body.steps
    extents, copies = extents_needed(steps, body.operands, extent)
    sizes = [math.prod(own) * step.dtype.itemsize for step, own in zip(steps, extents)]
    scratch = [
        rules_of(step.op).scratch(step, own, sum(sizes[i] for i in step.inputs), body.limits)
        for step, own in zip(steps, extents)
    ]
    last_use = list(range(len(steps)))
    for index, _ in body.operands:
        last_use[index] = len(steps)
    for index in reversed(range(len(steps))):
        for source in steps[index].inputs:  # a step that holds nothing is a view, which keeps its input alive
            last_use[source] = max(last_use[source], index if scratch[index][0] else last_use[index])

    released = [0.0] * (len(steps) + 1)
    live = peak = 0.0
    for index, (held, passing) in enumerate(scratch):
        live += held * copies[index]
        peak = max(peak, live + passing)
        released[last_use[index]] += held * copies[index]
        live -= released[index]
    operand_bytes = sum(sizes[index] for index, _ in body.operands)
    persistent, passing = _sink_bytes(body, extent, block, operand_bytes, small_folds)
    return math.ceil(max(peak, live + passing)) + persistent


def bytes_fetched(body: LoopBody, extent: Shape) -> int:
    """A bound on what a block reads of the stored arrays that do not lie just where the loop wants them."""
    group, total = body.group, 0.0
    for step, value, own, copies in zip(body.steps, body.values, *extents_needed(body.steps, body.operands, extent)):
        layouts = (group.layout_read(access, step.shape) for access in group.members[value])
        if isinstance(step.op, Read) and any(layout != step.op.layout for layout in layouts):
            held, passing = rules_of(step.op).scratch(step, own, 0, body.limits)
            total += held * copies + passing
    return math.ceil(total)


def _sink_bytes(body: LoopBody, extent: Shape, block: Shape, operand_bytes: int, small_folds: bool) -> tuple[int, int]:
    """What the results of a loop hold throughout a block, and what its kernels need for a subblock."""
    group, only_copies = body.group, body.only_copies and block == extent
    persistent = passing = 0
    for value, space in group.sinks.items():
        at, shape = space.at or group.identity, space.layout.shape
        own, part, shard = (at.of_extent(each, shape) for each in (block, extent, group.layout.largest_shard))
        if space.reduced and (monoid := value.monoid):
            merges = math.prod(-(-shard[axis] // part[axis]) for axis in space.reduced)
            own = without_axes(shard if small_folds else own, space.reduced)
            states = 1 if isinstance(value.op, ByGroup) else 1 + Accumulator.most_states(monoid, merges)
            persistent += math.prod(own) * monoid.state_itemsize * states
        held, meanwhile = value.rules.sink_bytes(value, own, operand_bytes, only_copies)
        persistent, passing = persistent + held, max(passing, meanwhile)
    for call, _ in body.calls:
        if isinstance(call.kernel, Fused) and not call.is_copy:
            passing = max(passing, scratch_bytes(call.kernel.program, call.map.of_extent(extent, call.shape)))
    return persistent, passing
