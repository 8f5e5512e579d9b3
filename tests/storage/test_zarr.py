import functools
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc

import numcodecs
import numpy as np
import pytest
import zarr
import zstandard
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, ShardingCodec, TransposeCodec, ZstdCodec

from sharded.storage import list_arrays, open_array
from sharded.storage.zarr import stamps
from sharded.storage.zarr.read import PlainZarrArray
from tests.storage.reading import assert_reads_as, read, sample, save

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")

ARRAY = sample((11, 10), "i4")
PLAIN = {
    "default": {},
    "uncompressed": {"compressors": None},
    "checksum": {"compressors": ZstdCodec(level=5, checksum=True)},
    "blosc": {"compressors": BloscCodec(cname="lz4", shuffle="bitshuffle")},
    "gzip": {"compressors": GzipCodec()},
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "dots": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "v2 keys": {"chunk_key_encoding": {"name": "v2"}},
    "shards": {"shards": (8, 6)},
    "sparse shards": {"shards": {"shape": (12, 6), "index_location": "start"}, "compressors": None},
    "v2": {"zarr_format": 2},
    "v2 nested": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "v2 blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    **{f"v2 {name}": {"zarr_format": 2, "compressors": {"id": name}} for name in ("lz4", "zlib", "bz2", "lzma")},
    "unchecked shards": {
        "serializer": ShardingCodec(chunk_shape=(4, 3), index_codecs=[BytesCodec()]),
        "compressors": None,
    },
}
OTHER = {
    "transposed shards": {"shards": (8, 6), "filters": TransposeCodec(order=(1, 0))},
    "index first": {"shards": {"shape": (8, 6), "index_location": "start"}, "filters": TransposeCodec(order=(1, 0))},
    "transposed": {"filters": TransposeCodec(order=(1, 0))},
    "crc": {"compressors": [ZstdCodec(), Crc32cCodec()]},
    "v2 fortran": {"zarr_format": 2, "order": "F"},
    "v2 delta": {"zarr_format": 2, "filters": [numcodecs.Delta("i4")]},
    "v2 compressing filter": {"zarr_format": 2, "filters": [numcodecs.Zlib()], "compressors": None},
}
LAYOUTS = PLAIN | OTHER


def create(path, layout="default"):
    array = zarr.create_array(path, shape=ARRAY.shape, dtype="i4", chunks=(4, 3), fill_value=-7, **LAYOUTS[layout])
    array[:8] = ARRAY[:8]
    return array


@pytest.mark.parametrize("layout", LAYOUTS)
def test_codecs_and_absent_chunks(tmp_path, layout):
    array = create(tmp_path, layout)
    stored = open_array(tmp_path)
    assert isinstance(stored, PlainZarrArray) == (layout in PLAIN)
    assert (stored.chunks, stored.format) == ((4, 3), f"Zarr v{array.metadata.zarr_format}")
    assert_reads_as(stored, array[...], boxes=8)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", ["?", "u1", "f2", ">f8", "c8", "M8[s]", "m8[ns]", "U3", "S2", "i2,f4"])
def test_dtypes(tmp_path, dtype, zarr_format):
    array = zarr.create_array(tmp_path, shape=(9,), dtype=np.dtype(dtype), chunks=(4,), zarr_format=zarr_format)
    array[:6] = sample(6, dtype)
    assert_reads_as(open_array(tmp_path), array[...], boxes=3)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(("shape", "chunks"), [((), ()), ((0, 3), (1, 3)), ((5,), (99,)), ((70_000,), (30_000,))])
