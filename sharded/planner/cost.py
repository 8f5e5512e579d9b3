"""The work that a kernel takes."""

from __future__ import annotations

from sharded.graph import primitives as p
from sharded.kernels.contraction import Contraction
from sharded.stages.cost import Work
from sharded.stages.ir import Fused
from sharded.stages.tuning import Tuning


def kernel_work(kernel: Fused | p.Blockwise, points: float, tuning: Tuning) -> Work:
    """`points` counts the kernel's whole index space, with the axes that it reduces."""
    if isinstance(kernel, Fused):
        folds = sum(len(fold.monoid.state_dtypes) for fold in kernel.program.folds)
        return Work(additions=points * (sum(each.kernel.cost for each in kernel.program.instructions) + folds))
    return Work(flops=2 * points) if isinstance(kernel.kernel, Contraction) else Work(points * tuning.opaque_cost)
