"""Gets this process a Ray: the one it has joined, one at an address, or an embedded one."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path

import psutil
import ray

from sharded.machine import usable_cores, usable_memory
from sharded.runtime.backends.ray import compat
from sharded.runtime.net import tls
from sharded.runtime.net.liveness import NOT_RAY, why_unresponsive

_OBJECT_STORE_BYTES = 80 * 2**20  # about the least that Ray accepts: no array goes through it
_LONGEST_TEMP_DIR = 12  # Ray's socket paths below it must fit in 107 bytes
_JOIN_SECONDS = 8
_WORKER_BYTES = 48 * 2**20  # less than an idle actor has to itself

_EMBEDDED_CONFIG = {
    # Nothing reads these records.
    "task_events_report_interval_ms": 0,
    "enable_timeline": False,
    "enable_metrics_collection": False,
    "event_stats": False,
    # Devices hold their own memory limit, and must not be killed for what other programs use.
    "memory_monitor_refresh_ms": 0,
    "worker_niceness": 0,
}

_EMBEDDED_VARIABLES = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


class RaySession:
    """Holds a Ray until `close`, which undoes only what this session did.

    An embedded Ray has `workers` CPUs, and starts that many processes for actors to move into.
    """

    def __init__(self, address: str | None, workers: int) -> None:
        self._undo = contextlib.ExitStack()
        self.embedded, self._owner = False, os.getpid()
        joined = ray.is_initialized()
        address = address or os.environ.get("RAY_ADDRESS")
        if compat.uses_ray_client() or (not joined and "://" in (address or "")):
            raise ValueError(
                "sharded does not run through Ray Client or a URL: run the program on a node of the cluster "
                "(or with `ray job submit`), with address='auto' or 'HOST:PORT'"
            )
        if certificates := tls.current(reread=True):
            certificates.check("127.0.0.1" if not joined and address in (None, "", "local") else None)
        if joined:
            return
        if address in (None, "", "local") and workers > (most := max(usable_cores(), usable_memory() // _WORKER_BYTES)):
            raise ValueError(
                f"devices={workers:,} would each be a process, and this machine has the memory for {most:,} at most: "
                f"start one for each of its {usable_cores()} core(s), or simulate more with backend='local'"
            )
        try:
            self._undo.enter_context(_process_state_kept())
            if address in (None, "", "local"):
                self.embedded = True
                self._start(workers)
            else:
                self._join(str(address))
        except BaseException:
            self.close()
            raise
        atexit.register(self.close)  # before Ray's own hook, which sleeps

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._owner:  # a forked child inherits the exit hook
            self._undo.close()

    def _start(self, workers: int) -> None:
        short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_DIR
        folder = tempfile.mkdtemp(prefix="sharded-", dir=None if short else "/tmp")
        self._undo.callback(shutil.rmtree, folder, ignore_errors=True)
        closed = threading.Event()
        self._undo.callback(closed.set)
        after_shutdown = self._undo.enter_context(contextlib.ExitStack())
        self._undo.callback(ray.shutdown)
        variables = _EMBEDDED_VARIABLES | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        with _init_settings(variables), compat.only_core_services():
            start = functools.partial(
                compat.quiet_init,
                "local",
                num_cpus=workers,
                num_gpus=0,
                resources={"TPU": 0},  # Ray would ask a metadata address about any that it found
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                _temp_dir=folder,
                _system_config=dict(_EMBEDDED_CONFIG),
            )
            _call_on_lasting_thread(start, closed)
        after_shutdown.callback(_start_janitor(folder).communicate, b"\n")

    def _join(self, address: str) -> None:
        _check_token_file()
        with _init_settings({}), compat.joining_within(_JOIN_SECONDS):
            head = _reachable_head(address)
            self._undo.callback(ray.shutdown)
            try:
                compat.quiet_init(head)
            except ray.exceptions.AuthenticationError:
                raise ConnectionError(
                    f"the Ray cluster at {head} refused us, because our token is missing or wrong: set "
                    "RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH (or RAY_AUTH_MODE=disabled, if it uses none)"
                ) from None
            except ConnectionError as error:
                raise ConnectionError(
                    f"cannot join the Ray cluster at {head}: run the program on one of its nodes, "
                    f"or make this machine one with `ray start --address={head} --num-cpus=0`"
                ) from error


def _disown_in_child() -> None:
    """A forked child that exits must not end its parent's job, nor free objects whose threads it lacks."""
    if ray.is_initialized():
        atexit.unregister(ray.shutdown)
        compat.leak_connection()
        if getattr(signal.getsignal(signal.SIGTERM), "__module__", "").startswith("ray."):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # or each worker of a pool would end with a stack trace
        if hasattr(libc := ctypes.CDLL(None), "on_exit"):  # glibc's: leave after Python, before Ray's C++ destructors
            libc.on_exit(libc._exit, None)


