"""The singular value decomposition, exact and randomised."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from sharded.array import Array
from sharded.linalg.declaring import constant, declared
from sharded.linalg.factors import qr
from sharded.linalg.householder import qr_factors, r_only
from sharded.linalg.local import factorised, is_small, per_matrix, require_one_device
from sharded.linalg.stacks import (
    adjoint,
    as_matrices,
    beside,
    diagonals,
    finished,
    hermitian_from,
    identities,
    on_diagonal,
    operand,
    real_dtype,
    result_dtype,
)
from sharded.ops.base.array_steps import converted
from sharded.ops.base.elementwise import where
from sharded.ops.base.operands import ArrayLike
from sharded.random import default_rng
from sharded.running import current_limits
from sharded.stages.limits import Limits

_REMEDY = ", or sh.linalg.randomized_svd for the largest values"


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def reciprocal_where(x: Array, condition: Array) -> Array:
    """0 elsewhere, where it has a derivative of 0 too."""
    return where(condition, 1 / where(condition, x, 1), 0)


def _is_direct(limits: Limits, a: Array, full_matrices: bool = False) -> bool:
    """Whether LAPACK takes the matrix as it is. From these proportions on, it starts with a QR itself."""
    short, long = sorted(a.shape[-2:])
    return short == long or (long < 2 * short and is_small(limits, a, long, long if full_matrices else short))


def _svd_factors(a: Array, full_matrices: bool) -> list[Array]:
    (m, n), k, limits = a.shape[-2:], min(a.shape[-2:]), current_limits()
    left, right = (m, n) if full_matrices else (k, k)
    if not k:
        return [identities(a, m, left), diagonals(a).real, identities(a, right, n)]
    if _is_direct(limits, a, full_matrices):
        shapes = [(m, left), (k,), (right, n)]
        return per_matrix(np.linalg.svd, a, shapes, full_matrices, dtypes=[a.dtype, float, a.dtype])
    q, r = qr_factors(limits, a if m > n else adjoint(a), complete=full_matrices)
    u, s, vh = _svd_factors(r[..., :k, :] if m > n else adjoint(r[..., :k, :]), False)
    vectors = q[..., :k] @ (u if m > n else adjoint(vh))
    if full_matrices:
        vectors = beside(vectors, q[..., k:])
    return [vectors, s, vh] if m > n else [u, s, adjoint(vectors)]


def _svd_tangent(a: Array, u: Array, s: Array, vh: Array, da: Array) -> list[Array]:
    (m, n), v = a.shape[-2:], adjoint(vh)
    inner = adjoint(u) @ da @ v
    rows, columns = s[..., :, None], s[..., None, :]
    gaps = (columns - rows) * (columns + rows)
    weights, inverses = reciprocal_where(gaps, gaps != 0), reciprocal_where(columns, columns != 0)
    left = weights * (inner * columns + adjoint(inner * columns))
    right = weights * (rows * inner + adjoint(rows * inner))
    if a.dtype.kind == "c":
        left = left + (inner - inner.real) * on_diagonal(inner) * inverses
    du, dv = u @ left, v @ right
    if m > n:
        du = du + (da @ v - u @ inner) * inverses
    elif m < n:
        dv = dv + (adjoint(da) @ u - v @ adjoint(inner)) * inverses
    return [du, diagonals(inner).real, adjoint(dv)]


def _no_tangent(*arrays: Array) -> list[Array]:
    raise NotImplementedError("the full SVD of a matrix that is not square has no derivative: pass full_matrices=False")


def values_tangent(a: Array, s: Array, da: Array) -> list[Array]:
    u, _, vh = thin_svd(a)
    return [(u.conj() * (da @ adjoint(vh))).sum(axis=-2).real]


def thin_svd(a: Array) -> list[Array]:
    """Of matrices in double precision."""
    require_one_device("svd", a, _REMEDY)
    return declared(_svd_tangent, [a], _svd_factors(constant(a), False))


def _values(limits: Limits, a: Array) -> list[Array]:
    m, n = a.shape[-2:]
    core = a if _is_direct(limits, a) else r_only(limits, a if m > n else a.mT)
    return per_matrix(np.linalg.svdvals, core, [(min(m, n),)], dtypes=[float])


def singular_values(a: Array) -> Array:
    """Of matrices in double precision."""
    require_one_device("svd", a, _REMEDY)
    return declared(values_tangent, [a], factorised(_values, a, [(min(a.shape[-2:]),)], [float]))[0]


def svd_operand(a: ArrayLike, hermitian: bool) -> tuple[Array, Any]:
    """As `operand`. Hermitian matrices are given by their lower triangles."""
    a, dtype = operand(a, square=hermitian)
    return hermitian_from(a) if hermitian else a, dtype


def svd(a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """U, S and Vh with `a == (U * S) @ Vh`. A square of the shorter side must fit on one device."""
    a, dtype = svd_operand(a, hermitian)
    if not compute_uv:
        return finished(singular_values(a), real_dtype(dtype))
    m, n = a.shape[-2:]
    if full_matrices and m != n:
        require_one_device("svd", a, _REMEDY)
        u, s, vh = _svd_factors(constant(a), True)
        (u, vh), (s,) = declared(_no_tangent, [a], [u, vh]), declared(values_tangent, [a], [s])
    else:
        u, s, vh = thin_svd(a)
    return SVDResult(finished(u, dtype, a), finished(s, real_dtype(dtype)), finished(vh, dtype, a if m < n else None))


def svdvals(x: ArrayLike, /) -> Array:
    """The singular values of each matrix, largest first."""
    return svd(x, compute_uv=False)


def randomized_svd(a: ArrayLike, k: int, *, oversamples: int = 10, iterations: int = 4, seed: Any = 0) -> SVDResult:
    """Approximates the `k` largest singular values and their vectors, for a matrix of any size.

    It samples the range with `k + oversamples` random vectors and refines that by `iterations` power steps,
    in `2 * iterations + 2` passes over `a`.
    """
    a = as_matrices(a)
    dtype, (m, n) = result_dtype(a), a.shape[-2:]
    if not 0 < operator.index(k) <= min(m, n):
        raise ValueError(f"k must be from 1 to {min(m, n)} for a matrix of shape {a.shape}, not {k}")
    if min(operator.index(oversamples), operator.index(iterations)) < 0:
        raise ValueError(f"oversamples and iterations cannot be negative, but they are {oversamples} and {iterations}")
    x = converted(a, dtype)
    basis = qr(x @ converted(default_rng(seed).standard_normal((n, min(k + oversamples, m, n))), dtype)).Q
    for _ in range(iterations):
        basis = qr(x @ qr(adjoint(x) @ basis).Q).Q
    u, s, vh = svd(adjoint(basis) @ x, full_matrices=False)
    return SVDResult(finished(basis @ u[..., :k], dtype, a), s[..., :k], vh[..., :k, :])
