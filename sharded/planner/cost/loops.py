"""The work of a loop on one device, for any shape of block."""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from sharded.graph import primitives as p
from sharded.planner.cost.kernels import blockwise_work, folding_work, program_work
from sharded.planner.cost.reading import Walk, writing_file
from sharded.planner.values import rules_of
from sharded.sharding.box import Shape
from sharded.sharding.index_map import IndexMap
from sharded.sharding.layout import Layout
from sharded.stages.cost import Work, total
from sharded.stages.kinds import KernelCall
from sharded.stages.limits import Limits
from sharded.stages.loop import Fused, Seam, Write
from sharded.stages.needs import Operands, Step


def chunks_of(step: Step) -> Shape | None:
    return step.op.stored.chunks if isinstance(step.op, p.File) else None


def mean_subblock(extent: Shape, seams: Sequence[Seam]) -> Shape:
    """The extent of the parts that seams cut blocks into, on average."""
    cuts = [1.0] * len(extent)
    for axis, start, period, fixed in seams:
        length = extent[axis]
        if period < fixed[-1]:
            cuts[axis] += (length - math.gcd(length, period, start)) / period
    return tuple(math.ceil(length / count) for length, count in zip(extent, cuts))


class LoopWork:
    """Counts what a loop's steps and kernels take over the largest shard: halos, repeated reads and all."""

    def __init__(
        self,
        layout: Layout,
        order: Sequence[int],
        steps: Sequence[Step],
        operands: Operands,
        calls: Sequence[KernelCall],
        writes: Sequence[tuple[Write, np.dtype]],
        limits: Limits,
    ) -> None:
        self.layout, self.order, self.steps, self.operands = layout, order, steps, operands
        self.calls, self.writes, self.limits = calls, writes, limits
        self.shard = tuple(max(1, length) for length in layout.largest_shard)
        self._chunked = [index for index, step in enumerate(steps) if chunks_of(step)]
        self._boxes: dict[Shape, list[dict[Shape, float]]] = {}

    def of(self, extent: Shape, chunk_cache: int, block: Shape | None = None) -> Work:
        """For blocks of this extent, or for larger `block`s that are evaluated in subblocks of this extent."""
        return total([*self.by_step(extent, chunk_cache), self._ends(extent, block or extent)])

    def by_step(self, extent: Shape, chunk_cache: int) -> list[Work]:
        works = [self.step_work(index, extent) for index in range(len(self.steps))]
        cut = [axis for axis in self.order if extent[axis] < self.shard[axis]]
        if cut and self._chunked and self.cache_bytes(extent) <= 2 * chunk_cache:
            # Blocks that follow each other find in the cache the chunks that the last one used a part of.
            sweep = tuple(self.shard[axis] if axis == cut[-1] else length for axis, length in enumerate(extent))
            for index in self._chunked:
                if (own := works[index]).coded_bytes:
                    asked = own.memory_bytes * self.steps[index].op.stored.stored_dtype.itemsize  # type: ignore[attr-defined]
                    decoded = max(self.step_work(index, sweep).coded_bytes, asked / self.steps[index].dtype.itemsize)
                    share = min(1, decoded / own.coded_bytes)
                    works[index] = own.times(share)._replace(memory_bytes=own.memory_bytes, pieces=own.pieces)
        return works

    def step_work(self, index: int, extent: Shape) -> Work:
        """With no chunk cached."""
        step, count = self.steps[index], self.count(extent)
        rule, walk = rules_of(step.op).work, None if step.inputs else self.walks[index]
        boxes = self.boxes(extent)[index].items()
        return total([rule(step, self.steps, own, walk, self.limits).times(count * often) for own, often in boxes])

    def cache_bytes(self, extent: Shape) -> int:
        """What the cache of chunks should hold: those that two blocks use only a part of."""
        nbytes = 0.0
        for index in self._chunked:
            step, walk, chunks = self.steps[index], self.walks[index], chunks_of(self.steps[index])
            assert chunks is not None
            shared = self._shared_axes(index, extent)
            for own, often in self.boxes(extent)[index].items():
                counts = walk.touched(own, chunks, step.shape)
                spans = itertools.compress(zip(counts, chunks, own, step.shape), shared)
                if any(min(count * chunk, whole) > length for count, chunk, length, whole in spans):
                    touched = math.prod(map(math.ceil, counts)) * math.prod(chunks) * step.dtype.itemsize
                    nbytes = max(nbytes + often * touched, touched)
        return 2 * math.ceil(nbytes)

    def _shared_axes(self, index: int, extent: Shape) -> list[bool]:
        """Along which axes of a file another box may need the rest of a chunk. None needs that around one point."""
        accesses = list(self.walks[index].accesses)
        is_plain = all(step.needs.by_maps and not step.needs.tables for step in self.steps if step.inputs)
        cut = {axis for axis, length in enumerate(extent) if length < self.shard[axis]}
        if len(accesses) != 1 or not is_plain or self.steps[index].accesses > 1 or cut - accesses[0].axes:
            return [True] * len(self.steps[index].shape)
        return [own.varies is not None or own.axis is not None for own in accesses[0]]

    def count(self, extent: Shape) -> float:
        """How many boxes of this extent the shard makes."""
        return math.prod(self.shard) / math.prod(extent)

    def boxes(self, extent: Shape) -> list[dict[Shape, float]]:
        """For each step, the extents in which a block asks for it, and how often on average."""
        if extent in self._boxes:
            return self._boxes[extent]
        steps = self.steps
        asked: list[dict[Shape, float]] = [defaultdict(float) for _ in steps]
        for index, operand in self.operands:
            asked[index][operand.of_extent(extent, steps[index].shape)] += 1
        for index in reversed(range(len(steps))):
            step = steps[index]
            largest = sorted(filter(all, asked[index]), key=math.prod, reverse=True)[: step.accesses]
            most = step.accesses
            if isinstance(step.op, p.File):  # boxes that overlap are read as one
                most, largest = 1, largest[:1] + [own for own in largest if any(map(operator.gt, own, largest[0]))]
            asked[index] = {own: min(asked[index][own], most) for own in largest}
            for own, often in asked[index].items() if step.inputs else ():
                share = math.prod(own) / math.prod(step.shape)
                for source, needed, _ in step.needs.extents(step, steps, own):
                    # An input that is only rearranged is asked for in the same share as the step.
                    weight = (
                        1 if step.needs.by_maps else share * math.prod(steps[source].shape) / max(1, math.prod(needed))
                    )
                    asked[source][needed] += often * min(1, weight)
        self._boxes[extent] = asked
        return asked

    @cached_property
    def walks(self) -> dict[int, Walk]:
        accesses: list[set[IndexMap]] = [set() for _ in self.steps]
        for index, operand in self.operands:
            accesses[index].add(operand)
        for step, own in zip(reversed(self.steps), reversed(accesses)):
            outer = sorted(own, key=repr)[: step.accesses] if len(own) > step.accesses else own
            for source, inner in zip(step.inputs, step.maps):
                accesses[source].update(map(inner.compose, outer))
        return {
            index: Walk.of(accesses[index], self.layout) for index, step in enumerate(self.steps) if not step.inputs
        }

    def _ends(self, extent: Shape, block: Shape) -> Work:
        """Of the loop itself, its kernels, and storing or merging what those give."""
        works, first = [Work(blocks=1)], 0
        for call in self.calls:
            kernel, own, shard = call.kernel, *(call.map.of_extent(each, call.shape) for each in (extent, self.shard))
            operands, first = self.operands[first : first + call.operands], first + call.operands
            if isinstance(kernel, Fused):
                works.append(program_work(kernel, math.prod(own)))
                works += [folding_work(fold.monoid, own, shard, fold.axes) for fold in kernel.program.folds]
                for nbytes in (
                    math.prod(own) * kernel.program.dtype_of(each).itemsize for each in kernel.program.stores
                ):
                    # One that is too large to be stored as it is gets copied in parts.
                    works.append(Work(memory_bytes=nbytes * (3 if nbytes > self.limits.block_bytes else 1)))
            else:
                assert kernel.combine is not None
                kept = len(kernel.output)
                inputs = [access.of_extent(extent, self.steps[index].shape) for index, access in operands]
                # A kernel that adds to one table pays for that once in each sweep, not for each block.
                share = math.prod(own[kept:]) / math.prod(shard[kept:]) if isinstance(kernel, p.ByGroup) else 1
                work = blockwise_work(kernel, inputs, int(math.prod(own[:kept]) * share), self.limits.tuning)
                works.append(work.times(0.5) if self._is_symmetric(operands, extent) else work)
                works.append(folding_work(kernel.combine, own, shard, tuple(range(kept, len(own)))).times(share))
        files = total([writing_file(block, self.layout.shape, op.chunks, dtype) for op, dtype in self.writes])
        return total(works).times(self.count(extent)).plus(files.times(self.count(block)))

    def _is_symmetric(self, operands: Operands, extent: Shape) -> bool:
        """Whether each block multiplies a box by its own transpose, of which BLAS computes only a triangle."""
        boxes = set()
        for index, access in operands:
            while isinstance(op := self.steps[index].op, p.View):
                index, access = self.steps[index].inputs[0], op.map.compose(access)
            is_whole = [all(extent[axis] == self.layout.shape[axis] for axis in own.axes) for own in access]
            boxes.add((index, *(own._replace(axis=None) if whole else own for own, whole in zip(access, is_whole))))
        return len(operands) == 2 and len(boxes) == 1
