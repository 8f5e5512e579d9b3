"""Each primitive as an einsum-like signature: which axes of its inputs and results run together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from sharded.graph import primitives as p
from sharded.graph.build import broadcast_axes
from sharded.graph.subgraph import Equation
from sharded.sharding.box import Shape
from sharded.sharding.reshape import axis_groups

Labels = Sequence[Hashable]


class Signature(NamedTuple):
    """A label for each axis, or None for one that runs with no other. A label that no result has is reduced."""

    inputs: Sequence[Labels]
    results: Sequence[Labels]
    moved: Mapping[Hashable, float] = {}
    """The share of the data that crosses devices if a label is split, where that is not for a reduction."""


def signature_of(equation: Equation, inputs: Sequence[Shape]) -> Signature:
    return _RULES.get(type(equation.op), _opaque)(equation, inputs, equation.types[0].shape)


def _axes(shape: Shape) -> range:
    return range(len(shape))


def _pointwise(equation: Equation, inputs: Sequence[Shape], shape: Shape) -> Signature:
    return Signature([broadcast_axes(own, shape) for own in inputs], [_axes(shape)])


def _first(equation: Equation, inputs: Sequence[Shape], shape: Shape) -> Signature:
    return _pointwise(equation, inputs[:1], shape)


def _reduce(equation: Any, inputs: Sequence[Shape], shape: Shape) -> Signature:
    axes = _axes(inputs[0])
    return Signature([axes] * len(inputs), [[axis for axis in axes if axis not in equation.op.axes]])


def _blockwise(equation: Any, inputs: Sequence[Shape], shape: Shape) -> Signature:
    op, results = getattr(getattr(equation.op, "operation", None), "op", equation.op), equation.types
    if not isinstance(op, p.Blockwise):
        return _opaque(equation, inputs, shape)
    shared = dict(zip(equation.shared, op.output))
    labels = [op.output] if len(results) == 1 else [list(map(shared.get, _axes(own.shape))) for own in results]
    return Signature(op.inputs, labels, dict.fromkeys(op.whole, 1.0))


def _left_out(part: int, whole: int) -> float:
    return 1 - min(part, whole) / max(part, whole, 1)


def _view(equation: Any, inputs: Sequence[Shape], shape: Shape) -> Signature:
    indices = equation.op.map
    labels = [("picked", axis) if index.axis is None else index.axis for axis, index in enumerate(indices)]
    moved: dict[Hashable, float] = {
        label: 1.0 if index.axis is None or index.step < 0 else _left_out(shape[index.axis], length)
        for label, index, length in zip(labels, indices, inputs[0])
    }
    return Signature([labels], [_axes(shape)], moved)


def _boxes(equation: Equation, inputs: Sequence[Shape], shape: Shape) -> Signature:
    """For a result and inputs of which some are boxes of the others. Starts have no axes."""
    boxes = [own for own in inputs if len(own) == len(shape)]
    moved: dict[Hashable, float] = {
        axis: min({_left_out(own[axis], length) for own in boxes} - {0.0}, default=0.0)
        for axis, length in enumerate(shape)
    }
    return Signature(list(map(_axes, inputs)), [_axes(shape)], moved)


def _reshape(equation: Equation, inputs: Sequence[Shape], shape: Shape) -> Signature:
    leading = {ins[0]: outs[0] for ins, outs in axis_groups(inputs[0], shape)}
    labels = [leading.get(axis, ("merged", axis)) for axis in _axes(inputs[0])]
    return Signature([labels], [_axes(shape)], {label: 1.0 for label in labels if isinstance(label, tuple)})


def _along(equation: Any, inputs: Sequence[Shape], shape: Shape) -> Signature:
    return Signature([_axes(shape)] * len(inputs), [_axes(shape)] * len(equation.types), {equation.op.axis: 1.0})


def _gather(equation: Any, inputs: Sequence[Shape], shape: Shape) -> Signature:
    rest = iter(_axes(shape)[len(inputs[1]) :])
    table = [("table", axis) if axis in equation.op.axes else next(rest) for axis in _axes(inputs[0])]
    return Signature([table, *map(_axes, inputs[1:])], [_axes(shape)])


def _scatter(equation: Equation, inputs: Sequence[Shape], shape: Shape) -> Signature:
    indices = [["points"]] * (len(inputs) - 2)
    return Signature([_axes(shape), ["points", *_axes(shape)[len(indices) :]], *indices], [_axes(shape)])


def _opaque(equation: Equation, inputs: Sequence[Shape], shape: Shape) -> Signature:
    """Leading axes of equal length are taken to run together, and all others to be needed whole."""

    def labels(own: Shape) -> list[Hashable]:
        return [own[: axis + 1] for axis in _axes(own)]

    results = [labels(own.shape) for own in equation.types]
    others = {label for own in inputs for label in labels(own)}.difference(*results)
    return Signature(list(map(labels, inputs)), results, dict.fromkeys(others, 1.0))


_RULES: dict[type, Callable[[Equation, Sequence[Shape], Shape], Signature]] = {
    p.Elementwise: _pointwise,
    p.Pin: _first,
    p.Mark: _first,
    p.Reduce: _reduce,
    p.Blockwise: _blockwise,
    p.Composite: _blockwise,
    p.View: _view,
    p.Assemble: _boxes,
    p.DynamicSlice: _boxes,
    p.DynamicUpdate: _boxes,
    p.Select: _boxes,
    p.Reshape: _reshape,
    p.Scan: _along,
    p.Sort: _along,
    p.Gather: _gather,
    p.Scatter: _scatter,
}
