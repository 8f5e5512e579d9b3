"""The driver's connections to its devices. Whichever thread waits moves the bytes, so no call changes threads."""

from __future__ import annotations

import select
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import numpy as np

from sharded.runtime.net.channel import Channel, LinkError, frames, raiser
from sharded.runtime.net.serialization import Message


class Callee(Protocol):
    def connect(self, ordered: bool) -> Channel: ...

    def hang_up(self, cause: str) -> None: ...


class Line:
    """Calls that are answered in order. Sending never blocks, so it cannot deadlock against unread replies.

    Ctrl-C may land anywhere, even between a system call and the note of how far it got. The line is then torn:
    its calls are abandoned, and the next one opens a new connection.
    """

    def __init__(self, callee: Callee, ordered: bool) -> None:
        self._callee, self._ordered = callee, ordered
        self._channel: Channel | None = None
        self._unanswered: deque[Letter] = deque()
        self._unsent: deque[Iterator[bytes | memoryview]] = deque()
        self._rest: bytes | memoryview = b""
        self._torn = False

    def open(self) -> Channel:
        self._channel = self._channel or self._callee.connect(self._ordered)
        return self._channel

    def send(self, letter: Letter, message: Message) -> None:
        def post() -> None:
            self._unanswered.append(letter)
            self._unsent.append(frames(message))
            self._flush(self.open())

        self._guarded(post)

    @staticmethod
    def exchange(lines: Iterable[Line], seconds: float) -> None:
        """Sends and receives what it can, as soon as any line is ready."""
        poller, busy = select.poll(), {}
        for line in lines:
            if line._torn:
                line.close()
                seconds = 0
            elif line._unanswered and line._channel:
                busy[descriptor := line._channel.fileno()] = line
                poller.register(descriptor, select.POLLIN | select.POLLOUT if line._unsent else select.POLLIN)
        for descriptor, events in poller.poll(1000 * seconds):
            line = busy[descriptor]
            line._guarded(line._advance, events)

    def close(self) -> None:
        self._torn = True
        if self._channel is not None:
            self._channel.interrupt()  # a forked child may hold the socket too
            self._channel.close()
        self._channel, self._rest = None, b""
        self._unsent.clear()
        for letter in self._unanswered:
            letter.reply = letter.reply or raiser(InterruptedError("the call to the device was abandoned"))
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
            self._callee.hang_up(str(error))
            self.close()

    def _advance(self, events: int) -> None:
        channel = self.open()
        if events & ~select.POLLOUT:
            while self._unanswered:
                self._unanswered[0].reply = channel.receive(_allocate)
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


class Letter:
    """A call on a line."""

    reply: Callable[[], Message] | None = None


def _allocate(nbytes: int) -> np.ndarray:
    return np.empty(nbytes, np.uint8)
