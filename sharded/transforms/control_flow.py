"""Loops and branches that run on the devices, with the signatures of `jax.lax`."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import sharded.autodiff.control_reverse  # noqa: F401
from sharded import running, trees
from sharded.array import Array, is_abstract, wrap
from sharded.autodiff import bodies
from sharded.autodiff.bodies import STEP_NUMBERS, remake, stand_ins
from sharded.autodiff.terms import Term, call
from sharded.autodiff.tracing import Trace
from sharded.graph import build
from sharded.graph.build import is_weak
from sharded.graph.node import Node
from sharded.graph.subgraph import Subgraph
from sharded.kernels.dtypes import kind_of
from sharded.ops.base.operands import BOOL, INDEX, as_node
from sharded.running import current_fleet
from sharded.transforms.boundary import arrays_like, outline

__all__ = ["cond", "fori_loop", "scan", "switch", "while_loop"]

_NO_OPERAND: Any = object()


def _check_callable(name: str, **functions: Any) -> None:
    for argument, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} needs a function as {argument}, not a {type(function).__name__}")


def _nodes(tree: Any) -> list[Node]:
    """Python's numbers are marked as weak."""
    return [build.weak(as_node(x)) if type(x) in (int, float, complex) else as_node(x) for x in trees.leaves(tree)]


def _arrays(tree: Any, nodes: Sequence[Node], weak: Sequence[bool] = ()) -> Any:
    """Arguments for a user's function, which may write to them."""
    nodes = [build.weak(x) if number < len(weak) and weak[number] else x for number, x in enumerate(nodes)]
    return trees.with_leaves(tree, (wrap(x, is_value=is_weak(x)) for x in nodes))


def _takes(x: Node, dtype: np.dtype) -> bool:
    """Whether it is a number that would take this dtype on meeting it."""
    return is_weak(x) and kind_of(dtype) in "iufc" and np.result_type(build.number_type(x)(), dtype) == dtype


def _describe(x: Node) -> str:
    return f"{x.dtype}{list(x.shape)}"


def _nodes_like(model: Any, tree: Any, rule: str) -> list[Node]:
    """In the order of the leaves of `model`, whose structure the tree must have."""
    try:
        leaves = trees.leaves_like(model, tree)
    except ValueError:
        found = f"one is {trees.text(model)} and the other {trees.text(tree)}"
        raise TypeError(f"{rule}, in the same tuples, lists, dicts and classes, but {found}") from None
    return _nodes(leaves)


class _Promoted(Exception):
    """A Python number in the carry has turned out to be of another dtype, so the body has to be traced again."""


class _Carry:
    """The values that a loop starts from, and the check that its body gives others like them."""

    def __init__(self, name: str, tree: Any) -> None:
        self.name, self.tree, self.nodes = name, outline(tree), _nodes(tree)

    def arrays(self, nodes: Sequence[Node]) -> Any:
        return _arrays(self.tree, nodes, list(map(is_weak, self.nodes)))

    def following(self, tree: Any) -> list[Node]:
        rule = f"the body of {self.name} must return a carry like the one that it gets"
        pairs = list(zip(self.nodes, _nodes_like(self.tree, tree, rule)))
        promoted = [build.cast(x, y.dtype) if _takes(x, y.dtype) else x for x, y in pairs]
        if promoted != self.nodes:
            self.nodes = [
                build.weak(new) if is_weak(y) and new is not x else new for new, (x, y) in zip(promoted, pairs)
            ]
            raise _Promoted
        for number, (x, y) in enumerate(pairs):
            if x.shape != y.shape or (x.dtype != y.dtype and not _takes(y, x.dtype)):
                which = f"leaf {number} of the carry" if len(pairs) > 1 else "the carry"
                raise TypeError(
                    f"{rule}, but {which} goes in as {_describe(x)} and comes out as {_describe(y)}: "
                    "start from an array of that shape and dtype, or convert the result with astype"
                )
        return [build.cast(y, x.dtype) for x, y in pairs]


@contextlib.contextmanager
def _tracing(name: str, step: Node | None = None) -> Iterator[None]:
    """Around a user's function. Nothing runs at the call, and a write that would happen only once is refused."""
    token = STEP_NUMBERS.set((*STEP_NUMBERS.get(), *([step] if step else [])))
    try:
        with running.tracing(name):
            yield
    finally:
        STEP_NUMBERS.reset(token)


def _zero() -> Node:
    return build.scalar(0, INDEX, current_fleet())


def _unrolled(unroll: Any, length: int) -> int:
    """True and 0 stand for all the steps."""
    count = 1 if unroll is None or unroll is False else 0 if unroll is True else operator.index(unroll)
    if count < 0:
        raise ValueError(f"unroll must be a bool or a number of steps, not {unroll}")
    return count or max(1, length)


