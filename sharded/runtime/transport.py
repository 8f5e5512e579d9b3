"""Calls between devices over TCP: arrays go from the sender's memory straight into the receiver's buffers."""

from __future__ import annotations

import contextlib
import hmac
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sharded.runtime import pulse
from sharded.runtime.backend import DeviceLostError, Served
from sharded.runtime.messages import Message, as_bytes, decode, decode_outcome, encode, encode_outcome
from sharded.runtime.pulse import Address

_HEADER = struct.Struct("<QQ")  # bytes of pickle, number of arrays
_CHALLENGE_BYTES = 32
_PROOF_BYTES = 32
_HANDSHAKE_SECONDS = 600  # a caller's kernel may hold its GIL in mid-handshake
_SCRATCH_BYTES = 512 * 1024


@dataclass(frozen=True)
class Endpoint:
    address: Address
    """Where a device takes its peers' calls."""
    pulse: Address
    """Where it shows that it is running."""


class _LinkError(Exception):
    """A connection failed. Not an OSError, so that a worker's own OSError is never taken for one."""


class _Channel:
    """One connection. `on_silence` is called each time it stands still, and raises to give up."""

    def __init__(self, connection: socket.socket, on_silence: Callable[[], None], seconds: float) -> None:
        self._socket, self._on_silence = connection, on_silence
        # Kernel timeouts on a blocking socket let one system call move a whole array without the GIL.
        connection.settimeout(None)
        self.set_silence(seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in ("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6):
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def set_silence(self, seconds: float) -> None:
        """Sets how long a standstill lasts before `on_silence`; 0 is for ever."""
        timeval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)

    def authenticate(self, secret: bytes, role: bytes, other_role: bytes) -> None:
        """Each side proves that it knows the secret. The roles keep a proof from being reflected."""
        ours = secrets.token_bytes(_CHALLENGE_BYTES)
        self._write(ours)
        theirs = self._read(_CHALLENGE_BYTES)
        self._write(hmac.digest(secret, role + theirs + ours, "sha256"))
        expected = hmac.digest(secret, other_role + ours + theirs, "sha256")
        if not hmac.compare_digest(self._read(_PROOF_BYTES), expected):
            raise _LinkError("it does not share this runtime's secret")

    def send(self, message: Message) -> None:
        sizes = struct.pack(f"<{len(message.arrays)}Q", *(array.nbytes for array in message.arrays))
        self._write(_HEADER.pack(len(message.pickled), len(message.arrays)) + sizes + message.pickled)
        for array in message.arrays:
            for piece in _pieces(array):
                self._write(as_bytes(piece).data)

    def receive(self, allocate: Callable[[int], np.ndarray]) -> Callable[[], Message]:
        """Reads a message, and returns a function that gives it or raises what `allocate` raised."""
        pickle_bytes, count = _HEADER.unpack(self._read(_HEADER.size))
        body = self._read(8 * count + pickle_bytes)
        sizes = struct.unpack_from(f"<{count}Q", body)
        arrays: list[np.ndarray] = []
        for size in sizes:
            try:
                arrays.append(allocate(size)[:size])
            except Exception as error:
                self._skip(sum(sizes[len(arrays) :]))
                return _raiser(error)
            self._read_into(arrays[-1].data)
        return lambda: Message(body[8 * count :], arrays)

    def interrupt(self) -> None:
        """Wakes the thread that uses this channel, which then closes it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _write(self, data: bytes | memoryview) -> None:
        self._move(self._socket.send, memoryview(data), 0)

    def _read_into(self, buffer: memoryview) -> None:
        self._move(lambda rest, flags: self._socket.recv_into(rest, 0, flags), buffer, socket.MSG_WAITALL)

    def _read(self, nbytes: int) -> bytes:
        buffer = bytearray(nbytes)
        self._read_into(memoryview(buffer))
        return bytes(buffer)

    def _skip(self, nbytes: int) -> None:
        for start in range(0, nbytes, _SCRATCH_BYTES):
            self._read(min(_SCRATCH_BYTES, nbytes - start))

    def _move(self, transfer: Callable[[memoryview, int], int], rest: memoryview, flags: int) -> None:
        while rest.nbytes:
            try:
                moved = transfer(rest, flags)
            except BlockingIOError:
                self._on_silence()
                continue
            except OSError as error:
                raise _LinkError(f"its connection failed ({error.strerror})") from None
            if not moved:
                raise _LinkError("its connection closed")
            rest = rest[moved:]


def _raiser(error: Exception) -> Callable[[], Any]:
    def fail() -> Any:
        raise error

    return fail


def _pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    """Consecutive parts of an array, each contiguous or small enough to be copied in cache."""
    if array.flags.c_contiguous or array.nbytes <= _SCRATCH_BYTES:
        yield array
    elif len(array) == 1:
        yield from _pieces(array[0])
    else:
        rows = max(1, _SCRATCH_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            yield from _pieces(array[start : start + rows])


@dataclass
class _Peer:
    endpoint: Endpoint
    idle: list[_Channel] = field(default_factory=list)
    busy: set[_Channel] = field(default_factory=set)
    retired: bool = False

    def require_pulse(self) -> None:
        if cause := pulse.why_no_pulse(self.endpoint.pulse):
            raise _LinkError(cause)


class TcpPeers:
    """One device's end of the network: it serves its worker to the other devices, and calls theirs."""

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

    def request(self, device: int, method: str, *args: Any) -> Any:
        call = encode((method, args))
        try:
            with self._channel_to(device) as channel:
                channel.send(call)
                reply = channel.receive(self._allocate)
        except _LinkError as error:
            raise DeviceLostError(device, str(error)) from None
        return decode_outcome(reply())

    def _allocate(self, nbytes: int) -> np.ndarray:
        return self._worker.allocate(nbytes)

    @contextlib.contextmanager
    def _channel_to(self, device: int) -> Iterator[_Channel]:
        """Lends a connection to one call, so that a call that blocks holds up no other."""
        with self._lock:
            peer = self._peers[device]
            reused = peer.idle.pop() if peer.idle else None
        channel = reused or _connect(peer)
        with self._lock:
            peer.busy.add(channel)
        finished = False
        try:
            if peer.retired:
                raise _LinkError("it was replaced")
            if reused is None:
                channel.authenticate(self._secret, b"caller", b"server")
            yield channel
            finished = True
        finally:
            with self._lock:
                peer.busy.remove(channel)
                if finished and not peer.retired:
                    peer.idle.append(channel)
                else:
                    channel.close()

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(ConnectionAbortedError):
                connection, _ = self._listener.accept()
                threading.Thread(target=self._answer, args=(connection,), name="sharded-peer", daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(_LinkError, OSError):
            channel = _Channel(connection, _raiser(_LinkError("no handshake")), _HANDSHAKE_SECONDS)
            channel.authenticate(self._secret, b"server", b"caller")
            channel.set_silence(0)
            while True:  # no variable here, so that no array is held between calls
                channel.send(self._outcome(channel.receive(self._allocate)))

    def _outcome(self, received: Callable[[], Message]) -> Message:
        def call() -> Any:
            method, args = decode(received())
            return getattr(self._worker, method)(*args)

        return encode_outcome(call)


def _connect(peer: _Peer) -> _Channel:
    try:
        connection = socket.create_connection(peer.endpoint.address, timeout=pulse.PATIENCE_SECONDS)
    except OSError as error:
        raise _LinkError(f"it cannot be reached ({error.strerror or error})") from None
    return _Channel(connection, peer.require_pulse, pulse.QUIET_SECONDS)
