"""The triangular factorisations: Cholesky, LU and QR."""

from __future__ import annotations

from typing import Any, NamedTuple

from sharded.array import Array, node_of
from sharded.linalg.declaring import constant, declared
from sharded.linalg.elimination import cholesky_factor, lu_factor, permuted
from sharded.linalg.householder import qr_factors, r_factor, reflectors
from sharded.linalg.local import factorised, settled
from sharded.linalg.stacks import (
    above,
    adjoint,
    beside,
    diagonals,
    filled,
    finished,
    hermitian_from,
    identities,
    on_diagonal,
    operand,
    real_dtype,
)
from sharded.linalg.systems import divided_by_triangle
from sharded.ops.base.array_steps import positions, stretched
from sharded.ops.base.operands import INDEX, ArrayLike
from sharded.ops.manipulation.matrices import tril, triu
from sharded.ops.ordering.sorting import argsort
from sharded.running import current_limits


class QRResult(NamedTuple):
    Q: Array
    R: Array


def _over_upper(b: Array, r: Array) -> Array:
    """`b @ inv(r)`."""
    return divided_by_triangle(r.mT, b.mT, lower=True).mT


def _cholesky_tangent(a: Array, lower: Array, da: Array) -> list[Array]:
    inner = _over_upper(divided_by_triangle(lower, hermitian_from(da), lower=True), adjoint(lower))
    return [lower @ (tril(inner, -1) + inner * on_diagonal(inner) / 2)]


def cholesky(a: ArrayLike, /, *, upper: bool = False) -> Array:
    """The lower factor L of `a == L @ L^H`, from the lower triangle; with `upper`, L^H from the upper one."""
    a, dtype = operand(a, square=True)
    x = a.mT if upper else a
    (lower,) = declared(_cholesky_tangent, [x], factorised(cholesky_factor, x, [x.shape[-2:]]))
    return settled(finished(lower.mT if upper else lower, dtype, a))


def _triangles(mixed: Array) -> tuple[Array, Array]:
    m, k = mixed.shape[-2], min(mixed.shape[-2:])
    return tril(mixed[..., :k], -1) + identities(mixed, m, k), triu(mixed[..., :k, :])


def _lu_tangent(a: Array, mixed: Array, da: Array) -> list[Array]:
    """For `a` with its rows in the order of the pivots. Beyond the leading square, the other factor is known."""
    (m, n), k = a.shape[-2:], min(a.shape[-2:])
    lower, upper = _triangles(mixed[..., :k, :k])
    inner = _over_upper(divided_by_triangle(lower, da[..., :k, :k], lower=True), upper)
    d_lower, d_upper = lower @ tril(inner, -1), triu(inner) @ upper
    if m > n:
        return [above(d_lower + d_upper, _over_upper(da[..., k:, :] - mixed[..., k:, :] @ d_upper, upper))]
    return [beside(d_lower + d_upper, divided_by_triangle(lower, da[..., k:] - d_lower @ mixed[..., k:], lower=True))]


def lu(a: ArrayLike, permute_l: bool = False, *, p_indices: bool = False) -> tuple[Array, ...]:
    """P, L and U with `a == P @ L @ U`, as in SciPy: or `P @ L` and U, or P as the indices of `L[P]`."""
    a, dtype = operand(a)
    mixed, order, _ = factorised(lu_factor, a, [a.shape[-2:], a.shape[-2:-1], ()], [a.dtype, INDEX, a.dtype])
    rows = positions(order.shape, order.ndim - 1, node_of(order).placement)
    if a.size:
        (mixed,) = declared(_lu_tangent, [permuted(a, order)], [mixed])
    else:
        order = stretched(rows, order.shape)
    lower, upper = _triangles(mixed)
    indices, upper = argsort(order, axis=-1), finished(upper, dtype, a)
    if permute_l:
        return finished(permuted(lower, indices) if a.size else lower, dtype, a), upper
    p = indices if p_indices else finished(rows[..., :, None] == order[..., None, :], real_dtype(dtype), a)
    return p, finished(lower, dtype, a), upper


def _qr_tangent(a: Array, q: Array, r: Array, da: Array) -> list[Array]:
    k = min(a.shape[-2:])
    if q.shape[-1] > k:
        raise NotImplementedError("the complete QR of a tall matrix has no derivative: use mode='reduced'")
    scaled = _over_upper(da[..., :k], r[..., :k])
    inner = adjoint(q) @ scaled
    rotation = tril(inner, -1) - adjoint(tril(inner, -1))
    if a.dtype.kind == "c":  # the diagonal of R stays real
        rotation = rotation + (inner - inner.real) * on_diagonal(inner)
    return [q @ (rotation - inner) + scaled, triu(adjoint(q) @ da - rotation @ r)]


def _r_tangent(a: Array, r: Array, da: Array) -> list[Array]:
    return _qr_tangent(a, qr(a).Q, r, da)[1:]


def _raw_factors(a: Array) -> tuple[Array, Array]:
    m, n = a.shape[-2:]
    if not a.size:
        return a.mT, filled(0, (*a.shape[:-2], min(m, n)), a)
    v, t, r = reflectors(current_limits(), a[..., :m])
    if m < n:
        mixed = beside(tril(v, -1) + r, a[..., m:] - v @ (adjoint(t) @ (adjoint(v) @ a[..., m:])))
    else:
        mixed = above(tril(v[..., :n, :], -1) + r, v[..., n:, :])
    return mixed.mT, diagonals(t)


def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    """Q and R, with the signs that NumPy gives them. `mode` is "reduced", "complete", "r" or "raw"."""
    if mode not in ("reduced", "complete", "r", "raw"):
        raise ValueError(f"Unrecognized mode {mode!r}: use 'reduced', 'complete', 'r' or 'raw'")
    a, dtype = operand(a)
    if mode == "raw":
        return tuple(finished(part, dtype) for part in _raw_factors(a))
    if mode == "r":
        return finished(declared(_r_tangent, [a], [r_factor(a)])[0], dtype)
    q, r = declared(_qr_tangent, [a], qr_factors(current_limits(), constant(a), complete=mode == "complete"))
    return QRResult(finished(q, dtype, a), finished(r, dtype))
