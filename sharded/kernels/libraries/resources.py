"""What a device lends to the kernels on its thread: buffers for their results, and cores."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np
from threadpoolctl import LibController, ThreadpoolController

from sharded.sharding.box import Shape


class _Lent(threading.local):
    """Outside a device there are no cores to lend, and libraries keep their own settings."""

    def __init__(self) -> None:
        self.cores, self.thread = 0, threading.current_thread()
        self.empty: Callable[[Shape, np.dtype], np.ndarray] = np.empty
        self.checked: object = None
        """What BLAS's threads were last found right for. Only this loan trusts it, since users may change them."""


_LENT = _Lent()


@contextlib.contextmanager
def lending(cores: int, empty: Callable[[Shape, np.dtype], np.ndarray]) -> Iterator[None]:
    before = _LENT.cores, _LENT.empty
    _LENT.cores, _LENT.empty, _LENT.checked = cores, empty, None
    try:
        yield
    finally:
        _LENT.cores, _LENT.empty = before


def cores() -> int:
    return _LENT.cores or 1


def empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """A buffer that the device can store as a block without copying it."""
    return _LENT.empty(shape, dtype)


@functools.cache
def _blas_libraries(has_scipy: bool) -> list[LibController]:
    """SciPy brings a second one when it is loaded."""
    return ThreadpoolController().select(user_api="blas").lib_controllers


Counts = list[tuple[LibController, int]]


def _set_threads(library: LibController, count: int) -> None:
    # From version 3.8, threadpoolctl ignores every thread but the first to ask, until that one is cleared.
    clear = getattr(library, "clear_controlling_thread", lambda force: None)
    clear(force=True)
    library.set_num_threads(count)
    BLAS_THREADS.changes += 1
    clear(force=True)


def set_blas_threads(wanted: int) -> Counts:
    """For the whole process. Returns the counts that it changed."""
    libraries = _blas_libraries("scipy.linalg.cython_lapack" in sys.modules)
    before = [(library, count) for library in libraries if (count := library.get_num_threads()) != wanted]
    for library, _ in before:
        _set_threads(library, wanted)
    return before


def restore_blas_threads(before: Counts) -> None:
    while before:
        _set_threads(*before.pop())


class _BlasThreads:
    """A context in which BLAS has as many threads as the device has lent cores.

    That number changes the last bits of results, and is one for the whole process. So where devices are threads, a
    call waits for those that want another number. Entering again takes in a library that has since been loaded.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers: list[threading.Thread] = []
        self._wanted = self.changes = 0
        self._before: Counts = []

    def __enter__(self) -> None:
        while wanted := _LENT.cores:
            with self._lock:
                if wanted == self._wanted or not self._has_callers():
                    self._wanted = wanted
                    self._callers.append(_LENT.thread)
                    if _LENT.checked != (wanted, self.changes, len(sys.modules)):
                        self._before += set_blas_threads(wanted)
                        _LENT.checked = wanted, self.changes, len(sys.modules)
                    return
            time.sleep(2e-4)  # a thread that is given up at any line could leave a condition's waiters asleep

    def _has_callers(self) -> bool:
        self._callers = [each for each in self._callers if each.is_alive()]
        return bool(self._callers)

    def __exit__(self, error: type | None, *_: object) -> None:
        if not _LENT.cores:
            return
        with self._lock:
            self._callers.remove(_LENT.thread)
            if error is SystemExit:  # the run was given up, and the backend has since put back the user's setting
                self._before.clear()
            if self._before and not self._has_callers():
                restore_blas_threads(self._before)


BLAS_THREADS = _BlasThreads()
