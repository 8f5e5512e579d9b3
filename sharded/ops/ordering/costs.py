"""The work that ordering takes on one device, by which an operation chooses among its algorithms."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

from sharded.stages.cost import Work
from sharded.stages.limits import Limits

T = TypeVar("T")
Algorithm = tuple[Work, Callable[[], T]]
"""Its work, and the function that records it."""


def cheapest(limits: Limits, algorithms: Iterable[Algorithm[T]]) -> T:
    return min(algorithms, key=lambda each: limits.cost(each[0]))[1]()


def in_blocks(limits: Limits, elements: float, itemsize: int) -> Work:
    """A loop that reads this many elements."""
    return Work(memory_bytes=elements * itemsize, blocks=math.ceil(elements / limits.elements(itemsize)))


def storing(limits: Limits, elements: float, itemsize: int) -> Work:
    """Storing them, and reading them back."""
    spilled = 0 if limits.fits(int(elements * itemsize)) else 2 * elements * itemsize
    return in_blocks(limits, elements, itemsize).times(2).plus(Work(spilled_bytes=spilled))


def halving(limits: Limits, elements: float, length: float) -> Work:
    """Sorting elements in fibers of this length, or searching for each in such a fiber."""
    return Work(additions=elements * limits.tuning.sort_cost * math.log2(1 + length))


def shuffling(limits: Limits, elements: float, itemsize: int, devices: int) -> Work:
    """A stage in which each device stores this many elements as pieces, and makes its result of everyone's."""
    messages = (devices - 1) * (1 + math.ceil(elements / limits.elements(itemsize)))
    exchange = Work(moved_bytes=elements * itemsize * (1 - 1 / devices), messages=messages)
    return storing(limits, elements, itemsize).times(2).plus(exchange)
