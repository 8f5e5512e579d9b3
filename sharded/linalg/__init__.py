"""Linear algebra on sharded matrices, and on stacks of them in the last two axes."""

from numpy.linalg import LinAlgError

from sharded.linalg.eigen import eig, eigh, eigvals, eigvalsh
from sharded.linalg.factors import cholesky, lu, qr
from sharded.linalg.fitting import lstsq, matrix_rank, pinv
from sharded.linalg.norms import cond, matrix_norm, norm, vector_norm
from sharded.linalg.products import cross, diagonal, matmul, matrix_power, multi_dot, outer, tensordot, trace, vecdot
from sharded.linalg.singular import randomized_svd, svd, svdvals
from sharded.linalg.systems import det, inv, slogdet, solve, solve_triangular, tensorinv, tensorsolve
from sharded.ops.base.shapes import matrix_transpose

__all__ = [
    "LinAlgError", "cholesky", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "lstsq",
    "lu", "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "multi_dot", "norm", "outer",
    "pinv", "qr", "randomized_svd", "slogdet", "solve", "solve_triangular", "svd", "svdvals", "tensordot", "tensorinv",
    "tensorsolve", "trace", "vecdot", "vector_norm",
]  # fmt: skip
