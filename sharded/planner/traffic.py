"""Counts the bytes that each stage pulls from other devices, and names the collective that this amounts to."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from sharded.graph import primitives as p
from sharded.planner.demand import followed_box, input_boxes
from sharded.planner.stages import Merge, Read, ScanStage, ShuffleStage, Stage, Sweep, state_dtype
from sharded.sharding.box import Box, size_of, split_span


@dataclass(frozen=True)
class Transfer:
    kind: str
    source: Read
    received: dict[int, int]
    """Bytes for each device that fetches any."""
    origin: int
    exact: bool = True
    """False where the data decides, and evenly spread indices are assumed."""

    @property
    def bytes(self) -> int:
        return sum(self.received.values())


def transfers_of(stage: Stage) -> list[Transfer]:
    transfers = [transfer for sweep in stage.sweeps for transfer in _sweep_transfers(sweep, stage.origin)]
    if isinstance(stage, Merge):
        transfers.append(_merge_transfer(stage))
    elif isinstance(stage, ScanStage) and stage.carries:
        transfers.append(_carry_transfer(stage, stage.carries))
    elif isinstance(stage, ShuffleStage):
        for source, dtype in stage.exchanged:
            received = _evenly(source, stage.target.layout.devices, math.prod(source.layout.shape) * dtype.itemsize)
            transfers.append(Transfer("all_to_all", source, received, stage.origin, exact=False))
    return [transfer for transfer in transfers if transfer.received]


def _evenly(source: Read, devices: tuple[int, ...], nbytes: int) -> dict[int, int]:
    layout = source.layout
    shares = {device: 1 - (device in layout.boxes) / len(layout.owners) for device in devices}
    return {device: math.ceil(share * nbytes / len(devices)) for device, share in shares.items() if share}


def _merge_transfer(stage: Merge) -> Transfer:
    target, itemsize = stage.sink.target.layout, state_dtype(stage.sink.monoid).itemsize
    received = {}
    for device, box in target.boxes.items():
        needed = (stage.groups[box[0].start], *box[1:]) if stage.sink.partial else (stage.groups[0], *box)
        if count := stage.source.layout.count_elsewhere(needed, device):
            received[device] = count * itemsize
    scatters = not stage.sink.partial and target.grid != stage.source.layout.grid[1:] and len(target.owners) > 1
    return Transfer("reduce_scatter" if scatters else "tree_reduce", stage.source, received, stage.origin)


def _carry_transfer(stage: ScanStage, carries: Read) -> Transfer:
    received = {}
    itemsize = stage.carry_dtype.itemsize
    for device, (part, *lanes) in carries.layout.boxes.items():
        earlier = part.start if stage.op.associative else min(1, part.start)
        if count := earlier * size_of(tuple(lanes)):
            received[device] = count * itemsize
    return Transfer("all_gather" if stage.op.associative else "permute", carries, received, stage.origin)


def _sweep_transfers(sweep: Sweep, origin: int) -> list[Transfer]:
    steps, devices = sweep.steps, sweep.layout.devices
    remote = {
        index: step.op
        for index, step in enumerate(steps)
        if isinstance(step.op, Read) and not _is_everywhere(step.op, devices)
    }
    if not remote:
        return []
    received: dict[int, Counter[int]] = defaultdict(Counter)
    asked: dict[int, list[Box]] = defaultdict(list)
    for device, shard in sweep.layout.boxes.items():
        if all(shard):
            for index, box in _boxes_read(sweep, shard):
                if index in remote:
                    count = remote[index].layout.count_elsewhere(box, device)
                    asked[index].insert(0 if count and index not in received else len(asked[index]), box)
                    if count:
                        received[index][device] += count * steps[index].dtype.itemsize
    transfers = [Transfer(_kind(remote[i], asked[i]), remote[i], dict(each), origin) for i, each in received.items()]
    for step in steps:
        if isinstance(step.op, p.Gather):
            nbytes = math.prod(step.shape) * step.dtype.itemsize
            for index in _sources_of(sweep, step.inputs[0]).intersection(remote):
                guess = _evenly(remote[index], devices, nbytes)
                transfers.append(Transfer("all_to_all", remote[index], guess, step.origin, exact=False))
    return transfers


def _is_everywhere(source: Read, devices: tuple[int, ...]) -> bool:
    return len(source.layout.owners) == 1 and source.layout.boxes.keys() >= set(devices)


def _sources_of(sweep: Sweep, index: int) -> set[int]:
    below = {index}
    for later in range(index, -1, -1):
        if later in below:
            below.update(sweep.steps[later].inputs)
    return below


def _boxes_read(sweep: Sweep, shard: Box) -> list[tuple[int, Box]]:
    demands: dict[int, dict[Box, None]] = defaultdict(dict)
    for index, follows in sweep.operands:
        demands[index][followed_box(follows, shard, sweep.steps[index].shape)] = None
    reads = []
    for index in reversed(range(len(sweep.steps))):
        step = sweep.steps[index]
        for box in filter(all, demands.get(index, ())):
            if isinstance(step.op, Read):
                reads.append((index, box))
            for source, needed in input_boxes(step, sweep.steps, box):
                demands[source][needed] = None
    return reads


def _kind(source: Read, boxes: list[Box]) -> str:
    """Names a transfer from the boxes that its devices ask for, the first of which is partly elsewhere."""
    layout, box = source.layout, boxes[0]
    gathered = any(
        len(split_span(span, cuts)) > 1 and (len(span) == cuts[-1] or 2 * len(span) > 3 * shard)
        for span, cuts, shard in zip(box, layout.cuts, layout.largest_shard)
    )
    if gathered:
        divided = any(
            len(span) < shard and len({each[axis] for each in boxes}) > 1
            for axis, (span, shard) in enumerate(zip(box, layout.largest_shard))
            if layout.grid[axis] == 1
        )
        return "all_to_all" if divided else "all_gather"
    return "broadcast" if boxes.count(box) > 1 or (len(layout.owners) == 1 and len(boxes) > 1) else "permute"
