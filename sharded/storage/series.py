"""Opens a file without its library where an earlier one had the same metadata, byte for byte.

The libraries take a millisecond or more for a file, and the files of a series often differ only in their data.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

from sharded.storage.flat import FlatArray
from sharded.storage.hdf5.read import data_ranges
from sharded.storage.netcdf import classic_header_size
from sharded.storage.sniff import file_kind
from sharded.storage.stamp import Stamp
from sharded.storage.stored import StoredArray
from sharded.storage.zarr.metadata import metadata_of
from sharded.storage.zarr.read import ZarrArray

_MOST_METADATA_BYTES = 1 << 20
_MOST_MODELS = 16


class Series:
    """The arrays that some files give for one name. Each kind of Zarr store, and each size of file, has a model."""

    def __init__(self, name: str | None) -> None:
        self._name = name
        self._stores: dict[Hashable, ZarrArray] = {}
        self._files: dict[int, _Model] = {}

    def array_at(self, path: str, open_it: Callable[[], StoredArray]) -> StoredArray:
        if os.path.isfile(path):
            stamp = Stamp.take(path)
            if (model := self._files.get(stamp.size)) and model.is_like(path):
                return model.array.twin(path, stamp)
            array = open_it()
            if len(self._files) < _MOST_MODELS:
                self._files.setdefault(stamp.size, _Model(array))
            return array
        if (metadata := metadata_of(path, self._name)) in self._stores:
            return self._stores[metadata].twin_store(path)
        if isinstance(array := open_it(), ZarrArray) and metadata and len(self._stores) < _MOST_MODELS:
            self._stores[metadata] = array
        return array


class _Model:
    """An opened file, whose metadata is found only once another has its size."""

    def __init__(self, array: StoredArray) -> None:
        self.array = array

    def is_like(self, path: str) -> bool:
        if not self._metadata:
            return False
        with open(path, "rb", buffering=0) as file:
            return all(os.pread(file.fileno(), len(data), start) == data for start, data in self._metadata)

    @cached_property
    def _metadata(self) -> Sequence[tuple[int, bytes]]:
        """All of the file that is no array's data, by position. Nothing, unless that is little and says all."""
        path, stamp = self.array.path, self.array.stamp
        assert stamp is not None
        if (kind := file_kind(path)) == "npy" and isinstance(self.array, FlatArray):
            spans = [range(self.array.offset)]
        elif kind == "netcdf3":
            spans = [range(classic_header_size(path))]
        elif kind == "hdf5" and (data := data_ranges(path)) is not None:
            starts, stops = [0, *(span.stop for span in data)], [*(span.start for span in data), stamp.size]
            spans = list(filter(None, map(range, starts, stops)))
        else:
            return ()
        if sum(map(len, spans)) > _MOST_METADATA_BYTES:
            return ()
        with open(path, "rb", buffering=0) as file:
            metadata = [(span.start, os.pread(file.fileno(), len(span), span.start)) for span in spans]
        stamp.check(path)
        return metadata
