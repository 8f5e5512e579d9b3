"""Stable sorts within a block, of all ranks or of a range of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sharded.kernels.dtypes import FLOAT32, is_ml_float, kind_of
from sharded.sharding.box import Shape, as_slices, blocks, fit_block, whole

Allocator = Callable[[Shape, np.dtype], np.ndarray]
Part = tuple[int, np.ndarray, np.ndarray | None]
"""Some ranks of sorted rows: the first, the indices at each, and the keys if they are known."""

WORTH_SELECTING = 128
"""The length of fiber from which finding a few neighbouring ranks is faster than sorting."""
_TILE = 1 << 15
"""The elements that stay in cache with their indices."""
_TILE_BYTES = 1 << 20
"""What stays in cache alone. Fibers that lie across memory need as much, to use whole cache lines."""
_INDEX = np.dtype(np.intp)


def _lies_across(x: np.ndarray, fiber_axes: int) -> bool:
    return 0 < fiber_axes < x.ndim and abs(x.strides[-1]) > abs(x.strides[-1 - fiber_axes])


def fiber_tiles(x: np.ndarray, fiber_axes: int = 1, with_indices: bool = False) -> Iterator[tuple]:
    """Indices that cut a block into tiles of whole fibers, which lie along its last axes."""
    kept = x.shape[: x.ndim - fiber_axes]
    elements = _TILE if with_indices and not _lies_across(x, fiber_axes) else _TILE_BYTES // max(1, x.itemsize)
    elements = min(elements, max(x.size // 4, 1024))  # its temporaries take a few times its size
    extent = fit_block(kept, max(1, elements // math.prod(x.shape[len(kept) :])))
    return (as_slices(box)[: len(kept)] for box in blocks(whole(kept), extent))


def as_rows(tile: np.ndarray, fiber_axes: int = 1, out: np.ndarray | None = None) -> np.ndarray:
    """A copy with a row for each fiber."""
    length = math.prod(tile.shape[tile.ndim - fiber_axes :])
    rows = (np.empty(tile.shape, tile.dtype) if out is None else out).reshape(-1, length)
    if len(rows) > 1 and _lies_across(tile, fiber_axes):
        # They are transposed in cache, at an odd pitch so that rows do not evict each other.
        staging = np.empty((length, len(rows) | 1), tile.dtype).T[: len(rows)]
        staging.reshape(tile.shape)[...] = tile
        rows[...] = staging
    else:
        rows.reshape(tile.shape)[...] = tile
    return rows


def _sort_ranks(rows: np.ndarray, ranks: range) -> None:
    """An unstable sort in place, after which at least these ranks are right."""
    length = rows.shape[1]
    if length < WORTH_SELECTING or 2 * len(ranks) > length:
        rows.sort()
        return
    if ranks.stop < length:
        rows.partition(ranks.stop - 1)
    if ranks.start:
        rows[:, : ranks.stop].partition(ranks.start)
    rows[:, ranks.start : ranks.stop].sort()


def _sort_numbers(rows: np.ndarray, ranks: range) -> None:
    """Equal numbers are mostly indistinguishable, and NumPy's unstable sort is far faster."""
    bits = rows.view(f"i{rows.itemsize}")
    if is_ml_float(rows.dtype):  # NumPy would call a function for each comparison
        _sort_numbers(wide := rows.astype(FLOAT32), ranks)
        rows[...] = wide
    elif rows.dtype.kind == "f" and bits.min() == np.iinfo(bits.dtype).min:  # -0.0, which equals 0.0
        zeros = rows[rows == 0]
        rows.sort()
        rows[rows == 0] = zeros
    else:
        _sort_ranks(rows, ranks)


def _ordinals(x: np.ndarray, has_negative: bool = True, has_nan: bool = True) -> np.ndarray:
    """New 64-bit words that, but for wrapping around, ascend and tie as the elements do in a sort."""
    if x.dtype.kind in "mM":
        return x.view(np.uint64) - np.uint64(1)  # NaT goes from first to last
    if is_ml_float(x.dtype):
        return _ordinals(x.astype(FLOAT32), has_negative, has_nan)
    if x.dtype.kind != "f":
        return x.astype(np.uint64)
    with np.errstate(invalid="ignore"):
        bits = (x + 0).view(f"i{x.itemsize}")  # -0.0 becomes 0.0
    largest = np.iinfo(bits.dtype).max
    if has_negative:
        bits ^= (bits >> (8 * x.itemsize - 1)) & largest
    if has_nan:
        np.putmask(bits, x != x, largest)
    return bits.astype(np.int64, copy=False).view(np.uint64)


