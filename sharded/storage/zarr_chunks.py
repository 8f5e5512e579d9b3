"""The chunk files of a local Zarr array with a plain codec chain, handled without zarr's event loop."""

from __future__ import annotations

import functools
import json
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.sharding.box import Box, Shape
from sharded.storage.flat import make_native
from sharded.storage.stored import WINDOW_BYTES, bytes_of, native
from sharded.storage.zarr_shards import ShardIndex

BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
V2_COMPRESSORS = ("zstd", "blosc", "gzip", "zlib", "lz4", "bz2", "lzma")
V3_CHAINS = (["bytes"], ["bytes", "zstd"], ["bytes", "blosc"], ["bytes", "gzip"])
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


@dataclass(frozen=True)
class ChunkFiles:
    """A file for each chunk or shard of chunks. A chunk is row-major bytes under at most one compressor."""

    folder: str
    chunks: Shape
    file_dtype: np.dtype
    compressor: str | None
    """A numcodecs configuration, as JSON."""
    fill: bytes | None
    """One native item that stands for every item of an absent chunk. None if the array declares none."""
    prefix: tuple[str, ...]
    separator: str
    """Joins the prefix and a file's coordinates into its name."""
    file_shape: Shape
    index: ShardIndex | None

    @classmethod
    def of(cls, array: Any, folder: str) -> ChunkFiles | None:
        """For a `zarr.Array`, or None if only zarr itself can handle its chunks."""
        if array.dtype.kind not in "biufcmM":
            return None
        encoding = _v2_encoding(array) if array.metadata.zarr_format == 2 else _v3_encoding(array)
        if encoding is None:
            return None
        fill = None if array.fill_value is None else np.array(array.fill_value, native(array.dtype)).tobytes()
        return cls(folder, array.chunks, fill=fill, file_shape=array.shards or array.chunks, **encoding)

    def file_of(self, chunk: Box) -> str:
        cell = (str(span.start // length) for span, length in zip(chunk, self.file_shape))
        return os.path.join(self.folder, self.separator.join((*self.prefix, *cell)) or "0")

    def decode(self, encoded: memoryview, out: np.ndarray) -> None:
        """Into a C-contiguous array with the full shape of a chunk."""
        memory = bytes_of(out)
        codec = self.compressor and _codec(self.compressor)
        if codec and _declared_size(codec.codec_id, encoded) == len(memory):
            codec.decode(encoded, memory)
        else:  # numcodecs would not notice that it filled only part of `out`
            decoded = memoryview(codec.decode(encoded)).cast("B") if codec else encoded
            if len(decoded) != len(memory):
                raise ValueError(f"it holds {len(decoded):,} bytes instead of {len(memory):,}")
            memory[:] = decoded
        make_native(out, self.file_dtype)

    def encode(self, chunk: np.ndarray) -> bytes | memoryview:
        """From a C-contiguous array with the full shape of a chunk."""
        chunk = chunk.astype(self.file_dtype, copy=False)
        if self.compressor is None:
            return bytes_of(chunk)
        if chunk.nbytes >= WINDOW_BYTES:
            _let_malloc_keep_buffers()
        return _codec(self.compressor).encode(chunk.reshape(-1))

    def fill_item(self, dtype: np.dtype) -> np.ndarray:
        return np.frombuffer(self.fill or bytes(dtype.itemsize), dtype).reshape(())

    def is_all_fill(self, chunk: np.ndarray) -> bool:
        """Bit for bit, so that the sign of a zero survives."""
        memory = bytes_of(chunk)
        if self.fill is None or memory[: chunk.itemsize] != self.fill or memory[-chunk.itemsize :] != self.fill:
            return False
        words = np.frombuffer(memory, f"u{min(8, chunk.itemsize)}").reshape(chunk.size, -1)
        return bool((words == words[0]).all())


def _v2_encoding(array: Any) -> dict[str, Any] | None:
    config = array.compressors[0].get_config() if array.compressors else None
    if array.filters or array.order != "C" or (config and config["id"] not in V2_COMPRESSORS):
        return None
    return {
        "file_dtype": array.dtype,
        "compressor": config and json.dumps(config),
        "prefix": (),
        "separator": array.metadata.dimension_separator,
        "index": None,
    }


def _v3_encoding(array: Any) -> dict[str, Any] | None:
    metadata = array.metadata.to_dict()
    codecs, keys, index = metadata["codecs"], metadata["chunk_key_encoding"], None
    if keys["name"] not in ("default", "v2") or metadata.get("storage_transformers"):
        return None
    if array.shards:
        sharding = codecs[0]["configuration"]
        codecs, index = sharding["codecs"], ShardIndex.of(sharding, array.shards)
        if index is None:
            return None
    if [codec["name"] for codec in codecs] not in V3_CHAINS:
        return None
    is_big = codecs[0].get("configuration", {}).get("endian") == "big"
    return {
        "file_dtype": array.dtype.newbyteorder(">" if is_big else "<"),
        "compressor": _numcodecs_config(codecs[1]) if len(codecs) > 1 else None,
        "prefix": ("c",) if keys["name"] == "default" else (),
        "separator": keys["configuration"]["separator"],
        "index": index,
    }


def _numcodecs_config(codec: dict[str, Any]) -> str:
    config = {"id": codec["name"], **codec["configuration"]}
    if codec["name"] == "blosc":
        config["shuffle"] = BLOSC_SHUFFLES.index(config["shuffle"])
    return json.dumps(config)


@functools.cache
def _let_malloc_keep_buffers() -> None:
    """Spares each encoding the page faults of fresh memory, which can take as long as the encoding.

    numcodecs allocates two buffers for each chunk. glibc gives freed memory back above twice the largest
    block under 32 MiB that it has seen freed, so one such block, never touched, lets it reuse them.
    """
    np.empty(31 << 20, np.uint8)


@functools.lru_cache(maxsize=32)
def _codec(config: str) -> Any:
    import numcodecs

    numcodecs.blosc.use_threads = False  # as zarr sets it; the devices already fill the cores
    return numcodecs.get_codec(json.loads(config))


def _declared_size(codec: str, encoded: memoryview) -> int | None:
    """The decoded size that a frame's header gives, if it does."""
    if codec == "blosc":
        if len(encoded) < 16 or int.from_bytes(encoded[12:16], "little") > len(encoded):
            raise ValueError("it is truncated")  # Blosc would read past the end
        return int.from_bytes(encoded[4:8], "little")
    if codec != "zstd" or len(encoded) < 5 or encoded[:4] != ZSTD_MAGIC:
        return None
    flags = encoded[4]  # RFC 8878, section 3.1.1.1
    single_segment = flags >> 5 & 1
    start = 6 - single_segment + (0, 1, 2, 4)[flags & 3]
    length = (single_segment, 2, 4, 8)[flags >> 6]
    return int.from_bytes(encoded[start : start + length], "little") + 256 * (length == 2) if length else None
