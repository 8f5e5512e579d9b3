"""Tells the draws of a generator that had no seed from those of one that had."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

UNSEEDED: deque[int] = deque(maxlen=4096)
"""The first word of each of the latest requests. An older draw is not refused, but still matches no other draft."""


def noted_as_unseeded(words: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    for pair in words:
        UNSEEDED.append(pair[0])
        yield pair
