"""Orders, merges and cuts the axes of a block into the loop nests that a compiled function runs.

A *stream* is anything that moves by a fixed stride along each axis: an operand, an out, a part of a
state, or the index of an `argmax`. A nest has SIMD lanes, an innermost loop called the strip, and any
number of loops around it. With folds, the lanes lie along one axis and the strip along a reduced one.
Without, the lanes are a small array that has close neighbours in every stream, and the strip moves it along
its long axis. An element may then be computed twice, so that no lanes are ever left over.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sharded.kernels.compiled.access import CACHE_LINE
from sharded.kernels.tiles import densest_axis

_STRIP = 32
"""The most steps that a fold takes in registers. It bounds the rounding error, and fits in a byte."""
_FAR_STRIP = 8
"""The same when each step is a long jump, since the processor prefetches only so many streams."""
_CACHE_WAY = 4096
"""Addresses this far apart compete for the same few places in the cache."""
_TRANSPOSED_ROWS, _TRANSPOSED_COLUMNS = 64, 64
_BAND_COLUMNS, _BAND_DEPTH = 256, 4
"""Without folds, a transposed array is read in bands of about this many rows, this many elements of each at a time."""
_EXACT_STRIP = 1024
"""For folds that neither round nor count their steps."""
ALONG = 1
"""Which axis of the lanes is the long one. That before it goes across the lines of a transposed array."""


@dataclass(frozen=True)
class Loop:
    """One loop of a nest, with the stride of each stream."""

    extent: int
    strides: tuple[int, ...]
    reduced: bool = False

    def coarsened(self, factor: int) -> Loop:
        return Loop(self.extent // factor, self.offsets(factor), self.reduced)

    def offsets(self, steps: int) -> tuple[int, ...]:
        return tuple(stride * steps for stride in self.strides)


@dataclass(frozen=True)
class Nest:
    """The loops of one call of a compiled function, and where each stream starts."""

    starts: tuple[int, ...]
    outer: tuple[Loop, ...]
    """Outermost first."""
    strip: Loop
    lanes: tuple[Loop, ...]

    @property
    def reduced_in_strip(self) -> int:
        """The number of elements that one strip adds to one element of a state."""
        return math.prod(loop.extent for loop in (self.strip, *self.lanes) if loop.reduced)

    def sweep(self, stream: int, nbytes: int) -> int:
        """1 if the loops go up through nearly every line of this many bytes of a stream in turn, -1 if down, else 0."""
        reach = 0
        for loop in (*reversed(self.lanes), self.strip, *reversed(self.outer)):
            if loop.extent > 1 and (stride := loop.strides[stream]):
                if abs(stride) > reach + reach // 4 + CACHE_LINE:
                    return 0
                if (reach := max(reach, abs(stride) * loop.extent)) >= nbytes:
                    return 1 if stride > 0 else -1
        return 0

    def table(self) -> np.ndarray:
        """A row for the starts, then one for each loop from the inside out: its extent, then its strides."""
        outer = [loop for loop in reversed(self.outer) if loop.extent > 1]
        loops = [*self.lanes, self.strip, *outer, *[replace(self.strip, extent=1)] * (2 - len(outer))]
        rows = [(len(loops) + 1, *self.starts), *((loop.extent, *loop.strides) for loop in loops)]
        return np.array(rows, np.int64)


@dataclass(frozen=True)
class _Cut:
    """Part of a loop, as a loop over tiles and a loop within each."""

    starts: tuple[int, ...]
    tiles: Loop
    within: Loop


def _cut(loop: Loop, size: int) -> list[_Cut]:
    """The whole tiles, and then what is left."""
    count, rest = divmod(loop.extent, size)
    cuts = [
        _Cut(loop.offsets(0), loop.coarsened(size), replace(loop, extent=size)),
        _Cut(loop.offsets(count * size), replace(loop, extent=1), replace(loop, extent=rest)),
    ]
    return [cut for cut in cuts if cut.tiles.extent and cut.within.extent]


def _cover(loop: Loop, size: int, least: int) -> list[_Cut]:
    """The same, but what is left starts early enough to have `least` steps."""
    cuts = _cut(loop, size)
    if cuts[-1].within.extent < least:
        cuts[-1] = _Cut(loop.offsets(loop.extent - least), cuts[-1].tiles, replace(loop, extent=least))
    return cuts


def _power_of_two(most: int) -> int:
    return 1 << (most.bit_length() - 1)


def _added(*offsets: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(sum, zip(*offsets)))


def _coalesced(axes: Iterable[Loop], distance: Callable[[Loop], int]) -> list[Loop]:
    """Outermost first."""
    loops: list[Loop] = []
    for loop in sorted((axis for axis in axes if axis.extent > 1), key=distance, reverse=True):
        if loops and loops[-1].reduced == loop.reduced and loops[-1].strides == loop.offsets(loop.extent):
            loop = replace(loop, extent=loop.extent * loops.pop().extent)
        loops.append(loop)
    return loops


def _lane_axis(loops: Sequence[Loop], width: int) -> int:
    """The innermost axis that is long enough to pay for its tail, and for merging its lanes."""
    for position, loop in reversed(list(enumerate(loops))):
        fills = loop.extent % width == 0 and (not loop.reduced or loop.extent >= _STRIP)
        if fills or loop.extent >= 4 * width:
            return position
    return max(range(len(loops)), key=lambda position: loops[position].extent)


def _transposed_axis(outer: Sequence[Loop], lanes: Loop, arrays: int) -> int | None:
    """An outer axis along which some array is denser than along the lanes."""
    loops = [*outer, lanes]
    for array in range(arrays):
        axis = densest_axis([loop.extent for loop in loops], [loop.strides[array] for loop in loops])
        if axis is not None and axis < len(outer) and lanes.strides[array]:
            return axis
    return None


def elementwise_nests(axes: Sequence[Loop], streams: int, width: int, most_lanes: int) -> list[Nest]:
    """Nests that go through the last stream, an out, in the order of its memory. `width` fills a vector of it."""
    once = Loop(1, (0,) * streams)
    starts = _added(once.strides, *(loop.offsets(loop.extent - 1) for loop in axes if loop.strides[-1] < 0))
    forwards = (replace(loop, strides=loop.offsets(-1)) if loop.strides[-1] < 0 else loop for loop in axes)
    loops = _coalesced(forwards, lambda loop: loop.strides[-1]) or [once]
    short: list[Loop] = []
    while len(loops) > 1 and most_lanes > width and 2 * loops[-1].extent <= most_lanes:
        short.insert(0, loops.pop())
        most_lanes //= short[0].extent
    # Only heavy arithmetic loses more by computing elements twice than by lanes that lie far apart.
    position = len(loops) - 1 if short or most_lanes > width else _lane_axis(loops, width)
    outer, along, inner = loops[:position], loops[position], loops[position + 1 :]
    transposed = _transposed_axis(outer, along, streams)
    across = once if transposed is None else outer.pop(transposed)
    depth = min(across.extent, _BAND_DEPTH, most_lanes // (1 if short else min(width, most_lanes)))
    lanes = replace(along, extent=_power_of_two(min(width, most_lanes // depth, along.extent)))
    columns = _STRIP * lanes.extent if inner else along.extent
    if across.extent > depth:
        bands = max(1, along.extent // _BAND_COLUMNS)
        columns = -(-along.extent // bands // lanes.extent) * lanes.extent
    return [
        Nest(
            _added(starts, row.starts, column.starts),
            (*outer, column.tiles, row.tiles, *inner),
            column.within,
            (row.within, lanes, *short),
        )
        for column in _cover(along, columns, lanes.extent)
        for row in _cover(across, depth, depth)
    ]


class FoldNests:
    """Makes the nests of a program with folds. `arrays` is the number of streams, at the front, that are no states."""

    def __init__(self, streams: int, arrays: int, is_exact: bool) -> None:
        self._once = Loop(1, (0,) * streams)
        self._arrays, self._strip = arrays, _EXACT_STRIP if is_exact else _STRIP

    def build(self, axes: Sequence[Loop], width: int) -> list[Nest]:
        """Nests that visit each element once. They have `width` lanes, or one for what is left over."""
        loops = _coalesced(axes, self._distance) or [self._once]
        position = _lane_axis(loops, width)
        nests: list[Nest] = []
        for cut in _cut(loops[position], width):
            whole = cut.within.extent == width
            steps, lanes = (cut.tiles, cut.within) if whole else (cut.within, cut.tiles)
            nests += self._nests(cut.starts, loops[:position], steps, loops[position + 1 :], lanes)
        return nests

    def _distance(self, loop: Loop) -> int:
        return sum(map(abs, loop.strides[: self._arrays]))

    def _nests(
        self, starts: tuple[int, ...], outer: list[Loop], steps: Loop, inner: list[Loop], lanes: Loop
    ) -> Iterator[Nest]:
        """`steps` moves the lanes along their axis. The `inner` axes are denser, but too short for lanes."""
        outer, inner = list(outer), list(inner)
        strip_is_apart = not steps.reduced
        strips = self._take_strip(outer, inner) if strip_is_apart else _cut(self._once, 1)
        rows, tile = _cut(self._once, 1), _STRIP if inner else self._strip if steps.reduced else steps.extent
        transposed = _transposed_axis(outer, lanes, self._arrays)
        if transposed is not None and self._distance(lanes) >= CACHE_LINE:
            rows = _cut(outer.pop(transposed), _TRANSPOSED_ROWS)
            competing = any(stride and stride % _CACHE_WAY == 0 for stride in lanes.strides[: self._arrays])
            tile = 1 if competing and not steps.reduced else min(_TRANSPOSED_COLUMNS // lanes.extent, _STRIP)
        for strip, row, column in itertools.product(strips, rows, _cut(steps, tile)):
            loops = [*outer, strip.tiles, row.tiles, column.tiles, row.within, *inner, column.within]
            innermost = strip.within if strip_is_apart else loops.pop()
            first = _added(starts, strip.starts, row.starts, column.starts)
            yield Nest(first, tuple(loops), innermost, (self._once, lanes))

    def _take_strip(self, outer: list[Loop], inner: list[Loop]) -> list[_Cut]:
        """Removes the innermost reduced axis from its list, and cuts it into strips."""
        for loops in (inner, outer):
            for position in reversed(range(len(loops))):
                if loops[position].reduced:
                    loop = loops.pop(position)
                    near = self._distance(loop) <= 2 * CACHE_LINE or loop.extent <= 2 * _FAR_STRIP
                    return _cut(loop, _STRIP if near else _FAR_STRIP)
        return _cut(self._once, 1)
