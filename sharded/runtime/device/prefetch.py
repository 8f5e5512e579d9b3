"""Fetches what a loop's next subblock needs from other hosts while the present one is computed."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from sharded.runtime.device.context import Execution
from sharded.sharding.box import Box, blocks
from sharded.stages.ir import Loop, Read
from sharded.stages.needs import boxes_needed

Fetches = dict[tuple[Read, Box], Future[np.ndarray]]


class Prefetcher:
    """Runs one loop's fetches on a thread of its own, one subblock ahead."""

    def __init__(self, loop: Loop, execution: Execution) -> None:
        self._loop, self._execution = loop, execution
        own = blocks(loop.layout.boxes[execution.device], loop.block, loop.order)
        self._subblocks = (subblock for block in own for subblock in loop.subblocks(block))
        self._thread = ThreadPoolExecutor(1, "sharded-prefetch")  # it ends when this object dies
        self._next_subblock = next(self._subblocks, None)
        self._next: Fetches = {}
        self._fixed = loop.fixed_boxes(execution.device)

    def reach(self, subblock: Box) -> Fetches:
        """What has been asked for on behalf of this subblock. Subblocks come in order, but some may be left out."""
        fetches = self._next if subblock == self._next_subblock else {}
        while self._next_subblock not in (subblock, None):
            self._next_subblock = next(self._subblocks, None)
        self._next_subblock = next(self._subblocks, None)
        self._next = {} if self._next_subblock is None else self._start(self._next_subblock)
        return fetches

    def _start(self, subblock: Box) -> Fetches:
        execution, fetches = self._execution, {}
        for index, box in boxes_needed(self._loop.steps, self._loop.operands, subblock, self._loop.reads):
            source = self._loop.reads[index]
            if (index, box) not in self._fixed and source.layout.count_elsewhere(box, execution.device):
                fetches[source, box] = self._thread.submit(execution.read, source, self._loop.steps[index].dtype, box)
        return fetches
