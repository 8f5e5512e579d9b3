"""`sh.init(reproducible=True)`: one result for every layout and every route that a sum can take."""

import functools
import math

import numpy as np
import pytest
import xarray as xr

import sharded as sh
from sharded.kernels import reproducible as sums
from tests.harness import use

RNG = np.random.default_rng(0)
VALUE = RNG.standard_normal((61, 40)) * 10.0 ** RNG.integers(-3, 3, (61, 40))
KEEP = RNG.random(VALUE.shape) < 0.7
KEEP[:, 3] = False
AXES = (None, 0, 1)


def bits(arrays):
    return [x.tobytes() for x in sh.device_get(arrays)]


def statistics(xp, x):
    gaps = xp.where(KEEP, x, np.nan)
    plain = [getattr(xp, name)(x, axis) for name in ("sum", "mean", "var", "std") for axis in AXES]
    return plain + [
        getattr(xp, name)(gaps, axis) for name in ("nansum", "nanmean", "nanvar", "nanstd") for axis in AXES
    ]


def options(xp, x):
    cube = x.reshape(61, 8, 5)
    return [
        x.sum(0, where=KEEP, initial=0.1, keepdims=True),
        x.mean(where=KEEP),
        x.var(1, where=KEEP, ddof=1),
        xp.var(x, 0, mean=x.mean(0, keepdims=True)),
        (x * 1e12).astype(int).var(0),
        cube.sum((0, 2)),
        cube.T.std((1, 2)),
        x.sum(0) + (x * 3).sum(0),
        x.sum(0)[5:9],
        x[x > 0].sum(),
        x[x[:, 0] > 0].var(0),
        xp.lib.stride_tricks.sliding_window_view(x, 17, axis=0).mean(-1),
    ]


def dtypes(xp, x):
    arrays = [*((x / 9).astype(name) for name in ("float16", "bfloat16", "float32")), x + 1j * x[::-1]]
    gaps = [xp.where(KEEP, own, np.nan) for own in arrays]
    return [y for own, gap in zip(arrays, gaps) for y in (own.sum(), own.mean(0), own.var(1), xp.nanmean(gap, 0))]


def transforms(xp, x):
    replayed = sh.jit(lambda x: x.std(0), replay=True)
    return [
        sh.grad(lambda b: (x * b).var())(x[0]),
        sh.grad(lambda x: sh.nanvar(sh.where(KEEP, x, np.nan)))(x),
        sh.vmap(sh.var)(x),
        sh.fori_loop(0, 3, lambda i, b: (x * b).mean(0), x[0]),
        sh.scan(lambda carry, row: (carry + row.sum(), row.var()), sh.zeros(()), x)[1],
        replayed(x),
        replayed(x * 3),
    ]


def labelled(xp, x):
    a = xr.DataArray(xp.where(KEEP, x, np.nan), dims=("t", "x"))
    results = [a.sum("t"), a.mean(), a.std("x"), a.rolling(t=9, min_periods=1).mean(), a.coarsen(x=8).var()]
    return [each.data for each in results]


@functools.cache
def on_driver(program):
    use(1, split_above=1 << 20, reproducible=True)
    return bits(program(sh, sh.asarray(VALUE)))


@pytest.mark.parametrize("block_bytes", [1000, 4096, 1 << 20])
@pytest.mark.parametrize("devices", [1, 2, 3, 7])
def test_devices_and_blocks_change_no_bit(devices, block_bytes):
    expected = on_driver(statistics)
    use(devices, block_bytes=block_bytes, reproducible=True)
    assert bits(statistics(sh, sh.asarray(VALUE))) == expected


@pytest.mark.parametrize("program", [options, dtypes, transforms, labelled])
@pytest.mark.parametrize("layout", ["rows", "tiles"])
def test_every_route_gives_the_same_bits(program, layout):
    expected = on_driver(program)
    if layout == "rows":
        use(3, reproducible=True)
        x = sh.asarray(VALUE)
    else:
        use(4, block_bytes=2048, memory_limit="256KiB", reproducible=True)
        x = sh.device_put(VALUE, sh.NamedSharding(sh.make_mesh((2, 2), ("a", "b")), sh.P("b", "a")))
    assert bits(program(sh, x)) == expected


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("program", [statistics, options, labelled])
def test_the_values_are_numpys(program):
    use(1, split_above=1 << 20, reproducible=True)
    for found, expected in zip(program(sh, sh.asarray(VALUE)), program(np, VALUE), strict=True):
        np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-10, atol=1e-12, strict=True)


def test_long_fibers_in_compiled_loops_beside_other_reductions(monkeypatch):
    value = np.random.default_rng(1).standard_normal((40_000, 9))
    value[7777], value[33_333] = 1e11, -1e11
    expected = [math.fsum(value.ravel()), list(map(math.fsum, value.T)), list(map(math.fsum, value[:99]))]
    for patience, above in (math.inf, 1 << 60), (0, 0):
        monkeypatch.setattr(sums, "_patience", patience)
        use(3, block_bytes="256KiB", compile_above=above, reproducible=True)
        x = sh.asarray(value)
        whole, columns, rows, *_ = sh.device_get([x.sum(), x.sum(0), x.sum(1), x.argmax(0), x.max()])
        assert [whole, columns.tolist(), rows[:99].tolist()] == expected


@pytest.mark.parametrize("spec", [sh.P(("a", "b")), sh.P("a", "b")])
def test_short_fibers_travel_in_place_of_their_larger_states(spec):
    use(4, block_bytes="64KiB", reproducible=True)
    value = np.random.default_rng(2).standard_normal((4, 20_000))
    x = sh.device_put(value, sh.NamedSharding(sh.make_mesh((2, 2), ("a", "b")), spec)).block_until_ready()
    total = x.sum(0)
    assert "merge" not in str(sh.explain(total))
    assert total.tolist() == list(map(math.fsum, value.T))


def test_added_devices_change_no_bit(stopped):
    with sh.init(2, backend="local", split_above=0, reproducible=True):
        old = sh.asarray(VALUE).block_until_ready()
        sh.add_devices(1)
        assert (sh.asarray(VALUE) + old).sum(0).tolist() == list(map(math.fsum, 2 * VALUE.T))


def test_a_variance_stays_accurate_when_the_mean_is_large():
    use(3, reproducible=True)
    assert float((sh.arange(1001.0) + 1e12).var()) == 83500


def test_nothing_that_is_remembered_crosses_between_the_modes():
    terms, replayed = np.array([1e16, 1, -1e16]), sh.jit(sh.mean, replay=True)
    for reproducible in False, True, False:
        for split_above in 0, 1 << 20:
            use(1, split_above=split_above, reproducible=reproducible)
            for function in [sh.sum, sh.mean, replayed] * 6:
                assert bool(function(sh.asarray(terms))) is reproducible


def test_the_option_is_read_from_the_environment(stopped, monkeypatch):
    monkeypatch.setenv("SHARDED_REPRODUCIBLE", "1")
    for given in None, False:
        with sh.init(1, backend="local", reproducible=given):
            assert float(sh.asarray([1e16, 1, -1e16]).sum()) == (given is None)
    monkeypatch.setenv("SHARDED_REPRODUCIBLE", "maybe")
    with pytest.raises(ValueError, match="SHARDED_REPRODUCIBLE must be true or false"):
        sh.init(1, backend="local")
