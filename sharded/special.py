"""Special functions, as in `scipy.special`, with derivatives of every order."""

from __future__ import annotations

from typing import Any, overload

import numpy as np

from sharded.array import Array
from sharded.kernels.special import scipy_ufunc
from sharded.nn import inexact, peak
from sharded.ops.base.elementwise import where
from sharded.ops.base.operands import ArrayLike, Axes, as_array, as_axes
from sharded.ops.base.ufunc_call import call_ufunc
from sharded.ops.base.ufuncs import exp, log, sign

__all__ = [
    "digamma",
    "erf",
    "erfc",
    "erfcinv",
    "erfinv",
    "expit",
    "gamma",
    "gammaln",
    "log_expit",
    "logit",
    "logsumexp",
    "ndtr",
    "ndtri",
    "xlog1py",
    "xlogy",
]


def erf(x: ArrayLike, /, out: Any = None) -> Array:
    """The error function."""
    return call_ufunc(scipy_ufunc("erf"), x, out=out)


def erfc(x: ArrayLike, /, out: Any = None) -> Array:
    """`1 - erf(x)`, accurate for large `x`."""
    return call_ufunc(scipy_ufunc("erfc"), x, out=out)


def erfinv(x: ArrayLike, /, out: Any = None) -> Array:
    """The inverse of `erf`."""
    return call_ufunc(scipy_ufunc("erfinv"), x, out=out)


def erfcinv(x: ArrayLike, /, out: Any = None) -> Array:
    """The inverse of `erfc`."""
    return call_ufunc(scipy_ufunc("erfcinv"), x, out=out)


def ndtr(x: ArrayLike, /, out: Any = None) -> Array:
    """The standard normal distribution function."""
    return call_ufunc(scipy_ufunc("ndtr"), x, out=out)


def ndtri(x: ArrayLike, /, out: Any = None) -> Array:
    """The inverse of `ndtr`."""
    return call_ufunc(scipy_ufunc("ndtri"), x, out=out)


def expit(x: ArrayLike, /, out: Any = None) -> Array:
    """The logistic sigmoid, `1 / (1 + exp(-x))`."""
    return call_ufunc(scipy_ufunc("expit"), x, out=out)


def log_expit(x: ArrayLike, /, out: Any = None) -> Array:
    """`log(expit(x))`, accurate for large `abs(x)`."""
    return call_ufunc(scipy_ufunc("log_expit"), x, out=out)


def logit(x: ArrayLike, /, out: Any = None) -> Array:
    """The inverse of `expit`."""
    return call_ufunc(scipy_ufunc("logit"), x, out=out)


def gamma(x: ArrayLike, /, out: Any = None) -> Array:
    """The gamma function."""
    return call_ufunc(scipy_ufunc("gamma"), x, out=out)


def gammaln(x: ArrayLike, /, out: Any = None) -> Array:
    """The logarithm of the absolute value of `gamma`."""
    return call_ufunc(scipy_ufunc("gammaln"), x, out=out)


def digamma(x: ArrayLike, /, out: Any = None) -> Array:
    """The derivative of `gammaln`."""
    return call_ufunc(scipy_ufunc("digamma"), x, out=out)


def xlogy(x: ArrayLike, y: ArrayLike, /, out: Any = None) -> Array:
    """`x * log(y)`, which is 0 where `x` is."""
    return call_ufunc(scipy_ufunc("xlogy"), x, y, out=out)


def xlog1py(x: ArrayLike, y: ArrayLike, /, out: Any = None) -> Array:
    """`x * log1p(y)`, which is 0 where `x` is."""
    return call_ufunc(scipy_ufunc("xlog1py"), x, y, out=out)


@overload
def logsumexp(a: ArrayLike, axis: Axes = None, b: ArrayLike = None, keepdims: bool = False) -> Array: ...
@overload
def logsumexp(
    a: ArrayLike, axis: Axes = None, b: ArrayLike = None, keepdims: bool = False, return_sign: bool = False
) -> Any: ...
def logsumexp(
    a: ArrayLike, axis: Axes = None, b: ArrayLike = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """`log(sum(b * exp(a)))` without overflow. With `return_sign`, that of the sum's magnitude, and its sign."""
    x = as_array(a)
    if b is not None:
        b = b if np.isscalar(b) else as_array(b)
        x = where(b == 0, -np.inf, as_array(x, np.result_type(x.dtype, getattr(b, "dtype", b), 1.0)))
    x = inexact(x)
    axes = as_axes(axis, x.ndim)
    shift = peak(x, axes)
    total = (exp(x - shift) if b is None else b * exp(x - shift)).sum(axes, keepdims=keepdims)
    shift = shift.reshape(total.shape)
    return (log(abs(total)) + shift, sign(total)) if return_sign else log(total) + shift
