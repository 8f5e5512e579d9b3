import os

import numpy as np
import pytest
import zarr

from sharded import storage
from sharded.sharding.box import whole
from sharded.storage import page_cache

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="this system takes no advice on files")
VALUE = np.random.default_rng(0).random((2, 200_000))


def settle():
    while adviser := page_cache._adviser:
        adviser.join()


@pytest.fixture
def advice(monkeypatch):
    settle()
    given = set()
    monkeypatch.setattr(os, "posix_fadvise", lambda fd, start, length, what: given.add(what))
    return given


@pytest.mark.parametrize("memory", [1 << 20, 1 << 30])
def test_only_a_store_that_outgrows_the_limit_is_written_behind(tmp_path, advice, memory):
    draft = storage.begin_save(tmp_path / "x.zarr", VALUE.shape, VALUE.dtype, chunks=(1, -1), memory=memory)
    draft.write(whole(VALUE.shape), VALUE)
    settle()
    draft.commit()
    assert advice == ({os.POSIX_FADV_DONTNEED} if memory < VALUE.nbytes else set())
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "x.zarr"), VALUE)


@pytest.mark.parametrize("is_huge", [False, True])
def test_chunks_are_read_ahead_and_those_of_a_huge_store_let_go(tmp_path, advice, monkeypatch, is_huge):
    zarr.create_array(tmp_path / "x.zarr", data=VALUE, chunks=(1, VALUE.shape[1]))
    if is_huge:
        monkeypatch.setattr(page_cache, "outgrows_cache", lambda nbytes: nbytes > VALUE.nbytes // 2)
    out = np.empty_like(VALUE)
    storage.open_array(tmp_path / "x.zarr").read(whole(VALUE.shape), out, storage.ChunkCache(0))
    settle()
    assert advice == {os.POSIX_FADV_WILLNEED, *[os.POSIX_FADV_DONTNEED] * is_huge}
    np.testing.assert_array_equal(out, VALUE)
