"""The commonest primitives on arrays that the driver has, without making their nodes.

Each function gives what recording and evaluating would, or else None: then the caller records, and so raises any error.
"""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from sharded.array import OPEN_SCOPE, Array, base_of, data_of, parents_below
from sharded.driver_memory import LITERAL_BYTES
from sharded.graph import build
from sharded.graph.handles import BATCH, NO_DESCENT, NOTED, Descent, settle
from sharded.graph.sharding_rules import place_result
from sharded.graph.sites import IS_LIBRARY, user_site
from sharded.kernels.dtypes import kind_of, narrowed_result
from sharded.kernels.elementwise import ufunc_kernel
from sharded.kernels.fused.interpreter import repeatable
from sharded.kernels.magnitudes import reduction_monoid
from sharded.kernels.monoids import Monoid
from sharded.ops.base.driver.ownership import own_data
from sharded.ops.base.operands import as_axes
from sharded.ops.base.strides import laid_out_like
from sharded.running import DRY_RUN, QUIET, before_blas
from sharded.sharding.box import whole
from sharded.sharding.placement import Placement

SCALARS: dict[type, Any] = {
    int: int,
    float: float,
    complex: complex,
    bool: np.dtype(bool),
    **{np.dtype(code).type: np.dtype(code) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]},
}
"""What each type of number is to NumPy's promotion."""

_new, _reference, _frame, _quiet = object.__new__, weakref.ref, sys._getframe, QUIET.copy


def handle_on(
    data: Any, placement: Placement, first: Descent, second: Descent, depth: int = 3, base: Array | None = None
) -> Array:
    """As `wrap`, for data that nothing else has, or a view of a base's. The user's call is likely `depth` frames up."""
    x = _new(Array)
    x._node = x._excerpt = x._leaf = x._views = x._strides = x._scope = x.name = None
    x._lenses = x._parents = ()
    x._data = data
    x._placement = placement
    x._base = base
    x._writeable = True
    x._is_shared = False
    x._is_value = base is None and not data.ndim
    frame = _frame(depth)
    code = frame.f_code
    x._site = user_site() if IS_LIBRARY.get(code.co_filename, True) else (code, frame.f_lasti)
    if len(NOTED) > BATCH:
        settle()
    x._descent = descent = [None, _reference(x), first, second]
    NOTED.append(descent)
    if (scope := OPEN_SCOPE.get()) is not None:
        scope._adopt(x)
    return x


def copied(x: Array) -> Array | None:
    """A copy in C's order. Sharing the data would only put the copying off until the next write."""
    if type(data := x._data) is not np.ndarray or not data.ndim or DRY_RUN.get():
        return None
    if data.nbytes > (driver := x._placement.fleet.driver).room:
        return None
    driver.count(data := data.copy())
    result = handle_on(data, x._placement, x._descent, NO_DESCENT)
    result._descent = x._descent  # the original stands for both
    return result


def aliasing(x: Array, alias: Callable[[np.ndarray], np.ndarray | None], axes: tuple | None) -> Array | None:
    """A view, whose lenses and strides the caller sets. One of a split array needs the `axes` of a slicing."""
    if x._data is None:
        data_of(x)
    placement = x._placement
    if type(parent := x._data) is not np.ndarray or x._is_value or DRY_RUN.get():
        return None
    if (placement.is_split and axes is None) or (data := alias(parent)) is None:
        return None
    if placement.is_split:
        placement = build.view_rule(axes, data.shape, parent.shape, placement, data.itemsize)[1]
    else:
        placement = placement.replicated[data.ndim]
    result = handle_on(data, placement, x._descent, NO_DESCENT, 4, base_of(x))
    result._parents = parents_below(x)
    return result


@functools.lru_cache(maxsize=1024)
def _loop_for(ufunc: np.ufunc, *types: Any) -> tuple[Callable[..., Any], int] | None:
    """What to call for operands of these types, and the size of a result's elements."""
    try:
        *dtypes, result = ufunc.resolve_dtypes((*types, None))
    except TypeError:
        return None
    if ufunc is np.power or kind_of(result) not in "biufc":  # some powers are recorded as other functions
        return None
    if narrowed_result(types, result) != result:
        return None
    if (function := repeatable(ufunc_kernel(ufunc), result, tuple(dtypes))) is ufunc:
        return ufunc, result.itemsize

    def call(*operands: Any) -> Any:
        arrays = list(map(np.asarray, operands, dtypes))
        shape = arrays[0].shape if len(arrays) == 1 else np.broadcast(*arrays).shape
        function(*arrays, out=(out := np.empty(shape, result)))
        return out

    return call, result.itemsize


