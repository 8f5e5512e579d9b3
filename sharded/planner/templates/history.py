"""What the numbers of some outlines with one key have in common."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from sharded.planner.outline import GIVEN, HELD, Outline

LENGTH, START, BLOCK, SCALAR = "length", "start", "block", "scalar"
SHRINKING = 16
"""Bounds serve lengths whose `volume` is no less than their own divided by this. Blocks shrink with it."""
_MOST_SPLITS = 3


def kinds_of(outline: Outline) -> list[str]:
    """Of each of its numbers."""
    kinds = [BLOCK] * len(outline.numbers)
    for row, (x, first, end) in enumerate(zip(outline.nodes, outline.firsts, [*outline.firsts[1:], len(kinds)])):
        other = {GIVEN: SCALAR, HELD: BLOCK, None: BLOCK}.get(outline.form(row), START)
        kinds[first:end] = [LENGTH] * x.ndim + [other] * (end - first - x.ndim)
    return kinds


def first_alike(labels: Sequence[Hashable]) -> list[int]:
    """For each label, where it first appears."""
    places: dict[Hashable, int] = {}
    return [places.setdefault(label, place) for place, label in enumerate(labels)]


def scalar_types(outline: Outline) -> dict[int, Any]:
    """The dtype of each scalar, by its place among the numbers."""
    rows = enumerate(zip(outline.nodes, outline.firsts))
    return {first: x.dtype for row, (x, first) in rows if not x.shape and outline.form(row) == GIVEN}


def volume(shapes: Iterable[Sequence[int]], lengths: Sequence[int] | Mapping[int, int]) -> int:
    """The elements of some shapes together. Each is given by the places of its lengths."""
    return sum([math.prod([lengths[at] for at in shape]) for shape in shapes])


class History:
    """Which numbers have varied, and which have always been equal to each other."""

    def __init__(self, outline: Outline, kinds: Sequence[str]) -> None:
        self._first, self._kinds, self._splits = outline.numbers, kinds, 0
        self.count, self.due = 1, 3
        """How many outlines it has seen, and from how many a template is worth making."""
        self.varied = [False] * len(kinds)
        types = scalar_types(outline)
        self.leaders = first_alike(
            [(kind, str(types.get(at)), n) for at, (kind, n) in enumerate(zip(kinds, self._first))]
        )
        """For each number, the first that has always been equal to it."""
        self.bounds = {at: length for at, length in enumerate(self._first) if kinds[at] == LENGTH}
        self._shapes = [range(first, first + x.ndim) for x, first in zip(outline.nodes, outline.firsts)]

    def varying_shapes(self) -> set[tuple[int, ...]]:
        """Of each array, the leaders of the lengths that have varied."""
        return {tuple([self.leaders[at] for at in shape if self.varied[at]]) for shape in self._shapes} - {()}

    def add(self, numbers: Sequence[Any]) -> None:
        self.count += 1
        self.varied = [was or own != first for was, own, first in zip(self.varied, numbers, self._first)]
        leaders = first_alike(list(zip(self.leaders, numbers)))
        self._splits += self.count > self.due and leaders != self.leaders
        self.leaders = leaders
        if self._splits >= _MOST_SPLITS:  # they are equal by chance, and each new chance would cost a plan
            for at, kind in enumerate(self._kinds):
                if self.varied[at] and kind in (START, SCALAR):
                    leaders[at] = at
        moving = [at for at in self.bounds if self.varied[at]]
        if any(numbers[at] > self.bounds[at] for at in moving):  # the others that have grown would follow one by one
            grown = [at for at in moving if numbers[at] > min(self._first[at], self.bounds[at])]
            self.bounds.update({at: max(self.bounds[at], 2 * numbers[at]) for at in grown})
        if SHRINKING * volume(shapes := self.varying_shapes(), numbers) < volume(shapes, self.bounds):
            self.bounds.update({at: numbers[at] for at in moving})
