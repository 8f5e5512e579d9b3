"""Makes einops take sharded arrays. It has no entry points, but finds every subclass of its `AbstractBackend`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from sharded.array import Array
from sharded.kernels.dtypes import kind_of
from sharded.ops.base.joining import concatenate, stack
from sharded.ops.base.shapes import expand_dims
from sharded.ops.manipulation.rearranging import tile
from sharded.ops.math.einsum import einsum


class _Operations:
    """Those that einops does not leave to an array's methods."""

    framework_name = "sharded"
    add_axis = staticmethod(expand_dims)
    concat = staticmethod(concatenate)
    einsum = staticmethod(einsum)
    stack_on_zeroth_dimension = staticmethod(stack)
    tile = staticmethod(tile)
    to_numpy = staticmethod(np.asarray)

    def is_appropriate_type(self, tensor: Any) -> bool:
        return isinstance(tensor, Array)

    def is_float_type(self, x: Array) -> bool:
        return kind_of(x.dtype) == "f"


@functools.cache
def _backend(base: type) -> type:
    """The cache keeps it alive."""
    return type("ShardedBackend", (_Operations, base), {})


def _register() -> None:
    if base := getattr(sys.modules.get("einops._backends"), "AbstractBackend", None):
        _backend(base)


class _Watcher:
    """A finder of modules that finds none. It sees einops import its later modules, once its backends are there."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> None:
        if name.startswith("einops."):
            _register()


_register()
sys.meta_path.insert(0, _Watcher())
