"""Which reductions go along the rows of tall arrays, and so can share a loop whatever their other axes are."""

from __future__ import annotations

import math
from dataclasses import replace

from sharded.planner.fusion.group import Group
from sharded.planner.values import Space, Value
from sharded.sharding.index_map import IndexMap


def row_axis(value: Value, space: Space) -> int | None:
    """The reduced axis of a space that can be the only one that is cut, if there is one."""
    if not space.reduced or space.whole or value.partial or value.reblocked:
        return None
    layout, limit, fewest = space.layout, value.limits.fiber_bytes, value.limits.tuning.fewest_rows
    axis = max(space.reduced, key=layout.shape.__getitem__)
    if math.prod(layout.grid) > layout.grid[axis] or layout.shape[axis] < 2 or value.nbytes > limit:
        return None
    for x, own in space.operands:
        if (fewest * x.nbytes // layout.shape[axis] if axis in own.axes else x.nbytes) > limit:
            return None
    return axis


def along_rows(value: Value, space: Space, group: Group) -> Space | None:
    """The space of a reduction as it would run in a group that reduces the same rows."""
    spaces = group.spaces
    axes = {row_axis(x, own) for x, own in spaces.items() if own.reduced}
    if len(axes) != 1 or (theirs := axes.pop()) is None or (ours := row_axis(value, space)) is None:
        return None
    if theirs in group.whole or any(own.grain or own.preferred_grain or own.is_edit for own in spaces.values()):
        return None
    layout, host = space.layout, group.layout
    if (layout.owners, layout.shape[ours]) != (host.owners, host.shape[theirs]):
        return None
    cuts = [host.cuts[theirs] if axis == ours else own for axis, own in enumerate(layout.cuts)]
    if tuple(cuts) != layout.cuts and not value.reads_file:  # any device can read any rows of a file
        return None
    if group.folded_bytes + value.state_bytes > value.limits.scratch // 16:
        return None
    rows = IndexMap.following(tuple(theirs if axis == ours else None for axis in range(len(cuts))))
    return replace(space, layout=layout.with_cuts(cuts), at=rows)
