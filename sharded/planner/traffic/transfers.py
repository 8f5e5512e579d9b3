"""Finds what each stage pulls from other devices, names the collective that this amounts to, and counts its bytes."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sharded.graph.primitives import Dynamic
from sharded.planner.traffic.box_table import BoxTable, shards_of, unstrided
from sharded.planner.traffic.remote_reads import LoopReads
from sharded.sharding.layout import set_of, united
from sharded.stages.control import BranchStage, ControlStage, RepeatStage, SerialStage
from sharded.stages.kinds import (
    ComputeStage,
    GatherStage,
    LookUpStage,
    MergeStage,
    RankedStage,
    RoutingStage,
    ScanStage,
    ScatterStage,
    SelectStage,
    ShuffleStage,
    SortStage,
)
from sharded.stages.loop import Loop, Read
from sharded.stages.needs import starts_of
from sharded.stages.stage import Stage, once_for_each_model


@dataclass(frozen=True, eq=False)
class Transfer:
    """Every new plan needs `readers`. The rest is worked out only for a plan that is explained."""

    source: Read
    itemsize: int
    requests: BoxTable
    """Boxes that cover all that each device asks for."""
    origin: int
    known_kind: str | None = None
    share: float | None = None
    """Where the data decides: the part of its box that a device takes, if indices are evenly spread."""
    recount: Callable[[], Counter[int] | None] | None = None
    """Gives the elements that each device fetches, where its blocks may ask for some of them twice."""
    companions: Sequence[Read] = ()
    """The other arrays of a reduction's state, of which the same boxes travel. `itemsize` includes them."""
    model: Transfer | None = None
    """The same transfer in the model of its stage, which has the same boxes and bytes."""

    @cached_property
    def _elsewhere(self) -> np.ndarray:
        return self.requests.elsewhere(self.source.layout)

    @cached_property
    def readers(self) -> frozenset[int]:
        """Every device that may fetch any of it."""
        return self.model.readers if self.model else set_of(tuple(self.requests.device[self._elsewhere > 0].tolist()))

    @cached_property
    def _recounted(self) -> Counter[int] | None:
        return self.model._recounted if self.model else self.recount() if self.recount else None

    @property
    def exact(self) -> bool:
        return self.share is None and (self.recount is None or self._recounted is not None)

    @cached_property
    def received(self) -> dict[int, int]:
        """Bytes for each device that fetches any."""
        if self.model:
            return self.model.received
        if (counts := self._recounted) is None:
            counts = Counter()
            for device, count in zip(self.requests.device.tolist(), self._elsewhere.tolist()):
                counts[device] += count if self.share is None else math.ceil(count * self.share)
        return {device: count * self.itemsize for device, count in counts.items() if count}

    @cached_property
    def pattern(self) -> Hashable:
        """Equal for transfers in which the same devices take the same boxes and bytes of the same layout."""
        if self.model:
            return self.model.pattern
        digest = hashlib.sha256()
        for column in *self.requests, *(np.fromiter(own, float) for own in (self.received, self.received.values())):
            digest.update(np.ascontiguousarray(column))
        return self.source.layout, len(self.requests.device), digest.digest()

    @cached_property
    def kind(self) -> str:
        if self.model:
            return self.model.kind
        return self.known_kind or _kind(self.source, self.requests, self._elsewhere > 0)


def transfers_of(stage: Stage) -> list[Transfer]:
    transfers = [transfer for loop in stage.loops for transfer in _loop_transfers(loop)]
    transfers += _start_transfers(stage) if stage.is_dynamic else ()
    return [transfer for transfer in (*transfers, *OWN_TRANSFERS[type(stage)](stage)) if transfer.readers]


class Traffic:
    """Gives `transfers_of` the stages of one plan, and works them out once for each model."""

    def __init__(self) -> None:
        self._of_model = once_for_each_model(transfers_of)

    def of(self, stage: Stage) -> list[Transfer]:
        if not (transfers := self._of_model(stage)) or (model := stage.model) is None:
            return transfers
        reads = {theirs.slot: ours for theirs, ours in zip(model.inputs, stage.inputs)}
        origins = dict(zip(_origins(model), _origins(stage)))
        return [
            replace(
                each,
                source=reads[each.source.slot],
                origin=origins[each.origin],
                companions=[reads[own.slot] for own in each.companions],
                model=each,
            )
            for each in transfers
        ]


def _origins(stage: Stage) -> list[int]:
    return [stage.origin, *[step.origin for loop in stage.loops for step in loop.steps]]


