"""Matrices with structure: diagonals, triangles, and the indices of both."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from sharded.array import Array, node_of
from sharded.kernels.dtypes import kind_of
from sharded.ops.base.array_steps import converted, flattened, placed, positions, replaced, reshaped
from sharded.ops.base.driver.remembering import remembered
from sharded.ops.base.operands import INDEX, ArrayLike, DTypeLike, as_array, as_dtype, as_shape, new_placement
from sharded.ops.creation.arrays import array
from sharded.ops.creation.ranges import arange
from sharded.ops.manipulation.padding import pad
from sharded.sharding.box import Shape
from sharded.sharding.placement import Placement

__all__ = [
    "diag", "diag_indices", "diag_indices_from", "diagflat", "eye", "identity", "tri", "tril", "tril_indices",
    "tril_indices_from", "triu", "triu_indices", "triu_indices_from", "vander",
]  # fmt: skip


def _diagonal_and_column(shape: Shape, k: int, placement: Placement) -> tuple[Array, Array]:
    """The column that the `k`-th diagonal has in each row, and each element's own."""
    k = max(-shape[-2] - 1, min(operator.index(k), shape[-1] + 1))
    return positions(shape, len(shape) - 2, placement) + k, positions(shape, len(shape) - 1, placement)


def _new_grid(rows: int, columns: int | None, k: int, dtype: np.dtype, device: Any) -> tuple[Array, Array]:
    shape = as_shape((rows, rows if columns is None else columns))
    return _diagonal_and_column(shape, k, new_placement(shape, dtype, device))


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: DTypeLike = float,
    order: str = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Array:
    """Ones on the `k`-th diagonal, and zeros elsewhere."""
    diagonal, column = _new_grid(N, M, k, dtype := as_dtype(dtype), device)
    if kind_of(dtype) in "biufc":
        matrix = converted(column == diagonal, dtype)
    else:
        matrix = replaced(np.zeros((), dtype), column == diagonal, np.ones((), dtype))
    return array(placed(matrix, device), order=order)


def identity(n: int, dtype: DTypeLike = None, *, device: Any = None, like: Any = None) -> Array:
    """The identity matrix."""
    return eye(n, dtype=dtype, device=device)


def tri(
    N: int, M: int | None = None, k: int = 0, dtype: DTypeLike = float, *, device: Any = None, like: Any = None
) -> Array:
    """Ones on and below the `k`-th diagonal, and zeros above it."""
    diagonal, column = _new_grid(max(N, 0), M and max(M, 0), k, dtype := as_dtype(dtype), device)
    return placed(converted(column <= diagonal, dtype), device)


def _triangle(m: ArrayLike, k: int, is_outside: Any) -> Array:
    x = as_array(m)
    if not x.ndim:
        raise TypeError("a triangle needs an array with at least one dimension")
    shape = x.shape if x.ndim > 1 else 2 * x.shape
    placement = node_of(x).placement if x.ndim > 1 else new_placement(shape, x.dtype)
    diagonal, column = _diagonal_and_column(shape, k, placement)
    return replaced(x, is_outside(column, diagonal), np.zeros((), x.dtype))


@remembered
def tril(m: ArrayLike, k: int = 0) -> Array:
    """A copy with zeros above the `k`-th diagonal of the last two axes."""
    return _triangle(m, k, operator.gt)


@remembered
def triu(m: ArrayLike, k: int = 0) -> Array:
    """A copy with zeros below the `k`-th diagonal of the last two axes."""
    return _triangle(m, k, operator.lt)


def diag(v: ArrayLike, k: int = 0) -> Array:
    """The `k`-th diagonal of a matrix, or the matrix with a vector on that diagonal."""
    x = as_array(v)
    if x.ndim not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    return x.diagonal(k) if x.ndim == 2 else diagflat(x, k)


def diagflat(v: ArrayLike, k: int = 0) -> Array:
    """The matrix with the flattened input on its `k`-th diagonal."""
    k = operator.index(k)
    rows = pad(flattened(v), (max(-k, 0), max(k, 0)), "empty")
    size = len(rows)
    diagonal, column = _new_grid(size, size, k, rows.dtype, None)
    return replaced(reshaped(rows, (size, 1)), column != diagonal, np.zeros((), rows.dtype))


def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Array:
    """The matrix whose columns are the first `N` powers of a vector."""
    base = as_array(x)
    if base.ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    (count,), dtype = as_shape(len(base) if N is None else N), np.promote_types(base.dtype, int)
    powers = arange(count) if increasing else arange(count - 1, -1, -1)
    return converted(reshaped(base, (len(base), 1)), dtype) ** converted(powers, dtype)


def diag_indices(n: int, ndim: int = 2) -> tuple[Array, ...]:
    """The indices of the main diagonal of an array with `ndim` axes of length `n`."""
    return (arange(n, dtype=INDEX),) * ndim


def diag_indices_from(arr: ArrayLike) -> tuple[Array, ...]:
    """The indices of the main diagonal of an array."""
    shape = as_array(arr).shape
    if len(shape) < 2 or len(set(shape)) > 1:
        raise ValueError(f"the array must have two or more dimensions of equal length, not shape {shape}")
    return diag_indices(shape[0], len(shape))


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The indices of the lower triangle of an `n` by `m` matrix."""
    return tri(n, m, k, bool).nonzero()


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The indices of the upper triangle of an `n` by `m` matrix."""
    return (~tri(n, m, operator.index(k) - 1, bool)).nonzero()


def _matrix_shape(arr: ArrayLike) -> Shape:
    if len(shape := as_array(arr).shape) != 2:
        raise ValueError("input array must be 2-d")
    return shape


def tril_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, ...]:
    """The indices of the lower triangle of a matrix."""
    rows, columns = _matrix_shape(arr)
    return tril_indices(rows, k, columns)


def triu_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, ...]:
    """The indices of the upper triangle of a matrix."""
    rows, columns = _matrix_shape(arr)
    return triu_indices(rows, k, columns)
