import functools
import http.server
import json
import os
import threading

import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec

from sharded.storage import list_arrays, open_array, zarr_array
from sharded.storage.zarr_array import PlainZarrArray
from tests.storage.reading import assert_reads_as, read, sample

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
    "v2 lz4": {"zarr_format": 2, "compressors": numcodecs.LZ4()},
}
OTHER = {
    "transposed shards": {"shards": (8, 6), "filters": TransposeCodec(order=(1, 0))},
    "transposed": {"filters": TransposeCodec(order=(1, 0))},
    "crc": {"compressors": [ZstdCodec(), Crc32cCodec()]},
    "v2 fortran": {"zarr_format": 2, "order": "F"},
    "v2 delta": {"zarr_format": 2, "filters": [numcodecs.Delta("i4")]},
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


def test_a_loopback_url(tmp_path):
    pytest.importorskip("fsspec")
    pytest.importorskip("aiohttp")
    expected = create(tmp_path / "a.zarr")[...]
    zarr.create_group(tmp_path / "g.zarr").create_array("u", data=ARRAY)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket.listen(64)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            assert_reads_as(open_array(f"{url}/a.zarr"), expected, boxes=2)
            assert_reads_as(open_array(f"{url}/g.zarr", "u"), ARRAY, boxes=2)
            with pytest.raises(FileNotFoundError, match=r"absent\.zarr"):
                open_array(f"{url}/absent.zarr")
        finally:
            server.shutdown()


@pytest.mark.parametrize("damage", ["emptied", "cut", "too few items"])
@pytest.mark.parametrize("layout", ["default", "uncompressed", "blosc", "gzip", "crc"])
def test_a_corrupt_chunk_is_named(tmp_path, layout, damage):
    create(tmp_path / "a", layout)
    zarr.create_array(tmp_path / "small", data=ARRAY[0], **LAYOUTS[layout])
    chunk = tmp_path / "a/c/1/2"
    small = (tmp_path / "small/c/0").read_bytes()
    chunk.write_bytes({"emptied": b"", "cut": chunk.read_bytes()[:-5], "too few items": small}[damage])
    with pytest.raises(OSError, match=r"chunk \(1, 2\) of .*/a is corrupt"):
        read(open_array(tmp_path / "a"))


@pytest.mark.parametrize("kept", [3, -5])
@pytest.mark.parametrize("layout", ["shards", "sparse shards"])
def test_a_truncated_shard(tmp_path, layout, kept):
    create(tmp_path, layout)
    os.truncate(tmp_path / "c/0/1", kept % os.path.getsize(tmp_path / "c/0/1"))
    with pytest.raises(OSError, match=r"chunk \(., [23]\) of .* is corrupt"):
        read(open_array(tmp_path))


@pytest.mark.parametrize("scanned", [zarr_array.MAX_SCANNED_FILES, 2])
@pytest.mark.parametrize("layout", ["default", "v2", "shards", "transposed shards"])
@pytest.mark.parametrize(("rows", "value"), [(slice(1), 5), (slice(8), -7), (slice(9, 10), 5)])
def test_a_chunk_rewritten_deleted_or_added_after_the_open(tmp_path, monkeypatch, scanned, layout, rows, value):
    monkeypatch.setattr(zarr_array, "MAX_SCANNED_FILES", scanned)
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
