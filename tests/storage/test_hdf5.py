"""HDF5: its types, its filters, and data that lives in other files."""

import os
import subprocess
import sys
import tracemalloc
import zlib
from types import SimpleNamespace

import h5py
import hdf5plugin
import numpy as np
import pytest

from sharded.storage import ChunkCache, list_arrays, open_array
from sharded.storage.hdf5.chunks import Reader
from tests.storage.reading import assert_reads_as, read, sample

FRAMES = sample(6)
PLUGINS = [hdf5plugin.Zstd, hdf5plugin.LZ4, hdf5plugin.Blosc, hdf5plugin.Bitshuffle]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hdf5plugin.register(force=True)  # netCDF4 offers a Blosc filter too, with which h5py cannot write


def write(path, data=FRAMES, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("u", data=data, **options)


@pytest.mark.parametrize("dtype", ["?", ">i2", "f2", ">f8", "c16", "S3", ">i4,f8"])
def test_dtypes_links_and_user_blocks(dtype):
    array = sample((6, 5), dtype)
    with h5py.File("a.h5", "w", userblock_size=1024) as file:
        file["g/u"], file["scalar"], file["link"] = array, array[0, 0, ...], h5py.SoftLink("/g/u")
        file.create_dataset("zipped", data=array, chunks=(4, 2), compression="gzip", shuffle=True)
    assert [stored.name for stored in list_arrays("a.h5")] == ["g/u", "scalar", "zipped"]
    for name, expected in (("g/u", array), ("link", array), ("zipped", array), ("scalar", array[0, 0, ...])):
        assert_reads_as(open_array("a.h5", name), expected, boxes=3)


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 3)}, {"chunks": (2, 3), "compression": "gzip"}], ids=str)
@pytest.mark.parametrize("item", ["(3,)f8", "(2, 4)>i2"])
def test_items_that_are_arrays(item, options):
    array = sample((5, 4, *np.dtype(item).shape), np.dtype(item).base)
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("u", (5, 4), item, **options)[...] = array
    assert_reads_as(open_array("a.h5"), array)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        {"compression": "lzf", "shuffle": True, "fletcher32": True},
        {"compression": "gzip", "scaleoffset": 0},
        {"fletcher32": True},
        dict(hdf5plugin.Bitshuffle(cname="none")),
        dict(hdf5plugin.BZip2()),
        *({**plugin(), "shuffle": True, "fletcher32": True} for plugin in PLUGINS),
    ],
    ids=str,
)
def test_filters_and_chunks_that_were_never_written(options):
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset("u", (50, 45), "i4", chunks=(16, 16), fillvalue=7, **options)
        dataset[20:, :40] = sample((30, 40))
        expected = dataset[...]
    assert_reads_as(open_array("a.h5"), expected, boxes=5)


def test_chunks_far_longer_than_the_dataset_are_decoded_within_the_scratch():
    write("a.h5", expected := sample((1, 400)), chunks=(20_000, 1), maxshape=(None, 400), compression="gzip")
    stored = open_array("a.h5")
    tracemalloc.start()
    found = read(stored)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(found, expected)
    assert peak < stored.scratch_bytes


