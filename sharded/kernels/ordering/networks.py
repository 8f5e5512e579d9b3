"""Sorts many short fibers side by side, where NumPy's sort would make a call for each."""

from __future__ import annotations

import functools

import numpy as np

_LONGEST = 20
_FIBERS_FOR_A_CALL = 2048


def suits_network(length: int, count: int, dtype: np.dtype) -> bool:
    return length <= _LONGEST and count >= _FIBERS_FOR_A_CALL and (dtype.kind in "iu" or dtype.char in "fd")


@functools.cache
def _exchanges(length: int) -> list[tuple[int, int]]:
    """Batcher's merge exchange."""
    pairs: list[tuple[int, int]] = []
    bits = [1 << bit for bit in reversed(range((length - 1).bit_length()))]
    for bit in bits:
        for distance, wanted in [(bit, 0), *((larger - bit, bit) for larger in bits if larger > bit)]:
            pairs += [(low, low + distance) for low in range(length - distance) if low & bit == wanted]
    return pairs


def sorted_columns(x: np.ndarray) -> np.ndarray:
    """A matrix with each column sorted, and NaN last. It overwrites `x`."""
    rows, spare = list(x), np.empty_like(x[0])
    for low, high in _exchanges(len(x)):
        np.fmin(rows[low], rows[high], out=spare)
        np.maximum(rows[low], rows[high], out=rows[high])
        rows[low], spare = spare, rows[low]
    return np.stack(rows)
