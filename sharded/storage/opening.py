"""Finds the arrays in a file of any format, and picks the one that was asked for."""

from __future__ import annotations

import errno
import functools
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from sharded.storage import errors
from sharded.storage.extras.parquet import list_parquet, side_by_side
from sharded.storage.extras.tiff import list_tiff, other_files
from sharded.storage.globs import matches
from sharded.storage.hdf5.read import list_hdf5
from sharded.storage.netcdf import NetcdfArray, list_netcdf
from sharded.storage.npy import list_npy
from sharded.storage.npz import list_npz
from sharded.storage.remote.clients import place_to_read
from sharded.storage.remote.credentials import without_credentials
from sharded.storage.remote.objects import local_root
from sharded.storage.remote.place import Place, is_store
from sharded.storage.remote_formats.flat import RemoteFlat
from sharded.storage.remote_formats.opening import list_remote, remote_matches
from sharded.storage.series import Series
from sharded.storage.sniff import file_kind, is_url, path_text, resolve, zarr_metadata_file
from sharded.storage.stamp import Stamp
from sharded.storage.stored import StoredArray
from sharded.storage.variables import Unreadable
from sharded.storage.zarr.read import list_zarr
from sharded.storage.zarr.zipped import zipped_root

MAX_CHUNK_BYTES = 1 << 40
MAX_LISTED_NAMES = 30
_OPENED_AT_ONCE = 32

Options = Mapping[str, Any] | None


def open_array(
    path: Any, name: str | None = None, *, decode: bool = True, storage_options: Options = None
) -> StoredArray:
    """Reads only metadata. A file with one variable besides its coordinates needs no `name`."""
    return _open(path, locate(path, storage_options), _checked_name(name), decode)


def open_arrays(
    paths: Any, name: Any = None, *, decode: bool = True, storage_options: Options = None
) -> list[StoredArray]:
    """One array from each file of a path, a URL, a glob or a store, or of a list of those."""
    is_one = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable) or hasattr(paths, "read")
    given = [paths] if is_one or is_store(paths) else paths
    files = [file for path in given for file in files_named(path, storage_options)]
    if not files:
        raise ValueError("load needs at least one file")
    if isinstance(name, list | tuple):
        return [_open_columns(resolve(file), name) for file in files]
    name, real_folder = _checked_name(name), functools.cache(os.path.realpath)
    places = [locate(file, storage_options, real_folder) for file in files]
    if storage_options and all(isinstance(place, str) for place in places):
        raise TypeError(f"storage_options go with a URL, and {places[0]} is a local path")
    opens = [functools.partial(_open, file, place, name, decode) for file, place in zip(files, places)]
    if len(files) == 1:
        return [opens[0]()]
    series, arrays, included = Series(name), [], set()
    threads = ThreadPoolExecutor(_OPENED_AT_ONCE, "sharded-open")
    with warnings.catch_warnings(), ExitStack() as cleanup:  # the threads set filters, and restore them in any order
        cleanup.callback(threads.shutdown, cancel_futures=True)
        started = {n: threads.submit(opens[n]) for n, place in enumerate(places) if isinstance(place, Place)}
        for n, place in enumerate(places):
            if isinstance(place, Place):
                arrays.append(started[n].result())
            elif place not in included:
                arrays.append(series.array_at(place, opens[n]))
                included |= other_files(arrays[-1])
    return arrays


def _open_columns(path: str, names: Sequence[str]) -> StoredArray:
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"name must be a string, None or a list of Parquet columns, not {names!r}")
    if is_url(path):
        raise ValueError(f"{without_credentials(path)} must be copied to a disk: Parquet is not read at a URL")
    arrays = list_parquet(Stamp.take(path), names) if file_kind(path) == "parquet" else list_arrays(path)
    columns = [_pick(path, arrays, name) for name in names]
    for column in columns:
        _check_readable(column)
    return side_by_side(columns)


def list_arrays(path: Any, storage_options: Options = None) -> list[StoredArray]:
    """Every variable of a file, including those that `open_array` refuses."""
    return _arrays_in(path, locate(path, storage_options), None)


