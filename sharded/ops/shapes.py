"""The same elements in another shape or order of axes."""

from __future__ import annotations

from typing import Any

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.ops.operands import ArrayLike, as_node, broadcast_to_shape

__all__ = ["broadcast_to", "reshape", "transpose"]


def transpose(a: ArrayLike, axes: Any = None) -> Array:
    x = as_node(a)
    return wrap(build.transpose(x, range(x.ndim)[::-1] if axes is None else axes))


def reshape(a: ArrayLike, shape: Any) -> Array:
    return wrap(build.reshape(as_node(a), tuple(shape)))


def broadcast_to(a: ArrayLike, shape: Any) -> Array:
    return wrap(broadcast_to_shape(as_node(a), tuple(shape)))
