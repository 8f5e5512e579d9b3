"""Devices as Ray actors."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import psutil
import ray
from ray.exceptions import RayError, RayTaskError

from sharded.runtime import pulse, ray_actor
from sharded.runtime.backend import DeviceLostError, Host, WorkerFactory
from sharded.runtime.machine import usable_cores, usable_memory
from sharded.runtime.messages import decode_outcome, encode, from_parts, to_parts
from sharded.runtime.ray_cluster import RaySession
from sharded.runtime.ray_placement import Node, live_nodes, nodes_once, spread, total_room
from sharded.runtime.transport import Endpoint

_SLICE_SECONDS = 0.2  # the longest that a wait goes without seeing Ctrl-C or a loss
_START_SECONDS = 25.0  # the longest that a start goes without one more actor answering
_NODE_PATIENCE_SECONDS = 2.0


@dataclass(eq=False)
class _Actor:
    """One life of a device."""

    device: int
    node: Node
    handle: Any
    reserved: bool
    endpoint: Endpoint = field(init=False)
    pid: int = field(init=False)
    process: psutil.Process | None = None
    """Known only in an embedded Ray, whose processes are ours."""
    lost: str | None = None
    next_pulse: float = 0.0

    def watch(self, silent_since: float) -> None:
        """Takes the pulse in the background, if it is due."""
        if time.monotonic() >= max(self.next_pulse, silent_since + pulse.QUIET_SECONDS):
            self.next_pulse = float("inf")
            threading.Thread(target=self._take_pulse, name="sharded-pulse", daemon=True).start()

    def _take_pulse(self) -> None:
        if cause := pulse.why_no_pulse(self.endpoint.pulse):
            self.lose(cause)
        self.next_pulse = time.monotonic() + pulse.QUIET_SECONDS

    def is_lost(self) -> bool:
        if not ray.is_initialized():  # any call of Ray's would now start a new one
            self.lose("Ray was shut down")
        return self.lost is not None

    def lose(self, cause: str) -> None:
        self.lost = self.lost or f"{cause}, on node {self.node.name}"

    def kill(self, cause: str) -> None:
        self.lose(cause)
        if self.process is not None:  # Ray takes seconds over a frozen process
            with contextlib.suppress(psutil.Error):
                self.process.kill()
        if ray.is_initialized():
            with contextlib.suppress(RayError, ValueError):  # the handle may be of an earlier Ray
                ray.kill(self.handle)


@dataclass(eq=False, slots=True)
class _Call:
    actor: _Actor
    reply: Any
    made: float = field(default_factory=time.monotonic)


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
        self.hosts: list[Host] = []
        self._session = RaySession(address, devices or usable_cores())
        try:
            nodes = self._place(devices)
            for device, node in enumerate(nodes):
                self._actors.append(self._launch(device, node, reserve=not self._session.embedded))
            self._open_ports(self._actors)
            sharers = Counter(nodes)
            for actor in self._actors:
                node, count = actor.node, sharers[actor.node]
                self.hosts.append(Host(node.name, actor.pid, node.memory // count, max(1, node.cpus // count)))
            self._build_workers(self._actors)
        except BaseException:
            self.close()
            raise

    def submit(self, device: int, method: str, *args: Any) -> _Call:
        actor = self._actors[device]
        return self._send(actor, actor.handle.call, (method, args))

    def interject(self, device: int, method: str, *args: Any) -> _Call:
        actor = self._actors[device]
        return self._send(actor, actor.handle.call_beside, (method, args))

    def wait(self, tickets: Sequence[_Call], timeout: float | None) -> list[_Call]:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while tickets:
            if lost := [call for call in tickets if call.actor.is_lost()]:
                return lost
            replies = list({call.reply for call in tickets})
            seconds = min(_SLICE_SECONDS, max(0.0, deadline - time.monotonic()))
            ready, pending = ray.wait(replies, timeout=seconds)
            if ready and pending:
                ready += ray.wait(pending, num_returns=len(pending), timeout=0)[0]
            for call in tickets:
                call.actor.watch(call.made)
            if ready or time.monotonic() >= deadline:
                done = set(ready)
                return [call for call in tickets if call.reply in done]
        return []

    def result(self, ticket: _Call) -> Any:
        parts = self._reply(ticket)
        return decode_outcome(from_parts((parts,) if isinstance(parts, bytes) else parts))

    def replace(self, device: int) -> None:
        """Gives a device a new actor with a fresh worker. Its calls in progress count as lost."""
        if not ray.is_initialized():
            raise DeviceLostError(device, "Ray was shut down, so it cannot be replaced")
        old = self._actors[device]
        node, reserve = self._place_again(old)
        new = self._launch(device, node, reserve)
        try:
            self._open_ports([new])
            self._actors[device] = new
            self.hosts[device] = replace(self.hosts[device], node=node.name, pid=new.pid)
            self._build_workers([new])
        except BaseException:
            new.kill("its replacement did not start")
            raise
        others = [actor for actor in self._actors if actor is not new and not actor.lost]
        for call in [self._announce_devices(actor) for actor in others]:
            with contextlib.suppress(DeviceLostError):  # its own replacement will be told
                self._reply(call)

    def close(self) -> None:
        try:
            # Whoever counts the free CPUs next must find ours among them.
            released = sum(actor.reserved and not actor.is_lost() for actor in self._actors)
            expected = total_room(live_nodes(), None) + released if released else 0
            for actor in self._actors:
                actor.kill("the runtime was shut down")
            if released:
                nodes_once(lambda nodes: total_room(nodes, None) >= expected)
        finally:
            self._session.close()

    def _send(self, actor: _Actor, method: Any, content: Any) -> _Call:
        if actor.is_lost():
            return _Call(actor, None)
        if sys.path != self._import_path:
            self._import_path = list(sys.path)
            for each in self._actors:
                _send_import_path(each)
        return _Call(actor, method.remote(*to_parts(encode(content))))

    def _reply(self, call: _Call) -> Any:
        actor = call.actor
        while not actor.is_lost():
            try:
                return ray.get(call.reply, timeout=_SLICE_SECONDS)
            except ray.exceptions.GetTimeoutError:
                actor.watch(call.made)
            except RayError as error:
                actor.lose(_cause(error))
        raise DeviceLostError(actor.device, str(actor.lost))

    def _place(self, devices: int | None) -> list[Node]:
        if self._session.embedded:
            machine = replace(live_nodes()[0], cpus=usable_cores(), memory=usable_memory())
            return [machine] * (devices or machine.cpus)
        nodes = nodes_once(lambda nodes: total_room(nodes, self._memory_limit) >= (devices or 1))
        return spread(nodes, devices, self._memory_limit)

    def _place_again(self, old: _Actor) -> tuple[Node, bool]:
        """Kills an actor, and returns the node for its successor and whether that has room to reserve."""
        # A process that ended says nothing against its node. A silent or unreachable one does.
        ended = pulse.why_no_pulse(old.endpoint.pulse, _SLICE_SECONDS) == pulse.ENDED
        old.kill("it was replaced")
        nodes = live_nodes()
        with ThreadPoolExecutor(32) as pool:  # Ray lists a dead node as alive for many seconds
            causes = pool.map(lambda node: pulse.why_no_pulse(node.pulse, _NODE_PATIENCE_SECONDS), nodes)
            healthy = {node.id for node, cause in zip(nodes, causes) if cause is None}
        if old.node.id not in healthy:
            for actor in self._actors:
                if actor.node.id == old.node.id:
                    actor.lose("its node does not answer")
        elif ended and old.reserved:
            nodes = nodes_once(lambda nodes: any(node.id == old.node.id and node.cpus for node in nodes))
        used = {actor.node.id for actor in self._actors}
        load = Counter(actor.node.id for actor in self._actors if not actor.lost)

        def drawbacks(node: Node) -> tuple[bool, bool, bool, int]:
            full = not node.room(self._memory_limit)
            return full and node.id not in used, node.id == old.node.id and not ended, full, load[node.id]

        best = min((node for node in nodes if node.id in healthy), key=drawbacks, default=None)
        if best is None:
            raise DeviceLostError(old.device, "no node of the Ray cluster answers, so it cannot be replaced")
        return best, not self._session.embedded and best.room(self._memory_limit) > 0

    def _launch(self, device: int, node: Node, reserve: bool) -> _Actor:
        options = _actor_class().options(
            num_cpus=int(reserve),
            memory=self._memory_limit if reserve else None,
            scheduling_strategy=ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.id, False),
        )
        return _Actor(device, node, options.remote(), reserve)

    def _open_ports(self, actors: Sequence[_Actor]) -> None:
        _replies_at_start(actors, [_send_import_path(actor) for actor in actors])
        ours = ray_actor.describe_installation()
        found = _replies_at_start(actors, [actor.handle.installation.remote() for actor in actors])
        for actor, theirs in zip(actors, found):
            if theirs != ours:
                raise RuntimeError(
                    f"node {actor.node.name} has {theirs}, but this program has {ours}: "
                    "install the same version on every node"
                )
        opened = _replies_at_start(actors, [actor.handle.listen.remote(self._secret) for actor in actors])
        for actor, (endpoint, pid) in zip(actors, opened):
            actor.endpoint, actor.pid = endpoint, pid
            actor.process = psutil.Process(pid) if self._session.embedded else None

    def _announce_devices(self, actor: _Actor) -> _Call:
        endpoints = [each.endpoint for each in self._actors]
        return _Call(actor, actor.handle.set_devices.remote(self.hosts, endpoints))

    def _build_workers(self, actors: Sequence[_Actor]) -> None:
        for call in [self._announce_devices(actor) for actor in actors]:
            self._reply(call)
        for call in [self._send(a, a.handle.build_worker, (self._factory, a.device)) for a in actors]:
            self.result(call)


@functools.cache
def _actor_class() -> Any:
    ray.cloudpickle.register_pickle_by_value(ray_actor)
    options: dict[str, Any] = {
        "max_restarts": 0,  # a restarted actor would be empty, and say nothing
        "enable_task_events": False,
        "concurrency_groups": {ray_actor.BESIDE_COMPUTE: 1},
    }
    return ray.remote(**options)(ray_actor.DeviceActor)


def _send_import_path(actor: _Actor) -> Any:
    return actor.handle.adopt_import_path.remote(socket.gethostname(), list(map(os.path.abspath, sys.path)))


def _replies_at_start(actors: Sequence[_Actor], replies: list[Any]) -> list[Any]:
    """A reply from each new actor. These have no known pulse yet, so they get a deadline."""
    pending = dict(zip(replies, actors))
    while pending:
        ready, _ = ray.wait(list(pending), timeout=_START_SECONDS)
        actor = pending.pop(ready[0] if ready else next(iter(pending)))
        failure = f"device {actor.device} did not start on node {actor.node.name}"
        if not ready:
            raise RuntimeError(f"{failure} within {_START_SECONDS:g} s: check that the node is up and has a free CPU")
        try:
            ray.get(ready[0])
        except RayError as error:
            raise RuntimeError(f"{failure}: {_cause(error)}") from error
    return ray.get(replies)


def _cause(error: RayError) -> str:
    """Ray's long reports in a few words."""
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "Ray killed it because its node ran out of memory"
    if isinstance(error, ray.exceptions.ActorUnavailableError):
        return "it cannot be reached"
    if isinstance(error, ray.exceptions.RayActorError):
        return "its process died"
    return repr(error.cause) if isinstance(error, RayTaskError) else str(error).strip().partition("\n")[0]
