"""The rewrite pass: graph to graph, before fusion. It gives each primitive the form that suits the limits."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import NamedTuple, Protocol

import numpy as np

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node, topological
from sharded.graph.results import again, call_of, record
from sharded.planner.paired_products import PairedProducts
from sharded.planner.partial_sums import keep_pending
from sharded.planner.pushdown.pushdown import Pushdown, may_push_down
from sharded.planner.scatter_chains import ScatterChains
from sharded.planner.snapshot import Snapshot, Structure
from sharded.planner.sorted_parts import SortedParts
from sharded.planner.values import rules_of
from sharded.stages.limits import Limits
from sharded.stages.loop import Argument, Read, Write


class _Finder(Protocol):
    """A rewrite that takes several nodes. It looks at the whole structure first."""

    def replacement(self, index: int, made: Sequence[Sequence[Node]]) -> Node | None:
        """A better form for an entry, given the nodes of those before it."""


_ACROSS_NODES: tuple[Callable[[Structure, Limits], _Finder], ...] = (
    SortedParts,
    ScatterChains,
    PairedProducts,
)
"""The first that has a replacement for an entry makes it."""


class Rewritten(NamedTuple):
    """A structure after the pass, and how its entries relate to the original's."""

    structure: Structure
    origins: Sequence[int]
    """For each entry, the original that it was made for."""
    originals: dict[int, int]
    """For those that stand for an original, and so can be kept: that one."""
    constants: Sequence[np.ndarray]
    shares: dict[int, float]
    """For the originals that are made only in part: the share of their cost."""
    slots: int = 0
    """How many held arrays a run binds, some of which the rewritten structure may no longer read."""


class _Rewriter:
    """Applies the rules of the primitives of one `kind`. `known` has the origins of nodes from an earlier pass."""

    def __init__(
        self, structure: Structure, limits: Limits, kind: type = p.Primitive, known: dict[Node, int] | None = None
    ) -> None:
        self.structure, self.limits, self.has_changed = structure, limits, False
        self.origins: dict[Node, int] = {}
        self._kind, self._known = kind, known or {}
        self._done: dict[Node, Sequence[Node]] = {}

    def made(self) -> list[Sequence[Node]]:
        """The results of each entry."""
        made: list[Sequence[Node]] = []
        finders = [finder(self.structure, self.limits) for finder in _ACROSS_NODES]
        for index, (op, inputs, shape, dtype, placement, several) in enumerate(self.structure.entries):
            if isinstance(op, p.Result):
                made.append([made[inputs[0]][op.index]])
                continue
            operands = [made[own][0] for own in inputs]
            own = record(op, operands, *several) if several else [Node(op, tuple(operands), shape, dtype, placement)]
            part = next(filter(None, (finder.replacement(index, made) for finder in finders)), None)
            made.append(self._replaced(own, [part], index) if part else self._rewritten(own, index))
        return made

    def _rewritten(self, own: Sequence[Node], origin: int) -> Sequence[Node]:
        """The final form of the results of one primitive, whose inputs have theirs."""
        call, _ = call_of(own[0])
        has_rule = isinstance(call.op, self._kind) and any(x.size for x in own)
        if has_rule and (better := rules_of(call.op).rewrite(call, self.limits)) is not None:
            own = self._replaced(own, better, origin)
        for x in own:
            self._done[x], x.depth, x.backlog = [x], 0, None
            x.streamed = self.origins.setdefault(x, origin) in self.structure.streamed
            self.origins.setdefault(call_of(x)[0], origin)
        return own

    def _replaced(self, own: Sequence[Node], better: Sequence[Node], origin: int) -> Sequence[Node]:
        assert [(x.shape, x.dtype) for x in better] == [(x.shape, x.dtype) for x in own], own[0].op
        self.has_changed = True
        return [self.settled(build.placed(x, each.placement), origin) for x, each in zip(better, own, strict=True)]

    def settled(self, root: Node, origin: int) -> Node:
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
                done[node] = self._rewritten(again(node, inputs) if inputs else [node], self._known.get(node, origin))
        return done[root][0]


