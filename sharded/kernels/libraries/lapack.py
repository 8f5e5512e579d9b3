"""Factorisations and solves of whole matrices. Every kernel takes stacks of them, in double precision."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.kernels.libraries import fortran, resources

_WORTH_A_CALL = 128
"""The side from which a matrix gains from a call of its own, in place. NumPy's loop over a stack copies each twice."""


@dataclass(frozen=True)
class Lapack:
    """The kernel `function(*matrices, *options)`, for a function of this module or of `numpy.linalg`."""

    function: Callable[..., Any]
    options: tuple[Hashable, ...] = ()

    @property
    def __name__(self) -> str:
        return self.function.__name__

    def __call__(self, *matrices: np.ndarray) -> Any:
        with resources.BLAS_THREADS:
            return self.function(*matrices, *self.options)


def _adjoint(a: np.ndarray) -> np.ndarray:
    return a.conj().mT


def householder(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R with the reflectors below its diagonal, and a row of their scales."""
    transposed, scales = np.linalg.qr(a, "raw")
    return transposed.mT, scales[..., None, :]


def _block_reflector(mixed: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """V and T, such that the product of the reflectors is I - V T V^H."""
    n = mixed.shape[-1]
    v, identity = mixed.copy(), np.eye(n)
    v[..., :n, :] = np.tril(mixed[..., :n, :], -1) + identity
    return v, np.linalg.solve(identity + scales.mT * np.triu(_adjoint(v) @ v, 1), identity * scales)


def reflectors(a: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """V, T and R of a matrix that is not wide."""
    mixed, scales = householder(a)
    return *_block_reflector(mixed, scales), np.triu(mixed[..., : a.shape[-1], :])


def reflect(mixed: np.ndarray, scales: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`Q @ c`, for the reduced Q that these results of `householder` stand for."""
    n = mixed.shape[-1]
    v, t = _block_reflector(mixed, scales)
    product = v @ -(t @ (_adjoint(v[..., :n, :]) @ c))
    product[..., :n, :] += c
    return product


def cofactors(a: np.ndarray) -> np.ndarray:
    """By the SVD, which needs no division, since the matrix may be singular."""
    u, s, vh = np.linalg.svd(a)
    others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(axis=-1)
    return (np.linalg.det(u) * np.linalg.det(vh))[..., None, None] * ((u * others[..., None, :]) @ vh).conj()


def least_squares(joined: np.ndarray, n: int, cutoff: float) -> tuple[np.ndarray, ...]:
    """For `n` columns of a matrix, then its right-hand sides: x, the squared residuals, rank and singular values."""
    batch, a, b = joined.shape[:-2], joined[..., :n], joined[..., n:]
    _check(~np.isfinite(a), "SVD did not converge in Linear Least Squares")  # LAPACK would print as well
    x, rank = np.empty((*batch, n, b.shape[-1]), a.dtype), np.empty(batch, np.intp)
    s = np.empty((*batch, min(a.shape[-2:])))
    for at in np.ndindex(batch):
        x[at], _, rank[at], s[at] = np.linalg.lstsq(a[at], b[at], cutoff)
    return x, (abs(b - a @ x) ** 2).sum(axis=-2), rank, s


def _copied(a: np.ndarray) -> np.ndarray:
    out = resources.empty(a.shape, a.dtype)
    out[...] = a
    return out


def _check(status: np.ndarray, message: str = "Singular matrix") -> None:
    if status.any():
        raise np.linalg.LinAlgError(message)


def cholesky(a: np.ndarray) -> np.ndarray:
    if (n := a.shape[-1]) < _WORTH_A_CALL:
        return np.linalg.cholesky(a)
    out, status = _copied(a), fortran.integers(1)
    for x in out.reshape(-1, n, n):
        fortran.call("potrf", a.dtype, "U", n, x, n, status)
        _check(status, "Matrix is not positive definite")
        fortran.call("laset", a.dtype, "L", n - 1, n - 1, 0.0, 0.0, x[:, 1:], n)
    return out


def inv(a: np.ndarray) -> np.ndarray:
    """LAPACK inverts the transpose, so it is `a @ inv(a)` that is nearest to the identity, as with NumPy."""
    if (n := a.shape[-1]) < _WORTH_A_CALL:
        return np.linalg.inv(a)
    out, pivots, status, work = _copied(a), fortran.integers(n), fortran.integers(1), np.empty(64 * n, a.dtype)
    for x in out.reshape(-1, n, n):
        fortran.call("getrf", a.dtype, n, n, x, n, pivots, status)
        _check(status)
        fortran.call("getri", a.dtype, n, x, n, pivots, work, len(work), status)
    return out


def _substitute_rows(a: np.ndarray, x: np.ndarray, rows: range, lower: bool, unit_diagonal: bool) -> None:
    """For one contiguous matrix. Halving the rows leaves most of the work to products, at which BLAS is faster."""
    is_fortran, pitch, columns, n = a.flags.f_contiguous, len(a), x.shape[1], len(rows)
    triangle, form, diagonal = "UL"[bool(lower) == is_fortran], "NT"[is_fortran], "NU"[bool(unit_diagonal)]
    if n <= _WORTH_A_CALL or columns < _WORTH_A_CALL:
        corner, own = a[rows[0] :, rows[0] :], x[rows[0] :]
        fortran.call("trsm", x.dtype, "R", triangle, form, diagonal, columns, n, 1.0, corner, pitch, own, columns)
        return
    first, second = (rows[: n // 2], rows[n // 2 :])[:: 1 if lower else -1]
    _substitute_rows(a, x, first, lower, unit_diagonal)
    sizes, factors = (columns, len(second), len(first)), (x[first[0] :], columns, a[second[0] :, first[0] :], pitch)
    fortran.call("gemm", x.dtype, "N", form, *sizes, -1.0, *factors, 1.0, x[second[0] :], columns)
    _substitute_rows(a, x, second, lower, unit_diagonal)


def _substitute(a: np.ndarray, x: np.ndarray, lower: bool, unit_diagonal: bool) -> np.ndarray:
    """In place, in a row-major `x`."""
    if not unit_diagonal:
        _check(a.diagonal(0, -2, -1) == 0)
    a, n = np.broadcast_to(a, (*x.shape[:-2], *a.shape[-2:])), x.shape[-2]
    if n * n * n < a.size // n // n:  # a stack of many small ones goes quicker row by row
        for i in range(n) if lower else reversed(range(n)):
            row, known = slice(i, i + 1), slice(i) if lower else slice(i + 1, n)
            x[..., row, :] -= a[..., row, known] @ x[..., known, :]
            x[..., row, :] /= 1 if unit_diagonal else a[..., row, row]
        return x
    for at in np.ndindex(x.shape[:-2]):
        matrix = a[at] if a[at].flags.forc else np.ascontiguousarray(a[at])
        _substitute_rows(matrix, x[at], range(n), lower, unit_diagonal)
    return x


def solve_triangular(a: np.ndarray, b: np.ndarray, lower: bool, unit_diagonal: bool) -> np.ndarray:
    return _substitute(a, _copied(b), lower, unit_diagonal)


def lu(a: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """L below U; the row of `a` that each of their rows stands for; and that order's sign."""
    batch, (m, n) = a.shape[:-2], a.shape[-2:]
    mixed, orders, signs = _copied(a.mT).mT, np.empty((*batch, m), np.intp), np.empty(batch)
    pivots, status = fortran.integers(min(m, n)), fortran.integers(1)
    for at in np.ndindex(batch):
        fortran.call("getrf", a.dtype, m, n, mixed[at], m, pivots, status)
        order = orders[at]
        order[:] = np.arange(m)
        for row, pivot in enumerate((pivots - 1).tolist()):
            order[row], order[pivot] = order[pivot], order[row]
        signs[at] = (-1) ** np.count_nonzero(pivots - 1 != np.arange(len(pivots)))
    return mixed, orders, signs


def lu_solve(mixed: np.ndarray, order: np.ndarray, b: np.ndarray) -> np.ndarray:
    """With the results of `lu`, its order as a column."""
    x, order = resources.empty(b.shape, b.dtype), np.broadcast_to(order[..., 0], b.shape[:-1])
    for at in np.ndindex(b.shape[:-2]):
        np.take(b[at], order[at], axis=0, out=x[at], mode="clip")
    return _substitute(mixed, _substitute(mixed, x, True, True), False, False)
