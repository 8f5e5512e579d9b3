"""Which node of a Ray cluster each device goes to."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ray
from ray._private.state import available_resources_per_node

from sharded.runtime.net.liveness import Address

_REPORT_SECONDS = 2.0


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    pulse: Address
    cpus: int
    """CPUs that nothing has reserved."""
    memory: int
    """Bytes that nothing has reserved."""

    def room(self, memory_limit: int | None) -> int:
        """How many more devices this node can reserve for."""
        return min(self.cpus, self.memory // memory_limit) if memory_limit else self.cpus


def live_nodes() -> list[Node]:
    """The nodes that Ray believes alive: the driver's first, then by address."""
    free = available_resources_per_node()
    nodes = [
        Node(
            id=node["NodeID"],
            name=f"{node['NodeManagerHostname']}-{node['NodeID'][:6]}",
            pulse=(node["NodeManagerAddress"], node["NodeManagerPort"]),
            cpus=int(free.get(node["NodeID"], {}).get("CPU", 0)),
            memory=int(free.get(node["NodeID"], {}).get("memory", 0)),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
    here = ray.get_runtime_context().get_node_id()
    return sorted(nodes, key=lambda node: (node.id != here, node.pulse))


def nodes_once(ready: Callable[[list[Node]], bool]) -> list[Node]:
    """The live nodes once they are `ready`, or as they are after a moment: Ray's figures lag a little."""
    deadline = time.monotonic() + _REPORT_SECONDS
    while not ready(nodes := live_nodes()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return nodes


def total_room(nodes: Sequence[Node], memory_limit: int | None) -> int:
    return sum(node.room(memory_limit) for node in nodes)


def spread(nodes: Sequence[Node], devices: int | None, memory_limit: int | None) -> list[Node]:
    """Each device's node: as even as the nodes' room allows, with a node's devices adjacent."""
    room = total_room(nodes, memory_limit)
    wanted = devices or max(room, 1)
    if wanted > room:
        each = f"1 CPU and {memory_limit / 2**20:,.0f} MiB" if memory_limit else "1 CPU"
        raise RuntimeError(
            f"{wanted} device(s) of {each} each do not fit: the Ray cluster has room for {room}, with "
            f"{sum(node.cpus for node in nodes)} CPU(s) and "
            f"{sum(node.memory for node in nodes) / 2**20:,.0f} MiB free on {len(nodes)} node(s). "
            "Ask for less, or add nodes"
        )
    slots = sorted((turn, i) for i, node in enumerate(nodes) for turn in range(node.room(memory_limit)))
    return [nodes[i] for i in sorted(i for _, i in slots[:wanted])]
