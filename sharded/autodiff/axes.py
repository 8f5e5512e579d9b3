"""Mapped axes, and the three steps between the instances of a mapped function and an array that has them all.

`spread` hands each instance its row, `collect` stacks what the instances have, and `vary` gives each its own copy.
Every collective is array code between these, so it needs no rule of its own in any pass.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from sharded.autodiff.terms import Term
from sharded.autodiff.tracing import Trace
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.build import placed
from sharded.graph.node import Node
from sharded.graph.results import ResultType
from sharded.sharding.mesh import Mesh
from sharded.sharding.placement import Placement, place

_open: ContextVar[tuple[Axis, ...]] = ContextVar("open_axes", default=())


class AxisTrace(Trace):
    """One of the two traces of a mapped axis."""

    def __init__(self, axis: Axis) -> None:
        super().__init__(abstract=True)
        self.axis = axis


class Axis:
    """An axis of `vmap`, or of a mesh in `shard_map`.

    Along a `checked` axis, a value that does not vary is one value that the instances share, so its gradient is
    the sum of theirs. Along any other, each instance has a copy and a gradient of its own.
    """

    def __init__(self, name: Hashable, size: int, mesh: Mesh | None = None, checked: bool = False) -> None:
        self.name, self.size, self.mesh, self.checked = name, size, mesh, checked
        self.scope = AxisTrace(self)
        """Follows all that has to be batched."""
        self.varying = AxisTrace(self)
        """Follows the values that may differ between instances."""

    def varies(self, x: Node) -> bool:
        return self.varying in x.traces

    def shared(self, x: Node | ResultType) -> Placement:
        """The placement of `x` if every instance has all of it."""
        if self.mesh is None:
            return x.placement
        axes = x.placement.axes if x.placement.mesh == self.mesh else ((),) * len(x.shape)
        return place(self.mesh, tuple(tuple(each for each in names if each != self.name) for names in axes), True)

    def stacked(self, x: Node | ResultType) -> Placement:
        """The placement of an array with a row like `x` for each instance."""
        own = self.shared(x)
        return own.with_axes([() if self.mesh is None else (str(self.name),), *own.axes])


@contextlib.contextmanager
def opened(axes: Sequence[Axis]) -> Iterator[None]:
    token = _open.set((*_open.get(), *axes))
    try:
        yield
    finally:
        _open.reset(token)


def open_axes() -> tuple[Axis, ...]:
    """Those of the maps that are running, outermost first."""
    return _open.get()


@dataclass(frozen=True, eq=False)
class Crossing(p.Placeholder):
    """A step between the instances along a mapped axis and an array of them all. Batching removes it."""

    axis: Axis


class Spread(Crossing):
    """Each instance's row of its input."""


class Collect(Crossing):
    """A row for each instance's input."""


class Vary(Crossing):
    """Its input, as a copy for each instance."""


def _cross(kind: type[Crossing], axis: Axis, x: Node, shape: tuple[int, ...], placement: Placement) -> Node:
    transform = "vmap" if axis.mesh is None else "shard_map"
    reason = (
        f"a value that {transform} maps has no single concrete value: "
        "return it from the mapped function, and use sh.where in place of `if` or a boolean mask"
    )
    node = Node(kind(reason, axis), (x,), shape, x.dtype, placement)
    traces = node.traces | {axis.scope}
    node.traces = traces - {axis.varying} if kind is Collect else traces | {axis.varying}
    return node


def spread(axis: Axis, x: Node) -> Node:
    row = Node(p.KNOWN, (), x.shape[1:], x.dtype, x.placement.with_axes(x.placement.axes[1:]))
    if axis.mesh is not None:
        x = build.pin(x, axis.stacked(row))
    return _cross(Spread, axis, x, row.shape, axis.shared(row))


def collect(axis: Axis, x: Node) -> Node:
    if axis.checked and not axis.varies(x):
        x = vary(axis, x)
    return _cross(Collect, axis, x, (axis.size, *x.shape), axis.stacked(x))


def vary(axis: Axis, x: Node) -> Node:
    return _cross(Vary, axis, x, x.shape, axis.shared(x))


CROSSINGS: dict[type, Callable[[Axis, Node], Node]] = {Spread: spread, Collect: collect, Vary: vary}


def total(axis: Axis, x: Node) -> Node:
    """The sum over the instances, which they share."""
    return placed(Term(collect(axis, x)).sum([0]).node, axis.shared(x))


def varied_like(x: Node, own: Node, other: Node) -> Node:
    """`x`, copied along the checked axes on which `other` varies and `own` does not."""
    for axis in open_axes():
        if axis.checked and axis.varies(other) and not axis.varies(own):
            x = vary(axis, x)
    return x


def summed_like(cotangent: Node, x: Node) -> Node:
    """A cotangent that varies as `x` does: the instances' sum along the checked axes on which they share `x`."""
    for axis in open_axes():
        if axis.checked and axis.varies(cotangent) and not axis.varies(x):
            cotangent = total(axis, cotangent)
    return varied_like(cotangent, cotangent, x)


def marked(rule: object, result: Node, *arguments: Node) -> Node:
    """A function's result with a rule for it. It varies as it did, whatever the arguments do."""
    node = build.mark(rule, result, *arguments)
    node.traces = node.traces - {axis.varying for axis in open_axes() if not axis.varies(result)}
    return node
