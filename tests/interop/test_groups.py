"""Groups of xarray's objects: xarray's answers by every algorithm, in few stages and one read."""

# ruff: noqa: B023 (each function is called before its loop goes on)

import itertools

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from xarray.groupers import BinGrouper, SeasonGrouper, SeasonResampler, TimeResampler, UniqueGrouper

import sharded as sh
from sharded.ops.ordering import groups as algorithms
from tests.harness import use

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore::RuntimeWarning")
SHARDED = {"chunked_array_type": "sharded"}
DIMS = ("time", "lat", "lon")


def weather():
    rng = np.random.default_rng(0)
    t = rng.normal(3, 2, (40, 4, 5)).astype("f4")
    t[rng.random(t.shape) < 0.15] = t[:8, 0, 0] = np.nan
    time = pd.date_range("2000-01-01", periods=50, freq="5D", unit="ns").delete(range(18, 28))
    coords = {
        "time": time,
        "lat": ("lat", [-30.0, -10, 10, 30], {"units": "degrees"}),
        "height": 2.0,
        "width": ("lon", np.arange(5) * 2),
        "region": (("lon", "lat"), np.where(rng.random((5, 4)) < 0.2, np.nan, rng.integers(4, size=(5, 4)))),
        "kind": ("time", rng.choice(list("abc"), 40)),
    }
    variables = {
        "t": (DIMS, t, {"units": "K"}),
        "n": (("lon", "time", "lat"), rng.integers(-3, 4, (5, 40, 4), "i2")),
        "wet": (DIMS, t > 2),
    }
    return xr.Dataset(variables, coords, {"title": "weather"})


GROUPINGS = {
    "interleaved": lambda d: d.groupby("time.dayofweek"),
    "text": lambda d: d.groupby("kind"),
    "resampled": lambda d: d.resample(time="MS"),
    "resampler": lambda d: d.groupby(time=TimeResampler("70D")),
    "bins": lambda d: d.groupby_bins("lat", [-20, 0, 5, 40]),
    "map": lambda d: d.groupby("region"),
    "no_index": lambda d: d.groupby("lon"),
    "two_along_time": lambda d: d.groupby(["time.quarter", "kind"]),
    "two_apart": lambda d: d.groupby(kind=UniqueGrouper(), lat=BinGrouper([-20, 0, 5, 40])),
    "overlapping": lambda d: d.groupby(time=SeasonGrouper(["DJFM", "MAMJ", "JJAS"])),
    "seasons": lambda d: d.resample(time=SeasonResampler(["DJF", "MAM", "JJA", "SON"])),
}
REDUCTIONS = {
    "count": lambda g: g.count(),
    "sum": lambda g: g.sum(),
    "sum_of_enough": lambda g: g.sum(min_count=4),
    "sum_with_nan": lambda g: g.sum(skipna=False, keep_attrs=False),
    "prod": lambda g: g.prod(),
    "mean": lambda g: g.mean(),
    "mean_of_all": lambda g: g.mean(...),
    "var": lambda g: g.var(ddof=1),
    "std": lambda g: g.std(skipna=False),
    "min": lambda g: g.min(),
    "max": lambda g: g.max(skipna=False),
    "any": lambda g: g.any(),
    "all": lambda g: g.all(),
    "first": lambda g: g.first(),
    "last": lambda g: g.last(),
    "last_with_nan": lambda g: g.last(skipna=False),
    "median": lambda g: g.median(),
    "nanmax": lambda g: g.reduce(np.nanmax),
    "argmax": lambda g: g.reduce(np.argmax),
    "argmin": lambda g: g.reduce(np.argmin),
}


@pytest.fixture(autouse=True)
def _devices():
    use(3, block_bytes=2048)
    with xr.set_options(use_flox=False):
        yield


def on_devices(obj):
    """The coordinates stay in memory."""
    return obj.chunk(**SHARDED).assign_coords(obj.coords)


def variables_of(obj):
    return [obj[name].variable for name in obj] if isinstance(obj, xr.Dataset) else [obj.variable]


