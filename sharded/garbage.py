"""Pauses Python's collector of cycles."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

_lock = threading.RLock()
_pauses: list[bool] = []
"""For each that is open in any thread, whether the collector was on before the first."""


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Until the last of the threads that ask for it is done. Objects outside cycles are freed as ever."""
    with _lock:
        _pauses.append(_pauses[0] if _pauses else gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            if _pauses.pop() and not _pauses:
                gc.enable()
