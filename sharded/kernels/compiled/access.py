"""Moves the lanes of a stream between memory and registers: whole cache lines and shuffles where they lie close."""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sharded.kernels.compiled.ir import SCALAR, Lanes, shuffled
from sharded.sharding.box import Shape

CACHE_LINE = 64
_SPARSEST = 8
"""Lanes that lie further apart than this many elements, or than half a line, are loaded one by one."""
_PAGE, _PAGES = 4096, 8
SWEPT_BYTES = 4 * _PAGES * _PAGE
"""A stream that is read in order for this long is worth prefetching."""


@dataclass(frozen=True)
class Access:
    """Where a stream has the lanes, which form a small array."""

    shape: Shape
    steps: tuple[int | None, ...]
    """For each axis: in elements, or None if the stride is long and so an argument."""

    @classmethod
    def of(cls, shape: Shape, strides: Sequence[int], itemsize: int, is_written: bool) -> Access:
        """What lies between the lanes may be read, but not written."""
        sparsest = 1 if is_written else min(_SPARSEST, CACHE_LINE // 2 // itemsize)
        steps: list[int | None] = [None if extent > 1 and stride else 0 for extent, stride in zip(shape, strides)]
        span = count = 1
        for axis in sorted((at for at, step in enumerate(steps) if step is None), key=lambda at: abs(strides[at])):
            step, rest = divmod(strides[axis], itemsize)
            span, count = span + abs(step) * (shape[axis] - 1), count * shape[axis]
            if rest or span > sparsest * count:
                break
            steps[axis] = step
        return cls(shape, tuple(steps))

    def segments(self, address: Lanes, strides: Sequence[Lanes]) -> list[tuple[Lanes, dict[int, list[int]]]]:
        """For each group of close lanes: an address, and the lanes at each offset from it, in elements."""
        far = [axis for axis, step in enumerate(self.steps) if step is None]
        near = [step or 0 for step in self.steps]
        lanes: dict[Shape, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for lane, index in enumerate(itertools.product(*map(range, self.shape))):
            lanes[tuple(index[axis] for axis in far)][sum(map(operator.mul, index, near))].append(lane)
        addresses = [address]
        for axis in far:
            moves = [strides[axis]] * (self.shape[axis] - 1)
            addresses = [at for first in addresses for at in itertools.accumulate(moves, initial=first)]
        return list(zip(addresses, lanes.values(), strict=True))


def _windows(offsets: Sequence[int], itemsize: int) -> list[range]:
    """Equal vectors that cover the offsets and go no further. The last may overlap the one before."""
    first, stop = min(offsets), max(offsets) + 1
    width = min(CACHE_LINE // itemsize, 1 << ((stop - first).bit_length() - 1))
    return [range(at, at + width) for at in (*range(first, stop - width, width), stop - width)]


def load(access: Access, address: Lanes, strides: Sequence[Lanes], dtype: np.dtype, width: int) -> list[Lanes]:
    """The lanes in row-major order, as vectors of at most `width`."""
    pieces: list[Lanes] = []
    places: dict[int, tuple[int, int]] = {}
    for start, lanes in access.segments(address, strides):
        for window in _windows(list(lanes), dtype.itemsize):
            places |= {lane: (len(pieces), at) for at, offset in enumerate(window) for lane in lanes.get(offset, ())}
            pieces.append((start + window.start * dtype.itemsize).load(dtype, len(window) * (len(window) > 1)))
    size = max(1, pieces[0].width)
    count = max(1, min(width, CACHE_LINE // dtype.itemsize) // size)  # short pieces are joined before any shuffle
    groups = [pieces[at : at + count] for at in range(0, len(pieces), count)]
    if pieces[0].width == SCALAR:
        vectors = list(map(address.code.pack, groups))
    else:
        vectors = [shuffled([(x, at) for x in group for at in range(size)]) for group in groups]
    picks = [(vectors[piece // count], piece % count * size + at) for _, (piece, at) in sorted(places.items())]
    return [shuffled(picks[at : at + width]) for at in range(0, len(picks), width)]


def store(access: Access, address: Lanes, strides: Sequence[Lanes], vectors: Sequence[Lanes], streams: bool) -> None:
    """With `streams`, whole lines go past the caches, which saves reading them first."""
    picks, itemsize = [(x, at) for x in vectors for at in range(x.width)], vectors[0].dtype.itemsize
    assert len(picks) == math.prod(access.shape)
    for start, lanes in access.segments(address, strides):
        for window in _windows(list(lanes), itemsize):
            own, at = [picks[lanes[offset][0]] for offset in window], start + window.start * itemsize
            if streams and len(window) * itemsize == CACHE_LINE:
                at.stream(shuffled(own), CACHE_LINE)
            else:
                at.store(shuffled(own) if len(own) > 1 else own[0][0].lane(own[0][1]))


def prefetch_sweep(access: Access, address: Lanes, itemsize: int, direction: int) -> None:
    """Asks for as many lines as the lanes cover, from the next group of pages.

    It takes them from each page in turn: a processor fetches ahead within one page, and so then has several under way.
    """
    reach = max(abs(step or 0) * extent for step, extent in zip(access.steps, access.shape)) * itemsize
    for offset in range(0, max(1, reach), CACHE_LINE):
        line = (address + offset).binary("udiv", CACHE_LINE)
        group = (address + offset & -_PAGES * _PAGE) + direction * _PAGES * _PAGE
        page, within = line & _PAGES - 1, line.binary("udiv", _PAGES) & _PAGE // CACHE_LINE - 1
        (group + page * _PAGE + within * CACHE_LINE).prefetch()
