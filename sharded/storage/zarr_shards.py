"""Finds a chunk inside a file of Zarr's sharding codec, which holds several chunks and their index."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.sharding.box import Box, Shape
from sharded.storage.runs import read_exactly

ABSENT = 2**64 - 1
CHECKSUM_BYTES = 4
USUAL_INDEX_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]


@dataclass(frozen=True)
class ShardIndex:
    chunks: Shape
    counts: Shape
    """Of the chunks in one file, along each axis."""
    at_end: bool

    @classmethod
    def of(cls, configuration: dict[str, Any], shards: Shape) -> ShardIndex | None:
        """None unless the index has the usual encoding."""
        if list(configuration["index_codecs"]) != USUAL_INDEX_CODECS:
            return None
        chunks = tuple(configuration["chunk_shape"])
        counts = tuple(outer // inner for outer, inner in zip(shards, chunks))
        return cls(chunks, counts, configuration["index_location"] == "end")

    @property
    def nbytes(self) -> int:
        return 16 * math.prod(self.counts) + CHECKSUM_BYTES

    def read(self, fd: int) -> np.ndarray:
        """The offset and length of every chunk in the file."""
        from numcodecs import CRC32C

        size = os.fstat(fd).st_size
        if size < self.nbytes:
            raise ValueError("its shard is truncated")
        encoded = np.empty(self.nbytes, np.uint8)
        read_exactly(fd, encoded.data, size - self.nbytes if self.at_end else 0)
        return CRC32C(location="end").decode(encoded).view("<u8").reshape(*self.counts, 2)

    def locate(self, table: np.ndarray, chunk: Box) -> tuple[int, int] | None:
        cell = tuple(span.start // length % count for span, length, count in zip(chunk, self.chunks, self.counts))
        offset, length = table[cell].tolist()
        return None if offset == length == ABSENT else (offset, length)
