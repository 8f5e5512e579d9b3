"""The hidden folder in which a save is written, and the swap that puts the result in place."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import re
import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass

AT_FDCWD, RENAME_EXCHANGE = -100, 2

_locks: dict[str, int] = {}
"""The descriptors that mark this process's workspaces as live. The kernel unlocks them if it dies."""


@dataclass(frozen=True)
class Workspace:
    target: str
    folder: str

    @classmethod
    def create(cls, target: str) -> Workspace:
        parent, name = os.path.split(target)
        prefix = f".{name[:50]}.draft-"
        for entry in os.listdir(parent):
            if re.fullmatch(re.escape(prefix) + "[0-9a-f]{16}", entry):
                cls(target, os.path.join(parent, entry))._remove_if_abandoned()
        while True:  # until it is locked, another save may take it for abandoned
            workspace = cls(target, os.path.join(parent, prefix + secrets.token_hex(8)))
            os.mkdir(workspace.folder)
            if workspace._claim():
                return workspace

    @property
    def new(self) -> str:
        return os.path.join(self.folder, "new")

    @property
    def _old(self) -> str:
        """Holds the old data between the two renames of a swap that is not atomic."""
        return os.path.join(self.folder, "old")

    @property
    def _origin(self) -> str:
        """A file with the path of `_old`'s home, relative to this folder."""
        return os.path.join(self.folder, "origin")

    @property
    def _lock(self) -> str:
        return os.path.join(self.folder, "lock")

    def check_room(self, nbytes: int) -> None:
        usage = shutil.disk_usage(self.folder)
        if usage.total and nbytes > usage.free:
            raise OSError(errno.ENOSPC, f"it needs {nbytes:,} bytes, and the disk has {usage.free:,} free")

    def swap(self, source: str, destination: str) -> None:
        """Moves `source` to `destination`. What was there stays whole until the workspace is removed."""
        if not os.path.lexists(destination):
            os.rename(source, destination)
            return
        if os.path.isdir(source) == os.path.isdir(destination):
            with suppress(OSError):  # not every file system has modes
                shutil.copymode(destination, source)
        if os.path.isfile(source) and os.path.isfile(destination):
            os.replace(source, destination)
        elif not exchange(source, destination):
            with open(self._origin, "wb") as file:
                file.write(os.fsencode(os.path.relpath(destination, self.folder)))
            os.rename(destination, self._old)
            os.rename(source, destination)

    def remove(self) -> None:
        """Deletes the workspace, after putting back the old data of a swap that stopped halfway."""
        try:
            if os.path.lexists(self._old):
                with open(self._origin, "rb") as file:
                    home = os.path.normpath(os.path.join(self.folder, os.fsdecode(file.read())))
                if not os.path.lexists(home):
                    os.rename(self._old, home)
                else:  # so that a half-deleted store is never put back
                    os.rename(self._old, self._old + ".replaced")
        finally:
            if (fd := _locks.pop(self.folder, None)) is not None:
                os.close(fd)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _claim(self) -> bool:
        try:
            fd = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            return False
        with suppress(OSError):  # where locks do not work, nothing is ever taken for abandoned
            fcntl.flock(fd, fcntl.LOCK_EX)
        if not os.path.exists(self._lock):
            os.close(fd)
            return False
        _locks[self.folder] = fd
        return True

    def _remove_if_abandoned(self) -> None:
        if self.folder in _locks or os.path.islink(self.folder):
            return
        with suppress(OSError), open(self._lock, "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.remove()


def exchange(first: str, second: str) -> bool:
    """Swaps two paths atomically, or returns False where the system or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return renameat2(AT_FDCWD, os.fsencode(first), AT_FDCWD, os.fsencode(second), RENAME_EXCHANGE) == 0
