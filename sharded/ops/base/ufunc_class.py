"""The class of `sh.add`, `sh.exp` and the other universal functions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, rebind, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.ops.base.driver.primitives import binary, unary
from sharded.ops.base.operands import ArrayLike, Axes, DTypeLike, as_array, as_dtype, as_node, deliver
from sharded.ops.base.scalar_tracing import apply_traced, traced_dtype, traced_formula
from sharded.ops.base.strides import laid_out_like
from sharded.ops.base.subscripts import updated
from sharded.ops.base.ufunc_call import apply_ufunc, call_ufunc, deliver_outputs, split_outputs
from sharded.ops.base.ufunc_reduce import (
    UNSET,
    accumulate_by,
    as_initial,
    deliver_reduced,
    fiber_length,
    loop_dtype,
    only_out,
    reduce_by,
    reduce_in_order,
    reduced_axes,
    stand_in,
    where_mask,
)
from sharded.ops.base.ufunc_reduceat import reduce_segments

__all__ = ["frompyfunc", "ufunc"]

Function = Callable[..., Any]


class ufunc:
    """A function that works element by element, with broadcasting.

    `func` is a NumPy ufunc, or a function of 0-d arrays, which is traced. `call`, `reduce`, `accumulate`, `at` and
    `reduceat` replace the methods that would be derived from it.
    """

    def __init__(
        self,
        func: Function,
        /,
        nin: int,
        nout: int,
        *,
        name: str | None = None,
        nargs: int | None = None,
        identity: Any = None,
        call: Function | None = None,
        reduce: Function | None = None,
        accumulate: Function | None = None,
        at: Function | None = None,
        reduceat: Function | None = None,
    ) -> None:
        if not callable(func):
            raise TypeError(f"a ufunc needs a function, not {func!r}")
        self.nin, self.nout, self.identity = operator.index(nin), operator.index(nout), identity
        self.nargs = self.nin + self.nout if nargs is None else operator.index(nargs)
        self.__name__: str = name or str(getattr(func, "__name__", type(func).__name__))
        self.__doc__ = func.__doc__
        self._func = func
        self._native = func if isinstance(func, np.ufunc) else None
        self._call, self._reduce, self._accumulate, self._at, self._reduceat = call, reduce, accumulate, at, reduceat

    def __repr__(self) -> str:
        return f"<sharded.ufunc {self.__name__!r}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._native is not None and self is from_numpy(self._native):
            return from_numpy, (self._native,)
        return super().__reduce_ex__(protocol)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if self._call is None and self._native is not None:
            if not options and len(args) == self.nin and self.nout == 1:
                if self.nin <= 2 and (result := (unary if self.nin == 1 else binary)(self._native, *args)) is not None:
                    return result
                return laid_out_like(wrap(apply_ufunc(self._native, args)[0]), args)
            return call_ufunc(self._native, *args, **options)
        return self._call_custom(*args, **options)

    def _call_custom(self, *args: Any, out: Any = None, where: ArrayLike = True) -> Any:
        operands, outs = split_outputs(self, args, out)
        if self._call is None:
            return deliver_outputs(apply_traced(self._func, operands, self.nout), outs, where)
        results = self._call(*operands)
        return deliver_outputs(list(map(as_node, results if self.nout > 1 else [results])), outs, where)

    def _require_binary(self, method: str) -> None:
        if (self.nin, self.nout) != (2, 1):
            raise ValueError(f"{self.__name__}.{method} is only supported for binary functions with a single output")

    def _combining(self, x: Node, dtype: DTypeLike, out: Any) -> tuple[Any, Node]:
        """What the devices combine elements by, and `x` in the dtype that it takes."""
        if self._native is not None:
            return self._native, build.cast(x, loop_dtype(self._native, x, dtype, out))
        dtype = traced_dtype(self._func, x.dtype) if dtype is None else as_dtype(dtype)
        return traced_formula(self._func, dtype), build.cast(x, dtype)

    def reduce(
        self,
        array: ArrayLike,
        axis: Axes = 0,
        dtype: DTypeLike = None,
        out: Any = None,
        keepdims: bool = False,
        initial: ArrayLike = UNSET,
        where: ArrayLike = True,
    ) -> Array:
        """Combines the elements along the given axes: in order, unless the function is known to be associative."""
        self._require_binary("reduce")
        where = True if where is None else where
        if self._reduce is not None:
            options = {"initial": None if initial is UNSET else initial, "where": None if where is True else where}
            result = self._reduce(as_array(array), axis=axis, dtype=dtype, keepdims=keepdims, **options)
            return deliver(as_node(result), only_out(out))
        if self._native is not None:
            return reduce_by(self._native, array, axis, dtype, out, keepdims, initial, where)
        combine, x = self._combining(as_node(array), dtype, out)
        axes, mask = reduced_axes(axis, x), where_mask(where, x)
        start = as_initial(self.identity if initial is UNSET or initial is None else initial, x.dtype)
        if start is None and (mask is not None or not fiber_length(x, axes)):
            raise ValueError(f"{self.__name__} has no identity, so an empty axis or a where mask needs 'initial'")
        return deliver_reduced(reduce_in_order(combine, x, axes, start, mask), axes, keepdims, out)

    def accumulate(self, array: ArrayLike, axis: int = 0, dtype: DTypeLike = None, out: Any = None) -> Array:
        """The running result of combining the elements along an axis."""
        self._require_binary("accumulate")
        if self._accumulate is not None:
            return deliver(as_node(self._accumulate(as_array(array), axis=axis, dtype=dtype)), only_out(out))
        if self._native is not None:
            return accumulate_by(self._native, array, axis, dtype, out)
        combine, x = self._combining(as_node(array), dtype, out)
        axis = normalize_axis_index(axis, x.ndim)
        return deliver(build.scan(combine, x, axis, associative=False) if x.size else x, only_out(out))

    def reduceat(
        self, array: ArrayLike, indices: ArrayLike, axis: int = 0, dtype: DTypeLike = None, out: Any = None
    ) -> Array:
        """Reduces from each index to the next. Where the next is no larger, the result is the element there."""
        self._require_binary("reduceat")
        if self._reduceat is not None:
            return deliver(as_node(self._reduceat(as_array(array), indices, axis=axis, dtype=dtype)), only_out(out))
        x = as_node(array)
        if self._native is not None:
            self._native.reduceat(stand_in(x), np.empty(0, int), axis, dtype)
        combine, x = self._combining(x, dtype, out)
        return deliver(reduce_segments(combine, x, indices, normalize_axis_index(axis or 0, x.ndim)), only_out(out))

    def outer(self, A: ArrayLike, B: ArrayLike, /, **options: Any) -> Any:
        """The function of every pair of an element of `A` and one of `B`."""
        if self.nin != 2:
            raise ValueError(f"{self.__name__}.outer is only supported for binary functions")
        a, b = as_node(A), as_array(B)
        return self(wrap(build.expand_dims(a, range(a.ndim, a.ndim + b.ndim))), b, **options)

    def at(self, a: ArrayLike, indices: Any, b: ArrayLike = None, /, *, inplace: bool = True) -> Array | None:
        """Applies the function at each index, as often as it occurs. With `inplace=False`, returns a new array."""
        if self.nin > 2 or self.nout != 1:
            raise ValueError(f"{self.__name__}.at is only supported for unary and binary functions with one output")
        if (b is None) != (self.nin == 1):
            raise ValueError(f"{self.__name__}.at takes {'no' if self.nin == 1 else 'a'} second operand")
        if inplace and not isinstance(a, Array):
            raise TypeError(f"only a sharded array can change in place, not {type(a).__name__}: pass inplace=False")
        x = as_array(a)
        if self._at is not None:
            result = as_node(self._at(x, indices, *([] if b is None else [b])), x.dtype)
        else:
            result = self._updated(x, indices, b)
        if not inplace:
            return wrap(result, is_value=False)
        rebind(x, result)
        return None

    def _updated(self, x: Array, indices: Any, b: ArrayLike) -> Node:
        combine: Any
        if b is None:
            b, combine = np.zeros((), x.dtype), traced_formula(lambda old, _: self(old), x.dtype)
        else:
            combine = self._native or traced_formula(self._func, x.dtype)
        return updated(x, indices, b, combine)


def frompyfunc(func: Function, /, nin: int, nout: int, *, identity: Any = None) -> ufunc:
    """A ufunc from a function of 0-d arrays. It is traced once for each call, not run for each element."""
    return ufunc(func, nin, nout, identity=identity)


@functools.cache
def from_numpy(func: np.ufunc) -> ufunc:
    """The counterpart of an elementwise ufunc of NumPy, or of another library."""
    if func.signature is not None:
        raise TypeError(f"{func.__name__} has core dimensions {func.signature}: apply it with sh.apply_gufunc")
    result = ufunc(func, func.nin, func.nout, identity=func.identity)
    origin = "numpy." if getattr(np, func.__name__, None) is func else ""
    result.__doc__ = f"`{origin}{func.__name__}`, element by element, on sharded arrays."
    return result
