"""Work that cannot fit on the disk or the machine is refused before it starts, and nothing else is."""

import errno
import os
import shutil

import numpy as np
import pytest
import xarray as xr

import sharded as sh
from sharded.runtime import scheduler, session
from sharded.runtime.memory import spill
from tests.runtime.mortal_backend import MortalBackend

MIB = 1 << 20
pytestmark = pytest.mark.usefixtures("stopped")


@pytest.fixture
def disk(monkeypatch, tmp_path):
    """A spill disk of `size` bytes, which notes the `most` that it has held."""

    class Disk:
        size = most = asked = 0

        def used(self):
            return sum(os.path.getsize(path) for path in tmp_path.rglob("*") if path.is_file())

    def usage(folder):
        disk.asked += 1
        return shutil._ntuple_diskusage(disk.size, disk.used(), disk.size - disk.used())

    def append(file, data, original=spill.SpillFile.append):
        offset = original(file, data)
        disk.most = max(disk.most, disk.used())
        return offset

    disk = Disk()
    monkeypatch.setattr(shutil, "disk_usage", usage)
    monkeypatch.setattr(spill.SpillFile, "append", append)
    return disk


def test_a_result_larger_than_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "launch", lambda *_: pytest.fail("the run was started"))
    sh.init(2, backend="local", memory_limit="64MiB", spill_dir=tmp_path)
    for x in (sh.ones(2**50), sh.diff(sh.sort(sh.random.default_rng(0).random(2**46))).max()):
        with pytest.raises(OSError, match=f"at least .*iB of spill space .* {tmp_path} has .* free: .* spill_dir") as e:
            x.block_until_ready()
        assert e.value.errno == errno.ENOSPC
    monkeypatch.undo()
    assert sh.stats().driver_calls == 0 and sh.ones(5).sum() == 5


def edited(x):
    x = x.copy()
    x[5] = 0
    return x


WORK = {
    "a copy": lambda x: x + 1,
    "a chain of temporaries": lambda x: sh.cumsum(sh.cumsum(sh.cumsum(sh.cumsum(x))[::-1])[::-1])[0],
    "a sort": sh.sort,
    "a mask": lambda x: x[x % 8 == 0],
    "an edit": edited,
    "a scatter": lambda x: x.at[np.arange(9)].add(1),
    "a sum": sh.sum,
}


@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_what_would_fit_is_not_refused(disk, tmp_path, work):
    disk.size = 1 << 40
    for _ in range(2):
        sh.shutdown()
        sh.init(1, backend="local", memory_limit=2 * MIB, spill_dir=tmp_path)
        work(sh.arange(MIB // 2).block_until_ready()).block_until_ready()
        disk.size = disk.most


def test_freed_space_counts_and_work_in_memory_asks_nothing(disk, tmp_path):
    disk.size = 8 * MIB
    sh.init(2, backend="local", memory_limit=MIB, spill_dir=tmp_path / "spill")
    assert sh.ones(MIB).sum() == MIB and sh.ones(1000).block_until_ready().size and not disk.asked
    x = sh.ones(MIB).block_until_ready()
    with pytest.raises(OSError, match=r"needs at least 6\.25 MiB"):
        sh.zeros(MIB).block_until_ready()
    del x
    sh.zeros(MIB).block_until_ready()


def test_each_node_has_its_own_disk(disk, monkeypatch):
    monkeypatch.setattr(scheduler, "_start_backend", lambda each: MortalBackend(scheduler._WorkerFactory(each), 4))
    monkeypatch.setattr(type(disk), "used", lambda self: 0)
    disk.size = 3 * MIB
    sh.init(4, memory_limit=MIB)
    sh.ones(MIB).block_until_ready()
    assert session.current().dispatcher.backend.calls.count("spill_space") == 2
    with pytest.raises(OSError, match=r"4\.25 MiB of spill space on node node-0"):
        sh.ones(3 * MIB // 2).block_until_ready()


@pytest.mark.parametrize("backend", ["local", "ray"])
def test_an_absurd_number_of_devices(backend, monkeypatch):
    from sharded.runtime.backends.ray.session import RaySession

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(RaySession, "_start", lambda *_: pytest.fail("Ray was started"))
    with pytest.raises(ValueError, match="devices=1,000,000"):
        sh.init(10**6, backend=backend)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_absurd_chunks(tmp_path, monkeypatch):
    sh.init(2, backend="local")
    dataset = xr.Dataset({"u": (("t", "x"), sh.ones((20, 30)))})
    for encoding in ({"chunks": (10**6, 10**6)}, {"chunks": (8, 8), "shards": (10**6, 10**6)}):
        dataset.to_zarr(tmp_path / "large", mode="w", encoding={"u": encoding})
        assert sh.load(tmp_path / "large").sum() == 600
    monkeypatch.setattr(os, "statvfs", lambda path: os.statvfs_result((4096, 4096, 9, 9, 9, 1000, 500, 500, 0, 255)))
    with pytest.raises(OSError, match=r"600 chunk files, .* 500 more files: choose larger chunks"):
        sh.save(tmp_path / "tiny", dataset.u.data, chunks=1)
    assert os.listdir(tmp_path) == ["large"]
