"""Every private name of Ray that the package uses. A new version of Ray is checked against this file alone."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
from collections.abc import Iterator
from typing import Any

import ray
from ray import _raylet
from ray._private import ray_constants, services, state, worker
from ray._private.node import Node
from ray.core.generated import common_pb2

_SKIPPED_SERVICES = ("start_api_server", "start_monitor", "start_log_monitor")
"""Methods of Ray's `Node`. The API server is what asks cloud metadata addresses and reports usage."""

free_resources = state.available_resources_per_node


def quiet_init(address: str, **options: Any) -> None:
    with _replaced(worker, "listen_error_messages", _do_nothing):  # it prints a page for each lost actor
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)


def joining_within(seconds: int) -> contextlib.AbstractContextManager[None]:
    """Limits how long `ray.init` looks for a raylet on this host."""
    find = functools.partial(services.get_node_to_connect_for_driver, timeout_seconds=seconds)
    return _replaced(services, "get_node_to_connect_for_driver", find)


@contextlib.contextmanager
def own_constants() -> Iterator[None]:
    """Two settings that Ray reads from the environment on import, which may have happened long ago."""
    with (
        _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),  # loopback stays loopback
        _replaced(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),  # no upload of the folder
    ):
        yield


@contextlib.contextmanager
def only_core_services() -> Iterator[None]:
    """Ray nodes started inside this block have no dashboard, autoscaler or log forwarding."""
    with contextlib.ExitStack() as stack:
        for name in _SKIPPED_SERVICES:
            stack.enter_context(_replaced(Node, name, _do_nothing))
        yield


def reread_environment() -> None:
    native: Any = _raylet  # its type stubs lack these names
    native.Config.initialize("")
    native.AuthenticationTokenLoader.instance().reset_cache()


def head_address(address: str) -> str:
    return services.canonicalize_bootstrap_address(address) or ""


def uses_ray_client() -> bool:
    return ray.util.client.ray.is_connected()


def is_worker() -> bool:
    return worker.global_worker.mode == ray.WORKER_MODE


def own_address() -> tuple[str, int]:
    """Of this process's gRPC server."""
    process: Any = worker.global_worker
    own = common_pb2.Address.FromString(process.core_worker.get_owner_address(ray.put(None)))  # type: ignore[attr-defined]
    return own.ip_address, own.port


def raylet_pid() -> int:
    """Of a Ray that this process has started."""
    node: Any = worker._global_node
    return node.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process.pid


def leak_connection() -> None:
    """Keeps the objects that connect this process to Ray from ever being finalized."""
    for owner in (worker.global_worker, state.state):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def _do_nothing(*args: Any, **options: Any) -> None:
    return None


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replaces a private name of Ray for a while. Fails if it is gone, before anything has started."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
