"""What a loop reads of the arrays that devices hold: for whole shards, and exactly, block by block."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from functools import cached_property

import numpy as np

from sharded.planner.traffic.box_table import BoxTable, from_boxes, joined, shards_of
from sharded.sharding.box import Box, blocks, regular_cuts
from sharded.sharding.index_map import WHOLE, IndexMap
from sharded.sharding.layout import Layout
from sharded.stages.ir import Loop, Read, seam_cuts
from sharded.stages.needs import Step, boxes_needed

MOST_PROBES = 10_000
"""How many boxes, beyond the shards themselves, an exact count may follow for each of a loop's first few sources."""


class LoopReads:
    """The reads of a loop that may need another device, by their step's number."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.seams = loop, loop.seams
        is_everywhere = {layout: _is_everywhere(layout, loop) for layout in {x.layout for x in loop.reads.values()}}
        self.sources = {index: read for index, read in loop.reads.items() if not is_everywhere[read.layout]}
        self._paths = _paths(loop) if self.sources else {}

    @cached_property
    def by_shard(self) -> dict[int, BoxTable]:
        """What each device would ask for if its shard were one block. No block asks for anything outside that."""
        loop, asked = self.loop, {}
        in_place = {IndexMap.identity(len(loop.block))}
        irregular: dict[int, list[tuple[int, Box]]] = {}
        for index, source in self.sources.items():
            if (paths := self._paths[index]) is None:
                irregular[index] = []
            elif paths and not (paths == in_place and source.layout == loop.layout):
                asked[index] = joined([_along(path, self._shards, source) for path in paths])
        for cell, owners in loop.layout.cells() if irregular else ():
            for index, box in boxes_needed(loop.steps, loop.operands, loop.layout.cell_box(cell), irregular):
                irregular[index] += [(device, box) for device in owners]
        return asked | {index: from_boxes(boxes, len(loop.steps[index].shape)) for index, boxes in irregular.items()}

    @cached_property
    def _shards(self) -> BoxTable:
        return shards_of(self.loop.layout)

    def fetched(self, index: int) -> Counter[int] | None:
        """The elements that each device really fetches; None if there are too many blocks to tell."""
        if not self._has_formula(index):
            return None if self._probed is None else self._probed[index]
        counts: Counter[int] = Counter()
        source, shards = self.sources[index], self._shards
        for path in self._paths[index] or ():
            repeats = 1 if (index, path) in self.loop.fixed else self._repeats(path, shards)
            elements = _along(path, shards, source).elsewhere(source.layout) * repeats
            counts.update(dict(zip(shards.device.tolist(), elements.tolist())))
        return +counts

    def _has_formula(self, index: int) -> bool:
        if (paths := self._paths[index]) is None:
            return False
        shifts = defaultdict(list)  # of one path, which never coincide
        for path in paths:
            shifts[tuple(own._replace(start=0) for own in path)].append(path)
        pairs = (pair for kinds in itertools.combinations(shifts.values(), 2) for pair in itertools.product(*kinds))
        return not any(itertools.starmap(_may_coincide, pairs))

    @cached_property
    def _probed(self) -> dict[int, Counter[int]] | None:
        """`fetched` for all the reads that have no formula, by one walk over the blocks."""
        counts: dict[int, Counter[int]] = {index: Counter() for index in self.by_shard if not self._has_formula(index)}
        readers: set[int] = set()
        for index in counts:
            requests = self.by_shard[index]
            readers.update(requests.device[requests.elsewhere(self.sources[index].layout) > 0].tolist())
        loop = self.loop
        waiting = [(device, loop.layout.boxes[device]) for device in readers]
        left = MOST_PROBES * min(len(counts), 4) + sum(len(self.by_shard[index].device) for index in counts)
        fixed = {device: loop.fixed_boxes(device) for device in readers}
        kept: set[tuple[int, int, Box]] = set()
        while waiting and left >= 0:
            device, box = waiting.pop()
            needed = boxes_needed(loop.steps, loop.operands, box, counts)
            left -= max(1, len(needed))
            needed = [(i, own) for i, own in needed if (device, i, own) not in kept]
            remote = [(i, n) for i, own in needed if (n := self.sources[i].layout.count_elsewhere(own, device))]
            if remote and len(parts := self._parts(box, len(remote))) > 1:  # no all-local part is looked into
                waiting += [(device, part) for part in parts]
            else:
                kept.update((device, *each) for each in fixed[device].intersection(needed))
                for index, count in remote:
                    counts[index][device] += count
        return None if waiting else counts

    def _parts(self, box: Box, remote: int) -> list[Box]:
        """Two halves made of whole blocks; all its blocks, if it has about as many `remote` boxes; or its subblocks."""
        if 1 < len(few := list(itertools.islice(blocks(box, self.loop.block), 8 * remote))) < 8 * remote:
            return few
        for axis, (span, block) in enumerate(zip(box, self.loop.block)):
            first, last = span.start // block, span[-1] // block
            if first < last:
                middle = (first + last + 1) // 2 * block
                halves = range(span.start, middle), range(middle, span.stop)
                return [(*box[:axis], half, *box[axis + 1 :]) for half in halves]
        return self.loop.subblocks(box)

    def _repeats(self, path: IndexMap, shards: BoxTable) -> np.ndarray:
        """How many subblocks of each shard ask for the same box: all those along the axes that a path ignores."""
        repeats = np.ones(len(shards.device), np.int64)
        for axis in set(range(len(self.loop.block))) - path.axes:
            start, length, block = shards.start[:, axis], shards.length[:, axis], self.loop.block[axis]
            if any(seam.axis == axis for seam in self.seams):
                spans = list(map(range, start.tolist(), (start + length).tolist()))
                cuts = {own: {*regular_cuts(own, block), *seam_cuts(own, self.seams, axis)} for own in set(spans)}
                repeats *= [len(cuts[span]) - 1 for span in spans]
            else:
                repeats *= (start + length - 1) // block - start // block + 1
        return repeats


def _is_everywhere(layout: Layout, loop: Loop) -> bool:
    return len(layout.owners) == 1 and set(layout.owners[0]).issuperset(loop.layout.devices)


def _paths(loop: Loop) -> dict[int, set[IndexMap] | None]:
    """The maps from the loop's indices to each step's; None if one of them is not exact."""
    paths: dict[int, set[IndexMap] | None] = defaultdict(set)
    for index, own in loop.operands:
        paths[index] = {own, *(paths[index] or ())}
    for index, step in reversed(list(enumerate(loop.steps))):
        outer = paths[index]
        for source, own in list(zip(step.inputs, step.maps))[step.needs.tables :] if outer != set() else ():
            known = paths[source]
            if outer is None or known is None or not all(_is_exact(step, own, loop.steps[source], x) for x in outer):
                paths[source] = None
            else:
                known.update(map(own.compose, outer))
    return paths


def _is_exact(step: Step, own: IndexMap, source: Step, outer: IndexMap) -> bool:
    """Composing would take a slice of an axis that is needed whole for all of that axis."""
    for index, length in zip(own, source.shape):
        is_sliced = index.axis is not None and not (index.is_identity and step.shape[index.axis] == length)
        if index.varies or (is_sliced and outer[index.axes[0]] == WHOLE):
            return False
    return step.needs.by_maps


def _may_coincide(a: IndexMap, b: IndexMap) -> bool:
    """Whether some block might ask for one box along both paths, and so fetch it once."""
    return not any(x.start != y.start and x._replace(start=0) == y._replace(start=0) for x, y in zip(a, b))


def _along(path: IndexMap, shards: BoxTable, source: Read) -> BoxTable:
    start, length, step = np.ones((3, len(shards.device), len(path)), np.int64)
    for axis, own in enumerate(path):
        if own.axis is None:
            start[:, axis], length[:, axis] = own.start, source.layout.shape[axis] if own == WHOLE else 1
        else:
            first, count = shards.start[:, own.axis], shards.length[:, own.axis]
            start[:, axis] = own.start + own.step * (first if own.step > 0 else first + count - 1)
            length[:, axis], step[:, axis] = count, abs(own.step)
    return BoxTable(shards.device, start, length, step)
