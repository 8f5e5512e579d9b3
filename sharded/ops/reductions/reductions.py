"""Sums, extremes and moments over axes."""

from __future__ import annotations

import operator
import warnings
from typing import Any

import numpy as np

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.kernels.dtypes import finfo, is_narrow, kind_of
from sharded.kernels.monoids import ArgExtremum, Variance, widened
from sharded.ops.base import elementwise, ufuncs
from sharded.ops.base.driver.remembering import remembered
from sharded.ops.base.operands import (
    BOOL,
    INDEX,
    ArrayLike,
    Axes,
    DTypeLike,
    as_array,
    as_axes,
    as_dtype,
    as_node,
    check_out,
    deliver,
)
from sharded.ops.base.ufunc_reduce import (
    UNSET,
    deliver_reduced,
    fiber_length,
    reduce_by,
    reduce_nodes,
    reduced_axes,
    reduced_to,
    where_mask,
)

__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "count_nonzero",
    "max",
    "mean",
    "min",
    "prod",
    "ptp",
    "std",
    "sum",
    "var",
]


def sum(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = UNSET,
    where: ArrayLike = True,
) -> Array:
    """The sum over the given axes."""
    return reduce_by(np.add, a, axis, dtype, out, keepdims, initial, where)


def prod(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = UNSET,
    where: ArrayLike = True,
) -> Array:
    """The product over the given axes."""
    return reduce_by(np.multiply, a, axis, dtype, out, keepdims, initial, where)


def min(
    a: ArrayLike,
    axis: Axes = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = UNSET,
    where: ArrayLike = True,
) -> Array:
    """The least element over the given axes. NaN propagates."""
    return reduce_by(np.minimum, a, axis, None, out, keepdims, initial, where)


def max(
    a: ArrayLike,
    axis: Axes = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = UNSET,
    where: ArrayLike = True,
) -> Array:
    """The greatest element over the given axes. NaN propagates."""
    return reduce_by(np.maximum, a, axis, None, out, keepdims, initial, where)


amin, amax = min, max


