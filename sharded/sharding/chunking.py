"""Declared chunks: how an array looks cut to its user. The planner's blocks do not depend on them."""

from __future__ import annotations

import bisect
import enum
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sharded.sharding.box import Shape, fit_block
from sharded.sharding.reshape import axis_groups

Lengths = tuple[int, ...]
"""Those of the chunks along one axis."""
MOST_LISTED = 1 << 16
"""A reshape of more chunks than this gives even ones of the same size, without a look at each."""


class Standing(enum.IntEnum):
    """How much the chunks along an axis count."""

    FREE = 0
    """Nothing is declared, so it shows as one chunk."""
    GUESSED = 1
    """Made up for the result of an index. They give way to those of another operand."""
    FOUND = 2
    """The store's, or a default."""
    ASKED = 3


class Chunked(NamedTuple):
    """The chunks along one axis."""

    cuts: Sequence[int]
    """Where each but the first starts. A range if they are evenly spaced, so that their number costs nothing."""
    standing: Standing

    @classmethod
    def at(cls, cuts: Iterable[int], standing: Standing) -> Chunked:
        """From ascending cuts. Equal ones give equal results."""
        if isinstance(cuts, range):
            return cls(cuts, standing)
        cuts = tuple(cuts)
        even = range(cuts[0], cuts[-1] + 1, cuts[1] - cuts[0] if cuts[1:] else 1) if cuts else range(0)
        return cls(even if len(even) == len(cuts) and tuple(even) == cuts else cuts, standing)

    @classmethod
    def every(cls, unit: int, length: int, standing: Standing) -> Chunked:
        return cls(range(max(1, unit), length, max(1, unit)), standing)

    @classmethod
    def of_lengths(cls, lengths: Iterable[int], standing: Standing) -> Chunked:
        return cls.at(list(itertools.accumulate(filter(None, lengths)))[:-1], standing)

    def lengths(self, length: int) -> Lengths:
        return _lengths(self.cuts, length)

    def longest(self, length: int) -> int:
        cuts = self.cuts
        if isinstance(cuts, range) and len(cuts) > 1:
            return max(cuts[0], cuts.step, length - cuts[-1])
        return max(self.lengths(length))

    def sliced(self, start: int, step: int, count: int) -> Chunked:
        """Those of `count` indices from `start`."""
        low, high = sorted((start, start + step * max(0, count - 1)))
        cuts = self.cuts[bisect.bisect_right(self.cuts, low) : bisect.bisect_right(self.cuts, high)]
        if step == 1 and isinstance(cuts, range):
            return Chunked(range(cuts.start - start, cuts.stop - start, cuts.step), self.standing)
        moved = {-((start - cut) // step) if step > 0 else (start - cut) // -step + 1 for cut in cuts}
        return Chunked.at(sorted(moved), self.standing)


FREE = Chunked(range(0), Standing.FREE)
Chunks = tuple[Chunked, ...]


@functools.lru_cache(maxsize=64)
def _lengths(cuts: Sequence[int], length: int) -> Lengths:
    return tuple(map(operator.sub, (*cuts, length), (0, *cuts)))


def unified(axes: Iterable[Chunked]) -> Chunked:
    """Cut wherever one of these is."""
    distinct = set(axes)
    if len(distinct) <= 1:
        return next(iter(distinct), FREE)
    standing = max(own.standing for own in distinct)
    cuts = {own.cuts for own in distinct if own.cuts and own.standing >= min(standing, Standing.FOUND)}
    return Chunked.at(cuts.pop() if len(cuts) == 1 else sorted(set().union(*cuts)), standing)


def end_to_end(pieces: Sequence[tuple[Chunked, int]]) -> Chunked:
    """Those of axes of the given lengths, joined."""
    if len(pieces) == 1:
        return pieces[0][0]
    standing = max(own.standing for own, _ in pieces) or Standing.FOUND
    return Chunked.of_lengths((each for own, length in pieces for each in own.lengths(length)), standing)


@functools.lru_cache(maxsize=256)
def reshaped(chunks: Chunks, source: Shape, target: Shape) -> Chunks:
    """Chunks that are runs of the elements which are regrouped, and no larger than before."""
    result = [FREE] * len(target)
    for ins, outs in axis_groups(source, target):
        standing = max(chunks[axis].standing for axis in ins)
        if len(ins) == len(outs) == 1:
            result[outs[0]] = chunks[ins[0]]
        elif math.prod(len(chunks[axis].cuts) + 1 for axis in ins) > MOST_LISTED:
            elements = math.prod(chunks[axis].longest(source[axis]) for axis in ins)
            for axis, unit in zip(outs, fit_block(tuple(target[axis] for axis in outs), elements)):
                result[axis] = Chunked.every(unit, target[axis], min(standing, Standing.FOUND))
        elif standing:
            runs = _merged([chunks[axis].lengths(source[axis]) for axis in ins])
            was_whole = len(runs) == 1 and all(chunks[axis].standing == standing for axis in ins)
            for axis, lengths in zip(outs, _split(runs, [target[axis] for axis in outs])):
                is_meant = len(lengths) > 1 or was_whole or len(ins) == 1
                result[axis] = Chunked.of_lengths(lengths, standing if is_meant else min(standing, Standing.FOUND))
    return tuple(result)


def _merged(axes: Sequence[Lengths]) -> Lengths:
    first, *others = axes
    if all(max(lengths) == 1 for lengths in axes[:-1]):
        return axes[-1] * math.prod(map(len, axes[:-1]))
    parts = math.prod(map(len, others))  # the other axes become whole, so the first is cut that much finer
    finer = []
    for length in first:
        unit = max(1, length // parts)
        count = max(0, math.floor((length - 2 * max(1, length / parts)) / unit) + 1)
        finer += [*[unit] * count, length - unit * count]
    grid = _at_most([tuple(finer), *((sum(lengths),) for lengths in others)], math.prod(map(max, axes)))
    return tuple(map(math.prod, itertools.product(*grid)))


def _split(runs: Lengths, shape: Sequence[int]) -> list[Lengths]:
    row = math.prod(shape[1:])
    ends = sorted({0, *(end // row for end in itertools.accumulate(runs))})
    return _at_most([tuple(map(operator.sub, ends[1:], ends)), *((length,) for length in shape[1:])], max(runs))


def _at_most(axes: list[Lengths], elements: int) -> list[Lengths]:
    """Cuts the first axes evenly, until no chunk has much more than so many elements."""
    for axis, lengths in enumerate(axes):
        row = math.prod(map(max, axes[axis + 1 :]))
        counts = (min(length, -(-length * row // elements)) for length in lengths)
        axes[axis] = tuple((length + i) // count for length, count in zip(lengths, counts) for i in range(count))
        if max(axes[axis]) > 1:
            break
    return axes