class _PackedKeys:
    """Sorts rows of numbers with their indices, as words that have the key above the index.

    That is stable, and several times faster than NumPy's argsort. Where both do not fit, a key loses its last bits,
    and the few that then tie are put right afterwards.
    """

    def __init__(self, rows: np.ndarray) -> None:
        self._rows, length = rows, rows.shape[1]
        least, greatest = ends = np.array([np.fmin.reduce(rows, None), rows.max()])
        self._origin, span = _ordinals(ends)[:1], np.diff(_ordinals(ends))
        self._shift = (length - 1).bit_length()
        bits = int(span[0]).bit_length() + self._shift
        self._lost = max(0, bits - 64)
        self._words = np.empty(rows.shape, np.uint32 if bits <= 32 else np.uint64)
        for start in range(0, length, _TILE):
            words = _ordinals(
                rows[:, start : start + _TILE], kind_of(rows.dtype) == "f" and least < 0, greatest != greatest
            )
            words -= self._origin
            if self._lost:
                words >>= self._lost
            words <<= self._shift
            indices = np.arange(start, start + words.shape[1], dtype=np.uint64)
            np.bitwise_or(words, indices, out=self._words[:, start : start + _TILE], casting="unsafe")

    def sorted(self, ranks: range, with_keys: bool) -> Iterator[Part]:
        """Parts that cover these ranks."""
        words, length = self._words, self._rows.shape[1]
        _sort_ranks(words, range(max(0, ranks.start - 1), min(length, ranks.stop + 1)))
        if self._lost and (self._ties(ranks.start) or self._ties(ranks.stop)):
            words.sort()
            ranks = range(length)
        start = ranks.start
        while start < ranks.stop:
            stop = ranks.stop if len(words) > 1 else min(ranks.stop, start + _TILE)
            if self._lost and self._ties(stop):
                last_equal = words[0, stop] | np.uint64((1 << self._shift) - 1)
                stop += int(words[0, stop : ranks.stop].searchsorted(last_equal, "right"))
            yield start, *self._unpacked(words[:, start:stop], with_keys)
            start = stop

    def _ties(self, rank: int) -> bool:
        """Whether what is left of the key at this rank equals that before it, in any row."""
        words = self._words
        return 0 < rank < words.shape[1] and not ((words[:, rank - 1] ^ words[:, rank]) >> self._shift).all()

    def _unpacked(self, words: np.ndarray, with_keys: bool) -> tuple[np.ndarray, np.ndarray | None]:
        order = np.bitwise_and(words, (1 << self._shift) - 1, dtype=np.uint64).view(np.int64)
        if not self._lost and not with_keys:
            return order, None
        if not self._lost and self._rows.dtype.kind in "iu":
            return order, ((words >> self._shift) + self._origin).astype(self._rows.dtype)
        keys = _take(self._rows, order)
        if self._lost and (is_wrong := ~(keys[:, :-1] <= keys[:, 1:]) & (keys[:, 1:] == keys[:, 1:])).any():
            rows = np.flatnonzero(is_wrong.any(axis=1)) if len(keys) > 1 else slice(None)
            right = np.argsort(keys[rows], stable=True)
            for column in order, keys:
                column[rows] = _take(column[rows], right)
        return order, keys


def _is_packable(dtype: np.dtype) -> bool:
    return kind_of(dtype) in "biufmM" and dtype.itemsize <= 8 and dtype.isnative


def _has_packable_fields(dtype: np.dtype) -> bool:
    """In a record, NumPy puts a NaN of half precision first."""
    return bool(dtype.names) and all(
        _is_packable(dtype[name]) and dtype[name].char != "e" for name in dtype.names or ()
    )


def _dense_ranks(x: np.ndarray) -> np.ndarray:
    """How many distinct integers are less than each."""
    ordered, order = sort_columns([x], 0, (0, None))
    ordered[1:], ordered[0] = np.cumsum(ordered[1:] != ordered[:-1]), 0
    x[order] = ordered
    return x


