"""Kernels behind indexing and views: bounds checks, small scatters, fields, and bytes seen as another type."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sharded.kernels.dtypes import kind_of
from sharded.kernels.monoids import neutral
from sharded.kernels.points import combining_dtype, update_points
from sharded.sharding.box import whole


def check_range(lowest: int, highest: int, length: int, axis: int) -> None:
    """Raises as NumPy does, unless all indices between the two lie within an axis."""
    if lowest < -length or highest >= length:
        culprit = highest if highest >= length else lowest
        raise IndexError(f"index {culprit} is out of bounds for axis {axis} with size {length}")


@dataclass(frozen=True)
class CheckIndex:
    """Raises for an index that is out of bounds, and counts negative ones from the end. They come out as intp."""

    length: int
    axis: int

    def __call__(self, index: np.ndarray) -> np.ndarray:
        unsigned = index.view(f"u{index.itemsize}")  # in which a negative one is too large
        if unsigned.max(initial=0) < min(self.length, np.iinfo(index.dtype).max + 1):
            return index.astype(np.intp, copy=False)
        index = index.astype(np.intp, copy=False)
        lowest = int(index.min(initial=0))
        check_range(lowest, int(index.max(initial=-1)), self.length, self.axis)
        return index + (index >> 63 & self.length)


def take_in_rows(x: np.ndarray, index: np.ndarray) -> np.ndarray:
    """`take_along_axis` on the last axis. One flat index is faster than NumPy's one for each axis."""
    starts = np.arange(0, x.size, x.shape[-1]).reshape(*x.shape[:-1], 1)
    return x.reshape(-1).take(starts + index)


def _own_positions(index: np.ndarray, batch: int) -> tuple[np.ndarray, ...]:
    return np.indices(index.shape[:batch] + (1,) * (index.ndim - batch), sparse=True)[:batch]


@dataclass(frozen=True)
class TakeInFibers:
    """Indexes the axes of a table that follow the first `batch`, which it shares with the indices."""

    batch: int

    def __call__(self, table: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        return table[*_own_positions(indices[0], self.batch), *indices]


@dataclass(frozen=True)
class TakeInStretch:
    """The same from a stretch of each fiber, whose positions come last. Other indices give a zero that adds nothing."""

    batch: int

    def __call__(self, table: np.ndarray, *others: np.ndarray) -> np.ndarray:
        count = len(others) // 2
        local = [np.clip(index, own[0], own[-1]) for index, own in zip(others, others[count:])]
        is_outside = np.logical_or.reduce([index != own for index, own in zip(others, local)])
        taken = TakeInFibers(self.batch)(table, *(index - own[0] for index, own in zip(local, others[count:])))
        taken[is_outside] = -0.0
        return taken


@dataclass(frozen=True)
class UpdateInFibers:
    """A copy of a table with rows assigned or combined in order, at indices as for `TakeInFibers`."""

    batch: int
    combine: np.ufunc | None

    def __call__(self, rows: np.ndarray, table: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        first, dtype = indices[0], table.dtype
        table = np.array(table, combining_dtype(self.combine, dtype), order="C")
        points = [np.broadcast_to(own, first.shape).flatten() for own in (*_own_positions(first, self.batch), *indices)]
        rows = np.ascontiguousarray(rows).reshape(first.size, *rows.shape[first.ndim :])
        update_points(table, whole(table.shape), points, rows, self.combine)
        return table.astype(dtype, copy=False)


@dataclass(frozen=True)
class CombineRows:
    """Combines each row of a block into the row of a small table that its index names."""

    ufunc: np.ufunc
    rows: int

    def __call__(self, updates: np.ndarray, index: np.ndarray) -> np.ndarray:
        is_signed = self.ufunc is np.add and kind_of(updates.dtype) in "fc"  # -0.0 keeps the sign of a zero
        start = -0.0 if is_signed else neutral(self.ufunc, updates.dtype)
        table = np.full((self.rows, *updates.shape[1:]), start, combining_dtype(self.ufunc, updates.dtype))
        update_points(table, whole(table.shape), [index], updates, self.ufunc)
        return table


@dataclass(frozen=True)
class SplitItems:
    """Each element as several of a smaller type, along a new last axis."""

    dtype: np.dtype

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.array(x, order="C")[..., None].view(self.dtype)


@dataclass(frozen=True)
class JoinItems:
    """The last axis as one element of a larger type."""

    dtype: np.dtype

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.array(x, order="C").view(self.dtype)[..., 0]


@dataclass(frozen=True)
class GetField:
    """One field of a structured array, or a tuple of them."""

    names: str | tuple[str, ...]

    def select(self, x: np.ndarray) -> np.ndarray:
        return x[self.names if isinstance(self.names, str) else list(self.names)]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.select(x).copy()


@dataclass(frozen=True)
class SetField:
    field: GetField

    def __call__(self, x: np.ndarray, value: np.ndarray) -> np.ndarray:
        out = np.array(np.broadcast_to(x, np.broadcast_shapes(x.shape, value.shape[: x.ndim])))
        self.field.select(out)[...] = value
        return out
