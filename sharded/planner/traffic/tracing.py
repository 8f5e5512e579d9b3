"""Follows many boxes of a loop to its sources at once. It finds what `boxes_needed` would for each of them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from sharded.graph import primitives as p
from sharded.planner.traffic.box_table import BoxTable, from_boxes, joined, unstrided
from sharded.sharding.box import Box, Shape
from sharded.sharding.reshape import axis_groups
from sharded.stages.loop import Loop
from sharded.stages.needs import AssembleNeeds, GatherNeeds, Needs, ReshapeNeeds, Step, boxes_needed

FEWEST_ROWS = 32
"""Python follows fewer boxes one by one in less time than NumPy takes to begin."""
ROWS_FOR_A_BOX = 32
"""How many rows of a table NumPy follows while Python follows one box."""


class Tracer:
    """For the `wanted` steps of one loop. `effort` counts its work so far, in boxes that are followed one by one."""

    def __init__(self, loop: Loop, wanted: Collection[int]) -> None:
        self._steps, self._operands, self._wanted = loop.steps, loop.operands, wanted
        self.effort = 0.0
        self._leading = set(wanted)
        """The steps through which a box may reach a wanted one."""
        for index, step in enumerate(loop.steps):
            if not self._leading.isdisjoint(step.inputs):
                self._leading.add(index)
        self._widest = max(len(step.inputs) for step in loop.steps)

    def needed(self, boxes: BoxTable) -> dict[int, BoxTable]:
        """The distinct boxes that these non-empty ones need. In place of a device, each has the row that needs it."""
        steps, boxes = self._steps, boxes._replace(device=np.arange(len(boxes.device)))
        if len(boxes.device) < FEWEST_ROWS + self._widest:
            found = [boxes_needed(steps, self._operands, box, self._wanted) for _, box in boxes.boxes()]
            self.effort += sum(max(1, len(own)) for own in found)
            return _tables(steps, list(enumerate(found)))
        asked: dict[int, list[BoxTable]] = defaultdict(list)
        for index, own in self._operands:
            asked[index].append(boxes.mapped(own, steps[index].shape))
        tables = {}
        for index in sorted(self._leading, reverse=True):
            if index not in asked:
                continue
            table = joined(asked.pop(index)).filled().distinct()
            if index in self._wanted and len(table.device):
                tables[index] = table
            for source, part in self._of_inputs(steps[index], table) if steps[index].inputs else ():
                asked[source].append(part)
        self.effort += max(len(boxes.device), sum(len(own.device) for own in tables.values())) / ROWS_FOR_A_BOX
        return tables

    def _of_inputs(self, step: Step, table: BoxTable) -> list[tuple[int, BoxTable]]:
        steps, kind = self._steps, type(step.needs)
        if kind in (Needs, GatherNeeds):
            inputs = list(zip(step.inputs, step.maps))[step.needs.tables :]
            return [(i, table.mapped(own, steps[i].shape)) for i, own in inputs if i in self._leading]
        if kind is AssembleNeeds and (pieces := _of_pieces(step, table)):
            return pieces
        if kind is ReshapeNeeds and (whole := _before_reshape(table, steps[step.inputs[0]].shape, step.shape)):
            return [(step.inputs[0], whole)]
        found = [(row, step.needs.boxes(step, steps, box)) for row, box in table.boxes()]
        self.effort += sum(len(own) for _, own in found)
        return list(_tables(steps, found).items())


def _tables(steps: Sequence[Step], found: Sequence[tuple[int, Sequence[tuple[int, Box]]]]) -> dict[int, BoxTable]:
    boxes: dict[int, list[tuple[int, Box]]] = defaultdict(list)
    for row, needed in found:
        for index, box in needed:
            boxes[index].append((row, box))
    return {index: from_boxes(own, len(steps[index].shape)) for index, own in boxes.items()}


def _of_pieces(step: Step, table: BoxTable) -> list[tuple[int, BoxTable]] | None:
    """None if a piece is strided."""
    op, needs, filled = step.op, [], np.zeros_like(table.device)
    assert isinstance(op, p.Assemble)
    if any(span.step != 1 for box in op.boxes for span in box):
        return None
    for source, box in zip(step.inputs, op.boxes):
        low = np.array([span.start for span in box], np.int64)
        part = table.clipped(low, np.array([span.stop for span in box], np.int64))
        needs.append((source, part._replace(start=part.start - low)))
        filled += part.length.prod(axis=1)
    if len(step.inputs) > len(op.boxes):
        needs.append((step.inputs[-1], table.rows(filled < table.length.prod(axis=1))))
    return needs


def _before_reshape(table: BoxTable, source: Shape, target: Shape) -> BoxTable | None:
    """None unless each box is made of one box of the source."""
    device, start, length, step = table
    rows = len(device), len(source)
    needed = unstrided(device, np.zeros(rows, np.int64), np.ones(rows, np.int64))
    for ins, outs in (map(list, group) for group in axis_groups(source, target)):
        if len(ins) == len(outs) == 1:
            for ours, theirs in zip(needed[1:], table[1:]):
                ours[:, ins] = theirs[:, outs]
            continue
        strides, count = _strides(target, outs), length[:, outs].prod(axis=1)
        first = start[:, outs] @ strides
        last = first + ((length - 1) * step)[:, outs] @ strides
        low, high = (own[:, None] // _strides(source, ins) % [source[axis] for axis in ins] for own in (first, last))
        if (last - first + 1 != count).any() or (high < low).any() or ((high - low + 1).prod(axis=1) != count).any():
            return None
        needed.start[:, ins], needed.length[:, ins] = low, high - low + 1
    return needed


def _strides(shape: Shape, axes: Sequence[int]) -> np.ndarray:
    return np.array([math.prod(shape[later] for later in axes[at + 1 :]) for at in range(len(axes))], np.int64)
