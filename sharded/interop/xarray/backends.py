"""What xarray's backend arrays tell of the files behind them."""

from __future__ import annotations

import os
from typing import Any

from sharded.sharding.box import Shape
from sharded.storage.on_disk import declared_chunks
from sharded.storage.sniff import zarr_metadata_file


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


def location(backend: Any) -> tuple[str, str | None]:
    """A name for messages, and the local file, if there is one, that changes when the array is replaced."""
    if is_zarr(array := library_array(backend)):
        if (folder := local_folder(array)) is None:
            return str(array.store_path), None
        return folder, zarr_metadata_file(folder)
    opened_with = getattr(getattr(getattr(backend, "datastore", None), "_manager", None), "_args", ())
    if opened_with and isinstance(path := opened_with[0], str):
        return path, path if os.path.isfile(path) else None
    return type(backend).__name__, None
