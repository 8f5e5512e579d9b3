"""What the planner hands to the devices. Arrays are named by slots, which each run binds anew."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from sharded.graph import primitives as p
from sharded.kernels.contraction import Contraction
from sharded.kernels.magnitudes import scan_monoid
from sharded.kernels.monoids import Monoid
from sharded.kernels.program import Program
from sharded.sharding.box import Box, Shape, regular_cuts, split
from sharded.sharding.index_map import IndexMap
from sharded.sharding.layout import Layout, united
from sharded.stages.needs import Step
from sharded.stages.routes import Rounds
from sharded.stages.tuning import Tuning

T = TypeVar("T")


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


@dataclass(frozen=True)
class Write(p.Primitive):
    """Sends its input to the run's draft of this number, in whole `chunks` if those are given."""

    number: int
    chunks: Shape | None
    scratch: int
    upload_bytes: int = 0
    """The most that it could use for requests in flight."""


class Seam(NamedTuple):
    """Index `i` along `axis` reads index `start + i` of an input that is cut at `cuts` and every `period`."""

    axis: int
    start: int
    period: int
    cuts: tuple[int, ...]


def seam_cuts(span: range, seams: Iterable[Seam], axis: int) -> set[int]:
    cuts = {span.start, span.stop}
    for own, start, period, fixed in seams:
        if own == axis:
            first, last = span.start + start, span.stop + start
            points = (*regular_cuts(range(first, last), period), *(cut for cut in fixed if first < cut < last))
            cuts.update(point - start for point in points)
    return cuts


@dataclass(frozen=True)
class Loop:
    """A loop over each device's blocks of an index space, which evaluates the operands for each."""

    layout: Layout
    block: Shape
    order: tuple[int, ...]
    steps: tuple[Step, ...]
    operands: tuple[tuple[int, IndexMap], ...]
    seams: tuple[Seam, ...] = ()
    chunk_cache: int = 0
    looks_ahead: bool = False
    """Whether each subblock's boxes on other devices are fetched while the one before it is computed."""
    fixed: frozenset[tuple[int, IndexMap]] = frozenset()
    """The reads, by step and map, that give the same box for all subblocks. That is fetched once and kept."""
    window_bytes: int = 0
    """The room for the pieces of files that threads fetch ahead."""
    upload_bytes: int = 0
    """The room for writes in flight."""

    def fixed_boxes(self, device: int) -> set[tuple[int, Box]]:
        shard = self.layout.boxes[device]
        return {(index, own.of_box(shard, self.steps[index].shape)) for index, own in self.fixed if all(shard)}

    @cached_property
    def reads(self) -> dict[int, Read]:
        """The stored arrays that it reads, by their step's number."""
        return {index: step.op for index, step in enumerate(self.steps) if isinstance(step.op, Read)}

    @cached_property
    def dynamic(self) -> list[int]:
        """The steps whose starts only a run knows."""
        return [index for index, step in enumerate(self.steps) if isinstance(step.op, p.Dynamic)]

    def varies_fastest(self, axes: frozenset[int]) -> bool:
        return axes == set(self.order[len(self.order) - len(axes) :])

    def subblocks(self, block: Box) -> list[Box]:
        """The parts of a block between seams, which are evaluated one by one."""
        cuts = [seam_cuts(span, self.seams, axis) for axis, span in enumerate(block)] if self.seams else ()
        if all(len(points) == 2 for points in cuts):
            return [block]
        return [part for _, part in split(block, list(map(sorted, cuts)))]


