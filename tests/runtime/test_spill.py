import mmap
import os
import shutil
import socket
import stat
import tempfile
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import sharded as sh
from sharded.runtime.memory import spill
from sharded.runtime.memory.block_store import BlockStore, Shard
from sharded.runtime.memory.buffer_pool import BufferPool
from sharded.runtime.memory.spill import PREFIX, SpillFolder
from sharded.stages.limits import Limits


def test_a_sweep_takes_only_this_hosts_abandoned_folders(tmp_path):
    live = SpillFolder(str(tmp_path))
    assert stat.S_IMODE(os.stat(live.path()).st_mode) == 0o700
    spared = [f"{PREFIX}a@not-{socket.gethostname()}", "data"]
    for name in [f"{PREFIX}b@{socket.gethostname()}", *spared]:
        (tmp_path / name).mkdir()
    SpillFolder(str(tmp_path)).sweep_abandoned()
    assert set(os.listdir(tmp_path)) == {os.path.basename(live.path()), *spared}
    live.remove()
    assert set(os.listdir(tmp_path)) == set(spared)


@pytest.fixture
def memory(tmp_path, monkeypatch):
    """A folder that the table of mounts calls tmpfs, on a root that it calls a disk."""
    (folder := tmp_path.resolve() / "memory").mkdir()
    mounts = [SimpleNamespace(mountpoint=str(folder), fstype="tmpfs"), SimpleNamespace(mountpoint="/", fstype="ext4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    return folder


def test_the_default_folder_is_on_a_disk(stopped, memory, tmp_path, monkeypatch, caplog):
    (disk := tmp_path / "memory-not").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(memory))
    monkeypatch.setattr(spill, "_LARGE_TEMPORARY_FILES", str(disk))
    sh.init(1, backend="local", memory_limit="1MiB")
    x = sh.arange(10**6).block_until_ready()
    assert os.listdir(disk) and not list(memory.glob("*spill*")) and not caplog.text and x[-1] == 10**6 - 1


def test_a_spill_dir_in_memory_is_told_once(stopped, memory, caplog):
    sh.init(2, backend="local", spill_dir=memory / "spill")
    assert caplog.text.count("choose a spill_dir on a disk") == 1


@pytest.mark.parametrize("backend", ["local", "ray"])
@pytest.mark.parametrize("option", ["spill_dir", "checkpoint_dir"])
def test_a_folder_that_cannot_be_made_is_refused_by_name(stopped, tmp_path, option, backend):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match=f"{option} .*file/below"):
        sh.init(1, backend=backend, **{option: tmp_path / "file" / "below"})


def test_after_a_cleaner_new_work_spills_and_the_loss_is_named(stopped, tmp_path):
    sh.init(2, backend="local", memory_limit="1MiB", spill_dir=tmp_path / "spill")
    old = sh.arange(10**6).block_until_ready()
    shutil.rmtree(tmp_path / "spill")
    with pytest.raises(FileNotFoundError, match=r"spill file .* was deleted"):
        int(old.sum())
    assert int(sh.arange(10**6).block_until_ready().sum()) == 10**6 * (10**6 - 1) // 2


def test_a_deleted_file_is_never_filled_with_zeros(tmp_path):
    store, shard = BlockStore(Limits(1 << 20, 1 << 16, ("node",)), str(tmp_path)), Shard(np.dtype(float))
    store.reserve(1 << 20)
    first, second = (range(100),), (range(100, 200),)
    store.put(shard, first, np.ones(100), (100,))
    os.unlink(shard.blocks[first].file.path)
    store.put(shard, second, np.ones(100), (100,))
    assert store.read(shard, second).sum() == 100
    with pytest.raises(FileNotFoundError, match="spill_dir"):
        store.read(shard, first)
    store.folder.remove()


def test_a_kernel_without_huge_pages_still_gives_buffers(monkeypatch):
    monkeypatch.setattr(mmap, "MADV_HUGEPAGE", 9999, raising=False)
    assert BufferPool(1 << 30).empty((1 << 20,), np.dtype(float)).nbytes == 8 << 20
