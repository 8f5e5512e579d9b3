"""Looks at a Ray cluster as devices would see it: from an actor on each node."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import statistics
import tempfile
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import ray

from sharded.runtime.backend import Host, Peers
from sharded.runtime.ray_actor import describe_installation
from sharded.runtime.ray_backend import RayBackend
from sharded.runtime.ray_cluster import RaySession
from sharded.runtime.ray_placement import live_nodes

BLOCK_BYTES = 16 << 20


@dataclass
class NodeReport:
    name: str
    address: str
    free_cpus: int
    free_memory: int
    versions: str | None = None
    """None, as is all that follows, if the node has no free CPU for a probe."""
    spill_dir: str | None = None
    spill_bytes: int | None = None
    """The free space there; None if it cannot be written to."""
    unseen: list[str] = field(default_factory=list)
    bytes_per_second: float | None = None
    """From a device on the next node, or on this one if it is alone."""


def versions() -> str:
    return (
        f"{describe_installation()}, NumPy {np.__version__}, Ray {ray.__version__}, Python {platform.python_version()}"
    )


def median_seconds(call: Callable[[], object], times: int) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=times))


class Probe:
    """Takes a worker's place."""

    def __init__(self, device: int, hosts: Sequence[Host], peers: Peers) -> None:
        self._peers = peers
        self._held, self._inbox = np.ones((2, BLOCK_BYTES), np.uint8)

    def allocate(self, nbytes: int) -> np.ndarray:
        return self._inbox[:nbytes]

    def block(self, nbytes: int) -> np.ndarray:
        return self._held[:nbytes]

    def time_fetch(self, device: int, nbytes: int, times: int) -> float:
        return median_seconds(lambda: self._peers.request(device, "block", nbytes), times)

    def look(self, paths: Sequence[str], spill_dir: str | None) -> dict[str, Any]:
        folder = existing = spill_dir or tempfile.gettempdir()
        while not os.path.exists(existing):  # a device would make the rest
            existing = os.path.dirname(existing)
        usable = os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK)
        return {
            "versions": versions(),
            "spill_dir": folder,
            "spill_bytes": shutil.disk_usage(existing).free if usable else None,
            "unseen": [path for path in paths if not os.access(path, os.R_OK)],
        }


def survey(address: str | None, paths: Sequence[str], spill_dir: str | None) -> list[NodeReport]:
    """All paths must be absolute."""
    with contextlib.closing(RaySession(address, workers=2)):
        nodes = live_nodes()
        reports = {node.name: NodeReport(node.name, node.pulse[0], node.cpus, node.memory) for node in nodes}
        free = [node.cpus for node in nodes if node.cpus]
        devices = min(2, free[0]) if len(free) == 1 else len(free)
        if devices:
            with contextlib.closing(RayBackend(Probe, devices)) as backend:
                for device, host in enumerate(backend.hosts):
                    report = reports[host.node]
                    vars(report).update(backend.result(backend.submit(device, "look", paths, spill_dir)))
                    if devices > 1:
                        fetch = backend.submit(device, "time_fetch", (device + 1) % devices, BLOCK_BYTES, 5)
                        report.bytes_per_second = BLOCK_BYTES / backend.result(fetch)
    return list(reports.values())
