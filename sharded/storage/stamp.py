"""Tells whether a file is still the one that was opened."""

from __future__ import annotations

import os
import socket
import sys
import time
from typing import NamedTuple

from sharded.storage import errors

CLOCK_TICK_NS = 11_000_000
"""Kernels take file times from a clock that advances at least this often."""


def outlast_tick(file_time_ns: int) -> bool:
    """Waits until any new write would be given a later time than this one. Returns whether it had to."""
    age = time.time_ns() - file_time_ns
    if is_recent := 0 <= age < CLOCK_TICK_NS:
        time.sleep((CLOCK_TICK_NS - age) / 1e9)
    return is_recent


def inode_scope(status: os.stat_result) -> tuple[str, int]:
    """Where a file's inode number holds. Another host may see a copy, or number the same file in its own way."""
    return sys.intern(socket.gethostname()), status.st_dev


class Stamp(NamedTuple):
    """A version of a file: its size and modification time, and on the host that saw it first, its inode too."""

    file: str
    inode: int
    size: int
    modified_ns: int
    scope: tuple[str, int]

    @classmethod
    def take(cls, file: str) -> Stamp:
        status = os.stat(file)
        if outlast_tick(status.st_mtime_ns):
            status = os.stat(file)
        return cls(file, status.st_ino, status.st_size, status.st_mtime_ns, inode_scope(status))

    def check(self, path: str) -> None:
        """Raises, naming `path`, unless the file is as it was."""
        try:
            status = os.stat(self.file)
        except (FileNotFoundError, NotADirectoryError):
            raise (errors.changed(path) if os.path.exists(path) else errors.not_visible(path)) from None
        is_replaced = status.st_ino != self.inode and inode_scope(status) == self.scope
        if is_replaced or (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            raise errors.changed(path, self.scope[0]) from None
