"""Runs the stages whose data decides where it goes: select, scatter, and a gather that is routed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sharded.graph import primitives as p
from sharded.kernels.points import take_by_cells, take_points, update_points
from sharded.runtime.device.context import Execution
from sharded.runtime.device.evaluator import Evaluator
from sharded.runtime.device.outputs import Output, is_one_block
from sharded.runtime.device.routing import Arrivals, Router
from sharded.runtime.memory.block_store import Block, is_worth_editing
from sharded.sharding.box import Box, blocks, index_within, regular_cuts, shape_of, size_of, split_span, whole
from sharded.stages.kinds import GatherStage, ScatterStage, SelectStage


def run_select(stage: SelectStage, execution: Execution) -> None:
    """Packs the chosen rows at the front of each block, and then reads them off in order."""
    evaluator = Evaluator(stage.loop, execution)
    pieces = Output(execution, *stage.pieces[0])
    shape, counts, rows_at = stage.target.layout.shape, {}, {}
    rides = len(shape) == 1 and shape[0] * stage.dtype.itemsize <= execution.limits.tuning.batched_bytes
    for box in evaluator.blocks():
        chosen = _chosen(evaluator, box, stage.dtype)
        counts[box[0].start] = len(chosen)
        if rides:  # so few elements go with the counts, which saves a call
            rows_at[box[0].start] = chosen.copy()
        else:
            pieces.put((box[0][: len(chosen)], *box[1:]), chosen)
    pieces.publish([(start, count, rows_at.get(start)) for start, count in counts.items()])

    output = Output(execution, stage.target, stage.dtype)
    starts, ends, ridden = execution.notes(stage, pieces.target, _all_chosen)
    if ends[-1] != stage.target.layout.shape[0]:
        raise RuntimeError(f"a mask that selected {stage.target.layout.shape[0]} elements now selects {ends[-1]}")
    shard = stage.target.layout.boxes.get(execution.device)
    for box in blocks(shard, stage.target.block) if shard else ():
        execution.tick()
        out = execution.empty(shape_of(box), stage.dtype)
        if ridden is not None:
            out[...] = ridden[box[0].start : box[0].stop]
        parts = split_span(box[0], ends) if ridden is None else []
        spans = [range(shift := starts[at] + rows.start - ends[at], shift + len(rows)) for at, rows in parts]
        for number, piece in execution.read_each([(*stage.pieces[0], (span, *box[1:])) for span in spans]):
            out[index_within((parts[number][1],), box)] = piece
        output.put(box, out)
    output.publish()


def _all_chosen(notes: list[Any]) -> tuple[Sequence[int], Sequence[int], np.ndarray | None]:
    """Where each block starts, where its rows lie in the result, and those rows if they came with the notes."""
    starts, counts, rows = zip(*itertools.chain(*notes))
    return starts, [0, *itertools.accumulate(counts)], None if rows[0] is None else np.concatenate(rows)


def _chosen(evaluator: Evaluator, box: Box, dtype: np.dtype) -> np.ndarray:
    (rows, _), (mask, _) = evaluator.loop.operands
    step, empty = evaluator.steps[rows], evaluator.execution.empty
    while isinstance(step.op, p.Pin):
        step = evaluator.steps[step.inputs[0]]
    if isinstance(step.op, p.Iota):
        (places,) = evaluator.evaluate([(mask, box)])[0].nonzero()
        return np.add(places, box[0].start, out=empty(places.shape, dtype))
    x, is_chosen = evaluator.masked(box)
    (places,) = is_chosen.nonzero()
    out = empty((len(places), *x.shape[1:]), dtype)
    return take_points(x, whole(x.shape), [0], [places], whole(x.shape[1:]), out)


def run_scatter(stage: ScatterStage, execution: Execution) -> None:
    """Routes the updates to the blocks that they change, and applies them there."""
    evaluator, router = Evaluator(stage.loop, execution), Router(stage, stage.routes[0], execution)
    for box in evaluator.blocks():
        updates, *indices = evaluator.operands(box)
        router.send([*indices, updates], box[1:])
        del updates, indices
    evaluator, output = Evaluator(stage.base, execution), Output(execution, stage.target, stage.dtype)
    for box, arrivals in router.receive():
        execution.tick()
        block = evaluator.unchanged_block(box) if is_one_block(box, stage.target) else None
        if not (
            _edited(output, box, block, router, arrivals, stage.op.combine) if arrivals else output.share(box, block)
        ):
            out = execution.empty(shape_of(box), stage.dtype)
            out[...] = evaluator.operands(box)[0]
            output.put(box, _updated(out, box, router, arrivals, stage.op.combine))
            del out
    output.publish()


def _edited(
    output: Output, box: Box, block: Block | None, router: Router, arrivals: Arrivals, combine: np.ufunc | None
) -> bool:
    """Applies a few updates in the memory of the old block, if that is possible."""
    counts = {lane: sum(count for count, _ in sources) for lane, sources in arrivals.items()}
    itemsize, store = output.shard.dtype.itemsize, output.execution.store
    row_bytes = output.execution.limits.tuning.piece_bytes  # what the work for each row is worth
    written = [count * max(size_of(lane) * itemsize, row_bytes) for lane, count in counts.items()]
    if block is None or block.data is None or not is_worth_editing(written, block.nbytes):
        return False
    writes = []
    for lane, sources in arrivals.items():
        *indices, rows = map(np.concatenate, zip(*router.batches(lane, sources)))
        points, numbers = np.unique(np.stack(indices, axis=1), axis=0, return_inverse=True)
        parts = [(*(range(at, at + 1) for at in point), *lane) for point in points.tolist()]
        old = np.stack([block.data[index_within(part, box)].reshape(shape_of(lane)) for part in parts])
        update_points(old, whole(old.shape), [numbers.reshape(-1)], rows, combine)
        writes += [(index_within(part, box), old[at, ...]) for at, part in enumerate(parts)]
    output.execution.check()
    return store.edit(output.shard, box, block, writes)


def _updated(out: np.ndarray, box: Box, router: Router, arrivals: Arrivals, combine: np.ufunc | None) -> np.ndarray:
    for lane, sources in arrivals.items():
        part = box[: len(box) - len(lane)] + lane
        for *indices, rows in router.batches(lane, sources):
            update_points(out[index_within(part, box)], part, indices, rows, combine)
            del indices, rows
    return out


def run_gather(stage: GatherStage, execution: Execution) -> None:
    """Routes the indices to the blocks of the table, and the rows that they name back to the blocks of the result."""
    there, back = (Router(stage, route, execution) for route in stage.routes)
    evaluator, table = Evaluator(stage.loop, execution), Evaluator(stage.table, execution)
    output, rank = Output(execution, stage.target, stage.dtype), stage.routes[0].rank
    for box in evaluator.blocks():
        indices = evaluator.operands(box)
        around = tuple(range(index.min(), index.max() + 1) for index in indices)
        if size_of(around) <= stage.reach * len(box[0]):
            output.put(box, _taken_nearby(stage, table, around + box[1:], indices))
        elif not any(span.start for span in box[1:]):
            there.send([*indices, np.arange(box[0].start, box[0].stop)])
        del indices
    for points, arrivals in there.receive():
        execution.tick()
        for rest in blocks(table.shard[rank:], stage.table.block[rank:]) if arrivals and table.shard else ():
            (data,) = table.operands(points + rest)
            for *indices, places in there.batches((), arrivals[()], math.inf):
                rows = execution.empty((len(places), *shape_of(rest)), stage.dtype)
                back.send([places, take_points(data, points + rest, range(rank), indices, rest, rows)], rest)
                del indices, places, rows
            del data
    for box, arrivals in back.receive():
        if arrivals:
            output.put(box, _updated(execution.empty(shape_of(box), stage.dtype), box, back, arrivals, None))
    output.publish()


def _taken_nearby(stage: GatherStage, table: Evaluator, around: Box, indices: Sequence[np.ndarray]) -> np.ndarray:
    """For points that lie so close together that reading all around them is cheaper than routing them."""
    axes, batch, empty = range(len(indices)), stage.nearby_batch, table.execution.empty
    cuts = list(map(regular_cuts, around, stage.table.block))

    def from_block(cell: Sequence[int], own: Sequence[np.ndarray], part: Box, into: np.ndarray) -> None:
        box = tuple(range(points[i], points[i + 1]) for points, i in zip(cuts, cell))
        take_points(table.operands_once(box)[0], box, axes, own, part, into)

    out = empty((len(indices[0]), *shape_of(rest := around[len(axes) :])), stage.dtype)
    for rows in (slice(start, start + batch) for start in range(0, len(out), batch)):
        take_by_cells(cuts, axes, [index[rows] for index in indices], rest, out[rows], from_block, empty)
    return out
