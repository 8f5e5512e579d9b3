"""xarray on sharded arrays stays lazy, and equals xarray on NumPy's."""

import contextlib
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import sharded as sh
from sharded.interop.xarray import handle
from tests.harness import use

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata", "ignore:.*does not have a Zarr V3 specification"
)
SHARDED = {"chunked_array_type": "sharded"}
CHUNKS = (10, 3, 8)


def weather():
    rng = np.random.default_rng(0)
    t, u = rng.normal(size=(2, 40, 6, 8))
    t[rng.random(t.shape) < 0.1] = np.nan
    coords = {"time": pd.date_range("2000-01-01", periods=40, freq="3D", unit="ns"), "lat": np.linspace(-50, 50, 6)}
    dims = ("time", "lat", "lon")
    return xr.Dataset({"t": (dims, t), "u": (dims, u)}, {**coords, "lon": np.arange(8) * 45.0})


def points(*values):
    return xr.DataArray(list(values), dims="point")


def parallelized(function, *args, **options):
    return xr.apply_ufunc(function, *args, dask="parallelized", **options)


def assigned(x, key):
    x = x.copy()
    x[key] = 7.0
    return x


OPERATIONS = {
    "sel": lambda d: d.sel(time=slice("2000-02", "2000-03"), lat=[-50, 10]).isel(lon=2),
    "outer": lambda d: d.isel(time=[3, 1, 30], lon=[7, 0]),
    "points": lambda d: d.sel(lat=points(-48, 11, 33), lon=points(40, 300, 2), method="nearest"),
    "points_apart": lambda d: d.isel(time=points(3, 39), lon=points(1, 0)),
    "assign_points": lambda d: assigned(d.t, {"lat": points(1, 2), "lon": points(5, 0)}),
    "assign_outer": lambda d: assigned(d.t, {"lat": [1, 2], "lon": [5, 0]}),
    "reindex": lambda d: d.reindex(lon=[45.0, 50.0, 0.0]),
    "statistics": lambda d: d.mean("time") + d.std("time") + d.max("time") + d.count("time") + d.median("time"),
    "min_count": lambda d: d.sum("lat", min_count=6),
    "weighted": lambda d: d.weighted(np.cos(np.deg2rad(d.lat))).mean(("lat", "lon")),
    "anomalies": lambda d: d.groupby("time.month") - d.groupby("time.month").mean(),
    "anomalies_from_memory": lambda d: d.t.groupby("time.month") - weather().t.groupby("time.month").mean(),
    "group_spread": lambda d: d.groupby("time.dayofweek").std(ddof=1) + d.groupby("time.dayofweek").min(skipna=False),
    "group_sums": lambda d: d.groupby("time.month").sum() - d.t.groupby("time.month").sum(skipna=False) / 2,
    "group_bins": lambda d: d.t.astype("f4").groupby_bins("lon", [0, 50, 60, 200]).sum(min_count=2),
    "group_all_missing": lambda d: d.t.where(d.lat > 0).groupby_bins("lon", [0, 50, 200]).max(),
    "group_everything": lambda d: d.groupby("time.month").mean(...),
    "group_twice": lambda d: d.t.groupby(["time.month", "lat"]).mean(),
    "group_median": lambda d: d.t.groupby("time.season").median(),
    "resample_gaps": lambda d: d.isel(time=[0, 1, 2, 35]).resample(time="MS").count(),
    "interp": lambda d: d.u.interp(lat=[-3.0, 20.0]),
    "first": lambda d: d.t.groupby("time.month").first(),
    "shuffle": lambda d: d.t.groupby("time.dayofweek").shuffle_to_chunks(),
    "resample": lambda d: d.resample(time="MS").max(),
    "rolling": lambda d: d.rolling(time=5, center=True, min_periods=2).mean(),
    "rolling_std": lambda d: d.u.rolling(time=3, lon=2).std(),
    "coarsen": lambda d: d.coarsen(time=7, lon=2, boundary="pad").mean(),
    "quantile": lambda d: d.quantile([0.1, 0.5], "time"),
    "quantile_of_all": lambda d: d.t.quantile(0.3),
    "idxmax": lambda d: d.u.idxmax("time"),
    "idxmin": lambda d: d.t.idxmin("lon"),
    "differentiate": lambda d: d.differentiate("lat") + d.differentiate("time", datetime_unit="D"),
    "integrate": lambda d: d.u.integrate("lat"),
    "polyfit_with_gaps": lambda d: d.polyfit("lat", 1, skipna=True, cov=True),
    "polyfit_of_one_series": lambda d: d.t[:, 0, 0].polyfit("time", 1, skipna=True),
    "shifts": lambda d: d.shift(time=2) + d.roll(lon=3) + d.cumsum("time") + d.diff("time"),
    "parallelized": lambda d: parallelized(np.sort, d.u, input_core_dims=[["time"]], output_core_dims=[["time"]]),
    "vectorized": lambda d: parallelized(np.dot, d.u, d.lon, input_core_dims=[["lon"]] * 2, vectorize=True),
    "allowed": lambda d: xr.apply_ufunc(np.mean, d.u, input_core_dims=[["time"]], kwargs={"axis": -1}, dask="allowed"),
    "where": lambda d: xr.where(d.u > 0, d.t.fillna(0), d.u.where(d.lat > 0).clip(-1, 1)),
    "concat": lambda d: xr.concat([d.isel(time=slice(5)), d.isel(time=slice(30, None))], "time"),
    "stack": lambda d: d.stack(cell=("lat", "lon")).transpose("cell", "time"),
    "dot": lambda d: xr.dot(d.u, d.u, dim="time"),
    "corr": lambda d: xr.corr(d.t, d.u, "time"),
    "full_like": lambda d: xr.full_like(d, 3),
    "rechunk": lambda d: d.chunk({"time": -1}).unify_chunks() if d.chunks else d,
}


