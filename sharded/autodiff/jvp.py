"""Forward derivatives: from the tangents of some nodes to those of the nodes that are derived from them."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sharded.autodiff import axes
from sharded.autodiff.moving import flip, rows, shift, take_along
from sharded.autodiff.partials import EXTREMA, PARTIALS, SYMMETRIC, attains
from sharded.autodiff.terms import Term, call, full_like, where, zeros_like
from sharded.autodiff.tracing import IN_REVERSE, Derivative, Linear, is_inexact, joint_of, no_derivative, rule_of
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.build import placed
from sharded.graph.node import Node, topological
from sharded.graph.results import call_of
from sharded.graph.sites import Rerecording
from sharded.kernels.contraction import Contraction
from sharded.kernels.dtypes import working_dtype
from sharded.kernels.magnitudes import reduction_monoid
from sharded.kernels.monoids import UfuncMonoid, Variance

Tangents = Sequence[Node | None]
"""None stands for zeros."""


@contextlib.contextmanager
def mode(*, reverse: bool) -> Iterator[None]:
    token = IN_REVERSE.set(reverse)
    try:
        yield
    finally:
        IN_REVERSE.reset(token)


def push_forward(tape: Sequence[Node], seeds: Mapping[Node, Node], roots: Sequence[Node]) -> list[Node | None]:
    """The tangents of the roots. `tape` has the nodes between them and the seeded ones, inputs first."""
    tangents = dict(seeds)
    nodes = _differentiated(tape, roots)
    several: dict[Node, Mapping[int, Node]] = {}
    joints: dict[Node, tuple[Sequence[Node], Sequence[Node]]] = {}
    with Rerecording() as sites:
        for node in nodes:
            call, index = (node.inputs[1], rule_of(node).index) if (joint := joint_of(node)) else call_of(node)
            given = [tangents.get(x) for x in call.inputs]
            if node in seeds or not any(joint.split(given)[1] if joint else given):
                continue
            sites.at(node.site)
            if joint:
                if call not in joints:
                    joints[call] = JOINT_RULES[type(joint)](joint, *joint.split(call.inputs), joint.split(given)[1])
                values, pushed = joints[call]
                tangent: Node | None = pushed[index]
                if values:  # so that the call is made once, and further derivatives go through the rule's steps
                    node.become(build.pin(values[index], node.placement))
            elif isinstance(call.op, p.Control):  # its rule gives the tangents of all the results that need one
                if call not in several:
                    wanted = [own for maker, own in map(call_of, nodes) if maker is call]
                    several[call] = RULES[type(call.op)](call, call.op, given, wanted)
                tangent = several[call].get(index)
            else:
                if not isinstance(node.op, axes.Crossing):
                    given = [t and axes.varied_like(t, x, node) for t, x in zip(given, call.inputs)]
                tangent = RULES[type(call.op)](node, call.op, given)
            if tangent is not None:
                tangent = build.broadcast(build.cast(tangent, node.dtype), node.shape)
                tangents[node] = placed(tangent, node.placement)
    return [tangents.get(root) for root in roots]


def _differentiated(tape: Sequence[Node], roots: Sequence[Node]) -> list[Node]:
    """Leaves out what reaches the roots only through integers, or from inside a function with its own rule."""
    needed, found = set(roots), []
    for node in reversed(tape):
        if node in needed and is_inexact(node) and node.size:
            found.append(node)
            needed.update(_sources(node))
    return found[::-1]


def _sources(node: Node) -> Sequence[Node]:
    """The nodes from whose tangents its own is made."""
    if not isinstance(node.op, p.Mark):
        return call_of(node)[0].inputs
    if joint := joint_of(node):
        return joint.split(node.inputs[1].inputs)[1]
    return node.inputs[1:] if isinstance(node.op.rule, Derivative | Linear) else node.inputs[:1]


def _again(node: Node, inputs: Sequence[Node]) -> Node:
    return Node(node.op, tuple(inputs), node.shape, node.dtype, node.placement)


def _filled(tangents: Tangents, inputs: Sequence[Node]) -> list[Node]:
    return [t or zeros_like(x) for t, x in zip(tangents, inputs)]


def _sum(terms: Sequence[Term]) -> Node | None:
    return functools.reduce(operator.add, terms).node if terms else None


def _linear(node: Node, op: p.Primitive, tangents: Tangents) -> Node:
    """The same step on the tangents, at the same indices."""
    return _again(node, [t or (zeros_like(x) if is_inexact(x) else x) for t, x in zip(tangents, node.inputs)])


def _elementwise(node: Node, op: p.Elementwise, tangents: Tangents) -> Node | None:
    if op.name not in PARTIALS:
        raise no_derivative(node, op.name.removeprefix("ufunc:"))
    operands = list(map(Term, node.inputs))
    return _sum([rule(Term(t), Term(node), *operands) for rule, t in zip(PARTIALS[op.name], tangents) if rule and t])


def _reduce(node: Node, op: p.Reduce, tangents: Sequence[Node]) -> Node:
    if isinstance(op.monoid, Variance):
        return _variance(node, op.axes, op.monoid.ddof, Term(tangents[0]))
    name = op.monoid.ufunc.__name__ if isinstance(op.monoid, UfuncMonoid) else type(op.monoid).__name__
    t, x, y = Term(tangents[0]), Term(node.inputs[0]), Term(node).expand(op.axes)
    if name == "add":
        return t.sum(op.axes).node
    if name == "multiply":
        return _product(x.node, t, op.axes)
    if name in SYMMETRIC:
        return SYMMETRIC[name](t, y, x).sum(op.axes).node
    if name in EXTREMA:
        hits = attains(x, y)
        return (where(hits, t, 0).sum(op.axes) / hits.cast(build.INDEX).sum(op.axes).cast(node.dtype)).node
    raise no_derivative(node, f"a reduction by {name}")


def _variance(node: Node, reduced: tuple[int, ...], ddof: float, t: Term) -> Node:
    x, *masks = map(Term, node.inputs)
    x, t = (own.cast(working_dtype(x.node.dtype)) for own in (x, t))  # a rounded mean would shift every deviation
    if masks:
        count = masks[0].cast(build.INDEX).sum(reduced)
        mean = where(masks[0], x, 0).sum(reduced) / call(np.maximum, count, 1).cast(x.node.dtype)
        deviation, t = where(masks[0], x - mean.expand(reduced), 0), where(masks[0], t, 0)
        half: Term | float = ((count - ddof) / 2).cast(working_dtype(node.dtype))
    else:
        size = math.prod(x.node.shape[axis] for axis in reduced)
        deviation, half = x - (x.sum(reduced) / size).expand(reduced), float((size - ddof) / 2)
    return ((t * deviation.conj).real.sum(reduced) / half).cast(node.dtype).node


def _unless_annulled(factor: Term, other: Term) -> Term:
    """A factor that has overflowed, times zero, is still zero."""
    return where(other.equals(0) & call(np.isinf, factor), 0, factor)


def _product(x: Node, t: Term, reduced: tuple[int, ...]) -> Node:
    """Weighs each tangent by the product of all other elements, without dividing, since some may be zero."""
    for axis in reversed(reduced):
        before = Term(build.scan(np.multiply, shift(x, axis, 1, 1), axis))
        after = Term(flip(build.scan(np.multiply, shift(flip(x, axis), axis, 1, 1), axis), axis))
        t = (t * (_unless_annulled(before, after) * _unless_annulled(after, before))).sum([axis])
        x = build.reduce(reduction_monoid(np.multiply, x.dtype), [x], [axis])
    return t.node


def _scan(node: Node, op: p.Scan, tangents: Sequence[Node]) -> Node:
    """Each result's tangent is `carried` times the one before, plus a term of its own. Doubling solves that."""
    if op.ufunc is np.add:
        return _again(node, tangents)
    if (name := op.ufunc.__name__) not in PARTIALS:
        raise no_derivative(node, f"{name}.accumulate")
    t, (by_previous, by_own) = Term(tangents[0]), PARTIALS[name]
    is_later = Term(shift(full_like(node, True, np.dtype(bool)), op.axis, 1, False))
    operands = Term(node), Term(shift(node, op.axis, 1, 1)), where(is_later, Term(node.inputs[0]), 1)
    total = where(is_later, by_own(t, *operands) if by_own else 0, t)
    if by_previous is None:
        return total.node
    carried = where(is_later, by_previous(Term(full_like(node, 1)), *operands), 0)
    for level in range((node.shape[op.axis] - 1).bit_length()):
        total = total + carried * Term(shift(total.node, op.axis, 1 << level, 0))
        carried = carried * Term(shift(carried.node, op.axis, 1 << level, 0))
    return total.node


