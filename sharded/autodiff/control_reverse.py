"""Transposition of loops and branches that compute values together with their tangents.

A loop becomes two: one for the values, which stacks the *residuals* that the tangents need of each step, and one that
takes the cotangents back through the steps. A branch computes its values again.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Mapping, Sequence

from sharded.autodiff import axes, transpose
from sharded.autodiff.batching import batch
from sharded.autodiff.bodies import branch, checked_axes, remake, repeat, row_of, stand_in, stand_ins
from sharded.autodiff.control_forward import PRIMALS
from sharded.autodiff.terms import Term, zeros_like
from sharded.autodiff.tracing import Joint, Trace, is_inexact
from sharded.autodiff.transpose import NO_VALUE, pull_back
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.control import Branch, Repeat
from sharded.graph.node import Node
from sharded.graph.results import call_of
from sharded.graph.subgraph import Equation, Subgraph
from sharded.kernels.contraction import Contraction

Pairs = list[tuple[Node, Node | None]]
"""Linear nodes, each with a cotangent."""

_SMALL_BYTES = 64 << 10
"""Arithmetic on a row of this size costs about as little as calling it does."""
_MOST_GROWTH = 8
"""A row that is stacked only to save time may be this many times as large as those that have to be."""

_residuals: weakref.WeakKeyDictionary[Node, dict[int, Node]] = weakref.WeakKeyDictionary()
"""Those of each loop that may be transposed again, as by the function that `vjp` gives."""


def _transposed(
    body: Subgraph, arguments: Sequence[Node], linear: Sequence[int], cotangents: Mapping[int, Node]
) -> list[Node | None]:
    """The cotangents of the linear parameters, of whose arguments only the types are used."""
    trace, arguments = Trace(abstract=True), list(arguments)
    for own in linear:
        arguments[own] = stand_in(arguments[own], trace, NO_VALUE, checked_axes(arguments[own]))
    outputs = body.values(dict(enumerate(arguments)), [body.outputs[own] for own in cotangents], remake)
    pairs = [(y, ct) for y, ct in zip(outputs, cotangents.values()) if trace in y.traces]
    return pull_back(trace, [arguments[own] for own in linear], pairs)


def _transposed_branch(call: Node, op: Branch, cotangents: Mapping[int, Node], trace: Trace) -> Pairs:
    index, *operands = call.inputs
    if trace in index.traces:
        raise transpose.not_linear(call)
    linear = [own for own, x in enumerate(operands) if trace in x.traces and is_inexact(x)]
    known = [own for own in range(len(operands)) if own not in linear]

    def transposed(body: Subgraph, given: list[Node]) -> list[Node]:
        arguments = [*(dict(enumerate(operands)) | dict(zip(known, given))).values()]
        pulled = _transposed(body, arguments, linear, dict(zip(cotangents, given[len(known) :])))
        return [ct or zeros_like(operands[own]) for own, ct in zip(linear, pulled)]

    functions = [functools.partial(transposed, body) for body in op.branches]
    results = branch(index, functions, [*(operands[own] for own in known), *cotangents.values()])
    return [(operands[own], ct) for own, ct in zip(linear, results)]


def _nbytes(body: Subgraph, value: int) -> int:
    return math.prod(body.types[value].shape) * body.types[value].dtype.itemsize


def _to_stack(op: Repeat, linear: set[int], outputs: Sequence[int]) -> list[int]:
    """The values that the linear ones need of each step. One that follows cheaply from another is made again."""
    body, changing = op.body, op.body.above(range(op.carries + op.stacks))
    needed = set(outputs) & linear
    for each in reversed(body.equations):
        if each.first in linear and not needed.isdisjoint(each.results):
            needed.update(each.inputs)
        elif each.first in needed and _is_cheap(each.op):
            sources = changing.intersection(each.inputs)
            if len(sources) == 1 and _nbytes(body, *sources) <= _nbytes(body, each.first):
                needed = needed - {each.first} | sources
    return sorted((needed & changing) - linear)


def _is_cheap(op: p.Primitive) -> bool:
    return isinstance(op, p.View | p.Mark | p.Reshape) or (isinstance(op, p.Elementwise) and op.kernel.cost == 1)


def _stack_residuals(call: Node, op: Repeat, linear: set[int]) -> dict[int, Node]:
    """Records the loop of the values. The results of the original loop become its results, so only one of them runs."""
    body, count, end = op.body, op.carries, op.carries + op.stacks
    residuals = _to_stack(op, linear, body.outputs)
    known = [own for own in range(len(body.parameters)) if own not in linear]
    carried, sliced = [own for own in known if own < count], [own for own in known if count <= own < end]
    made = [own for own in range(count, len(body.outputs)) if body.outputs[own] not in linear]
    wanted = [*(body.outputs[own] for own in (*carried, *made)), *residuals]

    def step(carries: list[Node], rows: list[Node]) -> tuple[list[Node], list[Node]]:
        given = {own: call.inputs[own] for own in known} | dict(zip([*carried, *sliced], [*carries, *rows]))
        values = body.values(given, wanted, remake)
        return values[: len(carried)], values[len(carried) :]

    init, stacks = ([call.inputs[own] for own in each] for each in (carried, sliced))
    last, stacked = repeat(step, init, stacks, op.length, op.reverse, op.unroll)
    results = dict(zip([*carried, *made], [*last, *stacked]))
    for index, reference in PRIMALS.get(call, {}).items():
        if (x := reference()) is not None and not x.is_known and index in results:
            x.become(results[index])
    return dict(zip(residuals, stacked[len(made) :]))


def _has_stacked_form(op: p.Primitive) -> bool:
    """Whether doing it for all steps at once is sure to be no more work."""
    if isinstance(op, p.Blockwise):
        return isinstance(op.kernel, Contraction)
    if isinstance(op, p.Mark):
        return not isinstance(op.rule, Joint)
    return isinstance(op, p.Elementwise | p.View | p.Reshape | p.Pin | p.Reduce | p.Gather | p.DynamicSlice)


def _linear_loop(
    call: Node, op: Repeat, trace: Trace, linear: set[int], residuals: Mapping[int, Node], outputs: Sequence[int]
) -> tuple[Subgraph, list[Node], list[bool]]:
    """The body that makes the linear outputs from the linear carries, its other arguments, and which are stacks.

    What needs no carry is done before the loop, for all steps at once. Its transpose then comes after the loop, so
    the gradient of a weight is one product of two stacks, and not a sum of a product for each step.
    """
    assert op.length is not None
    steps, inside, end = axes.Axis(None, op.length), Trace(abstract=True), op.carries + op.stacks
    carried = [own for own in outputs if own < op.carries]
    stacks = {**residuals, **{own: call.inputs[own] for own in range(op.carries, end) if own in linear}}
    given = dict(zip(carried, stand_ins((call.inputs[own] for own in carried), inside)))
    given |= {own: axes.spread(steps, x) for own, x in stacks.items()}
    given |= {own: x for own, x in enumerate(call.inputs) if own >= end}
    largest_sum = max((x.nbytes for x in call.inputs[end:] if trace in x.traces), default=0)
    room = min(_MOST_GROWTH * sum(_nbytes(op.body, own) for own in stacks), max(_SMALL_BYTES, largest_sum - 1))

    def make(equation: Equation, inputs: list[Node]) -> Sequence[Node]:
        is_small = _nbytes(op.body, equation.first) <= room
        if is_small and equation.op.name == "add" and any(inside in x.traces for x in inputs):  # as for a bias
            shape = equation.types[0].shape
            is_fixed = [trace in x.traces and x.traces.isdisjoint([inside, steps.scope]) for x in inputs]
            inputs = [axes.vary(steps, build.broadcast(x, shape)) if own else x for x, own in zip(inputs, is_fixed)]
        results = remake(equation, inputs)
        if steps.scope in results[0].traces and not (is_small and _has_stacked_form(equation.op)):
            for x in (call_of(results[0])[0], *results):
                x.traces = x.traces | {inside}
        return results

    def is_inside(x: Node) -> bool:
        is_row = isinstance(x.op, axes.Crossing) and x.op.axis is steps
        return inside in x.traces or (steps.scope in x.traces and trace not in x.traces and not is_row)

    wanted = [op.body.outputs[own] for own in outputs]
    values = iter(op.body.values(given, [own for own in wanted if own in linear], make))
    made = [next(values) if own in linear else build.full(0, *op.body.types[own]) for own in wanted]
    body, closed = Subgraph.between([given[own] for own in carried], made, is_inside)
    is_stack = [steps.scope in x.traces for x in closed]
    return body, [x.rows if own else x.node for x, own in zip(batch(steps, closed), is_stack)], is_stack


def _transposed_loop(call: Node, op: Repeat, cotangents: Mapping[int, Node], trace: Trace) -> Pairs:
    if op.length is None:
        raise ValueError(
            "reverse-mode differentiation does not work for while_loop, or for fori_loop with traced bounds, since "
            "the number of steps is not known: use sh.scan, or fori_loop with Python integers, or sh.jvp or sh.jacfwd"
        )
    linear = op.above(own for own, x in enumerate(call.inputs) if trace in x.traces)
    outputs = [own for own in op.live(cotangents) if (own if own < op.carries else op.body.outputs[own]) in linear]
    if not outputs:
        return []
    if call not in _residuals:
        _residuals[call] = _stack_residuals(call, op, linear)
    body, closed, is_stack = _linear_loop(call, op, trace, linear, _residuals[call], outputs)
    init = [call.inputs[own] for own in outputs if own < op.carries]
    count, arguments = len(init), [*init, *closed]
    arriving = {number: cotangents[own] for number, own in enumerate(outputs) if number >= count and own in cotangents}
    summed, stacked, sliced = (
        [count + own for own, x in enumerate(closed) if (trace in x.traces, is_stack[own]) == kind]
        for kind in ((True, False), (True, True), (False, True))
    )

    def step(carries: list[Node], rows: list[Node]) -> tuple[list[Node], list[Node]]:
        given = dict(enumerate(arguments)) | dict(zip(sliced, rows))
        given |= {own: row_of(arguments[own], trace) for own in stacked}
        cts = dict(enumerate(carries[:count])) | dict(zip(arriving, rows[len(sliced) :]))
        numbers = [*range(count), *summed, *stacked]
        pulled = _transposed(body, [*given.values()], numbers, cts)
        filled = [ct or zeros_like(given[own]) for own, ct in zip(numbers, pulled)]
        sums = [(Term(total) + Term(ct)).node for total, ct in zip(carries[count:], filled[count:])]
        return filled[:count] + sums, filled[len(carries) :]

    first = [cotangents.get(own) or zeros_like(x) for own, x in zip(outputs, init)]
    first += [zeros_like(arguments[own]) for own in summed]
    stacks = [*(arguments[own] for own in sliced), *arriving.values()]
    last, rows = repeat(step, first, stacks, op.length, not op.reverse, op.unroll)
    pairs = zip([*range(count), *summed, *stacked], [*last, *rows])
    return [(arguments[own], ct) for own, ct in pairs if trace in arguments[own].traces]


transpose.RULES.update({Repeat: _transposed_loop, Branch: _transposed_branch})
