"""Measures what each local device really allocates: NumPy's arrays by tracemalloc, and the buffers of the pools.

It cannot see what C code allocates for itself, as LAPACK does, nor the pages of a mapped spill file.
"""

import contextlib
import threading
import tracemalloc
import weakref
from collections import Counter, deque

import pytest

import sharded as sh
from sharded.runtime import session
from sharded.runtime.device.worker import Worker
from sharded.runtime.memory.buffer_pool import BufferPool


class Meter:
    """tracemalloc has one count for the process, so the devices take turns, and each is charged for its own."""

    def __init__(self, owners):
        self.peak = 0
        """The most that one device has had at once."""
        self.stages = []
        """For each stage on each device: the stage, and the most that the device had above what it began with."""
        self._owners, self._buffers = owners, weakref.WeakSet()
        self._held, self._highest = Counter(), Counter()
        self._turn, self._device, self._traced = threading.Lock(), None, 0

    def _charge(self):
        """For what has been traced since the last call."""
        now, peak = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        if (device := self._device) is not None:
            self._highest[device] = max(self._highest[device], self._held[device] + peak - self._traced)
            self._held[device] += now - self._traced
            self.peak = max(self.peak, self._highest[device])
        self._traced = now

    def _add(self, device, nbytes):
        self._charge()
        self._held[device] += nbytes

    def _begin_turn(self, device):
        self._turn.acquire()
        self._charge()
        self._device = device

    def _end_turn(self):
        self._charge()
        device, self._device = self._device, None
        self._turn.release()
        return device

    def in_turn(self, method, worker, *args):
        self._begin_turn(worker.device)
        try:
            return method(worker, *args)
        finally:
            self._end_turn()

    def wait(self, method, *args):
        device = self._end_turn()
        try:
            method(*args)
        finally:
            self._begin_turn(device)

    def stage(self, method, worker, stage, *others):
        self._charge()
        before = self._highest[worker.device] = self._held[worker.device]
        method(worker, stage, *others)
        self._charge()
        self.stages.append((stage, self._highest[worker.device] - before))

    def take(self, method, pool, size):
        if (buffer := method(pool, size)) not in self._buffers:
            device = self._owners.get(pool, self._device)
            self._buffers.add(buffer)
            self._add(device, size)
            weakref.finalize(buffer, self._add, device, -size)
        return buffer


@contextlib.contextmanager
def metered(room=None):
    """Measures the runs within, which start with every block on disk.

    With `room`, the stores keep that many bytes of blocks, whatever the limit, and their pools keep no idle buffers.
    What a peer reads for a device then counts as that device's, as it would once it had come over a wire.
    """
    sh.stats()  # waits for what the devices are freeing, since this thread is about to change their stores
    stores = {worker.device: worker.store for worker in session.current().dispatcher.backend._workers}
    meter = Meter({store.pool: device for device, store in stores.items() if room is None})
    with pytest.MonkeyPatch.context() as patch:

        def intercept(kind, name, around):
            method = getattr(kind, name)
            patch.setattr(kind, name, lambda *args: around(method, *args))

        for store in stores.values():
            store.reserve(store.limits.memory)
            store.reserve(0)
            if room is not None:
                patch.setattr(type(store.limits), "room", lambda limits, scratch: room)
                patch.setattr(store.pool, "_returned", deque(maxlen=0))
        for name in ("run", "upload", "free"):
            intercept(Worker, name, meter.in_turn)
        intercept(Worker, "_wait", meter.wait)
        intercept(Worker, "_run_stage", meter.stage)
        intercept(BufferPool, "_take", meter.take)
        # With a table of its own: that of the process is rebuilt now and then, at a size that other libraries decide.
        patch.setattr(weakref, "finalize", type("finalize", (weakref.finalize,), {"_registry": {}}))
        tracemalloc.start()
        try:
            yield meter
        finally:
            tracemalloc.stop()
