"""Statistics and scans of the groups that labels make, each by the cheapest of its algorithms."""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.graph.results import ResultType
from sharded.graph.sharding_rules import place_result
from sharded.kernels.groups.blocks import Encode, GroupKernel, GroupScan, Statistic
from sharded.kernels.groups.monoids import GroupMonoid, Total
from sharded.kernels.magnitudes import is_float_product
from sharded.kernels.monoids import without_axes
from sharded.kernels.ordering.lookups import Side
from sharded.ops.base.array_steps import from_front, to_front
from sharded.ops.base.composite import Operation
from sharded.ops.base.operands import as_node
from sharded.ops.ordering import costs, group_definitions
from sharded.sharding.box import Shape
from sharded.sharding.placement import split_axes
from sharded.sharding.reshape import axis_groups
from sharded.stages.cost import Work
from sharded.stages.limits import Limits
from sharded.stages.needs import longest_stretch


def reduce_groups(
    statistic: Statistic, axes: tuple[int, ...], size: int, codes: Array | np.ndarray, x: Array, *positions: Array
) -> Array:
    """A statistic of each of `size` groups, over ascending `axes`. The groups come first, and then the other axes.

    `codes` has the group of each element, or -1. It and the `positions` have the axes of `x`, or 1 in their place.
    """
    kernel, inputs = GroupKernel(statistic, axes, x.itemsize), [as_node(own) for own in (codes, x, *positions)]
    op = _signature(kernel, inputs, "group", *["q"] * len(kernel.last_axes))
    shape = (size, *without_axes(x.shape, axes), *kernel.last_axes)
    operand = (inputs[1].placement, x.nbytes, op.inputs[1])
    placement = place_result((operand,), op.output, shape, statistic.dtype.itemsize)
    if inputs[1].placement.is_split and not placement.is_split:  # however small it is, so that the work stays divided
        placement = placement.with_axes(split_axes(placement.mesh, shape, range(len(shape) - len(kernel.last_axes))))
    operation = Grouped(op, ResultType(shape, statistic.dtype, placement), *_stretches(codes, axes, size))
    return operation(list(map(wrap, inputs)), operation.result)[0]


def scan_groups(ufunc: np.ufunc, codes: np.ndarray, x: Array, axis: int) -> Array:
    """`ufunc.accumulate` within each group, along the axis for which there are `codes`. None is negative."""
    inputs = [as_node(codes.reshape([-1 if own == axis else 1 for own in range(x.ndim)])), as_node(x)]
    _, firsts, dense, sizes = np.unique(codes, return_index=True, return_inverse=True, return_counts=True)
    starts = np.minimum.accumulate(firsts[dense][::-1])[::-1]
    op = _signature(GroupScan(ufunc, (axis,), x.itemsize), inputs, axis)
    stretches = np.concatenate([starts, np.arange(1, len(codes) + 1)]).tobytes()
    operation = Scanned(op, ResultType.of(to_front(inputs[1], [axis])), stretches, int(sizes.max()))
    return wrap(from_front(as_node(operation(list(map(wrap, inputs)), operation.result)[0]), [axis]))


def codes_of(labels: Array, side: Side, edges: np.ndarray, codes: np.ndarray) -> Array:
    """`codes[searchsorted(edges, labels, side)]`, in the loop that uses it."""
    axes = tuple(range(labels.ndim))
    op = p.Blockwise(Encode(side), (axes, ("edge",), ("interval",)), axes, frozenset(["edge", "interval"]), workspace=2)
    return wrap(build.blockwise(op, list(map(as_node, (labels, edges, codes))), codes.dtype))


def _signature(kernel: GroupKernel | GroupScan, inputs: list[Node], first: p.Label, *last: p.Label) -> p.Blockwise:
    shape = inputs[1].shape
    labels = tuple(tuple(axis if n == shape[axis] else None for axis, n in enumerate(x.shape)) for x in inputs)
    return p.Blockwise(kernel, labels, (first, *without_axes(labels[1], kernel.axes), *last))


def _stretches(codes: Array | np.ndarray, axes: tuple[int, ...], size: int) -> tuple[bytes | None, bool]:
    """For known codes along one axis: where each group lies once they are in order, and whether they are already."""
    if not isinstance(codes, np.ndarray) or all(codes.shape[axis] != codes.size for axis in axes) or codes.size < 2:
        return None, False
    line = codes.reshape(-1)
    used = np.flatnonzero(line >= 0)
    if is_ordered := bool(used.size and (np.diff(line[used]) >= 0).all()):
        bounds = np.append(used, used[-1] + 1)[line[used].searchsorted(np.arange(size + 1))]
    else:
        bounds = np.bincount(line + 1, minlength=size + 1).cumsum()
    return np.concatenate([bounds[:-1], bounds[1:]]).tobytes(), is_ordered


