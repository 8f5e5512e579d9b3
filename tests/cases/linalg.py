import numpy as np
import scipy.linalg

from tests.harness import case, integers, normal

SQUARE, TALL, STACK = normal(7, 7), normal(23, 3), normal(4, 3, 3)
POSITIVE = SQUARE @ SQUARE.T + 7 * np.eye(7)
DEFICIENT = normal(11, 2) @ normal(2, 4)


def scipy_like(xp):
    return scipy.linalg if xp is np else xp.linalg


def without_signs(u, s, vh):
    return u[..., :, :1] * vh[..., :1, :], s, u @ vh


CASES = [
    case("qr_tall", lambda xp, a: xp.linalg.qr(a), TALL),
    case("qr_square", lambda xp, a: xp.linalg.qr(a), SQUARE),
    case("qr_wide_complex", lambda xp, a: xp.linalg.qr(a), normal(3, 9, dtype="c16")),
    case("qr_r_stack", lambda xp, a: xp.linalg.qr(a, "r"), normal(2, 15, 2)),
    case("qr_complete", lambda xp, a: xp.linalg.qr(a, "complete"), normal(13, 2), differentiable=False),
    case("qr_raw", lambda xp, a: (*xp.linalg.qr(a, "raw"), *xp.linalg.qr(a.T, "raw")), TALL, differentiable=False),
    case("svd_tall", lambda xp, a: xp.linalg.svd(a, full_matrices=False), TALL),
    case("svd_wide", lambda xp, a: without_signs(*xp.linalg.svd(a, False)), normal(2, 11, dtype="c16")),
    case("svd_full", lambda xp, a: xp.linalg.svd(a), normal(9, 2), differentiable=False),
    case("svd_stack", lambda xp, a: without_signs(*xp.linalg.svd(a)), STACK),
    case("svdvals", lambda xp, a: (xp.linalg.svdvals(a), xp.linalg.svdvals(a.T)), TALL),
    case("lstsq", lambda xp, a, b: xp.linalg.lstsq(a, b), normal(23, 2), normal(23)),
    case("lstsq_wide", lambda xp, a, b: xp.linalg.lstsq(a, b), normal(3, 8), normal(3, 2)),
    case("lstsq_deficient", lambda xp, a, b: xp.linalg.lstsq(a, b), DEFICIENT, normal(11, 2), differentiable=False),
    case("pinv", lambda xp, a: (xp.linalg.pinv(a), xp.linalg.pinv(a.T)), normal(9, 2)),
    case("matrix_rank", lambda xp, a: xp.linalg.matrix_rank(a), DEFICIENT, differentiable=False),
    case("polyfit", lambda xp, x, y, w: xp.polyfit(x, y, 2, w=w, cov=True), normal(12), normal(12, 2), normal(12) + 5),
    case("cholesky", lambda xp, a: xp.linalg.cholesky(a), POSITIVE),
    case(
        "cholesky_upper", lambda xp, a: xp.linalg.cholesky(a, upper=True), normal(2, 3, 3, dtype="c16") + 9 * np.eye(3)
    ),
    case("lu", lambda xp, a: scipy_like(xp).lu(a), SQUARE),
    case("lu_oblong", lambda xp, a: (*scipy_like(xp).lu(a, True), *scipy_like(xp).lu(a.T, True)), normal(5, 3)),
    case("solve", lambda xp, a, b: xp.linalg.solve(a, b), SQUARE, normal(7)),
    case("solve_broadcast", lambda xp, a, b: xp.linalg.solve(a, b), STACK, normal(3, 2, dtype="c16")),
    case("solve_triangular", lambda xp, a, b: scipy_like(xp).solve_triangular(a, b, "T"), POSITIVE, normal(7, 2)),
    case("inv", lambda xp, a: xp.linalg.inv(a), SQUARE),
    case("inv_integers", lambda xp, a: xp.linalg.inv(a), integers(4, 2, 2) + 30 * np.eye(2, dtype=int)),
    case("det", lambda xp, a, b: (xp.linalg.det(a), xp.linalg.det(b)), SQUARE, STACK),
    case("slogdet", lambda xp, a: xp.linalg.slogdet(a), normal(5, 5, dtype="c16")),
    case("eigh", lambda xp, a: xp.linalg.eigh(a, "U"), STACK),
    case("eigvalsh", lambda xp, a: xp.linalg.eigvalsh(a), normal(4, 4, dtype="c16")),
    case("eig", lambda xp, a: (*xp.linalg.eig(a), xp.linalg.eigvals(a)), normal(4, 4)),
    case("vector_norms", lambda xp, a: [xp.linalg.norm(a, p, 0) for p in (None, 0, 1, 3, np.inf, -np.inf)], TALL),
    case("matrix_norms", lambda xp, a: [xp.linalg.matrix_norm(a, ord=p) for p in ("fro", "nuc", -1, 2, np.inf)], STACK),
    case(
        "vector_norm", lambda xp, a: xp.linalg.vector_norm(a, axis=(0, 2), keepdims=True), normal(4, 2, 3, dtype="c16")
    ),
    case("cond", lambda xp, a: (xp.linalg.cond(a), xp.linalg.cond(a, 1)), STACK),
    case("matrix_power", lambda xp, a: [xp.linalg.matrix_power(a, n) for n in (0, 5, -2)], STACK),
    case("multi_dot", lambda xp, v, a: xp.linalg.multi_dot([v, a, a.T, a]), normal(5), normal(5, 2)),
    case(
        "tensorsolve",
        lambda xp, a, b: (xp.linalg.tensorsolve(a, b), xp.linalg.tensorinv(a)),
        normal(2, 2, 4),
        normal(2, 2),
    ),
    case(
        "products",
        lambda xp, a: (
            xp.linalg.cross(a, a[::-1]),
            xp.linalg.outer(a[:, 0, 0], a[0, 0]),
            xp.linalg.vecdot(a, a, axis=0),
            xp.linalg.tensordot(a, a[0]),
            xp.linalg.matmul(a, xp.linalg.matrix_transpose(a)),
            xp.linalg.trace(a, offset=1),
            xp.linalg.diagonal(a),
        ),
        STACK,
    ),
]
