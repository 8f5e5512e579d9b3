"""Decodes the filtered chunks of HDF5 datasets, whose size the library takes on trust."""

from __future__ import annotations

import importlib
import importlib.util
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from sharded.sharding.box import Shape
from sharded.storage import errors

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3
BUILT_IN = (DEFLATE, SHUFFLE, FLETCHER32, 4, 5, 6, 32000)
"""The others are szip, n-bit, scale-offset and h5py's LZF."""
CHECKSUM_BYTES = 4
HEADER_BYTES = 1 << 12
"""Room for what filters add to a small chunk."""


def _zstd_size(data: Any, options: tuple[int, ...]) -> int | None:
    import zstandard

    return size if (size := zstandard.frame_content_size(data)) >= 0 else None


DECLARED_SIZE: dict[int, Callable[[Any, tuple[int, ...]], int | None]] = {
    32001: lambda data, options: int.from_bytes(data[4:8], "little"),  # Blosc
    32004: lambda data, options: int.from_bytes(data[:8], "big"),  # LZ4
    32008: lambda data, options: int.from_bytes(data[:8], "big") if any(options[4:5]) else len(data),  # Bitshuffle
    32015: _zstd_size,
}
"""By plugin, the size that a chunk says it will decode to."""


def register_plugins() -> None:
    """Gives this process the filters of hdf5plugin, if that is installed."""
    if importlib.util.find_spec("hdf5plugin"):
        importlib.import_module("hdf5plugin")


def filters_of(dataset: Any) -> list[tuple[int, tuple[int, ...], str]]:
    """As (number, options, name), in the order of writing."""
    properties = dataset.id.get_create_plist()
    filters = map(properties.get_filter, range(properties.get_nfilters()))
    return [(number, options, name.decode(errors="replace")) for number, _, options, name in filters]


class ChunkReader:
    """Undoes deflate, shuffle and fletcher32 itself, and checks what it can of a chunk that has other filters."""

    def __init__(self, dataset: Any, label: str) -> None:
        from h5py import h5t

        self._dataset, self._label, self._filters = dataset, label, filters_of(dataset)
        self._shape, self._chunks, self._dtype = dataset.shape, dataset.chunks, dataset.dtype
        stored_type = dataset.id.get_type()
        self._nbytes = math.prod(self._chunks) * stored_type.get_size()
        self._needs_conversion = stored_type != h5t.py_create(self._dtype, logical=True)
        self._most = self._nbytes + self._nbytes // 2 + HEADER_BYTES
        self._buffer = np.empty(self._most, np.uint8)

    def read(self, start: Shape) -> np.ndarray:
        """The chunk whose first element is at `start`, clipped to the dataset."""
        lengths = [min(length, extent - first) for first, length, extent in zip(start, self._chunks, self._shape)]
        data, plugin = self._decode(start, is_edge=tuple(lengths) != self._chunks)
        if data is not None and not self._needs_conversion:
            return np.ndarray(self._chunks, self._dtype, data)[tuple(map(slice, lengths))]
        del data
        try:
            return self._dataset[tuple(slice(first, first + length) for first, length in zip(start, lengths))]
        except OSError as error:
            if plugin is None:
                raise
            cell = tuple(first // length for first, length in zip(start, self._chunks))
            raise OSError(
                f"chunk {cell} of {self._label} cannot be decoded by {plugin}: either it is damaged, or it needs "
                f"another version of that plugin or of hdf5plugin ({errors.cause_of(error)})"
            ) from None

    def _decode(self, start: Shape, is_edge: bool) -> tuple[Any, str | None]:
        """The chunk's bytes, or None if they are left to the library; and the plugin that it then needs."""
        try:
            skipped, data = self._dataset.id.read_direct_chunk(start, out=self._buffer)
        except ValueError:
            raise ValueError(f"it is stored in far more than its {self._nbytes:,} bytes") from None
        except (OSError, RuntimeError):  # never written, or else the library raises this again
            return None, None
        if is_edge and len(data) == self._nbytes:  # a writer may choose to leave these unfiltered
            return None, None
        filters = [each for place, each in enumerate(self._filters) if not skipped >> place & 1]
        while filters:
            number, options, name = filters.pop()
            if number == DEFLATE:
                data = self._inflate(data)
            elif number == SHUFFLE:
                data = _unshuffle(data, options[0])
            elif number == FLETCHER32:
                data = _without_checksum(data)
            else:
                before = [each[0] for each in filters]
                if number in DECLARED_SIZE and set(before) <= {SHUFFLE, FLETCHER32}:
                    size = DECLARED_SIZE[number](data, options)
                    if size is not None:
                        self._check_size(size - CHECKSUM_BYTES * before.count(FLETCHER32))
                return None, self._plugin([*filters, (number, options, name)])
        self._check_size(len(data))
        return data, None

    def _inflate(self, data: Any) -> bytes:
        inflater = zlib.decompressobj()
        inflated = inflater.decompress(data, self._most)
        if len(inflated) == self._most:
            raise ValueError(f"it inflates to more than its {self._nbytes:,} bytes")
        if not inflater.eof:
            raise ValueError("its compressed data ends too soon")
        return inflated

    def _check_size(self, size: int) -> None:
        if size != self._nbytes:
            raise ValueError(f"it decodes to {size:,} bytes instead of {self._nbytes:,}")

    def _plugin(self, filters: list[tuple[int, tuple[int, ...], str]]) -> str | None:
        from h5py import h5z

        plugin = None
        for number, _, name in filters:
            if number not in BUILT_IN:
                plugin = f"HDF5 filter {number}" + (f" ({name.partition(';')[0]!r})" if name else "")
                if not h5z.filter_avail(number):
                    raise OSError(
                        f"reading {self._label} needs {plugin}: install hdf5plugin, which has the common filters, "
                        "on every node and `import hdf5plugin` before sh.load, or set HDF5_PLUGIN_PATH"
                    )
        return plugin


def _unshuffle(data: Any, itemsize: int) -> np.ndarray:
    from numcodecs import Shuffle

    shuffled = np.frombuffer(data, np.uint8)
    whole, result = len(shuffled) // itemsize * itemsize, np.empty_like(shuffled)
    Shuffle(itemsize).decode(shuffled[:whole], result[:whole])
    result[whole:] = shuffled[whole:]
    return result


def _without_checksum(data: Any) -> Any:
    from numcodecs import Fletcher32

    if len(data) <= CHECKSUM_BYTES:
        raise ValueError("it is too short to have a checksum")
    return Fletcher32().decode(data)
