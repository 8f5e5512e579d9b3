"""Devices that are threads of one process take turns at stages of one block.

NumPy lets go of the GIL in each call. If another thread wants it, every call then costs a switch of threads, which
takes far longer than a call on a small block, and evicts a larger one from the cache. So hardly more devices run than
there are cores, and only one runs brief stages. Each goes on until it must wait for a peer, while the others sleep.
A device with a process of its own always finds a turn free.
"""

from __future__ import annotations

import os
import threading
from threading import get_ident

from sharded.machine import usable_cores
from sharded.stages.stage import Duration

_PATIENCE = 0.05
"""The seconds without progress after which a device loses its turn: it may be stuck, or given up."""
_MOST_OVERLAPS = 4
"""How many brief stages in a row a device runs beside another's. A few between longer ones are not worth a switch."""


class Sleeper:
    """A thread that waits to be woken, and for a turn at stages of this duration."""

    __slots__ = ("bell", "duration", "thread")

    def __init__(self, duration: Duration) -> None:
        self.bell, self.thread, self.duration = threading.Lock(), get_ident(), duration
        self.bell.acquire()


class Turns:
    """Which threads run now, and which are next. That changes only when things run, never what they give."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._holders: dict[int, int] = {}
        """The threads that have a turn, each with its overlaps so far."""
        self._brief: int | None = None
        """The one of them that runs brief stages."""
        self._queue: list[Sleeper] = []
        self._progress = 0

    @property
    def mine(self) -> Duration:
        """What this thread has a turn for. Long stages need none."""
        thread = get_ident()
        return Duration.BRIEF if self._brief == thread else Duration.SHORT if thread in self._holders else Duration.LONG

    def before(self, duration: Duration) -> None:
        """Waits for a turn at a stage, if it needs one."""
        thread = get_ident()
        self._progress += 1
        if duration is Duration.BRIEF and self._brief == thread:
            return
        with self._lock:
            if duration is not Duration.LONG and self._keeps_turn(thread, duration):
                return
            self._leave(thread)
        if duration is not Duration.LONG:
            self.wake(sleeper := Sleeper(duration))
            self._sleep(sleeper)

    def leave(self) -> None:
        with self._lock:
            self._leave(get_ident())

    def sleep(self, sleeper: Sleeper) -> None:
        """Lets others have the turn until `wake` is called, which may have happened already."""
        with self._lock:
            if sleeper.bell.locked():
                self._leave(sleeper.thread)
        self._sleep(sleeper)

    def wake(self, sleeper: Sleeper) -> None:
        if sleeper.duration is Duration.LONG:
            sleeper.bell.release()
            return
        with self._lock:
            self._queue.append(sleeper)
            self._admit()

    def _keeps_turn(self, thread: int, duration: Duration) -> bool:
        if thread not in self._holders:
            return False
        if duration is Duration.BRIEF and self._brief is not None:
            self._holders[thread] += 1
            return self._holders[thread] <= _MOST_OVERLAPS
        self._holders[thread] = 0
        if duration is Duration.BRIEF:
            self._brief = thread
        elif self._brief == thread:
            self._brief = None
            self._admit()
        return True

    def _sleep(self, sleeper: Sleeper) -> None:
        seen, patience = self._progress, _PATIENCE
        while not sleeper.bell.acquire(timeout=-1 if sleeper.duration is Duration.LONG else patience):
            with self._lock:
                if self._queue and seen == self._progress:
                    self._holders.clear()
                    self._brief = None
                    self._admit()
                seen = self._progress
                patience = max(patience, _PATIENCE * len(self._queue) / 8)  # so that thousands do not all poll

    def _leave(self, thread: int) -> None:
        if self._holders.pop(thread, None) is not None:
            self._brief = None if self._brief == thread else self._brief
            self._admit()

    def _admit(self) -> None:
        """Gives the free turns to those that have waited longest."""
        while self._queue and len(self._holders) < self._count:
            ahead = self._queue[: 4 * self._count]
            fitting = (each for each in ahead if each.duration is not Duration.BRIEF or self._brief is None)
            if (sleeper := next(fitting, None)) is None:
                return
            self._queue.remove(sleeper)
            self._progress += 1
            self._holders[sleeper.thread] = 0
            if sleeper.duration is Duration.BRIEF:
                self._brief = sleeper.thread
            sleeper.bell.release()


TURNS = Turns(usable_cores() * 3 // 2)
"""One for the process, like the GIL. There are more turns than cores, since a thread may be waiting for that."""
os.register_at_fork(after_in_child=TURNS.reset)
