import numpy as np
import pytest

import sharded as sh
from sharded.ops.base.strides import contiguity
from tests.harness import assert_same, normal

REFUSED = [
    lambda xp, a: a.reshape(5, 5),
    lambda xp, a: a.reshape(-1, -1),
    lambda xp, a: a.reshape(0, -1),
    lambda xp, a: a.reshape(2.0, 6),
    lambda xp, a: a.reshape(12, order="K"),
    lambda xp, a: a.T.reshape(12, copy=False),
    lambda xp, a: a.ravel("Z"),
    lambda xp, a: a.transpose(0),
    lambda xp, a: a.transpose(0, 0),
    lambda xp, a: a.transpose(0, 2),
    lambda xp, a: a.squeeze(0),
    lambda xp, a: xp.matrix_transpose(a[0]),
    lambda xp, a: xp.moveaxis(a, [0, 1], [0]),
    lambda xp, a: xp.rollaxis(a, 0, 3),
    lambda xp, a: xp.expand_dims(a, 3),
    lambda xp, a: xp.broadcast_to(a, (4, 2)),
    lambda xp, a: xp.broadcast_shapes((2,), (3,)),
    lambda xp, a: xp.fliplr(a[0]),
    lambda xp, a: xp.rot90(a, axes=(0, -2)),
    lambda xp, a: a.T.view("f4"),
    lambda xp, a: a.view("c16"),
    lambda xp, a: a.view("S3"),
    lambda xp, a: xp.broadcast_to(a, (2, 4, 3)).__setitem__(0, 1),
    lambda xp, a: a.imag.__setitem__(0, 1),
]


@pytest.mark.parametrize("call", REFUSED)
def test_refuses_what_numpy_refuses(put, call):
    with pytest.raises((ValueError, TypeError)) as refusal:
        call(np, normal(4, 3))
    with pytest.raises(refusal.type):
        call(sh, put(normal(4, 3)))


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.T, lambda a: a[::2], lambda a: a[:1], lambda a: a[:0, ::2]])
def test_contiguity_is_numpys(put, view):
    flags = view(normal(4, 3)).flags
    assert contiguity(view(put(normal(4, 3)))) == (flags.c_contiguous, flags.f_contiguous)


def test_a_reshape_that_is_told_to_copy_shares_nothing(put):
    x = put(np.arange(6))
    x.reshape(2, 3, copy=True)[0] = 9
    x.flatten()[0] = 9
    assert_same(x, np.arange(6))


def test_collapse_merges_a_run_of_axes(put):
    value = normal(4, 3, 2)
    assert_same(sh.collapse(put(value), 0, 2), value.reshape(12, 2))
    assert_same(sh.collapse(put(value), -2), value.reshape(4, 6))
    with pytest.raises(ValueError, match="stop comes before start"):
        sh.collapse(put(value), 2, 1)


def test_describes_arrays_of_any_size_and_host_data(put):
    huge = sh.broadcast_to(put(np.zeros(())), (10**9, 10**6))
    assert (sh.shape(huge.T), sh.ndim(huge), sh.size(huge), sh.size(huge, 1)) == ((10**6, 10**9), 2, 10**15, 10**6)
    assert (sh.shape([[1, 2]]), sh.ndim(3), sh.broadcast_shapes((2, 1), 3)) == ((1, 2), 0, (2, 3))
