"""Sorting along an axis. Every sort is stable, so the layout never decides a tie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.kernels.elementwise import BITCAST
from sharded.ops.base.array_steps import as_lanes, flipped, with_axis
from sharded.ops.base.operands import ArrayLike, as_node
from sharded.ops.indexing.indexing import take_along_axis

__all__ = ["argpartition", "argsort", "lexsort", "partition", "sort", "sort_complex"]

Fields = str | Sequence[str] | None


def take_in_lanes(x: ArrayLike, indices: ArrayLike, axis: int) -> Array:
    """Clips the indices into range, so that no check need run."""
    return take_along_axis(x, indices, axis, mode="clip")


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
    lanes, axis = with_axis(a, axis)
    x = as_node(lanes)
    keys = _keys(x, kind, order, stable)
    if keys is not x:
        return take_in_lanes(lanes, _sorting_order(keys, axis, descending), axis)
    if descending:
        return wrap(flipped(build.sort(flipped(x, axis), axis, indices=False), axis))
    return wrap(build.sort(x, axis, indices=False))


def _sorting_order(keys: Node, axis: int, descending: bool = False) -> Array:
    if not descending:
        return wrap(build.sort(keys, axis, indices=True))
    from_end = flipped(build.sort(flipped(keys, axis), axis, indices=True), axis)
    return keys.shape[axis] - 1 - wrap(from_end)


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
    x, axis = as_lanes(a, axis)
    return _sorting_order(_keys(as_node(x), kind, order, stable), axis, descending)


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
    order = _sorting_order(columns[0], axis)
    for key in columns[1:]:
        order = take_in_lanes(order, argsort(take_in_lanes(wrap(key), order, axis), axis), axis)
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
    """Puts element `kth` where a sort would. The rest is sorted too, so that the layout does not show."""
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
