"""Other libraries' arrays, sliceable objects and callbacks: read lazily by the devices, with the values they had."""

import gc
import os
import shutil
import sys
import threading
import tracemalloc
import types
from contextlib import nullcontext

import dask
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile
import xarray as xr
import zarr
from packaging.version import Version

import sharded as sh
from sharded.runtime import session
from tests.harness import assert_same, counted, normal, use

A = normal(60, 40)


@pytest.fixture(autouse=True)
def devices(monkeypatch):
    monkeypatch.setattr("sharded.storage.on_disk.PART_BYTES", 4000)
    use(2, memory_limit="16MiB", block_bytes=8192)


def lazily(make):
    """The array, which was made without reading or holding anything."""
    gc.collect()
    made = []
    growth = counted(lambda: made.append(make()))
    assert (growth.bytes_read, growth.bytes_held, growth.bytes_to_driver) == (0, 0, 0)
    return made[0]


def copied(make):
    gc.collect()
    made = []
    assert counted(lambda: made.append(make())).bytes_held >= A.nbytes
    return made[0]


def write_hdf5(path, data=A, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("g/u", data=data, **options).attrs["scale_factor"] = 2.0


def sliceable(log, **attributes):
    """It computes its values, and writes down what it is asked for. Its class is pickled by value."""

    class Table:
        shape, dtype = A.shape, np.dtype(int)

        def __getitem__(self, index):
            with open(log, "a") as file:
                print(*(f"{own.start}:{own.stop}" for own in index), file=file)
            return 100 * np.arange(60)[index[0], None] + np.arange(40)[index[1]]

    table = Table()
    vars(table).update(attributes)
    return table


TABLE = 100 * np.arange(60)[:, None] + np.arange(40)


def asked(log):
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return sorted(lines)


@pytest.mark.parametrize("options", [{}, {"zarr_format": 2}, {"shards": (20, 40)}])
def test_a_zarr_array_is_lazy_and_outlives_changes(tmp_path, options):
    source = zarr.open_group(tmp_path / "g", zarr_format=options.get("zarr_format", 3)).create_array(
        "u", data=A, chunks=(10, 40), shards=options.get("shards"), attributes={"scale_factor": 2.0}
    )
    x = lazily(lambda: sh.asarray(source))
    assert counted(lambda: x[25].tolist()).bytes_read <= 2 * A[:10].nbytes
    assert x.chunks == ((10,) * 6, (40,))
    source[:30] = 0
    later = sh.asarray(source)
    assert_same(x[[3, 50], [1, 2]], A[[3, 50], [1, 2]])
    shutil.rmtree(tmp_path / "g")
    assert_same(x - later, A * (np.arange(60) < 30)[:, None])


def test_kept_files_go_with_their_array(tmp_path):
    x = sh.asarray(zarr.create_array(tmp_path, data=A))
    float(x.sum())
    assert os.stat(tmp_path / "zarr.json").st_nlink == 2
    del x
    gc.collect()
    assert os.stat(tmp_path / "zarr.json").st_nlink == 1


def test_across_file_systems_a_folder_is_copied(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    source = zarr.create_array(tmp_path, data=A, chunks=(10, 40))
    kept = sh.asarray(source)
    source[0] = 1
    monkeypatch.setattr("sharded.storage.foreign.kept.COPIED_BYTES", 0)
    later = lazily(lambda: sh.asarray(source))
    source[0] = 2
    assert_same([kept, later], [A, np.where(np.arange(60)[:, None], A, 1)])


def test_a_stale_or_zipped_or_in_memory_zarr_array_gives_what_zarr_gives(tmp_path):
    stale = zarr.create_array(tmp_path / "a", data=A, chunks=(10, 40))
    zarr.open_array(tmp_path / "a").resize((70, 40))
    assert_same(sh.asarray(stale), A)
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        zarr.create_array(store, name="u", data=A)
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="r") as store:
        zipped = lazily(lambda: sh.asarray(zarr.open_array(store, path="u", mode="r")))
    os.remove(tmp_path / "a.zip")
    x = sh.asarray(in_memory := zarr.create_array({}, data=A, chunks=(7, 9)))
    in_memory[:] = 0
    assert_same([zipped, x], [A, A])


def test_a_zarr_array_in_a_bucket_or_a_wrapped_store_is_lazy_and_must_not_change(tmp_path, s3):
    stores = zarr.storage.ObjectStore(s3.obstore("a")), zarr.storage.WrapperStore(zarr.storage.LocalStore(tmp_path))
    for store in stores:
        source = zarr.create_array(store, name="u", data=A, chunks=(30, 40), attributes={"scale_factor": 2.0})
        x = lazily(lambda: sh.asarray(source))  # noqa: B023
        assert_same(x[40], A[40])
        source[0] = 0
        with pytest.raises(OSError, match="has changed"):
            x.sum().item()
    source = zarr.create_array(f"memory://{tmp_path}", data=A)
    x = copied(lambda: sh.asarray(source))
    source[0] = 0
    assert_same(x, A)


@pytest.mark.parametrize("options", [{}, {"chunks": (10, 40), "compression": "gzip"}])
def test_a_dataset_is_lazy_and_its_file_may_be_closed_and_written(tmp_path, options):
    write_hdf5(tmp_path / "a.h5", **options)
    with h5py.File(tmp_path / "a.h5") as file:
        x, unread = lazily(lambda: sh.asarray(file["g/u"])), sh.asarray(file["g/u"], "f4")
    assert_same(x[::2] + 1, A[::2] + 1)
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file["g/u"][...] = 0
        file.flush()
        assert_same(unread, A.astype("f4"))


def test_a_large_hdf5_file_may_be_deleted_or_written_over(tmp_path, monkeypatch):
    monkeypatch.setattr("sharded.storage.foreign.kept.COPIED_BYTES", 0)
    arrays = []
    for name in "ab":
        write_hdf5(tmp_path / name)
        with h5py.File(tmp_path / name) as file:
            arrays += [lazily(lambda: sh.asarray(file["g/u"])), copied(lambda: sh.array(file["g/u"]))]
    with h5py.File(tmp_path / "c", "w") as file:
        file["small"], file["large"] = A, np.tile(A, 4)
    with h5py.File(tmp_path / "c") as file:
        arrays.append(copied(lambda: sh.asarray(file["small"])))
    os.remove(tmp_path / "a")
    write_hdf5(tmp_path / "b", -A)
    write_hdf5(tmp_path / "c", -A)
    assert_same(arrays, [A] * 5)


def test_a_dataset_that_the_devices_cannot_open_is_copied(tmp_path):
    write_hdf5(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        writable = copied(lambda: sh.asarray(file["g/u"]))
    with h5py.File(tmp_path / "a.h5", driver="core") as file:
        in_memory = copied(lambda: sh.asarray(file["g/u"]))
    with h5py.File(tmp_path / "a.h5") as file:
        write_hdf5(tmp_path / "b.h5", -A)
        os.rename(tmp_path / "b.h5", tmp_path / "a.h5")
        assert_same([writable, in_memory, copied(lambda: sh.asarray(file["g/u"]))], [A] * 3)


def test_sources_are_operands_models_and_items_of_lists(tmp_path):
    source = zarr.create_array(tmp_path / "a", data=A)
    assert_same(lazily(lambda: sh.asarray([source, source])), np.stack([A, A]))
    assert_same(lazily(lambda: sh.zeros_like(source)), 0 * A)
    assert_same(lazily(lambda: sh.ones(40) * source), A)
    sh.save(tmp_path / "a", sh.negative(source))
    assert_same(sh.load(tmp_path / "a"), -A)


def test_a_sliceable_object_is_asked_for_what_is_needed(tmp_path):
    log = tmp_path / "log"
    x = lazily(lambda: sh.asarray(sliceable(log)))
    assert not asked(log)
    assert x[7, 3:5].tolist() == [703, 704] and asked(log) == ["7:8 3:4", "7:8 4:5"]
    assert_same([x[::-7, ::3], x[[5, 50], [3, 30]], x.T], [TABLE[::-7, ::3], TABLE[[5, 50], [3, 30]], TABLE.T])
    asked(log)
    assert sh.asarray(sliceable(log, chunks=(8, 10)))[9, 12] == 912 and set(asked(log)) == {"8:16 10:20"}
    assert_same(sh.asarray(sliceable(log, chunks="many")), TABLE)


def test_what_cannot_be_sent_is_copied_in_parts(tmp_path):
    log = tmp_path / "log"
    for unsendable in threading.Lock(), np.zeros(1 << 18):
        assert_same(copied(lambda: sh.asarray(sliceable(log, chunks=(5, 40), own=unsendable))), TABLE)  # noqa: B023
        assert asked(log) == [f"{start}:{start + 10} 0:40" for start in range(0, 60, 10)]


def test_a_mapped_file_inside_an_object_never_fills_the_driver(tmp_path, monkeypatch):
    class Frames:
        def __init__(self):
            self.frames = np.memmap(tmp_path / "raw", "u1", "w+", shape=(32, 1 << 20))
            self.shape, self.dtype = self.frames.shape, "u1"

        def __getitem__(self, index):
            return self.frames[index] + np.uint8(1)

    use(2)
    monkeypatch.setattr("sharded.storage.on_disk.PART_BYTES", 1 << 20)
    tracemalloc.start()
    x = sh.asarray(Frames())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.sum() == x.size and peak < x.size / 4


@pytest.mark.parametrize("room", [1 << 20, 0])
def test_a_file_that_an_object_names_is_kept_or_else_must_not_change(tmp_path, monkeypatch, room):
    class Mapped:
        shape, dtype = A.shape, A.dtype

        def __getitem__(self, index):
            return np.load(path, mmap_mode="r")[index]

    monkeypatch.setattr("sharded.storage.foreign.kept.COPIED_BYTES", room)
    np.save(path := tmp_path / "a.npy", A)
    np.save(other := tmp_path / "dask-a.npy", A)
    named = lazily(lambda: sh.asarray(Mapped()))
    delayed = sh.asarray(da.from_delayed(dask.delayed(np.load)(str(other)), A.shape, A.dtype))
    assert_same(delayed[:5], A[:5])
    np.save(path, -A)
    np.save(other, -A)
    assert_same(named, A)
    with nullcontext() if room else pytest.raises(OSError, match=r"a\.npy has changed"):
        assert_same(delayed, A)


@pytest.mark.parametrize("named", ["", "a.txt"])
def test_an_object_that_numpy_converts_is_copied_if_a_change_would_not_show(tmp_path, named):
    class Text:
        shape, dtype = A.shape, A.dtype

        def __len__(self):
            return len(A)

        def __getitem__(self, index):
            return np.loadtxt(path if named else os.path.join(path, "a.txt"))[index]

    path = str(tmp_path / named)
    np.savetxt(tmp_path / "a.txt", A)
    x = sh.asarray(Text())
    np.savetxt(tmp_path / "a.txt", -A)
    assert_same(x, A)


def test_reading_an_object_leaves_its_class_alone():
    class Level:
        shape, dtype = (2,), int

        def __getitem__(self, index):
            return np.full(2, level)[index]

    level = 1
    assert sh.asarray(Level()).tolist() == [1, 1]
    level = 2
    assert Level()[0] == 2 and sh.asarray(Level()).tolist() == [2, 2]
    assert sh.map_blocks(lambda block: block + Level()[0], sh.zeros(2), dtype=float).tolist() == [2, 2]
    level = 3
    assert Level()[0] == 3


def test_objects_that_numpy_converts_keep_their_values():
    class Scaled:
        """It declares the type in its file, as nibabel's proxies do."""

        shape, dtype = (5,), np.dtype("i2")

        def __array__(self, dtype=None, copy=None):
            return np.arange(5) / 2

        def __getitem__(self, index):
            return np.asarray(self)[index]

    class Frames(Scaled):
        def __getitem__(self, index):
            return [0.0, 0.5, 1.0, 1.5, 2.0][index]

    for x in Scaled(), Frames(), pd.Series(np.arange(5) / 2, index=[4.0, 3, 2, 1, 0]):
        assert_same(sh.asarray(x), np.arange(5) / 2)


def test_a_source_that_fails_or_lies_says_so_at_the_users_line():
    class Source:
        shape, dtype = (4,), int

        def __init__(self, answer):
            self.answer = answer

        def __getitem__(self, index):
            return self.answer(index[0].stop - index[0].start)

    answers = {ZeroDivisionError: lambda n: 1 / 0, ValueError: lambda n: [1] * 9, TypeError: lambda n: np.ones(n)}
    for error, answer in answers.items():
        with pytest.raises(error, match=r"test_sources\.py"):
            sh.asarray(Source(answer)).tolist()


def spied(x, log):
    def spy(block, block_id=None):
        with open(log, "a") as file:
            print(block_id, file=file)
        return block

    return x.map_blocks(spy, meta=x._meta)


@pytest.mark.parametrize("chunks", [(10, 40), ((5, 0, 25, 30), (1, 39))])
def test_a_dask_array_runs_only_the_chunks_that_are_needed(tmp_path, chunks):
    source = spied(da.from_array(A, chunks), log := tmp_path / "log")
    x = lazily(lambda: xr.DataArray(source).chunk(chunked_array_type="sharded").data)
    lazily(lambda: sh.asarray(xr.DataArray(source)))
    assert not asked(log)
    assert x[2, 0] == A[2, 0] and asked(log) == ["(0, 0)"]
    assert_same(sh.asarray(source).sum(0), A.sum(0))
    assert chunks != (10, 40) or asked(log) == [f"({i}, 0)" for i in range(6)]
    assert_same(x[[59, 4, 31], [0, 39, 2]], A[[59, 4, 31], [0, 39, 2]])


def test_dask_runs_once_a_graph_whose_chunks_share_their_work(tmp_path):
    source = spied(da.from_array(A, (3, 40)), log := tmp_path / "log")
    assert_same(copied(lambda: sh.asarray(source - source.mean(0))), A - A.mean(0))
    assert len(asked(log)) == 20
    assert_same(sh.asarray(source.rechunk((60, 2))), A)
    assert len(asked(log)) == 20
    total = sh.asarray(spied(da.from_array(A, (3, 8)), log).sum())
    assert len(asked(log)) == 100
    assert_same(total, A.sum())


def test_dask_arrays_of_every_kind_keep_their_values():
    source = da.from_array(A, 25)
    random = da.random.default_rng(0).normal(size=(30, 4), chunks=7)
    smooth = source.map_overlap(lambda block: block + np.roll(block, 1, 0), depth=1, boundary="periodic")
    large_chunk = da.ones((1024, 512), chunks=-1)
    for x in source.sum(), source[:0], source[source > 0], source.astype(">f4"), random, smooth, large_chunk:
        assert_same(sh.asarray(x), x.compute())


def test_dask_over_open_files_outlives_them(tmp_path):
    write_hdf5(tmp_path / "a.h5", chunks=(10, 40))
    zarr.create_array(tmp_path / "a.zarr", data=A, chunks=(10, 40))
    with h5py.File(tmp_path / "a.h5") as file:
        both = da.from_array(file["g/u"], (20, 40))[5:, 3] + da.from_zarr(tmp_path / "a.zarr")[5:, 3]
        x = lazily(lambda: sh.asarray(both))
        picked = sh.asarray(da.from_array(file["g/u"], (20, 40))[[3, 1, 40], ::-2])
    shutil.rmtree(tmp_path)
    assert_same([x, picked], [2 * A[5:, 3], A[[3, 1, 40], ::-2]])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("write", "engine"), [("to_zarr", "zarr"), ("to_netcdf", "netcdf4")])
def test_what_xarray_opened_with_dask_may_be_written_over(tmp_path, write, engine):
    if engine == "netcdf4" and Version(xr.__version__) < Version("2026.12"):
        pytest.skip("this xarray keeps a file open once a copy of a closed dataset has read it")
    getattr(xr.Dataset({"u": (("y", "x"), A)}), write)(path := tmp_path / "a")
    with xr.open_dataset(path, engine=engine, chunks={"y": 10}, chunked_array_type="dask") as opened:
        ours = lazily(lambda: opened.chunk(chunked_array_type="sharded"))
    assert_same(ours.u.data[15], A[15])
    getattr(ours + 1, write)(path, mode="w")
    np.testing.assert_array_equal(xr.load_dataset(path, engine=engine).u, A + 1)


def test_a_dask_array_of_a_sharded_one():
    assert_same(sh.asarray(da.from_array(sh.asarray(A), 25, asarray=True, name=False, meta=A) + 1), A + 1)


@pytest.mark.parametrize(
    ("chunks", "rows"), [((25, -1), [0, 25, 50, 60]), (((31, 28, 1), None), [0, 31, 59, 60]), (60, [0, 60])]
)
def test_a_callback_is_asked_for_its_own_chunks(tmp_path, chunks, rows):
    table = sliceable(log := tmp_path / "log")
    x = lazily(lambda: sh.make_array_from_callback(A.shape, None, table.__getitem__, int, chunks=chunks))
    every = [f"{start}:{stop} 0:40" for start, stop in zip(rows, rows[1:])]  # noqa: RUF007
    assert x.chunks == (tuple(np.diff(rows)), (40,))
    assert x[3, 4] == 304 and asked(log) == every[:1]
    assert_same([x.sum(1), x[[59, 2], [1, 2]]], [TABLE.sum(1), TABLE[[59, 2], [1, 2]]])
    assert sorted(set(asked(log))) == every
    assert sh.make_array_from_callback(A.shape, None, table.__getitem__, chunks=chunks).dtype == int
    assert asked(log) == every[:1]


@pytest.mark.parametrize("chunks", [0, (5,), (5, 2.5), ((30, 20), 40), "auto"])
def test_bad_chunks_of_a_callback_are_refused(chunks):
    with pytest.raises(ValueError, match="chunks"):
        sh.make_array_from_callback(A.shape, None, np.ones, float, chunks=chunks)


def test_a_file_that_another_host_cannot_see_is_copied(tmp_path, monkeypatch):
    source = zarr.create_array(tmp_path, data=A)
    monkeypatch.setattr(session.current().fleet.devices[1], "node", "elsewhere")
    assert_same(lazily(lambda: sh.asarray(source)), A)

    def unseen(stamp, path):
        raise FileNotFoundError(path)

    monkeypatch.setattr("sharded.storage.stamp.Stamp.check", unseen)
    assert_same(copied(lambda: sh.asarray(source)), A)


def test_on_ray(tmp_path, monkeypatch):
    use(2, backend="ray", block_bytes=8192)
    write_hdf5(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5") as file:
        sources = file["g/u"], zarr.create_array(tmp_path / "z", data=A), da.from_array(file["g/u"], 25) + 0
        arrays = [lazily(lambda: sh.asarray(source)) for source in sources]  # noqa: B023
    shutil.rmtree(tmp_path)
    tmp_path.mkdir()
    table = sliceable(tmp_path / "log")
    arrays += [lazily(lambda: sh.asarray(table))]
    arrays += [sh.make_array_from_callback(A.shape, None, table.__getitem__, chunks=25)]
    # A class whose module only the driver can import.
    monkeypatch.setitem(sys.modules, "only_here", module := types.ModuleType("only_here"))
    module.Table = type("Table", (type(table),), {"__module__": "only_here"})
    arrays += [copied(lambda: sh.asarray(module.Table()))]
    pd.DataFrame({"u": list(A)}).to_parquet(tmp_path / "t.parquet", row_group_size=25)
    tifffile.imwrite(tmp_path / "a.tif", A, tile=(16, 16), compression="zlib")
    arrays += [sh.load(tmp_path / "t.parquet"), sh.load(tmp_path / "a.tif")]
    assert_same(arrays, [A] * 3 + [TABLE] * 3 + [A] * 2)
