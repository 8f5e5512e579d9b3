"""Transposition: runs a linear graph backwards. After `push_forward`, that is reverse mode.

As in JAX, cotangents pair with tangents by `real(sum(cotangent * tangent))`, with no conjugate.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sharded.autodiff import axes
from sharded.autodiff.jvp import mode, push_forward
from sharded.autodiff.moving import flattened, flip, positions, rows, take_along
from sharded.autodiff.picks import put_back
from sharded.autodiff.terms import Term, call, complex_from, where, zeros_like
from sharded.autodiff.tracing import STOP, Linear, Trace, Transposable, joint_of, rule_of
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.build import placed
from sharded.graph.contract import contract
from sharded.graph.node import Node, topological
from sharded.graph.results import call_of
from sharded.graph.sites import Rerecording
from sharded.kernels.contraction import Contraction
from sharded.kernels.dtypes import kind_of
from sharded.kernels.monoids import UfuncMonoid
from sharded.sharding.index_map import Index

NO_VALUE = "a tangent has no value in reverse mode: a derivative rule must be linear in its tangents"
_TANGENT = p.Placeholder(NO_VALUE)


class Linearization:
    """The derivative of `outputs` by `inputs` as a graph. Of the original, it keeps only what that graph uses."""

    def __init__(self, tape: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._trace = Trace(abstract=True)
        self._inputs = [self._trace.enter(build.source(_TANGENT, x.shape, x.dtype, x.placement)) for x in inputs]
        seeds = {x: axes.varied_like(t, t, x) for x, t in zip(inputs, self._inputs)}
        self._seeds = list(seeds.values())
        with mode(reverse=True):
            self.outputs = push_forward(tape, seeds, outputs)

    def pull_back(self, cotangents: Sequence[Node]) -> list[Node | None]:
        """From a cotangent for each output to one for each input: None if no output depends on it."""
        return pull_back(self._trace, self._seeds, zip(self.outputs, cotangents))


def pull_back(
    trace: Trace, seeds: Sequence[Node], cotangents: Iterable[tuple[Node | None, Node | None]]
) -> list[Node | None]:
    """From the cotangents of some nodes to those of the seeds. `trace` follows the linear graph between them."""
    sums: dict[Node, Node] = {}
    several: dict[Node, dict[int, Node]] = {}
    _add(sums, cotangents)
    pending = trace.tape(sums)
    seen, ends = set(pending), set(seeds)
    with Rerecording(backward=True) as sites:
        while pending:
            node = pending.pop()
            sites.at(node.site)
            if node in sums and node not in ends:
                step, index = call_of(node)
                if isinstance(step.op, p.Control):  # its turn comes after those of all its results
                    several.setdefault(step, {})[index] = sums.pop(node)
                elif isinstance(joint_of(node), Transposable):
                    several.setdefault(node.inputs[1], {})[rule_of(node).index] = sums.pop(node)
                elif defined := _spelled_out(trace, node):
                    pending += _unseen(trace, [defined], seen)
                    _add(sums, [(defined, sums.pop(node))])
                else:
                    linear = [trace in x.traces and kind_of(x.dtype) in "fc" for x in node.inputs]
                    if type(node.op) not in RULES or sum(linear) < sum(trace in x.traces for x in node.inputs):
                        raise not_linear(node)
                    rule, cotangent = RULES[type(node.op)], sums.pop(node)
                    own = [i for i, x in enumerate(node.inputs) if linear[i] and x.size]
                    _add(sums, [(node.inputs[i], rule(node, node.op, cotangent, i, linear)) for i in own])
            if node in several:
                pairs = (_joint if rule_of(node) else RULES[type(node.op)])(node, node.op, several.pop(node), trace)
                pending += _unseen(trace, [x for x, _ in pairs], seen)
                _add(sums, pairs)
    return [sums.get(seed) for seed in seeds]


def _unseen(trace: Trace, roots: Sequence[Node], seen: set[Node]) -> list[Node]:
    """The linear nodes that a rule has made, inputs first."""
    below = topological(roots, lambda x: x in seen or trace not in x.traces)
    return [x for x in below if x not in seen and trace in x.traces]


def _spelled_out(trace: Trace, node: Node) -> Node | None:
    """From primitives that have transposes, for what only a user's rule applies to tangents."""
    step, index = call_of(node)
    if isinstance(op := step.op, p.Composite):
        return op.operation.define(*step.inputs)[index]
    if isinstance(op, p.Sort) and trace not in step.inputs[0].traces:  # it is linear in its payloads
        order = build.sort(step.inputs[0], op.axis, indices=True)
        return take_along(step.inputs[op.gives[index] or 0], order, op.axis)
    return None


