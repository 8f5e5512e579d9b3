"""Which handles a value was made from, remembered after it is computed and has let go of its inputs.

An ancestry holds only weak references, so it keeps no blocks, and it drops the dead as it grows, so a loop does not
lengthen it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, Self

Handles = list[weakref.ref]
"""The handles that one value has had, oldest first. The oldest that lives stands for the value."""

MOST_HANDLES = 8
MOST_ANCESTORS = 32
"""In one set. More that live become one ancestor, so that joining two sets stays cheap."""
_SHORTEST_CHAIN = 16


class Ancestor:
    """The handles of one value; or those of many, with further ancestors of that kind."""

    __slots__ = ("generations_left", "groups", "parents")

    def __init__(self, groups: tuple[Handles, ...], parents: tuple[Ancestor, ...] = ()) -> None:
        self.groups, self.parents, self.generations_left = groups, parents, _SHORTEST_CHAIN
        if parents:
            self.generations_left = min([each.generations_left for each in parents]) - 1
            if self.generations_left <= 0:
                self.groups, self.parents = tuple(living_groups([self])), ()
                self.generations_left = max(_SHORTEST_CHAIN, len(self.groups) // MOST_ANCESTORS)


Ancestry = frozenset[Ancestor]
NOTHING: Ancestry = frozenset()


def oldest(group: Handles) -> Any:
    for reference in group:
        if (handle := reference()) is not None:
            return handle
    return None


def living_groups(ancestry: Iterable[Ancestor]) -> list[Handles]:
    """One for each handle, however many values it has had."""
    stack = list(ancestry)
    seen, found = set(stack), {}
    while stack:
        ancestor = stack.pop()
        found.update({id(oldest(group)): group for group in ancestor.groups})
        stack += (fresh := [parent for parent in ancestor.parents if parent not in seen])
        seen.update(fresh)
    found.pop(id(None), None)
    return list(found.values())


def _bounded(ancestry: Ancestry) -> Ancestry:
    single, many = {}, []
    for each in ancestry:
        if each.parents or len(each.groups) != 1:
            many.append(each)
        elif (handle := oldest(each.groups[0])) is not None:
            single[id(handle)] = each
    if 4 * (len(single) + len(many)) <= 3 * MOST_ANCESTORS:
        return frozenset([*single.values(), *many])
    return frozenset([Ancestor(tuple([each.groups[0] for each in single.values()]), tuple(many))])


def joined(parents: Iterable[Ancestry], handles: Handles | None = None) -> Ancestry:
    ancestry = NOTHING.union(*parents, [Ancestor((handles,))] if handles else ())
    return ancestry if len(ancestry) <= MOST_ANCESTORS else _bounded(ancestry)


class Claim:
    """A handle's count among the references of its node."""

    __slots__ = ("_node",)

    def __init__(self, node: Descendant) -> None:
        self._node = node
        node.references += 1

    def __del__(self) -> None:
        self._node.references -= 1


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

    def add_handle(self, handle: object) -> Claim:
        reference, group = weakref.ref(handle), self.handles
        if group is None:
            self.handles = [reference]
        else:  # in place, since ancestries share the list
            group[:] = [*[own for own in group if own() is not None and own is not reference][:MOST_HANDLES], reference]
        return Claim(self)

    def drop_inputs(self) -> None:
        """Lets go of its inputs, and remembers their handles."""
        self.ancestry()
        inputs, self.inputs = self.inputs, ()
        for node in inputs:
            node.references -= 1

    def made_from(self, *originals: Descendant) -> Self:
        """Counts other nodes among its ancestors, for a new node that has bypassed them."""
        if self.handles is None:
            self.handles = []
        self._ancestry = joined([x.ancestry() for x in (*originals, *self.inputs)]) | {Ancestor((self.handles,))}
        return self

    def descend_from(self, parents: Iterable[Ancestry]) -> None:
        """Says what it was made from, unless that is settled."""
        if self._ancestry is None:
            self._ancestry = joined(
                parents, self.handles if self.handles and oldest(self.handles) is not None else None
            )

    def ancestry(self) -> Ancestry:
        stack = [self]
        while self._ancestry is None:
            node = stack.pop()
            if missing := [child for child in node.inputs if child._ancestry is None]:
                stack += [node, *missing]
            else:
                node.descend_from([child._ancestry or NOTHING for child in node.inputs])
        return self._ancestry
