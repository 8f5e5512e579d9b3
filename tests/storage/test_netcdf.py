"""NetCDF, HDF5, and the conventions that they share with Zarr."""

import os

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


@pytest.mark.parametrize("dtype", ["?", ">i2", "f2", ">f8", "c16", "S3", ">i4,f8"])
def test_hdf5_dtypes_links_and_user_blocks(tmp_path, dtype):
    array = sample((6, 5), dtype)
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=1024) as file:
        file["g/u"], file["scalar"], file["link"] = array, array[0, 0, ...], h5py.SoftLink("/g/u")
    assert [stored.name for stored in list_arrays(tmp_path / "a.h5")] == ["g/u", "scalar"]
    for name, expected in (("g/u", array), ("link", array), ("scalar", array[0, 0, ...])):
        assert_reads_as(open_array(tmp_path / "a.h5", name), expected, boxes=3)


def test_a_corrupt_hdf5_chunk_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("u", data=sample((8, 8)), chunks=(4, 4), compression="gzip")
        dataset.id.write_direct_chunk((4, 0), b"not gzip")
    with pytest.raises(OSError, match=r"chunk \(1, 0\) of 'u' in .*a\.h5 is corrupt"):
        read(open_array(tmp_path / "a.h5"))
