"""Sorting along an axis. Every sort is stable, so the layout never decides a tie."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, wrap
from sharded.autodiff.moving import flip
from sharded.autodiff.tracing import stopped
from sharded.graph import build
from sharded.graph.node import Node
from sharded.kernels.dtypes import infinity, kind_of
from sharded.kernels.elementwise import BITCAST
from sharded.ops.base.array_steps import (
    along,
    as_fibers,
    converted,
    positions,
    reshaped,
    with_axis,
    with_length,
)
from sharded.ops.base.operands import ArrayLike, as_node
from sharded.ops.indexing.indexing import take_along_axis

__all__ = ["argpartition", "argsort", "lexsort", "partition", "sort", "sort_complex", "top_k"]

Fields = str | Sequence[str] | None
_LONGEST_HEAT = 1 << 14
"""`top_k` selects among stretches of at most this length, which a kernel can take whole under any limit."""


def take_in_fibers(x: ArrayLike, indices: ArrayLike, axis: int) -> Array:
    """Clips the indices into range, so that no check need run."""
    return take_along_axis(x, indices, axis, mode="clip")


def sorted_by(keys: Array, axis: int, *arrays: Array | None) -> list[Array]:
    """Arrays of the keys' shape in the order that sorts them, from one sort. None stands for the indices."""
    inputs = list(dict.fromkeys(as_node(x) for x in (keys, *arrays) if x is not None))
    numbers = [None if x is None else inputs.index(as_node(x)) for x in arrays]
    gives = list(dict.fromkeys(numbers))
    results = build.sort_by(inputs[0], inputs[1:], axis, gives)
    return [wrap(results[gives.index(number)]) for number in numbers]


def _keys(x: Node, kind: str | None, order: Fields, stable: bool | None) -> Node:
    """Records compare field by field, so `order` relabels the same bytes with those fields first."""
    np.empty(0, x.dtype).sort(kind=kind, order=order, stable=stable)  # type: ignore[arg-type]  # NumPy's errors
    if order is None or x.dtype.names is None:
        return x
    names = list(dict.fromkeys([*([order] if isinstance(order, str) else order), *x.dtype.names]))
    return build.elementwise(BITCAST, [x], x.dtype[names])


def sort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: str | None = None,
    order: Fields = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Array:
    """A sorted copy. NaN counts as the largest value, and equal elements keep their order."""
    fibers, axis = with_axis(a, axis)
    x = flip(as_node(fibers), axis) if descending else as_node(fibers)
    (result,) = sorted_by(wrap(_keys(x, kind, order, stable)), axis, wrap(x))
    return wrap(flip(as_node(result), axis)) if descending else result


def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: str | None = None,
    order: Fields = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Array:
    """The indices that `sort` takes the elements from."""
    x, axis = as_fibers(a, axis)
    keys = _keys(as_node(x), kind, order, stable)
    if not descending:
        return wrap(build.sort(keys, axis, indices=True))
    return keys.shape[axis] - 1 - wrap(flip(build.sort(flip(keys, axis), axis, indices=True), axis))


def lexsort(keys: ArrayLike, axis: int = -1) -> Array:
    """The indices that sort by the last key, with ties decided by the keys before it."""
    columns = [as_node(key) for key in keys]
    if not columns:
        raise TypeError("need sequence of keys with len > 0 in lexsort")
    if len(shapes := dict.fromkeys(key.shape for key in columns)) > 1:
        raise ValueError(f"all keys need to be the same shape, but they have {list(shapes)}")
    if not columns[0].ndim and axis in (0, -1):
        return wrap(build.scalar(0, build.INDEX, columns[0].placement.fleet))
    axis = normalize_axis_index(axis, columns[0].ndim)
    first, *others = map(wrap, columns)
    order, *carried = sorted_by(first, axis, None, *others[:1])  # to carry them all would move each at every sort
    for key in others:
        (order,) = sorted_by(carried.pop() if carried else take_in_fibers(key, order, axis), axis, order)
    return order


