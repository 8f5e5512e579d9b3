"""Decoded chunks that a device keeps from one batch to the next."""

import h5py
import numpy as np
import pytest
import zarr

import sharded as sh
from sharded.runtime import session
from tests.harness import assert_same, counted, normal, use
from tests.storage.web import serving

VALUE, ROWS = normal(2048, 16), 512
CHUNK_BYTES = VALUE[:ROWS].nbytes
CHANGED = "has changed since it was opened"


def to_zarr(path, value):
    zarr.create_array(path, data=value, chunks=(ROWS, 16))


def to_hdf5(path, value):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=value, chunks=(ROWS, 16), compression="gzip")


@pytest.fixture(params=["x.zarr", "x.h5", "web/x.zarr"])
def source(request, tmp_path, stopped):
    """An array on two devices, and its file."""
    use(2)
    path = tmp_path / request.param.removeprefix("web/")
    (to_hdf5 if path.suffix == ".h5" else to_zarr)(path, VALUE)
    if "/" not in request.param:
        yield sh.load(path), path
        return
    with serving(tmp_path) as web:
        yield sh.load(f"{web.url}/{path.name}"), path


def kept_bytes():
    return [worker.store.chunks.nbytes for worker in session.current().dispatcher.backend._workers]


def test_a_device_decodes_a_chunk_once_for_all_its_batches(source):
    x, before = source[0], sh.stats().bytes_read
    for start in range(0, 1000, 100):
        assert_same(x[start : start + 100] + 1, VALUE[start : start + 100] + 1)
    rows = np.array([7, 600, 3])
    assert_same(x[rows], VALUE[rows])
    assert sh.stats().bytes_read - before <= 2 * 2 * CHUNK_BYTES


def test_a_chunk_that_has_changed_is_an_error_though_it_is_kept(source):
    x, path = source
    assert_same(x[:8], VALUE[:8])
    assert not counted(x[8:16].block_until_ready).bytes_read
    if path.suffix == ".h5":
        to_hdf5(path, 0 * VALUE)
    else:
        zarr.open_array(path)[:ROWS] = 1
    with pytest.raises(OSError, match=CHANGED):
        x[16:24].block_until_ready()
    assert_same(sh.load(path)[16:24], np.full((8, 16), float(path.suffix == ".zarr")))


def test_a_pass_keeps_none(source):
    assert_same(source[0][3:].sum(0), VALUE[3:].sum(0))
    assert kept_bytes() == [0, 0]


def test_they_give_way_to_blocks(stopped, tmp_path):
    use(1, memory_limit=1 << 20)
    to_zarr(tmp_path / "x.zarr", np.tile(VALUE, (4, 1)))
    x = sh.load(tmp_path / "x.zarr")
    for start in range(0, len(x), ROWS):
        x[start].block_until_ready()
    assert 0 < kept_bytes()[0] <= 1 << 18
    blocks = sh.ones(110_000).block_until_ready()
    assert kept_bytes() == [0] and blocks.nbytes < 1 << 20
