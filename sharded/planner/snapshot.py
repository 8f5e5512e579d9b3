"""Describes the pending part of a graph by structure alone, so that equal structures share a plan."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.graph.results import ResultType
from sharded.planner.outline import Key, Outline
from sharded.sharding.box import Shape
from sharded.sharding.placement import Placement
from sharded.stages.loop import Argument, Read, Write


class Entry(NamedTuple):
    """A node, with its inputs as the numbers of earlier entries."""

    op: p.Primitive
    inputs: tuple[int, ...]
    shape: Shape
    dtype: np.dtype
    placement: Placement
    several: tuple[tuple[ResultType, ...], tuple[int, ...]] | None = None
    """For a node with several results: their types, and the axes that they share."""


class Structure(NamedTuple):
    """Everything that a plan depends on. Entries come after their inputs."""

    entries: tuple[Entry, ...]
    roots: frozenset[int]
    wanted: frozenset[int]
    """Entries that a live handle or a pending node outside this run still needs."""
    streamed: frozenset[int]
    named: frozenset[int] = frozenset()
    """Those of the wanted ones that the user can look at again."""
    repeats: bool = False
    """Whether it is known to run many times, as a replayed function or the body of a loop does."""
    lengths: tuple[tuple[int, int], ...] = ()
    """The lengths in its shapes that are only bounds, each with the argument that has a run's own."""


def merged(entries: Iterable[Entry], key: Key, rows: Sequence[int] | None = None) -> tuple[Structure, list[int]]:
    """A structure in which equal entries are one, and the number there of each of the outline's rows.

    `rows` says which entry each row is, if there are others between them.
    """
    distinct: dict[Entry, int] = {}
    numbers: list[int] = []
    for op, inputs, *others in entries:
        entry = Entry(op, tuple([numbers[own] for own in inputs]), *others)  # type: ignore[arg-type]
        numbers.append(distinct.setdefault(entry, len(distinct)))
    numbers = numbers if rows is None else [numbers[own] for own in rows]
    return Structure(tuple(distinct), *(frozenset([numbers[row] for row in own]) for own in key[1:])), numbers  # type: ignore[arg-type]


class Snapshot:
    """A structure, and what a run binds to it. Nodes that compute the same thing become one entry."""

    def __init__(
        self,
        roots: Sequence[Node],
        writes: Sequence[tuple[Node, Write]] = (),
        first_argument: int = 0,
        sends: bool = True,
    ) -> None:
        self._take(Outline(roots, writes, sends), first_argument)

    @classmethod
    def of(cls, outline: Outline) -> Snapshot:
        snapshot = cls.__new__(cls)
        snapshot._take(outline, 0)
        return snapshot

    @classmethod
    def fitted(
        cls, outline: Outline, structure: Structure, numbers: Sequence[int], arguments: list[np.ndarray]
    ) -> Snapshot:
        """For a structure that is known to compute the outline, given these arguments."""
        snapshot = cls.__new__(cls)
        snapshot.arguments, snapshot.held = arguments, outline.held
        snapshot._place(outline, structure, numbers)
        return snapshot

    def _take(self, outline: Outline, first_argument: int) -> None:
        self.arguments: list[np.ndarray] = []
        self.held: list[Any] = []
        self._first_argument = first_argument
        self._sources: dict[Any, p.Primitive] = {}
        entries = (
            Entry(outline.primitive(number) if inputs or not x.is_known else self._source(x), inputs, x.shape, *others)  # type: ignore[arg-type]
            for number, (x, (_, inputs, *others)) in enumerate(zip(outline.nodes, outline.key.rows))
        )
        self._place(outline, *merged(entries, outline.key))

    def _place(self, outline: Outline, structure: Structure, numbers: Sequence[int]) -> None:
        self.structure, self.numbers = structure, numbers
        self.nodes: list[list[Node]] = [[] for _ in structure.entries]
        """Those of each entry. One that a template has added has a stand-in."""
        for node, row in outline.row_of.items():
            self.nodes[numbers[row]].append(node)
        for row in range(len(numbers) - 1, -1, -1):
            if self.nodes[numbers[row]]:
                break
            self.nodes[numbers[row]].append(outline.nodes[row])  # what is written
        if not all(self.nodes):
            nobody = [build.scalar(0, build.INDEX, outline.nodes[0].placement.fleet)]
            self.nodes = [own or nobody for own in self.nodes]

    def _source(self, node: Node) -> p.Primitive:
        if (held := node.held) is not None:
            if held not in self._sources:
                self._sources[held] = Read(len(self.held), held.layout, held.block)
                self.held.append(held)
            return self._sources[held]
        assert node.value is not None
        # Equal scalars share an argument, so that two spellings of one expression are computed once.
        key = node if node.shape else (node.dtype, node.value.tobytes())
        if key not in self._sources:
            self._sources[key] = Argument(self._first_argument + len(self.arguments))
            self.arguments.append(node.value)
        return self._sources[key]
