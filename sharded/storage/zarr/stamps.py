"""Tells whether the chunk files of a Zarr array are still those that it had when it was opened."""

from __future__ import annotations

import bisect
import functools
import hashlib
import os
import time
import zlib
from array import array
from dataclasses import dataclass
from typing import Any

from sharded.storage import errors
from sharded.storage.stamp import inode_scope, outlast_tick

MAX_SCANNED_FILES = 10_000
LOW_BITS = 2**32 - 1


@dataclass(frozen=True)
class ChunkStamps:
    """A stamp of 16 bytes for each file, or only the time of opening if there are too many files to visit.

    A file's `ctime` alone proves no change: it also moves with the mode, the owner and the count of links.
    """

    as_of_ns: int
    scope: tuple[str, int]
    names: bytes | None
    """Sorted 64-bit hashes of the files' paths."""
    versions: bytes
    """For each name, a hash of its size and modification time above the low bits of its inode."""

    @classmethod
    def take(cls, folder: str) -> ChunkStamps:
        scope, latest, found = inode_scope(os.stat(folder)), 0, {}
        count, folders = 0, [folder]
        while folders:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    count += 1
                    if count > MAX_SCANNED_FILES:
                        outlast_tick(now := time.time_ns())
                        return cls(max(latest, now), scope, None, b"")
                    if entry.is_dir():
                        folders.append(entry.path)
                    elif entry.is_file() and not entry.name.startswith("."):
                        status = entry.stat()
                        found[_name_hash(entry.path)] = _version(status)
                        latest = max(latest, status.st_ctime_ns)
        outlast_tick(latest)
        names = sorted(found)
        return cls(latest, scope, array("Q", names).tobytes(), array("Q", map(found.__getitem__, names)).tobytes())

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.as_of_ns, self.scope, self.names, self.versions)

    def check(self, file: str, path: str) -> None:
        """Raises, naming `path`, if `file` was written, replaced, added or deleted."""
        try:
            status = os.stat(file)
        except (FileNotFoundError, NotADirectoryError):
            status = None
        if self._is_later(file, status) if self.names is None else self._differs(self.names, file, status):
            raise errors.changed(path, self.scope[0]) from None

    def _differs(self, hashes: bytes, file: str, status: os.stat_result | None) -> bool:
        names, name = memoryview(hashes).cast("Q"), _name_hash(file)
        place = bisect.bisect_left(names, name)
        if place == len(names) or names[place] != name:
            return status is not None and not os.path.isdir(file)
        if status is None:
            return True
        difference = memoryview(self.versions).cast("Q")[place] ^ _version(status)
        # A FUSE file system may give a new inode to a file that has dropped out of its cache.
        is_replaced = difference > 0 and status.st_ctime_ns > self.as_of_ns and inode_scope(status) == self.scope
        return difference > LOW_BITS or is_replaced

    def _is_later(self, file: str, status: os.stat_result | None) -> bool:
        """A deletion, or a rename that brings in an older file, shows in the time of the nearest folder above."""
        if status is not None and status.st_ctime_ns <= self.as_of_ns:
            return False
        if status is not None and status.st_mtime_ns > self.as_of_ns:
            return True
        while not os.path.exists(file := os.path.dirname(file)):
            pass
        return os.stat(file).st_mtime_ns > self.as_of_ns


@functools.lru_cache(maxsize=16)
def _shared(*fields: Any) -> ChunkStamps:
    """One copy on a device, however many of its plans read the array."""
    return ChunkStamps(*fields)


def _name_hash(file: str) -> int:
    return int.from_bytes(hashlib.blake2b(os.fsencode(file), digest_size=8).digest())


def _version(status: os.stat_result) -> int:
    return zlib.crc32(b"%d %d" % (status.st_size, status.st_mtime_ns)) << 32 | status.st_ino & LOW_BITS
