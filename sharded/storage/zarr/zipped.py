"""Opens a Zarr store that was written to a zip file, or zipped later with its folder."""

from __future__ import annotations

import os
import zipfile
from typing import Any

from sharded.storage.sniff import ZARR_METADATA


def zipped_root(path: str) -> str | None:
    """The folder of the archive that holds the outermost Zarr metadata, if there is exactly one."""
    with zipfile.ZipFile(path) as archive:
        parts = [name.rpartition("/") for name in archive.namelist()]
    folders = {folder for folder, _, file in parts if file in ZARR_METADATA}
    root = min(folders, key=len, default=None)
    if root and not all(f"{folder}/".startswith(f"{root}/") for folder in folders):
        raise ValueError("it holds several Zarr stores; unzip it first")
    return root


def zipped_store(location: str) -> Any:
    """For the path of a zip file, or of a member of the group in one. None for a folder."""
    from zarr.core.sync import sync
    from zarr.storage import StorePath, ZipStore

    archive = location
    while not os.path.exists(archive):
        archive = os.path.dirname(archive)
    if not os.path.isfile(archive):
        return None
    store = sync(ZipStore.open(archive, mode="r"))  # older versions do not open it on first use
    return StorePath(store, f"{zipped_root(archive)}{location[len(archive) :]}")
