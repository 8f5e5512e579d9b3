"""What every format promises."""

import os
import pickle
import shutil
import socket
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import h5py
import netCDF4
import numpy as np
import pytest
import zarr

from sharded.sharding.box import as_slices, blocks, shape_of, whole
from sharded.storage import ChunkCache, open_array
from tests.storage.reading import assert_reads_as, random_box, read, sample


def write_hdf5(path, array, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("u", data=array, **options)


def write_netcdf(path, array, format, **options):
    with netCDF4.Dataset(path, "w", format=format) as file:
        dimensions = [file.createDimension(f"d{axis}", extent) for axis, extent in enumerate(array.shape)]
        file.createVariable("u", array.dtype, dimensions, **options)[...] = array


def write_numpy(path, array, function):
    with open(path, "wb") as file:
        function(file, array)


def write_zarr(path, array, **options):
    # With data=, some versions of zarr lose some chunks of a shard.
    zarr.create_array(path, shape=array.shape, dtype=array.dtype, overwrite=True, **options)[...] = array


TRANSPOSE = zarr.codecs.TransposeCodec(order=(1, 0))
WRITERS = {
    "npy": lambda path, array, chunks: write_numpy(path, array, np.save),
    "fortran": lambda path, array, chunks: write_numpy(path, np.asfortranarray(array), np.save),
    "npz": lambda path, array, chunks: write_numpy(path, array, np.savez_compressed),
    "zarr": lambda path, array, chunks: write_zarr(path, array, chunks=chunks),
    "shards": lambda path, array, chunks: write_zarr(path, array, chunks=chunks, shards=[2 * n for n in chunks]),
    "filters": lambda path, array, chunks: write_zarr(path, array, chunks=chunks, filters=TRANSPOSE),
    "hdf5": lambda path, array, chunks: write_hdf5(path, array),
    "hdf5 chunks": lambda path, array, chunks: write_hdf5(path, array, chunks=chunks, compression="lzf"),
    "netcdf3": lambda path, array, chunks: write_netcdf(path, array, "NETCDF3_CLASSIC"),
    "netcdf4": lambda path, array, chunks: write_netcdf(path, array, "NETCDF4", chunksizes=chunks, zlib=True),
}
ARRAY, CHUNKS = sample((11, 10)), (4, 3)


@pytest.fixture(params=WRITERS)
def write(request):
    return WRITERS[request.param]


@pytest.fixture
def stored(tmp_path, write):
    write(tmp_path / "data", ARRAY, CHUNKS)
    return open_array(tmp_path / "data")


def test_boxes(stored):
    assert_reads_as(stored, ARRAY)
    assert len(pickle.dumps(stored)) < 2000


@pytest.mark.parametrize("block", [(1, 10), (3, 2), (5, 7)])
def test_a_pass_reads_each_byte_once(stored, block):
    cache, count = ChunkCache(ARRAY.nbytes), 0
    for box in blocks(whole(ARRAY.shape), block):
        count += stored.read(box, np.empty(shape_of(box), "f4"), cache)
    assert count == ARRAY.nbytes


def test_only_chunks_used_in_part_are_cached(tmp_path):
    write_zarr(tmp_path, ARRAY, chunks=(4, 10))
    cache, out = ChunkCache(10_000), np.empty((9, 10), "f4")
    assert open_array(tmp_path).read((range(2, 11), range(10)), out, cache) == ARRAY.nbytes
    assert cache.nbytes == ARRAY[:4].nbytes


def test_the_cache_drops_the_least_recently_used():
    cache = ChunkCache(20)
    for key in "abac":
        if cache.get(key) is None:
            cache.put(key, np.zeros(10, "u1"))
    cache.put("too large", np.zeros(21, "u1"))
    assert [cache.get(key) is not None for key in ("a", "b", "c", "too large")] == [True, False, True, False]


def test_threads(stored):
    rng, cache = np.random.default_rng(0), ChunkCache(200)
    boxes = [random_box(rng, ARRAY.shape) for _ in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for box, out in zip(boxes, pool.map(lambda box: read(stored, box, cache), boxes)):
            np.testing.assert_array_equal(out, ARRAY[as_slices(box)])


def test_reads_stay_within_their_scratch(tmp_path, write):
    array = np.random.default_rng(0).random((1000, 1000), "f4")
    write(tmp_path / "data", array, (600, 600))
    stored = open_array(tmp_path / "data")
    read(stored, (range(1), range(1)))
    for box in (whole(array.shape), (range(1, 999), range(5, 900, 2)), (range(1000), range(20))):
        out = np.empty(shape_of(box), "f4")
        tracemalloc.start()
        stored.read(box, out, ChunkCache(0))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak <= stored.scratch_for(out.shape) + 100_000


def test_a_rewritten_file_is_an_error_even_for_cached_chunks(stored, write):
    cache, box = ChunkCache(10_000), (range(1), range(1))
    read(stored, box, cache)
    assert open_array(stored.path) == stored
    write(stored.path, ARRAY + 1, CHUNKS)
    with pytest.raises(OSError, match="data has changed since it was opened"):
        read(stored, box, cache)
    assert open_array(stored.path) != stored
    assert read(open_array(stored.path), box, cache) == ARRAY[0, 0] + 1


def test_a_copy_stands_for_the_file_on_another_host_only(stored, tmp_path, monkeypatch):
    os.rename(stored.path, tmp_path / "original")
    (shutil.copytree if (tmp_path / "original").is_dir() else shutil.copy2)(tmp_path / "original", stored.path)
    with pytest.raises(OSError, match="has changed"):
        read(stored)
    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
    np.testing.assert_array_equal(read(stored), ARRAY)
    os.utime(stored.stamp.file)
    with pytest.raises(OSError, match=r"has changed.*elsewhere has its own copy"):
        read(stored)


def test_a_file_that_a_node_cannot_see_names_the_host(stored, tmp_path):
    shutil.rmtree(tmp_path)
    with pytest.raises(FileNotFoundError, match=f"data cannot be seen on host {socket.gethostname()}") as caught:
        read(stored)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_things_that_are_not_arrays(tmp_path):
    (tmp_path / "text.npy").write_text("1,2,3\n" * 500)
    (tmp_path / "empty.npy").touch()
    for name, error, message in [
        ("absent.npy", FileNotFoundError, "absent.npy"),
        ("text.npy", ValueError, "text.npy is not an array file"),
        ("empty.npy", ValueError, "empty.npy is empty"),
        ("", ValueError, "folder with no Zarr metadata"),
    ]:
        with pytest.raises(error, match=message):
            open_array(tmp_path / name)


@pytest.mark.parametrize(
    ("kind", "module", "extra"),
    [("hdf5", "h5py", "hdf5"), ("netcdf3", "netCDF4", "netcdf"), ("netcdf4", "netCDF4", "netcdf")],
)
def test_a_missing_extra_names_its_command(tmp_path, monkeypatch, kind, module, extra):
    WRITERS[kind](tmp_path / "data", ARRAY, CHUNKS)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        open_array(tmp_path / "data")


def test_another_process_reads_plain_zarr_without_any_format_library(tmp_path):
    write_zarr(tmp_path, ARRAY, chunks=CHUNKS)
    script = """
import pickle, sys, numpy
from sharded.storage import ChunkCache
stored = pickle.load(sys.stdin.buffer)
out = numpy.empty(stored.shape, stored.dtype)
stored.read(tuple(map(range, stored.shape)), out, ChunkCache(0))
print(out.sum(), {"zarr", "h5py", "netCDF4"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(open_array(tmp_path)))
    assert output.decode().split() == [str(ARRAY.sum()), "set()"]
