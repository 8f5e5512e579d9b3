import numpy as np
import pytest

import sharded as sh
from tests.harness import assert_same, counted, integers, normal, use

DTYPES = ["?", "i1", "u8", "f2", "f4", "c8", "m8[s]", "M8[D]"]
NAMES = "sum prod mean var min ptp argmax any count_nonzero nansum nanmean nanmax nanargmin cumsum".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def devices():
    use(3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_dtypes_and_refusals_are_numpys(name):
    for dtype in DTYPES:
        x = integers(5, 2, high=3).astype(dtype)
        try:
            expected = getattr(np, name)(x, axis=0)
        except TypeError:
            with pytest.raises(TypeError):
                getattr(sh, name)(sh.asarray(x), axis=0)
        else:
            assert_same(getattr(sh, name)(sh.asarray(x), axis=0), expected)


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda x: x[:0].max(axis=0)),
        (ValueError, lambda x: x[:0].argmin()),
        (ValueError, lambda x: sh.min(x, where=x > 0)),
        (ValueError, lambda x: sh.sum(x, (0, 0))),
        (ValueError, lambda x: sh.sum(x, where=np.ones(5, bool))),
        (ValueError, lambda x: sh.var(x, ddof=1, correction=1)),
        (ValueError, lambda x: sh.sum(x, 0, out=sh.zeros(2))),
        (np.exceptions.AxisError, lambda x: sh.mean(x, 2)),
        (TypeError, lambda x: sh.argmax(x, (0, 1))),
        (TypeError, lambda x: sh.nanmean(x, dtype=int)),
        (ValueError, lambda x: sh.cumulative_sum(x)),
        (ValueError, lambda x: sh.diff(x, -1)),
        (ValueError, lambda x: sh.gradient(x[:2], edge_order=2)),
    ],
)
def test_bad_arguments_are_refused_at_the_call(error, call):
    with pytest.raises(error):
        call(sh.asarray(normal(7, 3)))


def test_a_fiber_of_only_nan_has_no_nanargmax():
    x = sh.asarray([[1.0, np.nan], [2.0, np.nan]])
    with pytest.raises(ValueError, match="All-NaN"):
        np.asarray(sh.nanargmax(x, 0))
    assert_same(sh.nanargmax(x, 1), [0, 0])


def test_reducing_a_selection_moves_only_partial_results():
    host = np.sort(normal(30000))
    x = sh.asarray(host)
    chosen = x[x > 1]
    results = chosen.mean(), chosen.var(), chosen.min()
    assert counted(lambda: sh.compute(*results)).bytes_moved < 1000
    assert_same(results, (host[host > 1].mean(), host[host > 1].var(), host[host > 1].min()))


def test_float32_sums_stay_accurate_down_columns():
    x = sh.full((1 << 18, 2), 0.1, "f4")
    assert_same(x.mean(axis=0), np.full(2, 0.1, "f4"))


@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_reduce_ops_take_lists_of_axes(dtype):
    host = normal(5, 3, 4, dtype=dtype)
    x, ops, fibers = sh.asarray(host), sh.reduce_ops, host.transpose(1, 0, 2).reshape(3, -1)
    assert_same(ops.sum(x), host.sum())
    assert_same(ops.std(x, [0], unbiased=False, keepdims=True), host.std(0, keepdims=True))
    for function, expected in [
        (ops.reduce_add, fibers.sum(1)),
        (ops.mean, fibers.mean(1)),
        (ops.variance, fibers.var(1, ddof=1)),
        (ops.reduce_min, fibers.min(1)),
        (ops.reduce_max, fibers.max(1)),
        (ops.reduce_argmin, fibers.argmin(1)),
        (ops.reduce_argmax, fibers.argmax(1)),
    ]:
        assert_same(function(x, [0, 2]), expected)


def test_whole_array_comparisons_give_python_bools():
    x = sh.asarray([1.0, np.nan, 3.0])
    assert sh.array_equal(x, x) is False
    assert sh.array_equal(x, x, equal_nan=True) is True
    assert sh.array_equal(x[:1], x[0]) is False
    assert sh.allclose(x, x + 1e-9, equal_nan=True) is True
    assert sh.array_equiv(x[::2], [[1, 3], [1, 3]]) is True
    assert sh.array_equiv(x, [1, 3]) is False
    assert (sh.isrealobj(x), sh.iscomplexobj(x + 0j)) == (True, True)
