"""One authenticated TCP connection. Arrays go from the sender's memory straight into the receiver's buffers.

Whatever may have to wait is a generator of `Steps`, so that an event loop and a thread that blocks share one code.
"""

from __future__ import annotations

import contextlib
import enum
import hmac
import secrets
import select
import socket
import ssl
import struct
from collections.abc import Callable, Generator, Iterator
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any, TypeVar

import numpy as np

from sharded.runtime.net import liveness, tls
from sharded.runtime.net.descriptors import SHORTAGES
from sharded.runtime.net.serialization import Encoded, as_bytes

T = TypeVar("T")
Steps = Generator[int, None, T]
"""Yields the event that it needs, whenever the connection stands still."""

_HEADER = struct.Struct("<QQ")  # bytes of pickle, number of arrays
_CHALLENGE_BYTES = 32
_PROOF_BYTES = 32
_SCRATCH_BYTES = 512 * 1024
_READ_AHEAD_BYTES = 16 * 1024  # at least a record of TLS, so that none stays half read where no selector sees it
_DONT_WAIT, _WAIT_FOR_ALL = int(socket.MSG_DONTWAIT), int(socket.MSG_WAITALL)


class LinkError(Exception):
    """A connection failed. Not an OSError, so that a worker's own OSError is never taken for one."""


class CutError(LinkError):
    """A connection was closed or reset, so another may well work."""


class Caller(enum.IntEnum):
    """Who has opened a connection."""

    PEER = 0
    DRIVER = 1
    DRIVER_IN_ORDER = 2
    """Its calls run on the device's compute thread."""


