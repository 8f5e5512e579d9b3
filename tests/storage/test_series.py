"""Many files as one source, and opened by the likeness of their metadata."""

import os
import pickle

import h5py
import numpy as np
import pytest
import xarray as xr

import sharded as sh
from sharded import storage
from sharded.storage import opening
from tests.harness import assert_same, counted, normal, use

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    use(3, block_bytes=256)


def write(path, format, value, **attributes):
    if format == "npy":
        with open(path, "wb") as file:
            np.save(file, value)
    elif format.startswith("hdf5"):
        with h5py.File(path, "w") as file:
            file.create_dataset("u", data=value, chunks=(2, 3) if "chunks" in format else None).attrs.update(attributes)
    else:
        dataset = xr.Dataset({"u": (("t", "x"), value, attributes)})
        dataset.to_zarr(path, zarr_format=int(format)) if format in "23" else dataset.to_netcdf(path, format=format)
    return path


FORMATS = ["hdf5", "hdf5 in chunks", "NETCDF3_64BIT", "NETCDF4", "2", "3"]


@pytest.mark.parametrize("format", ["npy", *FORMATS])
def test_files_with_the_same_metadata_are_parsed_once(format, monkeypatch):
    values = normal(4, 4, 6)
    paths = [write(str(number), format, value) for number, value in enumerate(values)]
    opened, original = [], opening._open
    monkeypatch.setattr(opening, "_open", lambda *given: opened.append(None) or original(*given))
    for name in {None, None if format == "npy" else "u"}:
        singly = [storage.open_array(path, name) for path in paths]
        opened.clear()
        assert storage.open_arrays(paths, name) == singly and len(opened) == 1
    assert_same(sh.load(paths), np.concatenate(values))


@pytest.mark.parametrize("format", FORMATS)
def test_each_file_keeps_its_own_scale(format):
    scales = [2.0, 2.0, 3.0, 2.0]
    paths = [write(str(i), format, np.ones((2, 3), "i2"), scale_factor=scale) for i, scale in enumerate(scales)]
    assert_same(sh.load(paths)[::2, 0], np.array(scales))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_unlike_files_are_joined(axis):
    lengths, values = [3, 0, 5, 2, 2, 7, 4, 3], []
    formats = ["npy"] * 5 + ["hdf5 in chunks"] * 2 + ["hdf5"]
    for number, (length, format) in enumerate(zip(lengths, formats)):
        value = normal(*((6, length) if axis else (length, 6)), seed=number)
        values.append(np.asfortranarray(value) if number in (3, 4) else value.astype("f4" if number == 7 else "f8"))
        write(str(number), format, values[-1])
    x, expected = sh.load("?", axis=axis), np.concatenate(values, axis)
    assert_same(
        [x, x[::-3, 1::4], x[[5, 0, 2]], x.sum(axis)],
        [expected, expected[::-3, 1::4], expected[[5, 0, 2]], expected.sum(axis)],
    )
    assert_same(pickle.loads(pickle.dumps(x)), expected)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("format", ["npy", "hdf5 in chunks"])
def test_a_stack_of_files_is_one_source(format, axis):
    values = normal(5, 4, 6)
    files = [sh.load(write(str(number), format, value)) for number, value in enumerate(values)]
    x = sh.stack(files, axis)
    assert "read 0 and 4 more" in sh.explain(x).stages[0].operations
    assert_same([x[1:, ::2], x], [np.stack(values, axis)[1:, ::2], np.stack(values, axis)])
    assert_same(sh.stack([file[:3] for file in files], axis), np.stack(values[:, :3], axis))


def test_only_the_files_of_a_slice_are_read_and_checked():
    paths = [write(f"day{number}", "npy", normal(4, 6)) for number in range(9)]
    x = sh.load(paths)
    write("day7", "npy", normal(5, 6))
    assert counted(x[:8].block_until_ready).bytes_read == 8 * 6 * 8
    with pytest.raises(OSError, match="day7 has changed"):
        x.sum().block_until_ready()


def test_a_list_can_be_saved_over_one_of_its_files():
    values = normal(3, 4, 6)
    x = sh.load([write(f"{number}.npy", "npy", value) for number, value in enumerate(values)])
    sh.save("2.npy", x)
    assert_same(x, np.concatenate(values))


def test_no_file_stays_open():
    paths = [write(str(number), "hdf5", normal(2, 3)) for number in range(20)]
    before = len(os.listdir("/dev/fd"))
    total = sh.load(paths).sum().block_until_ready()
    assert total.size and len(os.listdir("/dev/fd")) <= before
