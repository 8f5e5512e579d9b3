"""Where a recorded program repeats, and which of its pending nodes carry values from one step to the next."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence

from sharded.graph.node import Node, topological
from sharded.graph.primitives import View
from sharded.graph.results import Call


def repeating_end(keys: Sequence[Hashable]) -> tuple[int, int] | None:
    """The start and the least period of the longest end of `keys` that has two periods or more."""
    numbers: dict[Hashable, int] = {}
    text = [numbers.setdefault(key, len(numbers)) for key in reversed(keys)]
    count = len(text)
    matches = [0] * (count // 2 + 1)  # the Z algorithm: for how long the text agrees with itself at each shift
    left = right = longest = period = 0
    for shift in range(1, len(matches)):
        own = min(right - shift, matches[shift - left]) if shift < right else 0
        while shift + own < count and text[own] == text[shift + own]:
            own += 1
        matches[shift] = own
        if shift + own > right:
            left, right = shift, shift + own
        if own >= shift and shift + own > longest:
            longest, period = shift + own, shift
    return (count - longest, period) if period else None


class Lifetimes:
    """The pending graph in the order of its recording, where a *moment* is the position of a node that got a handle.

    A node that never had one is born at the first moment that needs it. A cut at a moment runs those before it.
    """

    def __init__(self, moments: Iterable[Node | None]) -> None:
        self.born: dict[Node, int] = {}
        """Inputs first."""
        self.last_use: dict[Node, int] = {}
        """Of pending and known nodes alike."""
        born, last_use = self.born, self.last_use
        for moment, node in enumerate(moments):
            if node is None or node.is_known or node in born:
                continue
            new = [node]
            for x in node.inputs:
                if x not in born and not x.is_known:
                    new = topological(new, lambda x: x in born or x.is_known)
                    new = [x for x in new if x not in born and not x.is_known]
                    break
            for x in new:
                born[x] = moment
                for each in x.inputs:
                    last_use[each] = moment

    def depths(self, start: int) -> dict[Node, int]:
        """What the nodes from a moment on would have, if the earlier ones were known."""
        depths: dict[Node, int] = {}
        for node, moment in self.born.items():
            if moment >= start:
                depths[node] = 1 + max([depths.get(x, 0) for x in node.inputs], default=-1)
        return depths

    def carried_bytes(self, start: int, stop: int) -> list[int]:
        """For each moment up to `stop`: what a cut there would store on a device, of the nodes born since `start`."""
        changes = [0] * (stop + 1)
        for node, moment in self.born.items():
            if start <= moment < stop and (last := self.last_use.get(node, 0)) > moment:
                nbytes = self._stored_for(node, start).shard_bytes
                changes[moment + 1] += nbytes
                if last < stop:
                    changes[last + 1] -= nbytes
        return list(itertools.accumulate(changes))

    def carried(self, start: int, cut: int) -> list[Node]:
        """The computed nodes, born since `start`, whose values are used after the cut."""
        found: dict[Node, None] = {}
        for node, moment in self.born.items():
            if moment >= cut:
                break
            if moment >= start and self.last_use.get(node, 0) >= cut:
                node = self._stored_for(node, start)
                for x in node.live_results() if isinstance(node, Call) else [node]:
                    if x.inputs and self.born.get(x, -1) >= start and not isinstance(x.op, View):
                        found[x] = None
        return list(found)

    def collected(self, start: int, cut: int, period: int) -> list[Node]:
        """The results that the steps before the cut have left in handles, and that keep a step's state alive."""
        born, last_use, found = self.born, self.last_use, []
        following = {x for x in last_use if x.held is not None and not _has_own_handle(x)}
        for node, moment in born.items():
            if moment >= cut:
                break
            if moment < start or not node.inputs:
                continue
            if not following.isdisjoint(node.inputs):
                following.add(node)
                if _has_own_handle(node):
                    found.append(node)
            elif (cut - 1 - moment) // period != (cut - 1 - last_use.get(node, moment)) // period:
                following.add(node)
        return found

    def _stored_for(self, node: Node, start: int) -> Node:
        """A view is made again from its input."""
        while isinstance(node.op, View) and node.inputs and self.born.get(node.inputs[0], -1) >= start:
            node = node.inputs[0]
        return node


def _has_own_handle(node: Node) -> bool:
    """Whether an array that is no view has it as its value."""
    for reference in node.handles or ():
        if (handle := reference()) is not None and handle._node is node and handle._base is None:
            return True
    return False
