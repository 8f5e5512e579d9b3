"""Chooses the shape and order of a loop's blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator

from sharded.graph import primitives as p
from sharded.planner.blocking.footprint import bytes_fetched, chunk_bytes, footprint, hull_bytes
from sharded.planner.fusion.analysis import OWN_STAGE, Value, disk_grain
from sharded.planner.fusion.loop_body import LoopBody
from sharded.planner.lowering.collectives import as_period
from sharded.sharding.box import Shape, fit_block
from sharded.sizes import format_bytes
from sharded.stages.ir import Follows, Fused, Limits, Loop, Read, Seam, Step, Write, composed
from sharded.stages.needs import propagate_extents, shows_through

BLOCKS_IN_CACHE = 8
"""A loop prefers to hold no more than this many blocks' worth, so that its temporaries stay in cache."""
PANEL_BYTES = 384 << 20
PANEL_SIDE = 256
"""A product with three sides this long is bound by arithmetic, and wants the largest blocks it can get."""
RUN_BLOCKS = 4
FOLD_DEPTH = 16
"""A block reduces at least this many elements into each state, since merging states costs more."""
SMALLEST_CELL = 8192
"""Seams that would cut blocks into fewer elements than this cost more than the copy that they save."""
Wish = tuple[Shape, Follows]
"""A box that blocks should be multiples of, and the axes of the loop that it lies along."""


