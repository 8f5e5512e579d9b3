"""Cuts a read into the pieces that threads can fetch and decode each by itself."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sharded.kernels.points import group_points, interleave, intervals_of
from sharded.sharding.box import Box, Shape, blocks, fit_block, shape_of, span_within, split_span, whole
from sharded.storage.grid import Indices, fetch_boxes
from sharded.storage.joined import JoinedArray
from sharded.storage.stored import StoredArray

UNCHUNKED_BYTES = 4 << 20


@dataclass(frozen=True, eq=False)
class Points:
    """Points along some axes, and a box over the rest."""

    axes: Sequence[int]
    indices: Indices
    rest: Box

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Points) or (tuple(self.axes), self.rest) != (tuple(other.axes), other.rest):
            return False
        return all(map(np.array_equal, self.indices, other.indices))


class Piece(NamedTuple):
    """A box of the array of one file: whole chunks, if that has any."""

    array: StoredArray
    box: Box
    at: Box
    """The same box in the array that is being read, which may join several files."""
    points: Any = None
    """In a read of points, an index for those that it holds."""


def usual_piece(array: StoredArray, extent: Shape) -> tuple[Shape, int]:
    """The extent of the pieces of a read of this extent, and the bytes that one takes while it is fetched."""
    if not isinstance(array, JoinedArray):
        return (piece := _usual_extent(array, extent)), array.piece_bytes(piece)
    axis, widest = array.axis, max(array.parts, key=lambda part: math.prod(part.chunks or part.shape))
    along = () if array.is_stacked else (min(extent[axis], array.longest),)
    piece, nbytes = usual_piece(widest, (*extent[:axis], *along, *extent[axis + 1 :]))
    return (*piece[:axis], 1, *piece[axis:]) if array.is_stacked else piece, nbytes


def _usual_extent(array: StoredArray, extent: Shape) -> Shape:
    if (chunks := array.chunks) is None:
        return fit_block(extent, UNCHUNKED_BYTES // max(1, array.dtype.itemsize), order=array.order)
    covered = (max(chunk, length) for length, chunk in zip(extent, chunks))
    return tuple(map(min, covered, array.together))


def pieces_of(array: StoredArray, box: Box) -> Iterator[Piece]:
    if isinstance(array, JoinedArray):
        axis = array.axis
        for number, span in split_span(box[axis], array.cuts):
            own = [] if array.is_stacked else [span_within(span, range(*array.cuts[number : number + 2]))]
            for piece in pieces_of(array.parts[number], (*box[:axis], *own, *box[axis + 1 :])):
                yield _in_joined(array, number, piece)
    elif array.chunks is None:
        for positions in blocks(whole(shape_of(box)), _usual_extent(array, shape_of(box)), array.order):
            part = tuple(span[at.start : at.stop] for span, at in zip(box, positions))
            yield Piece(array, part, part)
    else:
        yield from (Piece(array, own, own) for own in fetch_boxes(box, array.chunks, array.shape, array.together))


def pieces_at(array: StoredArray, axes: Sequence[int], indices: Indices, rest: Box) -> Iterator[Piece]:
    """For points along some axes, and a box over the rest, of an array with chunks."""
    if isinstance(array, JoinedArray):
        yield from _joined_pieces_at(array, axes, indices, rest)
        return
    assert array.chunks is not None
    cells = group_points([index // array.chunks[axis] for axis, index in zip(axes, indices)]) if axes else [(..., ())]
    for members, cell in cells:
        starts = (number * array.chunks[axis] for axis, number in zip(axes, cell))
        for piece in pieces_of(array, interleave(axes, [range(start, start + 1) for start in starts], rest)):
            yield piece._replace(points=members)


def _joined_pieces_at(array: JoinedArray, axes: Sequence[int], indices: Indices, rest: Box) -> Iterator[Piece]:
    axis, cuts, is_stacked = array.axis, array.cuts, array.is_stacked
    own_axes = [own - (is_stacked and own > axis) for own in axes if not (is_stacked and own == axis)]
    if axis not in axes:
        at = axis - sum(own < axis for own in axes)
        for number, span in split_span(rest[at], cuts):
            spans = [] if is_stacked else [span_within(span, range(*cuts[number : number + 2]))]
            for piece in pieces_at(array.parts[number], own_axes, indices, (*rest[:at], *spans, *rest[at + 1 :])):
                yield _in_joined(array, number, piece)
        return
    at, numbers = axes.index(axis), np.arange(len(indices[0]))
    for members, (number,) in group_points([intervals_of(indices[at], cuts)]):
        own = [index[members] for index in indices]
        own[at : at + 1] = [] if is_stacked else [own[at] - cuts[number]]
        for piece in pieces_at(array.parts[number], own_axes, own, rest):
            yield _in_joined(array, number, piece._replace(points=numbers[members][piece.points]))


def _in_joined(array: JoinedArray, number: int, piece: Piece) -> Piece:
    axis, start, at = array.axis, array.cuts[number], piece.at
    span = range(1) if array.is_stacked else at[axis]
    shifted = range(start + span.start, start + span.stop, span.step)
    return piece._replace(at=(*at[:axis], shifted, *at[axis + (not array.is_stacked) :]))
