"""Each format at a URL gives what it gives on a disk."""

import os

import h5py
import netCDF4
import numpy as np
import pytest
import zarr

from sharded.kernels.points import interleave
from sharded.sharding.box import as_slices, shape_of, whole
from sharded.storage import ChunkCache, join, list_arrays, open_array, open_arrays
from sharded.storage.ahead.window import Window
from sharded.storage.remote import array as remote_array
from sharded.storage.remote_formats import flat
from sharded.storage.remote_formats.hdf5_arrays import RemoteHdf5Dataset
from sharded.storage.remote_formats.zarr_arrays import PlainRemoteZarr
from tests.storage.reading import assert_reads_as, random_box, read, sample
from tests.storage.test_zarr import LAYOUTS, PLAIN, create
from tests.storage.web import serving

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setattr(flat, "CHUNK_BYTES", 100)
    monkeypatch.setattr(remote_array, "SKIPPED_BYTES", 0)
    with serving(tmp_path) as web:
        yield web


def assert_window_reads_as(stored, expected, rounds=4):
    """Boxes that were announced, boxes that were not, and points; in a window that is roomy or too small."""
    rng = np.random.default_rng(0)
    turns = [[(stored, random_box(rng, stored.shape)) for _ in range(2)] for _ in range(rounds)]
    for room in (1 << 24, 1):
        window = Window(room, 4, ChunkCache(1000), turns)
        for turn, reads in enumerate(turns):
            if turn == 1:
                continue
            window.reach(turn)
            for box in (random_box(rng, stored.shape), *(box for _, box in reads[turn % 2 :])):
                window.read(stored, box, out := np.empty(shape_of(box), stored.dtype))
                np.testing.assert_array_equal(out, expected[as_slices(box)])
            if axes := [axis for axis in range(expected.ndim) if rng.random() < 0.6]:
                indices = [rng.integers(stored.shape[axis], size=7) for axis in axes]
                rest = tuple(span for axis, span in enumerate(random_box(rng, stored.shape)) if axis not in axes)
                window.take(stored, axes, indices, rest, out := np.empty((7, *shape_of(rest)), stored.dtype))
                points = [expected[interleave(axes, point, as_slices(rest))] for point in zip(*indices)]
                np.testing.assert_array_equal(out, points)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_zarr(tmp_path, web, layout):
    expected = create(tmp_path / "a", layout)[...]
    stored = open_array(f"{web.url}/a")
    assert isinstance(stored, PlainRemoteZarr) == (layout in PLAIN)
    assert_reads_as(stored, expected, boxes=1)
    if "shards" in layout or layout == "default":
        assert_window_reads_as(stored, expected)


@pytest.mark.parametrize("layout", ["default", "shards", "crc"])
def test_a_damaged_chunk_is_named(tmp_path, web, layout):
    create(tmp_path / "a", layout)
    os.truncate(tmp_path / "a/c/0/1", 7)
    with pytest.raises(OSError, match=r"chunk \(0, [12]\) of http.*/a is corrupt"):
        read(open_array(f"{web.url}/a"))


@pytest.mark.parametrize(
    "values",
    [sample((9, 7, 6)), np.asfortranarray(sample((9, 7, 6), ">i2")), sample(300, "U3"), sample(()), sample((0, 3))],
    ids=lambda values: str(values.shape),
)
def test_npy(tmp_path, web, values):
    np.save(tmp_path / "a b.npy", values)
    assert_reads_as(stored := open_array(f"{web.url}/a%20b.npy"), values, boxes=3)
    if values.size:
        assert_window_reads_as(stored, values)


def test_a_server_without_ranges(tmp_path, web):
    np.save(tmp_path / "a.npy", values := sample((9, 40)))
    expected, web.has_ranges = create(tmp_path / "z", "shards")[...], False
    for options in (None, {"ssl": False}):  # the second is one for fsspec
        assert_reads_as(open_array(f"{web.url}/a.npy", storage_options=options), values, boxes=2)
        assert_reads_as(open_array(f"{web.url}/z", storage_options=options), expected, boxes=2)


