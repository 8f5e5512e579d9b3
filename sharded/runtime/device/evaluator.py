"""One run of a loop on a device: its blocks, what it reads ahead, and its operands for any box."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from sharded.graph import primitives as p
from sharded.runtime.device.context import Execution
from sharded.runtime.device.foresight import Foresight
from sharded.runtime.device.prefetch import FileReader, Prefetcher
from sharded.runtime.device.preparer import Preparer, Sources
from sharded.runtime.device.tasks import Need, writes_over
from sharded.runtime.memory.block_store import Block
from sharded.sharding.box import Box, blocks, shape_of, size_of
from sharded.stages.course import Course
from sharded.stages.loop import Loop, Read, count_blocks
from sharded.stages.needs import boxes_needed

Blocks = list[np.ndarray]


class Evaluator(Sources):
    """Goes through a device's blocks of a loop, and computes the operands for each."""

    def __init__(self, loop: Loop, execution: Execution, course: Course | None = None) -> None:
        self.loop, self.steps, self.execution = loop, loop.steps, execution
        self.fetches, self.fixed = {}, {}
        if course:
            self.course = course
        self._prefetcher = Prefetcher(self.course, execution) if loop.looks_ahead and self.shard else None

    @functools.cached_property
    def course(self) -> Course:
        return Course(self.loop, self.execution.device)

    @functools.cached_property
    def shard(self) -> Box | None:
        return self.loop.layout.boxes.get(self.execution.device)

    @functools.cached_property
    def files(self) -> FileReader:  # type: ignore[override]
        loop, reads_of = self.loop, None
        if loop.window_bytes:
            scout = Evaluator(replace(loop, window_bytes=0, looks_ahead=False, fixed=frozenset()), self.execution)
            reads_of = Foresight(loop, scout.evaluate, scout._preparer.points(scout)).reads_of
        return FileReader(self.course, self.execution, reads_of)

    @functools.cached_property
    def _preparer(self) -> Preparer:
        return Preparer(self.loop, self.execution.state)

    def blocks(self) -> Iterator[Box]:
        if self.shard is not None:
            for box in blocks(self.shard, self.loop.block, self.loop.order):
                self.execution.tick()
                yield box

    def reach(self, subblock: Box) -> None:
        """Moves on what is read ahead."""
        if self.loop.window_bytes:
            self.files.reach(subblock)
        if self._prefetcher:
            self.fetches = self._prefetcher.reach(subblock)

    def close(self) -> None:
        """For a loop that has ended before the blocks that it read ahead for."""
        if self.loop.window_bytes:
            self.files.close()

    def operands(self, block: Box) -> Blocks:
        """None of them may be written to."""
        self.reach(block)
        key, memo = (id(self.loop), block), self.execution.memo
        if (script := memo.kept.get(key)) is None:
            preparer = self._preparer
            script = preparer.begin().finish(preparer.make(preparer.operands(block)))
            if memo.could_hold(script.nbytes * count_blocks(self.loop)):  # some of many would only push others out
                memo.keep(key, self.loop, script, script.nbytes)
        return script.run(self.execution, self, None)

    def operands_once(self, box: Box) -> Blocks:
        """The same for a box that the data has chosen, which another run is unlikely to want."""
        self.reach(box)
        return self.evaluate(self._preparer.operands(box))

    def evaluate(self, wanted: Sequence[Need]) -> Blocks:
        return self._preparer.evaluate(self, wanted)

    def masked(self, box: Box) -> Sequence[np.ndarray]:
        """The operands of a selection, an array and a mask, without rows that the mask saves evaluating."""
        if not self._mask_saves_work:
            return self.operands(box)
        (table, _), (mask, _) = self.loop.operands
        return self._preparer.points(self).masked(table, box, self.evaluate([(mask, box[:1])])[0])

    @functools.cached_property
    def _mask_saves_work(self) -> bool:
        """Whether the rows come from files or from nothing, and not mostly from what the mask reads anyway."""
        sources = {index for index, step in enumerate(self.steps) if isinstance(step.op, p.File | p.Iota)}
        if not sources or self.shard is None:
            return False
        rows, mask = (boxes_needed(self.steps, [own], self.shard, sources) for own in self.loop.operands)
        needed, shared = {index for index, _ in rows}, 0
        for index, box in mask:
            step, grain = self.steps[index], shape_of(box)
            if isinstance(step.op, p.File):
                stored = step.op.stored
                grain = stored.chunks or self.execution.limits.disk_grain(stored.file_shape, step.dtype, stored.order)
            shared += (index in needed) * math.prod(map(max, grain, shape_of(box)))
        return sum(size_of(box) for _, box in rows) > 2 * shared

    def unchanged_block(self, box: Box) -> Block | None:
        """The stored block that the only operand equals in this box, if there is one."""
        base, writes = writes_over(self.steps, self.loop.operands[0][0], box)
        return self.execution.own_block(base.op, box) if isinstance(base.op, Read) and not writes else None
