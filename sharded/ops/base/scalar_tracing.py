"""Tracing a user's function of single elements, to apply it to whole arrays or to fold by it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sharded.array import wrap
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node, topological
from sharded.kernels.elementwise import CAST
from sharded.kernels.formula import Formula
from sharded.ops.base.operands import WEAK, ArrayLike, as_node
from sharded.running import current_fleet, fetch_nodes
from sharded.sharding.placement import default_placement

_ELEMENT = p.Placeholder("a ufunc's function is traced, so it cannot test its operands' values: use sh.where for `if`")


def _element(dtype: np.dtype) -> Node:
    return build.source(_ELEMENT, (), dtype, default_placement(current_fleet().mesh, (), 0))


def _trace(function: Callable[..., Any], args: Sequence[Any], nout: int) -> tuple[list[Node], list[Node]]:
    """The results, and in order the nodes between them and those arguments that are nodes."""
    returned = function(*(wrap(x) if isinstance(x, Node) else x for x in args))
    if nout > 1 and (not isinstance(returned, tuple | list) or len(returned) != nout):
        raise TypeError(f"the ufunc's function must return {nout} values, not {returned!r}")
    results = [as_node(value) for value in (returned if nout > 1 else [returned])]
    varying, steps = {x for x in args if isinstance(x, Node)}, []
    for node in topological(results, lambda node: node.is_known):
        if not varying.isdisjoint(node.inputs):
            varying.add(node)
            steps.append(node)
    for node in (*steps, *results):
        if node.shape or (node in varying and node.inputs and not isinstance(node.op, p.Elementwise | p.Pin)):
            raise TypeError(
                f"a ufunc's function must work on single elements, but it uses {node.op.name} "
                f"with shape {node.shape}: map it with sh.vmap instead"
            )
    return results, steps


def _kernel(step: Node) -> Any:
    return step.op.kernel if isinstance(step.op, p.Elementwise) else CAST


def apply_traced(function: Callable[..., Any], args: Sequence[ArrayLike], nout: int) -> list[Node]:
    """Repeats on whole arrays what `function` does to 0-d ones. Python's numbers reach it as they are."""
    has_array = any(type(x) not in WEAK for x in args)
    operands = [x if has_array and type(x) in WEAK else as_node(x) for x in args]
    elements = [_element(x.dtype) if isinstance(x, Node) else x for x in operands]
    whole = {element: x for element, x in zip(elements, operands) if isinstance(x, Node)}
    shape = build.broadcast_shape([x.shape for x in whole.values()])
    results, steps = _trace(function, elements, nout)
    for step in steps:
        whole[step] = build.elementwise(_kernel(step), [whole.get(x, x) for x in step.inputs], step.dtype)
    return [build.broadcast(whole.get(result, result), shape) for result in results]


def traced_dtype(function: Callable[..., Any], dtype: np.dtype) -> np.dtype:
    """Of the result for two elements of `dtype`."""
    return _trace(function, [_element(dtype), _element(dtype)], 1)[0][0].dtype


def traced_formula(function: Callable[..., Any], dtype: np.dtype) -> Formula:
    """`function` of two elements of `dtype`, as a kernel."""
    operands = [_element(dtype), _element(dtype)]
    (result,), steps = _trace(function, operands, 1)
    varying = {*operands, *steps}
    constants = [x for x in dict.fromkeys([*(x for step in steps for x in step.inputs), result]) if x not in varying]
    if any(trace.active for x in constants for trace in x.traces):
        raise TypeError("a ufunc that folds cannot close over a value that a transform follows: use a Python loop")
    slots = {node: slot for slot, node in enumerate([*operands, *constants, *steps])}
    return Formula(
        tuple((value.tobytes(), value.dtype) for value in fetch_nodes(constants)),
        tuple((_kernel(step), tuple(slots[x] for x in step.inputs), step.dtype) for step in steps),
        slots[result],
        dtype,
    )
