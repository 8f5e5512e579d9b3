"""What an array does when another library is about to convert it, where that library has no hook to ask by.

SciPy's and pydata's sparse arrays look at no operand's priority. Each has one sign on which its `@` declines, which an
array gives to that call alone, so that `matrix @ x` reaches our own operator.
"""

from __future__ import annotations

import functools
import sys
from types import FrameType
from typing import Any

import numpy as np

from sharded.array import Array
from sharded.interop.xarray import gathering


def _is_in_matmul(frame: FrameType | None, package: str) -> bool:
    """Whether that package's `@` made the call, by way of its own functions only."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith(package):
        if frame.f_code.co_name == "__matmul__":
            return True
        frame = frame.f_back
    return False


_convert, _size = Array.__array__, vars(Array)["size"].fget


@functools.wraps(_size)
def _size_for_caller(self: Array) -> int:
    if "sparse" in sys.modules and _is_in_matmul(sys._getframe(1), "sparse."):
        raise NotImplementedError  # pydata's `@` asks for the size first, and declines on this
    return _size(self)


@functools.wraps(_convert)
def _convert_for_caller(self: Array, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    caller = sys._getframe(1)
    if _is_in_matmul(caller, "scipy.sparse._"):  # and not a LinearOperator of its `linalg`
        return np.array(None)  # it declines what converts to a lone Python object
    gathering.announce(self, caller)
    return _convert(self, dtype, copy)


Array.__array__ = _convert_for_caller  # type: ignore[method-assign]
Array.size = property(_size_for_caller)  # type: ignore[method-assign, assignment]
