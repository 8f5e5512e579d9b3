"""The journal of a draft in a file system."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sharded.sharding.box import Box
from sharded.storage.remote.uploads import Uploads
from sharded.storage.resuming.journal import Journal, Journaled, Record, records_in

PREFIX = "journal-"


@dataclass(frozen=True)
class FolderJournal(Journal):
    """A file for each device and run, since appends from several hosts would clash on NFS. It is for a `Draft`."""

    folder: str

    @property
    def files(self) -> list[Path]:
        return list(Path(self.folder).glob(PREFIX + "*"))

    def write(self, to: Journaled, box: Box, data: np.ndarray, uploads: Uploads) -> None:
        to.inner.write(box, data, uploads)
        with suppress(OSError):  # without its line, the box is only written again
            line = Record(box, to.inner.checksum(box, self.is_resumable)).line(to.number)
            fd = os.open(f"{self.folder}/{PREFIX}{uploads.writer}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            try:
                os.write(fd, line)
            finally:
                os.close(fd)  # which is when NFS sends it

    def records(self, arrays: Sequence[Journaled]) -> dict[int, list[Record]]:
        return records_in(map(Path.read_bytes, self.files))

    def intact(self, of: Journaled, records: Sequence[Record], uploads: Uploads) -> list[Box]:
        boxes = []
        for box, checksum in records:
            with suppress(OSError, EOFError):
                if of.inner.checksum(box, self.is_resumable) == checksum:
                    boxes.append(box)
        return boxes
