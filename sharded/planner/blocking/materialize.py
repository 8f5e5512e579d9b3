"""Finds the inputs that a loop's blocks would read badly, and that should therefore be stored first."""

from __future__ import annotations

import math

from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.blocking.footprint import chunk_bytes, hull_bytes
from sharded.planner.blocking.narrowing import Narrowing
from sharded.planner.blocking.reblocking import visits
from sharded.planner.values import rules_of
from sharded.sharding.box import Shape
from sharded.sharding.index_map import IndexMap
from sharded.sharding.reshape import axis_groups, count_runs
from sharded.stages.needs import extents_needed, read_at_points


def badly_read(blocking: Blocking) -> dict[int, Shape]:
    """The entries to store first, each with the extent in which this loop reads it."""
    body = blocking.body
    tests = {index: test for index, step in enumerate(body.steps) if (test := rules_of(step.op).is_read_badly)}
    for index in read_at_points(body.steps, body.operands) if tests and blocking.fits else ():
        tests.pop(index, None)  # the gather's rewrite has weighed that
    if not tests:
        return {}
    extents, narrowing = Extents(blocking), Narrowing(body)
    chosen = [own for index, test in tests.items() if test(extents, index) for own in narrowing.in_place_of(index)]
    return {body.values[index].index: extents.common(index) for index in chosen}


def reblocked_reads(blocking: Blocking) -> dict[int, Shape]:
    """The extents in which a loop reads the entries that have been stored for it."""
    body = blocking.body
    reblocked = [index for index, x in enumerate(body.values) if x.reblocked and x in body.group.stored_inputs]
    if not reblocked:
        return {}
    extents = Extents(blocking)
    return {body.values[index].index: extents.common(index) for index in reblocked}


class Extents:
    """What a block, a shard and the whole loop each take of a step."""

    def __init__(self, blocking: Blocking) -> None:
        self.blocking, self._body = blocking, blocking.body
        self._loops = blocking.extent, blocking.shard, blocking.group.shape
        self._largest = [extents_needed(self._body.steps, self._body.operands, loop)[0] for loop in self._loops]

    def largest(self, index: int) -> list[Shape]:
        return [each[index] for each in self._largest]

    def by_access(self, index: int) -> list[list[Shape]]:
        """The largest, and others of its size but another shape, as for a transpose."""
        value, largest = self._body.values[index], self.largest(index)
        accesses = self._body.group.members[value]
        found = [[_extent(own, *each, value.shape) for each in zip(self._loops, largest)] for own in accesses]
        return [largest, *(own for own in found if len(found) > 1 and 2 * math.prod(own[0]) > math.prod(largest[0]))]

    def common(self, index: int) -> Shape:
        """The box that all of a block's accesses are made of."""
        return tuple(map(min, zip(*(own[0] for own in self.by_access(index)))))


def _extent(access: IndexMap, loop: Shape, largest: Shape, shape: Shape) -> Shape:
    """`largest` stands in along the axes that do not simply follow one of the loop's."""
    spans = zip(access, largest, shape)
    return tuple(min(loop[index.axes[0]], length) if index.step else most for index, most, length in spans)


def is_scattered(extents: Extents, index: int) -> bool:
    """Whether a box of a reshape would be read in too many pieces."""
    group, value = extents.blocking.group, extents.blocking.body.values[index]
    accesses, most = group.members[value], value.limits.tuning.most_intervals
    groups = [outs for ins, outs in axis_groups(value.inputs[0].shape, value.shape) if len(ins) + len(outs) > 2]

    def runs(extent: Shape, outs: tuple[int, ...]) -> int:
        spans = tuple(extent[axis] for axis in outs)
        if any(abs(access[axis].step) > 1 for access in accesses for axis in outs):
            return math.prod(spans)
        return count_runs(spans, tuple(value.shape[axis] for axis in outs))

    counts = (math.prod(runs(extent, outs) for outs in groups) for extent in extents.largest(index)[:2])
    return value not in group.sinks and max(counts) > most


def is_reread(extents: Extents, index: int) -> bool:
    """Whether a file would be read many times over, or in chunks that leave its loop no room."""
    blocking, body = extents.blocking, extents.blocking.body
    if (chunk_bytes(body.steps[index]) and not blocking.fits) or blocking.repeats(body.values[index]) > 2:
        return True
    return any(_cuts_grains(blocking, index, *own) for own in extents.by_access(index))


def _cuts_grains(blocking: Blocking, index: int, in_block: Shape, in_shard: Shape, in_space: Shape) -> bool:
    """Whether the blocks or the shards cut through a file's grains, so that each is read many times."""
    value, tuning = blocking.body.values[index], blocking.tuning

    def passes(part: Shape, total: Shape) -> float:
        return visits(tuple(map(min, value.grain or (), total)), part)

    hull = hull_bytes(blocking.body.steps[index], in_block)
    if hull and value.nbytes > blocking.limits.block_bytes and passes(in_shard, in_space) > tuning.most_decodes:
        return True
    cut_axes = sum(own < shard for own, shard in zip(blocking.extent, blocking.shard))
    if hull and cut_axes <= 1 and hull <= blocking.chunk_cache:  # neighbouring blocks share the cached chunks
        return False
    return passes(in_block, in_shard) > (tuning.most_decodes if hull else tuning.most_visits)
