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
from sharded.planner.values import Space, Value
from sharded.sharding.box import Shape
from sharded.sharding.layout import Layout, spread
from sharded.stages.ir import ScatterStage, SelectStage
from sharded.stages.limits import Limits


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
    shared: dict[str, Any] = shared_fields(value, updates) | {"scratch": max(blocking.scratch, updates.scratch)}
    return ScatterStage(
        results=(lowering.store(value, blocking.group.layout, blocking.block),),
        pieces=((lowering.new_array(layout, updates.block), value.inputs[1].dtype), (positions, build.INDEX)),
        op=value.op,
        base=blocking.loop(),
        **shared,
    )


SCATTER = replace(
    OWN_STAGE, rewrite=_by_tables, spaces=_scatter_spaces, sink_bytes=_shuffled_bytes, lower=_lower_scatter
)
