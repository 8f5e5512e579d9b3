"""The schedules that the planner remembers. A device remembers no others."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from sharded.graph.primitives import File
from sharded.planner.snapshot import Structure
from sharded.stages.limits import Limits
from sharded.stages.schedule import Schedule

MOST_SCHEDULES = 128
SPARE_BYTES = 64 << 20
"""What all may take, besides the room for a loop that alternates between two as large as any of the latest."""
_RECORD_BYTES = 1024
"""About what an entry or a stage takes."""


class _Cached(NamedTuple):
    structure: Structure
    schedule: Schedule
    nbytes: int


class ScheduleCache:
    """Drops the least recently used first. What its schedules carry never exceeds what `limits.fits`."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._cached: OrderedDict[int, _Cached] = OrderedDict()
        self._by_structure: dict[Structure, Schedule] = {}
        self._nbytes = self.carried_bytes = self.drops = 0
        self.numbers: set[int] = set()

    def __len__(self) -> int:
        return len(self._cached)

    def __iter__(self) -> Iterator[Structure]:
        return iter(self._by_structure)

    def get(self, structure: Structure) -> Schedule | None:
        if (schedule := self._by_structure.get(structure)) is not None:
            self.touch(schedule)
        return schedule

    def touch(self, schedule: Schedule) -> None:
        self._cached.move_to_end(schedule.number)

    def put(self, structure: Structure, schedule: Schedule) -> None:
        if not self._limits.fits(schedule.carried_bytes):
            return
        nbytes = schedule.carried_bytes + _RECORD_BYTES * (len(structure.entries) + len(schedule.stages))
        nbytes += sum(entry.op.stored.metadata_bytes for entry in structure.entries if isinstance(entry.op, File))
        self._cached[schedule.number] = _Cached(structure, schedule, nbytes)
        self._by_structure[structure] = schedule
        self.numbers.add(schedule.number)
        self._nbytes += nbytes
        self.carried_bytes += schedule.carried_bytes
        # A small schedule comes between the large ones of a loop, and must not push them out.
        room = SPARE_BYTES + 2 * max(each.nbytes for each in itertools.islice(reversed(self._cached.values()), 4))
        while len(self) > MOST_SCHEDULES or self._nbytes > room:
            self._drop(next(iter(self._cached.values())))
        while not self._limits.fits(self.carried_bytes):
            self._drop(next(cached for cached in self._cached.values() if cached.schedule.carried_bytes))

    def _drop(self, cached: _Cached) -> None:
        del self._cached[cached.schedule.number], self._by_structure[cached.structure]
        self.drops += 1
        self.numbers.discard(cached.schedule.number)
        self._nbytes -= cached.nbytes
        self.carried_bytes -= cached.schedule.carried_bytes
