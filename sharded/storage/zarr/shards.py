"""Finds a chunk inside a file of Zarr's sharding codec, which holds several chunks and their index."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.sharding.box import Box, Shape
from sharded.storage.byte_ranges import read_exactly

ABSENT = 2**64 - 1
CHECKSUM_BYTES = 4
BYTES, CRC32C = {"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}


@dataclass(frozen=True)
class ShardIndex:
    """The layout of the table in a shard that gives each chunk's offset and length."""

    chunks: Shape
    counts: Shape
    """Of the chunks in one file, along each axis."""
    at_end: bool
    has_checksum: bool

    @classmethod
    def of(cls, codecs: Sequence[dict[str, Any]], shards: Shape) -> ShardIndex | None:
        """None unless sharding is the only one of an array's `codecs`, and its index has a usual encoding."""
        if [codec.get("name") for codec in codecs] != ["sharding_indexed"]:
            return None
        configuration = codecs[0]["configuration"]
        if (index_codecs := list(configuration["index_codecs"])) not in ([BYTES], [BYTES, CRC32C]):
            return None
        chunks = tuple(configuration["chunk_shape"])
        counts = tuple(outer // inner for outer, inner in zip(shards, chunks))
        return cls(chunks, counts, configuration["index_location"] == "end", CRC32C in index_codecs)

    @property
    def nbytes(self) -> int:
        return 16 * math.prod(self.counts) + CHECKSUM_BYTES * self.has_checksum

    def read(self, fd: int) -> np.ndarray:
        size = os.fstat(fd).st_size
        encoded = np.empty(min(size, self.nbytes), np.uint8)
        read_exactly(fd, encoded.data, size - len(encoded) if self.at_end else 0)
        return self.decode(encoded, size)

    def decode(self, encoded: np.ndarray, size: int) -> np.ndarray:
        """The offset and length of every chunk, each of which is checked to lie inside a shard of this size."""
        import numcodecs

        if len(encoded) < self.nbytes:
            raise ValueError("its shard is truncated")
        decoded = numcodecs.CRC32C(location="end").decode(encoded) if self.has_checksum else encoded
        table = decoded.view("<u8").reshape(*self.counts, 2)
        offsets, lengths = table.reshape(-1, 2).T
        is_outside = (np.maximum(offsets, lengths) > size) | (offsets + lengths > size)
        if (is_outside & (offsets & lengths != ABSENT)).any():
            raise ValueError("its shard is truncated")
        return table

    def encode(self, table: np.ndarray) -> bytes:
        import numcodecs

        return bytes(numcodecs.CRC32C(location="end").encode(table.tobytes())) if self.has_checksum else table.tobytes()

    def locate(self, table: np.ndarray, chunk: Box) -> tuple[int, int] | None:
        place = tuple(span.start // length % count for span, length, count in zip(chunk, self.chunks, self.counts))
        offset, length = table[place].tolist()
        return None if offset == length == ABSENT else (offset, length)
