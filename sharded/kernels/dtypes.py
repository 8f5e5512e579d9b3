"""What kind of number a dtype is, including bfloat16 and the other floats that ml_dtypes adds to NumPy.

NumPy files most of those under the kind 'V', with records, so the rest of the package asks here.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
ML_FLOATS: dict[str, np.dtype] = {
    name: np.dtype(getattr(ml_dtypes, name)) for name in ml_dtypes.__all__ if name.startswith(("bfloat", "float"))
}
_ML_TYPES = frozenset(dtype.type for dtype in ML_FLOATS.values())
_NARROW_TYPES = _ML_TYPES | {np.float16}


def kind_of(dtype: np.dtype) -> str:
    """As `dtype.kind`, but 'f' for every real float."""
    return "f" if dtype.type in _ML_TYPES else dtype.kind


def is_ml_float(dtype: np.dtype) -> bool:
    """Whether it is a float that NumPy itself lacks, and for which it has no buffer format."""
    return dtype.type in _ML_TYPES


def is_narrow(dtype: np.dtype) -> bool:
    """Whether it is a float of under 32 bits, which holds results but is too coarse for the steps towards one."""
    return dtype.type in _NARROW_TYPES


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which to make a result of this one that takes several steps."""
    return FLOAT32 if dtype.type in _NARROW_TYPES else dtype


def narrowed_result(operands: Sequence[Any], result: np.dtype) -> np.dtype:
    """The dtype for a ufunc's `result`, given dtypes and Python's types of numbers.

    Where ml_dtypes has no loop, as for `clip` and SciPy's functions, NumPy would take a wider one and keep its dtype.
    """
    if result.char in "fd" and any(isinstance(own, np.dtype) and is_ml_float(own) for own in operands):
        common = np.result_type(*(own if isinstance(own, np.dtype) else own() for own in operands))
        return common if is_ml_float(common) else result
    return result


def infinity(dtype: np.dtype) -> float:
    """Or the greatest number, for a float that has no infinity and would make NaN of it."""
    return math.inf if np.isinf(dtype.type(math.inf)) else float(finfo(dtype).max)


def finfo(dtype: Any) -> np.finfo:
    """As `np.finfo`, for every float."""
    return ml_dtypes.finfo(dtype)
