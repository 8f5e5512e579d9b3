"""The chunk files of a local Zarr array with a plain codec chain, handled without zarr's event loop."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from sharded.kernels.dtypes import is_ml_float, kind_of
from sharded.sharding.box import Box, Shape, as_slices, blocks, fit_block, part_of, shape_of, whole
from sharded.storage.compressors import COMPRESSORS, compress, compressor_for, decompress_into, zstd_compressor
from sharded.storage.flat import make_native
from sharded.storage.grid import chunk_coordinates
from sharded.storage.stored import bytes_of, native
from sharded.storage.zarr.codecs import RegisteredCodecs, chain_of
from sharded.storage.zarr.grid import is_rectilinear
from sharded.storage.zarr.shards import ShardIndex

BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
V3_CHAINS = (["bytes"], ["bytes", "zstd"], ["bytes", "blosc"], ["bytes", "gzip"])
STREAMED_BYTES = 2 << 20


@dataclass(frozen=True)
class ChunkFiles:
    """The files of an array's chunks or shards, where a chunk is row-major bytes under at most one compressor."""

    folder: str
    chunks: Shape
    file_dtype: np.dtype
    compressor: str | None
    """A numcodecs configuration, as JSON."""
    fill: bytes | None
    """One native item that stands for every item of an absent chunk. None if the array declares none."""
    key: str
    """A file's name, with `{}` for each of its coordinates."""
    file_shape: Shape
    index: ShardIndex | None

    @classmethod
    def of(cls, array: Any, folder: str) -> ChunkFiles | None:
        """For a `zarr.Array`, or None if only zarr itself can handle its chunks."""
        if kind_of(array.dtype) not in "biufcmM" or is_rectilinear(array) or RegisteredCodecs.of(array).classes:
            return None
        metadata, chain, index = array.metadata, chain_of(array.metadata), None
        if metadata.zarr_format == 2:
            if array.filters or array.order != "C" or any(codec["id"] not in COMPRESSORS for codec in chain):
                return None
            file_dtype, compressor = array.dtype, json.dumps(chain[0]) if chain else None
        else:
            if metadata.chunk_key_encoding.name not in ("default", "v2") or metadata.storage_transformers:
                return None
            if array.shards and (index := ShardIndex.of(chain, array.shards)):
                chain = chain[0]["configuration"]["codecs"]
            if [codec["name"] for codec in chain] not in V3_CHAINS:
                return None
            is_big = chain[0].get("configuration", {}).get("endian") == "big"
            file_dtype = array.dtype.newbyteorder(">" if is_big else "<")
            compressor = _numcodecs_config(chain[1]) if len(chain) > 1 else None
        fill = None if array.fill_value is None else np.array(array.fill_value, native(array.dtype)).tobytes()
        key = metadata.encode_chunk_key((0,) * array.ndim).replace("0", "{}", array.ndim)
        return cls(folder, array.chunks, file_dtype, compressor, fill, key, array.shards or array.chunks, index)

    def file_of(self, chunk: Box) -> str:
        return f"{self.folder}/{self.key.format(*chunk_coordinates(chunk, self.file_shape))}"

    def decode(self, encoded: memoryview, out: np.ndarray) -> None:
        """Into a C-contiguous array with the full shape of a chunk."""
        decompress_into(self.compressor and compressor_for(self.compressor), encoded, bytes_of(out))
        make_native(out, self.file_dtype)

    def window(self, memory: int | None) -> Shape:
        """How much of a chunk is encoded at a time.

        Streaming lets a chunk take most of a device's `memory`, but zstd is quicker when it sees all of its input.
        """
        codec = self.compressor and json.loads(self.compressor)["id"]
        is_large = memory is not None and math.prod(self.chunks) * self.file_dtype.itemsize > memory // 8
        if codec is None or (codec == "zstd" and is_large):
            return self._window_of(STREAMED_BYTES if memory is None else min(STREAMED_BYTES, memory // 32))
        return self.chunks

    def _window_of(self, nbytes: int) -> Shape:
        return fit_block(self.chunks, nbytes // self.file_dtype.itemsize)

    def encode(self, chunk: np.ndarray, window: Shape, file: BinaryIO) -> None:
        """`chunk` may have any strides, and be clipped by the array's edge."""
        parts = self._dense_windows(chunk, window)
        if self.compressor is None:
            file.writelines(map(bytes_of, parts))
        elif window == self.chunks:
            items = next(parts).reshape(-1)  # a codec wants a buffer, and Blosc its size of item
            file.write(
                compress(self.compressor, items.view(f"u{items.itemsize}") if is_ml_float(items.dtype) else items)
            )
        else:
            nbytes, at_once = (math.prod(shape) * self.file_dtype.itemsize for shape in (self.chunks, window))
            with zstd_compressor(self.compressor).stream_writer(file, nbytes, at_once, closefd=False) as stream:
                for part in parts:
                    stream.write(bytes_of(part))

    def _dense_windows(self, chunk: np.ndarray, window: Shape) -> Iterator[np.ndarray]:
        for box in blocks(whole(self.chunks), window):
            part = part_of(chunk, box)
            if part.shape == shape_of(box):
                yield np.asarray(part, self.file_dtype, order="C")
            else:
                padded = np.full(shape_of(box), self.fill_item(chunk.dtype), self.file_dtype)
                padded[as_slices(whole(part.shape))] = part
                yield padded

    def fill_item(self, dtype: np.dtype) -> np.ndarray:
        if self.fill is None:  # zarr's own default
            return np.array("NaT" if dtype.kind in "mM" else 0, dtype)
        return np.frombuffer(self.fill, dtype).reshape(())

    def is_all_fill(self, chunk: np.ndarray) -> bool:
        """Bit for bit, so that the sign of a zero survives."""
        if self.fill is None or np.asarray(chunk[(0,) * chunk.ndim]).tobytes() != self.fill:
            return False
        word = f"u{min(8, chunk.itemsize)}"
        fill = np.frombuffer(self.fill, word)
        boxes = blocks(whole(chunk.shape), self._window_of(STREAMED_BYTES))
        windows = (np.ascontiguousarray(chunk[as_slices(box)]) for box in boxes)
        return all((np.frombuffer(bytes_of(window), word).reshape(-1, len(fill)) == fill).all() for window in windows)


def _numcodecs_config(codec: dict[str, Any]) -> str:
    config = {"id": codec["name"], **codec["configuration"]}
    if codec["name"] == "blosc":
        config["shuffle"] = BLOSC_SHUFFLES.index(config["shuffle"])
    return json.dumps(config)
