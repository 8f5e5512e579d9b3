"""Products of stacks of matrices so small that a call of BLAS for each would take longer than its arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from sharded.kernels.compiled.ir import SCALAR, Lanes, fma
from sharded.kernels.compiled.routines.routine import routine
from sharded.kernels.libraries import resources

LONGEST_SIDE = 8
"""A row is one vector, and the loops over a matrix are written out."""


def are_small(a: np.ndarray, b: np.ndarray) -> bool:
    return max(*a.shape[-2:], b.shape[-1]) <= LONGEST_SIDE


def small_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b` for two stacks of one length, along one axis."""
    (count, rows, depth), columns = a.shape, b.shape[2]
    if b.shape[:2] != (count, depth):
        raise ValueError(f"cannot multiply blocks of shapes {a.shape} and {b.shape}")
    out = resources.empty((count, rows, columns), a.dtype)
    multiply = _compiled(a.dtype, rows, depth, columns, b.strides[2] == b.itemsize)
    multiply(a.ctypes.data, b.ctypes.data, out.ctypes.data, count, *a.strides, *b.strides)
    return out


@functools.cache
def _compiled(dtype: np.dtype, rows: int, depth: int, columns: int, has_rows: bool) -> Callable[..., None]:
    def emit(a: Lanes, b: Lanes, out: Lanes, count: Lanes, *strides: Lanes) -> None:
        code, (a_matrix, a_row, a_step, b_matrix, b_row, b_step) = a.code, strides

        def row_at(start: Lanes) -> Lanes:
            if has_rows:
                return start.load(dtype, columns)
            return code.pack([(start + b_step * j).load(dtype, SCALAR) for j in range(columns)])

        def one(number: Lanes, _: Sequence[Lanes]) -> list[Lanes]:
            left, right = a + a_matrix * number, [row_at(b + b_matrix * number + b_row * k) for k in range(depth)]
            for i in range(rows):
                total = code.constant(0, dtype, columns)
                for k, row in enumerate(right):
                    total = fma((left + a_row * i + a_step * k).load(dtype, SCALAR).splat(columns), row, total)
                (out + (number * rows + i) * (columns * dtype.itemsize)).store(total)
            return []

        code.loop(count, [], one)

    return routine(10, emit)
