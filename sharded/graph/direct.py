"""Evaluates primitives on whole NumPy arrays, with the kernels that the devices use and without a plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from sharded.graph import primitives as p
from sharded.graph.dynamic import clamped
from sharded.graph.node import Node, topological
from sharded.kernels.fused.interpreter import repeatable
from sharded.kernels.ordering.sorting import SortFibers
from sharded.kernels.points import combining_dtype, update_points
from sharded.kernels.scanning import scan_block
from sharded.kernels.user_functions import checked_block, is_users
from sharded.sharding.box import Shape, whole

Function = Callable[..., Any]
"""From the values of a node's inputs to its own, which may share their memory. It writes to none of them."""


class Type(NamedTuple):
    """What a rule needs to know of a node. A `Node` will do as well."""

    shape: Shape
    dtype: np.dtype


def viewer(axes: Sequence[tuple], shape: Shape) -> Function:
    """What takes a non-empty view of a whole array."""
    index: list[Any] = []
    for axis, start, step, *_ in axes:
        stop = start if axis is None else start + step * shape[axis]
        index.append(start if axis is None else slice(start, stop if stop >= 0 else None, step or 1))
    followed = [own[0] for own in axes if own[0] is not None]
    key = (*index, ...)
    if followed == list(range(len(shape))):
        return itemgetter(key)
    order = sorted(range(len(followed)), key=followed.__getitem__)
    widened = (*(slice(None) if axis in followed else None for axis in range(len(shape))), ...)
    if any(length > 1 and axis not in followed for axis, length in enumerate(shape)):
        return lambda x: np.broadcast_to(x[key].transpose(order)[widened], shape)
    return lambda x: x[key].transpose(order)[widened]


def _elementwise(op: p.Elementwise, result: Type, inputs: Sequence[Type]) -> Function:
    shape, dtype = result.shape, result.dtype
    function = repeatable(op.kernel, dtype, tuple([x.dtype for x in inputs]))

    def apply(*operands: np.ndarray) -> np.ndarray:
        function(*operands, out=(out := np.empty(shape, dtype)))
        return out

    return apply


def _reduce(op: p.Reduce, result: Type, inputs: Sequence[Type]) -> Function:
    monoid, axes, shape = op.monoid, op.axes, inputs[0].shape
    box = whole(shape)
    return lambda *operands: np.asarray(monoid.finish(monoid.lift(operands, axes, box, shape)))


def _blockwise(op: p.Blockwise, result: Type, inputs: Sequence[Type]) -> Function:
    kernel, name, shape, dtype = op.kernel, op.name, result.shape, result.dtype
    if op.results:
        return kernel
    return lambda *operands: checked_block(kernel(*operands), shape, dtype, name)


def _result(op: p.Result, result: Type, inputs: Sequence[Type]) -> Function:
    shape, dtype = result.shape, result.dtype
    return lambda results: checked_block(results[op.index], shape, dtype, "a kernel")


def _assemble(op: p.Assemble, result: Type, inputs: Sequence[Type]) -> Function:
    shape, dtype = result.shape, result.dtype
    keys: list[Any] = [(*(slice(span.start, span.stop, span.step) for span in box), ...) for box in op.boxes]

    def assemble(*pieces: np.ndarray) -> np.ndarray:
        out = pieces[-1].copy() if len(pieces) > len(keys) else np.empty(shape, dtype)
        for key, piece in zip(keys, pieces):
            out[key] = piece
        return out

    return assemble


def _dynamic_key(op: p.Dynamic, part: Shape, shape: Shape) -> Function:
    spans = [(axis, part[axis], shape[axis]) for axis in op.axes]
    everything = [slice(None)] * (max(op.axes) + 1)

    def key(starts: Sequence[np.ndarray]) -> tuple[slice, ...]:
        index = everything.copy()
        for (axis, span, length), given in zip(spans, starts):
            index[axis] = slice(start := clamped(op, int(given), span, length, axis), start + span)
        return tuple(index)

    return key


def _dynamic_slice(op: p.DynamicSlice, result: Type, inputs: Sequence[Type]) -> Function:
    key = _dynamic_key(op, result.shape, inputs[0].shape)
    return lambda x, *starts: x[key(starts)]


def _dynamic_update(op: p.DynamicUpdate, result: Type, inputs: Sequence[Type]) -> Function:
    key = _dynamic_key(op, inputs[0].shape, result.shape)

    def update(piece: np.ndarray, base: np.ndarray, *starts: np.ndarray) -> np.ndarray:
        (out := base.copy())[key(starts)] = piece
        return out

    return update


def _scan(op: p.Scan, result: Type, inputs: Sequence[Type]) -> Function:
    def scan(x: np.ndarray) -> np.ndarray:
        scan_block(op.ufunc, x, op.axis, None, out := np.empty(x.shape, x.dtype))
        return out

    return scan


def _gather(op: p.Gather, result: Type, inputs: Sequence[Type]) -> Function:
    order = [*op.axes, *(axis for axis in range(len(inputs[0].shape)) if axis not in op.axes)]
    return lambda table, *indices: table.transpose(order)[*indices, ...]


