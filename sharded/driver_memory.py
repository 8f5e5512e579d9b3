"""The driver's budget for the arrays that stay with it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

LITERAL_BYTES = 4096
"""An array up to this size counts as code: it travels with the programs that use it, and no budget covers it."""


def trimmed(value: np.ndarray) -> np.ndarray:
    """The value, or a copy if it is a view that would keep a much larger buffer alive."""
    return value.copy("K") if type(value.base) is np.ndarray and 4 * value.nbytes < value.base.nbytes else value


class WeakKey(weakref.ref):
    """A weak reference that is a key by itself. With its dict's `pop` as the callback, it leaves it for free."""

    __slots__ = ()
    __hash__, __eq__ = object.__hash__, object.__eq__


class DriverMemory:
    """Counts buffers until they die. While the budget is used up, new arrays go to the devices."""

    def __init__(self, small_bytes: int = -1, budget: int = 0) -> None:
        self.small_bytes, self.budget = small_bytes, budget
        self.room = small_bytes
        """The size of the largest new array that may stay now. It may be too low until `recount` is called."""
        self.sent = 0
        """All the bytes that runs have needed on the devices."""
        self.arrivals = 0
        """Counts the times that values have come home, after which more may be computed here."""
        self.send: Callable[[Any], None] | None = None
        """Has the devices hold a node's value."""
        self._buffers: dict[WeakKey, int] = {}
        self._forget = self._buffers.pop
        self._left, self._counted = budget, 0

    @property
    def used(self) -> int:
        return sum(self._buffers.copy().values())

    def count(self, value: np.ndarray) -> None:
        buffer = value.base if type(value.base) is np.ndarray else value
        if (nbytes := buffer.nbytes) > LITERAL_BYTES and not weakref.getweakrefcount(buffer):
            self._buffers[WeakKey(buffer, self._forget)] = nbytes
            self._left -= nbytes
            if self._left <= 0:
                self._counted = -1
                self.recount()

    def receive(self, fetched: Iterable[tuple[Any, np.ndarray]]) -> None:
        """Gives nodes the values that have come home."""
        for node, value in fetched:
            self.count(value)
            node.value = value
        self.arrivals += 1

    def recount(self) -> None:
        if self._left <= 0 and self._counted != len(self._buffers):
            self._left, self._counted = self.budget - self.used, len(self._buffers)
            self.room = self.small_bytes if self._left > 0 else min(self.small_bytes, LITERAL_BYTES)
