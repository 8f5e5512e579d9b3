"""Files keep bfloat16 and the float8 types."""

import json
import subprocess
import sys

import numpy as np
import pytest
import zarr

import sharded as sh
from tests.harness import normal, use

DTYPES = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]


@pytest.fixture(autouse=True)
def _runtime():
    use(2)


def assert_holds(x, value):
    assert x.dtype == value.dtype
    assert np.asarray(x).tobytes() == value.tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {"chunks": (4, 4)},
        {"zarr_format": 2},
        {"chunks": 2, "shards": 4, "name": "a/b"},
        {"compressors": zarr.codecs.BloscCodec()},
        {"compressors": [zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()]},  # only zarr itself handles these
    ],
)
def test_zarr(tmp_path, dtype, options):
    value = normal(7, 5).astype(dtype)
    for target in tmp_path / "x.zarr", zarr.storage.MemoryStore():
        sh.save(target, sh.asarray(value), **options)
        assert_holds(sh.load(target), value)


def test_a_chunk_of_negative_zeros_is_not_empty(tmp_path):
    value = np.full(4, -0.0, "bfloat16")
    sh.save(tmp_path, value, compressors=[zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()])
    assert_holds(sh.load(tmp_path), value)


def test_zarr_has_the_registered_name(tmp_path):
    value = normal(4).astype("bfloat16")
    sh.save(tmp_path / "x.zarr", value, compressors=None)
    metadata = json.loads((tmp_path / "x.zarr/zarr.json").read_text())
    assert (metadata["data_type"], metadata["fill_value"]) == ("bfloat16", 0)
    assert metadata["codecs"] == [{"name": "bytes", "configuration": {"endian": "little"}}]
    assert (tmp_path / "x.zarr/c/0").read_bytes() == value.tobytes()


@pytest.mark.parametrize(("fill", "endian"), [("NaN", "little"), ("0x7fc0", "big")])
def test_zarr_from_another_writer(tmp_path, fill, endian):
    metadata = {"zarr_format": 3, "node_type": "array", "shape": [4], "data_type": "bfloat16", "fill_value": fill}
    metadata["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": [2]}}
    metadata["chunk_key_encoding"] = {"name": "default"}
    metadata["codecs"] = [{"name": "bytes", "configuration": {"endian": endian}}]
    (tmp_path / "zarr.json").write_text(json.dumps(metadata))
    (tmp_path / "c").mkdir()
    (tmp_path / "c/0").write_bytes(b"".join(bits.to_bytes(2, endian) for bits in (0x3F80, 0xC020)))
    assert_holds(sh.load(tmp_path), np.array([1, -2.5, np.nan, np.nan], "bfloat16"))


def test_npy_keeps_the_dtype_and_opens_in_plain_numpy(tmp_path):
    for dtype in DTYPES:
        sh.save(path := tmp_path / f"{dtype}.npy", value := normal(7, 5).astype(dtype))
        assert_holds(sh.load(path), value)
        assert_holds(np.load(path).view(dtype), value)
    code = "import numpy, sys; assert all(numpy.load(path).shape == (7, 5) for path in sys.argv[1:])"
    subprocess.run([sys.executable, "-c", code, *tmp_path.glob("*.npy")], check=True)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_numpys_own_files_tell_bfloat16_from_opaque_bytes(tmp_path, write):
    value = normal(7, 5).astype("bfloat16")
    write(tmp_path / "x.npz", weights=value, opaque=value.view("V2"))
    assert_holds(sh.load(tmp_path / "x.npz", "weights"), value)
    assert sh.load(tmp_path / "x.npz", "opaque").dtype == "V2"
