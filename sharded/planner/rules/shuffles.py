"""Rules for the primitives whose data decides where it goes: select and scatter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.kernels.dtypes import kind_of
from sharded.kernels.elementwise import WHERE, ufunc_kernel
from sharded.kernels.indexing import CombineRows
from sharded.kernels.monoids import KernelTotals
from sharded.kernels.points import combining_dtype
from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.lowering.levels import team_size
from sharded.planner.lowering.lowering import Lowering
from sharded.planner.rules.common import SHUFFLE_COPIES
from sharded.planner.rules.fewer_devices import cheapest_count, on_devices
from sharded.planner.rules.local_indexing import updated_in_fibers
from sharded.planner.rules.own_stage import OWN_STAGE, shared_fields, split_along
from sharded.planner.rules.routing import Records, in_any_order, new_route, senders_for, with_tables
from sharded.planner.values import Space, Value
from sharded.sharding.box import Shape, fit_block
from sharded.sharding.placement import layout_of
from sharded.stages.cost import Work
from sharded.stages.kinds import ScatterStage, SelectStage
from sharded.stages.limits import Limits
from sharded.stages.routes import are_tables_cheaper, scattering


def _shuffled_bytes(value: Value, extent: Shape, operand_bytes: int, only_copies: bool) -> tuple[int, int]:
    elements = math.prod(extent)
    return SHUFFLE_COPIES * (max(operand_bytes, elements * value.dtype.itemsize) + elements * build.INDEX.itemsize), 0


def _lower_select(lowering: Lowering, value: Value, blocking: Blocking) -> SelectStage:
    pieces = lowering.new_array(blocking.group.layout, blocking.block), value.dtype
    elements = min(value.limits.elements(value.dtype.itemsize), math.prod(blocking.extent))
    result = lowering.store(value, value.layout, value.layout.standard_block(elements))
    return SelectStage(results=(result,), pieces=(pieces,), **shared_fields(value, blocking))


def _whole_rows(operands: Sequence[Value], elements: int) -> int:
    """The elements for a block of the first operand. If one was flattened, its own blocks then need no copy."""
    source = next((x.inputs[0] for x in operands if isinstance(x.op, p.Reshape) and x.size == operands[0].size), None)
    return elements if source is None else math.prod(fit_block(source.shape, elements))


def _select_spaces(value: Value) -> list[Space]:
    elements = _whole_rows(value.inputs, value.limits.elements(value.dtype.itemsize))
    layout = split_along(value.inputs[0], 0)
    return [Space.over(layout, *value.inputs, order=tuple(range(value.ndim)), elements=elements)]


SELECT = replace(
    OWN_STAGE,
    spaces=_select_spaces,
    sink_bytes=_shuffled_bytes,
    lower=_lower_select,
)


def _by_tables(node: Any, limits: Limits) -> list[Node] | None:
    """For many updates to a small base, in any order: each block fills a table of its own, and the tables merge."""
    combine, (base, updates, *indices) = node.op.combine, node.inputs
    if combine is None and base.ndim == len(indices) and isinstance(updates.op, p.View) and not updates.op.map.axes:
        # One value goes to every place, so it is enough to mark those.
        ones = build.full(1, updates.shape, np.dtype(np.uint8), updates.placement)
        if (marks := _table(np.maximum, base, ones, indices, limits)) is None:
            return None
        value = build.view(updates, [(None, 0, 0)], ())
        return [build.elementwise(WHERE, [build.cast(marks, np.dtype(bool)), value, base], base.dtype)]
    if (
        kind_of(base.dtype) not in "iuf"
        or combine not in (np.add, np.minimum, np.maximum)
        or updates.dtype != base.dtype
    ):
        return None
    table = _table(combine, base, updates, indices, limits)
    return None if table is None else [build.elementwise(ufunc_kernel(combine), [base, table], base.dtype)]


def _table(combine: np.ufunc, base: Node, updates: Node, indices: Sequence[Node], limits: Limits) -> Node | None:
    """All the updates combined, in the shape of the base, unless routing them is cheaper."""
    (flat, *others), dtype, count = indices, updates.dtype, math.prod(base.shape[: len(indices)])
    senders = max(x.placement.grid[0] for x in (updates, *indices))
    cells = math.prod(base.placement.grid[: len(indices)])
    if not are_tables_cheaper(limits, flat.size, count, updates.nbytes // flat.size, senders, cells):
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
        combine=KernelTotals(combine, dtype),
        cost=limits.tuning.opaque_cost,
        workspace=(2 * combining_dtype(combine, dtype).itemsize + build.INDEX.itemsize) // dtype.itemsize - 1,
    )
    return build.reshape(build.blockwise(op, [updates, flat], dtype, {"row": count}), base.shape)


def _on_fewer_devices(node: Any, limits: Limits) -> list[Node] | None:
    (base, updates, *indices), count = node.inputs, node.inputs[1].shape[0]
    rows, cells = math.prod(base.shape[: len(indices)]), math.prod(node.placement.grid[: len(indices)])

    def work_on(devices: int) -> Work:
        return scattering(limits, count, rows, updates.nbytes // count, devices, devices)

    if (fewer := cheapest_count(node, limits, work_on)) is None or limits.cost(fewer[1]) >= limits.cost(work_on(cells)):
        return None
    return on_devices(node, fewer[0], [0] * len(node.inputs), 0)


def _into_split_base(node: Any, limits: Limits) -> list[Node] | None:
    """Every replica of a base would be sent all the updates. It may be cheaper for each to take and share some."""
    (base, updates, *indices), own = node.inputs, node.placement
    used = {name for names in own.axes for name in names}
    names = tuple(name for name in updates.placement.axes[0] if name not in used)
    if not names or updates.placement.mesh != own.mesh:
        return None
    split = own.with_axes([own.axes[0] + names, *own.axes[1:]])
    sent, replicas = updates.nbytes / math.prod(own.grid), split.grid[0] // own.grid[0]
    to_all = Work(moved_bytes=sent * team_size(layout_of(own, node.shape), limits))  # a host's replicas share its link
    sharing = Work(moved_bytes=sent / replicas + node.shard_bytes, messages=replicas - 1, blocks=2)
    if limits.cost(to_all) <= limits.cost(sharing.plus(limits.storing(node.shard_bytes))):
        return None
    return [build.scatter(node.op.combine, build.pin(base, split), updates, indices)]


def _into_wider_base(node: Any) -> list[Node] | None:
    """For a base too coarse to collect updates in. They still travel in their own dtype."""
    combine, (base, updates, *indices) = node.op.combine, node.inputs
    if (wide := combining_dtype(combine, base.dtype)) == base.dtype or indices[0].size == 1:
        return None
    return [build.cast(build.scatter(combine, build.cast(base, wide), updates, indices), base.dtype)]


def _scatter_spaces(value: Value) -> list[Space]:
    """Over the updates, and then over the base."""
    (base, updates, *_), sent = value.inputs, value.inputs[1:]
    is_shared = any(x.placement.is_split for x in sent)
    layout = senders_for(value.layout, len(value.inputs) - 2, updates.shape[0], is_shared)
    elements = value.limits.elements(max(value.dtype.itemsize, updates.dtype.itemsize))
    return [
        Space.over(layout, *sent, order=tuple(range(updates.ndim)), elements=_whole_rows(sent, elements)),
        Space.over(value.layout, base, order=tuple(range(base.ndim)), elements=elements, is_edit=True),
    ]


def _updates(value: Value) -> Records:
    updates = value.inputs[1]
    return Records(value, len(value.inputs) - 2, updates.ndim - 1, updates.dtype.itemsize)


def _lower_scatter(lowering: Lowering, value: Any, blocking: Blocking) -> ScatterStage:
    assert blocking.group.prelude is not None
    updates, (_, rows, *indices) = lowering.blocking(blocking.group.prelude), value.inputs
    batch, scratch = _updates(value).batch([blocking], rows.shape[0])
    scratch = max(scratch, updates.scratch)
    columns = [x.dtype for x in (*indices, rows)]
    routes = (new_route(lowering, updates.group.layout, columns, blocking.group.layout, blocking.block, batch),)
    shared: dict[str, Any] = shared_fields(value, updates) | {"scratch": with_tables(scratch, routes, lowering)}
    return ScatterStage(
        results=(lowering.store(value, blocking.group.layout, blocking.block),),
        routes=routes,
        op=value.op,
        base=in_any_order(blocking),
        **shared,
    )


SCATTER = replace(
    OWN_STAGE,
    rewrite=lambda node, limits: (
        updated_in_fibers(node, limits)
        or _by_tables(node, limits)
        or _on_fewer_devices(node, limits)
        or _into_split_base(node, limits)
        or _into_wider_base(node)
    ),
    spaces=_scatter_spaces,
    sink_bytes=lambda value, extent, *_: _updates(value).sink_bytes(extent),
    lower=_lower_scatter,
)
