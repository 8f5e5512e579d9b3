"""Makes zarr stop at a chunk that inflates beyond its shape, which the versions for Python 3.11 do not."""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numcodecs.abc
import zarr
from numcodecs.compat import ensure_contiguous_ndarray
from zarr.abc.codec import BytesBytesCodec
from zarr.codecs import ShardingCodec

from sharded.storage.compressors import COMPRESSORS, compressor_for, decompress
from sharded.storage.stored import bytes_of
from sharded.storage.zarr.codecs import chain_of, is_third_party, most_chunk_bytes
from sharded.storage.zarr.grid import largest_file


def with_limits(array: Any) -> Any:
    """The same `zarr.Array`, for reading only."""
    metadata, itemsize = array.metadata, array.dtype.itemsize
    elements = math.prod(largest_file(array))
    if metadata.zarr_format == 3:
        metadata = replace(metadata, codecs=_limit_v3(metadata.codecs, elements, itemsize))
    else:
        limit = most_chunk_bytes(chain_of(metadata), elements, itemsize)
        compressor, *filters = (_limit_v2(codec, limit) for codec in (metadata.compressor, *(metadata.filters or ())))
        metadata = replace(metadata, compressor=compressor, filters=filters or None)
    return zarr.Array(zarr.AsyncArray(metadata, array.store_path))


def _limit_v2(codec: Any, limit: int) -> Any:
    is_known = codec is not None and codec.codec_id in COMPRESSORS and not is_third_party(type(codec))
    return _Limited(codec, limit) if is_known else codec


def _limit_v3(codecs: Sequence[Any], elements: int, itemsize: int) -> tuple[Any, ...]:
    limit = most_chunk_bytes([codec.to_dict() for codec in codecs], elements, itemsize)
    limited = []
    for codec in codecs:
        described = codec.to_dict()
        name = described["name"].removeprefix("numcodecs.")
        if isinstance(codec, ShardingCodec):
            codec = replace(codec, codecs=_limit_v3(codec.codecs, math.prod(codec.chunk_shape), itemsize))
        elif name in COMPRESSORS and not is_third_party(type(codec)):
            settings = described["configuration"] if name == "lzma" else {}  # the others' frames say all
            codec = _LimitedV3(codec, _Limited(compressor_for(json.dumps({"id": name, **settings})), limit))
        limited.append(codec)
    return tuple(limited)


class _Limited(numcodecs.abc.Codec):
    codec_id = "limited"

    def __init__(self, codec: Any, limit: int) -> None:
        self.codec, self.limit = codec, limit

    def encode(self, buf: Any) -> Any:
        return self.codec.encode(buf)

    def decode(self, buf: Any, out: Any = None) -> Any:
        return decompress(self.codec, bytes_of(ensure_contiguous_ndarray(buf)), self.limit)


@dataclass(frozen=True, eq=False)
class _LimitedV3(BytesBytesCodec):
    original: Any
    limited: _Limited
    is_fixed_size = False

    async def _decode_single(self, encoded: Any, spec: Any) -> Any:
        decoded = await asyncio.to_thread(self.limited.decode, encoded.as_numpy_array())
        return spec.prototype.buffer.from_bytes(decoded)

    def compute_encoded_size(self, length: int, spec: Any) -> int:
        return self.original.compute_encoded_size(length, spec)

    def to_dict(self) -> Any:
        return self.original.to_dict()
