"""Records primitives: one function each, from nodes to a node with its shape, dtype and placement.

Arguments are trusted. Checking them, and NumPy's promotion, is the job of the public functions.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sharded.graph import primitives as p
from sharded.graph import results
from sharded.graph.node import Node
from sharded.graph.sharding_rules import Operand, place_result
from sharded.kernels.dtypes import FLOAT32, is_ml_float
from sharded.kernels.elementwise import CAST, Kernel
from sharded.kernels.monoids import Monoid
from sharded.kernels.reproducible import reproducible_form
from sharded.kernels.vector_functions import for_array
from sharded.sharding.box import Box, Shape, shape_of, size_of
from sharded.sharding.chunking import Chunks
from sharded.sharding.index_map import IndexMap
from sharded.sharding.mesh import Fleet
from sharded.sharding.placement import Placement, default_placement
from sharded.sharding.reshape import axis_groups

INDEX = np.dtype(np.intp)
Labels = tuple[p.Label, ...]
_PLACED_FREELY = (p.Reduce, p.Blockwise, p.View, p.Reshape, p.Assemble, p.Gather, p.Composite, p.Pin, p.Dynamic)
"""Primitives whose result the planner can produce in any layout."""


def _operand(x: Node, labels: Sequence[p.Label] | None = None) -> Operand:
    return x.placement, x.nbytes, tuple(range(x.ndim) if labels is None else labels)


def _record(
    op: p.Primitive,
    inputs: Sequence[Node],
    shape: Shape,
    dtype: np.dtype,
    operands: Sequence[Operand],
    labels: Labels | None = None,
) -> Node:
    labels = tuple(range(len(shape))) if labels is None else labels
    return Node(op, tuple(inputs), shape, dtype, place_result(tuple(operands), labels, shape, dtype.itemsize))


def source(op: p.Primitive, shape: Shape, dtype: np.dtype, placement: Placement) -> Node:
    return Node(op, (), shape, dtype, placement)


def literal(value: np.ndarray, placement: Placement) -> Node:
    """A small array that travels with the programs that use it. The caller gives `value` up."""
    return Node(p.KNOWN, (), value.shape, value.dtype, placement, value)


def scalar(value: object, dtype: np.dtype, fleet: Fleet) -> Node:
    return literal(np.array(value, dtype), default_placement(fleet.mesh, (), 0))


def full(value: object, shape: Shape, dtype: np.dtype, placement: Placement) -> Node:
    filler = scalar(value, dtype, placement.fleet)
    return Node(p.View(IndexMap()), (filler,), shape, filler.dtype, placement)


def iota(length: int, fleet: Fleet) -> Node:
    return source(p.Iota(), (length,), INDEX, default_placement(fleet.mesh, (length,), INDEX.itemsize))


def pin(x: Node, placement: Placement) -> Node:
    if x.placement is placement:
        return x
    return Node(p.Pin(), (x,), x.shape, x.dtype, placement)


def placed(x: Node, placement: Placement) -> Node:
    """`x` made directly in `placement` where that can be done, so that a sum is scattered and not first shared."""
    if x.placement is placement:
        return x
    if isinstance(x.op, _PLACED_FREELY) and not x.is_known and x.placement.mesh == placement.mesh:
        return Node(x.op, x.inputs, x.shape, x.dtype, placement)
    return pin(x, placement)


def mark(rule: object, x: Node, *others: Node) -> Node:
    return Node(p.Mark(rule), (x, *others), x.shape, x.dtype, x.placement)


def weak(x: Node) -> Node:
    """A scalar of NumPy's default integer, real or complex dtype, which promotes as a Python number does."""
    return Node(p.WEAK, (x,), x.shape, x.dtype, x.placement)


def is_weak(x: object) -> bool:
    return isinstance(x, Node) and x.op is p.WEAK


def number_type(x: Any) -> type:
    """The type of the Python number that a weak node stands for."""
    return type(x.dtype.type().item())


