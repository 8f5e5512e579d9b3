import shutil
import tracemalloc

import h5py
import netCDF4
import numpy as np
import pytest
import zarr

import sharded as sh
from tests.harness import assert_same, use


def opened(folder, library, array, chunks):
    if library == "zarr":
        zarr.create_array(folder / "a", data=array, chunks=chunks)
        return zarr.open_array(folder / "a", mode="r")
    with netCDF4.Dataset(folder / "a", "w") as file:
        dimensions = [file.createDimension(f"d{axis}", length) for axis, length in enumerate(array.shape)]
        file.createVariable("u", array.dtype, dimensions, chunksizes=chunks)[...] = array
    return (h5py.File if library == "h5py" else netCDF4.Dataset)(folder / "a", "r")["u"]


@pytest.mark.parametrize("library", ["h5py", "zarr", "netCDF4"])
def test_a_copy_outlives_its_file(tmp_path, monkeypatch, library):
    use(2)
    monkeypatch.setattr("sharded.storage.on_disk.PART_BYTES", 100)
    array = np.arange(70.0).reshape(10, 7)
    source = opened(tmp_path, library, array, (4, 2))
    copy, narrow = sh.asarray(source), sh.asarray(source, "i2")
    shutil.rmtree(tmp_path)
    assert_same(copy, array)
    assert_same(narrow, array.astype("i2"))
    assert copy.sharding == sh.asarray(array).sharding


def test_a_copy_can_be_placed_traced_and_explained(tmp_path, monkeypatch):
    use(2)
    monkeypatch.setattr("sharded.storage.on_disk.PART_BYTES", 100)
    array = np.arange(70.0).reshape(10, 7)
    source = opened(tmp_path, "h5py", array, (4, 2))
    placed = sh.asarray(source, device=sh.devices()[1])
    assert placed.device == sh.devices()[1]
    assert_same(placed, array)
    assert_same(sh.grad(lambda w: (w * source).sum())(sh.ones(7)), array.sum(0))
    with sh.dry_run():
        assert sh.explain(sh.asarray(source).sum()).stages


def test_the_driver_holds_a_part_at_a_time(tmp_path, stopped):
    array = np.ones((64, 1 << 17))
    source = opened(tmp_path, "h5py", array, (1, 1 << 16))
    with sh.init(2, backend="local"):
        tracemalloc.start()
        total = float(sh.asarray(source).sum())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert total == array.size and peak < array.nbytes / 4


def test_an_array_beyond_the_memory_is_read_lazily_or_refused(tmp_path):
    use(2)
    huge = zarr.create_array(tmp_path / "a", shape=(10**7, 10**7), chunks=(100, 100), dtype="f8", fill_value=3)
    assert sh.asarray(huge)[5, :2].tolist() == [3, 3]
    with h5py.File(tmp_path / "b", "w") as file, pytest.raises(MemoryError, match=r"sh\.load"):
        sh.asarray(file.create_dataset("u", (10**7, 10**7), "f8", chunks=(100, 100)))
