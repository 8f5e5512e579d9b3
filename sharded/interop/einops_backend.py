"""Makes einops take sharded arrays. It has no entry points, but finds every subclass of its `AbstractBackend`."""

from __future__ import annotations

import contextlib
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


with contextlib.suppress(ImportError):  # it takes a few milliseconds, and imports no framework
    from einops._backends import AbstractBackend

    class ShardedBackend(_Operations, AbstractBackend):
        pass
