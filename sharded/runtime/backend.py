"""What the scheduler needs from a set of devices, and what a device needs from its peers."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, runtime_checkable

import numpy as np

from sharded.kernels.fused.copying import Copier
from sharded.runtime.protocol import Message, Parts, R

COMPUTE_THREAD_PREFIX = "sharded-device-"


class Ticket(Generic[R]):
    """A call in progress, whose answer will be an `R`."""


@dataclass(frozen=True)
class DeviceInfo:
    """Where one device runs, and what its host can give it."""

    host: str
    pid: int
    memory: int
    """This device's share of its host's memory, in bytes."""
    cores: int
    """This device's share of its host's cores, at least 1."""


class DeviceLostError(RuntimeError):
    """A device died or cannot be reached."""

    def __init__(self, device: int, cause: str) -> None:
        super().__init__(device, cause)
        self.device, self.cause = device, cause

    def __str__(self) -> str:
        return f"device {self.device} was lost: {self.cause}"


class DataLostError(RuntimeError):
    """An array went with a lost device, and cannot be made again. Other arrays stay usable."""


class NotYet(BaseException):
    """What a worker raises instead of waiting, on a thread that `parks`. The message is delivered again later."""

    def __init__(self, subscribe: Callable[[Callable[[], None]], Callable[[], object]]) -> None:
        self.subscribe = subscribe
        """Takes what to call once it is time, and returns what cancels that."""


class _Thread(threading.local):
    parks = False
    """Whether it serves many peers, and so must wait for none."""


THIS_THREAD = _Thread()


class Peers(Protocol):
    """How a device reaches the others."""

    gives_views: bool
    """Whether they share its process, so that a request copies nothing."""

    def request(self, device: int, message: Message[R]) -> R:
        """Delivers a message beside another device's compute thread, and returns the answer.

        The call may block there for as long as that device computes. Its exceptions keep their type.
        Arrays in the result must not be written to. A message may be delivered more than once.
        """

    def begin(self, device: int, message: Message[R]) -> Callable[[], R]:
        """Sends a request, and returns what waits for its answer. To drop that gives the request up."""

    def borrow(self, device: int, out: np.ndarray, message: Message[Parts], copy: Copier) -> bool:
        """Fills `out` from the memory of a device on this host, or returns False if only `request` can reach it."""


class Served(Protocol):
    """What a backend needs of the worker that it hosts."""

    def allocate(self, nbytes: int) -> np.ndarray:
        """A flat uint8 buffer to receive an array into."""


WorkerFactory = Callable[[int, Sequence[DeviceInfo], Peers], Served]
"""Builds a device's worker where it will live, from its number, where all devices run, and its peers."""


class Backend(Protocol):
    """The devices as the driver sees them: it starts a worker on each, and carries messages to it.

    One thread at a time may use it. An array given to a call must not change until the call is done.
    """

    devices: list[DeviceInfo]

    def submit(self, device: int, message: Message[R]) -> Ticket[R]:
        """Queues a message. A device answers these in order, on its one compute thread."""

    def interject(self, device: int, message: Message[R]) -> Ticket[R]:
        """Delivers a quick message beside the compute thread, however busy that is."""

    def wait(self, tickets: Collection[Any], timeout: float | None) -> Sequence[Ticket]:
        """The tickets that are done, as soon as there is one; none after `timeout` seconds."""

    def result(self, ticket: Ticket[R]) -> R:
        """Waits for a call. Raises the worker's own exception, or `DeviceLostError`."""

    def give_up(self, device: int) -> None:
        """Ends the call that a device is stuck in. One that can be replaced is lost by this."""

    def await_room(self, devices: int, memory: int, seconds: float) -> None:
        """Returns once so many more devices with this memory could start. Any thread may call it at any time."""

    def resize(self, devices: int, factory: WorkerFactory, memory: int) -> None:
        """Starts devices until there are so many, or none if it fails; or ends the last ones, which hold nothing."""

    def close(self) -> None: ...


@runtime_checkable
class Replaceable(Backend, Protocol):
    """A backend whose devices can be lost. A lost device stays so until it is replaced."""

    def lost_devices(self) -> dict[int, str]:
        """What has happened to each device that is known to be lost."""

    def replace(self, devices: Sequence[int]) -> None:
        """Gives fresh workers to these devices and to all others that turn out lost, and updates `devices`."""


WHILE_STARTING: list[Callable[[], None]] = []
"""Work that the driver would do later in any case, for the time in which it waits for devices' processes to start."""
