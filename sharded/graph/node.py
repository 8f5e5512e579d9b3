"""The node: an immutable array value, pending or held by the devices."""

from __future__ import annotations

import itertools
import math
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from sharded.graph.ancestors import Descendant
from sharded.graph.backlog import Backlog
from sharded.graph.chunk_rules import derive
from sharded.graph.primitives import Mark, Primitive
from sharded.graph.sites import user_site
from sharded.sharding.box import Shape
from sharded.sharding.chunking import Chunks
from sharded.sharding.placement import Placement

SERIALS = itertools.count(1)
"""Numbers the nodes as they are made, by which a branch knows those that it has recorded."""

NO_TRACES: frozenset[Any] = frozenset()

DONATED: weakref.WeakSet[Node] = weakref.WeakSet()
"""Those that `jit` was told it may overwrite. Only an estimate for accelerators frees them early."""


class Node(Descendant):
    """The result of a primitive. Computing it changes how it is known, never what it is."""

    __slots__ = (
        "__weakref__", "backlog", "chunks", "depth", "dtype", "held", "op", "placement", "refused", "serial", "shape",
        "site", "streamed", "traces", "value",
    )  # fmt: skip
    inputs: tuple[Node, ...]

    def __init__(
        self,
        op: Primitive,
        inputs: tuple[Node, ...],
        shape: Shape,
        dtype: np.dtype,
        placement: Placement,
        value: np.ndarray | None = None,
    ) -> None:
        self.op, self.inputs, self.shape, self.dtype, self.placement = op, inputs, shape, dtype, placement
        self.serial, self.value = next(SERIALS), value
        """The driver's own copy of a small array, if it has one. Never written to."""
        self.held: Any = None
        """The runtime's claim on the blocks, once computed. They are freed when it dies."""
        self.references, self.handles, self._ancestry = 0, None, None
        self.refused = -1
        """The driver's count of arrivals, when it last found that it cannot compute this node itself."""
        self.streamed = 0.0
        """How many times over runs have computed it without keeping it. A part counts by its cost."""
        depth, traces, has_chunks = 0, NO_TRACES, False
        backlogs = {Backlog.of(self, op.carried_bytes): None} if op.carried_bytes else {}
        for node in inputs:
            node.references += 1
            if node.depth >= depth:
                depth = node.depth + 1
            if node.traces:
                traces = traces | node.traces
            if node.backlog is not None:
                backlogs[node.backlog] = None
            if node.chunks:
                has_chunks = True
        self.chunks: Chunks | None = derive(op, inputs, shape) if has_chunks else None
        """Those that were declared for it, or follow from its inputs'. No plan depends on them."""
        self.backlog: Backlog | None = None
        if backlogs:
            self.backlog = Backlog.meeting_at(self, backlogs) if len(backlogs) > 1 else next(iter(backlogs))
        self.depth: int = depth
        """The longest chain of pending nodes below, at the time of the call."""
        self.traces: frozenset[Any] = traces
        """The transforms that follow this node. While one is `active`, the node keeps its inputs."""
        self.site = user_site() if inputs or value is None else None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def shard_bytes(self) -> int:
        return self.nbytes // math.prod(self.placement.grid)

    @property
    def is_known(self) -> bool:
        """Whether a run can use it as it is, without looking at its inputs."""
        return self.held is not None or self.value is not None

    @property
    def is_named(self) -> bool:
        """Whether a variable shows all of it. The handle of `a @ b` in `(a @ b)[0]` lives on only as a view's base."""
        for handle in self.handles or ():
            views = None if handle() is None else [view() for view in list(handle()._views or ())]  # type: ignore[union-attr]
            if views is not None and sys.getrefcount(handle()) - 1 > len(views):
                return True
            if any(
                view is not None and view._node is not None and view._node.size >= self.size for view in views or ()
            ):
                return True
        return False

    def become(self, same: Node) -> None:
        """Records that it is to be had from an equal node, and not by its own primitive."""
        for node in self.inputs:
            node.references -= 1
        same.references += 1
        self.op, self.inputs = Mark(None), (same,)

    def take_over(self, other: Node) -> None:
        """Is made, from now on, in the way of another pending node that has the same value."""
        self.ancestry()
        for node in other.inputs:
            node.references += 1
        before = self.inputs
        self.op, self.inputs = other.op, other.inputs
        for node in before:
            node.references -= 1

    def resolve(self, held: Any, op: Primitive) -> None:
        """Records that it has been computed, and lets go of how it was made."""
        self.held, self.depth, self.backlog = held, 0, None
        if not any(trace.active for trace in self.traces):
            self.op, self.traces = op, NO_TRACES
            self.drop_inputs()


def topological(roots: Iterable[Node], is_leaf: Callable[[Node], bool]) -> list[Node]:
    """Every node down to the leaves, inputs first."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not is_leaf(node):
                stack += [(child, False) for child in reversed(node.inputs)]
    return order
