"""Times one block fetched from a device: by another device, and by the driver."""

from __future__ import annotations

import contextlib

from sharded.runtime.backends.ray.backend import RayBackend
from sharded.runtime.backends.ray.survey import Probe, median_seconds
from sharded.runtime.protocol import message

MIB = 2**20
TIMES = 100


def report(backend: RayBackend, nbytes: int) -> None:
    peer = backend.result(backend.submit(0, message(Probe.time_fetch, 1, nbytes, TIMES)))
    driver = median_seconds(lambda: backend.result(backend.submit(1, message(Probe.block, nbytes))), TIMES)
    figures = [f"{seconds * 1e3:6.2f} ms {nbytes / MIB / seconds:6,.0f} MiB/s" for seconds in (peer, driver)]
    print(f"{nbytes // MIB:2} MiB   peer {figures[0]}   driver {figures[1]}")


if __name__ == "__main__":
    with contextlib.closing(RayBackend(Probe, 2)) as backend:
        for nbytes in 0, MIB, 4 * MIB, 16 * MIB:
            report(backend, nbytes)
