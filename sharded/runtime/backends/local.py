"""Devices as threads of this process: the simulator."""

from __future__ import annotations

import ctypes
import os
import queue
import socket
import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from sharded.kernels.fused.copying import Copier
from sharded.kernels.libraries.resources import Counts, restore_blas_threads, set_blas_threads
from sharded.machine import usable_cores, usable_memory
from sharded.runtime.backend import COMPUTE_THREAD_PREFIX, DeviceInfo, Ticket, WorkerFactory
from sharded.runtime.protocol import FromDriver, Message, Parts, R

_HOUSEKEEPING = {each.__name__ for each in (FromDriver.free, FromDriver.close, FromDriver.progress, FromDriver.sweep)}
"""Not worth a thread, for a device that has never run anything."""
_FEW = 32
"""The calls of so many devices are quicker to look through than to keep track of."""
MOST_DEVICES = 1 << 16
"""Each takes some KiB and a share of every step, even if it never runs."""


class _Call(Ticket):
    def __init__(self, worker: object, message: Message) -> None:
        self._worker, self._message = worker, message
        self.done = False
        self.value: Any = None
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            self.value = self._message.deliver(self._worker)
        except BaseException as error:
            self.error = error
        del self._message  # and with it any array that it carried


def _check_count(devices: int) -> None:
    if devices > MOST_DEVICES:
        raise ValueError(
            f"devices={devices:,} is more than the {MOST_DEVICES:,} that the local backend simulates: "
            f"this machine has {usable_cores()} core(s), and one device for each is the fastest"
        )


def _one_of(devices: int) -> DeviceInfo:
    """A device with its share of this machine."""
    cores = usable_cores()
    return DeviceInfo(
        socket.gethostname(), os.getpid(), usable_memory() // min(devices, cores), max(1, cores // devices)
    )


class LocalBackend:
    """Runs each device on a thread that starts with its first work. `devices=None` asks for one for each core."""

    gives_views = True

    def __init__(self, factory: WorkerFactory, devices: int | None) -> None:
        count = devices or usable_cores()
        _check_count(count)
        self.devices = [_one_of(count)] * count
        self._workers = [factory(device, self.devices, self) for device in range(count)]
        self._queues: dict[int, queue.SimpleQueue[_Call | None]] = {}
        self._current: dict[int, tuple[int, _Call]] = {}
        """The thread and the call of each busy device."""
        self._lock = threading.RLock()
        self._finished = threading.Condition(self._lock)
        self._done: weakref.WeakSet[_Call] = weakref.WeakSet()
        """The finished calls whose results nobody has taken, so that a wait need not look at all the others."""
        self._running = 0
        self._blas_before: Counts = []

    def await_room(self, devices: int, memory: int, seconds: float) -> None:
        _check_count(len(self.devices) + devices)

    def resize(self, devices: int, factory: WorkerFactory, memory: int) -> None:
        infos = self.devices[:devices] + [_one_of(devices)] * (devices - len(self.devices))
        self._workers[devices:] = []
        self._workers += [factory(device, infos, self) for device in range(len(self._workers), devices)]
        self.devices = infos

    def request(self, device: int, message: Message[R]) -> R:
        return message.deliver(self._workers[device])

    def begin(self, device: int, message: Message[R]) -> Callable[[], R]:
        return lambda: self.request(device, message)

    def borrow(self, device: int, out: np.ndarray, message: Message[Parts], copy: Copier) -> bool:
        return False  # a request gives views already

    def submit(self, device: int, message: Message) -> _Call:
        if device not in self._queues:
            if message.method in _HOUSEKEEPING:
                return self.interject(device, message)
            calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
            self._start_thread(device, calls)
            self._queues[device] = calls  # last, in case of Ctrl-C
        call = _Call(self._workers[device], message)
        with self._finished:
            # BLAS has one setting for the process, so the user's own calls get all cores back between runs.
            if not self._running and len(self.devices) > 1:
                self._blas_before = set_blas_threads(self.devices[-1].cores)
            self._running += 1
            self._queues[device].put(call)
        return call

    def _start_thread(self, device: int, calls: queue.SimpleQueue[_Call | None]) -> None:
        name = f"{COMPUTE_THREAD_PREFIX}{device}"
        threading.Thread(target=self._serve, args=(device, calls), name=name, daemon=True).start()

    def _serve(self, device: int, calls: queue.SimpleQueue[_Call | None]) -> None:
        thread = threading.get_ident()
        while call := calls.get():
            self._current[device] = thread, call
            call.run()
            with self._lock:  # not the condition, whose Python code `give_up` could interrupt with the lock held
                if call.done:  # it was given up
                    return
                self._finish(device)
            del call

    def _finish(self, device: int) -> None:
        _, call = self._current.pop(device)
        self._note_done(call)
        self._running -= 1
        if not self._running:
            restore_blas_threads(self._blas_before)
        self._finished.notify_all()

    def _note_done(self, call: _Call) -> None:
        call.done = True
        if len(self.devices) > _FEW:
            self._done.add(call)

    def give_up(self, device: int) -> None:
        """No thread can be killed, so a new one takes over the worker. The old one ends when it next runs Python."""
        with self._finished:
            if device in self._current:
                thread = ctypes.c_ulong(self._current[device][0])
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
                self._finish(device)
                self._start_thread(device, self._queues[device])

    def interject(self, device: int, message: Message) -> _Call:
        call = _Call(self._workers[device], message)
        call.run()
        with self._lock:
            self._note_done(call)
        return call

    def wait(self, tickets: Collection[_Call], timeout: float | None) -> list[_Call]:
        def done() -> list[_Call]:
            if len(self.devices) <= _FEW or len(tickets) <= len(self._done):
                return [call for call in tickets if call.done]
            return [call for call in self._done if call in tickets]

        with self._finished:
            return self._finished.wait_for(done, timeout)

    def result(self, ticket: Any) -> Any:
        if not ticket.done:
            self.wait([ticket], None)
        if len(self.devices) > _FEW:
            with self._lock:
                self._done.discard(ticket)
        try:
            if ticket.error is not None:
                raise ticket.error
            return ticket.value
        finally:
            ticket.error = None  # its traceback leads back here, and the cycle would keep arrays alive

    def close(self) -> None:
        for calls in self._queues.values():
            calls.put(None)