def _check_partition(result: Array, kth: ArrayLike, axis: int | None, kind: Any) -> Array:
    np.empty(1).partition(0, kind=kind)  # NumPy's errors
    ranks, length = np.asarray(kth), result.shape[axis or 0]
    if ranks.dtype.kind == "b" or ranks.ndim > 1:
        raise ValueError(f"kth must be an integer or a 1-d sequence of them, not {kth!r}")
    if ranks.dtype.kind not in "iu":
        raise TypeError(f"Partition index must be integer, not {ranks.dtype}")
    if result.size and ((ranks < -length) | (ranks >= length)).any():
        raise ValueError(f"kth(={kth}) out of bounds ({length})")
    return result


def partition(
    a: ArrayLike, kth: ArrayLike, axis: int | None = -1, kind: str = "introselect", order: Fields = None
) -> Array:
    """Puts element `kth` where a sort would. The rest is sorted too, so that the layout does not show.

    A slice of the result, such as the `k` least, is found without sorting the rest.
    """
    return _check_partition(sort(a, axis, order=order), kth, axis, kind)


def argpartition(
    a: ArrayLike, kth: ArrayLike, axis: int | None = -1, kind: str = "introselect", order: Fields = None
) -> Array:
    """The indices that `partition` takes the elements from."""
    return _check_partition(argsort(a, axis, order=order), kth, axis, kind)


def sort_complex(a: ArrayLike) -> Array:
    """Sorts along the last axis by real part and then imaginary part, as complex numbers."""
    x = as_node(sort(a))
    return wrap(build.cast(x, np.sort_complex(np.empty(0, x.dtype)).dtype))


def top_k(operand: ArrayLike, k: int, *, axis: int = -1) -> tuple[Array, Array]:
    """The `k` largest elements along an axis, largest first, and their indices, which are int32 as in JAX.

    NaN counts as the largest, and of equal elements the first comes first. Devices exchange only their own `k` largest.
    """
    x = as_node(operand)
    axis = normalize_axis_index(axis, x.ndim)
    if kind_of(x.dtype) not in "biuf":
        raise TypeError(f"top_k needs real numbers, not {x.dtype}")
    k, length = operator.index(k), x.shape[axis]
    if not 0 <= k <= length:
        raise ValueError(f"top_k needs a k from 0 to the length of the axis, {length}, not {k}")
    values, indices = _largest(x, k, axis)
    return values, converted(indices, np.int32) if length <= 2**31 else indices


def _largest(x: Node, k: int, axis: int) -> tuple[Array, Array]:
    """In heats that each lie on one device, and then among their winners."""
    length, shards = x.shape[axis], x.placement.grid[axis]
    heats = shards * max(1, -(-length // (shards * max(_LONGEST_HEAT, 16 * k))))
    width = -(-length // heats)
    if heats == 1 or not x.size or not 0 < 2 * k <= width:
        indices = along(argsort(wrap(stopped(x)), axis, descending=True), axis, slice(k))
        return take_in_fibers(wrap(x), indices, axis), indices
    if extra := heats * width - length:  # coming last, these lose every tie
        least = -infinity(x.dtype) if kind_of(x.dtype) == "f" else 0 if x.dtype.kind == "b" else np.iinfo(x.dtype).min
        filler = build.full(least, with_length(x.shape, axis, extra), x.dtype, x.placement)
        x = build.concatenate([x, filler], axis)
    split = build.reshape(x, with_length(x.shape, axis, heats, width))
    values, indices = _largest(split, k, axis + 1)
    indices = indices + positions(split.shape, axis, split.placement) * width
    finalists = with_length(x.shape, axis, heats * k)
    whole = x.placement.with_axes(with_length(x.placement.axes, axis, ()))  # type: ignore[arg-type]
    values, indices = (wrap(build.pin(as_node(reshaped(own, finalists)), whole)) for own in (values, indices))
    values, order = _largest(as_node(values), k, axis)
    return values, take_in_fibers(indices, order, axis)
