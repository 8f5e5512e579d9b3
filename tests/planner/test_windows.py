"""Reductions of sliding windows share their work, and scans of files read them once."""

import numpy as np
import pytest
import zarr

import sharded as sh
from sharded.kernels import windows as kernels
from tests.harness import use

VALUE = np.random.default_rng(0).normal(size=(90, 5, 19))
GAPPY = np.where(np.random.default_rng(1).random(VALUE.shape) < 0.3, np.nan, VALUE)


def slid(x, window=24, axis=0):
    return np.lib.stride_tricks.sliding_window_view(x, window, axis)


MOVING = {
    "sum": lambda x: slid(x).sum(-1),
    "mean_of_halves": lambda x: slid(x.astype("f2")).mean(-1),
    "nanmean": lambda x: np.nanmean(slid(x), -1),
    "nanmax": lambda x: np.nanmax(slid(x.astype("f4").T, 32, 2), -1),
    "any": lambda x: (slid(x) > 2).any(-1),
    "count_above_a_byte": lambda x: slid(x.ravel() != 0, 300).sum(-1),
    "var": lambda x: slid(np.nan_to_num(x) + 1e6, 17).var(-1, ddof=1),
    "nanstd": lambda x: np.nanstd(slid(x.astype("f4")), -1),
    "var_of_a_vector": lambda x: np.nanvar(slid(x.ravel(), 100), -1),
    "two_axes": lambda x: np.nansum(slid(x, (9, 7), (0, 2)), (-1, -2)),
    "one_of_two_axes": lambda x: np.nansum(slid(x, (24, 2), (0, 2)), -2),
    "with_a_plain_axis": lambda x: np.nansum(slid(x), (1, 3)),
    "rearranged": lambda x: np.nanmin(slid(x)[::-1, :, 1:, ::-1].T, 0),
}
DIRECT = {
    "part_of_each_window": lambda x: np.nansum(slid(x)[..., 1:], -1),
    "apart": lambda x: np.nansum(slid(x)[::24], -1),
    "along_the_axis_that_slides": lambda x: np.nansum(slid(x), (0, 3)),
    "weighted": lambda x: slid(np.nan_to_num(x)) @ np.arange(24.0),
    "about_their_means": lambda x: np.nansum(abs(slid(x) - np.nanmean(slid(x)[..., :9], -1, keepdims=True)), -1),
}


def operations(x):
    return {name for stage in sh.explain(x).stages for name in stage.operations}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [*MOVING, *DIRECT])
def test_reductions_of_windows_are_numpys(name):
    use(3)
    function = (MOVING | DIRECT)[name]
    result, expected = function(sh.asarray(GAPPY)), function(GAPPY)
    assert ("moving" in operations(result)) == (name in MOVING)
    assert "contraction" not in operations(result)
    assert result.dtype == expected.dtype
    np.testing.assert_allclose(result, expected, rtol=max(1e-8, 30 * np.finfo(np.result_type(expected, "f2")).eps))


def test_a_moving_variance_needs_no_compiler(monkeypatch):
    use(3)
    monkeypatch.setattr(kernels, "can_move", lambda monoid: False)
    np.testing.assert_allclose(MOVING["nanstd"](sh.asarray(GAPPY)), MOVING["nanstd"](GAPPY), rtol=1e-5)


@pytest.mark.parametrize("name", ["sum", "var"])
def test_a_huge_value_spoils_only_its_own_windows(name):
    use(3)
    value = VALUE.copy()
    value[40] = 1e30
    np.testing.assert_allclose(MOVING[name](sh.asarray(value)), MOVING[name](value), rtol=1e-7)


def test_a_moving_sum_has_the_same_bits_in_any_blocks():
    use(3)
    expected = np.asarray(MOVING["sum"](sh.asarray(VALUE)))
    use(2, block_bytes=8192)
    result = MOVING["sum"](sh.asarray(VALUE))
    assert "moving" in operations(result)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("length", [3, 5, 6, 23, 25, 26])
@pytest.mark.parametrize("ufunc", [np.add, np.maximum])
def test_an_exact_scan_reads_its_file_once(length, ufunc, tmp_path):
    use(5)
    value = (VALUE[:length] * 100).astype(int)
    zarr.create_array(tmp_path / "x.zarr", data=value, chunks=(1, 5, 19))
    x = sh.device_put(sh.load(tmp_path / "x.zarr"), sh.NamedSharding(sh.make_mesh((5,), ("a",)), sh.P("a")))
    before = sh.stats().bytes_read
    np.testing.assert_array_equal(ufunc.accumulate(x), ufunc.accumulate(value))
    assert sh.stats().bytes_read - before == value.nbytes


@pytest.mark.parametrize("step", [1, -1])
def test_the_chunks_of_a_halo_are_decoded_once(step, tmp_path):
    use(1, block_bytes=1 << 18)
    value = np.random.default_rng(0).random((2000, 1024))
    zarr.create_array(tmp_path / "x.zarr", data=value, chunks=(16, 1024), compressors=None)
    before = sh.stats().bytes_read
    result = slid(sh.load(tmp_path / "x.zarr")[::step], 9).max(-1).sum()
    assert float(result) == pytest.approx(slid(value, 9).max(-1).sum())
    assert sh.stats().bytes_read - before < 1.05 * value.nbytes
