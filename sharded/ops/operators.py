"""Python's operators on `Array`, as ufuncs."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.graph.sites import at_one_site
from sharded.kernels.dtypes import kind_of
from sharded.ops.base import ufuncs
from sharded.ops.base.driver.primitives import binary, in_place, product, unary
from sharded.ops.base.driver.remembering import remembered
from sharded.ops.base.operands import BOOL, as_node, is_jax
from sharded.ops.math import products
from sharded.ops.math.sparse_products import is_foreign_sparse

Function = Callable[..., Any]

_PLAIN = frozenset([Array, bool, int, float, complex, np.ndarray, list, tuple])
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__len__")


def _outranks(other: Any) -> bool:
    """Whether `other` asks to handle the operator itself, as the containers that wrap arrays do.

    JAX's arrays ask too, but only to go before NumPy's: they decline any array that they do not know.
    """
    return not is_jax(other) and (
        getattr(type(other), "__array_ufunc__", True) is None
        or getattr(other, "__array_priority__", 0) > Array.__array_priority__
    )


def _operand(other: Any) -> Any:
    """Something that converts to an array, or else None."""
    if isinstance(other, datetime.date):
        return np.datetime64(other)
    if isinstance(other, datetime.timedelta):
        return np.timedelta64(other)
    is_array = isinstance(other, int | float | complex) or any(hasattr(other, name) for name in _ARRAY_PROTOCOLS)
    return other if is_array else None


def _native(function: Function) -> Any:
    """NumPy's ufunc, by which small arrays are computed without the further calls that `function` would take."""
    return getattr(function, "_native", None) if getattr(function, "nout", 0) == 1 else None


def _forward(function: Function) -> Function:
    native = _native(function)

    def operator(self: Array, other: Any, /) -> Any:
        if native and self._data is not None and (result := binary(native, self, other)) is not None:
            return result
        if type(other) not in _PLAIN and (_outranks(other) or (other := _operand(other)) is None):
            return NotImplemented
        return NotImplemented if _is_repeated(other, self, function) else at_one_site(function, self, other)

    return operator


def _reflected(function: Function) -> Function:
    native = _native(function)

    def operator(self: Array, other: Any, /) -> Any:
        if native and self._data is not None and (result := binary(native, other, self)) is not None:
            return result
        if type(other) not in _PLAIN and (other := _operand(other)) is None:
            return NotImplemented
        return NotImplemented if _is_repeated(other, self, function) else at_one_site(function, other, self)

    return operator


def _is_repeated(other: Any, x: Array, function: Function) -> bool:
    """A list times one of NumPy's integer scalars is a longer list, which Python makes once we decline."""
    return (
        function is ufuncs.multiply
        and type(other) in (list, tuple, str, bytes)
        and x._is_value
        and x.dtype.kind in "iu"
    )


def _with_sparse(operator: Function, function: Function) -> Function:
    def multiply(self: Array, other: Any, /) -> Any:
        return (function if type(other) not in _PLAIN and is_foreign_sparse(type(other)) else operator)(self, other)

    return multiply


def _in_place(function: Function) -> Function:
    native, replacing = _native(function), _forward(lambda x, other: function(x, other))
    writing = _forward(lambda x, other: function(x, other, out=x))

    def operator(self: Array, other: Any, /) -> Any:
        if self._is_value:
            result = binary(native, self, other) if native else None
            return replacing(self, other) if result is None else result
        return self if native and in_place(native, self, other) is not None else writing(self, other)

    return operator


def _unary(function: Function) -> Function:
    native = _native(function)
    return lambda self: function(self) if (result := unary(native, self)) is None else result


def _equality(function: Function, if_unlike: bool) -> Function:
    """Things that cannot be compared, such as numbers with strings or with None, are unequal."""

    def operator(self: Array, other: Any, /) -> Any:
        if type(other) not in _PLAIN:
            if _outranks(other):
                return NotImplemented
            other = _operand(other)
        shape: tuple[int, ...] = ()
        if other is not None:
            try:
                return function(self, other)
            except TypeError:
                unlike = as_node(other)
                if self.dtype.names and self.dtype.names == unlike.dtype.names:
                    same = _records_equal(self, wrap(unlike))
                    return ~same if if_unlike else same
                if "V" in (kind_of(self.dtype), kind_of(unlike.dtype)):
                    raise
                shape = unlike.shape
        answer = build.full(if_unlike, self.shape, BOOL, node_of(self).placement)
        return wrap(build.broadcast(answer, build.broadcast_shape([self.shape, shape])))

    return operator


def _records_equal(a: Array, b: Array) -> Array:
    shape = build.broadcast_shape([a.shape, b.shape])
    fields = [a[name] == b[name] for name in a.dtype.names or ()]
    return functools.reduce(ufuncs.logical_and, (same.all(tuple(range(len(shape), same.ndim))) for same in fields))


@remembered
def _raised(x: Array, exponent: Any) -> Any:
    return ufuncs.power(x, exponent)


def _power(x: Array, exponent: Any) -> Any:
    """NumPy's arrays take `** 2` for `square`, whose dtype differs from that of `power` for booleans."""
    if (
        type(exponent) is int
        and exponent == 2
        and (kind_of(x.dtype) in "iufc" or (x.dtype == BOOL and not x._is_value))
    ):
        return ufuncs.square(x)
    is_read = type(exponent) is Array and not exponent.ndim  # its value may choose another function, such as `sqrt`
    return ufuncs.power(x, exponent) if is_read else _raised(x, exponent)


_recorded_matmul = _with_sparse(_forward(products.matmul), products.matmul)


def _matmul(x: Array, other: Any, /) -> Any:
    return _recorded_matmul(x, other) if (result := product(x, other, 3)) is None else result


_ARITHMETIC: dict[str, Function] = {
    "add": ufuncs.add,
    "sub": ufuncs.subtract,
    "mul": ufuncs.multiply,
    "truediv": ufuncs.divide,
    "floordiv": ufuncs.floor_divide,
    "mod": ufuncs.remainder,
    "pow": ufuncs.power,
    "and": ufuncs.bitwise_and,
    "or": ufuncs.bitwise_or,
    "xor": ufuncs.bitwise_xor,
    "lshift": ufuncs.left_shift,
    "rshift": ufuncs.right_shift,
    "matmul": products.matmul,
}

OPERATORS: dict[str, Function] = {
    **{f"__{name}__": _forward(function) for name, function in _ARITHMETIC.items()},
    **{f"__r{name}__": _reflected(function) for name, function in _ARITHMETIC.items()},
    **{f"__i{name}__": _in_place(function) for name, function in _ARITHMETIC.items()},
    "__pow__": _forward(_power),
    "__matmul__": _matmul,
    "__rmatmul__": _with_sparse(_reflected(products.matmul), lambda x, other: products.matmul(other, x)),
    "__divmod__": _forward(ufuncs.divmod),
    "__rdivmod__": _reflected(ufuncs.divmod),
    "__lt__": _forward(ufuncs.less),
    "__le__": _forward(ufuncs.less_equal),
    "__gt__": _forward(ufuncs.greater),
    "__ge__": _forward(ufuncs.greater_equal),
    "__eq__": _equality(ufuncs.equal, if_unlike=False),
    "__ne__": _equality(ufuncs.not_equal, if_unlike=True),
    "__neg__": _unary(ufuncs.negative),
    "__pos__": _unary(ufuncs.positive),
    "__abs__": _unary(ufuncs.absolute),
    "__invert__": _unary(ufuncs.invert),
}
