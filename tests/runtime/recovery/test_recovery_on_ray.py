"""Recovery and tidiness where the devices are real processes."""

import contextlib
import ctypes
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import sharded as sh
from sharded.runtime.driver import dispatcher
from tests.harness import counted, use
from tests.runtime.drivers import survivors
from tests.runtime.recovery.test_recovery import checkpoint


@pytest.fixture
def on_ray():
    use(2, "ray", block_bytes="1MiB")


@pytest.fixture(scope="module", params=["ray", "local"])
def backend(request):
    return request.param


@pytest.fixture
def on_both(backend):
    use(2, backend, block_bytes="1MiB")


@pytest.fixture
def interrupt_after():
    """Raises KeyboardInterrupt in the main thread, from a signal handler, as Ctrl-C does."""

    def interrupt(number, frame):
        while frame and frame.f_code.co_name != "__del__":  # Python only reports what a finalizer raises
            frame = frame.f_back
        if frame is None:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    yield lambda seconds, again=0: signal.setitimer(signal.ITIMER_REAL, seconds, again)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


def test_a_loop_resumes_from_a_checkpoint_after_step_5000(on_ray):
    x, expected = sh.arange(1000), np.arange(1000)
    for step in range(5000):
        x, expected = x * 3 + step, expected * 3 + step
        if step % 2:
            x.block_until_ready()
    psutil.Process(sh.devices()[1].pid).kill()
    recovery = counted(lambda: np.testing.assert_array_equal(x, expected))
    assert recovery.driver_calls < 5000  # which the 2,500 runs from the start would take
    assert sh.stats().recoveries == 1 and psutil.pid_exists(sh.devices()[1].pid)


def test_a_device_is_lost_in_an_unawaited_run(on_ray):
    def step(x, n):
        return x[::-1] * 3 + n

    before, replayed = sh.stats().recoveries, sh.jit(step, replay=True)
    x, expected = sh.device_put(np.arange(1000), sh.make_mesh((2,), ("i",))), np.arange(1000)
    for n in range(200):
        if n == 150:
            psutil.Process(sh.devices()[0].pid).kill()
        x, expected = (step if n % 190 > 5 else replayed)(x, n), step(expected, n)
    np.testing.assert_array_equal(x, expected)
    assert sh.stats().recoveries == before + 1


def test_work_that_kills_its_device_is_given_up(on_ray, tmp_path):
    def crash(block):
        if block[0] == 0:
            with open(tmp_path / "tries", "a") as tries:
                tries.write("x")
            os._exit(1)
        return block

    older = (sh.asarray(np.arange(100)) * 2).block_until_ready()
    doomed, line = sh.map_blocks(crash, older, dtype=int), sys._getframe().f_lineno
    with pytest.raises(RuntimeError, match=f"device 0 was lost: its .*{__file__}:{line} after 3 tries"):
        float(doomed.sum())
    assert (tmp_path / "tries").read_text() == "xxx"
    assert int(older.sum()) == 9900


def test_work_that_kills_every_device_spares_a_checkpointed_array(on_ray):
    older = sh.arange(100) * 2
    checkpoint(older)
    pids = {device.pid for device in sh.devices()}
    with pytest.raises(RuntimeError, match="after 3 tries"):
        sh.map_blocks(lambda block: os._exit(1), older, dtype=int).block_until_ready()
    assert int(older.sum()) == 9900 and pids.isdisjoint(device.pid for device in sh.devices())


def test_ctrl_c_gives_up_a_stuck_function(on_both, backend, interrupt_after, monkeypatch, caplog):
    driver = os.getpid()

    def stuck(block):
        if not block[0]:  # from here, since a device that has not begun would only be aborted
            time.sleep(0.1)
            os.kill(driver, signal.SIGALRM)
        if backend == "ray":
            ctypes.PyDLL(None).sleep(1000)  # which keeps the GIL
        time.sleep(1000)

    monkeypatch.setattr(dispatcher, "STUCK_AFTER_S", 0.1)
    kept = sh.arange(1000).block_until_ready()
    before = sh.stats()
    with pytest.raises(KeyboardInterrupt):
        sh.map_blocks(stuck, kept, dtype=int).block_until_ready()
    assert int(kept.sum()) == 499500 and "stuck" in caplog.text
    assert (sh.stats().bytes_held, sh.stats().recoveries) == (before.bytes_held, before.recoveries + (backend == "ray"))


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_after_an_error_a_slow_device_is_waited_for(on_both, monkeypatch, caplog, error):
    def uneven(block):
        time.sleep(3.5 if block[0] else 0.3)
        raise error("no good")

    monkeypatch.setattr(dispatcher, "STUCK_AFTER_S", 0.1)
    kept = sh.arange(1000).block_until_ready()
    with pytest.raises(error, match="no good"):
        sh.map_blocks(uneven, kept, dtype=int).block_until_ready()
    assert int(kept.sum()) == 499500 and "stuck" not in caplog.text


