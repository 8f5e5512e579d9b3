"""Records loops and branches, by tracing functions of nodes on stand-ins. Every pass makes its new ones this way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from sharded.autodiff import axes
from sharded.autodiff.axes import Axis, AxisTrace
from sharded.autodiff.tracing import STOP, Trace, stopped
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.control import Branch, Repeat
from sharded.graph.node import SERIALS, Node
from sharded.graph.results import ResultType, call_of, record
from sharded.graph.sharding_rules import place_result
from sharded.graph.subgraph import Equation, Subgraph, as_recorded

Step = Callable[[list[Node], list[Node]], tuple[Sequence[Node], Sequence[Node]]]
"""From the carries and a row of each stack to the next carries and the rows to stack."""

STEP_NUMBERS: ContextVar[tuple[Node, ...]] = ContextVar("step_numbers", default=())
"""For each loop whose body a user's function is recording, outermost first: how many steps it has made."""

_IN_A_BODY = (
    "a value inside scan, fori_loop, while_loop or cond is not concrete, since the function is traced once: use "
    "sh.cond or sh.where in place of `if` or a boolean mask, sh.dynamic_slice for a slice that moves, and sh.asarray "
    "on a list or a NumPy array that it indexes. To have the value outside the function, return it"
)


def stand_in(like: Node | ResultType, trace: Trace, reason: str = _IN_A_BODY, varying: Iterable[Axis] = ()) -> Node:
    """A node with a type and no value. An abstract `trace` follows it, and computing it raises `TypeError(reason)`."""
    x = build.source(p.Placeholder(reason), like.shape, like.dtype, like.placement)
    x.traces = frozenset([trace, *(own for axis in varying for own in (axis.scope, axis.varying))])
    return x


def checked_axes(*nodes: Node) -> list[Axis]:
    """Those along which any of the nodes varies, and along which that matters."""
    traces = {trace for x in nodes for trace in x.traces if isinstance(trace, AxisTrace) and trace.axis.checked}
    return sorted({own.axis for own in traces if own is own.axis.varying}, key=lambda axis: str(axis.name))


def stand_ins(nodes: Iterable[Node], trace: Trace) -> list[Node]:
    return [stand_in(x, trace, varying=checked_axes(x) if x.traces else ()) for x in nodes]


def _varied(x: Node, along: Iterable[Axis]) -> Node:
    for axis in along:
        x = x if axis.varies(x) else axes.vary(axis, x)
    return x


def row_of(stack: Node, trace: Trace) -> Node:
    labels = tuple(range(stack.ndim - 1))
    operand = stack.placement, stack.nbytes, (None, *labels)
    placement = place_result((operand,), labels, stack.shape[1:], stack.dtype.itemsize)
    return stand_in(ResultType(stack.shape[1:], stack.dtype, placement), trace, varying=checked_axes(stack))


def _stacked(row: Node, length: int) -> ResultType:
    labels, shape = tuple(range(row.ndim)), (length, *row.shape)
    placement = place_result(((row.placement, row.nbytes, labels),), ("step", *labels), shape, row.dtype.itemsize)
    return ResultType(shape, row.dtype, placement)


def _leads(x: Node) -> tuple[bool, bool]:
    return x.placement.committed, x.placement.is_split


def remake(equation: Equation, inputs: list[Node]) -> Sequence[Node]:
    """Records an equation again, with all that the transforms know of its results."""
    op, (shape, dtype, placement) = equation.op, equation.types[0]
    if isinstance(op, axes.Crossing):
        is_idle = isinstance(op, axes.Vary) and op.axis.checked and op.axis.varies(inputs[0])
        return inputs if is_idle else [axes.CROSSINGS[type(op)](op.axis, inputs[0])]
    if isinstance(op, p.Mark):
        return [stopped(inputs[0]) if op.rule is STOP else axes.marked(op.rule, *inputs)]
    if isinstance(op, p.Control):
        return _remade_control(equation, inputs)
    if not placement.is_split and max(map(_leads, inputs), default=(False, False)) > (placement.committed, False):
        # A carry has been placed since the body was traced, so what follows from it is placed anew.
        if isinstance(op, p.Elementwise):
            return [build.elementwise(op.kernel, inputs, dtype)]
        if isinstance(op, p.View):
            return [build.view(inputs[0], [index[:3] for index in op.map], shape)]
        if not placement.committed and isinstance(op, p.Reduce):
            return [build.reduce(op.monoid, inputs, op.axes)]
        if not placement.committed and isinstance(op, p.Blockwise) and op.combine and not op.whole:
            return [build.blockwise(op, inputs, dtype)]
    return as_recorded(equation, inputs)


def _crosses(op: Any) -> bool:
    inner = (each.op for body in op.bodies for each in body.equations)
    return any(isinstance(own, axes.Crossing) or (isinstance(own, p.Control) and _crosses(own)) for own in inner)


