"""Finds the small temporaries that a device can hand from one stage to the next, without its store."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from sharded.stages.kinds import ComputeStage, MergeStage
from sharded.stages.limits import Limits
from sharded.stages.loop import Loop, Read
from sharded.stages.stage import Stage

_SHARE = 32
"""Together they take at most this part of the memory, since they cannot be spilled."""


def with_loose_arrays(
    stages: Sequence[Stage], readers: Mapping[int, Collection[int]], kept: Collection[int], limits: Limits
) -> Sequence[Stage]:
    """An array is *loose* if it is one small block that only plain loops on its own device read."""
    barred = {read.slot for stage in stages if not _is_plain(stage) for read in stage.inputs}
    room, loose = limits.memory // _SHARE, set[int]()
    for stage in stages:
        for read, dtype in stage.outputs if _makes_at_once(stage) else ():
            nbytes = read.layout.shard_size * dtype.itemsize
            is_private = read.slot not in kept and read.slot not in barred and not readers.get(read.slot)
            if is_private and _is_uncut(read) and nbytes < min(room, limits.tuning.loose_bytes):
                loose.add(read.slot)
                room -= nbytes
    return [
        replace(stage, loose=own) if (own := frozenset(loose.intersection(_slots(stage)))) else stage
        for stage in stages
    ]


def _slots(stage: Stage) -> list[int]:
    return [read.slot for read in (*stage.inputs, *(read for read, _ in stage.outputs))]


def _is_plain(stage: Stage) -> bool:
    if not isinstance(stage, ComputeStage) or stage.is_dynamic:
        return False
    loop = stage.loop
    return not (loop.window_bytes or loop.looks_ahead or any(step.needs.tables for step in loop.steps))


def _makes_at_once(stage: Stage) -> bool:
    """Whether each of its outputs comes as one finished block."""
    if isinstance(stage, MergeStage):
        return not stage.sink.partial
    if not isinstance(stage, ComputeStage) or stage.is_dynamic or stage.loop.seams:
        return False
    return _is_uncut(stage.loop) and all(len(fold.targets) == 1 for call in stage.calls for fold in call.folds)


def _is_uncut(array: Read | Loop) -> bool:
    spans = zip(array.block, array.layout.shape, array.layout.largest_shard)
    return all(own >= length or shard == 1 for own, length, shard in spans)
