"""Keeps the decoded chunks that a later box is likely to need again."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from sharded.sharding.box import Box

_SMALLEST_KEPT = 4096
"""What lists a smaller chunk would take a good part of its own size, uncounted."""


class ChunkCache:
    """A cache of at most `limit_bytes` of decoded chunks, which drops the least recently used first.

    With `kept`, its chunks also go there, for later loops to find.
    """

    def __init__(self, limit_bytes: int, kept: KeptChunks | None = None) -> None:
        self.limit_bytes, self._kept = limit_bytes, kept
        self.nbytes = 0
        self._chunks: OrderedDict[Hashable, np.ndarray] = OrderedDict()
        self._last: dict[Hashable, Box] = {}
        self._lock = threading.Lock()

    def without_halo(self, array: Hashable, box: Box) -> Box:
        """A box less what it shares with the one read before it, and as much again for the one that will follow."""
        last, self._last[array] = self._last.get(array), box
        if last is None or not self.limit_bytes:
            return box
        pairs = [(own, before) for own, before in zip(box, last) if own != before]
        if len(pairs) != 1 or any(span.step != 1 for span in pairs[0]):
            return box
        own, before = pairs[0]
        shared = max(0, min(own.stop, before.stop) - max(own.start, before.start))
        return tuple(span if span == other else span[shared : len(span) - shared] for span, other in zip(box, last))

    def get(self, key: Hashable) -> np.ndarray | None:
        with self._lock:
            chunk = self._chunks.get(key)
            if chunk is not None:
                self._chunks.move_to_end(key)
            return chunk

    def find_kept(self, array: Any, box: Box) -> np.ndarray | None:
        """A chunk from an earlier loop. It must not be used until the array has passed `check_kept`."""
        return self._kept.get((version, box)) if self._kept and (version := array.version) else None

    def find(self, array: Any, box: Box) -> np.ndarray | None:
        """A chunk from this loop or an earlier one. It raises if the file has changed since that."""
        if (chunk := self.get((array, box))) is None and (chunk := self.find_kept(array, box)) is not None:
            array.check_kept(box)
            self.put((array, box), chunk)
        return chunk

    def add(self, array: Any, box: Box, chunk: np.ndarray) -> None:
        self.put((array, box), chunk)
        if self._kept and (version := array.version):
            self._kept.put((version, box), chunk)

    def put(self, key: Hashable, chunk: np.ndarray) -> None:
        with self._lock:
            if chunk.nbytes > self.limit_bytes or key in self._chunks:
                return
            self._chunks[key] = chunk
            self.nbytes += chunk.nbytes
            self._trim(self.limit_bytes)

    def _trim(self, limit: int) -> None:
        while self.nbytes > limit:
            self.nbytes -= self._chunks.popitem(last=False)[1].nbytes


class KeptChunks(ChunkCache):
    """The chunks that a device keeps from one run to the next, in the `room` that nothing else needs at the time.

    `note` is told of each change in their bytes.
    """

    def __init__(self, room: Callable[[], int], note: Callable[[int], None]) -> None:
        super().__init__(0)
        self._room, self._note, self._noted = room, note, 0

    def put(self, key: Hashable, chunk: np.ndarray) -> None:
        self.limit_bytes = self._room()
        if chunk.nbytes >= _SMALLEST_KEPT:
            super().put(key, chunk)
        self.trim(self.limit_bytes)

    def trim(self, limit: int) -> None:
        with self._lock:
            self._trim(max(0, limit))
            change, self._noted = self.nbytes - self._noted, self.nbytes
        self._note(change)
