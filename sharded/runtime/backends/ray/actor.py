"""The Ray actor that hosts one device's worker.

This module travels to the hosts by value and imports `sharded` only inside methods, so that an actor starts
on a host that lacks the package and can say so.
"""

from __future__ import annotations

import gc
import hashlib
import importlib
import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sharded.runtime.backend import DeviceInfo, WorkerFactory
    from sharded.runtime.net.peer_rpc import Endpoint


class DeviceActor:
    """The actor through which Ray starts a worker and wires it to its peers. Messages then come over TCP."""

    def __init__(self) -> None:
        self._infos: list[DeviceInfo] = []
        # OpenBLAS reads it on loading. Its threads would spin for 2**28 cycles on cores that were only lent to a call.
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")

    def adopt_import_path(self, driver_hostname: str, path: Sequence[str]) -> None:
        """On the driver's machine its modules win; elsewhere they only add to the host's own."""
        first, second = (path, sys.path) if driver_hostname == socket.gethostname() else (sys.path, path)
        sys.path[:] = dict.fromkeys([*first, *second])
        importlib.invalidate_caches()

    def installation(self) -> str:
        """What this process finds of the package, in words that are equal where the code is."""
        return describe_installation()

    def listen(self, secret: bytes, copies_directly: bool) -> tuple[Endpoint, int]:
        """Opens the port for peers, and returns this device's endpoint and process id."""
        from sharded.runtime.backends.ray.compat import own_address
        from sharded.runtime.net import descriptors, process_memory
        from sharded.runtime.net.peer_rpc import MOST_CONNECTIONS, Endpoint, TcpPeers

        descriptors.make_room(2 * MOST_CONNECTIONS + 8, "its peers")
        if not copies_directly:
            os.environ[process_memory.SWITCH] = "0"
        own = own_address()
        self._peers = TcpPeers(own[0], secret)
        return Endpoint(self._peers.address, own), os.getpid()

    def set_devices(self, infos: Sequence[DeviceInfo], endpoints: Sequence[Endpoint]) -> None:
        self._infos[:] = infos  # in place: the worker holds this list
        self._peers.set_endpoints(endpoints)

    def build_worker(self, factory: WorkerFactory, device: int) -> None:
        from threadpoolctl import threadpool_limits

        from sharded.runtime.memory import malloc

        malloc.take_charge()
        for module in "sharded.kernels.compiled.llvm", "numcodecs", "zstandard":  # or the first large run would wait
            importlib.import_module(module)
        cores = self._infos[device].cores
        os.environ["OMP_NUM_THREADS"] = str(cores)  # for libraries that are loaded later
        threadpool_limits(cores, user_api="blas")
        self._peers.serve(factory(device, self._infos, self._peers))
        gc.freeze()  # a full collection over Ray's and NumPy's modules would stall every device of a run


def describe_installation() -> str:
    """With a digest of the source, since a version stays the same from one commit to the next."""
    try:
        package = importlib.import_module("sharded")
    except ImportError as error:
        return f"no working sharded ({error})"
    digest = hashlib.sha256()
    for folder in package.__path__:
        for file in sorted(Path(folder).rglob("*.py")):
            if all(part.isidentifier() for part in file.relative_to(folder).with_suffix("").parts):  # no editor's file
                digest.update(file.read_bytes())
    return f"sharded {getattr(package, '__version__', 'of no version')} (code {digest.hexdigest()[:8]})"