def _chunks_of(x: Node) -> Shape | None:
    """About the box in which an array comes out of a file with chunks, if light steps lead to one."""
    path = [x]
    while isinstance(x.op, p.Elementwise | p.View | p.Pin | p.Mark | p.Assemble | p.Reshape):
        path.append(x := max(x.inputs, key=lambda own: own.size))
    if not isinstance(x.op, p.File) or (grain := x.op.stored.chunks) is None:
        return None
    for source, x in itertools.pairwise(reversed(path)):
        if isinstance(x.op, p.Reshape):
            groups = axis_groups(source.shape, x.shape)
            lengths = {outs[0]: grain[ins[0]] * math.prod(source.shape[a] for a in ins[1:]) for ins, outs in groups}
        else:
            follows = x.op.map.follows if isinstance(x.op, p.View) else range(x.ndim - source.ndim, x.ndim)
            lengths = {axis: length for axis, length in zip(follows, grain) if axis is not None}
        grain = tuple(min(lengths.get(axis, 1), length) for axis, length in enumerate(x.shape))
    return grain


class _Reading:
    """What it takes to bring a kernel its data, beyond reading that once."""

    def __init__(self, limits: Limits, kernel: GroupKernel | GroupScan, inputs: list[Node]) -> None:
        self.limits, self.kernel, self.inputs, self.x = limits, kernel, inputs, (x := inputs[1])
        self.devices = math.prod(x.placement.grid)
        self.parts = math.prod(x.placement.grid[axis] for axis in kernel.axes)
        self.fiber = math.prod(x.shape[axis] for axis in kernel.axes)
        self.grain = (chunks := _chunks_of(x)) or (1,) * x.ndim
        self.grain_width = math.prod(without_axes(self.grain, kernel.axes))
        self.is_cut_freely = chunks is not None and x.size // self.fiber >= self.devices * self.grain_width
        """Whether each device can read whole fibers from a file, and decode no chunk that another does."""
        self.moving = Work(moved_bytes=x.shard_bytes * (1 - 1 / self.parts), messages=self.parts - 1)
        self.recutting = limits.storing(x.shard_bytes).plus(self.moving)

    def fits(self, members: int) -> bool:
        """Whether a block can have so many elements of a fiber."""
        extent = tuple(members if axis == self.kernel.axes[0] else 1 for axis in range(self.x.ndim))
        needed = self.kernel.scratch_bytes(extent, extent) + members * sum(x.dtype.itemsize for x in self.inputs)
        return needed <= self.limits.scratch // 2

    def holding(self, nbytes: int) -> Work:
        """For a loop that needs this much for each fiber, and would like to read whole chunks."""
        return Work() if nbytes * self.grain_width <= self.limits.scratch // 2 else self.recutting

    def waiting(self, share: float) -> Work:
        """For the device that has this share of the data."""
        return Work(additions=self.x.size * max(0, min(1, share) - 1 / self.devices) * self.limits.tuning.opaque_cost)

    def whole_fibers(self) -> Work:
        count = self.x.size // self.fiber
        work = self.holding(2 * self.fiber * self.x.dtype.itemsize)
        if self.parts > 1 and not self.is_cut_freely:
            work = self.recutting if self.grain_width > 1 else self.moving
        return work.plus(self.waiting(math.ceil(count / self.devices) / count))


@dataclass(frozen=True)
class _ByGroup(Operation):
    """Its inputs are the codes, the data and any positions."""

    op: p.Blockwise
    """The kernel, with the labels of the inputs and the result."""
    result: ResultType
    stretches: bytes | None

    @abstractmethod
    def _algorithms(self, reading: _Reading) -> Iterator[costs.Algorithm[Node]]:
        """Those that fit."""

    def fast_form(self, limits: Limits, *inputs: Array) -> Array | None:
        algorithms = list(self._algorithms(_Reading(limits, self.kernel, list(map(as_node, inputs)))))
        return wrap(costs.cheapest(limits, algorithms)) if algorithms else None

    @property
    def kernel(self) -> Any:
        return self.op.kernel

    def by(self, inputs: list[Node], adds: bool = False, along: int | None = None) -> Node:
        """With blocks that each `adds` to a table, or else hold whole groups: all, or a stretch `along` an axis."""
        labels = [tuple(p.MEMBER if x == along and x is not None else x for x in own) for own in self.op.inputs]
        whole = {
            "q",
            *(["group"] if along is None else []),
            *(() if adds else (labels[1][a] for a in self.kernel.axes)),
        }
        op = p.ByGroup(
            self.kernel,
            inputs=(("group",), *labels),
            output=("group", *self.op.output[1:]),
            whole=frozenset(whole),
            combine=self.kernel.statistic if adds else None,
            lengths=tuple(zip(labels[1], inputs[1].shape)),
            stretches=None if along is None else self.stretches,
        )
        return Node(op, (build.iota(self.result.shape[0], inputs[1].placement.fleet), *inputs), *self.result)


