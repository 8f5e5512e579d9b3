"""Moves a primitive to some of its devices, where all of them would exchange many messages for little work."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from sharded.graph import primitives as p
from sharded.graph import results
from sharded.graph.node import Node
from sharded.sharding.mesh import Mesh, flat_mesh
from sharded.sharding.placement import Placement, place
from sharded.stages.cost import Work
from sharded.stages.hops import on_fewer_devices
from sharded.stages.limits import Limits


def cheapest_count(call: Node, limits: Limits, work_on: Callable[[int], Work]) -> tuple[int, Work] | None:
    """The best number of devices below all, and the work with bringing the inputs there and the results back."""
    given = [own.dtype.itemsize * math.prod(own.shape) for own in results.types_of(call)]
    moved = [x.nbytes for x in call.inputs if x.placement.is_split]
    return on_fewer_devices(limits, call.placement.mesh.size, moved + given, work_on)


def some_devices(mesh: Mesh, count: int) -> Mesh:
    """Each stands for those that follow it, and so has a part of their data."""
    return flat_mesh(frozenset(mesh.devices.flat[number * mesh.size // count] for number in range(count)))


def on_devices(call: Node, count: int, axes: Sequence[int], result_axis: int) -> list[Node]:
    """The results of the same primitive on so many devices, with each input split along one of `axes`."""
    mesh = some_devices(call.placement.mesh, count)

    def along(axis: int, ndim: int) -> Placement:
        return place(mesh, tuple(mesh.axis_names if own == axis else () for own in range(ndim)), True)

    inputs = [
        Node(p.Pin(is_late=True), (x,), x.shape, x.dtype, along(axis, x.ndim)) for x, axis in zip(call.inputs, axes)
    ]
    types = [own._replace(placement=along(result_axis, len(own.shape))) for own in results.types_of(call)]
    return results.record(call.op, inputs, types, getattr(call, "shared", ()))
