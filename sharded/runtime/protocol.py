"""The messages that a device takes from the driver and from its peers, and what they carry.

`message(FromPeer.read, run, name, box)` makes one. The type checker holds its arguments and its answer to the method's
signature here, and the worker's own method too.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar, TypeVarTuple

import numpy as np

from sharded.sharding.box import Box, Shape
from sharded.storage.draft import Destination, Receipts
from sharded.storage.resuming.journal import Journaled, Record

if TYPE_CHECKING:
    from sharded.stages.limits import Limits
    from sharded.stages.schedule import Schedule

R = TypeVar("R")
Args = TypeVarTuple("Args")

Name = tuple[int, ...]
"""An array's name on the devices: the run that made it, its slot there, and the path to the step of any loop."""
Position = tuple[int, ...]
"""A run, the path to the step of any loop, and a stage. Later ones compare as greater."""
Place = Name | str
"""An array in a device's store, or a checkpoint's file. A relative path is a `HostFolder`'s name and a file in it."""
Parts = list[tuple[tuple, np.ndarray]]
"""Pieces of a box, each with its index in that."""


class Leg(enum.IntEnum):
    """How far notes have come along a tree."""

    OWN = 0
    UP = 1
    """Those of a device and of all below it."""
    DOWN = 2
    """What the roots have made of all."""


class Message(NamedTuple, Generic[R]):
    """A call of a worker's method, whose answer is an `R`."""

    method: str
    args: tuple

    def deliver(self, worker: object) -> R:
        return getattr(worker, self.method)(*self.args)


def message(method: Callable[[Any, *Args], R], *args: *Args) -> Message[R]:
    return Message(method.__name__, args)


@dataclass
class Order:
    """What the driver sends a device for one run."""

    run: int
    number: int
    """Of its schedule."""
    schedule: Schedule | None
    """None if the device has it already."""
    inputs: Sequence[Name]
    arguments: Sequence[np.ndarray]
    drafts: Sequence[Destination] = ()
    fetch: Sequence[tuple[int, Box]] = ()
    """Slots and boxes to send back with the reply."""
    free: Sequence[Place] = ()
    remember: Sequence[int] = ()
    """If a schedule comes: all those that the device is to have after the run."""
    profiled: bool = False


class Copy(NamedTuple):
    """A non-empty shard for a device to get, from itself or from a peer."""

    holder: int
    source: Place
    target: Place
    box: Box
    piece: Shape
    block: Shape
    dtype: np.dtype


class Span(NamedTuple):
    """An interval of a profile, in nanoseconds of the wall clock: the only one that hosts have in common."""

    start: int
    end: int
    what: int | str
    """The number of a stage, or else a name."""
    details: dict[str, Any]


@dataclass
class Reply:
    """A device's answer to the driver: its figures, and any arrays that were asked for."""

    counts: dict[str, int] = field(default_factory=dict)
    """What has happened since the last reply."""
    peak_bytes: int = 0
    held_bytes: int = 0
    fetched: Sequence[np.ndarray] = ()
    spans: Sequence[Span] = ()
    cached_bytes: int = 0
    receipts: Receipts = ()
    intact: Sequence[Box] = ()
    loan: Any = None
    """The indices of a box's parts, and where those lie in the device's memory until its next call."""


class Progress(NamedTuple):
    """How far a device has come in its latest run."""

    run: int
    stage: int
    blocks: int
    """Those that it has finished in that stage."""
    bytes_read: int
    bytes_spilled: int
    memory: int
    """What it has in memory now."""


class Lead(NamedTuple):
    """For a device that looks for blocks to take: how many devices in a row have none, or one that is behind."""

    span: int
    device: int | None = None


class Bid(NamedTuple):
    """An idle device's request for blocks."""

    taker: int
    serial: int
    arithmetic: Hashable
    least: int
    """Fewer blocks would hardly be worth the call."""
    pace: float
    """Its seconds for a block, or 0 if it has done none."""
    is_slow: bool
    """Whether blocks have been taken from it too."""


class Portion(NamedTuple):
    """Blocks that are given away, by their numbers, and the cores that their kernels would have had."""

    blocks: range
    cores: int


class Parcel(NamedTuple):
    """An array that waits in a taker's store."""

    name: Name
    shape: Shape
    dtype: np.dtype


class Handover(NamedTuple):
    """What taken blocks give for a box of a slot: its data, or the merge of `states` states, or that it has no more."""

    slot: int
    box: Box
    states: int
    parcels: tuple[Parcel, ...]


class FromDriver(Protocol):
    """What the driver asks of a device. `abort`, `progress` and `check_spill_dir` are safe during a run."""

    def run(self, order: Order) -> Reply: ...
    def upload(self, name: Name, box: Box, data: np.ndarray, block: Shape, last: bool) -> Reply: ...
    def download(self, name: Name, box: Box) -> Reply: ...
    def lend(self, name: Name, box: Box) -> Reply: ...
    def copy(self, run: int, copies: Sequence[Copy]) -> Reply: ...
    def check_written(self, draft: Journaled, records: Sequence[Record]) -> Reply: ...
    def free(self, names: Sequence[Place]) -> Reply: ...
    def sweep(self, checkpoints: str | None) -> Reply: ...
    def adopt_limits(self, limits: Limits) -> Reply: ...
    def check_spill_dir(self, is_chosen: bool) -> str | None: ...
    def spill_space(self) -> tuple[str, int | None]: ...
    def can_write_in(self, folder: str) -> bool: ...
    def abort(self, run: int) -> None: ...
    def progress(self) -> Progress: ...
    def close(self) -> None: ...


class FromPeer(Protocol):
    """What devices ask of each other, beside the compute thread. A call waits for an array that its run is making."""

    def read(self, run: int, name: Name, box: Box) -> np.ndarray: ...
    def read_packed(self, run: int, boxes: Sequence[tuple[Name, Box]]) -> np.ndarray: ...
    def parts(self, run: int, name: Name, box: Box) -> Parts: ...
    def take(self, run: int, name: Name, axes: Sequence[int], at: Sequence[np.ndarray], rest: Box) -> Parts: ...
    def records(self, run: int, name: Name, lane: Box, bucket: int, rows: range) -> Parts: ...
    def notes(self, run: int, name: Name, leg: Leg) -> Any: ...
    def wait_until_passed(self, position: Position) -> None: ...
    def find_blocks(self, position: Position, span: int, tried: Collection[int]) -> Lead | None: ...
    def take_blocks(self, position: Position, bid: Bid) -> Portion | None: ...
    def block_boxes(self, run: int, name: Name) -> list[Box]: ...
    def handovers(self, position: Position, owner: int, start: int) -> Sequence[Handover]: ...
    def wait_until_collected(self, position: Position) -> None: ...
    def read_checkpoint(self, file: str, offset: int, shape: Shape, dtype: np.dtype) -> np.ndarray: ...


QUICK = frozenset(
    method.__name__ for method in (FromDriver.abort, FromDriver.progress, FromPeer.notes, FromPeer.wait_until_passed)
)
"""Messages that neither copy blocks nor touch a disk. They are answered at once, however many others are under way."""
