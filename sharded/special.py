"""Special functions, as in `scipy.special`, with derivatives of every order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sharded import nn
from sharded.array import Array
from sharded.kernels.special import scipy_ufunc
from sharded.ops.base.operands import ArrayLike, Axes
from sharded.ops.base.ufunc_call import call_ufunc

_FROM_SCIPY = {
    "erf": "The error function.",
    "erfc": "`1 - erf(x)`, accurate for large `x`.",
    "erfinv": "The inverse of `erf`.",
    "erfcinv": "The inverse of `erfc`.",
    "ndtr": "The standard normal distribution function.",
    "ndtri": "The inverse of `ndtr`.",
    "expit": "The logistic sigmoid, `1 / (1 + exp(-x))`.",
    "log_expit": "`log(expit(x))`, accurate for large `abs(x)`.",
    "logit": "The inverse of `expit`.",
    "gamma": "The gamma function.",
    "gammaln": "The logarithm of the absolute value of `gamma`.",
    "digamma": "The derivative of `gammaln`.",
    "xlogy": "`x * log(y)`, which is 0 where `x` is.",
    "xlog1py": "`x * log1p(y)`, which is 0 where `x` is.",
}

__all__ = sorted([*_FROM_SCIPY, "logsumexp"])


def _from_scipy(name: str, doc: str) -> Callable[..., Array]:
    """A function that applies SciPy's ufunc of that name."""

    def of_one(x: ArrayLike, /, out: Any = None) -> Array:
        return call_ufunc(scipy_ufunc(name), x, out=out)

    def of_two(x: ArrayLike, y: ArrayLike, /, out: Any = None) -> Array:
        return call_ufunc(scipy_ufunc(name), x, y, out=out)

    function: Callable[..., Array] = of_two if name in ("xlogy", "xlog1py") else of_one
    function.__name__, function.__doc__ = name, doc
    return function


globals().update({name: _from_scipy(name, doc) for name, doc in _FROM_SCIPY.items()})


def logsumexp(
    a: ArrayLike, axis: Axes = None, b: ArrayLike = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """`log(sum(b * exp(a)))` without overflow. With `return_sign`, that of the sum's magnitude, and its sign."""
    return nn.logsumexp(a, axis, b, keepdims, return_sign)
