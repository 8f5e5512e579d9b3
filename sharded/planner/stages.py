"""What the planner hands to the devices. Arrays are named by slots, which each run binds anew."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from sharded.graph import primitives as p
from sharded.kernels.magnitudes import scan_monoid
from sharded.kernels.monoids import Monoid
from sharded.kernels.program import Program
from sharded.sharding.box import Shape
from sharded.sharding.layout import Layout

Follows = tuple[int | None, ...]
"""For each axis of an input, the axis of its user that it follows; None if it is always needed whole."""
_Followed = TypeVar("_Followed")


def composed(follows: Follows, onward: Sequence[_Followed | None]) -> tuple[_Followed | None, ...]:
    """What an input follows in the user of its user."""
    return tuple(None if axis is None else onward[axis] for axis in follows)


@dataclass(frozen=True)
class Limits:
    memory: int
    block_bytes: int
    nodes: tuple[str, ...] = field(hash=False)
    """The node of each device."""
    compile_above: int = 1 << 21
    """The operations per device above which a fused loop is worth compiling."""

    @property
    def scratch(self) -> int:
        """The most that one stage may use."""
        return self.memory * 3 // 4

    @cached_property
    def spans_nodes(self) -> bool:
        return len(set(self.nodes)) > 1

    @property
    def transfer_bytes(self) -> int:
        """The most that one message carries."""
        return max(self.block_bytes, min(self.memory // 32, 16 << 20))

    def room(self, scratch: int) -> int:
        """What stored blocks may take during a stage. An eighth stays free for serving peers and for slack."""
        return self.memory * 7 // 8 - scratch

    def elements(self, itemsize: int) -> int:
        """The elements in a block. Narrow types share the grid of 8-byte ones, so that their blocks line up."""
        return max(1, self.block_bytes // max(8, itemsize))

    def fits(self, nbytes: int) -> bool:
        """Whether this much can be expected to stay in a device's memory beside other data."""
        return nbytes <= self.memory // 4


@dataclass(frozen=True)
class Read(p.Primitive):
    """An array that the devices hold, cut into blocks at the multiples of `block`."""

    slot: int
    layout: Layout
    block: Shape


@dataclass(frozen=True)
class Argument(p.Primitive):
    """A small array that comes with the run."""

    number: int


@dataclass(frozen=True)
class Fused(p.Primitive):
    """A program over blocks of an array of shape `space`."""

    program: Program
    space: Shape
    large: bool

    @property
    def is_copy(self) -> bool:
        return not self.program.instructions and not self.program.folds and len(self.program.stores) == 1


@dataclass(frozen=True)
class Write(p.Primitive):
    """Sends its input to the run's draft of this number, in whole `chunks` if those are given."""

    number: int
    chunks: Shape | None
    scratch: int


class Step(NamedTuple):
    """A value that a device evaluates box by box."""

    op: p.Primitive
    inputs: tuple[int, ...]
    follows: tuple[Follows, ...] | None
    shape: Shape
    dtype: np.dtype
    origin: int
    """The entry of the snapshot that it comes from, to name the user's line in an error."""
    accesses: int = 1
    """How many different boxes of it one block may need."""


class Seam(NamedTuple):
    """Index `i` along `axis` reads index `start + i` of an input that is cut at `cuts` and every `period`."""

    axis: int
    start: int
    period: int
    cuts: tuple[int, ...]


@dataclass(frozen=True)
class Sweep:
    """A loop over each device's blocks of an index space, which evaluates the operands for each."""

    layout: Layout
    block: Shape
    order: tuple[int, ...]
    steps: tuple[Step, ...]
    operands: tuple[tuple[int, Follows], ...]
    seams: tuple[Seam, ...] = ()
    chunk_cache: int = 0
    looks_ahead: bool = False
    """Whether each cell's boxes on other devices are fetched while the one before it is computed."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    scratch: int = 0
    """A bound on the bytes that a device needs for it, besides stored blocks."""
    origin: int = 0

    @property
    def sweeps(self) -> tuple[Sweep, ...]:
        return ()

    @property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        return ()

    @property
    def inputs(self) -> tuple[Read, ...]:
        return tuple(step.op for sweep in self.sweeps for step in sweep.steps if isinstance(step.op, Read))

    @cached_property
    def devices(self) -> set[int]:
        layouts = [sweep.layout for sweep in self.sweeps] + [read.layout for read, _ in self.outputs]
        return {device for layout in layouts for device in layout.devices}


@dataclass(frozen=True, kw_only=True)
class SweepStage(Stage):
    sweep: Sweep

    @property
    def sweeps(self) -> tuple[Sweep, ...]:
        return (self.sweep,)


def state_dtype(monoid: Monoid) -> np.dtype:
    """The type of an array of partial results."""
    dtypes = monoid.state_dtypes
    return dtypes[0] if len(dtypes) == 1 else np.dtype([("", dtype) for dtype in dtypes], align=True)


class FoldSink(NamedTuple):
    """Where a reduction goes. A `partial` one keeps its state, under a first axis that numbers the parts."""

    target: Read
    monoid: Monoid
    axes: tuple[int, ...]
    partial: bool


class Guest(NamedTuple):
    """A reduction over another index space, which shares a sweep's rows and takes its own other axes whole."""

    kernel: Fused | p.Blockwise
    operands: int
    """How many of the sweep's are its own."""
    shape: Shape
    follows: Follows