def count_blocks(loop: Loop | Read) -> int:
    """On the device that has the most."""
    return math.prod(-(-length // own) for length, own in zip(loop.layout.largest_shard, loop.block))


class Duration(enum.Enum):
    """How long a stage takes, as far as can be told from its blocks."""

    BRIEF = enum.auto()
    """Its kernels are so short that threads gain nothing by running them side by side."""
    SHORT = enum.auto()
    """It has one block."""
    LONG = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One part of a schedule. Each device finishes its share before it starts on the next."""

    scratch: int = 0
    """A bound on the bytes that a device needs for it, besides stored blocks."""
    origin: int = 0
    idle: frozenset[int] = frozenset()
    """The devices of its mesh that have no work in it, and whose cores its kernels may use."""
    loose: frozenset[int] = frozenset()
    """The slots among its inputs and outputs whose one block the run holds itself, outside the store."""
    lengths: tuple[tuple[int, int], ...] = ()
    """The lengths in its shapes that are only bounds, each with the argument that has a run's own."""
    model: Stage | None = field(default=None, compare=False, repr=False)
    """An earlier stage that does the same work and makes the same transfers, on other slots and for other lines."""

    @property
    def loops(self) -> tuple[Loop, ...]:
        return ()

    @property
    def outputs(self) -> tuple[tuple[Read, np.dtype], ...]:
        return ()

    @property
    def inputs(self) -> tuple[Read, ...]:
        return tuple(read for loop in self.loops for read in loop.reads.values())

    @cached_property
    def is_dynamic(self) -> bool:
        """Whether a device must bind its starts or its lengths before it can run it."""
        return bool(self.lengths) or any(loop.dynamic for loop in self.loops)

    @cached_property
    def devices(self) -> frozenset[int]:
        if self.model:
            return self.model.devices
        layouts = [loop.layout for loop in self.loops] + [read.layout for read, _ in self.outputs]
        return united({layout.device_set for layout in layouts})

    @cached_property
    def members(self) -> tuple[int, ...]:
        """Its devices in order."""
        return self.model.members if self.model else tuple(sorted(self.devices))

    def duration(self, tuning: Tuning) -> Duration:
        if self._takes_long:
            return Duration.LONG
        return Duration.BRIEF if self.scratch <= tuning.brief_bytes else self._duration_of_blocks

    @cached_property
    def _takes_long(self) -> bool:
        return any(map(_may_take_long, self._ops))

    @property
    def calls_users_code(self) -> bool:
        return any(map(p.calls_users_code, self._ops))

    @cached_property
    def _duration_of_blocks(self) -> Duration:
        arrays: tuple[Loop | Read, ...] = (*self.loops, *(read for read, _ in self.outputs))
        return Duration.SHORT if all(count_blocks(each) == 1 for each in arrays) else Duration.LONG

    @property
    def _ops(self) -> list[p.Primitive]:
        return [step.op for loop in self.loops for step in loop.steps]


def once_for_each_model(function: Callable[[Stage], T]) -> Callable[[Stage], T]:
    """The same function of a stage, for one that ignores slots and lines. The repeats of a model share its answer."""
    answers: dict[int, tuple[Stage, T]] = {}  # with the stage, so that no other gets its id

    def answer(stage: Stage) -> T:
        if id(model := stage.model or stage) not in answers:
            answers[id(model)] = model, function(model)
        return answers[id(model)][1]

    return answer


def _may_take_long(op: p.Primitive) -> bool:
    """However small its blocks are."""
    if isinstance(op, p.Blockwise):
        return not (op.is_view or op.cost is not None or isinstance(op.kernel, Contraction))
    return isinstance(op, p.File | p.Callback | Write)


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


class Halo(NamedTuple):
    """All that peers read of an array: the indices within these `depths` of the cuts between its shards."""

    slot: int
    layout: Layout
    depths: Shape

    @property
    def share(self) -> float:
        """A bound, as a part of the largest shard."""
        return sum(2 * depth / length for depth, length in zip(self.depths, self.layout.largest_shard) if depth)

    def slabs(self, device: int) -> list[Box]:
        shard, slabs = self.layout.boxes[device], []
        for axis, (span, depth, length) in enumerate(zip(shard, self.depths, self.layout.shape)):
            for slab, is_cut in (span[:depth], span.start), (span[max(0, len(span) - depth) :], span.stop < length):
                slabs += [(*shard[:axis], slab, *shard[axis + 1 :])] if is_cut else []
        return list(dict.fromkeys(filter(all, slabs)))


class Release(NamedTuple):
    """Slots to free after a stage. If peers may still be reading them, first wait for those `readers`."""

    slots: tuple[int, ...] = ()
    readers: tuple[int, ...] = ()
    halos: tuple[Halo, ...] = ()
    """Arrays that are freed now but for these, which go with a later release."""

    @property
    def freed(self) -> tuple[int, ...]:
        """The slots that take little or no memory after it. Some may have done so before."""
        return (*self.slots, *(halo.slot for halo in self.halos))


@dataclass(frozen=True, eq=False)
class Schedule:
    """The stages of a run, in order. It is the same for every device, and for every run of one structure."""

    number: int
    """Names it to the devices that already have it."""
    stages: tuple[Stage, ...]
    releases: tuple[Release, ...]
    constants: tuple[np.ndarray, ...]
    """Arguments that the planner has added, which come after those of the run."""
    devices: tuple[int, ...]
    kept: dict[int, Read]
    """Where the run leaves the entries that it keeps."""
    leftovers: tuple[int, ...]
    """Slots that peers may read until the run ends, which the driver must then free."""
    carried_bytes: int = 0
    """The data in its functions and constants, which each device has for as long as it remembers the schedule."""
    least_spill: dict[int, int] = field(default_factory=dict)
    """The bytes that each device is sure to have on disk at one time, if any."""
    shares: dict[int, float] = field(default_factory=dict)
    """For the entries that it makes only a part of: that part's share of their cost."""
    lengths: tuple[tuple[int, int], ...] = ()
    """Those of all its stages."""