def check(job, plain, lazy=None, most_stages=8):
    """The same dimensions, dtypes, coordinates and attributes too. Booleans with gaps are floats, not objects."""
    expected, result = job(plain), job(on_devices(plain) if lazy is None else lazy)
    arrays = [x.data for x in variables_of(result) if isinstance(x.data, sh.Array)]
    assert arrays and all(len(sh.explain(x).stages) <= most_stages for x in arrays[:1])
    result = result.compute()
    for ours, theirs in zip(variables_of(result), variables_of(expected), strict=True):
        if theirs.dtype == object and ours.dtype == float:
            theirs.data = theirs.values.astype(float)
        assert (ours.dims, ours.dtype) == (theirs.dims, theirs.dtype)
        if ours.dtype.kind in "fc":
            np.testing.assert_allclose(ours.values, theirs.values, rtol=2e-5, atol=1e-5)
            ours.data = theirs.values
    xr.testing.assert_identical(result, expected)


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_every_grouping(grouping):
    plain = weather()[["t", "n"]]
    for how, own in [("count", plain.t), ("median", plain.t), ("mean", plain), ("first", plain)]:
        check(lambda d: REDUCTIONS[how](GROUPINGS[grouping](d)), own)


@pytest.fixture(params=["tables", "whole", "stretches", "definition"])
def algorithm(request, monkeypatch):
    """Takes this one wherever it applies."""

    def fast_form(self, limits, *inputs):
        nodes = [algorithms.as_node(x) for x in inputs]
        if request.param == "definition":
            return None
        if request.param == "stretches" and self.stretches is not None:
            axis = nodes[0].shape.index(nodes[0].size)
            return algorithms.wrap(self.by(nodes if self.is_ordered else algorithms._in_order(nodes, axis), along=axis))
        adds = request.param == "tables" and isinstance(self.kernel.statistic, algorithms.GroupMonoid)
        return algorithms.wrap(self.by(nodes, adds))

    sh.shutdown()  # which forgets the plans
    use(3, block_bytes=1024)
    monkeypatch.setattr(algorithms.Grouped, "fast_form", fast_form)
    yield
    sh.shutdown()


def test_every_reduction_by_every_algorithm(algorithm):
    groupings = itertools.cycle(["interleaved", "resampled", "map"])
    for reduce, grouping in zip(REDUCTIONS.values(), groupings):
        check(lambda d: reduce(GROUPINGS[grouping](d)), weather(), most_stages=40)
    for (q, method), grouping in zip([(0.9, "linear"), ([0.1, 0.5], "nearest"), ([0.3], "hazen")], groupings):
        check(lambda d: GROUPINGS[grouping](d).quantile(q, method=method), weather()[["t", "n"]], most_stages=40)


def test_lazy_labels_and_labels_that_differ_along_kept_dimensions(algorithm):
    plain, edges = weather().t, [-9, -8, 1, 3, 9]
    lazy = on_devices(plain)
    for how in ("mean", "count", "max", "first", "median", "var"):
        check(lambda d: REDUCTIONS[how](d.assign_coords(level=d + 0).groupby_bins("level", edges)), plain, None, 40)
    for how in ("sum", "median", "std"):
        each = getattr(lazy.assign_coords(level=lazy + 0).groupby_bins("level", edges), how)(("time", "lon"))
        for row in range(4):
            expected = getattr(plain[:, row].groupby_bins(plain[:, row].rename("level"), edges), how)()
            np.testing.assert_allclose(each.isel(lat=row).values, expected, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"right": False}, {"include_lowest": True}, {"labels": list("cab")}])
def test_lazy_labels_on_the_edges_of_bins(options):
    def job(n):
        return n.assign_coords(level=n + 0).groupby_bins("level", [-2, 0, 1, 3], **options).mean()

    check(job, weather().n)


def test_data_in_memory_by_lazy_labels():
    plain = weather().n
    labels = plain.chunk(**SHARDED).rename("label")
    groups = plain.assign_coords(label=labels.variable).groupby(label=UniqueGrouper([2, 0, 7]))
    np.testing.assert_array_equal(groups.count().values, [(plain == 2).sum(), (plain == 0).sum(), np.nan])
    np.testing.assert_array_equal((groups - groups.max()).values, xr.where(plain.isin([0, 2]), 0, np.nan))


