"""Eigenvalues and eigenvectors. Each matrix goes whole to one device."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from sharded.array import Array, is_abstract, node_of
from sharded.kernels.dtypes import kind_of
from sharded.linalg.declaring import Rule, constant, declared
from sharded.linalg.local import per_matrix, require_one_device
from sharded.linalg.singular import reciprocal_where
from sharded.linalg.stacks import adjoint, diagonals, finished, hermitian_from, operand, real_dtype
from sharded.linalg.systems import divided
from sharded.ops.base.array_steps import converted
from sharded.ops.base.operands import ArrayLike
from sharded.ops.indexing.indexing import take_along_axis


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


def _operand(name: str, a: ArrayLike) -> tuple[Array, np.dtype]:
    a, dtype = operand(a, square=True)
    require_one_device(name, a)
    return a, dtype


def _triangle(UPLO: str) -> str:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f"UPLO argument must be 'L' or 'U', not {UPLO!r}")
    return UPLO.upper()


def _turned(values: Array, vectors: Array, inner: Array) -> Array:
    """How the vectors change, given the change of the matrix in their basis."""
    gaps = values[..., None, :] - values[..., :, None]
    return vectors @ (inner * reciprocal_where(gaps, gaps != 0))


def _for_triangle(rule: Rule, triangle: str) -> Rule:
    return functools.update_wrapper(functools.partial(rule, triangle), rule)


def _eigh_tangent(triangle: str, a: Array, values: Array, vectors: Array, da: Array) -> list[Array]:
    inner = adjoint(vectors) @ hermitian_from(da, triangle == "L") @ vectors
    return [diagonals(inner).real, _turned(values, vectors, inner)]


def _eigvalsh_tangent(triangle: str, a: Array, values: Array, da: Array) -> list[Array]:
    return _eigh_tangent(triangle, a, values, eigh(a, triangle).eigenvectors, da)[:1]


def eigh(a: ArrayLike, UPLO: str = "L") -> EighResult:
    """The ascending eigenvalues and the eigenvectors of Hermitian matrices, from one triangle."""
    triangle, (a, dtype) = _triangle(UPLO), _operand("eigh", a)
    n = a.shape[-1]
    results = per_matrix(np.linalg.eigh, constant(a), [(n,), (n, n)], triangle, dtypes=[float, a.dtype])
    values, vectors = declared(_for_triangle(_eigh_tangent, triangle), [a], results)
    return EighResult(finished(values, real_dtype(dtype)), finished(vectors, dtype, a))


def eigvalsh(a: ArrayLike, UPLO: str = "L") -> Array:
    """The ascending eigenvalues of Hermitian matrices, from one triangle."""
    triangle, (a, dtype) = _triangle(UPLO), _operand("eigvalsh", a)
    results = per_matrix(np.linalg.eigvalsh, constant(a), [a.shape[-1:]], triangle, dtypes=[float])
    (values,) = declared(_for_triangle(_eigvalsh_tangent, triangle), [a], results)
    return finished(values, real_dtype(dtype))


def _eig_tangent(a: Array, values: Array, vectors: Array, da: Array) -> list[Array]:
    inner = divided(vectors, da @ vectors)
    turned = _turned(values, vectors, inner)
    # LAPACK keeps each vector's length at 1, and its largest element real.
    largest = abs(vectors).argmax(axis=-2, keepdims=True)
    phase = take_along_axis(turned, largest, -2) / take_along_axis(vectors, largest, -2)
    growth = (vectors.conj() * turned).sum(axis=-2, keepdims=True).real
    return [diagonals(inner), turned - vectors * (growth + (phase - phase.real))]


def _complex_eig(a: Array) -> list[Array]:
    n = a.shape[-1]
    return declared(_eig_tangent, [a], per_matrix(np.linalg.eig, constant(a), [(n,), (n, n)], dtypes=[complex] * 2))


def _eigvals_tangent(a: Array, values: Array, da: Array) -> list[Array]:
    vectors = _complex_eig(a)[1]
    return [diagonals(divided(vectors, da @ vectors))]


def _narrowed(results: list[Array], dtype: np.dtype) -> list[Array]:
    """Real if the matrices and all their eigenvalues, which come first, are. Inside `vmap` that cannot be known."""
    values = results[0]
    are_real = kind_of(dtype) == "f" and not is_abstract(node_of(values)) and not values.imag.any()
    if are_real and np.isrealobj(np.linalg.eigvals([[1.0]])):  # NumPy 2.5 gives complex results all the same
        return [converted(x.real, dtype) for x in results]
    return [converted(x, np.result_type(dtype, np.complex64)) for x in results]


def eig(a: ArrayLike) -> EigResult:
    """The eigenvalues and right eigenvectors of each matrix."""
    a, dtype = _operand("eig", a)
    return EigResult(*_narrowed(_complex_eig(a), dtype))


def eigvals(a: ArrayLike) -> Array:
    """The eigenvalues of each matrix."""
    a, dtype = _operand("eigvals", a)
    results = per_matrix(np.linalg.eigvals, constant(a), [a.shape[-1:]], dtypes=[complex])
    return _narrowed(declared(_eigvals_tangent, [a], results), dtype)[0]
