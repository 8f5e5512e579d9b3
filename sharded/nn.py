"""Functions that neural networks use."""

from __future__ import annotations

import math
import operator

import numpy as np

from sharded.array import Array
from sharded.ops.base.array_steps import replaced, reshaped
from sharded.ops.base.elementwise import where
from sharded.ops.base.operands import ArrayLike, Axes, DTypeLike, as_array
from sharded.ops.base.ufuncs import exp, isfinite, log, maximum
from sharded.ops.creation.ranges import arange
from sharded.transforms.custom import stop_gradient

__all__ = ["log_softmax", "normalize", "one_hot", "sequence_mask", "softmax"]


def inexact(a: ArrayLike) -> Array:
    x = as_array(a)
    return as_array(x, np.result_type(x.dtype, 1.0))


def peak(x: Array, axis: Axes) -> Array:
    """The greatest real part, or 0 where that is not finite. It is to cancel out, so it has no derivative."""
    greatest = stop_gradient(x).real.max(axis, keepdims=True, **({} if x.size else {"initial": 0}))
    return where(isfinite(greatest), greatest, 0)


def softmax(x: ArrayLike, axis: Axes = -1) -> Array:
    """`exp(x)`, scaled to sum to 1 along the axis, without overflow."""
    x = inexact(x)
    weights = exp(x - peak(x, axis))
    return weights / weights.sum(axis, keepdims=True)


def log_softmax(x: ArrayLike, axis: Axes = -1) -> Array:
    """The logarithm of `softmax`, without underflow."""
    x = inexact(x)
    shifted = x - peak(x, axis)
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


def one_hot(
    x: ArrayLike, depth: int, on_value: ArrayLike = 1, off_value: ArrayLike = 0, dtype: DTypeLike = float
) -> Array:
    """A new last axis with `on_value` at each index. An index out of range gives only `off_value`."""
    if operator.index(depth) < 0:
        raise ValueError(f"depth must not be negative, but it is {depth}")
    return replaced(as_array(off_value, dtype), as_array(x)[..., None] == arange(depth), on_value)


def normalize(x: ArrayLike, p: float = 2, axis: Axes = 1, eps: float = 1e-12) -> Array:
    """`x` divided by its `p`-norm along the axis, or by `eps` where that is larger."""
    if not p > 0:
        raise ValueError(f"p must be positive, not {p}")
    x = inexact(x)
    if not x.size:
        return x.copy()
    if p == math.inf:
        return x / maximum(abs(x).max(axis, keepdims=True), eps)
    # Powers are taken of ratios to the largest element, so that none overflows.
    largest = peak(abs(x), axis)
    is_zero = largest == 0
    total = ((abs(x) / where(is_zero, 1, largest)) ** p).sum(axis, keepdims=True)
    return x / maximum(largest * where(total == 0, 1, total) ** (1 / p), eps)


def sequence_mask(x: ArrayLike, lengths: ArrayLike, value: ArrayLike = 0) -> Array:
    """`x`, of shape (batch, steps, ...), with `value` in each sequence from its length on."""
    x, lengths = as_array(x), as_array(lengths)
    if x.ndim < 2 or lengths.shape != x.shape[:1]:
        raise ValueError(
            f"x must have shape (batch, steps, ...) and lengths (batch,), not {x.shape} and {lengths.shape}"
        )
    beyond = arange(x.shape[1]) >= lengths[:, None]
    return replaced(x, reshaped(beyond, (*beyond.shape, *[1] * (x.ndim - 2))), value)
