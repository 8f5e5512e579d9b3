"""Scatters and gathers that send records along routes: their values, and how their work and memory grow."""

import itertools
import sys
import threading

import numpy as np
import pytest

import sharded as sh
from sharded.kernels import points
from sharded.planner.rules import held_tables, routing, shuffles
from sharded.runtime.device.routing import Router
from sharded.stages.cost import Work
from sharded.stages.limits import Limits
from sharded.stages.routes import Rounds, bucket_cuts, cheapest_rounds
from tests.harness import assert_same, counted, use
from tests.runtime.allocations import metered

pytestmark = pytest.mark.usefixtures("stopped")


@pytest.mark.parametrize("seed", range(24))
def test_any_layouts_and_rounds_give_numpys_values(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    rounds = Rounds(int(rng.integers(1, 4)), int(rng.integers(2, 5)), 1, 0, Work(rng.choice([0, 1e9])))
    monkeypatch.setattr(routing, "cheapest_rounds", lambda *_: rounds)
    monkeypatch.setattr(held_tables, "_routed", lambda *_: Work())
    monkeypatch.setattr(shuffles, "are_tables_cheaper", lambda *_: False)
    monkeypatch.setattr(points, "COMPILED_FROM", 0 if seed % 4 == 0 else 1 << 30)
    grid = [(1, 1), (3, 1), (2, 2), (2, 3)][rng.integers(4)]
    use(int(np.prod(grid)), block_bytes=int(rng.choice([24, 64, 200])))
    mesh = sh.make_mesh(grid, ("a", "b"))

    def put(x):
        names = rng.permutation(np.array(["a", "b", None, None], object))[: x.ndim]
        return sh.device_put(x, sh.NamedSharding(mesh, sh.P(*names))).block_until_ready()

    shape = [(61,), (17, 9), (7, 6, 5), (11, 20)][rng.integers(4)]
    first = int(rng.integers(len(shape)))
    axes, count = range(first, int(rng.integers(first, len(shape))) + 1), int(rng.choice([2, 50]))
    value = rng.integers(0, 99, shape).astype(rng.choice(["f8", "i2"]))
    indices = [rng.integers(-shape[axis], shape[axis], count) for axis in axes]
    key, ours = ((*[slice(None)] * first, *own) for own in (indices, map(put, indices)))
    x, updates = put(value), rng.integers(0, 99, value[key].shape).astype(value.dtype)
    assert_same(x[ours], value[key], shards=True)
    expected = value.copy()
    np.subtract.at(expected, key, updates)
    assert_same(x.at[ours].subtract(put(updates)), expected, shards=True)
    value[key] = updates
    assert_same(x.at[ours].set(put(updates)), value)


def test_buckets_are_whole_blocks_of_one_cell():
    assert bucket_cuts([(0, 50, 50, 75)], (10,), 2) == [[0, 20, 50, 60, 75]]
    assert bucket_cuts([(5, 20), (0, 9)], (10, 2), 6) == [[5, 10, 20], [0, 2, 6, 9]]


@pytest.mark.parametrize("memory", [1 << 19, 1 << 24, 1 << 32])
def test_rounds_cost_about_the_same_for_each_record_and_their_tables_fit(memory):
    limits = Limits(memory, 8 << 20, ("host",) * 4)
    batch, costs = limits.elements(8), []
    for blocks in (16, 160, 1600):
        rounds = cheapest_rounds(limits, blocks * batch, 16, batch, 4, blocks)
        assert rounds.first * rounds.fan_out**rounds.later >= blocks
        assert rounds.table_bytes <= memory // 32 + 256 * blocks
        costs.append(limits.cost(rounds.work) / blocks)
    assert costs[2] < 2 * costs[1]


PROGRAMS = {
    "gather": lambda xp, x, index: x[index],
    "assignment": lambda xp, x, index: xp.put(y := xp.zeros(len(x)), index, x) or y,
    "group_by": lambda xp, x, index: xp.bincount(index, x, len(x)),
}


def inputs(size):
    rng = np.random.default_rng(0)
    return rng.integers(0, 99, size).astype(float), rng.integers(0, size, size)


def calls_on_devices(name, size, folder):
    counter = itertools.count()
    sh.shutdown()
    threading.setprofile(lambda frame, event, _: event == "call" and next(counter))
    try:
        sh.init(2, backend="local", memory_limit="512KiB", spill_dir=folder, split_above=1024)
        result = PROGRAMS[name](sh, *sh.block_until_ready(list(map(sh.asarray, inputs(size)))))
        before = next(counter)
        result.block_until_ready()
        calls = next(counter) - before
    finally:
        threading.setprofile(sys.getprofile())
    assert_same(result, PROGRAMS[name](np, *inputs(size)))
    return calls


@pytest.mark.parametrize("name", PROGRAMS)
def test_ten_times_the_points_take_at_most_fifteen_times_the_calls(name, tmp_path):
    assert calls_on_devices(name, 600_000, tmp_path) <= 15 * calls_on_devices(name, 60_000, tmp_path)


@pytest.mark.parametrize("name", PROGRAMS)
def test_later_rounds_stay_inside_the_limit_and_the_plan(name, tmp_path):
    sh.init(2, backend="local", memory_limit="1MiB", spill_dir=tmp_path, split_above=1024)
    PROGRAMS[name](sh, *map(sh.asarray, inputs(1 << 17))).block_until_ready()  # loads modules
    result = PROGRAMS[name](sh, *sh.block_until_ready(list(map(sh.asarray, inputs(1 << 19)))))
    plan = sh.explain(result)
    with metered() as meter:
        done = counted(result.block_until_ready)
    assert any(route.rounds.later for stage, _ in meter.stages for route in getattr(stage, "routes", ()))
    assert meter.peak <= 1 << 20
    assert done.bytes_spilled <= 2 * plan.spill_bytes_per_device
    assert done.bytes_moved == pytest.approx(plan.bytes_moved, rel=0.02)


def test_indices_that_prove_to_be_in_order_are_not_routed(tmp_path, monkeypatch):
    sh.init(2, backend="local", memory_limit="512KiB", spill_dir=tmp_path, split_above=1024)
    value, index = inputs(1 << 18)
    x, ordered = sh.block_until_ready([sh.asarray(value), sh.asarray(np.sort(index))])
    monkeypatch.setattr(Router, "send", None)
    assert sh.explain(x[ordered]).bytes_moved > value.nbytes  # if they were shuffled
    assert_same(x[ordered], value[np.sort(index)])


def test_a_small_table_is_copied_for_many_points_and_asked_for_few():
    use(4, split_above=1024)
    table, index = sh.arange(4096.0).block_until_ready(), sh.asarray(inputs(1 << 19)[1] % 4096).block_until_ready()
    assert counted(table[index].block_until_ready).bytes_moved == 3 * table.nbytes
    table = sh.arange(2.0**20).block_until_ready()
    assert counted(table[index[:100]].block_until_ready).bytes_moved < 4096


def test_a_slice_of_a_routed_gather_takes_only_its_own_points(tmp_path):
    sh.init(2, backend="local", memory_limit="512KiB", spill_dir=tmp_path, split_above=1024)
    value, index = inputs(1 << 18)
    x, ours = sh.block_until_ready([sh.asarray(value), sh.asarray(index)])
    assert sh.explain(x[ours]).bytes_moved > value.nbytes
    assert counted(lambda: assert_same(x[ours][5:9], value[index[5:9]])).bytes_moved < 4096
