"""Batching: turns the graph of one instance of a mapped function into that of all, along a new first axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sharded.autodiff import axes
from sharded.autodiff.axes import Axis
from sharded.autodiff.dynamic import by_indices
from sharded.autodiff.moving import flattened, move_axis, positions
from sharded.autodiff.tracing import STOP, Derivative, Function, Joint, Linear, stopped
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.build import placed
from sharded.graph.contract import contract
from sharded.graph.node import Node
from sharded.graph.results import Call, ResultType, again, record, types_of
from sharded.graph.sharding_rules import place_result
from sharded.graph.sites import Rerecording
from sharded.kernels.contraction import Contraction
from sharded.kernels.libraries.lapack import Lapack
from sharded.kernels.user_functions import Looped
from sharded.sharding.box import Shape


class Batch(NamedTuple):
    """A value for all instances: with a row for each if it is `mapped`, and otherwise the one that they share."""

    node: Node
    mapped: bool
    axis: Axis

    @property
    def rows(self) -> Node:
        if self.mapped:
            return self.node
        repeated = build.broadcast(self.node, (self.axis.size, *self.node.shape))
        return repeated if self.axis.mesh is None else placed(repeated, self.axis.stacked(self.node))

    @property
    def first(self) -> Node:
        """The value of the first instance."""
        if not self.mapped:
            return self.node
        kept = [(axis, 0, 1) for axis in range(self.node.ndim - 1)]
        return build.view(self.node, [(None, 0, 0), *kept], self.node.shape[1:])


def batch(axis: Axis, roots: Sequence[Node]) -> list[Batch]:
    """The roots in a graph that has no more steps along `axis`."""
    done: dict[Node, Batch] = {}
    several: dict[Node, list[Batch]] = {}

    def batched(x: Node) -> Batch:
        return done.get(x) or Batch(x, False, axis)

    with Rerecording() as sites:
        for node in axis.scope.tape(roots):
            if isinstance(node.op, p.Result):
                done[node] = several[node.inputs[0]][node.op.index]
            else:
                sites.at(node.site)
                several[node] = _batch_node(axis, node, list(map(batched, node.inputs)))
                done[node] = several[node][0]
    return list(map(batched, roots))


def _batch_node(axis: Axis, node: Node, inputs: list[Batch]) -> list[Batch]:
    """Each of its results."""
    op = node.op
    if isinstance(op, axes.Crossing) and op.axis is axis:
        return [_own_crossing(axis, op, inputs[0])]
    if isinstance(op, p.Mark):
        return [Batch(_mark(axis, op.rule, inputs), inputs[0].mapped, axis)]
    if isinstance(op, p.Control):  # its body may cross the axis, and some of its results may stay shared
        return RULES[type(op)](node, op, inputs, axis)
    if not any(x.mapped for x in inputs):
        if isinstance(op, axes.Crossing):
            return [Batch(axes.CROSSINGS[type(op)](op.axis, inputs[0].node), False, axis)]
        return [Batch(x, False, axis) for x in again(node, [x.node for x in inputs])]
    types = [ResultType((axis.size, *own.shape), own.dtype, axis.stacked(own)) for own in types_of(node)]
    if not any(math.prod(own.shape) for own in types):
        return [Batch(build.source(p.Iota(), *own), True, axis) for own in types]
    if axis.mesh is not None:
        inputs = [x if x.mapped else x._replace(node=build.pin(x.node, axis.shared(x.node))) for x in inputs]
    made = RULES[type(op)](node, op, inputs, types[0].shape)
    pairs = zip([made] if isinstance(made, Node) else made, types)
    return [Batch(x if axis.mesh is None else placed(x, own.placement), True, axis) for x, own in pairs]


def _stacked_types(node: Node, inputs: list[Batch]) -> list[ResultType]:
    """Those of a node's results, with a first axis that is split as the inputs' is."""
    size, types = inputs[0].axis.size, []
    operands = [(x.node.placement, x.node.nbytes, ("batch", *[None] * (x.node.ndim - 1))) for x in inputs if x.mapped]
    for shape, dtype, placement in types_of(node):
        labels = tuple(range(len(shape)))
        own = place_result((*operands, (placement, 0, labels)), ("batch", *labels), (size, *shape), dtype.itemsize)
        types.append(ResultType((size, *shape), dtype, own))
    return types


def _composite(node: Node, op: p.Composite, inputs: list[Batch], shape: Shape) -> list[Node]:
    axis = inputs[0].axis
    if operation := op.operation.batched(tuple(x.mapped for x in inputs)):
        return record(p.Composite(operation), [x.node for x in inputs], _stacked_types(node, inputs))
    with axes.opened([axis]):
        defined = op.operation.define(*(axes.spread(axis, x.node) if x.mapped else x.node for x in inputs))
    return [x.rows for x in batch(axis, defined)]


def _sort(node: Node, op: p.Sort, inputs: list[Batch], shape: Shape) -> list[Node]:
    return build.sort_by(inputs[0].rows, [x.rows for x in inputs[1:]], op.axis + 1, op.gives)


def _own_crossing(axis: Axis, op: axes.Crossing, x: Batch) -> Batch:
    if isinstance(op, axes.Collect):
        return Batch(x.rows, False, axis)
    if isinstance(op, axes.Vary):
        return x
    if not x.mapped:
        return Batch(x.node, True, axis)
    own = positions((axis.size,), 0, x.node)
    return Batch(build.gather(x.node, [own, own], (0, 1)), True, axis)


def _mark(axis: Axis, rule: object, inputs: list[Batch]) -> Node:
    result, *arguments = inputs
    flags = [x.mapped for x in arguments]
    if isinstance(rule, Derivative):
        rule = replace(rule, tangent=_mapped(axis, rule.tangent, flags[: rule.count] * 2, result.mapped))
    elif isinstance(rule, Linear):
        if result.mapped:
            arguments[0], flags[0] = Batch(arguments[0].rows, True, axis), True
        backward = _mapped(axis, rule.backward, [result.mapped, *flags[1:]], flags[0])
        rule = Linear(rule.name, _mapped(axis, rule.forward, flags, result.mapped), backward)
    elif isinstance(rule, Joint):
        rule = JOINT_RULES[type(rule)](rule, axis, *rule.split([x.mapped for x in inputs]))
    elif rule is STOP:
        return stopped(result.node)
    return axes.marked(rule, result.node, *(x.node for x in arguments))


def over_rows(axis: Axis, function: Callable[..., Any], arguments: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """The batches of a function of one instance, given the rows of the flagged arguments. None stays None."""
    with axes.opened([axis]):
        results = function([axes.spread(axis, x) if x and flag else x for x, flag in zip(arguments, flags)])
    batches = iter(batch(axis, list(filter(None, results))))
    return [y and next(batches) for y in results]


def _mapped(axis: Axis, function: Function, flags: Sequence[bool], gives_rows: bool) -> Function:
    def mapped(arguments: Sequence[Node]) -> Node:
        (batched,) = over_rows(axis, lambda nodes: [function(nodes)], arguments, flags)
        return batched.rows if gives_rows else batched.first

    return mapped


def _shifted(numbers: Sequence[int]) -> list[int]:
    return [number + 1 for number in numbers]


def _elementwise(node: Node, op: p.Elementwise, inputs: list[Batch], shape: Shape) -> Node:
    operands = [
        build.expand_dims(x.node, range(1, 1 + len(shape) - x.node.ndim)) if x.mapped else x.node for x in inputs
    ]
    return build.elementwise(op.kernel, operands, node.dtype)


def _blockwise(node: Node, op: p.Blockwise, inputs: list[Batch], shape: Shape) -> Node | list[Node]:
    mapped = tuple(x.mapped for x in inputs)
    op = op.stacked(mapped)
    if isinstance(op.kernel, Contraction):
        return contract(inputs[0].node, op.inputs[0], inputs[1].node, op.inputs[1], op.output)
    if not (isinstance(op.kernel, Lapack) and all(mapped)):  # which takes stacks as it is
        op = replace(op, kernel=Looped(op.kernel, mapped, bool(op.results)), workspace=op.workspace + 1)
    if isinstance(node, Call):
        return record(op, [x.node for x in inputs], _stacked_types(node, inputs), (0, *_shifted(node.shared)))
    sizes = {own: n + extra for own, n, extra in zip(op.output, shape, op.halo or [0] * len(shape))}
    return build.blockwise(op, [x.node for x in inputs], node.dtype, sizes)


def _view(node: Node, op: p.View, inputs: list[Batch], shape: Shape) -> Node:
    own = [(None if axis is None else axis + 1, start, step) for axis, start, step, *_ in op.map]
    return build.view(inputs[0].node, [(0, 0, 1), *own], shape)


def _assemble(node: Node, op: p.Assemble, inputs: list[Batch], shape: Shape) -> Node:
    labels = tuple(range(len(shape)))
    pieces = tuple(x.rows for x in inputs)
    operands = dict.fromkeys((piece.placement, piece.nbytes * x.mapped, labels) for piece, x in zip(pieces, inputs))
    placement = place_result(tuple(operands), labels, shape, node.dtype.itemsize)
    boxes = tuple((range(shape[0]), *box) for box in op.boxes)
    return Node(p.Assemble(boxes, op.axis + 1), pieces, shape, node.dtype, placement)


def _dynamic(node: Node, op: p.Dynamic, inputs: list[Batch], shape: Shape) -> Node:
    arrays, starts, axis = inputs[: -len(op.axes)], inputs[-len(op.axes) :], inputs[0].axis
    if any(x.mapped for x in starts):
        with axes.opened([axis]):
            defined = by_indices(op, [axes.spread(axis, x.node) if x.mapped else x.node for x in inputs], node.shape)
        return batch(axis, [defined])[0].rows
    shifted = dict(zip(_shifted(op.axes), (x.node for x in starts)))
    if isinstance(op, p.DynamicSlice):
        return build.dynamic_slice(arrays[0].node, shifted, shape, op.checked)
    return build.dynamic_update(arrays[1].rows, arrays[0].rows, shifted, op.checked)


def _gather(node: Node, op: p.Gather, inputs: list[Batch], shape: Shape) -> Node:
    table, *indices = inputs
    if not any(index.mapped for index in indices):
        picked = build.gather(table.node, [index.node for index in indices], _shifted(op.axes))
        return move_axis(picked, indices[0].node.ndim, 0)
    points = [index.rows for index in indices]
    if not table.mapped:
        return build.gather(table.node, points, op.axes)
    return build.gather(table.node, [positions(points[0].shape, 0, points[0]), *points], [0, *_shifted(op.axes)])


def _scatter(node: Node, op: p.Scatter, inputs: list[Batch], shape: Shape) -> Node:
    base, updates, *indices = inputs
    if not any(index.mapped for index in indices):
        count, points = len(indices), [index.node for index in indices]
        written = build.scatter(op.combine, move_axis(base.rows, 0, count), move_axis(updates.rows, 0, 1), points)
        return move_axis(written, count, 0)
    points = [index.rows for index in indices]
    points = [flattened(index, 2) for index in (positions(points[0].shape, 0, points[0]), *points)]
    return build.scatter(op.combine, base.rows, flattened(updates.rows, 2), points)


def _select(node: Node, op: p.Select, inputs: list[Batch], shape: Shape) -> Node:
    """The mask is shared, or it could not have been counted."""
    return move_axis(build.select(move_axis(inputs[0].node, 0, 1), inputs[1].node, node.shape[0]), 1, 0)


def _pin(node: Node, op: p.Pin, inputs: list[Batch], shape: Shape) -> Node:
    """The new axis stays split over the mesh axes that the pinned placement leaves free."""
    x, wanted = inputs[0].node, node.placement
    if x.placement.mesh != wanted.mesh and not wanted.committed:
        return x
    own = x.placement.axes[0] if x.placement.mesh == wanted.mesh else ()
    free = tuple(name for name in own if not any(name in names for names in wanted.axes))
    return build.pin(x, wanted.with_axes([free, *wanted.axes]))


def _crossing(node: Node, op: axes.Crossing, inputs: list[Batch], shape: Shape) -> Node:
    x = inputs[0].node
    crossed = axes.CROSSINGS[type(op)](op.axis, move_axis(x, 0, 1) if isinstance(op, axes.Spread) else x)
    return move_axis(crossed, 0, 1) if isinstance(op, axes.Collect) else crossed


JOINT_RULES: dict[type, Callable[..., Joint]] = {}
RULES: dict[type, Callable[..., Any]] = {
    p.Elementwise: _elementwise,
    p.Reduce: lambda node, op, inputs, shape: build.reduce(op.monoid, [x.rows for x in inputs], _shifted(op.axes)),
    p.Blockwise: _blockwise,
    p.View: _view,
    p.Assemble: _assemble,
    p.DynamicSlice: _dynamic,
    p.DynamicUpdate: _dynamic,
    p.Reshape: lambda node, op, inputs, shape: build.reshape(inputs[0].node, shape),
    p.Scan: lambda node, op, inputs, shape: build.scan(op.ufunc, inputs[0].node, op.axis + 1, op.associative),
    p.Gather: _gather,
    p.Scatter: _scatter,
    p.Select: _select,
    p.Sort: _sort,
    p.Composite: _composite,
    p.Pin: _pin,
    **dict.fromkeys(axes.CROSSINGS, _crossing),
}
