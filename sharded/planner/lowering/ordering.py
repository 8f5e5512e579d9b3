"""Orders a run's stages so that a device does all that it can before it waits for its peers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from sharded.stages.kinds import ComputeStage, MergeStage
from sharded.stages.limits import Limits
from sharded.stages.stage import Stage


def just_in_time(stages: Sequence[Stage]) -> list[Stage]:
    """Puts off the loops that only copy or convert the run's inputs, each until a stage needs what it makes.

    They could run first, but then the gathered or cast weights of all layers would take memory at once.
    """
    used = {read.slot for stage in stages for read in stage.inputs}
    made: set[int] = set()
    put_off: dict[int, int] = {}  # for a slot, the number of its stage
    ordered: dict[int, Stage] = {}
    for number, stage in enumerate(stages):
        inputs, outputs = ({read.slot for read in own} for own in (stage.inputs, (x for x, _ in stage.outputs)))
        is_light = isinstance(stage, ComputeStage) and not any(call.folds for call in stage.calls)
        if is_light and made.isdisjoint(inputs) and outputs and outputs <= used:
            put_off.update(dict.fromkeys(outputs, number))
            continue
        made |= outputs
        needed, waiting = set[int](), list(inputs)
        while waiting:
            if (own := put_off.get(waiting.pop())) is not None and own not in ordered and own not in needed:
                needed.add(own)
                waiting += [read.slot for read in stages[own].inputs]
        for own in sorted(needed):
            ordered[own] = stages[own]
            made.update(read.slot for read, _ in stages[own].outputs)
        ordered[number] = stage
    return list(ordered.values())


def in_waves(
    stages: Sequence[Stage],
    readers: Mapping[int, Collection[int]],
    kept: Collection[int],
    limits: Limits,
    awaited: Mapping[int, Sequence[int]],
) -> Sequence[Stage]:
    """A stage's *wave* is the number of exchanges between devices that lead up to it, one after another.

    A wave begins with its merges, so the gradients of all layers are merged together after the last is made. That
    keeps temporaries for longer, and is done only where they are few enough. `readers` has the peers that read a slot.
    """
    ready: dict[int, int] = {}
    ranks = []
    for stage in stages:
        needed = [read.slot for read in stage.inputs if read.slot in ready]
        wave = max((ready.get(slot, 0) for slot in (*needed, *awaited.get(id(stage), ()))), default=0)
        ranks.append((wave, not (isinstance(stage, MergeStage) and all(map(readers.get, needed)))))
        ready.update((read.slot, wave + bool(readers.get(read.slot))) for read, _ in stage.outputs)
    if ranks == sorted(ranks):
        return stages
    ordered = [stages[number] for number in sorted(range(len(stages)), key=ranks.__getitem__)]
    before, after = _peak_bytes(stages, kept), _peak_bytes(ordered, kept)
    return ordered if limits.fits(after) and after <= before + limits.tuning.release_bytes else stages


def with_streamed_results(stages: Sequence[Stage], limits: Limits) -> Sequence[Stage]:
    """A run that stores far more than the caches hold writes past them what it does not read again."""
    stored = sum(read.layout.shard_size * dtype.itemsize for stage in stages for read, dtype in stage.outputs)
    if stored <= limits.tuning.streamed_caches * limits.tuning.cached_bytes:
        return stages
    used = {read.slot for stage in stages for read in stage.inputs}
    return [
        replace(stage, streams=True)
        if isinstance(stage, ComputeStage) and used.isdisjoint(read.slot for read, _ in stage.outputs)
        else stage
        for stage in stages
    ]


def _peak_bytes(stages: Sequence[Stage], kept: Collection[int]) -> int:
    """Of the arrays that the run makes, on one device, if each goes after its last stage."""
    last = {read.slot: number for number, stage in enumerate(stages) for read in stage.inputs}
    freed, total, peak = [0] * len(stages), 0, 0
    for number, stage in enumerate(stages):
        for read, dtype in stage.outputs:
            total += (nbytes := read.layout.shard_size * dtype.itemsize)
            if read.slot not in kept:
                freed[last.get(read.slot, number)] += nbytes
        peak = max(peak, total)
        total -= freed[number]
    return peak
