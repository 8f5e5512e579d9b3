"""Finds the operation that makes a loop need data from other devices, so that `explain` can name its line."""

from __future__ import annotations

from sharded.graph import primitives as p
from sharded.planner.fusion.access import identity, input_accesses
from sharded.planner.fusion.analysis import Value
from sharded.planner.fusion.groups import Group
from sharded.sharding.reshape import axis_groups


def causes_of(group: Group) -> dict[Value, int]:
    """For a value that a loop reads, the first entry above it whose shards do not line up with its input's."""
    causes: dict[Value, int] = {}
    for user in sorted({*group.members, *group.sinks, *group.guests}, key=lambda x: -x.index):
        if user.group in (None, group) or user is group.first:
            for position, x in enumerate(user.inputs):
                cause = causes.get(user) if _lines_up(user, position) else user.index
                if cause is not None:
                    causes[x] = min(cause, causes.get(x, cause))
    return causes


def _lines_up(user: Value, position: int) -> bool:
    x = user.inputs[position]
    theirs, ours = x.placement, user.placement
    if theirs.mesh != ours.mesh:
        return not theirs.is_split and theirs.mesh.device_set >= ours.mesh.device_set
    if not theirs.is_split or (isinstance(user.op, p.Elementwise) and theirs is ours and x.shape == user.shape):
        return True
    if isinstance(user.op, p.Reshape):
        return all(
            [name for axis in ins for name in theirs.axes[axis]] == [name for axis in outs for name in ours.axes[axis]]
            for ins, outs in axis_groups(x.shape, user.shape)
        )
    accesses = input_accesses(user, identity(user.ndim))
    return bool(accesses) and all(
        track[1:] == (0, 1) and (ours.axes[track.axes[0]], user.shape[track.axes[0]]) == (names, length)
        for track, names, length, parts in zip(accesses[position], theirs.axes, x.shape, theirs.grid)
        if parts > 1
    )
