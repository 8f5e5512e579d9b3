"""Traces, which find the nodes that depend on a transform's arguments, and the marks that passes interpret."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node, topological
from sharded.kernels.dtypes import kind_of

Function = Callable[[Sequence[Node]], Node]

IN_REVERSE = ContextVar("in_reverse", default=False)
"""Whether the tangents that are being recorded will be transposed, and so need no values."""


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


@dataclass(frozen=True, eq=False)
class Joint:
    """A rule for all results of a call at once. `joint.py` has its derivatives and its batching.

    It marks a scalar, after which come the results and then the arguments. Each result is then marked as a `Part`.
    """

    name: str
    results: int

    def split(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """Into results and arguments."""
        return inputs[1 : 1 + self.results], inputs[1 + self.results :]


@dataclass(frozen=True, eq=False)
class Reversed(Joint):
    """A custom reverse derivative. `count` arguments come first, then the traced values closed over."""

    count: int
    forward: Callable[[Sequence[Node]], Sequence[Node]]
    """From the arguments and then their tangents, to the results and then theirs."""


@dataclass(frozen=True, eq=False)
class Recomputed(Joint):
    """A call whose only residuals are its arguments, which include all that it closes over."""

    function: Callable[[list[Node]], Sequence[Node]]


@dataclass(frozen=True, eq=False)
class Transposable(Joint):
    """Tangents that have no values, as a linear function of `count` others. The residuals follow those."""

    count: int
    backward: Callable[[Sequence[Node | None], Sequence[Node]], Sequence[Node | None]]
    """From the cotangents of the results, and the residuals, to those of the arguments. None stands for zeros."""


@dataclass(frozen=True)
class Part:
    """A mark on one result of a call. The mark with the call's `Joint` rule follows."""

    index: int


def rule_of(x: Node) -> Any:
    return x.op.rule if isinstance(x.op, p.Mark) else None


def joint_of(x: Node) -> Joint | None:
    """The rule that takes the place of the steps to `x`, if that is a part of a call."""
    rule = rule_of(x.inputs[1]) if isinstance(rule_of(x), Part) else None
    is_passed = isinstance(rule, Recomputed) and not IN_REVERSE.get()  # forward mode keeps nothing anyway
    return rule if isinstance(rule, Joint) and not is_passed else None


def no_derivative(node: Node, name: str) -> NotImplementedError:
    where = f" (at {node.site[0]}:{node.site[1]})" if node.site else ""
    return NotImplementedError(
        f"{name}{where} has no derivative: give it one with sh.custom_jvp, or pass its inputs through sh.stop_gradient"
    )
