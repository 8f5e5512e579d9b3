"""NetCDF, and the conventions that it shares with HDF5 and Zarr."""

import os
import zlib

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

from sharded.storage import list_arrays, open_array
from tests.storage.reading import assert_reads_as, read, sample

pytestmark = pytest.mark.filterwarnings("ignore::xarray.SerializationWarning", "ignore:Consolidated metadata")

f4, f8 = np.float32, np.float64
PACKINGS = [
    ("i2", {}),
    ("i2", {"scale_factor": f8(0.1), "add_offset": f8(3), "_FillValue": -3}),
    ("i2", {"scale_factor": f4(0.1), "add_offset": f4(3)}),
    ("i4", {"scale_factor": f4(0.1), "add_offset": f4(3)}),
    ("i2", {"scale_factor": f4(0.1), "add_offset": f8(3)}),
    ("i4", {"scale_factor": f4(0.1)}),
    ("i2", {"add_offset": f4(3)}),
    ("f4", {"scale_factor": f8(0.1)}),
    ("i1", {"missing_value": np.int8(2)}),
    ("i4", {"_FillValue": -3, "missing_value": np.array([1, 2], "i4")}),
    ("f4", {"_FillValue": 2}),
    ("f8", {"_FillValue": np.nan}),
    ("i2", {"missing_value": np.nan}),
    ("i1", {"_Unsigned": "true"}),
    ("i1", {"dtype": "bool"}),
    ("i2", {"scale_factor": np.int16(3)}),
    ("i2", {"scale_factor": np.int32(30_000)}),
    ("i2", {"scale_factor": np.int16(3), "add_offset": np.int16(1)}),
    ("i2", {"scale_factor": f4(np.nan)}),
    ("f4", {"scale_factor": f8(0.1), "_FillValue": np.nan}),
    ("f4", {"scale_factor": f8(0.1), "_FillValue": 2}),
    ("f8", {"scale_factor": f4(0.1), "_FillValue": np.nan}),
    ("i1", {"_Unsigned": "true", "_FillValue": -3, "scale_factor": f4(2)}),
]


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize(("dtype", "attributes"), PACKINGS, ids=str)
def test_decoding_is_xarrays(tmp_path, format, dtype, attributes):
    path, raw, attributes = tmp_path / "a.nc", np.arange(-10, 10).astype(dtype), dict(attributes)
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.createDimension("x", 20)
        variable = file.createVariable("u", dtype, "x", fill_value=attributes.pop("_FillValue", None), zlib=True)
        variable[:] = raw
        variable.setncatts(attributes)
    assert_reads_as(open_array(path), xr.load_dataset(path).u.values, boxes=2)
    assert_reads_as(open_array(path, decode=False), raw, boxes=0)


@pytest.mark.parametrize("format", ["NETCDF3_64BIT", "NETCDF4", 2, 3])
@pytest.mark.parametrize(
    "encoding", [{}, {"_FillValue": -9.0}, {"dtype": "i2", "scale_factor": 0.3, "_FillValue": -1}], ids=str
)
def test_what_xarray_writes_needs_no_name(tmp_path, format, encoding):
    values = np.where(sample((4, 5)) > 80, np.nan, sample((4, 5)))
    coordinates = {"x": np.arange(5.0), "area": (("y", "x"), np.ones((4, 5))), "height": 2.0}
    dataset, path = xr.Dataset({"u": (("y", "x"), values)}, coordinates), tmp_path / "data"
    if format in (2, 3):
        dataset.to_zarr(path, zarr_format=format, encoding={"u": encoding})
    else:
        dataset.to_netcdf(path, format=format, encoding={"u": encoding})
    expected = xr.load_dataset(path, engine="zarr" if format in (2, 3) else "netcdf4")
    assert_reads_as(open_array(path), expected.u.values, boxes=3)
    assert_reads_as(open_array(path, "height"), expected.height.values, boxes=0)
    assert {array.name for array in list_arrays(path) if array.is_coordinate} == set(coordinates)


@pytest.mark.parametrize("records", [0, 1, 2])
@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA", "NETCDF4"])
def test_truncation_is_found_at_open(tmp_path, format, records):
    path, array = tmp_path / "a.nc", sample((7, 3), "i2")
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.setncatts({"title": "température", "empty": "", "levels": [1.0, 2.0]})
        file.createDimension("t", None if records else 7)
        file.createDimension("x", 3)
        for name in "uv"[: records or 2]:
            file.createVariable(name, "i2", ("t", "x"))[:] = array
    assert_reads_as(open_array(path, "u"), array, boxes=3)
    os.truncate(path, os.path.getsize(path) - 12)
    with pytest.raises(OSError, match=r"a\.nc.*truncated"):
        open_array(path, "u")


def test_netcdf_groups_and_text(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 3)
        file.createGroup("g").createVariable("u", ">i4", "x", endian="big")[:] = [1, 2, 3]
        file.createVariable("letters", "S1", "x")[:] = np.array(list("abc"), "S1")
        file.createVariable("words", str, "x")
    assert_reads_as(open_array(tmp_path / "a.nc", "g/u"), np.array([1, 2, 3], "i4"), boxes=2)
    assert_reads_as(open_array(tmp_path / "a.nc", "letters"), np.array(list("abc"), "S1"), boxes=2)
    with pytest.raises(ValueError, match=r"'words' in .*variable length"):
        open_array(tmp_path / "a.nc", "words")