def unary(ufunc: np.ufunc, x: Any) -> Array | None:
    if type(x) is not Array or ((a := x._data) is None and (a := data_of(x)) is None) or DRY_RUN.get():
        return None
    placement = x._placement
    if (loop := _loop_for(ufunc, a.dtype)) is None or a.size * loop[1] > placement.fleet.driver.room:
        return None
    try:
        value = _quiet().run(loop[0], a)
    except Exception:
        return None
    if value.nbytes > LITERAL_BYTES:
        placement.fleet.driver.count(value)
    result = handle_on(value, placement, x._descent, NO_DESCENT)
    return result if x._strides is None else laid_out_like(result, (x,))


def binary(ufunc: np.ufunc, x: Any, y: Any) -> Array | None:
    if type(x) is Array:
        if (a := x._data) is None and (a := data_of(x)) is None:
            return None
        placement, size, first, strides = x._placement, a.size, x._descent, x._strides
        if type(y) is Array:
            if (b := y._data) is None and (b := data_of(y)) is None:
                return None
            loop, second, strides = _loop_for(ufunc, a.dtype, b.dtype), y._descent, strides or y._strides
            if loop is not None and (y._placement is not placement or a.shape != b.shape):
                if (broadcast := _broadcast(a, placement, b, y._placement)) is None:
                    return None
                size, placement = broadcast
        elif (kind := SCALARS.get(type(y))) is None:
            return None
        else:
            b, loop, second = y, _loop_for(ufunc, a.dtype, kind), NO_DESCENT
    elif type(y) is not Array or (kind := SCALARS.get(type(x))) is None:
        return None
    else:
        if (b := y._data) is None and (b := data_of(y)) is None:
            return None
        placement, size, first, strides = y._placement, b.size, y._descent, y._strides
        a, loop, second = x, _loop_for(ufunc, kind, b.dtype), NO_DESCENT
    if loop is None or (nbytes := size * loop[1]) > (driver := placement.fleet.driver).room or DRY_RUN.get():
        return None
    try:
        value = _quiet().run(loop[0], a, b)
    except Exception:
        return None
    if nbytes > LITERAL_BYTES:
        driver.count(value)
    result = handle_on(value, placement, first, second)
    return result if strides is None or value.ndim < 2 else laid_out_like(result, (x, y))


def _broadcast(a: Any, first: Placement, b: Any, second: Placement) -> tuple[int, Placement] | None:
    """The size of a result, and its placement if it is small."""
    if first.fleet is not second.fleet:
        return None
    if not b.ndim:
        return a.size, first
    if not a.ndim:
        return b.size, second
    try:
        return _broadcast_rule(((first, a.shape, a.itemsize), (second, b.shape, b.itemsize)))
    except ValueError:
        return None


@functools.lru_cache(maxsize=1024)
def _broadcast_rule(operands: tuple) -> tuple[int, Placement]:
    _, shape, placement = build.elementwise_rule(ufunc_kernel(np.add), np.dtype(bool), operands)
    return math.prod(shape), placement


def in_place(ufunc: np.ufunc, x: Array, y: Any) -> Array | None:
    """`ufunc(x, y, out=x)`."""
    if x._data is None and (data_of(x) is None or x._data is None):
        return None
    kind: Any
    if type(y) is Array:
        if (y._data is None and data_of(y) is None) or y._placement.fleet is not x._placement.fleet:
            return None
        kind, descent = y.dtype, y._descent
    else:
        kind, descent = SCALARS.get(type(y)), NO_DESCENT
    if kind is None or not x._writeable or x._data.nbytes > x._placement.fleet.driver.small_bytes or DRY_RUN.get():
        return None
    if (loop := _loop_for(ufunc, x._data.dtype, kind)) is None or not own_data(x, descent):
        return None
    a, b = x._data, y if type(y) is not Array else data_of(y) if y._data is None else y._data
    if a is None or b is None:
        return None
    try:
        if loop[0] is ufunc:
            _quiet().run(ufunc, a, b, a)
        elif np.shape(b) in ((), a.shape):
            _quiet().run(np.copyto, a, _quiet().run(loop[0], a, b))
        else:
            return None
    except (TypeError, ValueError, OverflowError):  # NumPy raises these before it writes
        return None
    return x


