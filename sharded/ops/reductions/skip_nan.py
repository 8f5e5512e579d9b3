"""The reductions that leave NaN out."""

from __future__ import annotations

from typing import Any

import numpy as np

from sharded.array import Array, wrap
from sharded.kernels.dtypes import infinity, kind_of
from sharded.ops.base import elementwise, ufuncs
from sharded.ops.base.operands import ArrayLike, Axes, DTypeLike, as_array, as_node, deliver
from sharded.ops.base.ufunc_reduce import UNSET, reduce_by, refuse_where, where_mask
from sharded.ops.reductions import reductions

__all__ = ["nanargmax", "nanargmin", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd", "nansum", "nanvar"]


def replace_nan(a: ArrayLike, value: float) -> Array:
    x = as_array(a)
    return elementwise.where(ufuncs.isnan(x), value, x) if kind_of(x.dtype) in "fc" else x


def _counted(x: Array, where: ArrayLike, dtype: DTypeLike, out: Any) -> ArrayLike:
    """The mask of the elements that a moment takes in."""
    if kind_of(x.dtype) not in "fc":
        return where
    for name, requested in [("dtype", dtype), ("out", getattr(out, "dtype", None))]:
        if requested is not None and kind_of(np.dtype(requested)) not in "fc":
            raise TypeError(f"If a is inexact, then {name} must be inexact")
    mask = where_mask(where, as_node(x))
    return ~ufuncs.isnan(x) if mask is None else ~ufuncs.isnan(x) & wrap(mask)


def nansum(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = UNSET,
    where: ArrayLike = True,
) -> Array:
    """The sum over the given axes, with NaN as zero."""
    return reductions.sum(replace_nan(a, 0), axis, dtype, out, keepdims, initial, where)


def nanprod(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = UNSET,
    where: ArrayLike = True,
) -> Array:
    """The product over the given axes, with NaN as one."""
    return reductions.prod(replace_nan(a, 1), axis, dtype, out, keepdims, initial, where)


def nanmin(
    a: ArrayLike,
    axis: Axes = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = UNSET,
    where: ArrayLike = True,
) -> Array:
    """The least element that is not NaN, over the given axes."""
    return reduce_by(np.fmin, a, axis, None, out, keepdims, initial, where)


def nanmax(
    a: ArrayLike,
    axis: Axes = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = UNSET,
    where: ArrayLike = True,
) -> Array:
    """The greatest element that is not NaN, over the given axes."""
    return reduce_by(np.fmax, a, axis, None, out, keepdims, initial, where)


def nanmean(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Array:
    """The mean of the elements that are not NaN, over the given axes."""
    x = as_array(a)
    return reductions.mean(x, axis, dtype, out, keepdims, where=_counted(x, where, dtype, out))


def nanvar(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike = UNSET,
    correction: float = UNSET,
) -> Array:
    """The variance of the elements that are not NaN, over the given axes."""
    x, ddof = as_array(a), reductions.lost_degrees(ddof, correction)
    mask = _counted(x, where, dtype, out)
    variance = reductions.var(x, axis, dtype, None, ddof, keepdims, where=mask, mean=mean)
    if ddof and kind_of(x.dtype) in "fc":
        variance = elementwise.where(reductions.sum(mask, axis, keepdims=keepdims) > ddof, variance, np.nan)
    return deliver(as_node(variance), out)


def nanstd(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike = UNSET,
    correction: float = UNSET,
) -> Array:
    """The standard deviation of the elements that are not NaN, over the given axes."""
    variance = nanvar(a, axis, dtype, out, ddof, keepdims, where=where, mean=mean, correction=correction)
    return deliver(as_node(ufuncs.sqrt(variance), variance.dtype), out)


def _locate(largest: bool, a: ArrayLike, axis: int | None, out: Any, keepdims: bool) -> Array:
    x, find = as_array(a), reductions.argmax if largest else reductions.argmin
    if kind_of(x.dtype) not in "fc":
        return find(x, axis, out, keepdims=keepdims)
    index = as_node(find(replace_nan(x, -infinity(x.dtype) if largest else infinity(x.dtype)), axis, keepdims=keepdims))
    is_all_nan = reductions.all(ufuncs.isnan(x), axis, keepdims=keepdims)
    return deliver(refuse_where(is_all_nan, index, ValueError, "All-NaN slice encountered"), out)


def nanargmax(a: ArrayLike, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Array:
    """The index of the greatest element that is not NaN. A fiber of only NaN raises `ValueError` when computed."""
    return _locate(True, a, axis, out, keepdims)


def nanargmin(a: ArrayLike, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Array:
    """The index of the least element that is not NaN. A fiber of only NaN raises `ValueError` when computed."""
    return _locate(False, a, axis, out, keepdims)
