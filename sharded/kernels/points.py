"""Reading and updating an array at computed indices, when it lies in separate cells.

A selection has an array of indices for each of some `axes`, all of one length, and a box `rest` over the
other axes. Its result has the points along the first axis, and then the other axes in order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sharded.kernels.compiled.routines import rows as compiled
from sharded.kernels.compiled.routines.routine import can_compile
from sharded.kernels.dtypes import FLOAT32, is_ml_float
from sharded.sharding.box import Box, Cuts, Shape, as_slices, shape_of, split, within

COMPILED_FROM = 1 << 14
FEW_CUTS = 8
Allocate = Callable[[Shape, np.dtype], np.ndarray]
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


def _is_compiled(rows: np.ndarray) -> bool:
    return rows.size >= COMPILED_FROM and compiled.has_plain_rows(rows) and can_compile()


class Grouping:
    """Points by the cell of a grid that each lies in. Cells are numbered in row-major order."""

    def __init__(self, indices: Sequence[np.ndarray], cuts: Sequence[Cuts]) -> None:
        self._grid = tuple(len(points) - 1 for points in cuts)
        cells = math.prod(self._grid)
        self.keys = keys = np.zeros(len(indices[0]), np.min_scalar_type(cells))
        """The cell of each point."""
        cut = [(index, points) for index, points in zip(indices, cuts) if len(points) > 2]
        if not cut:
            counts = np.array([len(keys)])
        elif _is_compiled(keys):
            counts = compiled.number_cells([index for index, _ in cut], [points for _, points in cut], keys)
        else:
            for index, points in cut:
                keys *= len(points) - 1
                np.add(keys, intervals_of(index, points), out=keys, casting="unsafe")
            counts = np.bincount(keys, minlength=cells)
        self.starts = np.concatenate([[0], counts.cumsum()])
        """Of each cell's points, once they are grouped, and the end of the last."""
        self.filled = counts.nonzero()[0]
        self.is_grouped = len(self.filled) == 1 or not (keys[1:] < keys[:-1]).any()

    def cells(self) -> Iterator[tuple[tuple[int, ...], slice]]:
        """The coordinates of each cell that has points, and where those lie once they are grouped."""
        coordinates = zip(*(along.tolist() for along in np.unravel_index(self.filled, self._grid)))
        return zip(coordinates, map(slice, self.starts[self.filled].tolist(), self.starts[self.filled + 1].tolist()))

    @functools.cached_property
    def _order(self) -> np.ndarray:
        return self.keys.argsort(stable=True)

    def group(self, rows: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Fills a contiguous array with a row for each point, cell by cell and otherwise in order."""
        if self.is_grouped:
            out[...] = rows
        elif rows.dtype == out.dtype and _is_compiled(rows):
            compiled.regroup(self.keys, self.starts, rows, out, back=False)
        else:
            rows.astype(out.dtype, copy=False).take(self._order, 0, out, "clip")
        return out

    def ungroup(self, grouped: np.ndarray, out: np.ndarray) -> None:
        if _is_compiled(out):
            compiled.regroup(self.keys, self.starts, out, grouped, back=True)
        else:
            out[self._order] = grouped


def _local(box: Box, axes: Sequence[int], indices: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    return tuple(index - box[axis].start if box[axis].start else index for axis, index in zip(axes, indices))


def empty_selection(empty: Allocate, axes: Sequence[int], count: int, rest: Box, dtype: np.dtype) -> np.ndarray:
    """In memory, the points lie where a single indexed axis does, as most users of the result want them."""
    place, shape = axes[0] if len(axes) == 1 else 0, shape_of(rest)
    out = empty((*shape[:place], count, *shape[place:]), dtype)
    return np.moveaxis(out, place, 0) if place else out


def take_points(
    data: np.ndarray,
    box: Box,
    axes: Sequence[int],
    indices: Sequence[np.ndarray],
    rest: Box,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Selects from the array that holds `box`."""
    out = empty_selection(np.empty, axes, len(indices[0]), rest, data.dtype) if out is None else out
    others = tuple(span for axis, span in enumerate(box) if axis not in axes)
    if rest != others:
        data = data[interleave(axes, [slice(None)] * len(axes), as_slices(within(rest, others)))]
    is_plain = data.flags.c_contiguous and data.dtype == out.dtype
    if is_plain and axes[-1] == len(axes) - 1 and _is_compiled(out):
        compiled.visit({0: (data, box)}, None, indices, out, "take")
    elif is_plain and len(axes) == 1:
        data.take(_local(box, axes, indices)[0], axes[0], np.moveaxis(out, 0, axes[0]) if axes[0] else out, "clip")
    else:
        out[...] = np.moveaxis(data, axes, range(len(axes)))[_local(box, axes, indices)]
    return out


def take_by_cells(
    cuts: Sequence[Cuts],
    axes: Sequence[int],
    indices: Sequence[np.ndarray],
    rest: Box,
    out: np.ndarray,
    take: Callable[[Sequence[int], Sequence[np.ndarray], Box, np.ndarray], object],
    empty: Allocate = np.empty,
    at_hand: Callable[[Sequence[int]], tuple[np.ndarray | None, Box]] | None = None,
    finish: Callable[[], object] = lambda: None,
) -> np.ndarray:
    """Selects from a grid, by calling `take(cell, indices, rest, out)` for the part of the selection in each cell.

    `at_hand` gives a cell's array, if that is in memory, and its box. Points in such cells need no grouping.
    `take` may leave its work to one call of `finish`.
    """
    parts = list(split(rest, [points for axis, points in enumerate(cuts) if axis not in axes]))

    def take_parts(cell: Sequence[int], own: Sequence[np.ndarray], into: np.ndarray) -> np.ndarray:
        for others, part in parts:
            place = into if len(parts) == 1 else into[:, *as_slices(within(part, rest))]
            take(interleave(axes, cell, others), own, part, place)
        return into

    if all(len(cuts[axis]) == 2 for axis in axes):
        take_parts([0] * len(axes), indices, out)
        finish()
        return out
    grouping = Grouping(indices, [cuts[axis] for axis in axes])
    cells = list(grouping.cells())

    def take_grouped(grouped: Sequence[np.ndarray], into: np.ndarray) -> np.ndarray:
        for cell, members in cells:
            take_parts(cell, [index[members] for index in grouped], into[members])
        finish()
        return into

    if grouping.is_grouped:
        return take_grouped(indices, out)
    if at_hand and axes[-1] == len(axes) - 1 and _is_compiled(out):
        held = (at_hand((*cell, *parts[0][0])) for cell, _ in cells)
        whole = [(data, box) for data, box in held if data is not None and box[len(axes) :] == rest]
        if len(whole) == len(cells):
            compiled.visit(dict(zip(grouping.filled.tolist(), whole)), grouping.keys, indices, out, "take")
            return out
    indices = [grouping.group(index, empty(index.shape, index.dtype)) for index in indices]
    grouping.ungroup(take_grouped(indices, empty(out.shape, out.dtype)), out)
    return out


def combining_dtype(combine: np.ufunc | None, dtype: np.dtype) -> np.dtype:
    """The dtype of an array while many rows are combined into it. In bfloat16, most terms of a sum would be lost."""
    return FLOAT32 if is_ml_float(dtype) and combine in (np.add, np.subtract, np.multiply) else dtype


def update_points(
    data: np.ndarray, box: Box, indices: Sequence[np.ndarray], rows: np.ndarray, combine: np.ufunc | None
) -> None:
    """Assigns rows, or combines them, in order, along the first axes of the array that holds `box`."""
    if combining_dtype(combine, rows.dtype) == data.dtype:
        rows = rows.astype(data.dtype, copy=False)
    is_plain = data.flags.c_contiguous and data.dtype == rows.dtype
    if is_plain and (combine is None or compiled.can_combine(combine, data.dtype)) and _is_compiled(rows):
        return compiled.visit({0: (data, box)}, None, indices, rows, combine or "put")
    local = _local(box, range(len(indices)), indices)
    if combine is None:
        data[local] = rows
    elif is_plain and data.ndim > 1 and rows.size < COMPILED_FROM:  # `at` is many times faster in one dimension
        width = rows.size // len(rows)
        flat = np.ravel_multi_index(local, data.shape[: len(local)])[:, None] * width + np.arange(width)
        combine.at(data.reshape(-1), (flat.reshape(-1),), rows.reshape(-1))
    else:
        combine.at(data, local, rows)
