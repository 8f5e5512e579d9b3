"""Reading an array at computed indices, when it lies in separate cells.

A selection has an array of indices for each of some `axes`, all of one length, and a box `rest` over the
other axes. Its result has the points along the first axis, and then the other axes in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sharded.sharding.box import Box, Cuts, as_slices, shape_of, split, within

FEW_CUTS = 8
Members = np.ndarray | slice


def stable_order(keys: np.ndarray) -> np.ndarray:
    """For integers from 0. Narrow ones get NumPy's radix sort."""
    return np.argsort(keys.astype(np.min_scalar_type(keys.max()), copy=False), stable=True)


def group_starts(ordered: np.ndarray) -> np.ndarray:
    """Where each group of equal keys starts, and where the last one ends."""
    return np.concatenate([[0], np.flatnonzero(ordered[1:] != ordered[:-1]) + 1, [len(ordered)]])


def intervals_of(index: np.ndarray, cuts: Cuts) -> np.ndarray:
    """The number of the interval that each index is in. A binary search is slow on shuffled indices."""
    inner = cuts[1:-1]
    if len(inner) > FEW_CUTS:
        period = inner[1] - inner[0]
        if period and list(inner) == list(range(inner[0], cuts[-1], period)) and inner[0] - cuts[0] <= period:
            return (index - (inner[0] - period)) // period
        return np.searchsorted(inner, index, "right")
    numbers = np.zeros(len(index), np.uint8)
    for cut in inner:
        numbers += index >= cut
    return numbers


def group_points(coordinates: Sequence[np.ndarray]) -> Iterator[tuple[Members, tuple[int, ...]]]:
    """The points in each cell, from the cell's coordinate along each axis."""
    keys = coordinates[0]
    for along in coordinates[1:]:
        keys = keys.astype(np.intp) * (int(along.max()) + 1) + along
    if keys.min() == keys.max():
        yield slice(None), tuple(int(along[0]) for along in coordinates)
        return
    order = stable_order(keys)
    starts = group_starts(keys[order])
    for start, stop in zip(starts, starts[1:]):  # noqa: RUF007
        yield order[start:stop], tuple(int(along[order[start]]) for along in coordinates)


def interleave(axes: Sequence[int], indexed: Sequence, rest: Sequence) -> tuple:
    """One item for each axis: those of `indexed` at `axes`, and those of `rest` between."""
    items = list(rest)
    for axis, item in zip(axes, indexed):
        items.insert(axis, item)
    return tuple(items)


def take_points(
    data: np.ndarray, box: Box, axes: Sequence[int], indices: Sequence[np.ndarray], rest: Box
) -> np.ndarray:
    """Selects from the array that holds `box`."""
    others = tuple(span for axis, span in enumerate(box) if axis not in axes)
    local = tuple(index - box[axis].start if box[axis].start else index for axis, index in zip(axes, indices))
    if tuple(axes) == (0,) and rest == others and data.flags.c_contiguous:
        return data.take(local[0], axis=0)
    return np.moveaxis(data, axes, range(len(axes)))[(*local, *as_slices(within(rest, others)))]


def take_by_cells(
    cuts: Sequence[Cuts],
    axes: Sequence[int],
    indices: Sequence[np.ndarray],
    rest: Box,
    dtype: np.dtype,
    take: Callable[[Sequence[int], Sequence[np.ndarray], Box], np.ndarray],
) -> np.ndarray:
    """Selects from a grid, by calling `take(cell, indices, rest)` for the part of the selection in each cell."""
    parts = list(split(rest, [points for axis, points in enumerate(cuts) if axis not in axes]))
    if len(parts) == 1 and all(len(cuts[axis]) == 2 for axis in axes):
        return take(interleave(axes, [0] * len(axes), parts[0][0]), indices, rest)
    out = np.empty((len(indices[0]), *shape_of(rest)), dtype)
    coordinates = [intervals_of(index, cuts[axis]) for axis, index in zip(axes, indices)]
    for members, cell in group_points(coordinates):
        own = [index[members] if isinstance(members, slice) else index.take(members) for index in indices]
        for others, part in parts:
            out[(members, *as_slices(within(part, rest)))] = take(interleave(axes, cell, others), own, part)
    return out
