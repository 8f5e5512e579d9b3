"""Their ordinary values and derivatives are compared with JAX's in `tests/transforms`."""

import functools

import numpy as np
import pytest

import sharded as sh
from tests.harness import use
from tests.transforms.model_programs import ACTIVATIONS

FUNCTIONS = {name: getattr(sh.nn, name) for name in ACTIVATIONS}
FUNCTIONS["exact_gelu"] = functools.partial(sh.nn.gelu, approximate=False)


@pytest.fixture(autouse=True)
def devices():
    use(2)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_extremes_stay_finite_and_narrow_floats_are_rounded_once(name):
    function, x = FUNCTIONS[name], sh.asarray([-1e18, -1e4, -100, 0, 100, 1e4, 1e18, 0.5], "f4")
    value, back = sh.vjp(function, x)
    assert value.dtype == "f4" and sh.isfinite(value).all() and sh.isfinite(back(sh.ones_like(value))[0]).all()
    narrow = sh.linspace(-4, 4, 64).astype("bfloat16")
    assert function(narrow).dtype == "bfloat16"
    assert function(narrow).tolist() == function(narrow.astype("f4")).astype("bfloat16").tolist()


def test_tails_keep_their_digits():
    x = sh.asarray(-60.0)
    for function in sh.nn.sigmoid, sh.nn.softplus, sh.grad(sh.nn.sigmoid), lambda x: sh.grad(sh.nn.sigmoid)(-x):
        assert float(function(x)) == pytest.approx(np.exp(-60), rel=1e-12, abs=0)
    assert float(sh.nn.squareplus(-1e200)) == pytest.approx(1e-200, abs=0)
    assert float(sh.grad(sh.grad(sh.nn.silu))(0.0)) == 0.5


def test_a_row_that_is_all_masked_gives_zeros():
    weights, back = sh.vjp(lambda x: sh.nn.softmax(x, where=np.array([[True, False], [False, False]])), sh.ones((2, 2)))
    assert weights.tolist() == [[1, 0], [0, 0]] and not back(sh.ones((2, 2)))[0].any()


def test_bad_arguments():
    with pytest.raises(ValueError, match="even"):
        sh.nn.glu(sh.ones(3))
    with pytest.raises(TypeError, match="number of classes"):
        sh.nn.one_hot([1])


def test_sigmoid_takes_complex_numbers():
    z = np.array([1 + 2j, -1 + 1j, -3j])
    np.testing.assert_allclose(sh.nn.sigmoid(z), 1 / (1 + np.exp(-z)))
