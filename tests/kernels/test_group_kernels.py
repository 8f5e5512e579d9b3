"""The kernels for groups, compiled and not, against NumPy on one group at a time."""

import numpy as np
import pytest

from sharded.kernels import points
from sharded.kernels.groups.blocks import GroupKernel, GroupScan, Quantiles
from sharded.kernels.groups.monoids import Spread, Total
from sharded.kernels.ordering.networks import sorted_columns
from sharded.kernels.ordering.quantiles import QuantileRule

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
RNG = np.random.default_rng(0)
FLOAT, COUNTER = np.dtype(float), np.dtype("i4")
CODES = RNG.integers(-1, 4, 50)


def block(width, dtype):
    x = (RNG.normal(size=(50, width)) * 20 + 40).astype(dtype) if dtype != "?" else RNG.random((50, width)) < 0.5
    if x.dtype.kind == "f":
        x[RNG.random(x.shape) < 0.05] = np.nan
    return x


def check(statistic, x, reference):
    expected = np.stack([reference(x[np.equal(CODES, group)].astype(float), axis=0) for group in range(4)])
    for axis, own, codes in [(0, x, CODES[:, None]), (1, x.T.copy(), CODES[None])]:
        result = GroupKernel(statistic, (axis,), x.itemsize)(np.arange(4), codes, own)
        np.testing.assert_allclose(result.reshape(expected.shape), expected, rtol=1e-6)


@pytest.mark.parametrize("compiled_from", [0, 1 << 30], ids=["compiled", "numpy"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "?"])
def test_sums_and_spreads(compiled_from, dtype, monkeypatch):
    monkeypatch.setattr(points, "COMPILED_FROM", compiled_from)
    for x in (block(width, dtype) for width in (1, 8, 21)):
        check(Total(np.add, FLOAT, COUNTER, FLOAT, False), x, np.sum)
        check(Total(np.add, FLOAT, COUNTER, FLOAT, True, is_mean=True), x, np.nanmean)
        check(Spread(x.dtype, FLOAT, 0, False, True), x, np.std)
        check(Spread(x.dtype, FLOAT, 0, True, False), x, np.nanvar)


def test_a_spread_far_from_zero_keeps_its_digits(monkeypatch):
    monkeypatch.setattr(points, "COMPILED_FROM", 0)
    check(Spread(FLOAT, FLOAT, 0, True, False), block(9, "f8") + 1e9, np.nanvar)


@pytest.mark.parametrize("skips_nan", [False, True])
def test_medians_of_many_short_fibers(skips_nan):
    rule = QuantileRule("median", skips_nan, False, FLOAT)
    check(Quantiles(rule, (0.5,)), block(8000, "f4"), np.nanmedian if skips_nan else np.median)


def test_a_network_sorts_every_length():
    for length in range(1, 50):
        x = block(200, "f4")[:length]
        np.testing.assert_array_equal(sorted_columns(x.copy()), np.sort(x, axis=0))


def test_a_scan_of_wide_rows():
    x, codes = block(3000, "i8"), abs(CODES)
    result = GroupScan(np.add, (0,), 8)(np.arange(50), codes[:, None], x)
    for group in range(4):
        np.testing.assert_array_equal(result[codes == group], x[codes == group].cumsum(axis=0))
