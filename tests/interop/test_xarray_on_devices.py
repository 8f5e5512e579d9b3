"""What xarray would do on the driver is done on the devices, or else it says so."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import sharded as sh
from tests.harness import use


def weather():
    rng = np.random.default_rng(0)
    value = np.where(rng.random((60, 6, 8)) < 0.3, np.nan, rng.normal(285, 5, (60, 6, 8))).astype("f4")
    value[10:50, 1] = value[:, 0, 0] = np.nan
    coords = {"time": pd.date_range("2000-01-20", periods=60), "lat": np.arange(6.0), "lon": np.arange(8.0)}
    return xr.DataArray(value, coords, name="t", attrs={"units": "K"})


@pytest.fixture(autouse=True)
def _devices():
    use(4, block_bytes=2048, gather_limit=4096)


@pytest.fixture
def lazy():
    return weather().chunk(chunked_array_type="sharded")


def dates(x):
    return x.time.where(x > 285)


LAZY = {
    "ffill": lambda x: x.ffill("time"),
    "bfill": lambda x: x.to_dataset().bfill("time").t,
    "ffill_of_rows": lambda x: x.ffill("lon"),
    "ffill_a_little": lambda x: x.ffill("time", limit=2),
    "bfill_far": lambda x: x.bfill("time", limit=30),
    "interpolate_na": lambda x: x.interpolate_na("time", limit=3, max_gap="6D"),
    "cumulative_mean": lambda x: x.cumulative("time", min_periods=3).mean(),
    "cumulative_max": lambda x: x.cumulative(["time", "lat"]).max(),
    "cumulative_var": lambda x: x.astype(float).cumulative("time", min_periods=2).var(ddof=1),
    "cumulative_var_of_infinities": lambda x: x.where(x < 290, np.inf).where(x > 0).cumulative("lon").var(),
    "cumulative_std_of_bytes": lambda x: (x.fillna(0) - 200).clip(0).astype("u1").cumulative("time").std(),
    "season": lambda x: dates(x).dt.season,
    "floor": lambda x: dates(x).dt.floor("2D"),
    "seconds": lambda x: (dates(x) - x.time[0]).dt.total_seconds(),
    "lazy_indexer": lambda x: x.isel(time=x.fillna(0).argmax("time")),
    "argmax_of_two": lambda x: x.fillna(0).argmax(["lat", "lon"])["lon"],
}
RUN_ON_DEVICES = {
    "month_with_gaps": lambda x: dates(x).dt.month,
    "month": lambda x: dates(x).fillna(x.time).dt.month,
    "week": lambda x: dates(x).dt.isocalendar().week,
    "mean_date": lambda x: dates(x).mean("time"),
    "merge": lambda x: xr.merge([x.where(x > 285), x.where(x < 286)], compat="no_conflicts").t,
}


def check(function, lazy):
    result, expected = function(lazy), function(weather())
    assert isinstance(result.data, sh.Array)
    assert (result.dtype, result.name) == (expected.dtype, expected.name)
    xr.testing.assert_allclose(sh.device_get(result), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [*LAZY, *RUN_ON_DEVICES])
def test_it_stays_on_the_devices(name, lazy):
    if name in LAZY:
        with sh.dry_run():
            LAZY[name](lazy)
    check((LAZY | RUN_ON_DEVICES)[name], lazy)


def test_filling_needs_no_bottleneck(lazy):
    with xr.set_options(use_bottleneck=False, use_numbagg=False):
        filled = lazy.ffill("time")
    xr.testing.assert_identical(sh.device_get(filled), weather().ffill("time"))


def test_long_series_are_filled_and_summed_in_one_pass():
    use(2)
    x = xr.DataArray(sh.where(sh.arange(2**20) % 1000, np.nan, sh.arange(2.0**20)), dims="t")
    assert float(x.ffill("t")[2**19]) == 524000
    assert float(x.ffill("t", limit=9).count()) == 10490
    assert "scan" in {name for stage in sh.explain(x.cumulative("t").sum()).stages for name in stage.operations}


def test_idxmax_on_a_model_calendar_fetches_only_its_result(lazy):
    result, expected = (x.convert_calendar("noleap").idxmax("time") for x in (lazy, weather()))
    xr.testing.assert_equal(result, expected)


def test_a_merge_still_finds_conflicts(lazy):
    with pytest.raises(xr.MergeError):
        xr.merge([lazy, lazy + 1], compat="no_conflicts")


def test_what_must_gather_says_so(lazy, recwarn):
    with pytest.raises(MemoryError, match=r"xarray's strftime needs .* on the driver"):
        dates(lazy).dt.strftime("%Y")
    use(2)
    large = xr.DataArray(sh.arange(2**18), dims="t")
    large.compute(), large.values, large.to_series(), np.asarray(large)
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="xarray's sortby needs") as caught:
        large.sortby(large)
    assert caught[0].filename == __file__


def test_our_functions_see_inside(lazy, tmp_path):
    before = sh.stats().bytes_to_driver
    assert sh.asarray(lazy) is lazy.data
    assert sh.asarray([lazy, lazy.variable]).shape == (2, *lazy.shape)
    sh.save(tmp_path / "t.zarr", lazy + 1)
    assert sh.stats().bytes_to_driver == before
    np.testing.assert_array_equal(sh.device_get(sh.load(tmp_path / "t.zarr")), weather() + 1)


@pytest.mark.parametrize(
    "wrap", [lambda x: x, xr.DataArray.to_dataset, lambda x: xr.DataTree.from_dict({"a/b": x.to_dataset()})]
)
def test_runs_and_fetches_see_inside(wrap, lazy):
    obj, expected = (wrap((x + 1).assign_coords(top=x.max("time"))) for x in (lazy, weather()))
    assert sh.explain(obj).stages
    assert sh.compute(obj)[0] is obj
    assert not sh.explain(obj).stages
    fetched = sh.device_get({"x": obj})["x"]
    xr.testing.assert_identical(fetched, expected)
    assert ("sharded.Array" in repr(obj), "sharded.Array" in repr(fetched)) == (True, False)


def test_aligning_a_stretch_takes_a_slice(lazy):
    check(lambda x: x.diff("time") + x, lazy)
    assert all("gather" not in stage.operations for stage in sh.explain(lazy.diff("time") + lazy).stages)
    part = lazy.isel(lat=[1, 2])
    part[...] = 0
    xr.testing.assert_identical(sh.device_get(lazy), weather())
    with pytest.raises(IndexError):
        lazy.variable[:, [5, 6]]


def test_a_weighted_window_over_years_never_stores_its_windows():
    use(2, memory_limit="64MiB")
    x = xr.DataArray(sh.random.default_rng(0).random((2000, 3, 366), dtype="f4"), dims=("cell", "year", "day"))
    windows = x.pad(day=30, mode="wrap").rolling(day=61, center=True).construct("window")
    plan = sh.explain(windows.weighted(xr.DataArray(np.bartlett(61), dims="window")).mean(("window", "year")))
    assert plan.spill_bytes_per_device < 4 * x.nbytes
    assert all("contraction" not in stage.operations for stage in plan.stages)


def test_a_dask_frame_is_made_lazily(lazy):
    pytest.importorskip("dask.dataframe")
    with sh.dry_run():
        frame = lazy.chunk(time=20).to_dask_dataframe()
    pd.testing.assert_frame_equal(frame.compute(), weather().to_dask_dataframe().compute())
