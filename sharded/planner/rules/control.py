"""The rules for loops and branches, whose inputs are stored before they begin."""

from __future__ import annotations

from dataclasses import replace

from sharded.planner.control.bodies import with_light_inputs_inside
from sharded.planner.control.lowering import lower
from sharded.planner.rules.own_stage import OWN_STAGE
from sharded.planner.values import Space, Value
from sharded.sharding.index_map import WHOLE, IndexMap
from sharded.stages.loop import Argument, Read


def _spaces(value: Value) -> list[Space]:
    return [Space(value.layout, tuple((x, IndexMap([WHOLE] * x.ndim)) for x in value.inputs if x.size))]


CONTROL = replace(
    OWN_STAGE,
    rewrite=with_light_inputs_inside,
    stores_inputs=lambda value: [x for x in value.inputs if x.size and not isinstance(x.op, Read | Argument)],
    spaces=_spaces,
    lower=lower,
)
