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
from sharded.kernels.dtypes import kind_of
from sharded.kernels.monoids import without_axes
from sharded.kernels.ordering import sieve
from sharded.kernels.ordering.sorting import SortFibers
from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.lowering.collectives import parts_layout
from sharded.planner.lowering.lowering import Lowering
from sharded.planner.rules.common import SHUFFLE_COPIES
from sharded.planner.rules.fewer_devices import cheapest_count, on_devices
from sharded.planner.rules.own_stage import OWN_STAGE, shared_fields, split_along
from sharded.planner.values import Space, Value
from sharded.sharding.box import Shape, fit_block
from sharded.sharding.index_map import WHOLE, IndexMap
from sharded.sharding.placement import default_placement
from sharded.stages.cost import Work
from sharded.stages.hops import is_crowded
from sharded.stages.kinds import RankedStage, SortStage
from sharded.stages.limits import Limits

SAMPLES_PER_MERGED_RUN = 4


def _keeps_fibers(node: Any, limits: Limits) -> bool:
    """A kernel sorts whole fibers, if they fit and there are enough of them for the devices that share them now."""
    op, x = node.op, node.inputs[0]
    go_round = max(without_axes(x.shape, (op.axis,)), default=1) >= math.prod(x.placement.grid)
    fiber_bytes = x.shape[op.axis] * sum(max(8, each.dtype.itemsize) for each in node.inputs)
    return (3 + SortFibers(op.axis, op.gives).workspace) * fiber_bytes * len(op.gives) <= limits.scratch and (
        x.placement.grid[op.axis] == 1 or go_round
    )


def _fiber_kernel(node: Any, ranks: range | None = None) -> p.Blockwise:
    op, labels = node.op, tuple(range(node.inputs[0].ndim))
    output = tuple("rank" if ranks and axis == op.axis else axis for axis in labels)
    kernel, whole = SortFibers(op.axis, op.gives, ranks), frozenset([op.axis, output[op.axis]])
    return p.Blockwise(kernel, (labels,) * len(node.inputs), output, whole, None, kernel.workspace)


def _by_fibers(node: Any, limits: Limits) -> list[Node] | None:
    if not _keeps_fibers(node, limits):
        return None
    others = without_axes(tuple(range(node.inputs[0].ndim)), (node.op.axis,))
    return results.blockwise(_fiber_kernel(node), node.inputs, results.types_of(node), others)


def _on_fewer_devices(node: Any, limits: Limits) -> list[Node] | None:
    """Each device's part of the result takes a piece of each column from every other."""
    op, keys, tuning = node.op, node.inputs[0], limits.tuning
    fibers, columns = keys.size // keys.shape[op.axis], len({0, *op.gives})
    work = Work(keys.size * (tuning.opaque_cost + tuning.sort_cost * math.log2(keys.shape[op.axis])))

    def work_on(count: int) -> Work:
        return work.times(1 / count)._replace(messages=(count - 1) * fibers * columns)

    fewer = cheapest_count(node, limits, work_on) if keys.placement.is_split else None
    if fewer is None or limits.cost(fewer[1]) >= limits.cost(work_on(keys.placement.mesh.size)):
        return None
    return on_devices(node, fewer[0], [op.axis] * len(node.inputs), op.axis)


def ranks_of(sort: Any, ranks: range, uses: int, limits: Limits) -> Node | None:
    """Part of a sort with one result, if this many such parts cost less than the whole."""
    op, keys, length = sort.op, sort.inputs[0], sort.shape[sort.op.axis]
    halvings, sorts = limits.tuning.selecting_halvings, limits.tuning.sorts_of_a_part
    if uses * (halvings / math.log2(1 + length) + sorts * len(ranks) / length) >= 1:
        return None
    is_long = keys.placement.is_split or keys.nbytes > limits.block_bytes
    if keys.ndim == 1 and is_long and kind_of(keys.dtype) in sieve.KINDS:
        mesh, committed = sort.placement.mesh, sort.placement.committed
        start = build.full(ranks.start, (1,), build.INDEX, sort.placement.with_axes([()]))
        placement = default_placement(mesh, (len(ranks),), sort.dtype.itemsize, committed)
        return Node(p.Ranked(op.gives, len(ranks)), (*sort.inputs, start), (len(ranks),), sort.dtype, placement)
    if _keeps_fibers(sort, limits):
        return build.blockwise(_fiber_kernel(sort, ranks), sort.inputs, sort.dtype, {"rank": len(ranks)})
    return None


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


SORT = replace(
    OWN_STAGE,
    rewrite=lambda node, limits: _by_fibers(node, limits) or _on_fewer_devices(node, limits),
    spaces=_sort_spaces,
    sink_bytes=_sort_bytes,
    lower=_lower_sort,
)


def _ranked_spaces(value: Value) -> list[Space]:
    """A block of a flattened array is one of the array itself, so that neither pass has to copy it."""
    *columns, starts = value.inputs
    source = columns[0].inputs[0] if isinstance(columns[0].op, p.Reshape) else columns[0]
    elements = math.prod(fit_block(source.shape, value.limits.elements(source.dtype.itemsize), source.grain))
    space = Space.over(split_along(columns[0], 0), *columns, elements=elements)
    return [replace(space, operands=(*space.operands, (starts, IndexMap([WHOLE]))))]


def _ranked_bytes(value: Value, extent: Shape, operand_bytes: int, only_copies: bool) -> tuple[int, int]:
    """As for a sort of a block, with what waits for the next run."""
    return _sort_bytes(value, extent, operand_bytes, only_copies)[0] + operand_bytes, 0


def _lower_ranked(lowering: Lowering, value: Any, blocking: Blocking) -> RankedStage:
    layout, (length,) = blocking.group.layout, blocking.extent
    notes = parts_layout(layout, (0,))
    # Each device with a part of the result reads from all, so among many only one replica does.
    target = value.layout.without_replicas() if is_crowded(value.limits, len(value.layout.owners[0])) else value.layout
    return RankedStage(
        results=(lowering.store(value, target, target.standard_block(length)),),
        op=value.op,
        samples=sieve.sample_size(value.inputs[-1].size, layout.shard_size, length),
        notes=(lowering.new_array(notes, (1,)), lowering.new_array(notes, (1,))),
        **_runs_fields(lowering, value, blocking, 0, value.op.gives, length),
    )


def _costly_columns(value: Value) -> list[Value]:
    """The loop runs twice."""
    return [x for x in value.inputs[:-1] if x.has_heavy]


RANKED = replace(
    OWN_STAGE, stores_inputs=_costly_columns, spaces=_ranked_spaces, sink_bytes=_ranked_bytes, lower=_lower_ranked
)
