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
from sharded.storage.stored import bytes_of

BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
V2_COMPRESSORS = ("zstd", "blosc", "gzip", "zlib", "lz4", "bz2", "lzma")
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


@dataclass(frozen=True)
class ChunkFiles:
    """One file for each chunk, which holds its bytes in row-major order under at most one compressor."""

    folder: str
    chunks: Shape
    file_dtype: np.dtype
    compressor: str | None
    """A numcodecs configuration, as JSON."""
    fill: bytes | None
    """One native item that stands for every item of an absent chunk. None if the array declares none."""
    prefix: tuple[str, ...]
    separator: str

    @classmethod
    def of(cls, array: Any, folder: str) -> ChunkFiles | None:
        """For a `zarr.Array`, or None if only zarr itself can handle its chunks."""
        dtype, metadata = array.dtype, array.metadata.to_dict()
        if dtype.kind not in "biufcmM":
            return None
        if metadata["zarr_format"] == 2:
            compressor = array.compressors[0].get_config() if array.compressors else None
            if array.filters or array.order != "C" or (compressor and compressor["id"] not in V2_COMPRESSORS):
                return None
            prefix: tuple[str, ...] = ()
            separator = metadata["dimension_separator"]
        else:
            serializer, *compressors = metadata["codecs"]
            keys = metadata["chunk_key_encoding"]
            if serializer["name"] != "bytes" or len(compressors) > 1 or keys["name"] not in ("default", "v2"):
                return None
            compressor = _numcodecs_config(compressors[0]) if compressors else None
            if (compressors and compressor is None) or metadata.get("storage_transformers"):
                return None
            dtype = dtype.newbyteorder(
                ">" if serializer.get("configuration", {}).get("endian") == "big" else "<"
            )
            prefix, separator = (
                ("c",) if keys["name"] == "default" else (),
                keys["configuration"]["separator"],
            )
        fill = (
            None
            if array.fill_value is None
            else np.array(array.fill_value, dtype.newbyteorder("=")).tobytes()
        )
        return cls(
            folder,
            array.chunks,
            dtype,
            json.dumps(compressor) if compressor else None,
            fill,
            prefix,
            separator,
        )

    def file_of(self, chunk: Box) -> str:
        cell = (str(span.start // length) for span, length in zip(chunk, self.chunks))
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
        return _codec(self.compressor).encode(chunk.reshape(-1))

    def fill_item(self, dtype: np.dtype) -> np.ndarray:
        return np.frombuffer(self.fill or bytes(dtype.itemsize), dtype).reshape(())

    def is_all_fill(self, chunk: np.ndarray) -> bool:
        """Bit for bit, so that the sign of a zero survives."""
        memory = bytes_of(chunk)
        if (
            self.fill is None
            or memory[: chunk.itemsize] != self.fill
            or memory[-chunk.itemsize :] != self.fill
        ):
            return False
        words = np.frombuffer(memory, f"u{min(8, chunk.itemsize)}").reshape(chunk.size, -1)
        return bool((words == words[0]).all())


def _numcodecs_config(codec: dict[str, Any]) -> dict[str, Any] | None:
    if codec["name"] not in ("zstd", "gzip", "blosc"):
        return None
    config = {"id": codec["name"], **codec["configuration"]}
    if codec["name"] == "blosc":
        config["shuffle"] = BLOSC_SHUFFLES.index(config["shuffle"])
    return config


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
