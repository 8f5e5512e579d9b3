"""Norms of vectors and matrices, and condition numbers."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.linalg import LinAlgError

from sharded.array import Array
from sharded.kernels.dtypes import FLOAT32, is_ml_float, kind_of
from sharded.linalg.declaring import constant
from sharded.linalg.singular import svdvals
from sharded.linalg.stacks import finished, on_diagonal, operand, real_dtype
from sharded.linalg.systems import inverse, slogdet
from sharded.ops.base.array_steps import converted, reshaped
from sharded.ops.base.driver.remembering import remembered
from sharded.ops.base.elementwise import where
from sharded.ops.base.operands import ArrayLike, Axes, as_array, as_axes
from sharded.ops.base.shapes import moveaxis
from sharded.ops.base.ufuncs import isnan, sqrt


def _inexact(x: ArrayLike) -> Array:
    x = as_array(x)
    return x if kind_of(x.dtype) in "fc" else converted(x, float)


def _with_axes_kept(result: Array, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    return reshaped(result, tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))) if keepdims else result


def _of_vectors(x: Array, ord: Any, axes: tuple[int, ...]) -> Array:
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order {ord!r} for vectors: use a number")
    if is_ml_float(x.dtype):
        return converted(_of_vectors(converted(x, FLOAT32), ord, axes), x.dtype)
    if ord is None or ord == 2:
        return sqrt((x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x).sum(axis=axes))
    if ord == math.inf:
        return abs(x).max(axis=axes, initial=0)
    if ord == -math.inf:
        return abs(x).min(axis=axes)
    if ord == 0:
        return converted((x != 0).sum(axis=axes), real_dtype(x.dtype))
    if ord == 1:
        return abs(x).sum(axis=axes)
    return (abs(x) ** float(ord)).sum(axis=axes) ** (1 / float(ord))


def _of_matrices(x: Array, ord: Any, axes: tuple[int, ...]) -> Array:
    if ord in (None, "fro", "f"):
        return _of_vectors(x, 2, axes)
    x = moveaxis(x, axes, (-2, -1))
    if ord == "nuc":
        return svdvals(x).sum(axis=-1)
    if ord not in (1, -1, 2, -2, math.inf, -math.inf):
        raise ValueError(f"Invalid norm order {ord!r} for matrices: use 'fro', 'nuc', or 1, 2 or inf with either sign")
    sizes = svdvals(x) if abs(ord) == 2 else abs(x).sum(axis=-2 if abs(ord) == 1 else -1)
    return sizes.max(axis=-1, initial=0) if ord > 0 else sizes.min(axis=-1)


@remembered
def norm(x: ArrayLike, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Array:
    """The norm of vectors along one axis, or of matrices over two."""
    x = _inexact(x)
    listed = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [operator.index(axis)]
    axes = tuple(normalize_axis_index(each, x.ndim) for each in listed)
    if len(axes) == 1 or (axis is None and ord is None):
        result = _of_vectors(x, ord, axes)
    elif len(axes) == 2 and axes[0] != axes[1]:
        result = _of_matrices(x, ord, axes)
    else:
        raise ValueError(f"norm needs one axis or two different ones, not {axes}: vector_norm takes any number")
    return _with_axes_kept(result, x, axes, keepdims)


def vector_norm(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Array:
    """The norm of the elements along any axes, taken as one vector."""
    x = _inexact(x)
    axes = as_axes(axis, x.ndim)
    return _with_axes_kept(_of_vectors(x, ord, axes), x, axes, keepdims)


def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    """The norm of each matrix in the last two axes."""
    return norm(x, ord, (-2, -1), keepdims)


def cond(x: ArrayLike, p: Any = None) -> Array:
    """The condition number of each matrix in the norm `p`: infinite for a singular one."""
    x, dtype = operand(x, square=p not in (None, 2, -2))
    if 0 in x.shape[-2:]:
        raise LinAlgError("cond is not defined on empty arrays")
    if p in (None, 2, -2):
        s = svdvals(x)
        top, bottom = (s[..., -1], s[..., 0]) if p == -2 else (s[..., 0], s[..., -1])
        is_singular = bottom == 0
        ratio = top / where(is_singular, 1, bottom)
    else:
        is_singular = slogdet(constant(x)).sign == 0
        regular = where(is_singular[..., None, None], on_diagonal(x), x)
        ratio = matrix_norm(x, ord=p) * matrix_norm(inverse(regular), ord=p)
    is_infinite = (is_singular | isnan(ratio)) & ~isnan(x).any(axis=(-2, -1))
    return finished(where(is_infinite, np.inf, ratio), real_dtype(dtype))
