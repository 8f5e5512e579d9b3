"""The window of writes that a device has in flight while it computes."""

from __future__ import annotations

import asyncio
import functools
import secrets
import threading
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from sharded.storage.remote.objects import MOST_REQUESTS
from sharded.storage.remote.place import Place

REQUEST_BYTES = 64 << 10
"""What a request takes besides its content: a thread, and the buffers of a connection."""
CHECK_EVERY_S = 0.1


class Uploads:
    """Requests in flight, of at most `room` bytes together. Leaving a `with` block waits for all of them."""

    def __init__(self, room: int = 0, check: Callable[[], None] = lambda: None) -> None:
        self.room = room
        self.receipts: dict[Hashable, Any] = {}
        """What the driver needs to know of these writes to complete them."""
        self.seen: set[Hashable] = set()
        """The arrays that have been written to."""
        self.journals: dict[str, Any] = {}
        """The lines of journals in stores, by their folders."""
        self._check = check
        self._pending: dict[Future[None], int] = {}
        self._threads: ThreadPoolExecutor | None = None

    @functools.cached_property
    def writer(self) -> str:
        """The name of its files in a journal."""
        return secrets.token_hex(8)

    def __enter__(self) -> Uploads:
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        if self._threads is None:
            return
        try:
            while self._pending and kind is None:
                self._wait()
        finally:  # none may land after the driver has cleaned up
            self._is_over.set()
            threads, self._threads, self._pending = self._threads, None, {}
            threads.shutdown(cancel_futures=True)

    def start(self, place: Place, call: Callable[[Any], Coroutine[Any, Any, None]], nbytes: int = 0) -> None:
        """Starts `place.request(call)`, and returns once the window has room. It raises the errors of earlier ones."""
        if self._threads is None:
            self._threads, self._is_over = ThreadPoolExecutor(MOST_REQUESTS, "sharded-upload"), threading.Event()
        is_over = self._is_over
        future = self._threads.submit(
            place.request, lambda store: asyncio.sleep(0) if is_over.is_set() else call(store)
        )
        self._pending[future] = nbytes + REQUEST_BYTES
        self._wait(0)
        while len(self._pending) >= MOST_REQUESTS or sum(self._pending.values()) > self.room:
            self._wait()

    def _wait(self, seconds: float = CHECK_EVERY_S) -> None:
        self._check()
        for future in wait(self._pending, seconds, FIRST_COMPLETED).done:
            del self._pending[future]
            future.result()
