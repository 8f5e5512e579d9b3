"""Looks for the cheapest shape of block that fits: among a few usual ones, and then among the best one's neighbours."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sharded.planner.cost.loops import LoopWork
from sharded.sharding.box import Shape, fit_block


class Wishes(NamedTuple):
    """The blocks that a loop takes unless others cost less."""

    grains: Sequence[Shape]
    """What they are multiples of, from what they must be to what would be best. Each divides the next."""
    order: tuple[int, ...]
    """The axes from the first to the last that is cut."""
    elements: int
    scratch: int
    only_slabs: bool


class Search:
    """The candidates for one loop. `footprint` and `enclosing` give an extent's bytes, and the block that holds it."""

    def __init__(
        self, work: LoopWork, wishes: Wishes, footprint: Callable[[Shape], int], enclosing: Callable[[Shape], Shape]
    ) -> None:
        self.work, self.wishes, self.footprint, self.enclosing = work, wishes, footprint, enclosing
        self.shard, self.limits = work.shard, work.limits
        self.smallest = fit_block(self.shard, 1, wishes.grains[0])
        self._usual = wishes.elements, wishes.scratch
        self._costs: dict[Shape, float] = {}

    def best(self) -> Shape:
        """The smallest block, if none fits."""
        grains = list(dict.fromkeys(reversed(self.wishes.grains)))
        first = self.slab(grains[0])
        if self._fits(first):
            self._usual = max(self._usual[0], math.prod(first)), max(self._usual[1], self.footprint(first))
            if first == self.shard or not self._is_better(self._floor(first), self.cost(first)):
                return first
        elif not self._fits(self.smallest):
            return self.smallest
        others = [self.slab(grain) for grain in grains[1:]]
        if self.wishes.only_slabs:
            return self._cheapest(first, others)
        usual, *larger = self._cubes()
        extent = self._cheapest(first, [*others, usual])
        for cube in itertools.takewhile(self._fits, larger):
            extent = self._cheapest(extent, [cube])
        while (better := self._cheapest(extent, self._neighbours(extent))) != extent:
            extent = better
        return extent

    def cost(self, extent: Shape) -> float:
        """A block beyond the usual size gets no credit for there being fewer, so it must save work on the data."""
        if extent not in self._costs:
            self._costs[extent] = math.inf
            if self._fits(extent):
                work = self.work.of(extent, self.chunk_cache(extent), self.enclosing(extent))
                size = max(1, math.prod(extent) / self._usual[0], self.footprint(extent) / self._usual[1])
                work = work._replace(
                    blocks=size * work.blocks, pieces=size * work.pieces, messages=size * work.messages
                )
                work = work._replace(memory_bytes=work.memory_bytes * size**self.limits.tuning.cache_loss)
                self._costs[extent] = self.limits.cost(work)
        return self._costs[extent]

    def chunk_cache(self, extent: Shape) -> int:
        return min(self.work.cache_bytes(extent), max(0, self.limits.scratch - self.footprint(extent)))

    def _fits(self, extent: Shape) -> bool:
        return self.footprint(extent) <= self.limits.scratch

    def _floor(self, extent: Shape) -> float:
        """What so many blocks would cost if nothing were done twice."""
        whole, calls = self.work.of(self.shard, 0), len(self.work.steps) + len(self.work.calls)
        count = self.work.count(extent)
        return self.limits.cost(
            whole._replace(assembled_bytes=0, blocks=count, pieces=max(whole.pieces, count * calls))
        )

    def _is_better(self, cost: float, present: float) -> bool:
        return cost < present * (1 - self.limits.tuning.margin)

    def _cheapest(self, present: Shape, others: Iterator[Shape] | Sequence[Shape]) -> Shape:
        best = min(others, key=self.cost, default=present)
        return best if self._is_better(self.cost(best), self.cost(present)) else present

    def _excess(self, extent: Shape) -> float:
        """How many times the usual scratch it takes, apart from what a block of any size would."""
        needed, usual = self.footprint(extent), self.wishes.scratch
        if needed > usual:
            usual = min(self.limits.scratch, usual + self.footprint(self.smallest))
        return needed / max(1, usual)

    def slab(self, grain: Shape) -> Shape:
        """The largest usual block that is whole along the fastest axes, or else one grain."""
        elements, order = self.wishes.elements, self.wishes.order
        smallest = fit_block(self.shard, 1, grain)
        while (block := fit_block(self.shard, elements, grain, order)) != smallest and (
            excess := self._excess(block)
        ) > 1:
            elements = math.prod(block) >> max(1, int(math.log2(excess)))
        return block

    def _cubes(self) -> list[Shape]:
        """Blocks with the least surface, on the grains where they reach those: the usual one, and larger ones."""
        cubes, grain = [self.shard], self.wishes.grains[-1]
        while math.prod(extent := cubes[-1]) > self.wishes.elements or self._excess(extent) > 1:
            axes = [axis for axis, length in enumerate(extent) if length > self.smallest[axis]]
            if not axes:
                break
            cubes.append(self._halved(extent, max(axes, key=lambda axis: (extent[axis] > grain[axis], extent[axis]))))
        return cubes[::-1]

    def _neighbours(self, extent: Shape) -> Iterator[Shape]:
        """Half as long along one axis, twice as long along one, or both."""
        axes = [axis for axis in self.wishes.order if self.smallest[axis] < self.shard[axis]]
        yield from (self._halved(extent, axis) for axis in axes)
        yield from (self._doubled(extent, axis) for axis in axes)
        yield from (self._doubled(self._halved(extent, a), b) for a, b in itertools.permutations(axes, 2))

    def _halved(self, extent: Shape, axis: int) -> Shape:
        return self._with_length(extent, axis, -(-extent[axis] // 2))

    def _doubled(self, extent: Shape, axis: int) -> Shape:
        above = [grain[axis] for grain in self.wishes.grains if grain[axis] > extent[axis]]
        return self._with_length(extent, axis, min([2 * extent[axis], *above]))

    def _with_length(self, extent: Shape, axis: int, length: int) -> Shape:
        """Rounded up to the largest grain that is no longer, or else to whole vectors."""
        unit = max([self.smallest[axis], *(grain[axis] for grain in self.wishes.grains if grain[axis] <= length)])
        vector = self.limits.tuning.vector_length
        unit = vector if unit == 1 and length >= 8 * vector else unit
        return (*extent[:axis], min(self.shard[axis], -(-length // unit) * unit), *extent[axis + 1 :])
