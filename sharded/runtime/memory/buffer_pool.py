"""Large buffers, reused: a fresh page costs more than most kernels do."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

from sharded.sharding.box import Shape

POOLED_FROM = 128 << 10
MOST_IDLE = 512 << 20
IDLE_SECONDS = 5.0
"""Idle buffers beyond `MOST_IDLE` wait this long for a loop's next step, and then go back to the system."""
_HUGE_PAGE = 2 << 20


def is_pooled(array: np.ndarray) -> bool:
    """Whether an array is contiguous and fills most of a pool's buffer, so that keeping it wastes nothing."""
    lease = array.base
    if not (isinstance(lease, np.ndarray) and array.flags.c_contiguous and 8 * array.nbytes >= 7 * lease.nbytes):
        return False
    return isinstance(getattr(lease.base, "obj", lease.base), _Buffer)


class _Buffer(mmap.mmap):
    """Mapped directly, so that dropping it always gives the memory back to the system."""

    idle_since = 0.0
    lease: weakref.ref | None = None


def _mapped(size: int) -> _Buffer:
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return _Buffer(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Linux starts a mapping at a huge page only if its length is whole ones.
    buffer = _Buffer(-1, -(-size // _HUGE_PAGE) * _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    buffer.resize(size)
    with contextlib.suppress(OSError):  # a kernel may be built without huge pages
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer


class BufferPool:
    """A device's large buffers. One comes back by itself when its last view dies, so none is reused too early."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._returned: deque[_Buffer] = deque()  # filled by finalizers, which must not take the lock
        self._idle: list[_Buffer] = []
        self._idle_bytes = self._mapped_bytes = self._small_bytes = 0
        self._timer: threading.Timer | None = None

    def empty(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < POOLED_FROM:
            return np.empty(shape, dtype)
        step = max(mmap.PAGESIZE, 1 << (nbytes.bit_length() - 5))
        buffer = self._take(-(-nbytes // step) * step)
        lease = np.frombuffer(buffer, np.uint8)
        give_back = self._returned.append
        buffer.lease = weakref.ref(lease, lambda _: give_back(buffer))
        return np.ndarray(shape, dtype, lease)

    def maker(self, shape: Shape, dtype: np.dtype) -> Callable[[], np.ndarray]:
        """`empty`, for a shape that comes many times."""
        return functools.partial(
            np.empty if math.prod(shape) * dtype.itemsize < POOLED_FROM else self.empty, shape, dtype
        )

    def trim(self, limit: int | None = None) -> None:
        """Gives idle buffers back to the system until all buffers together are within the limit."""
        self._limit = self._limit if limit is None else limit
        if self._returned or self._idle_bytes > MOST_IDLE or self._mapped_bytes + self._small_bytes > self._limit:
            with self._lock:
                self._collect()
                self._drop_idle(0)

    def count_if_small(self, nbytes: int) -> None:
        """Stored blocks that are too small for the pool leave less room for idle buffers. Negative when one goes."""
        if abs(nbytes) < POOLED_FROM:
            self._small_bytes += nbytes
            if self._mapped_bytes + self._small_bytes > self._limit:
                self.trim()

    def count(self, nbytes: int) -> None:
        """The same for other memory, of any size."""
        self._small_bytes += nbytes
        self.trim()

    def _take(self, size: int) -> _Buffer:
        with self._lock:
            self._collect()
            for position in reversed(range(len(self._idle))):  # the latest is the likeliest to be in cache
                if len(self._idle[position]) == size:
                    self._idle_bytes -= size
                    return self._idle.pop(position)
            self._drop_idle(size)
            buffer = _mapped(size)
            self._mapped_bytes += size
        return buffer

    def _collect(self) -> None:
        while self._returned:
            self._idle.append(self._returned.popleft())
            self._idle[-1].idle_since = time.monotonic()
            self._idle_bytes += len(self._idle[-1])

    def _drop_idle(self, needed: int) -> None:
        room = self._limit - self._small_bytes - needed
        while self._idle and (self._mapped_bytes > room or self._is_hoarding()):
            size = len(self._idle.pop(0))
            self._idle_bytes -= size
            self._mapped_bytes -= size
        if self._idle_bytes > MOST_IDLE and self._timer is None:
            self._timer = threading.Timer(IDLE_SECONDS, self._expire)
            self._timer.daemon = True
            self._timer.start()

    def _is_hoarding(self) -> bool:
        return self._idle_bytes > MOST_IDLE and time.monotonic() >= self._idle[0].idle_since + IDLE_SECONDS

    def _expire(self) -> None:
        self._timer = None
        self.trim()