OTHERS = {
    "more_dimensions": lambda d: d.groupby("time.month").std(["lon", "time"]),
    "quantiles": lambda d: d.t.groupby("time.month").quantile([0.2, 0.9], skipna=False),
    "quantile_of_a_map": lambda d: d.t.groupby("region").quantile(0.2),
    "quantile_of_all": lambda d: d.t.resample(time="MS").quantile([0.2], ...),
    "some_groups": lambda d: d.t.resample(time="MS").mean()[1::2, 1:],
    "a_point": lambda d: d.t.groupby("kind").max().isel(lat=1, lon=2),
    "without_the_dimension": lambda d: d.assign(area=d.t[0].drop_vars(["time", "kind"])).resample(time="MS").mean(),
    "complex": lambda d: (d.t * (1 + 2j)).groupby("kind").var(),
    "cumsum": lambda d: d.groupby("time.dayofweek").cumsum(),
    "cumprod": lambda d: d.t.resample(time="MS").cumprod(skipna=False),
    "anomaly": lambda d: d.t.groupby("kind") / d.t.groupby("kind").std(),
    "anomaly_on_a_map": lambda d: (g := d.t.groupby(d.region.fillna(9))) - g.mean(),
    "fillna": lambda d: d.t.groupby("time.month").fillna(d.t.groupby("time.month").mean()),
    "where": lambda d: d.t.groupby("time.month").where(d.t.groupby("time.month").mean() > 3),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_operations(name):
    check(OTHERS[name], weather(), most_stages=12)


def test_departures_on_a_map_with_gaps():
    plain = weather().t
    regions, filled = on_devices(plain).groupby("region"), plain.groupby(plain.region.fillna(9))
    expected = (filled - filled.mean()).where(plain.region.notnull())
    np.testing.assert_allclose((regions - regions.mean()).values, expected, atol=1e-5)


def test_a_scan_over_a_map():
    plain = weather().n.transpose("time", "lon", "lat")
    regions = plain.region.fillna(9)
    result = on_devices(plain).groupby(regions).cumsum().compute()
    xr.testing.assert_identical(result.coords, plain.coords)
    for region in np.unique(regions):
        inside = regions.values == region
        np.testing.assert_array_equal(result.values[:, inside], plain.values[:, inside].cumsum(axis=1))


def test_a_scan_of_groups_that_no_block_holds():
    use(2, block_bytes=128)
    check(OTHERS["cumsum"], weather()[["t"]], most_stages=60)


@pytest.mark.parametrize("along", [None, 1])
def test_a_scan_by_whole_fibers_and_by_stretches(along, monkeypatch):
    def fast_form(self, limits, *inputs):
        return algorithms.wrap(self.by(list(map(algorithms.as_node, inputs)), along=along))

    sh.shutdown()  # which forgets the plans
    use(3, block_bytes=1024)
    monkeypatch.setattr(algorithms.Scanned, "fast_form", fast_form)
    check(lambda n: n.groupby("time.month").cumsum()[:, 1::2], weather().n)
    check(lambda n: n.groupby(n.time.dt.month * 2 + n.time.dt.day % 2).cumprod(), weather().n)


@pytest.mark.parametrize("how", ["min", "max", "mean", "count", "first", "last"])
def test_dates_and_durations(how):
    plain = weather()
    dates = (plain.time + plain.n * np.timedelta64(1, "h")).where(plain.n != 0).transpose(*DIMS)
    for x in (dates, dates - dates.time[0].values):
        job = lambda d: getattr(d.resample(time="MS"), how)()  # noqa: E731
        if how == "mean":
            assert abs(job(on_devices(x)).compute() - job(x)).max(skipna=True) < np.timedelta64(1, "us")
        else:
            check(job, x)


def test_variables_in_memory_and_of_text_stay_there():
    plain = weather().assign(word=("time", np.array(list("ab" * 20), object)))
    lazy = plain.assign(t=on_devices(plain.t))
    for how in ("mean", "first", "count"):
        check(lambda d: REDUCTIONS[how](d.groupby("time.month")), plain, lazy)
    assert isinstance(lazy.groupby("time.month").mean().n.data, np.ndarray)


def test_labels_that_are_a_variable_of_the_dataset():
    plain = weather()[["t", "n"]]
    check(lambda d: d.assign(zone=plain.n[:, 0].variable).groupby("zone").mean(), plain)
    before, result = sh.stats().bytes_to_driver, on_devices(plain).groupby(n=UniqueGrouper([0, 1])).max()
    assert sh.stats().bytes_to_driver == before
    xr.testing.assert_identical(result.compute(), plain.groupby("n").max().sel(n=[0, 1]))


def test_a_choice_among_floxs_algorithms_is_ignored():
    plain = weather().t
    ours, theirs = on_devices(plain).groupby("kind"), plain.groupby("kind")
    xr.testing.assert_allclose(ours.mean(method="cohorts", engine="flox", reindex=False).compute(), theirs.mean())
    own = {"func": np.nanpercentile, "q": 30, "method": "lower"}
    xr.testing.assert_allclose(ours.reduce(**own).compute(), theirs.reduce(**own))


def test_errors_are_xarrays():
    lazy = on_devices(weather().t)
    with pytest.raises(ValueError, match="depth"):
        lazy.groupby("time.month").mean(["time", "depth"])
    with pytest.raises(ValueError, match="range"):
        lazy.groupby("time.month").quantile(2)


def test_a_mean_has_a_derivative():
    plain = weather().t.fillna(0).astype(float)
    slope = sh.grad(lambda x: plain.copy(data=x).groupby("kind").mean().data.sum())(sh.asarray(plain.values))
    sizes = plain.kind.to_series().map(plain.kind.to_series().value_counts()).values
    np.testing.assert_allclose(slope, np.broadcast_to(1 / sizes[:, None, None], plain.shape))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path, values = tmp_path_factory.mktemp("groups") / "t.zarr", np.random.default_rng(0).random((731, 24, 32), "f4")
    xr.DataArray(values, {"time": pd.date_range("2000", periods=731)}, DIMS, name="t").to_zarr(
        path, encoding={"t": {"chunks": (50, 24, 32)}}
    )
    return path


REGIONS = xr.DataArray(np.arange(24 * 32).reshape(24, 32) // 3, dims=DIMS[1:], name="region")
ONE_READ = {
    "mean": lambda x: x.groupby("time.dayofyear").mean(),
    "std": lambda x: x.groupby("time.month").std(),
    "first": lambda x: x.groupby("time.month").first(),
    "median": lambda x: x.groupby("time.month").median(),
    "weekly": lambda x: (x > 0.5).resample(time="W").sum(),
    "monthly_quantile": lambda x: x.resample(time="MS").quantile(0.9),
    "regions": lambda x: x.groupby(REGIONS).mean(),
    "lazy_bins": lambda x: x.assign_coords(level=x * 2).groupby_bins("level", [0, 1, 2]).mean(),
    "cumsum": lambda x: x.groupby("time.month").cumsum(),
}


@pytest.mark.parametrize("name", ONE_READ)
def test_few_stages_and_about_one_read(name, store):
    use(2, split_above="4KiB", memory_limit="8MiB")
    x, before = xr.open_zarr(store, **SHARDED).t, sh.stats().bytes_read
    result = ONE_READ[name](x)
    assert len(sh.explain(result.data).stages) <= 5
    result.persist()
    assert sh.stats().bytes_read - before < 1.3 * x.nbytes


def test_a_function_of_each_group_reads_about_once(store):
    use(2, split_above="4KiB", memory_limit="8MiB")
    x, before = xr.open_zarr(store, **SHARDED).t, sh.stats().bytes_read
    result = x.groupby("time.dayofweek").map(lambda group: group.argmax("time")).compute()
    assert sh.stats().bytes_read - before < 1.3 * x.nbytes
    xr.testing.assert_equal(result, x.compute().groupby("time.dayofweek").map(lambda group: group.argmax("time")))


def test_rows_are_taken_in_the_order_of_their_groups_where_no_table_fits(tmp_path):
    use(2, split_above="4KiB", memory_limit="1MiB")
    plain = xr.DataArray(np.random.default_rng(0).random((120, 64, 64)), {"day": ("time", np.arange(120) % 40)}, DIMS)
    plain.rename("t").to_zarr(tmp_path / "maps.zarr", encoding={"t": {"chunks": (1, 64, 64)}})
    x, before = xr.open_zarr(tmp_path / "maps.zarr", **SHARDED).t.assign_coords(plain.coords), sh.stats()
    np.testing.assert_allclose(x.groupby("day").mean().max(), plain.groupby("day").mean().max())
    assert sh.stats().bytes_read - before.bytes_read < 1.3 * x.nbytes
    assert sh.stats().bytes_spilled == before.bytes_spilled


def test_departures_from_the_groups_means_do_not_spill(store, tmp_path):
    use(2, split_above="4KiB", memory_limit="2MiB")
    months, before = xr.open_zarr(store, **SHARDED).t.groupby("time.month"), sh.stats().bytes_spilled
    (months - months.mean()).to_zarr(tmp_path / "out.zarr", encoding={"t": {"chunks": (50, 24, 32)}})
    assert sh.stats().bytes_spilled == before
