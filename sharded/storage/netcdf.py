"""Reads NetCDF-3 and NetCDF-4 variables through netCDF4."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.sharding.box import Box, as_slices
from sharded.storage import errors
from sharded.storage.conventions import Attributes, coordinate_names, decoding_for
from sharded.storage.stamp import Stamp
from sharded.storage.stored import Fetch, StoredArray, native

LIBRARY_LOCK = threading.Lock()
"""The C library is not safe from several threads, even on different files."""


@dataclass(frozen=True, kw_only=True)
class NetcdfArray(StoredArray):
    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        def fetch(box: Box, out: np.ndarray) -> None:
            out[...] = variable[as_slices(box) or ...]

        with _dataset(self.path) as dataset:
            variable = dataset[self.name]
            variable.set_auto_maskandscale(False)
            variable.set_auto_chartostring(False)
            if self.chunks is not None:  # the library's own cache would be memory that nobody counts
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
        is_classic = dataset.data_model.startswith("NETCDF3")
        if is_classic and (needed := _least_classic_size(dataset)) > stamp.size:
            raise errors.truncated(stamp.file, needed, stamp.size)
        variables = dict(_variables(dataset, ""))
        coordinates = coordinate_names((key, each.dimensions, _attributes(each)) for key, each in variables.items())
        format = "NetCDF-3" if is_classic else "NetCDF-4"
        return [_describe(stamp, key, format, each, key in coordinates) for key, each in variables.items()]


def _variables(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, variable in group.variables.items():
        yield prefix + name, variable
    for name, child in group.groups.items():
        yield from _variables(child, f"{prefix}{name}/")


def _attributes(owner: Any) -> Attributes:
    return {name: owner.getncattr(name) for name in owner.ncattrs()}


def _describe(stamp: Stamp, name: str, format: str, variable: Any, is_coordinate: bool) -> NetcdfArray:
    import netCDF4

    is_ragged = isinstance(variable.datatype, netCDF4.VLType)
    dtype = np.dtype(object) if is_ragged else native(variable.dtype)
    chunking = variable.chunking()
    return NetcdfArray(
        path=stamp.file,
        name=name,
        format=format,
        shape=variable.shape,
        stored_dtype=dtype,
        stamp=stamp,
        stored_chunks=tuple(chunking) if isinstance(chunking, list) else None,
        decoding=decoding_for(dtype, _attributes(variable)),
        is_coordinate=is_coordinate,
    )


def _least_classic_size(dataset: Any) -> int:
    """The size of a NetCDF-3 file with no spare room. The library pads a shorter one with zeros."""
    count = 8 if dataset.data_model == "NETCDF3_64BIT_DATA" else 4
    offset = 4 if dataset.data_model == "NETCDF3_CLASSIC" else 8
    list_head = 4 + count

    def padded(nbytes: int) -> int:
        return -(-nbytes // 4) * 4

    def counted(value: Any) -> int:
        return count + padded(len(value) if isinstance(value, str | bytes) else np.asarray(value).nbytes)

    def attribute_list(owner: Any) -> int:
        return list_head + sum(counted(name) + 4 + counted(value) for name, value in _attributes(owner).items())

    size = 4 + count + 2 * list_head + attribute_list(dataset)
    size += sum(counted(name) + count for name in dataset.dimensions)
    records, slabs = 0, []
    for name, variable in dataset.variables.items():
        size += counted(name) + count * (1 + variable.ndim) + attribute_list(variable) + 4 + count + offset
        nbytes = int(np.prod(variable.shape, dtype=object)) * variable.dtype.itemsize
        if variable.ndim and variable.get_dims()[0].isunlimited():
            records = variable.shape[0]
            slabs.append(nbytes // max(1, records))
        else:
            size += padded(nbytes)
    size += records * (slabs[0] if len(slabs) == 1 else sum(map(padded, slabs)))  # a lone one is not padded
    return size - 3  # nor need the last value be