class Channel:
    """A socket that carries whole messages. It stands still once nothing has moved for `seconds`."""

    def __init__(self, connection: socket.socket, seconds: float) -> None:
        self._socket = connection
        self.waits = True
        """If not, it stands still at once."""
        self.on_silence: Callable[[], None] = lambda: None
        """What the methods that block call at each standstill. It may raise."""
        self.read_ahead = b""
        """What has left the socket but not been received yet, so that a small message costs one system call."""
        self.is_in_message = False
        self.set_silence(seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in ("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6):
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    @staticmethod
    def over(connection: socket.socket, seconds: float, certificates: tls.Tls | None, host: str | None) -> Channel:
        """`host` is the one that was called, or None at the server."""
        try:
            if certificates is None:
                return Channel(connection, seconds)
            connection = certificates.wrap(connection, is_server=host is None)
            return _TlsChannel(connection, seconds, host)
        except OSError as error:
            connection.close()
            raise _failure(error) from None

    @staticmethod
    def to(address: liveness.Address, seconds: float, certificates: tls.Tls | None) -> Channel:
        """Raises OSError if the fault is this process's own."""
        try:
            connection = socket.create_connection(address, timeout=liveness.PATIENCE_SECONDS)
        except OSError as error:
            if error.errno in SHORTAGES:
                raise
            kind = CutError if isinstance(error, ConnectionResetError | ConnectionAbortedError) else LinkError
            raise kind(f"it cannot be reached ({error.strerror or error})") from None
        return Channel.over(connection, seconds, certificates, address[0])

    def fileno(self) -> int:
        return self._socket.fileno()

    def set_silence(self, seconds: float) -> None:
        """Sets how long it waits before it stands still; 0 is for ever."""
        # Kernel timeouts on a blocking socket let one system call move a whole array without the GIL.
        self._socket.settimeout(None)
        timeval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)

    # These block.

    def introduce(self, secret: bytes, caller: Caller) -> None:
        """The caller's handshake."""
        self._complete(self._authenticating(secret, b"caller", b"server"))
        self._complete(self._writing(bytes([caller])))

    def send(self, message: Encoded) -> None:
        for _ in self.sending(message):
            self.on_silence()

    def receive(self, allocate: Callable[[int], np.ndarray]) -> Callable[[], Encoded]:
        return self._complete(self.receiving(allocate))

    def _complete(self, steps: Steps[T]) -> T:
        try:
            while True:
                next(steps)
                self.on_silence()
        except StopIteration as end:
            return end.value

    # These do not, unless it `waits`.

    def admitting(self, secret: bytes) -> Steps[Caller]:
        """The server's handshake."""
        yield from self._authenticating(secret, b"server", b"caller")
        return Caller((yield from self._reading(1))[0])

    def sending(self, message: Encoded) -> Steps[None]:
        for data in frames(message):
            yield from self._writing(data)

    def receiving(self, allocate: Callable[[int], np.ndarray]) -> Steps[Callable[[], Encoded]]:
        """Reads a message, and returns a function that gives it or raises what `allocate` raised."""
        pickle_bytes, count = _HEADER.unpack((yield from self._reading(_HEADER.size)))
        self.is_in_message = True
        sizes = struct.unpack(f"<{count}Q", (yield from self._reading(8 * count))) if count else ()
        pickled = yield from self._reading(pickle_bytes)
        arrays: list[np.ndarray] = []
        for size in sizes:
            try:
                arrays.append(allocate(size)[:size])
            except Exception as error:
                yield from self._skipping(sum(sizes[len(arrays) :]))
                self.is_in_message = False
                return raiser(error)
            yield from self._filling(arrays[-1].data)
        self.is_in_message = False
        return lambda: Encoded(pickled, arrays)

    def look_ahead(self) -> bool:
        """Fills an empty `read_ahead`, and returns whether anything had come."""
        self.read_ahead = self._move(self._socket.recv, 0 if self.waits else _DONT_WAIT, _READ_AHEAD_BYTES) or b""
        return bool(self.read_ahead)

    def offer(self, data: bytes | memoryview) -> int:
        """Sends what the connection takes without waiting, and returns how many bytes that was."""
        sent = 0
        while sent < len(data) and (more := self._move(self._socket.send, _DONT_WAIT, data[sent:])):
            sent, data = sent + more, memoryview(data)
        return sent

    def interrupt(self) -> None:
        """Wakes the thread that uses this channel, which then closes it."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # an SSLSocket's own would first turn TLS off

    def close(self) -> None:
        self.interrupt()  # a forked child may hold the socket too
        self._socket.close()

    def _authenticating(self, secret: bytes, role: bytes, other_role: bytes) -> Steps[None]:
        """Each side proves that it knows the secret. The roles keep a proof from being reflected."""
        ours = secrets.token_bytes(_CHALLENGE_BYTES)
        yield from self._writing(ours)
        theirs = yield from self._reading(_CHALLENGE_BYTES)
        yield from self._writing(hmac.digest(secret, role + theirs + ours, "sha256"))
        expected = hmac.digest(secret, other_role + ours + theirs, "sha256")
        if not hmac.compare_digest((yield from self._reading(_PROOF_BYTES)), expected):
            raise LinkError("it does not share this runtime's secret")

    def _writing(self, data: bytes | memoryview) -> Steps[None]:
        while (sent := self._move(self._socket.send, 0 if self.waits else _DONT_WAIT, data)) != len(data):
            if sent:
                data = memoryview(data)[sent:]
            else:
                yield EVENT_WRITE

    def _reading(self, nbytes: int) -> Steps[bytes]:
        while not (self.read_ahead or self.look_ahead()):
            yield EVENT_READ
        if len(self.read_ahead) >= nbytes:
            data, self.read_ahead = self.read_ahead[:nbytes], self.read_ahead[nbytes:]
            return data
        buffer = bytearray(nbytes)
        yield from self._filling(memoryview(buffer))
        return bytes(buffer)

    def _filling(self, buffer: memoryview) -> Steps[None]:
        filled = min(len(buffer), len(self.read_ahead))
        buffer[:filled], self.read_ahead = self.read_ahead[:filled], self.read_ahead[filled:]
        while filled < len(buffer):
            flags = _WAIT_FOR_ALL if self.waits else _DONT_WAIT
            if count := self._move(self._socket.recv_into, flags, buffer[filled:], 0):
                filled += count
            else:
                yield EVENT_READ

    def _skipping(self, nbytes: int) -> Steps[None]:
        for start in range(0, nbytes, _SCRATCH_BYTES):
            yield from self._reading(min(_SCRATCH_BYTES, nbytes - start))

    def _move(self, transfer: Callable[..., Any], flags: int, *args: Any) -> Any:
        """What a method of the socket returns, or None at a standstill."""
        try:
            if moved := transfer(*args, flags):
                return moved
        except BlockingIOError:
            return None
        except OSError as error:
            raise _failure(error) from None
        raise CutError("its connection closed")


class _TlsChannel(Channel):
    """A channel that encrypts. Its socket never blocks, and takes no flags."""

    _socket: ssl.SSLSocket

    def __init__(self, connection: ssl.SSLSocket, seconds: float, host: str | None) -> None:
        super().__init__(connection, seconds)
        self._host, self._needs = host, EVENT_READ

    def set_silence(self, seconds: float) -> None:
        self._milliseconds = 1000 * seconds or None

    def _authenticating(self, secret: bytes, role: bytes, other_role: bytes) -> Steps[None]:
        while not self._move(self._shake_hands, 0 if self.waits else _DONT_WAIT):
            yield self._needs
        yield from super()._authenticating(secret, role, other_role)

    def _shake_hands(self) -> bool:
        self._socket.do_handshake()
        if self._host is not None:
            tls.require_name(self._socket, self._host)
        return True

    def _move(self, transfer: Callable[..., Any], flags: int, *args: Any) -> Any:
        while True:
            try:
                if moved := transfer(*args):
                    return moved
                raise CutError("its connection closed")
            except ssl.SSLWantReadError:
                self._needs, event = EVENT_READ, select.POLLIN
            except ssl.SSLWantWriteError:
                self._needs, event = EVENT_WRITE, select.POLLOUT
            except OSError as error:
                raise _failure(error) from None
            if flags == _DONT_WAIT:
                return None
            (poller := select.poll()).register(self._socket, event)
            if not poller.poll(self._milliseconds):
                return None


def frames(message: Encoded) -> Iterator[bytes | memoryview]:
    """The bytes of a message as they travel."""
    pickled, arrays = message
    sizes = struct.pack(f"<{len(arrays)}Q", *[array.nbytes for array in arrays]) if arrays else b""
    yield _HEADER.pack(len(pickled), len(arrays)) + sizes + pickled
    for array in arrays:
        for piece in _pieces(array):
            yield as_bytes(piece).data


def _pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    """Consecutive parts of an array, each contiguous or small enough to be copied in cache."""
    if array.flags.c_contiguous or array.nbytes <= _SCRATCH_BYTES:
        yield array
    elif len(array) == 1:
        yield from _pieces(array[0, ...])
    else:
        rows = max(1, _SCRATCH_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            yield from _pieces(array[start : start + rows])


def raiser(error: BaseException) -> Callable[[], Any]:
    def fail() -> Any:
        raise error

    return fail


def _failure(error: OSError) -> LinkError:
    if objection := tls.why_refused(error):
        return LinkError(objection)
    return CutError(f"its connection failed ({error.strerror})")
