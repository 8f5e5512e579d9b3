"""Turns a stage with dynamic steps into the ordinary stage that one run executes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sharded.graph import primitives as p
from sharded.graph.dynamic import as_assemble, as_view
from sharded.runtime.device.context import Execution
from sharded.sharding.index_map import IndexMap
from sharded.stages.kinds import ComputeStage
from sharded.stages.lengths import lengths_in, with_lengths
from sharded.stages.loop import Argument, Loop, Read
from sharded.stages.needs import ASSEMBLING, BY_MAPS, Step, piece_map, starts_of
from sharded.stages.stage import Stage


def needs_binding(stage: Stage) -> bool:
    """For a dynamic stage. The scripts of a fused loop take starts themselves, if those decide only their own boxes."""
    if not isinstance(stage, ComputeStage) or stage.lengths or stage.loop.looks_ahead:
        return True
    steps, is_updated = stage.loop.steps, list[bool]()
    for op, inputs, *_ in steps:
        if isinstance(op, p.DynamicSlice) and not isinstance(steps[inputs[0]].op, Read | Argument):
            return True
        if isinstance(op, p.File) or (isinstance(op, p.DynamicUpdate) and is_updated[inputs[0]]):
            return True
        if isinstance(op, p.Gather):  # which reads steps at points
            return True
        is_updated.append(isinstance(op, p.DynamicUpdate) or any(is_updated[own] for own in inputs))
    return False


def bound(stage: Stage, execution: Execution) -> Stage:
    """With views and assemblies at the starts that this run has, and with its lengths."""
    if stage.lengths:
        stage = with_lengths(stage, lengths_in(stage.lengths, execution.arguments))
    loops: dict[str, Any] = {
        name: _bound_loop(own, execution) for name, own in vars(stage).items() if isinstance(own, Loop) and own.dynamic
    }
    return replace(stage, **loops) if loops else stage


def _value(step: Step, execution: Execution) -> int:
    if isinstance(step.op, Argument):
        return int(execution.arguments[step.op.number])
    assert isinstance(step.op, Read)
    return int(execution.read(step.op, step.dtype, ()))


def _bound_loop(loop: Loop, execution: Execution) -> Loop:
    steps = list(loop.steps)
    for index in loop.dynamic:
        op, inputs, _, _, shape, dtype, origin, accesses = step = steps[index]
        starts, first = [_value(steps[own], execution) for own in starts_of(step)], steps[inputs[0]].shape
        try:
            if isinstance(op, p.DynamicSlice):
                view = as_view(op, starts, shape, first)
                steps[index] = Step(view, inputs[:1], (view.map,), BY_MAPS, shape, dtype, origin, accesses)
            else:
                assert isinstance(op, p.DynamicUpdate)
                write = as_assemble(op, starts, first, shape)
                maps = piece_map(write.boxes[0]), IndexMap.identity(len(shape))
                steps[index] = Step(write, inputs[:2], maps, ASSEMBLING, shape, dtype, origin, accesses)
        except IndexError:
            execution.origin = origin
            raise
    return replace(loop, steps=tuple(steps))
