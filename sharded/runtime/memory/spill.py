"""Blocks on disk: a private folder for each device, and in it files that go when their last block does."""

from __future__ import annotations

import _thread
import contextlib
import errno
import fcntl
import functools
import io
import itertools
import mmap
import os
import shutil
import socket
import tempfile
import threading
from pathlib import Path

import numpy as np
import psutil

from sharded.sharding.box import Shape
from sharded.storage.byte_ranges import read_exactly
from sharded.storage.page_cache import read_ahead
from sharded.storage.stored import bytes_of

PREFIX = "sharded-spill-"
FILE_BYTES = 256 << 20
_LARGE_TEMPORARY_FILES = "/var/tmp"


def is_in_memory(folder: str) -> bool:
    """Whether files there, or in it once it is made, take memory rather than disk."""
    path, kind, longest = Path(folder).resolve(), None, 0
    with contextlib.suppress(OSError):  # a sandbox may hide the mounts
        for mount in psutil.disk_partitions(all=True):
            if len(mount.mountpoint) >= longest and path.is_relative_to(mount.mountpoint):
                kind, longest = mount.fstype, len(mount.mountpoint)
    return kind in ("tmpfs", "ramfs", "devtmpfs")


@functools.cache
def _on_disk(temporary: str) -> str:
    other = _LARGE_TEMPORARY_FILES
    is_better = is_in_memory(temporary) and os.access(other, os.W_OK | os.X_OK) and not is_in_memory(other)
    return other if is_better else temporary


def default_spill_dir() -> str:
    """The temporary folder, or /var/tmp where only that is on a disk."""
    return _on_disk(tempfile.gettempdir())


def require_writable(folder: str, option: str) -> None:
    """Makes the folder that an option names, and a file in it."""
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(error.errno, f"cannot write in {option} {folder}: {error.strerror}") from None


class SpillFile:
    """Blocks appended to one file, which is deleted when the last of them is released."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.size = self.blocks = 0

    def is_intact(self) -> bool:
        """False once something else, such as a cleaner of temporary files, has taken any of it."""
        try:
            return os.path.getsize(self.path) >= self.size
        except (FileNotFoundError, NotADirectoryError):
            return False

    def append(self, data: np.ndarray) -> int:
        """Writes a contiguous array, and returns its offset."""
        offset, rest = self.size, bytes_of(data)
        try:  # made anew, a file would read as zeros where its earlier blocks were
            descriptor = os.open(self.path, os.O_WRONLY if offset else os.O_WRONLY | os.O_CREAT, 0o600)
        except FileNotFoundError:
            raise self._deleted() from None
        try:
            while rest:
                rest = rest[os.pwrite(descriptor, rest, offset + data.nbytes - len(rest)) :]
        except OSError as error:
            raise OSError(
                error.errno, f"cannot spill to {self.path}: {error.strerror}; choose another spill_dir"
            ) from None
        finally:
            os.close(descriptor)
        self.size += data.nbytes
        self.blocks += 1
        return offset

    def will_read(self, offset: int, nbytes: int) -> None:
        with self._open() as file:
            read_ahead(file.fileno(), offset, nbytes)

    def read(self, offset: int, out: np.ndarray) -> None:
        """Fills a contiguous array."""
        self.read_ranges([(offset, bytes_of(out))])

    def read_ranges(self, ranges: list[tuple[int, memoryview]]) -> None:
        with self._open() as file:
            try:
                for offset, out in ranges:
                    read_exactly(file.fileno(), out, offset)
            except EOFError:
                raise OSError(f"the spill file {self.path} was cut short") from None

    def mapped(self, offset: int, shape: Shape, dtype: np.dtype, nbytes: int) -> np.ndarray:
        """A block whose pages are read only as they are touched."""
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        with self._open() as file:
            pages = mmap.mmap(file.fileno(), skipped + nbytes, access=mmap.ACCESS_READ, offset=offset - skipped)
        return np.ndarray(shape, dtype, pages, skipped)

    def _open(self) -> io.FileIO:
        try:
            return open(self.path, "rb", buffering=0)
        except FileNotFoundError:
            raise self._deleted() from None

    def _deleted(self) -> OSError:
        return FileNotFoundError(
            errno.ENOENT,
            f"the spill file {self.path} was deleted, and with it a part of an array: "
            "make that array again, and choose a spill_dir that nothing cleans",
        )

    def release(self) -> None:
        self.blocks -= 1
        if not self.blocks:
            self.size = 0
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.path)


class SpillFolder:
    """A device's folder for spill files.

    It is made on first use, and locked while its device lives: one without a lock was left by a killed process.
    """

    def __init__(self, parent: str | None) -> None:
        self._parent = parent or default_spill_dir()
        self._making = threading.Lock()
        self._path: str | None = None
        self._lock, self._owner = -1, os.getpid()
        self._numbers = itertools.count()

    def check(self, is_chosen: bool) -> str | None:
        """Raises if the user chose a spill_dir that cannot be used. Returns it if it is in memory."""
        if is_chosen:
            require_writable(self._parent, "spill_dir")
        return self._parent if is_in_memory(self._parent) else None

    def space(self) -> tuple[str, int | None]:
        """The spill_dir and the bytes that are free there; None if its file system does not tell."""
        folder = self._parent
        while not os.path.exists(folder):  # it is made on first use
            folder = os.path.dirname(folder)
        with contextlib.suppress(OSError):
            if (usage := shutil.disk_usage(folder)).total:
                return self._parent, usage.free
        return self._parent, None

    def new_file(self) -> SpillFile:
        return SpillFile(os.path.join(self.path(), str(next(self._numbers))))

    def delete(self, file: str) -> None:
        """Deletes a file if it is there, but never in a forked child."""
        if os.getpid() == self._owner:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(file)

    def delete_without_waiting(self, file: str) -> None:
        """The name goes at once. Freeing the pages, which takes milliseconds, is left to a thread that closes it."""
        with contextlib.suppress(OSError, RuntimeError):  # no thread starts while Python exits
            handle = os.open(file, os.O_RDONLY)
            self.delete(file)
            _thread.start_new_thread(os.close, (handle,))  # which takes no lock, so finalizers may call it
            return
        self.delete(file)

    def path(self) -> str:
        """Makes it, and again if it has been deleted."""
        with self._making:
            if self._path is None or not os.path.isdir(self._path):
                self.remove()
                try:
                    self._path = self._make()
                except OSError as error:
                    raise OSError(
                        error.errno, f"cannot spill to {self._parent}: {error.strerror}; choose another spill_dir"
                    ) from None
            return self._path

    def _make(self) -> str:
        os.makedirs(self._parent, exist_ok=True)
        # Locked under another name first, so that no sweep can see it unlocked.
        draft = tempfile.mkdtemp(f"@{socket.gethostname()}", f".{PREFIX}", dir=self._parent)
        self._lock = os.open(draft, os.O_RDONLY)
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        os.rename(draft, path := os.path.join(self._parent, os.path.basename(draft)[1:]))
        return path

    def sweep_abandoned(self) -> None:
        """Leaves those of other hosts, whose locks a shared file system may not show here."""
        for folder in Path(self._parent).glob(f"{PREFIX}*"):
            if folder.name.partition("@")[2] not in ("", socket.gethostname()):
                continue
            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    if os.fstat(descriptor).st_uid == os.getuid():
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        shutil.rmtree(folder)
                finally:
                    os.close(descriptor)

    def remove(self) -> None:
        if self._path is not None:
            shutil.rmtree(self._path, ignore_errors=True)
            os.close(self._lock)
            self._path = None
