"""A device prepares a stage once, and keeps a bounded amount of what it has prepared."""

import numpy as np
import pytest

import sharded as sh
from sharded.kernels.compiled.loop import CompiledLoop
from sharded.runtime import session
from sharded.runtime.device.script import Script
from tests.harness import assert_same, normal, use

pytestmark = pytest.mark.usefixtures("stopped")


@pytest.fixture
def prepared(monkeypatch):
    scripts, finish = [], Script.finish
    monkeypatch.setattr(Script, "finish", lambda script, *args: scripts.append(None) or finish(script, *args))
    return scripts


def memos():
    return session.current().dispatcher.backend._workers[0]._memos


def test_a_second_run_prepares_nothing(prepared):
    def step(xp, x):
        return xp.cumsum(xp.concatenate([x[::-1] @ x.T, x.reshape(6, -1).T.var(axis=1)[:, None]], axis=1), axis=0)

    use(3, block_bytes=256)
    for seed in range(3):
        prepared.clear()
        value = normal(12, 6, seed=seed)
        assert_same(step(sh, sh.asarray(value)), step(np, value))
        assert bool(prepared) == (seed == 0)


def test_other_starts_need_no_other_scripts(prepared):
    use(2)
    expected = normal(40, 8)
    x = sh.asarray(expected).block_until_ready()
    for step, i in enumerate([3, 30, 31, 7, 39, 20, 11, 21]):
        prepared.clear()
        at = sh.asarray(i)
        x = sh.dynamic_update_slice(x, sh.dynamic_slice(x, (sh.asarray(i - 1), 0), (1, 8)) * 2, (at, 0))
        expected[i] = expected[i - 1] * 2
        assert_same(x, expected)
        assert step < 4 or not prepared  # by then there is one plan, and each device has written a row


@pytest.mark.parametrize("function", [np.negative, np.cumsum])
def test_a_stage_of_many_blocks_is_not_kept(function):
    use(1, block_bytes=64, memory_limit=1 << 20)
    x = sh.asarray(np.arange(800)).block_until_ready()
    assert_same(function(x), function(np.arange(800)))
    assert not memos().nbytes


def test_the_scripts_of_older_schedules_make_room(prepared):
    use(1, memory_limit=1 << 20)
    for dtype in "bBhHiIlLfd":
        x = sh.asarray(value := np.arange(5, dtype=dtype)).block_until_ready()
        for _ in range(2):
            prepared.clear()
            assert_same(x * x, value * value)
        assert not prepared and 0 < memos().nbytes <= (1 << 20) / 64


def test_a_repeated_program_is_compiled_and_keeps_its_bits(monkeypatch):
    def step(x):
        return (x * 1.5 - x / 7) * x + x / 3 - 0.25

    loops, over = [], CompiledLoop.over
    monkeypatch.setattr(CompiledLoop, "over", lambda *args: loops.append(None) or over(*args))
    use(1, compile_above=20_000)
    value = normal(1501)
    x = sh.asarray(value).block_until_ready()
    for count in range(16):
        np.testing.assert_array_equal(step(x), step(value))
        assert count or not loops
    assert len(loops) == 1


def test_a_repeated_program_keeps_the_signs_that_it_takes_from_nans():
    use(1, compile_above=20_000)
    special = [0, np.nan, -np.nan, np.inf, -np.inf, 1] * 6
    x, y = sh.block_until_ready([sh.asarray(np.repeat(special, 36)), sh.asarray(np.tile(special, 36))])
    assert len({np.asarray(sh.copysign(1, -(x * y) + x / y - y)).tobytes() for _ in range(24)}) == 1
