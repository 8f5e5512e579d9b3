"""Devices as Ray actors."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import secrets
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import psutil
import ray
from ray.exceptions import RayError, RayTaskError
from ray.runtime_env import RuntimeEnvConfig

from sharded.machine import usable_cores, usable_memory
from sharded.runtime.backend import WHILE_STARTING, DeviceInfo, DeviceLostError, WorkerFactory
from sharded.runtime.backends.ray import actor as ray_actor
from sharded.runtime.backends.ray.placement import (
    Host,
    await_room,
    hosts_for,
    hosts_once,
    live_hosts,
    silent_hosts,
    spread,
    total_room,
)
from sharded.runtime.backends.ray.session import RaySession
from sharded.runtime.net import descriptors, liveness, process_memory, tls
from sharded.runtime.net.channel import Caller, Channel, CutError, LinkError
from sharded.runtime.net.driver_rpc import Call, Connection, Switchboard
from sharded.runtime.net.peer_rpc import Endpoint, encode_call
from sharded.runtime.net.serialization import decode_outcome
from sharded.runtime.protocol import Message

_SLICE_SECONDS = 0.2  # the longest that a wait goes without seeing Ctrl-C or a loss
_START_SECONDS = 25.0  # the longest that a start goes without one more actor answering
_HOST_PATIENCE_SECONDS = 2.0
_POSTMORTEM_SECONDS = 0.5
_HANDSHAKES = 5  # a device closes a connection whose handshake takes long, as when this process stands still
_DESCRIPTORS_PER_DEVICE = 5  # two connections, a probe, and Ray's own in each direction

_log = logging.getLogger("sharded")


@dataclass(eq=False)
class _Actor:
    """The process that hosts a device, until it is lost."""

    device: int
    host: Host
    handle: Any
    reserved: bool
    secret: bytes
    board: Switchboard
    watch: liveness.Watch[_Actor]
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
        channel = Channel.to(self.endpoint.address, _SLICE_SECONDS, tls.current())
        channel.on_silence = self._bear_silence
        try:
            channel.introduce(self.secret, caller)
        except BaseException:
            channel.close()
            raise
        return channel

    def _bear_silence(self) -> None:
        _probe(self.watch, [self])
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
                self.lost = f"{_cause(error)}, on node {self.host.name}"

    def kill(self, cause: str) -> None:
        self.lose(cause)
        if self.process is not None:  # Ray takes seconds over a frozen process
            with contextlib.suppress(psutil.Error):
                self.process.kill()
        if ray.is_initialized():
            with contextlib.suppress(RayError, ValueError):  # the handle may be of an earlier Ray
                ray.kill(self.handle)


def _probe(watch: liveness.Watch[_Actor], actors: Iterable[_Actor]) -> None:
    """Takes the probes of these a step further, without waiting, and loses any actor that has failed one."""
    for actor, cause in watch.look({each: each.endpoint.ray_address for each in actors if not each.lost}).items():
        actor.lose(cause)


class _Call(Call):
    def __init__(self, actor: _Actor) -> None:
        self.actor, self.made = actor, time.monotonic()


class RayBackend:
    """Runs each device in an actor of the Ray already joined, the one at `address`, or an embedded one."""

    def __init__(
        self,
        factory: WorkerFactory,
        devices: int | None,
        address: str | None = None,
        memory_limit: int | None = None,
    ) -> None:
        if devices is not None and devices < 1:
            raise ValueError(f"devices must be at least 1, not {devices}")
        self._factory, self._memory_limit = factory, memory_limit
        self._secret = secrets.token_bytes(32)
        self._import_path = list(sys.path)
        self._actors: list[_Actor] = []
        self._board, self._watch, self._next_look = Switchboard(), liveness.Watch[_Actor](), 0.0
        self.devices: list[DeviceInfo] = []
        self._session = RaySession(address, devices or usable_cores())
        try:
            self._start(self._place(devices, memory_limit))
        except BaseException:
            self.close()
            raise

    def await_room(self, devices: int, memory: int, seconds: float) -> None:
        if not self._session.embedded:
            await_room(devices, memory, seconds)

    def resize(self, devices: int, factory: WorkerFactory, memory: int) -> None:
        before, self._factory = list(self._actors), factory
        self._memory_limit = memory  # reserved even if it was a default, or each growth would find the same room
        try:
            if devices > len(before):
                self._start(self._place(devices - len(before), memory))
                self._announce_devices(before)
        except BaseException:
            devices = len(before)
            raise
        finally:
            for actor in self._actors[devices:]:
                actor.kill("it could not be added")
            del self._actors[devices:], self.devices[devices:]

    def _start(self, hosts: Sequence[Host]) -> None:
        """One more device on each of these."""
        first = len(self._actors)
        descriptors.make_room(_DESCRIPTORS_PER_DEVICE * len(hosts), f"{first + len(hosts):,} devices")
        for device, host in enumerate(hosts, first):
            self._actors.append(self._launch(device, host, reserve=not self._session.embedded))
        for task in WHILE_STARTING:
            task()
        self._open_ports(fresh := self._actors[first:])
        sharers = Counter(actor.host.id for actor in self._actors)
        for actor in fresh:
            host, count = actor.host, sharers[actor.host.id]
            self.devices.append(DeviceInfo(host.name, actor.pid, host.memory // count, max(1, host.cpus // count)))
        self._build_workers(fresh)

    def submit(self, device: int, message: Message) -> _Call:
        actor = self._actors[device]
        return self._send(actor, actor.compute, message)

    def interject(self, device: int, message: Message) -> _Call:
        actor = self._actors[device]
        return self._send(actor, actor.beside, message)

    def wait(self, tickets: Collection[_Call], timeout: float | None) -> list[_Call]:
        now = time.monotonic()
        deadline, expired = now + (math.inf if timeout is None else timeout), False
        while not (done := self._board.finished_among(tickets)) and tickets and not expired:
            self._board.exchange(min(_SLICE_SECONDS, max(0.0, deadline - now)))
            now = time.monotonic()
            expired = now >= deadline
            if now >= self._next_look:
                self._next_look = now + _SLICE_SECONDS / 2
                self._look_into([call for call in tickets if not call.reply], now)
        return done

    def _look_into(self, unanswered: Sequence[_Call], now: float) -> None:
        if overdue := {call.actor for call in unanswered if now - call.made > liveness.QUIET_SECONDS}:
            _probe(self._watch, overdue)
        for call in unanswered:
            if call.actor.lost:  # Ctrl-C may have come before its connections were closed
                self._board.abandon(call)

    def result(self, ticket: Any) -> Any:
        if not ticket.reply:
            self.wait([ticket], None)
        if ticket.actor.lost or not ticket.reply:
            raise DeviceLostError(ticket.actor.device, str(ticket.actor.lost))
        try:
            return decode_outcome(ticket.reply())
        except OSError as error:  # hosts differ in what they can see and in the room that they have
            error.add_note(f"On device {ticket.actor.device}, on node {ticket.actor.host.name}")
            raise

    def give_up(self, device: int) -> None:
        self._actors[device].given_up = True
        self._actors[device].kill("it was stuck in work that had been interrupted")

    def lost_devices(self) -> dict[int, str]:
        for actor in self._actors:
            actor.ask_ray_why()
        return {actor.device: actor.lost for actor in self._actors if actor.lost}

    def replace(self, devices: Sequence[int]) -> None:
        if not ray.is_initialized():
            raise RuntimeError("Ray was shut down, so no device can be replaced: call sh.shutdown() and sh.init()")
        hosts, doubted = self._end([actor for actor in self._actors if actor.lost or actor.device in devices])
        fresh: list[_Actor] = []
        try:
            for old in [actor for actor in self._actors if actor.lost]:
                old.kill("it was replaced")
                fresh.append(self._relaunch(old, hosts, doubted, fresh))
            self._open_ports(fresh)
            for new in fresh:
                self.devices[new.device] = replace(self.devices[new.device], host=new.host.name, pid=new.pid)
                self._actors[new.device] = new
            self._build_workers(fresh)
            self._announce_devices([actor for actor in self._actors if actor not in fresh])
        except BaseException:
            for new in fresh:
                new.kill("its replacement did not start")
            raise

    def close(self) -> None:
        try:
            # Whoever counts the free CPUs next must find ours among them.
            released = sum(actor.reserved and not actor.is_lost() for actor in self._actors)
            expected = total_room(live_hosts(), None) + released if released else 0
            for actor in self._actors:
                actor.kill("the runtime was shut down")
            if released:
                hosts_once(lambda hosts: total_room(hosts, None) >= expected)
        finally:
            self._board.selector.close()
            self._session.close()

    def _send(self, actor: _Actor, link: Connection, message: Message) -> _Call:
        if sys.path != self._import_path:
            _ask_all(self._actors, _send_import_path)
            self._import_path = list(sys.path)
        call = _Call(actor)
        if actor.lost:
            self._board.abandon(call)
        else:
            link.send(call, encode_call(message))
        return call

    def _place(self, devices: int | None, memory: int | None) -> list[Host]:
        if self._session.embedded:
            machine = replace(live_hosts()[0], cpus=usable_cores(), memory=usable_memory())
            return [machine] * (devices or machine.cpus)
        return spread(hosts_for(devices or 1, memory), devices, memory)

    def _end(self, actors: Sequence[_Actor]) -> tuple[list[Host], set[str]]:
        """Kills actors, and loses those on dead hosts. Returns the hosts that answer, and the ids of doubtful ones."""
        ends = liveness.why_each_unresponsive([old.endpoint.ray_address for old in actors], _SLICE_SECONDS)
        # One that was given up may be dying still, and one that only lost its connection is about to.
        ends = [liveness.ENDED if old.given_up or (old.hung_up and not end) else end for old, end in zip(actors, ends)]
        for old in actors:
            old.kill("it was replaced")
        hosts = live_hosts()
        healthy = {host.id for host in hosts}.difference(silent_hosts(hosts, _HOST_PATIENCE_SECONDS))
        if not healthy:
            raise RuntimeError("no node of the Ray cluster answers, so no device can be replaced")
        for actor in self._actors:
            if actor.host.id not in healthy:
                actor.lose("its node does not answer")
        # A device that answers us was lost to a peer, so the fault lies between their hosts.
        doubted = {old.host.id for old, end in zip(actors, ends) if end is None}
        if freed := Counter(old.host.id for old, end in zip(actors, ends) if old.reserved and end == liveness.ENDED):
            hosts = hosts_once(lambda hosts: all(h.cpus >= freed[h.id] for h in hosts if h.id in healthy))
        return [host for host in hosts if host.id in healthy], doubted

    def _relaunch(self, old: _Actor, hosts: Sequence[Host], doubted: set[str], fresh: Sequence[_Actor]) -> _Actor:
        """Starts a successor on the same host, which has the checkpoints, or else on the best of the others.

        Where there is no room, it shares a CPU.
        """
        used = {actor.host.id for actor in self._actors}
        load = Counter(actor.host.id for actor in (*self._actors, *fresh) if not actor.lost)
        taken = Counter(actor.host.id for actor in fresh if actor.reserved)

        def is_full(host: Host) -> bool:
            return host.room(self._memory_limit) <= taken[host.id]

        def drawbacks(host: Host) -> tuple[bool, bool, bool, bool, int]:
            moves, is_doubted = host.id != old.host.id, host.id in doubted
            return is_full(host) and host.id not in used, is_doubted, moves, is_full(host), load[host.id]

        best = min(hosts, key=drawbacks)
        return self._launch(old.device, best, not self._session.embedded and not is_full(best))

    def _launch(self, device: int, host: Host, reserve: bool) -> _Actor:
        options = _actor_class().options(
            num_cpus=int(reserve),
            memory=self._memory_limit if reserve else None,
            scheduling_strategy=ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(host.id, False),
        )
        return _Actor(device, host, options.remote(), reserve, self._secret, self._board, self._watch)

    def _open_ports(self, actors: Sequence[_Actor]) -> None:
        _replies_at_start(actors, [_send_import_path(actor) for actor in actors], _environment_seconds())
        ours = ray_actor.describe_installation()
        found = _replies_at_start(actors, [actor.handle.installation.remote() for actor in actors])
        for actor, theirs in zip(actors, found):
            if theirs != ours:
                raise RuntimeError(
                    f"node {actor.host.name} has {theirs}, but this program has {ours}: "
                    "install the same version on every node"
                )
        options = self._secret, process_memory.is_wanted()
        opened = _replies_at_start(actors, [actor.handle.listen.remote(*options) for actor in actors])
        for actor, (endpoint, pid) in zip(actors, opened):
            actor.endpoint, actor.pid = endpoint, pid
            with contextlib.suppress(psutil.NoSuchProcess):  # the next call will find out
                actor.process = psutil.Process(pid) if self._session.embedded else None

    def _announce_devices(self, actors: Sequence[_Actor]) -> None:
        endpoints = [each.endpoint for each in self._actors]
        _ask_all(actors, lambda actor: actor.handle.set_devices.remote(self.devices, endpoints))

    def _build_workers(self, actors: Sequence[_Actor]) -> None:
        self._announce_devices(actors)
        _replies_at_start(actors, [actor.handle.build_worker.remote(self._factory, actor.device) for actor in actors])
        for actor in actors:
            try:
                actor.compute.open()
                actor.beside.open()  # now, since an abort cannot wait for a handshake with a busy device
            except LinkError as error:
                raise ConnectionError(
                    f"device {actor.device} started on node {actor.host.name}, but {error}: "
                    "the nodes must reach each other on all ports"
                ) from None


@functools.cache
def _actor_class() -> Any:
    ray.cloudpickle.register_pickle_by_value(ray_actor)
    remote: Any = ray.remote  # whose stubs lack an option
    return remote(max_restarts=0, enable_task_events=False)(ray_actor.DeviceActor)  # restarted, it would be empty


def _send_import_path(actor: _Actor) -> Any:
    return actor.handle.adopt_import_path.remote(socket.gethostname(), list(map(os.path.abspath, sys.path)))


def _ask_all(actors: Sequence[_Actor], ask: Callable[[_Actor], Any]) -> None:
    """Makes a call through Ray to each actor, and waits until that has answered or is lost."""
    for actor, reply in [(actor, ask(actor)) for actor in actors if not actor.is_lost()]:
        while not actor.is_lost():
            try:
                ray.get(reply, timeout=_SLICE_SECONDS)
                break
            except ray.exceptions.GetTimeoutError:
                _probe(actor.watch, actors)
            except RayError as error:
                actor.lose(_cause(error))


def _environment_seconds() -> float:
    """How long Ray gives itself to set up this job's runtime environment on a host, before an actor can start."""
    if not (environment := ray.get_runtime_context().runtime_env):
        return 0
    seconds = RuntimeEnvConfig(**environment.get("config", {}))["setup_timeout_seconds"]
    return math.inf if seconds < 0 else seconds


