"""The kinds of stage."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sharded.graph import primitives as p
from sharded.kernels.magnitudes import scan_monoid
from sharded.kernels.monoids import Monoid
from sharded.sharding.box import Shape, regular_cuts
from sharded.sharding.index_map import IndexMap
from sharded.sharding.layout import Layout
from sharded.stages.loop import Fused, Loop, Read, Write
from sharded.stages.routes import Rounds
from sharded.stages.stage import Stage


@dataclass(frozen=True, kw_only=True)
class LoopStage(Stage):
    """A stage that goes over the blocks of one loop."""

    loop: Loop

    @property
    def loops(self) -> tuple[Loop, ...]:
        return (self.loop,)


class FoldSink(NamedTuple):
    """Where a reduction goes: to one array of results, or if it is `partial`, to one for each array of its state.

    Those have one layout, with a first axis that numbers the parts.
    """

    targets: tuple[Read, ...]
    monoid: Monoid
    axes: tuple[int, ...]
    partial: bool

    @property
    def target(self) -> Read:
        return self.targets[0]

    @property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        return tuple(zip(self.targets, self.part_dtypes if self.partial else (self.monoid.dtype,)))

    @property
    def part_dtypes(self) -> tuple[np.dtype, ...]:
        """Of the reduction's partial results, wherever they are stored. A lone number gains nothing by rounding."""
        is_scalar = len(self.target.layout.shape) == self.partial
        return self.monoid.state_dtypes if is_scalar else self.monoid.sent_dtypes

    @property
    def part_itemsize(self) -> int:
        return sum(dtype.itemsize for dtype in self.part_dtypes)


class KernelCall(NamedTuple):
    """A kernel that a loop calls for each block, on the next `operands` of the loop's, and where its results go."""

    kernel: Fused | p.Blockwise
    operands: int
    shape: Shape
    """Of the kernel's own index space."""
    map: IndexMap
    """From the loop's indices to those of that space."""
    stores: tuple[tuple[Read | Write, np.dtype], ...] = ()
    folds: tuple[FoldSink, ...] = ()

    def axes_of(self, sink: FoldSink) -> frozenset[int]:
        """The loop's axes that one of its folds reduces."""
        return frozenset(own for axis in sink.axes for own in self.map[axis].axes)

    @property
    def is_copy(self) -> bool:
        program = self.kernel.program if isinstance(self.kernel, Fused) else None
        return program is not None and not program.instructions and not program.folds and len(program.stores) == 1


class Sharing(NamedTuple):
    """How idle devices may take over the blocks of a loop."""

    room: int
    """What a taker keeps of the owner's arrays, beside the scratch."""
    axes: frozenset[int]
    """Those of its main reduction. A *run* is the blocks in a row that differ only along them."""
    segment: int = 1
    """So many blocks of a run add to one table of groups, and are taken together."""
    batch: int = 1
    """So many are best taken together, since their states are large until they are merged."""


@dataclass(frozen=True, kw_only=True)
class ComputeStage(LoopStage):
    """One loop that stores, writes and reduces any number of values."""

    calls: tuple[KernelCall, ...]
    streams: bool = False
    """Whether what it stores will have left the caches before it is read, even if that is little."""
    sharing: Sharing | None = None

    @property
    def uses_files(self) -> bool:
        return any(isinstance(op, p.File | Write) for op in self._ops)

    @cached_property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        stored = [(target, dtype) for call in self.calls for target, dtype in call.stores if isinstance(target, Read)]
        return (*stored, *(each for call in self.calls for fold in call.folds for each in fold.outputs))

    @property
    def _ops(self) -> list[p.Primitive]:
        return super()._ops + [op for call in self.calls for op in (call.kernel, *(each for each, _ in call.stores))]


@dataclass(frozen=True, kw_only=True)
class MergeStage(Stage):
    """One level of a tree of partial results: part `i` of the sink merges `groups[i]` of the sources."""

    sources: tuple[Read, ...]
    sink: FoldSink
    groups: tuple[range, ...]
    batch: tuple[MergeStage, ...] = ()
    """If any: this merge and some that follow, whose parts are so small that one call to each peer brings them all."""

    @property
    def inputs(self) -> tuple[Read, ...]:
        return self.sources

    @cached_property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        return self.sink.outputs


@dataclass(frozen=True, kw_only=True)
class ProducingStage(LoopStage):
    """A stage that makes the results of one primitive."""

    results: tuple[tuple[Read, np.dtype], ...]

    @property
    def target(self) -> Read:
        return self.results[0][0]

    @property
    def dtype(self) -> np.dtype:
        return self.results[0][1]

    @property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        return self.results


