import os
import signal
import threading

import numpy as np
import psutil
import pytest
import threadpoolctl

from sharded import machine
from sharded.runtime import session
from sharded.runtime.backend import DeviceLostError
from sharded.runtime.backends.ray.backend import RayBackend
from sharded.runtime.net import liveness
from sharded.runtime.protocol import message
from tests.runtime.drivers import survivors
from tests.runtime.fake_worker import FakeWorker, call, submit


@pytest.fixture(scope="module")
def backend():
    backend = RayBackend(FakeWorker, 2, "local")
    yield backend
    backend.close()


def be_impatient(worker=None):
    liveness.QUIET_SECONDS, liveness.PATIENCE_SECONDS = 0.1, 1.5


@pytest.fixture
def impatient(backend, monkeypatch):
    for name in "QUIET_SECONDS", "PATIENCE_SECONDS":
        monkeypatch.setattr(liveness, name, getattr(liveness, name))
    be_impatient()
    call(backend, 0, "run", be_impatient)


def test_devices_are_ray_workers_that_know_their_hosts(backend):
    for device, info in enumerate(backend.devices):
        seen = call(backend, device, "run", lambda w: (w.device, w.devices, os.getpid()))
        assert seen == (device, backend.devices, info.pid)
        assert info.memory == machine.usable_memory() // 2
        assert call(backend, device, "run", lambda w: session.inside_ray_worker())
    assert session.ray_is_joined() and not session.inside_ray_worker()


def test_calls_run_in_order_on_one_thread(backend):
    for i in range(60):
        ballast = np.ones(50_000 if i % 3 == 0 else 1)
        submit(backend, 0, "run", lambda w, i=i, _=ballast: w.notes.append((i, threading.get_ident())))
    order, threads = zip(*call(backend, 0, "run", lambda w: w.notes))
    assert order == tuple(range(60)) and len(set(threads)) == 1


def test_interjections_and_peers_pass_a_busy_compute_thread(backend):
    blocked, asked = submit(backend, 1, "block"), submit(backend, 0, "ask", 1, "number")
    assert backend.wait([blocked, asked], None) == [asked]
    assert backend.result(asked) == 1
    assert backend.wait([blocked], 0.05) == []
    backend.result(backend.interject(1, message(FakeWorker.release)))
    assert backend.result(blocked)


def test_large_arrays_arrive_writable(backend):
    array = np.random.default_rng(0).random((2048, 1024))
    back = call(backend, 0, "run", lambda w: np.negative(array, out=array).T)
    np.testing.assert_array_equal(back, -array.T)
    assert back.flags.writeable


def test_large_calls_do_not_deadlock_against_unread_replies(backend):
    array = np.arange(2**22)
    for ticket in [submit(backend, device, "echo", array) for device in (0, 1, 0, 0)]:
        np.testing.assert_array_equal(backend.result(ticket), array)


def test_blas_gets_the_devices_share_of_the_cores(backend):
    pools = call(backend, 0, "run", lambda w: threadpoolctl.threadpool_info())
    assert all(pool["num_threads"] == backend.devices[0].cores for pool in pools if pool["user_api"] == "blas")
    assert psutil.Process(backend.devices[0].pid).nice() == psutil.Process().nice()


def test_a_workers_exception_arrives_as_itself(backend):
    with pytest.raises(FileNotFoundError) as caught:
        call(backend, 0, "ask", 1, "run", lambda w: os.stat("/no/such/file"))
    assert type(caught.value) is FileNotFoundError and caught.value.filename == "/no/such/file"
    assert "<lambda>" in str(caught.value.__cause__)
    assert call(backend, 0, "number") == 0


def test_devices_follow_the_drivers_import_path(backend, tmp_path, monkeypatch):
    (tmp_path / "a_users_module.py").write_text("def twice(worker): return 2 * worker.device")
    monkeypatch.syspath_prepend(tmp_path)
    assert call(backend, 1, "run", __import__("a_users_module").twice) == 2


def test_holding_the_gil_is_no_loss(backend, impatient):
    holding = submit(backend, 1, "hold_gil", 3)
    assert backend.wait([holding], 0.3) == []
    asked = submit(backend, 0, "ask", 1, "number")
    assert (backend.result(holding), backend.result(asked)) == ("done", 1)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_device_is_noticed_and_replaced(backend, impatient, fault):
    assert call(backend, 0, "ask", 1, "number") == 1
    old = psutil.Process(backend.devices[1].pid)
    old.send_signal(fault)
    direct, through_peer = submit(backend, 1, "block"), submit(backend, 0, "ask", 1, "block")
    assert backend.wait([direct], None) == [direct]
    for ticket in direct, through_peer, submit(backend, 1, "number"):
        with pytest.raises(DeviceLostError) as caught:
            backend.result(ticket)
        assert caught.value.device == 1
    backend.replace([1])
    assert call(backend, 0, "ask", 1, "run", lambda w: os.getpid()) == backend.devices[1].pid != old.pid
    assert call(backend, 0, "run", lambda w: w.devices) == backend.devices
    assert survivors([old]) == []
