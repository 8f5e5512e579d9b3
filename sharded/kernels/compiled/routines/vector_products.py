"""Products that use each element of a matrix once. A core reads memory fastest in more streams than BLAS opens."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from sharded.kernels.compiled.ir import SCALAR, Lanes, fma
from sharded.kernels.compiled.routines.routine import routine

VECTOR_BYTES = 64
STREAMS = 8


def has_rows(x: np.ndarray) -> bool:
    return x.strides[-1] == x.itemsize


def row_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`(a * b).sum(axis=1)`, for a matrix with contiguous rows, and another or one such row."""
    out = np.empty(len(a), a.dtype)
    _by_bands(_row_dots, a, b, b.strides[0] if b.ndim == 2 else 0, out, out.itemsize, b.ndim == 1)
    return out


def column_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`(a * b).sum(axis=0)`, for a matrix with contiguous rows, and another or a vector with a factor for each row."""
    out = np.zeros(a.shape[1], a.dtype)
    _by_bands(_column_dots, a, b, b.strides[0], out, 0, b.ndim == 1)
    return out


def _by_bands(
    compiled: Callable[..., Callable[..., None]],
    a: np.ndarray,
    b: np.ndarray,
    b_row: int,
    out: np.ndarray,
    out_row: int,
    is_vector: bool,
) -> None:
    """A band has a row from each of several equal parts of the matrix. The rows that are left come one by one."""
    vectors, rest = divmod(a.shape[1], lanes := VECTOR_BYTES // a.itemsize)
    streams = STREAMS if is_vector else STREAMS // 2
    bands, left = divmod(len(a), streams)
    (x, y, z), a_row = (own.ctypes.data for own in (a, b, out)), a.strides[0]
    for first, count, height in (0, bands, streams), (len(a) - left, left, 1):
        if count:
            run = compiled(a.dtype, height, lanes * bool(vectors), rest, is_vector)
            run(x + first * a_row, y + first * b_row, z + first * out_row, a_row, b_row, count, vectors)


def lanes_total(x: Lanes) -> Lanes:
    """Of its lanes, in pairs."""
    if x.width == 1:
        return x.lane(0)
    half = x.width // 2
    total = lanes_total(x.take(range(half)) + x.take(range(half, 2 * half)))
    return total + x.lane(x.width - 1) if x.width % 2 else total


@functools.cache
def _row_dots(dtype: np.dtype, height: int, lanes: int, rest: int, is_vector: bool) -> Callable[..., None]:
    def emit(a: Lanes, b: Lanes, out: Lanes, a_row: Lanes, b_row: Lanes, bands: Lanes, vectors: Lanes) -> None:
        code = a.code

        def band(number: Lanes, _: Sequence[Lanes]) -> list[Lanes]:
            rows = [number + bands * own for own in range(height)]
            starts = [(a + a_row * row, b if is_vector else b + b_row * row) for row in rows]

            def step(at: Lanes, sums: Sequence[Lanes]) -> list[Lanes]:
                offset, width = at * VECTOR_BYTES, sums[0].width
                return [
                    fma((x + offset).load(dtype, width), (y + offset).load(dtype, width), total)
                    for (x, y), total in zip(starts, sums)
                ]

            parts = [code.loop(vectors, [code.constant(0, dtype, lanes)] * height, step)] if lanes else []
            parts += [step(vectors, [code.constant(0, dtype, rest)] * height)] if rest else []
            for row, *sums in zip(rows, *parts):
                (out + row * dtype.itemsize).store(functools.reduce(Lanes.__add__, map(lanes_total, sums)))
            return []

        code.loop(bands, [], band)

    return routine(7, emit)


@functools.cache
def _column_dots(dtype: np.dtype, height: int, lanes: int, rest: int, is_vector: bool) -> Callable[..., None]:
    def emit(a: Lanes, b: Lanes, out: Lanes, a_row: Lanes, b_row: Lanes, bands: Lanes, vectors: Lanes) -> None:
        code = a.code

        def band(number: Lanes, _: Sequence[Lanes]) -> list[Lanes]:
            rows = [number + bands * own for own in range(height)]
            starts = [(a + a_row * row, b + b_row * row) for row in rows]
            scalars = [y.load(dtype, SCALAR) for _, y in starts] if is_vector else []

            def step(at: Lanes, width: int) -> list[Lanes]:
                offset, total = at * VECTOR_BYTES, code.constant(0, dtype, width)
                factors = [y.splat(width) for y in scalars] or [(y + offset).load(dtype, width) for _, y in starts]
                for (x, _), factor in zip(starts, factors):
                    total = fma((x + offset).load(dtype, width), factor, total)
                (out + offset).store((out + offset).load(dtype, width) + total)
                return []

            if lanes:
                code.loop(vectors, [], lambda at, _: step(at, lanes))
            return step(vectors, rest) if rest else []

        code.loop(bands, [], band)

    return routine(7, emit)
