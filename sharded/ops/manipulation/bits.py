"""Eight truth values to a byte, and back."""

from __future__ import annotations

import operator

import numpy as np

from sharded.array import Array
from sharded.ops.base.array_steps import along, as_fibers, reshaped, with_length
from sharded.ops.base.operands import ArrayLike, as_array
from sharded.ops.base.shapes import expand_dims
from sharded.ops.manipulation.padding import pad

__all__ = ["packbits", "unpackbits"]


def _shifts(bitorder: str, trailing_axes: int) -> np.ndarray:
    if bitorder not in ("big", "little"):
        raise ValueError(f"bitorder must be 'big' or 'little', not {bitorder!r}")
    return np.arange(8, dtype=np.uint8)[:: -1 if bitorder == "big" else 1].reshape(8, *[1] * trailing_axes)


def packbits(a: ArrayLike, /, axis: int | None = None, bitorder: str = "big") -> Array:
    """A bit for each element along an axis, set if it is not zero. The last byte is filled up with zeros."""
    x, axis = as_fibers(a, axis)
    if x.dtype.kind not in "biu":
        raise TypeError(f"packbits needs integers or booleans, not dtype {x.dtype}")
    bits = pad(as_array(x != 0, np.uint8), {axis: (0, -x.shape[axis] % 8)})
    octets = reshaped(bits, with_length(x.shape, axis, bits.shape[axis] // 8, 8))
    return (octets << _shifts(bitorder, x.ndim - axis - 1)).sum(axis + 1, dtype=np.uint8)


def unpackbits(a: ArrayLike, /, axis: int | None = None, count: int | None = None, bitorder: str = "big") -> Array:
    """The bits of each byte along an axis, cut or filled up to `count`. A negative one drops that many."""
    x, axis = as_fibers(a, axis)
    if x.dtype != np.uint8:
        raise TypeError(f"unpackbits needs dtype uint8, not {x.dtype}")
    length = 8 * x.shape[axis]
    count = length if count is None else operator.index(count)
    if count < -length:
        raise ValueError(f"cannot drop {-count} of {length} bits")
    octets = (expand_dims(x, axis + 1) >> _shifts(bitorder, x.ndim - axis - 1)) & 1
    bits = along(reshaped(octets, with_length(x.shape, axis, length)), axis, slice(count))
    return pad(bits, {axis: (0, max(count - length, 0))})
