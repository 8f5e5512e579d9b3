"""Tells type checkers about the members that other modules attach to `Array`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any


class AttachedMembers:
    __slots__ = ()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        __getitem__: Any
        __setitem__: Any
        __neg__: Any
        __invert__: Any
        __abs__: Any
        __lt__: Any
        __le__: Any
        __gt__: Any
        __ge__: Any
        __eq__: Any
        __ne__: Any
        __add__: Any
        __radd__: Any
        __sub__: Any
        __rsub__: Any
        __mul__: Any
        __rmul__: Any
        __truediv__: Any
        __rtruediv__: Any
        __floordiv__: Any
        __rfloordiv__: Any
        __mod__: Any
        __rmod__: Any
        __pow__: Any
        __rpow__: Any
        __matmul__: Any
        __rmatmul__: Any
        __and__: Any
        __rand__: Any
        __or__: Any
        __ror__: Any
        __xor__: Any
        __rxor__: Any
        __lshift__: Any
        __rshift__: Any
        __pos__: Any
        __rlshift__: Any
        __rrshift__: Any
        __iter__: Any
        __enter__: Any
        __exit__: Any
