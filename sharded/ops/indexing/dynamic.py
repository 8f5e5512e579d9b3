"""Slices of a fixed size whose starts may be computed, as in `jax.lax`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.ops.base.index_keys import as_index
from sharded.ops.base.operands import ArrayLike, as_array, as_lengths, as_node
from sharded.sharding.box import Shape

__all__ = [
    "dynamic_index_in_dim",
    "dynamic_slice",
    "dynamic_slice_in_dim",
    "dynamic_update_index_in_dim",
    "dynamic_update_slice",
    "dynamic_update_slice_in_dim",
]


def _starts(given: Any, part: Shape, shape: Shape, wraps: bool | Sequence[bool]) -> list[int | Node]:
    """For each axis: the start within bounds if the driver has it, and else a node."""
    if len(part) != len(shape) or any(not 0 <= own <= length for own, length in zip(part, shape)):
        raise TypeError(f"a slice of shape {part} does not fit in an array of shape {shape}")
    if not isinstance(given, tuple | list) and getattr(given, "ndim", None) != 1:
        raise ValueError("start_indices must be a sequence or a 1-d array, with an integer for each axis")
    flags = list(wraps) if isinstance(wraps, Sequence) else [wraps] * len(shape)
    if not len(given) == len(flags) == len(shape):
        raise ValueError(
            f"an array of shape {shape} needs {len(shape)} of start_indices and of allow_negative_indices, "
            f"not {len(given)} and {len(flags)}"
        )
    starts: list[int | Node] = []
    for axis, (own, length, flag) in enumerate(zip(part, shape, flags)):
        item = given[axis]  # iterating would compute an array
        index = np.asarray(max(-length - 1, min(item, length))) if type(item) is int else as_index(item)
        if index.ndim or index.dtype.kind not in "iu":
            raise TypeError(f"a start must be one integer, not of dtype {index.dtype} and shape {index.shape}")
        if isinstance(index, np.ndarray):
            starts.append(max(0, min(int(index) + length * (flag and int(index) < 0), length - own)))
        else:
            starts.append(0 if own == length or 0 in part else as_node(index if flag else index * (index > 0)))
    return starts


def dynamic_slice(
    operand: ArrayLike,
    start_indices: ArrayLike,
    slice_sizes: Sequence[int],
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Array:
    """A copy of the box of shape `slice_sizes` at `start_indices`, which may be lazy or traced integers.

    A negative start counts from the end. A box that would pass an end is moved back inside the array.
    """
    x, shape = as_node(operand), as_lengths(slice_sizes)
    starts = _starts(start_indices, shape, x.shape, allow_negative_indices)
    spans = zip(starts, shape, x.shape)
    x = build.take_box(x, [range(own, own + n) if isinstance(own, int) else range(length) for own, n, length in spans])
    computed = {axis: own for axis, own in enumerate(starts) if isinstance(own, Node)}
    return wrap(build.dynamic_slice(x, computed, shape))


def dynamic_update_slice(
    operand: ArrayLike,
    update: ArrayLike,
    start_indices: ArrayLike,
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Array:
    """The array with `update`, in the array's dtype, at `start_indices`. Those are read as by `dynamic_slice`."""
    x = as_node(operand)
    piece = as_node(update, x.dtype)
    starts = _starts(start_indices, piece.shape, x.shape, allow_negative_indices)
    return wrap(build.dynamic_update(x, piece, dict(enumerate(starts))), is_value=False)


def _along(x: Array, axis: int, item: Any, others: Sequence[Any]) -> list[Any]:
    axis = normalize_axis_index(axis, x.ndim)
    return [*others[:axis], item, *others[axis + 1 :]]


def dynamic_slice_in_dim(
    operand: ArrayLike, start_index: ArrayLike, slice_size: int, axis: int = 0, *, allow_negative_indices: bool = True
) -> Array:
    """`dynamic_slice` along one axis."""
    x = as_array(operand)
    starts, sizes = _along(x, axis, start_index, [0] * x.ndim), _along(x, axis, operator.index(slice_size), x.shape)
    return dynamic_slice(x, starts, sizes, allow_negative_indices=allow_negative_indices)


def dynamic_index_in_dim(
    operand: ArrayLike, index: ArrayLike, axis: int = 0, keepdims: bool = True, *, allow_negative_indices: bool = True
) -> Array:
    """The slice at one index along an axis, which stays with length 1 if `keepdims`."""
    part = dynamic_slice_in_dim(operand, index, 1, axis, allow_negative_indices=allow_negative_indices)
    return part if keepdims else wrap(build.reshape(as_node(part), tuple(np.delete(part.shape, axis).tolist())))


def dynamic_update_slice_in_dim(
    operand: ArrayLike, update: ArrayLike, start_index: ArrayLike, axis: int, *, allow_negative_indices: bool = True
) -> Array:
    """`dynamic_update_slice` along one axis."""
    x = as_array(operand)
    starts = _along(x, axis, start_index, [0] * x.ndim)
    return dynamic_update_slice(x, update, starts, allow_negative_indices=allow_negative_indices)


def dynamic_update_index_in_dim(
    operand: ArrayLike, update: ArrayLike, index: ArrayLike, axis: int, *, allow_negative_indices: bool = True
) -> Array:
    """The array with the slice at one index replaced. `update` may lack that axis."""
    x = as_array(operand)
    piece = as_node(update, x.dtype)
    if piece.ndim == x.ndim - 1:
        piece = build.expand_dims(piece, [normalize_axis_index(axis, x.ndim)])
    return dynamic_update_slice_in_dim(x, wrap(piece), index, axis, allow_negative_indices=allow_negative_indices)