def test_shapes(tmp_path, shape, chunks, zarr_format):
    array = np.asarray(sample(shape))
    zarr.create_array(tmp_path, data=array, chunks=chunks, zarr_format=zarr_format)
    assert_reads_as(open_array(tmp_path), array, boxes=3)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_groups(tmp_path, zarr_format):
    group = zarr.create_group(tmp_path, zarr_format=zarr_format)
    with pytest.raises(ValueError, match="holds no arrays"):
        open_array(tmp_path)
    group.create_array("deep/u", data=ARRAY)
    assert open_array(tmp_path).name == "deep/u"
    group.create_array("v", data=ARRAY + 1)
    assert [array.name for array in list_arrays(tmp_path)] == ["deep/u", "v"]
    assert_reads_as(open_array(tmp_path, "/deep/u"), ARRAY, boxes=2)
    assert_reads_as(open_array(tmp_path / "v"), ARRAY + 1, boxes=2)
    with pytest.raises(ValueError, match="name one of deep/u, v"):
        open_array(tmp_path)
    for unknown in ("w", "deep", "../v"):
        with pytest.raises(KeyError, match="it has deep/u, v"):
            open_array(tmp_path, unknown)


def test_a_file_url(tmp_path):
    create(tmp_path / "a b")
    assert open_array((tmp_path / "a b").as_uri()) == open_array(tmp_path / "a b")


@pytest.fixture
def url(tmp_path):
    """That of `tmp_path`, on the loopback interface."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket.listen(64)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_loopback_url(tmp_path, url):
    expected = create(tmp_path / "a.zarr")[...]
    zarr.create_group(tmp_path / "g.zarr").create_array("u", data=ARRAY)
    assert_reads_as(open_array(f"{url}/a.zarr"), expected, boxes=2)
    assert_reads_as(open_array(f"{url}/g.zarr", "u"), ARRAY, boxes=2)
    with pytest.raises(FileNotFoundError, match=r"absent\.zarr"):
        open_array(f"{url}/absent.zarr")


def spoil(folder, name):
    """Gives an array a type that zarr lacks, in its own metadata and in its group's."""
    for file in (*folder.glob(f"{name}/*zar*"), *folder.glob("zarr.json"), *folder.glob(".zmetadata")):
        file.write_text(file.read_text().replace('"uint8"', '"odd"').replace('"|u1"', '"odd"'))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("consolidated", [False, True])
def test_an_odd_member_hides_no_other(tmp_path, url, consolidated, zarr_format):
    group = zarr.create_group(tmp_path / "g", zarr_format=zarr_format)
    for name, dtype in (("odd", "u1"), ("deep/u", "i4")):
        group.create_array(name, data=ARRAY.astype(dtype))
    if consolidated:
        zarr.consolidate_metadata(tmp_path / "g")
    spoil(tmp_path / "g", "odd")
    for path in (tmp_path / "g", f"{url}/g"):
        assert_reads_as(open_array(path, "deep/u"), ARRAY, boxes=0)
        with pytest.raises(OSError, match="odd"):
            open_array(path, "odd")
        assert [array.name for array in list_arrays(path)] == ["deep/u", "odd"]


def test_a_save_beside_an_odd_member_warns_of_stale_metadata(tmp_path):
    save(tmp_path / "g", ARRAY.astype("u1"), name="odd")
    spoil(tmp_path / "g", "odd")
    with pytest.warns(UserWarning, match="is saved, but the consolidated metadata"):
        save(tmp_path / "g", ARRAY, name="u")
    assert_reads_as(open_array(tmp_path / "g", "u"), ARRAY, boxes=0)


def test_the_consolidated_metadata_of_a_local_subgroup_is_not_trusted(tmp_path):
    zarr.create_group(tmp_path)
    save(tmp_path / "deep", ARRAY, name="u")
    zarr.create_array(tmp_path / "deep/u", data=ARRAY[:3], overwrite=True)
    assert_reads_as(open_array(tmp_path), ARRAY[:3], boxes=0)


@pytest.mark.parametrize("damage", ["emptied", "cut", "too few items"])
@pytest.mark.parametrize("layout", ["default", "uncompressed", "checksum", "blosc", "gzip", "crc"])
def test_a_corrupt_chunk_is_named(tmp_path, layout, damage):
    create(tmp_path / "a", layout)
    zarr.create_array(tmp_path / "small", data=ARRAY[0], **LAYOUTS[layout])
    chunk = tmp_path / "a/c/1/2"
    small = (tmp_path / "small/c/0").read_bytes()
    chunk.write_bytes({"emptied": b"", "cut": chunk.read_bytes()[:-5], "too few items": small}[damage])
    with pytest.raises(OSError, match=r"chunk \(1, 2\) of .*/a is corrupt"):
        read(open_array(tmp_path / "a"))


