"""Tells whether a file is still the one that was opened."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

from sharded.storage import errors

CLOCK_TICK_NS = 11_000_000
"""Kernels take file times from a clock that advances at least this often."""


def outlast_tick(file_time_ns: int) -> None:
    """Waits until any new write would be given a later time than this one."""
    age = time.time_ns() - file_time_ns
    if 0 <= age < CLOCK_TICK_NS:
        time.sleep((CLOCK_TICK_NS - age) / 1e9)


class Stamp(NamedTuple):
    """A version of a file. It leaves out the device number, which differs between the nodes of a cluster."""

    file: str
    inode: int
    size: int
    modified_ns: int

    @classmethod
    def take(cls, file: str) -> Stamp:
        outlast_tick(os.stat(file).st_mtime_ns)
        return cls._now(file)

    @classmethod
    def _now(cls, file: str) -> Stamp:
        status = os.stat(file)
        return cls(file, status.st_ino, status.st_size, status.st_mtime_ns)

    def check(self, path: str) -> None:
        """Raises, naming `path`, unless the file is as it was."""
        try:
            if self._now(self.file) == self:
                return
        except (FileNotFoundError, NotADirectoryError):
            if not os.path.exists(path):
                raise errors.not_visible(path) from None
        raise errors.changed(path) from None