def test_ctrl_c_stops_hours_of_work_and_the_runtime_goes_on(on_both, interrupt_after):
    kept = sh.arange(1000).block_until_ready()
    before = sh.stats()
    with pytest.raises(KeyboardInterrupt):
        interrupt_after(0.5)
        float(sh.sin(sh.arange(10**13)).sum())
    assert int(kept.sum()) == 499500
    assert (sh.stats().bytes_held, sh.stats().recoveries) == (before.bytes_held, before.recoveries)


def test_ctrl_c_stops_the_runs_of_a_loop(on_both, interrupt_after):
    kept = sh.arange(1000).block_until_ready()
    x = sh.sin(sh.arange(10**13)).sum() + kept
    with pytest.raises(KeyboardInterrupt):
        interrupt_after(0.3)
        while True:
            x = x + 1
    assert int(kept.sum()) == 499500


@pytest.mark.parametrize("length", [10, 10**6])
def test_ctrl_c_stops_an_endless_loop(on_both, interrupt_after, length):
    x = sh.ones(length).block_until_ready()
    before = sh.stats()
    with pytest.raises(KeyboardInterrupt):
        interrupt_after(0.15)
        sh.while_loop(lambda x: x.sum() > 0, sh.flip, x).block_until_ready()
    assert float(sh.fori_loop(0, 3, lambda i, x: x[::-1] + i, x).sum()) == 4 * length
    assert (sh.stats().bytes_held, sh.stats().recoveries) == (before.bytes_held, before.recoveries)


def test_ctrl_c_may_land_in_the_midst_of_any_message(on_both, interrupt_after):
    rng, value = random.Random(0), np.arange(2**21)
    recoveries = sh.stats().recoveries
    for _ in range(25):
        with pytest.raises(KeyboardInterrupt):
            interrupt_after(rng.uniform(0.001, 0.05), 1)
            while True:
                np.asarray(sh.asarray(value)[::-1] + 1)
        interrupt_after(0)
        assert int(sh.asarray(value[:50_000]).sum()) == value[:50_000].sum()
    assert sh.stats().recoveries == recoveries


def test_threads_share_a_runtime(on_both):
    def work(seed):
        value = np.random.default_rng(seed).integers(0, 100, 20_000)
        return all(np.array_equal(sh.sort(sh.asarray(value) + step), np.sort(value + step)) for step in range(5))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


def test_a_local_function_that_never_ends_is_stopped_and_leaves_no_files(stopped, interrupt_after, tmp_path):
    def spin(block):
        try:
            interrupt_after(0.1)
            while True:
                time.sleep(0.01)
        finally:
            (tmp_path / "ended").touch()

    sh.init(1, backend="local", memory_limit="2MiB", spill_dir=tmp_path / "spill")
    spilled = sh.arange(2**20).block_until_ready()
    with pytest.raises(KeyboardInterrupt):
        sh.map_blocks(spin, spilled, dtype=int).block_until_ready()
    sh.shutdown()
    for _ in range(3000):
        if (tmp_path / "ended").exists():
            break
        time.sleep(0.01)
    assert (tmp_path / "ended").exists() and list((tmp_path / "spill").iterdir()) == []


def test_a_local_function_that_was_given_up_stores_nothing(stopped, interrupt_after, monkeypatch, tmp_path):
    def stubborn(block):
        threading.current_thread().name = "stubborn"
        with contextlib.suppress(SystemExit):
            interrupt_after(0.1)
            while True:
                time.sleep(0.01)
        while not (tmp_path / "return").exists():
            time.sleep(0.01)
        return block

    monkeypatch.setattr(dispatcher, "STUCK_AFTER_S", 0.1)
    sh.init(1, backend="local")
    x = sh.arange(1000).block_until_ready()
    with pytest.raises(KeyboardInterrupt):
        sh.map_blocks(stubborn, x, dtype=int).block_until_ready()
    assert sh.stats().bytes_held == x.nbytes
    (thread,) = [each for each in threading.enumerate() if each.name == "stubborn"]
    (tmp_path / "return").touch()
    thread.join(60)
    assert sh.stats().bytes_held == x.nbytes


def test_shutdown_ends_another_threads_work_and_leaves_nothing(stopped, tmp_path):
    sh.init(2, memory_limit="2MiB", spill_dir=tmp_path, split_above=0)
    actors = [psutil.Process(device.pid) for device in sh.devices()]
    spilled, begun = sh.arange(2**20).block_until_ready(), threading.Event()
    assert len(list(tmp_path.iterdir())) == 2

    def endless():
        total = sh.sin(sh.arange(10**12)).sum()
        begun.set()
        float(total)

    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(endless)
        begun.wait()
        time.sleep(0.3)
        sh.shutdown()
        with pytest.raises(RuntimeError, match="shut down"):
            work.result()
    assert spilled.size and list(tmp_path.iterdir()) == [] and survivors(actors) == []
