"""Cuts a block into tiles that stay in cache, and merges the states of their folds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from sharded.kernels.monoids import Accumulator, State, without_axes
from sharded.kernels.program import Fold
from sharded.sharding.box import Box, Shape, shape_of

Runner = Callable[[Sequence[np.ndarray], Sequence[np.ndarray], Box, Shape], list[State]]
"""Takes operands, outs, their box and the global shape; returns a state for each fold."""

_CACHE_BYTES = 1 << 19
_FEWEST_ELEMENTS, _MOST_ELEMENTS = 1 << 13, 1 << 16
_SHAPES_KEPT = 16
_TRANSPOSED_WIDTH = 64
"""Neighbouring elements that a tile takes from an array whose contiguous axis is not the last."""


def tile_size(bytes_per_element: int) -> int:
    """The most elements in a tile. The floor keeps the cost of a NumPy call small beside its work."""
    size = min(max(_CACHE_BYTES // max(bytes_per_element, 1), _FEWEST_ELEMENTS), _MOST_ELEMENTS)
    return 1 << (size.bit_length() - 1)


class Scratch:
    """A reused buffer for each dtype, grown to the largest tile so far."""

    def __init__(self, dtypes: Sequence[np.dtype]) -> None:
        self._dtypes = dtypes
        self._capacity = 0
        self._buffers: list[np.ndarray] = []
        self._views: dict[Shape, list[np.ndarray]] = {}

    def shaped(self, tile: Shape) -> list[np.ndarray]:
        if tile not in self._views:
            size = math.prod(tile)
            if size > self._capacity or len(self._views) >= _SHAPES_KEPT:
                self._views.clear()
            if size > self._capacity:
                self._buffers.clear()
                self._buffers.extend(np.empty(size, dtype) for dtype in self._dtypes)
                self._capacity = size
            self._views[tile] = [buffer[:size].reshape(tile) for buffer in self._buffers]
        return self._views[tile]


def broadcast(shape: Shape, x: np.ndarray) -> np.ndarray:
    """`np.broadcast_to` for a shape that is known to suit, in a quarter of its time if the array is contiguous."""
    if not x.flags.c_contiguous or x.dtype.hasobject or not x.nbytes:
        return np.broadcast_to(x, shape)
    strides = [0] * (len(shape) - x.ndim) + [0 if n == 1 else step for n, step in zip(x.shape, x.strides)]
    view = np.ndarray(shape, x.dtype, x, 0, strides)
    view.setflags(write=False)
    return view


def densest_axis(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The axis along which neighbours lie closest in memory, or None if there is only one element."""
    moving = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1 and strides[axis]]
    return min(moving, key=lambda axis: abs(strides[axis]), default=None)


def _tile_shape(block: Shape, arrays: Sequence[np.ndarray], size: int) -> Shape:
    tile = [1] * len(block)
    for array in arrays:
        axis = densest_axis(array.shape, array.strides)
        if axis is not None and 0 not in array.strides and math.prod(tile) * _TRANSPOSED_WIDTH <= size:
            tile[axis] = min(block[axis], _TRANSPOSED_WIDTH)
    for axis in reversed(range(len(block))):
        tile[axis] = min(block[axis], size // (math.prod(tile) // tile[axis]))
    return tuple(tile)


class _FoldOverTiles:
    def __init__(self, fold: Fold, block: Shape) -> None:
        self._fold, self._block = fold, block
        self._kept = without_axes(tuple(range(len(block))), fold.axes)
        self._open: dict[tuple[int, ...], Accumulator] = {}
        self.state = tuple(np.empty(without_axes(block, fold.axes), dtype) for dtype in fold.monoid.state_dtypes)

    def add(self, tile: tuple[slice, ...], state: State) -> None:
        corner = tuple(tile[axis].start for axis in self._kept)
        if corner not in self._open:
            self._open[corner] = Accumulator(self._fold.monoid)
        self._open[corner].add(state)
        if all(tile[axis].stop >= self._block[axis] for axis in self._fold.axes):
            for whole, part in zip(self.state, self._open.pop(corner).result()):
                whole[tuple(tile[axis] for axis in self._kept)] = part


def run_in_tiles(
    runner: Runner,
    folds: Sequence[Fold],
    size: int,
    operands: Sequence[np.ndarray],
    outs: Sequence[np.ndarray],
    box: Box,
    shape: Shape,
) -> list[State]:
    block = shape_of(box)
    if math.prod(block) <= size:
        return runner(operands, outs, box, shape)
    operands = [broadcast(block, x) if x.ndim and x.shape != block else x for x in operands]
    extents = _tile_shape(block, [*outs, *operands], size)
    cuts = [[slice(at, at + step) for at in range(0, n, step)] for n, step in zip(block, extents)]
    # The first fold's axes go innermost, so that it has only one tile of states open at a time.
    order = sorted(range(len(block)), key=lambda axis: bool(folds) and axis in folds[0].axes)
    positions = [order.index(axis) for axis in range(len(block))]
    totals = [_FoldOverTiles(fold, block) for fold in folds]
    for permuted in itertools.product(*(cuts[axis] for axis in order)):
        tile = tuple([permuted[position] for position in positions])
        states = runner(
            [x[tile] if x.ndim else x for x in operands],
            [out[tile] for out in outs],
            tuple([span[cut] for span, cut in zip(box, tile)]),
            shape,
        )
        for total, state in zip(totals, states):
            total.add(tile, state)
    return [total.state for total in totals]


def state_bytes(folds: Sequence[Fold], block: Shape, size: int) -> int:
    """A bound on the states that are alive at once in `run_in_tiles`."""
    total = 0
    for fold in folds:
        kept = math.prod(without_axes(block, fold.axes))
        waiting = 0
        if math.prod(block) > size:
            depth = 1 if fold.monoid.exact else (math.prod(block) // kept).bit_length()
            waiting = depth * (min(kept, size) if fold.axes == folds[0].axes else kept)
        total += (kept + waiting) * fold.monoid.state_itemsize
    return total
