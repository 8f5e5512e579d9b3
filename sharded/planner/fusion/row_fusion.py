"""Which reductions go along the rows of tall arrays, and so can share a pass whatever their other axes are."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from sharded.graph import primitives as p
from sharded.planner.fusion.analysis import Value, lane_limit
from sharded.planner.fusion.iteration_space import Space
from sharded.stages.ir import Follows

FEWEST_ROWS = 64
"""A block must have room for this many, or a product would do too little work for each state that it merges."""


def state_bytes(value: Value) -> int:
    monoid = value.monoid
    assert monoid is not None
    return value.size * monoid.state_itemsize


def row_axis(value: Value, space: Space) -> int | None:
    """The reduced axis of a space that can be the only one that is cut, if there is one."""
    if not space.reduced or space.whole or value.partial or value.reblocked:
        return None
    layout, limit = space.layout, lane_limit(value.limits)
    axis = max(space.reduced, key=layout.shape.__getitem__)
    if math.prod(layout.grid) > layout.grid[axis] or layout.shape[axis] < 2 or value.nbytes > limit:
        return None
    for x, follows in space.operands:
        if (FEWEST_ROWS * x.nbytes // layout.shape[axis] if axis in follows else x.nbytes) > limit:
            return None
    return axis


def shared_rows(value: Value, space: Space, hosts: Mapping[Value, Space]) -> tuple[Space, Follows] | None:
    """The space of a reduction as it would run beside the `hosts`, and which of their axes its own follow."""
    folds = {x: row_axis(x, own) for x, own in hosts.items() if own.reduced}
    axes = set(folds.values())
    if len(axes) != 1 or (theirs := axes.pop()) is None or (ours := row_axis(value, space)) is None:
        return None
    if not all(isinstance(x.op, p.Reduce | p.Blockwise | p.Elementwise) for x in hosts):
        return None
    layout, host = space.layout, hosts[next(iter(folds))].layout
    if (layout.owners, layout.shape[ours]) != (host.owners, host.shape[theirs]):
        return None
    cuts = [host.cuts[theirs] if axis == ours else own for axis, own in enumerate(layout.cuts)]
    if tuple(cuts) != layout.cuts and not value.reads_file:  # any device can read any rows of a file
        return None
    follows = tuple(theirs if axis == ours else None for axis in range(len(cuts)))
    return replace(space, layout=layout.with_cuts(cuts)), follows
