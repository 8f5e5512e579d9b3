"""Data that is only moved is copied once, into the block that is stored."""

import numpy as np
import pytest

import sharded as sh
from sharded.runtime.device.state import DeviceState
from sharded.runtime.memory import buffer_pool
from tests.harness import counted, tune, use

pytestmark = pytest.mark.usefixtures("stopped")

VALUE = np.random.default_rng(0).random((600, 500))


def interior_write(xp, x):
    y = x.copy()
    y[1:-1, 1:-1] = x[1:-1, 1:-1] * 2
    return y


MOVES = {
    "flip": lambda xp, x: x[::-1, ::-1],
    "transpose": lambda xp, x: x.T,
    "pad": lambda xp, x: xp.pad(x, ((3, 3), (0, 0)), mode="reflect"),
    "join": lambda xp, x: xp.concatenate([x + 1, -x[::-1]], axis=1),
    "repeat": lambda xp, x: xp.repeat(x[:100], 3, axis=1),
    "ravel": lambda xp, x: x.T.ravel(),
    "interior_write": interior_write,
}


@pytest.mark.parametrize("name", MOVES)
def test_a_move_takes_no_buffer_but_those_of_its_result(name, monkeypatch):
    tune(monkeypatch, cached_bytes=0)
    use(1, block_bytes=400_000, compile_above=0)
    x, taken, empty = sh.asarray(VALUE).block_until_ready(), [], buffer_pool.BufferPool.empty

    def record(pool, shape, dtype):
        out = empty(pool, shape, dtype)
        taken.append(out.nbytes * buffer_pool.is_pooled(out))
        return out

    monkeypatch.setattr(buffer_pool.BufferPool, "empty", record)
    result = MOVES[name](sh, x).block_until_ready()
    assert 0 < sum(taken) <= result.nbytes
    np.testing.assert_array_equal(result, MOVES[name](np, VALUE))


def test_all_the_columns_of_a_peers_rows_come_as_one_box(monkeypatch):
    sh.init(devices=2, backend="local", split_above=0)
    value = VALUE.reshape(-1, 3)
    x, widths, fetch = sh.asarray(value).block_until_ready(), [], DeviceState.read
    monkeypatch.setattr(DeviceState, "read", lambda *args: widths.append(len(args[3][1])) or fetch(*args))
    result = sh.cross(x, x[::-1])
    assert counted(result.block_until_ready).bytes_moved == value.nbytes
    assert widths == [3, 3]
    np.testing.assert_array_equal(result, np.cross(value, value[::-1]))


def test_many_idle_buffers_wait_for_a_next_step_and_then_go(monkeypatch):
    monkeypatch.setattr(buffer_pool, "MOST_IDLE", 3 << 20)
    pool = buffer_pool.BufferPool(1 << 30)
    buffers = [pool.empty((3 << 20,), np.dtype("u1")) for _ in range(4)]
    buffers.clear()
    pool.trim()
    assert pool._mapped_bytes == 12 << 20
    monkeypatch.setattr(buffer_pool, "IDLE_SECONDS", 0)
    pool._timer.cancel()
    pool._timer.function()
    assert pool._mapped_bytes == 3 << 20
