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


def declared_chunks(x: Any) -> Shape | None:
    """Those of a library's array, if it has regular ones."""
    chunks = None
    with suppress(NotImplementedError):  # zarr's answer for chunks of several lengths
        chunks = x.chunking() if hasattr(x, "chunking") else getattr(x, "chunks", None)
    return tuple(chunks) if isinstance(chunks, list | tuple) and chunks else None


def part_shape(x: Any) -> Shape | None:
    """How much of a large array of numbers on disk to copy at a time, in whole chunks. None for anything else."""
    if (type(x).__module__.partition(".")[0], type(x).__name__) not in LIBRARY_CLASSES:
        return None
    dtype = np.dtype(x.dtype)
    if dtype.kind not in "biufcmM" or (nbytes := math.prod(x.shape or ()) * dtype.itemsize) <= PART_BYTES:
        return None
    if nbytes > usable_memory():
        raise MemoryError(f"an array of {nbytes:,} bytes on disk is too large to copy: sh.load reads it lazily")
    return fit_block(x.shape, PART_BYTES // dtype.itemsize, declared_chunks(x))
