"""Gives the results of a factorisation their derivative, in terms of those same results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from sharded.array import Array, node_of, wrap
from sharded.autodiff.axes import marked
from sharded.autodiff.tracing import Derivative, stopped
from sharded.graph.node import Node

Rule = Callable[..., Sequence[Array]]
"""`rule(*arguments, *results, *tangents of the arguments)` gives the tangent of each result."""


def constant(x: Array) -> Array:
    """An operand as a factorisation sees it: its steps have no derivative of their own."""
    return wrap(stopped(node)) if (node := node_of(x)).traces else x


def declared(rule: Rule, arguments: Sequence[Array], results: Sequence[Array]) -> list[Array]:
    """Unlike `custom_jvp`, this hands the results to the rule, so that nothing is factorised twice."""
    given = list(map(node_of, arguments))
    if not any(x.traces for x in given):
        return list(results)
    inputs = [*given, *(stopped(node_of(y)) for y in results)]
    tangents = [functools.partial(_tangent, rule, len(given), index) for index in range(len(results))]
    return [
        wrap(marked(Derivative(rule.__name__, tangent, len(inputs)), node_of(y), *inputs))
        for y, tangent in zip(results, tangents)
    ]


def _tangent(rule: Rule, count: int, index: int, nodes: Sequence[Node]) -> Node:
    arrays, half = list(map(wrap, nodes)), len(nodes) // 2
    arguments = arrays[:count]
    results = declared(rule, arguments, arrays[count:half])  # for the derivatives of higher order
    return node_of(rule(*arguments, *results, *arrays[half : half + count])[index])
