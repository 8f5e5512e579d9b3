"""NumPy's dtypes and constants under our name, and the functions on dtypes, which also take sharded arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from sharded.array import Array

_FROM_NUMPY = {
    "integers": "int8 int16 int32 int64 int_ intp uint8 uint16 uint32 uint64 uint uintp",
    "floats": "float16 float32 float64 half single double complex64 complex128 csingle cdouble",
    "other dtypes": "bool bool_ bytes_ str_ datetime64 timedelta64",
    "kinds": "generic number integer signedinteger unsignedinteger inexact floating complexfloating",
    "constants": "e euler_gamma inf nan newaxis pi",
    "functions": "dtype errstate isdtype promote_types",
}
NUMPYS_OWN = {name: getattr(np, name) for names in _FROM_NUMPY.values() for name in names.split()}
globals().update(NUMPYS_OWN)

__all__ = ["can_cast", "common_type", "finfo", "iinfo", "issubdtype", "result_type"]
__all__ += NUMPYS_OWN


def _dtype_of(x: Any) -> Any:
    return x.dtype if isinstance(x, Array | np.ndarray) else x


def result_type(*arrays_and_dtypes: Any) -> np.dtype:
    """The dtype that NumPy's promotion gives."""
    return np.result_type(*map(_dtype_of, arrays_and_dtypes))


def common_type(*arrays: Any) -> Any:
    """The floating-point type that can hold all the arrays."""
    return np.common_type(*(np.empty(0, x.dtype) for x in arrays))


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    """Whether a dtype, or that of an array, can be cast to another under a rule."""
    return np.can_cast(_dtype_of(from_), to, casting)


def issubdtype(arg1: Any, arg2: Any) -> bool:
    """Whether the first dtype is the second, or lies below it in NumPy's hierarchy."""
    return np.issubdtype(_dtype_of(arg1), arg2)


def finfo(dtype: Any) -> np.finfo:
    """The limits of a floating-point dtype, or of an array's."""
    return np.finfo(_dtype_of(dtype))


def iinfo(int_type: Any) -> np.iinfo:
    """The limits of an integer dtype, or of an array's."""
    return np.iinfo(_dtype_of(int_type))
