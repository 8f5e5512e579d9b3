"""Declared chunks: what is asked for, how it follows through operations, and what functions and stores see of it."""

import contextlib

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr

import sharded as sh
from tests.harness import all_cases, use

SHARDED = {"chunked_array_type": "sharded"}
DIMS = ("time", "lat", "lon")
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Increasing number of chunks")


@pytest.fixture(autouse=True)
def _devices():
    use(2, memory_limit="16MiB", block_bytes="8KiB")


def field(steps=100):
    values = np.random.default_rng(0).normal(size=(steps, 6, 8)) + np.arange(steps)[:, None, None]
    coords = {"time": xr.date_range("2000", periods=steps), "lat": np.arange(6.0), "lon": np.arange(8.0)}
    return xr.DataArray(values, coords, DIMS, name="t")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("chunks") / "in.zarr"
    field().to_zarr(path, encoding={"t": {"chunks": (30, 6, 8)}})
    return path


@pytest.fixture
def lazy(store):
    return xr.open_zarr(store, **SHARDED).t.drop_encoding()


def stored(path):
    return zarr.open_array(path / "t").chunks


@pytest.mark.filterwarnings("ignore:The specified chunks separate")
@pytest.mark.parametrize("request_", [{}, -1, 4, {"time": -1, "lon": 3}, {"time": (10, 70, 20)}, {"lat": 99}, "auto"])
def test_requests_mean_what_they_do_to_dask(request_, store):
    for way in (
        lambda kind: xr.open_zarr(store, chunks=request_, chunked_array_type=kind).t,
        lambda kind: xr.open_zarr(store, chunked_array_type=kind).t.chunk(request_),
        lambda kind: xr.open_zarr(store, chunks=None).t.chunk(request_, chunked_array_type=kind),
        lambda kind: field().chunk(request_, chunked_array_type=kind),
    ):
        assert way("sharded").chunks == way("dask").chunks


def test_a_size_gives_multiples_of_the_present_chunks(lazy):
    assert lazy.chunk(time="24KiB").chunksizes["time"] == (60, 40)
    assert lazy.chunk(time=-1, lat="13KiB").chunks == ((100,), (2, 2, 2), (8,))


@pytest.mark.parametrize("wrong", [-2, 2.5, (50, 40), (101, -1), "much"])
def test_a_bad_request_is_named(wrong, lazy):
    with pytest.raises(ValueError, match=str(wrong).strip("()")):
        lazy.chunk(time=wrong)


def written(x):
    x = x.copy()
    x[3:9, 1] = 0
    x[x > 3] = 1
    return x


ON_ARRAYS = {
    "elementwise": lambda xp, x, y: xp.where(x > 0, xp.sin(y), 1).astype("f4"),
    "broadcast": lambda xp, x, y: x - y[:1].mean(2, keepdims=True) + np.ones(8),
    "slices": lambda xp, x, y: x[7:-5:3, None, ::-1, 2],
    "backwards": lambda xp, x, y: x[-4:2:-7, 1:][::-1],
    "transpose": lambda xp, x, y: x.transpose(2, 0, 1),
    "reductions": lambda xp, x, y: xp.nanstd(x, axis=1) + x.argmax(1),
    "scan": lambda xp, x, y: xp.cumsum(x, axis=0),
    "difference": lambda xp, x, y: xp.diff(x, axis=0),
    "concatenate": lambda xp, x, y: xp.concatenate([x, y[5:], np.ones((3, 6, 8))]),
    "stack": lambda xp, x, y: xp.stack([x, y], axis=1),
    "pad": lambda xp, x, y: xp.pad(x, 1),
    "merge": lambda xp, x, y: x.reshape(60, 48),
    "ravel": lambda xp, x, y: x.ravel(),
    "split": lambda xp, x, y: x.reshape(6, 10, 6, 2, 4),
    "matmul": lambda xp, x, y: x[:, 0] @ y[:, 1].T,
    "tensordot": lambda xp, x, y: xp.tensordot(x, y, ([0, 1], [0, 1])),
    "einsum": lambda xp, x, y: xp.einsum("tij,tik->kjt", x, y),
    "take": lambda xp, x, y: x[np.arange(50) * 7 % 60],
    "like": lambda xp, x, y: xp.ones_like(x),
    "fft": lambda xp, x, y: xp.fft.rfft(x.rechunk({1: -1}), axis=1),
    "written": lambda xp, x, y: written(x),
}


