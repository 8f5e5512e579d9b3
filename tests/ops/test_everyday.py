"""What ported programs rely on besides values: scalars that act as NumPy's, and views of views."""

import math

import numpy as np
import pytest

import sharded as sh
from tests.harness import assert_same, counted, integers, normal, use


def test_a_view_of_a_view_stays_one_step_from_its_base(put):
    base = put(np.zeros((60, 60)))
    rest = base[...]
    for _ in range(100):
        rest = rest[1:].T
    rest[0] += 1
    assert len(rest._lenses) == 1
    assert len(rest._parents) <= 3
    assert_same(base, np.pad(np.ones((1, 10)), ((50, 9), (50, 0))))


def test_deleting_a_view_ends_its_own_views_but_not_equal_ones(put):
    base = put(np.arange(9))
    middle = base[1:]
    inner, twin = middle[1:][1:], base[3:]
    middle.delete()
    assert [x.is_deleted() for x in (base, middle, inner, twin)] == [False, True, True, False]


def test_an_empty_view_of_a_new_axis_takes_a_write(put):
    x = put(np.arange(4))
    x[None][:0][...] = 9
    assert_same(x, np.arange(4))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0), (0, 2, 1)])
@pytest.mark.parametrize("other", [1.0, np.ones((3, 3, 3)), np.ones((3, 3, 3), order="F"), np.ones((3, 1)), np.ones(3)])
def test_elementwise_results_have_numpys_memory_order(put, order, other):
    x = normal(3, 3, 3)
    assert (put(x).transpose(order) + other).strides == (x.transpose(order) + other).strides


@pytest.mark.parametrize("order", ["C", "F", "A", "K", None])
@pytest.mark.parametrize("other", [1.0, np.ones((4, 3))])
def test_a_ufunc_takes_an_order(put, order, other):
    x = normal(3, 4)
    assert sh.add(put(x).T, other, order=order).strides == np.add(x.T, other, order=order).strides


def test_host_data_keeps_fortran_order(put):
    x = np.asfortranarray(normal(4, 3))
    assert put(x).strides == sh.asarray(x).strides == x.strides


def test_flat_as_an_operand_stays_on_the_devices(put):
    x = put(normal(6, 5))
    assert counted(lambda: sh.compute(np.sin(x.flat), np.sort(x.flat), sh.array(x.flat))).bytes_to_driver == 0


def test_an_integer_scalar_repeats_a_sequence(put):
    count = put([1, 3, 2]).max()
    assert ([0] * count, count * (1,), "ab" * count) == ([0, 0, 0], (1, 1, 1), "ababab")
    assert_same(put([1, 3]) * [2], np.array([2, 6]))


def test_scalars_round_to_exact_integers(put):
    x, large = put([-2.5])[0], put([2**62 + 1])[0]
    assert (math.floor(x), math.ceil(x), math.trunc(x), math.floor(large)) == (-3, -2, -2, 2**62 + 1)


def test_a_scalar_formats_as_numpys(put):
    x = normal(3, dtype="f4")
    assert f"{put(x)[0]} {put(x)[1]:.2f} {put(x)}" == f"{x[0]} {x[1]:.2f} {x}"


@pytest.mark.parametrize("reduction", [sh.sum, sh.mean, sh.var, sh.any])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_reduction_of_nothing_stays_on_its_device(put, reduction):
    device = sh.devices()[1]
    assert reduction(sh.zeros((0, 3), device=device), axis=0).device == device


def test_isscalar(put):
    x = put([1, 2])
    assert [sh.isscalar(each) for each in (x[0], x.sum(), 2.5, x, sh.array(1), [1])] == [True] * 3 + [False] * 3


def test_a_record_unpacks(put):
    records = put(np.array([(3, 1.5), (1, 2.5)], "i4,f8"))
    assert [(int(key), float(weight)) for key, weight in records] == [(3, 1.5), (1, 2.5)]


def test_our_functions_stand_for_numpys_on_the_devices(put):
    x = normal(5, 4)
    assert_same(sh.apply_along_axis(sh.median, 0, put(x)), np.median(x, 0))
    assert_same(sh.map_blocks(sh.exp, put(x)), np.exp(x))


def test_comparing_with_none_keeps_the_sharding(put):
    x = put(normal(5, 4))
    assert x.__eq__(None).sharding == x.sharding


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: x.astype("u8") ** -1, OverflowError),
        (lambda x: x**-1, ValueError),
        (lambda x: sh.add(x, 1, order="Z"), ValueError),
        (lambda x: x.__delitem__(0), ValueError),
        (lambda x: sh.packbits(x / 2), TypeError),
        (lambda x: sh.packbits(x, bitorder="middle"), ValueError),
        (lambda x: sh.unpackbits(x), TypeError),
        (lambda x: sh.unpackbits(x.astype("u1"), count=-100), ValueError),
        (lambda x: sh.matmul(x, x, axes=[(0, 1), (0, 1)]), ValueError),
        (lambda x: sh.apply_over_axes(lambda a, axis: a.sum(), x, 0), ValueError),
        (lambda x: sh.r_["0,2", x], ValueError),
        (lambda x: sh.random.default_rng(0).multinomial(3, [0.7, 0.7, 0.1]), ValueError),
        (lambda x: sh.random.default_rng(0).multinomial(-1, [0.5, 0.5]), ValueError),
    ],
)
def test_bad_input(put, call, error):
    with pytest.raises(error):
        call(put(integers(3, 3)))


def test_multinomial_has_the_right_moments():
    use(2)
    trials, p = 20, np.array([0.1, 0.2, 0, 0.3, 0.4])
    counts = np.asarray(sh.random.default_rng(0).multinomial(trials, p, size=4000))
    assert (counts.sum(1) == trials).all()
    np.testing.assert_allclose(counts.mean(0), trials * p, atol=0.15)
    np.testing.assert_allclose(np.cov(counts.T), trials * (np.diag(p) - np.outer(p, p)), atol=0.4)


def test_multinomial_broadcasts(put):
    assert_same(sh.random.default_rng(0).multinomial(put([3, 9]), [[1, 0], [0, 1]]), np.array([[3, 0], [0, 9]]))
