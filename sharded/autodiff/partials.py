"""The derivative of each elementwise kernel.

A row has an entry for each operand: `(t, y, *operands)` gives the tangent of the result `y` for a tangent `t`
of that operand. None means that the result is piecewise constant in it.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from sharded.autodiff.special import SPECIAL_PARTIALS
from sharded.autodiff.terms import Term, call, complex_from, where, zeros_like

Partial = Callable[..., Term] | None

_LOG_2, _LOG_10, _DEGREE = math.log(2), math.log(10), math.pi / 180


def attains(x: Term, y: Term) -> Term:
    """Whether `x` is the element that an extremum `y` chose."""
    return x.equals(y) | (call(np.isnan, x) & call(np.isnan, y))


def _chosen(t: Term, y: Term, x: Term, rival: Term) -> Term:
    """Operands that tie share the derivative."""
    return where(attains(x, y), where(attains(rival, y), t * 0.5, t), 0)


def _excess(x: Term, y: Term) -> Term:
    """`x - y`, where equal infinities cancel."""
    return where(call(np.isinf, y) & x.equals(y), 0, x - y)


def _nonzero(x: Term) -> Term:
    return where(x.equals(0), 1, x)


def _absolute(t: Term, y: Term, x: Term) -> Term:
    if x.is_complex:
        return (t * (x.conj / _nonzero(y))).real
    return where(call(np.less, x, 0), -t, t)


def _complex_sign(t: Term, y: Term, x: Term) -> Term:
    return (t - y * (t * y.conj).real) / _nonzero(call(np.absolute, x))


def _base(t: Term, y: Term, x: Term, exponent: Term) -> Term:
    return t * (exponent * call(np.power, where(x.equals(0) & exponent.equals(0), 1, x), exponent - 1))


def _clipped(t: Term, y: Term, x: Term, low: Term, high: Term) -> Term:
    raised = call(np.maximum, x, low)
    return _chosen(_chosen(t, raised, x, low), y, raised, high)


def _same(t: Term, *_: Term) -> Term:
    return t


def _negated(t: Term, *_: Term) -> Term:
    return -t


SYMMETRIC: dict[str, Callable[[Term, Term, Term], Term]] = {
    "logaddexp": lambda t, y, x: t * call(np.exp, _excess(x, y)),
    "logaddexp2": lambda t, y, x: t * call(np.exp2, _excess(x, y)),
    "hypot": lambda t, y, x: t * (x / _nonzero(y)),
}
"""Functions whose derivative needs only the operand and the result, however many operands were combined."""

EXTREMA = ("maximum", "minimum", "fmax", "fmin")

_STEPS = "floor ceil trunc rint spacing modf[1]"
_POWER = (_base, lambda t, y, x, _: t * (y * call(np.log, _nonzero(x))))
_REMAINDER = (_same, lambda t, y, a, b: -t * call(np.floor_divide, a, b))

PARTIALS: dict[str, tuple[Partial, ...]] = {
    **SPECIAL_PARTIALS,
    **dict.fromkeys(_STEPS.split(), (None,)),
    **dict.fromkeys(("floor_divide", "divmod[0]"), (None, None)),
    **dict.fromkeys(EXTREMA, (_chosen, lambda t, y, a, b: _chosen(t, y, b, a))),
    **{
        name: (lambda t, y, a, b, rule=rule: rule(t, y, a), lambda t, y, a, b, rule=rule: rule(t, y, b))
        for name, rule in SYMMETRIC.items()
    },
    "cast": (_same,),
    "positive": (_same,),
    "modf[0]": (_same,),
    "negative": (_negated,),
    "conjugate": (lambda t, y, x: t.conj,),
    "real": (lambda t, y, x: t.real,),
    "imag": (lambda t, y, x: t.imag,),
    "complex": (_same, lambda t, y, a, b: complex_from(0, t)),
    "where": (None, lambda t, y, c, a, b: where(c, t, 0), lambda t, y, c, a, b: where(c, 0, t)),
    "add": (_same, _same),
    "subtract": (_same, _negated),
    "multiply": (lambda t, y, a, b: t * b, lambda t, y, a, b: t * a),
    "divide": (lambda t, y, a, b: t / b, lambda t, y, a, b: t * (-y / b)),
    "power": _POWER,
    "float_power": _POWER,
    "remainder": _REMAINDER,
    "divmod[1]": _REMAINDER,
    "fmod": (_same, lambda t, y, a, b: -t * call(np.rint, (a - y) / b)),
    "heaviside": (None, lambda t, y, a, b: where(a.equals(0), t, 0)),
    "copysign": (lambda t, y, a, b: where(call(np.signbit, a).equals(call(np.signbit, b)), t, -t), None),
    "nextafter": (_same, None),
    "ldexp": (lambda t, y, x, n: t * call(np.exp2, n.cast(y.node.dtype)), None),
    "frexp[0]": (lambda t, y, x: t * call(np.exp2, call(np.rint, call(np.log2, _nonzero(y) / _nonzero(x)))),),
    "ufunc:clip": (
        _clipped,
        lambda t, y, x, low, high: _clipped(t, y, low, x, high),
        lambda t, y, x, low, high: _chosen(t, y, high, call(np.maximum, x, low)),
    ),
    "absolute": (_absolute,),
    "fabs": (_absolute,),
    "sign": (lambda t, y, x: _complex_sign(t, y, x) if x.is_complex else Term(zeros_like(y.node)),),
    "square": (lambda t, y, x: t * (2 * x),),
    "cube": (lambda t, y, x: t * (3 * call(np.square, x)),),
    "reciprocal": (lambda t, y, x: t * -(y * y),),
    "sqrt": (lambda t, y, x: t / (2 * y),),
    "cbrt": (lambda t, y, x: t / (3 * y * y),),
    "exp": (lambda t, y, x: t * y,),
    "exp2": (lambda t, y, x: t * (y * _LOG_2),),
    "expm1": (lambda t, y, x: t * (y + 1),),
    "log": (lambda t, y, x: t / x,),
    "log2": (lambda t, y, x: t / (x * _LOG_2),),
    "log10": (lambda t, y, x: t / (x * _LOG_10),),
    "log1p": (lambda t, y, x: t / (x + 1),),
    "sin": (lambda t, y, x: t * call(np.cos, x),),
    "cos": (lambda t, y, x: t * -call(np.sin, x),),
    "tan": (lambda t, y, x: t * (1 + y * y),),
    "sinh": (lambda t, y, x: t * call(np.cosh, x),),
    "cosh": (lambda t, y, x: t * call(np.sinh, x),),
    "tanh": (lambda t, y, x: t * (1 - y * y),),
    "arcsin": (lambda t, y, x: t / call(np.sqrt, (1 - x) * (1 + x)),),
    "arccos": (lambda t, y, x: t / -call(np.sqrt, (1 - x) * (1 + x)),),
    "arctan": (lambda t, y, x: t / (1 + x * x),),
    "arcsinh": (lambda t, y, x: t / call(np.sqrt, 1 + x * x),),
    "arccosh": (lambda t, y, x: t / (call(np.sqrt, x - 1) * call(np.sqrt, x + 1)),),
    "arctanh": (lambda t, y, x: t / ((1 - x) * (1 + x)),),
    "arctan2": (lambda t, y, a, b: t * (b / (a * a + b * b)), lambda t, y, a, b: t * (-a / (a * a + b * b))),
    **dict.fromkeys(("deg2rad", "radians"), (lambda t, y, x: t * _DEGREE,)),
    **dict.fromkeys(("rad2deg", "degrees"), (lambda t, y, x: t / _DEGREE,)),
}
