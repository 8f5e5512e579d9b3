"""Rules for the primitives whose data decides where it goes: select and scatter."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.kernels.elementwise import ufunc_kernel
from sharded.kernels.indexing import CombineRows
from sharded.kernels.monoids import UfuncMonoid
from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.lowering.lowering import Lowering
from sharded.planner.rules.common import SHUFFLE_COPIES
from sharded.planner.rules.own_stage import OWN_STAGE, shared_fields, split_along
from sharded.planner.rules.routing import Records, in_any_order, new_route, senders_for, with_tables
from sharded.planner.values import Space, Value
from sharded.sharding.box import Shape
from sharded.stages.ir import ScatterStage, SelectStage
from sharded.stages.limits import Limits
from sharded.stages.routes import are_tables_cheaper


def _shuffled_bytes(value: Value, extent: Shape, operand_bytes: int, only_copies: bool) -> tuple[int, int]:
    elements = math.prod(extent)
    return SHUFFLE_COPIES * (max(operand_bytes, elements * value.dtype.itemsize) + elements * build.INDEX.itemsize), 0


def _lower_select(lowering: Lowering, value: Value, blocking: Blocking) -> SelectStage:
    pieces = lowering.new_array(blocking.group.layout, blocking.block), value.dtype
    elements = min(value.limits.elements(value.dtype.itemsize), math.prod(blocking.extent))
    result = lowering.store(value, value.layout, value.layout.standard_block(elements))
    return SelectStage(results=(result,), pieces=(pieces,), **shared_fields(value, blocking))


SELECT = replace(
    OWN_STAGE,
    spaces=lambda value: [Space.over(split_along(value.inputs[0], 0), *value.inputs, order=tuple(range(value.ndim)))],
    sink_bytes=_shuffled_bytes,
    lower=_lower_select,
)


def _by_tables(node: Any, limits: Limits) -> list[Node] | None:
    """For many updates to a small base, in any order: each block fills a table of its own, and the tables merge."""
    combine, (base, updates, flat, *others) = node.op.combine, node.inputs
    count = math.prod(base.shape[: 1 + len(others)])
    is_unordered = base.dtype.kind in "iuf" and combine in (np.add, np.minimum, np.maximum)
    if not (is_unordered and updates.dtype == base.dtype):
        return None
    senders = math.prod(max((x.placement.grid for x in node.inputs[1:]), key=math.prod)[:1])
    cells = math.prod(base.placement.grid[: 1 + len(others)])
    if not are_tables_cheaper(limits, updates.shape[0], count, base.nbytes // count, senders, cells):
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
    is_shared = any(x.placement.is_split for x in value.inputs[1:])
    layout = senders_for(value.layout, len(value.inputs) - 2, updates.shape[0], is_shared)
    elements = value.limits.elements(max(value.dtype.itemsize, updates.dtype.itemsize))
    return [
        Space.over(layout, *value.inputs[1:], order=tuple(range(updates.ndim)), elements=elements),
        Space.over(value.layout, base, order=tuple(range(base.ndim)), elements=elements, is_edit=True),
    ]


def _updates(value: Value) -> Records:
    updates = value.inputs[1]
    return Records(value, len(value.inputs) - 2, updates.ndim - 1, updates.dtype.itemsize)


def _lower_scatter(lowering: Lowering, value: Any, blocking: Blocking) -> ScatterStage:
    assert blocking.group.prelude is not None
    updates, (_, rows, *indices) = lowering.blocking(blocking.group.prelude), value.inputs
    batch, scratch = _updates(value).batch([updates, blocking], rows.shape[0])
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
    rewrite=_by_tables,
    spaces=_scatter_spaces,
    sink_bytes=lambda value, extent, *_: _updates(value).sink_bytes(extent),
    lower=_lower_scatter,
)
