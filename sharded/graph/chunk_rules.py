"""The declared chunks of a result, from those of its inputs. They are asked for only if an input has some."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from sharded.graph import primitives as p
from sharded.sharding.box import Shape
from sharded.sharding.chunking import FREE, Chunked, Chunks, Standing, end_to_end, reshaped, unified


class Operand(Protocol):
    shape: Shape
    chunks: Chunks | None


def chunks_of(x: Operand) -> Chunks:
    return x.chunks or (FREE,) * len(x.shape)


def derive(op: p.Primitive, inputs: Sequence[Operand], shape: Shape) -> Chunks | None:
    if 0 in shape or any(0 in x.shape for x in inputs):
        return _alike(op, inputs, shape)
    return _RULES.get(type(op), _alike)(op, inputs, shape)


def _labelled(inputs: Sequence[Operand], labels: Iterable[Iterable[Any]], output: Iterable[Any]) -> Chunks:
    """Each axis of the result is cut wherever an axis with its label is."""
    found: dict[Any, list[Chunked]] = {}
    for x, own in zip(inputs, labels):
        for label, chunked in zip(own, x.chunks or ()):
            found.setdefault(label, []).append(chunked)
    return tuple([unified(found.get(label, ())) for label in output])


def _alike(op: p.Primitive, inputs: Sequence[Operand], shape: Shape) -> Chunks | None:
    """For a primitive without index maps: the axes of its first declared input are known again by their lengths."""
    x = next((x for x in inputs if x.chunks), inputs[0])
    axes = list(zip(x.shape, chunks_of(x)))
    if len(axes) == len(shape) and sum(own != length for own, length in zip(x.shape, shape)) <= 1:
        return tuple(chunked if own == length else FREE for (own, chunked), length in zip(axes, shape))
    result = []
    for length in shape:
        at = next((at for at, (own, _) in enumerate(axes) if own == length), None)
        result.append(FREE if at is None else axes[at][1])
        axes = axes if at is None else axes[at + 1 :]
    return tuple(result)


def _as_first(op: p.Primitive, inputs: Sequence[Operand], shape: Shape) -> Chunks | None:
    return _alike(op, inputs[:1], shape) if inputs[0].chunks else None


def _elementwise(op: p.Elementwise, inputs: Sequence[Operand], shape: Shape) -> Chunks | None:
    first, *others = (x for x in inputs if x.chunks)
    if first.shape == shape and all(x.shape == shape and x.chunks == first.chunks for x in others):
        return first.chunks
    spans = (enumerate(x.shape, len(shape) - len(x.shape)) for x in inputs)
    labels = ([axis if length == shape[axis] else None for axis, length in own] for own in spans)
    return _labelled(inputs, labels, range(len(shape)))


def _reduce(op: p.Reduce, inputs: Sequence[Operand], shape: Shape) -> Chunks:
    axes = range(len(inputs[0].shape))
    return _labelled(inputs, [axes] * len(inputs), (axis for axis in axes if axis not in op.axes))


def _blockwise(op: p.Blockwise, inputs: Sequence[Operand], shape: Shape) -> Chunks:
    result = list(_labelled(inputs, op.inputs, op.output))
    for axis, (chunked, halo, length) in enumerate(zip(result, op.halo or [0] * len(shape), shape)):
        # Chunks within the halo are a margin that was added for it, so the result has those from before the margin.
        margin = next((cut for cut in chunked.cuts[:1] if cut <= halo), 0)
        result[axis] = chunked.sliced(margin, 1, length)
    return tuple(result)


def _view(op: p.View, inputs: Sequence[Operand], shape: Shape) -> Chunks:
    along: list[list[Chunked]] = [[] for _ in shape]
    for index, chunked in zip(op.map, chunks_of(inputs[0])):
        if index.axis is not None and index.step:
            along[index.axis].append(chunked.sliced(index.start, index.step, shape[index.axis]))
    return tuple(map(unified, along))


def _assemble(op: p.Assemble, inputs: Sequence[Operand], shape: Shape) -> Chunks | None:
    if len(inputs) > len(op.boxes):
        return inputs[-1].chunks
    labels = ([axis if own == shape[axis] else None for axis, own in enumerate(x.shape)] for x in inputs)
    result = list(_labelled(inputs, labels, range(len(shape))))
    result[op.axis] = end_to_end([(chunks_of(x)[op.axis], x.shape[op.axis]) for x in inputs])
    return tuple(result)


def _reshape(op: p.Reshape, inputs: Sequence[Operand], shape: Shape) -> Chunks:
    return reshaped(chunks_of(inputs[0]), inputs[0].shape, shape)


def _picked(chunked: Chunked, length: int, count: int) -> Chunked:
    """The chunks of `count` indices into an axis: as long as its own are on average."""
    if not chunked.standing or (not chunked.cuts and count <= length):
        return chunked
    return Chunked.every(length // (len(chunked.cuts) + 1), count, Standing.GUESSED)


def _gather(op: p.Gather, inputs: Sequence[Operand], shape: Shape) -> Chunks:
    table, *indices = inputs
    axes, own = range(len(indices[0].shape)), chunks_of(table)
    points = _labelled(indices, [axes] * len(indices), axes)
    if points == (FREE,) and len(op.axes) == 1:
        chunked, length = own[op.axes[0]], table.shape[op.axes[0]]
        points = (chunked if op.ordered and length == shape[0] else _picked(chunked, length, shape[0]),)
    return (*points, *(chunked for axis, chunked in enumerate(own) if axis not in op.axes))


def _select(op: p.Select, inputs: Sequence[Operand], shape: Shape) -> Chunks:
    first, *others = chunks_of(inputs[0])
    return (_picked(first, inputs[0].shape[0], shape[0]), *others)


def _scatter(op: p.Scatter, inputs: Sequence[Operand], shape: Shape) -> Chunks:
    base, updates, *indices = inputs
    return base.chunks or (*[FREE] * len(indices), *chunks_of(updates)[1:])


def _composite(op: p.Composite, inputs: Sequence[Operand], shape: Shape) -> Chunks | None:
    """One that stands for a kernel has its signature as `op`."""
    kernel = getattr(op.operation, "op", None)
    return _blockwise(kernel, inputs, shape) if isinstance(kernel, p.Blockwise) else _alike(op, inputs, shape)


def _result(op: p.Result, inputs: Sequence[Any], shape: Shape) -> Chunks | None:
    (call,) = inputs
    if call.inputs and not isinstance(call.op, p.Blockwise):
        return _alike(call.op, call.inputs, shape)
    return _labelled(inputs, [op.map.follows], range(len(shape)))


_RULES: dict[type, Callable[..., Chunks | None]] = {
    p.Elementwise: _elementwise,
    p.Reduce: _reduce,
    p.Blockwise: _blockwise,
    p.View: _view,
    p.Assemble: _assemble,
    p.DynamicSlice: _as_first,
    p.DynamicUpdate: lambda op, inputs, shape: inputs[1].chunks,
    p.Reshape: _reshape,
    p.Gather: _gather,
    p.Select: _select,
    p.Scatter: _scatter,
    p.Composite: _composite,
    p.Result: _result,
    p.Mark: _as_first,
}