@pytest.fixture(autouse=True)
def _devices():
    use(3, block_bytes=2048)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weather")
    weather().to_zarr(folder / "zarr", encoding={name: {"chunks": CHUNKS} for name in "tu"})
    weather().to_netcdf(folder / "netcdf4", encoding={name: {"chunksizes": CHUNKS, "zlib": True} for name in "tu"})
    weather().to_netcdf(folder / "scipy", engine="scipy")
    return folder


def opened(files, engine="zarr", **options):
    return xr.open_dataset(files / engine, engine=engine, **{"chunks": {}, **SHARDED, **options})


@contextlib.contextmanager
def counting():
    before, counts = sh.stats(), {}
    yield counts
    counts.update(
        {name: getattr(sh.stats(), name) - getattr(before, name) for name in ("bytes_read", "bytes_to_driver")}
    )


def arrays_of(obj):
    return [each.data for each in (obj.values() if isinstance(obj, xr.Dataset) else [obj])]


def assert_sharded(obj):
    assert {type(x) for x in arrays_of(obj)} == {sh.Array}


def check_operation(name, lazy):
    with counting() as counts:
        result = OPERATIONS[name](lazy)
        assert "sharded.Array" in repr(result)
        assert "sharded.Array" in result._repr_html_()
    assert counts == {"bytes_read": 0, "bytes_to_driver": 0}
    assert_sharded(result)
    with xr.set_options(use_flox=False):  # where it is installed, it counts a group of NaNs as NaN
        loaded, expected = result.compute(), OPERATIONS[name](weather())
    assert [(type(x), x.dtype) for x in arrays_of(loaded)] == [(np.ndarray, x.dtype) for x in arrays_of(expected)]
    xr.testing.assert_allclose(loaded, expected)


@pytest.mark.parametrize("name", OPERATIONS)
def test_is_lazy_and_equals_numpy(name, files):
    check_operation(name, opened(files))


def test_arrays_in_memory_and_plain_sharded_arrays():
    check_operation("anomalies", weather().chunk(**SHARDED))
    check_operation("points", weather().map(lambda x: x.copy(data=sh.asarray(x.values))))


