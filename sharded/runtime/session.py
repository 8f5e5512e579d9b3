"""The one runtime of this process."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from sharded.graph.node import Node
from sharded.graph.sharding_rules import StaleArrayError
from sharded.runtime.settings import read_settings
from sharded.sharding.mesh import Fleet
from sharded.sharding.shardings import forget_mesh

if TYPE_CHECKING:
    from sharded.runtime.scheduler import Runtime

_lock = threading.RLock()
_runtime: Runtime | None = None
_forked_from_ray = False


def start(options: dict[str, Any], default_backend: str = "ray") -> Runtime:
    from sharded.runtime.scheduler import Runtime  # with the planner, a third of the time that importing takes

    global _runtime
    with _lock:
        settings = read_settings(options, default_backend)
        if _runtime is not None:
            raise RuntimeError(
                "sharded is already running, since sh.init() or the first array: call sh.shutdown() first"
            )
        if _forked_from_ray and settings.backend == "ray":
            raise RuntimeError(
                "this process was forked from one that uses Ray, and Ray does not work after a fork: "
                "call sh.init(backend='local') here, or start it with multiprocessing's 'spawn' method"
            )
        _runtime = Runtime(settings)
        atexit.unregister(stop)
        atexit.register(stop)  # after Ray has registered its own, so that ours runs first
        return _runtime


def stop(runtime: Runtime | None = None) -> None:
    """Ends the current runtime; if one is given, only if it is that one."""
    global _runtime
    with _lock:
        if _runtime is not None and runtime in (None, _runtime):
            ending, _runtime = _runtime, None
            forget_mesh()
            ending.close()


def current() -> Runtime:
    """Starts one if there is none."""
    if (runtime := _runtime) is not None:
        return runtime
    with _lock:
        if _forked_from_ray or inside_ray_worker():
            return _runtime or start({"backend": "local"})
        return _runtime or start({}, "ray" if ray_is_joined() or os.environ.get("RAY_ADDRESS") else "local")


def ray_is_joined() -> bool:
    """Whether this process is connected to a Ray, as a driver or as a worker. Imports no Ray."""
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    return is_initialized is not None and is_initialized()


def inside_ray_worker() -> bool:
    """Whether this process runs Ray tasks or an actor."""
    if not ray_is_joined():
        return False
    from sharded.runtime.backends.ray.compat import is_worker

    return is_worker()


def running() -> Runtime | None:
    return _runtime


def is_current(fleet: Fleet) -> bool:
    return (runtime := _runtime) is not None and fleet is runtime.fleet


def runtime_of(node: Node) -> Runtime:
    if (runtime := _runtime) is None or node.placement.fleet is not runtime.fleet:
        raise StaleArrayError
    return runtime


def _forget_in_child() -> None:
    """A forked process has none of the threads, and must not end its parent's devices."""
    global _runtime, _lock, _forked_from_ray
    if _runtime is not None:
        _runtime.dispatcher.closed, _runtime.dispatcher.lock = True, threading.RLock()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_runtime))  # for good: its finalizers would reach the parent's
    _forked_from_ray = ray_is_joined()
    _runtime, _lock = None, threading.RLock()
    forget_mesh()


os.register_at_fork(after_in_child=_forget_in_child)
