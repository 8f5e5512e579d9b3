"""Sends finished files to the disk while the device computes, so that a long save reuses a few pages of cache."""

from __future__ import annotations

import os
import threading
from collections import deque
from contextlib import suppress

SMALLEST_FILE = 1 << 20
_LAG = 2
"""How many more files are written before one is expected to be on the disk."""


class _Flusher:
    """Only gives the kernel advice. A disk that falls behind is left to the page cache, and holds up no device."""

    def __init__(self) -> None:
        self._waiting: deque[str] = deque(maxlen=_LAG)
        self._sent: deque[str] = deque(maxlen=_LAG + 1)
        self._lock = threading.Lock()
        self._running = False

    def add(self, path: str) -> None:
        with self._lock:
            self._waiting.append(path)
            if not self._running and hasattr(os, "posix_fadvise"):
                self._running = True
                threading.Thread(target=self._run, name="sharded-write-behind", daemon=True).start()

    def _run(self) -> None:
        while True:
            with self._lock:
                self._running = bool(self._waiting)
                if not self._running:
                    return
                self._sent.append(self._waiting.popleft())
            # The first call for a file starts writing its pages, and later ones drop those that are written.
            for path in self._sent:
                with suppress(OSError), open(path, "rb", buffering=0) as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


write_behind = _Flusher().add