@pytest.mark.parametrize("oddity", ["gzip", "no length"])
def test_a_server_that_compresses_or_streams(tmp_path, web, oddity):
    expected, web.fault = create(tmp_path / "a")[...], lambda request: oddity
    assert_reads_as(open_array(f"{web.url}/a"), expected, boxes=0)


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA", "NETCDF4"])
def test_netcdf(tmp_path, web, format):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=format) as file:
        for name, length in {"time": None, "y": 7, "x": 9, "letters": 3}.items():
            file.createDimension(name, length)
        file.createVariable("time", "f8", "time")[:] = np.arange(5)
        packed = file.createVariable("t", "i2", ("time", "y", "x"), fill_value=7, zlib=True, fletcher32=True)
        packed[:] = sample((5, 7, 9), "i2")
        packed.scale_factor = 0.5
        file.createVariable("height", "f4", ("y", "x"))[:] = sample((7, 9))
        file.createVariable("scalar", "i4")[...] = 3
        if format != "NETCDF4":
            file.createVariable("names", "S1", ("time", "letters"))[:] = sample((5, 3), "S1")
    local = list_arrays(tmp_path / "a.nc")
    assert {(a.name, a.is_coordinate, a.format) for a in list_arrays(f"{web.url}/a.nc")} == {
        (a.name, a.is_coordinate, a.format) for a in local
    }
    for name, decode in ((each.name, decode) for each in local for decode in (True, False)):
        here, there = (open_array(f"{top}/a.nc", name, decode=decode) for top in (tmp_path, web.url))
        assert not isinstance(there, RemoteHdf5Dataset)
        assert there.quantity == here.quantity or name == "time"
        assert_reads_as(there, read(here), boxes=2)
    assert_window_reads_as(open_array(f"{web.url}/a.nc", "t"), read(open_array(tmp_path / "a.nc", "t")))


HDF5 = {
    "contiguous": {"dtype": ">f4"},
    "chunks": {"chunks": (4, 3), "dtype": ">i4", "fillvalue": -3},
    "deflate": {"chunks": (4, 3), "dtype": "f8", "compression": "gzip", "shuffle": True, "fillvalue": 2},
    "library: lzf": {"chunks": (4, 3), "dtype": "i4", "compression": "lzf"},
    "library: booleans": {"dtype": "?"},
}


@pytest.mark.parametrize("layout", HDF5)
def test_hdf5(tmp_path, web, layout):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("deep/u", (11, 10), **HDF5[layout])[:8] = sample((8, 10), HDF5[layout]["dtype"])
        expected = file["deep/u"][...]
    stored = open_array(f"{web.url}/a.h5")
    assert isinstance(stored, RemoteHdf5Dataset) == ("library" in layout)
    assert_reads_as(stored, expected, boxes=2)
    assert_window_reads_as(stored, expected, rounds=3)


def test_hdf5_at_a_url_cannot_name_local_files(tmp_path, web):
    with h5py.File(tmp_path / "private.h5", "w") as file:
        file["u"] = np.ones(3)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["link"] = h5py.ExternalLink(str(tmp_path / "private.h5"), "u")
        file["group"] = h5py.ExternalLink(str(tmp_path / "private.h5"), "/")
        file.create_dataset("raw", (3,), "u1", external=[(str(tmp_path / "private.h5"), 0, 3)])
        file["own"] = np.arange(3)
    for name in ("link", "raw", "group/u"):
        with pytest.raises(OSError, match="other files"):
            open_array(f"{web.url}/a.h5", name)
    assert_reads_as(open_array(f"{web.url}/a.h5", "own"), np.arange(3), boxes=0)


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_series(tmp_path, web, axis, is_stacked):
    parts = [sample((5, 5), seed=seed) for seed in range(11)]
    for number, part in enumerate(parts):
        zarr.create_array(tmp_path / f"days/{number}.zarr", data=part, chunks=(3, 2))
    (stored,) = join(open_arrays(f"{web.url}/days/*.zarr"), axis, is_stacked)
    expected = (np.stack if is_stacked else np.concatenate)(parts, axis)
    np.testing.assert_array_equal(read(stored, whole(stored.shape)), expected)
    assert_window_reads_as(stored, expected)


def test_what_cannot_be_opened(tmp_path, web):
    np.savez(tmp_path / "a.npz", np.ones(3))
    np.save(tmp_path / "short.npy", np.ones(100))
    os.truncate(tmp_path / "short.npy", 300)
    (tmp_path / "a.txt").write_text("words")
    for name, error, text in [
        ("a.npz", ValueError, "copied to a disk"),
        ("short.npy", OSError, "truncated"),
        ("a.txt", FileNotFoundError, "no Zarr array or group, and no"),
        ("absent.nc", FileNotFoundError, r"absent\.nc"),
        ("*.nc", FileNotFoundError, "no file matches"),
    ]:
        with pytest.raises(error, match=text):
            open_arrays(f"{web.url}/{name}")
    with pytest.raises(TypeError, match="storage_options go with a URL"):
        open_arrays(tmp_path / "short.npy", storage_options={"anon": True})
    with pytest.raises(TypeError, match="must be a dict"):
        open_arrays(f"{web.url}/short.npy", storage_options="anon")