def rewrite(structure: Structure, limits: Limits) -> Rewritten:
    count = len(structure.entries)
    if may_push_down(structure.entries, limits):
        return _pushed_down(structure, limits)
    rewriter = _Rewriter(structure, limits)
    made = rewriter.made()
    if not (_with_pending_sums(structure, made, rewriter.origins, limits) or rewriter.has_changed):
        return Rewritten(structure, range(count), {index: index for index in range(count)}, (), {})
    return _flattened(structure, made, rewriter.origins)


def _pushed_down(structure: Structure, limits: Limits) -> Rewritten:
    """Parts pass through what composite operations are made of, and the other rules then see the smaller nodes."""
    spelling = _Rewriter(structure, limits, p.Composite)
    made, origins = spelling.made(), spelling.origins
    writes = [index for index, entry in enumerate(structure.entries) if isinstance(entry.op, Write)]
    roots = [made[index][0] for index in (*sorted(structure.roots), *writes)]
    wanted, named = ([made[index][0] for index in own] for own in (structure.wanted, structure.named))
    pushdown = Pushdown(roots, wanted, named, bool(structure.roots), limits)
    if structure.roots:  # a part that is used again must keep its last bits, though the whole be computed by then
        kept = {index for index, own in enumerate(made) if own[0] in pushdown.changed and own[0] in pushdown.wanted}
        structure = structure._replace(roots=structure.roots | kept)
    known = {new: origins[old] for new, old in pushdown.models.items()} | origins
    rewriter = _Rewriter(structure, limits, known=known)
    made = [[rewriter.settled(x, index) for x in own] for index, own in enumerate(made)]
    _with_pending_sums(structure, made, rewriter.origins, limits)
    shares = {origins[x]: share for x, share in sorted(pushdown.shares.items(), key=itemgetter(1))}
    return _flattened(structure, made, rewriter.origins)._replace(shares=shares)


def _ends(structure: Structure, made: list[Sequence[Node]]) -> list[Node]:
    used = {own for entry in structure.entries for own in entry.inputs}
    return [own[0] for index, own in enumerate(made) if index in structure.roots or index not in used]


def _with_pending_sums(
    structure: Structure, made: list[Sequence[Node]], origins: dict[Node, int], limits: Limits
) -> bool:
    wanted = [made[index][0] for index in structure.wanted]
    return not structure.lengths and keep_pending(_ends(structure, made), wanted, origins, limits)


def _flattened(structure: Structure, made: list[Sequence[Node]], origins: dict[Node, int]) -> Rewritten:
    entries = structure.entries
    # A run for one result keeps the others that are wanted, even if the rewrite has given them separate calls.
    parted = {index for index, own in enumerate(made) if len({call_of(x)[0] for x in own}) > 1}
    if structure.roots:
        siblings = {index for index in structure.wanted if not parted.isdisjoint(entries[index].inputs)}
        structure = structure._replace(roots=structure.roots | siblings)
    needed, wanted = set(topological(_ends(structure, made), lambda node: False)), set(structure.wanted)
    for index in reversed(range(len(entries))):
        if index in wanted and made[index][0] not in needed:  # it stays pending, so its inputs are wanted in turn
            wanted.update(entries[index].inputs)
    # In the original order, by which fusion breaks its ties.
    nodes = {index: own[0] for index, own in enumerate(made) if len(own) == 1 and own[0] in needed}
    arguments = len({entry.op for entry in entries if isinstance(entry.op, Argument)})
    snapshot = Snapshot(list(nodes.values()), first_argument=arguments, sends=False)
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
    slots = len({entry.op for entry in entries if isinstance(entry.op, Read)})
    result = Structure(tuple(new), among(structure.roots), among(wanted), streamed)
    return Rewritten(result, new_origins, originals, snapshot.arguments, {}, slots)
