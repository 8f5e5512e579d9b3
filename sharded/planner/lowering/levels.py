"""The layouts that a collective passes through on several hosts, so that data crosses each host's link once.

The devices of a host that need the same data, or have parts of the same sum, each see to a share of it.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict

import numpy as np

from sharded.planner.traffic.box_table import holdings
from sharded.sharding.layout import Layout
from sharded.stages.cost import Work
from sharded.stages.limits import Limits

Teams = list[list[list[int]]]
"""For each cell, its owners on each host."""


@functools.lru_cache(maxsize=256)
def _teams(layout: Layout, limits: Limits) -> Teams:
    teams = []
    for owners in layout.owners:
        by_host = defaultdict(list)
        for device in owners:
            by_host[limits.hosts[device]].append(device)
        teams.append(list(by_host.values()))
    return teams


def team_size(layout: Layout, limits: Limits) -> int:
    """How many replicas of a cell each of its hosts has. 1 unless that is the same for all, and it has several."""
    shapes = {(len(own), len(team)) for own in _teams(layout, limits) for team in own}
    hosts, size = shapes.pop()
    return 1 if shapes or hosts == 1 else size


def _among_teams(layout: Layout, limits: Limits, axis: int) -> Layout:
    return layout.divided(axis, np.swapaxes(_teams(layout, limits), 1, 2))


def shared_out(layout: Layout, limits: Limits) -> Layout:
    """Each cell divided among the replicas on a host, and each of those shares among the hosts."""
    axis = layout.axis_to_divide(len(layout.owners[0]))
    if team_size(layout, limits) > 1:
        layout = _among_teams(layout, limits, axis)
    return layout.divided(axis, np.array(layout.owners)[..., None])


def _axis_towards(layout: Layout, other: Layout, count: int, first: int = 0) -> int:
    """The axis along which each of so many shares of a cell meets the fewest cells of the other layout."""
    finer = {axis: parts / layout.grid[axis] for axis, parts in enumerate(other.grid, first)}
    axis = max(finer, key=finer.__getitem__)
    return axis if finer[axis] > 1 and layout.largest_shard[axis] >= count else layout.axis_to_divide(count)


@functools.lru_cache(maxsize=1024)
def stops_between(source: Layout, layout: Layout, itemsize: int, limits: Limits) -> tuple[Layout, ...]:
    """Those of a copy. There are none unless some data would otherwise cross to a host, or leave it, many times."""
    if not limits.spans_hosts or len(layout.owners) == len(layout.devices) or not _crosses(source, layout, limits):
        return ()
    teams, nbytes = _teams(layout, limits), layout.shard_size * itemsize
    sizes = {len(team) for own in teams for team in own}
    size, hosts = max(sizes), max(map(len, teams))
    senders = max(1, len(source.owners) // len(layout.owners))
    # An array that one host has is sent by that one to every other.
    sent = nbytes * (hosts if len({limits.hosts[device] for device in source.devices}) == 1 else 1)
    leaders = Layout(layout.cuts, [[team[0] for team in own] for own in teams])
    choices: dict[tuple[Layout, ...], Work] = {
        (leaders,): Work(moved_bytes=sent + (size - 1) * nbytes, messages=senders + 1)
    }
    if len(sizes) == 1 and len(set(map(len, teams))) == 1 and layout.shard_size >= size * hosts:
        shares = _among_teams(layout, limits, _axis_towards(layout, source, size))
        choices[shares,] = Work(moved_bytes=sent + (size > 1) * nbytes, messages=max(1, senders / size) + size - 1)
        if sent > nbytes:
            shares = _among_teams(layout, limits, layout.axis_to_divide(size * hosts))
            scattering = Work(moved_bytes=(2 + (size > 1)) * nbytes, messages=senders + hosts + size, blocks=1)
            choices[shared_out(layout, limits), shares] = scattering
    return tuple(stop for stop in min(choices, key=lambda each: limits.cost(choices[each])) if stop != layout)


def _crosses(source: Layout, layout: Layout, limits: Limits) -> bool:
    """Whether any host lacks a part of what its devices need."""
    hosts = limits.host_numbers
    held, needed = holdings(source), holdings(layout)
    for host in np.unique(hosts[needed.device]):
        has, needs = (np.flatnonzero(hosts[own.device] == host) for own in (held, needed))
        has = has[np.unique(held.cell[has], return_index=True)[1]]
        low, high = needed.low[needs, None], needed.high[needs, None]
        shared = (np.minimum(high, held.high[has]) - np.maximum(low, held.low[has])).clip(0).prod(axis=2).sum(axis=1)
        if (shared < (high - low).prod(axis=2)[:, 0]).any():
            return True
    return False


def runs_by_host(parts: Layout, limits: Limits) -> list[range]:
    """The stretches of partial results that lie on one host."""
    count = parts.grid[0]
    hosts = [limits.hosts[owners[0]] for owners in parts.owners[:: len(parts.owners) // count]]
    starts = [part for part in range(count) if part == 0 or hosts[part] != hosts[part - 1]]
    return list(itertools.starmap(range, itertools.pairwise([*starts, count])))


@functools.lru_cache(maxsize=256)
def totals_of_groups(parts: Layout, root: Layout, groups: tuple[range, ...]) -> Layout:
    """A total for each group of parts, shared out among their owners, on the way to `root`."""
    size, owners = min(map(len, groups)), np.reshape(parts.owners, (parts.grid[0], -1, len(parts.owners[0])))
    teams = owners[[list(group[:size]) for group in groups]].swapaxes(1, 2)
    teams = teams.reshape(-1, *teams.shape[2:])
    totals = Layout([range(len(groups) + 1), *parts.cuts[1:]], teams[:, 0].tolist())
    return totals.divided(_axis_towards(totals, root, size, first=1), teams)
