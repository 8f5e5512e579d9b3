"""Weighted means, covariance and correlation."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.ops.base import ufuncs
from sharded.ops.base.elementwise import by_parts, clip, where
from sharded.ops.base.joining import concatenate
from sharded.ops.base.operands import ArrayLike, Axes, DTypeLike, as_array, as_axes, as_node
from sharded.ops.base.ufunc_reduce import refuse_where
from sharded.ops.reductions import reductions
from sharded.sharding.box import Shape

__all__ = ["average", "corrcoef", "cov"]


def aligned_weights(weights: Array, shape: Shape, axis: Axes) -> Array:
    """Weights for each element, or for each position along `axis`, laid out to broadcast against `shape`."""
    if weights.shape == shape:
        return weights
    if axis is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    axes = as_axes(axis, len(shape))
    if weights.shape != tuple(shape[own] for own in axes):
        raise ValueError(f"Shape of weights {weights.shape} must be that of a {shape} along axis {axis}.")
    lengths = tuple(length if own in axes else 1 for own, length in enumerate(shape))
    return wrap(build.view(as_node(weights), [(own, 0, 1) for own in axes], lengths))


def average(
    a: ArrayLike, axis: Axes = None, weights: ArrayLike = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """The weighted mean, and with `returned` the sum of the weights. A sum of zero raises when it is computed."""
    x = as_array(a)
    axes = None if axis is None else as_axes(axis, x.ndim)
    if weights is None:
        result = reductions.mean(x, axes, keepdims=keepdims)
        total = as_node(x.size // max(result.size, 1), result.dtype)
    else:
        weights = aligned_weights(as_array(weights), x.shape, axes)
        dtype = np.result_type(x.dtype, weights.dtype, *(["f8"] if x.dtype.kind in "biu" else []))
        scale = reductions.sum(weights, axes, dtype, keepdims=keepdims)
        is_zero = scale == 0
        checked = refuse_where(is_zero, as_node(is_zero), ZeroDivisionError, "Weights sum to zero, can't be normalized")
        total = as_node(where(wrap(checked), 1, scale))  # the check has no derivative, so the sum goes around it
        result = reductions.sum(ufuncs.multiply(x, weights, dtype=dtype), axes, keepdims=keepdims) / wrap(total)
    return (result, wrap(build.broadcast(total, result.shape))) if returned else result


def _variables(x: Array, rowvar: bool, dtype: np.dtype) -> Array:
    """A row for each variable."""
    x = as_array(x, dtype)
    return x.reshape(1, x.size) if x.ndim < 2 else x if rowvar else x.T


def _observation_weights(given: ArrayLike, name: str, count: int) -> Array:
    weights = as_array(given, float)
    if name == "fweights" and reductions.any(weights != ufuncs.rint(weights)):
        raise TypeError("fweights must be integer")
    if weights.shape != (count,):
        raise RuntimeError(f"{name} has shape {weights.shape}, but there are {count} samples")
    if reductions.any(weights < 0):
        raise ValueError(f"{name} cannot be negative")
    return weights


def _samples(m: ArrayLike, y: ArrayLike, rowvar: bool, dtype: DTypeLike) -> Array:
    parts = [as_array(m)] if y is None else [as_array(m), as_array(y)]
    for name, part in zip("my", parts):
        if part.ndim > 2:
            raise ValueError(f"{name} has more than 2 dimensions")
    dtype = np.result_type(*(part.dtype for part in parts), float) if dtype is None else dtype
    rows = [_variables(parts[0], rowvar, dtype)]
    rows += [_variables(part, rowvar or part.shape[:1] == (1,), dtype) for part in parts[1:]]
    return rows[0] if y is None else concatenate(rows)


def cov(
    m: ArrayLike,
    y: ArrayLike = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike = None,
    aweights: ArrayLike = None,
    *,
    dtype: DTypeLike = None,
) -> Array:
    """The covariance matrix of variables that are rows, or columns if `rowvar` is false."""
    if ddof is not None and ddof != int(ddof):
        raise ValueError("ddof must be integer")
    x = _samples(m, y, rowvar, dtype)
    ddof, count = int(not bias) if ddof is None else ddof, x.shape[1]
    weights = None if fweights is None else _observation_weights(fweights, "fweights", count)
    if aweights is not None:
        aweights = _observation_weights(aweights, "aweights", count)
        weights = aweights if weights is None else weights * aweights
    if weights is None:
        if count <= ddof:
            warnings.warn("Degrees of freedom <= 0 for slice", RuntimeWarning, stacklevel=2)
        freedom: ArrayLike = count - ddof
    else:
        total = reductions.sum(weights)
        freedom = total - (ddof if aweights is None else ddof * reductions.sum(weights * aweights) / total)
    mean = average(x, 1, weights, keepdims=True)
    centered = as_array(x - mean, x.dtype) if rowvar else as_array(x.T - mean.T, x.dtype).T  # in the data's own order
    weighted = centered if weights is None else centered * weights
    products = centered @ weighted.conj().T
    return as_array(products / ufuncs.maximum(freedom, 0), products.dtype).squeeze()


def corrcoef(x: ArrayLike, y: ArrayLike = None, rowvar: bool = True, *, dtype: DTypeLike = None) -> Array:
    """The matrix of Pearson's correlation coefficients."""
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    spread = ufuncs.sqrt(covariance.diagonal().real)
    return by_parts(lambda part: clip(part, -1, 1), covariance / spread[:, None] / spread)
