"""Finds the arrays at a URL or in a store, and the URLs that a glob matches."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from sharded.storage.globs import in_order
from sharded.storage.remote import clients
from sharded.storage.remote.credentials import without_credentials
from sharded.storage.remote.objects import forget_listings
from sharded.storage.remote.place import Place, is_http
from sharded.storage.remote.versions import Folder
from sharded.storage.remote_formats.file import HEAD_BYTES, RemoteFile
from sharded.storage.remote_formats.flat import list_remote_netcdf3, list_remote_npy
from sharded.storage.remote_formats.hdf5_arrays import list_remote_hdf5
from sharded.storage.remote_formats.zarr_arrays import list_remote_zarr
from sharded.storage.sniff import kind_of
from sharded.storage.stored import StoredArray


def list_remote(place: Place, name: str | None) -> list[StoredArray]:
    """A store holds Zarr. A URL may also name one file; its suffix only says which to try first."""
    if not isinstance(place.source, str):
        return list_remote_zarr(place, name)
    attempts, faults = [_list_file, list_remote_zarr], []
    for attempt in attempts if re.search(r"(?<!/)\.(?!zarr$)\w+$", _last_part(place)) else attempts[::-1]:
        try:
            if (arrays := attempt(place, name)) is not None:
                return arrays
        except (FileNotFoundError, PermissionError) as error:  # S3 says the second for the first, unless it may list
            faults.append(error)
    raise next((each for each in faults if isinstance(each, PermissionError)), None) or FileNotFoundError(
        f"there is no Zarr array or group, and no .npy, HDF5 or NetCDF file, at {place.label}"
    )


def _last_part(place: Place) -> str:
    return place.label.partition("://")[2].partition("/")[2].rpartition("/")[2]


def _list_file(place: Place, name: str | None) -> list[StoredArray] | None:
    """None unless it is a file of a known kind. A web server answers for a folder too."""
    is_top = not _last_part(place) and "::" not in place.label
    if is_top or (reply := clients.get(place, "", range(HEAD_BYTES))) is None:
        return None
    head = bytes(reply.data)
    file = RemoteFile(Folder.of_object(place, reply.version), head)
    match kind_of(lambda start, length: head[start : start + length]):
        case None:
            return None
        case "npy":
            return list_remote_npy(file)
        case "netcdf3":
            return list_remote_netcdf3(file)
        case "hdf5":
            return list_remote_hdf5(file, name)
    raise ValueError(f"{place.label} must be copied to a disk: only Zarr, .npy, HDF5 and NetCDF are read at a URL")


def remote_matches(url: str, options: Mapping[str, Any] | None) -> list[str]:
    """The URL itself, unless its path is a glob. On the web, `?` starts the query."""
    address, mark, query = url.partition("?") if is_http(url) or "?versionId=" in url else (url, "", "")
    if "::" in address.partition("://")[0] or not (
        glob := re.fullmatch(r"(.*?://[^/]*[^*?\[]*)/(.*[*?\[].*)", address)
    ):
        return [url]
    folder, pattern = glob.groups()

    async def find(store: Any) -> list[str]:
        forget_listings(store)
        root = store.path.rstrip("/") + "/"
        return [each.removeprefix(root).rstrip("/") for each in await store.fs._glob(root + pattern.rstrip("/"))]

    if found := Place.of(folder + mark + query, options).request(find):
        return [f"{folder}/{each}{mark}{query}" for each in in_order(found, "/")]
    if "*" not in pattern:  # a name that only looks like a glob
        return [url]
    raise FileNotFoundError(f"no file matches {without_credentials(url)}")