@pytest.mark.parametrize("name", ON_ARRAYS)
def test_chunks_follow_as_in_dask(name):
    rng, values = np.random.default_rng(0), np.zeros((60, 6, 8))
    for _ in range(8):
        requests = [[rng.choice(own).item() for own in ([1, 10, 20, 25, 60], [1, 2, 3, 6], [2, 4, 8])] for _ in "xy"]
        ours, theirs = (ON_ARRAYS[name](xp, *(xp.asarray(values).rechunk(own) for own in requests)) for xp in (sh, da))
        assert ours.chunks == tuple(tuple(filter(None, own)) for own in theirs.chunks), requests


@pytest.mark.filterwarnings("ignore")
def test_every_function_gives_chunks_that_fill_its_result():
    def chunked(x):
        return sh.asarray(x).rechunk(2) if x.ndim else sh.asarray(x)

    for name, row in all_cases().items():
        with contextlib.suppress(RuntimeError), sh.dry_run():  # some need values
            results = row.function(sh, *map(chunked, row.inputs))
            for x in results if isinstance(results, tuple | list) else [results]:
                if isinstance(x, sh.Array):
                    assert tuple(map(sum, x.chunks)) == x.shape, name
                    assert not x.size or all(min(own) > 0 for own in x.chunks), name


def test_any_number_of_chunks_can_be_reshaped():
    x = sh.zeros((10**5, 2000, 2000), "f4").rechunk((1, 10, 100))
    assert x.reshape(-1)[:2500].chunks == ((1000, 1000, 500),)


def test_characters_are_joined_across_chunks():
    data = xr.Dataset({"s": (("a", "n"), np.full((3, 4), b"a"))}).chunk(2, **SHARDED)
    assert xr.decode_cf(data).s.values.tolist() == [b"aaaa"] * 3


ON_VARIABLES = {
    "shift": lambda x: x.shift(time=3),
    "roll": lambda x: x.roll(lon=3),
    "stack": lambda x: x.stack(place=DIMS[1:]),
    "concat": lambda x: xr.concat([x, x], "member"),
    "full_like": lambda x: xr.zeros_like(x, dtype="i1"),
    "weighted": lambda x: x.weighted(x.lat).mean("lat"),
    "quantile": lambda x: x.chunk(time=-1).quantile([0.1, 0.9], "time"),
    "differentiate": lambda x: x.differentiate("lat"),
    "idxmax": lambda x: x.idxmax("time"),
    "coarsen": lambda x: x.coarsen(time=5).mean(),
    "unify": lambda x: xr.unify_chunks(x, x.chunk(time=40))[0],
    "resampler": lambda x: x.chunk(time=xr.groupers.TimeResampler("MS")),
    "persist": lambda x: (x + 1).persist()[5:].chunk(lon=2).persist(),
}


@pytest.mark.parametrize("name", ON_VARIABLES)
def test_chunks_follow_through_xarray_as_in_dask(name):
    ours, theirs = (field().chunk(time=30, lat=3, chunked_array_type=kind) for kind in ("sharded", "dask"))
    assert ON_VARIABLES[name](ours).chunks == ON_VARIABLES[name](theirs).chunks


@pytest.mark.parametrize("center", [False, True])
def test_a_rolling_window_keeps_the_chunks(center, lazy):
    windows = lazy.rolling(time=7, center=center)
    assert windows.mean().chunks == windows.construct("window").chunks[:3] == lazy.chunks


