"""Factorisations and solves of whole matrices. Every kernel takes stacks of them, in double precision."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Lapack:
    """`function(*matrices, *options)`, whose results are packed one below the other if there are several."""

    function: Callable[..., Any]
    options: tuple[Hashable, ...] = ()

    @property
    def __name__(self) -> str:
        return self.function.__name__

    def __call__(self, *matrices: np.ndarray) -> np.ndarray:
        result = self.function(*matrices, *self.options)
        return _packed(result) if isinstance(result, tuple) else result


def _packed(parts: Sequence[np.ndarray]) -> np.ndarray:
    rows, columns = sum(part.shape[-2] for part in parts), max(part.shape[-1] for part in parts)
    packed, end = np.zeros((*parts[0].shape[:-2], rows, columns), np.result_type(*parts)), 0
    for part in parts:
        packed[..., end : (end := end + part.shape[-2]), : part.shape[-1]] = part
    return packed


def _adjoint(a: np.ndarray) -> np.ndarray:
    return a.conj().mT


def qr(a: np.ndarray, mode: Any) -> Any:
    return np.linalg.qr(a, mode)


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


def reflect(factored: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`Q @ c`, for the reduced Q of a packed result of `householder`."""
    n = factored.shape[-1]
    v, t = _block_reflector(factored[..., :-1, :], factored[..., -1:, :])
    product = v @ -(t @ (_adjoint(v[..., :n, :]) @ c))
    product[..., :n, :] += c
    return product


def svd(a: np.ndarray, full_matrices: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    u, s, vh = np.linalg.svd(a, full_matrices)
    return u, s[..., None, :], vh


def svdvals(a: np.ndarray) -> np.ndarray:
    return np.linalg.svdvals(a)[..., None, :]


def eigh(a: np.ndarray, triangle: Any) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(a, triangle)
    return values[..., None, :], vectors


def eigvalsh(a: np.ndarray, triangle: Any) -> np.ndarray:
    return np.linalg.eigvalsh(a, triangle)[..., None, :]


def eig(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eig(a)
    return values[..., None, :], vectors


def eigvals(a: np.ndarray) -> np.ndarray:
    return np.linalg.eigvals(a)[..., None, :]


def cholesky(a: np.ndarray) -> np.ndarray:
    return np.linalg.cholesky(a)


def inv(a: np.ndarray) -> np.ndarray:
    return np.linalg.inv(a)


def solve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.linalg.solve(a, b)


def det(a: np.ndarray) -> np.ndarray:
    return np.linalg.det(a)[..., None, None]


def slogdet(a: np.ndarray) -> np.ndarray:
    return np.stack(np.linalg.slogdet(a), axis=-1)[..., None, :]


def cofactors(a: np.ndarray) -> np.ndarray:
    """By the SVD, which needs no division, since the matrix may be singular."""
    u, s, vh = np.linalg.svd(a)
    others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(axis=-1)
    return det(u) * det(vh) * ((u * others[..., None, :]) @ vh).conj()


def solve_triangular(a: np.ndarray, b: np.ndarray, lower: bool, unit_diagonal: bool) -> np.ndarray:
    import scipy.linalg

    x = np.empty(b.shape, b.dtype)
    for at in np.ndindex(b.shape[:-2]):
        if not unit_diagonal and not a[at].diagonal().all():
            raise np.linalg.LinAlgError("Singular matrix")
        x[at] = scipy.linalg.solve_triangular(
            a[at], b[at], lower=lower, unit_diagonal=unit_diagonal, check_finite=False
        )
    return x


def lu(a: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """L below U; a column with the row of `a` that each of their rows stands for; and that order's sign."""
    import scipy.linalg

    (getrf,) = scipy.linalg.get_lapack_funcs(["getrf"], [a])
    batch, m = a.shape[:-2], a.shape[-2]
    mixed, orders, signs = np.empty(a.shape, a.dtype), np.empty((*batch, m, 1)), np.ones((*batch, 1, 1))
    for at in np.ndindex(batch):
        mixed[at], pivots, _ = getrf(a[at])
        order = np.arange(m)
        for row, pivot in enumerate(pivots):
            order[row], order[pivot] = order[pivot], order[row]
        orders[at], signs[at] = order[:, None], (-1) ** np.count_nonzero(pivots != np.arange(len(pivots)))
    return mixed, orders, signs
