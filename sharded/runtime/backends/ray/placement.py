"""Which host of a Ray cluster each device goes to."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ray

from sharded.runtime.backends.ray import compat
from sharded.runtime.net.liveness import Address, why_each_unresponsive

_REPORT_SECONDS = 2.0
_log = logging.getLogger("sharded")


@dataclass(frozen=True)
class Host:
    """A machine of the cluster, and what is free on it."""

    id: str
    name: str
    ray_address: Address
    cpus: int
    """CPUs that nothing has reserved."""
    memory: int
    """Bytes that nothing has reserved."""

    def room(self, memory_limit: int | None) -> int:
        """How many more devices this host can reserve for."""
        return min(self.cpus, self.memory // memory_limit) if memory_limit else self.cpus


def live_hosts() -> list[Host]:
    """The hosts that Ray believes alive: the driver's first, then by address."""
    free = compat.free_resources()
    hosts = [
        Host(
            id=host["NodeID"],
            name=f"{host['NodeManagerHostname']}-{host['NodeID'][:6]}",
            ray_address=(host["NodeManagerAddress"], host["NodeManagerPort"]),
            cpus=int(free.get(host["NodeID"], {}).get("CPU", 0)),
            memory=int(free.get(host["NodeID"], {}).get("memory", 0)),
        )
        for host in ray.nodes()
        if host["Alive"]
    ]
    here = ray.get_runtime_context().get_node_id()
    return sorted(hosts, key=lambda host: (host.id != here, host.ray_address))


def hosts_once(ready: Callable[[list[Host]], bool]) -> list[Host]:
    """The live hosts once they are `ready`, or as they are after a moment: Ray's figures lag a little."""
    deadline = time.monotonic() + _REPORT_SECONDS
    while not ready(hosts := live_hosts()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return hosts


def silent_hosts(hosts: Sequence[Host], patience: float | None = None) -> dict[str, str]:
    """What is wrong with each that does not answer, by id. Ray lists a dead host as alive for many seconds."""
    addresses = {host.id: host.ray_address for host in hosts}
    return {id: cause for id, cause in zip(addresses, why_each_unresponsive([*addresses.values()], patience)) if cause}


def hosts_for(devices: int, memory_limit: int | None) -> list[Host]:
    """The hosts that answer, once they have room for so many devices or after a moment."""
    offered = [host for host in live_hosts() if host.room(memory_limit)]
    silent = silent_hosts(offered)
    for host in offered:
        if host.id in silent:
            _log.warning("node %s gets no device, since it does not answer: %s", host.name, silent[host.id])

    def answering(hosts: Sequence[Host]) -> list[Host]:
        return [host for host in hosts if host.id not in silent]

    return answering(hosts_once(lambda hosts: total_room(answering(hosts), memory_limit) >= devices))


def total_room(hosts: Sequence[Host], memory_limit: int | None) -> int:
    return sum(host.room(memory_limit) for host in hosts)


def await_room(devices: int, memory: int, seconds: float) -> None:
    """Waits for nodes to join, or CPUs to come free. If time runs out, `spread` will say what is missing."""
    if (room := total_room(live_hosts(), memory)) >= devices or not seconds:
        return
    _log.warning(
        "the cluster has room for %d of %d more device(s): waiting up to %g s for nodes", room, devices, seconds
    )
    # An autoscaler sees a pending group as demand. Unlike `request_resources`, it replaces no other program's request.
    group = ray.util.placement_group([{"CPU": 1, "memory": memory}] * devices)
    try:
        deadline = time.monotonic() + seconds
        while not group.wait(1) and time.monotonic() < deadline:  # in short waits, since none sees Ctrl-C
            pass
    finally:
        ray.util.remove_placement_group(group)


def spread(hosts: Sequence[Host], devices: int | None, memory_limit: int | None) -> list[Host]:
    """Each device's host: as even as the hosts' room allows, with a host's devices adjacent."""
    room = total_room(hosts, memory_limit)
    wanted = devices or max(room, 1)
    if wanted > room:
        each = f"1 CPU and {memory_limit / 2**20:,.0f} MiB" if memory_limit else "1 CPU"
        raise RuntimeError(
            f"{wanted} device(s) of {each} each do not fit: the Ray cluster has room for {room}, with "
            f"{sum(host.cpus for host in hosts)} CPU(s) and "
            f"{sum(host.memory for host in hosts) / 2**20:,.0f} MiB free on {len(hosts)} node(s). "
            "Ask for less, or add nodes"
        )
    slots = sorted((turn, i) for i, host in enumerate(hosts) for turn in range(host.room(memory_limit)))
    return [hosts[i] for i in sorted(i for _, i in slots[:wanted])]
