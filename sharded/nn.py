"""Functions that neural networks use."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, wrap
from sharded.kernels.dtypes import is_narrow, kind_of, working_dtype
from sharded.kernels.special import scipy_ufunc
from sharded.ops.base import ufuncs
from sharded.ops.base.array_steps import along, converted, laid_along, replaced, reshaped
from sharded.ops.base.elementwise import where as select
from sharded.ops.base.operands import ArrayLike, Axes, DTypeLike, as_array, as_axes, promoted
from sharded.ops.base.ufunc_call import call_ufunc
from sharded.ops.base.ufuncs import exp, expm1, hypot, isfinite, log, logaddexp, maximum, sign
from sharded.ops.creation.ranges import arange
from sharded.transforms.custom import stop_gradient

__all__ = [
    "celu", "elu", "gelu", "glu", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh", "leaky_relu", "log_sigmoid",
    "log_softmax", "logsumexp", "mish", "normalize", "one_hot", "relu", "relu6", "selu", "sequence_mask", "sigmoid",
    "silu", "soft_sign", "softmax", "softplus", "squareplus", "standardize", "swish", "tanh",
]  # fmt: skip

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_GELU_SATURATES = 30
"""From here on, its factor is exactly 0 or 1."""
_Options = ParamSpec("_Options")


def inexact(a: ArrayLike) -> Array:
    x = as_array(a)
    return x if kind_of(x.dtype) in "fc" else as_array(x, np.result_type(x.dtype, 1.0))


def _rounded_once(
    function: Callable[Concatenate[Array, _Options], Array],
) -> Callable[Concatenate[ArrayLike, _Options], Array]:
    """Gives a function floats of at least 32 bits, and rounds its result to the narrower ones that it was given."""

    @functools.wraps(function)
    def widened(x: ArrayLike, *args: _Options.args, **kwargs: _Options.kwargs) -> Array:
        x = inexact(x)
        result = function(as_array(x, working_dtype(x.dtype)), *args, **kwargs)
        return converted(result, x.dtype) if is_narrow(x.dtype) else result

    return widened


def peak(x: Array, axis: Axes) -> Array:
    """The greatest real part, or 0 where that is not finite. It is to cancel out, so it has no derivative."""
    greatest = stop_gradient(x).real.max(axis, keepdims=True, **({} if x.size else {"initial": 0}))
    return select(isfinite(greatest), greatest, 0)


def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`. Its derivative at 0 is 0."""
    x = as_array(x)
    return replaced(x, x <= 0, 0)


def relu6(x: ArrayLike) -> Array:
    """`min(max(x, 0), 6)`. Its derivative at 0 and at 6 is 0."""
    x = as_array(x)
    return replaced(relu(x), x >= 6, 6)


def hard_tanh(x: ArrayLike) -> Array:
    """`x` clipped to [-1, 1]. Its derivative at those ends is 1."""
    x = as_array(x)
    return select(x > 1, 1, select(x < -1, -1, x))


def tanh(x: ArrayLike) -> Array:
    """The hyperbolic tangent."""
    return ufuncs.tanh(x)


@_rounded_once
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """`x`, times `negative_slope` where it is negative."""
    return select(x >= 0, x, negative_slope * x)


@_rounded_once
def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`x` where it is positive, and elsewhere `alpha * (exp(x) - 1)`."""
    return select(x > 0, x, alpha * expm1(replaced(x, x > 0, 0)))


@_rounded_once
def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`x` where it is positive, and elsewhere `alpha * (exp(x / alpha) - 1)`."""
    return select(x > 0, x, alpha * expm1(replaced(x, x > 0, 0) / alpha))


@_rounded_once
def selu(x: ArrayLike) -> Array:
    """`elu`, with the scales that keep a mean of 0 and a variance of 1."""
    return _SELU_SCALE * elu(x, _SELU_ALPHA)


