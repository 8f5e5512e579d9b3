"""Orders, merges and cuts the axes of a block into the loop nests that a compiled function runs.

A *stream* is anything that moves by a fixed stride along each axis: an operand, an out, a part of a
state, or the index of an `argmax`. A nest has SIMD lanes along one axis, an innermost loop called the
strip, and any number of loops around it. With folds, the strip lies along a reduced axis.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sharded.kernels.tiles import densest_axis

_STRIP = 32
"""The most steps that a fold takes in registers. It bounds the rounding error, and fits in a byte."""
_FAR_STRIP = 8
"""The same when each step is a long jump, since the processor prefetches only so many streams."""
_CACHE_LINE = 64
_CACHE_WAY = 4096
"""Addresses this far apart compete for the same few places in the cache."""
_TRANSPOSED_ROWS, _TRANSPOSED_COLUMNS = 64, 64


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
    lanes: Loop

    @property
    def reduced_in_strip(self) -> int:
        """The number of elements that one strip adds to one element of a state."""
        return math.prod(loop.extent for loop in (self.strip, self.lanes) if loop.reduced)

    def table(self) -> np.ndarray:
        """A row for the starts, then one for each loop from the inside out: its extent, then its strides."""
        loops = [self.lanes, self.strip, *reversed([loop for loop in self.outer if loop.extent > 1])]
        loops += [replace(self.strip, extent=1)] * (4 - len(loops))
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


def _added(*offsets: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(sum, zip(*offsets)))


class NestBuilder:
    """Makes the nests for a block. `arrays` is the number of streams, at the front, that are operands and outs."""

    def __init__(self, streams: int, arrays: int, has_folds: bool) -> None:
        self._once = Loop(1, (0,) * streams)
        self._arrays, self._has_folds = arrays, has_folds

    def build(self, axes: Sequence[Loop], width: int) -> list[Nest]:
        """Nests that visit each element once. They have `width` lanes, or one for what is left over."""
        loops = self._coalesced(axes) or [self._once]
        position = self._lane_axis(loops, width)
        nests: list[Nest] = []
        for cut in _cut(loops[position], width):
            whole = cut.within.extent == width
            steps, lanes = (cut.tiles, cut.within) if whole else (cut.within, cut.tiles)
            nests += self._nests(cut.starts, loops[:position], steps, loops[position + 1 :], lanes)
        return nests

    def _distance(self, loop: Loop) -> int:
        return sum(map(abs, loop.strides[: self._arrays]))

    def _coalesced(self, axes: Sequence[Loop]) -> list[Loop]:
        loops: list[Loop] = []
        for loop in sorted((axis for axis in axes if axis.extent > 1), key=self._distance, reverse=True):
            if loops and loops[-1].reduced == loop.reduced and loops[-1].strides == loop.offsets(loop.extent):
                loop = replace(loop, extent=loop.extent * loops.pop().extent)
            loops.append(loop)
        return loops

    @staticmethod
    def _lane_axis(loops: Sequence[Loop], width: int) -> int:
        """The innermost axis that is long enough to pay for its scalar tail, and for merging its lanes."""
        for position, loop in reversed(list(enumerate(loops))):
            fills = loop.extent % width == 0 and (not loop.reduced or loop.extent >= _STRIP)
            if fills or loop.extent >= 4 * width:
                return position
        return max(range(len(loops)), key=lambda position: loops[position].extent)

    def _transposed_axis(self, outer: Sequence[Loop], lanes: Loop) -> int | None:
        """An outer axis along which lie the cache lines of some array that the lanes cut across."""
        loops = [*outer, lanes]
        for array in range(self._arrays):
            axis = densest_axis([loop.extent for loop in loops], [loop.strides[array] for loop in loops])
            if axis is not None and axis < len(outer) and abs(lanes.strides[array]) >= _CACHE_LINE:
                return axis
        return None

    def _nests(
        self, starts: tuple[int, ...], outer: list[Loop], steps: Loop, inner: list[Loop], lanes: Loop
    ) -> Iterator[Nest]:
        """`steps` moves the lanes along their axis. The `inner` axes are denser, but too short for lanes."""
        outer, inner = list(outer), list(inner)
        strip_is_apart = self._has_folds and not steps.reduced
        strips = self._take_strip(outer, inner) if strip_is_apart else _cut(self._once, 1)
        rows, tile = _cut(self._once, 1), _STRIP if inner or steps.reduced else steps.extent
        transposed = self._transposed_axis(outer, lanes)
        if transposed is not None:
            rows = _cut(outer.pop(transposed), _TRANSPOSED_ROWS)
            competing = any(stride and stride % _CACHE_WAY == 0 for stride in lanes.strides[: self._arrays])
            tile = 1 if competing and not steps.reduced else min(_TRANSPOSED_COLUMNS // lanes.extent, _STRIP)
        for strip, row, column in itertools.product(strips, rows, _cut(steps, tile)):
            loops = [*outer, strip.tiles, row.tiles, column.tiles, row.within, *inner, column.within]
            innermost = strip.within if strip_is_apart else loops.pop()
            yield Nest(_added(starts, strip.starts, row.starts, column.starts), tuple(loops), innermost, lanes)

    def _take_strip(self, outer: list[Loop], inner: list[Loop]) -> list[_Cut]:
        """Removes the innermost reduced axis from its list, and cuts it into strips."""
        for loops in (inner, outer):
            for position in reversed(range(len(loops))):
                if loops[position].reduced:
                    loop = loops.pop(position)
                    near = self._distance(loop) <= 2 * _CACHE_LINE or loop.extent <= 2 * _FAR_STRIP
                    return _cut(loop, _STRIP if near else _FAR_STRIP)
        return _cut(self._once, 1)
