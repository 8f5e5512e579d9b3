"""bfloat16 and the float8 types: promotion, wide accumulation, derivatives and traffic."""

import pickle
import warnings

import numpy as np
import pytest

import sharded as sh
from sharded import P, bfloat16
from tests.harness import ON_DRIVER, SETTINGS, all_cases, counted, integers, normal, use

FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]
NEEDS_LAPACK = {"linalg.lu", "linalg.lu_oblong", "linalg.solve_triangular"}


def wide(x):
    return np.asarray(x).astype("f4")


def flat(results):
    return [x for each in results for x in flat(each)] if isinstance(results, tuple | list) else [results]


def check_case_in_bfloat16(name, row, put):
    """The dtypes are those that NumPy gives for float16, and the values those for float32."""
    inputs = [x.astype(bfloat16) if x.dtype.kind == "f" else x for x in row.inputs]
    try:
        halves, singles = (
            flat(row.function(np, *(x.astype(dtype) if x.dtype == bfloat16 else x.copy() for x in inputs)))
            for dtype in ("f2", "f4")
        )
    except (TypeError, ValueError):  # NumPy has no such function of float16
        return
    for result, half, single in zip(flat(row.function(sh, *map(put, inputs))), halves, map(np.asarray, singles)):
        value, dtype = np.asarray(result), np.asarray(half).dtype
        assert result.dtype == value.dtype == (bfloat16 if dtype == "f2" else dtype), name
        if single.dtype.kind in "fc":
            scale = np.abs(single[np.isfinite(single)]).max(initial=0)
            np.testing.assert_allclose(value.astype(single.dtype), single, 0.03, 0.03 * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(value, single, err_msg=name)


@pytest.mark.parametrize(("setting", "stride"), [(ON_DRIVER, 1), (SETTINGS["unused_axis"], 3)], ids=["driver", "split"])
def test_the_case_table(setting, stride):
    put = setting.start()
    cases = [(name, row) for name, row in all_cases().items() if any(x.dtype.kind == "f" for x in row.inputs)]
    with warnings.catch_warnings(action="ignore"):
        for name, row in cases[::stride]:
            if name not in NEEDS_LAPACK:
                check_case_in_bfloat16(name, row, put)


@pytest.fixture(params=["driver", "devices"])
def put(request):
    if request.param == "driver":
        return ON_DRIVER.start()
    use(4, block_bytes=512)
    return lambda x: sh.device_put(x, sh.NamedSharding(sh.make_mesh((4,), ("i",)), P("i")))


@pytest.mark.parametrize("dtype", ["bfloat16", *FLOAT8])
def test_pythons_numbers_are_weak(put, dtype):
    x = put(np.linspace(0.5, 2, 8).astype(dtype))
    results = [
        *(x * 0.5, 1 - x, 0.9**x, x**3, x / 3, sh.where(x > 1, x, -100.0), x.clip(0.6, 1.5), sh.maximum(x, 0)),
        *(sh.degrees(x), sh.special.erf(x), sh.special.logsumexp(x), sh.nn.softmax(x), sh.pad(x, 1), x.round(1)),
        *(sh.quantile(x, 0.3), sh.nan_to_num(x), x.at[0].add(0.5), x @ x, x.mean(), x.std(), sh.linalg.norm(x)),
        sh.fori_loop(0, 3, lambda i, y: y * 0.5 + i, x),
    ]
    assert [np.asarray(each).dtype for each in results] == [each.dtype for each in results] == [dtype] * len(results)
    assert (x * np.float32(2)).dtype == (x + x.astype("f2")).dtype == "f4"


LONG = 2048
TOTALS = {
    "sum": lambda xp, x: x.sum(),
    "sum_down_rows": lambda xp, x: x.reshape(-1, 2).sum(0),
    "mean": lambda xp, x: x.mean(),
    "var": lambda xp, x: (x + 0).var(),
    "nansum": lambda xp, x: xp.nansum(x),
    "cumsum": lambda xp, x: xp.cumsum(x),
    "logaddexp": lambda xp, x: xp.logaddexp.reduce(x),
    "dot": lambda xp, x: x @ x,
    "matmul": lambda xp, x: x.reshape(-1, 2).T @ x.reshape(-1, 2),
    "einsum": lambda xp, x: xp.einsum("ij,ij->j", x.reshape(-1, 2), x.reshape(-1, 2)),
    "norm": lambda xp, x: xp.linalg.norm(x),
    "convolve": lambda xp, x: xp.convolve(x, x[:-4], "valid"),
    "windows": lambda xp, x: xp.lib.stride_tricks.sliding_window_view(x, LONG - 8).sum(-1),
    "reduceat": lambda xp, x: xp.add.reduceat(x, [0, 1000]),
    "median": lambda xp, x: xp.median(x),
}


@pytest.mark.parametrize("name", TOTALS)
def test_totals_are_accumulated_widely(put, name):
    value = (1 + np.random.default_rng(0).random(LONG)).astype(bfloat16)
    result = TOTALS[name](sh, put(value))
    assert result.dtype == bfloat16
    np.testing.assert_allclose(wide(result), TOTALS[name](np, wide(value)), rtol=2**-7)


@pytest.mark.parametrize("rows", [2, 5000], ids=["by_tables", "routed"])
def test_scattered_terms_are_accumulated_widely(put, rows):
    table, index = put(np.ones((rows, 2), bfloat16)), put(np.arange(LONG) % 2)
    added = table.at[index].add(1)
    gradient = sh.grad(lambda table: table[index].astype("f4").sum())(table)
    segments = sh.segment_sum(put(np.ones(LONG, bfloat16)), index, rows)
    for result in added, gradient, segments:
        assert result.dtype == bfloat16
        assert (wide(result[:2]) == LONG // 2).all()


def test_softmax_sums_to_one(put):
    assert wide(sh.nn.softmax(put(np.zeros(4096, bfloat16)))).sum() == 1


def test_a_product_can_keep_its_float32_total(put):
    a = normal(8, 64).astype(bfloat16)
    x = put(a)
    for product in sh.matmul(x, x.T, dtype="f4"), sh.einsum("ik,jk", x, x, preferred_element_type="f4"):
        np.testing.assert_allclose(np.asarray(product), wide(a) @ wide(a).T, atol=1e-4)
    assert sh.matmul(x.astype("f4"), x.T, preferred_element_type=bfloat16).dtype == bfloat16


@pytest.mark.parametrize("dtype", ["bfloat16", *FLOAT8])
def test_nan_is_ordered_last_and_can_be_skipped(put, dtype):
    value = np.tile(np.array([2, np.nan, -0.0, -3, 0, 0.5, -np.nan, -1], "f4"), 9)
    x = put(value.astype(dtype))
    np.testing.assert_array_equal(np.asarray(sh.argsort(x)), np.argsort(value, stable=True))
    for name in "sort unique max nanmax nanmin argmax nanargmax nanargmin median nanmedian isfinite".split():  # noqa: SIM905
        np.testing.assert_array_equal(wide(getattr(sh, name)(x)), getattr(np, name)(value), err_msg=name)
    np.testing.assert_array_equal(np.asarray(sh.searchsorted(sh.sort(x), x)), np.searchsorted(np.sort(value), value))
    assert x.max(where=x < 0, initial=-8) == -1
    assert sh.allclose(x, x, equal_nan=True)


def _loss(w, x):
    step = lambda h, _: (sh.tanh(h @ w), None)  # noqa: E731
    h, _ = sh.scan(step, x, length=2)
    return (sh.vmap(lambda row: row.var())(h) + sh.cumsum(h, 1).max(1)).astype("f4").sum()


def test_derivatives_follow_those_of_float32(put):
    w, x = (put((normal(n, 4) / 2).astype(bfloat16)) for n in (4, 8))
    expected = np.asarray(sh.grad(_loss)(w.astype("f4"), x.astype("f4")))
    backward = sh.grad(_loss)(w, x)
    master = sh.grad(lambda w: _loss(w.astype(bfloat16), x))(w.astype("f4"))
    assert (backward.dtype, master.dtype) == (bfloat16, "f4")
    for gradient in backward, master, sh.jacfwd(_loss)(w, x):
        np.testing.assert_allclose(wide(gradient), expected, atol=0.04 * abs(expected).max())


def test_the_gradient_of_a_variance_has_an_exact_mean(put):
    value = (100 + integers(64, high=4) / 2).astype(bfloat16)
    expected = 2 * (wide(value) - wide(value).mean()) / 64
    np.testing.assert_allclose(wide(sh.grad(sh.var)(put(value))), expected, rtol=2**-7)


def test_gradients_are_summed_over_a_shard_map():
    use(4)
    mesh = sh.make_mesh((4,), ("i",))
    total = sh.shard_map(lambda w, x: sh.psum((w * x).sum(), "i"), mesh=mesh, in_specs=(P(), P("i")), out_specs=P())
    gradient = sh.grad(total)(sh.ones((), bfloat16), sh.ones(LONG, bfloat16))
    assert (gradient.dtype, float(gradient)) == (bfloat16, LONG)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_casts_multiplies_and_differentiates(put, dtype):
    value = (integers(8, 8, high=4) - 1).astype("f4")
    x = put(value).astype(dtype)
    np.testing.assert_array_equal(wide(x * x), value * value)
    np.testing.assert_array_equal(wide(x @ x), wide((value @ value).astype(dtype)))
    np.testing.assert_array_equal(sh.matmul(x, x, preferred_element_type="f4"), value @ value)
    gradient = sh.grad(lambda w: (w.astype(dtype) * x).astype("f4").sum())(put(value))
    np.testing.assert_array_equal(gradient, value)
    assert sh.grad(lambda w: (w @ x).astype("f4").sum())(x).dtype == dtype


@pytest.mark.parametrize("dtype", ["bfloat16", *FLOAT8])
def test_functions_on_dtypes(put, dtype):
    x = put(np.ones(4, dtype))
    assert sh.isdtype(x.dtype, "real floating") and sh.isdtype(x.dtype, ("bool", x.dtype.type))
    assert not sh.isdtype(x.dtype, ("integral", np.float32)) and not sh.isdtype(np.float32, x.dtype)
    assert sh.issubdtype(dtype, sh.floating) and sh.issubdtype(x, sh.number) and not sh.issubdtype(x, sh.float32)
    assert sh.finfo(x).dtype == sh.result_type(x, 1.0) == sh.dtype(sh.common_type(x)) == dtype
    assert sh.finfo(x.astype("f4")) is np.finfo("f4")
    assert repr(x).startswith("Array([1, 1, 1, 1], dtype=") and f"{x.sum():.1f}" == "4.0"
    assert pickle.loads(pickle.dumps(x)).dtype == dtype


def test_random_draws(put):
    uniform = sh.random.default_rng(0).random(4096, bfloat16)
    assert uniform.dtype == bfloat16
    np.testing.assert_array_equal(np.unique(wide(uniform)), np.arange(256) / 256)
    narrow, full = (sh.random.default_rng(0).standard_normal(64, dtype) for dtype in ("bfloat16", "f8"))
    np.testing.assert_array_equal(narrow, full.astype(bfloat16))


MOVES = {
    "all_gather": lambda a, b: sh.matmul(a.T, b, out_sharding=P("i")),
    "reduce_scatter": lambda a, b: sh.matmul(a, b, out_sharding=P("i")),
    "all_reduce": lambda a, b: sh.matmul(a, b, out_sharding=P()),
    "two_products": lambda a, b: a @ b + (2 * a) @ b,
    "sum": lambda a, b: b.sum(0),
    "max": lambda a, b: b.max(0),
    "scatter": lambda a, b: sh.zeros((2, 64), b.dtype, device=P()).at[sh.arange(64, device=P("i")) % 2].add(b),
    "all_to_all": lambda a, b: a + b,
}


@pytest.mark.parametrize("name", MOVES)
def test_half_as_much_moves_as_for_float32(name):
    use(4)
    moved = []
    with sh.set_mesh(sh.make_mesh((4,), ("i",))):
        for dtype in "f4", bfloat16:
            a, b = sh.compute(*(sh.ones((64, 64), dtype, device=spec) for spec in (P(None, "i"), P("i"))))
            moved.append(counted(MOVES[name](a, b).block_until_ready).bytes_moved)
    assert moved[0] == 2 * moved[1] > 0


def test_master_weights_are_cast_before_they_are_gathered():
    use(4)
    with sh.set_mesh(sh.make_mesh((4,), ("i",))):
        x, w = sh.compute(sh.ones((512, 64), bfloat16, device=P("i")), sh.ones((64, 64), "f4", device=P("i")))
        assert counted((x @ w.astype(bfloat16)).block_until_ready).bytes_moved == 3 * w.size * 2


def test_large_products_in_either_order():
    use(1)
    value = normal(512, 256).astype(bfloat16)
    x = sh.asarray(value)
    np.testing.assert_allclose(wide(x.T @ x[::-1]), wide(value).T @ wide(value)[::-1], rtol=2**-8, atol=1e-3)
