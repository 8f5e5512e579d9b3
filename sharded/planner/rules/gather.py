"""Rules for reading at computed indices."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sharded.graph import primitives as p
from sharded.planner.rules.common import SHUFFLE_COPIES, STEP, box_bytes, opaque_work, own_name
from sharded.planner.values import Value
from sharded.sharding.box import Shape
from sharded.sharding.index_map import Index, IndexMap, irregular
from sharded.stages.ir import Argument, Read
from sharded.stages.limits import Limits
from sharded.stages.needs import GatherNeeds, Step


def _gather_maps(value: Any) -> list[IndexMap]:
    table, *indices = value.inputs
    points, rest = tuple(range(indices[0].ndim)), iter(range(indices[0].ndim, value.ndim))
    own = [irregular(points, value.index + 1) if a in value.op.axes else Index(next(rest)) for a in range(table.ndim)]
    return [IndexMap(own), *[IndexMap.following(points)] * len(indices)]


def _costly_table(value: Value) -> list[Value]:
    """A table is evaluated anew around each block's points, which pays only for a few points of a light one."""
    table, points = value.inputs[0], value.inputs[1].size
    base = table.inputs[0] if isinstance(table.op, p.View) else table
    if base.stored or isinstance(base.op, Read | Argument):
        return []
    is_costly = base.has_heavy or points > value.limits.tuning.few_points
    return [base if base.size <= table.size else table] if is_costly else []


def _gather_scratch(step: Step, extent: Shape, input_bytes: int, limits: Limits) -> tuple[int, int]:
    return box_bytes(step, extent), 2 * box_bytes(step, extent) + SHUFFLE_COPIES * input_bytes


GATHER = replace(
    STEP,
    maps=_gather_maps,
    stores_inputs=_costly_table,
    is_heavy=True,
    needs=GatherNeeds(),
    scratch=_gather_scratch,
    work=opaque_work,
    names=own_name,
)
