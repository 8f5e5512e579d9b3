"""The record of the boxes that a save has written: a line for each, in files that each have one writer.

Nothing is synced. A line has a checksum of its own, and one of the stored bytes, so whatever is torn or lost shows.
"""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sharded.sharding.box import Box, Shape, blocks, index_within, shape_of
from sharded.storage.remote.uploads import Uploads
from sharded.storage.resuming.finished import Finished

ABSENT = -1
"""The checksum of a chunk that is not stored, since it has only the fill value."""
CHECKED_BYTES = 256 << 10
"""How much is read at a time for a checksum."""


def checksum_of(parts: Iterable[Any]) -> int:
    """CRC-32C, which processors compute several times as fast as zlib's."""
    from numcodecs import CRC32C

    value = 0
    for part in parts:
        value = CRC32C.checksum(np.frombuffer(part, np.uint8), value)
    return value


class Record(NamedTuple):
    """A box that was written."""

    box: Box
    checksum: int

    def line(self, array: int) -> bytes:
        numbers = [array, self.checksum, *(end for span in self.box for end in (span.start, span.stop))]
        text = " ".join(map(str, numbers)).encode()
        return b"%s %08x\n" % (text, zlib.crc32(text))


def records_in(contents: Iterable[bytes]) -> dict[int, list[Record]]:
    """By the number of their array. Damaged lines are left out."""
    records = defaultdict(list)
    for content in contents:
        for line in content.splitlines():
            text, _, check = line.rpartition(b" ")
            if text and check == b"%08x" % zlib.crc32(text):
                array, checksum, *ends = map(int, text.split())
                records[array].append(Record(tuple(map(range, ends[::2], ends[1::2])), checksum))
    return records


@dataclass(frozen=True)
class Journal(ABC):
    """Where the arrays of one draft have their records. It holds no handle."""

    is_resumable: bool
    """If not, it serves only this program, after the loss of a device, and must cost next to nothing."""

    @abstractmethod
    def write(self, to: Journaled, box: Box, data: np.ndarray, uploads: Uploads) -> None:
        """Writes a box, and records it once it is stored."""

    @abstractmethod
    def records(self, arrays: Sequence[Journaled]) -> dict[int, list[Record]]:
        """By the number of their array."""

    @abstractmethod
    def intact(self, of: Journaled, records: Sequence[Record], uploads: Uploads) -> list[Box]:
        """The boxes that are still stored as their records say."""


@dataclass(frozen=True)
class Journaled:
    """A `Destination` that records what it writes, and leaves alone what is finished."""

    inner: Any
    """The destination, of the kind that goes with the journal."""
    journal: Journal
    number: int
    """Among the arrays of the call."""
    finished: Finished | None = None
    rewrites: bool = False
    """Whether a finished chunk that is computed again, for the sake of another array, replaces the first."""

    @property
    def chunks(self) -> Shape | None:
        return self.inner.chunks

    @property
    def scratch_bytes(self) -> int:
        return self.inner.scratch_bytes

    @property
    def upload_bytes(self) -> int:
        return self.inner.upload_bytes

    @property
    def is_whole(self) -> bool:
        return not all(self.inner.shape) or (self.finished is not None and self.finished.is_whole)

    def write(self, box: Box, data: np.ndarray, uploads: Uploads) -> None:
        data = np.broadcast_to(data, shape_of(box))
        for part in blocks(box, self.chunks) if self.chunks and self.journal.is_resumable else [box]:
            if self.rewrites or self.finished is None or not self.finished.covers(part):
                self.journal.write(self, part, data if part == box else data[index_within(part, box)], uploads)


Check = Callable[[Sequence[tuple[Journaled, list[Record]]]], Iterable[tuple[int, Sequence[Box]]]]
"""Finds the intact boxes among records, and gives some at a time with the number of their array."""


def with_finished(arrays: Sequence[Journaled], check: Check) -> list[Journaled]:
    """The same destinations, knowing what is stored now."""
    by_journal = defaultdict(list)
    for array in arrays:
        by_journal[array.journal].append(array)
    boxes: dict[int, list[Box]] = {array.number: [] for array in arrays}
    unchecked = []
    for journal, own in by_journal.items():
        records = journal.records(own)
        for array in own:
            known, fresh = array.finished, []
            for record in dict.fromkeys(records.get(array.number, ())):
                if known and known.covers(record.box) and not array.rewrites:
                    boxes[array.number].append(record.box)
                else:
                    fresh.append(record)
            unchecked.append((replace(array, finished=None), fresh))
    for number, intact in check(unchecked):
        boxes[number] += intact
    return [
        replace(array, finished=Finished.of(array.inner.shape, found) if (found := boxes[array.number]) else None)
        for array in arrays
    ]