def declare(x: Node, chunks: Chunks | None) -> Node:
    """`x` with other declared chunks."""
    if x.chunks == chunks:
        return x
    if x.is_known and not x.traces:  # it shares the blocks, so that no run is needed to make it known
        node = Node(p.KNOWN, (), x.shape, x.dtype, x.placement, x.value)
        node.held, node.backlog = x.held, x.backlog
        node.descend_from([x.ancestry()])
    else:
        node = mark(None, x)
    node.chunks = chunks
    return node


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """As `np.broadcast_shapes`, for arrays of any size."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = length
            elif length not in (1, result[axis]):
                listed = " ".join(str(shape).replace(" ", "") for shape in shapes)
                raise ValueError(f"operands could not be broadcast together with shapes {listed}")
    return tuple(result)


@functools.lru_cache(maxsize=1024)
def broadcast_axes(own: Shape, shape: Shape) -> tuple[int | None, ...]:
    """For each axis of an operand, the axis of the result that it follows; None where it is stretched."""
    first = len(shape) - len(own)
    return tuple(axis if length == shape[axis] else None for axis, length in enumerate(own, first))


@functools.lru_cache(maxsize=4096)
def elementwise_rule(
    kernel: Kernel, dtype: np.dtype, operands: tuple[tuple[Placement, Shape, int], ...]
) -> tuple[p.Elementwise, Shape, Placement]:
    shape = broadcast_shape([own for _, own, _ in operands])
    labelled = tuple(
        (placement, math.prod(own) * itemsize, broadcast_axes(own, shape)) for placement, own, itemsize in operands
    )
    op = p.Elementwise(for_array(kernel, math.prod(shape), dtype))
    return op, shape, place_result(labelled, tuple(range(len(shape))), shape, dtype.itemsize)


def elementwise(kernel: Kernel, inputs: Sequence[Node], dtype: np.dtype) -> Node:
    operands = tuple([(x.placement, x.shape, x.dtype.itemsize) for x in inputs])
    op, shape, placement = elementwise_rule(kernel, dtype, operands)
    return Node(op, tuple(inputs), shape, dtype, placement)


def cast(x: Node, dtype: np.dtype) -> Node:
    if x.dtype == dtype:
        return x
    return Node(p.Elementwise(CAST), (x,), x.shape, dtype, x.placement)


def monoid_for(monoid: Monoid, terms: int, fleet: Fleet) -> Monoid:
    """The one that reduces fibers of so many terms on these devices. Here every sum of floats is made reproducible."""
    return reproducible_form(monoid, terms) if fleet.reproducible else monoid


def reduce(monoid: Monoid, inputs: Sequence[Node], axes: Sequence[int]) -> Node:
    kept = tuple(axis for axis in range(inputs[0].ndim) if axis not in axes)
    shape = tuple(inputs[0].shape[axis] for axis in kept)
    terms = math.prod([inputs[0].shape[axis] for axis in axes])
    op = p.Reduce(monoid_for(monoid, terms, inputs[0].placement.fleet), tuple(sorted(axes)))
    return _record(op, inputs, shape, monoid.dtype, list(map(_operand, inputs)), kept)


def label_sizes(op: p.Blockwise, shapes: Sequence[Shape]) -> dict[p.Label, int]:
    return {label: n for labels, shape in zip(op.inputs, shapes) for label, n in zip(labels, shape)}


def blockwise(
    op: p.Blockwise, inputs: Sequence[Node], dtype: np.dtype, new_sizes: Mapping[p.Label, int] | None = None
) -> Node:
    """`new_sizes` gives the length of each label that only the output has. No reduced label may be empty."""
    sizes = {**label_sizes(op, [x.shape for x in inputs]), **(new_sizes or {})}
    shape = tuple(sizes[label] - extra for label, extra in zip(op.output, op.halo or [0] * len(op.output)))
    return _record(op, inputs, shape, dtype, list(map(_operand, inputs, op.inputs)), op.output)


def view(x: Node, axes: Iterable[tuple], shape: Shape) -> Node:
    """`axes` has an `Index`, or its `(axis, start, step)`, for each axis of `x`."""
    own, placement = view_rule(tuple(axes), shape, x.shape, x.placement, x.dtype.itemsize)
    if own is None:
        return x
    op, inputs = x.op, x.inputs  # read before the test, since another thread may compute `x` at any moment
    if isinstance(op, p.View) and not x.is_known and x.placement.mesh == inputs[0].placement.mesh:
        own, x = p.View(op.map.compose(own.map)), inputs[0]
    return Node(own, (x,), shape, x.dtype, placement)


@functools.lru_cache(maxsize=1024)
def view_rule(
    axes: tuple[tuple, ...], shape: Shape, source: Shape, placement: Placement, itemsize: int
) -> tuple[p.View | None, Placement]:
    own = IndexMap.affine(axes)
    if shape == source and own == IndexMap.identity(len(shape)):
        return None, placement
    operand = placement, math.prod(source) * itemsize, own.follows
    return p.View(own), place_result((operand,), tuple(range(len(shape))), shape, itemsize)


def take_box(x: Node, box: Sequence[range]) -> Node:
    """Here a range may also descend."""
    axes = [(axis, span.start if span else 0, span.step) for axis, span in enumerate(box)]
    return view(x, axes, shape_of(tuple(box)))


def transpose(x: Node, order: Sequence[int]) -> Node:
    axes = [(list(order).index(axis), 0, 1) for axis in range(x.ndim)]
    return view(x, axes, tuple(x.shape[axis] for axis in order))


def broadcast(x: Node, shape: Shape) -> Node:
    return view(x, [(axis, 0, 0 if axis is None else 1) for axis in broadcast_axes(x.shape, shape)], shape)


def reshape(x: Node, shape: Shape) -> Node:
    if shape == x.shape:
        return x
    if not x.size:
        return full(np.zeros((), x.dtype), shape, x.dtype, x.placement.with_axes([()] * len(shape)))
    groups = axis_groups(x.shape, shape)
    labels: list[int | None] = [None] * x.ndim
    names = list(x.placement.axes)
    for ins, outs in groups:
        parts = x.placement.grid[ins[0]]
        if names[ins[0]] and len(outs) == 1:  # merged axes keep the mesh axes of all
            names[ins[0]] = tuple(name for axis in ins for name in names[axis])
            names[ins[0] + 1 : ins[-1] + 1] = [()] * (ins[-1] - ins[0])
        labels[ins[0]] = next((axis for axis in outs if shape[axis] >= parts), outs[0])
    if all(len(ins) == len(outs) == 1 for ins, outs in groups):  # only axes of length 1 come or go
        units = iter([axis for axis, length in enumerate(shape) if length == 1])
        labels = [next(units, None) if label is None else label for label in labels]
        return view(x, [(label, 0, 0 if label is None else 1) for label in labels], shape)
    operand = x.placement.with_axes(names), x.nbytes, tuple(labels)
    op, inputs = x.op, x.inputs
    if isinstance(op, p.Reshape) and not x.is_known:
        x = inputs[0]
        if shape == x.shape:
            return pin(x, place_result((operand,), tuple(range(len(shape))), shape, x.dtype.itemsize))
    return _record(p.Reshape(), [x], shape, x.dtype, [operand])


def expand_dims(x: Node, axes: Sequence[int]) -> Node:
    """`axes` are the positions of the new axes in the result."""
    kept = [axis for axis in range(x.ndim + len(axes)) if axis not in axes]
    lengths = dict(zip(kept, x.shape))
    shape = tuple(lengths.get(axis, 1) for axis in range(x.ndim + len(axes)))
    return view(x, [(axis, 0, 1) for axis in kept], shape)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    """The parts have one dtype, and differ in shape only along `axis`."""
    operands = list(dict.fromkeys(map(_operand, parts)))
    pieces = [part for part in parts if part.shape[axis]] or parts[:1]
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    boxes, end = [], 0
    for piece in pieces:
        boxes.append((*map(range, before), range(end, end := end + piece.shape[axis]), *map(range, after)))
    return _record(p.Assemble(tuple(boxes), axis), pieces, (*before, end, *after), parts[0].dtype, operands)


def overwrite(base: Node, box: Box, piece: Node) -> Node:
    """`base` with `piece`, which has the box's shape and the base's dtype, in `box`."""
    if not size_of(box):
        return base
    placement = _written_placement(base, [piece])
    if piece.shape == base.shape:
        return pin(piece, placement)
    return Node(p.Assemble((box,)), (piece, base), base.shape, base.dtype, placement)


def dynamic_slice(x: Node, starts: Mapping[int, Node], shape: Shape, checked: bool = False) -> Node:
    """The box of this shape at the `starts`, by axis. It has all of the other axes, and is not empty along these."""
    if not starts:
        return x
    op = p.DynamicSlice(tuple(starts), IndexMap.identity(x.ndim), checked)
    return _record(op, [x, *starts.values()], shape, x.dtype, [_operand(x), *map(_operand, starts.values())])


def dynamic_update(base: Node, piece: Node, starts: Mapping[int, Node | int], checked: bool = False) -> Node:
    """`base` with `piece`, of its dtype, at the `starts`, by axis. An axis without one starts at 0."""
    if not piece.size or all(isinstance(start, int) for start in starts.values()):
        firsts: list[Any] = [starts.get(axis, 0) for axis in range(base.ndim)]
        return (
            overwrite(base, tuple(range(a, a + n) for a, n in zip(firsts, piece.shape)), piece) if piece.size else base
        )
    shorter = (axis for axis, n in enumerate(piece.shape) if n < base.shape[axis] or (checked and axis in starts))
    starts = {axis: starts.get(axis, 0) for axis in shorter}
    if not starts:
        return overwrite(base, tuple(map(range, base.shape)), piece)
    nodes = [scalar(x, INDEX, base.placement.fleet) if isinstance(x, int) else x for x in starts.values()]
    op = p.DynamicUpdate(tuple(starts), IndexMap.identity(base.ndim), checked)
    return Node(op, (piece, base, *nodes), base.shape, base.dtype, _written_placement(base, [piece, *nodes]))


def _written_placement(base: Node, others: Sequence[Node]) -> Placement:
    """A write keeps the sharding, but operands committed elsewhere are refused as in any other call."""
    place_result(tuple(_operand(x, [None] * x.ndim) for x in (base, *others)), (), (), 0)
    return base.placement


def scan(ufunc: np.ufunc, x: Node, axis: int, associative: bool = True) -> Node:
    if x.shape[axis] <= 1:
        return x
    if associative and is_ml_float(x.dtype):  # a running sum in bfloat16 stalls at 256 times its terms
        return cast(scan(ufunc, cast(x, FLOAT32), axis), x.dtype)
    return Node(p.Scan(ufunc, axis, associative), (x,), x.shape, x.dtype, x.placement)


def gather(table: Node, indices: Sequence[Node], axes: Sequence[int], ordered: bool = False) -> Node:
    rest = [axis for axis in range(table.ndim) if axis not in axes]
    shape = indices[0].shape + tuple(table.shape[axis] for axis in rest)
    labels = [None if axis in axes else indices[0].ndim + rest.index(axis) for axis in range(table.ndim)]
    operands = [_operand(table, labels), *map(_operand, indices)]
    return _record(p.Gather(tuple(axes), ordered), [table, *indices], shape, table.dtype, operands)


def scatter(combine: np.ufunc | None, base: Node, updates: Node, indices: Sequence[Node]) -> Node:
    """`updates` has shape `(len(indices[0]), *base.shape[len(indices):])`. Only a ufunc may get another dtype."""
    if not updates.size:
        return base
    placement = _written_placement(base, [updates, *indices])
    return Node(p.Scatter(combine), (base, updates, *indices), base.shape, base.dtype, placement)


def select(x: Node, mask: Node, count: int) -> Node:
    return _record(p.Select(), [x, mask], (count, *x.shape[1:]), x.dtype, [_operand(x), _operand(mask)])


def sort(x: Node, axis: int, indices: bool) -> Node:
    return sort_by(x, [], axis, [None if indices else 0])[0]


def sort_by(keys: Node, payloads: Sequence[Node], axis: int, gives: Sequence[int | None]) -> list[Node]:
    """One stable sort. It `gives` the keys (0), payloads (from 1) or the indices (None), each at most once."""
    if payloads:  # the loop follows the keys, so they lead whatever their size, and are split if any payload is
        labels = tuple(range(keys.ndim))
        operands = tuple((x.placement, keys.nbytes, labels) for x in (keys, *payloads))
        keys = placed(keys, place_result(operands, labels, keys.shape, keys.dtype.itemsize))
    inputs = [keys, *payloads]
    types = [results.ResultType(keys.shape, INDEX if i is None else inputs[i].dtype, keys.placement) for i in gives]
    return results.record(p.Sort(axis, tuple(gives)), inputs, types, range(keys.ndim))
