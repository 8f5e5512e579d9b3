"""Least squares and the pseudo-inverse."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from sharded.array import Array, is_abstract, node_of
from sharded.kernels.dtypes import finfo
from sharded.kernels.libraries import lapack
from sharded.linalg.declaring import constant, declared
from sharded.linalg.householder import r_factor
from sharded.linalg.local import is_small, per_matrix, require_one_device
from sharded.linalg.singular import reciprocal_where, svd_operand, svdvals, thin_svd, values_tangent
from sharded.linalg.stacks import adjoint, beside, filled, finished, in_double, real_dtype, result_dtype
from sharded.linalg.systems import inv
from sharded.ops.base.array_steps import converted
from sharded.ops.base.operands import ArrayLike, as_array
from sharded.ops.base.ufunc_reduce import UNSET
from sharded.ops.base.ufuncs import sqrt
from sharded.ops.manipulation.matrices import vander
from sharded.running import compute_nodes, current_limits

FEW_COLUMNS = 16
"""Up to this many right-hand sides, or as many as there are unknowns, are factorised together with the matrix."""


def _inverted(s: Array, cutoff: ArrayLike) -> Array:
    """The reciprocals of the singular values that count, as a column, and zeros for the others."""
    return reciprocal_where(s, s > as_array(cutoff)[..., None] * s[..., :1])[..., None]


def _pinv_tangent(a: Array, p: Array, da: Array) -> list[Array]:
    """At constant rank. The products are ordered so that none is a square of the longer side."""
    m, n = a.shape[-2:]
    if m < n:
        return [adjoint(_pinv_tangent(adjoint(a), adjoint(p), adjoint(da))[0])]
    outside = adjoint(da) - (adjoint(da) @ a) @ p
    crossed = (adjoint(da) @ adjoint(p)) @ p
    return [(p @ adjoint(p)) @ outside - (p @ da) @ p + crossed - (p @ a) @ crossed]


def _pseudo_inverse(a: Array, cutoff: ArrayLike) -> Array:
    u, s, vh = thin_svd(constant(a))
    return declared(_pinv_tangent, [a], [adjoint(vh) @ (_inverted(s, cutoff) * adjoint(u))])[0]


def pinv(a: ArrayLike, rcond: ArrayLike = None, hermitian: bool = False, *, rtol: ArrayLike = UNSET) -> Array:
    """The pseudo-inverse, without the singular values up to `rcond` or `rtol` times the largest."""
    a, dtype = svd_operand(a, hermitian)
    if rcond is not None and rtol is not UNSET:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    if rcond is None:
        rcond = 1e-15 if rtol is UNSET else max(a.shape[-2:]) * np.finfo(dtype).eps if rtol is None else rtol
    if not a.size:
        return finished(a.mT, dtype)
    return finished(_pseudo_inverse(a, rcond), dtype)


def _squared_lengths(columns: Array) -> Array:
    return (columns.conj() * columns).real.sum(axis=0)


def _fitted(a: Array, b: Array, cutoff: float) -> Sequence[Array]:
    (m, n), k = a.shape, b.shape[1]
    if k <= max(n, FEW_COLUMNS):
        joined = beside(a, b)
        if m > n + k:  # the same problem in n + k rows, after one pass
            joined = r_factor(joined)
            a, b = joined[:, :n], joined[:, n:]
        if a.size and k and is_small(current_limits(), joined):
            shapes, dtypes = [(n, k), (k,), (), (min(m, n),)], [a.dtype, float, np.intp, float]
            return per_matrix(lapack.least_squares, joined, shapes, n, cutoff, dtypes=dtypes)
    u, s, vh = thin_svd(a)
    inverses = _inverted(s, cutoff)
    x = adjoint(vh) @ (inverses * (adjoint(u) @ b))
    return x, _squared_lengths(b - a @ x), (inverses != 0).sum(), s


def lstsq(a: ArrayLike, b: ArrayLike, rcond: float | None = None) -> tuple[Array, Array, Array, Array]:
    """The shortest x that minimises `|b - a @ x|`, the squared residuals, the rank and the singular values."""
    a, given = as_array(a), as_array(b)
    b = given[:, None] if given.ndim == 1 else given
    if a.ndim != 2 or b.ndim != 2 or a.shape[0] != b.shape[0]:
        raise LinAlgError(f"Incompatible dimensions: lstsq needs (m, n) and (m,) or (m, k), not {a.shape}, {b.shape}")
    dtype, (m, n), eps = result_dtype(a, b), a.shape, float(np.finfo(float).eps)
    a, b = in_double(a, dtype), in_double(b, dtype)
    require_one_device("lstsq", a)
    cutoff = eps * max(m, n) if rcond is None else float(rcond) if 0 < rcond < 1 else eps / 2  # as LAPACK reads it

    def lstsq_tangent(a: Array, b: Array, x: Array, sums: Array, s: Array, da: Array, db: Array) -> list[Array]:
        p, residual, change = _pseudo_inverse(a, cutoff), b - a @ x, db - da @ x
        crossed = adjoint(da) @ (adjoint(p) @ x)
        dx = p @ (change + adjoint(p) @ (adjoint(da) @ residual) - a @ crossed) + crossed
        return [dx, 2 * (residual.conj() * change).real.sum(axis=0), *values_tangent(a, s, da)]

    x, sums, rank, s = _fitted(constant(a), constant(b), cutoff)
    x, sums, s = declared(lstsq_tangent, [a, b], [x, sums, s])
    x, rank = finished(x[:, 0] if given.ndim == 1 else x, dtype), converted(rank, np.int32)
    sums, s = finished(sums, real_dtype(dtype)), finished(s, real_dtype(dtype))
    if m <= n or _is_deficient(rank, n, x, sums, s):
        sums = filled(0, (0,), sums)
    return x, sums, rank, s


def _is_deficient(rank: Array, n: int, *others: Array) -> bool:
    """Inside `vmap` the rank is taken to be full. The other results come from the same run."""
    if is_abstract(node_of(rank)):
        return False
    compute_nodes([node for node in map(node_of, (rank, *others)) if not is_abstract(node)])
    return int(rank) < n


def matrix_rank(A: ArrayLike, tol: ArrayLike = None, hermitian: bool = False, *, rtol: ArrayLike = None) -> Array:
    """How many singular values are above `tol`, or above `rtol` times the largest."""
    if tol is not None and rtol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    A = as_array(A)
    if A.ndim < 2:
        return converted((A != 0).any(), np.intp)
    matrices, dtype = svd_operand(A, hermitian)
    s = finished(svdvals(constant(matrices)), real_dtype(dtype))
    if tol is not None:
        return (s > as_array(tol)[..., None]).sum(axis=-1)
    rtol = max(A.shape[-2:]) * np.finfo(dtype).eps if rtol is None else as_array(rtol)[..., None]
    return (s > s[..., :1] * rtol).sum(axis=-1)


def _check_samples(x: Array, y: Array, deg: int, w: Array | None) -> None:
    if deg < 0:
        raise ValueError(f"expected deg >= 0, not {deg}")
    if x.ndim != 1 or not x.size:
        raise TypeError(f"expected a non-empty 1D vector for x, not shape {x.shape}")
    if y.ndim not in (1, 2) or len(y) != len(x):
        raise TypeError(f"expected a 1D or 2D array for y with the length of x, {len(x)}, not shape {y.shape}")
    if w is not None and w.shape != x.shape:
        raise TypeError(f"expected weights with the shape of x, {x.shape}, not {w.shape}")


def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: ArrayLike = None,
    cov: bool | str = False,
) -> Any:
    """The coefficients, highest power first, of the polynomial that fits each column of `y` by least squares."""
    x, y, order = as_array(x) + 0.0, as_array(y) + 0.0, int(deg) + 1
    w = None if w is None else as_array(w) + 0.0
    _check_samples(x, y, deg, w)
    rcond = len(x) * finfo(x.dtype).eps if rcond is None else rcond
    per_row = (slice(None), *[None] * (y.ndim - 1))
    powers = vander(x, order)
    if w is not None:
        powers, y = powers * w[:, None], y * w[per_row]
    scale = sqrt((powers * powers).sum(axis=0))
    powers = powers / scale
    scaled, sums, rank, s = lstsq(powers, y, rcond)
    coefficients = scaled / scale[per_row]
    if full:
        return coefficients, sums, rank, s, as_array(rcond)
    if _is_deficient(rank, order):
        warnings.warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning, stacklevel=2)
    if not cov:
        return coefficients
    if cov != "unscaled" and len(x) <= order:
        raise ValueError("the number of data points must exceed order to scale the covariance matrix")
    spread = inv(powers.T @ powers) / (scale[:, None] * scale)
    return coefficients, spread[:, *per_row] * (1 if cov == "unscaled" else sums / (len(x) - order))
