"""Gives a stage that was planned for bounds on some lengths the lengths of one run.

Each such bound differs from every other length in its schedule, and so names the axes that have it. Those are split
evenly, and their blocks are at most as long as was planned, so the stage needs no more scratch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np

from sharded.sharding.box import Shape
from sharded.sharding.layout import Layout, even_cuts
from sharded.stages.kinds import FoldSink, KernelCall, Route
from sharded.stages.loop import Fused, Loop, Read
from sharded.stages.needs import Step
from sharded.stages.schedule import Schedule
from sharded.stages.stage import Stage

T = TypeVar("T")
Lengths = Mapping[int, int]
"""For each bound, the length that it stands for."""


def lengths_in(bounds: Sequence[tuple[int, int]], arguments: Sequence[np.ndarray]) -> Lengths:
    return {bound: int(arguments[number]) for bound, number in bounds}


def kept_by(schedule: Schedule, arguments: Sequence[np.ndarray]) -> Mapping[int, Read]:
    """Where a run with these arguments leaves the entries that it keeps."""
    if not schedule.lengths:
        return schedule.kept
    lengths = lengths_in(schedule.lengths, arguments)
    return {entry: _read(read, lengths) for entry, read in schedule.kept.items()}


def with_lengths(x: T, lengths: Lengths) -> T:
    """For a stage, or any of its parts."""
    rule = _RULES.get(type(x)) or (_stage if isinstance(x, Stage) else None)
    return rule(x, lengths) if rule else x  # type: ignore[arg-type,return-value]


def shape_with(shape: Shape, lengths: Lengths) -> Shape:
    return tuple([lengths.get(own, own) for own in shape])


@functools.lru_cache(maxsize=256)
def _resized(layout: Layout, shape: Shape) -> Layout:
    cuts = [own if own[-1] == length else even_cuts(length, len(own) - 1) for own, length in zip(layout.cuts, shape)]
    return layout.with_cuts(cuts)


def _layout(layout: Layout, lengths: Lengths) -> Layout:
    shape = shape_with(layout.shape, lengths)
    return layout if shape == layout.shape else _resized(layout, shape)


def _block(x: Read | Loop, lengths: Lengths) -> Shape:
    return tuple([min(own, lengths.get(length, own)) for own, length in zip(x.block, x.layout.shape)])


def _read(read: Read, lengths: Lengths) -> Read:
    layout = _layout(read.layout, lengths)
    return read if layout is read.layout else _changed(read, layout=layout, block=_block(read, lengths))


def _loop(loop: Loop, lengths: Lengths) -> Loop:
    steps = _each(loop.steps, lengths)
    return _changed(loop, layout=_layout(loop.layout, lengths), block=_block(loop, lengths), steps=steps)


def _step(step: Step, lengths: Lengths) -> Step:
    return step._replace(op=with_lengths(step.op, lengths), shape=shape_with(step.shape, lengths))


def _call(call: KernelCall, lengths: Lengths) -> KernelCall:
    return KernelCall(*_each(call, lengths))._replace(shape=shape_with(call.shape, lengths))


def _each(items: tuple, lengths: Lengths) -> tuple:
    return tuple([with_lengths(item, lengths) for item in items])


def _stage(stage: Stage, lengths: Lengths) -> Stage:
    return _changed(stage, **{name: with_lengths(getattr(stage, name), lengths) for name in _names(type(stage))})  # type: ignore[arg-type]


@functools.cache
def _names(kind: type) -> list[str]:
    return [field.name for field in fields(kind)]


def _changed(x: T, **changes: Any) -> T:
    """As `dataclasses.replace`, which takes several times as long."""
    new = object.__new__(type(x))
    vars(new).update({name: getattr(x, name) for name in _names(type(x))}, **changes)  # type: ignore[arg-type]
    return new


_RULES: dict[type, Callable[[Any, Lengths], Any]] = {
    tuple: _each,
    Layout: _layout,
    Read: _read,
    Loop: _loop,
    Step: _step,
    Fused: lambda op, lengths: _changed(op, space=shape_with(op.space, lengths)),
    KernelCall: _call,
    FoldSink: lambda sink, lengths: sink._replace(targets=_each(sink.targets, lengths)),
    Route: lambda route, lengths: route._replace(pieces=_each(route.pieces, lengths)),
}
