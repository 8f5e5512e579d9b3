"""The driver's budget for the arrays that stay with it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

LITERAL_BYTES = 4096
"""An array up to this size counts as code: it travels with the programs that use it, and no budget covers it."""


class DriverMemory:
    """Counts buffers until they die. While the budget is used up, new arrays go to the devices."""

    def __init__(self, small_bytes: int = -1, budget: int = 0) -> None:
        self.small_bytes, self.budget = small_bytes, budget
        self.room = small_bytes
        """The size of the largest new array that may stay now."""
        self.used = self.sent = 0
        """The bytes that it has, and all those that runs have since needed on the devices."""
        self.arrivals = 0
        """Counts the times that values have come home, after which more may be computed here."""
        self.send: Callable[[Any], None] | None = None
        """Has the devices hold a node's value."""
        self._buffers: dict[int, tuple[weakref.ref, int]] = {}

    def count(self, value: np.ndarray) -> None:
        buffer = value.base if isinstance(value.base, np.ndarray) else value
        if (nbytes := buffer.nbytes) > LITERAL_BYTES and (key := id(buffer)) not in self._buffers:
            self._buffers[key] = weakref.ref(buffer, lambda _: self._add(-self._buffers.pop(key)[1])), nbytes
            self._add(nbytes)

    def _add(self, nbytes: int) -> None:
        self.used += nbytes
        self.room = self.small_bytes if self.used < self.budget else min(self.small_bytes, LITERAL_BYTES)
