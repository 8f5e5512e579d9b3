"""Fetches boxes of HDF5 datasets, and decodes filtered chunks, whose size the library takes on trust."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sharded.sharding.box import Box, Shape, as_slices, whole
from sharded.storage import errors
from sharded.storage.compressors import UNDECLARED, declared_size, inflate, most_encoded
from sharded.storage.grid import chunk_coordinates

Filter = tuple[int, tuple[int, ...], str]
"""Its number, options and name."""

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3
COMMON_FILTERS = (DEFLATE, SHUFFLE, FLETCHER32)
BUILT_IN = (*COMMON_FILTERS, 4, 5, 6, 32000)
"""The others are szip, n-bit, scale-offset and h5py's LZF."""
CHECKSUM_BYTES = 4

DECLARED_SIZE: dict[int, Callable[[Any, tuple[int, ...]], int | None]] = {
    32001: lambda data, options: declared_size("blosc", data),
    32004: lambda data, options: int.from_bytes(data[:8], "big"),  # LZ4
    32008: lambda data, options: int.from_bytes(data[:8], "big") if any(options[4:5]) else len(data),  # Bitshuffle
    32015: lambda data, options: declared_size("zstd", data),
}
"""By plugin, the size that a chunk says it will decode to."""


def register_plugins() -> None:
    """Gives this process the filters of hdf5plugin, if that is installed."""
    if importlib.util.find_spec("hdf5plugin"):
        importlib.import_module("hdf5plugin")


def filters_of(dataset: Any) -> list[Filter]:
    properties = dataset.id.get_create_plist()
    filters = map(properties.get_filter, range(properties.get_nfilters()))
    return [(number, options, name.decode(errors="replace")) for number, _, options, name in filters]


def unfiltered(data: Any, filters: Sequence[Filter], nbytes: int) -> memoryview:
    """A chunk of `nbytes` that has only common filters."""
    for each in reversed(filters):
        data = _undo(each, data, most_encoded(nbytes))
    _check_size(len(data), nbytes)
    return memoryview(data).cast("B")


def _undo(common: Filter, data: Any, limit: int) -> Any:
    number, options, _ = common
    if number == SHUFFLE:
        return _unshuffle(np.frombuffer(data, np.uint8)[None], options[0])[0]
    return inflate(data, limit) if number == DEFLATE else _without_checksum(data)


def _check_size(size: int, nbytes: int) -> None:
    if size != nbytes:
        raise ValueError(f"it decodes to {size:,} bytes instead of {nbytes:,}")


