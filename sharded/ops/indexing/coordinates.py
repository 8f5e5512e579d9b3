"""Positions of elements: where they are not zero, and between flat positions and coordinates."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from sharded.array import Array, is_abstract, node_of, wrap
from sharded.ops.base.array_steps import counting, joined, replaced
from sharded.ops.base.gather_scatter import Points, checked, flat_positions, index_range, unravelled
from sharded.ops.base.index_keys import Index, as_index
from sharded.ops.base.operands import BOOL, INDEX, ArrayLike, as_array, as_node, as_shape
from sharded.ops.base.shapes import ravel


def as_integers(indices: ArrayLike) -> Index:
    """Indices for a function that takes no masks, so that booleans count as 0 and 1."""
    index = as_index(indices)
    if index.dtype.kind not in "biu":
        raise TypeError(f"indices must be integers, not {index.dtype}")
    return index.astype(INDEX, copy=False) if isinstance(index, np.ndarray) else as_array(index, INDEX)


def bounded(index: Index, length: int, mode: str) -> Index:
    """Brings indices within an axis by NumPy's mode "wrap" or "clip"."""
    if mode not in ("wrap", "clip"):
        raise ValueError(f"mode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    inside = index % max(length, 1) if mode == "wrap" else index.clip(0, length - 1)
    return inside if isinstance(inside, Array) else np.asarray(inside)


def within(index: Index, length: int, mode: str, complaint: str) -> Index:
    """As `bounded`, with a mode "raise" that refuses negative indices too."""
    if mode != "raise":
        return bounded(index, length, mode)
    if isinstance(index, Array) and is_abstract(node_of(index)):
        return checked(index - (index < 0) * length, length, 0, at_once=False)
    lowest, highest = index_range(index) if index.size else (0, -1)
    if lowest < 0 or highest >= length:
        raise ValueError(f"{complaint}: {lowest if lowest < 0 else highest} is out of bounds for size {length}")
    return index


def _first_positions(mask: Array, size: int) -> Array:
    """The positions of the first `size` true elements, and then -1. Nothing is counted, so it works under `vmap`."""
    if (size := operator.index(size)) < 0:
        raise ValueError(f"size must not be negative, but it is {size}")
    flat = ravel(mask)
    slots = replaced(flat.cumsum() - 1, ~flat, size).clip(0, size)
    unfilled = node_of(counting(size + 1, flat) * 0 - 1)
    return wrap(Points([slots], [0], 0).write(unfilled, node_of(counting(flat.size, flat))))[:size]


def nonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> tuple[Array, ...]:
    """The indices of the elements that are not zero, an array for each axis.

    With `size` there are that many, cut short or padded with `fill_value`: 0, a number, or one for each axis.
    """
    mask = as_array(a, BOOL)
    if not mask.ndim:
        raise ValueError("Calling nonzero on 0d arrays is not allowed. Use sh.atleast_1d(scalar).nonzero() instead.")
    if size is None:
        return tuple(map(as_array, unravelled(flat_positions(mask), mask.shape)))
    fills = fill_value if isinstance(fill_value, tuple) else (0 if fill_value is None else fill_value,) * mask.ndim
    if len(fills) != mask.ndim:
        raise ValueError(f"fill_value must be a number, or a tuple with one for each of {mask.ndim} axes, not {fills}")
    flat = _first_positions(mask, size)
    return tuple(replaced(index, flat < 0, fill) for index, fill in zip(unravelled(flat, mask.shape), fills))


def flatnonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> Array:
    """The row-major positions of the elements that are not zero."""
    return nonzero(ravel(a), size=size, fill_value=fill_value)[0]


def argwhere(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> Array:
    """The indices of the elements that are not zero, a row for each element."""
    x = as_array(a)
    columns = nonzero(x if x.ndim else x[None], size=size, fill_value=fill_value)
    table = joined([column[:, None] for column in columns], 1)
    return table if x.ndim else table[:, :0]


def _direction(order: str) -> int:
    if order not in ("C", "F"):
        raise ValueError(f"only 'C' or 'F' order is permitted, not {order!r}")
    return 1 if order == "C" else -1


def unravel_index(indices: ArrayLike, shape: Any, order: str = "C") -> tuple[Array, ...]:
    """The coordinates of flat positions in an array of some shape."""
    lengths, step = as_shape(shape), _direction(order)
    flat = as_array(within(as_integers(indices), math.prod(lengths), "raise", "invalid flat index"))
    if not lengths and flat.ndim:
        raise ValueError("multiple indices are not supported for 0d arrays")
    return tuple(wrap(as_node(index)) for index in unravelled(flat, lengths[::step])[::step])[: len(lengths)]


def ravel_multi_index(multi_index: Sequence[ArrayLike], dims: Any, mode: Any = "raise", order: str = "C") -> Array:
    """The flat positions of coordinates in an array of some shape."""
    lengths, step = as_shape(dims), _direction(order)
    modes = [mode] * len(lengths) if isinstance(mode, str) else list(mode)
    if len(multi_index) != len(lengths) or len(modes) != len(lengths):
        raise ValueError(f"multi_index and the modes must be sequences of length {len(lengths)}")
    if math.prod(lengths) > np.iinfo(INDEX).max:
        raise ValueError(f"invalid dims: an array of shape {lengths} is larger than the maximum possible size")
    flat = as_array(0, INDEX)
    for axis in range(len(lengths))[::step]:
        index = within(as_integers(multi_index[axis]), lengths[axis], modes[axis], "invalid entry in coordinates array")
        flat = flat * lengths[axis] + index
    if flat.size and 0 in lengths:
        raise ValueError(f"an array of shape {lengths} has no positions")
    return flat
