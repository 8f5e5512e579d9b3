"""Chooses the shape and order of a loop's blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator

from sharded.planner.blocking.footprint import bytes_fetched, chunk_bytes, footprint, hull_bytes
from sharded.planner.fusion.loop_body import LoopBody
from sharded.planner.values import Value, rules_of
from sharded.sharding.box import Shape, fit_block
from sharded.sharding.index_map import IndexMap
from sharded.sizes import format_bytes
from sharded.stages.ir import Fused, Loop, Read, Seam
from sharded.stages.needs import extents_needed, shows_through

Preference = tuple[Shape, IndexMap]
"""A box that blocks should be multiples of, and the map to its axes from the loop's."""


class Blocking:
    """The blocks of one loop: their extent and order, and the scratch that they take."""

    def __init__(self, body: LoopBody) -> None:
        self.body, self.group, self.limits, self.tuning = body, body.group, body.limits, body.limits.tuning
        self.shard = tuple(max(1, length) for length in self.group.layout.largest_shard)
        reductions = dict.fromkeys(space.reduced for space in self.group.spaces.values() if space.reduced)
        self.reduced, self.small_folds = next(iter(reductions), ()), len(reductions) > 1
        self.decoded = sum(map(chunk_bytes, body.steps))
        self.memory_order = self._memory_order()
        self.extent, self.scratch = self._choose_extent()
        self.extents = extents_needed(body.steps, body.operands, self.extent)[0]
        wanted = 2 * sum(map(hull_bytes, body.steps, self.extents))
        self.fits = self.scratch <= self.limits.scratch
        self.chunk_cache = min(wanted, max(0, self.limits.scratch - self.scratch) + self.decoded)
        self.scratch += self.chunk_cache - self.decoded
        self.ahead = self._bytes_ahead()
        self.scratch += self.ahead

    def _bytes_ahead(self) -> int:
        """The room for fetching a block early: none unless that hides a network, and fits."""
        if not self.limits.spans_hosts or self.extent == self.shard:
            return 0
        nbytes = bytes_fetched(self.body, self.extent)
        return nbytes if self.scratch + nbytes <= self.limits.scratch else 0

    @property
    def block(self) -> Shape:
        return self.group.layout.as_period(self.extent)

    def loop(self) -> Loop:
        group, body = self.group, self.body
        last = self.reduced if group.space.along is None else (group.space.along,)
        order = tuple(sorted(self.memory_order, key=lambda axis: axis in last))
        seams = () if group.first.has_own_stage else self._seams()
        return Loop(
            group.layout, self.block, order, tuple(body.steps), body.operands, seams, self.chunk_cache, self.ahead > 0
        )

    def _operands(self) -> Iterator[tuple[Value, IndexMap]]:
        """What the loop evaluates, unless that is read from a store and so says nothing about its sources."""
        for space in self.group.sinks.values():
            yield from (each for each in self.group.operands(space) if each[0] not in self.group.stored_inputs)

    def _memory_order(self) -> tuple[int, ...]:
        x, _ = max(self._operands(), key=lambda operand: operand[0].size, default=(None, ()))
        is_plain = self.group.space.order is None and len(self.body.calls) <= 1 and not self.body.contracts
        if x is not None and is_plain and x.shape == self.group.shape and (self.reduced or x.grain):
            return x.order
        return self.group.space.order or tuple(range(len(self.shard)))

    def _required_grain(self) -> list[int]:
        grain = [length if axis in self.group.whole else 1 for axis, length in enumerate(self.shard)]
        for space in self.group.spaces.values():
            grain = list(map(max, grain, space.grain or grain))
        return grain

    def _preferred_grain(self, required: list[int], elements: int) -> list[int]:
        wanted = [(x.grain, access) for x, access in self._operands() if x.grain] + self._sinks_grains()
        if self.reduced and not wanted and elements >= self.tuning.smallest_subblock:
            fastest = max(self.reduced, key=self.memory_order.index)
            wanted.append(((self.tuning.fold_depth,), IndexMap.following((fastest,))))
        return _grain_with(required, wanted)

    def _sinks_grains(self) -> list[Preference]:
        return [(grain, self.group.identity) for own in self.group.spaces.values() if (grain := own.preferred_grain)]

    def _choose_extent(self) -> tuple[Shape, int]:
        """The largest candidate within a target for its footprint, on the coarsest grain that fits at all."""
        limits, first, spaces = self.limits, self.group.first, self.group.spaces
        # With reductions over other spaces, the results of all folds are held whole, however small the blocks.
        states = self.group.folded_bytes if len(spaces) < len(self.group.sinks) else 0
        target = min(limits.scratch, self.tuning.blocks_in_cache * (limits.block_bytes + states) + self.decoded)
        elements = limits.elements(max(value.dtype.itemsize for value in spaces))
        if self._is_panel_product():
            target = min(limits.scratch, max(target, self.tuning.panel_bytes))
        elif first.reblocked:
            target, elements = limits.scratch, limits.scratch // 4 // first.dtype.itemsize  # for longer pieces
        elif self.group.space.elements:
            target, elements = limits.scratch, self.group.space.elements
        required = self._required_grain()
        if (shared := self._shared_block()) and all(own % unit == 0 for own, unit in zip(shared, required)):
            needed = footprint(self.body, shared, self.small_folds) + self.decoded
            if needed <= limits.scratch:
                return shared, needed
        grains = [self._preferred_grain(required, elements), _grain_with(required, self._sinks_grains()), required]
        for grain in dict.fromkeys(map(tuple, grains)):
            for extent in self._candidates(grain, elements):
                needed = footprint(self.body, extent, self.small_folds) + self.decoded
                if needed <= target:
                    break
            if needed <= limits.scratch:
                break
        return extent, needed

    def refusal(self) -> MemoryError:
        """For a loop whose smallest block does not fit."""
        limits = self.limits
        enough = -(-self.scratch * limits.memory // max(1, limits.scratch)) + 4
        message = (
            f"{self.group.first.op.name} over an array of shape {self.group.shape} cannot work on less than a block "
            f"of shape {self.extent}, which does not fit in a memory_limit of {format_bytes(limits.memory)}: "
            f"{format_bytes(enough, round_up=True)} would do"
        )
        if 8 * chunk_bytes(step := max(self.body.steps, key=chunk_bytes)) > self.scratch:
            stored = step.op.stored  # type: ignore[attr-defined]
            size = format_bytes(chunk_bytes(step))
            message += f". Each chunk of {stored.path}, of shape {stored.chunks}, takes {size} and is decoded whole"
        return MemoryError(message)

    def _shared_block(self) -> Shape | None:
        """The block of the stored array that this one is a changed copy of, whose other blocks it can share."""
        steps = self.body.steps
        if len(self.body.operands) != 1 or self.reduced or not self.group.space.is_edit:
            return None
        step = steps[self.body.operands[0][0]]
        while (base := shows_through(step)) is not None:
            step = steps[base]
        if isinstance(step.op, Read) and step.op.layout == self.group.layout:
            return tuple(map(min, step.op.block, self.shard))
        return None

    def _is_panel_product(self) -> bool:
        products = [space for x, space in self.group.sinks.items() if space.reduced and self.body.is_contraction(x)]
        shapes = [self.shard if space.at is None else space.layout.shape for space in products]
        return any(sum(length >= self.tuning.panel_side for length in shape) >= 3 for shape in shapes)

    def _candidates(self, grain: Shape, elements: int) -> Iterator[Shape]:
        """Ever smaller blocks, down to one grain."""
        smallest = fit_block(self.shard, 1, grain)
        if self.body.contracts:
            extent = list(self.shard)
            while axes := [axis for axis, length in enumerate(extent) if length > smallest[axis]]:
                yield tuple(extent)
                axis = self._axis_to_halve(extent, axes)
                extent[axis] = max(1, -(-extent[axis] // grain[axis] // 2)) * grain[axis]
        else:
            while (block := fit_block(self.shard, elements, grain, self.memory_order)) != smallest:
                yield block
                elements = math.prod(block) // 2
        yield smallest

    def _axis_to_halve(self, extent: list[int], axes: list[int]) -> int:
        """A product reuses the most from a cube. An operand that is nearly all of the data keeps whole rows."""
        operands = [(x, own.follows) for x, own in self.group.space.operands]
        x, follows = max(operands, key=lambda operand: operand[0].size)
        slowest = next((follows[own] for own in x.order if follows[own] in axes), None)
        if slowest is not None and not self._is_panel_product():
            result = tuple(axis for axis in range(len(extent)) if axis not in self.reduced)
            repeated = [own for own in (result, *(own for _, own in operands)) if slowest not in own]
            streamed, *others = (math.prod(extent[a] for a in own if a is not None) for own in (follows, *repeated))
            if streamed >= 2 * self.tuning.fold_depth * sum(others):
                return slowest
        return max(axes, key=extent.__getitem__)

    def _seams(self) -> tuple[Seam, ...]:
        """Where to cut blocks further, so that each part is a view of one stored block, not a copy."""
        body, tuning = self.body, self.tuning
        # A loop that only copies hands each block on as it was put together, so seams would cost another copy.
        is_written = bool(self.group.space.grain or self.group.space.preferred_grain)
        hands_on = body.only_copies and (is_written or not any(isinstance(step.op, Fused) for step in body.steps))
        if hands_on or self._is_panel_product():
            return ()
        seams: dict[Seam, None] = {}
        part, deep = list(self.extent), set(self.reduced)
        if body.contracts:  # each subblock along an axis rereads the operands that lack it
            deep.update(*(self.group.identity.axes - access.axes for _, access in body.operands))
        for step, value, extent in zip(body.steps, body.values, self.extents):
            if math.prod(extent) < tuning.smallest_subblock or not (grid := rules_of(step.op).cuts(step)):
                continue
            weight = max(1, math.prod(extent) // math.prod(self.extent))
            for access in self.group.members[value]:
                own = [
                    Seam(index.axes[0], index.start, period, cuts)
                    for index, (period, cuts) in zip(access, grid)
                    if index.step == 1 and index.axis not in self.group.whole and self._cuts(period, cuts)
                ]
                if any(len(seam.cuts) - 1 > self.group.layout.grid[seam.axis] for seam in own):
                    # Most of it is on peers, and one large fetch beats many small ones.
                    own = [seam._replace(period=seam.cuts[-1]) for seam in own]
                finer = list(part)
                for seam in own:
                    finer[seam.axis] = min(finer[seam.axis], seam.period)
                is_large = weight * math.prod(finer) >= tuning.smallest_subblock
                is_deep = all(finer[axis] >= min(tuning.fold_depth, self.extent[axis]) for axis in deep)
                if is_large and is_deep and len(seams) < tuning.most_seams:
                    part = finer
                    seams.update(dict.fromkeys(seam for seam in own if not self._is_cut_already(seam)))
        return tuple(seams)

    @staticmethod
    def _cuts(period: int, cuts: tuple[int, ...]) -> bool:
        return period < cuts[-1] or len(cuts) > 2

    def _is_cut_already(self, seam: Seam) -> bool:
        on_grid = seam.period >= seam.cuts[-1] or seam.period % self.block[seam.axis] == 0
        return seam.start == 0 and on_grid and seam.cuts == self.group.layout.cuts[seam.axis]

    def repeats(self, value: Value) -> int:
        """How many times over a device's blocks ask for the same data."""
        return max(
            math.prod(-(-self.shard[axis] // self.extent[axis]) for axis in self.group.repeated_axes(access))
            for access in self.group.members[value]
        )


def _grain_with(required: list[int], wanted: list[Preference]) -> list[int]:
    grain = list(required)
    for lengths, access in wanted:
        for length, axis in zip(lengths, access.follows):
            if axis is not None:
                grain[axis] = max(grain[axis], -(-length // required[axis]) * required[axis])
    return grain
