"""Lineages, checkpoints and replay, on simulated devices."""

import errno
import os
import stat
import threading

import numpy as np
import pytest
import xarray as xr

import sharded as sh
from sharded.array import node_of
from sharded.runtime import scheduler, session
from sharded.runtime.device import checkpoint_io
from sharded.runtime.memory import spill
from sharded.runtime.recovery import checkpoint_policy, lineage
from tests.harness import counted, normal
from tests.runtime.mortal_backend import MortalBackend

DATA = normal(90, 200)


@pytest.fixture
def start(stopped, monkeypatch, tmp_path):
    """Two devices to a node. Checkpoints come only when a test calls for them."""

    def start(devices=4, **options):
        backends = []

        def mortal(settings):
            backends.append(MortalBackend(scheduler._WorkerFactory(settings), devices))
            return backends[0]

        monkeypatch.setattr(scheduler, "_start_backend", mortal)
        sh.init(devices, split_above=0, block_bytes=32768, spill_dir=tmp_path / "spill", **options)
        return backends[0]

    monkeypatch.setattr(checkpoint_policy, "SHARE", 1e-12)
    monkeypatch.setattr(lineage, "RETAINED_IN_MEMORY", 0)
    return start


def checkpoint(*arrays):
    dispatcher, held = session.current().dispatcher, [node_of(x).held for x in sh.compute(*arrays)]
    dispatcher.attempt(lambda: dispatcher._checkpoints.take(held), held)


def files_in(folder):
    sh.stats()  # frees what is dead
    return [path for path in folder.rglob("*") if path.is_file()]


def program(folder):
    x = sh.asarray(DATA) * sh.random.default_rng(0).normal(size=DATA.shape) + sh.load(folder / "in.npy")
    centred = (x - x.mean(axis=0)).block_until_ready()
    del x
    scale = centred.std()
    float(scale)
    sh.save(folder / "out.zarr", centred / scale)
    ordered = sh.sort(centred.T.reshape(-1)[centred.reshape(-1) > 0])
    checkpoint(centred)
    return [value.tobytes() for value in sh.device_get([ordered * scale, centred, sh.load(folder / "out.zarr")])]


def test_a_loss_at_any_call_changes_no_bit(start, tmp_path):
    np.save(tmp_path / "in.npy", DATA)
    backend = start(3)
    expected = program(tmp_path)
    for moment in range(len(backend.calls)):
        backend.fuses = {moment % 3: moment}
        assert program(tmp_path) == expected, moment
        backend.fuses = {}
        assert sh.stats().bytes_held == 0


def test_loops_on_the_devices_outlast_a_loss_at_any_call(start):
    def loops():
        x = sh.fori_loop(0, 3, lambda i, x: x[::-1] / x.std() + i, sh.asarray(DATA)).block_until_ready()
        _, sums = sh.scan(lambda total, row: (total + row.sum(),) * 2, 0.0, x)
        return sh.device_get(sh.cond(sums[-1] > 0, lambda: x.T * sums, lambda: x.T)).tobytes()

    backend = start(3)
    expected = loops()
    for moment in range(len(backend.calls)):
        backend.fuses = {moment % 3: moment}
        assert loops() == expected, moment
        backend.fuses = {}
        assert sh.stats().bytes_held == 0


def test_a_loss_is_logged_counted_and_shown(start, caplog):
    backend = start()
    x, pid = sh.asarray(DATA), sh.devices()[2].pid
    backend.lose(2)
    assert sh.stats().recoveries == 1 and sh.devices()[2].pid != pid
    assert [(r.levelname, r.message.partition(".")[0]) for r in caplog.records] == [
        ("WARNING", "device 2 was lost: it was unplugged")
    ]
    np.testing.assert_array_equal(x, DATA)


@pytest.mark.parametrize("shape", [(), (0, 3), (2,), (3000, 5)])
def test_an_upload_is_retained_as_it_was(start, shape):
    backend = start()
    value = np.array(normal(*shape), order="F")
    x = sh.device_put(value, sh.devices()[1])
    expected, value[...] = value + 1, 0
    backend.lose(1)
    np.testing.assert_array_equal(x + 1, expected, strict=True)