@pytest.mark.parametrize("kept", [0, 3, 68, -5])
@pytest.mark.parametrize("layout", ["shards", "sparse shards", "transposed shards", "index first"])
def test_a_truncated_shard(tmp_path, layout, kept):
    create(tmp_path, layout)
    os.truncate(tmp_path / "c/0/1", kept % os.path.getsize(tmp_path / "c/0/1"))
    with pytest.raises(OSError, match=r"chunk \(., [23]\) of .* is corrupt"):
        read(open_array(tmp_path))


@pytest.mark.parametrize("scanned", [stamps.MAX_SCANNED_FILES, 2])
@pytest.mark.parametrize("layout", ["default", "v2", "shards", "transposed shards"])
@pytest.mark.parametrize(("rows", "value"), [(slice(1), 5), (slice(8), -7), (slice(9, 10), 5)])
def test_a_chunk_rewritten_deleted_or_added_after_the_open(tmp_path, monkeypatch, scanned, layout, rows, value):
    monkeypatch.setattr(stamps, "MAX_SCANNED_FILES", scanned)
    array = create(tmp_path, layout)
    stored = open_array(tmp_path)
    array[rows] = value
    with pytest.raises(OSError, match="has changed since it was opened"):
        read(stored)
    assert open_array(tmp_path) != stored
    np.testing.assert_array_equal(read(open_array(tmp_path)), array[...])


def test_bad_metadata(tmp_path):
    create(tmp_path)
    file = tmp_path / "zarr.json"
    metadata = json.loads(file.read_text())
    huge_chunks = {"name": "regular", "configuration": {"chunk_shape": [10**9, 10**9]}}
    for change in ({"shape": [10**15, 10**15]}, {"chunk_grid": huge_chunks}):
        file.write_text(json.dumps(metadata | change))
        with pytest.raises(ValueError, match="absurd"):
            open_array(tmp_path)
    os.truncate(file, 30)
    with pytest.raises(OSError, match="cannot be read as Zarr"):
        open_array(tmp_path)


def test_strings_of_variable_length_are_refused(tmp_path):
    zarr.create_array(tmp_path, shape=(3,), dtype=str)
    with pytest.raises(ValueError, match="variable length"):
        open_array(tmp_path)


COMPRESSORS = ["zstd", "blosc", "gzip", "zlib", "lz4", "bz2", "lzma"]
ROUTES = {
    "v2": lambda name: {"zarr_format": 2, "compressors": {"id": name}},
    "v2 fortran": lambda name: {"zarr_format": 2, "compressors": {"id": name}, "order": "F"},
    "v2 filter": lambda name: {"zarr_format": 2, "filters": [numcodecs.get_codec({"id": name})], "compressors": None},
    "v3": lambda name: {"compressors": v3_codec(name)},
    "v3 transposed": lambda name: {"compressors": v3_codec(name), "filters": TransposeCodec(order=(1, 0))},
    "shards": lambda name: ROUTES["v3"](name) | {"shards": (200, 200)},
    "transposed shards": lambda name: ROUTES["v3 transposed"](name) | {"shards": (200, 200)},
}


def v3_codec(name):
    own = {"zstd": ZstdCodec(), "blosc": BloscCodec(), "gzip": GzipCodec()}
    if name not in own:
        pytest.importorskip("zarr.codecs.numcodecs")
    return own.get(name, {"name": f"numcodecs.{name}", "configuration": {}})


@functools.cache
def bomb(name):
    config = {"zlib": {"level": 6}, "gzip": {"level": 6}, "lzma": {"preset": 0}}.get(name, {})
    return bytes(numcodecs.get_codec({"id": name, **config}).encode(bytes(24 << 20)))


