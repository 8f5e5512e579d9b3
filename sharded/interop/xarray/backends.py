"""What xarray's backend arrays tell of the files behind them."""

from __future__ import annotations

import os
import sys
from typing import Any

from sharded.sharding.box import Shape
from sharded.storage.on_disk import declared_chunks
from sharded.storage.remote.clients import place_to_read
from sharded.storage.remote.place import Place
from sharded.storage.sniff import is_url, zarr_metadata_file


def is_zarr(array: Any) -> bool:
    return hasattr(array, "store_path")


def local_folder(array: Any) -> str | None:
    """That of a Zarr array on disk. Its store's path becomes absolute, since devices have other working folders."""
    from zarr.storage import LocalStore

    if not isinstance(store := array.store, LocalStore):
        return None
    store.root = store.root.absolute()
    return os.path.join(store.root, array.path)


def library_array(backend: Any) -> Any:
    """The variable as zarr, netCDF4 or h5netcdf has it. None for other engines."""
    return backend.get_array() if hasattr(backend, "get_array") else None


def file_chunks(backend: Any) -> Shape | None:
    return declared_chunks(library_array(backend))


def _opened_with(backend: Any) -> Any:
    """The path, URL or file that its engine was given."""
    return next(iter(getattr(getattr(getattr(backend, "datastore", None), "_manager", None), "_args", ())), None)


def remote_place(backend: Any) -> Place | None:
    if is_zarr(array := library_array(backend)):
        return None if local_folder(array) else place_to_read(array.store)
    file = _opened_with(backend)
    if "fsspec" in sys.modules and isinstance(file, sys.modules["fsspec"].spec.AbstractBufferedFile):
        return Place.in_file_system(file.fs, file.path)
    return Place.of(file) if isinstance(file, str) and is_url(file) else None


def location(backend: Any) -> tuple[str, str | None]:
    """A name for messages, and the local file, if there is one, that changes when the array is replaced."""
    if place := remote_place(backend):
        return place.label, None
    if is_zarr(array := library_array(backend)) and (folder := local_folder(array)):
        return folder, zarr_metadata_file(folder)
    if isinstance(path := _opened_with(backend), str):
        return path, path if os.path.isfile(path) else None
    return type(backend).__name__, None
