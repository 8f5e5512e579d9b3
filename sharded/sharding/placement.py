"""A placement is a sharding as the graph keeps it: normalised to the array's rank, and interned."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Mapping, Sequence

from sharded.sharding.box import Shape
from sharded.sharding.layout import Layout, Owners, even_cuts
from sharded.sharding.mesh import Mesh, fleet_of

MeshAxes = tuple[str, ...]
"""The mesh axes that split one axis of an array, major first."""


class Placement:
    """Make these with `place`, so that equal placements are one object and hash by identity."""

    def __init__(self, mesh: Mesh, axes: tuple[MeshAxes, ...], committed: bool) -> None:
        self.mesh, self.axes, self.committed = mesh, axes, committed
        self.fleet = fleet_of(mesh)
        sizes = mesh.shape
        self.grid: Shape = tuple(math.prod(sizes[name] for name in names) for names in axes)
        self.is_split = math.prod(self.grid) > 1

    def __repr__(self) -> str:
        return f"Placement({self.mesh}, {self.axes}, committed={self.committed})"

    def with_axes(self, axes: Sequence[MeshAxes]) -> Placement:
        return place(self.mesh, tuple(axes), self.committed)

    @functools.cached_property
    def replicated(self) -> Mapping[int, Placement]:
        """On the same mesh with no axis split, by the number of axes."""
        return _Replicated(self.mesh, self.committed)

    @functools.cached_property
    def owners(self) -> list[list[int]]:
        """The device ids of each cell in row-major order, with replicas in the mesh's order."""
        used = [self.mesh.axis_names.index(name) for names in self.axes for name in names]
        unused = [axis for axis in range(len(self.mesh.axis_names)) if axis not in used]
        return self.mesh.device_ids.transpose(used + unused).reshape(math.prod(self.grid), -1).tolist()

    @functools.cached_property
    def sorted_owners(self) -> Owners:
        """As a layout has them. All layouts of the placement share these."""
        return tuple(tuple(sorted(devices)) for devices in self.owners)


class _Replicated(dict[int, Placement]):
    def __init__(self, mesh: Mesh, committed: bool) -> None:
        self._mesh, self._committed = mesh, committed

    def __missing__(self, ndim: int) -> Placement:
        return self.setdefault(ndim, place(self._mesh, ((),) * ndim, self._committed))


_interned: weakref.WeakValueDictionary[tuple, Placement] = weakref.WeakValueDictionary()
_interning = threading.Lock()


def place(mesh: Mesh, axes: tuple[MeshAxes, ...], committed: bool) -> Placement:
    key = (mesh, axes, committed)
    with _interning:
        if (placement := _interned.get(key)) is None:
            placement = _interned[key] = Placement(*key)
    return placement


def split_axes(mesh: Mesh, shape: Shape, among: Sequence[int] | None = None) -> tuple[MeshAxes, ...]:
    """The whole mesh on the first axis that is at least as long as the device count, else the longest."""
    among = range(len(shape)) if among is None else among
    longest = max(among, key=shape.__getitem__, default=None)
    chosen = next((axis for axis in among if shape[axis] >= mesh.size), longest)
    return tuple(mesh.axis_names if axis == chosen else () for axis in range(len(shape)))


@functools.lru_cache(maxsize=1024)
def default_placement(mesh: Mesh, shape: Shape, itemsize: int, committed: bool = False) -> Placement:
    """Where a new array goes: split if it is large, replicated if not."""
    large = math.prod(shape) * itemsize > fleet_of(mesh).split_above
    return place(mesh, split_axes(mesh, shape) if large else ((),) * len(shape), committed)


@functools.lru_cache(maxsize=1024)
def layout_of(placement: Placement, shape: Shape) -> Layout:
    cuts = [even_cuts(length, parts) for length, parts in zip(shape, placement.grid)]
    return Layout(cuts, placement.sorted_owners)
