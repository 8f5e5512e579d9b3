"""What a loop reads of the arrays that devices hold: for whole shards, and exactly, block by block."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from sharded.planner.traffic.box_table import BoxTable, joined, shards_of
from sharded.planner.traffic.tracing import ROWS_FOR_A_BOX, Tracer
from sharded.sharding.box import regular_cuts
from sharded.sharding.index_map import WHOLE, IndexMap
from sharded.sharding.layout import Layout
from sharded.stages.loop import Loop, Seam, seam_cuts
from sharded.stages.needs import Step

MOST_PROBES = 10_000
"""How many boxes, beyond the shards themselves, an exact count may follow for each of a loop's first few sources."""
_ROWS_AT_ONCE = 4096
_FAR = 1 << 62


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
        for index, source in self.sources.items():
            if (paths := self._paths[index]) and not (paths == in_place and source.layout == loop.layout):
                asked[index] = joined([self._shards.mapped(path, source.layout.shape) for path in paths])
        if irregular := {index for index in self.sources if self._paths[index] is None}:
            for index, boxes in Tracer(loop, irregular).needed(self._shards).items():
                asked[index] = boxes._replace(device=self._shards.device[boxes.device])
        return asked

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
            elements = shards.mapped(path, source.layout.shape).elsewhere(source.layout) * repeats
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
        loop, shards = self.loop, self._shards
        counts = {
            index: np.zeros(len(shards.device), np.int64) for index in self.by_shard if not self._has_formula(index)
        }
        fixed = [(i, shards.mapped(own, loop.steps[i].shape)) for i, own in loop.fixed if i in counts]
        kept = np.zeros((len(fixed), len(shards.device)), bool)
        most = MOST_PROBES * min(len(counts), 4) + sum(len(self.by_shard[index].device) for index in counts)
        tracer, waiting = Tracer(loop, counts), [shards._replace(device=np.arange(len(shards.device)))]
        while waiting:
            if tracer.effort + sum(len(own.device) for own in waiting) / ROWS_FOR_A_BOX > most:
                return None
            boxes = waiting.pop()
            cuts = [self._middle_cuts(boxes, axis) for axis in range(len(loop.block))]
            is_cut = np.any([np.zeros_like(boxes.device), *cuts], axis=0)
            is_remote = np.zeros_like(is_cut)
            for index, needed in tracer.needed(boxes).items():
                row, shard = needed.device, boxes.device[needed.device]
                elements = needed._replace(device=shards.device[shard]).elsewhere(self.sources[index].layout)
                for (own, same), seen in zip(fixed, kept):
                    if own == index:
                        is_kept = needed.equals(same.rows(shard)) & (elements > 0)
                        first = is_kept & ~seen[shard]  # it counts once for a shard, however often that is listed
                        counts[index][shard[first]] += elements[first]
                        seen[shard[first]], elements[is_kept] = True, 0
                is_remote[row[elements > 0]] = True
                np.add.at(counts[index], shard, elements * ~is_cut[row])
            chosen = is_cut & is_remote  # no all-local part is looked into
            boxes = _halves(boxes.rows(chosen), [own[chosen] for own in cuts])
            for at in range(0, len(boxes.device), _ROWS_AT_ONCE):
                waiting.append(BoxTable(*(column[at : at + _ROWS_AT_ONCE] for column in boxes)))
        return {index: +Counter(dict(zip(shards.device.tolist(), own.tolist()))) for index, own in counts.items()}

    def _middle_cuts(self, boxes: BoxTable, axis: int) -> np.ndarray:
        """Where blocks or seams cut each box near its middle, or 0 if they do not cut it."""
        start, length = boxes.start[:, axis], boxes.length[:, axis]
        grids = [Seam(axis, 0, self.loop.block[axis], ()), *(seam for seam in self.seams if seam.axis == axis)]
        found = np.zeros_like(start)
        for after in start, start + (length - 1) // 2:
            cut = start + length
            for _, shift, period, others in grids:
                cut = np.minimum(cut, ((after + shift) // period + 1) * period - shift)
                if others:
                    later = np.array([*others, _FAR])
                    cut = np.minimum(cut, later[np.searchsorted(later, after + shift, "right")] - shift)
            found = np.where(cut < start + length, cut, found)
        return found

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
    ours, theirs = layout.device_set, loop.layout.device_set
    return len(layout.owners) == 1 and (ours is theirs or ours >= theirs)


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


def _halves(boxes: BoxTable, cuts: Sequence[np.ndarray]) -> BoxTable:
    """Each box in two parts along every axis for which it has a cut."""
    origin = np.arange(len(boxes.device))
    for axis, own in enumerate(cuts):
        if len(split := np.flatnonzero(own[origin])):
            upper, cut = boxes.rows(split), own[origin[split]]
            boxes.length[split, axis] = below = cut - upper.start[:, axis]
            upper.start[:, axis] = cut
            upper.length[:, axis] -= below
            boxes, origin = joined([boxes, upper]), np.concatenate([origin, origin[split]])
    return boxes
