"""`xarray.map_blocks` calls its function on the devices, once for each declared chunk."""

import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

import sharded as sh
from tests.harness import use

REQUESTS = [{"time": 25, "lon": 3}, {"time": (9, 31, 20), "lat": (1, 5)}, {}]


@pytest.fixture(autouse=True)
def _devices():
    use(2, memory_limit="16MiB", block_bytes="8KiB")


def data():
    t, u = np.random.default_rng(0).normal(size=(2, 60, 6, 8))
    coords = {"time": xr.date_range("2000", periods=60), "lat": np.arange(6.0), "height": 2.0}
    coords |= {"area": (("lat", "lon"), u[1]), "band": ("lat", np.array(list("abcdef"), object))}
    variables = {"t": (("time", "lat", "lon"), t, {"units": "K"}), "u": (("lon", "time"), u[:, 0].T)}
    return xr.Dataset(variables, coords, {"title": "trial"})


def centred(block):
    assert isinstance(block.t.data if isinstance(block, xr.Dataset) else block.data, np.ndarray)
    return block - block.mean()


def in_place(block):
    block[0] = 0
    return block


CALLS = {
    "array": lambda d: d.t.map_blocks(centred),
    "dataset": lambda d: xr.map_blocks(centred, d),
    "template": lambda d: d.t.map_blocks(in_place, template=d.t),
    "labels": lambda d: d.t.map_blocks(lambda b: b * b.time.dt.day * b.lat),
    "to_array": lambda d: d.map_blocks(lambda b: (b.t * b.u).rename("flux")),
    "to_dataset": lambda d: d.t.map_blocks(lambda b: xr.Dataset({"low": b < b.mean(), "high": b.T})),
    "new_dimension": lambda d: d.t.map_blocks(lambda b: b.expand_dims(level=[1, 2]).cumsum("level")),
    "dropped": lambda d: d.t.chunk(lat=-1).map_blocks(lambda b: b.sum("lat")),
    "arguments": lambda d: d.t.map_blocks(lambda a, b, c, *, k: a * c + k - b.mean(), [d.u, 3], {"k": 2}),
    "shorter": lambda d: d.u.chunk(time=20).map_blocks(lambda b: b[:, ::5], template=d.u.chunk(time=20)[:, ::5]),
}


@pytest.mark.parametrize("name", CALLS)
def test_equals_dask(name):
    for request in REQUESTS:
        before = sh.stats().bytes_to_driver
        ours, theirs = (CALLS[name](data().chunk(request, chunked_array_type=kind)) for kind in ("sharded", "dask"))
        assert sh.stats().bytes_to_driver == before
        assert dict(ours.chunksizes) == dict(theirs.chunksizes)
        ours, theirs = ours.compute(), theirs.compute(scheduler="sync")
        xr.testing.assert_allclose(ours, theirs)
        assert (ours.attrs, getattr(ours, "name", None)) == (theirs.attrs, getattr(theirs, "name", None))


def lazy(**request):
    return data().chunk(request, chunked_array_type="sharded")


def test_each_chunk_is_one_call_for_all_variables(tmp_path):
    def logged(block):
        with open(tmp_path / "log", "a") as file:
            print(block.time.size, block.lon.size, file=file)
        return block

    given = lazy(time=25, lon=5).drop_vars("band")
    given.map_blocks(logged, template=given).to_zarr(tmp_path / "out", consolidated=False)
    assert sorted(np.loadtxt(tmp_path / "log").tolist()) == [[10, 3], [10, 5], [25, 3], [25, 3], [25, 5], [25, 5]]


def test_a_function_that_fails_on_empty_blocks_needs_no_template():
    def monthly(block):
        return block.groupby("time.month").mean()

    xr.testing.assert_allclose(lazy(lon=3).t.map_blocks(monthly).compute(), monthly(data().t))


@pytest.mark.parametrize(
    "function", [lambda b: b.sortby("lat", ascending=False), lambda b: b.rename(lat="y"), lambda b: b[:, 1:]]
)
def test_a_function_may_change_the_labels_of_a_dimension_that_is_one_chunk(function):
    xr.testing.assert_identical(lazy(time=20).t.map_blocks(function).compute(), function(data().t))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: x.map_blocks(lambda b: b.mean("time")), "nothing along .'time'"),
        (lambda x: x.map_blocks(lambda b: b.resample(time="MS").mean()), "pass a template"),
        (lambda x: x.map_blocks(lambda b, other: b + other, kwargs={"other": x}), "other"),
    ],
)
def test_a_function_that_cannot_go_by_chunks_gets_the_whole_object(call, reason):
    with pytest.warns(UserWarning, match=reason):
        xr.testing.assert_allclose(call(lazy(time=20).t).compute(), call(data().t))


def test_one_chunk_that_is_too_large_is_handed_over_lazily():
    use(2, memory_limit="16MiB")
    x = xr.DataArray(sh.ones((1 << 11, 1 << 11)))
    with pytest.warns(UserWarning, match="called here"):
        assert x.map_blocks(lambda b: b + 1).mean().compute() == 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.map_blocks(lambda b: b.values, template=x), TypeError, "must return"),
        (lambda x: x.map_blocks(lambda b: b[1:]), ValueError, "template"),
        (lambda x: x.map_blocks(lambda b: b[:, :, 1:], template=x), ValueError, "shape"),
        (lambda x: x.map_blocks(lambda b: b.drop_vars("area"), template=x), ValueError, "lacks .'area'"),
        (lambda x: x.map_blocks(abs, template=x.chunk(time=10)), ValueError, "3 chunks and the template 6"),
        (lambda x: x.map_blocks(np.add, [x[1:]]), ValueError, "align"),
        (lambda x: x.map_blocks(abs, template=x.astype(int)), TypeError, "float64, where int64"),
        (lambda x: x.map_blocks(lambda b: b.astype(object)), TypeError, "objects"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(lazy(time=20).t).compute()


def test_the_function_may_have_been_imported_before_the_first_sharded_array():
    program = """
import sharded as sh
from xarray import DataArray, map_blocks
sh.init(devices=1, backend="local")
assert map_blocks(lambda b: b - b.min(), DataArray(sh.arange(4)).chunk(2)).values.tolist() == [0, 1, 0, 1]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
