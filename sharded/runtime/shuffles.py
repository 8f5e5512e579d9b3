"""Runs the stages whose data decides where it goes: select, scatter and sort."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from sharded.kernels.points import interleave, run_starts, stable_order
from sharded.kernels.sorting import RankFinder, segment_ends, sort_values
from sharded.planner.stages import ScatterStage, SelectStage, SortStage, Sweep
from sharded.runtime.evaluator import Evaluator
from sharded.runtime.execution import Execution
from sharded.runtime.passes import Output
from sharded.sharding.box import Box, blocks, shape_of, split_span

INDEX = np.dtype(np.intp)


def run_select(stage: SelectStage, execution: Execution) -> None:
    """Packs the chosen rows at the front of each block, and then reads them off in order."""
    evaluator = Evaluator(stage.sweep, execution)
    pieces = Output(execution, stage.pieces, stage.dtype)
    counts: dict[int, int] = {}
    for box in evaluator.blocks():
        x, mask = evaluator.operands(box)
        chosen = np.compress(mask, x, axis=0)
        counts[box[0].start] = len(chosen)
        pieces.put((box[0][: len(chosen)], *box[1:]), chosen)
    pieces.publish(list(counts.items()))

    output = Output(execution, stage.target, stage.dtype)
    packed = [run for notes in execution.notes(stage.pieces) for run in notes]
    ends = [0, *itertools.accumulate(count for _, count in packed)]
    if ends[-1] != stage.target.layout.shape[0]:
        raise RuntimeError(f"a mask that selected {stage.target.layout.shape[0]} elements now selects {ends[-1]}")
    for box in blocks(stage.target.layout.boxes[execution.device], stage.target.block):
        execution.tick()
        out = execution.empty(shape_of(box), stage.dtype)
        for run, rows in split_span(box[0], ends):
            first = packed[run][0] + rows.start - ends[run]
            piece = execution.read(stage.pieces, stage.dtype, (range(first, first + len(rows)), *box[1:]))
            out[rows.start - box[0].start : rows.stop - box[0].start] = piece
        output.put(box, out)
    output.publish()


def _destinations(base: Sweep, indices: Sequence[np.ndarray]) -> np.ndarray:
    """A number for the block that each point lies in."""
    numbers = np.zeros(len(indices[0]), INDEX)
    for index, period, cuts in zip(indices, base.block, base.layout.cuts):
        numbers *= cuts[-1] // period + len(cuts)
        numbers += index // period
        if len(cuts) > 2:
            numbers += np.searchsorted(cuts, index, "right")
    return numbers


def run_scatter(stage: ScatterStage, execution: Execution) -> None:
    """Orders each block of updates by the block that they change, and then applies them block by block."""
    assert stage.positions is not None
    rank = len(stage.sweep.operands) - 1
    indexed = stage.target.layout.shape[:rank]
    evaluator = Evaluator(stage.sweep, execution)
    pieces, positions = (
        Output(execution, stage.pieces, stage.dtype),
        Output(execution, stage.positions, INDEX),
    )
    runs = [np.empty((3, 0), INDEX)]
    for box in evaluator.blocks():
        updates, *indices = evaluator.operands(box)
        numbers = _destinations(stage.base, indices)
        order = stable_order(numbers)
        pieces.put(box, updates[order])
        if not any(span.start for span in box[1:]):
            positions.put(box[:1], np.ravel_multi_index(tuple(indices), indexed)[order])
            starts = run_starts(numbers[order])
            runs.append(np.stack([numbers[order[starts[:-1]]], box[0].start + starts[:-1], box[0].start + starts[1:]]))
    positions.publish()
    pieces.publish([np.concatenate(runs, axis=1)])

    table = np.concatenate([notes[0] for notes in execution.notes(stage.pieces)], axis=1)
    destinations, firsts, lasts = table[:, np.argsort(table[0], stable=True)]
    evaluator = Evaluator(stage.base, execution)
    output = Output(execution, stage.target, stage.dtype)
    for box in evaluator.blocks():
        (number,) = _destinations(stage.base, [np.array([span.start]) for span in box[:rank]])
        own = range(*np.searchsorted(destinations, [number, number + 1]))
        if not own and output.share_unchanged(evaluator, box):
            continue
        out = execution.empty(shape_of(box), stage.dtype)
        out[...] = evaluator.operands(box)[0]
        most = max(out.size, math.prod(stage.sweep.block)) // math.prod(out.shape[rank:])
        for (rows,) in (part for run in own for part in blocks((range(firsts[run], lasts[run]),), (most,))):
            points = np.unravel_index(execution.read(stage.positions, INDEX, (rows,)), indexed)
            local = tuple(index - span.start for index, span in zip(points, box))
            updates = execution.read(stage.pieces, stage.dtype, (rows, *box[rank:]))
            if stage.op.combine is None:
                out[local] = updates
            else:
                stage.op.combine.at(out, local, updates)
        output.put(box, out)
    output.publish()


def run_sort(stage: SortStage, execution: Execution) -> None:
    """Sorts each block into a run, and then merges each block of the result from the runs' ranges.

    Samples of the runs bound those ranges by rank, so the work is even however the keys repeat.
    """
    sweep, axis = stage.sweep, stage.op.axis
    (_, dtype), *_ = stage.exchanged
    longest = min(sweep.block[axis], sweep.layout.largest_shard[axis])
    count = sweep.layout.grid[axis] * (sweep.layout.largest_shard[axis] // longest + 1)
    spacing = max(1, longest // max(8 * count, min(512, longest // 4)))

    evaluator = Evaluator(sweep, execution)
    pieces = Output(execution, stage.pieces, dtype)
    positions = stage.positions and Output(execution, stage.positions, INDEX)
    samples: list[tuple[Box, np.ndarray]] = []
    for box in evaluator.blocks():
        (run,) = evaluator.operands(box)
        if positions:
            order = np.argsort(run, axis, stable=True)
            run = np.take_along_axis(run, order, axis)
            order += box[axis].start
            positions.put(box, order)
        else:
            run = sort_values(run, axis)
        samples.append((box, np.take(run, segment_ends(run.shape[axis], spacing) - 1, axis)))
        pieces.put(box, run)
    if positions:
        positions.publish()
    pieces.publish(samples)

    sampled: dict[Box, list[tuple[range, np.ndarray]]] = {}
    for box, values in itertools.chain(*execution.notes(stage.pieces)):
        sampled.setdefault(box[:axis] + box[axis + 1 :], []).append((box[axis], np.moveaxis(values, axis, -1)))
    output = Output(execution, stage.target, stage.dtype)
    finder = current = None
    for box in evaluator.blocks():
        lanes = box[:axis] + box[axis + 1 :]
        spans = [span for span, _ in sampled[lanes]]
        out = execution.empty(shape_of(box), stage.dtype)
        for lane in np.ndindex(shape_of(lanes)):
            where = tuple(span[i : i + 1] for span, i in zip(lanes, lane))
            if finder is None or where != current:
                finder = RankFinder([values[lane] for _, values in sampled[lanes]], list(map(len, spans)), spacing)
                current = where
            firsts, lasts = finder.ranges(box[axis].start, box[axis].stop)
            ranges = [interleave([axis], [span[a:b]], where) for span, a, b in zip(spans, firsts, lasts) if a < b]
            skipped = box[axis].start - firsts.sum()
            np.moveaxis(out, axis, -1)[lane] = _merged(
                stage, execution, ranges, slice(skipped, skipped + len(box[axis]))
            )
        output.put(box, out)
    output.publish()


def _merged(stage: SortStage, execution: Execution, ranges: Sequence[Box], wanted: slice) -> np.ndarray:
    keys, *positions = (
        np.concatenate([execution.read(source, dtype, box).reshape(-1) for box in ranges])
        for source, dtype in stage.exchanged
    )
    if positions:
        return positions[0][np.argsort(keys, stable=True)[wanted]]
    if len(ranges) > 4:
        return sort_values(keys)[wanted]
    keys.sort(stable=True)  # which merges a few runs in linear time
    return keys[wanted]
