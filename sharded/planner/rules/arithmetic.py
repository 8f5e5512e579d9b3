"""Rules for the primitives that run a kernel on each block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sharded.graph import build
from sharded.graph.build import broadcast_axes
from sharded.graph.node import Node
from sharded.kernels.binned_sums.monoid import BinnedSum
from sharded.kernels.fused.runner import scratch_bytes
from sharded.kernels.monoids import Monoid, without_axes
from sharded.planner.cost.kernels import blockwise_work, program_work
from sharded.planner.fusion.analysis import inherited_locality, is_local, reduces_across
from sharded.planner.fusion.iteration_space import blockwise_space, in_place, is_made_elsewhere
from sharded.planner.rules.common import STEP, always, box_bytes, own_name, size_ratio, stored_block_bytes
from sharded.planner.rules.masked_reduce import under_mask
from sharded.planner.rules.own_stage import OWN_STAGE
from sharded.planner.rules.windows import before_sliding, by_moving, without_copies
from sharded.planner.values import Locality, Space, Value
from sharded.sharding.box import Shape
from sharded.sharding.index_map import WHOLE, Index, IndexMap
from sharded.stages.cost import Work
from sharded.stages.limits import Limits
from sharded.stages.needs import Step


def _locate_elementwise(value: Value) -> Locality:
    x = next((x for x in value.inputs if x.shape == value.shape and not x.stored), None)
    return inherited_locality(value)._replace(home=x.home if x and x.placement is value.placement else None)


ELEMENTWISE = replace(
    STEP,
    rewrite=before_sliding,
    maps=lambda value: [IndexMap.following(broadcast_axes(x.shape, value.shape)) for x in value.inputs],
    locate=_locate_elementwise,
    cost=lambda op: op.kernel.cost,
)


def _reduce_maps(value: Any) -> list[IndexMap]:
    kept = iter(range(value.ndim))
    follows = tuple(None if axis in value.op.axes else next(kept) for axis in range(value.inputs[0].ndim))
    return [IndexMap.following(follows)] * len(value.inputs)


def _reduce_spaces(value: Any) -> list[Space]:
    x = value.inputs[0]
    return [Space.over(x.layout if value.partial else in_place(x), *value.inputs, reduced=value.op.axes)]


def _reduce_bytes(value: Any, extent: Shape, operand_bytes: int, only_copies: bool) -> tuple[int, int]:
    return (0, 0) if value.op.axes else stored_block_bytes(value, extent, operand_bytes, only_copies)


def _must_store_reduction(value: Any) -> bool:
    """A loop that is split otherwise than its input would fetch all that it reduces, rather than the result."""
    x = value.inputs[0]
    is_made_apart = x.placement.is_split and without_axes(x.placement.axes, value.op.axes) != value.placement.axes
    return (is_made_apart and (x.on_devices or x.stored)) or reduces_across(value) or not is_local(value)


def _with_whole_fibers(node: Any, limits: Limits) -> list[Node] | None:
    """Short fibers of a binned sum go whole to one device each, if they take less than their partial results would."""
    x, monoid, reduced = node.inputs[0], node.op.monoid, node.op.axes
    if not isinstance(monoid, BinnedSum) or not node.ndim:
        return None
    parts = math.prod(x.placement.grid[axis] for axis in reduced)
    states = node.size * monoid.state_itemsize / math.prod(without_axes(x.placement.grid, reduced))
    if parts == 1 or states <= limits.block_bytes:
        return None
    fetching = Work(memory_bytes=x.shard_bytes, moved_bytes=x.shard_bytes * (1 - 1 / parts))
    merging = limits.storing(states).plus(Work(memory_bytes=states, moved_bytes=states * (1 - 1 / parts)))
    if limits.cost(fetching) >= limits.cost(merging):
        return None
    axes = [() if axis in reduced else names for axis, names in enumerate(x.placement.axes)]
    longest = max(without_axes(tuple(range(x.ndim)), reduced), key=lambda axis: x.shape[axis] / x.placement.grid[axis])
    axes[longest] += tuple(name for axis in reduced for name in x.placement.axes[axis])
    return [build.reduce(monoid, [build.pin(x, x.placement.with_axes(axes))], reduced)]


REDUCE = replace(
    STEP,
    rewrite=lambda node, limits: under_mask(node) or by_moving(node, limits) or _with_whole_fibers(node, limits),
    fills=always(False),
    maps=_reduce_maps,
    must_store=_must_store_reduction,
    is_heavy=True,
    monoid=lambda op: op.monoid,
    spaces=_reduce_spaces,
    sink_bytes=_reduce_bytes,
)
PARTIAL_REDUCE = replace(REDUCE, rewrite=STEP.rewrite, must_store=always(True))


def _lower_parts(lowering: Any, value: Value, group: Any) -> None:
    (lowering.reads[value],) = lowering.states[value.inputs[0]]


PARTS = replace(OWN_STAGE, spaces=lambda value: [Space(value.layout, ())], lower=_lower_parts)


def monoid_name(monoid: Monoid) -> str:
    return getattr(getattr(monoid, "ufunc", None), "__name__", type(monoid).__name__.lower())


def _fused_scratch(step: Any, extent: Shape, input_bytes: int, limits: Limits) -> tuple[int, int]:
    program, kept = step.op.program, iter(extent)
    axes = program.folds[0].axes if program.folds else ()
    space = tuple(length if axis in axes else next(kept) for axis, length in enumerate(step.op.space))
    return box_bytes(step, extent), scratch_bytes(program, space)


def _fused_work(step: Any, steps: Sequence[Step], extent: Shape, *_: Any) -> Work:
    points = math.prod(extent) * math.prod(step.op.space) / max(1, math.prod(step.shape))
    return program_work(step.op, points)._replace(memory_bytes=box_bytes(step, extent))


def _fused_share(step: Any, source: Step) -> float:
    return math.inf if step.op.program.folds else size_ratio(step, source)


def _fused_names(op: Any) -> list[str]:
    folds = [f"reduce {monoid_name(fold.monoid)}" for fold in op.program.folds]
    return [instruction.kernel.name for instruction in op.program.instructions] + folds


FUSED = replace(STEP, scratch=_fused_scratch, share_used=_fused_share, work=_fused_work, names=_fused_names)
"""What a loop makes of elementwise values and reductions. It is only ever a step."""


def _blockwise_maps(value: Any) -> list[IndexMap]:
    op = value.op
    indices = {
        label: Index(axis, halo, 0, (axis,), halo) if halo else Index(axis)
        for axis, (label, halo) in enumerate(zip(op.output, op.halo or [0] * value.ndim))
        if label not in op.whole
    }
    return [IndexMap([indices.get(label, WHOLE) for label in labels]) for labels in op.inputs]


def _must_store_blockwise(value: Any) -> bool:
    if value.is_view:
        return False
    is_costly_in_parts = bool(value.op.reduced) and (reduces_across(value) or is_made_elsewhere(value, value.op))
    return value.partial or is_costly_in_parts or not is_local(value)


def _blockwise_bytes(value: Any, extent: Shape, operand_bytes: int, only_copies: bool) -> tuple[int, int]:
    if value.op.reduced:
        size = math.prod(extent) * value.dtype.itemsize
        return 0, size + value.op.workspace * max(size, operand_bytes)
    return stored_block_bytes(value, extent, operand_bytes, only_copies)


def _blockwise_scratch(step: Any, extent: Shape, input_bytes: int, limits: Limits) -> tuple[int, int]:
    if (op := step.op).is_view:
        return 0, 0
    size = box_bytes(
        step, tuple(n if label in op.whole else own for label, own, n in zip(op.output, extent, step.shape))
    )
    return size, op.workspace * max(size, input_bytes)


def _blockwise_work(step: Any, steps: Sequence[Step], extent: Shape, walk: Any, limits: Limits) -> Work:
    if step.op.is_view:
        return Work(pieces=1)
    inputs = [own.of_extent(extent, steps[index].shape) for index, own in zip(step.inputs, step.maps)]
    work = blockwise_work(step.op, inputs, math.prod(extent), limits.tuning)
    return work._replace(memory_bytes=box_bytes(step, extent))


def _blockwise_spaces(value: Any) -> list[Space]:
    return [blockwise_space(value, value.op)]


BLOCKWISE = replace(
    STEP,
    rewrite=without_copies,
    fills=lambda op: not op.reduced,
    maps=_blockwise_maps,
    must_store=_must_store_blockwise,
    is_heavy=True,
    is_view=lambda op: op.is_view,
    monoid=lambda op: op.combine,
    spaces=_blockwise_spaces,
    shares_loops=False,
    sink_bytes=_blockwise_bytes,
    scratch=_blockwise_scratch,
    work=_blockwise_work,
    names=own_name,
)
