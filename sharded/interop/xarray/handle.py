"""What xarray looks for on an array. Nothing here imports xarray unless the program already has."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
import sys
import threading
import warnings
from typing import Any

from sharded.array import Array, extends_array
from sharded.interop import numpy_protocols  # noqa: F401 (attaches the method that is wrapped below)
from sharded.interop.xarray.chunks import declared, rechunk
from sharded.interop.xarray.libraries import adapt_libraries
from sharded.runtime.backend import WHILE_STARTING

OLDEST_XARRAY = (2026, 9)
_REMEDY = "install 'xarray>={}.{},<2027'".format(*OLDEST_XARRAY)
_lock = threading.RLock()


def adapt_xarray() -> None:
    """Installs all the adapters, once, or else none. Without them xarray would gather arrays and misplace writes."""
    with _lock:
        if failure := _install():
            raise ImportError(failure)
        adapt_libraries()


@functools.cache
def _install() -> str | None:
    """Returns why it could not."""
    version = sys.modules["xarray"].__version__
    try:
        from sharded.interop.xarray import internals

        internals.resolve(internals.USED)
        from sharded.interop.xarray import adapters, manager, mapping

        if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_XARRAY:
            warnings.warn(f"xarray {version} is older than any that sharded is tested with: {_REMEDY}", stacklevel=2)
        manager.register()
        mapping.forward_earlier_references()
        adapters.install()
    except (ImportError, AttributeError) as error:
        return f"sharded cannot work with xarray {version} ({error}): {_REMEDY}"
    return None


def _import_early() -> None:
    """xarray loads all its chunk managers for the first chunked array, and Dask's takes a second or more."""
    if "xarray" in sys.modules:
        with contextlib.suppress(Exception):  # it is raised again where it matters
            importlib.import_module("xarray.namedarray.parallelcompat").list_chunkmanagers()
            importlib.import_module("sharded.interop.xarray.adapters")


WHILE_STARTING.append(_import_early)


class _AdaptsXarray:
    """A method whose lookup by xarray installs the adapters. It looks up `__array_function__` on all that it wraps."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, instance: Array | None, owner: type) -> Any:
        if instance is not None and sys._getframe(1).f_globals.get("__name__", "").startswith("xarray."):
            adapt_xarray()
        return self._method.__get__(instance, owner)


Array.__array_function__ = _AdaptsXarray(vars(Array)["__array_function__"])  # type: ignore[method-assign, assignment]


@extends_array
class _Chunked:
    @property
    def chunks(self: Any) -> tuple[tuple[int, ...], ...]:
        """The lengths of the declared chunks along each axis. An axis for which none are declared is one chunk."""
        adapt_libraries()  # a library looks here just before it calls Dask
        return tuple([own.lengths(length) for own, length in zip(declared(self), self.shape)])

    def rechunk(self: Any, chunks: Any = "auto") -> Array:
        """The same values with other declared chunks, given as to Dask. Nothing is moved."""
        return rechunk(self, chunks)

    def _repr_inline_(self: Any, max_width: int | None) -> str:
        """Without values, so that nothing runs."""
        longest = tuple(own.longest(length) for own, length in zip(declared(self), self.shape))
        chunks = "" if longest == self.shape else f", chunksize={longest}"
        return f"sharded.Array<shape={self.shape}, dtype={self.dtype}{chunks}>"[:max_width]
