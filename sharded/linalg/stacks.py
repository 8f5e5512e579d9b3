"""Stacks of matrices as operands: their checks, their dtypes, and small pieces of algebra."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.kernels.dtypes import kind_of
from sharded.ops.base.array_steps import converted, joined, placed_like, positions, stretched
from sharded.ops.base.elementwise import where
from sharded.ops.base.operands import ArrayLike, as_array
from sharded.ops.base.shapes import real
from sharded.ops.indexing.indexing import diagonal
from sharded.ops.manipulation.matrices import tril, triu
from sharded.sharding.box import Shape
from sharded.sharding.placement import default_placement


def as_matrices(a: ArrayLike, *, square: bool = False) -> Array:
    a = as_array(a)
    if a.ndim < 2:
        raise LinAlgError(f"{a.ndim}-dimensional array given. Array must be at least two-dimensional")
    if square and a.shape[-1] != a.shape[-2]:
        raise LinAlgError(f"Last 2 dimensions of the array must be square, but its shape is {a.shape}")
    return a


def result_dtype(*operands: Array) -> np.dtype:
    for x in operands:
        if x.dtype.char not in "fdFD" and x.dtype.kind not in "biu":
            raise TypeError(f"array type {x.dtype} is unsupported in linalg: convert it to float32 or float64")
    return np.result_type(*(x.dtype if kind_of(x.dtype) in "fc" else np.float64 for x in operands))


def real_dtype(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype


def in_double(x: Array, dtype: np.dtype) -> Array:
    """As in NumPy, the work is done in double precision, whatever the dtype of the result."""
    return converted(x, np.result_type(dtype, np.float64))


def operand(a: ArrayLike, *, square: bool = False) -> tuple[Array, np.dtype]:
    """Matrices in double precision, and the dtype of their results."""
    a = as_matrices(a, square=square)
    dtype = result_dtype(a)
    return in_double(a, dtype), dtype


def finished(x: Array, dtype: np.dtype, model: Array | None = None) -> Array:
    """A result in its dtype, and sharded as the operand that it resembles."""
    x = converted(x, dtype)
    resembles = model is not None and model.shape[:-1] == x.shape[:-1] and not model.is_fully_replicated
    return placed_like(x, model) if model is not None and resembles else x


def filled(value: Any, shape: Shape, like: Array) -> Array:
    """With the dtype of another array, and on its devices."""
    mesh, committed = node_of(like).placement.mesh, like.committed
    return wrap(build.full(value, shape, like.dtype, default_placement(mesh, shape, like.itemsize, committed)))


def on_diagonal(a: Array) -> Array:
    """A mask that broadcasts against the matrices."""
    rows, columns = (positions(a.shape, axis, node_of(a).placement) for axis in (a.ndim - 2, a.ndim - 1))
    return rows == columns


def identities(like: Array, rows: int, columns: int) -> Array:
    """One for each matrix of `like`."""
    shape = (*like.shape[:-2], rows, columns)
    return stretched(converted(on_diagonal(filled(0, shape, like)), like.dtype), shape)


def diagonals(a: Array) -> Array:
    return diagonal(a, 0, -2, -1)


def adjoint(a: Array) -> Array:
    return a.conj().mT


def hermitian_from(a: Array, lower: bool = True) -> Array:
    """The Hermitian matrices that one triangle stands for."""
    strict = tril(a, -1) if lower else triu(a, 1)
    return strict + adjoint(strict) + where(on_diagonal(a), real(a), 0)


def beside(*parts: Array) -> Array:
    return joined(parts, parts[0].ndim - 1)


def above(*parts: Array) -> Array:
    return joined(parts, parts[0].ndim - 2)


def upper_blocks(first: Array, corner: Array, last: Array) -> Array:
    """[[first, corner], [0, last]]."""
    zeros = filled(0, (*last.shape[:-1], first.shape[-1]), last)
    return above(beside(first, corner), beside(zeros, last))


def same_batch(*operands: Array) -> list[Array]:
    batch = build.broadcast_shape([x.shape[:-2] for x in operands])
    return [stretched(x, (*batch, *x.shape[-2:])) for x in operands]
