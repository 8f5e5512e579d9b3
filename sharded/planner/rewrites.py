"""The rewrite pass: graph to graph, before fusion. It gives each primitive the form that suits the limits."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node, topological
from sharded.graph.results import again, call_of, record
from sharded.planner.snapshot import Snapshot, Structure
from sharded.planner.sorted_parts import SortedParts
from sharded.planner.values import rules_of
from sharded.stages.ir import Argument
from sharded.stages.limits import Limits


class Rewritten(NamedTuple):
    """A structure after the pass, and how its entries relate to the original's."""

    structure: Structure
    origins: Sequence[int]
    """For each entry, the original that it was made for."""
    originals: dict[int, int]
    """For those that stand for an original, and so can be kept: that one."""
    constants: Sequence[np.ndarray]


class _Rewriter:
    def __init__(self, limits: Limits) -> None:
        self.limits, self.has_changed = limits, False
        self.origins: dict[Node, int] = {}
        self._done: dict[Node, Sequence[Node]] = {}

    def rewritten(self, own: Sequence[Node], origin: int) -> Sequence[Node]:
        """The final form of the results of one primitive, whose inputs have theirs."""
        call, _ = call_of(own[0])
        if any(x.size for x in own) and (better := rules_of(call.op).rewrite(call, self.limits)) is not None:
            own = self.replaced(own, better, origin)
        for x in own:
            self._done[x], x.depth, x.backlog = [x], 0, None
            self.origins.setdefault(x, origin)
            self.origins.setdefault(call_of(x)[0], origin)
        return own

    def replaced(self, own: Sequence[Node], better: Sequence[Node], origin: int) -> Sequence[Node]:
        assert [(x.shape, x.dtype) for x in better] == [(x.shape, x.dtype) for x in own], own[0].op
        self.has_changed = True
        return [self._settled(build.placed(x, each.placement), origin) for x, each in zip(better, own, strict=True)]

    def _settled(self, root: Node, origin: int) -> Node:
        """Rewrites what a rule has built, in its turn."""
        done = self._done
        for node in topological([root], done.__contains__):
            if node in done:
                continue
            if isinstance(node.op, p.Result):
                done[node] = [done[node.inputs[0]][node.op.index]]
            elif isinstance(node.op, p.Mark):
                done[node] = done[node.inputs[0]]
            else:
                inputs = [done[x][0] for x in node.inputs]
                done[node] = self.rewritten(again(node, inputs) if inputs else [node], origin)
        return done[root][0]


def rewrite(structure: Structure, limits: Limits) -> Rewritten:
    rewriter, entries = _Rewriter(limits), structure.entries
    sorted_parts = SortedParts(structure, limits)
    made: list[Sequence[Node]] = []
    for index, (op, inputs, shape, dtype, placement, several) in enumerate(entries):
        if isinstance(op, p.Result):
            made.append([made[inputs[0]][op.index]])
            continue
        operands = [made[own][0] for own in inputs]
        own = record(op, operands, *several) if several else [Node(op, tuple(operands), shape, dtype, placement)]
        own[0].streamed = index in structure.streamed
        part = sorted_parts.selected(index, made)
        made.append(rewriter.replaced(own, [part], index) if part else rewriter.rewritten(own, index))
    if not rewriter.has_changed:
        return Rewritten(structure, range(len(entries)), {index: index for index in range(len(entries))}, ())
    return _flattened(structure, made, rewriter.origins)


def _flattened(structure: Structure, made: list[Sequence[Node]], origins: dict[Node, int]) -> Rewritten:
    entries = structure.entries
    # A run for one result keeps the others that are wanted, even if the rewrite has given them separate calls.
    parted = {index for index, own in enumerate(made) if len({call_of(x)[0] for x in own}) > 1}
    if structure.roots:
        siblings = {index for index in structure.wanted if not parted.isdisjoint(entries[index].inputs)}
        structure = structure._replace(roots=structure.roots | siblings)
    used = {own for entry in entries for own in entry.inputs}
    ends = [own[0] for index, own in enumerate(made) if index in structure.roots or index not in used]
    needed, wanted = set(topological(ends, lambda node: False)), set(structure.wanted)
    for index in reversed(range(len(entries))):
        if index in wanted and made[index][0] not in needed:  # it stays pending, so its inputs are wanted in turn
            wanted.update(entries[index].inputs)
    # In the original order, by which fusion breaks its ties.
    nodes = {index: own[0] for index, own in enumerate(made) if len(own) == 1 and own[0] in needed}
    arguments = len({entry.op for entry in entries if isinstance(entry.op, Argument)})
    snapshot = Snapshot(list(nodes.values()), first_argument=arguments)
    new = list(snapshot.structure.entries)
    new_origins = [origins[own[0]] for own in snapshot.nodes]
    numbers = {node: number for number, own in enumerate(snapshot.nodes) for node in own}
    originals: dict[int, int] = {}
    for index, node in nodes.items():
        number = numbers[node]
        if number in originals or not (new[number].inputs or new[number] == entries[index]):
            if index not in structure.roots and index not in wanted:
                continue
            # Each original needs an array of its own, though two have become one or one has become a source.
            new.append(new[number]._replace(op=p.Pin(), inputs=(number,)))
            new_origins.append(index)
            number = len(new) - 1
        originals[number] = index

    def among(indices: Collection[int]) -> frozenset[int]:
        return frozenset(number for number, index in originals.items() if index in indices)

    streamed = frozenset(number for number, origin in enumerate(new_origins) if origin in structure.streamed)
    result = Structure(tuple(new), among(structure.roots), among(wanted), streamed)
    return Rewritten(result, new_origins, originals, snapshot.arguments)
