"""What NumPy would say about an array's memory: its flags, and what it shares with another array."""

from __future__ import annotations

from typing import Any

import numpy as np

from sharded.array import Array, base_of, lenses_of, node_of, read_through, wrap, write_through
from sharded.graph import build
from sharded.graph.node import Node
from sharded.ops.base.operands import ArrayLike
from sharded.ops.base.strides import contiguity, strides_of
from sharded.ops.reductions.reductions import count_nonzero

__all__ = ["may_share_memory", "shares_memory"]

_FLAGS = ("c_contiguous", "f_contiguous", "owndata", "writeable", "aligned", "writebackifcopy")
_BITS = (0x1, 0x2, 0x4, 0x400, 0x100, 0x2000)
_FLAG_BY_KEY = {
    **{name.upper(): name for name in _FLAGS},
    **{name[0].upper(): name for name in _FLAGS[:5]},
    **{name.upper(): name for name in ("contiguous", "fortran", "fnc", "forc", "behaved", "carray", "farray")},
    **{"X": "writebackifcopy", "B": "behaved", "CA": "carray", "FA": "farray"},
}


def _repeats_elements(x: Array) -> bool:
    """Whether it is a broadcast or a sliding window, to which a write would be ambiguous."""
    steps = sorted((abs(stride), length) for stride, length in zip(strides_of(x), x.shape) if length > 1)
    reach = 0
    for stride, length in steps:
        if stride <= reach:
            return True
        reach += stride * (length - 1)
    return False


class Flags:
    """`x.flags`, as NumPy's. Only `writeable` can be set."""

    __slots__ = ("_array",)
    aligned, writebackifcopy = True, False

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def c_contiguous(self) -> bool:
        return contiguity(self._array)[0]

    @property
    def f_contiguous(self) -> bool:
        return contiguity(self._array)[1]

    contiguous, fortran = c_contiguous, f_contiguous

    @property
    def owndata(self) -> bool:
        return self._array._base is None

    @property
    def writeable(self) -> bool:
        return self._array._writeable

    @writeable.setter
    def writeable(self, allowed: bool) -> None:
        x = self._array
        if allowed and x._base is not None and (not x._base._writeable or (x.size and _repeats_elements(x))):
            raise ValueError(
                "cannot make this view writeable, since its base is read-only or it repeats elements: copy it first"
            )
        x._writeable = bool(allowed)

    @property
    def fnc(self) -> bool:
        return self.f_contiguous and not self.c_contiguous

    @property
    def forc(self) -> bool:
        return self.f_contiguous or self.c_contiguous

    @property
    def behaved(self) -> bool:
        return self.writeable

    @property
    def carray(self) -> bool:
        return self.behaved and self.c_contiguous

    @property
    def farray(self) -> bool:
        return not self.c_contiguous  # what NumPy gives, though it documents `behaved and fnc`

    @property
    def num(self) -> int:
        return sum(bit for name, bit in zip(_FLAGS, _BITS) if getattr(self, name))

    def __eq__(self, other: object) -> bool:
        return self.num == getattr(other, "num", None)

    def __getitem__(self, key: str) -> bool:
        return getattr(self, _FLAG_BY_KEY[key])

    def __setitem__(self, key: str, value: bool) -> None:
        setattr(self, _FLAG_BY_KEY[key], value)

    def __repr__(self) -> str:
        return "".join(f"  {name.upper()} : {getattr(self, name)}\n" for name in _FLAGS)


def may_share_memory(a: ArrayLike, b: ArrayLike, /, max_work: Any = None) -> bool:
    """Whether both are views of one array, so that a write to one might show in the other. Nothing is computed."""
    if not isinstance(a, Array) and not isinstance(b, Array):
        return np.may_share_memory(a, b)
    return isinstance(a, Array) and isinstance(b, Array) and base_of(a) is base_of(b) and bool(a.size and b.size)


def _filled(x: Node, byte: int) -> Node:
    item = np.full((), chr(byte), x.dtype) if x.dtype.kind == "U" else np.full(x.dtype.itemsize, byte, np.uint8)
    return build.full(np.frombuffer(item, x.dtype)[0], x.shape, x.dtype, x.placement)


def shares_memory(a: ArrayLike, b: ArrayLike, /, max_work: Any = None) -> bool:
    """Whether a write to one would show in the other. For two read-only views, as `may_share_memory`."""
    if not isinstance(a, Array) and not isinstance(b, Array):
        return np.shares_memory(a, b)
    if not may_share_memory(a, b):
        return False
    written, read = (a, b) if a._writeable else (b, a)
    if a._base is None or b._base is None or not written._writeable:
        return True
    marked = write_through(lenses_of(written), _filled(node_of(a._base), 0), _filled(node_of(written), 1))
    return bool(count_nonzero(wrap(read_through(read, marked))))
