"""What counts of a stored array in a digest: the version of all its bytes, but not who opened it, where or when."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from sharded.graph.identity.digest import UnstableError
from sharded.sharding.box import blocks, whole
from sharded.storage.foreign.kept import KeptArray
from sharded.storage.foreign.packing import unpack
from sharded.storage.foreign.sliceable import SliceableArray
from sharded.storage.grid import chunk_coordinates
from sharded.storage.remote import clients, objects
from sharded.storage.remote.array import RemoteArray
from sharded.storage.remote.clients import SIDE_REQUESTS, Version
from sharded.storage.remote_formats.zarr_arrays import CodedRemoteZarr, PlainRemoteZarr
from sharded.storage.stamp import Stamp
from sharded.storage.stored import StoredArray
from sharded.storage.zarr.documents import matching, template_of
from sharded.storage.zarr.grid import is_rectilinear
from sharded.storage.zarr.read import ZarrArray

_HANDLES = ("xarray.backends.file_manager", "xarray.backends.locks")
"""Their objects have random names. The file that they lead to has a stamp."""


def stand_in(x: Any) -> Any:
    if isinstance(x, Stamp):
        return x.file, x.size, x.modified_ns
    if type(x).__module__ in _HANDLES:
        return None
    if not isinstance(x, StoredArray):
        return x
    if isinstance(x, KeptArray):
        return x.original
    described = x.path, x.name, x.shape, x.stored_dtype, x.decoding, x.stamp
    if x.format == "xarray":
        if x.stamp is None or not os.path.isfile(x.path):
            raise UnstableError(f"{x.label}, in which a change would not show through xarray's engine; use sh.load")
        return described, unpack(x.pickled)  # type: ignore[attr-defined]
    if isinstance(x, SliceableArray):
        return described, unpack(x.pickled), x.cuts, x.stamps
    if isinstance(x, RemoteArray):
        return described, _versions_in_store(x)
    if isinstance(x, ZarrArray):
        return described, _versions_of_chunks(x)
    return x


def _versions_of_chunks(x: ZarrArray) -> Any:
    if (stamps := x.chunk_stamps) is None:  # a zip file
        return None
    if stamps.names is not None:
        return stamps.names, np.frombuffer(stamps.versions, np.uint64) >> 32  # without the inodes
    digest = hashlib.sha256()
    for folder, folders, names in os.walk(x.location, followlinks=True):
        folders.sort()
        for file in (os.path.join(folder, name) for name in sorted(names) if not name.startswith(".")):
            stamps.check(file, x.path)
            digest.update(b"%s\0%d %d\0" % (os.fsencode(file), (status := os.stat(file)).st_size, status.st_mtime_ns))
    return digest.digest()


def _versions_in_store(x: RemoteArray) -> Any:
    place, prefix = x.folder.place, x.folder.prefix
    if objects.is_icechunk(place.source) and place.source.session.read_only:
        return place.source.session.snapshot_id
    listing = x.folder.known if x.folder.known.is_complete else clients.listing(place, prefix, is_whole=True)
    versions: Any = listing.versions.items()
    if not listing.is_complete:
        keys = [x.folder.anchor.key, *_keys_of(x)]
        versions = zip(keys, SIDE_REQUESTS.map(lambda key: clients.head(place, objects.key_of(prefix, key)), keys))
    found = {key: own for key, own in versions if own}
    if isinstance(x, PlainRemoteZarr | CodedRemoteZarr):  # a draft of a save over it lies among its objects
        with suppress(ValueError):  # its keys are of a kind that no save replaces
            template = x.files.key if isinstance(x, PlainRemoteZarr) else template_of(x.metadata.to_dict())
            found = {key: found[key] for key in matching(found, [template, x.folder.anchor.key])}
    return hashlib.sha256(repr([(key, _told_by(found[key], x)) for key in sorted(found)]).encode()).digest()


def _keys_of(x: RemoteArray) -> Iterator[str]:
    assert isinstance(x, PlainRemoteZarr | CodedRemoteZarr)  # the listing of a single file is complete
    if isinstance(x, CodedRemoteZarr) and is_rectilinear(x):
        raise UnstableError(f"{x.label}, whose store cannot list its uneven chunks")
    for box in blocks(whole(x.shape), x.object_shape):
        place = chunk_coordinates(box, x.object_shape)
        yield x.files.key.format(*place) if isinstance(x, PlainRemoteZarr) else x.metadata.encode_chunk_key(place)


def _told_by(version: Version, x: RemoteArray) -> Any:
    if not version.tag and not version.modified:
        raise UnstableError(f"{x.label}, whose store does not tell whether it has changed")
    return version.tag or (version.size, version.modified)
