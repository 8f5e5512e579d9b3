"""Opens the arrays of a saved tree."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sharded.storage import errors
from sharded.storage.opening import list_arrays, locate, open_array
from sharded.storage.remote import clients
from sharded.storage.remote.place import Place
from sharded.storage.remote_formats.zarr_arrays import list_remote_zarr
from sharded.storage.series import Series
from sharded.storage.stamp import Stamp
from sharded.storage.stored import StoredArray
from sharded.storage.trees.document import KEY, Contents, contents_of
from sharded.storage.variables import Unreadable


class SavedTree(NamedTuple):
    label: str
    manifest: Any
    arrays: list[StoredArray]


def open_tree(path: Any, storage_options: Mapping[str, Any] | None) -> SavedTree:
    """Reads only metadata. An array by itself is a tree of one leaf."""
    if isinstance(place := locate(path, storage_options), Place):
        if contents := _remote_contents(place):
            return SavedTree(place.label, contents.manifest, _remote_arrays(place, contents))
    elif storage_options:
        raise TypeError(f"storage_options go with a URL, and {place} is a local path")
    elif os.path.isfile(top := os.path.join(place, KEY)):
        stamp = Stamp.take(top)
        if contents := contents_of(Path(top).read_bytes(), place):
            series, folders = Series(None), [os.path.join(place, name) for name in contents.names]
            arrays = [series.array_at(each, functools.partial(open_array, each, decode=False)) for each in folders]
            stamp.check(place)  # or they might be of two saves
            return SavedTree(place, contents.manifest, arrays)
    label, arrays = place.label if isinstance(place, Place) else place, list_arrays(path, storage_options)
    if [array.name for array in arrays] != [None]:
        raise ValueError(f"{label} is not a tree that sh.save has written: open its arrays with sh.load")
    return SavedTree(label, {"array": 0}, [open_array(path, storage_options=storage_options)])


def _remote_contents(place: Place) -> Contents | None:
    reply = clients.get(place, KEY)
    return contents_of(reply and bytes(reply.data), place.label)


def _remote_arrays(place: Place, contents: Contents) -> list[StoredArray]:
    found = {array.name: array for array in list_remote_zarr(place, None)}
    # Chunks that another save had deleted before they were listed would pass for zeros.
    if _remote_contents(place) != contents or not found.keys() >= set(contents.names):
        raise errors.changed(place.label)
    for name in contents.names:
        if isinstance(array := found[name], Unreadable):
            raise array.error
    return [found[name] for name in contents.names]
