"""The primitives that run subgraphs: a loop, and a choice among branches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from sharded.graph import primitives as p
from sharded.graph.subgraph import Equation, Subgraph

T = TypeVar("T")


@dataclass(frozen=True)
class Repeat(p.Control):
    """Its inputs are the first carries, the stacks of which each step takes a row, and constants.

    The body takes those in that order, and gives the next carries and then rows. The results are the last carries,
    and those rows stacked.
    """

    body: Subgraph
    carries: int
    stacks: int
    length: int | None
    """None if it goes on while its first carry is true. It then has no stacks."""
    reverse: bool = False
    unroll: int = 1

    @property
    def bodies(self) -> tuple[Subgraph, ...]:
        return (self.body,)

    def split(self, inputs: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Into carries, stacks and constants."""
        end = self.carries + self.stacks
        return list(inputs[: self.carries]), list(inputs[self.carries : end]), list(inputs[end:])

    def above(self, parameters: Iterable[int], passes: Callable[[Equation], bool] = lambda _: True) -> set[int]:
        """The values of the body that depend on these parameters, after any number of steps."""
        found = self.body.above(parameters, passes)
        while fresh := {own for own in range(self.carries) if self.body.outputs[own] in found} - found:
            found = self.body.above(found | fresh, passes)
        return found

    def live(self, results: Iterable[int]) -> list[int]:
        """The results that have to be made at each step for the sake of these."""
        found, outputs = {*results, *([0] if self.length is None else [])}, self.body.outputs
        while fresh := self.body.below(outputs[own] for own in found).intersection(range(self.carries)) - found:
            found |= fresh
        return sorted(found)


@dataclass(frozen=True)
class Branch(p.Control):
    """Its first input is the number of the one body to run, which takes the other inputs."""

    branches: tuple[Subgraph, ...]

    @property
    def bodies(self) -> tuple[Subgraph, ...]:
        return self.branches
