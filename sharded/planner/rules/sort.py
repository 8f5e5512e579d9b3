"""Rules for sorting."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from sharded.graph import build, results
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.kernels.monoids import without_axes
from sharded.kernels.ordering.sorting import SortFibers
from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.lowering.lowering import Lowering
from sharded.planner.rules.common import SHUFFLE_COPIES
from sharded.planner.rules.own_stage import OWN_STAGE, shared_fields, split_along
from sharded.planner.values import Space
from sharded.sharding.box import Shape
from sharded.stages.ir import SortStage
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
    axis, keys, limits = value.op.axis, value.inputs[0], value.limits
    itemsize = max(dtype.itemsize for dtype in _given_dtypes(value))
    longest = max(limits.tuning.sorted_run_blocks * limits.elements(itemsize), limits.tuning.shortest_sorted_run)
    order = tuple(sorted(range(keys.ndim), key=lambda own: own == axis))
    elements = min(keys.shape[axis], longest)  # long runs leave less to merge
    return [Space.over(split_along(keys, axis), *value.inputs, along=axis, order=order, elements=elements)]


def _given_dtypes(value: Any) -> list[np.dtype]:
    return [build.INDEX if own is None else value.inputs[own].dtype for own in value.op.gives]


def _sort_bytes(value: Any, extent: Shape, operand_bytes: int, only_copies: bool) -> tuple[int, int]:
    elements = math.prod(extent)
    given = elements * sum(dtype.itemsize for dtype in _given_dtypes(value))
    order = 0 if value.op.gives == (0,) else elements * build.INDEX.itemsize
    return SHUFFLE_COPIES * (max(operand_bytes, given) + order), 0


def _lower_sort(lowering: Lowering, value: Any, blocking: Blocking) -> SortStage:
    """Merging more runs at once needs denser samples to bound their ranges, and those must fit in memory."""
    group, block, axis, keys = blocking.group, blocking.block, value.op.axis, value.inputs[0]
    results: list[Any] = group.results
    stored = results or [value]
    op = replace(value.op, gives=tuple(value.op.gives[x.op.index] for x in results) or value.op.gives)
    dtypes = dict(zip((0, *op.gives), (keys.dtype, *(x.dtype for x in stored))))
    length, parts = blocking.extent[axis], group.layout.grid[axis]
    runs = parts * (blocking.shard[axis] // length + 1)
    affordable = value.limits.scratch // 8 // (SAMPLES_PER_MERGED_RUN * runs * (keys.dtype.itemsize + 24))
    fan_in = max(4, parts, min(runs, affordable, length // 512))
    return SortStage(
        pieces=tuple((lowering.new_array(group.layout, block), dtype) for dtype in dtypes.values()),
        results=tuple(lowering.store(x, group.layout, lowering.capped(block, x)) for x in stored),
        op=op,
        fan_in=fan_in,
        spacing=max(1, length // max(SAMPLES_PER_MERGED_RUN * fan_in, min(512, affordable))),
        **shared_fields(value, blocking),
    )


SORT = replace(OWN_STAGE, rewrite=_by_fibers, spaces=_sort_spaces, sink_bytes=_sort_bytes, lower=_lower_sort)
