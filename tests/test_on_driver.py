"""Small arrays, and excerpts of large ones, on the driver."""

import contextlib
import os
import sys
import threading
import warnings

import numpy as np
import pytest

import sharded as sh
from sharded.array import node_of
from sharded.driver_memory import DriverMemory
from sharded.graph.ancestors import MOST_ANCESTORS
from sharded.ops.indexing import excerpts
from sharded.runtime import session
from tests.harness import ON_DRIVER, assert_same, counted, normal, tune, use
from tests.ops.test_random_programs import Program

SEEDS = int(os.environ.get("SHARDED_TEST_SEEDS", "25"))


@pytest.fixture
def small():
    ON_DRIVER.start()


@pytest.fixture
def tiny(stopped, monkeypatch):
    """Arrays above 4 KiB are large, and an excerpt has at most 32 KiB."""
    tune(monkeypatch, driver_bytes=256 << 10, slice_bytes=2048, fetch_bytes=8192)
    sh.init(devices=2, backend="local", split_above=4096)


@contextlib.contextmanager
def on_devices():
    fleet = session.current().fleet
    driver, fleet.driver = fleet.driver, DriverMemory()
    try:
        yield
    finally:
        fleet.driver = driver


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program_needs_no_device(small, seed):
    def run():
        expected, actual = Program([seed, 17], sh.asarray).run()
        assert_same(actual, expected)

    assert counted(run).bytes_moved == 0


class Slices(Program):
    """Mostly slices and writes, on arrays that are large."""

    def run(self):
        steps = [self.view] * 3 + [self.write] * 6 + [self.read] * 3 + [self.compute, self.update, self.look]
        for _ in range(50):
            pairs = [pair for pair in self.pairs if pair[0].size]
            self.pick(steps)(list(self.pick(pairs[1:3] * 4 + pairs)))
        return zip(*self.pairs)

    def key(self, shape, fancy):
        return super().key(shape, fancy and self.rng.random() < 0.2)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_excerpts_change_no_value_and_no_sharding(stopped, monkeypatch, seed):
    tune(monkeypatch, driver_bytes=[2000, 1 << 20][seed % 2], slice_bytes=400, fetch_bytes=64)
    monkeypatch.setattr(excerpts, "VISITS_IF_HELD", 1)
    monkeypatch.setattr(excerpts, "VISITS_IF_PENDING", 1 + seed % 3)
    sh.init(devices=2, backend="local", split_above=64)
    expected, actual = Slices([seed, 5], sh.asarray).run()
    assert_same(actual, expected)
    with on_devices():
        _, recorded = Slices([seed, 5], sh.asarray).run()
    assert [x.sharding for x in actual if x.size] == [x.sharding for x in recorded if x.size]


def test_small_work_calls_no_device(small):
    def program(xp):
        x, w = xp.asarray(normal(40, 5)), xp.zeros(5)
        for _ in range(20):
            w -= 0.01 * x.T @ xp.tanh(x @ w - 1)
            w[xp.argmax(w)] *= 0.5
        return xp.sort(xp.cumsum(w)[w < w.max()]), xp.linalg.solve(x.T @ x, w), xp.median(x, axis=0)

    assert counted(lambda: assert_same(program(sh), program(np))).driver_calls == 0
    gradient = sh.grad(lambda w: (sh.sin(w) ** 2).sum())
    assert counted(lambda: assert_same(gradient(sh.arange(3.0)), np.sin(2 * np.arange(3.0)))).driver_calls == 0


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_elements_have_the_bits_that_devices_give(small, dtype):
    def program(a, b):
        c = a.copy()
        c[::2] *= b[1::2]
        return sh.device_get([sh.exp(a[::-3]), a[::2] * b[::-2], a**2, a**0.5, 3 / a, sh.tanh(a[5]), abs(b.T), c])

    a, b = normal(64, dtype=dtype), normal(64, dtype=dtype, seed=1)
    here, there = program(sh.asarray(a), sh.asarray(b)), program(*sh.device_put((a, b), sh.devices()[0]))
    assert [x.tobytes() for x in here] == [x.tobytes() for x in there]


def test_nothing_warns_and_errors_are_as_recorded(small):
    x = sh.arange(3.0) + 0
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        y = 1 / x
        y /= x
        assert y.tolist() == [np.inf, 1, 0.25] and np.isnan(float(sh.log(-x[1])))
    with pytest.raises(ValueError, match="could not be broadcast"):
        x + y[:2]
    with pytest.raises(IndexError, match="out of bounds"):
        x[3] = 1
    with pytest.raises(ValueError, match="sequence"):
        x[0] = y[:1]
    assert x.tolist() == [0, 1, 2]


