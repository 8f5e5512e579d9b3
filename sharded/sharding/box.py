"""A box is a rectangular, possibly strided, set of indices: one ascending `range` per axis."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

Shape = tuple[int, ...]
Box = tuple[range, ...]
Cuts = Sequence[int]
"""Ascending cut points along one axis, both ends included."""


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def size_of(box: Box) -> int:
    return math.prod(map(len, box))


def as_slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop, span.step) for span in box)


def part_of(array: np.ndarray, box: Box) -> np.ndarray:
    """A view, even of a 0-d array."""
    return array[as_slices(box)] if box else array


def clip(span: range, start: int, stop: int) -> range:
    """The part of `span` that lies in [start, stop)."""
    if span.step == 1:
        return range(max(span.start, start), min(span.stop, stop))
    first = max(0, -((span.start - start) // span.step))
    last = max(0, -((span.start - stop) // span.step))
    return span[first:last]


def intersect_spans(a: range, b: range) -> range:
    if b.step == 1:
        return clip(a, b.start, b.stop)
    a = clip(a, b.start, b.stop)
    divisor = math.gcd(a.step, b.step)
    if (b.start - a.start) % divisor:
        return range(0)
    period = b.step // divisor
    first = (b.start - a.start) // divisor * pow(a.step // divisor, -1, period) % period
    return a[first::period]


def intersect(a: Box, b: Box) -> Box:
    return tuple(map(intersect_spans, a, b))


def union(a: Box, b: Box) -> Box | None:
    """A box that holds two non-empty ones, if there is one that is smaller than they are together."""
    if intersect(a, b) == a:
        return b
    both = tuple(x if x == y else range(min(x.start, y.start), max(x[-1], y[-1]) + 1) for x, y in zip(a, b))
    return both if size_of(both) < size_of(a) + size_of(b) else None


def span_within(part: range, outer: range) -> range:
    """The positions that the indices of `part` have in `outer`, which must hold them all."""
    if outer.step == 1:
        return range(part.start - outer.start, part.stop - outer.start, part.step)
    first = (part.start - outer.start) // outer.step
    step = part.step // outer.step if len(part) > 1 else 1
    return range(first, first + len(part) * step, step)


def within(part: Box, outer: Box) -> Box:
    return tuple(map(span_within, part, outer))


def index_within(part: Box, outer: Box) -> tuple:
    """The index that takes `part` from an ndarray holding `outer`: always as a view, even if 0-d."""
    index: list = []
    for own, span in zip(part, outer):  # in one loop, since devices do this for each box that they read
        if span.step == 1:
            index.append(slice(own.start - span.start, own.stop - span.start, own.step))
        else:
            own = span_within(own, span)
            index.append(slice(own.start, own.stop, own.step))
    return (*index, ...)


def contains(outer: Box, part: Box) -> bool:
    """For an unstrided `outer` and a non-empty `part`."""
    for big, small in zip(outer, part):  # noqa: SIM110 (a generator takes three times as long)
        if small.start < big.start or small[-1] >= big.stop:
            return False
    return True


def around(part: Box, box: Box) -> Iterator[Box]:
    """The slabs that make up what a part leaves of a box, whose strides it has."""
    for axis, (own, span) in enumerate(zip(within(part, box), box)):
        for slab in span[: own.start], span[own.start + len(own) :]:
            if slab:
                yield (*part[:axis], slab, *box[axis + 1 :])


def regular_cuts(span: range, length: int) -> list[int]:
    """Cuts of an unstrided span at the multiples of `length`."""
    return [span.start, *range((span.start // length + 1) * length, span.stop, length), span.stop]


def split_span(span: range, cuts: Cuts) -> list[tuple[int, range]]:
    """The non-empty parts of `span` between cuts, each with the number of its interval."""
    if not span:
        return []
    first, last = bisect_right(cuts, span.start) - 1, bisect_left(cuts, span[-1] + 1)
    if last - first == 1:
        return [(first, span)]
    if last - first > 2 * len(span):  # a long stride steps over most intervals
        intervals: Sequence[int] = sorted({bisect_right(cuts, index) - 1 for index in span})
    else:
        intervals = range(first, last)
    return [(i, part) for i in intervals if (part := clip(span, cuts[i], cuts[i + 1]))]


def split(box: Box, cuts: Sequence[Cuts]) -> Iterator[tuple[tuple[int, ...], Box]]:
    """The non-empty parts of `box` on a grid, in row-major order, each with its cell's coordinates."""
    for parts in itertools.product(*map(split_span, box, cuts)):
        yield tuple(part[0] for part in parts), tuple(part[1] for part in parts)


def blocks(box: Box, block: Shape, order: Sequence[int] | None = None) -> Iterator[Box]:
    """Cuts an unstrided box at the multiples of `block`. `order` lists the axes from slowest to fastest.

    Lazy along every axis, since a box can have more blocks than memory could list.
    """
    if not all(box):
        return
    fastest_first = list(reversed(range(len(box)) if order is None else order))

    def span_from(axis: int, start: int) -> range:
        return range(start, min(box[axis].stop, (start // block[axis] + 1) * block[axis]))

    current = [span_from(axis, span.start) for axis, span in enumerate(box)]
    while True:
        yield tuple(current)
        for axis in fastest_first:
            if current[axis].stop < box[axis].stop:
                current[axis] = span_from(axis, current[axis].stop)
                break
            current[axis] = span_from(axis, box[axis].start)
        else:
            return


def fit_block(shape: Shape, elements: int, grain: Shape | None = None, order: Sequence[int] | None = None) -> Shape:
    """The largest block of at most `elements` that fills the fastest axes first.

    It is a multiple of `grain` along every axis that it cuts, and never smaller than that.
    """
    block = [max(1, min(n, unit)) for n, unit in zip(shape, grain or (1,) * len(shape))]
    for axis in reversed(range(len(shape)) if order is None else order):
        times = max(1, elements // math.prod(block))
        block[axis] = max(1, min(shape[axis], block[axis] * times))
        if block[axis] < shape[axis]:
            break
    return tuple(block)
