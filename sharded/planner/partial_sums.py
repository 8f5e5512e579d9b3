"""The rewrite that adds products on each device before their partial results are merged, as in `q @ a + k @ b`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.contract import contract
from sharded.graph.node import Node
from sharded.kernels.contraction import Contraction
from sharded.kernels.dtypes import kind_of
from sharded.kernels.monoids import KernelTotals, add_parts
from sharded.planner.snapshot import Structure
from sharded.stages.cost import Work
from sharded.stages.limits import Limits

_PART = "part"


class PartialSums:
    """Knows the entries that are sums of products along a split axis, which nothing else needs."""

    def __init__(self, structure: Structure, limits: Limits) -> None:
        self._entries, self._limits = structure.entries, limits
        self._uses = Counter(own for entry in self._entries for own in entry.inputs)
        self._uses.update([*structure.roots, *structure.wanted])
        self._parts: dict[int, Node] = {}
        """For such a sum: each device's own total, along a new first axis."""

    def replacement(self, index: int, made: Sequence[Sequence[Node]]) -> Node | None:
        """A form for an entry that takes one merge rather than one for each term, given the nodes of those before."""
        op, inputs, shape, dtype, *_ = self._entries[index]
        if not isinstance(op, p.Elementwise) or op.name not in ("add", "subtract") or kind_of(dtype) not in "fc":
            return None
        if any(self._uses[own] > 1 or self._entries[own].shape != shape for own in inputs):
            return None
        if not (a := self._parts_of(inputs[0], made)) or not (b := self._parts_of(inputs[1], made)):
            return None
        if a.placement.mesh != b.placement.mesh or a.placement.axes != b.placement.axes:
            return None
        total = self._parts[index] = build.elementwise(op.kernel, [a, b], dtype)
        labels = tuple(range(len(shape)))
        merge = p.Blockwise(add_parts, ((_PART, *labels),), labels, combine=KernelTotals(np.add, dtype), cost=1)
        return build.blockwise(merge, [total], dtype)

    def _parts_of(self, index: int, made: Sequence[Sequence[Node]]) -> Node | None:
        if index in self._parts:
            return self._parts[index]
        product = made[index][0]
        if not isinstance(op := product.op, p.Blockwise) or not isinstance(op.kernel, Contraction):
            return None
        mesh, (a, b) = product.placement.mesh, product.inputs
        left, right = (dict(zip(labels, x.placement.axes)) for labels, x in zip(op.inputs, (a, b)))
        split = [label for label in op.reduced if left[label] or right[label]]
        if len(split) != 1 or left[split[0]] != right[split[0]] or not a.placement.mesh == b.placement.mesh == mesh:
            return None
        names, axes = left[split[0]], [labels.index(split[0]) for labels in op.inputs]
        kept = [tuple(name for name in own if name not in names) for own in product.placement.axes]
        count = a.placement.grid[axes[0]]
        is_gathered = tuple(kept) != product.placement.axes and product.nbytes > a.nbytes + b.nbytes
        if count == 1 or a.shape[axes[0]] % count or is_gathered:  # its operands then move, and nothing is merged
            return None
        # A product with one more axis may lose its best kernel, which costs about a pass over its operands.
        merging = Work(moved_bytes=product.shard_bytes, messages=count - 1, blocks=1)
        if self._limits.cost(merging) < self._limits.cost(Work(memory_bytes=a.shard_bytes + b.shard_bytes)):
            return None
        factors = []
        for x, labels, axis in zip((a, b), op.inputs, axes):
            shape = (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
            factors.append((build.reshape(x, shape), (*labels[:axis], _PART, *labels[axis:])))
        parts = contract(*factors[0], *factors[1], (_PART, *op.output))
        return build.placed(parts, product.placement.with_axes([names, *kept]))
