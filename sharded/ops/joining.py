"""Joining and splitting arrays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array
from sharded.graph import build
from sharded.graph.node import Node
from sharded.ops.operands import ArrayLike, DTypeLike, as_dtype, as_node, check_out, deliver

__all__ = ["concat", "concatenate", "stack"]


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
    parts = _nodes(arrays, "concatenate")
    if axis is None:
        parts, axis = [build.reshape(part, (part.size,)) for part in parts], 0
    return _join(parts, axis, out, dtype, casting)


concat = concatenate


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