def _add(sums: dict[Node, Node], pairs: Iterable[tuple[Node | None, Node | None]]) -> None:
    for x, cotangent in pairs:
        if x and cotangent:
            cotangent = placed(build.cast(cotangent, x.dtype), x.placement)
            sums[x] = (Term(sums[x]) + Term(cotangent)).node if x in sums else cotangent


def not_linear(node: Node) -> TypeError:
    return TypeError(
        f"reverse mode needs derivative rules that are linear in their tangents, but one applies {node.op.name} "
        "to them: use sums, products with other values, and movement, or declare a transpose with sh.linear_map"
    )


_ELEMENTWISE: Mapping[str, tuple[Callable[..., Term] | None, ...]] = {
    "cast": (lambda ct, x: ct,),
    "positive": (lambda ct, x: ct,),
    "negative": (lambda ct, x: -ct,),
    "conjugate": (lambda ct, x: ct.conj,),
    "real": (lambda ct, x: ct,),
    "imag": (lambda ct, x: complex_from(0, -ct),),
    "complex": (lambda ct, a, b: ct.real, lambda ct, a, b: -ct.imag),
    "add": (lambda ct, a, b: ct, lambda ct, a, b: ct),
    "subtract": (lambda ct, a, b: ct, lambda ct, a, b: -ct),
    "multiply": (lambda ct, a, b: ct * b, lambda ct, a, b: ct * a),
    "divide": (lambda ct, a, b: ct / b, None),
    "where": (None, lambda ct, c, a, b: where(c, ct, 0), lambda ct, c, a, b: where(c, 0, ct)),
}


def _elementwise(node: Node, op: p.Elementwise, ct: Node, i: int, linear: Sequence[bool]) -> Node:
    rule = _ELEMENTWISE[op.name][i] if op.name in _ELEMENTWISE else None
    if rule is None or (op.name == "multiply" and all(linear)):
        raise not_linear(node)
    x = node.inputs[i]
    follows = build.broadcast_axes(x.shape, node.shape)
    stretched = [axis for axis in range(node.ndim) if axis not in follows]
    return build.reshape(rule(Term(ct), *map(Term, node.inputs)).sum(stretched).node, x.shape)


def _reduce(node: Node, op: p.Reduce, ct: Node, i: int, linear: Sequence[bool]) -> Node:
    if not isinstance(op.monoid, UfuncMonoid) or op.monoid.ufunc is not np.add:
        raise not_linear(node)
    return build.broadcast(build.expand_dims(ct, op.axes), node.inputs[0].shape)


def _blockwise(node: Node, op: p.Blockwise, ct: Node, i: int, linear: Sequence[bool]) -> Node:
    if not isinstance(op.kernel, Contraction) or all(linear):
        raise not_linear(node)
    return contract(ct, op.output, node.inputs[1 - i], op.inputs[1 - i], op.inputs[i])


def _view(node: Node, op: p.View, ct: Node, i: int, linear: Sequence[bool]) -> Node:
    followed = sorted(op.map.axes)
    ct = Term(ct).sum([axis for axis in range(node.ndim) if axis not in followed]).node
    box: list[range] = []
    inverse: dict[int, Index] = {}
    for own, (axis, start, step, *_) in enumerate(op.map):
        length, step = (1, 1) if axis is None or node.shape[axis] == 1 else (node.shape[axis], step)
        span = range(start, start + step * length, step)
        box.append(span if step > 0 else span[::-1])
        if axis is not None:
            inverse[axis] = Index(own) if step > 0 else Index(own, length - 1, -1)
    piece = build.view(ct, [inverse[axis] for axis in followed], tuple(map(len, box)))
    x = node.inputs[0]
    return piece if piece.shape == x.shape else build.overwrite(_zeros_beside(x, piece), tuple(box), piece)


def _zeros_beside(x: Node, other: Node) -> Node:
    """Zeros like `x` that can be written with `other`, whose devices a mapped or moved value may not share."""
    same_devices = x.placement.mesh.device_set == other.placement.mesh.device_set
    return build.full(0, x.shape, x.dtype, x.placement if same_devices else other.placement.with_axes([()] * x.ndim))


def _assemble(node: Node, op: p.Assemble, ct: Node, i: int, linear: Sequence[bool]) -> Node:
    if i < len(op.boxes):
        return build.take_box(ct, op.boxes[i])
    return Node(op, (*map(zeros_like, node.inputs[:-1]), ct), node.shape, node.dtype, node.placement)


def _dynamic_slice(node: Node, op: p.DynamicSlice, ct: Node, i: int, linear: Sequence[bool]) -> Node:
    x, *starts = node.inputs
    return build.dynamic_update(_zeros_beside(x, ct), ct, dict(zip(op.axes, starts)), op.checked)