@pytest.mark.parametrize("engine", ["zarr", "netcdf4", "scipy"])
@pytest.mark.parametrize("chunks", [{}, "auto", {"time": 7}, None])
def test_one_pass_reads_the_variable_once(engine, chunks, files):
    with opened(files, engine, chunks=chunks) as data, counting() as counts:
        mean = data.chunk(**SHARDED).u.mean("time").compute()
    xr.testing.assert_allclose(mean, weather().u.mean("time"))
    assert counts == {"bytes_read": weather().u.nbytes, "bytes_to_driver": mean.nbytes}


@pytest.mark.parametrize("engine", ["zarr", "netcdf4"])
def test_a_selection_reads_only_its_chunk(engine, files):
    use(1)
    with opened(files, engine) as data, counting() as counts:
        assert data.u[12, 1, 2].compute() == weather().u[12, 1, 2]
    assert counts["bytes_read"] == 8 * np.prod(CHUNKS)


def test_interleaved_groups_share_one_pass(files):
    use(2)
    with counting() as counts:
        opened(files).t.groupby("time.dayofweek").mean().compute()
    assert counts["bytes_read"] == weather().t.nbytes


@pytest.mark.parametrize("name", ["t", "u"])
def test_polyfit_stays_on_the_devices_with_and_without_nans(name, files):
    with counting() as counts:
        fitted = opened(files)[name].polyfit("time", 2)
    assert counts["bytes_to_driver"] < 64
    assert_sharded(fitted)
    xr.testing.assert_allclose(fitted.compute(), weather()[name].polyfit("time", 2))


def test_indexing_before_chunking(files):
    key = {"time": slice(3, None, 2), "lat": 4}
    lazy = opened(files, chunks=None).isel(key).chunk(**SHARDED)
    xr.testing.assert_equal(lazy.compute(), weather().isel(key))


def test_persist_keeps_the_result_on_the_devices(files):
    kept = (opened(files) * 2).persist()
    assert_sharded(kept)
    with counting() as counts:
        xr.testing.assert_equal(kept.load(), weather() * 2)
    assert counts["bytes_read"] == 0


def test_loading_respects_the_gather_limit_and_netcdf_streams_under_it(files, tmp_path):
    use(2, gather_limit=4000)
    with pytest.raises(MemoryError, match="to_zarr"):
        opened(files).load()
    with counting() as counts:
        (opened(files) + 1).to_netcdf(tmp_path / "out.nc", unlimited_dims=["time"])
    assert counts["bytes_read"] == 2 * weather().u.nbytes
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "out.nc"), weather() + 1)


@pytest.mark.parametrize("engine", ["zarr", "netcdf4", "scipy"])
def test_encoded_variables_survive_a_round_trip(engine, tmp_path):
    data = weather().assign(
        seen=lambda d: d.time.broadcast_like(d.lat),
        code=("lat", np.array([b"a", b"bc"] * 3)),
        label=("lat", np.array(["x", "yz"] * 3, object)),
        wet=lambda d: d.u > 0,
        total=lambda d: d.u.sum(),
    )
    data.t.encoding = {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -999}
    data.seen.encoding = {"units": "days since 2000-01-01", "dtype": "int32"}

    def write(obj, path):
        return obj.to_zarr(path) if engine == "zarr" else obj.to_netcdf(path, engine=engine)

    write(data, tmp_path / engine)
    with opened(tmp_path, engine) as lazy:
        assert_sharded(lazy[["t", "seen", "code", "wet"]])
        write(lazy, tmp_path / "copy")
    xr.testing.assert_identical(*(xr.load_dataset(tmp_path / name, engine=engine) for name in ("copy", engine)))


@pytest.mark.parametrize("encoding", [{}, {"chunks": (5, 3, 4), "shards": (10, 6, 8)}])
def test_the_devices_write_all_variables_in_one_pass(encoding, files, tmp_path):
    def derive(d):
        return xr.Dataset({"double": d.u * 2, "square": d.u**2})

    with counting() as counts:
        derive(opened(files)).to_zarr(tmp_path, encoding={"double": encoding, "square": encoding})
    assert counts == {"bytes_read": weather().u.nbytes, "bytes_to_driver": 0}
    xr.testing.assert_equal(xr.load_dataset(tmp_path, engine="zarr"), derive(weather()))