@dataclass(frozen=True)
class Grouped(_ByGroup):
    """A statistic of each group."""

    is_ordered: bool

    def definition(self, *inputs: Array) -> Array:
        return group_definitions.reduced(self.kernel, self.result.shape[0], *inputs)

    def _algorithms(self, reading: _Reading) -> Iterator[costs.Algorithm[Node]]:
        limits, statistic, size = reading.limits, self.kernel.statistic, self.result.shape[0]
        for_a_fiber = size * (self.kernel.result_bytes + statistic.dtype.itemsize * math.prod(self.kernel.last_axes))
        # A block's own product may be out of range.
        merges = not (isinstance(statistic, Total) and is_float_product(statistic.ufunc, statistic.wide))
        if isinstance(statistic, GroupMonoid) and merges and for_a_fiber <= limits.scratch // 2:
            parts = 1 if reading.is_cut_freely else reading.parts
            table = math.prod(self.result.shape) * statistic.state_itemsize * parts // reading.devices
            merging = Work(moved_bytes=table * (1 - 1 / parts), messages=parts - 1)
            work = limits.storing(table).plus(merging, reading.holding(size * statistic.state_itemsize))
            yield work, lambda: self.by(reading.inputs, adds=True)
        elif reading.fits(reading.fiber) and for_a_fiber <= limits.scratch // 4:
            yield reading.whole_fibers(), lambda: self.by(reading.inputs)
        if self.stretches is not None:
            yield from self._by_stretches(reading, longest_stretch(self.stretches, 1))

    def _by_stretches(self, reading: _Reading, longest: int) -> Iterator[costs.Algorithm[Node]]:
        limits, inputs, x = reading.limits, reading.inputs, reading.x
        axis = inputs[0].shape.index(length := inputs[0].size)
        if not reading.fits(members := longest * reading.fiber // length):
            return
        # A block that is larger than usual has left the caches before it is reduced.
        is_large = members * reading.grain_width * x.dtype.itemsize > limits.block_bytes
        work = reading.holding(2 * members * x.dtype.itemsize).plus(Work(memory_bytes=2 * x.shard_bytes * is_large))
        if self.result.placement.grid[0] > 1:
            work = work.plus(reading.waiting(math.ceil(self.result.shape[0] / reading.devices) * longest / length))
        if self.is_ordered:
            yield work, lambda: self.by(inputs, along=axis)
            return
        rows = math.prod(x.shape[: axis + 1]) / reading.devices
        work = work.plus(Work(memory_bytes=2 * x.shard_bytes, misses=rows), costs.halving(limits, length, length))
        work = work.plus(reading.recutting if reading.grain[axis] > 1 else reading.moving)
        yield work, lambda: self.by(_in_order(inputs, axis), along=axis)


@dataclass(frozen=True)
class Scanned(_ByGroup):
    """A running total within each group. The scanned axis comes first."""

    longest: int
    """The size of the largest group."""

    def definition(self, *inputs: Array) -> Array:
        return group_definitions.scanned(self.kernel, self.longest, *inputs)

    def _algorithms(self, reading: _Reading) -> Iterator[costs.Algorithm[Node]]:
        assert self.stretches is not None
        x, (axis,), behind = reading.x, self.kernel.axes, longest_stretch(self.stretches, 1)
        if reading.fits(reading.fiber):  # and the result is cut back
            yield reading.whole_fibers().times(2), lambda: self.by(reading.inputs)
        if 2 * behind <= reading.fiber and reading.fits(2 * behind):  # a block reads again what its groups began with
            again = Work(memory_bytes=x.shard_bytes, coded_bytes=x.shard_bytes / 2 * (reading.grain[axis] > 1))
            work = reading.holding(4 * behind * x.dtype.itemsize).plus(again)
            yield work, lambda: self.by(reading.inputs, along=axis)


def _in_order(inputs: list[Node], axis: int) -> list[Node]:
    """With the members of each group next to each other."""
    order = build.sort(build.reshape(inputs[0], (inputs[0].size,)), 0, indices=True)
    taken = (from_front(build.gather(x, [order], [axis]), [axis]) for x in inputs)
    return [build.placed(own, x.placement) for own, x in zip(taken, inputs)]


def for_each_group(codes: np.ndarray, x: Array, axis: int) -> Array:
    """The same array, for work that takes its groups along an axis one by one."""
    if (grain := _chunks_of(as_node(x))) is None:
        return x
    chunks, used = -(-len(codes) // grain[axis]), np.flatnonzero(codes >= 0)
    visits = len(np.unique(codes[used].astype(np.intp) * chunks + used // grain[axis]))
    return ReadOften(visits / chunks)([x], ResultType.of(as_node(x)))[0] if visits > chunks else x


@dataclass(frozen=True)
class ReadOften(Operation):
    """Its input, whose chunks separate loops would each decode so many `times`."""

    times: float

    def definition(self, *inputs: Array) -> Array:
        return inputs[0]

    def fast_form(self, limits: Limits, *inputs: Array) -> Array | None:
        x = as_node(inputs[0])
        again = Work(file_bytes=x.shard_bytes, coded_bytes=x.shard_bytes).times(self.times - 1)
        if limits.cost(again) < limits.cost(limits.storing(x.shard_bytes)):
            return None
        labels = tuple(range(x.ndim))  # a kernel's result is never computed twice, and so is stored
        return wrap(build.blockwise(p.Blockwise(np.asarray, (labels,), labels, workspace=0), [x], x.dtype))
