"""Indices, slices and masks evaluate and read about what they return."""

import inspect
import math

import h5py
import netCDF4
import numpy as np
import pytest

import sharded as sh
from sharded.storage import StoredArray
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
        (lambda xp, x, y, rows: xp.lib.stride_tricks.sliding_window_view(x, (4, 2))[rows[rows % 4 == 0], ::3], 1),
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


@pytest.mark.parametrize("chunks", [None, (100,)])
def test_points_are_decoded_and_checked_as_boxes_are(tmp_path, chunks):
    use(2)
    with netCDF4.Dataset(tmp_path / "packed.nc", "w") as file:
        variable = file.createVariable("x", "i2", [file.createDimension("i", 9000).name], chunksizes=chunks)
        variable[:], variable.scale_factor = np.arange(9000), 0.5
    assert_same(sh.load(tmp_path / "packed.nc")[[8000, 3, 40]], np.array([4000, 1.5, 20]))
    np.save(tmp_path / "x.npy", X)
    rows = sh.load(tmp_path / "x.npy")[[50_000, 3]]
    np.save(tmp_path / "x.npy", X[:9])
    with pytest.raises(OSError, match="changed"):
        rows.block_until_ready()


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
    assert sh.explain(sh.trace(wanted := sh.exp(sh.sin(noise[: 10**5]))), wanted[0]).spill_bytes_per_device == 0
    assert float(noise[rows, columns][77]) == float(noise[rows[77], columns[77]])


