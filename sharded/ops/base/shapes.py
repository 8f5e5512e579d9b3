"""The same elements in another shape or order of axes. The results are views wherever NumPy's are."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.exceptions import AxisError
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from sharded.array import Array, node_of, reinterpret, wrap
from sharded.graph import build
from sharded.ops.base.dtype_views import imag, real
from sharded.ops.base.operands import (
    ArrayLike,
    Axes,
    as_array,
    as_axes,
    as_lengths,
    as_shape,
    broadcasts_to,
    is_sharded,
)
from sharded.ops.base.out_sharding import takes_out_sharding
from sharded.ops.base.strides import axis_order, is_dense, reshaped_strides, strides_of
from sharded.ops.base.views import Regrouping, Slicing, permutation
from sharded.sharding.box import Shape

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_shapes", "broadcast_to", "collapse",
    "expand_dims", "flip", "fliplr", "flipud", "imag", "isscalar", "matrix_transpose", "moveaxis", "ndim",
    "permute_dims", "ravel", "real", "reshape", "rollaxis", "rot90", "shape", "size", "squeeze", "swapaxes",
    "transpose",
]  # fmt: skip

_ALL, _REVERSED = slice(None), slice(None, None, -1)


def shape(a: ArrayLike) -> Shape:
    """The length of each axis."""
    if is_sharded(a):
        return as_array(a).shape
    return np.shape(a)


def ndim(a: ArrayLike) -> int:
    """The number of axes."""
    return len(shape(a))


def isscalar(element: Any) -> bool:
    """Whether it is a scalar, or a 0-d result such as `x.sum()` where NumPy would give one."""
    return element._is_value if isinstance(element, Array) else np.isscalar(element)


def size(a: ArrayLike, axis: Axes = None) -> int:
    """The number of elements, in all or along some axes."""
    lengths = shape(a)
    return math.prod(lengths[each] for each in as_axes(axis, len(lengths)))


def _permuted(x: Array, order: Sequence[int]) -> Array:
    return permutation(x.shape, order).of(x)


def _in_order(x: Array, order: Sequence[int]) -> Array:
    return x if list(order) == sorted(order) else _permuted(x, order)


def transpose(a: ArrayLike, axes: Any = None) -> Array:
    """A view with the axes in the given order, or reversed."""
    x = as_array(a)
    if axes is None:
        return _permuted(x, range(x.ndim)[::-1])
    if len(axes := tuple(axes) if isinstance(axes, Iterable) else (axes,)) != x.ndim:
        raise ValueError(f"axes don't match array: got {axes} for shape {x.shape}")
    return _permuted(x, normalize_axis_tuple(axes, x.ndim))


permute_dims = transpose


def matrix_transpose(x: ArrayLike, /) -> Array:
    """A view with the last two axes exchanged."""
    x = as_array(x)
    if x.ndim < 2:
        raise ValueError(f"Input array must be at least 2-dimensional, but it is {x.ndim}")
    return swapaxes(x, -1, -2)


def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Array:
    """A view with two axes exchanged."""
    x = as_array(a)
    first, second = normalize_axis_index(axis1, x.ndim, "axis1"), normalize_axis_index(axis2, x.ndim, "axis2")
    return _permuted(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def moveaxis(a: ArrayLike, source: Any, destination: Any) -> Array:
    """A view with some axes in new positions, and the others in their old order."""
    x = as_array(a)
    source = normalize_axis_tuple(source, x.ndim, "source")
    destination = normalize_axis_tuple(destination, x.ndim, "destination")
    if len(source) != len(destination):
        raise ValueError("`source` and `destination` arguments must have the same number of elements")
    moved, others = dict(zip(destination, source)), (axis for axis in range(x.ndim) if axis not in source)
    return _permuted(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


def rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Array:
    """A view with `axis` placed before the axis that is now at `start`."""
    x = as_array(a)
    axis = normalize_axis_index(axis, x.ndim)
    if not -x.ndim <= start <= x.ndim:
        raise AxisError(f"start must lie between {-x.ndim} and {x.ndim}, but it is {start}")
    start += x.ndim * (start < 0)
    return moveaxis(x, axis, start - (axis < start))


def _inferred(requested: Any, count: int) -> Shape:
    """The shape for `count` elements, with the one negative length filled in."""
    lengths = as_lengths(requested)
    unknown, known = sum(length < 0 for length in lengths), math.prod(length for length in lengths if length >= 0)
    if unknown > 1:
        raise ValueError("can only specify one unknown dimension")
    if (not known or count % known) if unknown else known != count:
        raise ValueError(f"cannot reshape array of size {count} into shape {lengths}")
    return tuple(count // known if length < 0 else length for length in lengths)


def _regrouped(x: Array, target: Shape, copy: bool | None) -> Array:
    strides = None if copy else reshaped_strides(x.shape, strides_of(x), target, x.itemsize)
    if strides is not None:
        return Regrouping(target).view(x, strides)
    if copy is False:
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    return wrap(build.reshape(node_of(x), target), is_value=False)


@takes_out_sharding
def reshape(a: ArrayLike, /, shape: Any, order: str | None = "C", *, copy: bool | None = None) -> Array:
    """The same elements in a new shape, in which one length may be -1. It is a view wherever NumPy's would be."""
    x = as_array(a)
    if order in ("K", "k"):
        raise ValueError("order 'K' is not permitted for reshaping")
    target, axes = _inferred(shape, x.size), axis_order(x, order)
    if order in ("F", "f") or axes != sorted(axes):
        return transpose(_regrouped(transpose(x), target[::-1], copy))
    return _regrouped(x, target, copy)


