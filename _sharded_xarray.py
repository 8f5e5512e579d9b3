"""The entry points by which xarray finds sharded.

xarray loads them in every program that chunks an array, with Dask too. So they live outside the package, import it
only once it is asked for, and need no name of xarray's.
"""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from typing import Any


class LazyManager:
    """Stands for sharded's chunk manager."""

    available = True

    def is_chunked_array(self, data: Any) -> bool:
        return isinstance(data, getattr(sys.modules.get("sharded"), "Array", ()))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        from sharded.interop.xarray.handle import adapt_xarray

        adapt_xarray()
        from sharded.interop.xarray.manager import ShardedManager

        return getattr(ShardedManager(), name)


class OptInGuard(LazyManager):
    """xarray makes a lone chunk manager its default. Where Dask is absent, this second one keeps ours opt-in."""

    available = importlib.util.find_spec("dask") is None

    def is_chunked_array(self, data: Any) -> bool:
        return False


with contextlib.suppress(ImportError, AttributeError):
    from xarray.namedarray.parallelcompat import ChunkManagerEntrypoint

    # A true subclass could not be made once xarray had added an abstract method.
    ChunkManagerEntrypoint.register(LazyManager)
