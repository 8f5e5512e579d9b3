"""Which handles a node was made from, remembered after it is computed and has let go of its inputs.

A lineage holds only weak references, so it keeps no blocks, and it is flattened as it grows, so a loop does not
lengthen it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sharded.graph.node import Node

Handles = list[weakref.ref]
"""The handles that one node has had, oldest first. The oldest that lives stands for the node."""

SHORTEST_CHAIN = 64
"""How many generations may pass before a lineage is flattened."""
MOST_HANDLES = 8


class Lineage:
    __slots__ = ("generations_left", "groups", "parents")

    def __init__(self, groups: tuple[Handles, ...], parents: tuple[Lineage, ...]) -> None:
        self.groups, self.parents = groups, parents
        for parent in parents:
            if parent.generations_left <= 0:
                parent.flatten()
        self.generations_left: int = min([each.generations_left for each in parents], default=SHORTEST_CHAIN) - 1

    def living_groups(self) -> list[Handles]:
        found: dict[int, Handles] = {}
        seen, stack = {self}, [self]
        while stack:
            lineage = stack.pop()
            found.update((id(group), group) for group in lineage.groups if oldest(group) is not None)
            fresh = [parent for parent in lineage.parents if parent not in seen]
            seen.update(fresh)
            stack += fresh
        return list(found.values())

    def flatten(self) -> None:
        self.groups, self.parents = tuple(self.living_groups()), ()
        self.generations_left = max(SHORTEST_CHAIN, len(self.groups))


def oldest(group: Handles) -> Any:
    for reference in group:
        if (handle := reference()) is not None:
            return handle
    return None


def add_handle(group: Handles, reference: weakref.ref) -> None:
    group[:] = [each for each in group if each() is not None and each is not reference][:MOST_HANDLES] + [reference]


def descend(node: Node, parents: Iterable[Lineage]) -> Lineage:
    """The lineage of a node that was made from `parents`."""
    distinct = {parent for parent in parents if parent is not _NOTHING}
    if node.handles and oldest(node.handles) is not None:
        return Lineage((node.handles,), tuple(distinct))
    return Lineage((), tuple(distinct)) if len(distinct) > 1 else next(iter(distinct), _NOTHING)


def lineage_of(root: Node) -> Lineage:
    """The handles of a node and of all that it was made from."""
    stack = [root]
    while stack:
        node = stack.pop()
        if node.lineage is None:
            if missing := [child for child in node.inputs if child.lineage is None]:
                stack += [node, *missing]
            else:
                node.lineage = descend(node, [child.lineage for child in node.inputs if child.lineage])
    assert root.lineage is not None
    return root.lineage


_NOTHING = Lineage((), ())
