"""Each rule at the points that the case table avoids: zeros, ties, repeats and complex values."""

import numpy as np
import pytest

import sharded as sh
from sharded.autodiff.partials import PARTIALS
from tests.autodiff.checking import check_derivatives, directions
from tests.harness import assert_same, normal, use

pytestmark = pytest.mark.filterwarnings("ignore")

UFUNCS = {each for each in vars(np).values() if isinstance(each, np.ufunc) and not each.signature}
LOOPS = sorted(
    (ufunc.__name__, char)
    for ufunc in UFUNCS
    for char in "dD"
    if any(loop.startswith(char * ufunc.nin + "->") and loop[ufunc.nin + 2] in "dD" for loop in ufunc.types)
)
POINTS = np.array([0, 2, 2, 4, 2, 0])
WITH_ZEROS = np.array([[0, 2, 3], [1.5, 0, -1], [2, 0, 0.5], [-1, 3, 2], [0.5, 1, 2]])


@pytest.mark.parametrize(("name", "char"), LOOPS)
def test_every_ufunc_has_its_derivative(name, char):
    use(1)
    rng = np.random.default_rng(0)
    values = [rng.uniform(0.2, 0.9, 4) + (name == "arccosh") for _ in range(getattr(np, name).nin)]
    values = [x + 1j * normal(4) if char == "D" else x for x in values]

    def function(*xs):
        results = getattr(sh, name)(*xs)
        return tuple(y for y in (results if isinstance(results, tuple) else [results]) if y.dtype.kind in "fc")

    check_derivatives(function, values, order=2)


def test_every_row_has_a_partial_for_each_operand():
    assert all(len(PARTIALS[each.__name__]) == each.nin for each in UFUNCS if each.__name__ in PARTIALS)


def scattered(ufunc):
    def function(x):
        result = x * 1
        ufunc.at(result, POINTS, x[[1, 0, 3, 1, 4, 3]] * 0.7)
        return result

    return function


def assigned(x):
    result = x * x
    result[POINTS] = sh.sin(x[POINTS[::-1]]) * sh.arange(6)[:, None]
    result[::-2, 1] = x[0]
    return result


SMOOTH = {
    **{
        f"{name}.{method}": getattr(getattr(sh, name), method)
        for name in ("add", "multiply", "maximum", "fmin", "logaddexp", "hypot", "subtract", "divide")
        for method in ("reduce", "accumulate")
    },
    **{
        f"{name}.at": scattered(getattr(sh, name))
        for name in ("add", "subtract", "multiply", "divide", "minimum", "maximum", "logaddexp")
    },
    "assignment": assigned,
    "masked_variance": lambda x: sh.var(x, axis=0, where=WITH_ZEROS != 0, ddof=1),
    "select": lambda x: x[x > 0] ** 2,
    "sort": lambda x: sh.sort(x, axis=0) ** 2,
    "clip": lambda x: sh.clip(x, x[0] - 0.3, x[1] + 0.4),
    "ldexp": lambda x: sh.ldexp(x, np.arange(3)),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_rule_agrees_with_finite_differences(name):
    use(1)
    check_derivatives(lambda x: (SMOOTH[name](x),), [normal(5, 3)], order=2)


@pytest.mark.parametrize("function", [sh.prod, lambda x: x.prod(0), lambda x: x.cumprod(0), SMOOTH["multiply.at"]])
def test_products_are_differentiated_at_zeros(put, function):
    check_derivatives(lambda x: (function(x),), [WITH_ZEROS], order=1, put=put)


def test_a_third_derivative_at_zeros():
    use(1)
    check_derivatives(lambda x: (x.prod() * sh.sin(x[0]),), [np.array([0.5, 0, 0, 2])], order=3)


@pytest.mark.parametrize(
    "function", [sh.var, sh.prod, sh.cumprod, sh.angle, lambda z: z.conj().T @ z, lambda z: z.real * z.imag + 1j]
)
def test_complex_rule_agrees_with_finite_differences(function):
    use(1)
    check_derivatives(lambda z: (function(z),), directions([np.zeros((3, 2), complex)], np.random.default_rng(1)), 2)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (sh.max, [0, 0, 0.5, 0.5]),
        (lambda x: sh.maximum(x, 0).sum(), [0, 0.5, 1, 1]),
        (lambda x: sh.zeros(1).at[np.zeros(4, int)].max(x)[0], [0, 0, 0.5, 0.5]),
        (lambda x: (x**0 + x**3).sum(), [3, 0, 12, 12]),
        (lambda x: sh.nanmax(x + np.array([0, 0, np.nan, 0])), [0, 0, 0, 1]),
        (lambda x: sh.floor(x).sum() + x.astype(int).sum(), [0, 0, 0, 0]),
    ],
)
def test_gradient_at_ties_and_corners(put, function, expected):
    assert_same(sh.grad(function)(put([-1.0, 0, 2, 2])), np.array(expected, float))
