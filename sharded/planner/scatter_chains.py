"""The rewrite that joins a loop's scatters into one array, each of which would copy all the blocks that it touches."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.planner.snapshot import Entry, Structure
from sharded.stages.limits import Limits


class ScatterChains:
    """Knows the scatters that only the next needs. Updates apply in order, so those of several can be joined."""

    def __init__(self, structure: Structure, limits: Limits) -> None:
        self._entries = entries = structure.entries
        self._chains: dict[int, list[int]] = {}
        """By its last entry."""
        scatters = [index for index, entry in enumerate(entries) if isinstance(entry.op, p.Scatter)]
        if len(scatters) < 2:
            return
        uses = Counter(own for entry in entries for own in entry.inputs)
        uses.update([*structure.roots, *structure.wanted])
        elements: dict[int, int] = {}
        for index in scatters:
            entry = entries[index]
            base, elements[index] = entry.inputs[0], sum(math.prod(entries[own].shape) for own in entry.inputs[1:])
            self._chains[index] = [index]
            if base not in self._chains or uses[base] > 1 or self._kind(entry) != self._kind(entries[base]):
                continue
            if elements[index] + elements[base] <= math.prod(entry.shape):  # joining more would copy more than it saves
                elements[index] += elements[base]
                self._chains[index] = self._chains.pop(base)
                self._chains[index].append(index)

    def _kind(self, entry: Entry) -> tuple:
        return entry.op, entry.placement, tuple(self._entries[own].dtype for own in entry.inputs)

    def replacement(self, index: int, made: Sequence[Sequence[Node]]) -> Node | None:
        """One scatter for the chain that an entry ends, given the nodes of those before it."""
        if len(chain := self._chains.get(index, ())) < 2:
            return None
        last = self._entries[index]
        bases, *columns = zip(*([made[own][0] for own in self._entries[each].inputs] for each in chain))
        joined = [build.concatenate(column, 0) for column in columns]
        return Node(last.op, (bases[0], *joined), last.shape, last.dtype, last.placement)