def test_a_function_gives_the_same_once_it_is_remembered(small):
    x, low, half = sh.asarray([-np.inf, -0.0, 4]), sh.asarray([1.0, 1, 5]), sh.array(0.5)
    for _ in range(6):
        assert sh.clip(x, max=low).tolist() == [-np.inf, 0, 4]
        assert sh.diff(low, prepend=low + 1).tolist() == [0, 4, -5, 0, 4]
        assert str((x**half).tolist()) == "[nan, -0.0, 2.0]"
    with pytest.warns(RuntimeWarning, match="freedom") as caught:
        low.var(ddof=3)
    assert caught[0].filename == __file__


def test_a_write_in_place_leaves_earlier_values_alone(small):
    x, large = sh.arange(4.0) + 0, sh.ones((1 << 18, 4))
    x[0] = 5
    copy, view, pending, fetched = x.copy(), x[1:], large * x, np.asarray(x)
    view += 10
    assert (x.tolist(), view.tolist()) == ([5, 11, 12, 13], [11, 12, 13])
    assert copy.tolist() == fetched.tolist() == pending[-1].tolist() == [5, 1, 2, 3]


def test_a_slice_keeps_the_bounds_that_it_was_taken_with(small):
    x, start = sh.arange(6.0) + 0, sh.array(1)
    view = x[start : start + 2]
    start += 3
    x += sh.ones(1 << 18).sum()
    assert view.tolist() == [1 + (1 << 18), 2 + (1 << 18)]


def test_a_large_result_of_small_operands_is_left_to_the_devices(small):
    x = sh.arange(50_000.0) + 1
    outer = x[:, None] * x
    assert not outer.is_fully_replicated and node_of(outer).value is None
    assert float(outer[-1, -1]) == 25e8


def test_a_small_result_has_a_stage_until_it_is_asked_for(small):
    x = sh.asarray(normal(4))
    y = x + 1
    plan = sh.explain(x, y, sh.sort(x))
    assert (len(plan.stages), plan.bytes_moved) == (2, 0) and "on the driver" in repr(plan)
    assert not sh.explain(y.block_until_ready()).stages
    with sh.dry_run():
        assert sh.explain(y * 2).stages[0].devices == 2


def test_the_driver_keeps_to_its_budget(stopped):
    sh.init(devices=2, backend="local", memory_limit="4MiB")
    x, driver = sh.asarray(normal(8192)), session.current().fleet.driver
    kept = [x + i for i in range(100)]
    assert driver.budget <= driver.used <= driver.budget + x.nbytes
    assert_same(kept[-1], normal(8192) + 99)
    del kept
    assert driver.used == x.nbytes


@pytest.mark.parametrize(
    ("sample", "stays"),
    [(lambda u: u[:2].copy(), True), (lambda u: sh.dynamic_slice(u, [0], [2]), True), (lambda u: u.copy(), False)],
)
def test_the_history_of_an_array_that_is_written_to_keeps_to_the_budget(stopped, sample, stays):
    sh.init(devices=2, backend="local", memory_limit="4MiB")
    u, history, driver = sh.arange(8192.0) + 0, [], session.current().fleet.driver
    for step in range(40):
        history.append(sample(u))
        u += 1
        u[1] = -step
    assert driver.used <= (u.nbytes if stays else driver.budget + u.nbytes)
    assert [x[0] for x in sh.device_get(history)] == list(range(40))


def test_lifetimes_are_those_of_other_arrays(small):
    a, other = sh.asarray(normal(4)), sh.asarray(normal(4))
    with sh.scope() as scope:
        view, line = a[1:], sys._getframe().f_lineno
        total = scope.keep((view * 2).sum())
        assert view.created_at == f"{__file__}:{line}" and any(x is view for x in sh.live_arrays())
    assert view.is_deleted() and not a.is_deleted()
    for _ in range(1500):
        total = total + 1
    total.delete_inputs()
    assert a.is_deleted() and not other.is_deleted()
    sh.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        float(total)


def test_a_long_loop_keeps_a_short_ancestry(small):
    x, y = sh.ones(3) + 0, sh.ones(3) + 0
    for _ in range(500):
        x += y[::-1]
        y = sh.where(y > 0, y, x)
        y[...] = sh.roll(y, 1)
    seen, stack = set(), [*node_of(x).ancestry(), *node_of(y).ancestry()]
    while stack:
        if (each := stack.pop()) not in seen:
            seen.add(each)
            stack += each.parents
    assert sum(1 + len(each.groups) for each in seen) < 5 * MOST_ANCESTORS


