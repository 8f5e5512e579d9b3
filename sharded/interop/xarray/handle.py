"""What xarray looks for on an array. Nothing here imports xarray unless the program already has."""

from __future__ import annotations

import functools
import sys
from typing import Any

from sharded.array import Array, extends_array
from sharded.interop import numpy_protocols  # noqa: F401 (attaches the method that is wrapped below)


def _xarray_is_imported() -> bool:
    return hasattr(sys.modules.get("xarray"), "DataArray")


@functools.cache
def _manager_is_registered() -> bool:
    from xarray.namedarray.parallelcompat import list_chunkmanagers

    return "sharded" in list_chunkmanagers()


@functools.cache
def adapt_xarray() -> None:
    from sharded.interop.xarray import adapters

    adapters.install()


class _AdaptsXarray:
    """A method whose lookup installs the adapters. xarray looks up `__array_function__` on all that it wraps."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, instance: Array | None, owner: type) -> Any:
        if instance is not None and _xarray_is_imported():
            adapt_xarray()
        return self._method.__get__(instance, owner)


Array.__array_function__ = _AdaptsXarray(vars(Array)["__array_function__"])  # type: ignore[attr-defined]


@extends_array
class _Chunked:
    @property
    def chunks(self: Any) -> tuple[tuple[int, ...], ...]:
        """One chunk along each axis, which tells xarray that the array is lazy and that any axis may be used whole."""
        if _xarray_is_imported() and not _manager_is_registered():  # xarray could then never load the array
            raise AttributeError("chunks needs the chunk manager, which xarray finds once sharded is installed by pip")
        return tuple((length,) for length in self.shape)

    def _repr_inline_(self: Any, max_width: int) -> str:
        return summary(self)[:max_width]


def summary(x: Array) -> str:
    """Without values, so that nothing runs."""
    return f"sharded.Array<shape={x.shape}, dtype={x.dtype}>"