def ptp(a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Array:
    """The greatest element less the least, over the given axes."""
    x = as_array(a)
    return ufuncs.subtract(max(x, axis, keepdims=keepdims), min(x, axis, keepdims=keepdims), out=out)


def any(a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: ArrayLike = True) -> Array:
    """Whether some element is true, over the given axes."""
    return reduce_by(np.logical_or, a, axis, BOOL, out, keepdims, where=where)


def all(a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: ArrayLike = True) -> Array:
    """Whether every element is true, over the given axes."""
    return reduce_by(np.logical_and, a, axis, BOOL, out, keepdims, where=where)


def count_nonzero(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """How many elements are not zero, over the given axes."""
    return sum(as_array(a, BOOL), axis, INDEX, keepdims=keepdims)


def _count(x: Node, axes: tuple[int, ...], mask: Node | None) -> ArrayLike:
    return np.intp(fiber_length(x, axes)) if mask is None else sum(wrap(mask), axes)


def _mean(x: Node, axes: tuple[int, ...], dtype: DTypeLike, mask: Node | None) -> Node:
    is_half = dtype is None and is_narrow(x.dtype)
    if dtype is None:
        dtype = np.float32 if is_half else np.float64 if x.dtype.kind in "biu" else None
    total = sum(wrap(x), axes, dtype, where=True if mask is None else wrap(mask))
    return as_node(ufuncs.divide(total, _count(x, axes, mask)), x.dtype if is_half else total.dtype)


@remembered
def mean(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Array:
    """The arithmetic mean over the given axes."""
    x = as_node(a)
    axes = tuple(sorted(as_axes(axis, x.ndim)))
    if not fiber_length(x, axes):
        warnings.warn("Mean of empty slice", RuntimeWarning, stacklevel=3)
    return deliver_reduced(_mean(x, axes, dtype, where_mask(where, x)), axes, keepdims, out)


def lost_degrees(ddof: float, correction: float) -> float:
    """`correction` is the Array API's name for `ddof`."""
    if correction is not UNSET and ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    return float(ddof if correction is UNSET else correction)


def _variance(x: Node, axes: tuple[int, ...], dtype: np.dtype, ddof: float, mask: Node | None) -> Node:
    real = finfo(dtype).dtype
    if not fiber_length(x, axes):
        return reduced_to(0 if ddof < 0 else np.nan, x, axes, real)
    x = x if kind_of(x.dtype) in "fc" else build.cast(x, np.dtype(float))
    if x.placement.fleet.reproducible:
        return build.cast(_variance_by_sums(x, axes, ddof, mask), real)
    return reduce_nodes(Variance(x.dtype, real, ddof), [x] if mask is None else [x, mask], axes)


def _variance_by_sums(x: Node, axes: tuple[int, ...], ddof: float, mask: Node | None) -> Node:
    """In two passes, since merging the means of parts rounds."""
    count, wide = _count(x, axes, mask), wrap(build.cast(x, widened(x.dtype)))

    def counted(terms: Array) -> Array:
        return terms if mask is None else elementwise.where(wrap(mask), terms, 0)

    def squares(part: Array) -> Array:
        center = sum(counted(part), axes) / ufuncs.maximum(count, 1)
        return ufuncs.square(counted(part - wrap(build.expand_dims(as_node(center), axes))))

    total = sum(squares(wide.real) + squares(wide.imag) if x.dtype.kind == "c" else squares(wide), axes)
    return as_node(total / ufuncs.maximum(count - ddof, 0))


def _variance_about(
    center: ArrayLike, x: Node, axes: tuple[int, ...], dtype: DTypeLike, ddof: float, mask: Node | None
) -> Node:
    deviation = ufuncs.subtract(wrap(x), center)
    squares = ufuncs.square(ufuncs.absolute(deviation) if deviation.dtype.kind == "c" else deviation)
    total = sum(squares, axes, dtype, where=True if mask is None else wrap(mask))
    return as_node(total / ufuncs.maximum(_count(x, axes, mask) - ddof, 0), total.dtype)


@remembered
def var(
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
    """The variance over the given axes, in one pass that stays accurate when the mean is large."""
    x, ddof = as_node(a), lost_degrees(ddof, correction)
    axes, mask = tuple(sorted(as_axes(axis, x.ndim))), where_mask(where, x)
    if kind_of(x.dtype) not in "biufc":
        raise TypeError(f"the variance needs numbers, not dtype {x.dtype}")
    if fiber_length(x, axes) <= ddof:
        warnings.warn("Degrees of freedom <= 0 for slice", RuntimeWarning, stacklevel=3)
    if dtype is None and x.dtype.kind in "biu":
        dtype = np.float64
    if mean is not UNSET and mean is not None:
        result = _variance_about(mean, x, axes, dtype, ddof, mask)
    elif dtype is None:
        result = _variance(x, axes, x.dtype, ddof, mask)
    elif (dtype := as_dtype(dtype)).kind == "c" or (kind_of(dtype) == "f" and x.dtype.kind != "c"):
        result = build.cast(_variance(x, axes, dtype, ddof, mask), dtype)
    else:  # NumPy takes deviations from a mean that this dtype has truncated
        center = wrap(build.expand_dims(_mean(x, axes, dtype, mask), axes))
        result = _variance_about(center, x, axes, dtype, ddof, mask)
    return deliver_reduced(result, axes, keepdims, out)


@remembered
def std(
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
    """The standard deviation over the given axes."""
    variance = var(a, axis, dtype, None, ddof, keepdims, where=where, mean=mean, correction=correction)
    return deliver(as_node(ufuncs.sqrt(variance), variance.dtype), out)


def arg_extremum(largest: bool, x: Node, axes: tuple[int, ...]) -> Node:
    """The row-major index, within `axes`, of the first extreme element."""
    if not fiber_length(x, axes):
        raise ValueError(f"attempt to get {'argmax' if largest else 'argmin'} of an empty sequence")
    return reduce_nodes(ArgExtremum(largest, x.dtype), [x], axes)


def _locate(largest: bool, a: ArrayLike, axis: int | None, out: Any, keepdims: bool) -> Array:
    x = as_node(a)
    axes = reduced_axes(None if axis is None else operator.index(axis), x)
    if out is not None and not np.can_cast(check_out(out).dtype, INDEX):
        raise TypeError(f"out must hold indices, not dtype {out.dtype}")
    return deliver_reduced(arg_extremum(largest, x, axes), axes, keepdims, out)


@remembered
def argmax(a: ArrayLike, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Array:
    """The index of the first greatest element, along an axis or in the flattened array."""
    return _locate(True, a, axis, out, keepdims)


@remembered
def argmin(a: ArrayLike, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Array:
    """The index of the first least element, along an axis or in the flattened array."""
    return _locate(False, a, axis, out, keepdims)