def _start_transfers(stage: Stage) -> list[Transfer]:
    """Every device of a stage reads all its starts."""
    steps = [loop.steps[own] for loop in stage.loops for index in loop.dynamic for own in starts_of(loop.steps[index])]
    devices = tuple(sorted(stage.devices))
    return [_evenly(x.op, x.dtype, devices, 1, x.origin) for x in steps if isinstance(x.op, Read)]


def peer_transfers(stages: Sequence[Stage]) -> dict[int, list[Transfer]]:
    """Those of each slot."""
    transfers: dict[int, list[Transfer]] = {}
    for transfer in itertools.chain.from_iterable(map(Traffic().of, stages)):
        for source in (transfer.source, *transfer.companions):
            transfers.setdefault(source.slot, []).append(transfer)
    return transfers


def readers_of(transfers: dict[int, list[Transfer]]) -> dict[int, frozenset[int]]:
    """For each slot, the devices that may fetch any of it from another."""
    return defaultdict(frozenset, {slot: united([each.readers for each in own]) for slot, own in transfers.items()})


def peer_readers(stages: Sequence[Stage]) -> dict[int, frozenset[int]]:
    return readers_of(peer_transfers(stages))


def _shuffle_transfers(stage: ShuffleStage) -> list[Transfer]:
    target = stage.target.layout
    return [
        _evenly(source, dtype, target.devices, math.prod(source.layout.shape) / len(target.owners), stage.origin)
        for source, dtype in stage.pieces
    ]


def _ranked_transfers(stage: RankedStage) -> list[Transfer]:
    """Its notes have no blocks, but they must not be freed early."""
    devices, count = stage.members, stage.target.layout.shard_size
    notes = [_evenly(source, np.dtype(bool), devices, 0, stage.origin) for source in stage.notes]
    if len(mergers := stage.target.layout.devices) < len(devices):
        notes.append(_evenly(stage.pieces[0][0], np.dtype(bool), devices, 0, stage.origin))
    return notes + [_evenly(source, dtype, mergers, count, stage.origin) for source, dtype in stage.pieces]


def _table_transfers(stage: LookUpStage) -> list[Transfer]:
    devices, (length,) = stage.target.layout.devices, stage.loop.layout.shape
    return [_evenly(source, dtype, devices, length, stage.origin) for source, dtype in stage.pieces]


def _route_transfers(stage: RoutingStage) -> list[Transfer]:
    """Each device takes its share of the records from every sender, and of their rows the part that it owns."""
    transfers = []
    for route in stage.routes:
        device, start, length, _ = shards_of(route.layout)
        share = 1 / math.prod(route.layout.grid[: route.rank])
        for source, dtype in route.pieces:
            axes = slice(route.rank - 1, route.rank - 1 + len(source.layout.shape))
            requests = unstrided(device, start[:, axes].copy(), length[:, axes].copy())
            requests.start[:, 0], requests.length[:, 0] = 0, source.layout.shape[0]
            transfers.append(Transfer(source, dtype.itemsize, requests, stage.origin, "all_to_all", share))
        if route.records.layout.grid[0] > 1:  # any device may pass its notes on
            transfers.append(_evenly(route.records, np.dtype(bool), stage.members, 0, stage.origin))
    return transfers


def _gather_transfers(stage: GatherStage) -> list[Transfer]:
    """Shuffled indices never read the table themselves, but it must not be freed early."""
    devices, byte = stage.loop.layout.devices, np.dtype(np.uint8)
    return _route_transfers(stage) + [_evenly(x, byte, devices, 0, stage.origin) for x in stage.table.reads.values()]


def _evenly(source: Read, dtype: np.dtype, devices: tuple[int, ...], elements: float, origin: int) -> Transfer:
    """Each device takes this many elements, from anywhere."""
    length = np.broadcast_to(np.array(source.layout.shape, np.int64), (len(devices), len(source.layout.shape)))
    requests = unstrided(np.array(devices), np.zeros_like(length), length)
    share = elements / max(1, math.prod(source.layout.shape))
    return Transfer(source, dtype.itemsize, requests, origin, "all_to_all", share)


def _merge_transfers(stage: MergeStage) -> list[Transfer]:
    target, partial = stage.sink.target.layout, stage.sink.partial
    device, start, length, _ = shards_of(target)
    groups = np.array([(group.start, len(group)) for group in stage.groups])
    own = groups[start[:, 0] if partial else np.zeros_like(device)]
    fibers = slice(int(partial), None)
    requests = unstrided(device, np.hstack([own[:, :1], start[:, fibers]]), np.hstack([own[:, 1:], length[:, fibers]]))
    scatters = target.grid[fibers] != stage.sources[0].layout.grid[1:] and math.prod(target.grid[fibers]) > 1
    kind = "reduce_scatter" if scatters else "tree_reduce"
    return [_state_transfer(stage.sources, stage.sink.part_itemsize, requests, stage.origin, kind)]


