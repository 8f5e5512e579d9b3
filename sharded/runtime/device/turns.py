"""Devices that are threads of one process take turns at stages whose kernels are brief.

NumPy lets go of the GIL in each call. If another thread wants it, every call then costs a switch of threads, which
takes far longer than a call on a small block. So one device goes on until it must wait for a peer, or comes to larger
blocks, while the others sleep. A device with a process of its own always finds the turn free.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from threading import get_ident

from sharded.stages.ir import Stage

_PATIENCE = 0.05
"""The seconds for which a device may be in one stage before it loses the turn: it may be stuck, or given up."""


class Sleeper:
    """A thread that waits to be woken, and for the turn as well if it `wants_turn`."""

    __slots__ = ("bell", "thread", "wants_turn")

    def __init__(self, wants_turn: bool) -> None:
        self.bell, self.thread, self.wants_turn = threading.Lock(), get_ident(), wants_turn
        self.bell.acquire()


class Turns:
    """Which thread runs brief stages now, and which are next. It changes only when things run, never what they give."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._queue: deque[Sleeper] = deque()
        self._progress = 0

    @property
    def is_mine(self) -> bool:
        return self._holder == get_ident()

    def before(self, stage: Stage) -> None:
        """Takes the turn for a brief stage, and leaves it for any other."""
        if not stage.is_brief:
            self.leave()
            return
        if self._holder != get_ident():
            self.wake(sleeper := Sleeper(wants_turn=True))
            self._sleep(sleeper)
        self._progress += 1

    def leave(self) -> None:
        if self._holder == get_ident():
            with self._lock:
                if self._holder == get_ident():
                    self._pass_on()

    def sleep(self, sleeper: Sleeper) -> None:
        """Lets others have the turn until `wake` is called, which may have happened already."""
        with self._lock:
            if self._holder == sleeper.thread and sleeper.bell.locked():
                self._pass_on()
        self._sleep(sleeper)

    def wake(self, sleeper: Sleeper) -> None:
        if not sleeper.wants_turn:
            sleeper.bell.release()
            return
        with self._lock:
            self._queue.append(sleeper)
            if self._holder is None:
                self._pass_on()

    def _sleep(self, sleeper: Sleeper) -> None:
        seen, patience = self._progress, _PATIENCE
        while not sleeper.bell.acquire(timeout=patience if sleeper.wants_turn else -1):
            with self._lock:
                if self._queue and seen == self._progress:
                    self._pass_on()
                seen = self._progress
                patience = max(patience, _PATIENCE * len(self._queue) / 8)  # so that thousands do not all poll

    def _pass_on(self) -> None:
        self._progress += 1
        self._holder = self._queue[0].thread if self._queue else None
        if self._queue:
            self._queue.popleft().bell.release()


TURNS = Turns()
"""One for the process, like the GIL."""
os.register_at_fork(after_in_child=TURNS.reset)
