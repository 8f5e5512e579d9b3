# Written by `python tests/stubs/write_stubs.py`: do not edit.
# mypy: disable-error-code="overload-overlap, override"

from sharded.array import Array
from sharded.ops.base.operands import ArrayLike, Axes
from typing import Any, Literal, overload

def digamma(x: ArrayLike, /, out: Any = None) -> Array:
    """The derivative of `gammaln`."""
def erf(x: ArrayLike, /, out: Any = None) -> Array:
    """The error function."""
def erfc(x: ArrayLike, /, out: Any = None) -> Array:
    """`1 - erf(x)`, accurate for large `x`."""
def erfcinv(x: ArrayLike, /, out: Any = None) -> Array:
    """The inverse of `erfc`."""
def erfinv(x: ArrayLike, /, out: Any = None) -> Array:
    """The inverse of `erf`."""
def expit(x: ArrayLike, /, out: Any = None) -> Array:
    """The logistic sigmoid, `1 / (1 + exp(-x))`."""
def gamma(x: ArrayLike, /, out: Any = None) -> Array:
    """The gamma function."""
def gammaln(x: ArrayLike, /, out: Any = None) -> Array:
    """The logarithm of the absolute value of `gamma`."""
def log_expit(x: ArrayLike, /, out: Any = None) -> Array:
    """`log(expit(x))`, accurate for large `abs(x)`."""
def logit(x: ArrayLike, /, out: Any = None) -> Array:
    """The inverse of `expit`."""
@overload
def logsumexp(a: ArrayLike, axis: Axes = None, b: ArrayLike = None, keepdims: bool = False, return_sign: Literal[False] = False) -> Array:
    """`log(sum(b * exp(a)))` without overflow. With `return_sign`, that of the sum's magnitude, and its sign."""
@overload
def logsumexp(a: ArrayLike, axis: Axes = None, b: ArrayLike = None, keepdims: bool = False, *, return_sign: Literal[True]) -> tuple[Array, Array]: ...
@overload
def logsumexp(a: ArrayLike, axis: Axes = None, b: ArrayLike = None, keepdims: bool = False, return_sign: bool = False) -> Any: ...
def ndtr(x: ArrayLike, /, out: Any = None) -> Array:
    """The standard normal distribution function."""
def ndtri(x: ArrayLike, /, out: Any = None) -> Array:
    """The inverse of `ndtr`."""
def xlog1py(x: ArrayLike, y: ArrayLike, /, out: Any = None) -> Array:
    """`x * log1p(y)`, which is 0 where `x` is."""
def xlogy(x: ArrayLike, y: ArrayLike, /, out: Any = None) -> Array:
    """`x * log(y)`, which is 0 where `x` is."""

__all__ = [
    'digamma', 'erf', 'erfc', 'erfcinv', 'erfinv', 'expit', 'gamma', 'gammaln', 'log_expit', 'logit', 'logsumexp',
    'ndtr', 'ndtri', 'xlog1py', 'xlogy',
]
