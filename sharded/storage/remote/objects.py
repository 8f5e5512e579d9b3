"""The requests that a save makes of a store, and which stores the devices can write to."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle

from sharded.storage.remote.place import Place, is_obstore, unwrapped

MOST_REQUESTS = 32
"""How many writes or deletions one process has in flight."""
_PRIVATE_PROTOCOLS = {"memory", "zip", "tar", "reference"}
_BUCKET_PROTOCOLS = {"s3", "gs", "gcs", "abfs"}


def key_of(*parts: str | None) -> str:
    return "/".join(filter(None, parts))


def _file_system(store: Any) -> Any:
    """That of zarr's fsspec store. A subclass may do more than call it, and so gives None as other stores do."""
    return store.fs if type(store) is sys.modules["zarr"].storage.FsspecStore else None


async def get(store: Any, key: str) -> bytes | None:
    from zarr.core.buffer import default_buffer_prototype

    forget_listings(store)
    found = await store.get(key, default_buffer_prototype())
    return None if found is None else found.to_bytes()


async def put(store: Any, key: str, content: bytes | None) -> None:
    """None deletes the object, if there is one."""
    from zarr.core.buffer import default_buffer_prototype

    if (files := _file_system(store)) is None:
        buffer = None if content is None else default_buffer_prototype().buffer.from_bytes(content)
        await (store.delete(key) if buffer is None else store.set(key, buffer))
    elif content is not None:  # zarr would copy it
        await files._pipe_file(key_of(store.path, key), content)
    else:  # zarr would expand the path as a glob
        with suppress(FileNotFoundError):
            await files._rm_file(key_of(store.path, key))


def read(place: Place, keys: Sequence[str]) -> list[bytes | None]:
    async def get_all(store: Any) -> list[bytes | None]:
        return await asyncio.gather(*(get(store, key) for key in keys))

    return place.request(get_all)


def write(place: Place, key: str, content: bytes | None) -> None:
    place.request(lambda store: put(store, key, content))


def keys_under(place: Place, folder: str) -> list[str]:
    """At any depth, and relative to `folder`. The empty objects by which consoles show folders are left out."""
    prefix = folder and folder + "/"

    async def listing(store: Any) -> list[str]:
        forget_listings(store)
        return [key async for key in store.list_prefix(prefix)]

    keys = (key.removeprefix(prefix) for key in place.request(listing) if key.startswith(prefix))
    return [key for key in keys if key and not key.endswith("/")]


def is_object(place: Place, folder: str) -> bool:
    """Whether there is an object with the very name that the folder is to have."""

    async def look(store: Any) -> bool:
        if files := _file_system(store):
            forget_listings(store)
            with suppress(FileNotFoundError):
                return (await files._info(key_of(store.path, folder)))["type"] == "file"
            return False
        return bool(folder) and await store.exists(folder)

    return place.request(look)


def forget_listings(store: Any) -> None:
    """fsspec remembers them, whatever other processes have written since."""
    for files in _file_systems(store):
        files.invalidate_cache()


def _file_systems(store: Any) -> Iterable[Any]:
    """That of an fsspec store, and those that it wraps."""
    while (store := getattr(store, "sync_fs", None) or getattr(store, "fs", None)) is not None:
        yield store


def folder_above(place: Place) -> Place | None:
    """None at the top of a bucket, and for a store that does not tell where it is."""
    store = place.store()
    if files := _file_system(store):
        path = store.path.rstrip("/").rpartition("/")[0]
        return Place.of(type(store)(files, path=path)) if path.strip("/") and not path.endswith("/") else None
    if is_obstore(inner := getattr(store, "store", store)) and hasattr(inner, "config") and inner.prefix:
        arguments, options = inner.__getnewargs_ex__()
        return Place.of(type(inner)(*arguments, **options | {"prefix": inner.prefix.rpartition("/")[0] or None}))
    return None


def local_root(store: Any) -> str | None:
    """The absolute path of a store of zarr or obstore that is just a folder."""
    if "zarr" in sys.modules and type(store) is sys.modules["zarr"].storage.LocalStore:
        return os.path.abspath(store.root)
    if is_obstore(inner := getattr(store, "store", store)) and type(inner).__name__ == "LocalStore":
        return os.path.abspath(inner.prefix or "/")
    return None


def is_icechunk(store: Any) -> bool:
    return "icechunk" in sys.modules and isinstance(store, sys.modules["icechunk"].IcechunkStore)


def _protocols(store: Any) -> list[Sequence[str]]:
    return [[each] if isinstance(each := files.protocol, str) else each for files in _file_systems(store)]


def puts_whole(store: Any) -> bool:
    """Whether an object is known to appear only once all of it is there, which is not so over SFTP, say."""
    from zarr.storage import LocalStore, ObjectStore

    is_bucket = not all(map(_BUCKET_PROTOCOLS.isdisjoint, _protocols(store := unwrapped(store))))
    return is_bucket or isinstance(store, LocalStore | ObjectStore)


def devices_reach(store: Any) -> bool:
    """Whether a copy of a zarr store, in another process, is known to write to the same objects."""
    from zarr.storage import FsspecStore, LocalStore, ObjectStore

    try:
        pickled = cloudpickle.dumps(store)
    except Exception:  # it holds a lock or a connection, or is obstore's store in memory
        return False
    if is_icechunk(store := unwrapped(store)):
        return b"in_memory" not in pickled  # a session does not tell its storage in any other way
    is_private = not all(map(_PRIVATE_PROTOCOLS.isdisjoint, _protocols(store)))
    return isinstance(store, FsspecStore | LocalStore | ObjectStore) and not is_private
