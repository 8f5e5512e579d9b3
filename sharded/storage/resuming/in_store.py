"""The journals of a draft in an object store. Both are for a `StoreWriter`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sharded.sharding.box import Box, blocks, whole
from sharded.storage.remote import objects
from sharded.storage.remote.place import Place
from sharded.storage.remote.uploads import Uploads
from sharded.storage.resuming.journal import ABSENT, Journal, Journaled, Record, checksum_of, records_in

LINES_PER_OBJECT = 128
"""An object cannot be appended to, so it is sent again with each new line, until it has this many."""


def _checksum(content: bytes | None) -> int:
    return ABSENT if content is None else checksum_of([content])


@dataclass
class _Lines:
    """Those of one writer. Only zarr's event loop touches them."""

    key: str
    lines: list[bytes] = field(default_factory=list)
    """Of the object that is being filled."""
    number: int = 0
    is_sending: bool = False

    async def add(self, store: Any, line: bytes) -> None:
        """One request is in flight at a time. The next takes all the lines that have come meanwhile."""
        self.lines.append(line)
        if self.is_sending:
            return
        self.is_sending, sent = True, 0
        try:
            while sent < len(self.lines):
                sent = len(self.lines)
                await objects.put(store, f"{self.key}-{self.number}", b"".join(self.lines))
                if sent >= LINES_PER_OBJECT:
                    del self.lines[:sent]
                    self.number, sent = self.number + 1, 0
        finally:
            self.is_sending = False


@dataclass(frozen=True)
class StoreJournal(Journal):
    """Objects in a folder of their own."""

    place: Place
    folder: str

    def write(self, to: Journaled, box: Box, data: np.ndarray, uploads: Uploads) -> None:
        lines = uploads.journals.setdefault(self.folder, _Lines(f"{self.folder}/{uploads.writer}"))
        record = functools.partial(_record, lines, to.number, box)
        replace(to.inner, when_stored=record).write(box, data, uploads)

    def records(self, arrays: Sequence[Journaled]) -> dict[int, list[Record]]:
        keys = [f"{self.folder}/{name}" for name in objects.keys_under(self.place, self.folder)]
        batches = (keys[first : first + objects.MOST_REQUESTS] for first in range(0, len(keys), objects.MOST_REQUESTS))
        return records_in(content or b"" for batch in batches for content in objects.read(self.place, batch))

    def intact(self, of: Journaled, records: Sequence[Record], uploads: Uploads) -> list[Box]:
        boxes = []

        async def check(store: Any, record: Record) -> None:
            if _checksum(await objects.get(store, of.inner.key_of(record.box))) == record.checksum:
                boxes.append(record.box)

        with uploads:
            for record in records:
                uploads.start(self.place, functools.partial(check, record=record), of.scratch_bytes)
        return boxes


async def _record(lines: _Lines, array: int, box: Box, store: Any, content: bytes | None) -> None:
    await lines.add(store, Record(box, _checksum(content)).line(array))


@dataclass(frozen=True)
class Listing(Journal):
    """No journal but the store's own list of keys, where an object is whole once it is there, and only ours are."""

    place: Place

    def write(self, to: Journaled, box: Box, data: np.ndarray, uploads: Uploads) -> None:
        to.inner.write(box, data, uploads)

    def records(self, arrays: Sequence[Journaled]) -> dict[int, list[Record]]:
        records = {}
        for array in arrays:
            writer = array.inner
            keys = {objects.key_of(writer.folder, key) for key in objects.keys_under(self.place, writer.folder)}
            chunks = blocks(whole(writer.shape), writer.chunks) if keys else ()
            records[array.number] = [Record(box, 0) for box in chunks if writer.key_of(box) in keys]
        return records

    def intact(self, of: Journaled, records: Sequence[Record], uploads: Uploads) -> list[Box]:
        return [record.box for record in records]


def journal_in(place: Place, folder: str | None) -> Journal | None:
    """Only a resumable draft has a `folder` for one."""
    if folder is not None:
        return StoreJournal(True, place, folder)
    return Listing(False, place) if objects.puts_whole(place.store()) else None
