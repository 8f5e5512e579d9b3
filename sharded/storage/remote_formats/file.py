"""One remote object as a file, for the libraries that parse its metadata."""

from __future__ import annotations

import io
from collections import OrderedDict
from typing import Any

from sharded.storage.remote.versions import Folder

HEAD_BYTES = 256 << 10
"""The start of a file, which one request brings and which mostly has all of the metadata."""
_BLOCK_BYTES = 32 << 10
_KEPT_BLOCKS = 32


class RemoteFile(io.RawIOBase):
    """Reads the object that a `Folder` is, and keeps its `head` and the latest blocks."""

    def __init__(self, folder: Folder, head: bytes = b"") -> None:
        self.folder, self.head, self._position = folder, head, 0
        self.size: int = folder.known.versions[""].size or len(head)
        self._blocks: OrderedDict[int, memoryview] = OrderedDict()

    def __repr__(self) -> str:
        return self.folder.place.label  # h5py takes this for the file's name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        first, stop = self._position, min(self.size, self._position + len(out))
        while self._position < stop:
            data = self._from(self._position, stop)[: stop - self._position]
            out[self._position - first : self._position - first + len(data)] = data
            self._position += len(data)
        return self._position - first

    def _from(self, start: int, stop: int) -> memoryview:
        """At least one byte."""
        if start < len(self.head):
            return memoryview(self.head)[start:]
        if stop - start >= _BLOCK_BYTES:
            return self._get(range(start, stop))
        first = start - start % _BLOCK_BYTES
        if first not in self._blocks:
            self._blocks[first] = self._get(range(first, first + _BLOCK_BYTES))
        self._blocks.move_to_end(first)
        if len(self._blocks) > _KEPT_BLOCKS:
            self._blocks.popitem(last=False)
        return self._blocks[first][start - first :]

    def _get(self, span: range) -> memoryview:
        reply = self.folder.get("", span := range(span.start, min(span.stop, self.size)))
        if reply is None or len(reply.data) != len(span):
            raise self.folder.changed()
        return reply.data
