"""Libraries above xarray keep sharded arrays lazy, and give what they give for NumPy's or Dask's."""

import numpy as np
import pytest
import xarray as xr
import xgcm
import xrft
import xskillscore as xs

import sharded as sh
from tests.harness import use

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _devices():
    use(2, memory_limit="16MiB", block_bytes="2KiB")


def field(seed=0):
    values = np.random.default_rng(seed).random((40, 6, 8)) + np.linspace(0, 1, 40)[:, None, None]
    return xr.DataArray(values / 2, {"t": np.arange(40.0), "y": np.arange(6.0), "x": np.arange(8.0)}, name=f"f{seed}")


def grid():
    coords = {**field().coords, "xl": np.arange(8.0) - 0.5, "tl": np.arange(40.0) - 0.5}
    axes = {"X": {"center": "x", "left": "xl"}, "T": {"center": "t", "left": "tl"}}
    data = xr.Dataset(coords=coords).assign_coords(dx=("x", np.ones(8)), dxl=("xl", np.full(8, 2.0)))
    options = {"padding": {"X": "periodic", "T": "extend"}, "metrics": {("X",): ["dx", "dxl"]}}
    return xgcm.Grid(data, coords=axes, autoparse_metadata=False, **options)


def own_stencil(x):
    options = {"signature": "(T:center)->(T:left)", "padding_width": {"T": (1, 0)}, "dask": "allowed"}
    return grid().apply_as_grid_ufunc(
        lambda a: np.diff(np.asarray(a)), x, axis=[("T",)], map_overlap=bool(x.chunks), **options
    )


EDGES = np.linspace(0, 1, 4)
CALLS = {
    "fft": lambda a, b: xrft.fft(a, dim=["x"]),
    "true_phase": lambda a, b: xrft.ifft(xrft.fft(a, dim=["y", "x"], true_phase=True), dim=["freq_x"], true_phase=True),
    "detrend": lambda a, b: xrft.detrend(a.chunk(t=-1), "t", "linear"),
    "spectrum": lambda a, b: xrft.power_spectrum(a, dim=["y", "x"], detrend="linear", window="hann"),
    "segments": lambda a, b: xrft.power_spectrum(a, dim=["t"], chunks_to_segments=True, detrend="linear"),
    "cross_phase": lambda a, b: xrft.cross_phase(a, b, dim=["x"], real_dim="x"),
    "rmse": lambda a, b: xs.rmse(a.chunk(t=-1), b.chunk(t=-1), "t"),
    "pearson": lambda a, b: xs.pearson_r(a, b, ["y", "x"], weights=a[0] * 0 + 1),
    "spearman": lambda a, b: xs.spearman_r(a, b, "x", skipna=True),
    "crps": lambda a, b: xs.crps_ensemble(a.isel(y=0, drop=True), b, member_dim="y", dim="t"),
    "brier": lambda a, b: xs.brier_score(a > 0.5, b, dim="t"),
    "reliability": lambda a, b: xs.reliability(a > 0.5, b, "t", probability_bin_edges=EDGES),
    "contingency": lambda a, b: xs.Contingency(a, b, EDGES, EDGES, dim="t").accuracy(),
    "rank_histogram": lambda a, b: xs.rank_histogram(a.isel(y=0, drop=True), b, "t", "y", random_for_tied=False),
    "diff": lambda a, b: grid().diff(a, "X"),
    "interp_across_chunks": lambda a, b: grid().interp(a, ["T", "X"]),
    "derivative": lambda a, b: grid().derivative(a, "X"),
    "cumsum": lambda a, b: grid().cumsum(a, "T"),
    "own_stencil": lambda a, b: own_stencil(a),
}


@pytest.mark.parametrize("name", CALLS)
def test_is_lazy_and_equals_dask(name):
    before = sh.stats().bytes_to_driver
    ours, theirs = (
        CALLS[name](*(field(seed).chunk(t=10, chunked_array_type=kind) for seed in (0, 1)))
        for kind in ("sharded", "dask")
    )
    assert type(ours.data) is sh.Array
    assert sh.stats().bytes_to_driver - before < 64  # the labels of a histogram's bins
    xr.testing.assert_allclose(ours.compute(), theirs.compute(scheduler="sync"))
