"""Joining and splitting arrays."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.ops.base import shapes
from sharded.ops.base.array_steps import along, flattened
from sharded.ops.base.driver.remembering import remembered
from sharded.ops.base.operands import WEAK, ArrayLike, DTypeLike, as_array, as_dtype, as_node, check_out, deliver
from sharded.sharding.layout import even_cuts

__all__ = [
    "append", "array_split", "block", "column_stack", "concat", "concatenate", "dsplit", "dstack", "hsplit",
    "hstack", "split", "stack", "unstack", "vsplit", "vstack",
]  # fmt: skip


def _join(parts: list[Node], axis: int, out: Any, dtype: DTypeLike, casting: Any) -> Array:
    if not parts[0].ndim:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = normalize_axis_index(axis, parts[0].ndim)
    outlines = [(part.ndim, *part.shape[:axis], *part.shape[axis + 1 :]) for part in parts]
    for position, outline in enumerate(outlines):
        if outline != outlines[0]:
            raise ValueError(
                f"all the input array dimensions except for the concatenation axis must match exactly, but the "
                f"array at index 0 has shape {parts[0].shape} and that at index {position} has {parts[position].shape}"
            )
    dtypes = {part.dtype for part in parts}
    if out is not None and dtype is not None:
        raise TypeError("concatenate() only takes `out` or `dtype`, not both")
    requested = dtype if out is None else check_out(out).dtype
    dtype = as_dtype(np.concatenate([np.empty(0, own) for own in dtypes], dtype=requested, casting=casting).dtype)
    return deliver(build.concatenate([build.cast(part, dtype) for part in parts], axis), out)


def _nodes(arrays: Iterable[ArrayLike], name: str) -> list[Node]:
    if parts := [as_node(x) for x in arrays]:
        return parts
    raise ValueError(f"need at least one array to {name}")


def _with_numbers_promoted(arrays: Iterable[ArrayLike], dtype: DTypeLike) -> list[ArrayLike]:
    """Python's numbers take the precision of `dtype`, or else that of the arrays beside them."""
    parts = [x if type(x) in WEAK else as_array(x) for x in arrays]
    dtypes = {x.dtype for x in parts if isinstance(x, Array)} if dtype is None else {dtype}
    return [x if isinstance(x, Array) else as_array(x, np.result_type(*dtypes, x)) for x in parts]


@remembered
def concatenate(
    arrays: Iterable[ArrayLike],
    /,
    axis: int | None = 0,
    out: Any = None,
    *,
    dtype: DTypeLike = None,
    casting: Any = "same_kind",
) -> Array:
    """Joins arrays along an axis that they have."""
    if axis is None:
        arrays, axis = map(flattened, _with_numbers_promoted(arrays, getattr(out, "dtype", dtype))), 0
    return _join(_nodes(arrays, "concatenate"), axis, out, dtype, casting)


concat = concatenate


@remembered
def stack(
    arrays: Iterable[ArrayLike],
    axis: int = 0,
    out: Any = None,
    *,
    dtype: DTypeLike = None,
    casting: Any = "same_kind",
) -> Array:
    """Joins arrays of one shape along a new axis."""
    parts = _nodes(arrays, "stack")
    if len(shapes := dict.fromkeys(part.shape for part in parts)) > 1:
        raise ValueError(f"all input arrays must have the same shape, but they have {list(shapes)}")
    axis = normalize_axis_index(axis, parts[0].ndim + 1)
    return _join([build.expand_dims(part, [axis]) for part in parts], axis, out, dtype, casting)


def _with_axes(x: Node, ndim: int) -> Node:
    """Adds leading axes until there are `ndim`."""
    return build.expand_dims(x, range(ndim - x.ndim))


@remembered
def vstack(tup: Iterable[ArrayLike], *, dtype: DTypeLike = None, casting: Any = "same_kind") -> Array:
    """Joins arrays along their first axis. Vectors become rows."""
    return _join([_with_axes(part, 2) for part in _nodes(tup, "concatenate")], 0, None, dtype, casting)


