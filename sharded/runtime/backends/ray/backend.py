"""Devices as Ray actors."""

from __future__ import annotations

import math
import secrets
import sys
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import ray

from sharded.machine import usable_cores, usable_memory
from sharded.runtime.backend import WHILE_STARTING, DeviceInfo, DeviceLostError, WorkerFactory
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
from sharded.runtime.backends.ray.record import SLICE_SECONDS, Actor, ask_all, probe
from sharded.runtime.backends.ray.session import RaySession
from sharded.runtime.backends.ray.starting import actor_class, build_workers, open_ports, send_import_path
from sharded.runtime.net import descriptors, liveness
from sharded.runtime.net.driver_rpc import Call, Connection, Switchboard
from sharded.runtime.net.peer_rpc import encode_call
from sharded.runtime.net.serialization import decode_outcome
from sharded.runtime.protocol import Message

_HOST_PATIENCE_SECONDS = 2.0
_DESCRIPTORS_PER_DEVICE = 5  # two connections, a probe, and Ray's own in each direction


class _Call(Call):
    def __init__(self, actor: Actor) -> None:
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
        self._actors: list[Actor] = []
        self._board, self._watch, self._next_look = Switchboard(), liveness.Watch[Actor](), 0.0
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
        open_ports(fresh := self._actors[first:], self._secret, self._session.embedded)
        sharers = Counter(actor.host.id for actor in self._actors)
        for actor in fresh:
            host, count = actor.host, sharers[actor.host.id]
            self.devices.append(DeviceInfo(host.name, actor.pid, host.memory // count, max(1, host.cpus // count)))
        self._announce_devices(fresh)
        build_workers(fresh, self._factory)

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
            self._board.exchange(min(SLICE_SECONDS, max(0.0, deadline - now)))
            now = time.monotonic()
            expired = now >= deadline
            if now >= self._next_look:
                self._next_look = now + SLICE_SECONDS / 2
                self._look_into([call for call in tickets if not call.reply], now)
        return done

    def _look_into(self, unanswered: Sequence[_Call], now: float) -> None:
        if overdue := {call.actor for call in unanswered if now - call.made > liveness.QUIET_SECONDS}:
            probe(self._watch, overdue)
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
        fresh: list[Actor] = []
        try:
            for old in [actor for actor in self._actors if actor.lost]:
                old.kill("it was replaced")
                fresh.append(self._relaunch(old, hosts, doubted, fresh))
            open_ports(fresh, self._secret, self._session.embedded)
            for new in fresh:
                self.devices[new.device] = replace(self.devices[new.device], host=new.host.name, pid=new.pid)
                self._actors[new.device] = new
            self._announce_devices(fresh)
            build_workers(fresh, self._factory)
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

    def _send(self, actor: Actor, link: Connection, message: Message) -> _Call:
        if sys.path != self._import_path:
            ask_all(self._actors, send_import_path)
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

    def _end(self, actors: Sequence[Actor]) -> tuple[list[Host], set[str]]:
        """Kills actors, and loses those on dead hosts. Returns the hosts that answer, and the ids of doubtful ones."""
        ends = liveness.why_each_unresponsive([old.endpoint.ray_address for old in actors], SLICE_SECONDS)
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

    def _relaunch(self, old: Actor, hosts: Sequence[Host], doubted: set[str], fresh: Sequence[Actor]) -> Actor:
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

    def _launch(self, device: int, host: Host, reserve: bool) -> Actor:
        options = actor_class().options(
            num_cpus=int(reserve),
            memory=self._memory_limit if reserve else None,
            scheduling_strategy=ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(host.id, False),
        )
        return Actor(device, host, options.remote(), reserve, self._secret, self._board, self._watch)

    def _announce_devices(self, actors: Sequence[Actor]) -> None:
        endpoints = [each.endpoint for each in self._actors]
        ask_all(actors, lambda actor: actor.handle.set_devices.remote(self.devices, endpoints))