def test_replicas_need_no_replay(start, tmp_path):
    backend = start()
    np.save(tmp_path / "x.npy", DATA)
    rows = sh.NamedSharding(sh.make_mesh((2, 2), ("a", "b")), sh.P("a"))
    x = sh.load(tmp_path / "x.npy", device=rows).block_until_ready()
    os.remove(tmp_path / "x.npy")
    for lost in (0, 3), (1, 2):
        backend.lose(*lost)
        np.testing.assert_array_equal(x * 2, DATA * 2)


def test_a_changed_file_loses_only_its_own_arrays(start, tmp_path):
    backend = start()
    np.save(tmp_path / "x.npy", DATA)
    x, y = sh.compute(sh.load(tmp_path / "x.npy") + 1)[0], sh.compute(sh.asarray(DATA) + 2)[0]
    np.save(tmp_path / "x.npy", -DATA)
    backend.lose(0)
    for _ in range(2):
        with pytest.raises(sh.DataLostError, match=r"shape \(90, 200\).*device 0.*x.npy has changed"):
            np.asarray(x + y)
    np.testing.assert_array_equal(y, DATA + 2)


def test_what_a_save_kept_is_replayed_without_writing(start, tmp_path):
    backend = start()
    x = sh.asarray(DATA)
    top = x.max(axis=0)
    sh.save(tmp_path / "x.npy", x - top)
    assert not sh.explain(top).stages
    os.remove(tmp_path / "x.npy")
    backend.lose(0, 1, 2, 3)
    np.testing.assert_array_equal(top, DATA.max(axis=0))
    assert os.listdir(tmp_path) == ["spill"]


def test_two_attempts_of_a_random_function_never_mix(start, tmp_path):
    backend = start()
    (mark := tmp_path / "mark").write_text("1")
    x = sh.map_blocks(lambda block: block + int(mark.read_text()), sh.zeros(4000), dtype=float).block_until_ready()
    y = (x * 10).block_until_ready()
    mark.write_text("2")
    backend.lose(3)
    assert set(np.asarray(y)) == {20}
    mark.write_text("3")
    assert set(np.asarray(x)) == {2}


def test_long_chains_hold_no_blocks_and_need_no_recursion(start):
    backend = start(2)
    x = sh.zeros(16)
    for _ in range(1100):
        x = (x + 1).block_until_ready()
    assert sh.stats().bytes_held == x.nbytes
    backend.lose(0)
    assert set(np.asarray(x)) == {1100} and sh.stats().bytes_held == x.nbytes


def test_the_lineages_of_a_loop_stay_bounded(start, monkeypatch):
    monkeypatch.setattr(checkpoint_policy, "RECORD_LIMIT", 100_000)
    backend = start(2)
    x, history = sh.zeros(16), []
    for step in range(400):
        x = (x + 1).block_until_ready()
        history += sh.compute(x.sum()) if step % 10 == 0 else ()
        assert session.current().dispatcher._ledger.record_bytes < 200_000
    backend.lose(1)
    assert counted(lambda: np.asarray(x)).driver_calls < 120
    assert sh.device_get(history) == [16 * (step + 1) for step in range(0, 400, 10)]


def test_a_checkpoint_frees_uploads_and_counts_for_nothing(start, tmp_path):
    start()
    x = (sh.asarray(DATA) + 1).block_until_ready()
    assert [path.stat().st_size for path in files_in(tmp_path)] == [DATA.nbytes]
    assert set(vars(counted(lambda: checkpoint(x))).values()) == {0}
    assert all(path.read_bytes().startswith(checkpoint_io.HEADER) for path in files_in(tmp_path))
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in (tmp_path / "spill").iterdir()} == {0o700}
    x.delete()
    assert files_in(tmp_path) == []


def test_retained_uploads_spill_beyond_a_budget(start, monkeypatch, tmp_path):
    monkeypatch.setattr(lineage, "RETAINED_IN_MEMORY", 2 * DATA.nbytes)
    backend = start(memory_limit="1GiB")
    arrays = [sh.asarray(DATA + i) for i in range(5)]
    assert len(files_in(tmp_path)) == 3
    backend.lose(0, 1, 2, 3)
    np.testing.assert_array_equal(sh.device_get(arrays), [DATA + i for i in range(5)])


