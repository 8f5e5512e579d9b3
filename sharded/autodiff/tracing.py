"""Traces, which find the nodes that depend on a transform's arguments, and the marks that passes interpret."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node, topological
from sharded.kernels.dtypes import kind_of

Function = Callable[[Sequence[Node]], Node]


class Trace:
    """A tag that follows every node derived from the ones that it enters."""

    def __init__(self, *, abstract: bool = False, active: bool = True) -> None:
        self.abstract, self.active = abstract, active
        self.fetched: list[Node] = []
        """Floating-point nodes whose values went to the driver, where no trace can follow them."""

    def enter(self, x: Node) -> Node:
        """A fresh node for `x`, which no simplification skips."""
        entry = build.mark(self, x)
        entry.traces = entry.traces | {self}
        return entry

    def note_fetch(self, node: Node) -> None:
        if self.active and is_inexact(node):
            self.fetched.append(node)

    def is_entry(self, node: Node) -> bool:
        return isinstance(node.op, p.Mark) and node.op.rule is self

    def tape(self, roots: Iterable[Node]) -> list[Node]:
        """The followed nodes that the roots need, inputs first."""
        order = topological(roots, lambda node: self not in node.traces or self.is_entry(node))
        return [node for node in order if self in node.traces]

    def finish(self, roots: Iterable[Node]) -> None:
        """Ends the trace, and lets the nodes that were computed meanwhile forget how."""
        self.active = False
        for node in self.tape([*roots, *self.fetched]):
            forget(node, {self})
        self.fetched.clear()


def forget(node: Node, traces: set[Trace]) -> None:
    node.traces = node.traces - traces
    if node.is_known:
        node.resolve(node.held, p.KNOWN)


def is_inexact(x: Node) -> bool:
    return kind_of(x.dtype) in "fc"


STOP = "stop_gradient"


def stopped(x: Node) -> Node:
    """`x` as a constant for every derivative. Maps still follow it."""
    node = build.mark(STOP, x)
    node.traces = frozenset(trace for trace in x.traces if trace.abstract)
    return node


@dataclass(frozen=True, eq=False)
class Derivative:
    """A custom derivative, as a mark on a result. `count` arguments follow, then the traced values closed over."""

    name: str
    tangent: Function
    """From the arguments and then their tangents."""
    count: int


@dataclass(frozen=True, eq=False)
class Linear:
    """A mark on the result of a function that is linear in its first argument. The arguments follow."""

    name: str
    forward: Function
    backward: Function
    """From a cotangent and the other arguments."""


def no_derivative(node: Node, name: str) -> NotImplementedError:
    where = f" (at {node.site[0]}:{node.site[1]})" if node.site else ""
    return NotImplementedError(
        f"{name}{where} has no derivative: give it one with sh.custom_jvp, or pass its inputs through sh.stop_gradient"
    )
