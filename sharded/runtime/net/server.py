"""A device's server: one event loop, a fixed number of threads, and a cap on connections.

The threads take turns at the loop. The one that has read a request leaves the loop and answers, and another is woken
only if more comes meanwhile. A request for an array that is not made yet is parked, and holds only its connection.

Callers beyond the cap wait in the kernel's queue until a connection is closed for them. Any peer's may be, since its
caller then asks again. So those that wait never keep out the one request that they all depend on.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import queue
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any

import numpy as np

from sharded.runtime.backend import COMPUTE_THREAD_PREFIX, THIS_THREAD, NotYet, Served
from sharded.runtime.net.channel import Caller, Channel, LinkError, raiser
from sharded.runtime.net.descriptors import SHORTAGES
from sharded.runtime.net.liveness import Address
from sharded.runtime.net.process_memory import lend, recall
from sharded.runtime.net.serialization import Encoded, decode, encode_outcome
from sharded.runtime.net.tls import Tls
from sharded.runtime.protocol import QUICK, Message

ANSWERING_THREADS = 4
"""How many requests are answered at once. One more thread is always free for the loop."""
MOST_STRANGERS = 16
"""Connections whose handshake has not ended."""
HANDSHAKE_SECONDS = 10.0
GRACE_SECONDS = 0.25
"""How long a connection that is not idle may stand still before it can be closed for another."""
_LINGER_SECONDS = 0.02  # how long a thread stays with a connection that stands still
_RETRY_SECONDS = 0.01

# What a link may need next, besides the two events of a selector.
_IDLE, _THREAD, _WAKING = 4, 8, 16
_Needs = Generator[int, None, None]

_log = logging.getLogger("sharded")


class _Link:
    """A connection that the server has accepted."""

    steps: _Needs

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.caller: Caller | None = None
        self.need: int | None = None
        """None while a thread has it, or it is queued for one."""
        self.events = 0
        """What the selector reports for it."""
        self.since = time.monotonic()
        """When it last moved; for a stranger, when it came."""
        self.is_woken = False


class Server:
    """Answers a device's driver and its peers, of whose connections it keeps at most `most_connections`."""

    _worker: Served

    def __init__(self, ip: str, secret: bytes, certificates: Tls | None, most_connections: int) -> None:
        self._secret, self._certificates, self._most_connections = secret, certificates, most_connections
        self._listener = socket.create_server(
            (ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET, backlog=socket.SOMAXCONN
        )
        self.address: Address = (ip, self._listener.getsockname()[1])
        self._bell, self._rope = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        for each in self._listener, self._bell, self._rope:
            each.setblocking(False)
        self._selector.register(self._listener, EVENT_READ, self._accept)
        self._selector.register(self._bell, EVENT_READ, self._resume_woken)
        self._ordered: queue.SimpleQueue[Channel] = queue.SimpleQueue()
        self._woken: deque[_Link] = deque()
        self._standing_by = threading.Lock()
        self._vacancy = selectors.DefaultSelector()
        """Watches the loop's selector while no thread is at it."""
        self._vacancy.register(self._selector.fileno(), EVENT_READ)
        self._strangers: dict[_Link, None] = {}
        self._deaf_until: float | None = None
        self._lock = threading.Lock()
        """For all that follows, the selector's keys and the links' attributes."""
        self._is_led = False
        """Whether a thread is at the loop. Only that accepts, and closes links that no thread has."""
        self._peers: set[_Link] = set()
        self._jobs: deque[_Link] = deque()
        self._answering = 0

    def start(self, worker: Served) -> None:
        """Answers calls from now until the process ends. Earlier ones have been waiting."""
        self._worker = worker
        for _ in range(ANSWERING_THREADS + 1):
            threading.Thread(target=self._serve, name="sharded-server", daemon=True).start()
        threading.Thread(target=self._compute, name=f"{COMPUTE_THREAD_PREFIX}compute", daemon=True).start()

    # The threads and the loop.

    def _serve(self) -> None:
        THIS_THREAD.parks = True
        while True:
            if not self._take_loop():
                with self._standing_by:
                    while not self._take_loop():
                        self._vacancy.select()
            while not (self._jobs and (link := self._take_job())):
                self._turn()
            self._leave_loop()
            while link:
                # To stay with a long reply is quicker, above all while the compute thread has the GIL.
                link.channel.waits = 2 * self._answering <= ANSWERING_THREADS
                self._advance(link)
                link = self._take_job(finished=1)

    def _take_loop(self) -> bool:
        with self._lock:
            if self._is_led:
                return False
            self._is_led = True
            self._vacancy.unregister(self._selector.fileno())
            return True

    def _leave_loop(self) -> None:
        with self._lock:
            self._is_led = False
            self._vacancy.register(self._selector.fileno(), EVENT_READ)
        if self._jobs or self._strangers or self._deaf_until:  # work of which the selector knows nothing
            self._ring()

    def _take_job(self, finished: int = 0) -> _Link | None:
        with self._lock:
            self._answering -= finished
            if not self._jobs or self._answering == ANSWERING_THREADS:
                return None
            self._answering += 1
            return self._jobs.popleft()

    def _turn(self) -> None:
        timeout = _RETRY_SECONDS if self._deaf_until else HANDSHAKE_SECONDS / 8 if self._strangers else None
        for key, _ in self._selector.select(timeout):
            if type(key.data) is _Link:
                self._on_event(key.data)
            else:
                key.data()
        if timeout is not None:
            now = time.monotonic()
            for link in [link for link in self._strangers if now - link.since > HANDSHAKE_SECONDS]:
                self._close(link)
            if self._deaf_until and now >= self._deaf_until:
                self._deaf_until = None
                with self._lock:
                    self._selector.register(self._listener, EVENT_READ, self._accept)

    def _on_event(self, link: _Link) -> None:
        with self._lock:
            need, link.need = link.need, None
            if need is None:  # it stays registered while it is answered, since an event then is rare
                return self._listen(link, 0)
            if need == EVENT_WRITE and link.caller is not None:
                self._listen(link, 0)
                return self._jobs.append(link)
        if need == _WAKING:  # its caller sends nothing, so it has hung up
            self._close(link)
        else:
            self._advance(link)

    def _advance(self, link: _Link) -> None:
        try:
            need = next(link.steps)
        except StopIteration:
            return
        except Exception as error:
            if not isinstance(error, LinkError):
                _log.exception("a device's connection failed")
            return self._close(link)
        link.channel.waits = False
        with self._lock:
            if link.caller is not None:
                link.since = time.monotonic()
            if need == _THREAD or (need == _WAKING and link.is_woken):
                self._jobs.append(link)
            else:
                link.need = need
                self._listen(link, EVENT_WRITE if need == EVENT_WRITE else EVENT_READ)

    def _listen(self, link: _Link, events: int) -> None:
        if events != link.events:
            if link.events:
                self._selector.unregister(link.channel)
            if events:
                self._selector.register(link.channel, events, link)
            link.events = events

    def _wake(self, link: _Link) -> None:
        """Takes no lock, since the worker calls it under its own."""
        link.is_woken = True
        self._woken.append(link)
        self._ring()

    def _ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._rope.send(b"!")

    def _resume_woken(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._bell.recv(4096)
        while self._woken:
            link = self._woken.popleft()
            with self._lock:
                if is_parked := link.need == _WAKING and link.is_woken:
                    link.need = None
            if is_parked:
                self._advance(link)

    # The cap.

    def _accept(self) -> None:
        """Outlasts a lack of descriptors: Ray would still answer probes, so callers would wait for ever."""
        if len(self._strangers) >= MOST_STRANGERS:
            has_room = self._evict(strangers=True)
        else:
            has_room = len(self._peers) + len(self._strangers) < self._most_connections or self._evict()
        if not has_room:
            return self._pause()
        try:
            connection = self._listener.accept()[0]
        except OSError as error:
            if error.errno in SHORTAGES:
                self._evict()
            return self._pause()
        with contextlib.suppress(LinkError):
            link = _Link(Channel.over(connection, _LINGER_SECONDS, self._certificates, None))
            link.channel.waits, link.steps = False, self._converse(link)
            self._strangers[link] = None
            self._advance(link)

    def _pause(self) -> None:
        self._deaf_until = time.monotonic() + _RETRY_SECONDS
        with self._lock:
            self._selector.unregister(self._listener)

    def _evict(self, strangers: bool = False) -> bool:
        """Closes the connection that has been idle for longest, or else has stood still for longest."""
        before = time.monotonic() - GRACE_SECONDS
        with self._lock:
            links = self._strangers if strangers else (*self._strangers, *self._peers)
            spare = [link for link in links if link.need == _IDLE or (link.need and link.since < before)]
        if spare:
            self._close(min(spare, key=lambda link: (link.need != _IDLE, link.since)))
        return bool(spare)

    def _close(self, link: _Link) -> None:
        self._forget(link)
        link.steps.close()
        link.channel.close()

    def _forget(self, link: _Link) -> None:
        with self._lock:
            link.need = None
            self._listen(link, 0)
            self._peers.discard(link)
        if link.caller is None:
            del self._strangers[link]

    # What is said on one connection.

    def _converse(self, link: _Link) -> _Needs:
        caller = yield from link.channel.admitting(self._secret)
        if caller is Caller.DRIVER_IN_ORDER:
            self._forget(link)
            return self._ordered.put(link.channel)
        del self._strangers[link]
        with self._lock:
            link.caller = caller
            if caller is Caller.PEER:
                self._peers.add(link)
        while True:
            yield from self._exchange(link)
            if not (link.channel.read_ahead or self._lingers(link)):
                yield _IDLE

    def _lingers(self, link: _Link) -> bool:
        """Whether a next request comes soon. A thread that alone is answering waits for it, which spares the loop."""
        if not link.channel.waits or self._answering > 1:
            return False
        if link.events:
            with self._lock:
                self._listen(link, 0)
        return link.channel.look_ahead()

    def _exchange(self, link: _Link) -> _Needs:
        """One request and its reply. Its arrays go when this ends."""
        channel, allocate = link.channel, self._worker.allocate
        call = _Call((yield from channel.receiving(allocate)), self._worker)
        try:
            while True:
                if not (call.is_quick or channel.waits):  # which it does only on a thread of its own
                    yield _THREAD
                outcome = call.outcome()
                if (subscribe := call.subscribe) is None:
                    break
                link.is_woken = False
                unsubscribe = subscribe(functools.partial(self._wake, link))
                try:
                    yield _WAKING
                finally:
                    unsubscribe()
            yield from channel.sending(outcome)
            if call.lent:
                yield from channel.receiving(allocate)
        finally:
            if call.lent:
                recall(call.lent)

    def _compute(self) -> None:
        """The driver closes one ordered connection before it opens the next."""
        if hasattr(os, "SCHED_BATCH"):  # or the first device to wake would take the core of a driver with more to call
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        while True:
            # macOS refuses to set an option of a socket that has been reset.
            with contextlib.closing(self._ordered.get()) as channel, contextlib.suppress(LinkError, OSError):
                channel.waits = True
                channel.set_silence(0)
                while True:  # no variable here, so that no array is held between calls
                    channel.send(_Call(channel.receive(self._worker.allocate), self._worker).outcome())


class _Call:
    """A message that has arrived."""

    def __init__(self, received: Callable[[], Encoded], worker: Served) -> None:
        self._worker, self._borrows, self.is_quick = worker, False, False
        self.lent: list[np.ndarray] = []
        self.subscribe: Callable[[Callable[[], None]], Callable[[], object]] | None = None
        """Set if it came too early."""
        try:
            method, args, self._borrows = decode(received())
            self._deliver: Callable[[], Any] = functools.partial(Message(method, args).deliver, worker)
            self.is_quick = method in QUICK
        except BaseException as error:
            self._deliver = raiser(error)

    def outcome(self) -> Encoded:
        self.subscribe = None
        return encode_outcome(self._answer)

    def _answer(self) -> Any:
        try:
            answer = self._deliver()
        except NotYet as early:
            self.subscribe = early.subscribe
            return None
        if not self._borrows:
            return answer
        indices, arrays = zip(*answer)
        loan, self.lent = lend(arrays, self._worker.allocate)
        return indices, loan
