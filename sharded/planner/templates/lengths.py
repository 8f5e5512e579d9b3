"""Whether a plan that is made for bounds on some lengths is right for any lengths below them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from sharded.graph import primitives as p
from sharded.planner.rewrites import Rewritten, rewrite
from sharded.planner.snapshot import Entry, Structure
from sharded.sharding.layout import Layout, even_cuts
from sharded.sharding.reshape import axis_groups
from sharded.stages.kinds import ComputeStage, MergeStage, ScanStage, ScatterStage, SelectStage
from sharded.stages.lengths import Lengths, shape_with, with_lengths
from sharded.stages.limits import Limits
from sharded.stages.loop import Argument, Fused, Read
from sharded.stages.schedule import Schedule
from sharded.stages.stage import Stage

_ANY_LENGTH = (
    *(Read, Argument, p.Iota, p.Pin, p.Elementwise, p.Reduce, p.Scan, p.Select, p.Gather),
    *(p.DynamicSlice, p.DynamicUpdate),
)
_STAGES = (ComputeStage, MergeStage, ScanStage, SelectStage, ScatterStage)


class NotGeneralError(Exception):
    """A graph needs a plan for its own numbers."""


def unused(length: int, used: set[int]) -> int:
    """The first length from this one that is not in use. It is then."""
    while length in used:
        length += 1
    used.add(length)
    return length


def rewritten_for_any_lengths(structure: Structure, limits: Limits) -> Rewritten:
    """A rewrite may build a length into what it makes. That shows in its making something else of other bounds."""
    bounds = dict(structure.lengths)
    _check(structure.entries, bounds)
    rewritten = rewrite(structure, limits)
    if rewritten.structure is not structure:
        _check(rewritten.structure.entries, bounds)
        used = {length for entry in rewritten.structure.entries for length in entry.shape}
        others = {bound: unused(bound + 1, used) for bound in bounds}
        again = rewrite(structure._replace(entries=_resized(structure.entries, others)), limits)
        if again.structure.entries != _resized(rewritten.structure.entries, others):
            raise NotGeneralError
        if not all(map(np.array_equal, again.constants, rewritten.constants)):
            raise NotGeneralError
    return rewritten


def _resized(entries: Sequence[Entry], lengths: Lengths) -> tuple[Entry, ...]:
    return tuple(x._replace(op=_whole_blocks(x.op, lengths), shape=shape_with(x.shape, lengths)) for x in entries)


def _whole_blocks(op: p.Primitive, lengths: Lengths) -> p.Primitive:
    if not isinstance(op, Read):
        return op
    return replace(with_lengths(op, lengths), block=shape_with(op.block, lengths))


def _check(entries: Sequence[Entry], bounds: Collection[int]) -> None:
    has_bound = [any(length in bounds for length in entry.shape) for entry in entries]
    for entry, own in zip(entries, has_bound):
        if (own or any(has_bound[x] for x in entry.inputs)) and not _takes_any_length(entry, entries, bounds):
            raise NotGeneralError


def _takes_any_length(entry: Entry, entries: Sequence[Entry], bounds: Collection[int]) -> bool:
    op, shape = entry.op, entry.shape
    if entry.several:
        return False
    if type(op) in _ANY_LENGTH or not math.prod(shape):
        return True
    if type(op) is p.Blockwise:
        return not any(op.halo) and not op.is_view
    if type(op) is p.Scatter:  # its route is planned for the blocks of its base
        return not any(length in bounds for length in shape)
    source = entries[entry.inputs[0]].shape if entry.inputs else ()
    if type(op) is p.View:
        for index, length in zip(op.map, source):
            if index.axis is None:
                if length in bounds and index.start:
                    return False
            elif (length in bounds or shape[index.axis] in bounds) and (
                not index.is_identity or shape[index.axis] != length
            ):
                return False
        return True
    if type(op) is p.Reshape and math.prod(source) == math.prod(shape):
        regrouped = (pair for pair in axis_groups(source, shape) if len(pair[0]) + len(pair[1]) > 2)
        return not any(own[a] in bounds for pair in regrouped for own, axes in zip((source, shape), pair) for a in axes)
    return False


def add_readers(readers: dict[int, frozenset[int]], stages: Sequence[Stage], bounds: Collection[int]) -> None:
    """Where a bound is split in several ways, how the cuts lie to each other changes with the length."""
    ways: dict[int, set[tuple[int, ...]]] = defaultdict(set)
    for cuts in (own for stage in stages for layout in _layouts(stage) for own in layout.cuts if own[-1] in bounds):
        if len(set(cuts)) < len(cuts):  # an empty shard has no partial result
            raise NotGeneralError
        ways[cuts[-1]].update([cuts, even_cuts(cuts[-1], len(cuts) - 1)] if len(cuts) > 2 else ())
    for stage in stages:
        for read in stage.inputs:
            if any(len(ways.get(length, ())) > 1 for length in read.layout.shape):
                readers[read.slot] = stage.devices.union(readers.get(read.slot, ()))


def for_any_lengths(schedule: Schedule, lengths: Sequence[tuple[int, int]]) -> Schedule:
    """With the bounds that each stage has to replace."""
    arguments, stages = dict(lengths), []
    for stage in schedule.stages:
        shapes = [layout.shape for layout in _layouts(stage)] + [x.shape for own in stage.loops for x in own.steps]
        shapes += [x.op.space for own in stage.loops for x in own.steps if isinstance(x.op, Fused)]
        shapes += [call.shape for call in getattr(stage, "calls", ())]
        if own := {length: arguments[length] for shape in shapes for length in shape if length in arguments}:
            if type(stage) not in _STAGES:
                raise NotGeneralError
            stage = replace(stage, lengths=tuple(own.items()), model=None)
        stages.append(stage)
    if schedule.least_spill:  # which would refuse runs that have room
        raise NotGeneralError
    return replace(schedule, stages=tuple(stages), lengths=tuple(lengths))


def _layouts(stage: Stage) -> Iterator[Layout]:
    for each in stage, *getattr(stage, "batch", ()):
        yield from (own.layout for own in (*each.loops, *each.inputs, *(read for read, _ in each.outputs)))