def as_shard(chunk):
    return chunk + bytes(numcodecs.CRC32C(location="end").encode(np.array([0, len(chunk)], "<u8")))


def assert_corrupt_in_little_memory(path):
    stored = open_array(path)
    tracemalloc.start()
    try:
        with pytest.raises(OSError, match=r"chunk \(0, 0\) of .* is corrupt"):
            read(stored)
        assert tracemalloc.get_traced_memory()[1] < 12 << 20  # lzma's dictionary takes 8 MiB
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:Numcodecs codecs are not")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_chunk_that_is_cut_huge_or_inflates_too_far(tmp_path, name, route):
    array = np.random.default_rng(0).integers(2**63, size=(200, 200))
    zarr.create_array(tmp_path, data=array, chunks=array.shape, **ROUTES[route](name))
    np.testing.assert_array_equal(read(open_array(tmp_path)), array)
    file = tmp_path / ("0.0" if "v2" in route else "c/0/0")
    pack, intact = (as_shard, file.read_bytes()[:-20]) if "shards" in route else (bytes, file.read_bytes())
    for content in (bomb(name), intact[:-1], intact[:9], intact[:1], b""):
        file.write_bytes(pack(content))
        assert_corrupt_in_little_memory(tmp_path)
    os.truncate(file, 1 << 26)
    assert_corrupt_in_little_memory(tmp_path)


@pytest.mark.parametrize("route", ["v3", "v3 transposed"])
@pytest.mark.parametrize("declared", [True, False])
def test_zstd_frames_as_other_programs_write_them(tmp_path, route, declared):
    array = sample((200, 200))
    array += array.T
    zarr.create_array(tmp_path, data=array, chunks=array.shape, **ROUTES[route]("zstd"))
    compress = zstandard.ZstdCompressor(write_content_size=declared, write_checksum=True).compress
    halves, skippable = compress(array[:50]) + compress(array[50:]), b"\x50\x2a\x4d\x18" + bytes(4)
    for content in (compress(array), halves, skippable + halves):
        (tmp_path / "c/0/0").write_bytes(content)
        np.testing.assert_array_equal(read(open_array(tmp_path)), array)
    huge = compress(bytes(32 << 20))
    for content in (huge, compress(array) + huge, skippable + huge, halves[:-2], compress(array[:50])):
        (tmp_path / "c/0/0").write_bytes(content)
        assert_corrupt_in_little_memory(tmp_path)


def test_a_filter_may_lengthen_a_chunk(tmp_path):
    array = sample(50_000, "i1")
    zarr.create_array(tmp_path, data=array, chunks=array.shape, zarr_format=2, filters=[numcodecs.AsType("f8", "i1")])
    np.testing.assert_array_equal(read(open_array(tmp_path)), array)


@pytest.mark.parametrize("layout", ["default", "shards", "transposed"])
@pytest.mark.parametrize("link", ["c/0/0", "c/0", "c"])
def test_chunks_behind_links(tmp_path, layout, link):
    expected = create(tmp_path / "a", layout)[...]
    (tmp_path / "a" / link).rename(tmp_path / "object")
    (tmp_path / "a" / link).symlink_to(tmp_path / "object")
    np.testing.assert_array_equal(read(open_array(tmp_path / "a")), expected)
    (tmp_path / "object").rename(tmp_path / "gone")
    with pytest.raises(OSError, match=r"chunk \(0, 0\) .* leads nowhere"):
        read(open_array(tmp_path / "a"))


@pytest.mark.parametrize("scanned", [stamps.MAX_SCANNED_FILES, 2])
@pytest.mark.parametrize("layout", ["v2", "shards", "transposed"])
def test_modes_and_backups_are_no_change(tmp_path, monkeypatch, scanned, layout):
    monkeypatch.setattr(stamps, "MAX_SCANNED_FILES", scanned)
    expected = create(tmp_path / "a", layout)[...]
    stored = open_array(tmp_path / "a")
    subprocess.run(["chmod", "-R", "g+w", tmp_path / "a"], check=True)
    shutil.copytree(tmp_path / "a", tmp_path / "backup", copy_function=os.link)
    if scanned > 2:
        (tmp_path / "a/.DS_Store").touch()
    assert_reads_as(stored, expected, boxes=1)


