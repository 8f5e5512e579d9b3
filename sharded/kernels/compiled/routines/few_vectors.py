"""Products of a large matrix with a few vectors, in one pass over it. BLAS would first copy it, or read it for each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from sharded.kernels.compiled.ir import SCALAR, Lanes, fma
from sharded.kernels.compiled.routines.routine import routine
from sharded.kernels.compiled.routines.vector_products import STREAMS, VECTOR_BYTES, lanes_total

_CACHE_BYTES = 1 << 19
"""The part of the vectors, or of the rows, that is used again before it should have left the second cache."""
Multiply = Callable[..., None]


@functools.cache
def most_vectors() -> int:
    """With more, arithmetic takes longer than reading the matrix, and BLAS is as quick."""
    from sharded.kernels.compiled.llvm import has_avx512

    return 12 if has_avx512() else 4


def _bands(rows: int, height: int) -> list[tuple[int, int, int]]:
    """First row, count and height. A band has a row from each of several equal parts; those left come one by one."""
    count, left = divmod(rows, height)
    return [band for band in [(0, count, height), (rows - left, left, 1)] if band[1]]


def _widths(x: np.ndarray) -> tuple[int, int, int]:
    """For a row: how many whole vectors it has, their lanes, and the lanes that are left."""
    vectors, rest = divmod(x.shape[1], lanes := VECTOR_BYTES // x.itemsize)
    return vectors, lanes * bool(vectors), rest


def _strips(matrix: np.ndarray, count: int) -> list[slice]:
    length = _CACHE_BYTES // count // VECTOR_BYTES * VECTOR_BYTES // matrix.itemsize
    return [slice(start, start + length) for start in range(0, matrix.shape[1], length)]


def weighted_rows(weights: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`weights @ matrix`, for a matrix with contiguous rows."""
    out = np.zeros((len(weights), matrix.shape[1]), matrix.dtype)
    for first, count, height in _bands(len(matrix), STREAMS):
        own = np.ascontiguousarray(weights[:, first : first + count * height].reshape(-1, count).T)
        for strip in _strips(matrix, len(weights)):
            vectors, *lanes = _widths(part := matrix[first:, strip])
            addresses = (x.ctypes.data for x in (part, own, out[:, strip]))
            run = _weighted_rows(matrix.dtype, len(weights), height, *lanes)
            run(*addresses, matrix.strides[0], out.strides[0], count, vectors)
    return out


@functools.cache
def _weighted_rows(dtype: np.dtype, outs: int, height: int, lanes: int, rest: int) -> Multiply:
    def emit(a: Lanes, weights: Lanes, out: Lanes, a_row: Lanes, out_row: Lanes, bands: Lanes, vectors: Lanes) -> None:
        def band(number: Lanes, _: Sequence[Lanes]) -> list[Lanes]:
            starts = [a + a_row * (number + bands * own) for own in range(height)]
            factors = weights + number * (outs * height * dtype.itemsize)

            def step(at: Lanes, width: int) -> list[Lanes]:
                rows = [(start + at * VECTOR_BYTES).load(dtype, width) for start in starts]
                places = [out + out_row * own + at * VECTOR_BYTES for own in range(outs)]
                totals = [a.code.constant(0, dtype, width)] * outs
                for row, x in enumerate(rows):
                    for own in range(outs):
                        factor = (factors + (own * height + row) * dtype.itemsize).load(dtype, SCALAR)
                        totals[own] = fma(x, factor.splat(width), totals[own])
                for place, total in zip(places, totals):
                    place.store(place.load(dtype, width) + total)
                return []

            if lanes:
                a.code.loop(vectors, [], lambda at, _: step(at, lanes))
            return step(vectors, rest) if rest else []

        a.code.loop(bands, [], band)

    return routine(7, emit)


