"""Narrowing a long fiber down to the elements near some ranks, by bounds that a sample gives."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

KINDS = "biufmM"
"""Of the dtypes whose comparisons agree with a sort, but for NaN."""
DEVIATIONS = 5
"""How far a sample's rank may be off. If it is further, the sieve only turns out to have been of no use."""
_TILE_BYTES = 1 << 19


def sample_size(windows: int, shard: float, block: int) -> int:
    """Four times the samples halve what passes the sieve, but every device sorts all of them."""
    return max(1, min(int((2 * windows * shard) ** (2 / 3)), block // 2))


def share_passed(windows: int, samples: int) -> float:
    """Of a fiber without ties, by narrow windows."""
    return min(1, windows * DEVIATIONS / math.sqrt(samples))


def sample_of(block: np.ndarray, start: int, length: int, size: int) -> np.ndarray:
    """A block's part in a random sample of `size` from a fiber of this length."""
    count = (start + len(block)) * size // length - start * size // length
    return block[np.random.default_rng(start).integers(len(block), size=count)]


class Sieve:
    """Ascending, disjoint windows of values that are likely to hold some ranges of ranks, from a sorted sample.

    `ends` counts the elements so far that lie below each window, and those that lie no higher than it.
    """

    def __init__(self, sample: np.ndarray, wanted: Sequence[range], length: int) -> None:
        numbers = sample[sample == sample]

        def place(rank: int, side: int) -> int:
            share = rank / length
            return round(share * len(sample) + side * DEVIATIONS * (math.sqrt(len(sample) * share * (1 - share)) + 3))

        self._windows: list[list] = []
        """The least and the greatest value of each. None is no bound, and only no upper bound lets NaN in."""
        for first, last in sorted((min(place(own.start, -1), len(numbers) - 1), place(own.stop, 1)) for own in wanted):
            low, high = (numbers[at] if 0 <= at < len(numbers) else None for at in (first, last))
            earlier = self._windows[-1][1] if self._windows else None
            if self._windows and (low is None or earlier is None or low <= earlier):
                self._windows[-1][1] = None if high is None or earlier is None else max(high, earlier)
            else:
                self._windows.append([low, high])
        self.ends = np.zeros((len(self._windows), 2), np.int64)

    def passed(self, block: np.ndarray) -> np.ndarray:
        """The positions of the elements that lie in any window."""
        size, found = _TILE_BYTES // max(8, block.itemsize), []
        for start in range(0, len(block), size):
            tile = block[start : start + size]
            is_inside = np.zeros(len(tile), bool)
            for (low, high), ends in zip(self._windows, self.ends):
                for side, (compare, bound) in enumerate([(np.less, low), (np.less_equal, high)]):
                    if bound is not None:
                        ends[side] += np.count_nonzero(is_under := compare(tile, bound))
                        is_inside ^= is_under
                    elif side:
                        ends[side] += len(tile)
                        np.logical_not(is_inside, out=is_inside)
            found.append(np.flatnonzero(is_inside) + start)
        return np.concatenate(found)


def ranks_within(ends: np.ndarray, wanted: Sequence[range]) -> list[range] | None:
    """The same ranges among the elements that passed a sieve, given all its counts; None if it has lost any."""
    windows = np.searchsorted(ends[:, 1], [own.stop for own in wanted])
    if any(at == len(ends) or own.start < ends[at, 0] for at, own in zip(windows, wanted)):
        return None
    dropped = (ends[:, 1] - np.cumsum(ends[:, 1] - ends[:, 0]))[windows].tolist()
    return [range(own.start - count, own.stop - count) for own, count in zip(wanted, dropped)]
