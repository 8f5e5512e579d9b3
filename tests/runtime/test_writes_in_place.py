"""A small write costs what it touches, and whoever still needs the old block loses nothing."""

import numpy as np
import pytest

import sharded as sh
from sharded.runtime import session
from sharded.runtime.backends.local import LocalBackend
from sharded.runtime.device.outputs import Output
from sharded.runtime.memory import buffer_pool
from tests.harness import assert_same, normal, tune, use

pytestmark = pytest.mark.usefixtures("stopped")

VALUE = normal(400, 300)


@pytest.fixture
def buffers(monkeypatch):
    """The sizes of those that the pools hand out."""
    sizes, take = [], buffer_pool.BufferPool._take
    monkeypatch.setattr(buffer_pool.BufferPool, "_take", lambda pool, size: sizes.append(size) or take(pool, size))
    return sizes


def write_row(a, b, i):
    a[i] = a[i - 1] * 2


def write_column(a, b, i):
    a[:, i] = a[:, i - 1]


def write_both(a, b, i):
    a[i, ::2] += 1
    b[i] = a[i] + b[i - 1]


def write_at_indices(a, b, i):
    a[np.array([i, 300, i])] = np.arange(3)[:, None]
    np.add.at(b, (np.array([i, 399, i]), np.array([0, 5, 0])), i)


@pytest.mark.parametrize("write", [write_row, write_column, write_both, write_at_indices])
@pytest.mark.parametrize("devices", [1, 2])
def test_a_small_write_takes_no_buffer(write, devices, buffers):
    use(devices)
    expected = [VALUE.copy(), -VALUE]
    arrays = sh.block_until_ready([sh.asarray(x) for x in expected])
    buffers.clear()
    for i in range(3, 12):
        write(*arrays, i)
        write(*expected, i)
        sh.block_until_ready(arrays)
    assert not buffers
    assert_same(arrays, expected)


def test_a_failed_run_leaves_its_inputs_as_they_were(buffers, monkeypatch):
    def refuse(output):
        raise ValueError("after the write")

    use(2)
    x = sh.asarray(VALUE).block_until_ready()
    buffers.clear()
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="after the write"):
        patch.setattr(Output, "publish", refuse)
        x.at[:, 5].set(0).block_until_ready()
    assert not buffers
    assert_same(x, VALUE)


def test_a_block_with_a_view_is_not_written_to():
    use(1)
    x = sh.asarray(VALUE).block_until_ready()
    (shard,) = session.current().dispatcher.backend._workers[0].shards.values()
    view = next(iter(shard.blocks.values())).data[5]
    x[5] = 0
    assert not x.block_until_ready()[5].any()
    np.testing.assert_array_equal(view, VALUE[5])


def test_an_old_version_holds_a_bounded_history():
    use(1)
    first = sh.asarray(VALUE).block_until_ready()
    x, store = first.copy(), session.current().dispatcher.backend._workers[0].store
    for i in range(0, 400, 2):
        x[i] = 1
        x.block_until_ready()
    assert store.used_bytes < 2.3 * VALUE.nbytes
    assert_same(first, VALUE)
    del first, x
    assert sh.stats().bytes_held == store.used_bytes == store._listing_bytes == 0


def random_write(rng, xp, a, b):
    rows, (i, j), kind = len(a), rng.integers(2, 30, 2).tolist(), rng.integers(7)
    if kind == 0:
        a[i] = b[j] + a[i - 1]
    elif kind == 1:
        a[1:, j] = a[:-1, j - 1]
    elif kind == 2:
        a[i :: rows // 3, ::-3] -= 1
    elif kind == 3:
        a[1:-1, 1:-1] = (b[:-2, 1:-1] + b[2:, :-2]) / 2
    elif kind == 4:
        a[0], b[-1] = i, a[j]
        a[1:] -= b[:-1] / 4
    elif xp is np:
        a[i : i + 2, j : j + 3] = (b if kind == 5 else a)[j : j + 2, i : i + 3] + 1
    else:
        piece = sh.dynamic_slice(b if kind == 5 else a, (sh.asarray(j), sh.asarray(i)), (2, 3)) + 1
        a[...] = sh.dynamic_update_slice(a, piece, (sh.asarray(i), sh.asarray(j)))


@pytest.mark.parametrize("seed", range(6))
def test_every_version_keeps_its_values(seed, monkeypatch):
    monkeypatch.setattr(buffer_pool, "POOLED_FROM", 2048)
    monkeypatch.setattr(LocalBackend, "gives_views", seed < 3)  # the others ask ahead, as on Ray
    tune(monkeypatch, trimmed_bytes=0)
    use([1, 2, 3][seed % 3], block_bytes=1 << 14, memory_limit=[1 << 18, 1 << 26][seed % 2])
    expected = [normal(120, 64), normal(120, 64, seed=1)]
    arrays, versions = [sh.asarray(x) for x in expected], []
    mine, theirs, choices = (np.random.default_rng(seed) for _ in range(3))
    for _ in range(30):
        order = [1, -1][choices.integers(2)]
        random_write(mine, sh, *arrays[::order])
        random_write(theirs, np, *expected[::order])
        if choices.random() < 0.6:
            sh.block_until_ready(arrays)
        if choices.random() < 0.3:
            versions.append((arrays[0].copy(), expected[0].copy()))
        if versions and choices.random() < 0.2:
            old, value = versions.pop(choices.integers(len(versions)))
            assert_same([old[7], old[::-1, 3], old], [value[7], value[::-1, 3], value])
    for actual, value in [*versions, *zip(arrays, expected)]:
        np.testing.assert_array_equal(actual, value)


@pytest.mark.parametrize("mesh", [(3, 1), (2, 2)])
def test_a_stencil_keeps_only_halos_for_its_peers(mesh, monkeypatch):
    def relaxed(a):
        for _ in range(6):
            a[1:-1, 1:-1] = (a[:-2, :-2] + a[2:, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2] + a[2:, 2:]) / 5
        return a

    tune(monkeypatch, trimmed_bytes=0)
    use(mesh[0] * mesh[1])
    x = sh.device_put(VALUE, sh.NamedSharding(sh.make_mesh(mesh, ("a", "b")), sh.P("a", "b")))
    np.testing.assert_array_equal(relaxed(x), relaxed(VALUE.copy()))
    stores = [worker.store for worker in session.current().dispatcher.backend._workers]
    schedules = session.current().dispatcher.backend._workers[0]._schedules.values()
    scratch = max(stage.scratch for schedule in schedules for stage in schedule.stages)
    assert max(store.peak_bytes for store in stores) - scratch < 4.5 * VALUE.nbytes / len(stores)


def test_a_loop_on_the_devices_keeps_only_the_halos_of_its_past_carries(monkeypatch):
    def relaxed(a):
        return (a[:-2] + a[2:]) / 2

    tune(monkeypatch, trimmed_bytes=0)
    use(2, block_bytes=1 << 18)
    expected = VALUE.copy()
    for _ in range(30):
        expected[1:-1] = relaxed(expected)
    x = sh.asarray(VALUE).block_until_ready()
    np.testing.assert_array_equal(sh.fori_loop(0, 30, lambda i, a: a.at[1:-1].set(relaxed(a)), x), expected)
    assert sh.stats().peak_bytes_per_device < 5 * VALUE.nbytes  # where all 30 shards would take 15
