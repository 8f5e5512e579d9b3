"""The driver's connections to its devices. Whichever thread waits moves the bytes, so no call changes threads."""

from __future__ import annotations

import select
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from sharded.runtime.backend import Ticket
from sharded.runtime.net.channel import Channel, LinkError, frames, raiser
from sharded.runtime.net.serialization import Encoded


class Connection:
    """The driver's link to one device, whose calls are answered in order.

    Sending never blocks, so it cannot deadlock against unread replies.
    Ctrl-C may land anywhere, even between a system call and the note of how far it got. The link is then torn:
    its calls are abandoned, and the next one opens a new channel.
    """

    def __init__(self, connect: Callable[[], Channel], hang_up: Callable[[str], None]) -> None:
        self._connect, self._hang_up = connect, hang_up
        self._channel: Channel | None = None
        self._unanswered: deque[Call] = deque()
        self._unsent: deque[Iterator[bytes | memoryview]] = deque()
        self._rest: bytes | memoryview = b""
        self._torn = False

    def open(self) -> Channel:
        self._channel = self._channel or self._connect()
        return self._channel

    def send(self, call: Call, message: Encoded) -> None:
        def post() -> None:
            self._unanswered.append(call)
            self._unsent.append(frames(message))
            self._flush(self.open())

        self._guarded(post)

    @staticmethod
    def exchange(connections: Iterable[Connection], seconds: float) -> None:
        """Sends and receives what it can, as soon as any connection is ready."""
        poller, busy = select.poll(), {}
        for connection in connections:
            if connection._torn:
                connection.close()
                seconds = 0
            elif connection._unanswered and connection._channel:
                busy[descriptor := connection._channel.fileno()] = connection
                poller.register(descriptor, select.POLLIN | (select.POLLOUT if connection._unsent else 0))
        for descriptor, events in poller.poll(1000 * seconds):
            connection = busy[descriptor]
            connection._guarded(connection._advance, events)

    def close(self) -> None:
        self._torn = True
        if self._channel is not None:
            self._channel.interrupt()  # a forked child may hold the socket too
            self._channel.close()
        self._channel, self._rest = None, b""
        self._unsent.clear()
        for call in self._unanswered:
            call.reply = call.reply or raiser(InterruptedError("the call to the device was abandoned"))
        self._unanswered.clear()
        self._torn = False

    def _guarded(self, action: Callable[..., None], *args: int) -> None:
        if self._torn:
            self.close()
        try:
            self._torn = True
            action(*args)
            self._torn = False
        except LinkError as error:
            self._hang_up(str(error))
            self.close()

    def _advance(self, events: int) -> None:
        channel = self.open()
        if events & ~select.POLLOUT:
            while self._unanswered:
                self._unanswered[0].reply = channel.receive(lambda nbytes: np.empty(nbytes, np.uint8))
                self._unanswered.popleft()
                if not channel.read_ahead:
                    break
        self._flush(channel)

    def _flush(self, channel: Channel) -> None:
        while self._unsent:
            if data := self._rest or next(self._unsent[0], b""):
                sent = channel.offer(data)
                self._rest = memoryview(data)[sent:] if sent < len(data) else b""
                if self._rest:
                    return
            else:
                self._unsent.popleft()


class Call(Ticket):
    """A call on a connection."""

    reply: Callable[[], Encoded] | None = None