def test_a_large_variable_gets_several_zarr_chunks(tmp_path):
    xr.Dataset({"x": (("a", "b"), sh.zeros((1 << 14, 1 << 14)))}).to_zarr(tmp_path, compute=False)
    assert 8 * np.prod(zarr.open_array(tmp_path / "x").chunks) <= 64 << 20


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_chunks_get_a_checksum_unless_the_encoding_names_compressors(tmp_path, zarr_format):
    data = xr.Dataset({"x": ("a", sh.arange(9.0)), "y": ("a", sh.arange(9.0))})
    data.to_zarr(tmp_path, zarr_format=zarr_format, encoding={"y": {"compressors": None}})
    assert zarr.open_array(tmp_path / "x").compressors[0].checksum
    assert not zarr.open_array(tmp_path / "y").compressors


def test_append_and_regions_that_start_inside_a_chunk(files, tmp_path):
    lazy, expected = opened(files), weather()
    lazy.isel(time=slice(13)).to_zarr(tmp_path)
    lazy.isel(time=slice(13, None)).to_zarr(tmp_path, append_dim="time")
    region = {"time": slice(7, 34), "lat": slice(1, 5)}
    (-lazy[["u"]]).isel(region).drop_vars("lon").to_zarr(tmp_path, region=region, mode="a")
    expected.u[region] *= -1
    xr.testing.assert_equal(xr.load_dataset(tmp_path, engine="zarr"), expected)


def test_a_variable_is_added_to_the_store_that_it_comes_from(tmp_path):
    weather().to_zarr(tmp_path)
    xr.open_zarr(tmp_path, **SHARDED).assign(v=lambda d: d.u + 1).to_zarr(tmp_path, mode="a")
    xr.testing.assert_equal(xr.load_dataset(tmp_path, engine="zarr"), weather().assign(v=lambda d: d.u + 1))


def test_a_delayed_write_waits(files, tmp_path):
    with counting() as counts:
        delayed = opened(files).to_zarr(tmp_path, compute=False)
    assert counts["bytes_read"] == 0
    delayed.compute()
    xr.testing.assert_equal(xr.load_dataset(tmp_path, engine="zarr"), weather())


def check_a_rewritten_file_is_refused(folder):
    weather().to_netcdf(folder / "netcdf4")
    with opened(folder, "netcdf4") as lazy:
        xr.testing.assert_allclose(lazy.u.sum().compute(), weather().u.sum())
    (weather() + 1).to_netcdf(folder / "netcdf4")  # which fails if a device still has it open
    with pytest.raises(OSError, match=r"netcdf4.*changed"):
        lazy.t.load()


def test_a_rewritten_file_is_refused(tmp_path):
    check_a_rewritten_file_is_refused(tmp_path)


