"""The compressors of numcodecs. A damaged chunk is stopped before it outgrows its declared size."""

from __future__ import annotations

import functools
import importlib
import io
import json
import zlib
from contextlib import suppress
from typing import Any

COMPRESSORS = ("zstd", "blosc", "gzip", "zlib", "lz4", "bz2", "lzma")
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
UNDECLARED = -1
ZSTD_SMALL_BYTES = 256 << 10
"""Up to this size zstd has settings of its own for each level."""


@functools.lru_cache(maxsize=32)
def compressor_for(config: str) -> Any:
    """The codec of a numcodecs configuration in JSON."""
    import numcodecs

    numcodecs.blosc.use_threads = False  # as zarr sets it; the devices already fill the cores
    return numcodecs.get_codec(json.loads(config))


def compress(config: str, items: Any) -> Any:
    """A 1-d array, with the codec of a numcodecs configuration in JSON."""
    if items.nbytes > ZSTD_SMALL_BYTES and (own := json.loads(config))["id"] == "zstd" and not own.get("level"):
        return zstd_compressor(config).compress(items.view("u1"))
    return compressor_for(config).encode(items)


def zstd_compressor(config: str) -> Any:
    """Level 0 leaves the effort to the writer.

    zstd would take level 3. With that level's window and shortest match but level 1's search, arrays of numbers come
    out up to about 7% longer, in about 60% of the time.
    """
    import zstandard

    own = json.loads(config)
    if own.get("level"):
        return zstandard.ZstdCompressor(own["level"], write_checksum=own.get("checksum"))
    settings = {"window_log": 21, "hash_log": 16, "min_match": 5, "write_checksum": bool(own.get("checksum"))}
    return zstandard.ZstdCompressor(compression_params=zstandard.ZstdCompressionParameters.from_level(1, **settings))


def most_encoded(nbytes: int) -> int:
    """More than any compressor makes of this many bytes, however random they are."""
    return nbytes + nbytes // 2 + 4096


def decompress_into(codec: Any, encoded: memoryview, out: memoryview) -> None:
    """Raises unless the result fills `out` exactly. A `codec` of None copies."""
    # numcodecs notices that it filled only a part of `out` just when the size is undeclared.
    if codec and declared_size(codec.codec_id, encoded) in (len(out), UNDECLARED):
        codec.decode(encoded, out)
        return
    decoded = decompress(codec, encoded, len(out)) if codec else encoded
    if len(decoded) != len(out):
        raise ValueError(f"it holds {len(decoded):,} bytes instead of {len(out):,}")
    out[:] = decoded


def decompress(codec: Any, encoded: memoryview, limit: int) -> memoryview:
    """Raises rather than make more than `limit` bytes."""
    size = declared_size(codec.codec_id, encoded)
    _check_size(size or 0, limit)
    if codec.codec_id == "zstd":
        decoded = _decompress_zstd(codec, encoded, size, limit)
    elif codec.codec_id == "zlib":
        decoded = inflate(encoded, limit)
    elif size is None:  # gzip, bz2 or lzma, which check a stream if they reach its end
        options = {"format": codec.format, "filters": codec.filters} if codec.codec_id == "lzma" else {}
        with importlib.import_module(codec.codec_id).open(io.BytesIO(encoded), **options) as file:
            decoded = file.read(limit + 1)
        _check_size(len(decoded), limit)
    else:
        decoded = codec.decode(encoded)
    return memoryview(decoded).cast("B")


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"it inflates to more than the {limit:,} bytes that its shape allows")


def declared_size(name: str, encoded: memoryview) -> int | None:
    """The decoded size in the header of the first frame. None if the compressor has no place for one."""
    if name == "blosc":
        if len(encoded) < 16 or int.from_bytes(encoded[12:16], "little") > len(encoded):
            raise ValueError("it is truncated")  # Blosc would read past the end
        return int.from_bytes(encoded[4:8], "little")
    if name == "lz4":
        return int.from_bytes(encoded[:4], "little")
    if name == "zstd" and encoded[:4] == ZSTD_MAGIC:
        import zstandard

        return zstandard.frame_content_size(encoded)
    return None


def _decompress_zstd(codec: Any, encoded: memoryview, first_size: int | None, limit: int) -> Any:
    import zstandard

    if first_size and first_size != UNDECLARED:
        with suppress(ValueError, RuntimeError):  # more frames follow, or it is damaged and fails again below
            return codec.decode(encoded, bytearray(first_size))
    with zstandard.ZstdDecompressor(max_window_size=2**31).stream_reader(encoded, read_across_frames=True) as stream:
        size = len(stream.read(limit + 1))
    _check_size(size, limit)
    return codec.decode(encoded, bytearray(size))  # again, since the stream says nothing of a last frame that is cut


def inflate(encoded: memoryview, limit: int) -> bytes:
    """A zlib stream of up to `limit` bytes."""
    stream = zlib.decompressobj()
    decoded = stream.decompress(encoded, limit + 1)
    _check_size(len(decoded), limit)
    if not stream.eof:
        raise ValueError("its compressed data ends too soon")
    return decoded
