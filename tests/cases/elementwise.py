import numpy as np

from tests.harness import case, integers, normal

X, Y, Z = normal(7, 4), normal(7, 4, seed=1), normal(7, 3, dtype="c16")
COUNTS = integers(7, 4)
ODD = np.array([np.nan, 1.5, np.inf, -np.inf, -0.0, 2.5, -3.5])


def updated(a, function, *args):
    a = a.copy()
    function.at(a, *args)
    return a


CASES = [
    case("where", lambda xp, a, b: (xp.where(a > 0, a, b[0]), *xp.where(a > 1)), X, Y),
    case("clip", lambda xp, a, b: (xp.clip(a, -0.5, 0.5), xp.clip(a, None, b), xp.clip(a, min=b)), X, Y),
    case("clip_promotes", lambda xp, a: (xp.clip(a, -1, 300), xp.clip(a, 1.5, np.float32(9))), COUNTS.astype("u1")),
    case("astype", lambda xp, a: (xp.astype(a, "f4"), xp.astype(a, bool), xp.astype(a, str)), COUNTS),
    case("round", lambda xp, a, z: (xp.round(a), xp.around(z, 2), xp.fix(a)), ODD, Z, differentiable=False),
    case("round_integers", lambda xp, a: (xp.round(a, -1), xp.round(a, 2)), COUNTS),
    case("angle", lambda xp, z: xp.angle(z, deg=True), Z),
    case("sinc", lambda xp, a: xp.sinc(a), np.arange(-3, 4) / 4),
    case("nan_to_num", lambda xp, a: xp.nan_to_num(a, nan=7, posinf=9), ODD, differentiable=False),
    case("infinities", lambda xp, a: (xp.isposinf(a), xp.isneginf(a), xp.isreal(a), xp.iscomplex(a * 1j)), ODD),
    case("isclose", lambda xp, a: (xp.isclose(a, a + 1e-9), xp.isclose(a, a * 2, equal_nan=True)), ODD),
    case("real_if_close", lambda xp, a: (xp.real_if_close(a + 1e-20j), xp.real_if_close(a + 1j)), X),
    case("select", lambda xp, a, b: xp.select([a > 1, a > 0], [b, a * 2], -1), X, Y),
    case("piecewise", lambda xp, a: xp.piecewise(a, [a < -1, a > 0], [3, lambda v: v - v.mean(), xp.exp]), X),
    case("polyval", lambda xp, p, a: xp.polyval(p, a), normal(3), X),
    case("two_outputs", lambda xp, a: (*xp.divmod(a, 3), *xp.modf(a / 4), *xp.frexp(a)), COUNTS),
    case("out_where", lambda xp, a, b: xp.multiply(a, 2, out=b.copy(), where=a > 0), X, Y),
    case("strings", lambda xp, a: (xp.add(a, "!"), xp.less(a, "5")), COUNTS.astype("U2")),
    case("outer", lambda xp, a, b: xp.subtract.outer(a, b), X, normal(3)),
    case("logaddexp_reduce", lambda xp, a: xp.logaddexp.reduce(a), X),
    case("bitwise_reduce", lambda xp, a: (xp.bitwise_xor.reduce(a, None), xp.gcd.reduce(a * 6)), COUNTS),
    case("fold", lambda xp, a: (xp.subtract.reduce(a), xp.subtract.reduce(a, 1, initial=9)), COUNTS),
    case("fold_where", lambda xp, a: xp.subtract.reduce(a, where=a > 8, initial=1), COUNTS),
    case("accumulate", lambda xp, a: (xp.maximum.accumulate(a), xp.subtract.accumulate(a)), COUNTS),
    case("reduceat", lambda xp, a: (xp.add.reduceat(a, [1, 2, 5]), xp.add.reduceat(a, [0, 3, 1, 1], 1)), X),
    case("reduceat_in_order", lambda xp, a, i: xp.subtract.reduceat(a, i), COUNTS, [0, 4, 2, 6, 1]),
    case("at", lambda xp, a, b: updated(a, xp.add, [0, 6, 0], b[:3]), X, Y),
    case("at_in_order", lambda xp, a: updated(a, xp.floor_divide, [1, 1, 5], 2), COUNTS),
    case("at_unary", lambda xp, a: updated(a, xp.square, ([1, 1, 5], [2, 2, 0])), COUNTS),
]
