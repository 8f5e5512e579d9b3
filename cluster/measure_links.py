"""Times one block fetched from a device: by another device, and by the driver."""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable, Sequence

import numpy as np

from sharded.runtime.backend import Host, Peers
from sharded.runtime.ray_backend import RayBackend

MIB = 2**20
SIZES = (0, MIB, 4 * MIB, 16 * MIB)


def median_seconds(call: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=100))


class BlockHolder:
    def __init__(self, device: int, hosts: Sequence[Host], peers: Peers) -> None:
        self._peers = peers
        self._held, self._inbox = np.ones((2, max(SIZES)), np.uint8)

    def allocate(self, nbytes: int) -> np.ndarray:
        return self._inbox[:nbytes]

    def block(self, nbytes: int) -> np.ndarray:
        return self._held[:nbytes]

    def time_fetch(self, device: int, nbytes: int) -> float:
        return median_seconds(lambda: self._peers.request(device, "block", nbytes))


def report(backend: RayBackend, nbytes: int) -> None:
    peer = backend.result(backend.submit(0, "time_fetch", 1, nbytes))
    driver = median_seconds(lambda: backend.result(backend.submit(1, "block", nbytes)))
    figures = [f"{seconds * 1e3:6.2f} ms {nbytes / MIB / seconds:6,.0f} MiB/s" for seconds in (peer, driver)]
    print(f"{nbytes // MIB:2} MiB   peer {figures[0]}   driver {figures[1]}")


if __name__ == "__main__":
    backend = RayBackend(BlockHolder, 2)
    for nbytes in SIZES:
        report(backend, nbytes)
    backend.close()
