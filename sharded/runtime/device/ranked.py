"""The stage that finds some ranks of a long vector: a sample bounds their values, and only what lies between is sorted.

The counts of what the sieve dropped prove its bounds. In the rare case that they do not, everything is sorted.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from sharded.kernels.ordering.sieve import Sieve, ranks_within, sample_of
from sharded.kernels.ordering.sorting import sort_columns, sort_values
from sharded.runtime.device.context import Execution
from sharded.runtime.device.evaluator import Blocks, Evaluator
from sharded.runtime.device.outputs import Output
from sharded.runtime.device.sort import Runs
from sharded.sharding.box import Box, blocks, shape_of, split_span
from sharded.stages.kinds import RankedStage
from sharded.stages.loop import Read

T = TypeVar("T")


def run_ranked(stage: RankedStage, execution: Execution) -> None:
    def exchanged(notes: Read, own: object, digest: Callable[[list[Any]], T]) -> T:
        Output(execution, notes, np.dtype(bool)).publish(own)
        return execution.notes(stage, notes, digest)

    def sorted_sample(notes: list[Any]) -> tuple[np.ndarray, list[int]]:
        return sort_values(np.concatenate([sample for sample, _ in notes])), notes[0][1]

    (length,), width = stage.loop.layout.shape, stage.op.width
    sample, starts = exchanged(stage.notes[0], _sample(stage, execution), sorted_sample)
    wanted = [range(start, start + width) for start in starts]
    sieve = Sieve(sample, wanted, length)
    del sample
    with Runs(stage, execution) as runs:
        runs.make(_sorted_runs(stage, execution, sieve))
        ends = exchanged(stage.notes[1], sieve.ends, lambda notes: np.sum(notes, axis=0))
        if (ranks := ranks_within(ends, wanted)) is None:
            ranks = wanted
            runs.make(_sorted_runs(stage, execution, None))
        merger_of = runs.share()
    output, shard = Output(execution, stage.target, stage.dtype), stage.target.layout.boxes.get(execution.device)
    merger = merger_of(()) if shard else None
    for box in blocks(shard, stage.target.block) if shard else ():
        assert merger is not None
        execution.tick()
        out = execution.empty(shape_of(box), stage.dtype)
        for number, span in split_span(box[0], range(0, len(ranks) * width + 1, width)):
            own = ranks[number][span.start - number * width : span.stop - number * width]
            out[span.start - box[0].start : span.stop - box[0].start] = merger.of_fiber((), (), own)[-1]
        output.put(box, out)
    output.publish()


def _sample(stage: RankedStage, execution: Execution) -> tuple[np.ndarray, list[int]] | None:
    """This device's part of it, and the first of each range of ranks."""
    evaluator, parts = Evaluator(stage.loop, execution), []
    for box in evaluator.blocks():
        keys, *_, starts = evaluator.operands(box)
        parts.append(sample_of(keys, box[0].start, stage.loop.layout.shape[0], stage.samples))
    return (np.concatenate(parts), starts.tolist()) if parts else None


def _sorted_runs(stage: RankedStage, execution: Execution, sieve: Sieve | None) -> Iterator[tuple[Box, Blocks]]:
    """What passes the sieve, as if it were all of a shorter shard."""
    evaluator = Evaluator(stage.loop, execution)

    def passed(box: Box) -> Blocks:
        operands = evaluator.operands(box)
        at = sieve.passed(operands[0]) if sieve else np.arange(len(box[0]))
        return [at + box[0].start if own is None else operands[own][at] for own in stage.columns]

    if evaluator.shard is not None:
        for box, columns in _refilled(blocks(evaluator.shard, stage.loop.block), map(passed, evaluator.blocks())):
            yield box, sort_columns(columns, 0, range(len(columns)), empty=execution.empty)


def _refilled(boxes: Iterable[Box], parts: Iterator[Blocks]) -> Iterator[tuple[Box, Blocks]]:
    """The rows of the parts, in as many of the boxes as they need. The last may be cut short."""
    rest: list[Blocks] = []
    for (span,) in boxes:
        waiting, count = [], 0
        for part in itertools.chain(rest, parts):
            if len(part[0]):
                waiting.append(part)
            if (count := count + len(part[0])) >= len(span):
                break
        if not count:
            return
        rest = [[x[len(x) - max(0, count - len(span)) :].copy() for x in waiting[-1]]]
        columns = [np.concatenate(column)[: len(span)] for column in zip(*waiting)]
        del waiting, part
        yield (span[:count],), columns
