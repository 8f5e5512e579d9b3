"""Finds the boxes of a loop's steps that some boxes need."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Container, Sequence

from sharded.graph import primitives as p
from sharded.sharding.box import Box, size_of, union
from sharded.stages.ir import Read
from sharded.stages.needs import Step

Need = tuple[int, Box]


def tasks_for(
    steps: Sequence[Step], wanted: Sequence[Need], joins_columns: bool = False
) -> tuple[list[tuple[Need, Sequence[Need]]], dict[Need, int]]:
    """Each box with those that it is made from, users first; and how often each is used."""
    uses: dict[Need, int] = {}
    waiting: list[tuple[int, int, int, Box]] = []
    tasks: list[tuple[Need, Sequence[Need]]] = []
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
        if step.accesses > 1 and isinstance(step.op, p.File) and all(box):  # boxes that overlap are read as one
            nearest = waiting[:32]  # of what may be thousands, in a stack of slices
            unions = (union(box, own) for at, _, _, own in nearest if at == index and all(own))
            needs = [(-index, own) for own in itertools.islice(filter(None, unions), 1)]
        elif step.accesses > 1 and isinstance(step.op, Read) and box and all(box) and joins_columns:
            rows = (-index, (*box[:-1], range(step.shape[-1])))
            if rows not in uses and _has_every_column(rows, uses):  # each would take a pass over the rows
                joined.add(rows)
            needs = [rows] if rows in joined and len(box[-1]) == 1 else ()
        tasks.append(((-index, box), needs))
    return tasks, uses


def _has_every_column(rows: Need, needed: Container[Need]) -> bool:
    index, (*others, columns) = rows
    return all((index, (*others, range(column, column + 1))) in needed for column in columns)
