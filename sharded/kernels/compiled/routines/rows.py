"""Moves rows to and from computed places. A row is what an array has at one index of its first axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from sharded.kernels.compiled.arithmetic import OPERATIONS
from sharded.kernels.compiled.ir import INT64, SCALAR, Lanes, is_representable, where
from sharded.kernels.compiled.routines.routine import routine
from sharded.sharding.box import Box, Cuts

Blocks = Mapping[int, tuple[np.ndarray, Box]]
"""Contiguous arrays with their boxes, by the number of their cell."""

_VECTOR_BYTES = 64
_CACHED_BYTES = 1 << 20
_AHEAD = 32
"""In a table larger than the cache, a row is asked for this many points early."""
_COUNTERS = 4
"""For each cell. Neighbouring points, which often share one, would wait for each other's sum."""
_COMBINING = (np.add, np.subtract, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin, np.bitwise_or, np.bitwise_and)


def has_plain_rows(x: np.ndarray) -> bool:
    return x.size > 0 and x.itemsize > 0 and x[:1].flags.c_contiguous and not x.dtype.hasobject


def can_combine(ufunc: np.ufunc, dtype: np.dtype) -> bool:
    if not any(ufunc is own for own in _COMBINING):
        return False
    dtype = _parts(ufunc, dtype)
    return dtype.kind != "b" and is_representable(dtype) and dtype.kind in OPERATIONS[ufunc.__name__][0]


