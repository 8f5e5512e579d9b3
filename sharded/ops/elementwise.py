"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

from typing import Any

import numpy as np

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.kernels.elementwise import WHERE
from sharded.ops import ufuncs
from sharded.ops.operands import (
    BOOL,
    ArrayLike,
    DTypeLike,
    as_array,
    as_node,
    cast_dtype,
    deliver,
    new_node,
    promoted,
)

__all__ = ["astype", "clip", "where"]


def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x` where the condition holds, and `y` elsewhere."""
    yes, no = promoted(x, y)
    return wrap(build.elementwise(WHERE, [as_node(condition, BOOL), yes, no], yes.dtype), is_value=False)


def astype(x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = True, device: Any = None) -> Array:
    """The array converted to another dtype."""
    array = as_array(x)
    if not copy and device is None and cast_dtype(array.dtype, dtype) == array.dtype:
        return array
    return wrap(new_node(array, np.dtype(dtype), device), is_value=array._is_value)


def clip(
    a: ArrayLike,
    a_min: ArrayLike = None,
    a_max: ArrayLike = None,
    out: Any = None,
    *,
    min: ArrayLike = None,
    max: ArrayLike = None,
) -> Array:
    """Limits the values to an interval. A bound of None is no bound."""
    x = as_array(a)
    low, high = a_min if min is None else min, a_max if max is None else max
    if x.dtype.kind in "iu":  # a Python integer beyond the dtype's range is no bound
        low = None if type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x.dtype).max else high
    x = x if low is None else ufuncs.maximum(x, low)
    return deliver(as_node(x if high is None else ufuncs.minimum(x, high)), out, "same_kind")
