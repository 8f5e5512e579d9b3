"""The layouts that an array passes through among many devices, so that none has to ask or to answer them all."""

from __future__ import annotations

import functools
import itertools
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from sharded.planner.traffic.box_table import BoxTable
from sharded.planner.traffic.remote_reads import LoopReads
from sharded.sharding.box import Cuts, Shape
from sharded.sharding.layout import Layout
from sharded.stages.cost import Work
from sharded.stages.hops import Spread, cheapest_path, fewest_devices, hop, is_crowded
from sharded.stages.limits import Limits
from sharded.stages.loop import Loop, Read
from sharded.stages.needs import Step

Use = tuple[int, int]
"""A step, or -1 for the loop itself, and the number of one of its inputs."""


def _without_empty_cells(layout: Layout) -> Layout:
    return Layout([sorted(set(points)) for points in layout.cuts], layout.filled_owners)


def spread_of(layout: Layout) -> Spread:
    return Spread(tuple(len(set(points)) - 1 for points in layout.cuts), min(map(len, layout.owners)))


@functools.lru_cache(maxsize=1024)
def stops_on_the_way(source: Layout, target: Layout, itemsize: int, limits: Limits) -> tuple[Layout, ...]:
    """Those of the cheapest path."""
    if not (is_crowded(limits, max(len(source.devices), len(target.devices))) and all(source.shape)):
        return ()
    first, last = spread_of(source), spread_of(target)
    if not (spreads := cheapest_path(limits, math.prod(source.shape) * itemsize, first, last).stops):
        return ()
    way = 1 if first.devices > last.devices else -1
    start, end = map(_without_empty_cells, (source, target)[::way])
    return tuple(start := _regrouped(start, end, spread, limits) for spread in spreads[::way])[::way]


