"""Rules for scans."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from sharded.graph import build, results
from sharded.graph.node import Node
from sharded.kernels.elementwise import LATEST, ufunc_kernel
from sharded.kernels.magnitudes import BoundedTotal, scan_monoid
from sharded.kernels.monoids import without_axes
from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.lowering.collectives import parts_layout
from sharded.planner.lowering.lowering import Lowering
from sharded.planner.rules.common import stored_block_bytes
from sharded.planner.rules.masked_reduce import files_of
from sharded.planner.rules.own_stage import OWN_STAGE, shared_fields
from sharded.planner.values import PartialReduce, Space
from sharded.sharding.box import Shape
from sharded.stages.cost import Work
from sharded.stages.kinds import ScanStage
from sharded.stages.limits import Limits

_TOTALS_COPIES = 4


def _across_parts(node: Any, limits: Limits) -> list[Node] | None:
    """Where its axis is split, an associative scan finds each part's total first, or else mends the parts after."""
    op, (x, *totals) = node.op, node.inputs
    if totals or op.restarts or not op.associative or node.placement.grid[op.axis] == 1:
        return None
    if op.ufunc is LATEST:  # a monoid would take its elements in any order
        return [_mended(node)]
    monoid, nbytes = scan_monoid(op.ufunc, x.dtype), node.shard_bytes
    if monoid.exact and limits.cost(limits.storing(nbytes)) < limits.cost(_reading(x).times(nbytes / node.nbytes)):
        return [_mended(node)]
    reduce = PartialReduce(monoid, (op.axis,))
    placement = node.placement.with_axes(without_axes(node.placement.axes, reduce.axes))
    return results.again(node, [x, Node(reduce, (x,), without_axes(x.shape, reduce.axes), x.dtype, placement)])


def _reading(x: Node) -> Work:
    """Of the files behind a value, as far as it is as large as they are."""
    files = [(min(1, x.size / own.size) * own.nbytes, own.op.stored.chunks) for own in files_of(x) if own.size]  # type: ignore[attr-defined]
    return Work().plus(*(Work(file_bytes=nbytes, coded_bytes=nbytes * bool(chunks)) for nbytes, chunks in files))


def _mended(node: Any) -> Node:
    """Each part's own scan, joined to the result at the end of the part before. It reads the input once."""
    op, axis, placement = node.op, node.op.axis, node.placement
    own = Node(replace(op, restarts=True), node.inputs, node.shape, node.dtype, placement)
    length = node.shape[axis]
    size, longer = divmod(length, placement.grid[axis])
    first, middle = size + bool(longer), longer * (size + 1)
    # The parts after the first have two lengths at most.
    starts = [span for span in (range(first, middle, size + 1), range(max(first, middle), length, size or 1)) if span]

    def along(x: Node, span: range) -> Node:
        return build.take_box(x, [span if each == axis else range(n) for each, n in enumerate(x.shape)])

    ends = build.concatenate(
        [along(own, range(span.start - 1, span.stop - 1, span.step)[: len(span)]) for span in starts], axis
    )
    shared = placement.with_axes([() if each == axis else names for each, names in enumerate(placement.axes)])
    carries = build.scan(op.ufunc, build.pin(ends, shared), axis)
    parts, done = [along(own, range(first))], 0
    for span in starts:
        later, carry = along(own, range(span.start, span.stop)), along(carries, range(done, done := done + len(span)))
        if len(span) > 1:
            spread = (*node.shape[:axis], len(span), span.step, *node.shape[axis + 1 :])
            carry = build.reshape(build.broadcast(build.expand_dims(carry, [axis + 1]), spread), later.shape)
        parts.append(build.elementwise(ufunc_kernel(op.ufunc), [carry, later], node.dtype))
    return build.concatenate(parts, axis)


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
    is_split = layout.grid[op.axis] > 1 and not op.restarts
    if is_split and (not totals or isinstance(totals[0].monoid, BoundedTotal)):
        relay = lowering.new_array(parts_layout(layout, (op.axis,)), (1, *without_axes(blocking.block, (op.axis,))))
    state = lowering.states[totals[0]] if totals else ()
    running = lowering.running_totals(state, totals[0].monoid, value.origin) if state else ()
    return ScanStage(
        results=(result,), op=op, totals=state, running=running, relay=relay, **shared_fields(value, blocking)
    )


SCAN = replace(OWN_STAGE, rewrite=_across_parts, spaces=_scan_spaces, sink_bytes=_scan_bytes, lower=_lower_scan)
