"""Reads HDF5 and NetCDF-4 at a URL. h5py finds where the chunks are, and the devices fetch them without it."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sharded.garbage import collector_paused
from sharded.sharding.box import Box, Shape, fit_block
from sharded.storage import errors
from sharded.storage.compressors import most_encoded
from sharded.storage.flat import make_native
from sharded.storage.grid import chunk_coordinates
from sharded.storage.hdf5.chunks import COMMON_FILTERS, Filter, Reader, filters_of, register_plugins, unfiltered
from sharded.storage.hdf5.read import Hdf5Array, Listing
from sharded.storage.hdf5.sources import ALL_ROWS, Reference, Search, encode_name
from sharded.storage.remote.array import RemoteArray
from sharded.storage.remote.versions import Folder
from sharded.storage.remote_formats.file import RemoteFile
from sharded.storage.remote_formats.flat import CHUNK_BYTES, RemoteFlat, common_fields
from sharded.storage.stamp import Stamp
from sharded.storage.stored import Fetch, StoredArray, bytes_of, native

MOST_CHUNKS = 1 << 20
"""The table of more would take too long to read, and too much of each device's memory."""

_library_lock = threading.RLock()


@dataclass(frozen=True, kw_only=True)
class RemoteHdf5Chunks(RemoteArray):
    """A dataset with common filters."""

    table: bytes = field(repr=False, compare=False)
    """The offset and length of each chunk, in row-major order. One that was never written has no length."""
    filters: tuple[Filter, ...]
    file_dtype: np.dtype
    fill: bytes

    @property
    def metadata_bytes(self) -> int:
        return super().metadata_bytes + len(self.table)

    @property
    def chunk_scratch(self) -> int:
        return super().chunk_scratch * 5 // 3  # inflating and unshuffling each make a copy

    def _chunks_per_fetch(self) -> Shape:
        return self._chunks_within(self.shape)

    def _fill_item(self) -> np.ndarray:
        return np.frombuffer(self.fill, self.stored_dtype).reshape(())

    def _encoded(self, chunks: Sequence[Box]) -> Iterator[tuple[Box, memoryview | None]]:
        assert self.stored_chunks is not None
        table, found = np.frombuffer(self.table, "<u8").reshape(*_chunk_counts(self.shape, self.stored_chunks), 2), []
        for chunk in chunks:
            offset, length = table[chunk_coordinates(chunk, self.stored_chunks)].tolist()
            if length:
                found.append((chunk, range(offset, offset + length)))
            else:
                yield chunk, None
        yield from self._ranges("", found)

    def _decode_chunk(self, encoded: memoryview, out: np.ndarray) -> None:
        bytes_of(out)[:] = unfiltered(encoded, self.filters, out.nbytes)
        make_native(out, self.file_dtype)


@dataclass(frozen=True, kw_only=True)
class RemoteHdf5Dataset(RemoteArray):
    """Any other dataset. h5py reads it, with one request at a time in each process."""

    has_plugins: bool

    @property
    def chunk_scratch(self) -> int:
        return 2 * super().chunk_scratch

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        with _opened(RemoteFile(self.folder)) as file:
            reader = Reader(file[encode_name(str(self.name))], self.label)
            if self.has_plugins and reader.may_need_plugins:
                register_plugins()
            yield reader.fetch


@contextmanager
def _opened(file: RemoteFile) -> Iterator[Any]:
    """h5py holds its lock during a request, so a client's thread must not collect one of its objects meanwhile."""
    path = file.folder.place.label
    h5py = errors.import_extra("h5py", "hdf5", path)
    with _library_lock, collector_paused():
        with errors.parsing(path, "HDF5"):
            opened = h5py.File(file, "r")
        with opened:
            yield opened


class _OneFile(Search):
    """Refuses other files, which HDF5 would look for on the local disk."""

    def _add(self, reference: Reference, rows: range = ALL_ROWS) -> str:
        raise ValueError("it is virtual, or its data is in other files, and that cannot be read at a URL")


