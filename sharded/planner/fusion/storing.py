"""Store or recompute: whether a value is worth a loop of its own, and worth keeping after the run."""

from __future__ import annotations

import math
import operator

from sharded.graph import primitives as p
from sharded.kernels.dtypes import is_narrow
from sharded.kernels.elementwise import CAST
from sharded.planner.fusion.group import Group
from sharded.planner.values import Value
from sharded.sharding.index_map import WHOLE, IndexMap
from sharded.sharding.layout import Layout
from sharded.stages.cost import Work

Uses = list[tuple[Group, IndexMap]]
"""The loops that use a value, each with an access."""
_THIN = 8


def share_of(value: Value, uses: Uses) -> float:
    """How many times over its uses together would evaluate it."""
    return sum(group.coverage(access, value.shape) for group, access in uses)


def is_worth_keeping(value: Value, uses: Uses, was_streamed: bool) -> bool:
    """Whether a value that is needed after this run should be stored rather than streamed again."""
    limits, tuning, is_used = value.limits, value.limits.tuning, share_of(value, uses) > 0.5
    if value.is_view and not value.ends_work:
        return False
    if value.rules.is_heavy or value.ends_work:
        return is_used or all(limits.fits(x.shard_bytes) for x in (value, *value.inputs))
    return is_used and _costs_more_again(value, tuning.uses_after_two if was_streamed else tuning.uses_after_one)


def _costs_more_again(value: Value, times: float) -> bool:
    """Whether evaluating a light value so many more times costs at least as much as storing it."""
    limits, elements = value.limits, value.size / math.prod(value.placement.grid)
    return limits.cost(Work(additions=times * value.cost * elements)) >= limits.cost(limits.storing(value.shard_bytes))


def is_worth_fusing(value: Value, uses: Uses) -> bool:
    """Whether each user should evaluate the boxes that it needs, rather than read them."""
    if not value.inputs or value.is_view:
        return True
    if _is_cheaper_than_fetching(value) and all(_crosses_devices(value, *use) for use in uses):
        return True
    tuning, share = value.limits.tuning, share_of(value, uses)
    if len(uses) > tuning.most_uses or _multiplies_slices(value, uses):
        return False
    if value.rules.is_heavy and share > 0.5:
        return len(uses) == 1 and _runs_in_place(value, *uses[0])
    is_moved = any(isinstance(x.op, p.Pin) and x.stored and x.inputs[0] is value for x in (g.first for g, _ in uses))
    if is_moved and value.on_devices and isinstance(value.op, p.Elementwise):
        return False  # send the result, not each of its operands
    if share > 0.5 and _narrows(value) and any(_crosses_devices(value, *use) for use in uses):
        return False
    return share <= 1 or not _costs_more_again(value, share - 1)


def _narrows(value: Value) -> bool:
    """Whether it is a cast to a narrow float, as of a master weight, which should travel in its operand's place."""
    is_cast = value.op == p.Elementwise(CAST) and value.dtype.itemsize < value.inputs[0].dtype.itemsize
    return is_cast and is_narrow(value.dtype) and value.on_devices and value.limits.fits(value.shard_bytes)


def _layout_needed(value: Value, group: Group, access: IndexMap) -> Layout:
    return group.layout.select_axes([index.axis if index.step > 0 else None for index in access], value.shape)


def _crosses_devices(value: Value, group: Group, access: IndexMap) -> bool:
    return any(map(operator.gt, value.layout.grid, _layout_needed(value, group, access).grid))


def common_layout(value: Value, uses: Uses) -> Layout | None:
    """The one in which several loops read it, unless that is gathered and so would take more memory meanwhile."""
    if not value.placement.is_split or value.reads_file or not value.limits.fits(value.shard_bytes):
        return None
    layout, *others = {group.layout_read(access, value.shape) for group, access in uses}
    return layout if layout and not others and layout.shard_size <= value.layout.shard_size else None


def _is_cheaper_than_fetching(value: Value) -> bool:
    """Whether each device should make all of a value that comes from nothing, as a causal mask does."""
    if value.on_devices or value.reads_file or value.has_heavy or not value.placement.is_split:
        return False
    fetching = Work(moved_bytes=value.nbytes, memory_bytes=2 * value.nbytes, messages=len(value.layout.owners) - 1)
    return value.limits.cost(Work(additions=value.cost * value.size)) < value.limits.cost(fetching)