def set_shape(x: Array, shape: Any) -> None:
    """`x.shape = shape`."""
    if x._is_value:
        raise AttributeError("the shape of a scalar result cannot be set: use reshape")
    target = _inferred(shape, x.size)
    if (strides := reshaped_strides(x.shape, strides_of(x), target, x.itemsize)) is None:
        raise AttributeError(
            "Incompatible shape for in-place modification. Use `.reshape()` to make a copy with the desired shape."
        )
    if target != x.shape:
        reinterpret(x, Regrouping(target), Regrouping(x.shape), strides)


@takes_out_sharding
def ravel(a: ArrayLike, order: str | None = "C") -> Array:
    """The elements along one axis: a view if the array is contiguous in that order, and otherwise a copy."""
    x = as_array(a)
    axes = axis_order(x, order)
    return _regrouped(_in_order(x, axes), (x.size,), copy=not is_dense(x, axes))


def flatten(a: ArrayLike, order: str | None = "C") -> Array:
    """A copy of the elements along one axis."""
    x = as_array(a)
    return _regrouped(_in_order(x, axis_order(x, order)), (x.size,), copy=True)


def collapse(x: ArrayLike, start: int, stop: int | None = None) -> Array:
    """Merges the axes in `start:stop` into one."""
    x = as_array(x)
    first, last, _ = slice(start, stop).indices(x.ndim)
    if last < first:
        raise ValueError(f"cannot collapse axes {start}:{stop} of shape {x.shape}: stop comes before start")
    return reshape(x, (*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:]))


def squeeze(a: ArrayLike, axis: Axes = None) -> Array:
    """A view without the given axes of length 1, or without any."""
    x = as_array(a)
    if axis is None or (not x.ndim and axis in (0, -1)):
        dropped = tuple(each for each, length in enumerate(x.shape) if length == 1)
    else:
        dropped = normalize_axis_tuple(axis, x.ndim)
    if any(x.shape[each] != 1 for each in dropped):
        raise ValueError(f"cannot select an axis to squeeze out which has size not equal to one: shape is {x.shape}")
    kept = [each for each in range(x.ndim) if each not in dropped]
    axes = tuple((kept.index(each), 0, 1) if each in kept else (None, 0, 0) for each in range(x.ndim))
    return Slicing(axes, tuple(x.shape[each] for each in kept)).of(x)


