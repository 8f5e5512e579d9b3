"""Finds the inputs that a loop's blocks would read badly, and that should therefore be stored first."""

from __future__ import annotations

import math

from sharded.graph import primitives as p
from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.blocking.narrowing import Narrowing
from sharded.planner.cost.loops import chunks_of
from sharded.planner.cost.reading import LEAST_READ
from sharded.planner.values import Value, rules_of
from sharded.sharding.box import Shape
from sharded.sharding.index_map import IndexMap
from sharded.sharding.reshape import axis_groups, count_runs
from sharded.stages.cost import Work
from sharded.stages.needs import extents_needed, read_at_points

_CALLS_FOR_A_PIECE = 3
"""Finding it, reading it, and copying it into place."""


def badly_read(blocking: Blocking) -> dict[int, Shape]:
    """The entries to store first, each with the extent in which this loop reads it."""
    body = blocking.body
    tests = {index: test for index, step in enumerate(body.steps) if (test := rules_of(step.op).is_read_badly)}
    for index in read_at_points(body.steps, body.operands) if tests and blocking.fits else ():
        tests.pop(index, None)  # the gather's rewrite has weighed that
    if not tests:
        return {}
    extents, narrowing = Extents(blocking, blocking.extent), Narrowing(body)
    bad = [index for index, test in tests.items() if test(extents, index)]
    joined = [index for index in bad if isinstance(body.steps[index].op, p.Assemble)]  # their pieces may then be fine
    return _as_plainly_read(blocking, [own for index in joined or bad for own in narrowing.in_place_of(index)])


def _as_plainly_read(blocking: Blocking, indices: list[int]) -> dict[int, Shape]:
    """Its present blocks may be odd ones, which make the best of inputs that are about to be stored."""
    if not indices:
        return {}
    extents = Extents(blocking, blocking.plain_extent)
    return {blocking.body.values[index].index: extents.common(index) for index in indices}


def reblocked_reads(blocking: Blocking) -> dict[int, Shape]:
    """The extents in which a loop reads the entries that have been stored for it."""
    body = blocking.body
    reblocked = [index for index, x in enumerate(body.values) if x.reblocked and x in body.group.stored_inputs]
    if not reblocked:
        return {}
    extents = Extents(blocking, blocking.extent)
    return {body.values[index].index: extents.common(index) for index in reblocked}


class Extents:
    """What a block, a shard and the whole loop each take of a step."""

    def __init__(self, blocking: Blocking, extent: Shape) -> None:
        self.blocking, self._body = blocking, blocking.body
        self._loops = extent, blocking.shard, blocking.group.shape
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
    """Whether reading a file once and storing it costs less than the loop's own reads, or leaves the loop room."""
    blocking = extents.blocking
    step, limits, devices = blocking.body.steps[index], blocking.limits, len(blocking.group.layout.owners)
    if not blocking.fits:
        return chunks_of(step) is not None
    whole = _whole_space(blocking)
    once = blocking.work.step_work(index, whole).times(1 / blocking.work.count(whole))
    nbytes = min(once.memory_bytes, blocking.body.values[index].nbytes)
    once = once.times(nbytes / max(1, once.memory_bytes) / devices)
    # Small blocks are no reason to store a file: they would be as small afterwards.
    calls = LEAST_READ.times(
        blocking.work.count(blocking.extent) * sum(blocking.work.boxes(blocking.extent)[index].values())
    )
    stored = once.plus(calls, _storing_first(nbytes / devices, blocking))
    return limits.cost(stored) < limits.cost(blocking.step_works[index])


def is_slivered(extents: Extents, index: int) -> bool:
    """Whether joining many small arrays first costs less than each block's taking a little from each of them."""
    blocking = extents.blocking
    step, value, limits = blocking.body.steps[index], blocking.body.values[index], blocking.limits
    if len(step.inputs) <= 2 or value in blocking.group.sinks:
        return False
    boxes, blocks = blocking.work.boxes(blocking.extent), blocking.work.count(blocking.extent)
    asked = sum(often * math.prod(own) for own, often in boxes[index].items()) * blocks * step.dtype.itemsize
    visits = blocks * sum(sum(boxes[piece].values()) for piece in set(step.inputs))
    # Joined, it is still read in a part for each stored block.
    spared = visits * (1 - value.shard_bytes / len(step.inputs) / limits.block_bytes) - len(step.inputs) - 2 * blocks
    storing = _storing_first(min(asked, value.shard_bytes), blocking)
    return limits.cost(Work(pieces=_CALLS_FOR_A_PIECE * spared)) > limits.cost(storing)


def worth_trying(blocking: Blocking) -> dict[int, Shape]:
    """Heavy entries that might be better off in blocks of their own: the loop does not fit, or repeats much work."""
    body, group, limits = blocking.body, blocking.group, blocking.limits
    heavy = [
        index
        for index, (step, x) in enumerate(zip(body.steps, body.values))
        if step.inputs and _is_computed_once(x) and x not in group.sinks and x not in group.results
    ]
    if heavy and blocking.fits:
        if blocking.extent == blocking.shard:
            return {}
        whole = _whole_space(blocking)
        least = blocking.work.of(whole, 0).times(1 / blocking.work.count(whole) / len(group.layout.owners))
        waste = sum(
            sign * limits.cost(work._replace(assembled_bytes=0, blocks=0, pieces=0, seeks=0, messages=0))
            for sign, work in ((1, blocking.work.of(blocking.extent, blocking.chunk_cache)), (-1, least))
        )
        heavy = [i for i in heavy if limits.cost(_storing_first(body.values[i].shard_bytes, blocking)) < waste]
    return _as_plainly_read(blocking, heavy)


def _is_computed_once(x: Value) -> bool:
    """Of a kernel with several results, it is those that are stored."""
    return isinstance(x.op, p.Result) or (x.rules.is_heavy and not x.is_view and not getattr(x.op, "results", 0))


def _whole_space(blocking: Blocking) -> Shape:
    return tuple(max(1, length) for length in blocking.group.shape)


def _storing_first(nbytes: float, blocking: Blocking) -> Work:
    """What a stage that stores a shard of this size adds, with the loop's reads of it from any device."""
    blocks, devices = blocking.work.count(blocking.extent), len(blocking.group.layout.owners)
    stage = Work(moved_bytes=nbytes * (1 - 1 / devices), blocks=1 + nbytes / blocking.limits.block_bytes, pieces=blocks)
    return blocking.limits.storing(nbytes).plus(stage)
