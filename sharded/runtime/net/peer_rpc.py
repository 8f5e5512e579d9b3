"""A device's end of the network: its server, and its calls to its peers.

A call has a connection to itself, so one that is parked holds up no other, and the thread that waits for it reads the
reply. If that connection closes, the call is made again on another.
"""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sharded.kernels.fused.copying import Copier, plain_copy
from sharded.runtime.backend import DeviceLostError, Served
from sharded.runtime.net import liveness, server, tls
from sharded.runtime.net.channel import Caller, Channel, CutError, LinkError
from sharded.runtime.net.liveness import Address
from sharded.runtime.net.process_memory import copy_loan
from sharded.runtime.net.serialization import Encoded, decode_outcome, encode
from sharded.runtime.protocol import Message, Parts, R

MOST_CONNECTIONS = 64
"""That a device has to its peers, and again from them."""
_MOST_FAILURES = 10
_LONGEST_PAUSE_SECONDS = 2.0

_jitter = random.Random()  # not the one that a user's function may have seeded


@dataclass(frozen=True)
class Endpoint:
    """The two addresses of a device."""

    address: Address
    """Where a device takes calls."""
    ray_address: Address
    """Where Ray answers liveness probes for it."""


@dataclass
class _Peer:
    endpoint: Endpoint
    idle: list[Channel] = field(default_factory=list)
    busy: set[Channel] = field(default_factory=set)
    retired: bool = False
    lends: bool = True
    """False once its memory has proved to be out of reach."""

    def require_liveness(self) -> None:
        if cause := liveness.why_unresponsive(self.endpoint.ray_address):
            raise LinkError(cause)


class _Retries:
    """Spaces out the attempts at one call, and ends them if its connections keep failing."""

    def __init__(self) -> None:
        self._began, self._failures = time.monotonic(), 0

    def pause(self, error: Exception, channel: Channel | None, opened: float) -> None:
        now = time.monotonic()
        if channel and not channel.is_in_message and now - opened > server.GRACE_SECONDS / 2:
            seconds = (now - self._began) / 8  # a full server may have closed it, and that may go on for hours
        else:
            self._failures += 1
            if self._failures == _MOST_FAILURES:
                raise error
            seconds = liveness.PATIENCE_SECONDS / 2 ** (_MOST_FAILURES - self._failures)
        time.sleep(min(seconds, _LONGEST_PAUSE_SECONDS) * _jitter.uniform(0.5, 1))


def encode_call(message: Message, borrows: bool = False) -> Encoded:
    """A plain tuple pickles quicker than any class does."""
    return encode((*message, borrows))


