"""Reads NetCDF-3 and NetCDF-4 variables through netCDF4."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

import numpy as np

from sharded.sharding.box import Box, as_slices
from sharded.storage import errors
from sharded.storage.conventions import Attributes, bounds_attributes, coordinate_names, decoding_for, quantity_of
from sharded.storage.on_disk import declared_chunks
from sharded.storage.stamp import Stamp
from sharded.storage.stored import Fetch, StoredArray, native
from sharded.storage.variables import or_unreadable

LIBRARY_LOCK = threading.Lock()
"""The C library is not safe from several threads, even on different files."""
CLASSIC_ITEM_BYTES = dict(enumerate([1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8], start=1))
"""By the number that a NetCDF-3 header gives a type."""


@dataclass(frozen=True, kw_only=True)
class NetcdfArray(StoredArray):
    """A variable that is read through netCDF4."""

    characters: NetcdfArray | None = None
    """The variable as it is stored, if its last axis is joined into strings."""
    needs_plugin: bool = field(default=False, compare=False)
    """Whether it has a filter that netCDF4 comes with, and h5py may lack."""

    def twin(self, path: str, stamp: Stamp) -> NetcdfArray:
        return replace(self, path=path, stamp=stamp, characters=self.characters and self.characters.twin(path, stamp))

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        def fetch(box: Box, out: np.ndarray) -> None:
            target = out[..., None].view("S1") if self.characters else out
            target[...] = variable[(*as_slices(box), ...)]

        with _dataset(self.path) as dataset:
            variable = dataset[self.name]
            variable.set_auto_maskandscale(False)
            variable.set_auto_chartostring(False)
            # The library's own cache would be memory that nobody counts. But to drop it, the library opens the
            # variable again by name, and gets the dimension if one has that name without being its first.
            is_renamed = variable.name in variable.group().dimensions and variable.dimensions[:1] != (variable.name,)
            if self.chunks is not None and not is_renamed:
                variable.set_var_chunk_cache(size=0)
            yield fetch


@contextmanager
def _dataset(path: str) -> Iterator[Any]:
    library = errors.import_extra("netCDF4", "netcdf", path)
    with LIBRARY_LOCK:
        with errors.parsing(path, "NetCDF"):
            dataset = library.Dataset(path, "r")
        with dataset:
            yield dataset


def list_netcdf(stamp: Stamp) -> list[StoredArray]:
    with _dataset(stamp.file) as dataset:
        format = "NetCDF-3" if dataset.data_model.startswith("NETCDF3") else "NetCDF-4"
        if format == "NetCDF-3":
            with errors.parsing(stamp.file, format), open(stamp.file, "rb") as file:
                needed = classic_layout(file).size
            if needed > stamp.size:
                raise errors.truncated(stamp.file, needed, stamp.size)
        variables = dict(_variables(dataset, ""))
        attributes = {key: _attributes(each) for key, each in variables.items()}
        inherited = bounds_attributes(attributes)
        coordinates = coordinate_names((key, each.dimensions, attributes[key]) for key, each in variables.items())

        def describe(key: str) -> StoredArray:
            own = {**inherited.get(key, {}), **attributes[key]}
            return _describe(stamp, key, format, variables[key], own, key in coordinates)

        return [or_unreadable(functools.partial(describe, key), stamp.file, key, format) for key in variables]


def _variables(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, variable in group.variables.items():
        yield prefix + name, variable
    for name, child in group.groups.items():
        yield from _variables(child, f"{prefix}{name}/")


def _attributes(variable: Any) -> Attributes:
    attributes = {}
    for name in variable.ncattrs():
        with suppress(KeyError, AttributeError):  # of a type that the library cannot give, and no convention uses
            attributes[name] = variable.getncattr(name)
    return attributes


def _describe(
    stamp: Stamp, name: str, format: str, variable: Any, attributes: Attributes, is_coordinate: bool
) -> NetcdfArray:
    import netCDF4

    is_ragged = isinstance(variable.datatype, netCDF4.VLType)
    dtype = np.dtype(object) if is_ragged else native(variable.dtype)
    filters = variable.filters() or {}
    array = NetcdfArray(
        path=stamp.file,
        name=name,
        format=format,
        shape=variable.shape,
        stored_dtype=dtype,
        stamp=stamp,
        stored_chunks=declared_chunks(variable),
        decoding=decoding_for(dtype, attributes),
        is_coordinate=is_coordinate,
        quantity=quantity_of(variable.dimensions, attributes),
        needs_plugin=any(map(filters.get, ("szip", "zstd", "bzip2", "blosc"))),
    )
    if not _holds_strings(variable):
        return array
    strings = np.dtype(f"S{variable.shape[-1]}")
    return replace(
        array,
        shape=array.shape[:-1],
        stored_dtype=strings,
        stored_chunks=(array.stored_chunks or ())[:-1] or None,
        decoding=decoding_for(strings, attributes),
        quantity=quantity_of(variable.dimensions[:-1], attributes),
        characters=array,
    )


def _holds_strings(variable: Any) -> bool:
    """As for xarray: its last dimension has no coordinate, and serves only as the last one of characters."""
    if variable.dtype != "S1" or not variable.ndim or not variable.shape[-1]:
        return False
    last, others = variable.dimensions[-1], variable.group().variables
    users = [other for other in others.values() if last in other.dimensions]
    return last not in others and all(other.dtype == "S1" and other.dimensions[-1] == last for other in users)


def classic_header_size(path: str) -> int:
    with errors.parsing(path, "NetCDF-3"), open(path, "rb") as file:
        classic_layout(file)
        return file.tell()


class ClassicLayout(NamedTuple):
    """Where a NetCDF-3 file has its data."""

    size: int
    """Where that ends. The library pads a shorter file with zeros."""
    starts: list[tuple[int, bool]]
    """For each variable, its offset and whether it has records."""
    record_bytes: int


def classic_layout(file: IO[bytes]) -> ClassicLayout:
    """Reads the header, and stops at its end."""
    version = file.read(4)[3]
    width = 8 if version == 5 else 4

    def number(nbytes: int = width) -> int:
        if len(data := file.read(nbytes)) < nbytes:
            raise ValueError("it is truncated within its header")
        return int.from_bytes(data, "big")

    def padded(nbytes: int) -> int:
        return -(-nbytes // 4) * 4

    def entries() -> Iterator[None]:
        """Goes through a list, and stops after each entry's name."""
        number(4)
        for _ in range(number()):
            file.seek(padded(number()), 1)
            yield

    def skip_attributes() -> None:
        for _ in entries():
            file.seek(padded(CLASSIC_ITEM_BYTES[number(4)] * number()), 1)

    records = number()
    lengths = [number() for _ in entries()]
    skip_attributes()
    ends, slabs, starts = [], [], []
    for _ in entries():
        shape = [lengths[number()] for _ in range(number())]
        skip_attributes()
        nbytes = CLASSIC_ITEM_BYTES[number(4)] * math.prod(filter(None, shape))
        number()  # the size, which overflows for a large variable
        end = number(4 if version == 1 else 8) + nbytes
        starts.append((end - nbytes, 0 in shape))
        if 0 in shape:  # the record dimension
            slabs.append((end, nbytes))
        else:
            ends.append(end)
    # A lone record variable is not padded.
    step = slabs[0][1] if len(slabs) == 1 else sum(padded(nbytes) for _, nbytes in slabs)
    ends += [end + (records - 1) * step for end, _ in slabs if records]
    return ClassicLayout(max(ends, default=0), starts, step)
