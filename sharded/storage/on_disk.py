"""Arrays that h5py, zarr or netCDF4 has opened, as files that the devices read."""

from __future__ import annotations

import math
import os
import warnings
from typing import Any

from sharded.storage.opening import open_array
from sharded.storage.stored import StoredArray

LARGEST_COPY = 8 << 20
"""Bytes. A copy outlives its file, which is worth more than laziness for a small array."""
LIBRARY_CLASSES = {("h5py", "Dataset"), ("zarr", "Array"), ("netCDF4", "Variable")}


def is_on_disk(x: Any) -> bool:
    return (type(x).__module__.partition(".")[0], type(x).__name__) in LIBRARY_CLASSES


def from_library(x: Any) -> StoredArray | None:
    """The stored form of a large array that was opened only for reading. None, with a warning if large, for a copy."""
    nbytes = math.prod(x.shape or ()) * getattr(x.dtype, "itemsize", 0)
    if nbytes <= LARGEST_COPY:
        return None
    path = name = None
    if type(x).__name__ == "Dataset" and (x.file.mode, x.file.driver) == ("r", "sec2"):
        # The name may lead elsewhere by now, and a path in the file may be that of a link to it.
        file = x.file.filename
        if os.path.exists(file) and os.path.samestat(os.stat(file), os.fstat(x.file.id.get_vfd_handle())):
            path, name = file, x.file[x.ref].name
    elif type(x).__name__ == "Array":
        if type(x.store).__name__ == "MemoryStore":
            return None
        if type(x.store).__name__ == "LocalStore" and x.read_only:
            path = x.store.root / x.path
    if path is not None and (stored := open_array(path, name, decode=False)).shape == x.shape:
        return stored
    warnings.warn(
        f"all {nbytes:,} bytes of an array on disk are being copied into this process: "
        "sh.load(path, name) reads it lazily, on the devices",
        stacklevel=2,
    )
    return None
