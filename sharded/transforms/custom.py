"""Derivatives that a function declares for itself, in place of those of its steps."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sharded import trees
from sharded.array import Array, node_of, wrap
from sharded.autodiff.axes import marked
from sharded.autodiff.bodies import STEP_NUMBERS
from sharded.autodiff.joint import transposable, with_rule
from sharded.autodiff.terms import zeros_like
from sharded.autodiff.tracing import Derivative, Linear, Reversed, Trace, is_inexact, stopped
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import KNOWN
from sharded.ops.base.operands import ArrayLike, as_node
from sharded.random.streams import SameDraws
from sharded.transforms.boundary import argument_numbers, arrays_like, check_callable, nodes_of, outline, replaced
from sharded.transforms.derivatives import matched

__all__ = ["custom_jvp", "custom_vjp", "linear_map", "scale_gradient", "stop_gradient"]


def stop_gradient(x: Any) -> Any:
    """The same values, which every derivative takes for constants. `x` may be a tree."""
    return arrays_like(x, map(stopped, nodes_of(x)))


def scale_gradient(x: Any, scale: ArrayLike) -> Any:
    """The same values, with their derivatives multiplied by `scale`. `x` may be a tree."""
    return trees.map_leaves(lambda leaf: _scaled(leaf, stop_gradient(wrap(as_node(scale)))), x)


def _entered(tree: Any, nodes: Sequence[Node]) -> Any:
    """Arrays in place of a tree's flags, which say whether each stands for a Python number."""
    pairs = zip(nodes, trees.leaves(tree))
    return arrays_like(tree, (build.weak(x) if is_number else x for x, is_number in pairs))


def _is_number(leaf: Any) -> bool:
    return type(leaf) in (int, float, complex) or (isinstance(leaf, Array) and build.is_weak(node_of(leaf)))


def _like(y: Node) -> Node:
    """All that `matched` needs of a node, without its inputs."""
    return build.source(KNOWN, y.shape, y.dtype, y.placement)


@dataclass(frozen=True)
class _Call:
    """What a rule needs of one call, without its arrays.

    The rule is given the nodes of the primals and then the words of the call's random draws, to draw the same numbers.
    """

    static: dict[int, Any]
    primals: Any
    """The tuple of the other arguments, as `_entered` takes it."""
    result: Any
    inputs: list[Node]
    outputs: list[Node]

    def arguments(self, nodes: Sequence[Node]) -> list[Any]:
        given = iter(_entered(self.primals, nodes))
        count = len(self.static) + len(self.primals)
        return [self.static[number] if number in self.static else next(given) for number in range(count)]

    def same_draws(self, nodes: Sequence[Node]) -> SameDraws:
        return SameDraws(nodes[len(self.inputs) :])


class _Custom:
    """A function whose results are marked with a rule when a transform follows its arguments."""

    def __init__(
        self, fun: Callable[..., Any], nondiff_argnums: Sequence[int] = (), nondiff_argnames: Sequence[str] = ()
    ) -> None:
        check_callable(fun, type(self).__name__)
        functools.update_wrapper(self, fun)
        self._name = getattr(fun, "__name__", type(fun).__name__)
        names = list(inspect.signature(fun).parameters) if nondiff_argnames else []
        if unknown := [name for name in nondiff_argnames if name not in names]:
            raise ValueError(f"nondiff_argnames has {unknown}, but the arguments of {self._name} are {names}")
        self.fun, self.nondiff_argnums = fun, (*nondiff_argnums, *map(names.index, nondiff_argnames))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) < getattr(getattr(self.fun, "__code__", None), "co_argcount", 0):
            bound = inspect.signature(self.fun).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError(f"{self._name} has a custom derivative, so {list(bound.kwargs)} must be positional")
            args = bound.args
        static = {number: args[number] for number in sorted(argument_numbers(self.nondiff_argnums, len(args)))}
        numbers = [number for number in range(len(args)) if number not in static]
        primals = tuple(args[number] for number in numbers)
        nodes, flags = nodes_of(primals), trees.map_leaves(_is_number, primals)
        trace, outputs = Trace(), []
        entries = [trace.enter(x) for x in nodes]
        try:
            with SameDraws() as draws:
                result = self.fun(*replaced(args, numbers, _entered(flags, entries)))
            outputs = nodes_of(result)
            inside = [node for node in trace.tape(outputs) if not trace.is_entry(node)]
            used = dict.fromkeys([*outputs, *(x for node in inside for x in node.inputs)])
            captured = [x for x in used if x.traces and trace not in x.traces and is_inexact(x)]
        finally:
            trace.finish([*outputs, *entries])
        if outputs and (captured or any(x.traces for x in nodes)):
            call = _Call(static, flags, outline(result), list(map(_like, nodes)), list(map(_like, outputs)))
            outputs = self._marked(call, outputs, [*nodes, *draws.words], captured)
        return arrays_like(result, outputs)

    def _marked(self, call: _Call, outputs: list[Node], arguments: list[Node], captured: list[Node]) -> list[Node]:
        """`captured` has the traced values that the function used without being given them."""
        raise NotImplementedError

    def _pair(self, pair: Any, rule: str, expected: str) -> Sequence[Any]:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            found = f"{len(pair)} values" if isinstance(pair, tuple | list) else type(pair).__name__
            raise TypeError(f"the {rule} of {self._name} must return {expected}, not {found}")
        return pair


