import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.special

import sharded as sh
from tests.autodiff.checking import check_derivatives
from tests.harness import assert_same, integers, normal, use

ELEMENTWISE = [name for name in sh.special.__all__ if name != "logsumexp"]
EXTREME = np.array(
    [[1e3, -np.inf, -np.inf, np.inf], [999, 0, -np.inf, 1], [-1e3, 1, -np.inf, np.nan], [0, 2, -np.inf, 0]]
)


def operands(name):
    return [np.linspace(0.2, 0.8, 5), np.linspace(3, 1, 5)][: getattr(scipy.special, name).nin]


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_values_are_scipys(put, name):
    xs = [x.astype("f4") for x in operands(name)]
    assert_same(getattr(sh.special, name)(*map(put, xs)), getattr(scipy.special, name)(*xs))


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_scipys_own_ufunc_has_derivatives(name):
    use(1)
    check_derivatives(lambda *xs: (getattr(scipy.special, name)(*xs),), operands(name), order=2)


def test_higher_derivatives_of_gammaln(put):
    x, derivative = np.array([-2.5, 0.3, 7]), sh.special.gammaln
    for order in range(4):
        derivative = sh.grad(lambda x, previous=derivative: previous(x).sum())
        assert_same(derivative(put(x)), scipy.special.polygamma(order, x))


def test_xlogy_is_flat_where_x_is_zero(put):
    assert sh.grad(lambda y: sh.special.xlogy(0, y).sum())(put([0.0, 2.0])).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (EXTREME, {"axis": 0}),
        (integers(5, 2), {}),
        (normal(0, 2), {"axis": 0}),
        (normal(), {}),
        (normal(5, 2, dtype="f4"), {"axis": 0, "b": np.float32(2), "keepdims": True}),
        (normal(5, 2, dtype="c16"), {"axis": 0}),
        (EXTREME[:, :2], {"axis": 0, "b": np.array([[0], [-2], [1], [1]]), "return_sign": True}),
    ],
)
def test_logsumexp(put, x, options):
    assert_same(sh.special.logsumexp(put(x), **options), scipy.special.logsumexp(x, **options))


def test_a_python_weight_keeps_the_precision_of_logsumexp(put):
    assert sh.special.logsumexp(put(normal(5, dtype="f4")), b=2.0).dtype == "f4"


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_does_not_overflow(put, name):
    assert_same(getattr(sh.nn, name)(put(EXTREME[:, :2]), 0), getattr(scipy.special, name)(EXTREME[:, :2], 0))


@pytest.mark.parametrize("p", [1, 2, 3.5, np.inf])
def test_normalize_does_not_overflow(put, p):
    x = normal(5, 3)
    assert_same(sh.nn.normalize(put(x * [1e200, 1, 0]), p, 0), x / np.linalg.norm(x, p, 0) * [1, 1, 0])


def test_normalize_has_a_finite_derivative_at_zero(put):
    assert sh.grad(lambda x: sh.nn.normalize(x, eps=0.5).sum())(put([[0.0, 0.0]])).tolist() == [[2, 2]]


def test_one_hot(put):
    assert_same(sh.nn.one_hot(put([2, 0, -1, 3]), 3, 5, 1, "i1"), np.int8([[1, 1, 5], [5, 1, 1], [1] * 3, [1] * 3]))


def test_sequence_mask(put):
    x = normal(4, 3, 2, dtype="f4")
    expected = x.copy()
    expected[0], expected[1, 2:] = -1, -1
    assert_same(sh.nn.sequence_mask(put(x), [0, 2, 3, 9], -1), expected)
    with pytest.raises(ValueError, match="batch"):
        sh.nn.sequence_mask(put(x), [1, 2])


@pytest.mark.parametrize("function", [sh.nn.softmax, sh.nn.log_softmax, sh.nn.normalize, sh.special.logsumexp])
def test_derivatives_of_normalisers(function):
    use(1)
    check_derivatives(lambda x: (function(x),), [normal(3, 4)], order=2)


def test_with_scipys_array_api_switched_on():
    program = """
import pickle, numpy as np, scipy.special, scipy.stats, sharded as sh
from sharded.kernels.special import scipy_ufunc
sh.init(2, backend="local")
x = np.linspace(0.1, 0.9, 30)
for name in sh.special.__all__:
    args = [x] * (2 if name.startswith("xlog") else 1)
    ours = getattr(sh.special, name)
    np.testing.assert_allclose(np.asarray(ours(*map(sh.asarray, args))), getattr(scipy.special, name)(*args))
    assert sh.grad(lambda a: ours(a, *args[1:]).sum())(sh.asarray(x)).shape == x.shape
    assert name == "logsumexp" or pickle.loads(pickle.dumps(scipy_ufunc(name))) is scipy_ufunc(name)
for name in "normaltest", "skewtest", "describe":
    test = getattr(scipy.stats, name)
    np.testing.assert_allclose(float(test(sh.asarray(x**2))[-1]), test(x**2)[-1])
np.testing.assert_allclose(float(scipy.stats.variation(sh.asarray(x))), scipy.stats.variation(x))
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"SCIPY_ARRAY_API": "1"}, check=True)