def _scatter(node: Node, op: p.Scatter, tangents: Tangents) -> Node:
    if node.inputs[1].dtype != node.dtype:
        raise no_derivative(node, f"an update of {node.dtype} by {node.inputs[1].dtype}")
    if op.combine in (None, np.add, np.subtract):
        return _linear(node, op, tangents)
    assert op.combine is not None
    indices, name = node.inputs[2:], op.combine.__name__
    base, updates = map(Term, node.inputs[:2])
    t_base, t_updates = map(Term, _filled(tangents[:2], node.inputs))
    y, y_there = Term(node), Term(rows(node, indices))

    def combined(start: Term, pieces: Term, ufunc: np.ufunc = np.add) -> Term:
        return Term(build.scatter(ufunc, start.node, pieces.node, indices))

    if name in SYMMETRIC:
        return combined(SYMMETRIC[name](t_base, y, base), SYMMETRIC[name](t_updates, y_there, updates)).node
    if name in EXTREMA:
        stays, wins = attains(base, y), attains(updates, y_there)
        count = combined(stays.cast(build.INDEX), wins.cast(build.INDEX))
        return (combined(where(stays, t_base, 0), where(wins, t_updates, 0)) / count.cast(node.dtype)).node
    ones = Term(full_like(node, 1))
    if name == "divide":
        return combined(t_base * combined(ones, updates, np.divide), t_updates * (-y_there / updates)).node
    if name != "multiply":
        raise no_derivative(node, f"{name}.at")
    is_zero = updates.equals(0)
    divisor = where(is_zero, 1, updates)
    zeros = combined(Term(full_like(node, 0, build.INDEX)), is_zero.cast(build.INDEX))
    without_zeros = Term(rows(combined(base, divisor, np.multiply).node, indices))
    others = where(is_zero, where(Term(rows(zeros.node, indices)).equals(1), without_zeros, 0), y_there / divisor)
    return combined(t_base * combined(ones, updates, np.multiply), t_updates * others).node


