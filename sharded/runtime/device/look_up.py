"""The look-up stage: each device gets a whole table and prepares it once, for all of its blocks of needles."""

from __future__ import annotations

import itertools

import numpy as np

from sharded.kernels.ordering.lookups import find_all
from sharded.runtime.device.context import Execution
from sharded.runtime.device.evaluator import Evaluator
from sharded.runtime.device.outputs import Output
from sharded.sharding.box import shape_of
from sharded.stages.kinds import LookUpStage
from sharded.stages.loop import Read


def run_look_up(stage: LookUpStage, execution: Execution) -> None:
    _share_table(stage, execution)
    evaluator, output = Evaluator(stage.needles, execution), Output(execution, stage.target, stage.dtype)
    spans = execution.notes(stage, stage.pieces[0][0], lambda notes: [span for own in notes for span in own if span])
    if evaluator.shard is not None:
        table = [_column(execution, source, dtype, spans) for source, dtype in stage.pieces]
        finder = stage.op.kernel.finder(table, stage.needles.layout.shard_size, stage.room)
        for box in evaluator.blocks():
            output.put(box, find_all(finder, evaluator.operands(box)[0], execution.empty(shape_of(box), stage.dtype)))
    output.publish()


def _share_table(stage: LookUpStage, execution: Execution) -> None:
    """Packs what is needed of each of this device's blocks of the table at its front."""
    evaluator, spans = Evaluator(stage.loop, execution), []
    columns = [Output(execution, *each) for each in stage.pieces]
    for box in evaluator.blocks():
        rows = stage.op.kernel.condensed(*evaluator.operands(box))
        spans.append(box[0][: len(rows[0])])
        for column, own in zip(columns, rows):
            column.put((spans[-1],), own)
    for column in columns:
        column.publish(spans)


def _column(execution: Execution, source: Read, dtype: np.dtype, spans: list[range]) -> np.ndarray:
    ends = [0, *itertools.accumulate(map(len, spans))]
    column = execution.empty((ends[-1],), dtype)
    for number, rows in execution.read_each([(source, dtype, (span,)) for span in spans]):
        column[ends[number] : ends[number + 1]] = rows
    return column
