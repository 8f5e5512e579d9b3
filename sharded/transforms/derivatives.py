"""Forward and reverse derivatives of functions, with JAX's signatures and its convention for complex values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded import trees
from sharded.array import Array, node_of, wrap
from sharded.autodiff.axes import varied_like
from sharded.autodiff.jvp import mode, push_forward
from sharded.autodiff.terms import full_like, zeros_like
from sharded.autodiff.tracing import Trace, is_inexact
from sharded.autodiff.transpose import Linearization
from sharded.graph import build
from sharded.graph.node import Node
from sharded.kernels.dtypes import kind_of
from sharded.ops.base.operands import WEAK, as_node
from sharded.running import one_piece
from sharded.transforms.boundary import (
    argument_numbers,
    arrays_like,
    check_callable,
    fresh_handles,
    nodes_of,
    outline,
    replaced,
)

__all__ = ["grad", "jvp", "value_and_grad", "vjp"]


@dataclass
class _Call:
    """One call of a function on fresh arguments."""

    inputs: list[Node]
    outputs: list[Node]
    tape: list[Node]
    result: Any
    aux: tuple[Any, ...]
    derived: Sequence[Node | None] = ()


@contextmanager
def _traced(function: Callable[..., Any], primals: Sequence[Any], has_aux: bool) -> Iterator[_Call]:
    trace, roots = Trace(), []
    try:
        inputs = [trace.enter(x) for x in nodes_of(primals)]
        roots += inputs
        result = function(*trees.with_leaves(primals, (wrap(x, is_value=False) for x in inputs)))
        aux: tuple[Any, ...] = ()
        if has_aux:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(f"with has_aux=True the function must return (value, aux), not {type(result).__name__}")
            result, aux = result[0], (result[1],)
        outputs = nodes_of(result)
        roots += [*outputs, *(node_of(x) for x in trees.leaves(aux) if isinstance(x, Array))]
        call = _Call(inputs, outputs, trace.tape(outputs), trees.with_leaves(result, map(wrap, outputs)), aux)
        _refuse_lost_derivative(trace, call)
        yield call
        roots += filter(None, call.derived)
    finally:
        trace.finish(roots)


def _refuse_lost_derivative(trace: Trace, call: _Call) -> None:
    """An argument that reaches the result only by way of NumPy or a Python float would get a zero."""
    if trace.fetched and not set(call.inputs).difference(call.tape).isdisjoint(trace.tape(trace.fetched)):
        raise TypeError(
            "the result does not depend on an argument whose value went through np.asarray, float() or item(), "
            "which derivatives cannot follow: use sharded functions, or sh.stop_gradient where a constant is meant"
        )


def _matching(values: Any, tree: Any, nodes: Sequence[Node], noun: str) -> list[Node]:
    """The nodes of tangents or cotangents for `nodes`, which are the leaves of `tree`."""
    leaves = trees.spread_prefix(values, tree)
    if len(trees.leaves(values)) != len(nodes):
        raise TypeError(f"expected a {noun} for each of {len(nodes)} arrays, in the same tuples, lists and dicts")
    return [matched(leaf, x, noun) for leaf, x in zip(leaves, nodes)]


def matched(value: Any, x: Node, noun: str) -> Node:
    node = as_node(value, x.dtype if type(value) in WEAK and is_inexact(x) else None)
    if node.shape != x.shape:
        raise ValueError(f"a {noun} must have the shape of its value, {x.shape}, not {node.shape}")
    if is_inexact(x) and not np.can_cast(node.dtype, x.dtype, "same_kind"):
        raise TypeError(f"a {noun} must have the dtype of its value, {x.dtype}, not {node.dtype}")
    return build.cast(node, x.dtype)


def require_inexact(nodes: Sequence[Node]) -> None:
    for x in nodes:
        if not is_inexact(x):
            raise TypeError(
                f"cannot differentiate with respect to an array of {x.dtype}: "
                "convert it with astype(float), or leave it out of the differentiated arguments; "
                'in a dataclass, field(metadata={"static": True}) does that'
            )


def jvp(fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple:
    """`fun(*primals)` and its derivative in the direction of `tangents`, then `aux` if `fun` returns one too."""
    check_callable(fun, "jvp")
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes its primals and tangents as tuples with an entry for each argument: (x,), (t,)")
    with one_piece(), _traced(fun, primals, has_aux) as call:
        require_inexact(call.inputs)
        given = _matching(tangents, primals, call.inputs, "tangent")
        seeds = {x: varied_like(build.pin(t, x.placement), t, x) for x, t in zip(call.inputs, given)}
        with mode(reverse=False):
            call.derived = pushed = push_forward(call.tape, seeds, call.outputs)
    call.tape.clear()
    return call.result, arrays_like(call.result, [t or zeros_like(y) for t, y in zip(pushed, call.outputs)]), *call.aux


def gradient_for(x: Node, cotangent: Node | None) -> Node:
    gradient = cotangent or zeros_like(x)
    return build.pin(varied_like(gradient, gradient, x), x.placement)


def _linearized(
    function: Callable[..., Any], primals: Sequence[Any], has_aux: bool, allow_int: bool = False
) -> tuple[_Call, Callable[[Sequence[Node]], list[Node]]]:
    with one_piece(), _traced(function, primals, has_aux) as call:
        if not allow_int:
            require_inexact(call.inputs)
        linear = Linearization(call.tape, call.inputs, call.outputs)
        call.derived = linear.outputs
    inputs, call.tape, call.derived = call.inputs, [], ()
    return call, lambda cotangents: list(map(gradient_for, inputs, linear.pull_back(cotangents)))


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple:
    """`fun(*primals)`, a function from its cotangent to a tuple of theirs, then `aux` if `fun` returns one too."""
    check_callable(fun, "vjp")
    call, pull_back = _linearized(fun, primals, has_aux)
    arguments, result, outputs = outline(primals), outline(call.result), call.outputs

    def backward(cotangent: Any) -> tuple:
        return arrays_like(arguments, pull_back(_matching(cotangent, result, outputs, "cotangent")))

    return call.result, backward, *call.aux


def of_arguments(
    function: Callable[..., Any], argnums: int | Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[[Any], Any], Any]:
    """`function` of the chosen arguments alone, and those: one, or a tuple if `argnums` is a sequence."""
    numbers, several = argument_numbers(argnums, len(args)), isinstance(argnums, Sequence)
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"argnums names an argument twice: {argnums}")

    def restricted(chosen: Any) -> Any:
        given = replaced(list(map(fresh_handles, args)), numbers, chosen if several else [chosen])
        return function(*given, **fresh_handles(kwargs))

    return restricted, tuple(args[number] for number in numbers) if several else args[numbers[0]]


def check_holomorphic(holomorphic: bool, inputs: Sequence[Node], outputs: Sequence[Node], real: Sequence[Node]) -> None:
    """One pass gives the whole derivative only if the function is holomorphic, or the `real` side is real."""
    if holomorphic and any(x.dtype.kind != "c" for x in (*inputs, *outputs)):
        raise TypeError("holomorphic=True needs complex arguments and results: convert them with astype(complex)")
    if not holomorphic and (wrong := next((x for x in real if kind_of(x.dtype) != "f"), None)):
        side = "result" if real is outputs else "argument"
        remedy = "pass holomorphic=True, or use sh.jvp or sh.vjp" if is_inexact(wrong) else "use astype(float)"
        raise TypeError(f"this derivative needs a real floating-point {side}, not {wrong.dtype}: {remedy}")


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives the scalar `fun(...)` and its gradient: `((value, aux), gradient)` with `has_aux`."""
    check_callable(fun, "grad")

    @functools.wraps(fun)
    def with_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        restricted, chosen = of_arguments(fun, argnums, args, kwargs)
        with one_piece():
            return differentiated(restricted, chosen)

    def differentiated(restricted: Callable[[Any], Any], chosen: Any) -> tuple[Any, Any]:
        call, pull_back = _linearized(restricted, [chosen], has_aux, allow_int)
        if not isinstance(value := call.result, Array) or value.shape:
            found = f"shape {value.shape}" if isinstance(value, Array) else f"a {type(value).__name__}"
            raise TypeError(
                f"grad needs a function with a scalar result, not {found}: "
                "sum it, use sh.jacrev or sh.vjp, or pass has_aux=True for (value, aux)"
            )
        check_holomorphic(holomorphic, call.inputs, call.outputs, real=call.outputs)
        gradients = pull_back([full_like(call.outputs[0], 1)])
        del pull_back  # the linear graph would make its residuals look needed after a run
        return (value, *call.aux) if has_aux else value, arrays_like(chosen, gradients)

    return with_gradient


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """A function that gives the gradient of the scalar `fun(...)` by the arguments at `argnums`.

    Each gradient has its argument's structure, shape, dtype and sharding. With `has_aux`, `fun` returns
    `(value, aux)` and the result is `(gradient, aux)`. With `allow_int`, integer arguments get zeros.
    """
    both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int)

    @functools.wraps(fun)
    def gradient_only(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return gradient_only
