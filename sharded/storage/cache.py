"""Keeps the decoded chunks that a later box is likely to need again."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable

import numpy as np

from sharded.sharding.box import Box


class ChunkCache:
    """A cache of at most `limit_bytes` of decoded chunks, which drops the least recently used first."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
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

    def put(self, key: Hashable, chunk: np.ndarray) -> None:
        with self._lock:
            if chunk.nbytes > self.limit_bytes or key in self._chunks:
                return
            self._chunks[key] = chunk
            self.nbytes += chunk.nbytes
            while self.nbytes > self.limit_bytes:
                self.nbytes -= self._chunks.popitem(last=False)[1].nbytes
