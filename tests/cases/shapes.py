"""Views, and writes through them."""

import numpy as np

from tests.harness import case, integers, normal


def written_through(view):
    def function(xp, a):
        base = a.copy()
        view(xp, base)[1:] *= 3
        return base

    return function


RECORDS = np.array([(i, [i / 2, -i], "ab"[i % 2]) for i in range(7)], [("n", "i4"), ("v", "f8", 2), ("s", "U1")])

CASES = [
    case("reshape", lambda xp, a: (xp.reshape(a, (4, -1)), a.reshape(2, 14, order="F")), normal(7, 4)),
    case("reshape_any_order", lambda xp, a: a.T.reshape(2, 14, order="A"), normal(7, 4)),
    case("reshape_empty", lambda xp, a: a.reshape(7, -1), normal(7, 0, 2)),
    case("ravel", lambda xp, a: (xp.ravel(a), a.ravel("F"), a.T.ravel("K"), a[::-1].flatten("K")), normal(5, 3)),
    case("transpose", lambda xp, a: (a.T, xp.permute_dims(a, (1, -1, 0)), xp.matrix_transpose(a)), normal(4, 3, 2)),
    case("move_axes", lambda xp, a: (xp.moveaxis(a, [0, 1], [-1, 0]), xp.swapaxes(a, 0, 2)), normal(4, 3, 2)),
    case("rollaxis", lambda xp, a: (xp.rollaxis(a, 2), xp.rollaxis(a, 0, 3), xp.rollaxis(a, 0, -1)), normal(4, 3, 2)),
    case("squeeze", lambda xp, a: (xp.squeeze(a), a.squeeze(-1), xp.expand_dims(a, (0, -2))), normal(1, 5, 1)),
    case("atleast", lambda xp, a: (*xp.atleast_3d(a, a[0], a[0, 0]), xp.atleast_2d(a[:, 1])), normal(5, 2)),
    case("atleast_1d", lambda xp, a: xp.atleast_1d(a), normal()),
    case("broadcast_to", lambda xp, a: xp.broadcast_to(a, (2, 5, 3)), normal(5, 1)),
    case("broadcast_arrays", lambda xp, a, b: xp.broadcast_arrays(a, b), normal(5, 1), normal(4)),
    case("flip", lambda xp, a: (xp.flip(a), xp.fliplr(a), xp.flipud(a)), normal(7, 3)),
    case("rot90", lambda xp, a: tuple(xp.rot90(a, k, (2, 0)) for k in range(-1, 3)), normal(4, 2, 3)),
    case("real_imag", lambda xp, a: (xp.real(a), xp.imag(a), xp.imag(a.real)), normal(5, 2, dtype="c16")),
    case("view_same_size", lambda xp, a: a.T.view("u8"), integers(5, 3)),
    case("view_other_size", lambda xp, a: (a.view("u1"), a.view("i8"), a.view("S3")), integers(5, 12, dtype="i2")),
    case("view_complex", lambda xp, a: a.view("c16"), normal(5, 4), differentiable=False),
    case("fields", lambda xp, a: (a["n"], a["v"], a[["s", "n"]]["s"]), RECORDS),
    case("write_reshaped", written_through(lambda xp, a: a.reshape(2, -1).T), normal(7, 4)),
    case("write_rotated", written_through(lambda xp, a: xp.rot90(a)[::2]), normal(7, 4)),
    case("write_copy", written_through(lambda xp, a: a.T.reshape(-1)), normal(7, 4)),
    case("write_imag", written_through(lambda xp, a: a.imag), normal(7, 2, dtype="c16")),
    case("write_bytes", written_through(lambda xp, a: a.view("u1").T), integers(5, 2, high=9999, dtype="i4")),
    case("write_field", written_through(lambda xp, a: a["v"]), RECORDS),
]
