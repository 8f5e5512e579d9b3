import numpy as np

from tests.harness import case, integers, normal

M, V = normal(7, 4), normal(9)


def written(x, index, value):
    x[index] = value
    return x


CASES = [
    case("array", lambda xp, a: (xp.array(a, ndmin=3), xp.array([a[0], a[1]]), xp.copy(a), xp.asanyarray(a)), M),
    case(
        "array_casts", lambda xp, a: (xp.asarray(a, "i2"), xp.array(a, str), xp.ascontiguousarray(a.T)), integers(7, 4)
    ),
    case("from_host", lambda xp: (xp.frombuffer(b"abcdefgh", "u2"), xp.fromiter(range(9), "f4"), xp.from_dlpack(M))),
    case(
        "constants", lambda xp: (xp.zeros((7, 2)), xp.ones(5, "U2"), xp.full((4, 3), [1, 2, 3]), xp.zeros((), "M8[s]"))
    ),
    case("full_of_an_array", lambda xp, a: xp.full_like(a, a[0]), M),
    case("like", lambda xp, a: (xp.zeros_like(a), xp.ones_like(a, bool), xp.full_like(a, 2.5, int, shape=(9,))), M),
    case("empty", lambda xp, a: (written(xp.empty((7, 4)), ..., a), written(xp.empty_like(a), ..., 1)), M),
    case("arange", lambda xp: (xp.arange(11), xp.arange(9, -4, -3), xp.arange(0.5, 2, 0.1, "f4"), xp.arange(3, 1))),
    case("arange_of_dates", lambda xp: xp.arange("2000-01", "2000-03-09", 7, dtype="M8[D]")),
    case("linspace", lambda xp: (*xp.linspace(2, 3, 8, False, True), xp.linspace(-5, 5, 7, dtype=int))),
    case("linspace_of_arrays", lambda xp, a, b: xp.linspace(a, b, 5, axis=-1), M, normal(4)),
    case("logspace", lambda xp, a: (xp.logspace(0, 3, 7), xp.logspace(0, a, 4, base=np.arange(1.0, 10), axis=1)), V),
    case("geomspace", lambda xp, a: (xp.geomspace(-1, -1000, 7), xp.geomspace(1j, 8j, 4), xp.geomspace(a, 9, 4)), V**2),
    case("eye", lambda xp: (xp.eye(7, 5, 1), xp.eye(4, k=-9, dtype=bool), xp.identity(5, int), xp.tri(7, 4, -1))),
    case(
        "indices", lambda xp: (xp.indices((5, 3)), *xp.indices((4, 2), "i2", True), xp.fromfunction(xp.hypot, (7, 3)))
    ),
    case(
        "meshgrid", lambda xp, a, b: (*xp.meshgrid(a, b), *xp.meshgrid(a, b, indexing="ij", sparse=True)), V, normal(4)
    ),
    case("ix_", lambda xp, a, rows: a[xp.ix_(rows, [True, False, True, True])], M, integers(5, high=7)),
    case("triangles", lambda xp, a, v: (xp.tril(a, 1), xp.triu(a, -1), xp.triu(v)), normal(3, 5, 4), normal(5)),
    case("diag", lambda xp, a, v: (xp.diag(a, -1), xp.diag(v, 2), xp.diagflat(a[:2, :2], -1)), M, normal(5)),
    case("vander", lambda xp, v: (xp.vander(v, 4), xp.vander(v[:3], increasing=True)), V),
    case("triangle_indices", lambda xp, a: (*xp.tril_indices_from(a, 1), *xp.triu_indices_from(a, -1)), M),
    case("diag_indices", lambda xp, a: a[xp.diag_indices_from(a)], normal(5, 5)),
]
