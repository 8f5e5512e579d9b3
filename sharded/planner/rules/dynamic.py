"""Rules for slices and updates whose starts only a run knows. They are planned as views and assemblies at any start."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sharded.planner.rules.common import STEP, always
from sharded.planner.rules.movement import ASSEMBLE, VIEW
from sharded.planner.values import Value
from sharded.sharding.box import Shape
from sharded.sharding.index_map import Index, IndexMap, irregular, unknown_start
from sharded.stages.loop import Argument, Read
from sharded.stages.needs import SliceNeeds, UpdateNeeds


def _starts(value: Any) -> list[Value]:
    return value.inputs[len(value.inputs) - len(value.op.axes) :]


def _moving_map(value: Any, part: Shape, whole: Shape) -> list[Index]:
    """Starts are clamped, so two are the same only if their lengths are too."""
    indices = list(value.op.map)
    for axis, x in zip(value.op.axes, _starts(value)):
        own, _, step, *_ = indices[axis]
        length = 1 if own is None else part[own]
        name = getattr(x, "index", None)  # a rewrite asks about nodes, and only which axes they follow
        indices[axis] = Index(own, unknown_start((name, length, step * (length > 1), whole[axis])), step)
    return indices


def _slice_maps(value: Any) -> list[IndexMap]:
    """An axis of length 1 is a constant index, or a loop that takes all of it would seem to take all of the input."""
    indices = _moving_map(value, value.shape, value.inputs[0].shape)
    own = [
        Index(None, index.start, 0) if index.axis is not None and value.shape[index.axis] == 1 else index
        for index in indices
    ]
    return [IndexMap(own), *[IndexMap()] * len(value.op.axes)]


def _update_maps(value: Any) -> list[IndexMap]:
    piece = [
        Index(axis, -own.start) if own.step == 1 else irregular((axis,), own, along=axis)
        for axis, own in enumerate(_moving_map(value, value.inputs[0].shape, value.shape))
    ]
    return [IndexMap(piece), IndexMap.identity(value.ndim), *[IndexMap()] * len(value.op.axes)]


def _stored_starts(value: Value) -> list[Value]:
    """A device reads them before it begins the loop."""
    pending = [x for x in _starts(value) if not isinstance(x.op, Read | Argument)]
    for x in pending:
        x.is_start = True
    return pending


DYNAMIC_SLICE = replace(VIEW, maps=_slice_maps, locate=STEP.locate, stores_inputs=_stored_starts, needs=SliceNeeds())
DYNAMIC_UPDATE = replace(
    ASSEMBLE,
    rewrite=always(None),
    maps=_update_maps,
    stores_inputs=_stored_starts,
    needs=UpdateNeeds(),
    cuts=always(()),
    is_read_badly=None,
    names=always(["update"]),
)