def test_a_table_that_is_spread_out_by_an_index_does_not_cut_the_other_operand(lazy):
    table = lazy[:7].chunk(time=1).data
    assert (lazy.data - table[np.arange(100) % 7]).chunks == lazy.chunks


def test_chunks_survive_writes_and_long_chains_and_change_no_plan():
    x = sh.zeros((40, 6)).rechunk((7, 2))
    before, view = x.chunks, x[7:]
    x[...] = sh.ones((40, 6))
    for _ in range(300):
        x += sh.ones((40, 6)).rechunk(5)
    assert (x.chunks, view.chunks[0], float(view.max())) == (before, before[0][1:], 301)
    y = sh.arange(9000.0)
    assert str(sh.explain((y.rechunk(3) + 1).sum())) == str(sh.explain((y + 1).sum()))


def test_declaring_chunks_of_a_computed_array_copies_nothing():
    x = sh.arange(9000.0).block_until_ready()
    held = sh.stats().bytes_held
    y = x.rechunk(10).block_until_ready()
    assert sh.stats().bytes_held == held
    x[0] = 5
    x.delete()
    np.testing.assert_array_equal(y, np.arange(9000.0))


def test_transforms_see_through_declared_chunks():
    x = sh.arange(12.0).reshape(3, 4).rechunk(2)
    np.testing.assert_array_equal(sh.grad(lambda w: (w.rechunk(1)[1:] ** 2).sum())(x)[1:], 2 * x[1:])
    np.testing.assert_array_equal(sh.vmap(lambda row: sh.sort(row.rechunk(3)[::-1]))(x), x)


def centred(x):
    return xr.apply_ufunc(lambda a: a - a.mean(0), x, dask="parallelized", output_dtypes=[float])


def test_a_function_sees_whole_an_axis_that_is_one_chunk(lazy):
    xr.testing.assert_allclose(centred(lazy.chunk(time=-1) + 0).compute(), centred(field()))
    xr.testing.assert_allclose(centred(field().chunk(lon=2, **SHARDED)).compute(), centred(field()))
    days = [x.resample(time="2D").mean() for x in (lazy, field())]
    xr.testing.assert_allclose(centred(days[0]).compute(), centred(days[1]))


def test_our_own_mapping_functions_see_whole_an_axis_that_was_asked_for_so(lazy):
    x, expected = lazy.chunk(time=-1).data, centred(field())
    np.testing.assert_allclose(sh.map_blocks(lambda a: a - a.mean(0), x), expected)
    np.testing.assert_allclose(sh.map_overlap(lambda a: a - a.mean(0), x, depth={1: 1}), expected)
    np.testing.assert_allclose(sh.apply_gufunc(lambda a: a - a.mean(0), "(k)->(k)", x), expected)
    np.testing.assert_allclose(sh.map_blocks(sh.cumsum, x, axis=0), field().cumsum("time"))


def test_a_dtype_is_inferred_however_long_the_axes_that_were_asked_for_whole():
    x = sh.ones((1 << 13, 1 << 13), "i1").rechunk(-1)
    assert sh.map_blocks(lambda a: a > 0, x).dtype == sh.apply_gufunc(lambda a: a > 0, "()->()", x).dtype == bool
    assert sh.map_overlap(lambda a: a > 0, x, depth=0).dtype == bool


def test_only_an_axis_that_was_asked_for_whole_can_be_too_long():
    use(2, memory_limit="16MiB")
    x = xr.DataArray(sh.ones((1 << 11, 1 << 11)), dims=("a", "b"))
    default = xr.zeros_like(x, **SHARDED)
    assert centred(default.chunk(a=-1)).sum().compute() == 0
    with pytest.raises(MemoryError, match="asked for as one"):
        centred(x.chunk(-1)).sum().compute()
    assert xr.apply_ufunc(np.sqrt, x.chunk(-1), dask="parallelized").mean().compute() == 1