def _sort(node: Node, op: p.Sort, tangents: Tangents) -> Node | None:
    call, index = call_of(node)
    t = tangents[op.gives[index] or 0]
    return t and take_along(t, build.sort(call.inputs[0], op.axis, indices=True), op.axis)


def _composite(node: Node, op: p.Composite, tangents: Tangents) -> Node | None:
    """The derivative of its definition. The result itself still comes from the fastest form."""
    call, index = call_of(node)
    inputs = [build.mark(None, x) for x in call.inputs]  # fresh nodes, which no simplification skips
    result = op.operation.define(*inputs)[index]
    seeds = {x: t for x, t in zip(inputs, tangents) if t}
    return push_forward(topological([result], inputs.__contains__), seeds, [result])[0]


def _blockwise(node: Node, op: p.Blockwise, tangents: Tangents) -> Node | None:
    if not isinstance(op.kernel, Contraction):
        raise no_derivative(node, op.name)
    (a, b), (t_a, t_b) = node.inputs, tangents
    return _sum([Term(_again(node, [left, right])) for left, right in ((t_a, b), (a, t_b)) if left and right])


def refuse_captured(name: str, tangents: Tangents) -> None:
    if any(tangents):
        raise TypeError(
            f"{name} closes over a value that is being differentiated, which its rule cannot see: "
            "pass that value as an argument, and not as one of nondiff_argnums"
        )


def _mark(node: Node, op: p.Mark, tangents: Tangents) -> Node | None:
    rule, arguments, given = op.rule, node.inputs[1:], tangents[1:]
    if isinstance(rule, Derivative):
        refuse_captured(rule.name, given[rule.count :])
        arguments = arguments[: rule.count]
        return rule.tangent([*arguments, *_filled(given, arguments)]) if any(given) else None
    if isinstance(rule, Linear):
        if any(given[1:]):
            raise no_derivative(node, rule.name)
        return given[0] and rule.forward([given[0], *arguments[1:]])
    return tangents[0]


JOINT_RULES: dict[type, Callable[..., Any]] = {}
"""Each gives the nodes that are to replace the results of a call, if any, and their tangents."""
RULES: dict[type, Callable[..., Any]] = {
    p.Elementwise: _elementwise,
    p.Reduce: _reduce,
    p.Blockwise: _blockwise,
    p.View: _linear,
    p.Assemble: _linear,
    p.DynamicSlice: _linear,
    p.DynamicUpdate: _linear,
    p.Reshape: _linear,
    p.Gather: _linear,
    p.Select: _linear,
    p.Pin: _linear,
    p.Scan: _scan,
    p.Scatter: _scatter,
    p.Sort: _sort,
    p.Composite: _composite,
    p.Mark: _mark,
    axes.Spread: lambda node, op, tangents: axes.spread(op.axis, tangents[0]),
    axes.Collect: lambda node, op, tangents: axes.collect(op.axis, tangents[0]),
    axes.Vary: lambda node, op, tangents: axes.vary(op.axis, tangents[0]),
}
