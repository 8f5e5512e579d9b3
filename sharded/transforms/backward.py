"""Gradients without a function: `requires_grad`, `backward()` and `grad` on arrays."""

from __future__ import annotations

import weakref
from typing import Any

from sharded.array import Array, extends_array, lenses_of, node_of, rebind, release, wrap
from sharded.autodiff.terms import full_like
from sharded.autodiff.tracing import Trace, forget, stopped
from sharded.autodiff.transpose import Linearization
from sharded.graph.handles import strike_off
from sharded.graph.node import Node, topological
from sharded.kernels.dtypes import kind_of
from sharded.transforms.derivatives import gradient_for, matched, require_inexact


class _LeafTrace(Trace):
    """The trace of one value of an array that requires a gradient."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.leaf = weakref.ref(leaf)

    def note_fetch(self, node: Node) -> None:
        """It may outlive any number of graphs, so it holds none."""


_RELEASED = Trace(active=False)
"""Follows what an earlier `backward()` has let go of."""


class Leaf:
    """The state of an array that requires a gradient. A write makes its new value the one to differentiate by."""

    def __init__(self) -> None:
        self.gradient: Array | None = None
        self.tracked: tuple[_LeafTrace, Node] | None = None

    def track(self, node: Node) -> Node:
        self.untrack()
        trace = _LeafTrace(self)
        self.tracked = trace, trace.enter(stopped(node) if node.traces else node)
        return self.tracked[1]

    def untrack(self) -> None:
        if self.tracked:
            trace, entry = self.tracked
            trace.finish([entry])

    __del__ = untrack


def _leaf_traces(node: Node) -> list[_LeafTrace]:
    return [trace for trace in node.traces if isinstance(trace, _LeafTrace)]


@extends_array
class _Gradients:
    @property
    def requires_grad(self: Any) -> bool:
        """Whether `backward()` can reach it. Set it on the arrays whose gradients are wanted."""
        return any(trace.active for trace in _leaf_traces(node_of(self)))

    @requires_grad.setter
    def requires_grad(self: Any, wanted: bool) -> None:
        if wanted == (self._leaf is not None) and wanted == self.requires_grad:
            return
        if wanted:
            require_inexact([node_of(self)])
        node = stopped(node_of(self))
        if self._base is not None:  # it becomes an array of its own
            lenses_of(self)
            release(self)
            strike_off(self, self._base._views)
            self._base, self._lenses = None, ()
        writeable, self._writeable, self._leaf = self._writeable, True, Leaf() if wanted else None
        rebind(self, node)
        self._writeable = writeable

    @property
    def grad(self: Any) -> Array | None:
        """The gradient that the latest `backward()` to reach this array gave it, or None."""
        return self._leaf and self._leaf.gradient

    @grad.setter
    def grad(self: Any, gradient: Array | None) -> None:
        if self._leaf is not None:
            self._leaf.gradient = gradient
        elif gradient is not None:
            raise ValueError("only an array on which requires_grad was set has a grad")

    def backward(self: Any, gradient: Any = None) -> None:
        """Sets `grad` on the arrays that require one and that this was made from, and releases the graph.

        An array that is not a real scalar needs a `gradient` of its own shape to start from.
        """
        y = node_of(self)
        traces = _leaf_traces(y)
        if _RELEASED in y.traces:
            raise RuntimeError("an earlier backward() released the graph of this array: compute it again")
        leaves = [leaf for trace in traces if (leaf := trace.leaf())]
        if any(not trace.active for trace in traces if trace.leaf()):
            raise RuntimeError("an array that requires a gradient was written to after this was made: compute it again")
        if not leaves:
            raise RuntimeError("this array depends on none that requires a gradient: first set x.requires_grad = True")
        if gradient is None and (y.shape or kind_of(y.dtype) != "f"):
            raise TypeError(
                f"backward() needs a real scalar, not shape {y.shape} of {y.dtype}: sum it, or pass a gradient"
            )
        seed = full_like(y, 1) if gradient is None else matched(gradient, y, "gradient")
        entries = [leaf.tracked[1] for leaf in leaves if leaf.tracked]
        for leaf, node in zip(leaves, _pull_back(y, seed, entries)):
            leaf.gradient = wrap(node)


def _pull_back(y: Node, seed: Node, entries: list[Node]) -> list[Node]:
    traces, ends = set[Trace](_leaf_traces(y)), set(entries)

    def followed(roots: list[Node]) -> list[Node]:
        order = topological(roots, lambda node: node in ends or traces.isdisjoint(node.traces))
        return [node for node in order if node not in ends and not traces.isdisjoint(node.traces)]

    tape = followed([y])
    gradients = list(map(gradient_for, entries, Linearization(tape, entries, [y]).pull_back([seed])))
    for node in followed([y, *gradients]):
        forget(node, traces)
    for node in tape:
        node.traces = node.traces | {_RELEASED}
    return [stopped(node) for node in gradients]
