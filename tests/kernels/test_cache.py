import os
import subprocess
import sys
import tempfile

import pytest

from sharded.kernels.compiled import cache

SCRIPT = """
import numpy as np
from sharded.kernels.elementwise import ufunc_kernel
from sharded.kernels.vector_functions import for_array
out = np.empty(64)
for_array(ufunc_kernel(np.exp2), 1 << 40, out.dtype).function(np.full(64, 3.0), out=out)
assert (out == 8).all()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDED_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def test_processes_share_one_entry(folder):
    racing = [subprocess.Popen([sys.executable, "-c", SCRIPT]) for _ in range(2)]
    assert [process.wait() for process in racing] == [0, 0]
    (entry,) = folder.iterdir()
    written = entry.stat().st_ino
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
    assert entry.stat().st_ino == written


def test_a_damaged_entry_is_a_miss(folder):
    cache.write("key", b"machine code")
    assert cache.read("key") == b"machine code"
    (folder / "key").write_bytes((folder / "key").read_bytes()[:-1])
    assert cache.read("key") is None


def test_a_folder_that_others_can_write_is_not_used(folder):
    cache.write("key", b"machine code")
    folder.chmod(0o777)
    cache.write("other", b"machine code")
    assert cache.read("key") is None
    assert os.listdir(folder) == ["key"]


def test_kernels_run_without_a_usable_folder(folder):
    folder.write_text("a file")
    assert subprocess.run([sys.executable, "-c", SCRIPT]).returncode == 0


def test_the_default_folder_is_private_and_no_link(tmp_path, monkeypatch):
    monkeypatch.delenv("SHARDED_CACHE_DIR", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    cache.write("key", b"machine code")
    (default,) = tmp_path.iterdir()
    assert default.stat().st_mode & 0o777 == 0o700
    default.symlink_to(default.rename(tmp_path / "elsewhere"))
    assert cache.read("key") is None
