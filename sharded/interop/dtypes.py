"""NumPy's dtypes and constants under our name, and the functions on dtypes, which also take sharded arrays."""

from __future__ import annotations

import builtins
from typing import Any

import numpy as np
from numpy import (
    bool,
    bool_,
    bytes_,
    cdouble,
    complex64,
    complex128,
    complexfloating,
    csingle,
    datetime64,
    double,
    dtype,
    e,
    errstate,
    euler_gamma,
    float16,
    float32,
    float64,
    floating,
    generic,
    half,
    inexact,
    inf,
    int8,
    int16,
    int32,
    int64,
    int_,
    integer,
    intp,
    isdtype,
    nan,
    newaxis,
    number,
    pi,
    promote_types,
    signedinteger,
    single,
    str_,
    timedelta64,
    uint,
    uint8,
    uint16,
    uint32,
    uint64,
    uintp,
    unsignedinteger,
)

from sharded.array import Array

__all__ = [
    "bool", "bool_", "bytes_", "can_cast", "cdouble", "common_type", "complex64", "complex128", "complexfloating",
    "csingle", "datetime64", "double", "dtype", "e", "errstate", "euler_gamma", "finfo", "float16", "float32",
    "float64", "floating", "generic", "half", "iinfo", "inexact", "inf", "int8", "int16", "int32", "int64",
    "int_", "integer", "intp", "isdtype", "issubdtype", "nan", "newaxis", "number", "pi",
    "promote_types", "result_type", "signedinteger", "single", "str_", "timedelta64", "uint", "uint8",
    "uint16", "uint32", "uint64", "uintp", "unsignedinteger",
]  # fmt: skip


def _dtype_of(x: Any) -> Any:
    return x.dtype if isinstance(x, Array | np.ndarray) else x


def result_type(*arrays_and_dtypes: Any) -> np.dtype:
    """The dtype that NumPy's promotion gives."""
    return np.result_type(*map(_dtype_of, arrays_and_dtypes))


def common_type(*arrays: Any) -> Any:
    """The floating-point type that can hold all the arrays."""
    return np.common_type(*(np.empty(0, x.dtype) for x in arrays))


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> builtins.bool:
    """Whether a dtype, or that of an array, can be cast to another under a rule."""
    return np.can_cast(_dtype_of(from_), to, casting)


def issubdtype(arg1: Any, arg2: Any) -> builtins.bool:
    """Whether the first dtype is the second, or lies below it in NumPy's hierarchy."""
    return np.issubdtype(_dtype_of(arg1), arg2)


def finfo(dtype: Any) -> np.finfo:
    """The limits of a floating-point dtype, or of an array's."""
    return np.finfo(_dtype_of(dtype))


def iinfo(int_type: Any) -> np.iinfo:
    """The limits of an integer dtype, or of an array's."""
    return np.iinfo(_dtype_of(int_type))
