"""Which handles a node was made from, remembered after it is computed and has let go of its inputs.

An ancestry holds only weak references, so it keeps no blocks, and it is flattened as it grows, so a loop does not
lengthen it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

Handles = list[weakref.ref]
"""The handles that one node has had, oldest first. The oldest that lives stands for the node."""

SHORTEST_CHAIN = 64
"""How many generations may pass before an ancestry is flattened."""
MOST_HANDLES = 8


class Ancestry:
    """The handles of a node, and of all that it was made from."""

    __slots__ = ("generations_left", "groups", "parents")

    def __init__(self, groups: tuple[Handles, ...], parents: tuple[Ancestry, ...]) -> None:
        self.groups, self.parents = groups, parents
        for parent in parents:
            if parent.generations_left <= 0:
                parent.flatten()
        self.generations_left: int = min([each.generations_left for each in parents], default=SHORTEST_CHAIN) - 1

    def living_groups(self) -> list[Handles]:
        found: dict[int, Handles] = {}
        seen, stack = {self}, [self]
        while stack:
            ancestry = stack.pop()
            found.update((id(group), group) for group in ancestry.groups if oldest(group) is not None)
            fresh = [parent for parent in ancestry.parents if parent not in seen]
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


_NOTHING = Ancestry((), ())


class Descendant:
    """The part of a node that concerns lifetimes: who refers to it, and which handles it was made from."""

    __slots__ = ("_ancestry", "handles", "inputs", "references")
    inputs: tuple[Any, ...]
    references: int
    """How many handles and pending nodes use this one."""
    handles: Handles | None
    _ancestry: Ancestry | None

    def __del__(self) -> None:
        for node in self.inputs:
            node.references -= 1

    def add_handle(self, handle: object) -> None:
        self.references += 1
        reference, group = weakref.ref(handle), self.handles
        if group is None:
            self.handles = [reference]
        else:  # in place, since ancestries share the list
            group[:] = [*[own for own in group if own() is not None and own is not reference][:MOST_HANDLES], reference]

    def drop_inputs(self) -> None:
        """Lets go of its inputs, and remembers their handles."""
        self.ancestry()
        inputs, self.inputs = self.inputs, ()
        for node in inputs:
            node.references -= 1

    def descend_from(self, parents: Iterable[Descendant]) -> None:
        """Says what it was made from, unless that is settled."""
        if self._ancestry is None:
            distinct = {parent._ancestry or parent.ancestry() for parent in parents} - {_NOTHING}
            if self.handles and oldest(self.handles) is not None:
                self._ancestry = Ancestry((self.handles,), tuple(distinct))
            else:
                self._ancestry = Ancestry((), tuple(distinct)) if len(distinct) > 1 else next(iter(distinct), _NOTHING)

    def ancestry(self) -> Ancestry:
        stack = [self]
        while self._ancestry is None:
            node = stack.pop()
            if missing := [child for child in node.inputs if child._ancestry is None]:
                stack += [node, *missing]
            else:
                node.descend_from(node.inputs)
        return self._ancestry