class Reader:
    """An open dataset. It undoes deflate, shuffle and fletcher32 itself, and checks what it can of other filters."""

    def __init__(self, dataset: Any, label: str) -> None:
        from h5py import h5d, h5t
        from h5py._objects import phil

        properties, stored_type = dataset.id.get_create_plist(), dataset.id.get_type()
        self._filters = filters_of(dataset)
        self.may_need_plugins = dataset.is_virtual or any(each[0] not in BUILT_IN for each in self._filters)
        self._dataset, self._label, self._library_lock = dataset, label, phil
        self._id, self._shape, self._chunks, self._dtype = dataset.id, dataset.shape, dataset.chunks, dataset.dtype
        # If a file asks for no filling, the library leaves `out` alone where nothing was ever written.
        fills = properties.get_fill_time() != h5d.FILL_TIME_NEVER and properties.fill_value_defined()
        self._needs_zeros = not fills and (self._chunks or not dataset.id.get_storage_size())
        if self._filters:
            self._nbytes = math.prod(self._chunks) * stored_type.get_size()
            self._needs_conversion = stored_type != h5t.py_create(self._dtype, logical=True)
            # A shuffle that is undone last waits for all the chunks of a box.
            self._last = [each for each in self._filters[:1] if each[0] == SHUFFLE]
            self._buffer = np.empty(most_encoded(self._nbytes), np.uint8)

    def fetch(self, box: Box, out: np.ndarray) -> None:
        (self._fetch_filtered if self._filters else self._fetch_directly)(box, out)

    def _fetch_directly(self, box: Box, out: np.ndarray) -> None:
        if self._dtype.kind in "iuf":
            if self._needs_zeros:
                out.fill(0)
            self._dataset.read_direct(out, as_slices(box))
        else:  # h5py alone knows how these map to NumPy's types
            out[...] = self._dataset[as_slices(box[: len(self._shape)])]

    def _fetch_filtered(self, box: Box, out: np.ndarray) -> None:
        """A box of whole chunks. If one of them is left to the library, it reads all, once they are checked."""
        starts = [span[::length] for span, length in zip(box, self._chunks)]
        decoded, left = bytearray(), {}
        for start in itertools.product(*starts):
            data, filters = self._decode(start)
            if data is not None and filters == self._last:
                decoded.extend(data)
            else:
                left.update({number: name for number, _, name in filters if number not in BUILT_IN})
            del data
        counts = list(map(len, starts))
        if len(decoded) < math.prod(counts) * self._nbytes or self._needs_conversion:
            del decoded
            self._fetch_by_library(box, out, left)
            return
        data = np.frombuffer(decoded, np.uint8).reshape(-1, self._nbytes)
        if self._last:
            data = _unshuffle(data, self._last[0][1][0])
        rank, grid = len(counts), np.ndarray((*counts, *self._chunks), self._dtype, data)
        grid = np.moveaxis(grid, range(rank), range(0, 2 * rank, 2))
        padded = grid.reshape(*np.multiply(counts, self._chunks), *self._dtype.shape)
        out[...] = padded[as_slices(whole(out.shape))]

    def _fetch_by_library(self, box: Box, out: np.ndarray, plugins: dict[int, str]) -> None:
        from h5py import h5z

        plugin = None
        for number, name in plugins.items():
            plugin = f"HDF5 filter {number}" + (f" ({name.partition(';')[0]!r})" if name else "")
            if not h5z.filter_avail(number):
                raise OSError(
                    f"reading {self._label} needs {plugin}: install hdf5plugin, which has the common filters, "
                    "on every node and `import hdf5plugin` before sh.load, or set HDF5_PLUGIN_PATH"
                )
        try:
            self._fetch_directly(box, out)
        except OSError as error:
            if plugin is None or any(len(span) > length for span, length in zip(box, self._chunks)):
                raise  # the caller tries each chunk by itself
            place = chunk_coordinates(box, self._chunks)
            raise OSError(
                f"chunk {place} of {self._label} cannot be decoded by {plugin}: either it is damaged, or it needs "
                f"another version of that plugin or of hdf5plugin ({errors.cause_of(error)})"
            ) from None

    def _decode(self, start: Shape) -> tuple[Any, list[Filter]]:
        """A chunk's bytes, or None if they are left to the library; and the filters that are still to be undone."""
        try:
            with self._library_lock:  # h5py 3.12 forgets it in this call, and HDF5 is not safe from two threads
                skipped, data = self._id.read_direct_chunk(start, out=self._buffer)
        except ValueError:
            raise ValueError(f"it is stored in far more than its {self._nbytes:,} bytes") from None
        except (OSError, RuntimeError):  # never written, or else the library raises this again
            return None, []
        if len(data) == self._nbytes and any(map(operator.gt, map(operator.add, start, self._chunks), self._shape)):
            return None, []  # a writer may choose to leave the chunks at the edge unfiltered
        filters = [each for place, each in enumerate(self._filters) if not skipped >> place & 1]
        while filters and filters != self._last:
            number, options, _ = filters[-1]
            if number in COMMON_FILTERS:
                data = _undo(filters[-1], data, len(self._buffer))
            else:
                before = [each[0] for each in filters[:-1]]
                if number in DECLARED_SIZE and set(before) <= {SHUFFLE, FLETCHER32}:
                    size = DECLARED_SIZE[number](data, options)
                    if size is not None and size != UNDECLARED:
                        _check_size(size - CHECKSUM_BYTES * before.count(FLETCHER32), self._nbytes)
                return None, filters
            filters.pop()
        _check_size(len(data), self._nbytes)
        return data, filters


def _unshuffle(rows: np.ndarray, itemsize: int) -> np.ndarray:
    """Each row has the first bytes of its items, then their second bytes, and so on."""
    count, result = rows.shape[1] // itemsize, np.empty_like(rows)
    end = count * itemsize
    for byte in range(itemsize):
        result[:, byte:end:itemsize] = rows[:, byte * count : (byte + 1) * count]
    result[:, end:] = rows[:, end:]
    return result


def _without_checksum(data: Any) -> Any:
    from numcodecs import Fletcher32

    if len(data) <= CHECKSUM_BYTES:
        raise ValueError("it is too short to have a checksum")
    return Fletcher32().decode(data)
