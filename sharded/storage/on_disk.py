"""Arrays that h5py, zarr or netCDF4 has open. They are copied, since the program may change or delete their files."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import numpy as np

from sharded.machine import usable_memory
from sharded.sharding.box import Shape, fit_block

PART_BYTES = 4 << 20
LIBRARY_CLASSES = {("h5py", "Dataset"), ("zarr", "Array"), ("netCDF4", "Variable")}


def part_shape(x: Any) -> Shape | None:
    """How much of a large array of numbers on disk to copy at a time, in whole chunks. None for anything else."""
    if (type(x).__module__.partition(".")[0], type(x).__name__) not in LIBRARY_CLASSES:
        return None
    dtype = np.dtype(x.dtype)
    if dtype.kind not in "biufcmM" or (nbytes := math.prod(x.shape or ()) * dtype.itemsize) <= PART_BYTES:
        return None
    if nbytes > usable_memory():
        raise MemoryError(f"an array of {nbytes:,} bytes on disk is too large to copy: sh.load reads it lazily")
    chunks = None
    with suppress(NotImplementedError):  # zarr's answer for chunks of several lengths
        chunks = x.chunking() if type(x).__name__ == "Variable" else x.chunks
    return fit_block(x.shape, PART_BYTES // dtype.itemsize, None if chunks == "contiguous" else chunks)
