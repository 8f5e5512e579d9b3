"""Advice to the kernel about files, so that the disk works while the device computes.

That on whole files is given on another thread, since opening one or starting a transfer can wait for the disk. A disk
that falls behind holds up no device: old advice is then dropped.
"""

from __future__ import annotations

import functools
import os
import threading
from collections import deque
from contextlib import suppress

from sharded.machine import usable_memory

SMALLEST_FILE = 1 << 20
"""Advice on a smaller one costs more than it gains."""
_MOST_WAITING = 8
_WRITTEN_AFTER = 2
"""How many more files are written before one is expected to be on the disk."""

_memory = functools.cache(usable_memory)
_waiting: deque[tuple[str, bool]] = deque(maxlen=_MOST_WAITING)
_being_written: deque[str] = deque(maxlen=_WRITTEN_AFTER + 1)
_lock = threading.Lock()
_adviser: threading.Thread | None = None


def read_ahead(descriptor: int, position: int, length: int) -> None:
    """Asks the kernel to bring bytes from the disk while the caller computes."""
    if hasattr(os, "posix_fadvise"):
        for start in range(position, position + length, SMALLEST_FILE):  # Linux cuts a long request short
            os.posix_fadvise(descriptor, start, min(SMALLEST_FILE, position + length - start), os.POSIX_FADV_WILLNEED)


def outgrows_cache(nbytes: int) -> bool:
    """Whether a pass over this much would push out its own start, and other programs' files, before any reuse."""
    return nbytes > _memory() // 3


def will_read(path: str) -> None:
    _advise(path, needed=True)


def has_read(path: str) -> None:
    _advise(path, needed=False)


def has_written(path: str) -> None:
    """The first advice on a file starts writing its pages, and later advice drops those that are written."""
    _being_written.append(path)
    for each in _being_written.copy():
        _advise(each, needed=False)


def _advise(path: str, needed: bool) -> None:
    global _adviser
    with _lock:
        _waiting.append((path, needed))
        if hasattr(os, "posix_fadvise") and not (_adviser and _adviser.is_alive()):
            _adviser = threading.Thread(target=_give_advice, name="sharded-page-cache", daemon=True)
            _adviser.start()


def _give_advice() -> None:
    global _adviser
    while True:
        with _lock:
            if not _waiting:
                _adviser = None
                return
            path, needed = _waiting.popleft()
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            if needed:
                read_ahead(file.fileno(), 0, os.fstat(file.fileno()).st_size)
            else:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
