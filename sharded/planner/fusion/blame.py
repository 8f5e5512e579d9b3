"""Finds the operation that makes a loop need data from other devices, so that `explain` can name its line."""

from __future__ import annotations

from sharded.planner.fusion.group import Group
from sharded.planner.values import Value


def causes_of(group: Group) -> dict[Value, int]:
    """For a value that a loop reads, the first entry above it whose shards do not line up with its input's."""
    causes: dict[Value, int] = {}
    for user in sorted({*group.members, *group.sinks} - group.stored_inputs, key=lambda x: -x.index):
        for position, x in enumerate(user.inputs):
            cause = causes.get(user) if _lines_up(user, position) else user.origin
            if cause is not None:
                causes[x] = min(cause, causes.get(x, cause))
    return causes


def _lines_up(user: Value, position: int) -> bool:
    x = user.inputs[position]
    theirs, ours = x.placement, user.placement
    if theirs.mesh != ours.mesh:
        return not theirs.is_split and theirs.mesh.device_set >= ours.mesh.device_set
    if not theirs.is_split or not user.maps:
        return not theirs.is_split
    own = user.maps[position]
    for index, length, parts in zip(own, x.shape, theirs.grid):
        if parts == 1:
            continue
        is_regrouped = not user.rules.needs.by_maps and index.axis is None and bool(index.axes)
        if not is_regrouped and not (index.is_identity and user.shape[index.axes[0]] == length):
            return False
        together = [name for other, names in zip(own, theirs.axes) if other == index for name in names]
        if together != [name for axis in index.axes for name in ours.axes[axis]]:
            return False
    return True
