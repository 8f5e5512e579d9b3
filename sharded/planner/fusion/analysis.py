"""What primitives' rules have in common in working out a value: where its data lies, and whether it can be fused."""

from __future__ import annotations

import math

from sharded.planner.values import Locality, Value


def inherited_locality(value: Value) -> Locality:
    """That of the inputs which are evaluated along with it, carried through its index maps."""
    maps = [(x, own) for x, own in zip(value.inputs, value.maps) if not x.stored]
    grain = None
    if grains := [(x.grain, own.follows) for x, own in maps if x.grain]:
        grain = [1] * value.ndim
        for own, axes in grains:
            for length, axis in zip(own, axes):
                if axis is not None:
                    grain[axis] = min(max(grain[axis], length), value.shape[axis])
    order: tuple[int, ...] = ()
    if value.ndim > 1 and maps:
        x, indices = max(maps, key=lambda each: each[0].size)
        order = tuple([axis for own in x.order if (axis := indices[own].axis) is not None])
    return Locality(
        on_devices=any(x.on_devices or x.stored for x in value.inputs),
        reads_file=any(x.reads_file and not x.stored for x in value.inputs),
        grain=None if grain is None else tuple(grain),
        order=order if len(order) == value.ndim else tuple(range(value.ndim)),
    )


def reduces_across(value: Value) -> bool:
    """Whether it reduces a large input along a slow axis, so that a part of the result needs a bit of every block.

    Storing the result avoids that. One that is larger than its sources, as of windows, costs more than recutting them.
    """
    x, own = max(zip(value.inputs, value.maps), key=lambda each: each[0].nbytes)
    is_reduced = [own[axis].axis is None for axis in x.order if x.shape[axis] > 1]
    is_across = is_reduced != sorted(is_reduced) and x.nbytes > value.limits.fiber_bytes
    return is_across and value.nbytes <= value.source_bytes


def is_local(value: Value) -> bool:
    """Whether a small block of a reduction or kernel needs only small boxes, all from one shard."""
    parallel = {axis for own in value.maps for axis in own.axes}
    fiber = value.dtype.itemsize * math.prod(n for axis, n in enumerate(value.shape) if axis not in parallel)
    long_axes = {axis for axis in parallel if value.shape[axis] > 1}
    largest = max(value.inputs, key=lambda x: x.nbytes)
    for x, own in zip(value.inputs, value.maps):
        entire = [axis for axis, index in enumerate(own) if index.axis is None]
        if any(x.placement.grid[axis] > 1 for axis in entire):
            return False
        reused = x is not largest and not long_axes <= own.axes
        fiber = max(fiber, x.nbytes if reused else x.dtype.itemsize * math.prod(x.shape[axis] for axis in entire))
    return fiber <= value.limits.fiber_bytes
