"""Reads the members of NumPy's .npz archives, without loading any whole."""

from __future__ import annotations

import functools
import math
import os
import struct
import threading
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np

from sharded.sharding.box import Box, fit_block
from sharded.storage import errors
from sharded.storage.flat import make_native
from sharded.storage.npy import Header, flat_array, read_header
from sharded.storage.stamp import Stamp
from sharded.storage.stored import WINDOW_BYTES, Fetch, StoredArray, bytes_of, native

PIECE_BYTES = 1 << 16
MAX_DEFLATE_RATIO = 1032
LANDMARKS = 64
"""Each costs about 40 KiB, for the decompressor's window."""
RECENT_CURSORS = 8


@dataclass
class Cursor:
    """A place in a deflate stream from which decompression can go on."""

    file_position: int
    position: int = 0
    crc: int = 0
    inflater: Any = field(default_factory=lambda: zlib.decompressobj(-zlib.MAX_WBITS))

    def copy(self) -> Cursor:
        return replace(self, inflater=self.inflater.copy())

    def advance(self, fd: int, most: int) -> bytes:
        pending = self.inflater.unconsumed_tail
        if not pending:
            pending = os.pread(fd, PIECE_BYTES // 4, self.file_position)
            self.file_position += len(pending)
        piece = self.inflater.decompress(pending, min(most, PIECE_BYTES))
        if not piece and (self.inflater.eof or not pending):
            raise EOFError("the compressed data ends too soon")
        self.position += len(piece)
        self.crc = zlib.crc32(piece, self.crc)
        return piece


class Bookmarks:
    """Deflate has no random access, so reads resume from evenly spaced landmarks, or where others ended."""

    def __init__(self, start: int, size: int) -> None:
        self._spacing = max(WINDOW_BYTES, size // LANDMARKS)
        self._landmarks = [Cursor(start)]
        self._recent: deque[Cursor] = deque(maxlen=RECENT_CURSORS)
        self._lock = threading.Lock()

    def nearest(self, position: int) -> Cursor:
        with self._lock:
            earlier = (cursor for cursor in (*self._landmarks, *self._recent) if cursor.position <= position)
            return max(earlier, key=lambda cursor: cursor.position).copy()

    def passing(self, cursor: Cursor) -> None:
        with self._lock:
            if cursor.position >= self._landmarks[-1].position + self._spacing:
                self._landmarks.append(cursor.copy())

    def stopped(self, cursor: Cursor) -> None:
        with self._lock:
            self._recent.append(cursor)


@dataclass(frozen=True, kw_only=True)
class DeflatedArray(StoredArray):
    """Its chunks are consecutive stretches of the stream."""

    start: int
    header: Header
    size: int
    crc: int

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        with open(self.path, "rb", buffering=0) as file:
            yield functools.partial(self._inflate, file.fileno())

    def _inflate(self, fd: int, box: Box, out: np.ndarray) -> None:
        first = 0
        for axis in self.order:
            first = first * self.shape[axis] + box[axis].start
        start = self.header.length + first * out.itemsize
        bookmarks = _bookmarks(self)
        cursor = bookmarks.nearest(start)
        while cursor.position < start:
            cursor.advance(fd, start - cursor.position)
            bookmarks.passing(cursor)
        rest = bytes_of(out.T if self.fortran else out)
        while rest:
            piece = cursor.advance(fd, len(rest))
            rest[: len(piece)] = piece
            rest = rest[len(piece) :]
            bookmarks.passing(cursor)
        if cursor.position == self.size and cursor.crc != self.crc:
            raise OSError(f"{self.label} is corrupt: its checksum is wrong")
        bookmarks.stopped(cursor)
        make_native(out, self.header.dtype)


@functools.lru_cache(maxsize=8)
def _bookmarks(array: DeflatedArray) -> Bookmarks:
    return Bookmarks(array.start, array.size)


def list_npz(stamp: Stamp) -> list[StoredArray]:
    members = []
    with errors.parsing(stamp.file, ".npz"), open(stamp.file, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("it is truncated, or its table of contents is corrupt")
        with zipfile.ZipFile(file) as archive:
            for info in archive.infolist():
                if info.filename.endswith(".npy"):
                    with archive.open(info) as member:
                        header = read_header(member)
                    members.append((info, header, _data_start(file, info)))
    return [_describe(stamp, *member) for member in members]


def _data_start(file: IO[bytes], info: zipfile.ZipInfo) -> int:
    """A member's own header has 30 bytes, which end with the lengths of the two fields that follow."""
    lengths = struct.unpack("<HH", os.pread(file.fileno(), 4, info.header_offset + 26))
    return info.header_offset + 30 + sum(lengths)


def _describe(stamp: Stamp, info: zipfile.ZipInfo, header: Header, start: int) -> StoredArray:
    name = info.filename.removesuffix(".npy")
    room = min(info.compress_size, stamp.size - start)
    if info.compress_type == zipfile.ZIP_STORED:
        header.check_fits(f"{name!r} in {stamp.file}", room)
        return flat_array(stamp, name, ".npz", header, start)
    if info.compress_type != zipfile.ZIP_DEFLATED:
        raise ValueError(f"{name!r} in {stamp.file} has a compression that NumPy does not write; unzip it first")
    header.check_fits(f"{name!r} in {stamp.file}", min(info.file_size, room * MAX_DEFLATE_RATIO))
    order = range(len(header.shape))[:: -1 if header.fortran else 1]
    return DeflatedArray(
        path=stamp.file,
        name=name,
        format=".npz",
        shape=header.shape,
        stored_dtype=native(header.dtype),
        stamp=stamp,
        stored_chunks=fit_block(header.shape, math.ceil(WINDOW_BYTES / max(1, header.dtype.itemsize)), order=order),
        fortran=header.fortran,
        start=start,
        header=header,
        size=info.file_size,
        crc=info.CRC,
    )
