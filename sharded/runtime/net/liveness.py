"""Tells a busy Ray process from one that is frozen, dead or cut off.

A heartbeat sent from Python stops while a kernel holds the GIL. Every Ray process also runs a gRPC server
on native threads, which greets a new connection for as long as the process runs at all.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import select
import socket
import ssl
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Generator, Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from sharded.runtime.net import tls
from sharded.runtime.net.descriptors import SHORTAGES

Address = tuple[str, int]
K = TypeVar("K", bound=Hashable)

QUIET_SECONDS = 1.0
"""How long a call may go unanswered before its device is probed, and the time between two probes."""
PATIENCE_SECONDS = 8.0
"""How long a process has to answer a probe."""
PROBES_PER_HOST = 8
"""How many of a host's processes the driver probes in `QUIET_SECONDS`."""
ENDED = "no process listens at its port"
NOT_RAY = "what listens there is not Ray"

_HTTP2_SETTINGS = 4
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, _HTTP2_SETTINGS, 0, 0, 0, 0, 0])

_Steps = Generator[tuple[int, int], None, Any]
"""Yields a descriptor and the event that it waits for there."""


def _greeting(address: Address) -> _Steps:
    """Returns None if a Ray process answers at one of a host's addresses, else what happened instead."""
    try:
        *others, last = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        for family, *_, target in others:
            with contextlib.suppress(OSError):
                return (yield from _greeting_at(family, target, address[0]))
        return (yield from _greeting_at(last[0], last[-1], address[0]))
    except ConnectionRefusedError:
        return ENDED
    except OSError as error:
        return None if error.errno in SHORTAGES else tls.why_refused(error) or (error.strerror or str(error)).lower()


def _greeting_at(family: int, target: Any, host: str) -> _Steps:
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(socket.socket(family))
        connection.setblocking(False)
        if (code := connection.connect_ex(target)) == errno.EINPROGRESS:
            yield connection.fileno(), select.POLLOUT
            code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
        if certificates := tls.current():
            connection = secured = stack.enter_context(certificates.wrap(connection, is_server=False))
            yield from _when_possible(secured, secured.do_handshake)
            tls.require_name(secured, host)
        connection.send(_HTTP2_GREETING)
        frame = yield from _when_possible(connection, lambda: connection.recv(1024))
    return None if frame[3:4] == bytes([_HTTP2_SETTINGS]) else NOT_RAY


def _when_possible(connection: socket.socket, action: Callable[[], Any]) -> _Steps:
    while True:
        try:
            return action()
        except (BlockingIOError, ssl.SSLWantReadError):
            event = select.POLLIN
        except ssl.SSLWantWriteError:
            event = select.POLLOUT
        yield connection.fileno(), event


class _Probe:
    """One greeting. Each step has a deadline of its own, since this process may itself stand still between two."""

    def __init__(self, address: Address, patience: float) -> None:
        self.address, self._patience = address, patience
        self._steps = _greeting(address)
        self.deadline = math.inf
        self.awaited: tuple[int, int] | None = None
        """None once it has ended."""
        self.cause: str | None = None
        self.step()

    def step(self) -> None:
        self.awaited = None  # in case of Ctrl-C
        if time.monotonic() > self.deadline + PATIENCE_SECONDS:  # the other end may have tired of waiting for us
            self._steps = _greeting(self.address)
        try:
            self.awaited, self.deadline = next(self._steps), time.monotonic() + self._patience
        except StopIteration as end:
            self.cause = end.value

    def expire(self) -> None:
        self.awaited, self.cause = None, f"no answer for {self._patience:g} s (frozen or cut off)"
        self._steps.close()


def _advance(probes: Collection[_Probe], until: float) -> None:
    """Takes the probes' steps side by side, until all have ended or that time has come."""
    while waiting := {probe.awaited[0]: (probe, probe.awaited[1]) for probe in probes if probe.awaited}:
        poller, now = select.poll(), time.monotonic()
        for descriptor, (_, event) in waiting.items():
            poller.register(descriptor, event)
        ready = poller.poll(1000 * max(0, min(until, *(probe.deadline for probe, _ in waiting.values())) - now))
        for descriptor, _ in ready:
            waiting.pop(descriptor)[0].step()
        for probe, _ in waiting.values():
            if probe.deadline <= now:
                probe.expire()
        if not ready and now >= until:
            return


def why_each_unresponsive(addresses: Sequence[Address], patience: float | None = None) -> list[str | None]:
    """For each address: None if the Ray process that listens there is running, else what happened instead."""
    probes = [_Probe(address, PATIENCE_SECONDS if patience is None else patience) for address in addresses]
    _advance(probes, math.inf)
    return [probe.cause for probe in probes]


def why_unresponsive(address: Address, patience: float | None = None) -> str | None:
    return why_each_unresponsive([address], patience)[0]


class Watch(Generic[K]):
    """The driver's probes, which go on whenever it looks, with no thread.

    A host's processes take turns. Any of them shows that the host is gone, but only its own that a process is frozen.
    """

    def __init__(self) -> None:
        self._probes: dict[K, _Probe] = {}
        self._ended: dict[Address, float] = defaultdict(lambda: -math.inf)
        self._begun: dict[str, deque[float]] = defaultdict(lambda: deque([-math.inf], PROBES_PER_HOST))
        """When the latest probes of each host began."""

    def look(self, suspects: Mapping[K, Address]) -> dict[K, str]:
        """Probes those whose turn it is. Returns what has been found unresponsive since the last look."""
        now = time.monotonic()
        for key, address in sorted(suspects.items(), key=lambda suspect: self._ended[suspect[1]]):
            begun = self._begun[address[0]]
            if key not in self._probes and now - max(self._ended[address], begun[0]) >= QUIET_SECONDS:
                begun.append(now)
                self._probes[key] = _Probe(address, PATIENCE_SECONDS)
        _advance(self._probes.values(), now)
        ended = {key: self._probes.pop(key) for key, probe in list(self._probes.items()) if not probe.awaited}
        self._ended.update({probe.address: now for probe in ended.values()})
        return {key: probe.cause for key, probe in ended.items() if probe.cause}

    def forget(self, key: K) -> None:
        self._probes.pop(key, None)
