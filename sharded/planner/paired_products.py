"""The rewrite that makes `a @ x` and `y @ a` in one pass over a held matrix, also where `y` is `a @ x`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.kernels.contraction import BothWays, Contraction
from sharded.kernels.monoids import KernelTotals
from sharded.planner.snapshot import Structure
from sharded.sharding.index_map import IndexMap
from sharded.stages.cost import Work
from sharded.stages.limits import Limits
from sharded.stages.loop import Read

_TRANSPOSED = p.View(IndexMap.affine([(1, 0, 1), (0, 0, 1)]))
_MOST_STEPS = 16
"""Of those that make the second product's vector, and have to be moved before the first."""


class PairedProducts:
    """Knows the products of one matrix with a vector along its rows and with one along its columns."""

    def __init__(self, structure: Structure, limits: Limits) -> None:
        self._entries, self._limits = structure.entries, limits
        self._pairs: dict[int, tuple[int, int, int, int, int]] = {}
        """For both products: the matrix, the entry of the dots with its rows, their vector, and the same of the sum."""
        self._made: dict[int, Node] = {}
        waiting: dict[tuple[int, int], tuple[int, int]] = {}
        for index in range(len(self._entries)):
            if (found := self._as_product(index)) is None:
                continue
            matrix, axis, vector = found
            first = waiting.pop((matrix, 1 - axis), None)
            if first and ((vector == first[0] and not axis) or self._is_independent(vector, first[0])):
                dots, sums = ((index, vector), first) if axis else (first, (index, vector))
                self._pairs[index] = self._pairs[first[0]] = (matrix, *dots, *sums)
            else:
                waiting[matrix, axis] = index, vector

    def _as_product(self, index: int) -> tuple[int, int, int] | None:
        """Its matrix, the axis of that which it sums, and its vector."""
        op, inputs, shape, dtype, *_ = self._entries[index]
        if not isinstance(op, p.Blockwise) or not isinstance(op.kernel, Contraction) or dtype.char not in "fd":
            return None
        (summed, vector), (labels, matrix) = sorted(zip(op.inputs, inputs), key=lambda each: len(each[0]))
        if (len(shape), len(summed), len(labels)) != (1, 1, 2) or summed == op.output:
            return None
        axis, entry = labels.index(summed[0]), self._entries[matrix]
        if entry.op == _TRANSPOSED and entry.shape == self._entries[entry.inputs[0]].shape[::-1]:
            matrix, axis = entry.inputs[0], 1 - axis
        return (matrix, axis, vector) if self._pays(matrix) else None

    def _pays(self, matrix: int) -> bool:
        """Each block then makes a partial result as long as both products."""
        (op, _, shape, dtype, placement, _), limits = self._entries[matrix], self._limits
        if not isinstance(op, Read) or placement.grid[1] > 1 or op.layout.grid[1] > 1 or op.block[1] < shape[1]:
            return False
        nbytes = op.layout.shard_size * dtype.itemsize
        states = Work(memory_bytes=4 * sum(shape) * dtype.itemsize).times(math.ceil(nbytes / limits.block_bytes))
        return limits.cost(states.plus(Work(messages=2))) < limits.cost(Work(memory_bytes=nbytes))

    def _is_independent(self, vector: int, product: int) -> bool:
        """Whether it is made in a few light steps from entries before a product."""
        stack = [vector]
        for _ in range(_MOST_STEPS):
            if (index := stack.pop()) >= product:
                op, inputs, *_ = self._entries[index]
                if inputs and not isinstance(op, p.Elementwise | p.View | p.Pin):
                    return False
                stack += inputs
            if not stack:
                return True
        return False

    def replacement(self, index: int, made: Sequence[Sequence[Node]]) -> Node | None:
        """A product as a part of the pair's result, given the nodes of the entries before it."""
        if index not in self._pairs:
            return None
        matrix, dots, x, sums, y = self._pairs[index]
        rows, columns = self._entries[matrix].shape

        def node(own: int) -> Node:
            op, inputs, shape, dtype, placement, _ = self._entries[own]
            return made[own][0] if own < index else Node(op, tuple(map(node, inputs)), shape, dtype, placement)

        if dots not in self._made:
            a = node(matrix)
            positions = build.pin(build.iota(rows, a.placement.fleet), a.placement.with_axes(a.placement.axes[:1]))
            inputs = [a, node(x), positions, *([] if y == dots else [node(y)])]
            labels = (("row", "column"), ("column",), ("row",), ("row",))[: len(inputs)]
            whole, combine = frozenset(["column", "both"]), KernelTotals(np.add, a.dtype)
            op = p.Blockwise(BothWays(rows), labels, ("both",), whole, combine, cost=1)
            self._made[dots] = build.blockwise(op, inputs, a.dtype, {"both": rows + columns})
        return build.take_box(self._made[dots], [range(rows, rows + columns) if index == sums else range(rows)])
