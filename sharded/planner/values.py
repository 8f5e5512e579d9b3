"""The planner's view of a node, with what can be told about it from its inputs alone."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from sharded.graph import primitives as p
from sharded.graph.build import broadcast_axes, label_sizes
from sharded.graph.regrouping import axis_groups
from sharded.kernels.magnitudes import scan_monoid
from sharded.kernels.monoids import Monoid
from sharded.kernels.sorting import SortLanes
from sharded.planner.access import Access
from sharded.planner.snapshot import Entry, Structure
from sharded.planner.stages import Argument, Follows, Limits, Read, Write
from sharded.sharding.box import Shape, fit_block
from sharded.sharding.layout import Layout
from sharded.sharding.placement import layout_of

if TYPE_CHECKING:
    from sharded.planner.fusion import Group

HEAVY = (p.Reduce, p.Blockwise, p.Gather)
"""Primitives that are never computed twice."""
OWN_STAGE = (p.Scan, p.Select, p.Scatter, p.Sort)
FREE = (Read, Argument, p.File, p.Iota, p.View, p.Reshape, p.Pin)
FEW_POINTS = 4096
DISK_RUN = 16 << 10
"""Reading less than this from one place on a disk costs about as much as reading all of it."""


class Value:
    barrier: bool
    """Whether it has to be stored before it can be used."""

    def __init__(self, index: int, entry: Entry, inputs: list[Value], limits: Limits, staged: bool) -> None:
        self.index, self.inputs, self.limits = index, inputs, limits
        self.op, _, self.shape, self.dtype, self.placement = entry
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize
        self.follows = _follows(self)
        self.is_view = isinstance(self.op, p.View) or (isinstance(self.op, p.Blockwise) and self.op.is_view)
        self.staged = staged
        """Stored on the planner's own terms, because its user cannot read it well in place."""
        self.on_devices: bool = isinstance(self.op, Read) or any(x.on_devices or x.barrier for x in inputs)
        """Whether it is made from data that lies on particular devices."""
        self.barrier = staged or _is_barrier(self)
        below = [x for x in inputs if not x.barrier]
        own = self.op.kernel.cost if isinstance(self.op, p.Elementwise) else int(not isinstance(self.op, FREE))
        self.cost: int = 0 if isinstance(self.op, HEAVY) else own + _chain_cost(below)
        """Of evaluating an element again, down to the values that are stored or heavy."""
        self.reads_file: bool = isinstance(self.op, p.File) or any(x.reads_file for x in below)
        self.heavy: bool = isinstance(self.op, HEAVY) or any(x.heavy for x in below)
        self.sources = 0 if inputs or isinstance(self.op, Argument) else 1 << index
        """A bit for each source or stored value that evaluating it reads."""
        for x in inputs:
            self.sources |= 1 << x.index if x.barrier else x.sources
        self.grain, self.order = _grain(self), _order(self)
        self.home = _home(self)

        self.uses: dict[tuple[Group, Access], None] = {}
        self.wanted = self.kept = self.partial = False
        self.group: Group | None = None
        """The group that stores it, if one does."""
        self.read = self.op if isinstance(self.op, Read) else None

    @cached_property
    def layout(self) -> Layout:
        return layout_of(self.placement, self.shape)

    @property
    def monoid(self) -> Monoid | None:
        op = self.op
        return op.monoid if isinstance(op, p.Reduce) else op.combine if isinstance(op, p.Blockwise) else None

    @property
    def shard_bytes(self) -> int:
        return self.nbytes // math.prod(self.placement.grid)


def _chain_cost(inputs: list[Value]) -> int:
    """Inputs often share their own inputs, and a sum would count those again at every level."""
    costs = sorted({x: x.cost for x in inputs}.values(), reverse=True)
    return costs[0] + sum(min(cost, 2) for cost in costs[1:3]) if costs else 0


