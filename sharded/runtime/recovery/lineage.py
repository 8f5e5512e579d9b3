"""How each array can be made again. A lineage holds no blocks, so it outlives its array while others need it."""

from __future__ import annotations

import math
import pickle
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import cloudpickle
import numpy as np

from sharded.runtime.driver.dispatcher import RIDES_ON_REPLY, Dispatcher, Held
from sharded.runtime.memory.spill import SpillFile, SpillFolder
from sharded.sharding.box import Box, Shape, blocks, fit_block, part_of, whole
from sharded.stages.schedule import Schedule
from sharded.storage.stored import StoredArray

RETAINED_IN_MEMORY = 32 << 20
"""Beyond this much in all, retained arrays go to disk."""
RECORD_BYTES = 1024
"""About what a record takes of the driver's memory, without its data."""


class Ledger:
    """What the lineages take of the driver's memory, and where they spill."""

    def __init__(self, spill_dir: str | None, piece_bytes: int) -> None:
        self.record_bytes = self.retained_bytes = 0
        self.copied_bytes = 0
        """Of all the copies above the size of a record, in memory or on disk."""
        self.copies: weakref.WeakKeyDictionary[Retained, weakref.ref] = weakref.WeakKeyDictionary()
        """Those of uploads and schedules, each with its original."""
        self.folder, self.piece_bytes = SpillFolder(spill_dir), piece_bytes
        self.closed = False

    def retain(self, value: np.ndarray, original: Held | Schedule) -> Retained:
        copy = Retained(self, value.shape, value.dtype, lambda box: part_of(value, box))
        if copy.nbytes > RIDES_ON_REPLY:
            self.copies[copy] = weakref.ref(original)
        return copy

    def retain_schedule(self, schedule: Schedule) -> Retained:
        return self.retain(np.frombuffer(cloudpickle.dumps(schedule), np.uint8), schedule)

    def orphaned_bytes(self) -> int:
        """Of the copies that only a replay still needs."""
        return sum(copy.nbytes for copy, original in self.copies.items() if original() is None)

    def close(self) -> None:
        self.closed = True
        self.folder.remove()
        self.folder.sweep_abandoned()  # of devices that were too busy to clear up


class Lineage:
    """How to make one array again: from a run, which has the lineages of its inputs, or from a copy."""

    __slots__ = ("block", "depth", "dtype", "entry", "held", "layout", "seconds", "source")

    def __init__(self, held: Held, dtype: np.dtype, source: Source, seconds: float, depth: int, entry: int = 0) -> None:
        self.held = weakref.ref(held)
        self.layout, self.block, self.dtype = held.layout, held.block, dtype
        self.source, self.entry = source, entry
        self.seconds, self.depth = seconds, depth
        """The time and the number of runs along the longest way from a copy."""

    def cut(self, copy: Retained | Checkpoint) -> None:
        """Starts from a copy from now on, and so do all the lineages that use this one."""
        self.source, self.seconds, self.depth = copy, 0.0, 0


@dataclass(eq=False, slots=True)
class RunRecord:
    """What it takes to repeat a run, which gives the same bits whenever it gets the same bindings."""

    ledger: Ledger
    nbytes: int
    number: int
    schedule: Schedule | Retained
    """Pickled, if it carries data."""
    inputs: Sequence[Lineage]
    arguments: Sequence[np.ndarray]
    drafts: int
    files: Sequence[StoredArray] = ()
    outputs: list[weakref.ref[Held]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.ledger.record_bytes += self.nbytes

    def __del__(self) -> None:
        self.ledger.record_bytes -= self.nbytes

    def unpacked_schedule(self) -> Schedule:
        return pickle.loads(self.schedule.value().data) if isinstance(self.schedule, Retained) else self.schedule


def runs_behind(arrays: Sequence[Held]) -> set[RunRecord]:
    runs, stack = set(), [held.lineage for held in arrays]
    while stack:
        if isinstance(run := stack.pop().source, RunRecord) and run not in runs:
            runs.add(run)
            stack += run.inputs
    return runs


def first_readers(arrays: Sequence[Held], is_wanted: Callable[[StoredArray], bool]) -> list[Held]:
    """The arrays whose replay would read such a file, but for those that would do so only through another of them."""
    live, readers = {held.lineage for held in arrays}, set()
    for run in sorted(runs_behind(arrays), key=attrgetter("number")):
        if any(map(is_wanted, run.files)) or any(each not in live and each.source in readers for each in run.inputs):
            readers.add(run)
    return [held for held in arrays if held.lineage.source in readers]


class Retained:
    """The driver's copy of an array. `read` is asked for its boxes in row-major order."""

    _file: SpillFile | None = None
    _record_bytes = _retained_bytes = _copied_bytes = 0

    def __init__(self, ledger: Ledger, shape: Shape, dtype: np.dtype, read: Callable[[Box], np.ndarray]) -> None:
        self._ledger, self._shape, self._dtype = ledger, shape, dtype
        self.nbytes = nbytes = math.prod(shape) * dtype.itemsize
        if nbytes <= RIDES_ON_REPLY:
            self._value = np.array(read(whole(shape))) if nbytes else np.empty(shape, dtype)
            self._record_bytes = RECORD_BYTES + nbytes
        elif nbytes <= min(ledger.piece_bytes, RETAINED_IN_MEMORY - ledger.retained_bytes):
            self._value, self._retained_bytes = np.array(read(whole(shape))), nbytes
        else:
            self._file = ledger.folder.new_file()
            for box in blocks(whole(shape), fit_block(shape, ledger.piece_bytes // dtype.itemsize)):
                self._file.append(np.ascontiguousarray(read(box)))
        self._copied_bytes = 0 if self._record_bytes else nbytes
        ledger.copied_bytes += self._copied_bytes
        ledger.record_bytes += self._record_bytes
        ledger.retained_bytes += self._retained_bytes

    def value(self) -> np.ndarray:
        return self._value if self._file is None else self._file.mapped(0, self._shape, self._dtype, self.nbytes)

    def __del__(self) -> None:
        self._ledger.copied_bytes -= self._copied_bytes
        self._ledger.record_bytes -= self._record_bytes
        self._ledger.retained_bytes -= self._retained_bytes
        if self._file is not None and not self._ledger.closed:
            self._ledger.folder.delete_without_waiting(self._file.path)


@dataclass
class ShardCopies:
    """The copies of one shard."""

    owners: Sequence[int]
    files: dict[str, str] = field(default_factory=dict)
    """The whole ones, by host."""
    begun: list[tuple[str, str]] = field(default_factory=list)
    """The host and the file of each that may have been begun."""


class Checkpoint:
    """The files that hold a copy of one array. They are deleted when this dies."""

    def __init__(self, dispatcher: Dispatcher, lineage: Lineage, devices_on: Mapping[str, Sequence[int]]) -> None:
        self._dispatcher, self._devices_on = dispatcher, devices_on
        self.layout, self.block, self.dtype = lineage.layout, lineage.block, lineage.dtype
        self.parts = [ShardCopies(owners) for owners in self.layout.filled_owners]

    def __del__(self) -> None:
        for part in getattr(self, "parts", ()):
            for host, file in part.begun:
                if devices := self._devices_on.get(host):
                    self._dispatcher.discard([file], [one_of(devices, part.owners[0])])


def one_of(devices: Sequence[int], near: int) -> int:
    """That device itself if possible. Otherwise the work is spread."""
    return near if near in devices else devices[near % len(devices)]


Source = RunRecord | Retained | Checkpoint | str
"""A string says why there is none."""