@dataclass(frozen=True, kw_only=True)
class Compute(SweepStage):
    """One pass that stores, writes and reduces any number of values. Guests' operands and folds come last."""

    kernel: Fused | p.Blockwise
    stores: tuple[tuple[Read | Write, np.dtype], ...] = ()
    folds: tuple[FoldSink, ...] = ()
    guests: tuple[Guest, ...] = ()

    @property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        stored = [(target, dtype) for target, dtype in self.stores if isinstance(target, Read)]
        folded = [(f.target, state_dtype(f.monoid) if f.partial else f.monoid.dtype) for f in self.folds]
        return (*stored, *folded)


@dataclass(frozen=True, kw_only=True)
class Merge(Stage):
    """One level of a tree of partial results: part `i` of the sink merges `groups[i]` of the source."""

    source: Read
    sink: FoldSink
    groups: tuple[range, ...]
    batch: tuple[Merge, ...] = ()
    """If any: this merge and some that follow, whose parts are so small that one call to each peer brings them all."""

    @property
    def inputs(self) -> tuple[Read, ...]:
        return (self.source,)

    @property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        monoid = self.sink.monoid
        return ((self.sink.target, state_dtype(monoid) if self.sink.partial else monoid.dtype),)


@dataclass(frozen=True, kw_only=True)
class ProducingStage(SweepStage):
    """A stage that makes the one array of its primitive."""

    target: Read
    dtype: np.dtype

    @property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        return ((self.target, self.dtype),)


@dataclass(frozen=True, kw_only=True)
class ScanStage(ProducingStage):
    """Where the axis is split, `carries` has a part for each device along it.

    For an associative scan, an earlier stage left each part's total there. Otherwise it is the `relay`,
    where each part leaves its last element, which the next one waits for. A scan of floats has both, and waits
    only if a total may be out of range.
    """

    op: p.Scan
    carries: Read | None
    relay: Read | None

    @property
    def carry_dtype(self) -> np.dtype:
        return state_dtype(scan_monoid(self.op.ufunc, self.dtype)) if self.op.associative else self.dtype

    @property
    def inputs(self) -> tuple[Read, ...]:
        return super().inputs + tuple(dict.fromkeys(read for read in (self.carries, self.relay) if read))

    @property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        return super().outputs + (((self.relay, self.dtype),) if self.relay else ())


@dataclass(frozen=True, kw_only=True)
class ShuffleStage(ProducingStage):
    """A stage whose data decides where it goes.

    Each device rearranges its blocks in place as `pieces`, with `positions` beside them if need be, and notes
    where everything is. Each block of the target is then made from the ranges that belong in it.
    """

    pieces: Read
    positions: Read | None = None

    @property
    def exchanged(self) -> tuple[tuple[Read, np.dtype], ...]:
        pieces = (self.pieces, self.sweep.steps[self.sweep.operands[0][0]].dtype)
        return (pieces, (self.positions, np.dtype(np.intp))) if self.positions else (pieces,)

    @property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        return super().outputs + self.exchanged


@dataclass(frozen=True, kw_only=True)
class SelectStage(ShuffleStage):
    """Its operands are the array and the mask."""


@dataclass(frozen=True, kw_only=True)
class SortStage(ShuffleStage):
    op: p.Sort
    fan_in: int
    """The most runs that are merged at once."""
    spacing: int
    """Of the samples in a run."""


@dataclass(frozen=True, kw_only=True)
class ScatterStage(ShuffleStage):
    """`sweep` runs over the updates and their indices, and then `base` over the array to be changed."""

    op: p.Scatter
    base: Sweep

    @property
    def sweeps(self) -> tuple[Sweep, ...]:
        return self.sweep, self.base


class Release(NamedTuple):
    """Slots to free after a stage. If peers may still be reading them, first wait for those `readers`."""

    slots: tuple[int, ...] = ()
    readers: tuple[int, ...] = ()


@dataclass(frozen=True)
class Schedule:
    stages: tuple[Stage, ...]
    releases: tuple[Release, ...]