@pytest.mark.parametrize("vectorize", [False, True])
def test_a_core_dimension_may_be_cut_and_other_arguments_pass_through(vectorize, lazy):
    def total(a, nothing, how, table, power, labels):
        assert (nothing, type(how), type(power), labels.dtype) == (None, str, int, object)
        return getattr(a**power, how)(-1) * table["factor"]

    def apply(x):
        labels = xr.DataArray(np.full(100, None), dims="time")
        options = {"input_core_dims": [["time"], [], [], [], [], ["time"]], "dask": "parallelized"}
        table = type("Table", (), {"__getitem__": lambda *_: 2})()
        return xr.apply_ufunc(total, x, None, "sum", table, 2, labels, vectorize=vectorize, **options)

    xr.testing.assert_allclose(
        apply(lazy).compute(), apply(field()) if not vectorize else 2 * (field() ** 2).sum("time")
    )


def test_variables_may_differ_in_their_chunks(lazy):
    data = xr.Dataset({"a": lazy, "b": lazy.chunk(time=50), "c": lazy.copy(data=sh.zeros(lazy.shape))})
    assert data.chunks["time"] == (30, 20, 10, 30, 10)


@pytest.mark.parametrize(
    ("change", "chunks"),
    [
        (lambda x: x, (30, 6, 8)),
        (lambda x: x.chunk(time=-1, lat=4, lon=2), (100, 4, 2)),
        (lambda x: x[25:].T, (8, 6, 30)),
        (lambda x: x.chunk(time=(10, 50, 40)), (50, 6, 8)),
    ],
)
def test_to_zarr_stores_the_longest_chunk(change, chunks, lazy, tmp_path):
    change(lazy).to_zarr(tmp_path)
    assert stored(tmp_path) == chunks
    xr.testing.assert_equal(xr.load_dataarray(tmp_path, engine="zarr"), change(lazy).compute())


@pytest.mark.parametrize(
    ("request_", "encoding", "length"), [(60, None, 30), (7, None, 7), (7, {"t": {"chunks": (30, 6, 8)}}, 30)]
)
def test_an_inherited_encoding_gives_way_only_to_chunks_that_cut_across_it(request_, encoding, length, store, tmp_path):
    xr.open_zarr(store, **SHARDED).chunk(time=request_).to_zarr(tmp_path, encoding=encoding)
    assert stored(tmp_path) == (length, 6, 8)


def test_a_template_takes_regions_and_appended_parts(lazy, tmp_path):
    xr.zeros_like(lazy[:80].chunk(time=20)).to_zarr(tmp_path, compute=False)
    assert stored(tmp_path) == (20, 6, 8)
    for start in (40, 0):
        lazy[start : start + 40].drop_vars(DIMS[1:]).to_zarr(tmp_path, region={"time": slice(start, start + 40)})
    lazy[80:].chunk(time=7).to_zarr(tmp_path, append_dim="time")
    xr.testing.assert_equal(xr.load_dataarray(tmp_path, engine="zarr"), field())
    with pytest.raises(ValueError, match="overlap"):  # another process may be writing the rest of that chunk
        lazy[5:15].drop_vars(DIMS[1:]).to_zarr(tmp_path, region={"time": slice(5, 15)})


def test_chunks_too_large_to_write_are_divided(tmp_path):
    x = xr.DataArray(sh.ones((1200, 1200)), dims=("a", "b"), name="t")
    x.chunk(a=-1).to_zarr(tmp_path / "one")
    assert stored(tmp_path / "one") == (1200, 100)
    with pytest.warns(UserWarning, match="too large to write"):
        x.chunk(-1).to_zarr(tmp_path / "both")
    assert stored(tmp_path / "both") == (400, 1200)
    with pytest.warns(UserWarning, match="too large to write"):
        x.chunk(-1).to_zarr(tmp_path / "blosc", encoding={"t": {"compressors": zarr.codecs.BloscCodec()}})
    assert stored(tmp_path / "blosc") == (200, 1200)
