import os
import threading

import numpy as np
import pytest
import zarr

from sharded import storage
from sharded.sharding.box import whole


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="this system takes no advice on files")
@pytest.mark.parametrize(("memory", "advised"), [(1 << 20, True), (1 << 30, False)])
def test_only_a_store_that_outgrows_the_memory_leaves_the_page_cache(tmp_path, monkeypatch, memory, advised):
    advice = []
    monkeypatch.setattr(os, "posix_fadvise", lambda fd, start, length, what: advice.append(what))
    value = np.random.default_rng(0).random((2, 200_000))
    draft = storage.begin_save(tmp_path / "x.zarr", value.shape, value.dtype, chunks=(1, -1), memory=memory)
    draft.write(whole(value.shape), value)
    for thread in threading.enumerate():
        if thread.name == "sharded-write-behind":
            thread.join()
    draft.commit()
    assert set(advice) == ({os.POSIX_FADV_DONTNEED} if advised else set())
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "x.zarr"), value)
