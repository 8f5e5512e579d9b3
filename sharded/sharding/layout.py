"""A layout says where an array is cut and which devices hold each cell."""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np

from sharded.sharding.box import Box, Shape, fit_block, intersect, size_of, split

Owners = tuple[tuple[int, ...], ...]

_interned: weakref.WeakValueDictionary[tuple, Layout] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def even_cuts(length: int, parts: int, grain: int = 1) -> tuple[int, ...]:
    """Cuts as `np.array_split` makes them, counted in units of `grain`."""
    size, longer = divmod(-(-length // grain), parts)
    return tuple(min(length, grain * (part * size + min(part, longer))) for part in range(parts + 1))


class Layout:
    """A grid of cells, each held in full by one or more devices. A device holds at most one cell.

    Equal layouts are one object, so that comparing them takes no loop over the devices.
    """

    cuts: tuple[tuple[int, ...], ...]
    owners: Owners
    """Device ids for each cell, in row-major order."""
    grid: Shape
    shape: Shape
    _hash: int

    def __new__(cls, cuts: Sequence[Sequence[int]], owners: Sequence[Sequence[int]]) -> Layout:
        key = tuple(map(tuple, cuts)), _shared(tuple(map(tuple, owners)))
        with _interning:
            if (self := _interned.get(key)) is None:
                self = super().__new__(cls)
                (self.cuts, self.owners), self._hash = key, hash(key)
                self.grid = tuple(len(points) - 1 for points in self.cuts)
                self.shape = tuple(points[-1] for points in self.cuts)
                _interned[key] = self
        return self

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple:
        return Layout, (self.cuts, self.owners)

    def __repr__(self) -> str:
        return f"Layout(cuts={self.cuts}, owners={self.owners})"

    def cells(self) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
        """The coordinates and the owners of every cell."""
        return zip(itertools.product(*map(range, self.grid)), self.owners)

    def cell_box(self, cell: Sequence[int]) -> Box:
        return tuple(range(points[i], points[i + 1]) for points, i in zip(self.cuts, cell))

    def cell_owners(self, cell: Sequence[int]) -> tuple[int, ...]:
        flat = 0
        for i, parts in zip(cell, self.grid):
            flat = flat * parts + i
        return self.owners[flat]

    @cached_property
    def boxes(self) -> dict[int, Box]:
        """The shard of each device, empty ones included."""
        boxes = itertools.product(*(map(range, points, points[1:]) for points in self.cuts))
        return {device: box for box, owners in zip(boxes, self.owners) for device in owners}

    @cached_property
    def replicas(self) -> dict[int, tuple[int, ...]]:
        """For each device, all the owners of its cell."""
        return {device: owners for owners in self.owners for device in owners}

    @cached_property
    def devices(self) -> tuple[int, ...]:
        return _devices_of(self.owners)

    @cached_property
    def device_set(self) -> frozenset[int]:
        return set_of(self.devices)

    @cached_property
    def filled_owners(self) -> list[tuple[int, ...]]:
        """The owners of each cell that is not empty."""
        return [owners for owners in self.owners if all(self.boxes[owners[0]])]

    @cached_property
    def largest_shard(self) -> Shape:
        return tuple(max(b - a for a, b in itertools.pairwise(points)) for points in self.cuts)

    @cached_property
    def shard_size(self) -> int:
        return math.prod(self.largest_shard)

    def locate(self, box: Box) -> Iterator[tuple[Box, tuple[int, ...]]]:
        """The parts of a box that lie in different cells, each with its owners."""
        return ((part, self.cell_owners(cell)) for cell, part in split(box, self.cuts))

    def count_elsewhere(self, box: Box, device: int) -> int:
        """How many elements of a box a device would have to fetch."""
        own = self.boxes.get(device)
        return size_of(box) - (0 if own is None else size_of(intersect(box, own)))

    def as_period(self, extent: Shape) -> Shape:
        """Blocks are cut at multiples of their shape, so an axis that needs no cut gets the array's own length."""
        spans = zip(extent, self.largest_shard, self.shape)
        return tuple(own if own < shard else max(1, length) for own, shard, length in spans)

    def standard_block(self, elements: int) -> Shape:
        return self.as_period(fit_block(self.largest_shard, elements))

    def with_cuts(self, cuts: Sequence[Sequence[int]]) -> Layout:
        return _with_cuts(self, tuple(map(tuple, cuts)))

    def select_axes(self, axes: Sequence[int | None], shape: Shape) -> Layout:
        """The layout of an array whose axis `i` follows our axis `axes[i]`, or is uncut if that is None.

        Cells that differ only along our other axes become replicas of one cell.
        """
        return _selected(self, tuple(axes), shape)

    def axis_to_divide(self, count: int) -> int:
        """The first along which the shards divide evenly, since that gives whole rows, or else the longest."""
        shard = self.largest_shard
        even = (axis for axis, length in enumerate(shard) if not length % count)
        return next(even, max(range(len(shard)), key=shard.__getitem__))

    def divided(self, axis: int, owners: np.ndarray) -> Layout:
        """Each cell cut into shares along an axis. `owners[cell, share]` has the devices that hold each."""
        _, count, replicas = owners.shape
        bounds = itertools.pairwise(self.cuts[axis])
        finer = [start + cut for start, stop in bounds for cut in even_cuts(stop - start, count)[:-1]]
        owners = np.moveaxis(owners.reshape(*self.grid, count, replicas), -2, axis + 1).reshape(-1, replicas)
        return Layout([*self.cuts[:axis], [*finer, self.shape[axis]], *self.cuts[axis + 1 :]], owners.tolist())

    def without_replicas(self) -> Layout:
        return Layout(self.cuts, [owners[:1] for owners in self.owners])


# A plan derives the same few layouts again and again, and each takes a loop over the devices.


@lru_cache(maxsize=64)
def _shared(owners: Owners) -> Owners:
    return owners


@lru_cache(maxsize=64)
def set_of(devices: tuple[int, ...]) -> frozenset[int]:
    """Equal ones are mostly one object, which is quick to compare."""
    return frozenset(devices)


def united(sets: Collection[frozenset[int]]) -> frozenset[int]:
    """The largest of some sets of devices, if it has the others."""
    largest = max(sets, key=len, default=frozenset[int]())
    others = [own for own in set(sets) if own is not largest and not own <= largest]
    return largest.union(*others) if others else largest


@lru_cache(maxsize=64)
def _devices_of(owners: Owners) -> tuple[int, ...]:
    return tuple(sorted(itertools.chain.from_iterable(owners)))


@lru_cache(maxsize=512)
def _with_cuts(layout: Layout, cuts: tuple[tuple[int, ...], ...]) -> Layout:
    return Layout(cuts, layout.owners)


@lru_cache(maxsize=1024)
def _selected(layout: Layout, axes: tuple[int | None, ...], shape: Shape) -> Layout:
    cuts = [(0, length) if axis is None else layout.cuts[axis] for axis, length in zip(axes, shape)]
    cut = [axis for axis, parts in enumerate(layout.grid) if parts > 1]
    kept = tuple(cut.index(axis) for axis in axes if axis in cut)
    return Layout(cuts, _owners_along(layout.owners, tuple(layout.grid[axis] for axis in cut), kept))


@lru_cache(maxsize=64)
def _owners_along(owners: Owners, grid: Shape, axes: tuple[int, ...]) -> Owners:
    merged: dict[Shape, list[int]] = {cell: [] for cell in itertools.product(*(range(grid[axis]) for axis in axes))}
    for cell, devices in zip(itertools.product(*map(range, grid)), owners):
        merged[tuple([cell[axis] for axis in axes])] += devices
    return tuple(tuple(sorted(devices)) for devices in merged.values())


def spread(shape: Shape, devices: Sequence[int], axes: Sequence[int], grain: Shape | None = None) -> Layout:
    """Splits one of `axes` over the devices, in whole grains: the first that has a grain for each of them.

    With no axis to split, the first device gets everything.
    """
    grain = grain or (1,) * len(shape)
    cuts = [(0, length) for length in shape]
    if not axes:
        return Layout(cuts, [devices[:1]])
    grains = {axis: -(-shape[axis] // grain[axis]) for axis in axes}
    axis = next((axis for axis in axes if grains[axis] >= len(devices)), max(axes, key=grains.__getitem__))
    divided = even_cuts(shape[axis], len(devices), grain[axis])
    return Layout([*cuts[:axis], divided, *cuts[axis + 1 :]], [(device,) for device in devices])
