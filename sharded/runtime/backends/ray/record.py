"""What the driver knows of an actor: its connections, and whether and why it is lost."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil
import ray
from ray.exceptions import RayError, RayTaskError

from sharded.runtime.backends.ray.placement import Host
from sharded.runtime.net import liveness, tls
from sharded.runtime.net.channel import Caller, Channel, CutError, LinkError
from sharded.runtime.net.driver_rpc import Connection, Switchboard
from sharded.runtime.net.peer_rpc import Endpoint

SLICE_SECONDS = 0.2  # the longest that a wait goes without seeing Ctrl-C or a loss
_POSTMORTEM_SECONDS = 0.5
_HANDSHAKES = 5  # a device closes a connection whose handshake takes long, as when this process stands still


@dataclass(eq=False)
class Actor:
    """The process that hosts a device, until it is lost."""

    device: int
    host: Host
    handle: Any
    reserved: bool
    secret: bytes
    board: Switchboard
    watch: liveness.Watch[Actor]
    endpoint: Endpoint = field(init=False)
    pid: int = field(init=False)
    process: psutil.Process | None = None
    """Known only in an embedded Ray, whose processes are ours."""
    lost: str | None = None
    hung_up: bool = False
    was_asked_about: bool = False
    given_up: bool = False

    def __post_init__(self) -> None:
        self.compute = Connection(self.board, functools.partial(self.connect, Caller.DRIVER_IN_ORDER), self.hang_up)
        self.beside = Connection(self.board, functools.partial(self.connect, Caller.DRIVER), self.hang_up)

    def connect(self, caller: Caller) -> Channel:
        for _ in range(_HANDSHAKES - 1):
            with contextlib.suppress(CutError):
                return self._connect(caller)
        return self._connect(caller)

    def _connect(self, caller: Caller) -> Channel:
        channel = Channel.to(self.endpoint.address, SLICE_SECONDS, tls.current())
        channel.on_silence = self._bear_silence
        try:
            channel.introduce(self.secret, caller)
        except BaseException:
            channel.close()
            raise
        return channel

    def _bear_silence(self) -> None:
        probe(self.watch, [self])
        if self.lost:
            raise LinkError(self.lost)

    def is_lost(self) -> bool:
        if not ray.is_initialized():  # any call of Ray's would now start a new one
            self.lose("Ray was shut down")
        return self.lost is not None

    def lose(self, cause: str) -> None:
        self.lost = self.lost or f"{cause}, on node {self.host.name}"
        self.compute.close()
        self.beside.close()
        self.watch.forget(self)

    def hang_up(self, cause: str) -> None:
        self.hung_up = self.hung_up or not self.lost
        self.lose(cause)

    def ask_ray_why(self) -> None:
        """A closed connection does not say why, but Ray may know: that it killed the process for memory, say."""
        if self.hung_up and not self.was_asked_about and ray.is_initialized():
            self.was_asked_about = True
            try:
                ray.get(self.handle.installation.remote(), timeout=_POSTMORTEM_SECONDS)
            except ray.exceptions.GetTimeoutError:
                pass
            except RayError as error:
                self.lost = f"{cause_of(error)}, on node {self.host.name}"

    def kill(self, cause: str) -> None:
        self.lose(cause)
        if self.process is not None:  # Ray takes seconds over a frozen process
            with contextlib.suppress(psutil.Error):
                self.process.kill()
        if ray.is_initialized():
            with contextlib.suppress(RayError, ValueError):  # the handle may be of an earlier Ray
                ray.kill(self.handle)


def probe(watch: liveness.Watch[Actor], actors: Iterable[Actor]) -> None:
    """Takes the probes of these a step further, without waiting, and loses any actor that has failed one."""
    for actor, cause in watch.look({each: each.endpoint.ray_address for each in actors if not each.lost}).items():
        actor.lose(cause)


def ask_all(actors: Sequence[Actor], ask: Callable[[Actor], Any]) -> None:
    """Makes a call through Ray to each actor, and waits until that has answered or is lost."""
    for actor, reply in [(actor, ask(actor)) for actor in actors if not actor.is_lost()]:
        while not actor.is_lost():
            try:
                ray.get(reply, timeout=SLICE_SECONDS)
                break
            except ray.exceptions.GetTimeoutError:
                probe(actor.watch, actors)
            except RayError as error:
                actor.lose(cause_of(error))


def cause_of(error: RayError) -> str:
    """Ray's long reports in a few words."""
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "Ray killed it because its node ran out of memory"
    if isinstance(error, ray.exceptions.ActorUnavailableError):
        return "it cannot be reached"
    if isinstance(error, ray.exceptions.RayActorError):
        return "its process died"
    return repr(error.cause) if isinstance(error, RayTaskError) else str(error).strip().partition("\n")[0]
