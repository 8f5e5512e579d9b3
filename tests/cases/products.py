import numpy as np

from tests.harness import case, integers, normal

CASES = [
    case("matmul", lambda xp, a, b: xp.matmul(a, b), normal(7, 4), normal(4, 3)),
    case(
        "matmul_vectors",
        lambda xp, a, v: (xp.matmul(v, a), xp.matmul(a.T, v), xp.matmul(v, v)),
        normal(7, 3),
        normal(7),
    ),
    case("matmul_broadcast", lambda xp, a, b: xp.matmul(a, b), normal(3, 1, 2, 3), normal(2, 3, 2)),
    case("matmul_complex", lambda xp, a, b: xp.matmul(a, b), normal(4, 3, dtype="c16"), normal(3, 2)),
    case("matmul_wraps", lambda xp, a: xp.matmul(a, a.T), integers(9, 5, high=120, dtype="i1")),
    case("matmul_bool", lambda xp, a: xp.matmul(a.T, a), integers(7, 5) > 14),
    case("matmul_half", lambda xp, a: xp.matmul(a.T, a), normal(7, 3, dtype="f2"), differentiable=False),
    case("matmul_empty", lambda xp, a: (xp.matmul(a, a.T), xp.matmul(a.T, a)), np.ones((4, 0)), differentiable=False),
    case("dot", lambda xp, a, b: (xp.dot(a, b), xp.dot(a, 2)), normal(4, 3), normal(2, 3, 2)),
    case("inner", lambda xp, a, b: xp.inner(a, b), normal(5, 3), normal(2, 3)),
    case("vdot", lambda xp, a: (xp.vdot(a, a * 1j), xp.vdot(a, a.T)), normal(4, 3, dtype="c16")),
    case("vecdot", lambda xp, a, b: xp.vecdot(a, b, axis=0), normal(5, 3, dtype="c16"), normal(5, 1)),
    case("matvec", lambda xp, a, v: (xp.matvec(a, v), xp.vecmat(v, a)), normal(4, 2, 2), normal(4, 2, dtype="c16")),
    case("tensordot", lambda xp, a, b: xp.tensordot(a, b, ([0, 2], [1, 0])), normal(4, 2, 3), normal(3, 4)),
    case("tensordot_outer", lambda xp, a, b: xp.tensordot(a, b, 0), normal(4, 2), normal(3)),
    case("outer", lambda xp, a, b: xp.outer(a, b), normal(3, 2), integers(4)),
    case("kron", lambda xp, a, b: (xp.kron(a, b), xp.kron(b, a)), normal(4, 2), normal(3)),
    case("cross", lambda xp, a, b: xp.cross(a, b, axisa=0, axisc=0), normal(3, 4), normal(3)),
    case("einsum_columns", lambda xp, a: xp.einsum("tc,tc->c", a[1:], a[:-1]), normal(7, 3)),
    case("einsum_diagonal", lambda xp, a: (xp.einsum("iji->ji", a), xp.einsum("iji", a)), normal(4, 2, 4)),
    case("einsum_chain", lambda xp, a, b, c: xp.einsum("ij,jk,kl", a, b, c), normal(4, 2), normal(2, 5), normal(5, 2)),
    case("einsum_ellipsis", lambda xp, a, b: xp.einsum("i...,...i->...", a, b), normal(5, 2, 1), normal(3, 5)),
    case("einsum_sublists", lambda xp, a, b: xp.einsum(a, [0, 1], b, [1, 2], [2]), integers(5, 3), integers(1, 4)),
]
