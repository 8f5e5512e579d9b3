"""Attaches the public functions to `Array` as its methods and operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sharded.array import Array
from sharded.ops import elementwise, indexing, reductions, shapes, ufuncs

_BINARY = {
    "add": ufuncs.add, "sub": ufuncs.subtract, "mul": ufuncs.multiply, "truediv": ufuncs.divide,
    "floordiv": ufuncs.floor_divide, "mod": ufuncs.remainder, "pow": ufuncs.power, "and": ufuncs.bitwise_and,
    "or": ufuncs.bitwise_or, "xor": ufuncs.bitwise_xor, "lshift": ufuncs.left_shift, "rshift": ufuncs.right_shift,
    "lt": ufuncs.less, "le": ufuncs.less_equal, "gt": ufuncs.greater, "ge": ufuncs.greater_equal,
    "eq": ufuncs.equal, "ne": ufuncs.not_equal,
}  # fmt: skip


def _attach(name: str, function: Callable[..., Any]) -> None:
    setattr(Array, name, function)


for _name, _ufunc in _BINARY.items():
    _attach(f"__{_name}__", lambda x, y, f=_ufunc: f(x, y))
    _attach(f"__r{_name}__", lambda x, y, f=_ufunc: f(y, x))
for _name, _ufunc in {"neg": ufuncs.negative, "abs": ufuncs.absolute, "invert": ufuncs.invert}.items():
    _attach(f"__{_name}__", lambda x, f=_ufunc: f(x))
for _name in reductions.__all__:
    _attach(_name, getattr(reductions, _name))
_attach("astype", elementwise.astype)
_attach("__getitem__", indexing.getitem)
Array.T = property(shapes.transpose)  # type: ignore[attr-defined]
