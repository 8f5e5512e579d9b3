"""What a device notes of its own time during a run that is being profiled."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np

from sharded.kernels.fused.copying import Copier
from sharded.runtime.backend import Peers
from sharded.runtime.protocol import FromPeer, Message, Parts, R, Span

MOST_WAITS = 1000
"""For one stage on one device. Later ones count only in the stage's totals."""


class Timeline:
    """Stands between a run and its peers, and times its stages and its waits for them."""

    def __init__(self, peers: Peers, totals: Callable[[], Counter[str]]) -> None:
        self.spans: list[Span] = []
        self._peers, self._totals = peers, totals
        self.gives_views = peers.gives_views
        self._waits = self._waited = 0

    @contextlib.contextmanager
    def stage(self, number: int) -> Iterator[None]:
        self._waits = self._waited = 0
        before, start = self._totals(), time.time_ns()
        yield
        details = {**(self._totals() - before), "waited_ms": self._waited / 1e6}
        self.spans.append(Span(start, time.time_ns(), number, details))

    def request(self, device: int, message: Message[R]) -> R:
        return self._timed(device, message, lambda: self._peers.request(device, message))

    def begin(self, device: int, message: Message[R]) -> Callable[[], R]:
        return functools.partial(self._timed, device, message, self._peers.begin(device, message))

    def _timed(self, device: int, message: Message[R], wait: Callable[[], R]) -> R:
        start = time.time_ns()
        answer = wait()
        is_parts = message.method in (FromPeer.take.__name__, FromPeer.records.__name__)
        arrays = [part for _, part in cast(Parts, answer)] if is_parts else [answer]
        self._note_wait(start, device, sum(getattr(each, "nbytes", 0) for each in arrays))
        return answer

    def borrow(self, device: int, out: np.ndarray, message: Message[Parts], copy: Copier) -> bool:
        start = time.time_ns()
        if filled := self._peers.borrow(device, out, message, copy):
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
