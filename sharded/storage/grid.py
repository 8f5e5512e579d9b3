"""Where a box lies on a regular grid of chunks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from sharded.sharding.box import Box, Shape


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
    """The part of a non-empty span that is made of whole chunks."""
    if span.step > 1 and len(span) > 1:
        return range(0)
    stop = span[-1] + 1
    return range(-(-span.start // length) * length, stop if stop == extent else stop // length * length)
