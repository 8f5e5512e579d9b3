"""Fetches what a loop's next cell needs from other nodes while the present one is computed."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from sharded.planner.traffic.remote_reads import boxes_read, subblocks
from sharded.runtime.execution import Execution
from sharded.sharding.box import Box, blocks
from sharded.stages.ir import Loop, Read

Fetches = dict[tuple[Read, Box], Future[np.ndarray]]


class Lookahead:
    def __init__(self, loop: Loop, execution: Execution) -> None:
        self._loop, self._execution = loop, execution
        own = blocks(loop.layout.boxes[execution.device], loop.block, loop.order)
        self._cells = (cell for block in own for cell in subblocks(block, loop.seams))
        self._sources = {index: step.op for index, step in enumerate(loop.steps) if isinstance(step.op, Read)}
        self._thread = ThreadPoolExecutor(1, "sharded-lookahead")  # it ends when this object dies
        self._next_cell = next(self._cells, None)
        self._next: Fetches = {}

    def reach(self, cell: Box) -> Fetches:
        """What has been asked for on behalf of this cell. Cells come in order, but some may be left out."""
        fetches = self._next if cell == self._next_cell else {}
        while self._next_cell not in (cell, None):
            self._next_cell = next(self._cells, None)
        self._next_cell = next(self._cells, None)
        self._next = {} if self._next_cell is None else self._start(self._next_cell)
        return fetches

    def _start(self, cell: Box) -> Fetches:
        execution, fetches = self._execution, {}
        for index, box in boxes_read(self._loop, cell, self._sources):
            source = self._sources[index]
            if source.layout.count_elsewhere(box, execution.device):
                fetches[source, box] = self._thread.submit(execution.read, source, self._loop.steps[index].dtype, box)
        return fetches
