"""Rules for the primitives that have stages of their own: those that run along an axis or that the data steers."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from sharded.graph import build, results
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.kernels.elementwise import ufunc_kernel
from sharded.kernels.indexing import CombineRows
from sharded.kernels.magnitudes import BoundedTotal, scan_monoid
from sharded.kernels.monoids import UfuncMonoid, without_axes
from sharded.kernels.sorting import SortFibers
from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.lowering.collectives import parts_layout
from sharded.planner.lowering.lowering import Lowering
from sharded.planner.rules.common import SHUFFLE_COPIES, STEP, always, stored_block_bytes
from sharded.planner.values import PartialReduce, Space, Value
from sharded.sharding.box import Shape
from sharded.sharding.layout import Layout, spread
from sharded.stages.ir import ScanStage, ScatterStage, SelectStage, SortStage
from sharded.stages.limits import Limits

SAMPLES_PER_MERGED_RUN = 4
_TOTALS_COPIES = 4
_OWN_STAGE = replace(STEP, fills=always(False), must_store=always(True), cost=always(1), shares_loops=False)


def _shared_fields(value: Value, blocking: Blocking) -> dict[str, Any]:
    return {"loop": blocking.loop(), "scratch": blocking.scratch, "origin": value.origin}


def _shuffled_bytes(value: Value, extent: Shape, operand_bytes: int, only_copies: bool) -> tuple[int, int]:
    elements = math.prod(extent)
    return SHUFFLE_COPIES * (max(operand_bytes, elements * value.dtype.itemsize) + elements * build.INDEX.itemsize), 0


def _along(x: Value, axis: int) -> Layout:
    """Split along one axis alone and without replicas, unless the array is replicated throughout."""
    return spread(x.shape, x.layout.devices, [axis]) if x.placement.is_split else x.layout


def _with_totals(node: Any, limits: Limits) -> list[Node] | None:
    """Where its axis is split, an associative scan takes the totals of the parts as a second input."""
    op, (x, *totals) = node.op, node.inputs
    if totals or not op.associative or node.placement.grid[op.axis] == 1:
        return None
    reduce = PartialReduce(scan_monoid(op.ufunc, x.dtype), (op.axis,))
    placement = node.placement.with_axes(without_axes(node.placement.axes, reduce.axes))
    return results.again(node, [x, Node(reduce, (x,), without_axes(x.shape, reduce.axes), x.dtype, placement)])


def _scan_spaces(value: Any) -> list[Space]:
    return [Space.over(value.layout, value.inputs[0], along=value.op.axis)]


def _scan_bytes(value: Any, extent: Shape, operand_bytes: int, only_copies: bool) -> tuple[int, int]:
    """Beside the block: the carry, and where the axis is split, the totals that it is worked out from."""
    held, passing = stored_block_bytes(value, extent, operand_bytes, only_copies)
    per_carry = 2 * value.dtype.itemsize + sum(_TOTALS_COPIES * x.monoid.state_itemsize for x in value.inputs[1:])
    return held + per_carry * math.prod(without_axes(extent, (value.op.axis,))), passing


def _lower_scan(lowering: Lowering, value: Any, blocking: Blocking) -> ScanStage:
    op, layout, totals, relay = value.op, blocking.group.layout, value.inputs[1:], None
    result = lowering.store(value, layout, blocking.block)
    if layout.grid[op.axis] > 1 and (not totals or isinstance(totals[0].monoid, BoundedTotal)):
        relay = lowering.new_array(parts_layout(layout, (op.axis,)), (1, *without_axes(blocking.block, (op.axis,))))
    state = lowering.states[totals[0]] if totals else ()
    return ScanStage(results=(result,), op=op, totals=state, relay=relay, **_shared_fields(value, blocking))


SCAN = replace(_OWN_STAGE, rewrite=_with_totals, spaces=_scan_spaces, sink_bytes=_scan_bytes, lower=_lower_scan)


def _lower_select(lowering: Lowering, value: Value, blocking: Blocking) -> SelectStage:
    pieces = lowering.new_array(blocking.group.layout, blocking.block), value.dtype
    elements = min(value.limits.elements(value.dtype.itemsize), math.prod(blocking.extent))
    result = lowering.store(value, value.layout, value.layout.standard_block(elements))
    return SelectStage(results=(result,), pieces=(pieces,), **_shared_fields(value, blocking))


SELECT = replace(
    _OWN_STAGE,
    spaces=lambda value: [Space.over(_along(value.inputs[0], 0), *value.inputs, order=tuple(range(value.ndim)))],
    sink_bytes=_shuffled_bytes,
    lower=_lower_select,
)


def _by_tables(node: Any, limits: Limits) -> list[Node] | None:
    """For many updates to a small base, in any order: each block fills a table of its own, and the tables merge."""
    combine, (base, updates, flat, *others) = node.op.combine, node.inputs
    count = math.prod(base.shape[: 1 + len(others)])
    is_unordered = base.dtype.kind in "iuf" and combine in (np.add, np.minimum, np.maximum)
    is_crowded = updates.shape[0] >= limits.tuning.updates_per_row * count and 4 * base.nbytes <= limits.block_bytes
    if not (is_unordered and is_crowded and updates.dtype == base.dtype):
        return None
    for index, length in zip(others, base.shape[1:]):
        factors = [flat, build.scalar(length, build.INDEX, flat.placement.fleet)]
        flat = build.elementwise(ufunc_kernel(np.multiply), factors, build.INDEX)
        flat = build.elementwise(ufunc_kernel(np.add), [flat, index], build.INDEX)
    rest = tuple(range(1, updates.ndim))
    op = p.Blockwise(
        CombineRows(combine, count),
        inputs=(("point", *rest), ("point",)),
        output=("row", *rest),
        whole=frozenset(["row"]),
        combine=UfuncMonoid(combine, base.dtype),
        workspace=1 + build.INDEX.itemsize // base.dtype.itemsize,
    )
    table = build.reshape(build.blockwise(op, [updates, flat], base.dtype, {"row": count}), base.shape)
    return [build.elementwise(ufunc_kernel(combine), [base, table], base.dtype)]


def _scatter_spaces(value: Value) -> list[Space]:
    """Over the updates, and then over the base."""
    base, updates, *_ = value.inputs
    layout = Layout([(0, length) for length in updates.shape], [value.layout.devices])
    if any(x.placement.is_split for x in (value, *value.inputs[1:])):
        layout = spread(updates.shape, value.layout.devices, [0])
    return [
        Space.over(layout, *value.inputs[1:], order=tuple(range(updates.ndim))),
        Space.over(value.layout, base, order=tuple(range(base.ndim)), is_edit=True),
    ]


def _lower_scatter(lowering: Lowering, value: Any, blocking: Blocking) -> ScatterStage:
    assert blocking.group.prelude is not None
    updates = lowering.blocking(blocking.group.prelude)
    layout = updates.group.layout
    positions = lowering.new_array(layout.select_axes([0], layout.shape[:1]), updates.block[:1])
    shared: dict[str, Any] = _shared_fields(value, updates) | {"scratch": max(blocking.scratch, updates.scratch)}
    return ScatterStage(
        results=(lowering.store(value, blocking.group.layout, blocking.block),),
        pieces=((lowering.new_array(layout, updates.block), value.inputs[1].dtype), (positions, build.INDEX)),
        op=value.op,
        base=blocking.loop(),
        **shared,
    )


SCATTER = replace(
    _OWN_STAGE, rewrite=_by_tables, spaces=_scatter_spaces, sink_bytes=_shuffled_bytes, lower=_lower_scatter
)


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
    longest = max(limits.tuning.sorted_run_blocks * limits.elements(itemsize), limits.tuning.smallest_subblock)
    order = tuple(sorted(range(keys.ndim), key=lambda own: own == axis))
    elements = min(keys.shape[axis], longest)  # long runs leave less to merge
    return [Space.over(_along(keys, axis), *value.inputs, along=axis, order=order, elements=elements)]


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
        **_shared_fields(value, blocking),
    )


SORT = replace(_OWN_STAGE, rewrite=_by_fibers, spaces=_sort_spaces, sink_bytes=_sort_bytes, lower=_lower_sort)