def expand_dims(a: ArrayLike, axis: Any = 0) -> Array:
    """A view with new axes of length 1, at these positions of the result."""
    x = as_array(a)
    added = axis if isinstance(axis, tuple | list) else (axis,)
    count = x.ndim + len(added)
    added = normalize_axis_tuple(added, count)
    lengths = dict(zip((each for each in range(count) if each not in added), x.shape))
    return Slicing(tuple((each, 0, 1) for each in lengths), tuple(lengths.get(each, 1) for each in range(count))).of(x)


def _at_least(arrays: Sequence[ArrayLike], added: Sequence[tuple[int, ...]]) -> Any:
    """`added[n]` lists the new axes for an array that has `n`."""
    results = [expand_dims(x, added[x.ndim]) if x.ndim < len(added) else x for x in map(as_array, arrays)]
    return results[0] if len(results) == 1 else tuple(results)


def atleast_1d(*arys: ArrayLike) -> Any:
    """Each array with one axis or more."""
    return _at_least(arys, [(0,)])


def atleast_2d(*arys: ArrayLike) -> Any:
    """Each array with two axes or more. A vector becomes a row."""
    return _at_least(arys, [(0, 1), (0,)])


def atleast_3d(*arys: ArrayLike) -> Any:
    """Each array with three axes or more: `(n,)` becomes `(1, n, 1)`, and `(m, n)` becomes `(m, n, 1)`."""
    return _at_least(arys, [(0, 1, 2), (0, 2), (2,)])


def broadcast_shapes(*args: Any) -> Shape:
    """The shape that arrays of these shapes broadcast to."""
    return build.broadcast_shape(list(map(as_shape, args)))


@takes_out_sharding
def broadcast_to(array: ArrayLike, shape: Any, subok: bool = False) -> Array:
    """A read-only view that repeats the array to fill a shape."""
    x, target = as_array(array), as_shape(shape)
    if not broadcasts_to(x.shape, target):
        raise ValueError(f"cannot broadcast an array of shape {x.shape} to shape {target}")
    axes = tuple((axis, 0, 0 if axis is None else 1) for axis in build.broadcast_axes(x.shape, target))
    return Slicing(axes, target).of(x, writeable=False)


def broadcast_arrays(*args: ArrayLike, subok: bool = False) -> tuple[Array, ...]:
    """The arrays in their common shape. Those that had to be repeated are read-only views."""
    arrays = list(map(as_array, args))
    target = build.broadcast_shape([x.shape for x in arrays])
    return tuple(x if x.shape == target else broadcast_to(x, target) for x in arrays)


def flip(m: ArrayLike, axis: Axes = None) -> Array:
    """A view with the elements in reverse order along some axes, or along all."""
    x = as_array(m)
    flipped = as_axes(axis, x.ndim)
    return x[tuple([_REVERSED if each in flipped else _ALL for each in range(x.ndim)])] if x.ndim else wrap(node_of(x))


def _flip_axis(m: ArrayLike, axis: int) -> Array:
    x = as_array(m)
    if x.ndim <= axis:
        raise ValueError(f"Input must be >= {axis + 1}-d.")
    return flip(x, axis)


def flipud(m: ArrayLike) -> Array:
    """A view with the rows in reverse order."""
    return _flip_axis(m, 0)


def fliplr(m: ArrayLike) -> Array:
    """A view with the columns in reverse order."""
    return _flip_axis(m, 1)


def rot90(m: ArrayLike, k: int = 1, axes: Any = (0, 1)) -> Array:
    """A view turned by `k` right angles, from the first of two axes towards the second."""
    x = as_array(m)
    if len(axes := tuple(axes)) != 2:
        raise ValueError("len(axes) must be 2.")
    first, second = normalize_axis_tuple(axes, x.ndim, "axes")
    flipped = flip(x, [(), (second,), (first, second), (first,)][k % 4])
    return swapaxes(flipped, first, second) if k % 2 else flipped