def test_checkpoints_outlast_one_node_after_another_but_not_all(start):
    backend = start()
    x = sh.asarray(DATA) + 1
    checkpoint(x)
    for node in (0, 1), (2, 3), (0, 1):
        backend.lose_nodes_of(*node)
        sh.stats()
    np.testing.assert_array_equal(x, DATA + 1)
    backend.lose_nodes_of(0, 2)
    with pytest.raises(sh.DataLostError, match="checkpoint_dir"):
        np.asarray(x)


@pytest.mark.parametrize("devices", [2, 4])
def test_checkpoints_outlast_all_devices_and_a_further_loss_at_any_call_of_the_recovery(start, tmp_path, devices):
    backend = start(devices)
    x = sh.asarray(DATA) + 1
    checkpoint(x)
    for moment in range(5 * devices):
        backend.lose(*range(devices))
        spill.SpillFolder(str(tmp_path / "spill")).sweep_abandoned()  # as another program does when it starts
        backend.fuses = {moment % devices: moment}
        np.testing.assert_array_equal(x, DATA + 1)
        backend.fuses = {}
    assert "run" not in backend.calls[backend.calls.index("copy") :]
    assert len(files_in(tmp_path)) == devices * devices // 2  # one copy on each node
    sh.shutdown()
    assert list(tmp_path.glob("*/*")) == []


SAVES = [("x.npy", {}), ("x.zarr", {}), ("x.zarr", {"zarr_format": 2}), ("g.zarr", {"name": "x"})]


@pytest.mark.parametrize("computed", [True, False])
@pytest.mark.parametrize(("file", "options"), SAVES)
def test_an_array_saved_over_its_own_source_survives(start, tmp_path, file, options, computed):
    backend = start()
    sh.save(path := tmp_path / file, DATA, **options)
    expected = DATA
    for step in range(3):
        x, expected = (sh.load(path) + 1).T, (expected + 1).T
        sh.save(path, x.block_until_ready() if computed else x, **options)
        backend.lose(step)
        np.testing.assert_array_equal(x[::-1] * 2, expected[::-1] * 2)
        np.testing.assert_array_equal(x, expected)


def test_all_that_was_computed_from_an_overwritten_file_survives(start, tmp_path):
    backend = start()
    for name in "ab":
        sh.save(tmp_path / "g.zarr", DATA, name=name)
    (tmp_path / "link").symlink_to("g.zarr")
    first = (sh.load(tmp_path / "g.zarr" / "a") + 1).block_until_ready()
    by_a_live_one = (first * 2).block_until_ready()
    by_a_dead_one = ((sh.load(tmp_path / "g.zarr", "a") + 2).block_until_ready() * 2).block_until_ready()
    of_a_sibling = (sh.load(tmp_path / "g.zarr", "b") + 3).block_until_ready()
    arrays = [first, by_a_live_one, by_a_dead_one, of_a_sibling]
    backend.lose(1)
    sh.save(tmp_path / "link", sh.zeros(3), name="a")
    assert [isinstance(node_of(x).held.lineage.source, lineage.RunRecord) for x in arrays] == [False, True, False, True]
    backend.lose(0, 1, 2, 3)
    np.testing.assert_array_equal(sh.device_get(arrays), [DATA + 1, (DATA + 1) * 2, (DATA + 2) * 2, DATA + 3])


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(("file", "write"), [("x.zarr", xr.Dataset.to_zarr), ("x.nc", xr.Dataset.to_netcdf)])
def test_an_array_that_xarray_wrote_over_its_source_survives(start, tmp_path, file, write):
    backend = start()
    write(xr.Dataset({"v": (("y", "x"), DATA)}), path := tmp_path / file)
    x = (sh.load(path, "v") + 1).block_until_ready()
    write(xr.Dataset({"v": (("y", "x"), x)}), path, mode="w")
    backend.lose(0)
    np.testing.assert_array_equal(x, DATA + 1)


def test_an_array_that_is_lost_for_good_does_not_stop_a_save(start, tmp_path):
    backend = start()
    np.save(path := tmp_path / "x.npy", DATA)
    x = (sh.load(path) + 1).block_until_ready()
    np.save(path, DATA[1:])
    backend.lose(0)
    sh.save(path, DATA + 2)
    np.testing.assert_array_equal(np.load(path), DATA + 2)
    with pytest.raises(sh.DataLostError):
        np.asarray(x)


