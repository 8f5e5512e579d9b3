"""The work that a kernel takes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sharded.graph import primitives as p
from sharded.kernels.contraction import Contraction
from sharded.kernels.monoids import Monoid, without_axes
from sharded.sharding.box import Shape
from sharded.stages.cost import Work
from sharded.stages.loop import Fused
from sharded.stages.tuning import Tuning


def program_work(kernel: Fused, points: float) -> Work:
    """`points` counts the kernel's whole index space, with the axes that it reduces."""
    folds = sum(len(fold.monoid.state_dtypes) for fold in kernel.program.folds)
    return Work(additions=points * (sum(each.kernel.cost for each in kernel.program.instructions) + folds), pieces=1)


def blockwise_work(op: p.Blockwise, inputs: Sequence[Shape], elements: int, tuning: Tuning) -> Work:
    """For one call, on blocks of these shapes, that returns so many `elements`."""
    if isinstance(op.kernel, Contraction):
        sizes = {label: n for labels, shape in zip(op.inputs, inputs) for label, n in zip(labels, shape)}
        flops = 2 * math.prod(sizes.values())
        return Work(flops=flops, additions=min(flops, tuning.packing_cost * sum(map(math.prod, inputs))), pieces=1)
    return Work(additions=max(elements, sum(map(math.prod, inputs))) * opaque_cost(op, tuning), pieces=1)


def opaque_cost(op: p.Blockwise, tuning: Tuning) -> int:
    """For each element. A filter takes at least an addition for each neighbour along each axis."""
    return tuning.opaque_cost + sum(op.halo) if op.cost is None else op.cost


def folding_work(monoid: Monoid, extent: Shape, shard: Shape, axes: tuple[int, ...]) -> Work:
    """Of making a block's state, and of merging that with another unless the block is all that is reduced."""
    nbytes = math.prod(without_axes(extent, axes)) * monoid.state_itemsize
    return Work(memory_bytes=nbytes * (4 if any(extent[axis] < shard[axis] for axis in axes) else 1), pieces=1)
