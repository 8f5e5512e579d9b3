"""The windows that taper a signal before its spectrum is taken."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sharded.array import Array
from sharded.kernels.dtypes import kind_of
from sharded.kernels.special import scipy_ufunc
from sharded.ops.base.operands import ArrayLike, as_array
from sharded.ops.base.ufunc_call import call_ufunc
from sharded.ops.base.ufuncs import cos, sqrt
from sharded.ops.creation.arrays import ones
from sharded.ops.creation.ranges import arange

__all__ = ["bartlett", "blackman", "hamming", "hanning", "i0", "kaiser"]


def i0(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind, of order 0."""
    x = as_array(x)
    if x.dtype.kind == "c":
        raise TypeError("i0 not supported for complex values")
    dtype = x.dtype if kind_of(x.dtype) == "f" else np.dtype(float)
    return as_array(call_ufunc(scipy_ufunc("i0"), as_array(x, float)), dtype)


def _taper(length: int, profile: Callable[[Array], Array], device: Any) -> Array:
    """`profile` at evenly spaced points from -1 to 1."""
    length = np.asarray(length).item()  # an unsigned or narrow NumPy integer would wrap around
    if length <= 1:
        return ones(int(length == 1), device=device)
    return profile(arange(1 - length, length, 2, dtype=float, device=device) / (length - 1))


def bartlett(M: int, *, device: Any = None) -> Array:
    """The triangular window of `M` points, with zeros at its ends."""
    return _taper(M, lambda t: 1 - abs(t), device)


def blackman(M: int, *, device: Any = None) -> Array:
    """The Blackman window of `M` points."""
    return _taper(M, lambda t: 0.42 + 0.5 * cos(math.pi * t) + 0.08 * cos(2 * math.pi * t), device)


def hamming(M: int, *, device: Any = None) -> Array:
    """The Hamming window of `M` points."""
    return _taper(M, lambda t: 0.54 + 0.46 * cos(math.pi * t), device)


def hanning(M: int, *, device: Any = None) -> Array:
    """The Hann window of `M` points."""
    return _taper(M, lambda t: 0.5 + 0.5 * cos(math.pi * t), device)


def kaiser(M: int, beta: float, *, device: Any = None) -> Array:
    """The Kaiser window of `M` points, which is narrower for a larger `beta`."""
    return _taper(M, lambda t: i0(beta * sqrt(1 - t * t)) / i0(float(beta)), device)
