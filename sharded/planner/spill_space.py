"""The least disk space that a schedule needs for spilling. `explain` gives the most."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from sharded.planner.traffic.box_table import holdings
from sharded.sharding.layout import Layout
from sharded.stages.control import ControlStage
from sharded.stages.kinds import ComputeStage, GatherStage, ScatterStage, ShuffleStage, SortStage
from sharded.stages.limits import Limits
from sharded.stages.loop import Loop, Read
from sharded.stages.needs import edited_step
from sharded.stages.schedule import Release
from sharded.stages.stage import Stage


def least_spill(stages: Sequence[Stage], releases: Sequence[Release], limits: Limits) -> dict[int, int]:
    """For each device that must spill: how much, when its host has the most on disk.

    Only arrays that the run is sure to make count, until their release. Its inputs may be on disk already.
    """
    arrays = [_new_arrays(stage) for stage in stages]
    most = sum(read.layout.shard_size * dtype.itemsize for own in arrays for read, dtype in own)
    if most <= limits.room(0):
        return {}
    hosts = limits.host_numbers
    stored, least = np.zeros((2, len(hosts)))
    most_on_host = np.bincount(hosts, least)

    @functools.cache
    def shard_bytes(layout: Layout, itemsize: int) -> np.ndarray:
        held = holdings(layout)
        return np.bincount(held.device, (held.high - held.low).prod(axis=1, dtype=float) * itemsize, len(hosts))

    shards: dict[int, np.ndarray] = {}
    for release, own in zip(releases, arrays):
        for read, dtype in own:
            shards[read.slot] = shard_bytes(read.layout, dtype.itemsize)
            stored += shards[read.slot]
        if own and stored.max() > limits.room(0):
            on_host = np.bincount(hosts, spilled := np.maximum(0, stored - limits.room(0)))
            if (is_more := on_host > most_on_host).any():
                least, most_on_host = np.where(is_more[hosts], spilled, least), np.maximum(on_host, most_on_host)
        for slot in release.freed:
            if slot in shards:
                stored -= shards.pop(slot)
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
