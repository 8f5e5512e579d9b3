"""What a loop reads of the arrays that devices hold: for whole shards, and exactly, block by block."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from sharded.graph import primitives as p
from sharded.planner.traffic.box_table import BoxTable, from_boxes, joined, shards_of
from sharded.sharding.box import Box, regular_cuts, split
from sharded.stages.ir import Loop, Read, Seam, Step, composed
from sharded.stages.needs import followed_box, input_boxes

MOST_PROBES = 10_000
"""How many boxes, beyond the shards themselves, an exact count may follow through a loop's steps."""

Path = tuple[p.ViewAxis | None, ...]
"""For each axis of a step, its index in terms of the loop's, as in a view. None stands for the whole axis."""


def _seam_cuts(span: range, seams: Iterable[Seam], axis: int) -> set[int]:
    cuts = {span.start, span.stop}
    for own, start, period, fixed in seams:
        if own == axis:
            first, last = span.start + start, span.stop + start
            points = (*regular_cuts(range(first, last), period), *(cut for cut in fixed if first < cut < last))
            cuts.update(point - start for point in points)
    return cuts


def subblocks(block: Box, seams: Sequence[Seam]) -> list[Box]:
    """The parts of a block that are evaluated one by one."""
    cuts = [_seam_cuts(span, seams, axis) for axis, span in enumerate(block)]
    if all(len(points) == 2 for points in cuts):
        return [block]
    return [cell for _, cell in split(block, list(map(sorted, cuts)))]