@pytest.mark.parametrize(("scanned", "how"), [(99, "copied"), (99, "renamed"), (2, "renamed"), (2, "written")])
def test_a_chunk_of_the_same_size_that_takes_the_place_of_another(tmp_path, monkeypatch, scanned, how):
    monkeypatch.setattr(stamps, "MAX_SCANNED_FILES", scanned)
    create(tmp_path, "uncompressed")
    os.utime(tmp_path / "c/0/0", (5, 5))
    os.utime(tmp_path / "c/0/1", (1, 1) if how == "copied" else (5, 5))
    stored = open_array(tmp_path)
    {"copied": shutil.copy2, "renamed": os.replace, "written": shutil.copyfile}[how](
        tmp_path / "c/0/1", tmp_path / "c/0/0"
    )
    with pytest.raises(OSError, match="has changed"):
        read(stored, (range(1), range(1)))


@pytest.mark.parametrize("dtype", ["M8[s]", "m8[D]", "f4", "?"])
def test_absent_chunks_without_a_fill_value(tmp_path, dtype):
    array = zarr.create_array(tmp_path, shape=(9,), dtype=dtype, chunks=(4,), zarr_format=2, fill_value=None)
    array[:4] = sample(4, dtype)
    assert_reads_as(open_array(tmp_path), array[...], boxes=2)


@pytest.mark.skipif(not hasattr(zarr.Array, "read_chunk_sizes"), reason="this zarr has only regular chunks")
@pytest.mark.parametrize("grid", [{"chunks": [[1, 1, 6, 3], [7, 3]]}, {"chunks": (1, 2), "shards": [[3, 8], [4, 6]]}])
def test_rectilinear_chunks(tmp_path, grid):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        array = zarr.create_array(tmp_path, shape=ARRAY.shape, dtype="i4", **grid)
        array[:8] = ARRAY[:8]
        stored, expected = open_array(tmp_path), array[...]
    assert_reads_as(stored, expected, boxes=8)
    (tmp_path / "c/1/1").unlink()
    with pytest.raises(OSError, match="has changed"):
        read(stored)


def test_codecs_that_the_program_registered_reach_another_process(tmp_path):
    program = """
import subprocess, sys, cloudpickle, numcodecs, numpy as np, zarr
from sharded.storage import ChunkCache, begin_save, open_array

class Mine(numcodecs.Zlib):
    codec_id = "mine"

class MineV3(zarr.codecs.GzipCodec):
    def to_dict(self):
        return {"name": "mine3", "configuration": {}}

    @classmethod
    def from_dict(cls, data):
        return cls()

def elsewhere(function):
    script = "import pickle, sys; pickle.load(sys.stdin.buffer)()"
    subprocess.run([sys.executable, "-c", script], input=cloudpickle.dumps(function), check=True)

numcodecs.register_codec(Mine)
zarr.registry.register_codec("mine3", MineV3)
values, box = np.arange(8.0), (range(8),)
drafts = [
    begin_save(sys.argv[1] + "/2", (8,), "f8", zarr_format=2, compressors=Mine()),
    begin_save(sys.argv[1] + "/3", (8,), "f8", compressors=MineV3()),
]
elsewhere(lambda: [draft.write(box, values) for draft in drafts])
for draft in drafts:
    draft.commit()
shards = zarr.create_array(sys.argv[1] + "/shards", shape=8, dtype="f8", chunks=(2,), shards=(4,), compressors=MineV3())
shards[:] = values
arrays = [open_array(f"{sys.argv[1]}/{name}") for name in ("shards", "2", "3")]

def check():
    for stored in arrays:
        stored.read(box, out := np.empty(8), ChunkCache(0))
        assert (out == values).all()

elsewhere(check)
"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
