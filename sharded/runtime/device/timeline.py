"""What a device notes of its own time during a run that is being profiled."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

MOST_WAITS = 1000
"""For one stage on one device. Later ones count only in the stage's totals."""


class Span(NamedTuple):
    """Times are nanoseconds of the wall clock, which is the only one that hosts have in common."""

    start: int
    end: int
    what: int | str
    """The number of a stage, or else a name."""
    details: dict[str, Any]


class Timeline:
    def __init__(self, totals: Callable[[], Counter[str]]) -> None:
        self.spans: list[Span] = []
        self._totals = totals
        self._waits = self._waited = 0

    @contextlib.contextmanager
    def stage(self, number: int) -> Iterator[None]:
        self._waits = self._waited = 0
        before, start = self._totals(), time.time_ns()
        yield
        details = {**(self._totals() - before), "waited_ms": self._waited / 1e6}
        self.spans.append(Span(start, time.time_ns(), number, details))

    def request(self, send: Callable[..., Any], device: int, method: str, *args: Any) -> Any:
        """Makes a call to a peer, which lasts until that has the answer."""
        start = time.time_ns()
        answer = send(device, method, *args)
        self._note_wait(start, device, getattr(answer, "nbytes", 0))
        return answer

    def borrow(self, fill: Callable[..., bool], device: int, out: np.ndarray, *args: Any) -> bool:
        start = time.time_ns()
        if filled := fill(device, out, *args):
            self._note_wait(start, device, out.nbytes)
        return filled

    def _note_wait(self, start: int, device: int, nbytes: int) -> None:
        end = time.time_ns()
        self._waits += 1
        self._waited += end - start
        if self._waits <= MOST_WAITS:
            self.spans.append(
                Span(start, end, "fetch" if nbytes else "wait for peer", {"peer": device, "bytes": nbytes})
            )
