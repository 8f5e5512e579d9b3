"""Repeating, rolling, inserting and deleting elements."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.ops.base.array_steps import (
    along,
    as_fibers,
    converted,
    flattened,
    from_front,
    joined,
    placed_like,
    reshaped,
    stretched,
    with_axis,
    with_length,
)
from sharded.ops.base.driver.remembering import remembered
from sharded.ops.base.gather_scatter import index_range
from sharded.ops.base.index_keys import as_index
from sharded.ops.base.operands import INDEX, ArrayLike, Axes, as_array, as_axes, as_shape, is_sharded
from sharded.ops.base.out_sharding import takes_out_sharding
from sharded.ops.base.ufunc_reduceat import count_up_to
from sharded.ops.base.ufuncs import minimum
from sharded.ops.creation.arrays import array, ones, zeros
from sharded.ops.creation.ranges import arange
from sharded.ops.ordering.sorting import argsort

__all__ = ["delete", "insert", "repeat", "resize", "roll", "tile", "trim_zeros"]

FEW_PIECES = 32
"""Up to this many slices are joined as they are. More are read by index, which costs per element."""


def _copies(x: Array, axis: int, count: int, adjacent: bool) -> Array:
    """`count` copies along an axis: of each element in turn if they are `adjacent`, else of all of it."""
    length = x.shape[axis]
    spread = wrap(build.expand_dims(node_of(x), [axis + adjacent]))
    spread = stretched(spread, with_length(spread.shape, axis + adjacent, count))
    return reshaped(spread, with_length(x.shape, axis, length * count))


def tile(A: ArrayLike, reps: Any) -> Array:
    """The whole array, repeated `reps` times along each axis."""
    counts = as_shape(reps)
    x = array(A, ndmin=len(counts))
    for axis, count in reversed(list(enumerate(counts, x.ndim - len(counts)))):
        x = x if count == 1 else _copies(x, axis, count, adjacent=False)
    return array(x, order="C")


def resize(a: ArrayLike, new_shape: Any) -> Array:
    """The elements in a new shape, cut short or repeated to fill it."""
    x, shape = flattened(a), as_shape(new_shape)
    size = math.prod(shape)
    if not x.size:
        return zeros(shape, x.dtype)
    return array(reshaped(tile(x, -(-size // x.size))[:size], shape))


@takes_out_sharding
def repeat(
    a: ArrayLike, repeats: ArrayLike, axis: int | None = None, *, total_repeat_length: int | None = None
) -> Array:
    """Repeats each element. With `total_repeat_length`, the result is cut short or ends with the last element."""
    x, axis = as_fibers(a, axis)
    counts = as_array(repeats) if is_sharded(repeats) else repeats
    counts = counts if isinstance(counts, Array | np.ndarray) else np.asarray(counts, INDEX)
    length = x.shape[axis]
    if counts.dtype.kind not in "biu":
        raise TypeError(f"repeats must be integers, not {counts.dtype}")
    if counts.ndim > 1 or counts.size not in (1, length):
        raise ValueError(f"operands could not be broadcast together with shape ({length},) {counts.shape}")
    if (total_repeat_length is None or not isinstance(counts, Array)) and (counts < 0).any():
        raise ValueError("repeats may not contain negative values.")
    if counts.size == 1 and total_repeat_length is None:
        return _copies(x, axis, int(counts.sum()), adjacent=True)
    if total_repeat_length is None:
        total = int(counts.sum())
    else:
        (total,) = as_shape(total_repeat_length)
    if not (length and total):
        return zeros(with_length(x.shape, axis, total), x.dtype)
    ends = wrap(build.scan(np.add, node_of(stretched(converted(counts, INDEX), (length,))), 0))
    return along(x, axis, count_up_to(minimum(ends[:-1], total), total))


@remembered
def roll(a: ArrayLike, shift: Any, axis: Axes = None) -> Array:
    """Shifts elements along axes. Those that fall off one end come back at the other."""
    x = as_array(a)
    if axis is None:
        return placed_like(reshaped(roll(flattened(x), shift, 0), x.shape), x)
    pairs = np.broadcast(np.asarray(shift), normalize_axis_tuple(axis, x.ndim, allow_duplicate=True))
    if pairs.ndim > 1:
        raise ValueError("'shift' and 'axis' should be scalars or 1D sequences")
    shifts = [0] * x.ndim
    for amount, own in pairs:
        shifts[own] += int(amount)
    rolled = x
    for own, (amount, length) in enumerate(zip(shifts, x.shape)):
        if cut := -amount % max(length, 1):
            rolled = joined([along(rolled, own, slice(cut, None)), along(rolled, own, slice(cut))], own)
    return placed_like(rolled, x)


def _index_array(obj: Any) -> Any:
    index = as_index(obj)
    if index.dtype.kind not in "biu":
        raise IndexError(f"indices must be of integer or boolean type, not {index.dtype}")
    return index


def _from_start(index: Any, length: int, last: int, axis: int) -> Any:
    """Checks that indices go no further than `last`, and counts negative ones from the start."""
    for extreme in index_range(index) if index.size else ():
        if not -length <= extreme <= last:
            raise IndexError(f"index {extreme} is out of bounds for axis {axis} with size {length}")
    index = index.astype(INDEX)
    return index + (index < 0) * length


def delete(arr: ArrayLike, obj: Any, axis: int | None = None) -> Array:
    """A copy without the slices that an index, a slice, indices or a mask select along an axis."""
    x, axis = with_axis(arr, axis)
    length = x.shape[axis]
    if isinstance(obj, slice):
        span = range(length)[obj]
        if span and abs(span.step) == 1:
            first, last = sorted((span[0], span[-1]))
            return joined([along(x, axis, slice(first)), along(x, axis, slice(last + 1, None))], axis)
        obj = np.array(span, INDEX) if len(span) <= FEW_PIECES else obj
    elif (obj := _index_array(obj)).dtype == bool:
        if obj.shape != (length,):
            raise ValueError(f"a mask to delete by must be one dimensional and match the axis length of {length}")
        return along(x, axis, ~obj)
    else:
        obj = _from_start(obj.reshape(-1), length, length - 1, axis)
    if isinstance(obj, np.ndarray) and len(obj) <= FEW_PIECES:
        gone = np.unique(obj).tolist()
        return joined([along(x, axis, slice(a + 1, b)) for a, b in zip([-1, *gone], [*gone, length])], axis)
    kept = ones(length, bool)
    kept[obj] = False
    return along(x, axis, kept)


def insert(arr: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Array:
    """A copy with `values` put before the given indices along an axis."""
    x, axis = with_axis(arr, axis)
    length = x.shape[axis]
    if isinstance(obj, slice):
        span = range(length)[obj]
        obj = (np.arange if len(span) <= FEW_PIECES else arange)(span.start, span.stop, span.step)
    index = _index_array(obj)
    if index.ndim > 1 or (index.dtype == bool and not index.ndim):
        raise ValueError("index array argument obj to insert must be one dimensional or scalar")
    index = _from_start(index.nonzero()[0] if index.dtype == bool else index, length, length, axis)
    new = array(values, x.dtype, ndmin=x.ndim)
    new = reshaped(new, new.shape[-x.ndim :]) if math.prod(new.shape[: -x.ndim]) == 1 else new
    if not index.ndim:  # the values then run along their first axis
        new = wrap(from_front(node_of(new), [axis]))
    new = stretched(new, with_length(x.shape, axis, new.shape[axis] if index.size == 1 else index.size))
    if index.size == 1:
        at = int(index.sum())
        return joined([along(x, axis, slice(at)), new, along(x, axis, slice(at, None))], axis)
    if index.size > FEW_PIECES:
        return _interleaved(x, as_array(index), new, axis)
    pieces, done = [], 0
    for at, number in sorted(zip(index.tolist(), range(index.size))):
        pieces += [along(x, axis, slice(done, done := at)), along(new, axis, slice(number, number + 1))]
    return joined([*pieces, along(x, axis, slice(done, None))], axis)


def _interleaved(x: Array, index: Array, new: Array, axis: int) -> Array:
    length, count = x.shape[axis], len(index)
    order = argsort(index)
    places = index[order] + arange(count)
    sources = arange(length + count) - count_up_to(places, length + count)
    sources[places] = order + length
    return along(joined([x, new], axis), axis, sources)


def trim_zeros(filt: ArrayLike, trim: str = "fb", axis: Axes = None) -> Array:
    """A view without the slices of zeros at the front ("f") and the back ("b") of each axis."""
    x, ends = as_array(filt), trim.lower()
    if ends not in ("f", "b", "fb", "bf"):
        raise ValueError(f"unexpected character(s) in `trim`: {trim!r}")
    index, nonzero = [slice(None)] * x.ndim, converted(x, bool)
    for own in as_axes(axis, x.ndim):
        used = nonzero.any(axis=tuple(other for other in range(x.ndim) if other != own))
        if not used.any():
            index[own] = slice(0)
            continue
        start = operator.index(used.argmax()) if "f" in ends else None
        index[own] = slice(start, len(used) - operator.index(used[::-1].argmax()) if "b" in ends else None)
    return x[(*index, ...)]
