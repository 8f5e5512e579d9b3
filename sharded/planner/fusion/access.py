"""How the indices of a value depend on the indices of the loop that uses it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from sharded.graph import primitives as p
from sharded.sharding.box import Shape
from sharded.sharding.reshape import axis_groups
from sharded.stages.ir import Follows

if TYPE_CHECKING:
    from sharded.planner.fusion.analysis import Value


class Track(NamedTuple):
    """One axis of a value, which varies with the loop's `axes`.

    If `step` is not 0, its index is `start + step * i` along the one such axis. With no axes, it is the
    constant `start`, or all indices at once if that is None. In other cases `start` only tells tracks apart.
    """

    axes: tuple[int, ...]
    start: int | None
    step: int


WHOLE = Track((), None, 0)
Access = tuple[Track, ...]


def identity(ndim: int) -> Access:
    return tuple(Track((axis,), 0, 1) for axis in range(ndim))


def follow(follows: Follows, access: Access) -> Access:
    return tuple([WHOLE if axis is None else access[axis] for axis in follows])


def loop_axes(access: Access) -> set[int]:
    return {axis for track in access for axis in track.axes}


def coverage(access: Access, shape: Shape, space: Shape) -> float:
    """The share of a value that a loop over `space` touches."""
    share = 1.0
    for track, length in zip(access, shape):
        if track != WHOLE:
            share *= min(1, math.prod(space[axis] for axis in track.axes) / max(length, 1))
    return share


def _shift(track: Track, start: int, step: int) -> Track:
    if track.start is None:
        return track
    return Track(track.axes, start + step * track.start, step * track.step)


def _opaque(*tracks: Track, salt: object) -> Track:
    axes = tuple(sorted({axis for track in tracks for axis in track.axes}))
    return Track(axes, hash((tracks, salt)), 0) if axes or WHOLE not in tracks else WHOLE


def input_accesses(value: Value, access: Access) -> list[Access]:
    op = value.op
    if isinstance(op, p.View):
        return [
            tuple(
                Track((), start, 0) if axis is None else _shift(access[axis], start, step)
                for axis, start, step in op.axes
            )
        ]
    if isinstance(op, p.Assemble):
        pieces = [
            tuple(
                _shift(track, -span.start, 1) if span.step == 1 else _opaque(track, salt=span)
                for track, span in zip(access, box)
            )
            for box in op.boxes
        ]
        return pieces + [access] * (len(value.inputs) - len(pieces))
    if isinstance(op, p.Reshape):
        tracks = [WHOLE] * value.inputs[0].ndim
        for ins, outs in axis_groups(value.inputs[0].shape, value.shape):
            same = len(ins) == len(outs) == 1
            for axis in ins:
                tracks[axis] = access[outs[0]] if same else _opaque(*(access[a] for a in outs), salt=outs)
        return [tuple(tracks)]
    if isinstance(op, p.Blockwise) and op.halo:
        access = tuple(_opaque(track, salt=extra) if extra else track for track, extra in zip(access, op.halo))
    accesses = [follow(follows, access) for follows in value.follows or ()]
    if isinstance(op, p.Gather):
        computed = _opaque(*accesses[1], salt=value.index)
        accesses[0] = tuple(computed if axis in op.axes else track for axis, track in enumerate(accesses[0]))
    return accesses
