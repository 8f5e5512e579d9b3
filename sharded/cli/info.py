"""The shape, dtype, size and chunks of each array in a file.

It reads only metadata, and starts no devices.
"""

from __future__ import annotations

import argparse
import json
import math
from typing import Any

from sharded import storage
from sharded.sizes import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .npy, .npz, Zarr, HDF5 or NetCDF file")
    parser.add_argument("--name", metavar="VAR", help="describe only this variable")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _describe(array: storage.StoredArray) -> dict[str, Any]:
    return {
        "name": array.name,
        "shape": array.shape,
        "dtype": str(array.dtype),
        "stored_dtype": str(array.stored_dtype),
        "nbytes": math.prod(array.shape) * array.dtype.itemsize,
        "chunks": array.stored_chunks,
    }


def _row(entry: dict[str, Any]) -> list[str]:
    name = entry["name"] or "-"
    packing = "" if entry["dtype"] == entry["stored_dtype"] else f" (stored as {entry['stored_dtype']})"
    return [
        name if name.isprintable() else ascii(name),  # a file's text must not drive the terminal
        str(entry["shape"]),
        entry["dtype"] + packing,
        format_bytes(entry["nbytes"]),
        str(entry["chunks"] or "-"),
    ]


def run(arguments: argparse.Namespace) -> int:
    path, name = arguments.file, arguments.name
    arrays = storage.list_arrays(path) if name is None else [storage.open_array(path, name)]
    if not arrays:
        raise ValueError(f"{path} holds no arrays")
    entries = list(map(_describe, arrays))
    if arguments.json:
        print(json.dumps({"path": arrays[0].path, "format": arrays[0].format, "arrays": entries}))
        return 0
    rows = [["name", "shape", "dtype", "size", "chunks"], *map(_row, entries)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    print(f"{path}: {arrays[0].format}")
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0
