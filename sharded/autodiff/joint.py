"""The rules for a whole call in reverse mode: a pair of functions that a user gives, and recomputation.

Either makes tangents that have no value, only a `Transposable` mark, which takes their cotangents back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from sharded.autodiff import axes, batching, jvp
from sharded.autodiff.axes import Axis, AxisTrace
from sharded.autodiff.batching import Batch, over_rows
from sharded.autodiff.jvp import refuse_captured
from sharded.autodiff.terms import Term, zeros_like
from sharded.autodiff.tracing import IN_REVERSE, Joint, Part, Recomputed, Reversed, Trace, Transposable, is_inexact
from sharded.autodiff.transpose import Linearization
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.kernels.dtypes import FLOAT32

Nodes = Sequence[Node]
Sparse = Sequence[Node | None]
"""None stands for zeros."""
Backward = Callable[[Sparse, Nodes], Sparse]
"""From the cotangents of a call's results, and its residuals, to those of its arguments."""


def with_rule(rule: Joint, results: Nodes, arguments: Nodes) -> list[Node]:
    """The results of a call, marked as its parts."""
    call = build.mark(rule, build.scalar(0, FLOAT32, results[0].placement.fleet), *results, *arguments)
    return [axes.marked(Part(index), y, call) if is_inexact(y) else y for index, y in enumerate(results)]


def _without_value(y: Node) -> Node:
    """Zeros that are mapped as `y` is, and keep nothing of it alive."""
    along = [own.axis for own in y.traces if isinstance(own, AxisTrace) and own is own.axis.varying]
    zeros = zeros_like(y)
    for axis in (own for own in axes.open_axes() if own in along):
        zeros = axes.spread(axis, build.broadcast(zeros, (axis.size, *y.shape)))
    return zeros


def transposable(name: str, backward: Backward, results: Nodes, tangents: Nodes, residuals: Nodes) -> list[Node]:
    """The tangents of these results."""
    rule = Transposable(name, len(results), len(tangents), backward)
    return with_rule(rule, list(map(_without_value, results)), [*tangents, *residuals])


def _push_reversed(rule: Reversed, results: Nodes, arguments: Nodes, tangents: Sparse) -> tuple[Nodes, Nodes]:
    refuse_captured(rule.name, tangents[rule.count :])
    if not IN_REVERSE.get():
        raise TypeError(
            f"{rule.name} has a custom_vjp, so forward mode (jvp, jacfwd, hessian) cannot go through it: "
            "use grad, vjp or jacrev, or declare its derivative with custom_jvp"
        )
    own = arguments[: rule.count]
    made = rule.forward([*own, *(t or zeros_like(x) for t, x in zip(tangents, own))])
    return made[: rule.results], made[rule.results :]


def _push_recomputed(rule: Recomputed, results: Nodes, arguments: Nodes, tangents: Sparse) -> tuple[Nodes, Nodes]:
    backward = functools.partial(_recompute, rule.function, [number for number, t in enumerate(tangents) if t])
    return (), transposable(rule.name, backward, results, list(filter(None, tangents)), arguments)


def _recompute(
    function: Callable[[list[Node]], Nodes], linear: Sequence[int], cotangents: Sparse, arguments: Nodes
) -> Sparse:
    trace, given = Trace(), list(filter(None, cotangents))
    late = [_after(x, given) for x in arguments]
    for number in linear:
        late[number] = trace.enter(late[number])
    roots = [y for y, ct in zip(function(late), cotangents) if ct]
    linearization = Linearization(trace.tape(roots), [late[number] for number in linear], roots)
    trace.finish([*late, *roots, *filter(None, linearization.outputs)])
    return linearization.pull_back(given)


def _after(x: Node, cotangents: Nodes) -> Node:
    """Positions and constants stay as they are, since rules look for them; the words of a random draw do not."""
    if isinstance(x.op, p.Iota) or (x.value is not None and not x.shape and x.dtype.kind != "u"):
        return x
    return axes.marked(p.AFTER, x, *cotangents)


def _batch_reversed(rule: Reversed, axis: Axis, results: Sequence[bool], arguments: Sequence[bool]) -> Joint:
    flags = [*arguments[: rule.count]] * 2
    return replace(rule, forward=lambda xs: _shaped(over_rows(axis, rule.forward, xs, flags), [*results] * 2))


def _batch_recomputed(rule: Recomputed, axis: Axis, results: Sequence[bool], arguments: Sequence[bool]) -> Joint:
    return replace(rule, function=lambda xs: _shaped(over_rows(axis, rule.function, xs, arguments), results))


def _shaped(batches: Sequence[Batch], mapped: Sequence[bool]) -> list[Node]:
    return [y.rows if own else y.first for y, own in zip(batches, mapped)]


def _batch_transposable(rule: Transposable, axis: Axis, results: Sequence[bool], arguments: Sequence[bool]) -> Joint:
    def of_one(nodes: Sequence) -> Sparse:
        return rule.backward(nodes[: rule.results], nodes[rule.results :])

    def backward(cotangents: Sparse, residuals: Nodes) -> Sparse:
        pulled = over_rows(axis, of_one, [*cotangents, *residuals], [*results, *arguments[rule.count :]])
        # What the instances share gets the sum of their cotangents.
        return [
            ct and (ct.rows if own else Term(ct.node).sum([0]).node if ct.mapped else ct.node)
            for ct, own in zip(pulled, arguments)
        ]

    return replace(rule, backward=backward)


jvp.JOINT_RULES.update({Reversed: _push_reversed, Recomputed: _push_recomputed})
batching.JOINT_RULES.update(
    {Reversed: _batch_reversed, Recomputed: _batch_recomputed, Transposable: _batch_transposable}
)
