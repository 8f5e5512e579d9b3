import numpy as np
import pytest

import sharded as sh
from tests.harness import assert_same, counted, integers, normal, use


@pytest.fixture(autouse=True, params=[16, 1 << 16], ids=["scattered", "merged"])
def devices(request):
    use(3, block_bytes=request.param)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("span", [None, (-0.3, 0.9)])
def test_values_on_and_beside_the_edges_fall_as_in_numpy(dtype, span):
    edges = np.histogram_bin_edges(normal(9, dtype=dtype), 7, span)
    host = np.concatenate([edges, np.nextafter(edges[1:], -np.inf), np.nextafter(edges[:-1], np.inf)])
    assert_same(sh.histogram(sh.asarray(host), 7, span), np.histogram(host, 7, span))


def test_nan_and_outliers_are_left_out():
    host = np.array([np.nan, -np.inf, 0, 0.5, 1, 7, np.inf])
    for bins in (2, [0, 0.1, 1], [-np.inf, 0, np.inf]):
        assert_same(sh.histogram(sh.asarray(host), bins, (0, 1)), np.histogram(host, bins, (0, 1)))


@pytest.mark.parametrize("estimator", ["auto", "doane", "fd", "rice", "scott", "sqrt", "sturges"])
def test_estimators_choose_numpys_edges(estimator):
    for host, span in [(normal(40), (-1, 1.5)), (integers(40, high=4), None)]:
        assert_same(sh.histogram_bin_edges(host, estimator, span), np.histogram_bin_edges(host, estimator, span))


@pytest.mark.parametrize(
    ("name", "ufunc", "empty"),
    [("sum", np.add, 0), ("prod", np.multiply, 1), ("min", np.minimum, np.inf), ("max", np.maximum, -np.inf)],
)
def test_segments_drop_ids_out_of_range(name, ufunc, empty):
    data, ids = normal(9, 2), np.array([0, 3, -1, 3, 0, 9, 1, 3, 4])
    expected = np.array([ufunc.reduce(data[ids == group], initial=empty) for group in range(4)])
    assert_same(getattr(sh, f"segment_{name}")(sh.asarray(data), sh.asarray(ids), 4), expected)


def test_segment_mean_finds_the_number_of_segments():
    assert_same(sh.segment_mean([1, 2, 4, 8], [2, 0, 2, 0]), np.array([5, np.nan, 2.5]))
    assert_same(sh.segment_sum([1, 2, 4], [-1, 0, 5], 2, mode="clip"), np.array([3, 4]))


def test_bincount_with_a_length_runs_nothing():
    x = sh.asarray([-1, 1, 1, 9])
    assert counted(lambda: sh.bincount(x, length=3)).driver_calls == 0
    assert_same(sh.bincount(x, length=3), np.array([1, 2, 0]))


def test_segment_sums_have_a_gradient():
    ids, scale = integers(9, high=3), normal(3)
    assert_same(sh.grad(lambda x: (sh.segment_sum(x, ids, 3) * scale).sum())(sh.ones(9)), scale[ids])


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda: sh.bincount([1, -1])),
        (TypeError, lambda: sh.bincount(sh.ones(3))),
        (ValueError, lambda: sh.bincount([1, 2], [1.0])),
        (ValueError, lambda: sh.histogram([1, np.nan])),
        (ValueError, lambda: sh.histogram([1, 2], [3, 1])),
        (ValueError, lambda: sh.histogram([1, 2], "stone")),
        (ValueError, lambda: sh.histogram2d([1, 2], [1, 2, 3])),
        (ValueError, lambda: sh.segment_sum([1, 2], [0])),
        (ZeroDivisionError, lambda: float(sh.average([1, 2], weights=[1, -1]))),
        (TypeError, lambda: sh.cov([1, 2], fweights=[0.5, 1])),
    ],
)
def test_bad_input_is_refused(error, call):
    with pytest.raises(error):
        call()


def test_durations_as_weights(put):
    a, weights = np.arange(7.0), np.arange(7).astype("m8[s]")
    assert_same(sh.histogram(put(a), 3, weights=put(weights)), np.histogram(a, 3, weights=weights))
