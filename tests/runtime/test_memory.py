"""Every primitive on arrays many times the memory limit, held to the limit and to the plan's projection."""

import functools
import gc
import os
import re

import h5py
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr

import sharded as sh
from sharded.runtime.memory import buffer_pool
from sharded.runtime.memory.block_store import BlockStore
from tests.harness import assert_same, counted, use
from tests.runtime.allocations import metered

pytestmark = pytest.mark.usefixtures("stopped")

LIMIT = 512 << 10
SHAPE = (1024, 1024)  # 8 times the memory of two devices
VALUE = np.random.default_rng(0).random(SHAPE)
ROWS = np.random.default_rng(1).permutation(1024)

PROGRAMS = {
    "anomaly": lambda xp, x: (x - x.mean(axis=0)) / x.std(axis=0),
    "transpose": lambda xp, x: x + x.T,
    "reshape": lambda xp, x: x.T.reshape(256, -1),
    "cumsum": lambda xp, x: xp.cumsum(x, axis=0),
    "mask": lambda xp, x: x[x > 0.25],
    "sort": lambda xp, x: xp.sort(x.ravel()),
    "argsort": lambda xp, x: xp.argsort(x[:256].ravel().round(2), stable=True),
    "median_of_columns": lambda xp, x: xp.median(x, axis=0),
    "quantile_of_all": lambda xp, x: xp.quantile(x[:256], [0.1, 0.5]),
    "gather": lambda xp, x: x[ROWS],
    "scatter": lambda xp, x: xp.add.at(y := x.copy(), ROWS // 2, x) or y,
    "matmul": lambda xp, x: x[:512] @ x[:, :512],
}

# These take paths of their own through the model of scratch. The case table checks their values.
MEASURED = PROGRAMS | {
    "wide_variance": lambda xp, x: x.reshape(4, -1).var(axis=0),
    "reproducible_wide_variance": lambda xp, x: x.reshape(4, -1).var(axis=0),
    "reproducible_pairs": lambda xp, x: (x.astype("f2").reshape(-1, 2) * 1j).sum(axis=1),
    "wide_argmax": lambda xp, x: x.reshape(4, -1).argmax(axis=0),
    "wide_product": lambda xp, x: (x.reshape(4, -1) * 1e-200).prod(axis=0),
    "wide_cumsum": lambda xp, x: x.reshape(4, -1).cumsum(axis=0),
    "bfloat16_product": lambda xp, x: (y := x.astype("bfloat16"))[:512] @ y[:, :512],
    "bfloat16_sort": lambda xp, x: xp.sort(x.astype("bfloat16"), axis=1),
    "bfloat16_scatter": lambda xp, x: (y := x.astype("bfloat16")).at[ROWS // 2].add(y),
    "sparse_mask": lambda xp, x: x[x > 0.6],
    "sort_of_rows": lambda xp, x: xp.argsort(x.round(2), axis=1),
    "largest_of_equals": lambda xp, x: xp.argsort(x[:256].ravel() > 0.1)[-9:],
    "isin_of_many": lambda xp, x: xp.isin(x[:256], x[:32]),
    "interp": lambda xp, x: xp.interp(x[:256], xp.arange(8192) / 8192, x[:8].ravel()),
    "gather_of_bytes": lambda xp, x: (x * 9).astype("i1").ravel()[(x[:256] * x.size).astype(int)],
    "points_of_a_range": lambda xp, x: xp.eye(1 << 20)[(i := (x[:256] * 9e5).astype(int)), i // 3],
    "rows_of_a_join": lambda xp, x: xp.concatenate([x * 2, -x]).reshape(-1, 4)[(x[:16] * x.size / 2).astype(int)],
    "bincount": lambda xp, x: xp.bincount((x.ravel() * 1000).astype(int), x.ravel()),
    "convolve": lambda xp, x: xp.convolve(x.ravel(), np.ones(9), "same"),
    "moving_sum": lambda xp, x: xp.sliding_window_view(x, 31, axis=0).sum(-1),
    "moving_variance": lambda xp, x: xp.sliding_window_view(x[:256], 31, axis=1).var(-1),
    "sparse_product": lambda xp, x: x @ scipy.sparse.eye_array(1024, 512),
    "product_of_bytes": lambda xp, x: (y := (x[:, :4] * 9).astype("i1")) @ y.T,
    "fft": lambda xp, x: xp.fft.rfft(x, axis=1),
    "qr": lambda xp, x: xp.linalg.qr(x[:512].reshape(-1, 32))[0],
    "group_means": lambda xp, x: xr.DataArray(x).groupby(xr.DataArray(ROWS % 9, dims="dim_0")).mean().data,
    "group_spreads": lambda xp, x: xr.DataArray(x).groupby(xr.DataArray(ROWS % 300, dims="dim_1")).std().data,
    "group_firsts": lambda xp, x: xr.DataArray(x).groupby(xr.DataArray(np.sort(ROWS) // 7, dims="dim_0")).first().data,
    "group_medians": lambda xp, x: xr.DataArray(x).groupby(xr.DataArray(ROWS % 300, dims="dim_0")).median().data,
    "group_scan": lambda xp, x: xr.DataArray(x).groupby(xr.DataArray(np.sort(ROWS) // 9, dims="dim_0")).cumsum().data,
    "bins_of_values": lambda xp, x: xr.DataArray(x).groupby_bins(xr.DataArray(x, name="x"), [0, 0.2, 1]).var().data,
    "poisson": lambda xp, x: xp.random.default_rng(0).poisson(x[:64] * 30),
}
MEASURED_LIMIT = 4 << 20
OBJECTS = 96 << 10
"""For Python's own objects and the buffers of NumPy's ufuncs, which no plan counts."""


def start(folder, limit=LIMIT):
    sh.init(devices=2, backend="local", memory_limit=limit, spill_dir=folder, split_above=1 << 14)


def spill_files(folder):
    return list(folder.glob("sharded-spill-*/*"))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_spills_and_gives_the_right_values(name, tmp_path):
    start(tmp_path)
    result = PROGRAMS[name](sh, sh.asarray(VALUE))
    plan = sh.explain(result)
    spilled = counted(result.block_until_ready).bytes_spilled
    assert sh.stats().peak_bytes_per_device <= plan.peak_bytes_per_device <= LIMIT
    assert spilled > 0 and plan.spill_bytes_per_device > 0
    assert_same(result, PROGRAMS[name](np, VALUE))


@pytest.mark.parametrize("name", MEASURED)
def test_a_program_allocates_no_more_than_the_limit_and_the_plan(name, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDED_REPRODUCIBLE", str(name.startswith("reproducible")))
    start(tmp_path, MEASURED_LIMIT)
    program = functools.partial(MEASURED[name], sh, sh.asarray(VALUE).block_until_ready())
    plan = sh.explain(program())
    program().block_until_ready()  # loads modules and compiles kernels

    def measured(room):
        with metered(room) as meter:
            program().block_until_ready()
        return meter

    assert 0 < measured(room=None).peak <= MEASURED_LIMIT
    assert 0 < measured(room=1 << 40).peak <= max(stage.bytes_per_device for stage in plan.stages) + OBJECTS
    stage, used = max(measured(room=0).stages, key=lambda each: each[1] - each[0].scratch)
    assert used <= stage.scratch + OBJECTS, type(stage).__name__


@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
@pytest.mark.parametrize("count", [3000, 60_000])
def test_points_of_a_file_stay_inside_the_scratch(name, count, tmp_path):
    start(tmp_path, MEASURED_LIMIT)
    sh.save(tmp_path / name, (VALUE.reshape(-1, 2) * 9).astype("i1"), chunks=(4096, 2) if name == "x.zarr" else None)
    rows = sh.asarray(np.random.default_rng(0).integers(VALUE.size // 2, size=count)).block_until_ready()
    for program in (lambda x: x[rows], lambda x: x.T[:, rows], lambda x: (x + 1).ravel()[sh.sort(rows)]):
        program(sh.load(tmp_path / name)).block_until_ready()
        with metered(0) as meter:
            program(sh.load(tmp_path / name)).block_until_ready()
        assert all(used <= stage.scratch + OBJECTS for stage, used in meter.stages)


@pytest.mark.parametrize("files", [1, 2])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_small_chunks_are_fetched_in_batches_that_fit(compression, files, tmp_path):
    start(tmp_path, MEASURED_LIMIT // 2)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("u", data=VALUE[:512], chunks=(64, 64), compression=compression)
    x = sh.load([tmp_path / "x.h5"] * files)
    assert_same(x.max(axis=0), VALUE[:512].max(axis=0))
    with metered(0) as meter:
        (x + 1).sum().block_until_ready()
    assert all(used <= stage.scratch + OBJECTS for stage, used in meter.stages)


def test_the_list_of_many_blocks_takes_the_place_of_their_data(tmp_path):
    sh.init(1, backend="local", memory_limit=1 << 20, block_bytes=4096, spill_dir=tmp_path)
    (sh.arange(4096.0) + 1).block_until_ready()  # loads modules
    with metered() as meter:
        (sh.arange(2.0**19) + 1).block_until_ready()
    assert meter.peak <= 1 << 20


def test_the_meter_charges_each_device_for_what_it_allocates(tmp_path):
    start(tmp_path, MEASURED_LIMIT)
    x = sh.asarray(VALUE).block_until_ready()
    result = sh.map_blocks(lambda block: block + np.ones(1 << 20)[0], x, dtype=float)
    with metered(0) as meter:
        result.block_until_ready()
    assert 8 << 20 < meter.peak < 9 << 20


@pytest.mark.parametrize("name", ["sort", "argsort", "mask", "scatter", "matmul", "median_of_columns"])
def test_stored_blocks_count_against_the_pool(name, tmp_path, monkeypatch):
    """One that lay outside it would leave room for as much again in idle buffers."""
    monkeypatch.setattr(buffer_pool, "POOLED_FROM", 4096)
    stored, share = [], BlockStore.share

    def record(store, shard, box, block):
        stored.append(block.data is None or block.nbytes < 4096 or buffer_pool.is_pooled(block.data))
        share(store, shard, box, block)

    monkeypatch.setattr(BlockStore, "share", record)
    start(tmp_path, 8 * LIMIT)
    PROGRAMS[name](sh, sh.asarray(VALUE)).block_until_ready()
    assert stored and all(stored)


def test_blocks_and_spill_files_go_when_their_array_dies(tmp_path):
    start(tmp_path)
    x = sh.asarray(VALUE)
    y = (x + 1).block_until_ready()
    assert sh.stats().bytes_held == 2 * VALUE.nbytes
    del x
    assert sh.stats().bytes_held == VALUE.nbytes
    assert 0 < sum(path.stat().st_size for path in spill_files(tmp_path)) <= VALUE.nbytes
    del y
    gc.collect()
    assert sh.stats().bytes_held == 0 and not spill_files(tmp_path)
    sh.shutdown()
    assert not list(tmp_path.iterdir())


def test_a_rechunk_decodes_each_chunk_once(tmp_path):
    start(tmp_path)
    zarr.create_array(tmp_path / "rows.zarr", data=VALUE, chunks=(4, 1024))
    done = counted(lambda: sh.save(tmp_path / "columns.zarr", sh.load(tmp_path / "rows.zarr"), chunks=(1024, 4)))
    assert done.bytes_read == VALUE.nbytes and sh.stats().peak_bytes_per_device <= LIMIT
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "columns.zarr"), VALUE)


@pytest.mark.parametrize("chunks", [(4, 1024), (1024, 4), (60, 50)])
def test_a_reduction_follows_the_chunks_and_spills_nothing(chunks, tmp_path):
    start(tmp_path)
    zarr.create_array(tmp_path / "x.zarr", data=VALUE, chunks=chunks)
    mean = sh.load(tmp_path / "x.zarr").mean(axis=0)
    done = counted(mean.block_until_ready)
    assert (done.bytes_read, done.bytes_spilled) == (VALUE.nbytes, 0)
    assert_same(mean, VALUE.mean(axis=0))


OF_A_SLICE = {
    "transpose": lambda xp, x: x[:256] + x[:256].T,
    "product": lambda xp, x: x[:256] @ x[:256],
    "median": lambda xp, x: xp.median((x * 2)[:512], axis=0),
    "regrouped": lambda xp, x: xp.median(x.reshape(-1, 2, 256)[:256], axis=0),
}


@pytest.mark.parametrize("pattern", ["whole.zarr", "part?.zarr"])
@pytest.mark.parametrize("name", OF_A_SLICE)
def test_only_the_slices_of_a_file_are_stored_for_reading_across_its_chunks(name, pattern, tmp_path):
    start(tmp_path)
    value = VALUE.reshape(-1, 256)
    parts = {"whole": value} if pattern == "whole.zarr" else {"part0": value[:2048], "part1": value[2048:]}
    for part, data in parts.items():
        zarr.create_array(tmp_path / f"{part}.zarr", data=data, chunks=(32, 256))
    result = OF_A_SLICE[name](sh, sh.load(tmp_path / pattern))
    assert counted(result.block_until_ready).bytes_read <= value.nbytes // 4
    assert_same(result, OF_A_SLICE[name](np, value))


def test_a_file_read_along_and_across_its_chunks_is_decoded_once(tmp_path):
    start(tmp_path, 4 * LIMIT)
    zarr.create_array(tmp_path / "x.zarr", data=VALUE, chunks=(8, 1024))
    x = sh.load(tmp_path / "x.zarr")
    assert counted(lambda: sh.save(tmp_path / "y.npy", x + x.T)).bytes_read == VALUE.nbytes
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), VALUE + VALUE.T)


def test_a_transposed_file_is_written_in_long_runs(tmp_path, monkeypatch):
    use(2, memory_limit=16 * LIMIT, block_bytes=LIMIT, split_above=1 << 14)
    value = VALUE.reshape(32, -1)
    zarr.create_array(tmp_path / "x.zarr", data=value, chunks=(1, value.shape[1]))
    lengths, write = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: lengths.append(len(data)) or write(file, data, at))
    sh.save(tmp_path / "y.npy", sh.load(tmp_path / "x.zarr").T)
    assert len(lengths) < 2000
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), value.T)


def test_a_slice_that_cuts_through_every_chunk_decodes_each_once(tmp_path):
    start(tmp_path)
    zarr.create_array(tmp_path / "x.zarr", data=VALUE, chunks=(8, 1024))
    result = sh.load(tmp_path / "x.zarr").T.reshape(-1, 256)[:512] * 2
    assert counted(result.block_until_ready).bytes_read == VALUE.nbytes
    assert_same(result, VALUE.T.reshape(-1, 256)[:512] * 2)


def test_work_that_cannot_fit_names_a_limit_that_would_do(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=VALUE, chunks=(512, 1024))
    start(tmp_path)
    with pytest.raises(MemoryError, match="memory_limit of 512 KiB") as error:
        float(sh.load(tmp_path / "x.zarr").sum())
    assert sh.stats().bytes_read == 0
    sh.shutdown()
    start(tmp_path, re.search(r"(\w+) would do", str(error.value))[1])
    assert_same(sh.load(tmp_path / "x.zarr").sum(), VALUE.sum())


def test_a_chunk_may_take_most_of_the_limit(tmp_path):
    use(2, memory_limit=32 << 20)
    value = np.arange(1280 * 64 * 128, dtype="f4").reshape(1280, 64, 128)
    sh.save(tmp_path / "slabs.zarr", value, chunks=(64, 64, 128))
    cost = counted(lambda: sh.save(tmp_path / "columns.zarr", sh.load(tmp_path / "slabs.zarr"), chunks=(-1, 32, 112)))
    assert cost.bytes_read == value.nbytes
    assert sh.stats().peak_bytes_per_device <= 32 << 20
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "columns.zarr"), value)


def test_a_limit_too_small_for_one_block_is_refused():
    with pytest.raises(ValueError, match="too small for one block of 1 MiB"):
        sh.init(backend="local", memory_limit="64KiB", block_bytes="1MiB")


def test_a_buffer_is_reused_only_after_its_last_view_dies():
    pool, double = buffer_pool.BufferPool(1 << 30), np.dtype(float)
    first = pool.empty((1 << 16,), double)
    address, view = first.ctypes.data, first[10:20]
    del first
    second = pool.empty((1 << 16,), double)
    assert second.ctypes.data != address and buffer_pool.is_pooled(second) and not buffer_pool.is_pooled(view)
    del view
    assert pool.empty((1 << 16,), double).ctypes.data == address
