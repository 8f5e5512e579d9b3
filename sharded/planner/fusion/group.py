"""A group: the values that one loop computes."""

from __future__ import annotations

import functools
import math
import weakref

from sharded.planner.values import Space, Value
from sharded.sharding.box import Shape
from sharded.sharding.index_map import WHOLE, Index, IndexMap
from sharded.sharding.layout import Layout


class Group:
    """Values that one loop stores, its sinks, with everything that is fused into them.

    An access is the index map from the loop's indices to those of a value that it uses.
    """

    def __init__(self, first: Value, space: Space) -> None:
        self.first, self.space = first, space
        self.layout, self.shape = space.layout, space.layout.shape
        self.identity = IndexMap.identity(len(self.shape))
        self.sinks = {first: space}
        self.results: list[Value] = []
        """What is stored of `first`, if that has several results."""
        self.whole = set(space.whole)
        self.sources = first.sources
        self.members: dict[Value, list[IndexMap]] = {}
        """Every value that the loop evaluates or reads, with its accesses."""
        self.stored_inputs: set[Value] = set()
        """The members that other groups store."""
        self.awaited: set[Value] = set()
        """What other groups must store first, though it does not read that."""
        self.layers: dict[Value, frozenset[tuple[int, int]]] = {}
        """For a member that only one layer of a long stack needs: that axis of the loop, and the layer's number."""
        self._runs: dict[Index, int] = {}
        self.downstream: set[Group] = set()
        self._upstream: list[weakref.ref[Group]] = []  # weak, since a cycle would outlive the plan
        self._height = 0
        """More than that of any group downstream."""
        self.prelude: Group | None = None
        """A loop that prepares for this one, in the same stage."""

    @property
    def spaces(self) -> dict[Value, Space]:
        """The sinks that are computed over the loop's own space."""
        return {x: space for x, space in self.sinks.items() if space.at is None}

    @property
    def folded_bytes(self) -> int:
        return sum(x.state_bytes for x, space in self.sinks.items() if space.reduced)

    def precede(self, users: set[Group]) -> None:
        """Notes that these groups read what this one stores."""
        for user in users - self.downstream:
            user._upstream.append(weakref.ref(self))
        self.downstream |= users
        rising = [(self, max((user._height + 1 for user in users), default=0))]
        while rising:
            group, height = rising.pop()
            if height > group._height:
                group._height = height
                rising += [(earlier, height + 1) for own in group._upstream if (earlier := own())]

    def comes_after(self, others: set[Group]) -> bool:
        """Whether it is one of them, or downstream of one. Only the groups above its own height can lead to it."""
        seen, stack = set(others), list(others)
        while stack and self not in seen:
            if (group := stack.pop())._height > self._height:
                stack += (fresh := group.downstream - seen)
                seen |= fresh
        return self in seen

    def operands(self, space: Space) -> list[tuple[Value, IndexMap]]:
        """Those of a sink's space, with their accesses."""
        return [(x, own if space.at is None else own.compose(space.at)) for x, own in space.operands]

    def normalised(self, access: IndexMap, shape: Shape) -> IndexMap:
        """Following an axis that is never cut is the same as taking all of it."""
        if not self.whole and 1 not in shape:
            return access
        return IndexMap([WHOLE if n == 1 or self._spans(index, n) else index for index, n in zip(access, shape)])

    def _spans(self, index: Index, length: int) -> bool:
        return index.axis in self.whole and index.is_identity and self.shape[index.axes[0]] == length

    def coverage(self, access: IndexMap, shape: Shape) -> float:
        """The share of a value that the loop touches."""
        return _coverage(self.shape, access, shape, tuple([self._runs.get(index, 1) for index in access]))

    def note_regrouping(self, value: Value, access: IndexMap) -> None:
        """Where a reshape makes several axes of one and some are taken whole, each index touches a run of its input."""
        for index in value.maps[0]:
            run = math.prod(value.shape[axis] for axis in index.varies or () if access[axis] == WHOLE)
            if run > 1 and (composed := index.compose(access)) != WHOLE:
                self._runs[composed] = run

    def layout_read(self, access: IndexMap, shape: Shape) -> Layout | None:
        """The layout in which each device has just what it reads of an array, unless the access shifts or strides."""
        for index, length in zip(access, shape):
            if index != WHOLE and not (index.is_identity and self.shape[index.axes[0]] == length):
                return None
        return self.layout.select_axes(access.follows, shape)

    def note_use(self, x: Value, layers: frozenset[tuple[int, int]] = frozenset()) -> None:
        self.layers[x] = self.layers.get(x, layers) & layers

    def repeated_axes(self, access: IndexMap) -> set[int]:
        """The axes along which blocks would ask for the same box again."""
        return {axis for axis, n in enumerate(self.shape) if n > 1} - access.axes - self.whole


@functools.lru_cache(maxsize=4096)
def _coverage(loop: Shape, access: IndexMap, shape: Shape, runs: Shape) -> float:
    spans = [each for each in zip(access, shape, runs) if each[0] != WHOLE]
    share = math.prod(min(1, run * math.prod(loop[a] for a in index.axes) / max(n, 1)) for index, n, run in spans)
    points = math.prod(loop[a] for a in access.axes) * math.prod(dict(zip(access, runs)).values())
    return min(share, points / max(1, math.prod(n for _, n, _ in spans)))  # as for a diagonal
