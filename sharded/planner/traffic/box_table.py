"""The boxes that devices ask of an array, as NumPy arrays, so that thousands of devices cost no Python loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sharded.sharding.box import Box
from sharded.sharding.layout import Layout


class BoxTable(NamedTuple):
    """Row `i` is a box for `device[i]`. Along each axis it has `length` indices: `start`, `start + step`, ..."""

    device: np.ndarray
    start: np.ndarray
    length: np.ndarray
    step: np.ndarray

    def rows(self, chosen: np.ndarray) -> BoxTable:
        return BoxTable(*(column[chosen] for column in self))

    def overlap(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """How many elements of each box lie between two corners."""
        first = np.maximum(0, -((self.start - low) // self.step))
        last = np.minimum(self.length, -((self.start - high) // self.step))
        return np.maximum(0, last - first).prod(axis=1)

    def elsewhere(self, layout: Layout) -> np.ndarray:
        """How many elements of each box its device would have to fetch."""
        held = holdings(layout)
        row = np.searchsorted(held.device, self.device).clip(max=len(held.device) - 1)
        own = self.overlap(held.low[row], held.high[row]) * (held.device[row] == self.device)
        return self.length.prod(axis=1) - own

    def cells_met(self, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        """Along each axis, the first cell that each box reaches, and how many it spans."""
        first, last = np.empty_like(self.start), self.start + (self.length - 1) * self.step
        for axis, cuts in enumerate(map(np.array, layout.cuts)):
            first[:, axis] = np.searchsorted(cuts, self.start[:, axis], "right") - 1
            last[:, axis] = np.searchsorted(cuts, last[:, axis], "right") - 1
        return first, last - first + 1


class Holdings(NamedTuple):
    """A layout by ascending device: the number of its cell, and that cell's corners."""

    device: np.ndarray
    cell: np.ndarray
    low: np.ndarray
    high: np.ndarray


def corners(layout: Layout, cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.empty((2, len(cell), len(layout.grid)), np.int64)
    for axis, cuts in enumerate(map(np.array, layout.cuts)):
        position = cell // math.prod(layout.grid[axis + 1 :]) % layout.grid[axis]
        low[:, axis], high[:, axis] = cuts[position], cuts[position + 1]
    return low, high


@functools.lru_cache(maxsize=256)
def holdings(layout: Layout) -> Holdings:
    counts = np.array(list(map(len, layout.owners)))
    device = np.array([each for owners in layout.owners for each in owners])
    order = np.argsort(device)
    cell = np.repeat(np.arange(len(counts)), counts)[order]
    return Holdings(device[order], cell, *corners(layout, cell))


def shards_of(layout: Layout) -> BoxTable:
    """Each device asks for its own shard, unless that is empty."""
    held = holdings(layout)
    length = held.high - held.low
    return BoxTable(held.device, held.low, length, np.ones_like(length)).rows(length.all(axis=1))


def unstrided(device: np.ndarray, start: np.ndarray, length: np.ndarray) -> BoxTable:
    return BoxTable(device, start, length, np.ones_like(length))


def from_boxes(boxes: Sequence[tuple[int, Box]], ndim: int) -> BoxTable:
    spans = [[(span.start, len(span), span.step) for span in box] for _, box in boxes]
    start, length, step = np.moveaxis(np.array(spans, np.int64).reshape(len(boxes), ndim, 3), 2, 0)
    return BoxTable(np.array([device for device, _ in boxes], np.int64), start, length, step)


def joined(parts: Sequence[BoxTable]) -> BoxTable:
    return BoxTable(*map(np.concatenate, zip(*parts)))
