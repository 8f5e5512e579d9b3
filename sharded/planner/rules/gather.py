"""Rules for reading at computed indices."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from sharded.graph import primitives as p
from sharded.graph.build import INDEX
from sharded.planner.fusion.analysis import inherited_locality
from sharded.planner.rules.common import SHUFFLE_COPIES, STEP, box_bytes, opaque_work, own_name
from sharded.planner.rules.gather_tables import by_cheapest_reading
from sharded.planner.rules.held_tables import by_cheapest_taking
from sharded.planner.rules.local_indexing import taken_in_fibers
from sharded.planner.values import Locality, Value
from sharded.sharding.box import Shape
from sharded.sharding.index_map import Index, IndexMap, irregular
from sharded.stages.limits import Limits
from sharded.stages.loop import Argument, Read
from sharded.stages.needs import GatherNeeds


def _gather_maps(value: Any) -> list[IndexMap]:
    table, *indices = value.inputs
    points, rest = tuple(range(indices[0].ndim)), iter(range(indices[0].ndim, value.ndim))
    own = [irregular(points, value.index + 1) if a in value.op.axes else Index(next(rest)) for a in range(table.ndim)]
    return [IndexMap(own), *[IndexMap.following(points)] * len(indices)]


def _locate_gather(value: Any) -> Locality:
    """The points take the place of the slowest axis that they index."""
    table, rank = value.inputs[0], value.inputs[1].ndim
    if not value.op.at_points:
        return inherited_locality(value)
    axes = (range(rank) if own in value.op.axes else value.maps[0][own].axes for own in table.order)
    return inherited_locality(value)._replace(order=tuple(dict.fromkeys(axis for own in axes for axis in own)))


def _stored_for_gather(value: Any) -> list[Value]:
    """The table, or if that is evaluated at the points, its costly parts."""
    table = value.inputs[0]
    if not value.op.at_points:
        base = table.inputs[0] if isinstance(table.op, p.View) else table
        return [] if base.stored or isinstance(base.op, Read | Argument) else [min(base, table, key=lambda x: x.size)]
    heavy, waiting, seen = [], [table], {table}
    while waiting:
        if (x := waiting.pop()).stored or not x.has_heavy:
            continue
        if x.rules.is_heavy and not x.is_view:
            heavy.append(x)
        else:
            waiting += set(x.inputs) - seen
            seen.update(x.inputs)
    return heavy


def _gather_scratch(step: Any, extent: Shape, input_bytes: int, limits: Limits) -> tuple[int, int]:
    """Through a reshape, each element of the result may need an index of its own."""
    size = box_bytes(step, extent)
    passing = max(size, 2 * step.op.at_points * math.prod(extent) * INDEX.itemsize)
    return size, 2 * passing + SHUFFLE_COPIES * input_bytes


GATHER = replace(
    STEP,
    rewrite=lambda node, limits: (
        taken_in_fibers(node, limits) or by_cheapest_reading(node, limits) or by_cheapest_taking(node, limits)
    ),
    maps=_gather_maps,
    locate=_locate_gather,
    stores_inputs=_stored_for_gather,
    is_heavy=True,
    needs=GatherNeeds(),
    scratch=_gather_scratch,
    work=opaque_work,
    names=own_name,
)
