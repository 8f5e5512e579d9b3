import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import sharded as sh
from tests.harness import assert_same, counted, integers, normal, use

MODES = [
    *((mode, {}) for mode in ("constant", "edge", "linear_ramp", "maximum", "mean", "median", "wrap")),
    *itertools.product(("reflect", "symmetric"), ({}, {"reflect_type": "odd"})),
]


@pytest.mark.parametrize(("mode", "options"), MODES, ids=str)
def test_pad_of_integers_by_any_width(mode, options):
    use(2)
    for length, width in itertools.product((1, 2, 5), ((0, 1), (4, 5), (17, 9))):
        x = integers(length, dtype="i2")
        assert_same(sh.pad(x, width, mode, **options), np.pad(x, width, mode, **options))


def test_splits_are_views(put):
    x = put(np.zeros(6))
    sh.split(x, 3)[1][:] = 1
    assert_same(x, np.array([0.0, 0, 1, 1, 0, 0]))


@pytest.mark.parametrize(("total", "expected"), [(2, [5, 7]), (4, [5, 7, 7, 8]), (6, [5, 7, 7, 8, 8, 8])])
def test_total_repeat_length_needs_no_count(put, total, expected):
    x, counts = put([5, 6, 7, 8]), put([1, 0, 2, 1])
    assert counted(lambda: sh.repeat(x, counts, total_repeat_length=total)).driver_calls == 0
    assert_same(sh.repeat(x, counts, total_repeat_length=total), np.array(expected))


NEIGHBOURLY = {
    "roll": lambda x: sh.roll(x, 3),
    "pad": lambda x: sh.pad(x, 5, "wrap"),
    "insert": lambda x: sh.insert(x, 7, 0.0),
    "windows": lambda x: sh.sliding_window_view(x, 200).mean(axis=-1),
    "convolve": lambda x: sh.convolve(x, np.ones(50), "same"),
    "map_overlap": lambda x: sh.map_overlap(np.negative, x, depth=9, boundary="periodic"),
}


@pytest.mark.parametrize("function", NEIGHBOURLY.values(), ids=NEIGHBOURLY)
def test_only_edges_move(function):
    use(3)
    x = sh.asarray(normal(60_000))
    assert counted(lambda: function(x).block_until_ready()).bytes_moved < x.nbytes / 50


def test_windows_are_never_stored():
    use(2, memory_limit="4MiB")
    x = normal(20_000)
    windows = sh.sliding_window_view(sh.asarray(x), 300)
    results = [windows.mean(axis=-1), windows.max(), (windows - windows[:, :1]).sum(axis=0)]
    assert counted(lambda: sh.compute(*results)).bytes_spilled == 0
    expected = sliding_window_view(x, 300)
    assert_same(results, [expected.mean(axis=-1), expected.max(), (expected - expected[:, :1]).sum(axis=0)])


def test_windows_see_writes_and_refuse_them(put):
    x = put(np.zeros(5))
    windows = sh.sliding_window_view(x, 2)
    x[1] = 1
    assert_same(windows[:2], np.array([[0.0, 1], [1, 0]]))
    with pytest.raises(ValueError, match="read-only"):
        windows[0] = 2


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("lengths", [(1, 1), (5, 2), (3, 8), (400, 150), (210, 200)], ids=str)
def test_convolution_with_kernels_of_any_length(mode, lengths):
    use(2, block_bytes=2048)
    a, v = (integers(length, dtype="i4", seed=length) for length in lengths)
    assert_same(sh.convolve(a, v, mode), np.convolve(a, v, mode))
    assert_same(sh.correlate(a, v, mode), np.correlate(a, v, mode))


def test_a_nan_weight_spoils_only_the_sums_that_it_is_in(put):
    weights = [1, np.nan, 2]
    assert_same(sh.convolve(put(normal(8)), weights), np.convolve(normal(8), weights))


REFUSED = [
    lambda xp, x: xp.hstack([]), lambda xp, x: xp.vstack([x, x.T]), lambda xp, x: xp.block([x, [x]]),
    lambda xp, x: xp.block((x, x)), lambda xp, x: xp.split(x, 2), lambda xp, x: xp.array_split(x, 0),
    lambda xp, x: xp.dsplit(x, 1), lambda xp, x: xp.repeat(x, -1), lambda xp, x: xp.repeat(x, [1, 2], 0),
    lambda xp, x: xp.repeat(x, x[0], 1), lambda xp, x: xp.tile(x, -1), lambda xp, x: xp.roll(x, 1, 2),
    lambda xp, x: xp.delete(x, 3, 0), lambda xp, x: xp.delete(x, [True], 0), lambda xp, x: xp.delete(x, [0.5]),
    lambda xp, x: xp.insert(x, 4, 0, 0), lambda xp, x: xp.insert(x, [[1]], 0), lambda xp, x: xp.pad(x, -1),
    lambda xp, x: xp.pad(x, 1.5), lambda xp, x: xp.pad(x, 1, "mirror"), lambda xp, x: xp.pad(x[:0], 1, "edge"),
    lambda xp, x: xp.pad(x, 1, "edge", end_values=1), lambda xp, x: xp.pad(x, 1, "maximum", stat_length=0),
    lambda xp, x: xp.convolve(x, [1]), lambda xp, x: xp.convolve([], [1]), lambda xp, x: xp.correlate([1], [1], "all"),
]  # fmt: skip


@pytest.mark.parametrize("call", REFUSED)
def test_refuses_what_numpy_refuses(put, call):
    with pytest.raises((ValueError, TypeError, IndexError)) as expected:
        call(np, normal(3, 2))
    with pytest.raises(expected.type):
        call(sh, put(normal(3, 2)))
