"""Linear systems, inverses and determinants."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy.linalg import LinAlgError

from sharded.array import Array, node_of, wrap
from sharded.autodiff.axes import marked
from sharded.autodiff.tracing import Linear
from sharded.graph.node import Node
from sharded.linalg.declaring import declared
from sharded.linalg.elimination import cofactors_of, determinants, eliminated, inverted, signed_log, substituted
from sharded.linalg.local import factorised, is_affordable, settled, solved
from sharded.linalg.stacks import (
    adjoint,
    as_matrices,
    filled,
    finished,
    in_double,
    operand,
    real_dtype,
    result_dtype,
    same_batch,
)
from sharded.ops.base.operands import ArrayLike, as_array
from sharded.ops.manipulation.matrices import tril, triu

Solver = Callable[[Array, Array], Array]


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def _solution(a: Array, b: Array, solver: Solver, transposed: Solver, tangent: Callable[..., Array]) -> Array:
    """The result of `solver`, with the derivative that its equation gives it. `transposed` solves by `a.mT`."""
    a, b = same_batch(a, b)
    x = solver(a, b)
    if not (node_of(a).traces or node_of(b).traces):
        return x

    def forward(nodes: Sequence[Node]) -> Node:
        return node_of(_solution(wrap(nodes[1]), wrap(nodes[0]), solver, transposed, tangent))

    def backward(nodes: Sequence[Node]) -> Node:
        return node_of(transposed(wrap(nodes[1]).mT, wrap(nodes[0])))

    def solve_tangent(a: Array, b: Array, x: Array, da: Array, db: Array) -> list[Array]:
        return [_solution(a, db - tangent(da) @ x, solver, transposed, tangent)]

    x = wrap(marked(Linear("solve", forward, backward), node_of(x), node_of(b), node_of(a)))
    return declared(solve_tangent, [a, b], [x])[0]


def divided(a: Array, b: Array) -> Array:
    """`inv(a) @ b`, for operands of one dtype."""
    return _solution(a, b, functools.partial(solved, eliminated), divided, lambda da: da)


def divided_by_triangle(a: Array, b: Array, lower: bool, unit_diagonal: bool = False) -> Array:
    """As `divided`, by one triangle of `a`."""
    return _solution(
        a,
        b,
        lambda a, b: solved(substituted, a, b, lower, unit_diagonal),
        functools.partial(divided_by_triangle, lower=not lower, unit_diagonal=unit_diagonal),
        lambda da: tril(da, -unit_diagonal) if lower else triu(da, int(unit_diagonal)),
    )


def _checked_solve(a: Array, b: ArrayLike, solver: Solver) -> Array:
    b = as_array(b)
    dtype, columns = result_dtype(a, b), b[:, None] if b.ndim == 1 else b
    if b.ndim == 0 or columns.shape[-2] != a.shape[-1]:
        raise ValueError(f"cannot solve a system of shape {a.shape} for b of shape {b.shape}: the rows must match")
    matrices, columns = in_double(a, dtype), in_double(columns, dtype)
    x = solver(matrices, columns)
    result = finished(x[..., 0] if b.ndim == 1 else x, dtype, b)
    if is_affordable(a):  # a column of zeros is enough to show that a matrix is singular
        settled(result if x.size and is_affordable(x) else solver(matrices, filled(0, (a.shape[-1], 1), matrices)))
    return result


def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """The x for which `a @ x == b`, by LU with partial pivoting."""
    return _checked_solve(as_matrices(a, square=True), b, divided)


def solve_triangular(
    a: ArrayLike, b: ArrayLike, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Array:
    """As `solve`, by the upper or `lower` triangle of `a`, which `trans` may transpose ("T") or adjoin ("C")."""
    a = as_matrices(a, square=True)
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    if trans not in (0, "N"):
        a, lower = a.mT if trans in (1, "T") else adjoint(a), not lower
    return _checked_solve(a, b, lambda a, b: divided_by_triangle(a, b, bool(lower), bool(unit_diagonal)))


def inverse(a: Array) -> Array:
    return declared(_inverse_tangent, [a], factorised(inverted, a, [a.shape[-2:]]))[0]


def _inverse_tangent(a: Array, x: Array, da: Array) -> list[Array]:
    return [-(x @ da @ x)]


def inv(a: ArrayLike) -> Array:
    """The inverse of each matrix."""
    a, dtype = operand(a, square=True)
    return settled(finished(inverse(a), dtype, a))


def _slogdet_tangent(a: Array, sign: Array, size: Array, da: Array) -> list[Array]:
    change = (inverse(a).mT * da).sum(axis=(-2, -1))
    return [(change - change.real) * sign, change.real]


def slogdet(a: ArrayLike) -> SlogdetResult:
    """The sign of each determinant, and the logarithm of its magnitude."""
    a, dtype = operand(a, square=True)
    sign, size = declared(_slogdet_tangent, [a], factorised(signed_log, a, [(), ()], [a.dtype, float]))
    return SlogdetResult(finished(sign, dtype), finished(size, real_dtype(dtype)))


def _cofactors_tangent(a: Array, cofactors: Array, da: Array) -> list[Array]:
    transposed = inverse(a).mT
    return [cofactors * (transposed * da).sum(axis=(-2, -1), keepdims=True) - cofactors @ da.mT @ transposed]


def _det_tangent(a: Array, determinant: Array, da: Array) -> list[Array]:
    (cofactors,) = declared(_cofactors_tangent, [a], factorised(cofactors_of, a, [a.shape[-2:]]))
    return [(cofactors * da).sum(axis=(-2, -1))]


def det(a: ArrayLike) -> Array:
    """The determinant of each matrix."""
    a, dtype = operand(a, square=True)
    return finished(declared(_det_tangent, [a], factorised(determinants, a, [()]))[0], dtype)


def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Any = None) -> Array:
    """The x for which `tensordot(a, x, x.ndim) == b`, once `axes` of `a` are moved to its end."""
    a, b = as_array(a), as_array(b)
    if axes is not None:
        a = a.transpose([axis for axis in range(a.ndim) if axis not in axes] + list(axes))
    shape = a.shape[b.ndim - a.ndim :]
    if a.size != (n := math.prod(shape)) ** 2:
        raise LinAlgError(f"a of shape {a.shape} must have as many equations as unknowns, for b of shape {b.shape}")
    return solve(a.reshape(n, n), b.ravel()).reshape(shape)


def tensorinv(a: ArrayLike, ind: int = 2) -> Array:
    """The inverse under `tensordot` over `ind` axes."""
    a = as_array(a)
    if ind <= 0:
        raise ValueError(f"ind must be positive, not {ind}")
    return inv(a.reshape(math.prod(a.shape[ind:]), -1)).reshape(a.shape[ind:] + a.shape[:ind])
