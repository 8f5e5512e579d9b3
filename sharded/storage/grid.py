"""Where a box or some points lie on a regular grid of chunks or windows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from sharded.kernels.points import interleave
from sharded.sharding.box import Box, Shape, blocks, fit_block

Indices = Sequence[np.ndarray]
"""The coordinates of some points: an array for each of the axes that they index."""


def chunk_boxes(box: Box, chunks: Shape, shape: Shape) -> Iterator[Box]:
    """The chunks that a non-empty box touches, clipped to the array, in row-major order."""
    return itertools.product(*map(_chunk_spans, box, chunks, shape))


def chunk_coordinates(box: Box, chunks: Shape) -> Shape:
    """Those of the chunk in which a box starts."""
    return tuple([span.start // length for span, length in zip(box, chunks)])


def _chunk_spans(span: range, length: int, extent: int) -> list[range]:
    touched = span if span.step > length else range(span.start // length * length, span[-1] + 1, length)
    starts = (index // length * length for index in touched)
    return [range(start, min(extent, start + length)) for start in starts]


def covered_span(span: range, length: int, extent: int) -> range:
    """The part of a span that is made of whole chunks."""
    if not span or (span.step > 1 and len(span) > 1):
        return range(0)
    stop = span[-1] + 1
    return range(-(-span.start // length) * length, stop if stop == extent else stop // length * length)


def fetch_boxes(box: Box, chunks: Shape, shape: Shape, together: Shape) -> Iterator[Box]:
    """As `chunk_boxes`, but along each axis the chunks that the box covers are joined, in blocks of `together`."""

    def along(span: range, length: int, extent: int, period: int) -> list[range]:
        covered = covered_span(span, length, extent)
        edges = [own for own in _chunk_spans(span, length, extent) if own.start not in covered]
        return sorted(edges + [own for (own,) in blocks((covered,), (period,))], key=lambda own: own.start)

    return itertools.product(*map(along, box, chunks, shape, together))


def hull_of(axes: Sequence[int], indices: Indices, rest: Box) -> Box:
    """The smallest box around points along some axes and a box over the rest."""
    return interleave(axes, [range(index.min(), index.max() + 1) for index in indices], rest)


def neighbours(
    shape: Shape, order: Sequence[int], axes: Sequence[int], indices: Indices, rest: Box, elements: int, gap: int
) -> Iterator[np.ndarray]:
    """Groups of points that lie in one window of a file without chunks, at most `gap` elements apart."""
    along = dict(zip(axes, indices))
    extent = interleave(axes, [shape[axis] for axis in axes], tuple(map(len, rest)))
    window = fit_block(extent, elements, order=order)
    positions, cells = np.zeros((2, len(indices[0])), np.intp)
    for axis in order:
        positions *= shape[axis]
        if axis in along:
            positions += along[axis]
            cells *= -(-shape[axis] // window[axis])
            cells += along[axis] // window[axis]
    row = math.prod(shape[axis] for axis in order[max(map(order.index, axes)) + 1 :])
    members = np.lexsort((positions, cells))
    is_first = (np.diff(positions[members]) > row + gap) | (np.diff(cells[members]) != 0)
    del positions, cells
    starts = np.flatnonzero(np.r_[True, is_first, True])
    return (members[start:stop] for start, stop in itertools.pairwise(starts))