class TcpPeers:
    """A device's server and its connections to peers."""

    gives_views = False
    _worker: Served

    def __init__(self, ip: str, secret: bytes, most_connections: int = MOST_CONNECTIONS) -> None:
        self._secret, self._certificates, self._most_connections = secret, tls.current(), most_connections
        self._server = server.Server(ip, secret, self._certificates, most_connections)
        self.address = self._server.address
        self._lock = threading.RLock()  # the collector may drop a call anywhere
        self._peers: dict[int, _Peer] = {}
        self._idle: dict[Channel, _Peer] = {}
        """The least recently used first."""
        self._busy = 0

    def set_endpoints(self, endpoints: Sequence[Endpoint]) -> None:
        """Says where each device is. Calls in progress to a device that has moved fail at once."""
        with self._lock:
            for device, endpoint in enumerate(endpoints):
                old = self._peers.get(device)
                if old is not None and old.endpoint == endpoint:
                    continue
                self._peers[device] = _Peer(endpoint)
                if old is not None:
                    old.retired = True
                    for channel in list(old.busy):
                        channel.interrupt()
                    for channel in list(old.idle):
                        self._close_idle(channel)

    def serve(self, worker: Served) -> None:
        self._worker = worker
        self._server.start(worker)

    def request(self, device: int, message: Message[R]) -> R:
        return next(self._call(device, encode_call(message), self._reply, in_halves=False))()

    def begin(self, device: int, message: Message[R]) -> Callable[[], R]:
        if 2 * self._busy >= self._most_connections:  # to wait for a connection could be to wait for oneself
            return lambda: self.request(device, message)
        next(halves := self._call(device, encode_call(message), self._reply, in_halves=True))
        return lambda: next(halves)()

    def borrow(self, device: int, out: np.ndarray, message: Message[Parts], copy: Copier = plain_copy) -> bool:
        def copy_parts(channel: Channel) -> Callable[[], bool]:
            indices, loan = self._reply(channel)()
            is_copied = copy_loan(loan, [out[index] for index in indices], copy)
            channel.send(encode(None))  # the lender may let go
            if not is_copied:  # forbidden, unless the loan has ended with its connection, as an exchange will show
                channel.send(encode_call(Message("allocate", (0,))))
                self._reply(channel)
                peer.lends = False
            return lambda: is_copied

        peer = self._peers[device]
        return peer.lends and next(self._call(device, encode_call(message, True), copy_parts, in_halves=False))()

    def _reply(self, channel: Channel) -> Callable[[], Any]:
        received = channel.receive(self._worker.allocate)
        return lambda: decode_outcome(received())

    def _call(self, device: int, call: Encoded, finish: Callable[[Channel], Any], in_halves: bool) -> Iterator[Any]:
        """Yields what `finish` makes of the reply, and before that, if `in_halves`, None once the call is sent."""
        peer, retries = self._peers[device], None
        try:
            while True:
                opened, is_finished = time.monotonic(), False
                channel = reused = self._reserve(peer)
                try:
                    if peer.retired:
                        raise LinkError("it was replaced")
                    if channel is None:
                        channel = Channel.to(peer.endpoint.address, liveness.QUIET_SECONDS, self._certificates)
                        self._introduce(peer, channel)
                    channel.send(call)
                    if in_halves:
                        in_halves = False
                        yield None
                    answer = finish(channel)
                    is_finished = True
                    break
                except (CutError, OSError) as error:
                    if isinstance(error, OSError) and channel:  # not for lack of a socket, but the worker's own
                        raise
                    failure = type(error)(*error.args)  # without its traceback, which would keep the buffers
                finally:
                    self._release(peer, channel, is_finished)
                if channel is None:
                    self._trim(0)
                if not (reused or peer.retired):  # the other end closes idle connections without a word
                    retries = retries or _Retries()
                    retries.pause(failure, channel, opened)
        except LinkError as error:
            raise DeviceLostError(device, str(error)) from None
        yield answer

    def _introduce(self, peer: _Peer, channel: Channel) -> None:
        with self._lock:
            peer.busy.add(channel)
        if peer.retired:
            raise LinkError("it was replaced")
        channel.on_silence = peer.require_liveness
        channel.introduce(self._secret, Caller.PEER)

    def _reserve(self, peer: _Peer) -> Channel | None:
        """An idle connection, or else room for a new one."""
        with self._lock:
            self._busy += 1
            if not peer.idle:
                self._trim(self._most_connections - self._busy)
                return None
            del self._idle[channel := peer.idle.pop()]
            peer.busy.add(channel)
            return channel

    def _release(self, peer: _Peer, channel: Channel | None, is_reusable: bool) -> None:
        with self._lock:
            self._busy -= 1
            if channel is not None:
                peer.busy.discard(channel)
                if is_reusable and not peer.retired:
                    peer.idle.append(channel)
                    self._idle[channel] = peer
                else:
                    channel.close()

    def _trim(self, most_idle: int) -> None:
        with self._lock:
            while len(self._idle) > max(0, most_idle):
                self._close_idle(next(iter(self._idle)))

    def _close_idle(self, channel: Channel) -> None:
        self._idle.pop(channel).idle.remove(channel)
        channel.close()
