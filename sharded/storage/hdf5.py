"""Reads HDF5 datasets through h5py."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.sharding.box import Box, as_slices
from sharded.storage import errors
from sharded.storage.conventions import coordinate_names, decoding_for
from sharded.storage.netcdf import list_netcdf
from sharded.storage.stamp import Stamp
from sharded.storage.stored import Fetch, StoredArray, native


@dataclass(frozen=True, kw_only=True)
class Hdf5Array(StoredArray):
    fetches_in_place = True

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        def fetch(box: Box, out: np.ndarray) -> None:
            if out.dtype.kind in "iuf":
                dataset.read_direct(out, as_slices(box))
            else:  # h5py alone knows how these map to NumPy's types
                out[...] = dataset[as_slices(box)]

        with errors.parsing(self.path, self.format):
            file = _open_file(self.path)
        with file:
            dataset = file[self.name]
            yield fetch


def _open_file(path: str) -> Any:
    return errors.import_extra("h5py", "hdf5", path).File(path, "r")


def list_hdf5(stamp: Stamp, name: str | None) -> list[StoredArray]:
    """A NetCDF-4 file is an HDF5 file too, and is handed to its own library."""
    with errors.parsing(stamp.file, "HDF5"), _open_file(stamp.file) as file:
        if "_NCProperties" not in file.attrs:
            datasets = _datasets(file, name)
            if not any("_Netcdf4Dimid" in dataset.attrs for dataset in datasets.values()):
                coordinates = coordinate_names((key, (), dataset.attrs) for key, dataset in datasets.items())
                return [_describe(stamp, key, dataset, key in coordinates) for key, dataset in datasets.items()]
    return list_netcdf(stamp)


def _datasets(file: Any, name: str | None) -> dict[str, Any]:
    """The one called `name` if there is one, since it may be a link, which a visit skips; otherwise all."""
    import h5py

    datasets = {}

    def collect(key: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.shape is not None:
            datasets[key] = node

    if name:
        collect(name, file.get(name))
    if not datasets:
        file.visititems(collect)
    return datasets


def _describe(stamp: Stamp, name: str, dataset: Any, is_coordinate: bool) -> Hdf5Array:
    dtype = native(dataset.dtype)
    return Hdf5Array(
        path=stamp.file,
        name=name,
        format="HDF5",
        shape=dataset.shape,
        stored_dtype=dtype,
        stamp=stamp,
        stored_chunks=dataset.chunks,
        decoding=decoding_for(dtype, dataset.attrs),
        is_coordinate=is_coordinate or dataset.is_scale,
    )
