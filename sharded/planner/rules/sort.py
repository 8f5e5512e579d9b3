"""Rules for sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sharded.graph import build, results
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.kernels.monoids import without_axes
from sharded.kernels.ordering.sorting import SortFibers
from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.lowering.collectives import parts_layout
from sharded.planner.lowering.lowering import Lowering
from sharded.planner.rules.common import SHUFFLE_COPIES
from sharded.planner.rules.own_stage import OWN_STAGE, shared_fields, split_along
from sharded.planner.values import Space, Value
from sharded.sharding.box import Shape
from sharded.sharding.index_map import WHOLE, IndexMap
from sharded.stages.ir import RankedStage, SortStage
from sharded.stages.limits import Limits

SAMPLES_PER_MERGED_RUN = 4


def _by_fibers(node: Any, limits: Limits) -> list[Node] | None:
    """A kernel sorts whole fibers, if they fit and there are enough of them for the devices that share them now."""
    op, x = node.op, node.inputs[0]
    others, labels = without_axes(tuple(range(x.ndim)), (op.axis,)), tuple(range(x.ndim))
    go_round = max((x.shape[axis] for axis in others), default=1) >= math.prod(x.placement.grid)
    fiber_bytes = x.shape[op.axis] * sum(max(8, each.dtype.itemsize) for each in node.inputs)
    if 6 * fiber_bytes * len(op.gives) > limits.scratch or not (x.placement.grid[op.axis] == 1 or go_round):
        return None
    fibers = p.Blockwise(
        SortFibers(op.axis, op.gives), (labels,) * len(node.inputs), labels, frozenset([op.axis]), None, 3
    )
    return results.blockwise(fibers, node.inputs, results.types_of(node), others)


def _sort_spaces(value: Any) -> list[Space]:
    """Long runs leave less to merge. They take the memory that the data leaves free, or all if that spills anyway."""
    axis, keys, limits = value.op.axis, value.inputs[0], value.limits
    layout, row = split_along(keys, axis), sum(x.dtype.itemsize for x in value.inputs)
    given = sum(dtype.itemsize for dtype in _given_dtypes(value))
    spare = limits.room(0) - layout.shard_size * (2 * row + 2 * given)
    room = min(spare, limits.scratch) if spare > limits.scratch // 4 else limits.scratch
    longest = room // (row + _sort_bytes(value, (1,), row, False)[0])
    order = tuple(sorted(range(keys.ndim), key=lambda own: own == axis))
    elements = min(keys.shape[axis], max(1, longest))
    return [Space.over(layout, *value.inputs, along=axis, order=order, elements=elements)]


def _given_dtypes(value: Any) -> list[np.dtype]:
    return [build.INDEX if own is None else value.inputs[own].dtype for own in value.op.gives]


def _sort_bytes(value: Any, extent: Shape, operand_bytes: int, only_copies: bool) -> tuple[int, int]:
    elements = math.prod(extent)
    given = elements * sum(dtype.itemsize for dtype in _given_dtypes(value))
    order = 0 if value.op.gives == (0,) else elements * build.INDEX.itemsize
    return SHUFFLE_COPIES * (max(operand_bytes, given) + order), 0


def _runs_fields(
    lowering: Lowering, value: Any, blocking: Blocking, axis: int, gives: Sequence[int | None], merged: int
) -> dict[str, Any]:
    """Merging more runs at once needs denser samples to bound their ranges, and those must fit in memory."""
    layout, keys = blocking.group.layout, value.inputs[0]
    columns = tuple(dict.fromkeys((0, *gives)))
    merges = layout.grid[axis] * (blocking.shard[axis] // merged + 1)
    affordable = value.limits.scratch // 8 // (SAMPLES_PER_MERGED_RUN * merges * (keys.dtype.itemsize + 24))
    fan_in = max(4, layout.grid[axis], min(_count_runs(blocking, axis), affordable, merged // 512))
    dtypes = [build.INDEX if own is None else value.inputs[own].dtype for own in columns]
    return shared_fields(value, blocking) | {
        "pieces": tuple((lowering.new_array(layout, blocking.block), dtype) for dtype in dtypes),
        "axis": axis,
        "columns": columns,
        "fan_in": fan_in,
        "spacing": max(1, merged // max(SAMPLES_PER_MERGED_RUN * fan_in, min(512, affordable))),
    }


def _count_runs(blocking: Blocking, axis: int) -> int:
    return blocking.group.layout.grid[axis] * (blocking.shard[axis] // blocking.extent[axis] + 1)


def _lower_sort(lowering: Lowering, value: Any, blocking: Blocking) -> SortStage:
    """A merge makes one block of the result, or more if each run would give less than a quarter of one."""
    group, axis = blocking.group, value.op.axis
    results: list[Any] = group.results
    stored = results or [value]
    op = replace(value.op, gives=tuple(value.op.gives[x.op.index] for x in results) or value.op.gives)
    block = lowering.capped(blocking.block, max(stored, key=lambda x: x.dtype.itemsize))
    merged = min(blocking.block[axis], block[axis] * max(1, _count_runs(blocking, axis) // 4))
    return SortStage(
        results=tuple(lowering.store(x, group.layout, block) for x in stored),
        op=op,
        merged_block=(*blocking.block[:axis], merged, *blocking.block[axis + 1 :]),
        **_runs_fields(lowering, value, blocking, axis, op.gives, min(merged, blocking.extent[axis])),
    )


SORT = replace(OWN_STAGE, rewrite=_by_fibers, spaces=_sort_spaces, sink_bytes=_sort_bytes, lower=_lower_sort)


def _ranked_spaces(value: Value) -> list[Space]:
    *columns, starts = value.inputs
    space = Space.over(split_along(columns[0], 0), *columns)
    return [replace(space, operands=(*space.operands, (starts, IndexMap([WHOLE]))))]


def _ranked_bytes(value: Value, extent: Shape, operand_bytes: int, only_copies: bool) -> tuple[int, int]:
    """As for a sort of a block, with what waits for the next run."""
    return _sort_bytes(value, extent, operand_bytes, only_copies)[0] + operand_bytes, 0


def _lower_ranked(lowering: Lowering, value: Any, blocking: Blocking) -> RankedStage:
    """Four times the samples halve what passes the sieve. Every device sorts all of them."""
    layout, (length,) = blocking.group.layout, blocking.extent
    samples = int((2 * value.inputs[-1].size * layout.shard_size) ** (2 / 3))
    notes = parts_layout(layout, (0,))
    return RankedStage(
        results=(lowering.store(value, value.layout, value.layout.standard_block(length)),),
        op=value.op,
        samples=max(1, min(samples, length // 2)),
        notes=(lowering.new_array(notes, (1,)), lowering.new_array(notes, (1,))),
        **_runs_fields(lowering, value, blocking, 0, value.op.gives, length),
    )


def _costly_columns(value: Value) -> list[Value]:
    """The loop runs twice."""
    return [x for x in value.inputs[:-1] if x.has_heavy]


RANKED = replace(
    OWN_STAGE, stores_inputs=_costly_columns, spaces=_ranked_spaces, sink_bytes=_ranked_bytes, lower=_lower_ranked
)
