"""Blocks on disk: a private folder for each device, and in it files that go when their last block does."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import mmap
import os
import shutil
import socket
import tempfile
from pathlib import Path

import numpy as np

from sharded.sharding.box import Shape
from sharded.storage.page_cache import read_ahead

PREFIX = "sharded-spill-"
FILE_BYTES = 256 << 20


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class SpillFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self.size = self.blocks = 0

    def append(self, data: np.ndarray) -> int:
        """Writes a contiguous array, and returns its offset."""
        offset, rest = self.size, _bytes_of(data)
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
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
        with open(self.path, "rb", buffering=0) as file:
            read_ahead(file.fileno(), offset, nbytes)

    def read(self, offset: int, out: np.ndarray) -> None:
        """Fills a contiguous array."""
        with open(self.path, "rb", buffering=0) as file:
            file.seek(offset)
            rest = _bytes_of(out)
            while rest:
                if not (count := file.readinto(rest)):
                    raise OSError(f"the spill file {self.path} was cut short")
                rest = rest[count:]

    def mapped(self, offset: int, shape: Shape, dtype: np.dtype, nbytes: int) -> np.ndarray:
        """A block whose pages are read only as they are touched."""
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        with open(self.path, "rb", buffering=0) as file:
            pages = mmap.mmap(file.fileno(), skipped + nbytes, access=mmap.ACCESS_READ, offset=offset - skipped)
        return np.ndarray(shape, dtype, pages, skipped)

    def release(self) -> None:
        self.blocks -= 1
        if not self.blocks:
            self.size = 0
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.path)


class SpillFolder:
    """Made on first use, and locked while its device lives: one without a lock was left by a killed process."""

    def __init__(self, parent: str | None) -> None:
        self._parent = parent or tempfile.gettempdir()
        self._path: str | None = None
        self._lock, self._owner = -1, os.getpid()
        self._numbers = itertools.count()

    def new_file(self) -> SpillFile:
        return SpillFile(os.path.join(self.path(), str(next(self._numbers))))

    def delete(self, file: str) -> None:
        """Deletes a file if it is there, but never in a forked child. A relative path is within this folder."""
        if os.getpid() == self._owner and (self._path or os.path.isabs(file)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(self._path or "", file))

    def path(self) -> str:
        if self._path is None:
            os.makedirs(self._parent, exist_ok=True)
            # Locked under another name first, so that no sweep can see it unlocked.
            draft = tempfile.mkdtemp(f"@{socket.gethostname()}", f".{PREFIX}", dir=self._parent)
            self._lock = os.open(draft, os.O_RDONLY)
            with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
                fcntl.flock(self._lock, fcntl.LOCK_EX)
            self._path = os.path.join(self._parent, os.path.basename(draft)[1:])
            os.rename(draft, self._path)
        return self._path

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
