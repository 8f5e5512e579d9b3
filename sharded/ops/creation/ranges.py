"""Ranges and coordinate grids. Their elements are computed where they are used, and take no memory until then."""

from __future__ import annotations

import datetime
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.kernels.dtypes import kind_of, working_dtype
from sharded.ops.base import ufuncs
from sharded.ops.base.array_steps import converted, from_front, laid_along, placed, positions, replaced, stretched
from sharded.ops.base.operands import (
    INDEX,
    ArrayLike,
    DTypeLike,
    as_array,
    as_dtype,
    as_node,
    as_shape,
    is_sharded,
    new_placement,
    promoted,
)
from sharded.ops.base.out_sharding import takes_out_sharding

__all__ = ["arange", "fromfunction", "geomspace", "indices", "ix_", "linspace", "logspace", "meshgrid"]

_DATES = (np.datetime64, datetime.date)
_DURATIONS = (np.timedelta64, datetime.timedelta)


def _counting(length: int, dtype: np.dtype, device: Any) -> Array:
    return positions((length,), 0, new_placement((length,), dtype, device))


def _range_length(quotient: Any) -> int:
    if math.isnan(quotient):
        raise ValueError("arange: cannot compute length")
    if not abs(quotient) < 2**63:
        raise ValueError("Maximum allowed size exceeded")
    return max(0, math.ceil(quotient))


def _time_range(start: Any, stop: Any, step: Any, dtype: np.dtype | None, device: Any) -> Array:
    dated = dtype.kind == "M" if dtype is not None else isinstance(start, _DATES) or isinstance(stop, _DATES)
    if dated and start is None:
        raise ValueError("arange requires both a start and a stop for NumPy datetime64 ranges")
    kind = "M8" if dated else "m8"
    is_offset = dated and isinstance(stop, (int, np.integer, *_DURATIONS))
    given = [(0 if start is None else start, kind), (stop, "m8" if is_offset else kind), (step, "m8")]
    values = [np.array(value).astype(own) for value, own in given]
    if dtype is None or np.datetime_data(dtype)[0] == "generic":
        dtype = np.result_type(*values)
    unit = dtype.str[3:]
    # "same_kind" refuses a duration in months or years as one in days.
    values = [value.astype(own + unit, casting="same_kind") for value, (_, own) in zip(values, given)]
    if any(map(np.isnat, values)):
        raise ValueError("arange: cannot use NaT (not-a-time) datetime values")
    first, last, stride = (int(value.astype(np.int64)) for value in values)
    if not stride:
        raise ValueError("arange: step cannot be zero")
    length = len(range(first, first + last if is_offset else last, stride))
    return placed(converted(_counting(length, dtype, device) * stride + first, dtype), device)


@takes_out_sharding
def arange(
    start: Any = None,
    stop: Any = None,
    step: Any = None,
    dtype: DTypeLike = None,
    *,
    device: Any = None,
    like: Any = None,
) -> Array:
    """Evenly spaced values from `start` up to `stop`, with the very length and values that NumPy gives."""
    start, stop, step = (np.asarray(x)[()] if isinstance(x, Array | np.ndarray) else x for x in (start, stop, step))
    if stop is None:
        start, stop = None, start
    if stop is None:
        raise TypeError("arange() requires stop to be specified.")
    step, dtype = 1 if step is None else step, None if dtype is None else as_dtype(dtype)
    timed = any(isinstance(x, _DATES + _DURATIONS) for x in (start, stop, step))
    if timed if dtype is None else dtype.kind in "mM":
        return _time_range(start, stop, step, dtype, device)
    start = 0 if start is None else start
    if dtype is None:
        dtype = as_dtype(np.result_type(INDEX, *map(np.asarray, (start, stop, step))))
    if kind_of(dtype) not in "biufc":
        raise TypeError(f"arange() not supported for inputs with DType {dtype}")
    quotient = (stop - start) / step
    if isinstance(quotient, complex) and dtype.kind == "c":
        length = min(_range_length(quotient.real), _range_length(quotient.imag))
    elif quotient == 0 and stop != start:  # the quotient underflowed
        length = int(math.copysign(1, quotient) > 0)
    else:
        length = _range_length(float(quotient))
    head = np.empty(min(length, 2), dtype)
    for index in range(len(head)):
        head[index] = start + step if index else start
    if length <= 2:
        return placed(head, device)
    if dtype.kind == "b":
        raise TypeError("arange() is only supported for booleans when the result has at most length 2.")
    return placed(_progression(head, _counting(length, dtype, device)), device)


def _progression(head: np.ndarray, index: Array) -> Array:
    """Continues two elements as NumPy does: by their difference in their own dtype, not by the step."""
    working = head.astype(working_dtype(head.dtype))
    first, delta = working[:1], working[1:] - working[:1]
    values = converted(index, working.dtype)
    values = values if delta[0] == 1 else values * delta[0]
    values = values if first[0] == 0 else values + first[0]
    if (first + delta)[0] != working[1]:
        values = replaced(values, index == 1, working[1])
    return converted(values, head.dtype)


def _sample_count(num: Any) -> int:
    if (count := operator.index(num)) < 0:
        raise ValueError(f"Number of samples, {count}, must be non-negative.")
    return count