def files_named(path: Any, options: Options = None) -> list[Any]:
    """The matches of a glob, and anything else as it is."""
    if is_store(path):
        return [path]
    return remote_matches(text, options) if is_url(text := path_text(path)) else matches(path)


def locate(path: Any, options: Options, real_folder: Callable[[str], str] = os.path.realpath) -> str | Place:
    """The real path of what is on a disk, even if a store stands for it."""
    if is_store(path):
        place = place_to_read(path, options)
        return os.path.realpath(root) if (root := local_root(path)) else place
    return Place.of(text, options) if is_url(text := resolve(path, real_folder)) else text


def _checked_name(name: str | None) -> str | None:
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string or None, not {name!r}")
    return name and name.strip("/")


def _open(given: Any, path: str | Place, name: str | None, decode: bool) -> StoredArray:
    array = _pick(path if isinstance(path, str) else path.label, _arrays_in(given, path, name), name)
    if not decode:
        if isinstance(array, NetcdfArray | RemoteFlat):
            array = array.characters or array
        array = replace(array, decoding=None)
    _check_readable(array)
    return array


def _arrays_in(given: Any, path: str | Place, name: str | None) -> list[StoredArray]:
    """`path` is the `given` one, resolved. A format may leave out the others when it has the array called `name`."""
    if isinstance(path, Place):
        return list_remote(path, name)
    if zarr_metadata_file(path):
        return list_zarr(path, name)
    if not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    stamp = Stamp.take(path)
    match file_kind(path):
        case "npy":
            return list_npy(stamp)
        case "npz":
            if arrays := list_npz(stamp):
                return arrays
            with errors.parsing(path, "Zarr"):
                is_zarr = zipped_root(path) is not None
            return list_zarr(path, name) if is_zarr else []
        case "netcdf3":
            return list_netcdf(stamp)
        case "hdf5":
            return list_hdf5(stamp, name, path if is_store(given) else str(Path(path_text(given)).absolute()))
        case "tiff":
            return list_tiff(stamp, name)
        case "parquet":
            return list_parquet(stamp, name)
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder with no Zarr metadata; name a file in it, or several by a glob")
    what = "is not an array file" if stamp.size else "is empty"
    raise ValueError(f"{path} {what}: expected .npy, .npz, Zarr, HDF5, NetCDF, TIFF or Parquet")


def _pick(path: str, arrays: list[StoredArray], name: str | None) -> StoredArray:
    if not arrays:
        raise ValueError(f"{path} holds no arrays")
    if name is None:
        candidates = [array for array in arrays if not array.is_coordinate] or arrays
        if len(candidates) > 1:
            raise ValueError(f"{path} holds several variables; name one of {_names(candidates)}")
        return candidates[0]
    for array in arrays:
        if array.name == name:
            return array
    if arrays[0].name is None:
        raise KeyError(f"{path} holds one array, which has no name; leave out {name!r}")
    raise KeyError(f"{path} has no variable {name!r}; it has {_names(arrays)}")


def _names(arrays: list[StoredArray]) -> str:
    listed = ", ".join(str(array.name) for array in arrays[:MAX_LISTED_NAMES])
    return listed if len(arrays) <= MAX_LISTED_NAMES else f"{listed} and {len(arrays) - MAX_LISTED_NAMES} more"


def _check_readable(array: StoredArray) -> None:
    if isinstance(array, Unreadable):
        raise array.error
    if array.decoding and array.decoding.fault:
        raise ValueError(f"{array.label} cannot be decoded: {array.decoding.fault}; decode=False gives what is stored")
    dtype = array.stored_dtype
    if dtype.hasobject:
        what = "pickled Python objects" if array.format.startswith(".np") else "items of variable length"
        raise ValueError(f"{array.label} holds {what}, which are refused; store a dtype of fixed size")
    if math.prod(filter(None, array.shape)) * max(1, dtype.itemsize) > sys.maxsize:
        raise ValueError(f"{array.label} claims an absurd shape, {array.shape}; its header is corrupt")
    if array.stored_chunks and math.prod(array.stored_chunks) * dtype.itemsize > MAX_CHUNK_BYTES:
        raise ValueError(f"{array.label} claims absurd chunks, {array.stored_chunks}; its header is corrupt")
