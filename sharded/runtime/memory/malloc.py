"""Makes glibc give back the memory of NumPy's dead temporaries, of which it otherwise keeps 64 MiB or more."""

from __future__ import annotations

import ctypes
import platform
from typing import Any

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
"""Options of `mallopt`."""
_MAPPED_FROM = 32 << 20
"""Setting either option stops glibc from adapting them, so they get the values at which its adapting ends."""
_TRIGGERS_TRIM = 128 << 10

_libc: Any = None


def take_charge() -> None:
    """For a process that is ours. In the user's own, the allocator's settings are left alone."""
    global _libc
    if platform.libc_ver()[0] == "glibc":
        _libc = ctypes.CDLL(None)
        _libc.malloc.restype = ctypes.c_void_p


def release_free_memory() -> None:
    if _libc is not None:
        _libc.mallopt(_MMAP_THRESHOLD, _MAPPED_FROM)
        # `malloc_trim` skips the top of a thread's heap. Only a large `free` on that thread trims it.
        _libc.mallopt(_TRIM_THRESHOLD, 0)
        _libc.free(ctypes.c_void_p(_libc.malloc(_TRIGGERS_TRIM)))
        _libc.mallopt(_TRIM_THRESHOLD, 2 * _MAPPED_FROM)
        _libc.malloc_trim(0)
