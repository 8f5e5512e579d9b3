"""`vmap`: a function of one example as a function of many."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

from sharded import trees
from sharded.array import wrap
from sharded.autodiff import axes
from sharded.autodiff.batching import Batch, batch
from sharded.autodiff.moving import move_axis
from sharded.graph.node import Node
from sharded.ops.base.operands import as_node
from sharded.transforms.boundary import arrays_like, check_callable, fresh_handles, nodes_of

__all__ = ["vmap"]


def vmap(
    fun: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Any = None,
) -> Callable[..., Any]:
    """A function that maps `fun` over an axis of its arguments, calling it only once.

    Args:
        in_axes: The axis to map, or None for an argument that all examples share: one for all positional
            arguments, or a tuple with an entry or a tree for each. Keyword arguments are mapped along axis 0.
        out_axes: Where that axis goes in the results, in the same form.
        axis_name: A name by which `psum` and the other collectives reach across the examples.
        axis_size: Their number, needed only if no argument is mapped.
        spmd_axis_name: Ignored, since the mapped axis keeps the sharding that it has.
    """
    check_callable(fun, "vmap")

    @functools.wraps(fun)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if isinstance(in_axes, tuple | list) and len(in_axes) != len(args):
            raise ValueError(f"in_axes has {len(in_axes)} entries, but there are {len(args)} positional arguments")
        given = fresh_handles((args, kwargs))
        leaves = trees.leaves(given)
        stacked = {
            number: _leading(as_node(leaves[number]), own)
            for number, own in enumerate(trees.spread_prefix((in_axes, 0), given))
            if own is not None
        }
        axis = axes.Axis(axis_name, _common_size([x.shape[0] for x in stacked.values()], axis_size))
        for number, x in stacked.items():
            leaves[number] = wrap(axes.spread(axis, x), is_value=False)
        args, kwargs = trees.with_leaves(given, leaves)
        with axes.opened([axis]):
            result = fun(*args, **kwargs)
        targets = trees.spread_prefix(out_axes, result)
        return arrays_like(result, map(_delivered, batch(axis, nodes_of(result)), targets))

    return mapped


def _position(axis: Any, ndim: int, name: str) -> int:
    if not -ndim <= operator.index(axis) < ndim:
        raise ValueError(f"{name} asks for axis {axis} of an array with {ndim} dimensions: None leaves one unmapped")
    return axis % ndim


def _leading(x: Node, axis: int) -> Node:
    return move_axis(x, _position(axis, x.ndim, "in_axes"), 0)


def _common_size(lengths: list[int], axis_size: int | None) -> int:
    lengths = lengths if axis_size is None else [*lengths, operator.index(axis_size)]
    if not lengths:
        raise ValueError("vmap needs at least one mapped argument in in_axes, or an axis_size")
    if len(set(lengths)) > 1:
        raise ValueError(f"vmap needs mapped axes of one length, but they have lengths {lengths}: check in_axes")
    return lengths[0]


def _delivered(result: Batch, axis: int | None) -> Node:
    if axis is not None:
        return move_axis(result.rows, 0, _position(axis, result.node.ndim + (not result.mapped), "out_axes"))
    if result.mapped:
        raise ValueError("out_axes is None for a result that differs between examples: give it an axis")
    return result.node