@dataclass(frozen=True, kw_only=True)
class ScanStage(ProducingStage):
    """A scan. Where its axis is split, `totals` and `relay` have a part for each device along it.

    For an associative scan, an earlier stage left the state of each part's total in `totals`. Otherwise each part
    leaves its last element in `relay`, and the next one waits for that. A scan of floats has both, and waits only if
    a total may be out of range.
    """

    op: p.Scan
    totals: tuple[Read, ...]
    relay: Read | None
    running: tuple[Read, ...] = ()
    """Where there are many parts: for each, the state of the totals up to it. A device then reads only one."""

    @property
    def carries(self) -> Read | None:
        """An array whose layout numbers the parts of a split axis."""
        return self.totals[0] if self.totals else self.relay

    @property
    def monoid(self) -> Monoid:
        """Of the totals."""
        return scan_monoid(self.op.ufunc, self.dtype)

    @property
    def inputs(self) -> tuple[Read, ...]:
        return super().inputs + self.totals + self.running + ((self.relay,) if self.relay else ())

    @property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        return super().outputs + (((self.relay, self.dtype),) if self.relay else ())


@dataclass(frozen=True, kw_only=True)
class ShuffleStage(ProducingStage):
    """A stage whose data decides where it goes.

    Each device rearranges its blocks in place as `pieces`, and notes where everything is. Each block of a result is
    then made from the ranges that belong in it.
    """

    pieces: tuple[tuple[Read, np.dtype], ...]

    @property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        return self.results + self.pieces


@dataclass(frozen=True, kw_only=True)
class SelectStage(ShuffleStage):
    """Its operands are the array and the mask."""


@dataclass(frozen=True, kw_only=True)
class RunsStage(ShuffleStage):
    """Its pieces are sorted runs: of the keys, and of whatever else it gives."""

    axis: int
    columns: tuple[int | None, ...]
    """What each piece has, numbered as in `Sort.gives`."""
    fan_in: int
    """The most runs that are merged at once."""
    spacing: int
    """Of the samples in a run."""

    def merge_rounds(self, span: range | None = None) -> int:
        """How often the device with this span of the axis, or else the busiest, merges its own runs to have fewer."""
        layout, axis, rounds = self.loop.layout, self.axis, 0
        spans = [range(*ends) for ends in pairwise(layout.cuts[axis])] if span is None else [span]
        runs = max(len(regular_cuts(own, self.loop.block[axis])) - 1 for own in spans)
        while runs * layout.grid[axis] > self.fan_in:
            runs, rounds = -(-runs // self.fan_in), rounds + 1
        return rounds


@dataclass(frozen=True, kw_only=True)
class SortStage(RunsStage):
    """Each block of its loop becomes a run."""

    op: p.Sort
    merged_block: Shape
    """How much of the result one merge makes."""


@dataclass(frozen=True, kw_only=True)
class RankedStage(RunsStage):
    """It goes over its loop twice: for a sample, and for the elements that this shows to be near the ranks."""

    op: p.Ranked
    samples: int
    notes: tuple[Read, Read]
    """Arrays without blocks, by which the devices exchange their samples and then their counts."""

    @property
    def loops(self) -> tuple[Loop, ...]:
        return self.loop, self.loop

    @property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        return super().outputs + tuple((each, np.dtype(bool)) for each in self.notes)


class Route(NamedTuple):
    """How records get to the `block`s of a `layout`, by their indices along its first `rank` axes."""

    layout: Layout
    block: Shape
    rank: int
    pieces: tuple[tuple[Read, np.dtype], ...]
    """The records' columns, as they would lie if evenly spread over the senders."""
    batch: int
    """The most records that are received at once."""
    rounds: Rounds

    @property
    def records(self) -> Read:
        """All columns are stored together, in the slot of the last."""
        return self.pieces[-1][0]

    @property
    def shard_bytes(self) -> int:
        return sum(read.layout.shard_size * dtype.itemsize for read, dtype in self.pieces)


@dataclass(frozen=True, kw_only=True)
class RoutingStage(ProducingStage):
    """A stage that sends records along routes."""

    routes: tuple[Route, ...]

    @property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        return (*self.results, *(each for route in self.routes for each in route.pieces))


@dataclass(frozen=True, kw_only=True)
class ScatterStage(RoutingStage):
    """`loop` runs over the updates and their indices, and then `base` over the array to be changed."""

    op: p.Scatter
    base: Loop

    @property
    def loops(self) -> tuple[Loop, ...]:
        return self.loop, self.base


@dataclass(frozen=True, kw_only=True)
class LookUpStage(ShuffleStage):
    """`loop` runs over the table, whose columns are the pieces, and then `needles` over the needles."""

    op: p.LookUp
    needles: Loop
    room: int
    """The bytes that an index of the table may take."""

    @property
    def loops(self) -> tuple[Loop, ...]:
        return self.loop, self.needles


@dataclass(frozen=True, kw_only=True)
class GatherStage(RoutingStage):
    """`loop` runs over the result and gives the indices. One route leads to the blocks of `table`, and one back."""

    table: Loop
    reach: float
    """A block whose points span no more than this many rows of the table for each of them reads those itself."""
    nearby_batch: int
    """For this many points at a time."""

    @property
    def loops(self) -> tuple[Loop, ...]:
        return self.loop, self.table
