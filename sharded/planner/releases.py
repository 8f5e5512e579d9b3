"""Decides when a run frees its temporaries."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from sharded.planner.traffic.box_table import holdings
from sharded.planner.traffic.transfers import Transfer
from sharded.sharding.layout import united
from sharded.stages.limits import Limits
from sharded.stages.schedule import Halo, Release
from sharded.stages.stage import Stage

_LARGEST_HALO = 1 / 8
"""Of its shard."""


def releases_of(
    stages: Sequence[Stage],
    readers: Mapping[int, frozenset[int]],
    kept: set[int],
    limits: Limits,
    transfers: Mapping[int, Sequence[Transfer]] | None = None,
) -> tuple[tuple[Release, ...], tuple[int, ...]]:
    """A temporary goes after its last stage, so that its buffers are used again while they are in the caches.

    What peers read stays until a wait for them is worthwhile: all of it, or a halo if the `transfers` show that.
    """
    sizes: dict[int, int] = {}
    last_stage: dict[int, int] = {}
    for number, stage in enumerate(stages):
        for read, dtype in stage.outputs:
            sizes[read.slot] = read.layout.shard_size * dtype.itemsize
            last_stage[read.slot] = number
        last_stage.update((read.slot, number) for read in stage.inputs)
    ending = defaultdict(list)
    for slot in sizes.keys() - kept:
        ending[last_stage[slot]].append(slot)

    releases: list[Release] = []
    waiting: list[int] = []
    waiting_bytes = 0.0
    halo_for, in_order = functools.cache(functools.partial(halo_of, 0)), functools.cache(lambda own: tuple(sorted(own)))
    for number in range(len(stages)):
        private = [slot for slot in ending[number] if not readers.get(slot)]
        halos, is_last = [], number + 1 == len(stages)
        for slot in filter(readers.get, ending[number]):
            is_worthwhile = not is_last and sizes[slot] >= limits.tuning.trimmed_bytes
            halo = halo_for(tuple([x.model or x for x in transfers[slot]])) if transfers and is_worthwhile else None
            halos += [halo._replace(slot=slot)] if halo else []
            waiting.append(slot)
            waiting_bytes += sizes[slot] * (halo.share if halo else 1)
        if not is_last and waiting_bytes > min(limits.memory // 8, limits.tuning.release_bytes):
            peers = in_order(united([readers[slot] for slot in waiting]))
            releases.append(Release((*private, *waiting), peers))
            waiting, waiting_bytes = [], 0
        else:
            releases.append(Release(tuple(private), (), tuple(halos)))
    return tuple(releases), tuple(waiting)


def halo_of(slot: int, transfers: Sequence[Transfer]) -> Halo | None:
    """How far the readers of an array reach beyond their own shards of it, if that is not far."""
    layout = transfers[0].source.layout
    held, depths = holdings(layout), np.zeros(len(layout.shape), np.int64)
    for transfer in transfers:
        device, start, length, step = transfer.requests.rows(transfer.requests.length.all(axis=1))
        row = np.searchsorted(held.device, device).clip(max=len(held.device) - 1)
        if transfer.share is not None or transfer.source.layout != layout or (held.device[row] != device).any():
            return None
        beyond = np.maximum(held.low[row] - start, start + (length - 1) * step + 1 - held.high[row])
        depths = np.maximum(depths, beyond.max(axis=0, initial=0))
    halo = Halo(slot, layout, tuple(depths.tolist()))
    return halo if halo.share <= _LARGEST_HALO else None