def _regrouped(start: Layout, end: Layout, spread: Spread, limits: Limits) -> Layout:
    """Neighbouring cells are joined, and their owners share that out anew, along the cuts of `end`."""
    joined = tuple(map(min, start.grid, spread.grid))
    factors = tuple(own // groups for own, groups in zip(spread.grid, joined))
    firsts = [[-(-group * own // count) for group in range(count + 1)] for own, count in zip(start.grid, joined)]
    borders = [[points[i] for i in own] for points, own in zip(start.cuts, firsts)]
    cuts = list(map(_divided, borders, factors, end.cuts))
    teams: dict[Shape, list[int]] = defaultdict(list)
    for cell, owners in start.cells():
        teams[tuple(i * count // own for i, count, own in zip(cell, joined, start.grid))] += owners
    shares, owners_of = list(itertools.product(*map(range, factors))), {}
    for group, team in teams.items():
        # The first of each host, then the second of each: every host gets all shares, if there are replicas enough.
        chosen = sorted(sorted(team, key=lambda own: (limits.ranks[own], own))[: len(shares) * spread.replicas])
        for number, share in enumerate(shares):
            owners_of[tuple(g * n + i for g, n, i in zip(group, factors, share))] = chosen[number :: len(shares)]
    return Layout(cuts, [owners_of[cell] for cell in sorted(owners_of)])


def _divided(points: Cuts, parts: int, among: Cuts) -> list[int]:
    cuts = []
    for start, stop in itertools.pairwise(points):
        inner = [start, *among[bisect_right(among, start) : bisect_left(among, stop)]]
        own = inner if len(inner) >= parts else range(start, stop)
        cuts += [own[part * len(own) // parts] if own else start for part in range(parts)]
    return [*cuts, points[-1]]


def with_all_parts(parts: Layout, itemsizes: Sequence[int], limits: Limits) -> Layout | None:
    """A layout in which few devices have all parts of some fibers, if that beats each part's fetching all others."""
    count, *grid = parts.grid
    if not is_crowded(limits, count) or not parts.shard_size:
        return None
    whole = Layout([(0, count), *parts.cuts[1:]], parts.owners[: math.prod(grid)])
    first, axis = spread_of(parts), max(range(len(parts.grid)), key=parts.largest_shard.__getitem__)

    def work_on(shares: int) -> Work | None:
        nbytes = whole.shard_size * sum(itemsizes) // shares
        if shares > parts.largest_shard[axis] or not limits.fits(nbytes):
            return None
        few = first._replace(grid=tuple(n * shares if i == axis else n for i, n in enumerate(whole.grid)))
        paths = (cheapest_path(limits, math.prod(parts.shape) * size, first, few) for size in itemsizes)
        return limits.storing(nbytes).plus(*(path.work.times(2) for path in paths))

    direct = hop(limits, count, whole.shard_size * sum(itemsizes))._replace(pieces=count * len(itemsizes))
    if not (best := fewest_devices(limits, count, work_on)) or limits.cost(best[1]) >= limits.cost(direct):
        return None
    owners = np.reshape(parts.owners, (count, len(whole.owners), -1))
    return whole.divided(axis, owners[np.arange(best[0]) * count // best[0]].swapaxes(0, 1))


def reading_by_stops(loop: Loop, limits: Limits, copied: Callable[[Step, Sequence[Layout]], Read]) -> Loop:
    """The same loop, which reads from the last of some stops what its devices would fetch in too many small pieces."""
    layouts = [loop.layout, *(read.layout for read in loop.reads.values())]
    if not any(is_crowded(limits, len(layout.devices)) for layout in layouts) or loop.dynamic:
        return loop
    asked = LoopReads(loop).by_shard
    crowded = {i for i, own in asked.items() if is_crowded(limits, _direct(own, loop.reads[i].layout, 0).messages)}
    if not crowded:
        return loop
    uses = _uses(loop)
    chosen = {use: loop.reads[index] for use, index in uses.items() if index in crowded}
    steps = dict(uses)
    if len(chosen) > len(crowded):  # in x + x.T, only one use of x is remote
        apart = _with_reads(loop, {use: (read, use) for use, read in chosen.items()})
        asked, steps = LoopReads(apart).by_shard, dict(zip(uses, _uses(apart).values()))
    copy_of, copies = functools.cache(lambda index, stops: copied(loop.steps[index], stops)), {}
    for use, source in chosen.items():
        requests, itemsize = asked.get(steps[use]), loop.steps[uses[use]].dtype.itemsize
        if requests and (stops := _stops_for(requests, source.layout, itemsize, limits)):
            copies[use] = copy_of(uses[use], stops), None
    return _with_reads(loop, copies) if copies else loop


def _direct(requests: BoxTable, source: Layout, itemsize: int) -> Work:
    """Of the device that asks or answers the most."""
    requests = requests.rows(requests.elsewhere(source) > 0)
    pieces = np.minimum(requests.cells_met(source)[1], requests.length).prod(axis=1)
    asked, elements = (np.bincount(requests.device, own, 1).max() for own in (pieces, requests.length.prod(axis=1)))
    return Work(messages=max(asked, pieces.sum() / len(source.devices)), moved_bytes=elements * itemsize)


def _stops_for(requests: BoxTable, source: Layout, itemsize: int, limits: Limits) -> tuple[Layout, ...]:
    direct = _direct(requests, source, itemsize)
    if not is_crowded(limits, direct.messages) or (needed := _layout_of(requests, source.shape)) is None:
        return ()
    path = cheapest_path(limits, math.prod(source.shape) * itemsize, spread_of(source), spread_of(needed))
    return stops_on_the_way(source, needed, itemsize, limits) if limits.cost(path.work) < limits.cost(direct) else ()


def _layout_of(requests: BoxTable, shape: Shape) -> Layout | None:
    """One in which each device has about what it asks for, if their first corners make a grid."""
    devices, rows = np.unique(requests.device, return_inverse=True)
    corners = np.tile(np.array(shape, np.int64), (len(devices), 1))
    np.minimum.at(corners, rows, requests.start)
    cuts, cells = [], np.zeros_like(devices)
    for starts, length in zip(corners.T, shape):
        points, numbers = np.unique(starts, return_inverse=True)
        cuts.append([0, *points[1:].tolist(), length])
        cells = cells * len(points) + numbers
    counts = np.unique(cells, return_counts=True)[1]
    if len(counts) < math.prod(len(points) - 1 for points in cuts):
        return None
    teams = np.split(devices[np.argsort(cells, stable=True)], np.cumsum(counts)[:-1])
    return Layout(cuts, [team[: counts.min()].tolist() for team in teams])


def _uses(loop: Loop) -> dict[Use, int]:
    """The step behind each."""
    inputs = [*enumerate(step.inputs for step in loop.steps), (-1, tuple(index for index, _ in loop.operands))]
    return {(user, number): index for user, own in inputs for number, index in enumerate(own)}


def _with_reads(loop: Loop, reads: Mapping[Use, tuple[Read, object]]) -> Loop:
    """Some uses get other copies of the arrays that they read. Those with the same copy and label share a step."""
    uses, variants = _uses(loop), defaultdict(list)
    for use, index in uses.items():
        variants[index].append(reads.get(use))
    numbers: dict[tuple[int, object], int] = {}
    steps: list[Step] = []

    def inputs_of(user: int, inputs: Sequence[int]) -> tuple[int, ...]:
        return tuple(numbers[index, reads.get((user, number))] for number, index in enumerate(inputs))

    for index, step in enumerate(loop.steps):
        for variant in dict.fromkeys(variants[index] or [None]):
            numbers[index, variant] = len(steps)
            steps.append(step._replace(op=variant[0] if variant else step.op, inputs=inputs_of(index, step.inputs)))
    indices, maps = zip(*loop.operands)
    fixed = frozenset((new, own) for index, own in loop.fixed for (old, _), new in numbers.items() if old == index)
    return replace(loop, steps=tuple(steps), operands=tuple(zip(inputs_of(-1, indices), maps)), fixed=fixed)
