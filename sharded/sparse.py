"""Sparse matrices whose parts are dense sharded arrays."""

from __future__ import annotations

import functools
from typing import Any, ClassVar, Literal, Self, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from sharded.array import Array
from sharded.ops.base.array_steps import converted, joined
from sharded.ops.base.operands import INDEX, ArrayLike, Axes, DTypeLike, as_array, as_shape
from sharded.ops.base.ufunc_reduce import extremes
from sharded.ops.creation.arrays import zeros
from sharded.ops.ordering.sorting import sorted_by
from sharded.ops.reductions.segments import binned

__all__ = ["COO", "CSR", "from_dense", "from_parts", "issparse"]


class _Matrix:
    """Entry `i` is `data[i]`, at `row[i]` and `col[i]`. Entries at one place add up."""

    format: ClassVar[str]
    data: Array
    row: Array
    col: Array
    shape: tuple[int, int]
    ndim = 2
    __array_ufunc__ = None  # so that `dense @ self` is left to us

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def nnz(self) -> int:
        """The number of stored entries."""
        return self.data.size

    @property
    def T(self) -> Self:
        """The transpose, in the same format."""
        return self._transposed().asformat(self.format)

    def _transposed(self) -> COO:
        return COO(self.data, self.col, self.row, self.shape[::-1])

    def asformat(self, format: str) -> Any:
        """The same matrix as "csr" or "coo"."""
        if _checked_format(format) == self.format:
            return self
        if format == "coo":
            return COO(self.data, self.row, self.col, self.shape)
        data, col = sorted_by(self.row, 0, self.data, self.col)
        return CSR(data, col, _row_starts(self.row, self.shape[0]), self.shape)

    def todense(self) -> Array:
        """The matrix as a sharded array."""
        device = self.data.device if self.data.committed else None
        return zeros(self.shape, self.dtype, device=device).at[self.row, self.col].add(self.data)

    def sum(self, axis: Axes = None, dtype: DTypeLike = None) -> Array:
        """Dense sums of the columns (`axis=0`), of the rows (`axis=1`) or of everything."""
        axes = normalize_axis_tuple((0, 1) if axis is None else axis, 2)
        values = converted(self.data, np.empty(0, self.dtype).sum(dtype=dtype).dtype)
        if len(axes) == 2:
            return values.sum(dtype=values.dtype)
        (summed,) = axes
        return binned(self.row if summed else self.col, self.shape[1 - summed], values)

    def __matmul__(self, other: ArrayLike) -> Array:
        dense = as_array(other)
        if dense.ndim not in (1, 2) or dense.shape[0] != self.shape[1]:
            raise ValueError(
                f"cannot multiply a sparse matrix of shape {self.shape} by an array of shape {dense.shape}"
            )
        weights = self.data if dense.ndim == 1 else self.data[:, None]
        return binned(self.row, self.shape[0], weights * dense[self.col])

    def __rmatmul__(self, other: ArrayLike) -> Array:
        dense = as_array(other)
        if dense.ndim not in (1, 2) or dense.shape[-1] != self.shape[0]:
            raise ValueError(
                f"cannot multiply an array of shape {dense.shape} by a sparse matrix of shape {self.shape}"
            )
        return (self._transposed() @ dense.T).T

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError("a sparse matrix cannot stand for a dense array: convert it with todense()")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype}, nnz={self.nnz})"


class COO(_Matrix):
    """A matrix that stores the row and column of each entry. `from_dense` and `from_parts` make one."""

    format = "coo"

    def __init__(self, data: Array, row: Array, col: Array, shape: tuple[int, int]) -> None:
        self.data, self.row, self.col, self.shape = data, row, col, shape


class CSR(_Matrix):
    """A matrix whose row `i` has the entries `indptr[i]` to `indptr[i + 1]`, in the columns `indices`."""

    format = "csr"

    def __init__(self, data: Array, indices: Array, indptr: Array, shape: tuple[int, int]) -> None:
        self.data, self.indices, self.indptr, self.shape = data, indices, indptr, shape

    @property
    def col(self) -> Array:  # type: ignore[override]
        return self.indices

    @functools.cached_property
    def row(self) -> Array:  # type: ignore[override]
        return binned(self.indptr[1:], self.nnz).cumsum()


def _checked_format(format: str) -> str:
    if format not in ("csr", "coo"):
        raise ValueError(f'format must be "csr" or "coo", not {format!r}')
    return format


def _row_starts(row: Array, count: int) -> Array:
    return joined([zeros(1, INDEX), binned(row, count).cumsum()], 0)


def _checked_index(name: str, index: ArrayLike, length: int, bound: int) -> Array:
    index = as_array(index)
    if index.size and index.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not dtype {index.dtype}")
    if index.shape != (length,):
        raise ValueError(f"{name} must have shape {(length,)}, not {index.shape}")
    if length:
        least, greatest = extremes(index)[0]
        if least < 0 or greatest >= bound:
            raise ValueError(f"{name} must lie between 0 and {bound - 1}, not between {least} and {greatest}")
    return converted(index, INDEX)


@overload
def from_dense(x: ArrayLike, format: Literal["csr"] = "csr") -> CSR: ...
@overload
def from_dense(x: ArrayLike, format: Literal["coo"]) -> COO: ...
@overload
def from_dense(x: ArrayLike, format: str) -> Any: ...
def from_dense(x: ArrayLike, format: str = "csr") -> Any:
    """The elements of a matrix that are not zero, as "csr" or "coo". Counting them runs what `x` needs."""
    dense, format = as_array(x), _checked_format(format)
    if dense.ndim != 2:
        raise ValueError(f"a sparse matrix has 2 axes, not shape {dense.shape}: reshape it first")
    shape, kept = (dense.shape[0], dense.shape[1]), dense.astype(bool)
    data, (row, col) = dense[kept], kept.nonzero()
    return COO(data, row, col, shape) if format == "coo" else CSR(data, col, _row_starts(row, shape[0]), shape)


@overload
def from_parts(parts: tuple[ArrayLike, ArrayLike, ArrayLike], shape: Any, format: Literal["csr"] = "csr") -> CSR: ...
@overload
def from_parts(parts: tuple[ArrayLike, ArrayLike, ArrayLike], shape: Any, format: Literal["coo"]) -> COO: ...
@overload
def from_parts(parts: tuple[ArrayLike, ArrayLike, ArrayLike], shape: Any, format: str) -> Any: ...
def from_parts(parts: tuple[ArrayLike, ArrayLike, ArrayLike], shape: Any, format: str = "csr") -> Any:
    """A matrix from `(data, indices, indptr)` for "csr", or from `(data, row, col)` for "coo". They are checked."""
    data, shape = as_array(parts[0]).copy(), as_shape(shape)
    if data.ndim != 1 or len(shape) != 2:
        raise ValueError(f"data must be 1-d and shape must have 2 lengths, not {data.shape} and {shape}")
    if _checked_format(format) == "coo":
        row, col = map(_checked_index, ("row", "col"), parts[1:], (data.size, data.size), shape)
        return COO(data, row, col, shape)
    indices = _checked_index("indices", parts[1], data.size, shape[1])
    indptr = _checked_index("indptr", parts[2], shape[0] + 1, data.size + 1)
    if (indptr[0] != 0) | (indptr[-1] != data.size) | (indptr[1:] < indptr[:-1]).any():
        raise ValueError(f"indptr must ascend from 0 to the number of entries, {data.size}")
    return CSR(data, indices, indptr, shape)


def issparse(x: Any) -> bool:
    """Whether `x` is one of this module's matrices."""
    return isinstance(x, _Matrix)