def analyse(structure: Structure, limits: Limits, staged: Collection[int]) -> list[Value]:
    """A value for each entry, in order, and after its input one for the totals that a split scan needs."""
    values: list[Value] = []
    by_entry: list[Value] = []
    for index, entry in enumerate(structure.entries):
        inputs = [by_entry[i] for i in entry.inputs]
        op = entry.op
        if not math.prod(entry.shape):
            entry, inputs = entry._replace(op=op if isinstance(op, Read | Write) else p.Iota()), []
        elif isinstance(op, p.Sort) and _sorts_by_lane(inputs[0], op.axis):
            labels = tuple(range(inputs[0].ndim))
            lanes = p.Blockwise(SortLanes(op.axis, op.indices), (labels,), labels, frozenset([op.axis]), workspace=3)
            entry = entry._replace(op=lanes)
        elif isinstance(op, p.Scan) and op.associative and entry.placement.grid[op.axis] > 1:
            values.append(_scan_totals(index, entry, op, inputs[0]))
            inputs = [*inputs, values[-1]]
        elif isinstance(op, p.Gather):
            _prepare_table(inputs[0], inputs[1].size)
        values.append(Value(index, entry, inputs, limits, index in staged))
        by_entry.append(values[-1])
    return values


def _prepare_table(table: Value, points: int) -> None:
    """A table is evaluated anew around each block's points, which pays only for a few points of a light one."""
    base = table.inputs[0] if isinstance(table.op, p.View) else table
    if not base.barrier and not isinstance(base.op, Read | Argument) and (base.heavy or points > FEW_POINTS):
        (base if base.size <= table.size else table).barrier = True


def _scan_totals(index: int, entry: Entry, op: p.Scan, x: Value) -> Value:
    kept = [axis for axis in range(x.ndim) if axis != op.axis]
    reduce = p.Reduce(scan_monoid(op.ufunc, x.dtype), (op.axis,))
    placement = entry.placement.with_axes([entry.placement.axes[axis] for axis in kept])
    shape = tuple(x.shape[axis] for axis in kept)
    totals = Value(index, Entry(reduce, (), shape, x.dtype, placement), [x], x.limits, staged=False)
    totals.barrier = totals.partial = True
    return totals


def _sorts_by_lane(x: Value, axis: int) -> bool:
    lane_bytes = x.shape[axis] * max(8, x.dtype.itemsize)
    if 6 * lane_bytes > x.limits.scratch:
        return False
    others = [length for other, length in enumerate(x.shape) if other != axis]
    return x.placement.grid[axis] == 1 or max(others, default=1) >= math.prod(x.placement.grid)


def _follows(value: Value) -> tuple[Follows, ...] | None:
    op, inputs = value.op, value.inputs
    if isinstance(op, p.View | p.Assemble | p.Reshape):
        return None
    if isinstance(op, p.Reduce):
        kept = iter(range(value.ndim))
        return (tuple(None if axis in op.axes else next(kept) for axis in range(inputs[0].ndim)),) * len(inputs)
    if isinstance(op, p.Blockwise):
        axes = {label: axis for axis, label in enumerate(op.output) if label not in op.whole}
        return tuple(tuple(map(axes.get, labels)) for labels in op.inputs)
    if isinstance(op, p.Gather):
        rest = iter(range(inputs[1].ndim, value.ndim))
        table = tuple(None if axis in op.axes else next(rest) for axis in range(inputs[0].ndim))
        return (table, *(tuple(range(index.ndim)) for index in inputs[1:]))
    if isinstance(op, OWN_STAGE):
        return None
    return tuple(broadcast_axes(x.shape, value.shape) for x in inputs)


