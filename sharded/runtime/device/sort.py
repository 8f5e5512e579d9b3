"""The sort stage: each block becomes a sorted run, and each block of the result is merged from ranges of the runs.

Samples of the runs bound those ranges by rank, so the work is even however the keys repeat. A device with
too many runs for one merge first merges its own into longer ones.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from sharded.kernels.ordering.runs import RankFinder, merge_runs
from sharded.kernels.ordering.sorting import Allocator, sort_columns
from sharded.kernels.points import interleave
from sharded.runtime.device.context import Execution
from sharded.runtime.device.evaluator import Blocks, Evaluator
from sharded.runtime.device.outputs import Output
from sharded.runtime.memory.block_store import Shard
from sharded.sharding.box import Box, blocks, shape_of
from sharded.stages.kinds import RunsStage, SortStage

Reader = Callable[[Sequence[Box]], Sequence[Sequence[np.ndarray]]]
"""Gives each column of each of some boxes."""
SortedRun = tuple[range, np.ndarray]
"""Where a run lies along the axis, and its samples, with that axis last."""


def run_sort(stage: SortStage, execution: Execution) -> None:
    axis, loop = stage.axis, stage.loop
    evaluator = Evaluator(loop, execution)

    def sorted_run(box: Box) -> tuple[Box, Blocks]:
        columns = sort_columns(evaluator.operands(box), axis, stage.columns, empty=execution.empty)
        if None in stage.columns and box[axis].start:
            columns[stage.columns.index(None)] += box[axis].start
        return box, columns

    with Runs(stage, execution) as runs:
        runs.make(map(sorted_run, evaluator.blocks()))
        merger_of = runs.share()
    outputs = [Output(execution, *each) for each in stage.results]
    own_boxes = blocks(evaluator.shard, stage.merged_block, loop.order) if evaluator.shard else ()
    for fibers, boxes in itertools.groupby(own_boxes, runs.fibers):
        merger = merger_of(fibers)
        for box in boxes:
            execution.tick()
            merged = dict(zip(stage.columns, merger.of_box(box)))
            for own, output in zip(stage.op.gives, outputs):
                output.put(box, merged.pop(own))
            del merged
    for output in outputs:
        output.publish()


class Runs:
    """One device's sorted runs. A column is the keys, a payload or the indices, which all move together."""

    def __init__(self, stage: RunsStage, execution: Execution) -> None:
        self.stage, self.execution, self.axis = stage, execution, stage.axis
        self._private: list[Shard] = []
        """Columns that peers never see."""
        self._columns: list[Shard] = []
        self._runs: dict[Box, list[SortedRun]] = {}

    def __enter__(self) -> Runs:
        return self

    def __exit__(self, *error: object) -> None:
        for shard in self._private:
            self.execution.store.free(shard)

    def make(self, sorted_blocks: Iterable[tuple[Box, Blocks]]) -> None:
        """Takes these in place of any earlier ones. Along the axis, they adjoin."""
        self.__exit__()
        self._columns, self._runs = self._new_columns(), {}
        for box, arrays in sorted_blocks:
            span = box[self.axis]
            self._runs.setdefault(self.fibers(box), []).append((span, self._store(self._columns, box, arrays, span)))
            del arrays

    def share(self) -> Callable[[Box], Merger]:
        """Publishes them, once they are few enough. Returns what merges everyone's runs of some fibers."""
        stage, execution = self.stage, self.execution
        own = next(iter(self._runs.values()), None)
        for _ in range(stage.merge_rounds(range(own[0][0].start, own[-1][0].stop)) if own else 0):
            self._columns, self._runs = self._merge_own_runs(self._columns, self._runs)
        for column, (target, dtype) in zip(self._columns, stage.pieces):
            shared = Output(execution, target, dtype)
            execution.store.move(column, shared.shard)
            shared.publish(self._runs)
        everyones = execution.notes(stage, stage.pieces[0][0], list)
        return lambda fibers: self._merger([run for notes in everyones for run in notes.get(fibers, ())], self._shared)

    def _shared(self, boxes: Sequence[Box]) -> list[Blocks]:
        pieces = self.stage.pieces
        arrays = dict(self.execution.read_each([(*piece, box) for box in boxes for piece in pieces]))
        return [[arrays[first + i] for i in range(len(pieces))] for first in range(0, len(arrays), len(pieces))]

    def _merger(self, runs: Sequence[SortedRun], read: Reader) -> Merger:
        return Merger(self.axis, runs, self.stage.spacing, read, self.execution.empty)

    def fibers(self, box: Box) -> Box:
        return box[: self.axis] + box[self.axis + 1 :]

    def _new_columns(self) -> list[Shard]:
        columns = [Shard(dtype) for _, dtype in self.stage.pieces]
        self._private += columns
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

    def _merge_own_runs(
        self, old: list[Shard], runs: dict[Box, list[SortedRun]]
    ) -> tuple[list[Shard], dict[Box, list[SortedRun]]]:
        stage, store = self.stage, self.execution.store
        columns, longer = self._new_columns(), defaultdict(list)
        for fibers, own in runs.items():
            for first in range(0, len(own), stage.fan_in):
                group = own[first : first + stage.fan_in]
                merger = self._merger(group, lambda boxes: [[store.read(own, box) for own in old] for box in boxes])
                span = range(group[0][0].start, group[-1][0].stop)
                samples = []
                for box in blocks(interleave([self.axis], [span], fibers), stage.loop.block):
                    self.execution.check()
                    samples.append(self._store(columns, box, merger.of_box(box), span))
                longer[fibers].append((span, np.concatenate(samples, axis=-1)))
        for column in old:
            store.free(column)
        return columns, dict(longer)


class Merger:
    """Computes any part of the stable merge of some runs."""

    def __init__(self, axis: int, runs: Sequence[SortedRun], spacing: int, read: Reader, empty: Allocator) -> None:
        self._axis, self._read, self._empty = axis, read, empty
        self._spans = [span for span, _ in runs]
        lengths = list(map(len, self._spans))
        self._finder = functools.lru_cache(maxsize=1)(
            lambda fiber: RankFinder([samples[fiber] for _, samples in runs], lengths, spacing)
        )

    def of_box(self, box: Box) -> Blocks:
        """An array for each column, where the merge takes the place of runs that adjoin."""
        axis, first = self._axis, self._spans[0].start
        fibers, ranks = box[:axis] + box[axis + 1 :], range(box[axis].start - first, box[axis].stop - first)
        results = [
            self.of_fiber(fiber, tuple(span[i : i + 1] for span, i in zip(fibers, fiber)), ranks)
            for fiber in np.ndindex(shape_of(fibers))
        ]
        stacked = results[0] if len(results) == 1 else map(np.stack, zip(*results))
        return [np.moveaxis(column.reshape(*shape_of(fibers), len(ranks)), -1, axis) for column in stacked]

    def of_fiber(self, fiber: tuple[int, ...], where: Box, ranks: range) -> Blocks:
        firsts, lasts = self._finder(fiber).ranges(ranks.start, ranks.stop)
        boxes = [interleave([self._axis], [run[a:b]], where) for run, a, b in zip(self._spans, firsts, lasts) if a < b]
        wanted = range(ranks.start - firsts.sum(), ranks.stop - firsts.sum())
        return merge_runs([[column.reshape(-1) for column in run] for run in self._read(boxes)], wanted, self._empty)
