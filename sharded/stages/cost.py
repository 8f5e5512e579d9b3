"""The one cost by which the planner, and an operation with several algorithms, choose among candidates."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple


class Work(NamedTuple):
    """Amounts of each kind of work on one device. `Tuning.prices` is a `Work` too: the nanoseconds for one of each."""

    additions: float = 0
    """Elementwise arithmetic, in the units of `Kernel.cost`."""
    flops: float = 0
    """In matrix products."""
    memory_bytes: float = 0
    """Read from or written to memory in order, beyond the caches."""
    assembled_bytes: float = 0
    """Copied only to make one box of the parts of several stored blocks."""
    misses: float = 0
    """Jumps to a place in memory that no cache has: a shuffled index, or the start of a short row."""
    file_bytes: float = 0
    """Read or written."""
    coded_bytes: float = 0
    """Of chunks that are decoded or encoded."""
    spilled_bytes: float = 0
    """Written to spill files, or read back."""
    seeks: float = 0
    """Separate reads or writes on a disk."""
    moved_bytes: float = 0
    """Received from other devices."""
    messages: float = 0
    """Waits for another device."""
    pieces: float = 0
    """Calls of a kernel, and parts of a box that are copied one by one."""
    blocks: float = 0

    def plus(self, *others: Work) -> Work:
        return total([self, *others])

    def times(self, factor: float) -> Work:
        return tuple.__new__(Work, [amount * factor for amount in self])

    def cost(self, prices: Work) -> float:
        """In nanoseconds."""
        return sum(map(operator.mul, self, prices))


def total(works: Sequence[Work]) -> Work:
    return works[0] if len(works) == 1 else Work._make(map(sum, zip(*works))) if works else Work()
