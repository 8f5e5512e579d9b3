"""Finds what each stage pulls from other devices, names the collective that this amounts to, and counts its bytes."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sharded.graph import primitives as p
from sharded.planner.reads import SweepReads
from sharded.planner.requests import Requests, shards_of, unstrided
from sharded.planner.stages import Merge, Read, ScanStage, ShuffleStage, Stage, Sweep, state_dtype


@dataclass(frozen=True, eq=False)
class Transfer:
    """Every new plan needs `readers`. The rest is worked out only for a plan that is explained."""

    source: Read
    itemsize: int
    requests: Requests
    """Boxes that cover all that each device asks for."""
    origin: int
    known_kind: str | None = None
    share: float | None = None
    """Where the data decides: the part of its box that a device takes, if indices are evenly spread."""
    recount: Callable[[Requests], Counter[int] | None] | None = None
    """Gives the elements that each device fetches, where its blocks may ask for some of them twice."""

    @cached_property
    def _elsewhere(self) -> np.ndarray:
        return self.requests.elsewhere(self.source.layout)

    @cached_property
    def readers(self) -> set[int]:
        """Every device that may fetch any of it."""
        return set(self.requests.device[self._elsewhere > 0].tolist())

    @cached_property
    def _recounted(self) -> Counter[int] | None:
        return self.recount(self.requests) if self.recount else None

    @property
    def exact(self) -> bool:
        return self.share is None and (self.recount is None or self._recounted is not None)

    @cached_property
    def received(self) -> dict[int, int]:
        """Bytes for each device that fetches any."""
        if (counts := self._recounted) is None:
            counts = Counter()
            for device, count in zip(self.requests.device.tolist(), self._elsewhere.tolist()):
                counts[device] += count if self.share is None else math.ceil(count * self.share)
        return {device: count * self.itemsize for device, count in counts.items() if count}

    @property
    def kind(self) -> str:
        return self.known_kind or _kind(self.source, self.requests, self._elsewhere > 0)


def transfers_of(stage: Stage) -> list[Transfer]:
    transfers = [transfer for sweep in stage.sweeps for transfer in _sweep_transfers(sweep)]
    if isinstance(stage, Merge):
        transfers.append(_merge_transfer(stage))
    elif isinstance(stage, ScanStage) and stage.carries:
        transfers.append(_carry_transfer(stage, stage.carries))
        if stage.relay and stage.op.associative:  # ordinary data never needs it
            transfers.append(Transfer(stage.relay, 0, transfers[-1].requests, stage.origin, share=0))
    elif isinstance(stage, ShuffleStage):
        for source, dtype in stage.exchanged:
            elements = math.prod(source.layout.shape) / len(stage.target.layout.owners)
            transfers.append(_evenly(source, dtype, stage.target.layout.devices, elements, stage.origin))
    return [transfer for transfer in transfers if transfer.readers]


def _evenly(source: Read, dtype: np.dtype, devices: tuple[int, ...], elements: float, origin: int) -> Transfer:
    """Each device takes this many elements, from anywhere."""
    length = np.broadcast_to(np.array(source.layout.shape, np.int64), (len(devices), len(source.layout.shape)))
    requests = unstrided(np.array(devices), np.zeros_like(length), length)
    share = elements / max(1, math.prod(source.layout.shape))
    return Transfer(source, dtype.itemsize, requests, origin, "all_to_all", share)


def _merge_transfer(stage: Merge) -> Transfer:
    target, partial = stage.sink.target.layout, stage.sink.partial
    device, start, length, _ = shards_of(target)
    groups = np.array([(group.start, len(group)) for group in stage.groups])
    own = groups[start[:, 0] if partial else np.zeros_like(device)]
    lanes = slice(int(partial), None)
    requests = unstrided(device, np.c_[own[:, 0], start[:, lanes]], np.c_[own[:, 1], length[:, lanes]])
    scatters = not partial and target.grid != stage.source.layout.grid[1:] and len(target.owners) > 1
    kind = "reduce_scatter" if scatters else "tree_reduce"
    return Transfer(stage.source, state_dtype(stage.sink.monoid).itemsize, requests, stage.origin, kind)


def _carry_transfer(stage: ScanStage, carries: Read) -> Transfer:
    requests = shards_of(carries.layout)
    requests = requests.rows(requests.start[:, 0] > 0)
    if stage.op.associative:
        requests.length[:, 0] = requests.start[:, 0]
    requests.start[:, 0] -= requests.length[:, 0]
    kind = "all_gather" if stage.op.associative else "permute"
    return Transfer(carries, stage.carry_dtype.itemsize, requests, stage.origin, kind)


def _sweep_transfers(sweep: Sweep) -> list[Transfer]:
    steps, reads = sweep.steps, SweepReads(sweep)
    if not reads.sources:
        return []
    transfers = []
    for index, requests in sorted(reads.by_shard().items()):
        step, recount = steps[index], functools.partial(reads.fetched, index)
        transfers.append(Transfer(reads.sources[index], step.dtype.itemsize, requests, step.origin, recount=recount))
    for step in steps:
        if isinstance(step.op, p.Gather):
            elements = math.prod(step.shape) / len(sweep.layout.owners)
            for index in sorted(_sources_of(sweep, step.inputs[0]).intersection(reads.sources)):
                source, dtype = reads.sources[index], steps[index].dtype
                transfers.append(_evenly(source, dtype, sweep.layout.devices, elements, step.origin))
    return transfers


def _sources_of(sweep: Sweep, index: int) -> set[int]:
    below = {index}
    for later in range(index, -1, -1):
        if later in below:
            below.update(sweep.steps[later].inputs)
    return below


def _kind(source: Read, requests: Requests, remote: np.ndarray) -> str:
    """Names a transfer from the shape of its boxes, of which the `remote` ones are partly elsewhere."""
    layout, length = source.layout, requests.length
    shard, extent = np.array(layout.largest_shard), (length - 1) * requests.step + 1
    several = requests.cells_met(layout)[1] > 1
    if (several & ((extent == layout.shape) | (2 * extent > 3 * shard)))[remote].any():
        longest = length.max(axis=0)
        narrower = np.where(np.array(layout.grid) == 1, longest < shard, 3 * longest <= 2 * shard)
        differ = np.ptp(requests.start, axis=0) >= longest
        return "all_to_all" if (narrower & differ).any() else "all_gather"
    # Replicas of a permutation ask for the same boxes, but then there are no more of them than there are owners.
    askers = np.unique(np.c_[requests.start, length, np.zeros_like(requests.device)], axis=0, return_counts=True)[1]
    scattered = len(layout.owners) == 1 and len(length) > 1
    return "broadcast" if scattered or askers.max() > len(layout.owners[0]) else "permute"