def _remade_control(equation: Equation, inputs: list[Node]) -> Sequence[Node]:
    op: Any = equation.op
    if not (_crosses(op) or checked_axes(*inputs)):
        return as_recorded(equation, inputs)
    if isinstance(op, Branch):
        return branch(inputs[0], [replaying(body) for body in op.branches], inputs[1:])
    init, stacks, constants = op.split(inputs)
    carries, rows = repeat(_stepping(op.body, op.carries, constants), init, stacks, op.length, op.reverse, op.unroll)
    return [*carries, *rows]


def replaying(body: Subgraph) -> Callable[[list[Node]], list[Node]]:
    return lambda arguments: body.apply(arguments, remake)


def _stepping(body: Subgraph, count: int, constants: Sequence[Node]) -> Step:
    def step(carries: list[Node], rows: list[Node]) -> tuple[list[Node], list[Node]]:
        outputs = body.apply([*carries, *rows, *constants], remake)
        return outputs[:count], outputs[count:]

    return step


def _record(op: p.Control, inputs: Sequence[Node], types: Sequence[ResultType], like: Sequence[Node]) -> list[Node]:
    """Each result varies along the checked axes as the node that it is `like`, and is batched if that has to be."""
    results = record(op, inputs, types)
    call, _ = call_of(results[0])
    call.traces = call.traces | {own.axis.scope for x in like for own in x.traces if isinstance(own, AxisTrace)}
    shared = call.traces - {axis.varying for axis in checked_axes(call)}
    for result, x in zip(results, like):
        result.traces = shared | {axis.varying for axis in checked_axes(x)}
    return results


def repeat(
    step: Step, init: Sequence[Node], stacks: Sequence[Node], length: int | None, reverse: bool = False, unroll: int = 1
) -> tuple[list[Node], list[Node]]:
    """The last carries and the stacked rows, as `Repeat` defines them. What no step changes stays outside the loop.

    A carry takes the placement of its next value if that is more definite. Only where a carry comes to vary along a
    checked axis is `step` called again.
    """
    trace = Trace(abstract=True)
    carries, rows = stand_ins(init, trace), [row_of(x, trace) for x in stacks]
    following, stacked = step(carries, rows)
    deciding = following[:1] if length is None else ()
    varied = [_varied(x, checked_axes(y, *deciding)) for x, y in zip(init, following)]
    if varied != list(init):
        return repeat(step, varied, stacks, length, reverse, unroll)
    if not length and length is not None:
        return list(init), [build.source(p.Iota(), *_stacked(y, 0)) for y in stacked]
    placed = [build.pin(x, y.placement) if _leads(y) > _leads(x) else x for x, y in zip(init, following)]
    if placed != list(init):
        body, constants = Subgraph.between([*carries, *rows], [*following, *stacked], lambda x: trace in x.traces)
        return repeat(_stepping(body, len(init), constants), placed, stacks, length, reverse, unroll)

    following = [build.placed(_varied(y, checked_axes(x)), x.placement) for x, y in zip(carries, following)]
    wholes = dict(zip(rows, stacks))
    made = [y for y in dict.fromkeys(stacked) if y not in wholes]
    if not (outputs := [*following, *made]):
        return [], [wholes[y] for y in stacked]
    body, constants = Subgraph.between([*carries, *rows], outputs, lambda x: trace in x.traces)
    op = Repeat(body, len(init), len(stacks), length, reverse, unroll)
    types = [*map(ResultType.of, init), *(_stacked(y, length or 0) for y in made)]
    results = _record(op, [*init, *stacks, *constants], types, outputs)
    wholes.update(zip(made, results[len(init) :]))
    return results[: len(init)], [wholes[y] for y in stacked]


def branch(
    index: Node,
    functions: Sequence[Callable[[list[Node]], Sequence[Node]]],
    operands: Sequence[Node],
    agreed: Any = list,
) -> list[Node]:
    """The results of one of the functions. All that they record is inside, whether or not it needs the operands.

    `agreed` takes the results of each function, and gives them the same shapes and dtypes.
    """
    trace, start = Trace(abstract=True), next(SERIALS)
    parameters = stand_ins(operands, trace)

    def is_inside(x: Node) -> bool:
        return trace in x.traces or (x.serial > start and bool(x.inputs) and not x.is_known)

    traced = agreed([function(parameters) for function in functions])
    leaders = [max(each, key=_leads) for each in zip(*traced)]
    if not leaders:
        return []
    along = [checked_axes(index, *each) for each in zip(*traced)]
    traced = [[build.placed(_varied(y, own), x.placement) for y, x, own in zip(ys, leaders, along)] for ys in traced]
    closed = list(dict.fromkeys(x for ys in traced for x in Subgraph.between(parameters, ys, is_inside)[1]))
    bodies = tuple(Subgraph.between([*parameters, *closed], ys, is_inside)[0] for ys in traced)
    inputs = [*operands, *closed]
    # Instances that take different branches each need a gradient of their own, to be summed afterwards.
    if (varied := [_varied(x, checked_axes(index)) for x in inputs]) != inputs:
        return branch(index, list(map(replaying, bodies)), varied)
    if index.value is not None:
        return bodies[int(index.value)].apply(inputs, remake)
    like = [build.mark(None, *each) for each in zip(*traced)]
    return _record(Branch(bodies), [index, *inputs], list(map(ResultType.of, leaders)), like)
