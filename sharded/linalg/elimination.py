"""Cholesky, LU and triangular solves. Each halves its matrix until LAPACK can take the parts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.kernels import lapack
from sharded.linalg.local import is_small, per_column, per_matrix
from sharded.linalg.stacks import above, adjoint, beside, upper_blocks
from sharded.ops.base.array_steps import converted, joined, positions, stretched
from sharded.ops.base.elementwise import where
from sharded.ops.base.operands import INDEX


def substituted(a: Array, b: Array, lower: bool, unit_diagonal: bool = False) -> Array:
    """Solves by one triangle of `a`. The operands have one batch shape and dtype."""
    n = a.shape[-1]
    if is_small(a):
        return per_column(lapack.solve_triangular, [a], b, lower, unit_diagonal)
    halves = slice(n // 2), slice(n // 2, n)
    first, second = halves if lower else halves[::-1]
    x = substituted(a[..., first, first], b[..., first, :], lower, unit_diagonal)
    y = substituted(a[..., second, second], b[..., second, :] - a[..., second, first] @ x, lower, unit_diagonal)
    return above(x, y) if lower else above(y, x)


def cholesky_factor(a: Array) -> Array:
    """The lower factor, from the lower triangle."""
    n, half = a.shape[-1], a.shape[-1] // 2
    if is_small(a):
        return per_matrix(np.linalg.cholesky, a, [(n, n)])[0]
    first = cholesky_factor(a[..., :half, :half])
    corner = adjoint(substituted(first, adjoint(a[..., half:, :half]), lower=True))
    last = cholesky_factor(a[..., half:, half:] - corner @ adjoint(corner))
    return upper_blocks(first.mT, corner.mT, last.mT).mT


class Pivoted(NamedTuple):
    """`permuted(a, order) == L @ U`."""

    mixed: Array
    """U, and below its diagonal L."""
    order: Array
    sign: Array
    """That of the permutation."""


def permuted(a: Array, order: Array) -> Array:
    """Reorders the axis of `a` that comes last in `order`."""
    placement = node_of(order).placement
    batch = [stretched(positions(order.shape, axis, placement), order.shape) for axis in range(order.ndim - 1)]
    return wrap(build.gather(node_of(a), [node_of(index) for index in (*batch, order)], range(order.ndim)))


def lu_factor(a: Array) -> Pivoted:
    """With partial pivoting over whole columns, so the pivots are those of LAPACK."""
    m, n = a.shape[-2:]
    if is_small(a):
        return Pivoted(*per_matrix(lapack.lu, a, [(m, n), (m,), ()], dtypes=[a.dtype, INDEX, a.dtype]))
    if n == 1:
        return _long_column(a)
    half = m if m < n else n // 2
    left = lu_factor(a[..., :half])
    right = permuted(a[..., half:], left.order)
    corner = substituted(left.mixed[..., :half, :], right[..., :half, :], lower=True, unit_diagonal=True)
    top, below = beside(left.mixed[..., :half, :], corner), left.mixed[..., half:, :]
    if half == m:
        return left._replace(mixed=top)
    rest = lu_factor(right[..., half:, :] - below @ corner)
    order = joined([left.order[..., :half], permuted(left.order[..., half:], rest.order)], a.ndim - 2)
    return Pivoted(above(top, beside(permuted(below, rest.order), rest.mixed)), order, left.sign * rest.sign)


def _long_column(a: Array) -> Pivoted:
    column = a[..., 0]
    rows = positions(column.shape, column.ndim - 1, node_of(column).placement)
    best = (abs(column.real) + abs(column.imag)).argmax(axis=-1, keepdims=True)
    order = where(rows == 0, best, where(rows == best, 0, rows))
    swapped = permuted(a, order)
    pivot = swapped[..., :1, :]
    mixed = above(pivot, swapped[..., 1:, :] / where(pivot == 0, 1, pivot))
    return Pivoted(mixed, order, converted(where(best[..., 0] == 0, 1, -1), a.dtype))


def eliminated(a: Array, b: Array) -> Array:
    """Solves a general system. The operands have one batch shape and dtype."""
    if is_small(a):
        return per_column(np.linalg.solve, [a], b)
    mixed, order, _ = lu_factor(a)
    return substituted(mixed, substituted(mixed, permuted(b, order), lower=True, unit_diagonal=True), lower=False)
