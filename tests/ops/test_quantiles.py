import numpy as np
import pytest

import sharded as sh
from tests.harness import assert_same, counted, integers, normal, use, without_overheads

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

METHODS = [
    *["inverted_cdf", "averaged_inverted_cdf", "closest_observation", "interpolated_inverted_cdf", "hazen", "weibull"],
    *["linear", "median_unbiased", "normal_unbiased", "lower", "higher", "midpoint", "nearest"],
]
EIGHTHS = np.append(np.arange(9) / 8, [0.01, 0.3, 0.99])


@pytest.fixture(params=[6, 2], ids=["on_one_device", "across_devices"])
def columns(request):
    """Splits rows over three devices. Six columns are then each sorted on one device, and two across all."""
    use(3, block_bytes=64)
    return lambda x: (x[:, : request.param], sh.asarray(x[:, : request.param]))


def assert_identical(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_numpys_bits(columns, method):
    a, x = columns(np.where((integers(12, 6) < 6) & (np.arange(6) % 2 == 1), np.nan, normal(12, 6)))
    for name in ("quantile", "nanquantile"):
        expected = getattr(np, name)(a, EIGHTHS, 0, method=method)
        assert_identical(getattr(sh, name)(x, EIGHTHS, 0, method=method), expected)


@pytest.mark.parametrize("length", [200, 201])
def test_one_quantile_of_longer_fibers(length):
    use(2)
    a = normal(3, length, 4)
    a[0, 5, 0] = np.nan
    x = sh.asarray(a)
    assert_identical(sh.median(x, 1), np.median(a, 1))
    assert_identical(sh.nanmedian(x, (0, 1)), np.nanmedian(a, (0, 1)))
    for method in METHODS:
        for q in (0.0, 0.37, 0.5, 1.0):
            assert_identical(sh.quantile(x, q, 1, method=method), np.quantile(a, q, 1, method=method))


@pytest.mark.parametrize("dtype", ["i1", "u8", "f2", "f4", "m8[s]"])
def test_dtypes(columns, dtype):
    a, x = columns(integers(40, 6, high=100).astype(dtype))
    assert_identical(sh.median(x, 0), np.median(a, 0))
    for q in (30.0, 100, [30.0], np.float32(30)):
        assert_same(sh.percentile(x, q, 0), np.percentile(a, q, 0))
    assert_identical(sh.quantile(x, [0, 1], 0), np.quantile(a, [0, 1], 0))


def test_text_has_quantiles_that_need_no_arithmetic(put):
    words = np.array(["fig", "ash", "elm", "oak", "yew"])
    assert_identical(sh.quantile(put(words), 0.3, method="lower"), np.quantile(words, 0.3, method="lower"))


@pytest.mark.parametrize("rows", [9, 10])
def test_infinite_and_huge_values(columns, rows):
    a, x = columns(np.array([-np.inf, 1.7e308, 1.7e308, np.inf])[integers(rows, 6, high=4)])
    assert_identical(sh.median(x, 0), np.median(a, 0))
    assert_identical(sh.quantile(x, EIGHTHS, 0), np.quantile(a, EIGHTHS, 0))


def test_weights_skip_nan(put):
    a, weights = np.where(integers(9, 3) < 5, np.nan, normal(9, 3)), integers(9, 3, high=4, seed=1)
    for name in ("quantile", "nanquantile"):
        options = {"axis": 0, "method": "inverted_cdf", "weights": weights}
        assert_identical(getattr(sh, name)(put(a), EIGHTHS, **options), getattr(np, name)(a, EIGHTHS, **options))


def test_out_keepdims_and_scalars(put):
    a, out = normal(5, 4), put(np.zeros((2, 1, 4)))
    assert sh.quantile(put(a), put([0.2, 0.9]), 0, out, keepdims=True) is out
    assert_same(out, np.quantile(a, [0.2, 0.9], 0, keepdims=True))
    assert_same(sh.median(put(3)), np.median(3))
    assert_same(sh.quantile(put(a), [], 0), np.quantile(a, [], 0))


def test_short_fibers_store_no_sorted_copy(stopped, monkeypatch):
    without_overheads(monkeypatch)
    use(2, block_bytes=1 << 16)
    x = sh.device_put(normal(50, 40_000), sh.NamedSharding(sh.make_mesh((2,), ("d",)), sh.P(None, "d")))
    x.block_until_ready()
    growth = counted(lambda: sh.median(x, 0).block_until_ready())
    assert growth.bytes_moved == growth.bytes_to_driver == 0
    assert growth.peak_bytes_per_device < x.nbytes / 8


def test_a_fiber_longer_than_memory(stopped):
    use(2, memory_limit="1MiB")
    a = normal(400_000)
    result = sh.median(sh.asarray(a))
    assert counted(lambda: float(result)).bytes_to_driver <= 8
    assert_identical(result, np.median(a))
    assert sh.stats().peak_bytes_per_device <= 1 << 20


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda xp, a: xp.quantile(a, 1.5)),
        (ValueError, lambda xp, a: xp.nanpercentile(a, -1)),
        (ValueError, lambda xp, a: xp.quantile(a, 0.5, method="median")),
        (TypeError, lambda xp, a: xp.quantile(a * 1j, 0.5)),
        (np.exceptions.AxisError, lambda xp, a: xp.median(a, 2)),
        (ValueError, lambda xp, a: xp.quantile(a, 0.5, weights=abs(a))),
        (ValueError, lambda xp, a: xp.quantile(a, 0.5, method="inverted_cdf", weights=a)),
        (TypeError, lambda xp, a: xp.quantile(a, 0.5, method="inverted_cdf", weights=[1, 1, 1])),
    ],
)
def test_errors_are_numpys(put, error, call):
    for xp, a in ((np, normal(4, 3)), (sh, put(normal(4, 3)))):
        with pytest.raises(error):
            call(xp, a)