def lane_limit(limits: Limits) -> int:
    """The most bytes that a block may have to take whole for the sake of fusion."""
    return min(limits.block_bytes, limits.scratch // 32)


def _is_barrier(value: Value) -> bool:
    op = value.op
    if isinstance(op, p.Reduce):
        return _reduces_across(value) or not _is_local(value)
    if isinstance(op, p.Blockwise):
        return not value.is_view and ((bool(op.reduced) and _reduces_across(value)) or not _is_local(value))
    if isinstance(op, p.Callback):
        return 4 * value.shard_bytes <= value.limits.scratch
    if isinstance(op, p.Pin):
        return value.on_devices and value.layout != value.inputs[0].layout
    return isinstance(op, (*OWN_STAGE, Write))


def _reduces_across(value: Value) -> bool:
    """Whether it reduces a large input along a slow axis, so that a part of the result needs a bit of every block."""
    assert value.follows is not None
    x, follows = max(zip(value.inputs, value.follows), key=lambda each: each[0].nbytes)
    is_reduced = [follows[axis] is None for axis in x.order if x.shape[axis] > 1]
    return is_reduced != sorted(is_reduced) and x.nbytes > lane_limit(value.limits)


def _is_local(value: Value) -> bool:
    """Whether a small block of a reduction or kernel needs only small boxes, all from one shard."""
    assert value.follows is not None
    parallel = {axis for follows in value.follows for axis in follows if axis is not None}
    lane = value.dtype.itemsize * math.prod(n for axis, n in enumerate(value.shape) if axis not in parallel)
    long_axes = {axis for axis in parallel if value.shape[axis] > 1}
    largest = max(value.inputs, key=lambda x: x.nbytes)
    for x, follows in zip(value.inputs, value.follows):
        entire = [axis for axis, followed in enumerate(follows) if followed is None]
        if any(x.placement.grid[axis] > 1 for axis in entire):
            return False
        reused = x is not largest and not long_axes.issubset(follows)
        lane = max(lane, x.nbytes if reused else x.dtype.itemsize * math.prod(x.shape[axis] for axis in entire))
    return lane <= lane_limit(value.limits)


def label_sizes_of(value: Value) -> dict[p.Label, int]:
    assert isinstance(value.op, p.Blockwise)
    sizes = label_sizes(value.op, [x.shape for x in value.inputs])
    return sizes | dict(zip(value.op.output, value.shape))


def disk_grain(shape: Shape, dtype: np.dtype, limits: Limits, order: tuple[int, ...] | None = None) -> Shape:
    """The smallest box that is worth a read or write of its own, in data stored without chunks."""
    return fit_block(shape, min(DISK_RUN, limits.block_bytes // 256) // max(1, dtype.itemsize), order=order)


def _axis_maps(value: Value) -> list[tuple[Value, Follows]]:
    """The inputs that are evaluated along with a value, and which of its axes each of theirs runs along."""
    op = value.op
    if isinstance(op, p.View):
        maps: list[Follows] = [tuple(axis for axis, _, _ in op.axes)]
    elif isinstance(op, p.Assemble):
        maps = [tuple(range(value.ndim))] * len(value.inputs)
    elif isinstance(op, p.Reshape):
        groups = axis_groups(value.inputs[0].shape, value.shape)
        same = {ins[0]: outs[0] for ins, outs in groups if len(ins) == len(outs) == 1}
        maps = [tuple(map(same.get, range(value.inputs[0].ndim)))]
    else:
        maps = list(value.follows or ())
    return [(x, axes) for x, axes in zip(value.inputs, maps) if not x.barrier]


def _grain(value: Value) -> Shape | None:
    """The box in which its data comes off a disk, if it does."""
    op = value.op
    if isinstance(op, p.File):
        return op.stored.chunks or disk_grain(value.shape, value.dtype, value.limits, op.stored.order)
    if isinstance(op, Read):
        return None if value.limits.fits(value.shard_bytes) else disk_grain(op.block, value.dtype, value.limits)
    maps = [(x.grain, axes) for x, axes in _axis_maps(value) if x.grain]
    if not maps:
        return None
    grain = [1] * value.ndim
    for own, axes in maps:
        for length, axis in zip(own, axes):
            if axis is not None:
                grain[axis] = min(max(grain[axis], length), value.shape[axis])
    return tuple(grain)


def _order(value: Value) -> tuple[int, ...]:
    """Its axes from slowest to fastest, as its largest source has them."""
    if isinstance(value.op, p.File):
        return value.op.stored.order
    if value.ndim > 1 and (maps := _axis_maps(value)):
        x, axes = max(maps, key=lambda each: each[0].size)
        order = tuple(axis for own in x.order if (axis := axes[own]) is not None)
        if len(order) == value.ndim:
            return order
    return tuple(range(value.ndim))


def _home(value: Value) -> Layout | None:
    """Where its data lies, if that is a slice of held shards and so not where its sharding says."""
    op, inputs = value.op, [x for x in value.inputs if x.shape == value.shape and not x.barrier]
    if isinstance(op, p.Elementwise):
        return inputs[0].home if inputs and inputs[0].placement is value.placement else None
    if not isinstance(op, p.View) or not value.on_devices or not value.inputs[0].placement.is_split:
        return None
    x = value.inputs[0]
    source = (None if x.barrier else x.home) or x.layout
    axes: list[int | None] = [None] * value.ndim
    cuts = [(0, length) for length in value.shape]
    for own, (axis, start, step) in enumerate(op.axes):
        if source.grid[own] > 1:
            if axis is None or step < 0:
                return None
            axes[axis] = own
            points = (min(max(0, -((start - cut) // step)), value.shape[axis]) for cut in source.cuts[own])
            cuts[axis] = tuple(points)  # type: ignore[assignment]
    return source.select_axes(axes, value.shape).with_cuts(cuts)
