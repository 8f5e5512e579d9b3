"""Asking several peers side by side, and each device in another order, so that they do not all queue at one."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def rotation(device: int, owners: Sequence[int]) -> list[int]:
    """The order in which a device visits these: from itself if it is among them, and then round."""
    first = owners.index(device) if device in owners else device % max(1, len(owners))
    return [*range(first, len(owners)), *range(first)]


def in_window(requests: Iterable[Callable[[], T]], width: int) -> Iterator[T]:
    """The answers in order. Taking a request from the iterable sends it, and at most `width` are out at a time."""
    unsent = iter(requests)
    window = deque(itertools.islice(unsent, width))
    while window:
        answer = window.popleft()()
        window.extend(itertools.islice(unsent, 1))
        yield answer
