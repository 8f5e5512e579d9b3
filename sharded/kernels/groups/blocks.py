"""Kernels on a block and the codes of its elements: the numbers of their groups, or -1 for those in none.

The codes broadcast against the block. A result has an axis for the groups, and then those that are not reduced.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sharded.kernels.groups.monoids import GroupMonoid, missing
from sharded.kernels.monoids import State, without_axes
from sharded.kernels.ordering.lookups import SearchSorted, Side, find_all
from sharded.kernels.ordering.networks import sorted_columns, suits_network
from sharded.kernels.ordering.quantiles import FiberQuantiles, QuantileRule
from sharded.kernels.points import group_starts, stable_order
from sharded.sharding.box import Shape, as_slices, blocks, fit_block, whole

_TILE = 1 << 17
_FEWEST_TILES = 8
"""So that the temporaries of a small block are in proportion to it."""
_TEMPORARIES = 12
"""The most arrays that a tile needs at once, of 8 bytes or of its own itemsize."""
_WIDE = 256
"""A row of so many elements repays a call of its own."""
_ORDER_BYTES = 48
"""What putting the codes in order takes for each."""


def _tile_size(elements: int) -> int:
    return min(_TILE, max(elements // _FEWEST_TILES, 256))


def _as_rows(axes: tuple[int, ...], codes: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
    """A code for each row, and the arrays as such rows. Where the codes differ along a row, each element is one."""
    shape = np.broadcast_shapes(codes.shape, *(x.shape for x in arrays))
    order = (*axes, *without_axes(tuple(range(len(shape))), axes))
    codes, shape = codes.transpose(order).astype(np.intp, copy=False), tuple(shape[axis] for axis in order)
    members, width = shape[: len(axes)], math.prod(kept := shape[len(axes) :])
    if math.prod(codes.shape[len(axes) :]) > 1:
        codes, members, width = codes * width + np.arange(width).reshape(kept), shape, 1
    codes = np.broadcast_to(codes.reshape(codes.shape[: len(members)]), members).reshape(-1)
    return [codes, *(np.broadcast_to(x.transpose(order), shape).reshape(-1, width) for x in arrays)]


def _stacks(codes: np.ndarray, width: int) -> Iterator[tuple[np.ndarray, np.ndarray, slice]]:
    """Tiles of whole groups of one size: their codes, the numbers of the rows of each in order, and some columns."""
    if not codes.size:
        return
    order = stable_order(codes - codes.min())
    bounds = group_starts(codes[order])
    bounds = bounds[codes[order[bounds[:-1]]].searchsorted(0) :]
    starts, sizes, tile = bounds[:-1], np.diff(bounds), _tile_size(codes.size * width)
    for size in np.unique(sizes).tolist():
        own = starts[sizes == size]
        for groups, columns in blocks(whole((len(own), width)), fit_block((len(own), width), tile // size)):
            members = order[own[groups.start : groups.stop, None] + np.arange(size)]
            yield codes[members[:, 0]], members, slice(columns.start, columns.stop)


@dataclass(frozen=True)
class Quantiles:
    """A statistic that needs each group whole. The result has a last axis for `q`."""

    rule: QuantileRule
    q: tuple[float, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.rule.dtype

    def fill(self, table: np.ndarray, codes: np.ndarray, rows: np.ndarray) -> None:
        kernel, q = FiberQuantiles(self.rule, 1), np.array(self.q)
        for groups, members, columns in _stacks(codes, rows.shape[1]):
            if suits_network(members.shape[1], len(groups) * (columns.stop - columns.start), rows.dtype):
                fibers = sorted_columns(rows[members.T, columns].reshape(members.shape[1], -1)).T
                table[groups, columns] = kernel.of_sorted(fibers, q).reshape(len(groups), -1, len(q))
            else:
                table[groups, columns] = np.moveaxis(kernel(rows[members, columns].swapaxes(1, 2), q), 0, -1)


Statistic = GroupMonoid | Quantiles


@dataclass(frozen=True)
class GroupKernel:
    """Takes the ascending numbers of the groups that are wanted, the codes, the block, and any positions."""

    statistic: Statistic
    axes: tuple[int, ...]
    itemsize: int
    """Of the block."""

    __name__ = "reduce groups"

    @property
    def last_axes(self) -> Shape:
        return (len(self.statistic.q),) if isinstance(self.statistic, Quantiles) else ()

    def __call__(self, groups: np.ndarray, codes: np.ndarray, x: np.ndarray, *positions: np.ndarray) -> np.ndarray:
        statistic, first = self.statistic, int(groups[0])
        shape = (int(groups[-1]) + 1 - first, *without_axes(x.shape, self.axes))
        codes = codes - first if first else codes
        if isinstance(statistic, Quantiles):
            result = np.full(shape + self.last_axes, missing(statistic.dtype))
            codes, rows = _as_rows(self.axes, codes, x)
            statistic.fill(result.reshape(-1, rows.shape[1], *self.last_axes), codes, rows)
        else:
            self.add(state := statistic.empty(shape), codes, x, *positions)
            result = statistic.finish(state)
        return result if len(result) == len(groups) else result[groups - first]

    def add(self, state: State, codes: np.ndarray, x: np.ndarray, *positions: np.ndarray) -> None:
        """Takes a block into the contiguous state of all the groups, a tile of rows at a time."""
        assert isinstance(self.statistic, GroupMonoid)
        grain = tuple(1 if axis in self.axes else length for axis, length in enumerate(x.shape))
        for box in blocks(whole(x.shape), fit_block(x.shape, _tile_size(x.size), grain)) if x.size else ():
            tiles = (
                each[tuple(part if length > 1 else slice(None) for part, length in zip(as_slices(box), each.shape))]
                for each in (codes, x, *positions)
            )
            own, *rows = _as_rows(self.axes, *tiles)
            if own.min() < 0:
                own, *rows = (each[own >= 0] for each in [own, *rows])
            if own.size:
                with np.errstate(all="ignore"):
                    self.statistic.add(tuple(part.reshape(-1, rows[0].shape[1]) for part in state), own, *rows)

    @property
    def result_bytes(self) -> int:
        """What a call takes for each element of its result, besides that."""
        return 0 if isinstance(self.statistic, Quantiles) else self.statistic.state_itemsize + 1

    def scratch_bytes(self, codes: Shape, block: Shape) -> int:
        """What a call takes for the elements of a block."""
        elements, width = math.prod(block), math.prod(without_axes(block, self.axes))
        tile = _TEMPORARIES * max(8, self.itemsize) * min(elements, _tile_size(elements))
        if isinstance(self.statistic, GroupMonoid):
            return max(tile, _TEMPORARIES * max(8, self.itemsize) * width)
        ordered = elements if math.prod(without_axes(codes, self.axes)) > 1 else elements // max(1, width)
        return tile * len(self.statistic.q) + ordered * (_ORDER_BYTES + 3 * self.itemsize) + elements * self.itemsize


@dataclass(frozen=True)
class GroupScan:
    """`ufunc.accumulate` within each group. Takes the wanted indices, and the codes and the block up to the last."""

    ufunc: np.ufunc
    axes: tuple[int]
    itemsize: int

    __name__ = "scan groups"
    result_bytes = 0

    def __call__(self, wanted: np.ndarray, codes: np.ndarray, x: np.ndarray) -> np.ndarray:
        codes, rows = _as_rows(self.axes, codes, x)
        out = np.empty(rows.shape, x.dtype)
        for _, members, columns in _stacks(codes, rows.shape[1]):
            stack = rows[members, columns]
            if stack.size // members.shape[1] < _WIDE:
                self.ufunc.accumulate(stack, axis=1, out=stack)
            else:  # NumPy would go down one column at a time
                for before, row in itertools.pairwise(stack.swapaxes(0, 1)):
                    self.ufunc(before, row, out=row)
            out[members, columns] = stack
        out = out.reshape(len(out), *without_axes(x.shape, self.axes))
        return out if len(out) == len(wanted) else out[wanted - (wanted[-1] + 1 - len(out))]

    def scratch_bytes(self, codes: Shape, block: Shape) -> int:
        elements = math.prod(block)
        return (2 * elements + _tile_size(elements)) * self.itemsize + math.prod(codes) * (_ORDER_BYTES + self.itemsize)


@dataclass(frozen=True)
class Encode:
    """For each label, the code of the interval that it is in. There is one more of those than there are edges."""

    side: Side

    def __call__(self, labels: np.ndarray, edges: np.ndarray, codes: np.ndarray) -> np.ndarray:
        finder = SearchSorted(self.side).finder([edges], labels.size, labels.size)
        out = np.empty(labels.shape, codes.dtype)
        for box in blocks(whole(labels.shape), fit_block(labels.shape, _tile_size(labels.size))):
            tile = labels[as_slices(box)].astype(edges.dtype, order="C")
            out[as_slices(box)] = codes.take(find_all(finder, tile, np.empty(tile.shape, np.intp)))
        return out
