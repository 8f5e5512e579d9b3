"""Arrays that lie uncompressed in one stretch of a file: .npy files, stored .npz members, memory maps."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from sharded.sharding.box import Box
from sharded.storage import errors
from sharded.storage.byte_ranges import read_box, read_rows
from sharded.storage.grid import Indices
from sharded.storage.stamp import Stamp
from sharded.storage.stored import Fetch, StoredArray, native


@dataclass(frozen=True, kw_only=True)
class FlatArray(StoredArray):
    """An array whose items follow each other from an offset in the file."""

    offset: int
    file_dtype: np.dtype

    fetches_in_place = reads_in_parallel = True

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        def fetch(box: Box, out: np.ndarray) -> None:
            if not out.nbytes:
                return
            if self.fortran:
                read_box(file.fileno(), self.offset, self.shape[::-1], box[::-1], out.T)
            else:
                read_box(file.fileno(), self.offset, self.shape, box, out)
            make_native(out, self.file_dtype)

        with open(self.path, "rb", buffering=0) as file:
            yield fetch

    def _take_windows(self, axes: Sequence[int], indices: Indices, rest: Box, out: np.ndarray) -> None:
        """Points along the leading axes name ranges of bytes, which need no box each."""
        rank, is_plain = len(axes), out.nbytes and self.decoding is None and out.flags.c_contiguous
        if is_plain and not self.fortran and axes[-1] == rank - 1:
            rows = np.ravel_multi_index(tuple(indices), self.shape[:rank]) if rank > 1 else indices[0]
            with open(self.path, "rb", buffering=0) as file:
                try:
                    if read_rows(file.fileno(), self.offset, self.shape[rank:], rows, rest, out):
                        return make_native(out, self.file_dtype)
                except (OSError, EOFError) as error:
                    raise OSError(f"{self.label} cannot be read: {errors.cause_of(error)}") from None
        return super()._take_windows(axes, indices, rest, out)


def make_native(array: np.ndarray, written_as: np.dtype) -> None:
    """Swaps bytes in place, in an array of a native type that was filled with bytes of `written_as`."""
    if written_as.names is not None:
        for name in written_as.names:
            make_native(array[name], written_as[name].base)
    elif not written_as.isnative:
        array.byteswap(inplace=True)


def from_memmap(array: np.ndarray) -> StoredArray | None:
    """The part of a file that a contiguous view of a read-only `np.memmap` shows, or None."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.mode == "r"):
        return None
    if root.filename is None or not array.nbytes or not array.flags.forc or array.dtype.hasobject:
        return None
    path = os.path.realpath(root.filename)
    if not os.path.isfile(path) or not _is_mapped_at(path, root.ctypes.data):
        return None
    return FlatArray(
        path=path,
        name=None,
        format="memory map",
        shape=array.shape,
        stored_dtype=native(array.dtype),
        stamp=Stamp.take(path),
        fortran=not array.flags.c_contiguous,
        offset=root.offset + array.ctypes.data - root.ctypes.data,
        file_dtype=array.dtype,
    )


def _is_mapped_at(path: str, address: int) -> bool:
    """A map outlives its file's name, so the path may by now lead to other data."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            lines = maps.read().splitlines()
    except OSError:
        return False
    for line in lines:
        if line.endswith(b" " + os.fsencode(path)):
            start, stop = (int(bound, 16) for bound in line.split()[0].split(b"-"))
            if start <= address < stop:
                return True
    return False
