"""The strides that NumPy would give an array. No memory is laid out by them: they decide between view and copy."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from sharded.array import Array, lenses_of
from sharded.sharding.box import Shape
from sharded.sharding.reshape import axis_groups

Strides = tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def c_strides(shape: Shape, itemsize: int) -> Strides:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(length, 1)
    return tuple(reversed(strides))


def strides_of(x: Array) -> Strides:
    """In bytes."""
    if x._strides is None and (base := x._base) is not None:
        if x._data is not None and base._strides is None and base._data is not None and base._data.flags.c_contiguous:
            return x._data.strides
        lenses_of(x)
    return c_strides(x.shape, x.itemsize) if x._strides is None else x._strides


def is_dense(x: Array, order: Sequence[int]) -> bool:
    """Whether the elements follow each other without gaps, with the axes in this order from slowest to fastest."""
    shape, strides = x.shape, strides_of(x)
    expected = c_strides(tuple(shape[axis] for axis in order), x.itemsize)
    return 0 in shape or all(shape[axis] == 1 or strides[axis] == stride for axis, stride in zip(order, expected))


def contiguity(x: Array) -> tuple[bool, bool]:
    """Whether it is contiguous in C's order, and whether in Fortran's."""
    return is_dense(x, range(x.ndim)), is_dense(x, range(x.ndim)[::-1])


def axis_order(x: Array, order: str | None) -> list[int]:
    """The axes from slowest to fastest, for one of NumPy's `order` letters."""
    if not isinstance(order, str | None):
        raise TypeError(f"order must be str, not {type(order).__name__}")
    letter, axes = "C" if order is None else order.upper(), list(range(x.ndim))
    if letter not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    if letter in "AK":
        is_c, is_f = contiguity(x)
        if letter == "K" and not (is_c or is_f):
            return list(_memory_order(((x.shape, x.strides),), x.ndim))
        letter = "F" if is_f and not is_c else "C"
    return axes[::-1] if letter == "F" else axes


@functools.lru_cache(maxsize=1024)
def _memory_order(arrays: tuple[tuple[Shape, Strides], ...], ndim: int) -> tuple[int, ...]:
    """By decreasing stride, or in C's order where the arrays disagree.

    An axis that is broadcast or has length 1 gives no reason to move another.
    """
    steps = [
        [0] * (ndim - len(shape)) + [abs(stride) if length > 1 else 0 for length, stride in zip(shape, strides)]
        for shape, strides in arrays
    ]
    order: list[int] = []
    for axis in reversed(range(ndim)):
        place = 0
        for after, other in enumerate(order, 1):
            is_faster = [own[axis] < own[other] for own in steps if own[axis] and own[other]]
            if not all(is_faster):
                break
            place = after if is_faster else place
        order.insert(place, axis)
    return tuple(order)


def laid_out(x: Array, axes: Sequence[int]) -> Array:
    """Gives a new array dense strides, with the axes in this order from slowest to fastest."""
    if strides := _dense_strides(x.shape, x.itemsize, tuple(axes)):
        x._strides = strides
    return x


@functools.lru_cache(maxsize=1024)
def _dense_strides(shape: Shape, itemsize: int, axes: tuple[int, ...]) -> Strides | None:
    if list(axes) == sorted(axes):
        return None
    strides = c_strides(tuple(shape[axis] for axis in axes), itemsize)
    return tuple(strides[axes.index(axis)] for axis in range(len(shape)))


@functools.lru_cache(maxsize=1024)
def is_transposed(strides: Strides) -> bool:
    return any(0 < abs(a) < abs(b) for a, b in itertools.combinations(strides, 2))


def laid_out_like(result: Array, operands: Sequence[object]) -> Array:
    """Gives a new elementwise result the order of its operands in memory."""
    for x in operands:
        strides = x._strides if type(x) is Array else x.strides if isinstance(x, np.ndarray) else None
        if strides and is_transposed(strides):
            arrays = tuple([(x.shape, x.strides) for x in operands if isinstance(x, Array | np.ndarray)])
            return laid_out(result, _memory_order(arrays, result.ndim))
    return result


def laid_out_in(order: str | None, result: Array, operands: Sequence[object]) -> Array:
    """As `laid_out_like`, for a ufunc's `order`. "A" is Fortran's if all the operands are."""
    axes = axis_order(result, order)
    if order in (None, "K", "k"):
        return laid_out_like(result, operands)
    is_fortran = [x.flags.f_contiguous for x in operands if isinstance(x, Array | np.ndarray)]
    return laid_out(result, axes[::-1] if order in ("A", "a") and all(is_fortran) else axes)


def reshaped_strides(shape: Shape, strides: Strides, target: Shape, itemsize: int) -> Strides | None:
    """The strides after a row-major reshape, or None if NumPy would have to copy."""
    if shape == target:
        return strides
    if 0 in shape:
        return c_strides(target, itemsize)
    innermost = {}
    for ins, outs in axis_groups(shape, target):
        if any(strides[outer] != strides[inner] * shape[inner] for outer, inner in itertools.pairwise(ins)):
            return None
        innermost[outs[-1]] = stride = strides[ins[-1]]
    result = []
    stride = stride if innermost else itemsize
    for axis in reversed(range(len(target))):
        result.append(stride := innermost.get(axis, stride))
        stride *= target[axis]
    return tuple(reversed(result))
