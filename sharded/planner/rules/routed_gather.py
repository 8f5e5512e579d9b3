"""Rules for a gather that routes its indices to the blocks of the table."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sharded.graph.build import INDEX
from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.fusion.iteration_space import in_place
from sharded.planner.lowering.levels import shared_out
from sharded.planner.lowering.lowering import Lowering
from sharded.planner.rules.own_stage import OWN_STAGE, shared_fields
from sharded.planner.rules.routing import Records, in_any_order, new_route, senders_for, with_tables
from sharded.planner.values import Space, Value
from sharded.sharding.layout import spread
from sharded.stages.cost import Work
from sharded.stages.kinds import GatherStage


def _spaces(value: Value) -> list[Space]:
    """Over the table, and then over the result. Replicas of the table each serve a part of it."""
    table, *indices = value.inputs
    layout, elements = in_place(table), value.limits.elements(value.dtype.itemsize)
    layout = shared_out(layout, value.limits) if len(layout.owners[0]) > 1 else layout
    return [
        Space.over(layout, table, order=tuple(range(table.ndim)), elements=elements),
        Space.over(
            spread(value.shape, value.layout.devices, [0]), *indices, order=tuple(range(value.ndim)), elements=elements
        ),
    ]


def _records(value: Value) -> Records:
    """Indices and a place in the result go there, and the place and a row come back."""
    return Records(value, len(value.inputs) - 1, value.ndim - 1, value.dtype.itemsize)


def _lower(lowering: Lowering, value: Value, blocking: Blocking) -> GatherStage:
    assert blocking.group.prelude is not None
    table, records, limits = lowering.blocking(blocking.group.prelude), _records(value), value.limits
    rank, count, result, layout = len(value.inputs) - 1, value.shape[0], blocking.group.layout, table.group.layout
    batch, scratch = records.batch([table, blocking], count)
    # A block that reads the table itself has both loops' needs at once.
    smaller, together = records.batch([table], batch, beside=records.own_bytes(blocking))
    if reads_nearby := 8 * smaller >= batch and together <= limits.scratch:
        scratch = max(scratch, together)
    leading = layout.select_axes(range(rank), layout.shape[:rank])
    askers = result.select_axes([0], (count,))
    # Any owner of the table may have rows to send, so each is counted with one at least.
    answerers = senders_for(layout, rank, max(count, len(layout.owners)))
    routes = (
        new_route(lowering, askers, [INDEX] * (rank + 1), leading, table.block[:rank], batch),
        new_route(lowering, answerers, [INDEX, value.dtype], result, blocking.block, batch),
    )
    routing = sum(limits.cost(route.rounds.work) for route in routes) * len(result.owners)
    reading = limits.cost(Work(spilled_bytes=value.nbytes, moved_bytes=value.nbytes))
    shared: dict[str, Any] = shared_fields(value, blocking) | {
        "scratch": with_tables(max(scratch, blocking.scratch), routes, lowering)
    }
    return GatherStage(
        results=(lowering.store(value, result, blocking.block),),
        routes=routes,
        table=in_any_order(table),
        reach=reads_nearby * (1 + routing / max(1, reading)),
        nearby_batch=smaller,
        **shared,
    )


ROUTED_GATHER = replace(
    OWN_STAGE, spaces=_spaces, sink_bytes=lambda value, extent, *_: _records(value).sink_bytes(extent), lower=_lower
)