os.register_at_fork(after_in_child=_disown_in_child)


def _start_janitor(folder: str) -> subprocess.Popen[bytes]:
    raylet = psutil.Process(compat.raylet_pid())
    script = Path(__file__).with_name("janitor.py")
    return subprocess.Popen(
        [sys.executable, "-P", str(script), folder, *(str(child.pid) for child in raylet.children())],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _check_token_file() -> None:
    """Ray aborts the process over a token file that it cannot use."""
    path = os.environ.get("RAY_AUTH_TOKEN_PATH")
    if not path or os.environ.get("RAY_AUTH_TOKEN"):
        return
    with contextlib.suppress(OSError):
        if Path(path).read_bytes().strip():
            return
    raise ConnectionError(f"RAY_AUTH_TOKEN_PATH is {path}, which is empty or unreadable: put the token there")


def _reachable_head(address: str) -> str:
    """The head's HOST:PORT. Ray itself would try one that does not answer for many minutes."""
    try:
        head = compat.head_address(address)
        host, _, port = head.rpartition(":")
        if not 0 < int(port) < 2**16:
            raise ValueError(port)
    except ConnectionError:
        raise ConnectionError(
            "address='auto' found no Ray running on this machine: start one, or give its HOST:PORT"
        ) from None
    except ValueError:
        raise ValueError(f"address must be 'auto' or 'HOST:PORT', not {address!r}") from None
    if cause := why_unresponsive((host.strip("[]"), int(port)), _JOIN_SECONDS):
        advice = "Check the address, and that its head is running"
        if "TLS" in cause:
            advice = "Set RAY_USE_TLS and the RAY_TLS_* variables as on its nodes"
        elif not tls.current() and (cause == NOT_RAY or "reset" in cause):
            advice += ". If it uses TLS, set RAY_USE_TLS=1 and the RAY_TLS_* variables as on its nodes"
        raise ConnectionError(f"cannot reach a Ray cluster at {head}: {cause}. {advice}")
    return head


def _call_on_lasting_thread(start: Callable[[], None], closed: threading.Event) -> None:
    """Linux kills Ray's processes when the thread that started them ends, so that thread must last."""
    if threading.current_thread() is threading.main_thread():
        return start()
    started: Future[None] = Future()

    def start_and_stay() -> None:
        try:
            start()
            started.set_result(None)
        except BaseException as error:
            started.set_exception(error)
        closed.wait()

    threading.Thread(target=start_and_stay, name="sharded-ray-parent", daemon=True).start()
    return started.result()


@contextlib.contextmanager
def _process_state_kept() -> Iterator[None]:
    """Puts back what a connection to Ray changes in this process."""
    logger = logging.getLogger("ray")
    level, on_sigterm = logger.level, signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        logger.setLevel(level)
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)
        compat.reread_environment()


@contextlib.contextmanager
def _init_settings(variables: dict[str, str]) -> Iterator[None]:
    """Settings for one `ray.init`."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        compat.reread_environment()
        with compat.own_constants():
            yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
