"""A device's end of the network: it answers the driver and its peers, and calls those peers."""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sharded.kernels.fused.copying import Copier, plain_copy
from sharded.runtime.backend import COMPUTE_THREAD_PREFIX, DeviceLostError, Served
from sharded.runtime.net import liveness
from sharded.runtime.net.channel import Channel, LinkError, raiser
from sharded.runtime.net.liveness import Address
from sharded.runtime.net.process_memory import copy_loan, lend
from sharded.runtime.net.serialization import Encoded, decode, decode_outcome, encode, encode_outcome
from sharded.runtime.protocol import Message, Parts, R

_HANDSHAKE_SECONDS = 600  # a caller's kernel may hold its GIL in mid-handshake
_RETRY_SECONDS = 0.05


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


def encode_call(message: Message, borrows: bool = False) -> Encoded:
    """A plain tuple pickles quicker than any class does."""
    return encode((*message, borrows))


class TcpPeers:
    """A device's server and its connections to peers."""

    gives_views = False
    _worker: Served

    def __init__(self, ip: str, secret: bytes) -> None:
        self._secret = secret
        self._listener = socket.create_server(
            (ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET, backlog=socket.SOMAXCONN
        )
        self._listener.settimeout(None)
        self.address: Address = (ip, self._listener.getsockname()[1])
        self._peers: dict[int, _Peer] = {}
        self._lock = threading.Lock()
        self._ordered: queue.SimpleQueue[Channel] = queue.SimpleQueue()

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
                    for channel in old.busy:
                        channel.interrupt()
                    for channel in old.idle:
                        channel.close()

    def serve(self, worker: Served) -> None:
        """Answers calls from now until the process ends. Earlier ones have been waiting."""
        self._worker = worker
        threading.Thread(target=self._accept, name="sharded-accept", daemon=True).start()
        threading.Thread(target=self._compute, name=f"{COMPUTE_THREAD_PREFIX}compute", daemon=True).start()

    def request(self, device: int, message: Message[R]) -> R:
        call = encode_call(message)
        with self._channel_to(device) as channel:
            channel.send(call)
            reply = channel.receive(self._worker.allocate)
        return decode_outcome(reply())

    def begin(self, device: int, message: Message[R]) -> Callable[[], R]:
        def halves() -> Iterator[Any]:
            with self._channel_to(device) as channel:
                channel.send(call)
                yield None
                reply = channel.receive(self._worker.allocate)
            yield decode_outcome(reply())

        call = encode_call(message)
        next(request := halves())
        return request.__next__

    def borrow(self, device: int, out: np.ndarray, message: Message[Parts], copy: Copier = plain_copy) -> bool:
        peer = self._peers[device]
        if not peer.lends:
            return False
        with self._channel_to(device) as channel:
            channel.send(encode_call(message, borrows=True))
            indices, loan = decode_outcome(channel.receive(self._worker.allocate)())
            peer.lends = copied = copy_loan(loan, [out[index] for index in indices], copy)
            channel.send(encode(None))  # the lender may let go
        return copied

    @contextlib.contextmanager
    def _channel_to(self, device: int) -> Iterator[Channel]:
        """Lends a connection to one call, so that a call that blocks holds up no other."""
        with self._lock:
            peer = self._peers[device]
            reused = peer.idle.pop() if peer.idle else None
        channel, finished = reused, False
        try:
            channel = channel or Channel.to(peer.endpoint.address, peer.require_liveness, liveness.QUIET_SECONDS)
            with self._lock:
                peer.busy.add(channel)
            if peer.retired:
                raise LinkError("it was replaced")
            if reused is None:
                channel.introduce(self._secret)
            yield channel
            finished = True
        except LinkError as error:
            raise DeviceLostError(device, str(error)) from None
        finally:
            if channel is not None:
                with self._lock:
                    peer.busy.discard(channel)
                    if finished and not peer.retired:
                        peer.idle.append(channel)
                    else:
                        channel.close()

    def _accept(self) -> None:
        """Outlasts a lack of descriptors or threads: Ray would still answer probes, so callers would wait for ever."""
        connection = None
        while True:
            try:
                connection = connection or self._listener.accept()[0]
                threading.Thread(target=self._admit, args=(connection,), name="sharded-peer", daemon=True).start()
                connection = None
            except (OSError, RuntimeError):
                time.sleep(_RETRY_SECONDS)

    def _admit(self, connection: socket.socket) -> None:
        try:
            channel = Channel(connection, raiser(LinkError("no handshake")), _HANDSHAKE_SECONDS)
            ordered = channel.admit(self._secret)
            channel.set_silence(0)
        except (LinkError, OSError):
            return connection.close()
        return self._ordered.put(channel) if ordered else self._answer(channel)

    def _compute(self) -> None:
        """The driver closes one ordered connection before it opens the next."""
        if hasattr(os, "SCHED_BATCH"):  # or the first device to wake would take the core of a driver with more to call
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        while True:
            self._answer(self._ordered.get())

    def _answer(self, channel: Channel) -> None:
        lent: list[np.ndarray] = []
        with contextlib.closing(channel), contextlib.suppress(LinkError):
            while True:  # no other variable here, so that no array is held between calls
                channel.send(self._outcome(channel.receive(self._worker.allocate), lent))
                if lent:
                    channel.receive(self._worker.allocate)
                    lent.clear()

    def _outcome(self, received: Callable[[], Encoded], lent: list[np.ndarray]) -> Encoded:
        def call() -> Any:
            method, args, borrows = decode(received())
            answer: Any = Message(method, args).deliver(self._worker)
            if not borrows:
                return answer
            indices, arrays = zip(*answer)
            loan, lent[:] = lend(arrays, self._worker.allocate)
            return indices, loan

        return encode_outcome(call)
