"""Which handles a value was made from, remembered after it is computed and has let go of its inputs.

An ancestry holds only weak references, so it keeps no blocks, and it is flattened as it grows, so a loop does not
lengthen it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

Handles = list[weakref.ref]
"""The handles that one value has had, oldest first. The oldest that lives stands for the value."""
Ancestry = list[Any]
"""How many generations may follow before it is shortened, its `Handles`, and then its parents.

It is a bare list, since every operation on the driver makes one. The handles are then a tuple.
"""

SHORTEST_CHAIN = 64
MOST_HANDLES = 8
NO_ANCESTRY: Ancestry = [1 << 60, ()]


def oldest(group: Iterable[weakref.ref]) -> Any:
    for reference in group:
        if (handle := reference()) is not None:
            return handle
    return None


def child_of(first: Ancestry, second: Ancestry, group: Handles | tuple = ()) -> Ancestry:
    left = first[0] if first[0] < second[0] else second[0]
    if left > 0:
        return [left - 1, group, first, second]
    return descendant_of((first, second), group)


def descendant_of(parents: Iterable[Ancestry], group: Handles | tuple = ()) -> Ancestry:
    ancestry: Ancestry = [SHORTEST_CHAIN, group, *parents]
    for parent in ancestry[2:]:
        if parent[0] <= 0:
            _shorten(parent)
    ancestry[0] = min([parent[0] for parent in ancestry[2:] if parent is not NO_ANCESTRY], default=SHORTEST_CHAIN) - 1
    return ancestry


def _shorten(ancestry: Ancestry) -> None:
    living = _living(ancestry[2:])
    # A lasting operand that is nearly due itself would make all that is computed from it due at once.
    lasting = min(living.values(), key=lambda each: each[0], default=NO_ANCESTRY)
    for each, own in [
        (ancestry, living),
        *([(lasting, _living(lasting[2:]))] if lasting[0] < SHORTEST_CHAIN // 2 else []),
    ]:
        leaves = [one if len(one) == 2 else [NO_ANCESTRY[0], one[1]] for one in own.values()]
        each[:] = max(SHORTEST_CHAIN, len(leaves)), each[1], *leaves


def _living(stack: list[Ancestry]) -> dict[int, Ancestry]:
    """These and their ancestors, one for each living handle."""
    seen, found = set(), {}
    while stack:
        if (key := id(each := stack.pop())) not in seen:
            seen.add(key)
            stack += each[2:]
            for reference in each[1]:
                if (handle := reference()) is not None:
                    found[id(handle)] = each
                    break
    return found


def living_handles(ancestry: Ancestry) -> list[Any]:
    return [handle for each in _living([ancestry]).values() if (handle := oldest(each[1])) is not None]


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

    def descend_from(self, parents: Iterable[Ancestry]) -> None:
        """Says what it was made from, unless that is settled."""
        if self._ancestry is None:
            distinct = {id(parent): parent for parent in parents if parent is not NO_ANCESTRY}.values()
            if self.handles and oldest(self.handles) is not None:
                self._ancestry = descendant_of(distinct, self.handles)
            else:
                self._ancestry = descendant_of(distinct) if len(distinct) > 1 else next(iter(distinct), NO_ANCESTRY)

    def ancestry(self) -> Ancestry:
        stack = [self]
        while self._ancestry is None:
            node = stack.pop()
            if missing := [child for child in node.inputs if child._ancestry is None]:
                stack += [node, *missing]
            else:
                node.descend_from([child._ancestry for child in node.inputs])  # type: ignore[misc]
        return self._ancestry
