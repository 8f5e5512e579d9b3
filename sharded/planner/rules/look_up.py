"""Rules for looking needles up in a table that each device takes whole."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.lowering.lowering import Lowering
from sharded.planner.rules.common import SHUFFLE_COPIES
from sharded.planner.rules.own_stage import OWN_STAGE, shared_fields
from sharded.planner.values import Space, Value
from sharded.sharding.box import Shape
from sharded.sharding.layout import spread
from sharded.stages.cost import Work
from sharded.stages.hops import on_fewer_devices
from sharded.stages.kinds import LookUpStage


def _spaces(value: Value) -> list[Space]:
    """Over the table, and then over the needles."""
    needles, *table = value.inputs
    elements = value.limits.elements(max(x.dtype.itemsize for x in value.inputs))
    return [
        Space.over(spread(table[0].shape, _condensers(value), [0]), *table, elements=elements),
        Space.over(value.layout, needles, elements=elements),
    ]


def _condensers(value: Value) -> tuple[int, ...]:
    """The devices that each prepare a part of the table. Every device then fetches from each of them."""
    devices, limits, table = value.layout.devices, value.limits, value.inputs[1:]
    work = Work(table[0].size * limits.tuning.opaque_cost)

    def work_on(count: int) -> Work:
        return work.times(1 / count)._replace(messages=count * len(table))

    fewer = on_fewer_devices(limits, len(devices), [x.nbytes for x in table], work_on)
    if not fewer or limits.cost(fewer[1]) >= limits.cost(work_on(len(devices))) or any(x.has_heavy for x in table):
        return devices
    return tuple(devices[number * len(devices) // fewer[0]] for number in range(fewer[0]))


def _room(value: Any) -> int:
    return value.op.kernel.index_copies * value.inputs[1].nbytes + value.limits.block_bytes


def _bytes(value: Value, extent: Shape, operand_bytes: int, only_copies: bool) -> tuple[int, int]:
    table = sum(x.nbytes for x in value.inputs[1:]) + _room(value)
    return table + SHUFFLE_COPIES * max(operand_bytes, math.prod(extent) * value.dtype.itemsize), 0


def _lower(lowering: Lowering, value: Any, blocking: Blocking) -> LookUpStage:
    assert blocking.group.prelude is not None
    table = lowering.blocking(blocking.group.prelude)
    shared: dict[str, Any] = shared_fields(value, table) | {"scratch": max(blocking.scratch, table.scratch)}
    return LookUpStage(
        results=(lowering.store(value, blocking.group.layout, blocking.block),),
        pieces=tuple((lowering.new_array(table.group.layout, table.block), x.dtype) for x in value.inputs[1:]),
        op=value.op,
        needles=blocking.loop(),
        room=_room(value),
        **shared,
    )


LOOK_UP = replace(OWN_STAGE, spaces=_spaces, sink_bytes=_bytes, lower=_lower)
