"""Reads and writes NumPy's .npy format."""

from __future__ import annotations

import functools
import io
import math
import os
import re
import warnings
import zlib
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from sharded.kernels.dtypes import BFLOAT16, ML_FLOATS, is_ml_float
from sharded.sharding.box import Box, Shape, blocks, fit_block, index_within, shape_of, whole
from sharded.storage import errors
from sharded.storage.byte_ranges import lock_box, read_box, write_box
from sharded.storage.draft import Draft
from sharded.storage.flat import FlatArray
from sharded.storage.resuming.journal import CHECKED_BYTES, checksum_of
from sharded.storage.stamp import Stamp
from sharded.storage.stored import PAGE_BYTES, WINDOW_BYTES, StoredArray, bytes_of, native
from sharded.storage.workspace import Workspace

MAX_HEADER_BYTES = 1 << 20
_BFLOAT16_HEADER = re.compile(rb"""^{\s*['"]descr['"]:\s*['"]<V2['"]""")
"""So NumPy writes bfloat16. Two opaque bytes have no order, and are `|V2`."""


class Header(NamedTuple):
    """The header of a .npy file or of an .npz member."""

    shape: Shape
    fortran: bool
    dtype: np.dtype
    length: int

    def fields(self, stamp: Stamp) -> dict[str, Any]:
        """What it says of a `StoredArray`."""
        types = {"stored_dtype": native(self.dtype), "file_dtype": self.dtype}
        return {"path": stamp.file, "stamp": stamp, "shape": self.shape, "fortran": self.fortran, **types}

    def check_fits(self, path: str, size: int) -> None:
        needed = self.length + math.prod(self.shape) * self.dtype.itemsize
        if needed > size and not self.dtype.hasobject:  # a pickle has a length of its own
            raise errors.truncated(path, needed, size)


def read_header(file: IO[bytes]) -> Header:
    major, minor = npy_format.read_magic(file)
    if major not in (1, 2, 3):
        raise ValueError(f"version {major}.{minor} is unknown")
    length = int.from_bytes(file.read(2 if major == 1 else 4), "little")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"its header claims an absurd length of {length:,} bytes")
    text = file.read(length)
    if not text or len(text) < length:
        raise ValueError("it is truncated within its header")
    return Header(*_parse_header(text, major), file.tell())


@functools.lru_cache(maxsize=16)
def _parse_header(text: bytes, major: int) -> tuple[Shape, bool, np.dtype]:
    """The files of a series mostly have one header, and parsing it is the dearest part of opening them."""
    if major == 3:  # the same as version 2 but for the encoding; NumPy has no public reader for it
        text = text.decode().encode("latin1", "backslashreplace")
    as_version_2 = io.BytesIO(len(text).to_bytes(4, "little") + text)
    shape, fortran, dtype = npy_format.read_array_header_2_0(as_version_2, max_header_size=len(text))
    if min(shape, default=0) < 0 or dtype.shape:
        raise ValueError(f"its header claims the shape {shape} and the type {dtype}")
    if _BFLOAT16_HEADER.search(text):
        dtype = BFLOAT16
    elif dtype.names:
        dtype = next((own for own in ML_FLOATS.values() if _descr_of(own) == dtype.descr), dtype)
    return shape, fortran and len(shape) > 1, dtype


def list_npy(stamp: Stamp) -> list[StoredArray]:
    with errors.parsing(stamp.file, ".npy"), open(stamp.file, "rb") as file:
        header = read_header(file)
    header.check_fits(stamp.file, stamp.size)
    return [FlatArray(**header.fields(stamp), name=None, format=".npy", offset=header.length)]


@dataclass(frozen=True, kw_only=True)
class NpyDraft(Draft):
    """A .npy file that is being saved."""

    offset: int

    @classmethod
    def create(cls, workspace: Workspace, shape: Shape, dtype: np.dtype) -> NpyDraft:
        nbytes = math.prod(shape) * dtype.itemsize
        workspace.check_room(nbytes)
        with open(os.open(workspace.new, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:  # it may be resumed
            _write_header(file, shape, dtype)
            offset = file.tell()
            file.truncate(offset + nbytes)
        return cls(workspace=workspace, shape=shape, dtype=dtype, offset=offset)

    def checksum(self, box: Box, is_thorough: bool) -> int:
        """The quick one covers the end of the box's last row."""
        itemsize = max(1, self.dtype.itemsize)

        def read(part: Box) -> memoryview:
            read_box(file.fileno(), self.offset, self.shape, part, out := np.empty(shape_of(part), self.dtype))
            return bytes_of(out)

        with open(self.workspace.new, "rb", buffering=0) as file:
            if not is_thorough:
                count = -(-PAGE_BYTES // itemsize)
                return zlib.crc32(read((*(span[-1:] for span in box[:-1]), *(span[-count:] for span in box[-1:]))))
            windows = blocks(whole(shape_of(box)), fit_block(shape_of(box), CHECKED_BYTES // itemsize))
            return checksum_of(read(tuple(span[at.start : at.stop] for span, at in zip(box, own))) for own in windows)

    def _write(self, box: Box, data: np.ndarray) -> None:
        # Opened for reading too, it would have NFS fetch the pages around the box.
        with open(os.open(self.workspace.new, os.O_WRONLY), "wb", buffering=0) as file:
            lock_box(file.fileno(), self.offset, self.shape, box, self.dtype.itemsize)
            if data.flags.c_contiguous and data.dtype == self.dtype:
                write_box(file.fileno(), self.offset, self.shape, box, data)
                return
            window_bytes = min(WINDOW_BYTES, max(PAGE_BYTES, data.nbytes))
            for part in blocks(box, _aligned_window(box, self.shape, window_bytes // self.dtype.itemsize)):
                dense = np.ascontiguousarray(data[index_within(part, box)], self.dtype)
                write_box(file.fileno(), self.offset, self.shape, part, dense)


def _descr_of(dtype: np.dtype) -> Any:
    """NumPy's own would not tell the float8 types apart, so each is a record of one opaque field with its name."""
    if is_ml_float(dtype) and dtype != BFLOAT16:
        return [(dtype.name, f"|V{dtype.itemsize}")]
    return npy_format.dtype_to_descr(dtype)


def _write_header(file: IO[bytes], shape: Shape, dtype: np.dtype) -> None:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that a dtype's metadata is not saved
        fields = {"descr": _descr_of(dtype), "fortran_order": False, "shape": shape}
    try:
        npy_format.write_array_header_1_0(file, fields)
    except ValueError:  # too long, or not Latin-1; NumPy has no public writer for version 3
        text, magic = repr(fields).encode(), npy_format.magic(3, 0)
        text += b" " * (-(len(magic) + 4 + len(text) + 1) % npy_format.ARRAY_ALIGN) + b"\n"
        file.write(magic + len(text).to_bytes(4, "little") + text)


def _aligned_window(box: Box, shape: Shape, elements: int) -> Shape:
    """A block that leaves uncut the axes of the box that fit in it whole, wherever the box lies."""
    window = fit_block(tuple(map(len, box)), elements)
    return tuple(extent if length == len(span) else length for length, span, extent in zip(window, box, shape))
