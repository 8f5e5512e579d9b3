"""The metadata files of a Zarr folder as they are, by which the stores of a series are known to be alike."""

from __future__ import annotations

import os
from collections.abc import Hashable

from sharded.storage.sniff import zarr_kind

_FILES = ("zarr.json", ".zarray", ".zattrs", ".zgroup")


def metadata_of(folder: str, name: str | None) -> Hashable:
    """All that decides which array a folder gives for `name`, and what it is. None if that is not plain to see."""
    if not os.path.isdir(folder):
        return None
    try:
        if name is None:
            return _tree(folder)
        member = _files(os.path.join(folder, name))
        is_plain = "/" not in name and name not in ("", ".", "..") and member and zarr_kind(folder) == "group"
        return (os.path.exists(os.path.join(folder, "zarr.json")), member) if is_plain else None
    except (OSError, RecursionError):  # zarr will say what is wrong
        return None


def _files(folder: str) -> tuple[tuple[str, bytes], ...]:
    found = []
    for name in _FILES:
        if os.access(path := f"{folder}/{name}", os.F_OK):
            with open(path, "rb", buffering=0) as file:
                found.append((name, file.readall()))
            if name == "zarr.json":  # version 3 goes first
                break
    return tuple(found)


def _tree(folder: str) -> Hashable:
    files = _files(folder)
    if not files or not (files[-1][0] == ".zgroup" or b'"group"' in files[0][1]):  # an array's folders hold chunks
        return files
    with os.scandir(folder) as entries:
        return files, frozenset((entry.name, _tree(entry.path)) for entry in entries if entry.is_dir())
