"""Sums, extremes and moments over axes."""

from __future__ import annotations

import math

import numpy as np

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.kernels.monoids import ArgExtremum, Monoid, UfuncMonoid, Variance
from sharded.ops import ufuncs
from sharded.ops.operands import ArrayLike, Axes, as_axes, as_node

__all__ = ["all", "any", "argmax", "argmin", "max", "mean", "min", "std", "sum", "var"]


def _reduce(monoid: Monoid, a: ArrayLike, dtype: np.dtype, axis: Axes, keepdims: bool) -> Array:
    x = as_node(a, dtype)
    axes = as_axes(axis, x.ndim)
    result = build.reduce(monoid, [x], axes)
    return wrap(build.expand_dims(result, axes) if keepdims else result)


def _by(ufunc: np.ufunc, a: ArrayLike, axis: Axes, keepdims: bool) -> Array:
    dtype = ufunc.reduce(np.zeros(1, as_node(a).dtype)).dtype
    return _reduce(UfuncMonoid(ufunc, dtype), a, dtype, axis, keepdims)


def sum(a: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    return _by(np.add, a, axis, keepdims)


def min(a: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    return _by(np.minimum, a, axis, keepdims)


def max(a: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    return _by(np.maximum, a, axis, keepdims)


def any(a: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    return _by(np.logical_or, a, axis, keepdims)


def all(a: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    return _by(np.logical_and, a, axis, keepdims)


def mean(a: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    return sum(a, axis, keepdims) / math.prod(a.shape[i] for i in as_axes(axis, a.ndim))


def var(a: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    dtype = np.result_type(a.dtype, 1.0)
    return _reduce(Variance(dtype, dtype, 0), a, dtype, axis, keepdims)


def std(a: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    return ufuncs.sqrt(var(a, axis, keepdims))


def argmax(a: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    return _reduce(ArgExtremum(True, a.dtype), a, a.dtype, axis, keepdims)


def argmin(a: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    return _reduce(ArgExtremum(False, a.dtype), a, a.dtype, axis, keepdims)
