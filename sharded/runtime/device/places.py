"""Where the inputs of a step that only moves elements belong in its result, so that they can be made right there.

A *place* is a view of a block that is being filled. A step that is given one either fills it or returns other memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from sharded.graph import primitives as p
from sharded.runtime.device.tasks import solid_piece
from sharded.sharding.box import Box, Shape, index_within, part_of, shape_of, size_of
from sharded.sharding.reshape import axis_groups, source_pieces
from sharded.stages.needs import Step, overlapping_pieces

View = Callable[[np.ndarray], Any]
Views = Sequence[View | None]


def is_in(place: np.ndarray | None, block: np.ndarray) -> bool:
    """Whether a block was made in its place. Nothing else can lie in that memory."""
    return place is not None and np.may_share_memory(place, block)


def reshaped_view(array: np.ndarray, shape: Shape) -> np.ndarray | None:
    try:
        return array.reshape(shape, copy=False)
    except ValueError:
        return None


def prepare_pieces(step: Step, source: Shape, box: Box) -> list[View]:
    """For each input of a reshape, the view of an out that it fills. All are None if the out's strides allow none."""
    grouped = tuple(math.prod(len(box[axis]) for axis in outs) for _, outs in axis_groups(source, step.shape))

    def view(place: Box, shape: Shape, out: np.ndarray) -> np.ndarray | None:
        flat = reshaped_view(out, grouped)
        return None if flat is None else part_of(flat, place).reshape(shape, copy=False)

    return [partial(view, place, shape_of(needed)) for needed, place in source_pieces(box, source, step.shape)]


def _of_view(step: Step, op: p.View, source: Shape, box: Box) -> Views:
    followed = [own.axis for own in op.map if own.axis is not None]
    spread = [axis for axis in range(len(box)) if axis not in followed]
    if any(len(box[axis]) > 1 for axis in spread):
        return ()
    flips = [None if own.axis is None else slice(None, None, 1 if own.step > 0 else -1) for own in op.map]
    order, index = spread + followed, (*[0] * len(spread), *flips, ...)
    return [lambda out: out.transpose(order)[index]]


def _of_assemble(step: Step, op: p.Assemble, source: Shape, box: Box) -> Views:
    """Pieces go over the base, so only one of the two can be made in place: a piece if it is most of the box."""
    parts = [part for _, part in overlapping_pieces(op, box)]
    if sum(map(size_of, parts)) == size_of(box) or solid_piece(op, box):
        return [itemgetter(index_within(part, box)) for part in parts]
    return [*[None] * len(parts), _all]


def _all(out: np.ndarray) -> np.ndarray:
    return out


PLACES: dict[type, Callable[[Step, Any, Shape, Box], Views]] = {
    p.Pin: lambda step, op, source, box: [_all],
    p.View: _of_view,
    p.Assemble: _of_assemble,
    p.Reshape: lambda step, op, source, box: prepare_pieces(step, source, box),
}
"""From a step, the shape of its first input and a box: the views of its place for the first boxes that it needs."""