def _record_keys(records: np.ndarray) -> np.ndarray:
    """Integers that sort as a vector of records of numbers does. Each field adds its bits, or those of its ranks."""
    keys = np.zeros(len(records), np.uint64)
    for name in records.dtype.names or ():
        field = records[name]
        digits = _ordinals(field) - _ordinals(np.fmin.reduce(field, keepdims=True))
        if int(keys.max()).bit_length() + int(digits.max()).bit_length() > 64:
            keys = _dense_ranks(keys)
            if keys.max() == len(keys) - 1:  # no ties are left
                break
            digits = _dense_ranks(digits) if digits.max() >> 32 else digits
        keys <<= int(digits.max()).bit_length()
        keys |= digits
    return keys


def _orders(rows: np.ndarray, ranks: range, with_keys: bool) -> Iterable[Part]:
    dtype = rows.dtype
    if _is_packable(dtype) and dtype.itemsize > 1:  # bytes get NumPy's radix sort
        return _PackedKeys(rows).sorted(ranks, with_keys)
    if _has_packable_fields(dtype) and rows.size <= 1 << 32:
        parts = _PackedKeys(_record_keys(rows.ravel()).reshape(rows.shape)).sorted(ranks, False)
        return ((start, order, None) for start, order, _ in parts)
    return [(0, np.argsort(rows, stable=True), None)]


def _take(rows: np.ndarray, order: np.ndarray) -> np.ndarray:
    starts = np.arange(0, rows.size, rows.shape[1])[:, None]
    return rows.reshape(-1).take(order + starts if len(rows) > 1 else order)


def _contiguous_rows(tile: np.ndarray) -> np.ndarray:
    return tile.reshape(-1, tile.shape[-1]) if tile.flags.c_contiguous else as_rows(tile)


def sort_columns(
    columns: Sequence[np.ndarray],
    axis: int,
    gives: Sequence[int | None],
    ranks: range | None = None,
    empty: Allocator = np.empty,
) -> list[np.ndarray]:
    """The columns of these numbers, sorted by the first; for None, the indices. They are cut to `ranks`."""
    keys = columns[0]
    ranks = range(keys.shape[axis]) if ranks is None else ranks
    shape = (*keys.shape[:axis], len(ranks), *keys.shape[axis + 1 :])
    results = [empty(shape, _INDEX if own is None else columns[own].dtype) for own in gives]
    inputs, outs = ([np.moveaxis(x, axis, -1) for x in arrays] for arrays in (columns, results))
    for index in fiber_tiles(inputs[0], with_indices=True) if keys.size else ():
        tiles, targets = [x[index] for x in inputs], [x[index] for x in outs]
        if tuple(gives) == (0,) and keys.dtype.kind not in "mM":
            _sort_values(tiles[0], ranks, targets[0])
            continue
        rows = list(map(_contiguous_rows, tiles))
        for start, order, ordered in _orders(rows[0], ranks, 0 in gives):
            first, stop = max(start, ranks.start), min(start + order.shape[1], ranks.stop)
            own_ranks = slice(first - start, stop - start)
            for own, target in zip(gives, targets) if first < stop else ():
                known = order if own is None else ordered if own == 0 else None
                part = _take(rows[own or 0], order[:, own_ranks]) if known is None else known[:, own_ranks]
                target[..., first - ranks.start : stop - ranks.start] = part.reshape(*target.shape[:-1], -1)
    return results


def _sort_values(tile: np.ndarray, ranks: range, out: np.ndarray) -> None:
    is_in_place = out.shape == tile.shape and out.flags.c_contiguous
    rows = as_rows(tile, out=out if is_in_place else None)
    # The stable sort of short integers is by radix. Few CPUs have the instructions that would beat it.
    if _is_packable(rows.dtype) and (rows.itemsize > 2 or kind_of(rows.dtype) == "f"):
        _sort_numbers(rows, ranks)
    else:
        rows.sort(stable=True)
    if not is_in_place:
        out[...] = rows[:, ranks.start : ranks.stop].reshape(out.shape)


def sort_values(x: np.ndarray) -> np.ndarray:
    """Of a vector."""
    return sort_columns([x], 0, [0])[0]


@dataclass(frozen=True)
class SortFibers:
    """The kernel of a `Sort` whose fibers are whole."""

    axis: int
    gives: tuple[int | None, ...]
    ranks: range | None = None

    __name__ = "sort"

    @property
    def workspace(self) -> int:
        """A copy of a fiber, or its packed keys with what puts their ties right."""
        return 3 if self.gives == (0,) else 5

    def __call__(self, *columns: np.ndarray) -> np.ndarray | tuple[np.ndarray, ...]:
        results = sort_columns(columns, self.axis, self.gives, self.ranks)
        return tuple(results) if len(results) > 1 else results[0]