@remembered
def hstack(tup: Iterable[ArrayLike], *, dtype: DTypeLike = None, casting: Any = "same_kind") -> Array:
    """Joins arrays along their second axis, or vectors end to end."""
    parts = [_with_axes(part, 1) for part in _nodes(tup, "concatenate")]
    return _join(parts, min(parts[0].ndim - 1, 1), None, dtype, casting)


def dstack(tup: Iterable[ArrayLike]) -> Array:
    """Joins arrays along their third axis."""
    parts = [_with_axes(part, 2) for part in _nodes(tup, "concatenate")]
    return _join([x if x.ndim > 2 else build.expand_dims(x, [2]) for x in parts], 2, None, None, "same_kind")


@remembered
def column_stack(tup: Iterable[ArrayLike]) -> Array:
    """Joins arrays along their second axis. Vectors become columns."""
    parts = [x if x.ndim > 1 else build.reshape(x, (x.size, 1)) for x in _nodes(tup, "concatenate")]
    return _join(parts, 1, None, None, "same_kind")


def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Array:
    """A copy with `values` at the end. Without an axis, both are flattened."""
    return concatenate([as_array(arr), as_array(values)], axis)


def _block(nested: Any) -> tuple[Node, int]:
    """The array that nested lists make, and how deep they are."""
    if isinstance(nested, tuple):
        raise TypeError("block arranges lists only: a tuple is neither a list of blocks nor a block")
    if not isinstance(nested, list):
        return as_node(nested), 0
    if not nested:
        raise ValueError("a list of blocks cannot be empty")
    parts, depths = zip(*map(_block, nested))
    if len(set(depths)) > 1:
        raise ValueError(f"List depths are mismatched: the items of one list have depths {depths}")
    depth = depths[0] + 1
    ndim = max(depth, *(part.ndim for part in parts))
    return as_node(_join([_with_axes(part, ndim) for part in parts], -depth, None, None, "same_kind")), depth


def block(arrays: Any) -> Array:
    """Assembles an array from nested lists of blocks. The innermost lists run along the last axis."""
    return wrap(_block(arrays)[0], is_value=False)


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices along an axis, as views."""
    array = as_array(x)
    if not array.ndim:
        raise ValueError("Input array must be at least 1-d.")
    axis = normalize_axis_index(axis, array.ndim)
    return tuple(along(array, axis, index) for index in range(array.shape[axis]))


def array_split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Views between the given indices, or that many views of nearly equal length."""
    x = as_array(ary)
    axis = normalize_axis_index(axis, x.ndim)
    if not shapes.ndim(indices_or_sections):
        if (count := int(indices_or_sections)) <= 0:
            raise ValueError("number sections must be larger than 0.")
        cuts = list(even_cuts(x.shape[axis], count))
    else:
        cuts = [0, *map(operator.index, np.asarray(indices_or_sections)), x.shape[axis]]
    return [along(x, axis, slice(*ends)) for ends in itertools.pairwise(cuts)]


def split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Views between the given indices, or that many views of equal length."""
    x = as_array(ary)
    if not shapes.ndim(indices_or_sections) and x.shape[axis] % int(indices_or_sections):
        raise ValueError("array split does not result in an equal division: use array_split")
    return array_split(x, indices_or_sections, axis)


def _splittable(ary: ArrayLike, name: str, ndim: int) -> Array:
    if (x := as_array(ary)).ndim < ndim:
        raise ValueError(f"{name} only works on arrays of {ndim} or more dimensions")
    return x


def vsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """Splits along the first axis."""
    return split(_splittable(ary, "vsplit", 2), indices_or_sections, 0)


def hsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """Splits along the second axis, or a vector along its only one."""
    x = _splittable(ary, "hsplit", 1)
    return split(x, indices_or_sections, min(x.ndim - 1, 1))


def dsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """Splits along the third axis."""
    return split(_splittable(ary, "dsplit", 3), indices_or_sections, 2)