def _sample_index(num: int, ndim: int, dtype: np.dtype, device: Any = None) -> Array:
    """0 to `num` along a new first axis, before `ndim` others."""
    return laid_along(_counting(num, dtype, None if ndim else device), 0, ndim + 1)


def _samples(values: Array, dtype: DTypeLike, axis: int, device: Any) -> Array:
    return placed(wrap(from_front(as_node(values, dtype), [normalize_axis_index(axis, values.ndim)])), device)


def _inexact(*operands: ArrayLike) -> list[Array]:
    """Of one floating-point dtype and one shape."""
    nodes = promoted(*(float(x) if type(x) is int else x for x in operands), 1.0)[:-1]
    shape = build.broadcast_shape([node.shape for node in nodes])
    return [wrap(build.broadcast(node, shape)) for node in nodes]


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    """`num` evenly spaced samples between two values, or between two arrays along a new axis."""
    num = _sample_count(num)
    first, last = _inexact(start, stop)
    intervals, delta = num - 1 if endpoint else num, last - first
    index = _sample_index(num, first.ndim, first.dtype, device)
    values = converted(index, first.dtype)
    if intervals > 0:
        step = delta / intervals
        # A step that underflows would lose the whole interval.
        values = replaced(values * step, step == 0, values / intervals * delta) + first
    else:
        step, values = as_array(math.nan), values * delta + first
    if endpoint and num > 1:
        values = replaced(values, index == num - 1, last)
    if dtype is not None and as_dtype(dtype).kind in "iu":
        values = ufuncs.floor(values)
    values = _samples(values, dtype, axis, device)
    return (values, step) if retstep else values


def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: DTypeLike = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Array:
    """`base` to the power of evenly spaced exponents."""
    first, last = _inexact(start, stop)
    if not isinstance(base, int | float):
        base = as_array(base)
        first = stretched(first, build.broadcast_shape([first.shape, base.shape]))
    return _samples(ufuncs.power(base, linspace(first, last, num, endpoint)), dtype, axis, device)


def geomspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Array:
    """A geometric progression between two values, or between two arrays along a new axis."""
    num = _sample_count(num)
    for end in (start, stop):
        if (as_array(end) == 0).any() if is_sharded(end) else np.any(np.equal(end, 0)):
            raise ValueError("Geometric sequence cannot include zero")
    first, last, _ = _inexact(as_array(start), as_array(stop), np.zeros((), as_dtype(dtype)))
    sign = ufuncs.sign(first)
    first, last = first / sign, last / sign
    index = _sample_index(num, first.ndim, first.dtype)
    values = replaced(logspace(ufuncs.log10(first), ufuncs.log10(last), num, endpoint), index == 0, first)
    if endpoint and num > 1:
        values = replaced(values, index == num - 1, last)
    return _samples(values * sign, dtype, axis, device)


def indices(dimensions: Any, dtype: DTypeLike = int, sparse: bool = False, *, device: Any = None) -> Any:
    """The index of every element along each axis: stacked, or as a tuple of arrays that broadcast."""
    shape, dtype = as_shape(tuple(dimensions)), as_dtype(dtype)
    placement = new_placement(shape, dtype)
    lines = [as_node(positions(shape, axis, placement), dtype) for axis in range(len(shape))]
    if sparse:
        return tuple(placed(wrap(line), device) for line in lines)
    if not shape:
        return placed(np.empty(0, dtype), device)
    return placed(wrap(build.concatenate([build.broadcast(line, (1, *shape)) for line in lines], 0)), device)


def fromfunction(
    function: Callable[..., Any],
    shape: Any,
    *,
    dtype: DTypeLike = float,
    like: Any = None,
    device: Any = None,
    **kwargs: Any,
) -> Any:
    """Calls `function` once, on a sharded array of indices for each axis."""
    lines = indices(shape, dtype, sparse=True)
    return function(*(placed(stretched(x, as_shape(shape)), device) for x in lines), **kwargs)


def meshgrid(*xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    """Coordinate arrays from coordinate vectors."""
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = list(range(len(xi)))
    if indexing == "xy" and len(xi) > 1:
        axes[:2] = 1, 0
    lines = [
        build.reshape(node, tuple(node.size if other == axis else 1 for other in range(len(xi))))
        for axis, node in zip(axes, map(as_node, xi))
    ]
    if sparse or not lines:
        return tuple(map(wrap, lines))
    shape = build.broadcast_shape([line.shape for line in lines])
    grids = [build.broadcast(line, shape) for line in lines]
    # One sharding for all, so that computing with them moves nothing.
    leader = max(grids, key=lambda grid: (grid.placement.committed, math.prod(grid.placement.grid)))
    placement = leader.placement if leader.placement.committed else new_placement(shape, leader.dtype)
    return tuple(wrap(build.pin(grid, placement)) for grid in grids)


def ix_(*args: ArrayLike) -> tuple[Array, ...]:
    """Index arrays that select the cross product of the given indices or masks."""
    lines = []
    for given in args:
        line = as_array(given)
        if line.ndim != 1:
            raise ValueError("Cross index must be 1 dimensional")
        if not line.size and not hasattr(given, "dtype"):
            line = converted(line, INDEX)
        lines.append(line.nonzero()[0] if line.dtype == bool else line)
    return meshgrid(*lines, sparse=True, indexing="ij")
