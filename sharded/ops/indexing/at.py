"""`x.at[index]`: indexed reads and updates that leave `x` as it is, as in JAX."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.kernels.dtypes import kind_of
from sharded.ops.base.array_steps import replaced, with_length
from sharded.ops.base.gather_scatter import Points, common_shape, expand_masks, index_range
from sharded.ops.base.index_keys import Key, parse_key
from sharded.ops.base.operands import INDEX, ArrayLike, as_array, as_node
from sharded.ops.base.out_sharding import takes_out_sharding
from sharded.ops.base.subscripts import as_update, read, written
from sharded.ops.indexing.coordinates import as_integers
from sharded.sharding.box import whole

_MODES = (None, "promise_in_bounds", "clip", "drop", "fill")


def default_fill(dtype: np.dtype) -> Any:
    """What JAX reads where an index is out of bounds."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max
    return {"f": np.nan, "c": np.nan, "b": True, "m": "NaT", "M": "NaT"}.get(kind_of(dtype), np.zeros((), dtype))


def _clipped(key: Key, wrap_negative: bool) -> tuple[list[Array], Array]:
    """The nearest indices within bounds, and which points lay outside them."""
    indices, outside = [], []
    for (given, _), axis in zip(expand_masks(key), key.axes):
        index, length = as_array(as_integers(given)), key.slicing.shape[axis]
        index = index + (index < 0) * length if wrap_negative else index
        indices.append(index.clip(0, max(length - 1, 0)))
        outside.append((index < 0) | (index >= length))
    common_shape(indices)
    return indices, functools.reduce(operator.or_, outside)


def _padded(x: Node, axes: list[int]) -> Node:
    """With a slice of zeros at the end of each of `axes`, for the points that are out of bounds."""
    for axis in axes:
        shape = with_length(x.shape, axis, 1)
        x = build.concatenate([x, build.broadcast(as_node(np.zeros((), x.dtype)), shape)], axis)
    return x


def _empty_axes(key: Key) -> list[int]:
    return [axis for axis in key.axes if not key.slicing.shape[axis]]


class At:
    """`x.at[index]` names elements, and its methods read them or give an updated copy of `x`."""

    __slots__ = ("_x",)

    def __init__(self, x: Array) -> None:
        self._x = x

    def __getitem__(self, index: Any) -> Indexed:
        return Indexed(self._x, index)


class Indexed:
    """Elements of an array. An update applies once for each time that its index appears.

    Every method takes a `mode` for indices that are out of bounds. By default they raise `IndexError`. "clip"
    takes the nearest element; "drop" and "fill" skip the update, and read `fill_value`. JAX's hints
    `indices_are_sorted` and `unique_indices` are accepted and change nothing.
    """

    __slots__ = ("_index", "_x")

    def __init__(self, x: Array, index: Any) -> None:
        self._x, self._index = x, index

    def _parse(
        self,
        mode: str | None = None,
        wrap_negative_indices: bool = True,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
    ) -> tuple[Key, tuple[list[Array], Array | None] | None]:
        """The key and, if the mode forgives bad indices, the clipped ones and which points to leave out."""
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, not {mode!r}")
        strict = mode in _MODES[:2]
        if strict and not wrap_negative_indices:
            raise ValueError("wrap_negative_indices=False needs a mode: 'clip', 'drop' or 'fill'")
        key = parse_key(self._x.shape, self._index, check_integers=strict)
        if strict or all(pick.is_mask for pick in key.picks):
            return key, None
        indices, outside = _clipped(key, wrap_negative_indices)
        if mode == "clip" and _empty_axes(key) and outside.size:
            raise IndexError(f"cannot clip an index to an axis of length 0, in shape {self._x.shape}")
        return key, (indices, None if mode == "clip" else outside)

    @takes_out_sharding
    def get(self, *, fill_value: Any = None, **options: Any) -> Array:
        """A copy of the elements."""
        (key, forgiven), x = self._parse(**options), node_of(self._x)
        if forgiven is None:
            return wrap(read(x, key))
        indices, outside = forgiven
        taken = wrap(Points(indices, key.axes, key.position).read(_padded(key.slicing(x), _empty_axes(key))))
        if outside is None:
            return taken
        trailing = (None,) * (taken.ndim - key.position - outside.ndim)
        return replaced(taken, outside[..., *trailing], default_fill(x.dtype) if fill_value is None else fill_value)

    def _update(self, combine: np.ufunc | None, values: ArrayLike, options: dict[str, Any]) -> Array:
        (key, forgiven), x = self._parse(**options), node_of(self._x)
        value = as_update(values, x.dtype, combine)
        if forgiven is None:
            return wrap(build.pin(written(x, key, value, combine), x.placement), is_value=False)
        (indices, outside), sliced = forgiven, key.slicing(x)
        if outside is not None:
            indices[0] = replaced(indices[0], outside, sliced.shape[key.axes[0]])
            sliced = _padded(sliced, list({key.axes[0], *_empty_axes(key)}))
        sliced = Points(indices, key.axes, key.position).write(sliced, value, combine)
        result = key.slicing.write(x, build.take_box(sliced, whole(key.slicing.shape)))
        return wrap(build.pin(result, x.placement), is_value=False)

    @takes_out_sharding
    def set(self, values: ArrayLike, **options: Any) -> Array:
        """The array with these elements replaced. Where an index repeats, the last value stays."""
        return self._update(None, values, options)

    @takes_out_sharding
    def add(self, values: ArrayLike, **options: Any) -> Array:
        """The array with `values` added to these elements."""
        return self._update(np.add, values, options)

    @takes_out_sharding
    def subtract(self, values: ArrayLike, **options: Any) -> Array:
        """The array with `values` subtracted from these elements."""
        return self._update(np.subtract, values, options)

    @takes_out_sharding
    def multiply(self, values: ArrayLike, **options: Any) -> Array:
        """The array with these elements multiplied by `values`."""
        return self._update(np.multiply, values, options)

    mul = multiply

    def _products(self, values: ArrayLike, options: dict[str, Any]) -> Array:
        """For each element, the product of the values that are aimed at it."""
        x = node_of(self._x)
        dtype = np.result_type(x.dtype, as_update(values, x.dtype, np.multiply).dtype)
        return Indexed(wrap(build.full(1, x.shape, dtype, x.placement)), self._index).multiply(values, **options)

    @takes_out_sharding
    def divide(self, values: ArrayLike, **options: Any) -> Array:
        """The array with these elements divided by `values`. Integers become floats."""
        return self._x / self._products(values, options)

    @takes_out_sharding
    def power(self, values: ArrayLike, **options: Any) -> Array:
        """The array with these elements raised to the power of `values`."""
        return self._x ** self._products(values, options)

    @takes_out_sharding
    def min(self, values: ArrayLike, **options: Any) -> Array:
        """The array with these elements lowered to `values`, where those are less."""
        return self._update(np.minimum, values, options)

    @takes_out_sharding
    def max(self, values: ArrayLike, **options: Any) -> Array:
        """The array with these elements raised to `values`, where those are greater."""
        return self._update(np.maximum, values, options)

    def apply(self, func: Callable[[Array], ArrayLike], **options: Any) -> Array:
        """The array with an elementwise function applied to these elements."""
        x = node_of(self._x)
        visits = Indexed(wrap(build.full(0, x.shape, INDEX, x.placement)), self._index).add(1, **options)
        result = wrap(x, is_value=False)
        for done in range(index_range(visits)[1] if x.size else 0):
            result = replaced(result, visits > done, func(result))
        return result