def _parts(ufunc: np.ufunc, dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind == "c" and dtype.isnative and ufunc in (np.add, np.subtract) else dtype


def _row_type(x: np.ndarray, ufunc: np.ufunc | None = None) -> tuple[tuple[np.dtype, bool, int], int]:
    """What a routine is compiled for: the lanes' type, whether a row has whole vectors, and the lanes after those."""
    nbytes = x.nbytes // len(x)
    dtype = np.dtype(f"u{math.gcd(nbytes, 8)}") if ufunc is None else _parts(ufunc, x.dtype)
    vectors, rest = divmod(nbytes, _VECTOR_BYTES)
    return (dtype, vectors > 0, rest // dtype.itemsize), vectors


def _move(row: tuple[np.dtype, bool, int], vectors: Lanes, to: Lanes, source: Lanes, name: str | None = None) -> None:
    dtype, is_long, rest = row

    def move(offset: Lanes | int, width: int) -> list[Lanes]:
        value = (source + offset).load(dtype, width)
        (to + offset).store(OPERATIONS[name][1]((to + offset).load(dtype, width), value) if name else value)
        return []

    if is_long:
        to.code.loop(vectors, [], lambda at, _: move(at * _VECTOR_BYTES, _VECTOR_BYTES // dtype.itemsize))
    if rest:
        move(vectors * _VECTOR_BYTES if is_long else 0, rest)


def _item(array: Lanes, at: Lanes | int, dtype: np.dtype = INT64) -> Lanes:
    return (array + at * dtype.itemsize).load(dtype, SCALAR).astype(INT64)


def _at_most(x: Lanes, highest: Lanes) -> Lanes:
    """Negative numbers count as large, so that no index can lead outside an array."""
    return where(x.bits() < highest.bits(), x, highest)


def number_cells(indices: Sequence[np.ndarray], cuts: Sequence[Cuts], keys: np.ndarray) -> np.ndarray:
    """Writes the row-major number of each point's cell to `keys`, and returns the count for each cell."""
    counts = np.zeros((math.prod(len(points) - 1 for points in cuts), _COUNTERS), INT64)
    arguments, depths, kept = [], [], []
    for index, points in zip(indices, cuts, strict=True):
        # A table by the high bits of an index leaves only the few cuts that share those to be searched.
        ends, length = np.subtract(points[1:], points[0]), points[-1] - points[0]
        shift = (length // (4 * len(ends))).bit_length()
        guesses = np.searchsorted(ends[:-1], np.arange(((length - 1) >> shift) + 2) << shift, "right")
        depths.append(int(np.diff(guesses).max()).bit_length())
        kept += [np.ascontiguousarray(index, INT64), guesses, np.append(ends, [length] * (1 << depths[-1]))]
        arguments += [*(x.ctypes.data for x in kept[-3:]), points[0], length - 1, shift, len(ends)]
    _numbering(tuple(depths), keys.dtype)(len(keys), keys.ctypes.data, counts.ctypes.data, *arguments)
    return counts.sum(axis=1)


@functools.cache
def _numbering(depths: tuple[int, ...], dtype: np.dtype) -> Callable[..., None]:
    def emit(count: Lanes, keys: Lanes, counts: Lanes, *axes: Lanes) -> None:
        def step(point: Lanes, _: object) -> list[Lanes]:
            key = count.like(0)
            for axis, depth in enumerate(depths):
                index, guesses, ends, first, last, shift, cells = axes[7 * axis : 7 * axis + 7]
                at = _at_most(_item(index, point) - first, last)
                cell = _item(guesses, at >> shift)
                for bit in reversed(range(depth)):
                    cell += (at >= _item(ends, cell + ((1 << bit) - 1))).astype(INT64) << bit
                key = key * cells + cell
            (keys + point * dtype.itemsize).store(key.astype(dtype))
            counter = counts + (key * _COUNTERS + (point & _COUNTERS - 1)) * 8
            counter.store(_item(counter, 0) + 1)
            return []

        count.code.loop(count, [], step)

    return routine(3 + 7 * len(depths), emit)


def regroup(keys: np.ndarray, starts: np.ndarray, rows: np.ndarray, grouped: np.ndarray, back: bool) -> None:
    """Copies `rows` to `grouped`, where those of each key begin at its start; or else `back` from there."""
    row, vectors = _row_type(rows)
    cursors = grouped.ctypes.data + starts * grouped.strides[0]
    addresses = (x.ctypes.data for x in (keys, cursors, rows))
    _regrouping(keys.dtype, row, back)(len(keys), *addresses, rows.strides[0], grouped.strides[0], vectors)


@functools.cache
def _regrouping(dtype: np.dtype, row: tuple[np.dtype, bool, int], back: bool) -> Callable[..., None]:
    def emit(
        count: Lanes, keys: Lanes, cursors: Lanes, rows: Lanes, stride: Lanes, pitch: Lanes, vectors: Lanes
    ) -> None:
        def step(point: Lanes, _: object) -> list[Lanes]:
            cursor, own = cursors + _item(keys, point, dtype) * 8, rows + point * stride
            place = _item(cursor, 0)
            cursor.store(place + pitch)
            (place + 4 * _VECTOR_BYTES).prefetch()  # the processor follows only a few streams by itself
            _move(row, vectors, *((own, place) if back else (place, own)))
            return []

        count.code.loop(count, [], step)

    return routine(7, emit)


def visit(
    blocks: Blocks, keys: np.ndarray | None, indices: Sequence[np.ndarray], rows: np.ndarray, action: np.ufunc | str
) -> None:
    """Goes through points in order, to "take" each one's row from its block, to "put" it there, or to apply a ufunc.

    `keys` has each point's cell, unless there is only one.
    """
    rank, ufunc = len(indices), None if isinstance(action, str) else action
    table = np.zeros((1 if keys is None else max(blocks) + 1, 3 + rank), INT64)
    for cell, (data, box) in blocks.items():
        strides = [data.itemsize * math.prod(data.shape[axis + 1 :]) for axis in range(rank)]
        first = sum(span.start * stride for span, stride in zip(box, strides))
        table[0 if keys is None else cell] = data.ctypes.data, first, data.nbytes - strides[-1], *strides
    row, vectors = _row_type(rows, ufunc)
    is_large = sum(data.nbytes for data, _ in blocks.values()) > _CACHED_BYTES
    kept, outside = [np.ascontiguousarray(index, INT64) for index in indices], np.zeros(1, INT64)
    name = action if isinstance(action, str) else action.__name__
    function = _visiting(name, row, rank, None if keys is None else keys.dtype, is_large)
    addresses = (x.ctypes.data for x in (rows, table, table if keys is None else keys, outside, *kept))
    function(len(rows), rows.strides[0], vectors, *addresses)
    if outside[0]:
        raise IndexError("an index is out of bounds, though it was within them when it was checked")


@functools.cache
def _visiting(
    action: str, row: tuple[np.dtype, bool, int], rank: int, key_type: np.dtype | None, is_large: bool
) -> Callable[..., None]:
    def emit(count: Lanes, stride: Lanes, vectors: Lanes, rows: Lanes, table: Lanes, keys: Lanes, *more: Lanes) -> None:
        outside, *indices = more
        only = [_item(table, field) for field in range(3 + rank)]

        def locate(point: Lanes) -> tuple[Lanes, Lanes, Lanes]:
            """Its block's address, its own offset in that, and the greatest that there is."""
            fields = only
            if key_type is not None:
                entry = table + _item(keys, point, key_type) * (8 * len(only))
                fields = [_item(entry, field) for field in range(len(only))]
            block, first, last, *strides = fields
            return block, sum((_item(index, point) * own for index, own in zip(indices, strides)), -first), last

        def step(point: Lanes, carried: Sequence[Lanes]) -> list[Lanes]:
            if is_large:
                block, offset, _ = locate(_at_most(point + _AHEAD, count - 1))
                for line in range(4 if row[1] else 1):
                    (block + offset + line * _VECTOR_BYTES).prefetch()
            block, offset, last = locate(point)
            inside = _at_most(offset, last)
            ends = block + inside, rows + point * stride
            _move(row, vectors, *(ends[::-1] if action == "take" else ends), action if action in OPERATIONS else None)
            return [carried[0] | (inside ^ offset)]

        outside.store(count.code.loop(count, [count.like(0)], step)[0])

    return routine(7 + rank, emit)
