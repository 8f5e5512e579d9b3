"""Keeps a version of a source's files, so that the program may go on to change or delete them."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from sharded.machine import usable_memory
from sharded.sharding.box import Box, Shape
from sharded.storage.cache import ChunkCache
from sharded.storage.grid import Indices
from sharded.storage.stored import StoredArray

COPIED_BYTES = 256 << 20
"""What all live versions may copy, besides the room of their own keepers.
Hard links cost nothing, but do not outlast a write in place."""
REMEDY = "sh.asarray reads its source when values are needed, and sh.array copies it at the call"

_VERSIONS: weakref.WeakValueDictionary[Hashable, Version] = weakref.WeakValueDictionary()


@dataclass(frozen=True, kw_only=True)
class KeptArray(StoredArray):
    """An array that is read from its own files while they are unchanged, and then from a kept version."""

    original: StoredArray
    kept: StoredArray | None = field(repr=False)

    @classmethod
    def of(cls, original: StoredArray, kept: StoredArray | None) -> KeptArray:
        names = ("path", "name", "format", "shape", "stored_dtype", "stamp", "stored_chunks")
        return cls(**{name: getattr(original, name) for name in names}, original=original, kept=kept)

    @property
    def metadata_bytes(self) -> int:
        return 2 * self.original.metadata_bytes

    @property
    def carried_bytes(self) -> int:
        return self.original.carried_bytes * (1 + (self.kept is not None))

    def scratch_for(self, extent: Shape) -> int:
        return self.original.scratch_for(extent)

    @property
    def scratch_bytes(self) -> int:
        return self.original.scratch_bytes

    @property
    def chunk_scratch(self) -> int:
        return self.original.chunk_scratch

    def read(self, box: Box, out: np.ndarray, cache: ChunkCache) -> int:
        return self._from_either(lambda stored: stored.read(box, out, cache))

    def take(self, axes: Sequence[int], indices: Indices, rest: Box, out: np.ndarray, cache: ChunkCache) -> int:
        return self._from_either(lambda stored: stored.take(axes, indices, rest, out, cache))

    def _from_either(self, read: Callable[[StoredArray], int]) -> int:
        try:
            return read(self.original)
        except OSError as error:
            if self.kept is not None:
                with suppress(OSError):  # another host does not see it, or it is a link and has changed too
                    return read(self.kept)
            error.add_note(REMEDY)
            raise

    def _open(self) -> NoReturn:
        raise TypeError("a kept array is opened as one of its versions")


class Version:
    """A private folder with links to some files, or copies of them. It is deleted when this dies."""

    def __init__(self, parent: str, original: str) -> None:
        folder = tempfile.mkdtemp(prefix="kept-", dir=parent)
        weakref.finalize(self, _delete, folder, os.getpid())
        self.path, self.copied_bytes = os.path.join(folder, os.path.basename(original)), 0
        self.outlasts_writes = True


def _delete(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _room_for_copies() -> int:
    return max(0, COPIED_BYTES - sum(version.copied_bytes for version in list(_VERSIONS.values())))


class Keeper:
    """Makes versions of the files of one source, and keeps them for as long as it lives."""

    def __init__(self, parent: Callable[[], str], room: int) -> None:
        self._parent, self._room = parent, room
        self._versions: list[Version] = []
        self._has_failed = False

    @property
    def has_all(self) -> bool:
        """Whether all that it was asked for is safe from any change."""
        return not self._has_failed and all(version.outlasts_writes for version in self._versions)

    def kept(self, original: StoredArray, state: Hashable, twin: Callable[[str], StoredArray]) -> KeptArray:
        """For an array in one file or folder. `twin` opens it at another path."""
        with suppress(OSError):
            if is_worth_keeping(original) and (path := self.version_of(original.path, state)):
                return KeptArray.of(original, twin(path))
        return KeptArray.of(original, None)

    def version_of(self, path: str, state: Hashable) -> str | None:
        """Where a file or a Zarr folder is kept as it is now, if that can be done. `state` changes when it does."""
        with suppress(OSError):
            if (version := _VERSIONS.get(key := (parent := self._parent(), path, state))) is None:
                version = Version(parent, path)
                (_keep_folder if os.path.isdir(path) else _keep_file)(path, version, self._room + _room_for_copies())
                self._room = max(0, self._room - version.copied_bytes)
                _VERSIONS[key] = version
            self._versions.append(version)
            return version.path
        self._has_failed = True
        return None


def is_worth_keeping(stored: StoredArray) -> bool:
    """Nobody expects a copy of what exceeds the memory, and its files may be millions."""
    return math.prod(stored.shape) * stored.dtype.itemsize <= usable_memory()


def _keep_file(path: str, version: Version, room: int) -> None:
    """A copy where there is room for one, since most writers work in place."""
    if (size := os.path.getsize(path)) > room:
        os.link(os.path.realpath(path), version.path)
        version.outlasts_writes = False
    else:
        shutil.copyfile(path, version.path)
        version.copied_bytes = size


def _keep_folder(path: str, version: Version, room: int) -> None:
    """zarr replaces a file and never writes into it, so a link is as good as a copy."""
    unlinked = []
    for source, target in _mirrored(path, version.path):
        try:
            os.link(source, target)
        except OSError:  # it is on another file system, or another user's
            unlinked.append((source, target))
            version.copied_bytes += os.path.getsize(source)
            if version.copied_bytes > room:
                raise
    for source, target in unlinked:
        shutil.copyfile(source, target)


def _mirrored(source: str, target: str) -> Iterator[tuple[str, str]]:
    """Makes the folders of a tree again, and gives each file with its new path."""
    os.mkdir(target)
    with os.scandir(source) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _mirrored(entry.path, os.path.join(target, entry.name))
            else:
                yield os.path.realpath(entry) if entry.is_symlink() else entry.path, os.path.join(target, entry.name)
