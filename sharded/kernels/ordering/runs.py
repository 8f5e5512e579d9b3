"""Merging sorted runs, and finding which parts of them hold a range of ranks."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

import numpy as np

from sharded.kernels.compiled.ir import is_representable
from sharded.kernels.compiled.routines.merging import Columns, merge_two
from sharded.kernels.compiled.routines.routine import can_compile
from sharded.kernels.ordering.sorting import Allocator, sort_columns

COMPILED_FROM = 1 << 18
_MOST_MERGED = 8
"""More runs than this are quicker to sort afresh than to merge in pairs."""


def merge_runs(runs: Sequence[Columns], ranks: range, empty: Allocator = np.empty) -> list[np.ndarray]:
    """Some ranks of the stable merge of sorted runs. Each is its keys, and any arrays that move with them."""
    is_worthwhile = sum(len(run[0]) for run in runs) >= COMPILED_FROM and len(runs) <= _MOST_MERGED
    is_plain = all(x.dtype.kind != "b" and is_representable(x.dtype) for x in runs[0])
    if len(runs) == 1:
        return [column[ranks.start : ranks.stop] for column in runs[0]]
    if not (is_worthwhile and is_plain and can_compile()):
        return sort_columns(list(map(np.concatenate, zip(*runs))), 0, range(len(runs[0])), ranks, empty)
    while len(runs) > 2:
        pairs = [runs[at : at + 2] for at in range(0, len(runs), 2)]
        runs = [_merged(pair[0], pair[1], empty) if len(pair) == 2 else pair[0] for pair in pairs]
    first, second = runs
    start, stop = (_from_first(first[0], second[0], rank) for rank in (ranks.start, ranks.stop))
    return _merged([x[start:stop] for x in first], [x[ranks.start - start : ranks.stop - stop] for x in second], empty)


def _from_first(first: np.ndarray, second: np.ndarray, count: int) -> int:
    """How many of this many least elements come from the first run."""

    def is_enough(taken: int) -> bool:
        left_out, last = first[taken], second[count - taken - 1]
        return bool(last == last and not left_out <= last)

    return bisect.bisect_left(
        range(count + 1), True, max(0, count - len(second)), min(count, len(first)), key=is_enough
    )


def _merged(first: Columns, second: Columns, empty: Allocator) -> list[np.ndarray]:
    if not len(first[0]) or not len(second[0]):
        return list(first if len(first[0]) else second)
    outs = [empty((len(first[0]) + len(second[0]),), x.dtype) for x in first]
    merge_two(first, second, outs)
    return outs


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
