"""NumPy's dtypes and constants under our name, and the functions on dtypes, which also take sharded arrays."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from sharded.array import Array
from sharded.kernels.dtypes import FLOAT32, ML_FLOATS, is_ml_float

_FROM_NUMPY = {
    "integers": "int8 int16 int32 int64 int_ intp uint8 uint16 uint32 uint64 uint uintp",
    "floats": "float16 float32 float64 half single double complex64 complex128 csingle cdouble",
    "other dtypes": "bool bool_ bytes_ str_ datetime64 timedelta64",
    "kinds": "generic number integer signedinteger unsignedinteger inexact floating complexfloating",
    "constants": "e euler_gamma inf nan newaxis pi",
    "functions": "dtype errstate promote_types",
}
NUMPYS_OWN = {name: getattr(np, name) for names in _FROM_NUMPY.values() for name in names.split()}
globals().update(NUMPYS_OWN)
bfloat16 = ml_dtypes.bfloat16

__all__ = ["bfloat16", "can_cast", "common_type", "finfo", "iinfo", "isdtype", "issubdtype", "result_type"]
__all__ += NUMPYS_OWN


def _dtype_of(x: Any) -> Any:
    return x.dtype if isinstance(x, Array | np.ndarray) else x


def _is_ml_float(x: Any) -> bool:
    """For anything that may name a dtype."""
    return isinstance(x, str | type | np.dtype) and any(
        x is own.type or str(x) == own.name for own in ML_FLOATS.values()
    )


def result_type(*arrays_and_dtypes: Any) -> np.dtype:
    """The dtype that NumPy's promotion gives."""
    return np.result_type(*map(_dtype_of, arrays_and_dtypes))


def common_type(*arrays: Any) -> Any:
    """The floating-point type that can hold all the arrays."""
    if len(own := {x.dtype for x in arrays}) == 1 and is_ml_float(only := own.pop()):
        return only.type
    return np.common_type(*(np.empty(0, FLOAT32 if is_ml_float(x.dtype) else x.dtype) for x in arrays))


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    """Whether a dtype, or that of an array, can be cast to another under a rule."""
    return np.can_cast(_dtype_of(from_), to, casting)


def issubdtype(arg1: Any, arg2: Any) -> bool:
    """Whether the first dtype is the second, or lies below it in NumPy's hierarchy, where bfloat16 is `floating`."""
    own = _dtype_of(arg1)
    return np.issubdtype(own, arg2) or (_is_ml_float(own) and np.issubdtype(np.floating, arg2))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether a dtype is another or of a kind, such as "real floating", or any in a tuple of those."""
    kinds = kind if isinstance(kind, tuple) else (kind,)
    if _is_ml_float(dtype):
        names = tuple(each for each in kinds if isinstance(each, str))
        return np.isdtype(FLOAT32, names) or any(each == np.dtype(dtype) for each in kinds if not isinstance(each, str))
    return np.isdtype(dtype, tuple(each for each in kinds if isinstance(each, str) or not _is_ml_float(each)))


def finfo(dtype: Any) -> np.finfo:
    """The limits of a floating-point dtype, or of an array's."""
    own: Any = dtype.dtype if isinstance(dtype, np.generic) else _dtype_of(dtype)
    return (ml_dtypes.finfo if _is_ml_float(own) else np.finfo)(own)


def iinfo(int_type: Any) -> np.iinfo:
    """The limits of an integer dtype, or of an array's."""
    return np.iinfo(_dtype_of(int_type))
