"""A zarr store that gets its objects by a function of ours, and so with retries and checks."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from zarr.abc.store import RangeByteRequest, Store, SuffixByteRequest

from sharded.storage.remote.clients import Reply

_THREADS = ThreadPoolExecutor(64, "sharded-zarr")


class ReadingStore(Store):
    """`names_in` lists a folder."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(
        self, get: Callable[[str, range | None], Reply | None], names_in: Callable[[str], list[str]] = lambda _: []
    ) -> None:
        super().__init__(read_only=True)
        self._get, self._names_in = get, names_in

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return "store"

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        span, skipped = None, getattr(byte_range, "offset", 0)
        if isinstance(byte_range, RangeByteRequest):
            span = range(byte_range.start, byte_range.end)
        elif isinstance(byte_range, SuffixByteRequest):
            span = range(-byte_range.suffix, 0)
        reply = await asyncio.wrap_future(_THREADS.submit(self._get, key, span))
        return None if reply is None else prototype.buffer.from_bytes(reply.data[skipped:])

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> Any:
        return await asyncio.gather(*(self.get(key, prototype, wanted) for key, wanted in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.wrap_future(_THREADS.submit(self._get, key, None)) is not None

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await asyncio.wrap_future(_THREADS.submit(self._names_in, prefix)):
            yield name

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError

    set = delete = list = list_prefix = _refuse