def _scatter(op: p.Scatter, result: Type, inputs: Sequence[Type]) -> Function:
    def scatter(base: np.ndarray, updates: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        out = base.astype(combining_dtype(op.combine, base.dtype), "C")
        update_points(out, whole(base.shape), indices, updates, op.combine)
        return out.astype(base.dtype, copy=False)

    return scatter


def _reshape(op: p.Reshape, result: Type, inputs: Sequence[Type]) -> Function:
    shape = result.shape
    return lambda x: x.reshape(shape)


def _first(x: np.ndarray, *others: np.ndarray) -> np.ndarray:
    return x


RULES: dict[type, Callable[[Any, Any, Sequence[Any]], Function]] = {
    p.Iota: lambda op, result, inputs: functools.partial(np.arange, result.shape[0], dtype=result.dtype),
    p.Elementwise: _elementwise,
    p.Reduce: _reduce,
    p.Blockwise: _blockwise,
    p.Result: _result,
    p.View: lambda op, result, inputs: viewer(op.map, result.shape),
    p.Assemble: _assemble,
    p.DynamicSlice: _dynamic_slice,
    p.DynamicUpdate: _dynamic_update,
    p.Reshape: _reshape,
    p.Scan: _scan,
    p.Gather: _gather,
    p.Scatter: _scatter,
    p.Select: lambda op, result, inputs: lambda x, mask: x[mask],
    p.Sort: lambda op, result, inputs: SortFibers(op.axis, op.gives),
    p.Pin: lambda op, result, inputs: _first,
    p.Mark: lambda op, result, inputs: _first,
}
"""A primitive without a rule is left to the devices."""


def is_direct(op: p.Primitive) -> bool:
    """Whether it can be evaluated here. A user's function cannot, since it is promised a device and its blocks."""
    return type(op) in RULES and not (isinstance(op, p.Blockwise) and is_users(op.kernel))


def function_of(op: p.Primitive, result: Any, inputs: Sequence[Any]) -> Function:
    """For a primitive that `is_direct`, given the `Type` of its node and of its inputs."""
    if 0 in result.shape and not getattr(op, "results", 0) and len(getattr(op, "gives", ())) < 2:
        shape, dtype = result.shape, result.dtype
        return lambda *operands: np.empty(shape, dtype)
    return RULES[type(op)](op, result, inputs)


class _Step(NamedTuple):
    op: p.Primitive
    inputs: tuple[int, ...]
    type: Type


@dataclass(frozen=True)
class Flattened:
    """A graph as a function of whole arrays, which returns a tuple. It is hashable by value, and can be pickled.

    Results may share memory with the arguments and with each other. The caller decides on `np.errstate`.
    """

    arguments: tuple[Type, ...]
    steps: tuple[_Step, ...]
    """Values are numbered: first the arguments, then the result of each step."""
    results: tuple[int, ...]

    @functools.cached_property
    def _function(self) -> Function:
        """Straight-line code, which costs a third of a loop over the steps."""
        count = len(self.arguments)
        types = [*self.arguments, *(step.type for step in self.steps)]
        last_use = {own: number for number, step in enumerate(self.steps, count) for own in step.inputs}
        scope, lines = {}, [f"def flattened({_names(range(count))}):"]
        for number, (op, inputs, own) in enumerate(self.steps, count):
            scope[f"f{number}"] = function_of(op, own, [types[each] for each in inputs])
            lines.append(f" v{number} = f{number}({_names(inputs)})")
            if dead := {each for each in inputs if last_use[each] == number}.difference(self.results):
                lines.append(f" del {_names(sorted(dead))}")
        exec("\n".join([*lines, f" return ({_names(self.results)})"]), scope)
        return scope["flattened"]

    def __call__(self, *arguments: np.ndarray) -> tuple[np.ndarray, ...]:
        return self._function(*arguments)

    def __reduce__(self) -> Any:
        return Flattened, (self.arguments, self.steps, self.results)


def _names(numbers: Sequence[int]) -> str:
    return "".join(f"v{number}, " for number in numbers)


def flatten(arguments: Sequence[Node], results: Sequence[Node], limits: Any) -> tuple[Flattened, list[Node]] | None:
    """The function from some nodes to others, and the known nodes that it takes as further arguments.

    None if a primitive on the way is not direct. A `Composite` takes the form that it has under these limits.
    """
    given = set(arguments)
    lowered: dict[Node, Sequence[Node]] = {}
    same: dict[Node, Node] = {}
    order: dict[Node, None] = {}
    constants: dict[Node, None] = {}

    def is_leaf(node: Node) -> bool:
        return node in given or node.is_known or node in order or node in same

    stack = topological(results, is_leaf)[::-1]
    while stack:
        node = stack.pop()
        op = node.op
        if is_leaf(node):
            if node.is_known and node not in given:
                constants[node] = None
        elif isinstance(op, p.Composite) and node not in lowered:
            lowered[node] = op.operation.lower(limits, *node.inputs)
            stack += [node, *topological(lowered[node], is_leaf)[::-1]]
        elif isinstance(op, p.Composite):
            same[node] = same.get(lowered[node][0], lowered[node][0])
        elif isinstance(op, p.Result) and node.inputs[0] in lowered:
            own = lowered[node.inputs[0]][op.index]
            same[node] = same.get(own, own)
        elif isinstance(op, p.Mark | p.Pin):
            same[node] = same.get(node.inputs[0], node.inputs[0])
        elif is_direct(op):
            order[node] = None
        else:
            return None
    taken = [*arguments, *constants]
    numbers = {node: number for number, node in enumerate([*taken, *order])}

    def numbered(nodes: Sequence[Node]) -> tuple[int, ...]:
        return tuple(numbers[same.get(node, node)] for node in nodes)

    steps = tuple(_Step(node.op, numbered(node.inputs), Type(node.shape, node.dtype)) for node in order)
    return Flattened(tuple(Type(x.shape, x.dtype) for x in taken), steps, numbered(results)), list(constants)
