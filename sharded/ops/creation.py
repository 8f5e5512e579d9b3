"""New arrays. Constants and ranges are generated where they are used, and take no memory until then."""

from __future__ import annotations

from typing import Any

import numpy as np

from sharded.array import Array, current_fleet, wrap
from sharded.graph import build
from sharded.ops.operands import ArrayLike, DTypeLike, as_dtype, as_shape, new_node, new_placement

__all__ = ["arange", "asarray", "full", "ones", "zeros"]


def asarray(a: ArrayLike, dtype: DTypeLike = None, *, device: Any = None) -> Array:
    if isinstance(a, Array) and device is None and (dtype is None or a.dtype == dtype):
        return a
    return wrap(new_node(a, dtype, device), is_value=False)


def full(shape: Any, fill_value: ArrayLike, dtype: DTypeLike = None, *, device: Any = None) -> Array:
    shape, dtype = as_shape(shape), as_dtype(np.asarray(fill_value, dtype).dtype)
    return wrap(build.full(fill_value, shape, dtype, new_placement(shape, dtype, device)), is_value=False)


def zeros(shape: Any, dtype: DTypeLike = float, *, device: Any = None) -> Array:
    return full(shape, np.zeros((), dtype), device=device)


def ones(shape: Any, dtype: DTypeLike = float, *, device: Any = None) -> Array:
    return full(shape, np.ones((), dtype), device=device)


def arange(stop: int) -> Array:
    return wrap(build.iota(stop, current_fleet()))
