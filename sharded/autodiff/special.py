"""The derivatives of SciPy's special functions, as rows for the table in `partials`."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from sharded.autodiff.terms import Term, call, full_like, where
from sharded.autodiff.tracing import no_derivative
from sharded.graph import build
from sharded.kernels.special import HURWITZ_ZETA, scipy_ufunc

_ERF_SLOPE, _GAUSSIAN_AREA = 2 / math.sqrt(math.pi), math.sqrt(2 * math.pi)


def _special(name: str, x: Term) -> Term:
    return call(scipy_ufunc(name), x)


def _zeta(order: Term, x: Term) -> Term:
    return Term(build.elementwise(HURWITZ_ZETA, [order.node, x.node], x.node.dtype))


def _digamma(t: Term, y: Term, x: Term) -> Term:
    if x.is_complex:
        raise no_derivative(y.node, "digamma of complex numbers")
    return t * _zeta(Term(full_like(x.node, 2)), x)


def _ratio(x: Term, y: Term) -> Term:
    """`x / y`, where 0 / 0 is 0."""
    return x / where(x.equals(0) & y.equals(0), 1, y)


SPECIAL_PARTIALS: dict[str, tuple[Callable[..., Term] | None, ...]] = {
    "ufunc:erf": (lambda t, y, x: t * (call(np.exp, -(x * x)) * _ERF_SLOPE),),
    "ufunc:erfc": (lambda t, y, x: t * (call(np.exp, -(x * x)) * -_ERF_SLOPE),),
    "ufunc:erfinv": (lambda t, y, x: t * (call(np.exp, y * y) / _ERF_SLOPE),),
    "ufunc:erfcinv": (lambda t, y, x: t * (call(np.exp, y * y) / -_ERF_SLOPE),),
    "ufunc:ndtr": (lambda t, y, x: t * (call(np.exp, x * x * -0.5) / _GAUSSIAN_AREA),),
    "ufunc:ndtri": (lambda t, y, x: t * (call(np.exp, y * y * 0.5) * _GAUSSIAN_AREA),),
    "ufunc:expit": (lambda t, y, x: t * (y * _special("expit", -x)),),
    "ufunc:log_expit": (lambda t, y, x: t * _special("expit", -x),),
    "ufunc:logit": (lambda t, y, x: t / (x * (1 - x)),),
    "ufunc:gamma": (lambda t, y, x: t * (y * _special("digamma", x)),),
    "ufunc:gammaln": (lambda t, y, x: t * _special("digamma", x),),
    "ufunc:psi": (_digamma,),
    "hurwitz_zeta": (None, lambda t, y, order, x: t * (-order * _zeta(order + 1, x))),  # the order is a constant
    "ufunc:xlogy": (lambda t, y, a, b: t * call(np.log, b), lambda t, y, a, b: t * _ratio(a, b)),
    "ufunc:xlog1py": (lambda t, y, a, b: t * call(np.log1p, b), lambda t, y, a, b: t * _ratio(a, b + 1)),
}
