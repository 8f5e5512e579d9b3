"""Products and diagonals, under the signatures that `numpy.linalg` gives them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from numpy.linalg import LinAlgError

from sharded.array import Array, node_of, wrap
from sharded.linalg.stacks import as_matrices, finished, identities
from sharded.linalg.systems import inv
from sharded.ops.base.operands import ArrayLike, DTypeLike, as_array, deliver
from sharded.ops.indexing import indexing
from sharded.ops.math import products


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The matrix product."""
    return products.matmul(x1, x2)


def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The sum of `conj(x1) * x2` along an axis."""
    return products.vecdot(x1, x2, axis=axis)


def tensordot(x1: ArrayLike, x2: ArrayLike, /, *, axes: Any = 2) -> Array:
    """The sum of products over pairs of axes."""
    return products.tensordot(x1, x2, axes)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The outer product of two vectors."""
    x1, x2 = as_array(x1), as_array(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"Input arrays must be one-dimensional, but their shapes are {x1.shape} and {x2.shape}")
    return products.outer(x1, x2)


def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The cross product of vectors of three elements."""
    x1, x2 = as_array(x1), as_array(x2)
    if x1.shape[axis] != 3 or x2.shape[axis] != 3:
        raise ValueError(f"cross needs vectors of 3 elements, not of {x1.shape[axis]} and {x2.shape[axis]}")
    return products.cross(x1, x2, axis=axis)


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """A diagonal of each matrix in the last two axes."""
    return indexing.diagonal(x, offset, -2, -1)


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike = None) -> Array:
    """The sum along a diagonal of each matrix in the last two axes."""
    return indexing.trace(x, offset, -2, -1, dtype)


def matrix_power(a: ArrayLike, n: int) -> Array:
    """Each matrix to an integer power, by repeated squaring."""
    a, n = as_matrices(a, square=True), operator.index(n)
    if n == 0:
        return finished(identities(a, *a.shape[-2:]), a.dtype, a)
    result = base = inv(a) if n < 0 else wrap(node_of(a))
    for bit in bin(abs(n))[3:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


def _cheapest_product(matrices: Sequence[Array]) -> Array:
    lengths = [x.shape[0] for x in matrices] + [matrices[-1].shape[1]]
    best = {(i, i + 1): (0, i) for i in range(len(matrices))}  # the cost of a chain, and where to split it
    for span in range(2, len(lengths)):
        for i in range(len(lengths) - span):
            j = i + span
            best[i, j] = min(
                (best[i, k][0] + best[k, j][0] + lengths[i] * lengths[k] * lengths[j], k) for k in range(i + 1, j)
            )

    def product(i: int, j: int) -> Array:
        return matrices[i] if j == i + 1 else product(i, best[i, j][1]) @ product(best[i, j][1], j)

    return product(0, len(matrices))


def multi_dot(arrays: Sequence[ArrayLike], *, out: Any = None) -> Array:
    """The product of several matrices, in the order that takes least work. The ends may be vectors."""
    if len(arrays) < 2:
        raise ValueError(f"Expecting at least two arrays, not {len(arrays)}")
    first, *middle, last = map(as_array, arrays)
    if not middle:
        return products.dot(first, last, out)
    matrices = [first[None] if first.ndim == 1 else first, *middle, last[:, None] if last.ndim == 1 else last]
    if any(x.ndim != 2 for x in matrices):
        raise LinAlgError(f"multi_dot needs two-dimensional arrays, not shapes {[x.shape for x in matrices]}")
    result = _cheapest_product(matrices)[tuple(0 if x.ndim == 1 else slice(None) for x in (first, last))]
    return deliver(node_of(result), out)