def _state_transfer(state: Sequence[Read], itemsize: int, requests: BoxTable, origin: int, kind: str) -> Transfer:
    return Transfer(state[0], itemsize, requests, origin, kind, companions=state[1:])


def _carry_transfers(stage: ScanStage) -> list[Transfer]:
    if (carries := stage.carries) is None:
        return []
    requests = shards_of(carries.layout)
    requests = requests.rows(requests.start[:, 0] > 0)
    if stage.totals and not stage.running:
        requests.length[:, 0] = requests.start[:, 0]
    requests.start[:, 0] -= requests.length[:, 0]
    if not stage.totals:
        return [Transfer(carries, stage.dtype.itemsize, requests, stage.origin, "permute")]
    transfers = [_state_transfer(stage.totals, stage.monoid.state_itemsize, requests, stage.origin, "all_gather")]
    if stage.running:
        running = zip(stage.running, stage.monoid.state_dtypes)
        transfers = [Transfer(source, dtype.itemsize, requests, stage.origin, "permute") for source, dtype in running]
    if stage.relay:  # ordinary data never needs it, but it must not be freed early
        transfers.append(Transfer(stage.relay, 0, requests, stage.origin, share=0))
    return transfers


def _control_transfers(stage: ControlStage) -> list[Transfer]:
    """What its bodies read counts as theirs, but must not be freed early."""
    transfers = [
        Transfer(source, dtype.itemsize, shards_of(layout), stage.origin)
        for (source, dtype), layout in ((stage.sources[number], layout) for number, layout in stage.fetches)
        if isinstance(source, Read)
    ]
    for body in stage.bodies:
        shared = [stage.sources[own] for slot, own in enumerate(body.reads) if slot in body.shared]
        readers = tuple(sorted(body.readers))
        for x, dtype in shared:
            if isinstance(x, Read):  # a branch in the body reads its index from one owner, though it have a replica
                transfers.append(
                    _evenly(replace(x, layout=x.layout.without_replicas()), dtype, readers, 0, stage.origin)
                )
    return transfers


OWN_TRANSFERS: dict[type, Callable[[Any], list[Transfer]]] = {
    ComputeStage: lambda stage: [],
    MergeStage: _merge_transfers,
    ScanStage: _carry_transfers,
    RankedStage: _ranked_transfers,
    LookUpStage: _table_transfers,
    **dict.fromkeys([SelectStage, SortStage], _shuffle_transfers),
    ScatterStage: _route_transfers,
    GatherStage: _gather_transfers,
    **dict.fromkeys([SerialStage, RepeatStage, BranchStage], _control_transfers),
}
"""What each kind of stage fetches besides the operands of its loops."""


def _loop_transfers(loop: Loop) -> list[Transfer]:
    steps, reads = loop.steps, LoopReads(loop)
    if not reads.sources:
        return []
    transfers = []
    moving = _moving_sources(loop)
    for index, requests in sorted(reads.by_shard.items()):
        step = steps[index]
        common = reads.sources[index], step.dtype.itemsize, requests, step.origin
        if moving[index]:
            share = moving[index] / max(moving[index], requests.length.prod(axis=1).sum())
            transfers.append(Transfer(*common, "permute", share))
        else:
            transfers.append(Transfer(*common, recount=functools.partial(reads.fetched, index)))
    for step in steps:
        for table in step.inputs[: step.needs.tables]:
            elements = math.prod(step.shape) / len(loop.layout.owners)
            for index in sorted(_sources_of(loop, table) & reads.sources.keys()):
                source, dtype = reads.sources[index], steps[index].dtype
                transfers.append(_evenly(source, dtype, loop.layout.devices, elements, step.origin))
    return transfers


def _moving_sources(loop: Loop) -> list[int]:
    """For each step, the size of the largest part at a dynamic start that is made from it."""
    steps, sizes = loop.steps, [0] * len(loop.steps)
    for index in range(max(loop.dynamic, default=-1), -1, -1):
        for source in steps[index].inputs:
            sizes[source] = max(sizes[source], sizes[index])
        if isinstance(steps[index].op, Dynamic):
            first = steps[index].inputs[0]
            sizes[first] = max(sizes[first], min(math.prod(steps[index].shape), math.prod(steps[first].shape)))
    return sizes


def _sources_of(loop: Loop, index: int) -> set[int]:
    below, stack = {index}, [index]
    while stack:
        fresh = set(loop.steps[stack.pop()].inputs) - below
        below |= fresh
        stack += fresh
    return below


def _kind(source: Read, requests: BoxTable, remote: np.ndarray) -> str:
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