def _dynamic_update(node: Node, op: p.DynamicUpdate, ct: Node, i: int, linear: Sequence[bool]) -> Node:
    piece, starts = node.inputs[0], dict(zip(op.axes, node.inputs[2:]))
    if i:
        return build.dynamic_update(ct, zeros_like(piece), starts, op.checked)
    return build.dynamic_slice(ct, starts, piece.shape, op.checked)


def _scan(node: Node, op: p.Scan, ct: Node, i: int, linear: Sequence[bool]) -> Node:
    if op.ufunc is not np.add:
        raise not_linear(node)
    return flip(build.scan(np.add, flip(ct, op.axis), op.axis), op.axis)


def _gather(node: Node, op: p.Gather, ct: Node, i: int, linear: Sequence[bool]) -> Node:
    table, *indices = node.inputs
    if picked := put_back(op, indices, ct, _zeros_beside(table, ct)):
        return picked
    order = [*op.axes, *(axis for axis in range(table.ndim) if axis not in op.axes)]
    base, count = build.transpose(_zeros_beside(table, ct), order), indices[0].ndim
    sums = build.scatter(np.add, base, flattened(ct, count), [flattened(index, count) for index in indices])
    return build.transpose(sums, [order.index(axis) for axis in range(table.ndim)])


def _scatter(node: Node, op: p.Scatter, ct: Node, i: int, linear: Sequence[bool]) -> Node:
    if op.combine not in (None, np.add, np.subtract):
        raise not_linear(node)
    _, updates, *indices = node.inputs
    if i == 0:
        return ct if op.combine else build.scatter(None, ct, zeros_like(updates), indices)
    picked = Term(rows(ct, indices))
    if op.combine:
        return (picked if op.combine is np.add else -picked).node
    # Of the updates to one place, only the last one counts.
    leading = node.placement.with_axes(node.placement.axes[: len(indices)])
    numbers = positions(indices[0].shape, 0, indices[0])
    last = build.scatter(None, build.full(0, node.shape[: len(indices)], build.INDEX, leading), numbers, indices)
    survives = Term(rows(last, indices)).equals(Term(numbers))
    return where(survives.expand(range(1, updates.ndim)), picked, 0).node


def _select(node: Node, op: p.Select, ct: Node, i: int, linear: Sequence[bool]) -> Node:
    mask = node.inputs[1]
    if isinstance(ct.op, p.View) and 0 not in ct.op.map.axes:  # the same for every row, as from a sum
        picked = build.broadcast(build.take_box(ct, [range(1), *map(range, ct.shape[1:])]), node.inputs[0].shape)
    else:
        counts = Term(build.scan(np.add, build.cast(mask, build.INDEX), 0))
        picked = rows(ct, [call(np.maximum, counts - 1, 0).node])
    return where(Term(mask).expand(range(1, node.ndim)), Term(picked), 0).node


def _joint(call: Node, op: Any, cotangents: Mapping[int, Node], trace: Trace) -> list[tuple[Node, Node | None]]:
    results, arguments = op.rule.split(call.inputs)
    given = [(ct := cotangents.get(index)) and axes.varied_like(ct, ct, y) for index, y in enumerate(results)]
    pairs = zip(arguments, op.rule.backward(given, arguments[op.rule.count :]))
    return [(x, ct and axes.summed_like(ct, x)) for x, ct in pairs if trace in x.traces]


def _mark(node: Node, op: p.Mark, ct: Node, i: int, linear: Sequence[bool]) -> Node | None:
    if not isinstance(op.rule, Linear):
        return ct if i == 0 and op.rule is not STOP else None
    if i > 1:
        raise not_linear(node)
    return op.rule.backward([ct, *node.inputs[2:]]) if i == 1 else None


RULES: dict[type, Callable[..., Any]] = {
    p.Elementwise: _elementwise,
    p.Reduce: _reduce,
    p.Blockwise: _blockwise,
    p.View: _view,
    p.Assemble: _assemble,
    p.DynamicSlice: _dynamic_slice,
    p.DynamicUpdate: _dynamic_update,
    p.Reshape: lambda node, op, ct, *_: build.reshape(ct, node.inputs[0].shape),
    p.Scan: _scan,
    p.Gather: _gather,
    p.Scatter: _scatter,
    p.Select: _select,
    p.Pin: lambda node, op, ct, *_: ct,
    p.Mark: _mark,
    axes.Spread: lambda node, op, ct, *_: axes.collect(op.axis, ct),
    axes.Collect: lambda node, op, ct, *_: axes.spread(op.axis, ct),
    axes.Vary: lambda node, op, ct, *_: axes.total(op.axis, ct),
}
