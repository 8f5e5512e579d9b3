"""Rules for the primitives that only move elements, and within a loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sharded.planner.blocking.materialize import is_scattered, is_slivered
from sharded.planner.fusion.analysis import inherited_locality
from sharded.planner.fusion.iteration_space import own_space
from sharded.planner.rules.common import STEP, always, box_bytes, own_name, size_ratio
from sharded.planner.rules.joined_files import as_one_file
from sharded.planner.values import Locality, Space, Value
from sharded.sharding.box import Shape
from sharded.sharding.index_map import WHOLE, Index, IndexMap, irregular
from sharded.sharding.layout import Layout, spread
from sharded.sharding.reshape import axis_groups, count_runs
from sharded.stages.cost import Work
from sharded.stages.needs import ASSEMBLING, ReshapeNeeds, Step, piece_map

_ALIAS = replace(STEP, scratch=always((0, 0)), share_used=size_ratio, work=always(Work()))


def _edit_of(value: Value) -> list[Space]:
    return [replace(own_space(value), is_edit=True)]


def _locate_view(value: Value) -> Locality:
    """A slice of held shards is cut where they are."""
    locality, (x,) = inherited_locality(value), value.inputs
    if not locality.on_devices or not x.placement.is_split:
        return locality
    return locality._replace(home=_slice_of((None if x.stored else x.home) or x.layout, value.maps[0], value.shape))


@functools.lru_cache(maxsize=512)
def _slice_of(source: Layout, index_map: IndexMap, shape: Shape) -> Layout | None:
    axes: list[int | None] = [None] * len(shape)
    cuts: list[tuple[int, ...]] = [(0, length) for length in shape]
    for own, (axis, start, step, *_) in enumerate(index_map):
        if source.grid[own] > 1:
            if axis is None or step < 0:
                return None
            axes[axis] = own
            cuts[axis] = tuple(min(max(0, -((start - cut) // step)), shape[axis]) for cut in source.cuts[own])
    return source.select_axes(axes, shape).with_cuts(cuts)


def _given_map(value: Any) -> list[IndexMap]:
    return [value.op.map]


def _made_first(value: Any) -> list[Value]:
    return [x for x in value.inputs if value.op.is_late and not x.stored and (x.has_heavy or x.reads_file)]


VIEW = replace(_ALIAS, maps=_given_map, locate=_locate_view, is_view=always(True))
RESULT = replace(_ALIAS, maps=_given_map, share_used=always(math.inf))
PIN = replace(
    _ALIAS,
    maps=lambda value: [IndexMap.identity(value.ndim)],
    must_store=lambda value: value.on_devices and value.layout != value.inputs[0].layout,
    stores_inputs=_made_first,
    spaces=_edit_of,
)


def _assemble_maps(value: Any) -> list[IndexMap]:
    pieces = list(map(piece_map, value.op.boxes))
    return pieces + [IndexMap.identity(value.ndim)] * (len(value.inputs) - len(pieces))


def _assemble_cuts(step: Any) -> list[tuple[int, tuple[int, ...]]]:
    """Only between rows: a seam between columns would make every subblock strided."""
    if len(step.op.boxes) != 2 or step.op.axis:
        return []
    rows, *others = step.shape
    return [(rows, (0, step.op.boxes[1][0].start, rows)), *((length, (0, length)) for length in others)]


ASSEMBLE = replace(
    STEP,
    rewrite=as_one_file,
    maps=_assemble_maps,
    cost=always(1),
    spaces=_edit_of,
    needs=ASSEMBLING,
    cuts=_assemble_cuts,
    share_used=always(1),
    is_read_badly=is_slivered,
    names=own_name,
)


def _reshape_maps(value: Value) -> list[IndexMap]:
    indices = [WHOLE] * value.inputs[0].ndim
    for ins, outs in axis_groups(value.inputs[0].shape, value.shape):
        for axis in ins:
            indices[axis] = Index(outs[0]) if len(ins) == len(outs) == 1 else irregular(outs, outs)
    return [IndexMap(indices)]


def _reshape_spaces(value: Value) -> list[Space]:
    """In row-major order, and on a layout whose shards are few intervals of it."""
    groups = [outs for _, outs in axis_groups(value.inputs[0].shape, value.shape)]
    shard, space = value.layout.largest_shard, replace(own_space(value), order=tuple(range(value.ndim)))
    runs = math.prod(count_runs(*zip(*((shard[a], value.shape[a]) for a in outs))) for outs in groups)
    if runs <= value.limits.tuning.most_intervals:
        return [space]
    return [replace(space, layout=spread(value.shape, value.layout.devices, [outs[0] for outs in groups]))]


def _reshape_work(step: Step, steps: Sequence[Step], extent: Shape, *_: Any) -> Work:
    """Each run is up to three boxes of the input, which are evaluated one by one."""
    groups = [outs for ins, outs in axis_groups(steps[step.inputs[0]].shape, step.shape) if len(ins) + len(outs) > 2]
    runs = math.prod(count_runs(*zip(*((extent[a], step.shape[a]) for a in outs))) for outs in groups)
    return Work() if runs == 1 else Work(memory_bytes=box_bytes(step, extent), pieces=3 * runs)


RESHAPE = replace(
    STEP,
    maps=_reshape_maps,
    spaces=_reshape_spaces,
    shares_loops=False,
    needs=ReshapeNeeds(),
    share_used=size_ratio,
    is_read_badly=is_scattered,
    work=_reshape_work,
    names=own_name,
)
