"""Runs the stages whose data decides where it goes: select and scatter."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from sharded.kernels.points import group_starts, intervals_of, stable_order
from sharded.runtime.device.compute import Output
from sharded.runtime.device.context import Execution
from sharded.runtime.device.evaluator import Evaluator
from sharded.sharding.box import blocks, shape_of, split_span
from sharded.stages.ir import Loop, ScatterStage, SelectStage

INDEX = np.dtype(np.intp)


def run_select(stage: SelectStage, execution: Execution) -> None:
    """Packs the chosen rows at the front of each block, and then reads them off in order."""
    evaluator = Evaluator(stage.loop, execution)
    pieces = Output(execution, *stage.pieces[0])
    counts: dict[int, int] = {}
    for box in evaluator.blocks():
        x, mask = evaluator.masked(box)
        chosen = np.compress(mask, x, axis=0)
        counts[box[0].start] = len(chosen)
        pieces.put((box[0][: len(chosen)], *box[1:]), chosen)
    pieces.publish(list(counts.items()))

    output = Output(execution, stage.target, stage.dtype)
    packed = [each for notes in execution.notes(pieces.target) for each in notes]
    ends = [0, *itertools.accumulate(count for _, count in packed)]
    if ends[-1] != stage.target.layout.shape[0]:
        raise RuntimeError(f"a mask that selected {stage.target.layout.shape[0]} elements now selects {ends[-1]}")
    shard = stage.target.layout.boxes.get(execution.device)
    for box in blocks(shard, stage.target.block) if shard else ():
        execution.tick()
        out = execution.empty(shape_of(box), stage.dtype)
        for group, rows in split_span(box[0], ends):
            first = packed[group][0] + rows.start - ends[group]
            piece = execution.read(pieces.target, pieces.shard.dtype, (range(first, first + len(rows)), *box[1:]))
            out[rows.start - box[0].start : rows.stop - box[0].start] = piece
        output.put(box, out)
    output.publish()


def _destinations(base: Loop, indices: Sequence[np.ndarray]) -> np.ndarray:
    """A number for the block that each point lies in."""
    numbers = np.zeros(len(indices[0]), INDEX)
    for index, period, cuts in zip(indices, base.block, base.layout.cuts):
        numbers *= cuts[-1] // period + len(cuts)
        numbers += index // period
        if len(cuts) > 2:
            numbers += intervals_of(index, cuts)
    return numbers


def run_scatter(stage: ScatterStage, execution: Execution) -> None:
    """Orders each block of updates by the block that they change, and then applies them block by block."""
    rank = len(stage.loop.operands) - 1
    indexed = stage.target.layout.shape[:rank]
    evaluator = Evaluator(stage.loop, execution)
    pieces, positions = (Output(execution, *each) for each in stage.pieces)
    groups = [np.empty((3, 0), INDEX)]
    for box in evaluator.blocks():
        updates, *indices = evaluator.operands(box)
        numbers = _destinations(stage.base, indices)
        order = stable_order(numbers)
        pieces.put(box, updates.take(order, axis=0))
        if not any(span.start for span in box[1:]):
            positions.put(box[:1], np.ravel_multi_index(tuple(indices), indexed)[order])
            starts = group_starts(numbers[order])
            groups.append(
                np.stack([numbers[order[starts[:-1]]], box[0].start + starts[:-1], box[0].start + starts[1:]])
            )
    positions.publish()
    pieces.publish([np.concatenate(groups, axis=1)])

    table = np.concatenate([notes[0] for notes in execution.notes(pieces.target)], axis=1)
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
        most = max(out.size, math.prod(stage.loop.block)) // math.prod(out.shape[rank:])
        for (rows,) in (part for group in own for part in blocks((range(firsts[group], lasts[group]),), (most,))):
            points = np.unravel_index(execution.read(positions.target, INDEX, (rows,)), indexed)
            local = tuple(index - span.start for index, span in zip(points, box))
            updates = execution.read(pieces.target, pieces.shard.dtype, (rows, *box[rank:]))
            if stage.op.combine is None:
                out[local] = updates
            else:
                stage.op.combine.at(out, local, updates)
        output.put(box, out)
    output.publish()
