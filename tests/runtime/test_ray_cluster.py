"""Starting, borrowing and leaving a Ray."""

import inspect
import os
import re
import signal
import subprocess

import psutil
from ray._private import node, services, worker

from sharded.runtime.backends.ray import compat
from tests.runtime.drivers import ROOT, plain_environment, python, succeed, survivors


def test_rays_private_names_still_do_what_we_rely_on():
    for name in compat._SKIPPED_SERVICES:
        assert f"self.{name}(" in inspect.getsource(node.Node)
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services.get_node_ip_address)
    assert "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV" in inspect.getsource(worker)
    assert "target=listen_error_messages" in inspect.getsource(worker.connect)
    assert "timeout_seconds" in inspect.signature(services.get_node_to_connect_for_driver).parameters


def test_rays_private_names_are_used_in_one_file():
    private = re.compile(r"\bray(\._[a-z]|\.core\b|\.util\.client| import _)|get_runtime_context\(\)\.worker")
    assert [file.name for file in (ROOT / "sharded").rglob("*.py") if private.search(file.read_text())] == ["compat.py"]


def test_the_embedded_ray_is_private_quiet_and_tidy(tmp_path):
    program = """
        import ipaddress, subprocess, threading
        import ray
        from sharded.runtime.backends.ray.backend import RayBackend
        from tests.runtime.drivers import survivors

        before = dict(os.environ), signal.getsignal(signal.SIGTERM)
        backend = RayBackend(FakeWorker, 3)
        assert call(backend, 2, "ask", 0, "number") == 0
        children = psutil.Process().children(recursive=True)
        ports = [c.laddr for p in [psutil.Process(), *children] for c in p.net_connections() if not c.raddr]
        assert len(ports) > 6
        assert all(ipaddress.ip_address(port.ip.removeprefix("::ffff:")).is_loopback for port in ports), ports
        commands = [" ".join(child.cmdline()) for child in children]
        assert len(commands) == 3 + 5, commands  # with the GCS, the raylet, its two agents and the janitor
        assert not any("dashboard.py" in command for command in commands)

        address = ray.get_runtime_context().gcs_address
        join = f"from sharded.runtime.backends.ray.session import RaySession; RaySession({address!r}, 1)"
        stranger = subprocess.run([sys.executable, "-c", join], capture_output=True, text=True)
        assert "token is missing or wrong" in stranger.stderr, stranger.stderr

        folder = ray._private.worker._global_node.get_temp_dir_path()
        backend.close()
        backend.close()
        with pytest.raises(DeviceLostError, match="shut down"):
            call(backend, 0, "number")
        assert not ray.is_initialized() and not os.path.exists(folder) and not survivors(children)
        assert before == (dict(os.environ), signal.getsignal(signal.SIGTERM))

        again = []
        thread = threading.Thread(target=lambda: again.append(RayBackend(FakeWorker, 1)))
        thread.start()
        thread.join()
        assert call(again[0], 0, "hold_gil", 1) == "done"
    """
    # Even a user who has turned authentication off gets it here.
    succeed(program, env=plain_environment(HOME=str(tmp_path), RAY_AUTH_MODE="disabled"))
    assert os.listdir(tmp_path) == []


def test_ctrl_c_spares_the_devices_and_a_killed_driver_takes_them_along():
    program = """
        import ray, time
        from sharded.runtime.backends.ray.backend import RayBackend
        from sharded.runtime.protocol import message

        signal.signal(signal.SIGINT, signal.default_int_handler)
        backend = RayBackend(FakeWorker, 1)
        blocked = submit(backend, 0, "block")
        try:
            backend.wait([blocked], 0.2)
            print("waiting", flush=True)
            backend.wait([blocked], None)
        except KeyboardInterrupt:
            backend.interject(0, message(FakeWorker.release))
            outcome = backend.result(blocked)
            submit(backend, 0, "hold_gil", 100)
            print(outcome, ray._private.worker._global_node.get_temp_dir_path(), flush=True)
            time.sleep(100)
    """
    options = {"env": plain_environment(), "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(python(program), **options) as driver:
        try:
            assert driver.stdout.readline() == "waiting\n"
            children = psutil.Process(driver.pid).children(recursive=True)
            os.killpg(driver.pid, signal.SIGINT)
            outcome, folder = driver.stdout.readline().split()
        finally:
            driver.kill()
    assert outcome == "True"
    assert survivors(children) == [] and not os.path.exists(folder)


def test_a_users_own_ray_is_borrowed_and_left_running(tmp_path):
    program = """
        import ray
        from sharded.runtime.backends.ray.backend import RayBackend
        from sharded.runtime.backends.ray.compat import only_core_services
        from tests.runtime.drivers import survivors

        with only_core_services():
            ray.init(num_cpus=2, resources={"TPU": 0}, object_store_memory=2**27, logging_level="ERROR")
        backend = RayBackend(FakeWorker, 2)
        assert call(backend, 0, "ask", 1, "number") == 1
        actors = [psutil.Process(info.pid) for info in backend.devices]
        backend.close()
        assert ray.available_resources()["CPU"] == 2 and not survivors(actors)
    """
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    succeed(program, env=plain_environment(HOME=str(tmp_path), RAY_AUTH_TOKEN="test", **variables))


def test_bad_addresses_get_short_errors(tmp_path):
    program = """
        import socket, ray
        from sharded.runtime.backends.ray.backend import RayBackend

        closed = socket.socket()
        closed.bind(("127.0.0.1", 0))
        address = "127.0.0.1:%d" % closed.getsockname()[1]
        with pytest.raises(ConnectionError, match=f"cannot reach a Ray cluster at {address}"):
            RayBackend(FakeWorker, 1, address)
        for malformed in "127.0.0.1", "127.0.0.1:port", "127.0.0.1:99999", f"ray://{address}":
            with pytest.raises(ValueError, match="HOST:PORT"):
                RayBackend(FakeWorker, 1, malformed)
        with pytest.raises(ValueError, match="at least 1"):
            RayBackend(FakeWorker, 0)
        os.environ["RAY_AUTH_TOKEN_PATH"] = os.path.expanduser("~/missing")
        with pytest.raises(ConnectionError, match="empty or unreadable"):
            RayBackend(FakeWorker, 1, address)
        assert not ray.is_initialized()
    """
    succeed(program, env=plain_environment(HOME=str(tmp_path)))


def test_a_device_is_given_time_for_its_runtime_environment():
    succeed(
        """
        import time, ray
        import sharded as sh
        from sharded.runtime.backends.ray import starting

        init = ray.init
        slow = {"worker_process_setup_hook": lambda: time.sleep(12), "config": {"setup_timeout_seconds": 100}}
        ray.init = lambda *args, **options: init(*args, runtime_env=slow, **options)
        starting._START_SECONDS = 10
        with sh.init(1):
            assert starting._environment_seconds() == 100 and int(sh.arange(5).sum()) == 10
        """,
        quietly=False,
        env=plain_environment(),
    )
