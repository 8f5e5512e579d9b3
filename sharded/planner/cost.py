"""The work that a stage takes on one device, before it is turned into time."""

from __future__ import annotations

from typing import NamedTuple

from sharded.graph import primitives as p
from sharded.kernels.contraction import Contraction
from sharded.stages.ir import Fused
from sharded.stages.tuning import Tuning


class Work(NamedTuple):
    """Amounts of each kind of work."""

    additions: float = 0
    """Elementwise arithmetic, in the units of `Kernel.cost`."""
    flops: float = 0
    """In matrix products."""
    memory_bytes: float = 0
    file_bytes: float = 0
    blocks: float = 0

    def plus(self, *others: Work) -> Work:
        return Work(*map(sum, zip(self, *others)))


def kernel_work(kernel: Fused | p.Blockwise, points: float, tuning: Tuning) -> Work:
    """`points` counts the kernel's whole index space, with the axes that it reduces."""
    if isinstance(kernel, Fused):
        folds = sum(len(fold.monoid.state_dtypes) for fold in kernel.program.folds)
        return Work(additions=points * (sum(each.kernel.cost for each in kernel.program.instructions) + folds))
    return Work(flops=2 * points) if isinstance(kernel.kernel, Contraction) else Work(points * tuning.opaque_cost)
