"""Describes the pending part of a graph by structure alone, so that equal structures share a plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from sharded.driver_memory import LITERAL_BYTES
from sharded.graph import primitives as p
from sharded.graph.node import Node, topological
from sharded.graph.results import Call, ResultType
from sharded.sharding.box import Shape
from sharded.sharding.placement import Placement
from sharded.stages.ir import Argument, Read, Write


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


class Snapshot:
    """A structure, and what a run binds to it. Nodes that compute the same thing become one entry.

    If it `sends`, the devices are given the driver's arrays that are too large to be arguments.
    """

    def __init__(
        self,
        roots: Sequence[Node],
        writes: Sequence[tuple[Node, Write]] = (),
        first_argument: int = 0,
        sends: bool = True,
    ) -> None:
        self.nodes: list[list[Node]] = []
        self.arguments: list[np.ndarray] = []
        self.held: list[Any] = []
        self._first_argument, self._sends = first_argument, sends
        self._sources: dict[Any, p.Primitive] = {}
        entries: dict[Entry, int] = {}
        numbers: dict[Node, int] = {}
        pending: list[Node] = []
        order = topological([*roots, *(node for node, _ in writes)], attrgetter("is_known"))
        asked, listed = set(roots), set(order)
        for node in order:
            if node.is_known:
                entry = Entry(self._source(node), (), node.shape, node.dtype, node.placement)
            elif isinstance(node.op, p.Placeholder):
                raise TypeError(node.op.reason)
            else:
                pending.append(node)
                op, inputs = node.op, tuple([numbers[x] for x in node.inputs])
                if isinstance(op, p.Mark):  # it is its input, unless it is a root and so needs an entry to be kept
                    if node not in asked or not self.nodes[inputs[0]][0].is_known:
                        numbers[node] = inputs[0]
                        self.nodes[inputs[0]].append(node)
                        continue
                    op, inputs = p.Pin(), inputs[:1]
                elif op.carried_bytes:  # each call has pickled the closure anew, but one copy will do
                    op = self._sources.setdefault(op, op)
                entry = Entry(op, inputs, node.shape, node.dtype, node.placement)
                if type(node) is Call:  # the run may as well keep those of its results that it was not asked for
                    entry = entry._replace(several=(node.types, node.shared))
                    order += [x for x in node.live_results() if not x.is_known and x not in listed]
            numbers[node] = number = entries.setdefault(entry, len(entries))
            if number == len(self.nodes):
                self.nodes.append([])
            self.nodes[number].append(node)
        for node, write in writes:
            entries[Entry(write, (numbers[node],), node.shape, node.dtype, node.placement)] = len(entries)
            self.nodes.append([node])
        edges = Counter([x for node in pending for x in node.inputs])
        wanted = [node for node in pending if node.references > edges[node]]
        self.structure = Structure(
            tuple(entries),
            frozenset(numbers[node] for node in roots if not node.is_known),
            frozenset(numbers[node] for node in wanted),
            frozenset(numbers[node] for node in pending if node.streamed >= 1),
            frozenset(numbers[node] for node in wanted if node not in asked and node.is_named),
        )

    def _source(self, node: Node) -> p.Primitive:
        if (
            node.held is None
            and node.nbytes > LITERAL_BYTES
            and self._sends
            and (send := node.placement.fleet.driver.send)
        ):
            send(node)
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
