"""Reads the members of NumPy's .npz archives, without loading any whole."""

from __future__ import annotations

import functools
import math
import os
import struct
import threading
import zipfile
import zlib
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np

from sharded.sharding.box import Box, fit_block
from sharded.storage import errors
from sharded.storage.flat import FlatArray, make_native
from sharded.storage.npy import read_header
from sharded.storage.stamp import Stamp
from sharded.storage.stored import WINDOW_BYTES, Fetch, StoredArray, bytes_of
from sharded.storage.variables import or_unreadable

PIECE_BYTES = 1 << 16
MAX_DEFLATE_RATIO = 1032
LANDMARKS = 64
"""Each costs about 40 KiB, for the decompressor's window."""
RECENT_CURSORS = 8
SMALL_MEMBER_BYTES = 32 << 20
"""Up to this size, checking all of a member costs too little to spare a slice of it."""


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
    """The cursors from which reads resume, since deflate has no random access: evenly spaced and recent ones."""

    def __init__(self, start: int, size: int) -> None:
        self._spacing = max(WINDOW_BYTES, size // LANDMARKS)
        self._landmarks = [Cursor(start)]
        self._recent: deque[Cursor] = deque(maxlen=RECENT_CURSORS)
        self._lock = threading.Lock()

    def reach(self, fd: int, position: int) -> Cursor:
        with self._lock:
            earlier = (cursor for cursor in (*self._landmarks, *self._recent) if cursor.position <= position)
            cursor = max(earlier, key=lambda cursor: cursor.position).copy()
        while cursor.position < position:
            cursor.advance(fd, position - cursor.position)
            self.passing(cursor)
        return cursor

    def passing(self, cursor: Cursor) -> None:
        with self._lock:
            if cursor.position >= self._landmarks[-1].position + self._spacing:
                self._landmarks.append(cursor.copy())

    def stopped(self, cursor: Cursor) -> None:
        with self._lock:
            self._recent.append(cursor)


@dataclass(frozen=True, kw_only=True)
class Member(StoredArray):
    """An array in an archive. A process checks its CRC once: at any read if it is small, else at that of its end."""

    start: int
    size: int
    crc: int

    @contextmanager
    def _reading(self, box: Box) -> Iterator[None]:
        with super()._reading(box):
            yield
        if self.size <= SMALL_MEMBER_BYTES or all(span[-1] == extent - 1 for span, extent in zip(box, self.shape)):
            check = _check_of(self)
            with check.lock:
                if check.crc is None:
                    check.crc = self._found_crc(box)
            if check.crc != self.crc:
                raise OSError(f"{self.label} is corrupt: its checksum is wrong")

    def _found_crc(self, box: Box) -> int:
        try:
            with open(self.path, "rb", buffering=0) as file:
                return self._compute_crc(file.fileno())
        except (EOFError, zlib.error) as error:
            raise OSError(f"{self.label} is corrupt: {errors.cause_of(error)}") from None
        finally:
            self._check_unchanged(box)

    @abstractmethod
    def _compute_crc(self, fd: int) -> int: ...


@dataclass
class Check:
    """The CRC that this process found for a member."""

    crc: int | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


@functools.lru_cache(maxsize=4096)
def _check_of(member: Member) -> Check:
    return Check()


@dataclass(frozen=True, kw_only=True)
class UncompressedArray(Member, FlatArray):
    """A member that lies in the archive as it would in a .npy file."""

    def _compute_crc(self, fd: int) -> int:
        crc, stop = 0, self.start + self.size
        for position in range(self.start, stop, PIECE_BYTES):
            crc = zlib.crc32(os.pread(fd, min(PIECE_BYTES, stop - position), position), crc)
        return crc


@dataclass(frozen=True, kw_only=True)
class DeflatedArray(Member):
    """A compressed member, whose chunks are consecutive stretches of the stream."""

    offset: int
    file_dtype: np.dtype

    def _compute_crc(self, fd: int) -> int:
        return _bookmarks(self).reach(fd, self.size).crc

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        with open(self.path, "rb", buffering=0) as file:
            yield functools.partial(self._inflate, file.fileno())

    def _inflate(self, fd: int, box: Box, out: np.ndarray) -> None:
        first = 0
        for axis in self.order:
            first = first * self.shape[axis] + box[axis].start
        start = self.offset + first * out.itemsize
        bookmarks = _bookmarks(self)
        cursor = bookmarks.reach(fd, start)
        rest = bytes_of(out.T if self.fortran else out)
        while rest:
            piece = cursor.advance(fd, len(rest))
            rest[: len(piece)] = piece
            rest = rest[len(piece) :]
            bookmarks.passing(cursor)
        bookmarks.stopped(cursor)
        make_native(out, self.file_dtype)


@functools.lru_cache(maxsize=8)
def _bookmarks(array: DeflatedArray) -> Bookmarks:
    return Bookmarks(array.start, array.size)


def list_npz(stamp: Stamp) -> list[StoredArray]:
    with errors.parsing(stamp.file, ".npz"), open(stamp.file, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("it is truncated, or its table of contents is corrupt")
        with zipfile.ZipFile(file) as archive:
            # Of members with one name, the last replaces the others.
            members = {info.filename[:-4]: info for info in archive.infolist() if info.filename.endswith(".npy")}
            return [
                or_unreadable(functools.partial(_describe, stamp, file, archive, name, info), stamp.file, name, ".npz")
                for name, info in members.items()
            ]


def _data_start(file: IO[bytes], info: zipfile.ZipInfo) -> int:
    """A member's own header has 30 bytes, which end with the lengths of the two fields that follow."""
    lengths = struct.unpack("<HH", os.pread(file.fileno(), 4, info.header_offset + 26))
    return info.header_offset + 30 + sum(lengths)


def _describe(stamp: Stamp, file: IO[bytes], archive: zipfile.ZipFile, name: str, info: zipfile.ZipInfo) -> Member:
    label = f"{name!r} in {stamp.file}"
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{label} has a compression that NumPy does not write; unzip it first")
    with archive.open(info) as member:
        header = read_header(member)
    start = _data_start(file, info)
    room = min(info.compress_size, stamp.size - start)
    fields: dict[str, Any] = header.fields(stamp) | {"name": name, "format": ".npz", "start": start, "crc": info.CRC}
    if info.compress_type == zipfile.ZIP_STORED:
        header.check_fits(label, room)
        return UncompressedArray(**fields, size=room, offset=start + header.length)
    header.check_fits(label, min(info.file_size, room * MAX_DEFLATE_RATIO))
    order = range(len(header.shape))[:: -1 if header.fortran else 1]
    chunks = fit_block(header.shape, math.ceil(WINDOW_BYTES / max(1, header.dtype.itemsize)), order=order)
    return DeflatedArray(**fields, size=info.file_size, stored_chunks=chunks, offset=header.length)
