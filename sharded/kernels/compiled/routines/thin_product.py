"""Matrix products with one long side. BLAS spends most of these on packing operands that it then uses only once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from sharded.kernels.compiled.ir import SCALAR, Lanes, fma
from sharded.kernels.compiled.routines.routine import can_compile, routine
from sharded.kernels.libraries import resources

_TILE_ROWS = 6
_DEPTH = 128
"""How far along the summed axis all tiles go before any goes further, so that the operands stay in cache."""
_MOST_COLUMNS, _TOTAL_PER_TILE_BYTE = 32, 4
"""BLAS is as quick for a wider result, or for one with more elements that is summed over the long side."""
_FEWEST_PRODUCTS = 1 << 21
Tiles = tuple[int, ...]
"""Along one axis: the size of the whole tiles, or 0 if there are none, and then the sizes of those that are left."""


@functools.cache
def _tile_bytes() -> int:
    """The width of the part of the result that is summed in registers, of which it takes three quarters."""
    from sharded.kernels.compiled.llvm import has_avx512

    return 256 if has_avx512() else 64


def may_be_thin(rows: int, depth: int, columns: int) -> bool:
    return rows * depth * columns >= _FEWEST_PRODUCTS and min(rows, columns) >= 2 and columns <= _MOST_COLUMNS


def is_thin(a: np.ndarray, b: np.ndarray) -> bool:
    if a.ndim != 2 or a.dtype != b.dtype or a.dtype.char not in "fd" or not a.dtype.isnative:
        return False
    (rows, depth), columns = a.shape, b.shape[1]
    if not may_be_thin(rows, depth, columns):
        return False
    if depth <= _DEPTH:
        return can_compile()
    is_candidate = rows <= _DEPTH and b.strides[1] == b.itemsize and can_compile()
    return is_candidate and rows * columns <= _TOTAL_PER_TILE_BYTE * _tile_bytes()


def thin_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    (rows, depth), columns = a.shape, b.shape[1]
    if len(b) != depth:
        raise ValueError(f"cannot multiply blocks of shapes {a.shape} and {b.shape}")
    b = b if b.strides[1] == b.itemsize else np.ascontiguousarray(b)
    adds = depth > _DEPTH
    out = (np.zeros if adds else resources.empty)((rows, columns), a.dtype)
    width = _tile_bytes() // a.itemsize
    multiply = _compiled(a.dtype, _tiles(rows, _TILE_ROWS), _tiles(columns, width, powers_of_two=True), adds)
    rounds, rest = divmod(depth, _DEPTH)
    for start, count, length in (0, rounds, _DEPTH), (depth - rest, 1, rest):
        if count and length:
            addresses = a[:, start:].ctypes.data, b[start:].ctypes.data, out.ctypes.data
            lengths = count, length, rows // _TILE_ROWS, columns // width
            multiply(*addresses, *a.strides, b.strides[0], out.strides[0], *lengths)
    return out


def _tiles(length: int, size: int, powers_of_two: bool = False) -> Tiles:
    rest = length % size
    last = [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1] if powers_of_two else [rest]
    return size * (length >= size), *filter(None, last)


def _each_tile(tiles: Tiles, count: Lanes, body: Callable[[Lanes, int], None]) -> None:
    size, *last = tiles

    def whole_tile(number: Lanes, _: Sequence[Lanes]) -> list[Lanes]:
        body(number * size, size)
        return []

    if size:
        count.code.loop(count, [], whole_tile)
    for position, length in enumerate(last):
        body(count * size + sum(last[:position]), length)


@functools.cache
def _compiled(dtype: np.dtype, rows: Tiles, columns: Tiles, adds: bool) -> Callable[..., None]:
    def emit(
        a: Lanes, b: Lanes, out: Lanes, a_row: Lanes, a_step: Lanes, b_step: Lanes, out_row: Lanes, *n: Lanes
    ) -> None:
        code, (rounds, depth, row_tiles, column_tiles) = a.code, n

        def tile(start: Lanes, row: Lanes, height: int, column: Lanes, width: int) -> None:
            offsets = [a_row * own for own in range(height)]

            def step(_: Lanes, carried: Sequence[Lanes]) -> list[Lanes]:
                left, right, *sums = carried
                vector = right.load(dtype, width)
                factors = [(left + offset).load(dtype, SCALAR).splat(width) for offset in offsets]
                return [left + a_step, right + b_step, *(fma(x, vector, total) for x, total in zip(factors, sums))]

            first = [a + a_row * row + a_step * start, b + b_step * start + column * dtype.itemsize]
            sums = code.loop(depth, first + [code.constant(0, dtype, width)] * height, step)[2:]
            for own, total in enumerate(sums):
                address = out + out_row * (row + own) + column * dtype.itemsize
                address.store(total + address.load(dtype, width) if adds else total)

        def one_round(number: Lanes, _: Sequence[Lanes]) -> list[Lanes]:
            def band(row: Lanes, height: int) -> None:
                _each_tile(columns, column_tiles, functools.partial(tile, number * depth, row, height))

            _each_tile(rows, row_tiles, band)
            return []

        code.loop(rounds, [], one_round)

    return routine(11, emit)
