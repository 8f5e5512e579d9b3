"""Where the inputs of a step that only moves elements belong in its result, so that they can be made right there.

A *place* is a view of a block that is being filled. A step that is given one either fills it or returns other memory.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from sharded.graph import primitives as p
from sharded.sharding.box import Box, Shape, index_within, part_of, shape_of, size_of
from sharded.sharding.reshape import axis_groups, source_pieces
from sharded.stages.needs import Step, overlapping_pieces

Places = Sequence[np.ndarray | None]


def is_in(place: np.ndarray | None, block: np.ndarray) -> bool:
    """Whether a block was made in its place. Nothing else can lie in that memory."""
    return place is not None and np.may_share_memory(place, block)


def reshaped_view(array: np.ndarray, shape: Shape) -> np.ndarray | None:
    with contextlib.suppress(ValueError):
        return array.reshape(shape, copy=False)
    return None


def around(part: Box, box: Box) -> Iterator[tuple]:
    """The indices of slabs that make up what an unstrided part leaves of a box."""
    inside = index_within(part, box)
    for axis, (own, span) in enumerate(zip(inside, box)):
        for start, stop in (0, own.start), (own.stop, len(span)):
            if start < stop:
                yield (*inside[:axis], slice(start, stop))


def reshaped_pieces(step: Step, source: Shape, box: Box, out: np.ndarray) -> list[np.ndarray] | None:
    """The view of `out` that each input of a reshape fills. None if its strides allow none."""
    grouped = tuple(math.prod(len(box[axis]) for axis in outs) for _, outs in axis_groups(source, step.shape))
    if (flat := reshaped_view(out, grouped)) is None:
        return None
    pieces = source_pieces(box, source, step.shape)
    return [part_of(flat, place).reshape(shape_of(needed), copy=False) for needed, place in pieces]


def _of_view(step: Step, op: p.View, source: Shape, box: Box, out: np.ndarray) -> Places:
    followed = [own.axis for own in op.map if own.axis is not None]
    spread = [axis for axis in range(out.ndim) if axis not in followed]
    if any(out.shape[axis] > 1 for axis in spread):
        return ()
    index = [None if own.axis is None else slice(None, None, 1 if own.step > 0 else -1) for own in op.map]
    return [out.transpose(spread + followed)[(*[0] * len(spread), *index, ...)]]


def _of_assemble(step: Step, op: p.Assemble, source: Shape, box: Box, out: np.ndarray) -> Places:
    """Pieces go over the base, so only one of the two can be made in place: a piece if it is most of the box."""
    parts = [part for _, part in overlapping_pieces(op, box)]
    filled = sum(map(size_of, parts))
    is_solid = len(parts) == 1 and all(own.step == span.step for own, span in zip(parts[0], box))
    if filled == out.size or (is_solid and 2 * filled > out.size):
        return [out[index_within(part, box)] for part in parts]
    return [*[None] * len(parts), out]


PLACES: dict[type, Callable[[Step, Any, Shape, Box, np.ndarray], Places]] = {
    p.Pin: lambda step, op, source, box, out: [out],
    p.View: _of_view,
    p.Assemble: _of_assemble,
    p.Reshape: lambda step, op, source, box, out: reshaped_pieces(step, source, box, out) or (),
}
"""From a step, the shape of its first input, a box and its place: places for the first boxes that it needs."""