def down_the_rows(xp, a):
    for i in range(1, len(a)):
        a[i] += 0.5 * a[i - 1]
    return a


def back_along_the_columns(xp, a):
    out = xp.zeros_like(a)
    for j in reversed(range(a.shape[1] - 1)):
        out[:, j] = a[:, j] - 0.5 * out[:, j + 1]
    return out


def one_way_and_then_another(xp, a):
    for _ in range(2):
        for j in range(3, 200):
            a[:, j] = (a[:, j - 1] + a[:, j - 2] - a[:, j - 3]) / 3 + a[:, j]
        for i in range(196, -1, -1):
            a[i] = (a[i + 1] + a[i + 2] - a[i + 3]) / 3 + a[i]
    return a


def through_a_reshape(xp, a):
    pairs, total = a.reshape(-1, 2, a.shape[1]), 0
    for pair in pairs:
        pair[0] = pair[1] * 2
        total = total + pair.sum()
    return a + total


def along_the_diagonal(xp, a):
    x = xp.zeros(len(a))
    for i in range(len(a)):
        x[i] = (1 - a[i, :i] @ x[:i] / 300) * a[i, i]
    return x


@pytest.mark.parametrize("loop", [down_the_rows, back_along_the_columns, through_a_reshape, along_the_diagonal])
def test_a_loop_over_slices_takes_few_calls_and_little_memory(tiny, loop):
    value = normal(200, 200)
    a, driver = sh.asarray(value), session.current().fleet.driver
    assert counted(lambda: assert_same(loop(sh, a), loop(np, value))).driver_calls < 400
    assert_same(a, value, shards=True)
    assert driver.used <= driver.budget


@pytest.mark.parametrize("through_view", [False, True])
def test_a_gradient_follows_what_a_loop_writes_to_a_large_array(tiny, through_view):
    def last_row(w):
        out = sh.zeros((40, 100))
        for i in range(1, 40):
            row = out[i - 1] + w
            target, key = (out[i], ...) if through_view else (out, i)
            target[key] = row
        return (out[-1] + w).sum()

    assert_same(sh.grad(last_row)(sh.ones(100)), np.full(100, 40.0))


def test_a_record_is_a_value_also_in_a_loop(tiny):
    a = sh.zeros((1000, 2))
    records = a.view([("x", "f8"), ("y", "f8")])[:, 0]
    taken = [records[i] for i in range(20)]
    for i in range(20):
        records[i] = records[-1 - i]
        a[i] = 1
    assert [each.item() for each in taken] == [(0, 0)] * 20


def test_only_a_loop_of_the_users_fetches(tiny):
    a = sh.asarray(normal(200, 40))

    def edges_and_splits():
        for _ in range(20):
            a[0], a[-1], a[:, 0] = a[1], a[-2], a[:, 1]
            a[1:-1] += a[2:]
        return sh.stack(sh.split(a, 100)).block_until_ready()

    assert counted(edges_and_splits).bytes_to_driver == 0
    committed = sh.device_put(a, a.sharding)
    assert counted(lambda: sum(committed[i] for i in range(40)).block_until_ready()).bytes_to_driver <= 4 * 320


def test_slices_that_are_only_collected_soon_stay_on_the_devices(tiny):
    value = normal(2000, 40)
    a = sh.asarray(value)
    assert counted(lambda: [a[i] for i in range(2000)]).bytes_to_driver < value.nbytes / 5


@pytest.mark.parametrize("step", [1, 50])
def test_a_loop_computes_little_more_of_a_vast_array_than_it_takes(tiny, step):
    a = sh.sin(sh.arange(4e6).reshape(-1, 100))
    took = counted(lambda: [assert_same(a[step * i, 0], np.sin(100.0 * step * i)) for i in range(30)])
    assert took.bytes_to_driver <= 17 * 30 * 8


def test_threads_may_read_one_array(tiny):
    value, totals = normal(300, 40), {}
    a = sh.asarray(value)

    def read(number):
        totals[number] = sum(float(a[i].sum()) for i in range(100 * number, 100 * number + 100))

    threads = [threading.Thread(target=read, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_allclose([totals[number] for number in range(3)], value.reshape(3, -1).sum(1))


def test_without_split_above_nothing_stays():
    use(2)
    assert counted(lambda: float(sh.asarray(normal(4)).sum())).driver_calls > 0


def test_a_loop_that_turns_gets_excerpts_again(tiny):
    value = normal(200, 200)
    a, runtime = sh.asarray(value), session.current()
    assert_same(one_way_and_then_another(sh, a), one_way_and_then_another(np, value))
    assert runtime.stats().bytes_to_driver > 4 * value.nbytes