def test_a_type_that_needs_conversion_and_a_skipped_filter():
    with h5py.File("a.h5", "w") as file:
        narrow = h5py.h5t.STD_I16LE.copy()
        narrow.set_precision(10)
        narrow.set_offset(3)
        file.create_dataset("narrow", (6,), h5py.Datatype(narrow), compression="gzip")[...] = FRAMES
        plain = file.create_dataset("plain", (6,), "f4", compression="gzip")
        plain.id.write_direct_chunk((0,), FRAMES.tobytes(), filter_mask=1)
    assert_reads_as(open_array("a.h5", "narrow"), FRAMES.astype("i2"), boxes=0)
    assert_reads_as(open_array("a.h5", "plain"), FRAMES, boxes=0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"not gzip", "header"),
        (zlib.compress(bytes(40_000))[:-6], "ends too soon"),
        (zlib.compress(bytes(8)), "8 bytes instead of 40,000"),
        (zlib.compress(bytes(40_004)), "40,004 bytes instead"),
        (zlib.compress(bytes(30_000_000)), "inflates to more"),
        (bytes(3_000_000), "stored in far more"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_corrupt_chunk_is_named_within_the_scratch(content, cause):
    write("a.h5", sample((200, 200)), chunks=(100, 100), compression="gzip")
    with h5py.File("a.h5", "a") as file:
        file["u"].id.write_direct_chunk((100, 0), content)
    stored = open_array("a.h5")
    tracemalloc.start()
    with pytest.raises(OSError, match=rf"chunk \(1, 0\) of 'u' in .*a\.h5 is corrupt.*{cause}"):
        read(stored)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < stored.scratch_bytes


@pytest.mark.parametrize("length", [100, 10_000])
@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugins_chunk_of_the_wrong_size(plugin, length):
    write("a.h5", np.zeros(1000), chunks=(1000,), **plugin())
    with h5py.File("a.h5", "a") as file:
        other = file.create_dataset("other", data=np.zeros(length), chunks=(length,), **plugin())
        file["u"].id.write_direct_chunk((0,), other.id.read_direct_chunk((0,))[1])
    with pytest.raises(OSError, match=f"{8 * length:,} bytes instead of 8,000"):
        read(open_array("a.h5", "u"))


def test_raw_chunks_are_read_under_h5pys_lock():
    def read_chunk(*args, **options):
        held.append(h5py._objects.phil._is_owned())
        return file["u"].id.read_direct_chunk(*args, **options)

    write("a.h5", compression="gzip")
    with h5py.File("a.h5") as file:
        reader, held = Reader(file["u"], "u"), []
        reader._id = SimpleNamespace(read_direct_chunk=read_chunk)
        reader.fetch((range(6),), np.empty_like(FRAMES))
    assert held == [True]


def test_a_wrong_checksum():
    write("a.h5", fletcher32=True)
    with h5py.File("a.h5", "a") as file:
        file["u"].id.write_direct_chunk((0,), b"x" + file["u"].id.read_direct_chunk((0,))[1][1:])
    with pytest.raises(OSError, match=r"corrupt.*checksum"):
        read(open_array("a.h5"))


def test_an_absent_filter_is_named():
    write("a.h5", compression=511, allow_unknown_filter=True)
    assert_reads_as(open_array("a.h5"), FRAMES, boxes=0)  # the writer skipped it
    with h5py.File("a.h5", "a") as file:
        file["u"].id.write_direct_chunk((0,), bytes(9))
    with pytest.raises(OSError, match=r"HDF5 filter 511.*hdf5plugin"):
        read(open_array("a.h5"))


def test_ray_devices_have_the_installed_filters():
    write("a.h5", np.ones(5000), chunks=(1000,), **hdf5plugin.LZ4())
    write_virtual("b.h5", "a.h5", 5000)
    script = "import hdf5plugin, sharded as sh; sh.init(1, backend='ray'); print(sh.load('[ba].h5').sum())"
    assert float(subprocess.check_output([sys.executable, "-c", script], timeout=300)) == 10_000


def test_the_command_has_the_installed_filters():
    write("a.h5", np.ones(5000), chunks=(1000,), **hdf5plugin.LZ4())
    write_virtual("b.h5", "a.h5", 5000)
    output = subprocess.check_output([sys.executable, "-m", "sharded", "stats", "b.h5", "--backend", "local"])
    assert b"mean  1\n" in output


def write_virtual(path, source, length=6):
    layout = h5py.VirtualLayout((length,), "f4")
    layout[:] = h5py.VirtualSource(source, "u", (length,))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("u", layout)


def write_link(path, source):
    with h5py.File(path, "w") as file:
        file["u"] = h5py.ExternalLink(source, "/u")


either_kind = pytest.mark.parametrize("refer", [write_virtual, write_link])


@either_kind
@pytest.mark.parametrize("refer_again", [write_virtual, write_link])
def test_sources_are_watched_at_any_depth(refer, refer_again):
    os.makedirs("run/raw")
    write("run/raw/detector.h5")
    refer_again("run/raw/middle.h5", "detector.h5")
    refer("run/master.h5", "raw/middle.h5")
    assert_reads_as(stored := open_array("run/master.h5"), FRAMES, boxes=2)
    write("run/raw/detector.h5", FRAMES + 1)
    with pytest.raises(OSError, match=r"detector\.h5 has changed"):
        read(stored)
    os.remove("run/raw/detector.h5")
    for action in (lambda: read(stored), lambda: open_array("run/master.h5"), lambda: open_array("run/master.h5", "u")):
        with pytest.raises(FileNotFoundError, match=r"middle\.h5 has data in detector\.h5"):
            action()


@either_kind
@pytest.mark.parametrize("written", ["detector.h5", "/moved/away/detector.h5"])
def test_sources_are_found_where_h5py_finds_them(refer, written):
    for folder in ("objects", "run"):
        os.mkdir(folder)
    refer("objects/3fa9", written)
    os.symlink("../objects/3fa9", "run/master.h5")
    earlier = None
    for number, folder in enumerate(["objects", ".", "run"]):
        write(f"{folder}/detector.h5", FRAMES + number)
        with h5py.File("run/master.h5") as file:
            np.testing.assert_array_equal(file["u"], FRAMES + number)
        if earlier:
            with pytest.raises(OSError, match="changed"):
                read(earlier)
        assert_reads_as(earlier := open_array("run/master.h5"), FRAMES + number, boxes=0)


@either_kind
def test_a_source_in_a_working_folder_that_was_left(refer):
    os.mkdir("run")
    write("detector.h5")
    refer("run/master.h5", "detector.h5")
    stored = open_array("run/master.h5")
    os.chdir("run")
    with pytest.raises(FileNotFoundError, match=r"detector\.h5"):
        read(stored)


@either_kind
def test_a_source_without_the_dataset_and_a_loop(refer):
    h5py.File("empty.h5", "w").close()
    refer("a.h5", "empty.h5")
    with pytest.raises(OSError, match=r"empty\.h5, which has no such dataset"):
        open_array("a.h5")
    refer("a.h5", "b.h5")
    refer("b.h5", "a.h5")
    with pytest.raises(OSError, match="loop"):
        open_array("a.h5")


def test_a_numbered_series_of_sources():
    properties, space = h5py.h5p.create(h5py.h5p.DATASET_CREATE), h5py.h5s.create_simple((0,), (h5py.h5s.UNLIMITED,))
    space.select_hyperslab((0,), (h5py.h5s.UNLIMITED,), (6,), (6,))
    properties.set_virtual(space, b"part%b.h5", b"u", h5py.h5s.create_simple((6,)))
    with h5py.File("a.h5", "w") as file:
        h5py.h5d.create(file.id, b"u", h5py.h5t.NATIVE_FLOAT, space, dcpl=properties)
    write("part0.h5")
    write("part1.h5")
    assert_reads_as(stored := open_array("a.h5"), np.tile(FRAMES, 2), boxes=2)
    os.remove("part1.h5")
    with pytest.raises(FileNotFoundError, match=r"part1\.h5"):
        read(stored)


def test_a_read_checks_only_the_sources_of_its_rows():
    layout = h5py.VirtualLayout((4, 6), "f4")
    for row, name in enumerate("abac"):
        write(f"{name}.h5")
        layout[row] = h5py.VirtualSource(f"{name}.h5", "u", (6,))
    with h5py.File("all.h5", "w") as file:
        file.create_virtual_dataset("u", layout)
    stored = open_array("all.h5")
    write("a.h5", FRAMES + 1)
    np.testing.assert_array_equal(read(stored, (range(3, 4), range(6))), [FRAMES])
    for rows in (range(1), range(2, 3), range(1, 4)):
        with pytest.raises(OSError, match=r"a\.h5 has changed"):
            read(stored, (rows, range(6)))


def test_a_virtual_scalar():
    write("a.h5", FRAMES[0])
    layout = h5py.VirtualLayout((), "f4")
    layout[...] = h5py.VirtualSource("a.h5", "u", ())
    with h5py.File("b.h5", "w") as file:
        file.create_virtual_dataset("u", layout)
    stored = open_array("b.h5")
    assert read(stored) == FRAMES[0]
    os.remove("a.h5")
    with pytest.raises(FileNotFoundError, match=r"a\.h5"):
        read(stored)


def test_names_that_are_not_utf8():
    with h5py.File("a.h5", "w") as file:
        file.create_group(b"vid\xe9")
        file.create_dataset(b"caf\xe9", data=FRAMES)
    assert_reads_as(open_array("a.h5"), FRAMES, boxes=0)


@pytest.mark.parametrize("chunks", [None, (2,)])
def test_what_was_never_written_nor_filled_reads_as_zeros(chunks):
    write("a.h5", None, shape=(6,), dtype="f4", chunks=chunks, fill_time="never")
    open_array("a.h5").read((range(6),), out := FRAMES.copy(), ChunkCache(0))
    assert not out.any()


def test_a_cut_blosc_chunk_does_not_reach_the_plugin():
    write("a.h5", sample(5000), chunks=(5000,), **hdf5plugin.Blosc())
    with h5py.File("a.h5", "a") as file:
        file["u"].id.write_direct_chunk((0,), file["u"].id.read_direct_chunk((0,))[1][:100])
    with pytest.raises(OSError, match=r"corrupt.*truncated"):
        read(open_array("a.h5"))


def test_linked_groups_are_listed_and_a_files_own_dataset_needs_no_name():
    write("detector.h5")
    write("a.h5", FRAMES + 1)
    with h5py.File("a.h5", "a") as file:
        for name, target in (("entry", "detector.h5"), ("gone", "gone.h5"), ("itself", "a.h5")):
            file[name] = h5py.ExternalLink(target, "/")
    assert [stored.name for stored in list_arrays("a.h5")] == ["u", "entry/u", "gone"]
    assert_reads_as(open_array("a.h5"), FRAMES + 1, boxes=0)
    assert_reads_as(open_array("a.h5", "entry/u"), FRAMES, boxes=0)


def test_raw_storage_in_another_file():
    FRAMES.tofile("frames.raw")
    write("a.h5", None, shape=(5,), dtype="f4", external=[("frames.raw", 4, h5py.h5f.UNLIMITED)])
    assert_reads_as(stored := open_array("a.h5"), FRAMES[1:], boxes=2)
    os.truncate("frames.raw", 20)
    with pytest.raises(OSError, match=r"frames\.raw has changed"):
        read(stored)
    with pytest.raises(OSError, match=r"frames\.raw, which is truncated"):
        open_array("a.h5")


@pytest.mark.parametrize("key", [b"units", b"coordinates"])
def test_a_label_of_a_type_that_numpy_lacks_is_ignored(key):
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset("x", data=FRAMES)
        h5py.h5a.create(dataset.id, key, h5py.h5t.UNIX_D32LE, h5py.h5s.create(h5py.h5s.SCALAR))
    assert_reads_as(open_array("a.h5"), FRAMES)