def _scanned(
    carry: _Carry,
    body: Callable[[Node, Any, Any], Any],
    xs: Any,
    stacks: list[Node],
    length: int,
    reverse: bool,
    unroll: Any,
) -> tuple[Any, Any]:
    """`body` takes the number of the step first."""
    ys = None

    def step(carries: list[Node], rows: list[Node]) -> tuple[list[Node], list[Node]]:
        nonlocal ys
        with _tracing(carry.name, number := carries[-1]):
            result = body(number, carry.arrays(carries[:-1]), _arrays(xs, rows))
        if not isinstance(result, tuple | list) or len(result) != 2:
            found = f"{len(result)} values" if isinstance(result, tuple | list) else "one value"
            raise TypeError(f"the body of scan must return a pair (carry, y), not {found}: y may be None")
        ys = outline(result[1])
        return [*carry.following(result[0]), (Term(number) + 1).node], _nodes(result[1])

    while True:
        with contextlib.suppress(_Promoted):
            init = [*carry.nodes, _zero()]
            last, stacked = bodies.repeat(step, init, stacks, length, reverse, _unrolled(unroll, length))
            return arrays_like(carry.tree, map(_strong, last)), arrays_like(ys, stacked)


def _strong(x: Node) -> Node:
    return x.inputs[0] if is_weak(x) else x


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Goes along the first axis of `xs` with `carry, y = f(carry, x)`, and gives the last carry and the stacked `y`.

    `f` is traced, not called at each step, and the devices run the whole loop. The carry must keep its shapes and
    dtypes. It, `xs` and `y` may be trees, or None.

    Args:
        length: The number of steps, needed only if `xs` has no arrays.
        reverse: Whether to go from the last row to the first. Each `y` stays in the place of its `x`.
        unroll: How many steps to plan as one, so that they fuse; True for all. It never changes the result.
    """
    _check_callable("scan", f=f)
    stacks = _nodes(xs)
    if any(not x.ndim for x in stacks):
        raise ValueError("scan goes along the first axis of xs, but it has a scalar: close over that, or pass length=")
    lengths = [*(x.shape[0] for x in stacks), *([] if length is None else [operator.index(length)])]
    if not lengths:
        raise ValueError("scan needs an array in xs, or a length")
    if len(set(lengths)) > 1 or lengths[0] < 0:
        raise ValueError(f"scan needs one length, not below 0, for the first axes of xs and length=, but has {lengths}")
    carry = _Carry("scan", init)
    return _scanned(carry, lambda _, c, x: f(c, x), outline(xs), stacks, lengths[0], bool(reverse), unroll)


def _scalar(value: Any, what: str, kinds: str) -> Node:
    found = trees.leaves(value)
    x = as_node(value) if len(found) == 1 and found[0] is value else None
    if x is None or x.shape or kind_of(x.dtype) not in kinds:
        wanted = {"b": "a boolean", "iu": "an integer"}.get(kinds, "a boolean or real")
        raise TypeError(f"{what} must be {wanted} scalar, not {_describe(x) if x else type(value).__name__}")
    return x


def _while(carry: _Carry, cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any]) -> Any:
    """The condition is worked out at the end of each step, with which it shares its work."""

    def step(carries: list[Node], rows: list[Node]) -> tuple[list[Node], list[Node]]:
        with _tracing(carry.name, number := carries[-1]):
            following = [*carry.following(body_fun(carry.arrays(carries[1:-1]))), (Term(number) + 1).node]
        return [*condition.apply([*following, *closed], remake), *following], []

    while True:
        trace, init = Trace(abstract=True), [*carry.nodes, _zero()]
        parameters = stand_ins(init, trace)
        with _tracing(carry.name, parameters[-1]):
            goes_on = _scalar(cond_fun(carry.arrays(parameters[:-1])), "the result of cond_fun", "b")
        condition, closed = Subgraph.between(parameters, [goes_on], lambda x, trace=trace: trace in x.traces)  # type: ignore[misc]
        with contextlib.suppress(_Promoted):
            last, _ = bodies.repeat(step, [*condition.apply([*init, *closed], remake), *init], [], None)
            return arrays_like(carry.tree, last[1:])


def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """Repeats `val = body_fun(val)` while `cond_fun(val)`, on the devices, and gives the last `val`.

    Both functions are traced, not called at each step. `val` may be a tree, and must keep its shapes and dtypes.
    The loop has forward derivatives only.
    """
    _check_callable("while_loop", cond_fun=cond_fun, body_fun=body_fun)
    return _while(_Carry("while_loop", init_val), cond_fun, body_fun)


def fori_loop(
    lower: Any, upper: Any, body_fun: Callable[[Array, Any], Any], init_val: Any, *, unroll: int | bool | None = None
) -> Any:
    """Repeats `val = body_fun(i, val)` for `i` in `range(lower, upper)`, on the devices, and gives the last `val`.

    It is a `scan`, or a `while_loop` if a bound is itself traced. `i` promotes as a Python integer does.
    """
    _check_callable("fori_loop", body_fun=body_fun)
    first, last = (build.cast(_scalar(bound, "each bound of fori_loop", "iu"), INDEX) for bound in (lower, upper))
    if is_abstract(first) or is_abstract(last):
        if unroll not in (None, False, 1) or unroll is True:
            raise ValueError("fori_loop can unroll only between bounds that are not traced")
        carry = _Carry("fori_loop", (init_val, 0))
        carry.nodes[-1] = build.weak(first)
        return _while(carry, lambda c: c[1] < wrap(last), lambda c: (body_fun(c[1], c[0]), c[1] + 1))[0]

    def body(number: Node, val: Any, _: None) -> tuple[Any, None]:
        i = (Term(number) + start).node if start else number
        return body_fun(wrap(build.weak(i)), val), None

    start, stop = operator.index(lower), operator.index(upper)
    return _scanned(_Carry("fori_loop", init_val), body, None, [], max(0, stop - start), False, unroll)[0]


def _choose(name: str, index: Node, functions: Sequence[Callable[..., Any]], operands: Any) -> Any:
    nodes, results = _nodes(operands), []
    rule = f"the branches of {name} must return the same shapes and dtypes"

    def traced(function: Callable[..., Any]) -> Callable[[list[Node]], list[Node]]:
        def of_nodes(parameters: list[Node]) -> list[Node]:
            with _tracing(name):
                result = function(*_arrays(operands, parameters, list(map(is_weak, nodes))))
            results.append(outline(result))
            return _nodes_like(results[0], result, rule)

        return of_nodes

    def agreed(branches: list[list[Node]]) -> list[list[Node]]:
        dtypes = []
        for number, leaves in enumerate(zip(*branches)):
            strong = [y.dtype for y in leaves if not is_weak(y)]
            dtypes.append(dtype := strong[0] if strong else np.result_type(*(y.dtype for y in leaves)))
            if any(y.shape != leaves[0].shape or (y.dtype != dtype and not _takes(y, dtype)) for y in leaves):
                which = f"leaf {number} is" if len(branches[0]) > 1 else "they give"
                found = " and ".join(dict.fromkeys(map(_describe, leaves)))
                raise TypeError(f"{rule}, but {which} {found}: convert with astype or broadcast_to")
        return [list(map(build.cast, ys, dtypes)) for ys in branches]

    chosen = bodies.branch(index, list(map(traced, functions)), nodes, agreed)
    return arrays_like(results[0], map(_strong, chosen))


def _index(x: Node, count: int) -> Node:
    """Clamped to the branches."""
    if x.value is not None:
        return build.scalar(min(max(int(x.value), 0), count - 1), INDEX, x.placement.fleet)
    return call(np.minimum, call(np.maximum, Term(x).cast(INDEX), 0), count - 1).node


def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any, operand: Any = _NO_OPERAND
) -> Any:
    """`true_fun(*operands)` if the scalar `pred` is true or not zero, and otherwise `false_fun(*operands)`.

    Both are traced, and must return the same shapes and dtypes. The devices run only one, unless `pred` is mapped.
    """
    _check_callable("cond", true_fun=true_fun, false_fun=false_fun)
    x = _scalar(pred, "the predicate of cond", "biuf")
    index = build.cast(build.cast(x, BOOL), INDEX) if x.value is None else as_node(int(bool(x.value)))
    return _choose("cond", index, [false_fun, true_fun], _operands(operands, operand))


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any, operand: Any = _NO_OPERAND) -> Any:
    """`branches[index](*operands)`, as `cond` does it. An index out of range takes the nearest branch."""
    if not (functions := list(branches)):
        raise ValueError("switch needs at least one branch")
    _check_callable("switch", **{f"branch {number}": function for number, function in enumerate(functions)})
    number = _index(_scalar(index, "the index of switch", "iu"), len(functions))
    return _choose("switch", number, functions, _operands(operands, operand))


def _operands(operands: tuple[Any, ...], operand: Any) -> tuple[Any, ...]:
    if operand is not _NO_OPERAND and operands:
        raise TypeError("pass the operands by position or one as operand=, not both")
    return operands if operand is _NO_OPERAND else (operand,)