def write_variable(path, values, format="NETCDF4", **attributes):
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.createDimension("x", len(values))
        file.createVariable("u", values.dtype, "x")[:] = values
        file["u"].setncatts(attributes)
    return path


@pytest.mark.parametrize("attributes", [{}, {"scale_factor": f8(1)}])
def test_a_missing_value_is_compared_at_the_stored_precision(tmp_path, attributes):
    path = write_variable(tmp_path / "a.nc", f4([1, 1e20, np.inf]), missing_value=[1e20, 1e300], **attributes)
    np.testing.assert_array_equal(read(open_array(path)), [1, np.nan, np.inf])


def test_an_integer_scale_neither_wraps_nor_truncates(tmp_path):
    ten = {"scale_factor": np.int16(10)}
    with pytest.raises(OverflowError, match=r"30000 .*decode=False"):
        read(open_array(write_variable(tmp_path / "a.nc", np.int16([1, 30_000]), **ten)))
    assert read(open_array(write_variable(tmp_path / "b.nc", f4([0.25]), **ten))) == 2.5
    assert read(open_array(write_variable(tmp_path / "c.nc", np.int32([70_000]), **ten))) == 700_000


@pytest.mark.parametrize("scale", [[2.0, 3.0], "0.5"])
def test_a_scale_that_is_not_one_number_is_refused(tmp_path, scale):
    path = write_variable(tmp_path / "a.nc", np.int16([1, 2]), scale_factor=scale)
    with pytest.raises(ValueError, match=r"scale_factor.*decode=False"):
        open_array(path)
    assert_reads_as(open_array(path, decode=False), np.int16([1, 2]))


@pytest.mark.parametrize("format", ["NETCDF3_64BIT", "NETCDF4"])
def test_booleans_and_strings_are_xarrays(tmp_path, format):
    codes = np.array([[b"AMS", b"", b"NY"], [b"a", b"LHR", b"b c"]])
    variables = {"mask": ("x", [True, False]), "codes": (("x", "y"), codes), "one": codes[0, 0, ...]}
    encoding = {"codes": {"zlib": True, "chunksizes": (1, 2, 2)}} if format == "NETCDF4" else {}
    dataset = xr.Dataset(variables | {"cities": ("x", ["Zürich", "Oslo"])})
    dataset.to_netcdf(path := tmp_path / "a.nc", format=format, encoding=encoding | {"cities": {"dtype": "S1"}})
    for name in variables:
        assert_reads_as(open_array(path, name), xr.load_dataset(path)[name].values, boxes=5)
    assert_reads_as(open_array(path, "cities"), np.array(["Zürich", "Oslo"], "U7"), boxes=2)
    assert_reads_as(open_array(path, "codes", decode=False), codes[..., None].view("S1"), boxes=2)


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
def test_one_lost_byte_is_found_though_the_header_has_spare_room(tmp_path, format, records):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w", format=format) as file:
        file.history = "x" * 4000
        file.createDimension("x", None if records else 20)
        file.createVariable("u", "f4", "x")[:] = sample(20)
    with netCDF4.Dataset(path, "a") as file:
        file.delncattr("history")
    end = path.read_bytes().rindex(sample(20).astype(">f4").tobytes()) + 80
    os.truncate(path, end)
    assert_reads_as(open_array(path), sample(20), boxes=0)
    os.truncate(path, end - 1)
    with pytest.raises(OSError, match="truncated"):
        open_array(path)


def test_what_only_netcdf4_knows_is_read_through_it(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("t", None)
        file.createDimension("x", 2)
        file.createVariable("long", "f4", "t", zlib=True, fletcher32=True)[:5] = 1
        file.createVariable("short", "f4", "t", fill_value=-1)[:2] = 1
        file.createVariable("x", "i4", ("t", "x"))[:5] = sample((5, 2))
        file.createVariable("zstd", "f4", "t", compression="zstd" if file.has_zstd_filter() else None)[:5] = 2
    assert [array.name for array in list_arrays(path)] == ["long", "short", "x", "zstd"]
    with netCDF4.Dataset(path) as file:
        expected = {name: np.ma.filled(each[:], -1) for name, each in file.variables.items()}
    for name, values in expected.items():
        assert_reads_as(open_array(path, name, decode=False), values, boxes=3)


@pytest.mark.parametrize("has_odd_dataset", [False, True])
def test_datasets_that_h5py_added(tmp_path, has_odd_dataset):
    added = {dtype: sample(3, dtype) for dtype in ("f2", "c16", "?", "S3")}
    with h5py.File(path := write_variable(tmp_path / "a.nc", sample(3)), "a") as file:
        file.update(added)
        file["c16"].dims[0].attach_scale(file["x"])
        if has_odd_dataset:
            file["nothing"] = h5py.Empty("f4")
    assert {array.name for array in list_arrays(path)} - {"nothing"} == {"u", *added}  # old netCDF4 lists that
    for name, values in (added | {"u": sample(3)}).items():
        assert_reads_as(open_array(path, name), values, boxes=1)


def test_netcdf4_chunks_are_checked(tmp_path):
    xr.Dataset({"u": ("x", sample(100))}).to_netcdf(path := tmp_path / "a.nc", encoding={"u": {"zlib": True}})
    with h5py.File(path, "a") as file:
        file["u"].id.write_direct_chunk((0,), zlib.compress(bytes(8)))
    with pytest.raises(OSError, match="8 bytes instead of 400"):
        read(open_array(path))
