"""The driver's connections to its devices. Whichever thread waits moves the bytes, so no call changes threads."""

from __future__ import annotations

import contextlib
import selectors
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from selectors import EVENT_READ, EVENT_WRITE
from typing import TypeVar

import numpy as np

from sharded.runtime.backend import Ticket
from sharded.runtime.net.channel import Channel, LinkError, frames, raiser
from sharded.runtime.net.serialization import Encoded


class Call(Ticket):
    """A call on a connection."""

    reply: Callable[[], Encoded] | None = None


C = TypeVar("C", bound=Call)


class Switchboard:
    """All the driver's connections. A wake-up costs in proportion to those that are ready, not to all."""

    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self.torn: set[Connection] = set()
        self._finished: dict[weakref.ref[Call], None] = {}
        """No WeakKeyDictionary, whose callback is Python code: that is slow, and swallows a Ctrl-C."""

    def exchange(self, seconds: float) -> None:
        """Sends and receives what it can, as soon as any connection is ready."""
        for connection in list(self.torn):
            connection.close()
            seconds = 0
        for key, events in self.selector.select(seconds):
            key.data.advance(events)

    def finish(self, call: Call, reply: Callable[[], Encoded]) -> None:
        call.reply = call.reply or reply
        self._finished[weakref.ref(call, self._finished.pop)] = None

    def abandon(self, call: Call) -> None:
        self.finish(call, raiser(InterruptedError("the call to the device was abandoned")))

    def finished_among(self, calls: Collection[C]) -> list[C]:
        """It goes through whichever are fewer."""
        if len(calls) <= len(self._finished):
            return [call for call in calls if call.reply]
        return [call for each in list(self._finished) if (call := each()) in calls]  # type: ignore[misc]


class Connection:
    """The driver's link to one device, whose calls are answered in order.

    Sending never blocks, so it cannot deadlock against unread replies.
    Ctrl-C may land anywhere, even between a system call and the note of how far it got. The link is then torn:
    its calls are abandoned, and the next one opens a new channel.
    """

    def __init__(self, board: Switchboard, connect: Callable[[], Channel], hang_up: Callable[[str], None]) -> None:
        self._board, self._connect, self._hang_up = board, connect, hang_up
        self._channel: Channel | None = None
        self._events = 0
        """What the selector reports for it."""
        self._unanswered: deque[Call] = deque()
        self._unsent: deque[Iterator[bytes | memoryview]] = deque()
        self._rest: bytes | memoryview = b""

    def open(self) -> Channel:
        self._channel = self._channel or self._connect()
        return self._channel

    def send(self, call: Call, message: Encoded) -> None:
        def post() -> None:
            self._unanswered.append(call)
            self._unsent.append(frames(message))
            self._flush(self.open())

        self._guarded(post)

    def advance(self, events: int) -> None:
        if self._unanswered:
            self._guarded(self._advance, events)
        else:  # It has ended, and the next call will fail at once. To connect to a host that is gone takes seconds.
            self._guarded(self._listen, 0)

    def close(self) -> None:
        self._board.torn.add(self)
        if self._channel is not None:
            with contextlib.suppress(KeyError, ValueError):
                self._board.selector.unregister(self._channel)
            self._channel.close()
        self._channel, self._events, self._rest = None, 0, b""
        self._unsent.clear()
        for call in self._unanswered:
            self._board.abandon(call)
        self._unanswered.clear()
        self._board.torn.discard(self)

    def _guarded(self, action: Callable[..., None], *args: int) -> None:
        torn = self._board.torn
        if self in torn:
            self.close()
        try:
            torn.add(self)
            action(*args)
            torn.discard(self)
        except LinkError as error:
            self._hang_up(str(error))
            self.close()

    def _advance(self, events: int) -> None:
        channel = self.open()
        if events & EVENT_READ:
            while self._unanswered:
                reply = channel.receive(lambda nbytes: np.empty(nbytes, np.uint8))
                self._board.finish(self._unanswered[0], reply)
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
                    break
            else:
                self._unsent.popleft()
        self._listen(EVENT_READ | EVENT_WRITE if self._unsent else EVENT_READ)

    def _listen(self, events: int) -> None:
        if self._channel is not None and events != self._events:
            if self._events:
                self._board.selector.unregister(self._channel)
            if events:
                self._board.selector.register(self._channel, events, self)
            self._events = events
