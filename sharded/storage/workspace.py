"""The hidden folder in which a save is written, and the swap that puts the result in place."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
import socket
import threading
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from sharded.storage.resuming.in_folder import FolderJournal
from sharded.storage.resuming.manifest import KEPT_S, Manifest
from sharded.storage.sniff import ZARR_METADATA

AT_FDCWD, RENAME_EXCHANGE = -100, 2
DRAFT_NAME = re.compile(
    r"\.(?P<target>.*)\.draft-[0-9a-f]{16}(@(?P<host>[0-9a-f]{8}))?(?P<resumes>\+[0-9a-f]{16})?", re.DOTALL
)
"""That of a resumable draft ends with a digest of the names of its target and its member."""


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
    is_resumable: bool = False

    @classmethod
    def create(
        cls, target: str, destination: str, manifest: Manifest | None = None, member: str | None = None
    ) -> Workspace:
        """Beside `destination`, which is the target or its member; inside it if no rename could reach it from there.

        With a `manifest` it is resumable, and begins with the work of an earlier draft that has the same.
        """
        parent, name = os.path.split(destination)
        if is_mount_point(destination):
            parent = destination
        # The drafts of other hosts stay, since a shared file system may not show their locks here.
        host = f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
        for entry in os.listdir(parent):
            if draft := DRAFT_NAME.fullmatch(entry):
                other = cls(target, os.path.join(parent, entry), bool(draft["resumes"]))
                is_ours = draft["target"] == name[:50] and draft["host"] in (host, None)
                if (is_ours and not other._has_manifest) or (other.is_resumable and other._has_expired):
                    other._remove_if_abandoned()
        names = os.fsencode(f"{os.path.basename(target)}/{member or ''}")
        ending = "" if manifest is None else "+" + hashlib.sha256(names).hexdigest()[:16]
        while True:  # until it is locked, another save may take it for abandoned
            folder = os.path.join(parent, f".{name[:50]}.draft-{secrets.token_hex(8)}@{host}{ending}")
            os.mkdir((workspace := cls(target, folder, bool(ending))).folder)
            if workspace._share_lock() or workspace._claim():
                break
        try:
            if manifest is not None:
                workspace._resume(manifest, ending, member)
        except BaseException:
            workspace.leave()
            raise
        return workspace

    @property
    def _work(self) -> str:
        """The folder of the new data and its journal. One rename hands it to the save that resumes it."""
        return os.path.join(self.folder, "work") if self.is_resumable else self.folder

    @property
    def new(self) -> str:
        return os.path.join(self._work, "new")

    @property
    def journal(self) -> FolderJournal:
        return FolderJournal(self.is_resumable, self._work)

    @property
    def _manifest(self) -> str:
        return os.path.join(self._work, "manifest.json")

    @property
    def _has_manifest(self) -> bool:
        return self.is_resumable and os.path.exists(self._manifest)

    @property
    def _has_progress(self) -> bool:
        return self._has_manifest and bool(self.journal.files)

    @property
    def _has_expired(self) -> bool:
        with suppress(OSError):
            if os.stat(self.folder).st_mtime < (then := time.time() - KEPT_S):
                return all(file.stat().st_mtime < then for file in self.journal.files)
        return False

    def _resume(self, manifest: Manifest, ending: str, member: str | None) -> None:
        """Earlier drafts lie beside what was missing then, which may have been any group above the member."""
        words = member.split("/") if member else []
        groups = (os.path.join(self.target, *words[:depth]) for depth in range(len(words)))
        parents = {os.path.dirname(self.folder), os.path.dirname(self.target), *map(os.path.realpath, groups)}
        for parent in filter(os.path.isdir, sorted(parents)):
            for entry in os.listdir(parent):
                folder = os.path.join(parent, entry)
                is_ours = entry.endswith(ending) and DRAFT_NAME.fullmatch(entry)
                if is_ours and folder != self.folder and not os.path.islink(folder):
                    self._take_over(Workspace(self.target, folder, True), manifest)
        if not self._has_manifest:
            os.mkdir(self._work)
            with open(f"{self._manifest}.partial", "w") as file:
                json.dump(manifest.document, file)
                file.flush()
                os.fsync(file.fileno())  # all else can be checked, or made again
            os.rename(file.name, self._manifest)
        for folder, _, names in os.walk(self.new):  # the metadata is written anew, and zarr's own files may be torn
            for name in names:
                if name.endswith(".partial") or name.startswith(".z") or name in ZARR_METADATA:
                    os.unlink(os.path.join(folder, name))

    def _take_over(self, other: Workspace, manifest: Manifest) -> None:
        """The rename also shuts out what is left of the other save, and a live one whose lock does not show here."""
        busy = FileExistsError(errno.EEXIST, "another save with resume=True is at work on it")
        if other.folder in _locks:
            raise busy
        with suppress(FileNotFoundError), open(other._lock, "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise busy from None
            except OSError:  # there are no locks
                pass
            if other._has_manifest and not self._has_manifest:
                document = None
                with suppress(ValueError), open(other._manifest) as file:
                    document = json.load(file)
                if manifest.matches(document, self.target, other.folder):
                    os.rename(other._work, self._work)
            other.remove()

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
        if usage.total and nbytes > usage.free and not self._has_progress:
            raise OSError(errno.ENOSPC, f"it needs {nbytes:,} bytes, and the disk has {usage.free:,} free")

    def check_room_for_chunks(self, count: int) -> None:
        status = os.statvfs(self.folder)
        if status.f_files and count > status.f_favail and not self._has_progress:
            room = f"the disk has room for {status.f_favail:,} more files"
            raise OSError(errno.ENOSPC, f"it needs {count:,} chunk files, and {room}: choose larger chunks")

    def swap(self, source: str, destination: str) -> None:
        """Moves `source` to `destination`. What was there stays whole until the workspace is removed."""
        if not self.is_resumable:
            self._swap(source, destination)
            return
        os.rename(self._manifest, retired := self._manifest + ".retired")  # or the old data might be resumed
        try:
            self._swap(source, destination)
        except OSError:
            os.rename(retired, self._manifest)
            raise

    def _swap(self, source: str, destination: str) -> None:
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

    def leave(self) -> None:
        """Removes it, unless a later save can resume it."""
        if not self._has_progress:
            self.remove()
        elif self.folder in _locks:
            self._let_go()
            with suppress(OSError):
                os.unlink(self._lock)  # which other workspaces may share

    def remove(self) -> None:
        with suppress(OSError):  # first, so that no other save resumes it meanwhile
            os.unlink(self._manifest)
        self._let_go()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _let_go(self) -> None:
        """Unlocks it, after putting back the old data of a swap that stopped halfway."""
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
