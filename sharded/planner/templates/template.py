"""A schedule, with the numbers that an outline must have to be run by it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import itemgetter, le
from typing import Any

import numpy as np

from sharded.graph.build import INDEX
from sharded.planner.outline import GIVEN, Outline
from sharded.planner.snapshot import Snapshot, Structure
from sharded.planner.templates.history import SHRINKING, first_alike, scalar_types, volume
from sharded.stages.loop import Argument
from sharded.stages.schedule import Schedule


class Guard:
    """Each number must equal the one at its place in `leaders`, or if that is None, the one in `numbers`.

    Those at the places in `bounds` must also be from `least` to their bound, and give the `shapes` that they
    are in much of the volume that the bounds give them.
    """

    def __init__(
        self,
        numbers: tuple,
        leaders: Sequence[int | None],
        bounds: dict[int, int] | None = None,
        least: int = 0,
        shapes: Collection[Sequence[int]] = (),
    ) -> None:
        self._numbers, self._bounds, self._least = numbers, bounds or {}, least
        self._shapes, self._volume = shapes, volume(shapes, self._bounds)
        self._pick = itemgetter(*(len(numbers) + at if own is None else own for at, own in enumerate(leaders)))

    def admits(self, numbers: tuple) -> bool:
        if self._pick(numbers + self._numbers) != numbers:
            return False
        if not (bounds := self._bounds):
            return True
        lengths = [numbers[at] for at in bounds]
        is_within = min(lengths) >= self._least and all(map(le, lengths, bounds.values()))
        return is_within and 2 * SHRINKING * volume(self._shapes, numbers) >= self._volume


@dataclass(frozen=True, eq=False)
class Template:
    """The plan for all the outlines of one key that its guard admits."""

    guard: Guard
    structure: Structure
    schedule: Schedule
    entries: Sequence[int]
    """That of each row."""
    arguments: Sequence[Any]
    """Each is the value of a row, given as `~row`; the number at a place; or an array."""

    @classmethod
    def exact(cls, outline: Outline, snapshot: Snapshot, schedule: Schedule) -> Template:
        """Only scalars may change, and those that are equal must stay so."""
        types, numbers = scalar_types(outline), outline.numbers
        alike = first_alike([(types[at], own) if at in types else None for at, own in enumerate(numbers)])
        guard = Guard(numbers, [own if at in types else None for at, own in enumerate(alike)])
        given: dict[int, int] = {}
        for row, number in enumerate(snapshot.numbers):
            if outline.form(row) == GIVEN:
                op = snapshot.structure.entries[number].op
                assert isinstance(op, Argument)
                given.setdefault(op.number, ~row)
        return cls(guard, snapshot.structure, schedule, snapshot.numbers, list(given.values()))

    def snapshot(self, outline: Outline) -> Snapshot:
        nodes, numbers = outline.nodes, outline.numbers
        arguments: list[Any] = [
            own if type(own) is not int else nodes[~own].value if own < 0 else np.array(numbers[own], INDEX)
            for own in self.arguments
        ]
        return Snapshot.fitted(outline, self.structure, self.entries, arguments)
