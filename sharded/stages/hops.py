"""What it costs to move an array among many devices: in one hop, in several, or to few that do some work for all.

In one hop, an all-to-all has a message for each pair of devices, and a broadcast has one device answer all. Going by
*stops*, whose grids lie between the first and the last, takes few messages on each device, and moves the bytes again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from sharded.sharding.box import Shape
from sharded.stages.cost import Work
from sharded.stages.limits import Limits


class Spread(NamedTuple):
    """Into how many parts each axis of an array is cut, and how many devices have each cell."""

    grid: Shape
    replicas: int = 1

    @property
    def devices(self) -> int:
        return math.prod(self.grid) * self.replicas


class Path(NamedTuple):
    """The stops between two spreads, and the work of all its hops."""

    stops: tuple[Spread, ...]
    work: Work


def hop(limits: Limits, messages: float, nbytes: float) -> Work:
    return Work(messages=max(messages, limits.tuning.hop_messages), moved_bytes=nbytes)


def is_crowded(limits: Limits, peers: float) -> bool:
    """Whether a device has so many to ask or to answer that two hops could be quicker than one."""
    return peers > 2 * limits.tuning.hop_messages


def _peers(source: Spread, target: Spread) -> float:
    """How many a device asks, or answers."""
    asked = math.prod(-(-held // needed) for held, needed in zip(source.grid, target.grid))
    return asked * max(1, target.devices / source.devices)


def _towards(start: Spread, end: Spread, share: float) -> Spread:
    """So far on the way, in factors. Groups of neighbouring cells share their data out anew among their owners."""
    grid, room = list(start.grid), start.replicas
    for axis, (own, last) in enumerate(zip(start.grid, end.grid)):
        if own > last:
            grid[axis] = min(own, last * round((own / last) ** (1 - share)))
            room *= own // grid[axis]
    for axis, (own, last) in enumerate(zip(start.grid, end.grid)):
        if own < last:
            factor = min(room, round((last / own) ** share))
            grid[axis], room = own * factor, room // factor
    return Spread(tuple(grid), min(room, round(start.replicas * (end.replicas / start.replicas) ** share)))


def _stops(source: Spread, target: Spread, hops: int) -> tuple[Spread, ...]:
    """They are worked out from the end that has more devices."""
    if source.devices > target.devices:
        return _stops(target, source, hops)[::-1]
    stops = [target]
    for left in range(hops, 1, -1):
        stops.append(_towards(stops[-1], source, 1 / left))
    return tuple(stops[:0:-1])


@functools.lru_cache(maxsize=1024)
def cheapest_path(limits: Limits, nbytes: int, source: Spread, target: Spread) -> Path:
    """Each of its stops fits in memory."""

    def by(stops: tuple[Spread, ...]) -> Path:
        hops = [hop(limits, _peers(a, b), nbytes / math.prod(b.grid)) for a, b in pairwise((source, *stops, target))]
        copies = [limits.storing(nbytes / math.prod(stop.grid))._replace(blocks=1) for stop in stops]
        return Path(stops, Work().plus(*hops, *copies))

    choices: list[tuple[Spread, ...]] = [()]
    if is_crowded(limits, peers := _peers(source, target)):
        choices += [_stops(source, target, hops) for hops in range(2, math.ceil(math.log2(peers)))]
    paths = [by(stops) for stops in choices if all(limits.fits(nbytes // math.prod(own.grid)) for own in stops)]
    return min(paths, key=lambda path: limits.cost(path.work))


def fewest_devices(limits: Limits, most: int, work_on: Callable[[int], Work | None]) -> tuple[int, Work] | None:
    """Of half as many, a quarter and so on: the fewest that are about as quick as any. `work_on` may refuse some."""
    counts = [most >> halvings for halvings in reversed(range(1, most.bit_length()))]
    choices = [(count, work) for count in counts if (work := work_on(count)) is not None]
    least = min((limits.cost(work) for _, work in choices), default=0)
    return next((each for each in choices if limits.cost(each[1]) <= least * (1 + limits.tuning.margin)), None)


def on_fewer_devices(
    limits: Limits, devices: int, moved: Sequence[int], work_on: Callable[[int], Work]
) -> tuple[int, Work] | None:
    """How many devices should do the work of all, and what that takes, with moving arrays of so many bytes."""

    def with_moves(count: int) -> Work | None:
        if not limits.fits(sum(moved) // count):
            return None
        paths = [cheapest_path(limits, nbytes, Spread((devices,)), Spread((count,))).work for nbytes in moved]
        return work_on(count).plus(*paths, limits.storing(sum(moved) / count)._replace(blocks=len(moved)))

    return fewest_devices(limits, devices, with_moves) if is_crowded(limits, devices) else None
