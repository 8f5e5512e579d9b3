"""Tells what a loop will read of its files, before it gets there."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sharded.graph import primitives as p
from sharded.runtime.device.point_reader import PointReader
from sharded.runtime.device.tasks import Need, tasks_for
from sharded.sharding.box import Box, size_of
from sharded.stages.loop import Argument, Fused, Loop, Read
from sharded.storage import StoredArray
from sharded.storage.ahead.pieces import Points

MOST_POINTS = 1024
"""More in one block are enough to fill a window, and would take memory for each block ahead."""
_LIGHT = (Argument, Read, Fused, p.Iota, p.View, p.Reshape, p.Assemble, p.Pin)


class Foresight:
    """Follows the evaluator without computing, but for the indices of small gathers, which `evaluate` gives."""

    def __init__(
        self, loop: Loop, evaluate: Callable[[Sequence[Need]], Sequence[np.ndarray]], points: PointReader
    ) -> None:
        self._loop, self._evaluate, self._points = loop, evaluate, points
        self._is_light: list[bool] = []
        self._has_file: list[bool] = []
        for step in loop.steps:
            is_light = isinstance(step.op, _LIGHT) and not (isinstance(step.op, Fused) and step.op.program.folds)
            self._is_light.append(is_light and all(self._is_light[i] for i in step.inputs))
            self._has_file.append(isinstance(step.op, p.File) or any(self._has_file[i] for i in step.inputs))

    def reads_of(self, subblock: Box) -> Iterator[tuple[StoredArray, Box | Points]]:
        """In the order in which the evaluator makes them."""
        steps = self._loop.steps
        return self._reads([(index, own.of_box(subblock, steps[index].shape)) for index, own in self._loop.operands])

    def _reads(self, wanted: Sequence[Need]) -> Iterator[tuple[StoredArray, Box | Points]]:
        steps = self._loop.steps
        for (index, box), needs in reversed(tasks_for(steps, wanted)[0]):
            op = steps[index].op
            if isinstance(op, p.File) and all(box) and not needs:
                yield op.stored, box
            elif isinstance(op, p.Gather) and self._has_file[table := steps[index].inputs[0]] and self._are_few(needs):
                indices = [each.reshape(-1) for each in self._evaluate(needs)]
                yield from self._reads_at(table, Points(op.axes, indices, box[len(needs[0][1]) :]))

    def _are_few(self, indices: Sequence[Need]) -> bool:
        return bool(indices) and all(self._is_light[index] and size_of(box) <= MOST_POINTS for index, box in indices)

    def _reads_at(self, table: int, points: Points) -> Iterator[tuple[StoredArray, Box | Points]]:
        for index, part in self._points.sources(table, points):
            if not isinstance(part, Points):
                yield from self._reads([(index, part)])
            elif isinstance(op := self._loop.steps[index].op, p.File) and op.stored.chunks is not None:
                yield op.stored, part
