"""The runs that a long loop starts by itself: where they are cut, and that they are not waited for."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sharded as sh
from sharded.array import node_of
from sharded.graph.periods import repeating_end
from sharded.planner import planner
from sharded.runtime import scheduler, session
from tests.harness import counted, normal
from tests.runtime.mortal_backend import MortalBackend

GATE = threading.Event()


@pytest.fixture(autouse=True)
def plans(stopped, monkeypatch):
    """The number of entries of each structure that is planned."""
    made, plan = [], planner._plan
    monkeypatch.setattr(planner, "_plan", lambda own, *rest: made.append(len(own.entries)) or plan(own, *rest))
    sh.init(2, backend="local", split_above=0)
    return made


def is_running():
    return session.current().dispatcher.unawaited is not None


def until_a_run_starts(step, x):
    steps = 0
    while not is_running():
        x, steps = step(x), steps + 1
    return x, steps


@pytest.mark.parametrize(
    ("keys", "found"),
    [("abc", None), ("xyabab", (2, 2)), ("aaabaaabaa", (0, 4)), ("xbcabca", (1, 3)), ("abaa", (2, 1)), ("", None)],
)
def test_the_longest_repeating_end_is_found(keys, found):
    assert repeating_end(keys) == found


def waves(xp, steps):
    u, v, time = xp.asarray(normal(12, 5)), xp.zeros((12, 5)), xp.zeros(())
    other, energies = xp.ones(7), []
    for _ in range(steps):
        v[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])
        u += 0.1 * v
        time = time + 0.1
        other = other * 0.5 + 1
        energies.append((v * v).sum())
    return u, v, time, other, *energies


def test_a_loop_plans_a_few_short_cuts_and_a_second_call_none(plans):
    for value, expected in zip(sh.device_get(waves(sh, 100)), waves(np, 100)):
        np.testing.assert_allclose(value, expected)
    assert len(plans) <= 5 and sum(plans) < 400
    plans.clear()
    sh.compute(waves(sh, 100))
    assert not plans


def test_collected_results_keep_no_state_alive():
    x, sums = sh.ones(1000), []
    for _ in range(600):
        x = x + 1
        sums.append(x.sum())
    assert sh.stats().bytes_held < 4 * x.nbytes
    assert sh.device_get(sums) == list(range(2000, 602_000, 1000))


def test_neither_temporaries_nor_what_does_not_fit_are_kept():
    sh.shutdown()
    sh.init(2, backend="local", split_above=0, memory_limit="2MiB")
    x, field = sh.linspace(0, 1, 400), sh.ones((400, 400)) * 2
    for _ in range(70):
        distances = x[:, None] - x + field
        x = x - 1e-3 * distances.mean(axis=1)
    assert is_running() and sh.stats().bytes_held < field.nbytes // 4


@pytest.mark.parametrize("transform", [sh.jit, lambda step: step])
def test_a_step_is_never_cut(transform, plans):
    def loss(weights, x):
        for w in weights:
            x = x + sh.tanh(x * w)
        return x.sum()

    @transform
    def step(weights, x):
        return [w - 1e-3 * g for w, g in zip(weights, sh.grad(loss)(weights, x))]

    x, *weights = sh.compute(sh.ones(4), *(sh.full(4, 0.01 * n) for n in range(40)))
    assert counted(lambda: sh.compute(step(weights, x))).driver_calls == 2
    plans.clear()
    for _ in range(6):
        weights = step(weights, x)
    assert is_running() and not plans


def test_a_whole_simulation_inside_jit_is_cut(plans):
    @sh.jit
    def simulate(x):
        for _ in range(2500):
            x = x + 1
        return x

    assert simulate(sh.zeros(4)).tolist() == [2500] * 4 and max(plans) < 500


def test_a_chain_that_never_repeats_is_run():
    x = sh.zeros(4)
    for step in range(1000):
        x = x + 1 if (step * step // 7).bit_count() % 2 else x - -1
        assert node_of(x).depth < 900
    assert x.tolist() == [1000] * 4


def test_a_loop_of_small_arrays_comes_home():
    sh.shutdown()
    sh.init(2, backend="local")
    x, rate = sh.ones(1 << 18).mean(keepdims=True), sh.ones(1 << 18).max().block_until_ready()
    for _ in range(250):
        x = x + rate
    assert node_of(rate).value is not None and x.tolist() == [251]


def wait_at_gate(block):
    sys.modules[__name__].GATE.wait(60)
    return block


def test_recording_goes_on_while_the_devices_work():
    GATE.clear()
    x, steps = sh.map_blocks(wait_at_gate, sh.zeros(4), dtype=float), 0
    with sh.dry_run():
        large = sh.zeros(1 << 22)  # so that a cut is worth being long
    try:
        x, steps = until_a_run_starts(lambda x: x + 1, large + x[0])
        x = x + 1
    finally:
        GATE.set()
    assert x[0] == steps + 1


def test_an_error_is_raised_by_the_next_use_and_loses_nothing():
    good = sh.arange(4.0).block_until_ready()
    line, x = sys._getframe().f_lineno, good[sh.arange(4) * 2]
    with pytest.raises(IndexError, match=rf"test_pacing.py:{line}"):
        for _ in range(1000):
            x = x + 1
    with pytest.raises(IndexError):
        x.block_until_ready()
    assert good.sum() == 6 and sh.stats().bytes_held < 100


def test_the_error_of_a_result_that_is_never_used_is_not_raised():
    x, unused = sh.zeros(4), []
    for _ in range(450):
        x = x + 1
        unused.append(x[sh.arange(4) + 9]) if len(unused) < 30 else None
    assert x.tolist() == [450] * 4


def test_ctrl_c_while_waiting_loses_nothing(monkeypatch):
    x, steps = until_a_run_starts(lambda x: x + 1, sh.zeros(4))
    backend = session.current().dispatcher.backend

    def interrupted(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(backend, "wait", interrupted)
    with pytest.raises(KeyboardInterrupt):
        x.block_until_ready()
    assert x.tolist() == [steps] * 4


def test_shutdown_ends_an_unawaited_run():
    endless, before = sh.sin(sh.arange(10**13)).sum(), set(threading.enumerate())
    session.current().start([node_of(endless)])
    devices = set(threading.enumerate()) - before
    sh.shutdown()
    for thread in devices:
        thread.join(60)
    assert devices and not any(thread.is_alive() for thread in devices)


def test_dead_arrays_are_freed_while_a_run_is_unawaited():
    dead = sh.ones(1000).block_until_ready()
    until_a_run_starts(lambda x: x + 1, sh.zeros(4))
    stores = [worker.store for worker in session.current().dispatcher.backend._workers]
    del dead
    for _ in range(6000):
        if sum(store.held_bytes for store in stores) < 1000:
            break
        time.sleep(0.01)
    assert is_running() and sum(store.held_bytes for store in stores) < 1000


def test_threads_loop_side_by_side():
    def loop(increment):
        x = sh.zeros(4)
        for _ in range(400):
            x = x + increment
        return x.tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(loop, (1, 2, 3))) == [[400 * n] * 4 for n in (1, 2, 3)]


def test_a_loss_moves_no_cut_of_a_loop(monkeypatch, plans):
    def loop():
        x = sh.arange(4)
        for _ in range(200):
            x = x[::-1] + 1
        return x.tolist(), len(plans)

    sh.shutdown()
    monkeypatch.setattr(scheduler, "_start_backend", lambda own: MortalBackend(scheduler._WorkerFactory(own), 2))
    sh.init(2, backend="local", split_above=0)
    for _ in range(3):  # until it has its templates
        expected = loop()
    session.current().dispatcher.backend.fuses = {1: 3}
    awaited = session.current().awaited_runs
    assert loop() == expected
    assert (session.current().awaited_runs - awaited, sh.stats().recoveries) == (1, 1)


def test_a_loss_at_any_call_of_a_loop_is_survived(monkeypatch):
    sh.shutdown()
    monkeypatch.setattr(scheduler, "_start_backend", lambda own: MortalBackend(scheduler._WorkerFactory(own), 2))
    sh.init(2, backend="local", split_above=0)
    backend = session.current().dispatcher.backend
    for moment in range(0, 30, 5):
        x, backend.fuses = sh.arange(4), {moment % 2: moment}
        for _ in range(160):
            x = x[::-1] + 1
        assert x.tolist() == [160, 161, 162, 163]
    assert sh.stats().recoveries >= 4