def _multiplies_slices(value: Value, uses: Uses) -> bool:
    """Whether a value that is made anyway has thin slices taken of it, and is made from several such of another.

    So it is in each step of an elimination. Fused, every step would multiply the small boxes of all those before it.
    """
    if len(uses) < 3 or not value.limits.fits(value.shard_bytes):
        return False
    shares = sorted(group.coverage(access, value.shape) for group, access in uses)
    if shares[1] * _THIN > 1 or shares[-1] <= 0.5:
        return False
    slices, seen, waiting = 0, {value}, [value]
    while waiting and slices < 2 and len(seen) < value.limits.tuning.most_operands:
        x = waiting.pop()
        if x.is_view and x.inputs:
            source = x.inputs[0]
            if _THIN * math.prod(x.shape[axis] for axis in x.maps[0].axes) <= source.size:
                slices += bool(source.inputs) and not source.stored
                continue
        is_write = isinstance(x.op, p.Assemble | p.DynamicUpdate)
        fresh = [
            own for own in dict.fromkeys(x.inputs[:1] if is_write else x.inputs) if not own.stored and own not in seen
        ]
        seen.update(fresh)
        waiting += fresh
    return slices >= 2


def is_worth_decoding_once(value: Value, uses: Uses) -> bool:
    """Whether to store a chunked file that several loops read, given that it stays in memory."""
    if not isinstance(value.op, p.File) or (chunks := value.op.stored.chunks) is None:
        return False
    limits, shares = value.limits, dict[Group, float]()
    if value.shard_bytes > limits.room(0):
        return False
    for group, access in uses:
        spans = zip(access, chunks, value.shape)
        share = math.prod(
            min(1, (math.prod(group.shape[axis] for axis in index.axes) + chunk - 1) / max(1, length))
            for index, chunk, length in spans
            if index != WHOLE
        )
        shares[group] = max(share, shares.get(group, 0))
    again = Work(file_bytes=value.shard_bytes, coded_bytes=value.shard_bytes).times(sum(shares.values()) - 1)
    return limits.cost(again) > limits.cost(limits.storing(value.shard_bytes).plus(Work(blocks=1, messages=1)))


def uncut_axes(value: Value, group: Group, access: IndexMap) -> set[int]:
    """The loop's axes that, if cut, would make it compute the same part of a heavy value again."""
    parallel = _parallel_axes(value)
    return group.repeated_axes(access).union(*(index.axes for axis, index in enumerate(access) if axis not in parallel))


def _parallel_axes(value: Value) -> set[int]:
    return {axis for own in value.maps for axis in own.axes}


def _runs_in_place(value: Value, group: Group, access: IndexMap) -> bool:
    """Whether the loop can evaluate a heavy value once, on the devices that have its inputs."""
    whole, limits = uncut_axes(value, group, access), value.limits
    fiber = math.prod(group.shape[axis] for axis in whole | group.whole)
    is_split = any(group.layout.grid[axis] > 1 for axis in whole)
    if whole and (fiber * 8 > limits.fiber_bytes or is_split or group.first.has_own_stage):
        return False
    is_large = any(x.nbytes > limits.block_bytes for x in value.inputs)
    if is_large and _takes_all_fibers(value, access, whole | group.whole):
        return False
    if not value.on_devices or not any(x.placement.is_split for x in value.inputs):
        return True
    needed = _layout_needed(value, group, access)
    return (needed.grid, needed.owners) == (value.layout.grid, value.layout.owners)


def _takes_all_fibers(value: Value, access: IndexMap, uncut: set[int]) -> bool:
    """Whether one block of the loop would need a kernel on whole fibers all along one of its parallel axes."""
    if not isinstance(value.op, p.Blockwise) or not value.op.whole:
        return False
    parallel = [access[axis] for axis in _parallel_axes(value) if value.shape[axis] > 1]
    return any(index == WHOLE or (index.axes and uncut.issuperset(index.axes)) for index in parallel)
