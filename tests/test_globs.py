"""Several files as one array."""

import io

import h5py
import numpy as np
import pytest
import xarray as xr

import sharded as sh
from sharded.storage.globs import matches
from tests.harness import assert_same, use

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    use(2)


@pytest.mark.parametrize(
    "names",
    [
        "day1 day2 day10",
        "day-1 day-2 day-10",
        "t0.05 t0.1 t0.15 t0.2 t1 t1.5 t10",
        "t0.25 t0.5 t0.75 t1.0",
        "t_9.75 t_10.5",
        "t0.10 t0.25 t1.00",
        "p-08 p-09 p-0a p-0b p-0e p-10 p-1e",
        "p-0e0 p-0ff p-1e9 p-200",
        "lat_-10 lat_-2.5 lat_-2.25 lat_0 lat_5",
        "z=-3 z=-2 z=-1",
        "-2 -1 0 1",
        "t-10 t-1 t0 t+2 t10",
        "lr1e-05 lr5e-05 lr0.0001 lr0.01 lr2.5e+03",
        "re_5e3 re_1e4 re_2e10",
        "s1e2 s1e10 s2e1",
        "v1.2 v1.11 v2.0",
        "model1.9 model1.10 model1.11",
        "app-1.2.9 app-1.2.10 app-1.10.0",
        "v1.9_t0.05 v1.9_t0.1 v1.10_t0.05",
        "2020-1-2 2020-1-10 2020-10-1 2021-1-1",
        "2020.1 2020.2 2020.10 2020.11",
        "2020-01-31T23:00 2020-02-01T00:00",
        "a1b10 a10b1",
        "9_june 10_may",
        "a a1 a2 a10 ab b",
        "run2/p-09 run2/p-0a run10/p-00",
    ],
)
def test_order(tmp_path, names):
    files = [f"{name}.npy" for name in names.split()]
    for file in files:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    assert matches("**/*.npy") == files


@pytest.mark.parametrize("start", ["file://", "file://localhost", "file:"])
def test_a_glob_of_scalars_in_a_file_url(tmp_path, start):
    for step in (1, 2, 10):
        np.save(f"loss {step}.npy", step)
    assert_same(sh.load(f"{start}{tmp_path}/loss%20*.npy"), np.array([1, 2, 10]))
    assert_same(sh.load(["loss 10.npy", "loss ?.npy"]), np.array([10, 1, 2]))
    np.save("loss 11.npy", [11])
    with pytest.raises(ValueError, match=r"loss 11\.npy, of shape \(1,\)"):
        sh.load("loss*")


def test_a_file_object_is_refused():
    for given in (io.BytesIO(b"\x93NUMPY\0"), [io.BytesIO()], 3):
        with pytest.raises(TypeError, match="expected a path"):
            sh.load(given)


def write(path, format, name="u", dims=("t", "x"), **attributes):
    if format == "hdf5":
        with h5py.File(path, "w") as file:
            file[name] = np.ones((2, 2))
            file[name].attrs.update(attributes)
            file[name].dims[0].label, file[name].dims[1].label = dims
        return
    dataset = xr.Dataset({name: (dims, np.ones((2, 2)), attributes)})
    dataset.to_zarr(path, zarr_format=format) if format in (2, 3) else dataset.to_netcdf(path, format=format)


FORMATS = ["NETCDF3_64BIT", "NETCDF4", "hdf5", 2, 3]
DAYS = "days since 2020-01-01"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({}, {"name": "rain"}, "variable 'rain'"),
        ({}, {"dims": ("x", "t")}, "dimensions"),
        ({}, {"dims": ("t", "y")}, "dimensions"),
        ({"units": "K"}, {"units": "degC"}, "units 'degC'"),
        ({"units": DAYS}, {"units": "days since 2021-01-01"}, "units"),
        ({"units": DAYS}, {"units": f"{DAYS} 00:00:00 +02:00"}, "units"),
        ({"units": DAYS}, {"units": DAYS, "calendar": "noleap"}, "calendar 'noleap'"),
    ],
)
def test_different_things_are_not_joined(format, first, second, cause):
    for path, options in (("0", {}), ("1", first), ("2", second)):
        write(path, format, **options)
    with pytest.raises(ValueError, match=f"cannot join .*2, with the {cause}"):
        sh.load("?")


def test_formats_and_spellings_may_differ():
    spellings = [
        {"units": DAYS},
        {"units": "day since 2020-1-1T00:00:00Z", "calendar": "Gregorian"},
        {"units": f"{DAYS} 00:00:00.0", "calendar": "proleptic_gregorian"},
    ]
    for number, (format, attributes) in enumerate(zip(FORMATS, spellings)):
        write(str(number), format, **attributes)
    np.save("more.npy", np.ones((1, 2)))
    assert_same(sh.load("*"), np.ones((7, 2)))


def test_dimensions_that_a_save_made_up_agree_with_any():
    array = np.ones((1, 2))
    sh.save("0", array, name="u")
    sh.save("1", array, name="u", dims=("t", "x"))
    assert_same(sh.load("?"), np.ones((2, 2)))


def test_bounds_have_the_units_of_their_coordinate():
    for year in (2020, 2021):
        time = ("t", [0], {"units": f"days since {year}-01-01", "bounds": "edges"})
        xr.Dataset({"edges": (("t", "side"), [[0, 1]])}, {"t": time}).to_netcdf(f"{year}.nc")
    with pytest.raises(ValueError, match="units"):
        sh.load("*.nc", "edges")
