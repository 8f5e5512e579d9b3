"""`sh.add_devices`."""

import os
import pickle
import warnings

import numpy as np
import pytest

import sharded as sh
from sharded.runtime import scheduler, session
from sharded.runtime.backends import local
from sharded.runtime.device.worker import Worker
from tests.harness import all_cases, assert_same, counted, normal
from tests.runtime.mortal_backend import MortalBackend

CASES = all_cases()


def start(devices=2, **options):
    sh.shutdown()
    sh.init(devices, backend="local", **{"split_above": 0} | options)


def ids(x):
    return sorted(device.id for device in x.sharding.device_set)


def test_new_arrays_use_all_devices_and_old_ones_stay(stopped):
    start(memory_limit="8MiB")
    value = normal(10, 6)
    held, pending = sh.asarray(value).block_until_ready(), sh.asarray(value) * 2
    added = sh.add_devices(3)
    assert added == sh.devices()[2:] and [device.id for device in added] == [2, 3, 4]
    new = sh.asarray(value)
    assert (ids(held), ids(pending + 1), ids(new), ids(new + held)) == ([0, 1], [0, 1], [*range(5)], [*range(5)])
    assert_same(new @ held.T + (pending @ new.T), 3 * value @ value.T, shards=True)
    assert ids(sh.device_put(held, new.sharding)) == [*range(5)]
    assert_same(pickle.loads(pickle.dumps(held)), value)
    assert sh.explain(new + 1).memory_limit == 8 << 20 and sh.add_devices(0) == []


def test_a_committed_array_keeps_its_devices(stopped):
    start()
    x = sh.device_put(np.arange(6), sh.NamedSharding(sh.make_mesh((2,), ("i",)), sh.P("i")))
    sh.add_devices(2)
    assert ids(y := sh.ones(6, int) + x) == [0, 1] and y.tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("split_above", [0, 256, 1 << 20])
def test_loops_and_transforms_go_on_while_devices_are_added(stopped, split_above):
    def run(xp, grow):
        x, w, row = xp.asarray(normal(12, 8)), xp.zeros(8), xp.ones(8)
        step = lambda w, x, y: w - 0.01 * x.T @ (x @ w - y)  # noqa: E731
        step = step if xp is np else sh.jit(step, replay=True)
        for number in range(12):
            if number % 4 == 3:
                grow(1)
            y = xp.asarray(normal(12, seed=number))
            w = step(w, x, y)
            x[number] += row * y[number]
            row += w
        return w, x, row

    start(1, split_above=split_above)
    w, x, _ = found = run(sh, sh.add_devices)
    assert_same(found, run(np, int))
    new = sh.asarray(normal(12, 8, seed=1))
    total, _ = sh.scan(lambda total, pair: (total + pair[0] * pair[1], None), w, (x, new))
    assert_same(total, np.asarray(w) + (np.asarray(x) * np.asarray(new)).sum(0))
    assert_same(sh.grad(lambda x: (x * new).sum())(x), np.asarray(new))


def test_a_loop_over_the_elements_of_an_old_array_stays_on_the_driver(stopped):
    def run(x, other):
        mean = x.mean(0)
        for row in range(1, 100):
            x[row, 0] = float(x[row - 1, 0] + other[row, 1])
            x[row, 1:3] += other[row, 1:3] * mean[1:3]
        return x

    start(split_above=1 << 20)
    value = normal(600, 400)
    x = sh.asarray(value).block_until_ready()
    sh.add_devices(1)
    other = sh.asarray(value).block_until_ready()
    assert counted(lambda: run(x, other).block_until_ready()).driver_calls < 100
    assert_same(x, run(value.copy(), value))


def test_added_local_devices_share_the_cores(stopped, monkeypatch):
    threads = []
    monkeypatch.setattr(local, "usable_cores", lambda: 8)
    monkeypatch.setattr(local, "set_blas_threads", lambda count: threads.append(count) or [])
    start(1)
    sh.add_devices(3)
    assert sh.arange(8).sum() == 28 and set(threads) == {2}


@pytest.fixture(scope="module")
def old_mesh():
    start(block_bytes=96)
    mesh = session.current().fleet.mesh
    sh.add_devices(1)
    yield session.current(), mesh
    sh.shutdown()


@pytest.mark.parametrize("table", sorted({name.partition(".")[0] for name in CASES}))
def test_the_cases_take_old_and_new_operands(table, old_mesh, monkeypatch):
    def put(x, is_old):
        with monkeypatch.context() as patch:
            if is_old:
                patch.setattr(old_mesh[0].fleet, "mesh", old_mesh[1])
            return sh.asarray(x)

    rows = [row for name, row in CASES.items() if name.startswith(f"{table}.")]
    for first, row in enumerate(rows):
        if len(row.inputs) > 1 or first % 4 == 0:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                expected = row.function(np, *(x.copy() for x in row.inputs))
                arrays = [put(x, number % 2 == 0) for number, x in enumerate(row.inputs, first * (len(row.inputs) > 1))]
                assert_same(row.function(sh, *arrays), expected)


@pytest.mark.parametrize("first", [1, 2])
def test_old_and_added_devices_are_recovered(stopped, monkeypatch, first):
    monkeypatch.setattr(scheduler, "LocalBackend", MortalBackend)
    start(first)
    dispatcher, value = session.current().dispatcher, normal(9, 4)
    old = (sh.asarray(value) + 1).block_until_ready()
    dispatcher.attempt(lambda: dispatcher._checkpoints.take([old._node.held]))
    dispatcher.backend.lose(0)
    sh.add_devices(2)
    new = (sh.asarray(value) * old).block_until_ready()
    dispatcher.attempt(lambda: dispatcher._checkpoints.take([new._node.held]))
    dispatcher.backend.lose(0, first + 1)
    assert_same((new.sum(0), old), ((value * (value + 1)).sum(0), value + 1))
    assert sh.stats().recoveries == 2


def test_if_a_new_device_is_unfit_none_is_added(stopped, monkeypatch):
    start()
    x = sh.arange(8).block_until_ready()
    with monkeypatch.context() as patch:
        patch.setattr(Worker, "check_spill_dir", lambda *_: os.stat("/no/such/folder"))
        with pytest.raises(FileNotFoundError):
            sh.add_devices(2)
    assert sh.device_count() == 2 and (x + sh.arange(8)).sum() == 56 and sh.stats().bytes_held
    assert [device.id for device in sh.add_devices(1)] == [2] and (x + sh.arange(8)).sum() == 56


@pytest.mark.parametrize(("n", "timeout"), [(-1, 0), (1.5, 0), ("2", 0), (True, 0), (1 << 20, 0), (1, -1), (1, None)])
def test_a_bad_count_or_timeout_is_refused(stopped, n, timeout):
    start()
    with pytest.raises(ValueError, match=r"devices|timeout"):
        sh.add_devices(n, timeout=timeout)
    assert sh.device_count() == 2
