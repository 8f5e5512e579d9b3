"""Forward derivatives and batching of loops and branches: each is the same pass on the bodies."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from sharded.autodiff import axes, batching, jvp
from sharded.autodiff.axes import Axis
from sharded.autodiff.batching import Batch, batch
from sharded.autodiff.bodies import branch, remake, repeat, row_of, stand_ins
from sharded.autodiff.jvp import Tangents, push_forward
from sharded.autodiff.moving import move_axis
from sharded.autodiff.terms import Term, where, zeros_like
from sharded.autodiff.tracing import STOP, Trace, is_inexact, stopped
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.control import Branch, Repeat
from sharded.graph.node import Node
from sharded.graph.results import Call, call_of
from sharded.graph.subgraph import Equation, Maker, Subgraph
from sharded.kernels.dtypes import kind_of
from sharded.kernels.elementwise import WHERE
from sharded.kernels.indexing import CheckIndex
from sharded.kernels.monoids import UfuncMonoid

PRIMALS: weakref.WeakKeyDictionary[Node, dict[int, weakref.ref[Node]]] = weakref.WeakKeyDictionary()
"""For a loop that makes values with their tangents: the results of the original, by which of its own they equal."""


def _passes_tangents(equation: Equation) -> bool:
    is_stop = isinstance(equation.op, p.Mark) and equation.op.rule is STOP
    return not is_stop and any(kind_of(own.dtype) in "fc" for own in equation.types)


def _pushed(
    body: Subgraph, arguments: Sequence[Node], tangents: Mapping[int, Node], wanted: Sequence[int]
) -> tuple[list[Node], list[Node]]:
    """The outputs of a body, and the tangents of the wanted ones."""
    trace = Trace()
    entered = [trace.enter(x) if number in tangents else x for number, x in enumerate(arguments)]
    outputs = body.apply(entered, remake)
    roots = [outputs[own] for own in wanted]
    seeds = {entered[number]: axes.varied_like(t, t, arguments[number]) for number, t in tangents.items()}
    pushed = [t or zeros_like(y) for t, y in zip(push_forward(trace.tape(roots), seeds, roots), roots)]
    trace.finish([*outputs, *pushed])
    return outputs, pushed


def _loop_jvp(call: Node, op: Repeat, tangents: Tangents, wanted: Sequence[int]) -> dict[int, Node]:
    """One loop carries the values and their tangents, so forward mode stores no step."""
    count, (init, stacks, constants) = op.carries, op.split(call.inputs)
    reached = op.above((number for number, t in enumerate(tangents) if t), _passes_tangents)
    active = [
        own
        for own in op.live(wanted)
        if (own if own < count else op.body.outputs[own]) in reached
        and kind_of(op.body.types[op.body.outputs[own]].dtype) in "fc"
    ]
    if not active:
        return {}
    carried = [own for own in active if own < count]
    sliced = {number: t for number, t in enumerate(tangents[: count + op.stacks]) if t and number >= count}
    fixed = {number: t for number, t in enumerate(tangents) if t and number >= count + op.stacks}

    def step(carries: list[Node], rows: list[Node]) -> tuple[list[Node], list[Node]]:
        given = {**dict(zip(carried, carries[count:])), **dict(zip(sliced, rows[op.stacks :])), **fixed}
        outputs, pushed = _pushed(op.body, [*carries[:count], *rows[: op.stacks], *constants], given, active)
        return outputs[:count] + pushed[: len(carried)], outputs[count:] + pushed[len(carried) :]

    init += [tangents[own] or zeros_like(init[own]) for own in carried]
    last, stacked = repeat(step, init, [*stacks, *sliced.values()], op.length, op.reverse, op.unroll)
    rows = len(op.body.outputs) - count
    same = [*last[:count], *stacked[:rows]]
    originals = call.live_results() if isinstance(call, Call) else [call]
    pairs = [(call_of(same[call_of(x)[1]]), x) for x in originals if not x.is_known]
    for (joint, index), x in pairs:
        PRIMALS.setdefault(joint, {})[index] = weakref.ref(x)
    return dict(zip(active, [*last[count:], *stacked[rows:]]))


def _branch_jvp(call: Node, op: Branch, tangents: Tangents, wanted: Sequence[int]) -> dict[int, Node]:
    index, *operands = call.inputs
    given = {number: t for number, t in enumerate(tangents[1:]) if t}
    reached = [body.above(given, _passes_tangents) for body in op.branches]
    active = [own for own in wanted if any(body.outputs[own] in each for body, each in zip(op.branches, reached))]

    def pushed(body: Subgraph, arguments: list[Node]) -> list[Node]:
        return _pushed(body, arguments[: len(operands)], dict(zip(given, arguments[len(operands) :])), active)[1]

    functions = [functools.partial(pushed, body) for body in op.branches]
    return dict(zip(active, branch(index, functions, [*operands, *given.values()])))


def _instances(axis: Axis, nodes: Sequence[Node], mapped: Sequence[bool]) -> list[Node]:
    return [axes.spread(axis, x) if own else x for x, own in zip(nodes, mapped)]


def _only_where(is_taken: Node) -> Maker:
    """For a body that all instances go through. Those that were not to do so get indices that cannot fail."""

    def make(equation: Equation, inputs: list[Node]) -> Sequence[Node]:
        if isinstance(equation.op, p.Blockwise) and isinstance(equation.op.kernel, CheckIndex):
            inputs = [where(Term(is_taken), Term(inputs[0]), 0).node]
        elif isinstance(equation.op, p.Dynamic):
            equation = equation._replace(op=replace(equation.op, checked=False))
        return remake(equation, inputs)

    return make


def _select(is_taken: Node, x: Node, other: Node) -> Node:
    return build.elementwise(WHERE, [is_taken, x, other], x.dtype)


def _any(flags: Node) -> Node:
    return build.reduce(UfuncMonoid(np.logical_or, flags.dtype), [flags], [0])


def _batched_loop(call: Node, op: Repeat, inputs: list[Batch], axis: Axis) -> list[Batch]:
    """With a mapped condition, it runs while any instance would, and the others keep their carries."""
    count, (init, stacks, constants) = op.carries, op.split(inputs)
    mapped = [x.mapped for x in inputs]
    wholes = [move_axis(x.node, 0, 1) if x.mapped else x.node for x in stacks]

    def batched(carries: list[Node], rows: list[Node]) -> list[Batch]:
        with axes.opened([axis]):
            arguments = _instances(axis, [*carries, *rows, *(x.node for x in constants)], mapped)
            if op.length is not None or not mapped[0]:
                return batch(axis, op.body.apply(arguments, remake))
            outputs = op.body.apply(arguments, _only_where(arguments[0]))
            return batch(axis, [_select(arguments[0], y, x) for y, x in zip(outputs, arguments)])

    while True:
        trace, first = Trace(abstract=True), [x.rows if own else x.node for x, own in zip(init, mapped)]
        probed = batched(stand_ins(first, trace), [row_of(x, trace) for x in wholes])
        if not any(y.mapped and not own for y, own in zip(probed[:count], mapped)):
            break
        mapped[:count] = [y.mapped or own for y, own in zip(probed[:count], mapped)]
    extra = int(op.length is None and mapped[0])

    def step(carries: list[Node], rows: list[Node]) -> tuple[list[Node], list[Node]]:
        outputs = batched(carries[extra:], rows)
        following = [y.rows if own else y.node for y, own in zip(outputs[:count], mapped)]
        return [*map(_any, following[:extra]), *following], [y.node for y in outputs[count:]]

    last, stacked = repeat(step, [*map(_any, first[:extra]), *first], wholes, op.length, op.reverse, op.unroll)
    results = [Batch(x, own, axis) for x, own in zip(last[extra:], mapped)]
    return results + [y._replace(node=move_axis(x, 0, 1) if y.mapped else x) for x, y in zip(stacked, probed[count:])]


def _batched_branch(call: Node, op: Branch, inputs: list[Batch], axis: Axis) -> list[Batch]:
    index, *operands = inputs
    nodes, mapped = [x.node for x in operands], [x.mapped for x in operands]
    if index.mapped:
        with axes.opened([axis]):
            selected = _selected(op, axes.spread(axis, index.node), _instances(axis, nodes, mapped))
        return batch(axis, selected)

    def batched(body: Subgraph, arguments: list[Node]) -> list[Batch]:
        with axes.opened([axis]):
            return batch(axis, body.apply(_instances(axis, arguments, mapped), remake))

    probes = [batched(body, stand_ins(nodes, Trace(abstract=True))) for body in op.branches]
    flags = [any(y.mapped for y in each) for each in zip(*probes)]

    def rows(body: Subgraph, arguments: list[Node]) -> list[Node]:
        return [y.rows if own else y.node for y, own in zip(batched(body, arguments), flags)]

    results = branch(index.node, [functools.partial(rows, body) for body in op.branches], nodes)
    return [Batch(x, own, axis) for x, own in zip(results, flags)]


def _selected(op: Branch, index: Node, operands: list[Node]) -> list[Node]:
    """Every branch runs. No derivative passes through one that was not taken, though it be NaN."""
    results: list[Node] = []
    for number, body in enumerate(op.branches):
        is_taken = Term(index).equals(number).node
        guarded = [_select(is_taken, x, stopped(x)) if is_inexact(x) and _is_traced(x) else x for x in operands]
        outputs = body.apply(guarded, _only_where(is_taken))
        results = [_select(is_taken, y, other) for y, other in zip(outputs, results)] if number else outputs
    return results


def _is_traced(x: Node) -> bool:
    return not all(isinstance(trace, axes.AxisTrace) for trace in x.traces)


jvp.RULES.update({Repeat: _loop_jvp, Branch: _branch_jvp})
batching.RULES.update({Repeat: _batched_loop, Branch: _batched_branch})
