"""Whether arrays are equal, or nearly so."""

from __future__ import annotations

import numpy as np

from sharded.array import Array
from sharded.graph import build
from sharded.ops.base import ufuncs
from sharded.ops.base.elementwise import complex_parts
from sharded.ops.base.operands import WEAK, ArrayLike, as_array
from sharded.ops.base.shapes import shape
from sharded.ops.reductions import reductions

__all__ = ["allclose", "array_equal", "array_equiv", "isclose", "real_if_close"]


def isclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-05, atol: ArrayLike = 1e-08, equal_nan: bool = False
) -> Array:
    """Where `abs(a - b) <= atol + rtol * abs(b)`."""
    x = a if type(a) in WEAK else as_array(a)
    y, rtol, atol = (each if type(each) in WEAK else as_array(each) for each in (b, rtol, atol))
    if not isinstance(y, Array):
        y = y * 1.0
    elif y.dtype.kind != "m":
        y = as_array(y, np.result_type(y.dtype, 1.0))
    is_near = ufuncs.less_equal(abs(ufuncs.subtract(x, y)), atol + rtol * abs(y))
    result = (is_near & ufuncs.isfinite(y)) | ufuncs.equal(x, y)
    return result | (ufuncs.isnan(x) & ufuncs.isnan(y)) if equal_nan else result


def allclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-05, atol: ArrayLike = 1e-08, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(reductions.all(isclose(a, b, rtol, atol, equal_nan)))


def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> bool:
    """Whether two arrays have the same shape and elements."""
    try:
        if shape(a1) != shape(a2):
            return False
    except ValueError:  # a ragged list
        return False
    x, y = as_array(a1), as_array(a2)
    return bool(reductions.all((x == y) | (ufuncs.isnan(x) & ufuncs.isnan(y)) if equal_nan else x == y))


def array_equiv(a1: ArrayLike, a2: ArrayLike) -> bool:
    """Whether two arrays broadcast together, and then have the same elements."""
    try:
        build.broadcast_shape([shape(a1), shape(a2)])
    except ValueError:
        return False
    return bool(reductions.all(as_array(a1) == a2))


def real_if_close(a: ArrayLike, tol: float = 100) -> Array:
    """The real part, if every imaginary part is below `tol`, which above 1 counts machine epsilons."""
    x = as_array(a)
    if x.dtype.kind != "c":
        return x
    real, imag = complex_parts(x)
    return real if reductions.all(abs(imag) < (tol * np.finfo(x.dtype).eps if tol > 1 else tol)) else x