N = 20_000
ROWS, COLUMNS = RNG.integers(N, size=(2, 50))
THROUGH_WORK = {
    "rows of a product": lambda xp, a, b, n: (a @ b)[:10],
    "indexed rows": lambda xp, a, b, n: xp.exp((a @ b) / n + 1)[ROWS % n],
    "masked rows": lambda xp, a, b, n: (a @ b)[xp.arange(n) % (n // 4) == 0],
    "one element": lambda xp, a, b, n: (a @ b)[3, 7],
    "points": lambda xp, a, b, n: (a @ b - b[0])[ROWS % n, COLUMNS % n],
    "both ends": lambda xp, a, b, n: (y := a @ b)[:2] + y[-2:],
    "a chain": lambda xp, a, b, n: (a @ b @ a).T[:, :3],
    "flattened": lambda xp, a, b, n: (a @ b).ravel()[5:90],
    "joined": lambda xp, a, b, n: xp.concatenate([a @ b, xp.cumsum(a, 0)])[:3],
    "column sums": lambda xp, a, b, n: a.sum(0)[:5],
    "a prefix": lambda xp, a, b, n: xp.cumsum(a)[:100],
    "a column of a scan": lambda xp, a, b, n: xp.cumsum(a, 0)[:, 3],
    "sorted rows": lambda xp, a, b, n: xp.sort(a, 1)[:3],
    "a sorted column": lambda xp, a, b, n: xp.argsort(a, 0)[:, 3],
    "a spectrum": lambda xp, a, b, n: xp.fft.fft(a, axis=1)[7],
    "medians": lambda xp, a, b, n: xp.median(a, 0)[[4, 2]],
    "several results": lambda xp, a, b, n: xp.linalg.slogdet(a.reshape(-1, 4, 4))[1][:6],
    "a shuffle": lambda xp, a, b, n: a[xp.argsort(b[0])][:4],
}


@pytest.mark.parametrize("name", [*THROUGH_WORK, "trace"])
def test_a_part_of_costly_work_stores_no_matrix(name):
    use(2, memory_limit="16MiB", split_above=1 << 20)
    function, rng = THROUGH_WORK.get(name, lambda xp, a, b, n: xp.trace(a @ b)), sh.random.default_rng(0)
    plan = sh.explain(function(sh, rng.uniform(size=(N, N)), rng.uniform(size=(N, N)), N))
    assert plan.spill_bytes_per_device <= (16 << 20) * (name in ("indexed rows", "points"))
    for stage in plan.stages:
        assert math.prod(stage.shape) <= 100 * N * (N if "contraction" in stage.operations else 1)
    a, b = normal(400, 400), normal(400, 400, seed=1)
    assert_same(function(sh, sh.asarray(a), sh.asarray(b), 400), function(np, a, b, 400))


def test_a_part_of_costly_work_reads_a_part_of_a_file(load):
    weights = normal(8, 8)
    assert read_for((load("x.npy") @ weights)[:10], X[:10] @ weights) == X[:10].nbytes
    assert read_for((load("x.npy") @ weights)[CLUSTERED], X[CLUSTERED] @ weights) == X[CLUSTERED].nbytes
    assert read_for(sh.cumsum(load("x.zarr"), 0)[:10], X[:10].cumsum(0)) <= 2 * CHUNK_BYTES
    assert read_for((load("x.npy") @ load("x.zarr").T)[:4], X[:4] @ X.T) <= 1.05 * X.nbytes
    assert read_for(load("x.npy").sum(0)[:2], X.sum(0)[:2]) == X.nbytes // 4


@pytest.mark.parametrize("limit", ["2MiB", "64MiB"])
def test_an_array_that_is_sliced_in_a_loop_is_computed_about_once(folder, limit):
    use(2, memory_limit=limit, split_above=1024)
    totals, expected = sh.cumsum(sh.load(folder / "x.npy"), 0), X.cumsum(0)
    stats = counted(lambda: [assert_same(totals[row], expected[row]) for row in range(2000, 20_000, 400)])
    assert stats.bytes_read <= 2 * 2 * X.nbytes  # the whole scan takes two passes
    assert not sh.explain(totals).stages


def test_an_array_that_is_also_needed_whole_is_computed_once(load):
    totals = sh.cumsum(load("x.npy"), 0)
    assert counted(lambda: sh.compute(totals[:5], totals.max())).bytes_read == 2 * X.nbytes
    assert not sh.explain(totals).stages


def test_a_part_that_is_used_again_keeps_its_bits(load):
    sums = sh.sqrt(abs(load("x.npy").sum(0)))[:2]
    assert sums[sums == sums.max()].shape == (1,)
    assert counted(lambda: np.asarray(sums)).bytes_read == 0


def test_parts_that_overlap_agree_within_a_run():
    use(2, split_above=1 << 20)
    y, rows = sh.asarray(normal(700, 700)) @ sh.asarray(normal(700, 700, seed=1)), np.arange(0, 700, 70)
    assert (y[rows].max(axis=1) == y[rows, y[rows].argmax(axis=1)]).all()


def test_an_error_in_a_part_names_the_line_of_its_function(load):
    def refuse(block):
        raise ValueError("refused")

    line = inspect.currentframe().f_lineno + 1
    mapped = sh.map_blocks(refuse, load("x.npy"), dtype=float)
    with pytest.raises(ValueError, match=f"test_pushdown.py:{line}"):
        np.asarray(mapped[CLUSTERED])


def test_gradients_pass_through_a_part():
    use(2)
    a, b = normal(300, 300), normal(300, 300, seed=1)
    value, gradient = sh.value_and_grad(lambda a: sh.trace(a @ b))(sh.asarray(a))
    assert_same((value, gradient), (np.trace(a @ b), b.T))


def test_the_tiny_chunks_of_a_row_are_fetched_together(tmp_path, monkeypatch):
    use(1)
    value, fetch, boxes = np.random.default_rng(0).random((400, 200)), StoredArray._fetch, []
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("u", data=value, chunks=(10, 10))
    monkeypatch.setattr(StoredArray, "_fetch", lambda *given: boxes.append(given[2]) or fetch(*given))
    rows = sh.load(tmp_path / "x.h5")[[3, 250], 5:]
    assert counted(lambda: assert_same(rows, value[[3, 250], 5:])).bytes_read == 20 * value[0].nbytes
    assert len(boxes) == 4


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y + 1, lambda y: y.T])
def test_a_product_that_a_variable_holds_shows_the_same_bits_each_time(finish):
    use(2)
    a, b = sh.asarray(normal(600, 500)), sh.asarray(normal(500, 700))
    y = finish(a @ b)
    row = y[500]
    assert (y == float(row.max())).any()
    np.testing.assert_array_equal(row, np.asarray(y)[500])
    alone = finish(a @ b)[500]
    assert all(math.prod(stage.shape) <= 500 * 700 for stage in sh.explain(alone).stages)
