# Written by `python tests/stubs/write_stubs.py`: do not edit.
# mypy: disable-error-code="overload-overlap, override"

from numpy.linalg import LinAlgError as LinAlgError
from sharded.array import Array
from sharded.linalg.eigen import eig as eig, eigh as eigh, eigvals as eigvals, eigvalsh as eigvalsh
from sharded.linalg.factors import QRResult, cholesky as cholesky, lu as lu
from sharded.linalg.fitting import lstsq as lstsq, matrix_rank as matrix_rank, pinv as pinv
from sharded.linalg.norms import cond as cond, matrix_norm as matrix_norm, norm as norm, vector_norm as vector_norm
from sharded.linalg.products import (
    cross as cross, diagonal as diagonal, matmul as matmul, matrix_power as matrix_power, multi_dot as multi_dot,
    outer as outer, tensordot as tensordot, trace as trace, vecdot as vecdot,
)
from sharded.linalg.singular import SVDResult, randomized_svd as randomized_svd, svdvals as svdvals
from sharded.linalg.systems import (
    det as det, inv as inv, slogdet as slogdet, solve as solve, solve_triangular as solve_triangular,
    tensorinv as tensorinv, tensorsolve as tensorsolve,
)
from sharded.ops.base.operands import ArrayLike
from sharded.ops.base.shapes import matrix_transpose as matrix_transpose
from typing import Any, Literal, overload

@overload
def qr(a: ArrayLike, mode: Literal['reduced', 'complete'] = 'reduced') -> QRResult:
    """Q and R, with the signs that NumPy gives them. `mode` is "reduced", "complete", "r" or "raw"."""
@overload
def qr(a: ArrayLike, mode: Literal['r']) -> Array: ...
@overload
def qr(a: ArrayLike, mode: Literal['raw']) -> tuple[Array, Array]: ...
@overload
def qr(a: ArrayLike, mode: str = 'reduced') -> Any: ...
@overload
def svd(a: ArrayLike, full_matrices: bool = True, compute_uv: Literal[True] = True, hermitian: bool = False) -> SVDResult:
    """U, S and Vh with `a == (U * S) @ Vh`. A square of the shorter side must fit on one device."""
@overload
def svd(a: ArrayLike, full_matrices: bool = True, *, compute_uv: Literal[False], hermitian: bool = False) -> Array: ...
@overload
def svd(a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any: ...

__all__ = [
    'LinAlgError', 'cholesky', 'cond', 'cross', 'det', 'diagonal', 'eig', 'eigh', 'eigvals', 'eigvalsh', 'inv',
    'lstsq', 'lu', 'matmul', 'matrix_norm', 'matrix_power', 'matrix_rank', 'matrix_transpose', 'multi_dot', 'norm',
    'outer', 'pinv', 'qr', 'randomized_svd', 'slogdet', 'solve', 'solve_triangular', 'svd', 'svdvals', 'tensordot',
    'tensorinv', 'tensorsolve', 'trace', 'vecdot', 'vector_norm',
]
