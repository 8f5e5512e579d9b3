"""Finds the inputs that a loop's blocks would read badly, and that should therefore be stored first."""

from __future__ import annotations

import math

from sharded.graph import primitives as p
from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.blocking.footprint import chunk_bytes, hull_bytes
from sharded.planner.blocking.narrowing import Narrowing
from sharded.planner.blocking.reblocking import MOST_VISITS, visits
from sharded.planner.fusion.access import Access
from sharded.planner.fusion.analysis import Value
from sharded.planner.fusion.iteration_space import MOST_RUNS
from sharded.sharding.box import Shape
from sharded.sharding.reshape import axis_groups, count_runs
from sharded.stages.needs import propagate_extents


def misfits_of(blocking: Blocking) -> dict[int, Shape]:
    """The entries to store first, each with the extent in which this loop reads it."""
    body, misfits = blocking.body, {}
    if not any(isinstance(step.op, p.Reshape | p.File) for step in body.steps):
        return {}
    extents, narrowing = _Extents(blocking), Narrowing(body)
    for index, (step, value) in enumerate(zip(body.steps, body.values)):
        if isinstance(step.op, p.Reshape):
            in_block, in_shard, _ = extents.largest(index)
            is_misfit = value.group is None and _is_scattered(value, body.group.members[value], in_block, in_shard)
        elif isinstance(step.op, p.File):
            is_misfit = bool(chunk_bytes(step) and not blocking.fits) or blocking.repeats(value) > 2
            is_misfit |= any(_rereads(blocking, index, *own) for own in extents.by_access(index))
        else:
            continue
        for chosen in narrowing.in_place_of(index) if is_misfit else ():
            misfits[body.values[chosen].index] = extents.common(chosen)
    return misfits


def reblocked_reads_of(blocking: Blocking) -> dict[int, Shape]:
    """The extents in which a loop reads the entries that have been stored for it."""
    body = blocking.body
    reblocked = [index for index, x in enumerate(body.values) if x.reblocked and x.group is not body.group]
    if not reblocked:
        return {}
    extents = _Extents(blocking)
    return {body.values[index].index: extents.common(index) for index in reblocked}


class _Extents:
    """What a block, a shard and the whole loop each take of a step."""

    def __init__(self, blocking: Blocking) -> None:
        self._body = body = blocking.body
        self._loops = blocking.extent, blocking.shard, body.group.shape
        self._largest = [propagate_extents(body.steps, body.operands, loop)[0] for loop in self._loops]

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


def _extent(access: Access, loop: Shape, largest: Shape, shape: Shape) -> Shape:
    """`largest` stands in along the axes that do not simply follow one of the loop's."""
    spans = zip(access, largest, shape)
    return tuple(min(loop[track.axes[0]], length) if track.step else most for track, most, length in spans)


def _is_scattered(value: Value, accesses: list[Access], *extents: Shape) -> bool:
    """Whether a box of a reshape would be read in too many pieces."""
    groups = [outs for ins, outs in axis_groups(value.inputs[0].shape, value.shape) if len(ins) + len(outs) > 2]

    def runs(extent: Shape, outs: tuple[int, ...]) -> int:
        spans = tuple(extent[axis] for axis in outs)
        if any(abs(access[axis].step) > 1 for access in accesses for axis in outs):
            return math.prod(spans)
        return count_runs(spans, tuple(value.shape[axis] for axis in outs))

    return any(math.prod(runs(extent, outs) for outs in groups) > MOST_RUNS for extent in extents)


def _rereads(blocking: Blocking, index: int, in_block: Shape, in_shard: Shape, in_space: Shape) -> bool:
    """Whether the blocks or the shards cut through a file's grains, so that each is read many times."""
    value = blocking.body.values[index]

    def passes(part: Shape, total: Shape) -> float:
        return visits(tuple(map(min, value.grain or (), total)), part)

    hull = hull_bytes(blocking.body.steps[index], in_block)
    if hull and value.nbytes > blocking.limits.block_bytes and passes(in_shard, in_space) > 1.5:
        return True
    cut_axes = sum(own < shard for own, shard in zip(blocking.extent, blocking.shard))
    if hull and cut_axes <= 1 and hull <= blocking.chunk_cache:  # neighbouring blocks share the cached chunks
        return False
    return passes(in_block, in_shard) > (1.5 if hull else MOST_VISITS)
