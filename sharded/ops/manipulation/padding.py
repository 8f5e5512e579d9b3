"""Padding. Each margin is made from slices near an edge and joined to the array, so only edges cross devices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, node_of
from sharded.kernels.dtypes import kind_of
from sharded.ops.base.array_steps import along, converted, joined, laid_along, placed_like, stretched, with_length
from sharded.ops.base.driver.remembering import remembered
from sharded.ops.base.operands import ArrayLike, as_array
from sharded.ops.base.shapes import flip
from sharded.ops.base.ufuncs import rint
from sharded.ops.creation.arrays import zeros
from sharded.ops.creation.ranges import arange, linspace
from sharded.ops.manipulation.rearranging import tile
from sharded.ops.ordering.quantiles import median

__all__ = ["pad"]

Margin = Callable[[Array, int, int, Any], Array]
"""From an array, an axis, a width and the mode's option: what comes after the array along that axis.

What comes before it is the mirror image of what would come after its mirror image.
"""


def _last(x: Array, axis: int, count: int = 1) -> Array:
    return along(x, axis, slice(max(x.shape[axis] - count, 0), None))


def _constant(x: Array, axis: int, width: int, value: Any) -> Array:
    if isinstance(value, Array):
        return converted(value, x.dtype)
    filler = np.empty((), x.dtype)
    filler[...] = value.item() if value.dtype.kind in "SU" else value
    return as_array(filler)


def _edge(x: Array, axis: int, width: int, option: None) -> Array:
    return _last(x, axis)


def _linear_ramp(x: Array, axis: int, width: int, end: Any) -> Array:
    edge = along(x, axis, -1)
    return flip(linspace(end, edge, width, endpoint=False, dtype=x.dtype, axis=axis), axis)


def _statistic(reduce: Callable[[Array, int], Array], x: Array, axis: int, width: int, length: Any) -> Array:
    count = x.shape[axis] if length is None else int(np.round(length))
    if count < 0:
        raise ValueError("stat_length can't contain negative values")
    value = reduce(_last(x, axis, count), axis)
    return converted(rint(value) if x.dtype.kind in "iu" and kind_of(value.dtype) == "f" else value, x.dtype)


def _wrap(x: Array, axis: int, width: int, option: None = None) -> Array:
    periods = -(-width // x.shape[axis])
    return along(x if periods == 1 else tile(x, with_length((1,) * x.ndim, axis, periods)), axis, slice(width))


def _mirror(skip: int, x: Array, axis: int, width: int, reflect_type: str) -> Array:
    """`skip` is 1 if the mirror stands on the last element, and 0 if it stands after it."""
    if x.shape[axis] == 1:
        return x
    odd = reflect_type == "odd"
    back = along(flip(x, axis), axis, slice(skip, skip + width))
    back = converted(2 * _last(x, axis) - back, x.dtype) if odd else back
    if back.shape[axis] == width:
        return back
    # There and back again is one period. Odd reflections drift by the same amount in each.
    forth = along(x, axis, slice(skip, None))
    if not odd:
        return _wrap(joined([back, forth], axis), axis, width)
    drift = converted(2 * (_last(x, axis) - along(x, axis, slice(1))), x.dtype)
    period = joined([back, forth + drift], axis)
    laps = laid_along(converted(arange(width) // period.shape[axis], x.dtype), axis, x.ndim)
    return _wrap(period, axis, width) + laps * drift


def _statistic_mode(reduce: Callable[[Array, int], Array]) -> tuple[Margin, str, None]:
    return functools.partial(_statistic, reduce), "stat_length", None


_MODES: dict[str, tuple[Margin, str | None, Any]] = {
    "constant": (_constant, "constant_values", 0),
    "empty": (lambda x, *_: zeros((), x.dtype), None, None),
    "edge": (_edge, None, None),
    "linear_ramp": (_linear_ramp, "end_values", 0),
    "maximum": _statistic_mode(lambda x, axis: x.max(axis, keepdims=True)),
    "minimum": _statistic_mode(lambda x, axis: x.min(axis, keepdims=True)),
    "mean": _statistic_mode(lambda x, axis: x.mean(axis, keepdims=True)),
    "median": _statistic_mode(lambda x, axis: median(x, axis, keepdims=True)),
    "reflect": (functools.partial(_mirror, 1), "reflect_type", "even"),
    "symmetric": (functools.partial(_mirror, 0), "reflect_type", "even"),
    "wrap": (_wrap, None, None),
}
"""For each mode: its margin, and the name and the default of its option."""


def _pairs(value: Any, ndim: int) -> Any:
    """A value for each side of each axis."""
    return stretched(value, (ndim, 2)) if isinstance(value, Array) else np.broadcast_to(value, (ndim, 2))


def _widths(pad_width: Any, ndim: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        by_axis = {normalize_axis_index(axis, ndim): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(ndim)]
    widths = np.asarray(pad_width)
    if widths.dtype.kind != "i":
        raise TypeError("`pad_width` must be of integral type.")
    if (widths < 0).any():
        raise ValueError("index can't contain negative values")
    return _pairs(widths, ndim).tolist()


@remembered
def pad(array: ArrayLike, pad_width: Any, mode: str = "constant", **kwargs: Any) -> Array:
    """The array with margins, in any of NumPy's named modes and with their options."""
    x = as_array(array)
    if callable(mode) or mode not in _MODES:
        raise ValueError(f"mode {mode!r} is not supported: use one of {', '.join(_MODES)}")
    margin, option, default = _MODES[mode]
    if unknown := set(kwargs) - {option}:
        raise ValueError(f"unsupported keyword arguments for mode {mode!r}: {unknown}")
    options, padded = _pairs(kwargs.get(option or "", default), x.ndim), x
    for axis, (before, after) in enumerate(_widths(pad_width, x.ndim)):
        if (before or after) and not x.shape[axis] and mode not in ("constant", "empty"):
            raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'")
        parts = [padded]
        if before:
            mirrored = margin(flip(padded, axis), axis, before, options[axis, 0])
            parts.insert(0, flip(stretched(mirrored, with_length(padded.shape, axis, before)), axis))
        if after:
            parts.append(
                stretched(margin(padded, axis, after, options[axis, 1]), with_length(padded.shape, axis, after))
            )
        padded = joined(parts, axis) if before or after else padded
    own = node_of(x).placement
    return placed_like(padded, x) if own.is_split or own.committed else as_array(padded).copy()
