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
from typing import Any, NoReturn

import numpy as np

from sharded.machine import usable_memory
from sharded.sharding.box import Box
from sharded.storage.cache import ChunkCache
from sharded.storage.grid import Indices
from sharded.storage.stamp import Stamp
from sharded.storage.stored import StoredArray

COPIED_BYTES = 256 << 20
"""The most that all live versions copy. Hard links cost nothing, but do not outlast a write in place."""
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


def _delete(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _room_for_copies() -> int:
    return COPIED_BYTES - sum(version.copied_bytes for version in list(_VERSIONS.values()))


class Keeper:
    """Makes versions of the files of one source, and keeps them for as long as it lives."""

    def __init__(self, parent: Callable[[], str]) -> None:
        self._parent = parent
        self._versions: list[Version] = []

    def with_file(self, stored: StoredArray) -> KeptArray:
        """For an array in one file. That is copied if it is small, since its writers work in place."""
        stamp = stored.stamp
        assert stamp is not None

        def fill(version: Version) -> None:
            if stamp.size > _room_for_copies():
                os.link(stamp.file, version.path)
            else:
                shutil.copyfile(stamp.file, version.path)
                version.copied_bytes = stamp.size

        return self._kept(stored, stamp, fill, lambda path: stored.twin(path, Stamp.take(path)))

    def with_folder(self, stored: Any) -> KeptArray:
        """For a Zarr array. zarr replaces a file and never writes into it, so a link is as good as a copy."""

        def fill(version: Version) -> None:
            room = _room_for_copies()
            for source, target in _mirrored(stored.path, version.path):
                try:
                    os.link(source, target)
                except OSError:  # it is on another file system, or another user's
                    version.copied_bytes += os.path.getsize(source)
                    if version.copied_bytes > room:
                        raise
                    shutil.copyfile(source, target)

        return self._kept(stored, stored, fill, stored.twin_store)

    def _kept(
        self, stored: StoredArray, key: Hashable, fill: Callable[[Version], None], twin: Callable[[str], StoredArray]
    ) -> KeptArray:
        if (
            math.prod(stored.shape) * stored.dtype.itemsize <= usable_memory()
        ):  # nobody expects a copy of what exceeds that
            with suppress(OSError):
                if (version := _VERSIONS.get((parent := self._parent(), key))) is None:
                    fill(version := Version(parent, stored.path))
                    _VERSIONS[parent, key] = version
                self._versions.append(version)
                return KeptArray.of(stored, twin(version.path))
        return KeptArray.of(stored, None)


def _mirrored(source: str, target: str) -> Iterator[tuple[str, str]]:
    """Makes the folders of a tree again, and gives each file with its new path."""
    os.mkdir(target)
    with os.scandir(source) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _mirrored(entry.path, os.path.join(target, entry.name))
            else:
                yield os.path.realpath(entry) if entry.is_symlink() else entry.path, os.path.join(target, entry.name)
