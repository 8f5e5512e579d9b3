"""Looks at a Ray cluster as devices would see it: from an actor on each host."""

from __future__ import annotations

import contextlib
import fcntl
import importlib.metadata
import os
import platform
import shutil
import statistics
import tempfile
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import ray

from sharded.kernels.compiled.routines.routine import can_compile
from sharded.runtime.backend import DeviceInfo, Peers
from sharded.runtime.backends.ray.actor import describe_installation
from sharded.runtime.backends.ray.backend import RayBackend
from sharded.runtime.backends.ray.placement import live_hosts
from sharded.runtime.backends.ray.session import RaySession
from sharded.runtime.memory.spill import default_spill_dir, is_in_memory
from sharded.runtime.protocol import message
from sharded.storage.sniff import ZARR_METADATA

BLOCK_BYTES = 16 << 20
_PACKAGES = ("cloudpickle", "h5py", "llvmlite", "netCDF4", "numcodecs", "scipy", "xarray", "zarr")
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


@dataclass
class HostReport:
    """What `sharded doctor` finds on one host."""

    name: str
    address: str
    free_cpus: int
    free_memory: int
    versions: str | None = None
    """None, as is all that follows, if the host has no free CPU for a probe."""
    spill_dir: str | None = None
    spill_bytes: int | None = None
    """The free space there; None if it cannot be written to."""
    unseen: list[str] = field(default_factory=list)
    bytes_per_second: float | None = None
    """From a device on the next host, or on this one if it is alone."""
    packages: dict[str, str] = field(default_factory=dict)
    """The versions of the other packages that devices use, if they are installed."""
    spills_to_memory: bool = False
    compiles: bool = True
    reads_neighbours: bool = True
    """Whether Yama lets one device read another's memory."""
    unwritable: list[str] = field(default_factory=list)
    """The paths where it could not save."""
    unshared: list[str] = field(default_factory=list)
    """The paths where it does not see what the driver writes."""
    unlocked: list[str] = field(default_factory=list)
    """The paths where it does not see the driver's locks."""


def versions() -> str:
    return (
        f"{describe_installation()}, NumPy {np.__version__}, Ray {ray.__version__}, Python {platform.python_version()}"
    )


def packages() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _save_folder(path: str) -> str:
    """Where a save to this path, or into this folder, makes its files."""
    is_store = any(os.path.exists(os.path.join(path, name)) for name in ZARR_METADATA)
    return path if os.path.isdir(path) and (os.path.ismount(path) or not is_store) else os.path.dirname(path)


def can_save(path: str) -> bool:
    return os.access(_save_folder(path), os.W_OK | os.X_OK)


@contextlib.contextmanager
def _markers(paths: Sequence[str]) -> Iterator[dict[str, str]]:
    """A locked, empty file beside each path, where the driver can make one."""
    with contextlib.ExitStack() as stack:
        markers = {}
        for path in filter(os.path.exists, paths):
            with contextlib.suppress(OSError):
                file = stack.enter_context(tempfile.NamedTemporaryFile(prefix=".sharded-", dir=_save_folder(path)))
                markers[path] = file.name
                os.chmod(file.name, 0o644)
                fcntl.flock(file, fcntl.LOCK_EX)
        yield markers


def _is_locked(marker: str) -> bool:
    try:
        with open(marker, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def median_seconds(call: Callable[[], object], times: int) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=times))


class Probe:
    """A stand-in for a worker, which looks at its host and times fetches."""

    def __init__(self, device: int, infos: Sequence[DeviceInfo], peers: Peers) -> None:
        self._peers = peers
        self._held, self._inbox = np.ones((2, BLOCK_BYTES), np.uint8)

    def allocate(self, nbytes: int) -> np.ndarray:
        return self._inbox[:nbytes]

    def block(self, nbytes: int) -> np.ndarray:
        return self._held[:nbytes]

    def time_fetch(self, device: int, nbytes: int, times: int) -> float:
        return median_seconds(lambda: self._peers.request(device, message(Probe.block, nbytes)), times)

    def look(
        self, report: HostReport, paths: Sequence[str], markers: Mapping[str, str], spill_dir: str | None
    ) -> HostReport:
        folder = existing = spill_dir or default_spill_dir()
        while not os.path.exists(existing):  # a device would make the rest
            existing = os.path.dirname(existing)
        usable = os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK)
        seen = [path for path in paths if os.access(path, os.R_OK)]
        shared = {path: os.path.exists(markers[path]) for path in seen if path in markers}
        return replace(
            report,
            versions=versions(),
            packages=packages(),
            spills_to_memory=is_in_memory(folder),
            compiles=can_compile(),
            reads_neighbours=not os.access(_YAMA, os.R_OK) or _YAMA.read_text().strip() == "0",
            spill_dir=folder,
            spill_bytes=shutil.disk_usage(existing).free if usable else None,
            unseen=[path for path in paths if path not in seen],
            unwritable=[path for path in seen if not can_save(path)],
            unshared=[path for path in shared if not shared[path]],
            unlocked=[path for path in shared if shared[path] and not _is_locked(markers[path])],
        )


def survey(address: str | None, paths: Sequence[str], spill_dir: str | None) -> list[HostReport]:
    """All paths must be absolute."""
    with contextlib.closing(RaySession(address, workers=2)):
        hosts = live_hosts()
        reports = {host.name: HostReport(host.name, host.ray_address[0], host.cpus, host.memory) for host in hosts}
        free = [host.cpus for host in hosts if host.cpus]
        devices = min(2, free[0]) if len(free) == 1 else len(free)
        if devices:
            with contextlib.closing(RayBackend(Probe, devices)) as backend, _markers(paths) as markers:
                for device, info in enumerate(backend.devices):
                    look = message(Probe.look, reports[info.host], paths, markers, spill_dir)
                    report = reports[info.host] = backend.result(backend.submit(device, look))
                    if devices > 1:
                        fetch = backend.submit(
                            device, message(Probe.time_fetch, (device + 1) % devices, BLOCK_BYTES, 5)
                        )
                        report.bytes_per_second = BLOCK_BYTES / backend.result(fetch)
    return list(reports.values())
