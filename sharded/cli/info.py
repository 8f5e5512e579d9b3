"""The shape, dtype, size and chunks of each array in a file.

It reads only metadata, and starts no devices.
"""

from __future__ import annotations

import argparse
import json
import math
from typing import Any

from sharded import storage
from sharded.cli import options
from sharded.sizes import format_bytes
from sharded.storage.opening import files_named
from sharded.storage.remote.credentials import without_credentials
from sharded.storage.variables import Unreadable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=options.FILE_HELP)
    parser.add_argument("--name", metavar="VAR", help="describe only this variable")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _describe(array: storage.StoredArray) -> dict[str, Any]:
    if isinstance(array, Unreadable):
        unknown = dict.fromkeys(["shape", "dtype", "stored_dtype", "nbytes", "chunks"])
        return {"name": array.name, **unknown, "error": str(array.error)}
    return {
        "name": array.name,
        "shape": array.shape,
        "dtype": str(array.dtype),
        "stored_dtype": str(array.stored_dtype),
        "nbytes": math.prod(array.shape) * array.dtype.itemsize,
        "chunks": array.stored_chunks,
    }


def _printable(text: str) -> str:
    """A file's text must not drive the terminal."""
    return text if text.isprintable() else ascii(text)


def _row(entry: dict[str, Any]) -> list[str]:
    name = _printable(entry["name"] or "-")
    if "error" in entry:
        return [name, "-", "unreadable", "-", "-"]
    packing = "" if entry["dtype"] == entry["stored_dtype"] else f" (stored as {entry['stored_dtype']})"
    return [
        name,
        str(entry["shape"]),
        entry["dtype"] + packing,
        format_bytes(entry["nbytes"]),
        str(entry["chunks"] or "-"),
    ]


def _arrays_in(path: str, name: str | None) -> list[storage.StoredArray]:
    arrays = storage.list_arrays(path) if name is None else [storage.open_array(path, name)]
    if not arrays:
        raise ValueError(f"{without_credentials(path)} holds no arrays")
    faults = [array.error for array in arrays if isinstance(array, Unreadable)]
    if len(faults) == len(arrays):
        raise faults[0]
    return arrays


def _print_table(path: str, arrays: list[storage.StoredArray]) -> None:
    entries = list(map(_describe, arrays))
    rows = [["name", "shape", "dtype", "size", "chunks"], *map(_row, entries)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    print(f"{_printable(path)}: {_format(arrays)}")
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    for entry in entries:
        if "error" in entry:
            print(_printable(entry["error"]))


def _format(arrays: list[storage.StoredArray]) -> str:
    return next(array.format for array in arrays if not isinstance(array, Unreadable))


def run(arguments: argparse.Namespace) -> int:
    files = {without_credentials(path): _arrays_in(path, arguments.name) for path in files_named(arguments.file)}
    if arguments.json:
        arrays = [array for each in files.values() for array in each]
        entries = [_describe(array) | ({"path": array.path} if len(files) > 1 else {}) for array in arrays]
        path = arrays[0].path if len(files) == 1 else without_credentials(arguments.file)
        print(json.dumps({"path": path, "format": _format(arrays), "arrays": entries}))
        return 0
    for path, arrays in files.items():
        _print_table(path, arrays)
    return 0
