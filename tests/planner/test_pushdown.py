"""Indices, slices and masks evaluate and read about what they return."""

import h5py
import netCDF4
import numpy as np
import pytest

import sharded as sh
from tests.harness import assert_same, counted, normal, use

X = normal(60_000, 8)
CHUNK = (500, 8)
CHUNK_BYTES = X[:500].nbytes
RNG = np.random.default_rng(0)
SHUFFLED = RNG.permutation(len(X))
CLUSTERED = RNG.permutation(np.r_[1000:4000, 40_000:42_000])
"""5,000 rows in 10 chunks."""
WHOLE, CHUNKED = ["x.npy", "plain.h5", "classic.nc"], ["x.zarr", "x.h5", "x.nc"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pushdown")
    np.save(folder / "x.npy", X)
    np.save(folder / "flat.npy", X.ravel())
    for number, part in enumerate(np.split(X, [7000, 30_000])):
        np.save(folder / f"part{number}.npy", part)
    use(2)
    sh.save(folder / "x.zarr", sh.asarray(X), chunks=CHUNK)
    for name, chunks in (("plain.h5", None), ("x.h5", CHUNK)):
        with h5py.File(folder / name, "w") as file:
            file.create_dataset("x", data=X, chunks=chunks)
    for name, format, chunks in (("classic.nc", "NETCDF3_64BIT", None), ("x.nc", "NETCDF4", CHUNK)):
        with netCDF4.Dataset(folder / name, "w", format=format) as file:
            axes = [file.createDimension(*each).name for each in zip("ij", X.shape)]
            file.createVariable("x", "f8", axes, chunksizes=chunks)[:] = X
    return folder


@pytest.fixture
def load(folder):
    use(2, memory_limit="16MiB", split_above=1024)
    return lambda name: sh.load(folder / name)


def read_for(lazy, expected):
    """The bytes that computing an array reads. It must be right, and spill nothing."""
    stats = counted(lambda: assert_same(lazy, expected))
    assert stats.bytes_spilled == 0
    return stats.bytes_read


@pytest.mark.parametrize("name", WHOLE + CHUNKED)
@pytest.mark.parametrize("rows", [CLUSTERED, np.sort(CLUSTERED)], ids=["shuffled", "sorted"])
def test_thousands_of_rows_read_only_themselves(load, name, rows):
    assert read_for(load(name)[rows], X[rows]) <= 1.3 * X[rows].nbytes


@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
@pytest.mark.parametrize(
    ("function", "times"),
    [
        (lambda xp, x, y, rows: (x * 2 + y)[rows], 2),
        (lambda xp, x, y, rows: x[rows, 3:5], 1),
        (lambda xp, x, y, rows: x[rows, rows % 8], 1),
        (lambda xp, x, y, rows: x.T[:, rows], 1),
        (lambda xp, x, y, rows: xp.take(x, xp.asarray(rows - len(x)), 0), 1),
        (lambda xp, x, y, rows: x[::-1][rows.reshape(50, 100)], 1),
        (lambda xp, x, y, rows: x.ravel()[rows * 8], 1),
        (lambda xp, x, y, rows: x.reshape(-1, 2, 4)[rows, :, 1:3], 1),
        (lambda xp, x, y, rows: xp.concatenate([x + 1, y])[rows + len(x) * (rows > 9000)], 1),
        (lambda xp, x, y, rows: xp.broadcast_to(x, (3, *x.shape))[rows % 3, rows], 1),
        (lambda xp, x, y, rows: x[xp.arange(5000)], 1),
    ],
)
def test_indices_pass_through_expressions(load, name, function, times):
    lazy = function(sh, load(name), load("plain.h5"), CLUSTERED)
    assert read_for(lazy, function(np, X, X, CLUSTERED)) <= 1.3 * times * X[CLUSTERED].nbytes


def test_indices_pass_through_a_list_of_files_and_a_flat_one(load):
    assert read_for(load("part*.npy")[CLUSTERED], X[CLUSTERED]) == X[CLUSTERED].nbytes
    assert read_for(load("flat.npy").reshape(-1, 8)[CLUSTERED], X[CLUSTERED]) == X[CLUSTERED].nbytes
    assert read_for(load("x.npy")[:, [6, 1]], X[:, [6, 1]]) == X.nbytes // 4


@pytest.mark.parametrize("name", CHUNKED)
@pytest.mark.parametrize("count", [300, 6000, len(X)])
def test_shuffled_rows_decode_each_chunk_once(load, name, count):
    rows = SHUFFLED[:count]
    assert counted(lambda: assert_same(load(name)[rows], X[rows])).bytes_read <= X.nbytes + 2 * CHUNK_BYTES


@pytest.mark.parametrize("name", ["x.npy", "x.zarr", "x.h5"])
def test_a_mask_reads_only_its_rows(load, name):
    mask = np.isin(np.arange(len(X)), CLUSTERED)
    for own in (mask, sh.asarray(mask), sh.isin(sh.arange(len(X)) // 1000, [1, 2, 3, 40, 41])):
        assert read_for((load(name) * 2)[own], 2 * X[mask]) <= 1.3 * X[mask].nbytes
    assert read_for(load(name)[mask].sum(), X[mask].sum()) <= 1.3 * X[mask].nbytes
    assert read_for(load(name).T[:, mask], X[mask].T) <= 1.3 * X[mask].nbytes


@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
def test_a_mask_of_the_file_itself_shares_its_pass(load, name):
    x = load(name)
    assert read_for(x[x[:, 0] > 2], X[X[:, 0] > 2]) <= 1.05 * X.nbytes
    assert read_for(x[x > 2], X[X > 2]) <= 1.05 * X.nbytes


def test_arrays_made_from_nothing_are_evaluated_at_the_points():
    use(2, memory_limit="16MiB", split_above=1 << 20)
    trace = sh.trace(sh.eye(100_000))
    assert sh.explain(trace).spill_bytes_per_device == 0
    assert float(trace) == 100_000
    noise = sh.random.default_rng(0).normal(size=(10**6, 10**5))
    rows, columns = RNG.integers(10**5, size=(2, 10_000))
    for taken in (noise[rows, columns], sh.diagonal(noise)):
        assert sh.explain(taken).peak_bytes_per_device <= 16 << 20
        assert sh.explain(taken).spill_bytes_per_device == 0
    assert float(noise[rows, columns][77]) == float(noise[rows[77], columns[77]])
