"""One authenticated TCP connection. Arrays go from the sender's memory straight into the receiver's buffers."""

from __future__ import annotations

import contextlib
import hmac
import secrets
import socket
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from sharded.runtime.net import liveness
from sharded.runtime.net.serialization import Encoded, as_bytes

_HEADER = struct.Struct("<QQ")  # bytes of pickle, number of arrays
_CHALLENGE_BYTES = 32
_PROOF_BYTES = 32
_SCRATCH_BYTES = 512 * 1024
_READ_AHEAD_BYTES = 16 * 1024


class LinkError(Exception):
    """A connection failed. Not an OSError, so that a worker's own OSError is never taken for one."""


class Channel:
    """A socket that carries whole messages. `on_silence` is called whenever it stalls for `seconds`, and may raise."""

    def __init__(self, connection: socket.socket, on_silence: Callable[[], None], seconds: float) -> None:
        self._socket, self._on_silence = connection, on_silence
        self.read_ahead = b""
        """What has left the socket but not been received yet, so that a small message costs one system call."""
        # Kernel timeouts on a blocking socket let one system call move a whole array without the GIL.
        connection.settimeout(None)
        self.set_silence(seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in ("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6):
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    @classmethod
    def to(cls, address: liveness.Address, on_silence: Callable[[], None], seconds: float) -> Channel:
        try:
            return cls(socket.create_connection(address, timeout=liveness.PATIENCE_SECONDS), on_silence, seconds)
        except OSError as error:
            raise LinkError(f"it cannot be reached ({error.strerror or error})") from None

    def fileno(self) -> int:
        return self._socket.fileno()

    def set_silence(self, seconds: float) -> None:
        """Sets how long a standstill lasts before `on_silence`; 0 is for ever."""
        timeval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)

    def introduce(self, secret: bytes, ordered: bool = False) -> None:
        """The caller's handshake. The calls of an `ordered` connection run on the device's compute thread."""
        self._authenticate(secret, b"caller", b"server")
        self._write(bytes([ordered]))

    def admit(self, secret: bytes) -> bool:
        """The server's handshake. Returns whether the connection is ordered."""
        self._authenticate(secret, b"server", b"caller")
        return bool(self._read(1)[0])

    def send(self, message: Encoded) -> None:
        for data in frames(message):
            self._write(data)

    def offer(self, data: bytes | memoryview) -> int:
        """Sends what the connection takes without waiting, and returns how many bytes that was."""
        try:
            return self._socket.send(data, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise _failure(error) from None

    def receive(self, allocate: Callable[[int], np.ndarray]) -> Callable[[], Encoded]:
        """Reads a message, and returns a function that gives it or raises what `allocate` raised."""
        pickle_bytes, count = _HEADER.unpack(self._read(_HEADER.size))
        sizes = struct.unpack(f"<{count}Q", self._read(8 * count)) if count else ()
        pickled = self._read(pickle_bytes)
        arrays: list[np.ndarray] = []
        for size in sizes:
            try:
                arrays.append(allocate(size)[:size])
            except Exception as error:
                self._skip(sum(sizes[len(arrays) :]))
                return raiser(error)
            self._read_into(arrays[-1].data)
        return lambda: Encoded(pickled, arrays)

    def interrupt(self) -> None:
        """Wakes the thread that uses this channel, which then closes it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _authenticate(self, secret: bytes, role: bytes, other_role: bytes) -> None:
        """Each side proves that it knows the secret. The roles keep a proof from being reflected."""
        ours = secrets.token_bytes(_CHALLENGE_BYTES)
        self._write(ours)
        theirs = self._read(_CHALLENGE_BYTES)
        self._write(hmac.digest(secret, role + theirs + ours, "sha256"))
        expected = hmac.digest(secret, other_role + ours + theirs, "sha256")
        if not hmac.compare_digest(self._read(_PROOF_BYTES), expected):
            raise LinkError("it does not share this runtime's secret")

    def _write(self, data: bytes | memoryview) -> None:
        while (sent := self._move(self._socket.send, data)) < len(data):
            data = memoryview(data)[sent:]

    def _read(self, nbytes: int) -> bytes:
        if not self.read_ahead:
            self.read_ahead = self._move(self._socket.recv, _READ_AHEAD_BYTES)
        if len(self.read_ahead) >= nbytes:
            data, self.read_ahead = self.read_ahead[:nbytes], self.read_ahead[nbytes:]
            return data
        buffer = bytearray(nbytes)
        self._read_into(memoryview(buffer))
        return bytes(buffer)

    def _read_into(self, buffer: memoryview) -> None:
        filled = min(len(buffer), len(self.read_ahead))
        buffer[:filled], self.read_ahead = self.read_ahead[:filled], self.read_ahead[filled:]
        while filled < len(buffer):
            filled += self._move(self._socket.recv_into, buffer[filled:], 0, socket.MSG_WAITALL)

    def _skip(self, nbytes: int) -> None:
        for start in range(0, nbytes, _SCRATCH_BYTES):
            self._read(min(_SCRATCH_BYTES, nbytes - start))

    def _move(self, transfer: Callable[..., Any], *args: Any) -> Any:
        while True:
            try:
                if moved := transfer(*args):
                    return moved
                raise LinkError("its connection closed")
            except BlockingIOError:
                self._on_silence()
            except OSError as error:
                raise _failure(error) from None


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


def raiser(error: Exception) -> Callable[[], Any]:
    def fail() -> Any:
        raise error

    return fail


def _failure(error: OSError) -> LinkError:
    return LinkError(f"its connection failed ({error.strerror})")
