"""Fetches what a sweep's next cell needs from other nodes while the present one is computed."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from sharded.planner.traffic.remote_reads import boxes_read, cells_of
from sharded.runtime.execution import Execution
from sharded.sharding.box import Box, blocks
from sharded.stages.ir import Read, Sweep

Fetches = dict[tuple[Read, Box], Future[np.ndarray]]


class Lookahead:
    def __init__(self, sweep: Sweep, execution: Execution) -> None:
        self._sweep, self._execution = sweep, execution
        own = blocks(sweep.layout.boxes[execution.device], sweep.block, sweep.order)
        self._cells = (cell for block in own for cell in cells_of(block, sweep.seams))
        self._sources = {index: step.op for index, step in enumerate(sweep.steps) if isinstance(step.op, Read)}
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
        for index, box in boxes_read(self._sweep, cell, self._sources):
            source = self._sources[index]
            if source.layout.count_elsewhere(box, execution.device):
                fetches[source, box] = self._thread.submit(execution.read, source, self._sweep.steps[index].dtype, box)
        return fetches