@_rounded_once
def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`, without overflow in it or in its derivatives."""
    small = exp(select(x >= 0, -x, x) if x.dtype.kind == "c" else -abs(x))
    return replaced(small, x >= 0, 1) / (1 + small)


@_rounded_once
def softplus(x: ArrayLike) -> Array:
    """`log(1 + exp(x))`, without overflow."""
    return logaddexp(x, 0)


@_rounded_once
def log_sigmoid(x: ArrayLike) -> Array:
    """The logarithm of `sigmoid`, without underflow."""
    return -softplus(-x)


@_rounded_once
def soft_sign(x: ArrayLike) -> Array:
    """`x / (abs(x) + 1)`."""
    return x / (abs(x) + 1)


@_rounded_once
def silu(x: ArrayLike) -> Array:
    """`x * sigmoid(x)`. `swish` is another name for it."""
    return x * sigmoid(x)


@_rounded_once
def mish(x: ArrayLike) -> Array:
    """`x * tanh(softplus(x))`."""
    return x * tanh(softplus(x))


@_rounded_once
def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """`x` times the standard normal distribution function of `x`, or times its usual approximation by `tanh`."""
    if not approximate:
        return x * (0.5 * call_ufunc(scipy_ufunc("erfc"), x * -math.sqrt(0.5)))
    bounded = x.clip(-_GELU_SATURATES, _GELU_SATURATES)
    return x * sigmoid(math.sqrt(8 / math.pi) * bounded * (1 + 0.044715 * bounded * bounded))


@_rounded_once
def hard_sigmoid(x: ArrayLike) -> Array:
    """`relu6(x + 3) / 6`."""
    return relu6(x + 3) / 6


@_rounded_once
def hard_silu(x: ArrayLike) -> Array:
    """`x * hard_sigmoid(x)`. `hard_swish` is another name for it."""
    return x * hard_sigmoid(x)


swish, hard_swish = silu, hard_silu


@_rounded_once
def squareplus(x: ArrayLike, b: ArrayLike = 4) -> Array:
    """`(x + sqrt(x * x + b)) / 2`, without overflow or cancellation."""
    half = hypot(x, b**0.5) / 2 + abs(x) / 2
    return select(x < 0, b / 4 / replaced(half, x >= 0, 1), half)


@_rounded_once
def glu(x: ArrayLike, axis: int = -1) -> Array:
    """The first half of `x` along the axis, times the `sigmoid` of the second."""
    axis = normalize_axis_index(axis, x.ndim)
    half, odd = divmod(x.shape[axis], 2)
    if odd:
        raise ValueError(f"glu halves axis {axis}, so its length must be even, not {x.shape[axis]}")
    return along(x, axis, slice(half)) * sigmoid(along(x, axis, slice(half, None)))


def _masked(x: Array, where: ArrayLike, value: float) -> Array:
    return x if where is None else select(where, x, value)


def _shifted(x: Array, axis: Axes, where: ArrayLike) -> tuple[Array, Array, Array]:
    """`x` less its peak, the exponentials of that, and their sum. That is 1 where the mask leaves none."""
    x = _masked(x, where, -math.inf)
    shifted = x - peak(x, axis)
    weights = exp(shifted)
    total = weights.sum(axis, keepdims=True)
    return shifted, weights, total if where is None else replaced(total, total == 0, 1)


@_rounded_once
def softmax(x: ArrayLike, axis: Axes = -1, where: ArrayLike = None) -> Array:
    """`exp(x)`, scaled to sum to 1 along the axis, without overflow. It is 0 outside the mask `where`."""
    _, weights, total = _shifted(x, axis, where)
    return weights / total


@_rounded_once
def log_softmax(x: ArrayLike, axis: Axes = -1, where: ArrayLike = None) -> Array:
    """The logarithm of `softmax`, without underflow."""
    shifted, _, total = _shifted(x, axis, where)
    return shifted - log(total)


def logsumexp(
    a: ArrayLike,
    axis: Axes = None,
    b: ArrayLike = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike = None,
) -> Any:
    """`log(sum(b * exp(a)))` over the mask `where`. With `return_sign`, that of the sum's magnitude, and its sign."""
    x = as_array(a)
    if b is not None:
        b = b if np.isscalar(b) else as_array(b)
        x = select(b == 0, -math.inf, inexact(wrap(promoted(x, b)[0])))
    x = inexact(x)
    dtype, x = x.dtype, _masked(as_array(x, working_dtype(x.dtype)), where, -math.inf)
    axes = as_axes(axis, x.ndim)
    shift = peak(x, axes)
    total = (exp(x - shift) if b is None else b * exp(x - shift)).sum(axes, keepdims=keepdims)
    result = converted(log(abs(total) if return_sign else total) + shift.reshape(total.shape), dtype)
    return (result, converted(sign(total), dtype)) if return_sign else result


@_rounded_once
def standardize(
    x: ArrayLike,
    axis: Axes = -1,
    mean: ArrayLike = None,
    variance: ArrayLike = None,
    epsilon: ArrayLike = 1e-5,
    where: ArrayLike = None,
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon)`. Those not given are taken along the axis, within the mask `where`."""

    def average(values: Array) -> Array:
        return values.mean(axis, keepdims=True, **({} if where is None else {"where": where}))

    centred = x - (average(x) if mean is None else mean)
    if variance is None:
        variance = average(centred * centred) if mean is None else maximum(average(x * x) - mean * mean, 0)
    return centred / (variance + epsilon) ** 0.5


def one_hot(
    x: ArrayLike,
    depth: int | None = None,
    on_value: ArrayLike = 1,
    off_value: ArrayLike = 0,
    dtype: DTypeLike = float,
    *,
    num_classes: int | None = None,
    axis: int = -1,
) -> Array:
    """A new axis with `on_value` at each index. An index out of range gives only `off_value`.

    `num_classes` is JAX's name for `depth`, the length of that axis.
    """
    if (depth is None) == (num_classes is None):
        raise TypeError("one_hot needs the number of classes once, as depth or as num_classes")
    if (depth := operator.index(num_classes if depth is None else depth)) < 0:  # type: ignore[arg-type]
        raise ValueError(f"depth must not be negative, but it is {depth}")
    x = as_array(x)
    axis = normalize_axis_index(axis, x.ndim + 1)
    is_on = along(x, axis, None) == laid_along(arange(depth), axis, x.ndim + 1)
    return replaced(as_array(off_value, dtype), is_on, on_value)


@_rounded_once
def normalize(x: ArrayLike, p: float = 2, axis: Axes = 1, eps: float = 1e-12) -> Array:
    """`x` divided by its `p`-norm along the axis, or by `eps` where that is larger."""
    if not p > 0:
        raise ValueError(f"p must be positive, not {p}")
    if not x.size:
        return x.copy()
    if p == math.inf:
        return x / maximum(abs(x).max(axis, keepdims=True), eps)
    # Powers are taken of ratios to the largest element, so that none overflows.
    largest = peak(abs(x), axis)
    is_zero = largest == 0
    total = ((abs(x) / select(is_zero, 1, largest)) ** p).sum(axis, keepdims=True)
    return x / maximum(largest * select(total == 0, 1, total) ** (1 / p), eps)


def sequence_mask(x: ArrayLike, lengths: ArrayLike, value: ArrayLike = 0) -> Array:
    """`x`, of shape (batch, steps, ...), with `value` in each sequence from its length on."""
    x, lengths = as_array(x), as_array(lengths)
    if x.ndim < 2 or lengths.shape != x.shape[:1]:
        raise ValueError(
            f"x must have shape (batch, steps, ...) and lengths (batch,), not {x.shape} and {lengths.shape}"
        )
    beyond = arange(x.shape[1]) >= lengths[:, None]
    return replaced(x, reshaped(beyond, (*beyond.shape, *[1] * (x.ndim - 2))), value)
