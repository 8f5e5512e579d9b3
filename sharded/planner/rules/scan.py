"""Rules for scans."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from sharded.graph import results
from sharded.graph.node import Node
from sharded.kernels.magnitudes import BoundedTotal, scan_monoid
from sharded.kernels.monoids import without_axes
from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.lowering.collectives import parts_layout
from sharded.planner.lowering.lowering import Lowering
from sharded.planner.rules.common import stored_block_bytes
from sharded.planner.rules.own_stage import OWN_STAGE, shared_fields
from sharded.planner.values import PartialReduce, Space
from sharded.sharding.box import Shape
from sharded.stages.ir import ScanStage
from sharded.stages.limits import Limits

_TOTALS_COPIES = 4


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
    return ScanStage(results=(result,), op=op, totals=state, relay=relay, **shared_fields(value, blocking))


SCAN = replace(OWN_STAGE, rewrite=_with_totals, spaces=_scan_spaces, sink_bytes=_scan_bytes, lower=_lower_scan)
