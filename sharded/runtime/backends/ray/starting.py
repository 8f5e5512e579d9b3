"""The steps by which new actors become devices, each with a deadline."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import socket
import sys
import time
from collections.abc import Sequence
from typing import Any

import psutil
import ray
from ray.exceptions import RayError
from ray.runtime_env import RuntimeEnvConfig

from sharded.runtime.backend import WorkerFactory
from sharded.runtime.backends.ray import actor as ray_actor
from sharded.runtime.backends.ray.placement import silent_hosts
from sharded.runtime.backends.ray.record import Actor, cause_of
from sharded.runtime.net import liveness, process_memory
from sharded.runtime.net.channel import LinkError

_START_SECONDS = 25.0  # the longest that a start goes without one more actor answering

_log = logging.getLogger("sharded")


@functools.cache
def actor_class() -> Any:
    ray.cloudpickle.register_pickle_by_value(ray_actor)
    remote: Any = ray.remote  # whose stubs lack an option
    return remote(max_restarts=0, enable_task_events=False)(ray_actor.DeviceActor)  # restarted, it would be empty


def send_import_path(actor: Actor) -> Any:
    return actor.handle.adopt_import_path.remote(socket.gethostname(), list(map(os.path.abspath, sys.path)))


def open_ports(actors: Sequence[Actor], secret: bytes, is_embedded: bool) -> None:
    """Waits until new actors listen, and notes where."""
    _replies_at_start(actors, [send_import_path(actor) for actor in actors], _environment_seconds())
    ours = ray_actor.describe_installation()
    found = _replies_at_start(actors, [actor.handle.installation.remote() for actor in actors])
    for actor, theirs in zip(actors, found):
        if theirs != ours:
            raise RuntimeError(
                f"node {actor.host.name} has {theirs}, but this program has {ours}: "
                "install the same version on every node"
            )
    options = secret, process_memory.is_wanted()
    opened = _replies_at_start(actors, [actor.handle.listen.remote(*options) for actor in actors])
    for actor, (endpoint, pid) in zip(actors, opened):
        actor.endpoint, actor.pid = endpoint, pid
        with contextlib.suppress(psutil.NoSuchProcess):  # the next call will find out
            actor.process = psutil.Process(pid) if is_embedded else None


def build_workers(actors: Sequence[Actor], factory: WorkerFactory) -> None:
    """Gives each actor its worker, and connects to it. They must know the devices by now."""
    _replies_at_start(actors, [actor.handle.build_worker.remote(factory, actor.device) for actor in actors])
    for actor in actors:
        try:
            actor.compute.open()
            actor.beside.open()  # now, since an abort cannot wait for a handshake with a busy device
        except LinkError as error:
            raise ConnectionError(
                f"device {actor.device} started on node {actor.host.name}, but {error}: "
                "the nodes must reach each other on all ports"
            ) from None


def _environment_seconds() -> float:
    """How long Ray gives itself to set up this job's runtime environment on a host, before an actor can start."""
    if not (environment := ray.get_runtime_context().runtime_env):
        return 0
    seconds = RuntimeEnvConfig(**environment.get("config", {}))["setup_timeout_seconds"]
    return math.inf if seconds < 0 else seconds


def _replies_at_start(actors: Sequence[Actor], replies: list[Any], setup_seconds: float = 0) -> list[Any]:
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
            raise RuntimeError(f"{failure}: {cause_of(error)}") from error
    return ray.get(replies)


def _first_reply(pending: dict[Any, Actor], seconds: float) -> list[Any]:
    """Empty if none comes in time."""
    deadline = time.monotonic() + seconds
    while not (ready := ray.wait(list(pending), timeout=liveness.QUIET_SECONDS)[0]) and time.monotonic() < deadline:
        silent = silent_hosts([actor.host for actor in pending.values()])
        for actor in pending.values():
            if cause := silent.get(actor.host.id):
                raise RuntimeError(f"device {actor.device} did not start on node {actor.host.name}: {cause}")
    return ready
