"""The least disk space that a schedule needs for spilling. `explain` gives the most."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sharded.planner.traffic.box_table import holdings
from sharded.stages.control import ControlStage
from sharded.stages.ir import (
    ComputeStage,
    GatherStage,
    Loop,
    Read,
    Release,
    ScatterStage,
    ShuffleStage,
    SortStage,
    Stage,
)
from sharded.stages.limits import Limits
from sharded.stages.needs import edited_step


def least_spill(stages: Sequence[Stage], releases: Sequence[Release], limits: Limits) -> dict[int, int]:
    """For each device that must spill: how much, when its host has the most on disk.

    Only arrays that the run is sure to make count, until their release. Its inputs may be on disk already.
    """
    arrays = [_new_arrays(stage) for stage in stages]
    most = sum(read.layout.shard_size * dtype.itemsize for own in arrays for read, dtype in own)
    if most <= limits.room(0):
        return {}
    hosts = np.unique(limits.hosts, return_inverse=True)[1]
    stored, least = np.zeros((2, len(hosts)))
    shards: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for release, own in zip(releases, arrays):
        for read, dtype in own:
            held = holdings(read.layout)
            shards[read.slot] = held.device, (held.high - held.low).prod(axis=1, dtype=float) * dtype.itemsize
            stored[held.device] += shards[read.slot][1]
        spilled = np.maximum(0, stored - limits.room(0))
        least = np.where((np.bincount(hosts, spilled) > np.bincount(hosts, least))[hosts], spilled, least)
        for devices, nbytes in map(shards.pop, shards.keys() & release.freed):
            stored[devices] -= nbytes
    return {device: int(nbytes) for device, nbytes in enumerate(least.tolist()) if nbytes}


def _new_arrays(stage: Stage) -> Sequence[tuple[Read, np.dtype]]:
    """The outputs that take all their size in new blocks: no changed copy, and no pieces that the data decides."""
    if isinstance(stage, ControlStage):
        return stage.results[stage.carries :] if stage.is_loop else ()
    if isinstance(stage, ComputeStage):
        return () if len(stage.calls) == 1 and stage.calls[0].is_copy and _may_share(stage.loop) else stage.outputs
    if isinstance(stage, ScatterStage):
        return () if _may_share(stage.base) else stage.results
    if isinstance(stage, ShuffleStage | GatherStage) and not isinstance(stage, SortStage):
        return stage.results
    return stage.outputs


def _may_share(loop: Loop) -> bool:
    """Whether its result can take over blocks of a stored array."""
    return isinstance(edited_step(loop.steps, loop.operands[0][0]).op, Read)
