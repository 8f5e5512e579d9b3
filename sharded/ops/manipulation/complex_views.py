"""Complex numbers seen as pairs of real ones, and the reverse."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sharded.array import Array
from sharded.graph import build
from sharded.graph.node import Node
from sharded.kernels.dtypes import is_narrow, kind_of
from sharded.kernels.elementwise import COMPLEX, IMAG, REAL
from sharded.ops.base.operands import ArrayLike, as_array
from sharded.ops.base.strides import strides_of
from sharded.ops.base.views import Derivation

__all__ = ["view_as_complex", "view_as_real"]


@dataclass(frozen=True)
class _OtherForm(Derivation):
    def __call__(self, parent: Node) -> Node:
        if parent.dtype.kind == "c":
            parts = [build.elementwise(part, [parent], np.finfo(parent.dtype).dtype) for part in (REAL, IMAG)]
            return build.concatenate([build.expand_dims(part, [parent.ndim]) for part in parts], parent.ndim)
        kept = [(axis, 0, 1) for axis in range(parent.ndim - 1)]
        parts = [build.view(parent, [*kept, (None, index, 0)], parent.shape[:-1]) for index in range(2)]
        return build.elementwise(COMPLEX, parts, np.result_type(parent.dtype, 1j))

    def write(self, parent: Node, value: Node) -> Node:
        return build.pin(self(value), parent.placement)


def view_as_real(x: ArrayLike) -> Array:
    """A view of a complex array, with the real and imaginary parts along a new last axis."""
    z = as_array(x)
    if z.dtype.kind != "c":
        raise TypeError(f"view_as_real needs a complex array, not dtype {z.dtype}")
    return _OtherForm().view(z, (*strides_of(z), z.itemsize // 2))


def view_as_complex(x: ArrayLike) -> Array:
    """A complex view of an array that has real and imaginary parts along its last axis."""
    pairs = as_array(x)
    if kind_of(pairs.dtype) != "f" or is_narrow(pairs.dtype):
        raise TypeError(f"view_as_complex needs float32 or wider, not dtype {pairs.dtype}: convert it with astype")
    if pairs.shape[-1:] != (2,):
        raise ValueError(f"view_as_complex needs a last axis of length 2, not shape {pairs.shape}")
    return _OtherForm().view(pairs, strides_of(pairs)[:-1])