class LoopReads:
    """The reads of a loop that may need another device, by their step's number."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.seams = loop, loop.seams
        self.sources = {
            index: step.op
            for index, step in enumerate(loop.steps)
            if isinstance(step.op, Read) and not _is_everywhere(step.op, loop)
        }
        self._paths = _paths(loop) if self.sources else {}

    def by_shard(self) -> dict[int, BoxTable]:
        """What each device would ask for if its shard were one block. No block asks for anything outside that."""
        loop, asked = self.loop, {}
        in_place = {tuple((axis, 0, 1) for axis in range(len(loop.layout.shape)))}
        irregular: dict[int, list[tuple[int, Box]]] = {}
        for index, source in self.sources.items():
            if (paths := self._paths[index]) is None:
                irregular[index] = []
            elif paths and not (paths == in_place and source.layout == loop.layout):
                shards = shards_of(loop.layout)
                asked[index] = joined([_along(path, shards, source) for path in paths])
        for cell, owners in loop.layout.cells() if irregular else ():
            for index, box in boxes_read(loop, loop.layout.cell_box(cell), irregular):
                irregular[index] += [(device, box) for device in owners]
        return asked | {index: from_boxes(boxes, len(loop.steps[index].shape)) for index, boxes in irregular.items()}

    def fetched(self, index: int, by_shard: BoxTable) -> Counter[int] | None:
        """The elements that each device really fetches; None if there are too many blocks to tell."""
        paths, layout = self._paths[index], self.sources[index].layout
        counts: Counter[int] = Counter()
        if paths is not None and not any(itertools.starmap(_may_coincide, itertools.combinations(paths, 2))):
            shards = shards_of(self.loop.layout)
            for path in paths:
                elements = _along(path, shards, self.sources[index]).elsewhere(layout) * self._repeats(path, shards)
                counts.update(dict(zip(shards.device.tolist(), elements.tolist())))
            return +counts
        readers = np.unique(by_shard.device[by_shard.elsewhere(layout) > 0]).tolist()
        waiting = [(device, self.loop.layout.boxes[device]) for device in readers]
        for _ in range(len(readers) + MOST_PROBES):
            device, box = waiting.pop()
            count = sum(layout.count_elsewhere(own, device) for _, own in boxes_read(self.loop, box, [index]))
            if count and len(parts := self._parts(box)) > 1:  # parts that are all local are never looked into
                waiting += [(device, part) for part in parts]
            else:
                counts[device] += count
            if not waiting:
                return +counts
        return None

    def _parts(self, box: Box) -> list[Box]:
        """Two halves made of whole blocks, or else the cells of one block."""
        for axis, (span, block) in enumerate(zip(box, self.loop.block)):
            first, last = span.start // block, span[-1] // block
            if first < last:
                middle = (first + last + 1) // 2 * block
                halves = range(span.start, middle), range(middle, span.stop)
                return [(*box[:axis], half, *box[axis + 1 :]) for half in halves]
        return subblocks(box, self.seams)

    def _repeats(self, path: Path, shards: BoxTable) -> np.ndarray:
        """How many cells of each shard ask for the same box: all those along the axes that a path ignores."""
        repeats = np.ones(len(shards.device), np.int64)
        for axis in set(range(len(self.loop.block))) - {own[0] for own in path if own}:
            start, length, block = shards.start[:, axis], shards.length[:, axis], self.loop.block[axis]
            if any(seam.axis == axis for seam in self.seams):
                spans = list(map(range, start.tolist(), (start + length).tolist()))
                cuts = {own: {*regular_cuts(own, block), *_seam_cuts(own, self.seams, axis)} for own in set(spans)}
                repeats *= [len(cuts[span]) - 1 for span in spans]
            else:
                repeats *= (start + length - 1) // block - start // block + 1
        return repeats


def _is_everywhere(source: Read, loop: Loop) -> bool:
    return len(source.layout.owners) == 1 and set(source.layout.owners[0]).issuperset(loop.layout.devices)


def _paths(loop: Loop) -> dict[int, set[Path] | None]:
    """The ways in which each step is reached; None if one of them is more than slices, transposes and broadcasts."""
    paths: dict[int, set[Path] | None] = defaultdict(set)

    def reach(index: int, more: Iterable[Path] | None) -> None:
        known = paths[index]
        paths[index] = None if more is None or known is None else known.union(more)

    loop: Path = tuple((axis, 0, 1) for axis in range(len(loop.layout.shape)))
    for index, follows in loop.operands:
        reach(index, [composed(follows, loop)])
    for index, step in reversed(list(enumerate(loop.steps))):
        own = paths[index]
        for position in range(isinstance(step.op, p.Gather), len(step.inputs)) if own != set() else ():
            inner = [None] if own is None else [_input_path(step, loop.steps, position, path) for path in own]
            reach(step.inputs[position], None if None in inner else inner)  # type: ignore[arg-type]
    return paths


def _input_path(step: Step, steps: Sequence[Step], position: int, path: Path) -> Path | None:
    op = step.op
    if not isinstance(op, p.View):
        has_halo = isinstance(op, p.Blockwise) and op.halo
        return None if step.follows is None or has_halo else composed(step.follows[position], path)
    inner: list[p.ViewAxis | None] = []
    for (axis, start, stride), length in zip(op.axes, steps[step.inputs[0]].shape):
        if axis is None:
            inner.append((None, start, 0))
        elif (outer := path[axis]) is not None:
            inner.append((outer[0], start + stride * outer[1], stride * outer[2]))
        elif (start, stride, step.shape[axis]) == (0, 1, length):
            inner.append(None)
        elif step.shape[axis] == 1:
            inner.append((None, start, 0))
        else:
            return None
    return tuple(inner)


def _may_coincide(a: Path, b: Path) -> bool:
    """Whether some block might ask for one box along both paths, and so fetch it once."""
    return not any(x and y and x[::2] == y[::2] and x[1] != y[1] for x, y in zip(a, b))


def _along(path: Path, shards: BoxTable, source: Read) -> BoxTable:
    start, length, step = np.ones((3, len(shards.device), len(path)), np.int64)
    for axis, own in enumerate(path):
        if own is None:
            start[:, axis], length[:, axis] = 0, source.layout.shape[axis]
        elif own[0] is None:
            start[:, axis] = own[1]
        else:
            first, count = shards.start[:, own[0]], shards.length[:, own[0]]
            start[:, axis] = own[1] + own[2] * (first if own[2] > 0 else first + count - 1)
            length[:, axis], step[:, axis] = count, max(1, abs(own[2]))
    return BoxTable(shards.device, start, length, step)


def boxes_read(loop: Loop, box: Box, wanted: Collection[int]) -> list[tuple[int, Box]]:
    """The distinct boxes of the `wanted` steps that evaluating a box of the loop reads."""
    demands: dict[int, dict[Box, None]] = defaultdict(dict)
    for index, follows in loop.operands if all(box) else ():
        demands[index][followed_box(follows, box, loop.steps[index].shape)] = None
    reads = []
    for index in reversed(range(min(wanted), len(loop.steps))):
        for own in filter(all, demands.get(index, ())):
            if index in wanted:
                reads.append((index, own))
            for source, needed in input_boxes(loop.steps[index], loop.steps, own):
                demands[source][needed] = None
    return reads
