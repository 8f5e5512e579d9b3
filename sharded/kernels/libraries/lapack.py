"""Factorisations and solves of whole matrices. Every kernel takes stacks of them, in double precision."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Lapack:
    """The kernel `function(*matrices, *options)`, for a function of this module or of `numpy.linalg`."""

    function: Callable[..., Any]
    options: tuple[Hashable, ...] = ()

    @property
    def __name__(self) -> str:
        return self.function.__name__

    def __call__(self, *matrices: np.ndarray) -> Any:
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


def solve_triangular(a: np.ndarray, b: np.ndarray, lower: bool, unit_diagonal: bool) -> np.ndarray:
    import scipy.linalg

    a, x = np.broadcast_to(a, (*b.shape[:-2], *a.shape[-2:])), np.empty(b.shape, b.dtype)
    for at in np.ndindex(b.shape[:-2]):
        if not unit_diagonal and not a[at].diagonal().all():
            raise np.linalg.LinAlgError("Singular matrix")
        x[at] = scipy.linalg.solve_triangular(
            a[at], b[at], lower=lower, unit_diagonal=unit_diagonal, check_finite=False
        )
    return x


def lu(a: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """L below U; the row of `a` that each of their rows stands for; and that order's sign."""
    import scipy.linalg

    (getrf,) = scipy.linalg.get_lapack_funcs(["getrf"], [a])
    batch, m = a.shape[:-2], a.shape[-2]
    mixed, orders, signs = np.empty(a.shape, a.dtype), np.empty((*batch, m), np.intp), np.empty(batch)
    for at in np.ndindex(batch):
        mixed[at], pivots, _ = getrf(a[at])
        order = np.arange(m)
        for row, pivot in enumerate(pivots):
            order[row], order[pivot] = order[pivot], order[row]
        orders[at], signs[at] = order, (-1) ** np.count_nonzero(pivots != np.arange(len(pivots)))
    return mixed, orders, signs
