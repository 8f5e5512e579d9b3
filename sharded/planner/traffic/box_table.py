"""The boxes that devices ask of an array, as NumPy arrays, so that thousands of devices cost no Python loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sharded.sharding.box import Box, Shape
from sharded.sharding.index_map import IndexMap
from sharded.sharding.layout import Layout, Owners


class BoxTable(NamedTuple):
    """Row `i` is a box for `device[i]`. Along each axis it has `length` indices: `start`, `start + step`, ..."""

    device: np.ndarray
    start: np.ndarray
    length: np.ndarray
    step: np.ndarray

    def rows(self, chosen: np.ndarray) -> BoxTable:
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return BoxTable(*[column.take(chosen, axis=0) for column in self])

    def filled(self) -> BoxTable:
        """Without the empty boxes."""
        return self if self.length.all() else self.rows(self.length.all(axis=1))

    def distinct(self) -> BoxTable:
        """Each device's boxes once each."""
        if (self.device[1:] > self.device[:-1]).all():
            return self
        keys = np.column_stack([self.device, self.start, self.length, np.where(self.length > 1, self.step, 1)])
        order = np.lexsort(keys.T[::-1])
        return self.rows(order[np.diff(keys[order], axis=0, prepend=-1).any(axis=1)])

    def equals(self, other: BoxTable) -> np.ndarray:
        """For each row, whether both have the same box."""
        is_alike = (self.step == other.step) | (self.length == 1)
        return (is_alike & (self.start == other.start) & (self.length == other.length)).all(axis=1)

    def boxes(self) -> list[tuple[int, Box]]:
        columns = self.device, self.start, self.start + self.length * self.step, self.step
        return [(device, tuple(map(range, *spans))) for device, *spans in zip(*(own.tolist() for own in columns))]

    def mapped(self, index_map: IndexMap, shape: Shape) -> BoxTable:
        """`index_map.of_box` for each of these non-empty boxes."""
        start, length, step = np.ones((3, len(self.device), len(shape)), np.int64)
        for axis, own in enumerate(index_map):
            if own.axis is None or not (own.step or own.halo):
                start[:, axis], length[:, axis] = (own.start, 1) if own.varies is None else (0, shape[axis])
                continue
            first, count, stride = (column[:, own.axis] for column in self[1:])
            if own.halo:
                start[:, axis], length[:, axis] = first, (count - 1) * stride + 1 + own.halo
            else:
                start[:, axis] = own.start + own.step * (first if own.step > 0 else first + (count - 1) * stride)
                length[:, axis], step[:, axis] = count, abs(own.step) * stride
        return BoxTable(self.device, start, length, step)

    def clipped(self, low: np.ndarray, high: np.ndarray) -> BoxTable:
        """The part of each box that lies between two corners."""
        first = np.maximum(0, -((self.start - low) // self.step))
        last = np.minimum(self.length, -((self.start - high) // self.step))
        return self._replace(start=self.start + first * self.step, length=np.maximum(0, last - first))

    def overlap(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """How many elements of each box lie between two corners."""
        if (self.step == 1).all():  # division takes most of the time
            lengths = np.maximum(0, np.minimum(self.start + self.length, high) - np.maximum(self.start, low))
        else:
            lengths = self.clipped(low, high).length
        return _products(lengths)

    def elsewhere(self, layout: Layout) -> np.ndarray:
        """How many elements of each box its device would have to fetch."""
        held = holdings(layout)
        row = np.searchsorted(held.device, self.device).clip(max=len(held.device) - 1)
        own = self.overlap(held.low.take(row, axis=0), held.high.take(row, axis=0)) * (held.device[row] == self.device)
        return _products(self.length) - own

    def cells_met(self, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        """Along each axis, the first cell that each box reaches, and how many it spans."""
        first, last = np.empty_like(self.start), self.start + (self.length - 1) * self.step
        for axis, cuts in enumerate(map(np.array, layout.cuts)):
            first[:, axis] = np.searchsorted(cuts, self.start[:, axis], "right") - 1
            last[:, axis] = np.searchsorted(cuts, last[:, axis], "right") - 1
        return first, last - first + 1


def _products(lengths: np.ndarray) -> np.ndarray:
    """Of each row. NumPy is slow along so short an axis."""
    return functools.reduce(np.multiply, lengths.T, np.ones(len(lengths), np.int64))


class Holdings(NamedTuple):
    """A layout by ascending device: the number of its cell, and that cell's corners."""

    device: np.ndarray
    cell: np.ndarray
    low: np.ndarray
    high: np.ndarray


def _corners(layout: Layout, cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.empty((2, len(cell), len(layout.grid)), np.int64)
    for axis, cuts in enumerate(map(np.array, layout.cuts)):
        position = cell // math.prod(layout.grid[axis + 1 :]) % layout.grid[axis]
        low[:, axis], high[:, axis] = cuts[position], cuts[position + 1]
    return low, high


@functools.lru_cache(maxsize=256)
def holdings(layout: Layout) -> Holdings:
    device, cell = _by_device(layout.owners)
    return Holdings(device, cell, *_corners(layout, cell))


@functools.lru_cache(maxsize=64)
def _by_device(owners: Owners) -> tuple[np.ndarray, np.ndarray]:
    counts = np.array(list(map(len, owners)))
    device = np.array([each for devices in owners for each in devices])
    order = np.argsort(device)
    return device[order], np.repeat(np.arange(len(counts)), counts)[order]


@functools.lru_cache(maxsize=256)
def shards_of(layout: Layout) -> BoxTable:
    """Each device asks for its own shard, unless that is empty. Callers share the table."""
    held = holdings(layout)
    length = held.high - held.low
    return BoxTable(held.device, held.low, length, np.ones_like(length)).filled()


def unstrided(device: np.ndarray, start: np.ndarray, length: np.ndarray) -> BoxTable:
    return BoxTable(device, start, length, np.ones_like(length))


def from_boxes(boxes: Sequence[tuple[int, Box]], ndim: int) -> BoxTable:
    spans = [[(span.start, len(span), span.step) for span in box] for _, box in boxes]
    start, length, step = np.moveaxis(np.array(spans, np.int64).reshape(len(boxes), ndim, 3), 2, 0)
    return BoxTable(np.array([device for device, _ in boxes], np.int64), start, length, step)


def joined(parts: Sequence[BoxTable]) -> BoxTable:
    return parts[0] if len(parts) == 1 else BoxTable(*map(np.concatenate, zip(*parts)))
