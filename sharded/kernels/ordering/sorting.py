"""Sorting within a block, and finding which parts of sorted runs hold a range of ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sharded.kernels.compiled.ir import is_representable
from sharded.kernels.compiled.routines.merging import Columns, merge_two
from sharded.kernels.compiled.routines.routine import can_compile

COMPILED_FROM = 1 << 18
_MOST_MERGED = 8
"""More runs than this are quicker to sort afresh than to merge in pairs."""


def sort_values(x: np.ndarray, axis: int = -1, out: np.ndarray | None = None) -> np.ndarray:
    """A stable sort, into `out`, which may be `x`.

    Equal numbers are mostly indistinguishable, and NumPy's unstable sort is far faster.
    """
    out = np.empty_like(x) if out is None else out
    if out is not x:
        out[...] = x
    if x.dtype.kind not in "iuf" or x.dtype.itemsize < 4:
        out.sort(axis, stable=True)
        return out
    fibers = np.moveaxis(out, axis, -1)
    zeros = fibers[is_zero] if x.dtype.kind == "f" and (is_zero := fibers == 0).any() else None
    fibers.sort()
    if zeros is not None:  # both signs of zero compare equal: put them back in their order
        fibers[fibers == 0] = zeros
    return out


def sort_order(x: np.ndarray, axis: int = -1) -> np.ndarray:
    """A stable argsort, from NumPy's far faster unstable one: ties are then put in order by a sort of integers."""
    if x.dtype.kind not in "iuf" or x.dtype.itemsize < 4 or not 64 < x.shape[axis] < 1 << 31:
        return np.argsort(x, axis, stable=True)
    fibers = np.moveaxis(x, axis, -1)
    order = np.argsort(fibers)
    keys = np.take_along_axis(fibers, order, -1)
    rises = (keys[..., 1:] != keys[..., :-1]) & (keys[..., :-1] == keys[..., :-1])  # NaNs come last, and tie
    del keys
    if not rises.all():
        ties = np.cumsum(rises, -1)
        ties <<= 32
        order[..., 1:] |= ties
        order.sort()
        order &= (1 << 32) - 1
    return np.moveaxis(order, -1, axis)


def sort_columns(
    blocks: Sequence[np.ndarray], axis: int, gives: Sequence[int | None], start: int = 0
) -> list[np.ndarray]:
    """The blocks of these numbers, sorted by the first block; for None, the indices, counted from `start`."""
    order = sort_order(blocks[0], axis)
    columns = [order if own is None else np.take_along_axis(blocks[own], order, axis) for own in gives]
    if start:
        order += start
    return columns


def merge_runs(runs: Sequence[Columns], wanted: slice) -> list[np.ndarray]:
    """A part of the stable merge of non-empty sorted runs. Each is its keys, and any arrays that move with them."""
    total = sum(len(run[0]) for run in runs)
    is_worthwhile = total >= COMPILED_FROM and len(runs) <= _MOST_MERGED
    if is_worthwhile and all(x.dtype.kind != "b" and is_representable(x.dtype) for x in runs[0]) and can_compile():
        while len(runs) > 1:
            runs = [merge_two(*runs[at : at + 2]) if at + 1 < len(runs) else runs[at] for at in range(0, len(runs), 2)]
        return [column[wanted] for column in runs[0]]
    keys, *payloads = map(np.concatenate, zip(*runs))
    few = len(runs) <= 4  # NumPy's stable sort merges those in linear time
    if payloads:
        order = (np.argsort(keys, stable=True) if few else sort_order(keys))[wanted]
        return [column[order] for column in (keys, *payloads)]
    if few:
        keys.sort(stable=True)
    return [(keys if few else sort_values(keys, out=keys))[wanted]]


@dataclass(frozen=True)
class SortFibers:
    """The kernel of a `Sort` whose fibers are whole."""

    axis: int
    gives: tuple[int | None, ...]

    __name__ = "sort"

    def __call__(self, *blocks: np.ndarray) -> np.ndarray | tuple[np.ndarray, ...]:
        if self.gives == (0,):
            return sort_values(blocks[0], self.axis)
        results = sort_columns(blocks, self.axis, self.gives)
        return tuple(results) if len(results) > 1 else results[0]


def _segment_ends(length: int, spacing: int) -> np.ndarray:
    """Where the segments of a run end. The last element of each is its sample."""
    return np.append(np.arange(spacing, length, spacing), length)


class RankFinder:
    """Bounds the ranks in the stable merge of some sorted runs, from their regular samples alone."""

    def __init__(self, samples: Sequence[np.ndarray], lengths: Sequence[int], spacing: int) -> None:
        self._lengths, self._spacing = np.array(lengths), spacing
        order = np.argsort(np.concatenate(samples), stable=True)
        self._runs = np.repeat(np.arange(len(samples)), list(map(len, samples)))[order]
        sizes = np.concatenate([np.diff(_segment_ends(length, spacing), prepend=0) for length in lengths])
        # At least this many elements come no later than each sample; each other run may add part of a segment.
        self._at_least = np.cumsum(sizes[order])
        self._slack = (len(samples) - 1) * (spacing - 1)

    def ranges(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """For each run, a range outside which every element ranks before `start` or from `stop` on."""
        before = int(np.searchsorted(self._at_least, start - self._slack, "right"))
        through = int(np.searchsorted(self._at_least, stop, "left"))
        first, last = (np.bincount(self._runs[:end], minlength=len(self._lengths)) for end in (before, through))
        return np.minimum(first * self._spacing, self._lengths), np.minimum((last + 1) * self._spacing, self._lengths)
