"""What is kept besides live arrays is bounded in bytes: closures, pending uploads and their copies for recovery."""

import gc
import tracemalloc

import numpy as np
import pytest

import sharded as sh
from sharded.array import node_of
from sharded.planner import schedule_cache
from sharded.runtime import scheduler, session
from sharded.runtime.recovery import checkpoint_policy
from tests.runtime.mortal_backend import MortalBackend

MIB = 1 << 20


@pytest.fixture
def start(stopped, monkeypatch, tmp_path):
    def start(limit, mortal=False):
        if mortal:
            monkeypatch.setattr(checkpoint_policy, "SHARE", 1e-12)
            monkeypatch.setattr(checkpoint_policy, "ORPHANED_LIMIT", 4 * MIB)
            monkeypatch.setattr(
                scheduler, "_start_backend", lambda settings: MortalBackend(scheduler._WorkerFactory(settings), 2)
            )
        sh.init(2, backend="local", memory_limit=limit, split_above=1024, spill_dir=tmp_path)
        return session.current().dispatcher.backend

    return start


def look_up(x, value, nbytes):
    table = np.full(nbytes // 8, value)
    return sh.map_blocks(lambda block: block + table[0], x, dtype=float)


@pytest.mark.parametrize("nbytes", [MIB // 4, MIB])
def test_the_closures_of_finished_runs_are_let_go(start, nbytes):
    start(4 * MIB)
    x = sh.zeros(1000).block_until_ready()
    tracemalloc.start()
    gc.disable()  # it counts objects, not bytes, so nothing may wait for it
    try:
        for step in range(20):
            assert look_up(x, step, nbytes).max() == step
        assert tracemalloc.get_traced_memory()[0] < 3 * MIB
    finally:
        gc.enable()
        tracemalloc.stop()
    assert sh.stats().bytes_cached <= 3 * MIB and nbytes < sh.stats().peak_bytes_per_device <= 4 * MIB


def test_a_loop_plans_and_sends_a_closure_that_fits_once(start, plans, monkeypatch):
    monkeypatch.setattr(schedule_cache, "SPARE_BYTES", MIB // 8)
    backend = start(32 * MIB)
    x, known = sh.zeros(1000).block_until_ready(), []
    for _ in range(4):
        for value in (1, 2):
            assert look_up(x, value, MIB).block_until_ready().max() == value
        known.append((len(plans), set(backend._workers[0]._schedules)))
    assert known[-1] == known[1]
    assert 3 * 4 * MIB < sh.stats().bytes_cached < 3 * 5 * MIB


def test_a_closure_takes_the_room_of_blocks(start):
    start(8 * MIB)
    x = sh.ones(2 * MIB)
    y = look_up(x, 1, MIB - 4096)
    bound = sh.explain(y).peak_bytes_per_device
    assert y.block_until_ready().min() == 2
    assert sh.stats().peak_bytes_per_device <= bound <= 8 * MIB


def test_the_plans_of_large_graphs_are_let_go(start, monkeypatch):
    monkeypatch.setattr(schedule_cache, "SPARE_BYTES", 100 << 10)
    start(MIB)
    for count in range(40, 50):
        sh.explain(sh.stack([sh.arange(5) + each for each in range(count)]))
    assert len(session.current()._planner._cache) <= 3


LOOPS = {
    "sum": lambda total, batch: total + batch,
    "sum of a wrapped batch": lambda total, batch: total + (sh.asarray(batch) * 2).mean() / 2,
    "stacked samples": lambda total, batch: total + sh.concatenate(np.split(batch, 32)),
    "gradient": lambda total, batch: total + sh.grad(lambda w: (w * batch).sum() + w[0] * 0)(total),
}


@pytest.mark.parametrize("step", LOOPS.values(), ids=LOOPS)
def test_a_loop_holds_only_a_few_of_its_uploads(start, step):
    start(MIB)
    total = sh.zeros(2**15)
    for number in range(25):
        total = step(total, np.full(2**15, float(number)))
        assert sh.stats().bytes_held <= 4 * MIB
    assert total.max() == 300


def test_a_chain_holds_only_a_few_closures(start):
    start(MIB)
    x = sh.zeros(100)
    for step in range(30):
        x = look_up(x, step, MIB // 8)
        assert node_of(x).depth <= 6
    assert x.max() == 435


def test_what_a_run_would_not_free_stays_lazy(start, plans):
    start(MIB)
    batches = [np.ones(2**15)] * 8
    live, rows = list(map(sh.asarray, batches)), sh.zeros((8, 2**15))
    for number, batch in enumerate(batches):
        rows[number] = batch
    results = [sum(live).sum(), sh.stack(batches).sum(), rows.sum(), (sh.asarray(batches[0]) * 7 + batches[1]).sum()]
    assert not plans and sh.device_get(results) == [2**18] * 4


@pytest.mark.parametrize(
    "step", [lambda x, value: x + sh.sum(np.full(2**16, value / 2**16)), lambda x, value: look_up(x, value, MIB // 2)]
)
def test_copies_for_recovery_are_bounded_and_enough(start, step, tmp_path):
    backend = start(4 * MIB, mortal=True)
    x = sh.zeros(1000)
    for number in range(40):
        x = step(x, number).block_until_ready()
        assert sh.stats().bytes_cached + sum(path.stat().st_size for path in tmp_path.rglob("*")) <= 10 * MIB
    backend.lose(0, 1)
    assert x.max() == x.min() == 780


def test_an_upload_leaves_no_round_of_checkpoints_to_the_next_run(start):
    start(4 * MIB, mortal=True)
    sh.asarray(np.ones(MIB)).block_until_ready()
    assert not session.current().dispatcher._policy.is_due()
