"""Statistics and scans of the groups that labels make, each by the cheapest of its algorithms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.graph.results import ResultType
from sharded.graph.sharding_rules import place_result
from sharded.kernels.groups.blocks import GroupKernel, GroupScan, Statistic
from sharded.kernels.groups.monoids import GroupMonoid, Total
from sharded.kernels.magnitudes import is_float_product
from sharded.kernels.monoids import without_axes
from sharded.ops.base.array_steps import from_front
from sharded.ops.base.composite import Operation, shortcut
from sharded.ops.base.operands import as_node
from sharded.ops.ordering import costs, group_definitions
from sharded.sharding.box import Shape
from sharded.sharding.placement import split_axes
from sharded.sharding.reshape import axis_groups
from sharded.stages.cost import Work
from sharded.stages.limits import Limits

_COPIES = 8
"""A block of whole groups needs room for about so many of itself."""


def reduce_groups(
    statistic: Statistic, axes: tuple[int, ...], size: int, codes: Array | np.ndarray, x: Array, *positions: Array
) -> Array:
    """A statistic of each of `size` groups, over ascending `axes`. The groups come first, and then the other axes.

    `codes` has the group of each element, or -1. It and the `positions` have the axes of `x`, or 1 in their place.
    """
    operation = Grouped(GroupKernel(statistic, axes, x.itemsize), size, *_stretches(codes, axes, size))
    inputs = [wrap(as_node(codes)), x, *positions]
    return operation(inputs, operation.result_type(as_node(x)))[0]


def _stretches(codes: Array | np.ndarray, axes: tuple[int, ...], size: int) -> tuple[bytes | None, bool]:
    """For known codes along one axis: where each group starts once they are in order, and whether they are already."""
    if not isinstance(codes, np.ndarray) or all(codes.shape[axis] != codes.size for axis in axes) or codes.size < 2:
        return None, False
    line = codes.reshape(-1)
    if (used := np.flatnonzero(line >= 0)).size and (np.diff(line[used]) >= 0).all():
        return np.append(used, used[-1] + 1)[line[used].searchsorted(np.arange(size + 1))].tobytes(), True
    return np.bincount(line + 1, minlength=size + 1).cumsum().tobytes(), False


def _chunks_of(x: Node) -> Shape | None:
    """About the box in which an array comes out of a file with chunks, if light steps lead to one."""
    path = [x]
    while isinstance(x.op, p.Elementwise | p.View | p.Pin | p.Assemble | p.Reshape):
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


@dataclass(frozen=True)
class Grouped(Operation):
    """Its inputs are the codes, the data and any positions."""

    kernel: GroupKernel
    size: int
    starts: bytes | None
    is_ordered: bool

    def result_type(self, x: Node) -> ResultType:
        """It is split if the data is, however small, so that the work stays divided."""
        labels = ("group", *without_axes(tuple(range(x.ndim)), self.kernel.axes), *["q"] * len(self.kernel.last_axes))
        shape = (self.size, *without_axes(x.shape, self.kernel.axes), *self.kernel.last_axes)
        dtype, operand = self.kernel.statistic.dtype, (x.placement, x.nbytes, tuple(range(x.ndim)))
        placement = place_result((operand,), labels, shape, dtype.itemsize)
        if x.placement.is_split and not placement.is_split:
            among = range(len(shape) - len(self.kernel.last_axes))
            placement = placement.with_axes(split_axes(placement.mesh, shape, among))
        return ResultType(shape, dtype, placement)

    def definition(self, *inputs: Array) -> Array:
        return group_definitions.reduced(self.kernel, self.size, *inputs)

    def fast_form(self, limits: Limits, *inputs: Array) -> Array | None:
        algorithms = list(self._algorithms(limits, list(map(as_node, inputs))))
        return wrap(costs.cheapest(limits, algorithms)) if algorithms else None

    def _algorithms(self, limits: Limits, inputs: list[Node]) -> Iterator[costs.Algorithm[Node]]:
        """Those that fit. Each reads the data once, which is left out of its work."""
        (codes, x, *_), axes, statistic = inputs, self.kernel.axes, self.kernel.statistic
        devices, parts = math.prod(x.placement.grid), math.prod(x.placement.grid[axis] for axis in axes)
        grain, fiber = _chunks_of(x) or (1,) * x.ndim, math.prod(x.shape[axis] for axis in axes)
        width, grain_width = x.size // fiber, math.prod(without_axes(grain, axes))
        moving = Work(moved_bytes=x.shard_bytes * (1 - 1 / parts), messages=parts - 1)
        recutting = limits.storing(x.shard_bytes).plus(moving)

        def holding(nbytes: int) -> Work:
            """Of a loop that needs this much for each index of the other axes, and would like to read whole chunks."""
            return Work() if nbytes * grain_width <= limits.scratch // 2 else recutting

        def fits(members: int) -> bool:
            extent = tuple(members if axis == axes[0] else 1 for axis in range(x.ndim))
            needed = self.kernel.scratch_bytes(extent, extent) + members * sum(own.dtype.itemsize for own in inputs)
            return needed <= limits.scratch // 2

        def waiting(share: float) -> Work:
            """For the device that has this share of the data."""
            return Work(additions=x.size * max(0, share - 1 / devices) * limits.tuning.opaque_cost)

        column = self.size * (self.kernel.result_bytes + statistic.dtype.itemsize * math.prod(self.kernel.last_axes))
        # A block's own product may be out of range.
        merges = not (isinstance(statistic, Total) and is_float_product(statistic.ufunc, statistic.wide))
        if isinstance(statistic, GroupMonoid) and merges and column <= limits.scratch // 2:
            table = self.size * statistic.state_itemsize * width * parts // devices
            merging = limits.storing(table).plus(Work(moved_bytes=table * (1 - 1 / parts), messages=parts - 1))
            yield merging.plus(holding(self.size * statistic.state_itemsize)), lambda: self._by(inputs, adds=True)
        elif fits(fiber) and column <= limits.scratch // 4:
            is_divided = parts == 1 or width >= devices * grain_width
            work = holding(fiber * x.dtype.itemsize * 2).plus(moving) if is_divided else recutting
            yield work.plus(waiting(math.ceil(width / devices) / width)), lambda: self._by(inputs)
        if self.starts is not None:
            axis = codes.shape.index(codes.size)
            longest = int(np.diff(np.frombuffer(self.starts, np.intp)).max())
            if fits(members := longest * fiber // codes.size):
                busiest = math.ceil(self.size / devices) * longest / codes.size if self.size * parts > 1 else 0
                # A block that is larger than usual has left the caches before it is reduced.
                is_large = members * grain_width * x.dtype.itemsize > limits.block_bytes
                work = holding(2 * members * x.dtype.itemsize).plus(Work(memory_bytes=2 * x.shard_bytes * is_large))
                work = work.plus(waiting(min(1, busiest) * (parts > 1)))
                if not self.is_ordered:
                    taking = Work(
                        memory_bytes=2 * x.shard_bytes, misses=x.size / devices / math.prod(x.shape[axis + 1 :])
                    )
                    work = work.plus(taking, costs.halving(limits, codes.size, codes.size))
                    work = work.plus(recutting if grain[axis] > 1 else moving)
                yield work, lambda: self._by(inputs if self.is_ordered else _in_order(inputs, axis), along=axis)

    def _by(self, inputs: list[Node], adds: bool = False, along: int | None = None) -> Node:
        """With blocks that each `adds` to a table, or else hold whole groups: all, or a stretch `along` an axis."""
        x, axes, statistic = inputs[1], self.kernel.axes, self.kernel.statistic
        names = [p.MEMBER if axis == along else axis for axis in range(x.ndim)]
        labels = [tuple(name if n == full else None for name, n, full in zip(names, y.shape, x.shape)) for y in inputs]
        whole = {"q", *(["group"] if along is None else []), *([] if adds else [names[axis] for axis in axes])}
        op = p.ByGroup(
            self.kernel,
            inputs=(("group",), *labels),
            output=("group", *without_axes(tuple(names), axes), *["q"] * len(self.kernel.last_axes)),
            whole=frozenset(whole),
            combine=statistic if adds and isinstance(statistic, GroupMonoid) else None,
            lengths=tuple(zip(names, x.shape)),
            starts=None if along is None else self.starts,
        )
        return Node(op, (build.iota(self.size, x.placement.fleet), *inputs), *self.result_type(x))


def _in_order(inputs: list[Node], axis: int) -> list[Node]:
    """With the members of each group next to each other."""
    order = build.sort(build.reshape(inputs[0], (inputs[0].size,)), 0, indices=True)
    taken = (from_front(build.gather(x, [order], [axis]), [axis]) for x in inputs)
    return [build.placed(own, x.placement) for own, x in zip(taken, inputs)]


def scan_groups(ufunc: np.ufunc, codes: np.ndarray, x: Array, axis: int) -> Array:
    """`ufunc.accumulate` within each group, along the axis for which there are `codes`. None is negative."""
    labels, longest = tuple(range(x.ndim)), int(np.bincount(codes).max())
    op = p.Blockwise(GroupScan(ufunc, axis), ((axis,), labels), labels, frozenset([axis]), workspace=4)
    fast = build.blockwise(op, [as_node(codes), as_node(x)], x.dtype)
    return shortcut(fast, len(codes) * max(8, x.itemsize), group_definitions.scanned, ufunc, axis, longest)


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
