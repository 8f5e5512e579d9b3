"""The rewrite that finds a slice of a sort by selection, as for `partition(x, k)[:k]` or `argsort(x)[-10:]`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.planner.rules.sort import ranks_of
from sharded.planner.snapshot import Structure
from sharded.sharding.box import whole
from sharded.sharding.index_map import IndexMap
from sharded.stages.limits import Limits


class SortedParts:
    """Knows the entries that are a sort, or views and functions of each element of one, and how often it is used.

    A sort that is asked for, or that an earlier run has used, is worth making whole.
    """

    def __init__(self, structure: Structure, limits: Limits) -> None:
        self._entries, self._limits = structure.entries, limits
        self._below: dict[int, int] = {}
        """The input through which an entry leads to a sort."""
        self._uses: dict[int, int] = {}
        if not any(isinstance(entry.op, p.Sort) for entry in self._entries):
            return
        users = Counter(own for entry in self._entries for own in set(entry.inputs))
        for index, (op, inputs, *_, several) in enumerate(self._entries):
            arrays = {own for own in inputs if self._entries[own].shape}
            if isinstance(op, p.View | p.Elementwise) and len(arrays) == 1 and (below := min(arrays)) in self._uses:
                self._below[index], earlier = below, self._uses[below]
            elif isinstance(op, p.Sort) and not several:
                earlier = 1
            else:
                continue
            if index not in structure.roots and index not in structure.streamed:
                self._uses[index] = earlier - 1 + users[index]

    def replacement(self, index: int, made: Sequence[Sequence[Node]]) -> Node | None:
        """A cheaper form for an entry, given the nodes of those before it."""
        view: Any = self._entries[index]
        if index not in self._below or not isinstance(view.op, p.View) or not math.prod(view.shape):
            return None
        uses, path, index_map = self._uses[self._below[index]], [], IndexMap.identity(len(view.shape))
        while index in self._below:
            if isinstance(op := self._entries[index].op, p.View):
                index_map = op.map.compose(index_map)
            else:
                path.append(index)
            index = self._below[index]
        op, inputs, shape, dtype, placement, _ = self._entries[index]
        assert isinstance(op, p.Sort)
        used = index_map.of_box(whole(view.shape), shape)[op.axis]
        sort = Node(op, tuple(made[own][0] for own in inputs), shape, dtype, placement)
        if (part := ranks_of(sort, range(used[0], used[-1] + 1), uses, self._limits)) is None:
            return None
        axes = [(own.axis, own.start - used[0] * (axis == op.axis), own.step) for axis, own in enumerate(index_map)]
        x = build.view(part, axes, view.shape)
        for index in reversed(path):
            op, inputs, _, dtype, *_ = self._entries[index]
            x = Node(
                op,
                tuple(x if own == self._below[index] else made[own][0] for own in inputs),
                x.shape,
                dtype,
                x.placement,
            )
        return x