@pytest.mark.parametrize("file", ["x.npy", "x.zarr"])
@pytest.mark.parametrize("axis", [0, 1])
def test_an_array_can_be_saved_when_the_spill_disk_is_full(start, monkeypatch, tmp_path, file, axis):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    start(3, memory_limit="1MiB")
    rows = sh.NamedSharding(sh.make_mesh((3,), ("a",)), sh.P(*[None] * axis, "a"))
    x = sh.device_put(sh.arange(700_000).reshape(1000, 700), rows).block_until_ready()
    monkeypatch.setattr(spill.SpillFile, "append", full)
    with pytest.raises(OSError, match="No space"):
        (x + 1).block_until_ready()
    sh.save(tmp_path / file, x)
    monkeypatch.undo()
    np.testing.assert_array_equal(sh.load(tmp_path / file), np.arange(700_000).reshape(1000, 700))


@pytest.mark.parametrize("devices", [1, 4])
def test_a_checkpoint_dir_outlasts_all_devices_and_is_cleared(start, tmp_path, devices):
    backend = start(devices, checkpoint_dir=tmp_path / "saved")
    x = sh.asarray(DATA) + 1
    checkpoint(x)
    assert len(files_in(tmp_path)) == len(files_in(tmp_path / "saved")) == devices
    backend.lose(*range(devices))
    np.testing.assert_array_equal(x, DATA + 1)
    files_in(tmp_path)[0].write_bytes(b"sharded checkpoint, version 0\n")
    backend.lose(0)
    with pytest.raises(sh.DataLostError, match="not a checkpoint of this version"):
        np.asarray(x)
    sh.shutdown()
    assert list(tmp_path.glob("*/*")) == []


def test_a_lone_devices_checkpoints_go_to_the_driver(start):
    backend = start(1)
    x = sh.asarray(DATA) + 1
    checkpoint(x)
    backend.lose(0)
    np.testing.assert_array_equal(x, DATA + 1)
    assert backend.calls.count("run") == 1


def test_a_full_disk_costs_only_the_safety(start, monkeypatch, caplog):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    backend = start()
    monkeypatch.setattr(checkpoint_policy, "RECORD_LIMIT", 0)
    monkeypatch.setattr(spill.SpillFolder, "path", full)
    x = sh.asarray(DATA)
    for _ in range(3):
        x = (x * 2).block_until_ready()
    np.testing.assert_array_equal(x, DATA * 8)
    assert "would not survive" in caplog.text
    backend.lose(0)
    with pytest.raises(sh.DataLostError, match="No space left"):
        np.asarray(x)


def test_local_devices_record_nothing(put):
    assert not hasattr(node_of((put(DATA[:3, :3]) + 1).block_until_ready()).held, "lineage")


def test_a_full_disk_only_puts_a_replay_off(start, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "cannot spill")

    backend = start(2, memory_limit="512KiB")
    x = (sh.arange(200_000) * 2).block_until_ready()
    backend.lose(1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="made again once there is room"):
        patch.setattr(spill.SpillFile, "append", full)
        np.asarray(x)
    np.testing.assert_array_equal(x, np.arange(200_000) * 2)


def test_a_successor_has_the_limits_that_plans_are_made_for(start):
    backend = start(3)
    sh.add_devices(1)
    backend.lose_nodes_of(3)
    assert sh.stats().recoveries == 1
    assert [worker.limits for worker in backend._workers] == [session.current().limits] * 4


def test_a_device_that_missed_an_abort_is_ended_for_the_sake_of_its_peers(start, monkeypatch):
    backend, began, ended = start(3), threading.Event(), threading.Event()
    monkeypatch.setattr("sharded.runtime.driver.dispatcher.ABORT_PATIENCE_S", 0.05)
    monkeypatch.setattr(backend, "give_up", lambda device: device == 2 and ended.set())

    def failing(worker, *_):
        if worker.device == 0 and began.wait(20):
            backend.lose(2)
            raise ZeroDivisionError
        if worker.device == 1:  # as if it waited for device 2
            began.set()
            ended.wait(20)

    x = sh.arange(3).block_until_ready()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(scheduler.Worker, "run_stages", failing)
        (x + 1).block_until_ready()
    assert x.sum() == 3 and ended.is_set()