class Blocking:
    def __init__(self, body: LoopBody, limits: Limits) -> None:
        self.body, self.group, self.limits = body, body.group, limits
        self.shard = tuple(max(1, length) for length in self.group.layout.largest_shard)
        sinks = self.group.sinks
        self.reduced = next((space.reduced for space in sinks.values() if space.reduced), ())
        self.small_folds = len({space.reduced for space in sinks.values() if space.reduced}) > 1
        self.decoded = sum(map(chunk_bytes, body.steps))
        self.memory_order = self._memory_order()
        self.extent, self.scratch = self._choose_extent()
        self.extents = propagate_extents(body.steps, body.operands, self.extent)[0]
        wanted = 2 * sum(map(hull_bytes, body.steps, self.extents))
        self.fits = self.scratch <= limits.scratch
        self.chunk_cache = min(wanted, max(0, limits.scratch - self.scratch) + self.decoded)
        self.scratch += self.chunk_cache - self.decoded
        self.ahead = self._bytes_ahead()
        self.scratch += self.ahead

    def _bytes_ahead(self) -> int:
        """The room for fetching a block early: none unless that hides a network, and fits."""
        if not self.limits.spans_nodes or self.extent == self.shard:
            return 0
        nbytes = bytes_fetched(self.body, self.extent)
        return nbytes if self.scratch + nbytes <= self.limits.scratch else 0

    @property
    def block(self) -> Shape:
        return as_period(self.extent, self.group.layout)

    def loop(self) -> Loop:
        first = self.group.first.op
        last = (first.axis,) if isinstance(first, p.Scan | p.Sort) else self.reduced
        order = tuple(sorted(self.memory_order, key=lambda axis: axis in last))
        body = self.body
        return Loop(
            self.group.layout,
            self.block,
            order,
            tuple(body.steps),
            body.operands,
            () if isinstance(first, OWN_STAGE) else self._seams(),
            self.chunk_cache,
            self.ahead > 0,
        )

    def _operands(self) -> Iterator[tuple[Value, tuple[int | None, ...]]]:
        """What the loop evaluates, unless that is read from a store and so says nothing about its sources."""
        for sink, space in self.group.sinks.items():
            yield from ((x, axes) for x, axes in space.operands if x is sink or x.group in (None, self.group))
        for space, rows in self.group.guests.values():
            yield from ((x, composed(axes, rows)) for x, axes in space.operands if x.group is None)

    def _memory_order(self) -> tuple[int, ...]:
        natural = tuple(range(len(self.shard)))
        first = self.group.first.op
        if isinstance(first, p.Sort):
            return tuple(sorted(natural, key=lambda axis: axis == first.axis))
        if isinstance(first, p.Select | p.Scatter | p.Reshape):
            return natural
        x, _ = max(self._operands(), key=lambda operand: operand[0].size, default=(None, ()))
        if x is None or self.group.guests or x.shape != self.group.shape or not (self.reduced or x.grain):
            return natural
        return natural if isinstance(self.body.kernel, p.Blockwise) else x.order

    def _required_grain(self) -> list[int]:
        grain = [length if axis in self.group.whole else 1 for axis, length in enumerate(self.shard)]
        for value in self.group.sinks:
            if isinstance(value.op, Write) and value.op.chunks:
                grain = list(map(max, grain, value.op.chunks))
            elif isinstance(value.op, p.Callback):
                grain = list(self.shard)
        return grain

    def _preferred_grain(self, required: list[int], elements: int) -> list[int]:
        wishes: list[Wish] = [(x.grain, axes) for x, axes in self._operands() if x.grain]
        wishes += self._written_runs()
        if self.reduced and not wishes and elements >= SMALLEST_CELL:
            wishes.append(((FOLD_DEPTH,), (max(self.reduced, key=self.memory_order.index),)))
        return _grain_with(required, wishes)

    def _written_runs(self) -> list[Wish]:
        """A file without chunks takes a call for each run, so these come before the grain of a source."""
        flat = [x for x in self.group.sinks if isinstance(x.op, Write) and not x.op.chunks]
        return [(disk_grain(x.shape, x.dtype, self.limits), tuple(range(x.ndim))) for x in flat]

    def _choose_extent(self) -> tuple[Shape, int]:
        limits, first = self.limits, self.group.first
        target = min(limits.scratch, BLOCKS_IN_CACHE * (limits.block_bytes + self._shared_states()) + self.decoded)
        elements = limits.elements(max(value.dtype.itemsize for value in self.group.sinks))
        if self._is_panel_product():
            target = min(limits.scratch, max(target, PANEL_BYTES))
        elif first.reblocked:
            target, elements = limits.scratch, limits.scratch // 4 // first.dtype.itemsize  # for longer pieces
        elif isinstance(first.op, p.Sort):
            longest = max(RUN_BLOCKS * elements, SMALLEST_CELL)  # long runs leave less to merge
            target, elements = limits.scratch, min(first.shape[first.op.axis], longest)
        required = self._required_grain()
        if (shared := self._shared_block()) and all(own % unit == 0 for own, unit in zip(shared, required)):
            needed = footprint(self.body, shared, self.small_folds) + self.decoded
            if needed <= limits.scratch:
                return shared, needed
        grains = [self._preferred_grain(required, elements), _grain_with(required, self._written_runs()), required]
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
        return MemoryError(
            f"{self.group.first.op.name} over an array of shape {self.group.shape} cannot work on less than a block "
            f"of shape {self.extent}, which does not fit in a memory_limit of {format_bytes(limits.memory)}: "
            f"{format_bytes(enough, round_up=True)} would do"
        )

    def _shared_block(self) -> Shape | None:
        """The block of the stored array that this one is a changed copy of, whose other blocks it can share."""
        steps = self.body.steps
        if len(self.body.operands) != 1 or self.reduced or isinstance(self.group.first.op, Write | p.Sort):
            return None
        step = steps[self.body.operands[0][0]]
        changed = isinstance(self.group.first.op, p.Scatter | p.Pin | p.Assemble)
        while (base := shows_through(step)) is not None:
            step = steps[base]
        if changed and isinstance(step.op, Read) and step.op.layout == self.group.layout:
            return tuple(map(min, step.op.block, self.shard))
        return None

    def _is_panel_product(self) -> bool:
        kernels = [(self.body.kernel, self.shard), *((guest.kernel, guest.shape) for guest in self.body.guests)]
        return any(isinstance(op, p.Blockwise) and sum(n >= PANEL_SIDE for n in shape) >= 3 for op, shape in kernels)

    def _shared_states(self) -> int:
        """Where there are guests, the results of all folds are held whole, however small the blocks."""
        return self.group.folded_bytes if self.group.guests else 0

    def _candidates(self, grain: Shape, elements: int) -> Iterator[Shape]:
        """Ever smaller blocks, down to one grain."""
        smallest = fit_block(self.shard, 1, grain)
        if isinstance(self.body.kernel, p.Blockwise):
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
        space = self.group.sinks[self.group.first]
        x, follows = max(space.operands, key=lambda operand: operand[0].size)
        slowest = next((follows[own] for own in x.order if follows[own] in axes), None)
        if slowest is not None and not self._is_panel_product():
            result = tuple(axis for axis in range(len(extent)) if axis not in self.reduced)
            repeated = [own for own in (result, *(own for _, own in space.operands)) if slowest not in own]
            streamed, *others = (math.prod(extent[a] for a in own if a is not None) for own in (follows, *repeated))
            if streamed >= 2 * FOLD_DEPTH * sum(others):
                return slowest
        return max(axes, key=extent.__getitem__)

    def _seams(self) -> tuple[Seam, ...]:
        """Where to cut blocks further, so that each part is a view of one stored block, not a copy."""
        if self._only_copies() or self._is_panel_product():
            return ()
        seams: dict[Seam, None] = {}
        cell, deep = list(self.extent), set(self.reduced)
        if isinstance(self.body.kernel, p.Blockwise):  # each cell along an axis rereads the operands that lack it
            deep.update(axis for _, follows in self.body.operands for axis in range(len(cell)) if axis not in follows)
        for step, value, extent in zip(self.body.steps, self.body.values, self.extents):
            if math.prod(extent) < SMALLEST_CELL or not (grid := _grid_of(step)):
                continue
            weight = max(1, math.prod(extent) // math.prod(self.extent))
            for access in self.group.members[value]:
                own = [
                    Seam(track.axes[0], track.start or 0, period, cuts)
                    for track, (period, cuts) in zip(access, grid)
                    if track.step == 1 and track.axes[0] not in self.group.whole and self._cuts(period, cuts)
                ]
                if any(len(seam.cuts) - 1 > self.group.layout.grid[seam.axis] for seam in own):
                    # Most of it is on peers, and one large fetch beats many small ones.
                    own = [seam._replace(period=seam.cuts[-1]) for seam in own]
                finer = list(cell)
                for seam in own:
                    finer[seam.axis] = min(finer[seam.axis], seam.period)
                shallow = any(finer[axis] < min(FOLD_DEPTH, self.extent[axis]) for axis in deep)
                if weight * math.prod(finer) >= SMALLEST_CELL and not shallow and len(seams) < 16:
                    cell = finer
                    seams.update(dict.fromkeys(seam for seam in own if not self._is_cut_already(seam)))
        return tuple(seams)

    def _only_copies(self) -> bool:
        """Such a loop hands each block on as it was put together, so seams would only cost another copy."""
        body = self.body
        if not (isinstance(body.kernel, Fused) and body.kernel.is_copy):
            return False
        return isinstance(self.group.first.op, Write) or not any(isinstance(step.op, Fused) for step in body.steps)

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


def _grain_with(required: list[int], wishes: list[Wish]) -> list[int]:
    grain = list(required)
    for lengths, axes in wishes:
        for length, axis in zip(lengths, axes):
            if axis is not None:
                grain[axis] = max(grain[axis], -(-length // required[axis]) * required[axis])
    return grain


def _grid_of(step: Step) -> list[tuple[int, tuple[int, ...]]] | None:
    """For each axis, the period and the further cuts within which a box of the step needs no putting together."""
    if isinstance(step.op, Read):
        return list(zip(step.op.block, step.op.layout.cuts))
    if not isinstance(step.op, p.Assemble) or len(step.op.boxes) != 2 or step.op.axis:
        return None
    rows = step.shape[0]  # only between rows: a seam between columns would make every cell strided
    return [(rows, (0, step.op.boxes[1][0].start, rows)), *((length, (0, length)) for length in step.shape[1:])]