@functools.lru_cache(maxsize=1024)
def _reduction(
    ufunc: np.ufunc, dtype: np.dtype, axis: Any, keepdims: bool, placement: Placement
) -> tuple[Monoid, tuple[int, ...], tuple, Placement]:
    axes = tuple(sorted(as_axes(axis, len(placement.axes))))
    kept = [None if each in axes else names for each, names in enumerate(placement.axes)]
    key = tuple(None if names is None else slice(None) for names in kept) if keepdims else ()
    result = placement.with_axes([names or () for names in kept if keepdims or names is not None])
    dtype = ufunc.resolve_dtypes((None, dtype, None), casting="unsafe", reduction=True)[0]
    return reduction_monoid(ufunc, dtype), axes, key, result


def reduced(ufunc: np.ufunc, x: Any, axis: Any, keepdims: Any) -> Array | None:
    """`ufunc.reduce`, for an associative one."""
    if type(x) is not Array or ((a := x._data) is None and (a := data_of(x)) is None) or DRY_RUN.get():
        return None
    if (
        not a.size
        or not a.ndim
        or type(keepdims) is not bool
        or not (axis is None or type(axis) is int or (type(axis) is tuple and {*map(type, axis)} == {int}))
    ):
        return None
    try:
        monoid, axes, key, placement = _reduction(ufunc, a.dtype, axis, keepdims, x._placement)
        dtype = monoid.dtype
        driver, shape = (fleet := placement.fleet).driver, a.shape
        terms = math.prod([shape[each] for each in axes])
        if (a.size if dtype != a.dtype else a.size // terms) * dtype.itemsize > driver.room:
            return None
        monoid = build.monoid_for(monoid, terms, fleet)
        state = _quiet().run(monoid.lift, [a.astype(dtype, casting="safe", copy=False)], axes, whole(shape), shape)
        value = _quiet().run(monoid.finish, state)
    except (TypeError, ValueError):
        return None
    value = value[key] if key else value
    if value.nbytes > LITERAL_BYTES:
        driver.count(value)
    result = handle_on(value, placement, x._descent, NO_DESCENT, depth=4)
    result._is_shared = True  # it may be a view of a temporary
    return result


@functools.lru_cache(maxsize=256)
def _product_placement(first: Placement, second: Placement, is_left_larger: bool) -> Placement:
    left, right = ("i", "k")[-len(first.axes) :], ("k", "j")[: len(second.axes)]
    output = (*left[:-1], *right[1:])
    operands = ((first, 1 + is_left_larger, left), (second, 2 - is_left_larger, right))
    return place_result(operands, output, (1,) * len(output), 0)


def product(x: Any, y: Any, depth: int = 4) -> Array | None:
    """`x @ y`, of vectors and matrices of one inexact dtype."""
    if type(x) is not Array or type(y) is not Array:
        return None
    if ((a := x._data) is None and (a := data_of(x)) is None) or ((b := y._data) is None and (b := data_of(y)) is None):
        return None
    dtype, driver = a.dtype, x._placement.fleet.driver
    if dtype != b.dtype or dtype.char not in "fdFD" or not (0 < a.ndim < 3 and 0 < b.ndim < 3) or DRY_RUN.get():
        return None
    shape = a.shape[:-1] + b.shape[1:]
    if (
        not (a.size and b.size)
        or a.shape[-1] != len(b)
        or math.prod(shape) * dtype.itemsize > driver.room
        or y._placement.fleet.driver is not driver
    ):
        return None
    before_blas()
    multiply: Any = np.matmul if shape else np.dot  # `dot` copies a reversed vector for BLAS
    value = _quiet().run(multiply, a, b)
    if value.nbytes > LITERAL_BYTES:
        driver.count(value)
    placement = _product_placement(x._placement, y._placement, a.size >= b.size)
    return handle_on(value, placement, x._descent, y._descent, depth)
