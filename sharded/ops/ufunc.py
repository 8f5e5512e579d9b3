"""The class of `sh.add`, `sh.exp` and the other universal functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from sharded.array import wrap
from sharded.ops.calling import apply_ufunc, call_ufunc

__all__ = ["ufunc"]


class ufunc:
    """A function that works element by element, with broadcasting."""

    def __init__(self, func: np.ufunc) -> None:
        self._func = func
        self.__name__ = func.__name__
        self.nin, self.nout, self.nargs, self.identity = func.nin, func.nout, func.nargs, func.identity

    def __call__(self, *args: Any, **options: Any) -> Any:
        if not options and len(args) == self.nin and self.nout == 1:
            return wrap(apply_ufunc(self._func, args)[0])
        return call_ufunc(self._func, *args, **options)

    def __repr__(self) -> str:
        return f"<sharded.ufunc {self.__name__!r}>"


def from_numpy(func: np.ufunc) -> ufunc:
    return ufunc(func)