def dots_with_rows(others: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`others @ matrix.T`, for a matrix with contiguous rows."""
    others, out = np.ascontiguousarray(others), np.zeros((len(others), len(matrix)), matrix.dtype)
    for first, count, height in _bands(len(matrix), min(STREAMS, 2 * most_vectors() // len(others))):
        for strip in _strips(matrix, len(others)):
            vectors, *lanes = _widths(part := matrix[first:, strip])
            addresses = (x.ctypes.data for x in (part, others[:, strip], out[:, first:]))
            run = _dots_with_rows(matrix.dtype, len(others), height, *lanes)
            run(*addresses, matrix.strides[0], others.strides[0], out.strides[0], count, vectors)
    return out


def _sums(
    step: Callable[[Lanes, int, Sequence[Lanes]], list[Lanes]], zero: Lanes, count: int, vectors: Lanes, *widths: int
) -> list[Lanes]:
    """Takes steps along a row, which each add to `count` vectors, and gives the totals of those."""
    (lanes, rest), code = widths, zero.code
    zeros = {width: [code.constant(0, zero.dtype, width)] * count for width in widths}
    parts = [code.loop(vectors, zeros[lanes], lambda at, sums: step(at * VECTOR_BYTES, lanes, sums))] if lanes else []
    parts += [step(vectors * VECTOR_BYTES, rest, zeros[rest])] if rest else []
    return [functools.reduce(Lanes.__add__, map(lanes_total, own)) for own in zip(*parts)]


@functools.cache
def _dots_with_rows(dtype: np.dtype, outs: int, height: int, lanes: int, rest: int) -> Multiply:
    def emit(a: Lanes, b: Lanes, out: Lanes, a_row: Lanes, b_row: Lanes, out_row: Lanes, *n: Lanes) -> None:
        bands, vectors = n

        def band(number: Lanes, _: Sequence[Lanes]) -> list[Lanes]:
            rows = [number + bands * own for own in range(height)]
            starts = [a + a_row * row for row in rows]

            def step(offset: Lanes, width: int, sums: Sequence[Lanes]) -> list[Lanes]:
                xs, totals = [(start + offset).load(dtype, width) for start in starts], iter(sums)
                ys = ((b + b_row * own + offset).load(dtype, width) for own in range(outs))
                return [fma(x, y, next(totals)) for y in ys for x in xs]

            places = (out + out_row * own + row * dtype.itemsize for own in range(outs) for row in rows)
            zero = a.code.constant(0, dtype, SCALAR)
            for total, place in zip(_sums(step, zero, outs * height, vectors, lanes, rest), places):
                place.store(place.load(dtype, SCALAR) + total)
            return []

        a.code.loop(bands, [], band)

    return routine(8, emit)


def both_ways(matrix: np.ndarray, x: np.ndarray, weights: np.ndarray | None, dots: np.ndarray, out: np.ndarray) -> None:
    """Sets `dots` to `matrix @ x`, and adds `weights @ matrix` to `out`. With no weights, the dots serve.

    The matrix has contiguous rows, and the vectors are contiguous.
    """
    vectors, *lanes = _widths(matrix)
    streams = STREAMS if weights is not None else max(2, min(STREAMS, _CACHE_BYTES // x.nbytes))
    for first, count, height in _bands(len(matrix), streams):
        arrays = matrix[first:], x, (dots if weights is None else weights)[first:], dots[first:], out
        run = _both_ways(matrix.dtype, weights is None, height, *lanes)
        run(*(each.ctypes.data for each in arrays), matrix.strides[0], count, vectors)


@functools.cache
def _both_ways(dtype: np.dtype, in_turn: bool, height: int, lanes: int, rest: int) -> Multiply:
    def emit(a: Lanes, x: Lanes, weights: Lanes, dots: Lanes, out: Lanes, a_row: Lanes, *n: Lanes) -> None:
        (bands, vectors), zero = n, a.code.constant(0, dtype, SCALAR)

        def band(number: Lanes, _: Sequence[Lanes]) -> list[Lanes]:
            rows = [number + bands * own for own in range(height)]
            starts = [a + a_row * row for row in rows]

            def sweep(takes_dots: bool, adds: bool) -> None:
                factors = [(weights + row * dtype.itemsize).load(dtype, SCALAR) for row in rows if adds]

                def step(offset: Lanes, width: int, sums: Sequence[Lanes]) -> list[Lanes]:
                    parts, total = [(start + offset).load(dtype, width) for start in starts], zero.splat(width)
                    for part, factor in zip(parts, factors):
                        total = fma(part, factor.splat(width), total)
                    y = (x + offset).load(dtype, width)
                    if adds:
                        (out + offset).store((out + offset).load(dtype, width) + total)
                    return [fma(part, y, own) for part, own in zip(parts, sums)]

                for row, total in zip(rows, _sums(step, zero, height * takes_dots, vectors, lanes, rest)):
                    (dots + row * dtype.itemsize).store(total)

            sweep(takes_dots=True, adds=not in_turn)
            if in_turn:
                sweep(takes_dots=False, adds=True)
            return []

        a.code.loop(bands, [], band)

    return routine(8, emit)
