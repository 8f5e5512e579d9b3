"""Where a result lives, decided at the call from its operands alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from sharded.graph.primitives import Label
from sharded.sharding.box import Shape
from sharded.sharding.mesh import Mesh, describe_devices
from sharded.sharding.placement import MeshAxes, Placement, place, split_axes

Operand = tuple[Placement, int, tuple[Label, ...]]
"""A placement, a size in bytes, and a label for each axis: None if the result does not follow it."""


class StaleArrayError(RuntimeError):
    """An array is used whose runtime has ended, or belongs to another process."""

    def __init__(
        self,
        message: str = "this array's runtime has been shut down, or belongs to the process that this one was forked "
        "from: fetch or save arrays before sh.shutdown() or a fork",
    ) -> None:
        super().__init__(message)


def by_precedence(operands: Sequence[Operand]) -> list[Operand]:
    """The largest first, then the leftmost."""
    return sorted(operands, key=lambda operand: -operand[1])


def common_mesh(operands: Sequence[Operand]) -> tuple[Mesh, bool]:
    """The mesh of the result, and whether it is committed to it."""
    placements = [operand[0] for operand in by_precedence(operands)]
    if any(placement.fleet is not placements[0].fleet for placement in placements):
        raise StaleArrayError
    committed = [placement for placement in placements if placement.committed]
    for other in committed[1:]:
        if other.mesh.device_set != committed[0].mesh.device_set:
            raise ValueError(
                f"operands are committed to different devices, {describe_devices(committed[0].mesh.device_set)} "
                f"and {describe_devices(other.mesh.device_set)}: move one with sh.device_put"
            )
    candidates = committed or placements
    widest = max(candidates, key=lambda each: each.mesh.size)  # they differ only if devices have been added
    return next((each for each in candidates if each.is_split), widest).mesh, bool(committed)


def assign_axes(mesh: Mesh, operands: Sequence[Operand]) -> dict[Label, MeshAxes]:
    """Gives each label the mesh axes of the first operand that splits it, as far as those are free."""
    assigned: dict[Label, MeshAxes] = {}
    used: set[str] = set()
    for placement, _, labels in operands:
        if placement.mesh == mesh:
            for label, names in zip(labels, placement.axes):
                free = tuple(name for name in names if name not in used)
                if label is not None and free and label not in assigned:
                    assigned[label] = free
                    used.update(free)
    return assigned


@functools.lru_cache(maxsize=4096)
def place_result(operands: tuple[Operand, ...], labels: tuple[Label, ...], shape: Shape, itemsize: int) -> Placement:
    """The placement of a result whose axes have `labels`, by the rules of JAX's explicit mode.

    Where JAX would refuse, the operand of highest precedence wins.
    """
    mesh, committed = common_mesh(operands)
    surviving = [
        (placement, nbytes, tuple(label if label in labels else None for label in own))
        for placement, nbytes, own in by_precedence(operands)
    ]
    assigned = assign_axes(mesh, surviving)
    result = place(mesh, tuple(assigned.get(label, ()) for label in labels), committed)
    nbytes = math.prod(shape) * itemsize
    if result.is_split or nbytes <= result.fleet.split_above:
        return result
    outgrows_operands = not committed and math.prod(shape) > max(operand[1] for operand in operands)
    if outgrows_operands or any(operand[0].is_split for operand in operands):
        return result.with_axes(split_axes(mesh, shape))
    return result
