"""Cholesky, LU, solves and determinants. Each halves its matrix until the parts are best left to LAPACK."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.kernels.libraries import lapack
from sharded.linalg.local import is_leaf, is_small, per_column, per_matrix, sharing
from sharded.linalg.stacks import above, adjoint, beside, diagonals, identities, upper_blocks
from sharded.ops.base.array_steps import converted, joined, positions, stretched
from sharded.ops.base.elementwise import where
from sharded.ops.base.operands import INDEX
from sharded.ops.base.ufuncs import exp, log
from sharded.stages.cost import Work
from sharded.stages.limits import Limits


def _lu_flops(a: Array) -> float:
    """For each matrix. Cholesky takes half as many, and an inverse three times."""
    short, long = sorted(a.shape[-2:])
    return short * short * (long - short / 3) * (4 if a.dtype.kind == "c" else 1)


def substituted(limits: Limits, a: Array, b: Array, lower: bool, unit_diagonal: bool = False) -> Array:
    """Solves by one triangle of `a`. The operands have one dtype, and the batch of `a` broadcasts to that of `b`."""
    n = a.shape[-1]
    if is_small(limits, a):
        return per_column(lapack.solve_triangular, [a], b, lower, unit_diagonal)
    halves = slice(n // 2), slice(n // 2, n)
    first, second = halves if lower else halves[::-1]
    x = substituted(limits, a[..., first, first], b[..., first, :], lower, unit_diagonal)
    y = substituted(limits, a[..., second, second], b[..., second, :] - a[..., second, first] @ x, lower, unit_diagonal)
    return above(x, y) if lower else above(y, x)


def cholesky_factor(limits: Limits, a: Array) -> Array:
    """The lower factor, from the lower triangle."""
    n, half = a.shape[-1], a.shape[-1] // 2
    if is_leaf(limits, a, _lu_flops(a) / 2):
        return per_matrix(lapack.cholesky, a, [(n, n)])[0]
    first = cholesky_factor(limits, a[..., :half, :half])
    corner = adjoint(substituted(limits, first, adjoint(a[..., half:, :half]), lower=True))
    last = cholesky_factor(limits, a[..., half:, half:] - corner @ adjoint(corner))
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


def lu_factor(limits: Limits, a: Array) -> Pivoted:
    """With partial pivoting over whole columns, so the pivots are those of LAPACK."""
    m, n = a.shape[-2:]
    if is_leaf(limits, a, _lu_flops(a)):
        return Pivoted(*per_matrix(lapack.lu, a, [(m, n), (m,), ()], dtypes=[a.dtype, INDEX, a.dtype]))
    if n == 1:
        return _long_column(a)
    half = m if m < n else n // 2
    left = lu_factor(limits, a[..., :half])
    right = permuted(a[..., half:], left.order)
    corner = substituted(limits, left.mixed[..., :half, :], right[..., :half, :], lower=True, unit_diagonal=True)
    top, below = beside(left.mixed[..., :half, :], corner), left.mixed[..., half:, :]
    if half == m:
        return left._replace(mixed=top)
    rest = lu_factor(limits, right[..., half:, :] - below @ corner)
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


def _repeats_cheaply(limits: Limits, a: Array, b: Array) -> bool:
    """Whether factorising `a` again for each block of the columns of `b` costs less than doing so once, beforehand."""
    (devices, near), (n, columns), count = sharing(limits, b), b.shape[-2:], math.prod(b.shape[:-2])
    busy = min(devices, columns)
    blocks = -(-columns // busy // max(1, limits.elements(b.itemsize) // n))
    repeated = Work(flops=_lu_flops(a) * blocks * min(busy, near) / near)
    once = Work(flops=_lu_flops(a) / near, moved_bytes=2 * n * n * a.itemsize, pieces=4)
    return limits.cost(repeated) <= limits.cost(once.plus(Work(messages=3, blocks=3).times(1 / count)))


def eliminated(limits: Limits, a: Array, b: Array) -> Array:
    """Solves a general system. The operands have one dtype, and the batch of `a` broadcasts to that of `b`."""
    if not b.size or (is_leaf(limits, a, _lu_flops(a)) and _repeats_cheaply(limits, a, b)):
        return per_column(np.linalg.solve, [a], b)
    mixed, order, _ = lu_factor(limits, a)
    if is_small(limits, a):
        return per_column(lapack.lu_solve, [mixed, order[..., None]], b)
    halfway = substituted(limits, mixed, permuted(b, stretched(order, b.shape[:-1])), lower=True, unit_diagonal=True)
    return substituted(limits, mixed, halfway, lower=False)


def inverted(limits: Limits, a: Array) -> Array:
    if is_leaf(limits, a, 3 * _lu_flops(a)):
        return per_matrix(lapack.inv, a, [a.shape[-2:]])[0]
    return eliminated(limits, a, identities(a, *a.shape[-2:]))


def signed_log(limits: Limits, a: Array) -> list[Array]:
    """The sign of each determinant, and the logarithm of its magnitude."""
    if a.size and is_leaf(limits, a, _lu_flops(a)):
        return per_matrix(np.linalg.slogdet, a, [(), ()], dtypes=[a.dtype, float])
    mixed, _, parity = lu_factor(limits, a)
    pivots = diagonals(mixed)
    size = where(pivots == 0, 1, abs(pivots))
    sign = (pivots / size).prod(axis=-1) * (parity if a.size else 1)
    return [sign, where(sign == 0, -math.inf, log(size).sum(axis=-1))]


def determinants(limits: Limits, a: Array) -> Array:
    if a.size and is_leaf(limits, a, _lu_flops(a)):
        return per_matrix(np.linalg.det, a, [()])[0]
    sign, size = signed_log(limits, a)
    return sign * exp(size)


def cofactors_of(limits: Limits, a: Array) -> Array:
    if is_small(limits, a):
        return per_matrix(lapack.cofactors, a, [a.shape[-2:]])[0]
    return determinants(limits, a)[..., None, None] * inverted(limits, a).mT