def run_python(program, *args):
    result = subprocess.run([sys.executable, "-c", program, *map(str, args)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_dask_stays_the_default_and_discovery_starts_nothing():
    run_python("""
import sys, threading
import sharded as sh
assert "xarray" not in sys.modules
import xarray as xr
chunk = xr.Dataset.chunk
assert type(xr.DataArray([1, 2]).chunk().data).__module__.startswith("dask")
assert xr.Dataset.chunk is chunk and threading.active_count() == 1
assert sh.runtime.session._runtime is None and not {"ray", "sharded.kernels.compiled.llvm"} & set(sys.modules)
assert isinstance(xr.DataArray(sh.arange(3)).chunk().data, sh.Array)
assert type(xr.DataArray([1, 2]).chunk().data).__module__.startswith("dask")
""")


def test_without_dask_it_is_used_only_on_request(files):
    program = """
import sys
from importlib.machinery import PathFinder
find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *args: None if name in ("dask", "distributed") else find_spec(name, *args)
import pytest, xarray as xr
plain = xr.open_zarr(sys.argv[1])
assert plain.u.chunks is None
with pytest.raises(ImportError, match="dask"):
    plain.chunk()
lazy = xr.open_zarr(sys.argv[1], chunked_array_type="sharded")
median = lazy.t.quantile(0.5, "time")
assert type(median.data).__module__ == "sharded.array"
xr.testing.assert_allclose(median.compute(), plain.t.quantile(0.5, "time"))
"""
    run_python(program, files / "zarr")


def test_without_the_entry_point_arrays_still_load():
    run_python("""
import numpy as np, xarray as xr, sharded as sh
xr.namedarray.parallelcompat.entry_points = lambda group: []
x = xr.DataArray(sh.arange(4.0))
assert x.chunks == ((4,),)
assert type(x.sum().compute().data) is np.ndarray and x.sum().to_numpy() == 6
assert len(xr.namedarray.parallelcompat.list_chunkmanagers()) == 1
""")


def test_a_program_that_uses_only_dask_imports_nothing_of_the_package():
    run_python("""
import sys, numpy as np, xarray as xr
from xarray.namedarray import parallelcompat
del xr.backends.BackendArray
assert xr.DataArray(np.ones(4)).chunk(2).sum().compute() == 4
assert "sharded" not in sys.modules
assert isinstance(parallelcompat.list_chunkmanagers()["sharded"], parallelcompat.ChunkManagerEntrypoint)
""")


@pytest.mark.parametrize("name", ["xarray.core.formatting_html.short_data_repr", "xarray.backends.BackendArray"])
def test_a_missing_internal_is_named_and_xarray_is_left_alone(name):
    program = """
import sys, numpy as np, pytest, xarray as xr, xarray.core.formatting_html, sharded as sh
owner, _, name = sys.argv[1].rpartition(".")
delattr(sys.modules[owner], name)
chunk, x = xr.Dataset.chunk, sh.ones(3)
assert hasattr(x, "__array_function__") and np.sum(x) == 3
for use in [lambda: xr.DataArray(x), lambda: xr.DataArray([1]).chunk(chunked_array_type="sharded")] * 2:
    with pytest.raises(ImportError, match=f"xarray {xr.__version__} .*lacks {sys.argv[1]}.*install"):
        use()
assert xr.Dataset.chunk is chunk and xr.DataArray(np.ones(4)).chunk(2).sum().compute() == 4
"""
    run_python(program, name)


def test_an_old_xarray_that_has_every_name_gets_a_warning():
    run_python("""
import pytest, xarray as xr, sharded as sh
xr.__version__ = "2026.4.0"
with pytest.warns(UserWarning, match="xarray 2026.4.0 is older"):
    assert xr.DataArray(sh.ones(3)).sum().compute() == 3
""")


def test_the_remedy_is_the_range_that_the_extra_allows():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert repr(*project["optional-dependencies"]["xarray"]) in handle._REMEDY


def test_flox_is_never_offered_a_sharded_array():
    lazy = weather().chunk(**SHARDED)
    for module in xr.core.groupby, xr.core._aggregations:
        assert module.contains_only_chunked_or_numpy(weather()) and not module.contains_only_chunked_or_numpy(lazy)


def test_the_climatology_example(tmp_path, monkeypatch, capsys):
    use(2)
    monkeypatch.setattr(sys, "argv", ["climatology.py", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/climatology.py"), run_name="__main__")
    assert "trend: 0.20 K a year" in capsys.readouterr().out
    source, result = (
        xr.load_dataset(tmp_path / f"{name}.zarr", consolidated=False) for name in ("temperature", "anomaly")
    )
    months = source.temperature.groupby("time.month")
    np.testing.assert_allclose(result.anomaly, months - months.mean(), atol=1e-4)


def test_on_ray(files, tmp_path):
    use(2, "ray")
    try:
        for engine in ("zarr", "netcdf4", "scipy"):
            with opened(files, engine) as lazy:
                check_operation("anomalies", lazy)
        check_operation("parallelized", opened(files))
        for store in (tmp_path / "out.zarr", zarr.storage.MemoryStore()):
            opened(files).to_zarr(store)
            xr.testing.assert_equal(xr.open_zarr(store, **SHARDED).compute(), weather())
        check_a_rewritten_file_is_refused(tmp_path)
    finally:
        sh.shutdown()