class custom_jvp(_Custom):
    """A function whose derivative is the rule given to `defjvp`, in both modes and to any order.

    The rule is `rule(*nondiff_args, primals, tangents) -> (result, tangent)`, linear in `tangents`.
    Arguments at `nondiff_argnums` may be anything; the others are arrays or trees of them.
    """

    jvp: Callable[..., Any] | None = None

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

    def _marked(self, call: _Call, outputs: list[Node], arguments: list[Node], captured: list[Node]) -> list[Node]:
        rules = (functools.partial(self._tangent, call, index) for index in range(len(outputs)))
        return [
            marked(Derivative(self._name, rule, len(arguments)), y, *arguments, *captured)
            for rule, y in zip(rules, outputs)
        ]

    def _tangent(self, call: _Call, index: int, nodes: Sequence[Node]) -> Node:
        if self.jvp is None:
            raise TypeError(f"{self._name} has no derivative rule: give it one with {self._name}.defjvp")
        half = len(nodes) // 2
        primals, tangents = _entered(call.primals, nodes), _entered(call.primals, nodes[half:])
        with call.same_draws(nodes[:half]):
            _, tangent = self._pair(self.jvp(*call.static.values(), primals, tangents), "rule", "(result, tangent)")
        return matched(trees.spread_prefix(tangent, call.result)[index], call.outputs[index], "tangent")


class custom_vjp(_Custom):
    """A function whose reverse derivative is the pair of functions given to `defvjp`. It has no forward one.

    Arguments at `nondiff_argnums` may be anything; the others are arrays or trees of them.
    """

    fwd: Callable[..., Any] | None = None
    bwd: Callable[..., Any] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any], *, optimize_remat: bool = False) -> None:
        """Sets the two passes.

        Args:
            fwd: Takes the function's arguments, and returns its result and a tree of residuals.
            bwd: `bwd(*nondiff_args, residuals, cotangent)` returns a tuple with a cotangent for each other argument.
                None stands for zeros. It need not be linear.
            optimize_remat: Ignored, since a residual that is not used is never computed.
        """
        if not (callable(fwd) and callable(bwd)):
            raise TypeError(f"defvjp takes two functions, not a {type(fwd).__name__} and a {type(bwd).__name__}")
        self.fwd, self.bwd = fwd, bwd

    def _marked(self, call: _Call, outputs: list[Node], arguments: list[Node], captured: list[Node]) -> list[Node]:
        """A call in a loop takes the number of the step, to stay inside it: `bwd` of a sum is not a sum of `bwd`."""
        steps = STEP_NUMBERS.get()[-1:]
        forward = functools.partial(self._forward, call, len(steps))
        rule = Reversed(self._name, len(outputs), len(steps) + len(arguments), forward)
        return with_rule(rule, outputs, [*steps, *arguments, *captured])

    def _forward(self, call: _Call, count: int, given: Sequence[Node]) -> list[Node]:
        half = len(given) // 2
        steps, nodes, tangents = given[:count], given[count:half], given[half + count :][: len(call.inputs)]
        if self.fwd is None:
            raise TypeError(f"{self._name} has no derivative rule: give it one with {self._name}.defvjp")
        with call.same_draws(nodes):
            result, residuals = self._pair(self.fwd(*call.arguments(nodes)), "fwd", "(result, residuals)")
        noun = f"result from the fwd of {self._name}"
        results = [matched(leaf, y, noun) for leaf, y in zip(_spread(result, call.result, noun), call.outputs)]
        kept = [node_of(leaf) for leaf in trees.leaves(residuals) if isinstance(leaf, Array)]
        others = trees.map_leaves(lambda x: _Kept(_is_number(x)) if isinstance(x, Array) else x, residuals)
        backward = functools.partial(self._backward, call, others)
        return [*results, *transposable(self._name, backward, results, tangents, [*kept, *steps])]

    def _backward(
        self, call: _Call, others: Any, cotangents: Sequence[Node | None], kept: Sequence[Node]
    ) -> list[Node | None]:
        assert self.bwd is not None
        nodes = iter(kept)
        residuals = trees.map_leaves(lambda x: _entered(x.is_number, [next(nodes)]) if type(x) is _Kept else x, others)
        given = arrays_like(call.result, (ct or zeros_like(y) for ct, y in zip(cotangents, call.outputs)))
        pulled = self.bwd(*call.static.values(), residuals, given)
        if not isinstance(pulled, tuple | list) or len(pulled) != len(call.primals):
            found = f"{len(pulled)} of them" if isinstance(pulled, tuple | list) else f"one {type(pulled).__name__}"
            raise TypeError(
                f"the bwd of {self._name} must return a tuple with a cotangent, or None, for each of the "
                f"{len(call.primals)} arguments that are not in nondiff_argnums, not {found}"
            )
        noun = f"cotangent from the bwd of {self._name}"
        pairs = zip(_spread(tuple(pulled), call.primals, noun), call.inputs)
        return [matched(ct, x, noun) if ct is not None and is_inexact(x) else None for ct, x in pairs]


class _Kept:
    """The place of an array among residuals."""

    def __init__(self, is_number: bool) -> None:
        self.is_number = is_number


def _spread(given: Any, tree: Any, noun: str) -> list[Any]:
    """What is given for each leaf of `tree`. Only None may stand for several."""
    try:
        leaves = trees.spread_prefix(given, tree)
    except ValueError as error:
        raise TypeError(f"a {noun} must have the structure of its value, but {error}") from None
    if sum(leaf is not None for leaf in leaves) != len(trees.leaves(given)):
        raise TypeError(f"a {noun} must have the structure of its value, with an array for each of its arrays")
    return leaves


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
