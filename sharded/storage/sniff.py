"""Tells what is at a path by its content."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from typing import Any, Literal
from urllib.parse import unquote

FileKind = Literal["npy", "npz", "netcdf3", "hdf5", "tiff", "parquet"]
ZarrKind = Literal["array", "group"]

MAGIC: dict[bytes, FileKind] = {
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "npz",
    b"PK\x05\x06": "npz",
    b"CDF\x01": "netcdf3",
    b"CDF\x02": "netcdf3",
    b"CDF\x05": "netcdf3",
    **dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "tiff"),
    b"PAR1": "parquet",
}
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")


def file_kind(path: str) -> FileKind | None:
    if not os.path.isfile(path):
        return None
    with open(path, "rb", buffering=0) as file:
        return kind_of(lambda start, length: os.pread(file.fileno(), length, start))


def kind_of(read: Callable[[int, int], bytes]) -> FileKind | None:
    """`read` gives the bytes from a position, up to a length."""
    head = read(0, len(HDF5_MAGIC))
    for magic, kind in MAGIC.items():
        if head.startswith(magic):
            return kind
    position = 512  # HDF5 may begin after a user block, whose size is a power of two
    while head and head != HDF5_MAGIC:
        head, position = read(position, len(HDF5_MAGIC)), 2 * position
    return "hdf5" if head else None


def zarr_metadata_file(folder: str) -> str | None:
    if not os.path.isdir(folder):
        return None
    return next(filter(os.path.isfile, (os.path.join(folder, name) for name in ZARR_METADATA)), None)


def zarr_kind(folder: str) -> ZarrKind | None:
    metadata = zarr_metadata_file(folder)
    if metadata is None:
        return None
    if not metadata.endswith("zarr.json"):
        return "array" if metadata.endswith(".zarray") else "group"
    try:
        with open(metadata, "rb") as file:
            kind = json.load(file)["node_type"]
    except (ValueError, KeyError, TypeError):
        return None
    return kind if kind in ("array", "group") else None


def is_url(path: str) -> bool:
    return "://" in path


def path_text(path: Any) -> str:
    """A path as a string, with `~` expanded and a file URL turned into a local path."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            f"expected a path, not {type(path).__name__}: the devices open a file themselves. "
            "For data in memory, use sh.asarray"
        )
    text = os.fsdecode(path)
    if scheme := re.match(r"file:(//localhost(?=/)|//|(?=/))", text, re.IGNORECASE):
        text = unquote(text[scheme.end() :])
    return os.path.expanduser(text)


def resolve(path: str | os.PathLike[str], real_folder: Callable[[str], str] = os.path.realpath) -> str:
    """A remote URL as it is; anything else as an absolute path without links. `real_folder` may have a cache."""
    text = path_text(path)
    if is_url(text):
        return text
    folder, name = os.path.split(text)
    is_plain = name not in ("", ".", "..") and not os.path.islink(text)
    return os.path.join(real_folder(folder), name) if is_plain else os.path.realpath(text)
