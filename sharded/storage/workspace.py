"""The hidden folder in which a save is written, and the swap that puts the result in place."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import re
import secrets
import shutil
import socket
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from sharded.storage.sniff import ZARR_METADATA

AT_FDCWD, RENAME_EXCHANGE = -100, 2
DRAFT_NAME = re.compile(r"\.(?P<target>.*)\.draft-[0-9a-f]{16}(@(?P<host>[0-9a-f]{8}))?", re.DOTALL)


class _Lock(NamedTuple):
    """A file lock that marks workspaces of this process as live. The kernel unlocks it if the process dies."""

    fd: int
    folder: str
    """The workspace in which it was opened. Others have a hard link to it, so a save of many paths needs just one."""


_locks: dict[str, _Lock] = {}
_mutex = threading.RLock()


@dataclass(frozen=True)
class Workspace:
    """The hidden folder of one save, with the new data and a lock that tells that the save is live."""

    target: str
    folder: str

    @classmethod
    def create(cls, target: str, destination: str) -> Workspace:
        """Beside `destination`, which is the target or its member; inside it if no rename could reach it from there."""
        parent, name = os.path.split(destination)
        if is_mount_point(destination):
            parent = destination
        # The drafts of other hosts stay, since a shared file system may not show their locks here.
        host = f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
        for entry in os.listdir(parent):
            if (
                (draft := DRAFT_NAME.fullmatch(entry))
                and draft["target"] == name[:50]
                and draft["host"] in (host, None)
            ):
                cls(target, os.path.join(parent, entry))._remove_if_abandoned()
        while True:  # until it is locked, another save may take it for abandoned
            workspace = cls(target, os.path.join(parent, f".{name[:50]}.draft-{secrets.token_hex(8)}@{host}"))
            os.mkdir(workspace.folder)
            if workspace._share_lock() or workspace._claim():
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

    def check_room_for_chunks(self, count: int) -> None:
        status = os.statvfs(self.folder)
        if status.f_files and count > status.f_favail:
            room = f"the disk has room for {status.f_favail:,} more files"
            raise OSError(errno.ENOSPC, f"it needs {count:,} chunk files, and {room}: choose larger chunks")

    def swap(self, source: str, destination: str) -> None:
        """Moves `source` to `destination`. What was there stays whole until the workspace is removed."""
        if not os.path.lexists(destination):
            os.rename(source, destination)
            return
        if destination == os.path.dirname(self.folder):  # an empty mount point; it is a store once it has metadata
            for entry in sorted(os.listdir(source), key=ZARR_METADATA.__contains__):
                os.rename(os.path.join(source, entry), os.path.join(destination, entry))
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
            with _mutex:
                lock = _locks.pop(self.folder, None)
                is_last = lock not in _locks.values()
            if lock and is_last:
                os.close(lock.fd)
                with suppress(OSError):
                    os.rmdir(lock.folder)  # NFS could not empty it while the lock was open
        shutil.rmtree(self.folder, ignore_errors=True)

    def _share_lock(self) -> bool:
        """False for the first workspace on a file system, and where there are no hard links."""
        with _mutex:
            for lock, folder in {lock: folder for folder, lock in _locks.items()}.items():
                with suppress(OSError):
                    os.link(Workspace(self.target, folder)._lock, self._lock)
                    _locks[self.folder] = lock
                    return True
        return False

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
        with _mutex:
            _locks[self.folder] = _Lock(fd, self.folder)
        return True

    def _remove_if_abandoned(self) -> None:
        if self.folder in _locks or os.path.islink(self.folder):
            return
        with suppress(OSError), open(self._lock, "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.remove()


def is_mount_point(path: str) -> bool:
    """Unlike `os.path.ismount`, it also knows mounted files, and bind mounts within one file system."""
    return os.path.exists(path) and any(mount.mountpoint == path for mount in psutil.disk_partitions(all=True))


def is_empty_folder(path: str) -> bool:
    """But for the drafts of saves to it, which a mount point holds itself."""
    if not os.path.isdir(path):
        return False
    drafts = map(DRAFT_NAME.fullmatch, os.listdir(path))
    return all(draft and draft["target"] == os.path.basename(path)[:50] for draft in drafts)


def exchange(first: str, second: str) -> bool:
    """Swaps two paths atomically, or returns False where the system or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return renameat2(AT_FDCWD, os.fsencode(first), AT_FDCWD, os.fsencode(second), RENAME_EXCHANGE) == 0
