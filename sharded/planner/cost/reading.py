"""The work of reading a box of an array that lies in blocks, in chunks or in one piece."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from sharded.sharding.box import Shape
from sharded.sharding.index_map import WHOLE, IndexMap
from sharded.sharding.layout import Layout
from sharded.sharding.reshape import count_runs
from sharded.stages.cost import Work
from sharded.stages.limits import Limits
from sharded.storage import StoredArray

_CALLS_TO_OPEN = 4
LEAST_READ = Work(seeks=1, pieces=_CALLS_TO_OPEN + 1)
"""What a box of a file takes, however small it is."""


class Walk(NamedTuple):
    """How the boxes that a loop asks for lie in an array."""

    strides: Shape
    offsets: Shape
    """Along each axis, a box starts at a multiple of its own span, plus a multiple of this."""
    layout: Layout | None = None
    """The loop's."""
    accesses: Collection[IndexMap] = ()

    @classmethod
    def aligned(cls, ndim: int) -> Walk:
        return cls((1,) * ndim, (0,) * ndim)

    @classmethod
    def of(cls, accesses: Collection[IndexMap], layout: Layout) -> Walk:
        along = list(zip(*accesses))
        strides = tuple(max(1, *(abs(index.step) for index in own)) for own in along)
        offsets = tuple(math.gcd(*(_offset(index) for index in own)) for own in along)
        return cls(strides, offsets, layout, accesses)

    @property
    def allows_seams(self) -> bool:
        return all(index.step == 1 or not index.axes for access in self.accesses for index in access)

    def touched(self, extent: Shape, unit: Shape, shape: Shape) -> list[float]:
        """Along each axis, how many cells of a grid a box meets on average."""
        counts = []
        for length, period, total, stride, offset in zip(extent, unit, shape, self.strides, self.offsets):
            span, most = (length - 1) * stride + 1, min(length, -(-total // period))
            common = math.gcd(length * stride, period, offset)
            counts.append(most if span >= total else min(most, 1 + max(0, span - common) / period))
        return counts

    def share_elsewhere(self, held: Layout) -> float:
        """How much of what a device reads is on others, halos aside."""
        loop = self.layout
        if loop is None:
            return 0
        if len(held.owners) == 1:
            return float(not set(held.owners[0]).issuperset(loop.devices))
        local = [
            math.prod(
                1 if index.axes and index.step >= 0 and loop.grid[index.axes[0]] == parts else 1 / parts
                for index, parts in zip(access, held.grid)
            )
            for access in self.accesses
        ]
        return 1 - sum(local) / len(local)


def _offset(index: tuple) -> int:
    _, start, step, varies, _ = index
    return 0 if index == WHOLE else 1 if varies else start + (step < 0)


def _with_gaps(part: Shape, shape: Shape) -> Shape:
    """The box with what lies between its shortest runs."""
    cut = max((axis for axis in range(len(shape)) if part[axis] < shape[axis]), default=0)
    return (*part[:cut], *shape[cut:])


def _in_memory(part: Shape, block: Shape, itemsize: int, limits: Limits) -> Work:
    tuning = limits.tuning

    def reading(box: Shape) -> Work:
        nbytes, runs = math.prod(box) * itemsize, count_runs(box, block)
        misses = min(tuning.lines_until_prefetch * runs, max(runs, nbytes / tuning.line_bytes))
        return Work(memory_bytes=nbytes, misses=misses)

    return reading(part) if part == block else min(reading(part), reading(_with_gaps(part, block)), key=limits.cost)


def _on_disk(part: Shape, shape: Shape, itemsize: int, limits: Limits) -> tuple[float, float]:
    """The bytes and the seeks."""
    prices = limits.tuning.prices
    choices = ((math.prod(box) * itemsize, count_runs(box, shape)) for box in (part, _with_gaps(part, shape)))
    return min(choices, key=lambda each: each[0] * prices.file_bytes + each[1] * prices.seeks)


def reading_blocks(extent: Shape, block: Shape, layout: Layout, dtype: np.dtype, walk: Walk, limits: Limits) -> Work:
    """For an array that the devices hold."""
    shard, elsewhere = layout.largest_shard, walk.share_elsewhere(layout)
    block = tuple(max(1, min(pair)) for pair in zip(block, shard))
    part, nbytes = tuple(map(min, extent, block)), math.prod(extent) * dtype.itemsize
    count = math.prod(walk.touched(extent, block, layout.shape if elsewhere else tuple(map(max, shard, extent))))
    parts = math.prod(extent) / math.prod(part)
    work = _in_memory(part, block, dtype.itemsize, limits).times(parts)
    assembled, prices = min(1, count - 1) * (1 - elsewhere) * nbytes, limits.tuning.prices
    if walk.allows_seams and (in_parts := (count - 1) * prices.blocks) < assembled * prices.assembled_bytes:
        assembled = in_parts / prices.assembled_bytes  # seams make a subblock of each part instead
    work = work._replace(pieces=count, assembled_bytes=assembled)
    if spilled := limits.share_spilled(layout.shard_size * dtype.itemsize):
        size, seeks = _on_disk(part, block, dtype.itemsize, limits)
        work = work._replace(spilled_bytes=spilled * parts * size, seeks=spilled * parts * seeks)
    if elsewhere:
        cells = math.prod(-(-length // max(1, own)) for length, own in zip(extent, shard))
        work = work._replace(moved_bytes=elsewhere * nbytes, messages=elsewhere * cells)
    return work


def reading_file(extent: Shape, stored: StoredArray, walk: Walk, limits: Limits) -> Work:
    """With nothing in the cache of chunks."""
    itemsize, written = stored.stored_dtype.itemsize, math.prod(extent) * stored.dtype.itemsize
    if (chunks := stored.chunks) is None:
        part, shape = (tuple(own[axis] for axis in stored.order) for own in (extent, stored.file_shape))
        files = math.prod(extent) / math.prod(part := tuple(map(min, part, shape)))
        nbytes, seeks = _on_disk(part, shape, itemsize, limits)
        return Work(file_bytes=nbytes, seeks=seeks, pieces=_CALLS_TO_OPEN).times(files)._replace(memory_bytes=written)
    count = math.prod(walk.touched(extent, chunks, stored.shape))
    nbytes = min(count * math.prod(chunks), math.prod(stored.shape)) * itemsize
    return Work(memory_bytes=written, file_bytes=nbytes, coded_bytes=nbytes, seeks=count, pieces=_CALLS_TO_OPEN + count)


def writing_file(extent: Shape, shape: Shape, chunks: Shape | None, dtype: np.dtype) -> Work:
    nbytes = math.prod(extent) * dtype.itemsize
    if chunks is None:
        return Work(file_bytes=nbytes, seeks=count_runs(extent, shape), pieces=_CALLS_TO_OPEN)
    count = math.prod(extent) / math.prod(chunks)
    return Work(file_bytes=nbytes, coded_bytes=nbytes, seeks=count, pieces=count * _CALLS_TO_OPEN)
