"""The sort stage: each block becomes a sorted run, and each block of the result is merged from ranges of the runs.

Samples of the runs bound those ranges by rank, so the work is even however the keys repeat. A device with
too many runs for one merge first merges its own into longer ones.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from sharded.kernels.ordering.sorting import RankFinder, merge_runs, sort_columns, sort_values
from sharded.kernels.points import interleave
from sharded.runtime.device.compute import Output
from sharded.runtime.device.context import Execution
from sharded.runtime.device.evaluator import Evaluator
from sharded.runtime.memory.block_store import Shard
from sharded.sharding.box import Box, blocks, shape_of
from sharded.stages.ir import SortStage

Reader = Callable[[Box], np.ndarray]
SortedRun = tuple[range, np.ndarray]
"""Where a run lies along the axis, and its samples, with that axis last."""


def run_sort(stage: SortStage, execution: Execution) -> None:
    sorter = _Sorter(stage, execution)
    try:
        sorter.run()
    finally:
        for shard in sorter.private:
            execution.store.free(shard)


class _Sorter:
    """One device's part in a sort. A column is the keys, a payload or the indices, which all move together."""

    def __init__(self, stage: SortStage, execution: Execution) -> None:
        self.stage, self.execution, self.axis = stage, execution, stage.op.axis
        self.evaluator = Evaluator(stage.loop, execution)
        self.private: list[Shard] = []
        """Columns of sorted runs that peers never see."""
        self._columns = tuple(dict.fromkeys((0, *stage.op.gives)))

    def run(self) -> None:
        stage, execution = self.stage, self.execution
        columns, runs = self._sort_blocks()
        for _ in range(stage.merge_rounds(self.evaluator.shard[self.axis]) if runs and self.evaluator.shard else 0):
            columns, runs = self._merge_own_runs(columns, runs)
        for column, (target, dtype) in zip(columns, stage.pieces):
            shared = Output(execution, target, dtype)
            execution.store.move(column, shared.shard)
            shared.publish(runs)

        everyones = execution.notes(stage.pieces[0][0])
        readers = [functools.partial(execution.read, source, dtype) for source, dtype in stage.pieces]
        outputs = [Output(execution, *each) for each in stage.results]
        for fibers, boxes in itertools.groupby(self.evaluator.blocks(), self._fibers):
            merger = _Merger(self.axis, [run for notes in everyones for run in notes[fibers]], stage.spacing, readers)
            for box in boxes:
                merged = dict(zip(self._columns, merger.merged(box)))
                for own, output in zip(stage.op.gives, outputs):
                    output.put(box, merged.pop(own))
                del merged
        for output in outputs:
            output.publish()

    def _fibers(self, box: Box) -> Box:
        return box[: self.axis] + box[self.axis + 1 :]

    def _new_columns(self) -> list[Shard]:
        columns = [Shard(dtype) for _, dtype in self.stage.pieces]
        self.private += columns
        return columns

    def _store(self, columns: Sequence[Shard], box: Box, arrays: Sequence[np.ndarray], run: range) -> np.ndarray:
        """Stores a part of a run, and returns its samples: the last element of each of the run's segments."""
        for column, array in zip(columns, arrays):
            self.execution.store.put(column, box, array, self.stage.loop.block)
        span, spacing = box[self.axis], self.stage.spacing
        ends = np.arange((run.start - span.start - 1) % spacing, len(span), spacing)
        if span.stop == run.stop and len(run) % spacing:
            ends = np.append(ends, len(span) - 1)
        return np.moveaxis(arrays[0], self.axis, -1)[..., ends]

    def _sort_blocks(self) -> tuple[list[Shard], dict[Box, list[SortedRun]]]:
        columns, runs = self._new_columns(), defaultdict(list)
        for box in self.evaluator.blocks():
            inputs = self.evaluator.operands(box)
            if self._columns == (0,):
                arrays = [sort_values(inputs[0], self.axis, self.execution.empty(inputs[0].shape, inputs[0].dtype))]
            else:
                arrays = sort_columns(inputs, self.axis, self._columns, box[self.axis].start)
            runs[self._fibers(box)].append((box[self.axis], self._store(columns, box, arrays, box[self.axis])))
        return columns, dict(runs)

    def _merge_own_runs(
        self, old: list[Shard], runs: dict[Box, list[SortedRun]]
    ) -> tuple[list[Shard], dict[Box, list[SortedRun]]]:
        stage, store = self.stage, self.execution.store
        for column in old:
            column.seal()
        readers = [functools.partial(store.read, column) for column in old]
        columns, longer = self._new_columns(), defaultdict(list)
        for fibers, own in runs.items():
            for first in range(0, len(own), stage.fan_in):
                group = own[first : first + stage.fan_in]
                merger = _Merger(self.axis, group, stage.spacing, readers)
                span = range(group[0][0].start, group[-1][0].stop)
                samples = []
                for box in blocks(interleave([self.axis], [span], fibers), stage.loop.block):
                    self.execution.check()
                    samples.append(self._store(columns, box, merger.merged(box), span))
                longer[fibers].append((span, np.concatenate(samples, axis=-1)))
        for column in old:
            store.free(column)
        return columns, dict(longer)


class _Merger:
    """Computes any box of the stable merge of some adjacent runs."""

    def __init__(self, axis: int, runs: Sequence[SortedRun], spacing: int, readers: Sequence[Reader]) -> None:
        self._axis, self._readers = axis, readers
        self._spans = [span for span, _ in runs]
        lengths = list(map(len, self._spans))
        self._finder = functools.lru_cache(maxsize=1)(
            lambda fiber: RankFinder([samples[fiber] for _, samples in runs], lengths, spacing)
        )

    def merged(self, box: Box) -> list[np.ndarray]:
        """An array for each column."""
        axis = self._axis
        fibers = box[:axis] + box[axis + 1 :]
        results = [
            self._merged_fiber(fiber, tuple(span[i : i + 1] for span, i in zip(fibers, fiber)), box[axis])
            for fiber in np.ndindex(shape_of(fibers))
        ]
        shape = (*shape_of(fibers), len(box[axis]))
        stacked = results[0] if len(results) == 1 else map(np.stack, zip(*results))
        return [np.moveaxis(column.reshape(shape), -1, axis) for column in stacked]

    def _merged_fiber(self, fiber: tuple[int, ...], where: Box, span: range) -> list[np.ndarray]:
        start = span.start - self._spans[0].start
        firsts, lasts = self._finder(fiber).ranges(start, start + len(span))
        boxes = [interleave([self._axis], [run[a:b]], where) for run, a, b in zip(self._spans, firsts, lasts) if a < b]
        wanted = slice(start - firsts.sum(), start - firsts.sum() + len(span))
        return merge_runs([[read(box).reshape(-1) for read in self._readers] for box in boxes], wanted)
