"""Finds the boxes of a loop's steps that some boxes need."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from sharded.graph import primitives as p
from sharded.sharding.box import Box, around, size_of, union, within
from sharded.sharding.layout import Layout
from sharded.stages.loop import Read
from sharded.stages.needs import Step, edited_step, overlapping_pieces, shows_through, starts_of

Need = tuple[int, Box]
Tasks = list[tuple[Need, Sequence[Need]]]


class Written(NamedTuple):
    """A piece that a step writes over a `part` of its base. If only a run knows that, it `needs` the starts instead."""

    step: Step
    part: Box | None
    needs: Sequence[Need]


def tasks_for(
    steps: Sequence[Step], wanted: Sequence[Need], layout: Layout | None = None
) -> tuple[Tasks, dict[Need, int]]:
    """Each box with those that it is made from, users first; and how often each is used.

    With the `layout` of a loop that fetches nothing ahead, stored arrays may be read in other boxes than steps need.
    """
    uses: dict[Need, int] = {}
    waiting: list[tuple[int, int, int, Box]] = []
    tasks: Tasks = []
    joined: set[Need] = set()
    needs = wanted
    while True:
        for need in needs:
            if need not in uses:
                uses[need] = 0
                heapq.heappush(waiting, (-need[0], size_of(need[1]), len(uses), need[1]))
            uses[need] += 1
        if not waiting:
            break
        index, _, _, box = heapq.heappop(waiting)
        step = steps[-index]
        needs = step.needs.boxes(step, steps, box) if step.inputs and all(box) else ()
        if needs and isinstance(step.op, p.Dynamic):  # it finds the rest itself
            needs = [*needs[1:], *start_needs(step)]
        elif step.accesses > 1 and isinstance(step.op, p.File) and all(box):  # boxes that overlap are read as one
            nearest = [own for at, _, _, own in waiting[:32] if at == index and all(own)]  # of what may be thousands
            unions = (union(box, own) for own in _overlapping(box, nearest))
            needs = [(-index, own) for own in itertools.islice(filter(None, unions), 1)]
        elif step.accesses > 1 and isinstance(step.op, Read) and box and all(box) and layout:
            rows = (-index, (*box[:-1], range(step.shape[-1])))
            if rows not in uses and _has_every_column(rows, uses):  # each would take a pass over the rows
                joined.add(rows)
            needs = [rows] if rows in joined and len(box[-1]) == 1 else ()
        elif (
            len(needs) == 2 and layout and borders_suffice(steps, step, layout) and (part := solid_piece(step.op, box))
        ):
            needs = [needs[0], *((needs[1][0], slab) for slab in around(part, box))]
        tasks.append(((-index, box), needs))
    return tasks, uses


def _overlapping(box: Box, others: list[Box]) -> list[Box]:
    """Those whose bounds meet the box's. To join any other would read more than both."""
    for axis, span in enumerate(box):
        others = [own for own in others if own[axis].start < span.stop and span.start < own[axis].stop]
    return others


def _has_every_column(rows: Need, needed: Container[Need]) -> bool:
    index, (*others, columns) = rows
    return all((index, (*others, range(column, column + 1))) in needed for column in columns)


def solid_piece(op: Any, box: Box) -> Box | None:
    """The part of a box that the only piece of an `Assemble` there fills, if that is most of it and has no gaps."""
    parts = [part for _, part in overlapping_pieces(op, box)]
    is_solid = len(parts) == 1 and all(len(own) == 1 or own.step == span.step for own, span in zip(parts[0], box))
    return parts[0] if is_solid and 2 * size_of(parts[0]) > size_of(box) else None


def borders_suffice(steps: Sequence[Step], step: Step, layout: Layout) -> bool:
    """Whether a step writes over earlier writes to an array on this device. To make all of that would copy it."""
    if not isinstance(step.op, p.Assemble) or (base := shows_through(step)) is None:
        return False
    source = edited_step(steps, base).op
    return isinstance(steps[base].op, p.Assemble) and isinstance(source, Read) and source.layout == layout


def start_needs(step: Step) -> list[Need]:
    return [(start, ()) for start in starts_of(step)]


def writes_over(steps: Sequence[Step], index: int, box: Box) -> tuple[Step, list[Written]]:
    """The step that this one is a changed copy of, and what is written over a box of that, earliest first."""
    step, writes = steps[index], list[Written]()
    while (base := shows_through(step)) is not None:
        if isinstance(op := step.op, p.Assemble):
            parts = overlapping_pieces(op, box)
            writes += [Written(step, part, [(step.inputs[i], within(part, op.boxes[i]))]) for i, part in parts]
        elif isinstance(op, p.DynamicUpdate):
            writes.append(Written(step, None, start_needs(step)))
        step = steps[base]
    return step, writes[::-1]
