"""The constructor, and assignment to `shape`."""

import numpy as np
import pytest

import sharded as sh
from tests.harness import assert_same, use


@pytest.fixture(autouse=True)
def devices():
    use(2)


def test_the_constructor():
    x = sh.ndarray((3, 4), dtype=sh.float32, order="F")
    assert isinstance(x, sh.ndarray) and (x.shape, x.dtype, x.flags.f_contiguous) == ((3, 4), "f4", True)
    assert (sh.ndarray(5).dtype, sh.ndarray(shape=()).shape) == ("f8", ())
    data = np.arange(9, dtype="i2").tobytes()
    assert_same(sh.ndarray((2, 2), "i2", data, 2, (8, 2)), np.ndarray((2, 2), "i2", data, 2, (8, 2)))
    with pytest.raises(ValueError, match="negative"):
        sh.ndarray(-1)


@pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning")
def test_a_new_shape_leaves_base_and_views_connected():
    def program(xp):
        x = xp.arange(24.0)
        before, earlier = x + 1, x[4:20]
        x.shape = 4, -1
        later, inner = x[1:3].T, earlier[::2]
        earlier.shape = (2, 2, 4)
        earlier[1, 0] = -1
        later[::2] *= 10
        x.shape = 24
        inner += 0.5
        x[::5] = 7
        return x, before, earlier, later, inner

    for actual, expected in zip(program(sh), program(np)):
        assert_same(actual, expected)


def test_a_shape_that_needs_a_copy_or_other_elements_is_refused():
    x = sh.arange(6).reshape(2, 3).T
    with pytest.raises(AttributeError, match="Incompatible shape"):
        x.shape = 6
    with pytest.raises(ValueError, match="cannot reshape"):
        x.shape = 5
    with pytest.raises(AttributeError, match="scalar"):
        x.sum().shape = 1
    assert x.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_gradients_pass_through_a_new_shape():
    def f(x):
        x.shape = 2, 2
        return x[1].sum()

    x = sh.ones(4)
    assert sh.grad(f)(x).tolist() == [0, 0, 1, 1] and x.shape == (4,)
