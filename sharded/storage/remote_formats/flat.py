"""Reads arrays that lie uncompressed in a remote object: .npy, NetCDF-3, and HDF5's contiguous datasets."""

from __future__ import annotations

import dataclasses
import math
import os
import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.sharding.box import Box, Shape, blocks, fit_block, index_within, size_of
from sharded.storage import errors
from sharded.storage.flat import make_native
from sharded.storage.netcdf import NetcdfArray, classic_layout, list_netcdf
from sharded.storage.npy import read_header
from sharded.storage.remote.array import RemoteArray
from sharded.storage.remote_formats.file import RemoteFile
from sharded.storage.stamp import Stamp
from sharded.storage.stored import StoredArray, bytes_of, native

CHUNK_BYTES = 128 << 10
"""Less than this is not worth a request. The planner sees such stretches as the array's chunks."""


@dataclass(frozen=True, kw_only=True)
class RemoteFlat(RemoteArray):
    """An array whose items follow each other from an offset, but for a gap after each of NetCDF's records."""

    offset: int
    record_bytes: int | None
    """From one index of the first axis to the next, if there are records."""
    file_dtype: np.dtype
    characters: RemoteFlat | None = None
    """As for `NetcdfArray`."""

    @classmethod
    def of(cls, fields: dict[str, Any], record_bytes: int | None = None) -> RemoteFlat:
        shape, order = fields["shape"], range(len(fields["shape"]))[:: -1 if fields.get("fortran") else 1]
        stretch = shape if record_bytes is None else (1, *shape[1:])
        chunks = fit_block(stretch, CHUNK_BYTES // max(1, fields["stored_dtype"].itemsize), order=order)
        fields = {**fields, "stamp": None, "stored_chunks": chunks}
        return cls(**fields, record_bytes=record_bytes)

    def _chunks_per_fetch(self) -> Shape:
        return self._chunks_within(self.shape)

    def _fetch_chunks(self, box: Box, out: np.ndarray) -> None:
        itemsize, order = self.stored_dtype.itemsize, self.order
        if not itemsize:
            return
        strides = [
            itemsize * math.prod(self.shape[own] for own in order[order.index(axis) + 1 :]) for axis in range(len(box))
        ]
        if self.record_bytes is not None:
            strides[0] = self.record_bytes
        spans = []
        for chunk in blocks(box, self.chunks or ()):
            start = self.offset + sum(span.start * stride for span, stride in zip(chunk, strides))
            spans.append((chunk, range(start, start + size_of(chunk) * itemsize)))
        for chunk, data in self._ranges("", spans):
            place = out[index_within(chunk, box)]
            place = place.T if self.fortran else place
            if place.flags.c_contiguous:
                bytes_of(place)[:] = data
            else:
                place[...] = np.ndarray(place.shape, place.dtype, data)
        make_native(out, self.file_dtype)


def common_fields(array: StoredArray, file: RemoteFile) -> dict[str, Any]:
    """What any format says of an array, for one that is in this file."""
    fields = {each.name: getattr(array, each.name) for each in dataclasses.fields(StoredArray)}
    return fields | {"path": file.folder.place.label, "stamp": None, "folder": file.folder}


def list_remote_npy(file: RemoteFile) -> list[StoredArray]:
    path = file.folder.place.label
    with errors.parsing(path, ".npy"):
        header = read_header(file)  # type: ignore[arg-type]
    header.check_fits(path, file.size)
    fields = {"path": path, "name": None, "format": ".npy", "shape": header.shape, "fortran": header.fortran}
    types = {"stored_dtype": native(header.dtype), "file_dtype": header.dtype}
    return [RemoteFlat.of(fields | types | {"offset": header.length, "folder": file.folder})]


def list_remote_netcdf3(file: RemoteFile) -> list[StoredArray]:
    """netCDF4 opens only local files, so it is given one that has the header and then a hole."""

    def remote(array: NetcdfArray, offset: int, has_records: bool) -> RemoteFlat:
        fields = common_fields(array, file) | {"offset": offset, "file_dtype": array.stored_dtype.newbyteorder(">")}
        if array.characters is None:
            return RemoteFlat.of(fields, layout.record_bytes if has_records else None)
        characters = remote(array.characters, offset, has_records)
        if has_records and not array.shape:  # the letters of its one string lie apart
            return characters
        return RemoteFlat.of(fields | {"characters": characters}, characters.record_bytes)

    path = file.folder.place.label
    with errors.parsing(path, "NetCDF-3"):
        layout = classic_layout(file)  # type: ignore[arg-type]
    if layout.size > file.size:
        raise errors.truncated(path, layout.size, file.size)
    errors.import_extra("netCDF4", "netcdf", path)
    length = file.tell()
    with tempfile.NamedTemporaryFile() as local:
        file.seek(0)
        local.write(file.read(length))
        local.flush()
        os.truncate(local.name, file.size)
        arrays = list_netcdf(Stamp.take(local.name))
    return [
        remote(each, *start) if isinstance(each, NetcdfArray) else each for each, start in zip(arrays, layout.starts)
    ]
