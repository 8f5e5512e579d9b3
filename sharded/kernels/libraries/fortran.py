"""Calls SciPy's BLAS and LAPACK in place. Many of its Python wrappers hold the GIL, which would stall a device's peers.

Fortran sees a row-major matrix as its transpose. Nothing is checked: that is for the caller.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from sharded.kernels.libraries.resources import BLAS_THREADS

_NAME = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_POINTER = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def _routine(name: str) -> tuple[Callable[..., None], np.dtype]:
    """With the type of its integers."""
    from scipy.linalg import cython_blas, cython_lapack

    capsule = cython_lapack.__pyx_capi__.get(name) or cython_blas.__pyx_capi__[name]
    signature = _NAME(capsule)
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (signature.count(b",") + 1))
    return prototype(_POINTER(capsule, signature)), np.dtype(np.intc if b" int *" in signature else np.int64)


def integers(count: int) -> np.ndarray:
    return np.zeros(count, _routine("dgetrf")[1])


def call(name: str, dtype: np.dtype, *arguments: str | float | np.ndarray) -> None:
    """The routine for float64 or complex128, whose name lacks that letter. A Python float stands for that type."""
    routine, integer = _routine({"d": "d", "D": "z"}[dtype.char] + name)
    types = {str: np.dtype("S1"), int: integer, float: dtype}
    arrays = [x if isinstance(x, np.ndarray) else np.array(x, types[type(x)]) for x in arguments]
    with BLAS_THREADS:
        routine(*[x.ctypes.data for x in arrays])
