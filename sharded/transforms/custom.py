"""Derivatives that a function declares for itself, in place of those of its steps."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from sharded import trees
from sharded.array import Array, wrap
from sharded.autodiff.axes import marked
from sharded.autodiff.terms import zeros_like
from sharded.autodiff.tracing import Derivative, Function, Linear, Trace, is_inexact, stopped
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import KNOWN
from sharded.ops.base.operands import ArrayLike, as_node
from sharded.transforms.boundary import argument_numbers, arrays_like, check_callable, nodes_of, outline, replaced
from sharded.transforms.derivatives import matched

__all__ = ["custom_jvp", "linear_map", "scale_gradient", "stop_gradient"]


def stop_gradient(x: Any) -> Any:
    """The same values, which every derivative takes for constants. `x` may be a tree."""
    return arrays_like(x, map(stopped, nodes_of(x)))


def scale_gradient(x: Any, scale: ArrayLike) -> Any:
    """The same values, with their derivatives multiplied by `scale`. `x` may be a tree."""
    return trees.map_leaves(lambda leaf: _scaled(leaf, stop_gradient(wrap(as_node(scale)))), x)


def _call_enclosed(function: Callable[..., Any], args: Any, nodes: Sequence[Node]) -> tuple[Any, list[Node]]:
    """`function(*args)` on these leaves, and the traced values that it used without being given them."""
    trace, outputs = Trace(), []
    entries = [trace.enter(x) for x in nodes]
    try:
        result = function(*arrays_like(args, entries))
        outputs = nodes_of(result)
        inside = [node for node in trace.tape(outputs) if not trace.is_entry(node)]
        used = dict.fromkeys([*outputs, *(x for node in inside for x in node.inputs)])
        captured = [x for x in used if x.traces and trace not in x.traces and is_inexact(x)]
    finally:
        trace.finish([*outputs, *entries])
    return arrays_like(result, outputs), captured


class custom_jvp:
    """A function whose derivative is the rule given to `defjvp`, in both modes and to any order.

    The rule is `rule(*nondiff_args, primals, tangents) -> (result, tangent)`, linear in `tangents`.
    Arguments at `nondiff_argnums` may be anything; the others are arrays or trees of them.
    """

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        check_callable(fun, "custom_jvp")
        functools.update_wrapper(self, fun)
        self.fun, self.nondiff_argnums = fun, tuple(nondiff_argnums)
        self.jvp: Callable[..., Any] | None = None
        self._name = getattr(fun, "__name__", type(fun).__name__)

    def defjvp(self, jvp: Callable[..., Any]) -> Callable[..., Any]:
        """Sets the rule, and returns it, so that this can be a decorator."""
        self.jvp = jvp
        return jvp

    def defjvps(self, *jvps: Callable[..., Any] | None) -> None:
        """Sets a rule for each argument: `rule(tangent, result, *primals)`, or None if it has no effect."""
        if self.nondiff_argnums:
            raise TypeError(f"{self._name} has nondiff_argnums, which defjvps cannot pass on: use defjvp")

        def summed(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            result = self(*primals)
            terms = [rule(t, result, *primals) for rule, t in zip(jvps, tangents) if rule]
            if not terms:
                return result, arrays_like(result, map(zeros_like, nodes_of(result)))
            return result, trees.map_leaves(lambda y, *parts: sum(parts[1:], parts[0]), result, *terms)

        self.defjvp(summed)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) < getattr(getattr(self.fun, "__code__", None), "co_argcount", 0):
            bound = inspect.signature(self.fun).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError(f"{self._name} has a custom derivative, so {list(bound.kwargs)} must be positional")
            args = bound.args
        static = sorted(argument_numbers(self.nondiff_argnums, len(args)))
        numbers = [number for number in range(len(args)) if number not in static]
        primals = tuple(args[number] for number in numbers)
        nodes = nodes_of(primals)
        result, captured = _call_enclosed(lambda *own: self.fun(*replaced(args, numbers, own)), primals, nodes)
        if not captured and not any(x.traces for x in nodes):
            return result
        results = []
        for index, y in enumerate(nodes_of(result)):
            rule = self._rule([args[number] for number in static], outline(primals), outline(result), index, y)
            results.append(marked(Derivative(self._name, rule, len(nodes)), y, *nodes, *captured))
        return arrays_like(result, results)

    def _rule(self, static: Sequence[Any], primals: Any, result: Any, index: int, y: Node) -> Function:
        like = build.source(KNOWN, y.shape, y.dtype, y.placement)  # all that is needed of `y`, without its inputs

        def tangent(nodes: Sequence[Node]) -> Node:
            if self.jvp is None:
                raise TypeError(f"{self._name} has no derivative rule: give it one with {self._name}.defjvp")
            pair = self.jvp(*static, *arrays_like((primals, primals), nodes))
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"the rule of {self._name} must return (result, tangent), not {type(pair).__name__}")
            return matched(trees.spread_prefix(pair[1], result)[index], like, "tangent")

        return tangent


@custom_jvp
def _scaled(x: Array, scale: Array) -> Array:
    return x


_scaled.defjvps(lambda t, y, x, scale: t * scale, None)


def linear_map(function: Callable[..., Array], transpose: Callable[..., Array]) -> Callable[..., Array]:
    """`function(x, *others)`, declared linear in `x`, so that derivatives need not look inside it.

    `transpose(cotangent, *others)` gives an array like `x`, such that `sum(cotangent * function(x))` and
    `sum(transpose(cotangent) * x)` have the same real part. It is not the conjugate transpose.
    """

    @functools.wraps(function)
    def linear(x: ArrayLike, *others: ArrayLike) -> Array:
        return wrap(_apply_linear(function, transpose, [as_node(each) for each in (x, *others)]))

    return linear


def _apply_linear(function: Callable[..., Array], transpose: Callable[..., Array], nodes: Sequence[Node]) -> Node:
    y = as_node(function(*map(wrap, nodes)))
    if not any(x.traces for x in nodes):
        return y
    forward = functools.partial(_apply_linear, function, transpose)
    backward = functools.partial(_apply_linear, transpose, function)
    return marked(Linear(getattr(function, "__name__", "a linear map"), forward, backward), y, *nodes)
