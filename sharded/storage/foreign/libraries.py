"""An array that zarr or h5py has open, opened again by its path. The program's own handle may then be closed."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from typing import Any

from sharded.storage import on_disk
from sharded.storage.foreign.kept import Keeper, KeptArray
from sharded.storage.hdf5.read import describe_dataset
from sharded.storage.hdf5.sources import Search
from sharded.storage.opening import open_array
from sharded.storage.remote.clients import place_to_read
from sharded.storage.remote.objects import devices_reach, local_root
from sharded.storage.remote_formats.zarr_arrays import describe
from sharded.storage.sniff import resolve
from sharded.storage.stamp import Stamp
from sharded.storage.stored import StoredArray, native


class UnsendableError(Exception):
    """Says why the devices cannot read a source themselves."""


def is_instance(x: Any, module: str, name: str) -> bool:
    """Without importing the library, since nobody has one of its objects before that."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def is_reopened(x: Any) -> bool:
    """Not a Zarr array in memory, or in a folder behind the user's own store, for which a pickle is right."""
    if not is_instance(x, "zarr", "Array"):
        return is_instance(x, "h5py", "Dataset")
    from zarr.storage import LocalStore, MemoryStore

    inner = innermost_store(x)
    return type(x.store) is LocalStore or not (isinstance(inner, LocalStore) or type(inner) is MemoryStore)


def folder_of(store: Any) -> str | None:
    """That of a store which is just a folder. Dask opens a path through fsspec."""
    if is_instance(store, "zarr.storage", "FsspecStore"):
        files = getattr(store.fs, "sync_fs", store.fs)
        return resolve(store.path) if is_instance(files, "fsspec.implementations.local", "LocalFileSystem") else None
    return local_root(store)


def innermost_store(x: Any) -> Any:
    store = x.store
    while is_instance(store, "zarr.storage", "WrapperStore"):
        store = store._store
    return store


def reopened(x: Any, keeper: Keeper) -> StoredArray:
    """For an array that `is_reopened`. It gives the stored numbers, as its library does."""
    try:
        return _zarr_array(x, keeper) if is_instance(x, "zarr", "Array") else _dataset(x, keeper)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UnsendableError(str(error)) from None


def _zarr_array(x: Any, keeper: Keeper) -> StoredArray:
    from zarr.storage import ZipStore

    if root := folder_of(x.store):
        stored: Any = _matching(open_array(os.path.join(root, x.path), decode=False), x)
        return keeper.kept(stored, stored, stored.twin_store)
    if type(x.store) is ZipStore and x.store.read_only:
        return _with_file_kept(_matching(open_array(str(x.store.path), x.path or None, decode=False), x), keeper)
    if not devices_reach(x.store):
        raise UnsendableError("other processes may not see its store")
    remote = describe(place_to_read(x.store), x.path or None, x)
    _ = remote.folder.known  # its objects are listed before the program can change them
    return replace(remote, decoding=None)


def _matching(stored: StoredArray, x: Any) -> StoredArray:
    if (stored.shape, stored.dtype) != (x.shape, native(x.dtype)):
        raise UnsendableError("its store has changed since it was opened")
    return stored


def _dataset(x: Any, keeper: Keeper) -> StoredArray:
    file = x.file
    if file.mode != "r" or file.swmr_mode:
        raise UnsendableError("its file is open for writing")
    if file.driver != "sec2" or x.name is None:
        raise UnsendableError("it has no path")
    stamp = Stamp.take(os.path.realpath(file.filename))
    if not os.path.samestat(os.stat(stamp.file), os.fstat(file.id.get_vfd_handle())):
        raise UnsendableError("its path now leads to another file")
    stored = replace(describe_dataset(stamp, os.path.abspath(file.filename), x.name, x, Search()), decoding=None)
    if x.nbytes <= on_disk.PART_BYTES and (stored.sources or stamp.size > 2 * on_disk.PART_BYTES):
        raise UnsendableError("it is less work to copy than its files")
    return KeptArray.of(stored, None) if stored.sources else _with_file_kept(stored, keeper)


def _with_file_kept(stored: StoredArray, keeper: Keeper) -> KeptArray:
    return keeper.kept(stored, stored.stamp, lambda path: stored.twin(path, Stamp.take(path)))