def list_remote_hdf5(file: RemoteFile, name: str | None) -> list[StoredArray]:
    """As `list_hdf5`. Only the chunks of the array that `name` or its absence picks are looked up."""
    path, arrays = file.folder.place.label, list[StoredArray]()
    with _opened(file) as opened, errors.parsing(path, "HDF5"):
        listing = Listing(Stamp(path, 0, file.size, 0, ("", 0)), opened, _OneFile)
        if name:
            listing.add(name)
        if not listing.arrays:
            listing.add_group(opened)
        main = listing.arrays.keys() - listing.coordinates or listing.arrays.keys()
        is_netcdf = "_NCProperties" in opened.attrs or listing.has_netcdf_dimensions
        for key, array in listing.arrays.items():
            array = replace(array, is_coordinate=key in listing.coordinates, format="NetCDF-4" if is_netcdf else "HDF5")
            if isinstance(array, Hdf5Array):
                dataset, fields = opened[encode_name(key)], common_fields(array, file)
                is_picked = key == name or (name is None and main == {key})
                if is_picked:
                    fields["quantity"] = array.quantity._replace(dimensions=_dimensions(dataset, array))
                stretch = fit_block(array.shape, CHUNK_BYTES // max(1, array.stored_dtype.itemsize))
                fields["stored_chunks"] = array.stored_chunks or stretch
                direct = _without_library(dataset, fields) if is_picked else None
                array = direct or RemoteHdf5Dataset(**fields, has_plugins=array.has_plugins)
            arrays.append(array)
    return arrays


def describe_open(folder: Folder, dataset: Any) -> RemoteArray | None:
    """For a dataset that h5py has open in this object, as it is stored. None if only h5py can read it."""
    fields = {"path": folder.place.label, "name": dataset.name.lstrip("/"), "format": "HDF5", "shape": dataset.shape}
    fields |= {"stored_dtype": native(dataset.dtype), "stamp": None, "stored_chunks": dataset.chunks, "folder": folder}
    return None if dataset.is_virtual or dataset.external else _without_library(dataset, fields)


def _dimensions(dataset: Any, array: StoredArray) -> tuple[str, ...]:
    """NetCDF's names, by which the files of a series are checked to agree."""
    if "DIMENSION_LIST" not in dataset.attrs:
        return array.quantity.dimensions
    return tuple((axis[0].name or "").rpartition("/")[2] if len(axis) else "" for axis in dataset.dims)


def _without_library(dataset: Any, fields: dict[str, Any]) -> RemoteArray | None:
    """None unless its bytes are NumPy's own, under no other filters than the common ones."""
    from h5py import h5t

    dtype, chunks, filters = dataset.dtype, dataset.chunks, filters_of(dataset)
    if dtype.kind not in "iufc" or dataset.id.get_type() != h5t.py_create(dtype, logical=True):
        return None
    if chunks is None:
        offset = dataset.id.get_offset() if dataset.id.get_storage_size() else None
        return None if offset is None else RemoteFlat.of(fields | {"offset": offset, "file_dtype": dtype})
    grid, nbytes = _chunk_counts(dataset.shape, chunks), math.prod(chunks) * dtype.itemsize
    # Versions of HDF5 differ in whether the offsets of chunks count a user block.
    if (
        math.prod(grid) > MOST_CHUNKS
        or dataset.file.userblock_size
        or any(each[0] not in COMMON_FILTERS for each in filters)
    ):
        return None

    def note(chunk: Any) -> bool | None:
        place = tuple(start // length for start, length in zip(chunk.chunk_offset, chunks))
        if all(map(int.__lt__, place, grid)):
            table[place] = chunk.byte_offset, chunk.size
        may_be_raw = filters and chunk.size == nbytes and any(own + 1 == count for own, count in zip(place, grid))
        return bool(chunk.filter_mask or chunk.size > most_encoded(nbytes) or (may_be_raw and is_uneven)) or None

    table, is_uneven = np.zeros((*grid, 2), "<u8"), any(map(int.__mod__, dataset.shape, chunks))
    if dataset.id.chunk_iter(note):  # it stops at a chunk that is unlike the others
        return None
    fill = np.array(dataset.fillvalue, fields["stored_dtype"]).tobytes()
    return RemoteHdf5Chunks(**fields, table=table.tobytes(), filters=tuple(filters), file_dtype=dtype, fill=fill)


def _chunk_counts(shape: Shape, chunks: Shape) -> Shape:
    return tuple(-(-length // chunk) for length, chunk in zip(shape, chunks))