def _replies_at_start(actors: Sequence[_Actor], replies: list[Any], setup_seconds: float = 0) -> list[Any]:
    """A reply from each new actor. These cannot be probed yet, so they get a deadline, and their hosts are probed."""
    pending, patience = dict(zip(replies, actors)), _START_SECONDS + setup_seconds
    while pending:
        ready = _first_reply(pending, _START_SECONDS)
        if not ready and setup_seconds:
            host = next(iter(pending.values())).host.name
            _log.warning("still waiting for a device on node %s, where Ray may be setting up the runtime_env", host)
            ready = _first_reply(pending, setup_seconds)
        actor = pending.pop(ready[0] if ready else next(iter(pending)))
        failure = f"device {actor.device} did not start on node {actor.host.name}"
        if not ready:
            raise RuntimeError(f"{failure} within {patience:g} s: check that the node is up and has a free CPU")
        try:
            ray.get(ready[0])
        except RayError as error:
            raise RuntimeError(f"{failure}: {_cause(error)}") from error
    return ray.get(replies)


def _first_reply(pending: dict[Any, _Actor], seconds: float) -> list[Any]:
    """Empty if none comes in time."""
    deadline = time.monotonic() + seconds
    while not (ready := ray.wait(list(pending), timeout=liveness.QUIET_SECONDS)[0]) and time.monotonic() < deadline:
        silent = silent_hosts([actor.host for actor in pending.values()])
        for actor in pending.values():
            if cause := silent.get(actor.host.id):
                raise RuntimeError(f"device {actor.device} did not start on node {actor.host.name}: {cause}")
    return ready


def _cause(error: RayError) -> str:
    """Ray's long reports in a few words."""
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "Ray killed it because its node ran out of memory"
    if isinstance(error, ray.exceptions.ActorUnavailableError):
        return "it cannot be reached"
    if isinstance(error, ray.exceptions.RayActorError):
        return "its process died"
    return repr(error.cause) if isinstance(error, RayTaskError) else str(error).strip().partition("\n")[0]
