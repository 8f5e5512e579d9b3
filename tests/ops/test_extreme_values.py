"""Answers do not depend on the cut, even for zeros, infinities, NaNs, and numbers at the ends of their range."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sharded as sh
from tests.harness import SETTINGS, use

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SHAPES = [((41,), 0), ((13, 5), 0), ((4, 19), 1)]
FLOATS = ["f2", "f4", "f8", "c16"]


@pytest.fixture(params=SETTINGS)
def put(request):
    return SETTINGS[request.param].start()


def same(got, want):
    assert_array_equal(np.asarray(got), want, strict=True)


def sprinkled(rng, x, values):
    """With up to two of the values, anywhere."""
    x.flat[rng.integers(x.size, size=2)[: rng.integers(3)]] = rng.choice(values)
    return x


def wild_factors(rng, shape, axis, dtype):
    """Powers of two whose running product jumps all over the range, so that products of parts lie far outside it."""
    reach = np.finfo(dtype).maxexp // 2 - 1
    exponents = np.diff(rng.choice([-reach, 0, reach], shape), axis=axis, prepend=0)
    units = [1, -1, 1j, -1j] if np.dtype(dtype).kind == "c" else [1, -1]
    x = (2.0**exponents * rng.choice(units, shape)).astype(dtype)
    x[(exponents == 0) & (rng.random(shape) < 0.03)] = np.nan
    return sprinkled(rng, x, [0] if x.dtype.kind == "c" else [0, np.inf])


def any_floats(rng, shape, dtype, pool):
    limits = np.finfo(dtype)
    huge = 2.0 ** (limits.maxexp - 1)
    values = [[huge, -huge, 0], [limits.smallest_subnormal, -0.0, 0], [1, 2, -4]][pool]
    return sprinkled(rng, rng.choice(values, shape).astype(dtype), [np.inf, -np.inf, np.nan, 0])


@pytest.mark.parametrize("dtype", FLOATS)
def test_products_are_numpys_running_product(put, dtype):
    rng = np.random.default_rng(0)
    for shape, axis in SHAPES:
        x = wild_factors(rng, shape, axis, dtype)
        for name in "prod", "cumprod", "nanprod", "nancumprod":
            same(getattr(sh, name)(put(x), axis), getattr(np, name)(x, axis))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_scans_and_selections_are_numpys(put, dtype):
    rng = np.random.default_rng(1)
    names = ["cumsum", "nancumsum", "cumprod", "max", "nanmin", "argmax"]
    for pool, (shape, axis) in enumerate(SHAPES):
        x = any_floats(rng, shape, dtype, (pool + np.dtype(dtype).itemsize) % 3)
        for name in names:
            same(getattr(sh, name)(put(x), axis), getattr(np, name)(x, axis))
        same(np.maximum.accumulate(put(x), axis), np.maximum.accumulate(x, axis))


def test_sums_keep_infinities_and_nans(put):
    rng = np.random.default_rng(2)
    for shape, axis in SHAPES:
        x = sprinkled(rng, rng.integers(9, size=shape).astype(float), [np.inf, -np.inf, np.nan])
        for name in "sum", "nansum", "mean", "var", "ptp":
            assert_allclose(np.asarray(getattr(sh, name)(put(x), axis)), getattr(np, name)(x, axis), 1e-6, err_msg=name)


@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_a_running_sum_of_huge_terms_that_cancel(put, dtype):
    x = np.tile([1e308, -1e308], 150).astype(dtype)
    same(sh.cumsum(put(x)), np.cumsum(x))


def test_products_with_a_start_a_mask_or_groups(put):
    x = np.r_[1e-300, 1e-7, np.full(30, 1e20), 0, np.full(30, 1e300)]
    assert_allclose(float(sh.prod(put(x[2:32]), initial=1e-300)), 1e300)
    assert float(sh.prod(put(x[33:]), initial=0)) == float(sh.prod(put(x))) == 0
    assert_allclose(float(sh.prod(put(x), where=np.arange(63) < 32)), 1e293)
    assert_allclose(np.asarray(np.multiply.reduceat(put(x), [0, 32])), [1e293, 0])
    ids = (np.arange(63) >= 32).astype(int)
    assert_allclose(np.asarray(sh.segment_prod(put(x), put(ids))), [1e293, 0])
    assert_allclose(np.asarray(sh.ones(2).at[put(ids)].multiply(put(x))), [1e293, 0])


@pytest.mark.parametrize("compile_above", [0, 1 << 40])
def test_long_products(compile_above):
    use(3, compile_above=compile_above)
    assert float(sh.prod(sh.arange(100_000.0))) == 0
    same(sh.prod(sh.asarray(np.tile([[2.0], [0.5]], (20_000, 3))), axis=0), np.ones(3))
    assert float(sh.prod(sh.asarray(np.repeat([2.0**-1070, 2.0**535, 2.0**535], 3000)))) == 1
    growth = np.random.default_rng(0).uniform(0.999, 1.001, 100_000)
    assert_allclose(np.asarray(sh.cumprod(sh.asarray(growth))), np.cumprod(growth), 1e-11)


def test_the_gradient_of_a_product_with_a_zero(put):
    same(sh.grad(sh.prod)(put(np.arange(200.0)))[1:], np.zeros(199))


@pytest.mark.parametrize("options", [{"compile_above": 0}, {"compile_above": 1 << 40, "block_bytes": 2048}], ids=str)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_running_sum_of_one_sign_is_monotonic(options, dtype):
    use(8, **options)
    rng = np.random.default_rng(0)
    for (shape, axis), sign in itertools.product([((30_000,), 0), ((900, 40), 0), ((3, 9000), 1)], [1, -1]):
        x = (sign * rng.random(shape) * (rng.random(shape) < 0.1)).astype(dtype)
        split = sh.NamedSharding(sh.make_mesh((8,), ("a",)), sh.P(*[None] * axis, "a"))
        running = np.asarray(sh.cumsum(sh.device_put(x, split), axis))
        assert (sign * np.diff(running, axis=axis)).min() == 0
        assert_allclose(running, np.cumsum(x, axis, "f8"), 64 * np.finfo(dtype).eps)


@pytest.mark.parametrize("options", [{"compile_above": 0}, {"compile_above": 1 << 40, "block_bytes": 256}], ids=str)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_other_running_results_are_monotonic_where_numpys_are(options, dtype):
    use(8, **options)
    rng = np.random.default_rng(0)
    steps = (rng.random((200, 20)) * (rng.random((200, 20)) < 0.4) / 4).astype(dtype)
    for ufunc, x in [
        (np.multiply, 1 + steps), (np.multiply, 1 - steps), (np.hypot, steps),
        (np.logaddexp, np.log(steps)), (np.logaddexp2, np.log(steps)),
    ]:  # fmt: skip
        got, want = np.asarray(ufunc.accumulate(sh.asarray(x))), ufunc.accumulate(x)
        assert_allclose(got, want, 1e-4, 1e-5 * (ufunc is not np.multiply))
        assert not (np.diff(got, axis=0) * np.sign(want[-1] - want[0]) < 0).any(), ufunc
    negated = np.where(np.arange(200)[:, None] == 0, -1, 1).astype(dtype)
    for x in steps - 1, -1 - steps, np.where(steps > 0.2, -1, 1 - steps), negated * (1 - steps), negated * (1 + steps):
        assert_allclose(np.asarray(sh.cumprod(sh.asarray(x), 0)), np.cumprod(x, 0), 1e-4)


@pytest.mark.parametrize("kinds", [("U2", "i8"), ("i8", "U2"), ("U2", "S2")], ids=str)
@pytest.mark.parametrize("length", [3, 30])
def test_text_among_other_kinds(put, kinds, length):
    a, b = (np.arange(21) * 2).astype(kinds[0]), np.arange(length).astype(kinds[1])
    for invert in False, True:
        same(sh.isin(put(a), put(b), invert=invert), np.isin(a, b, invert=invert))


@pytest.mark.parametrize("layout", ["uneven", "empty_shards"])
@pytest.mark.parametrize("kinds", [("i8", "u8"), ("u8", "i8"), ("i1", "u8")], ids=str)
def test_sets_of_mixed_signedness(layout, kinds):
    put = SETTINGS[layout].start()
    rng = np.random.default_rng(3)
    for sizes in (12, 14), (12, 2), (2, 12):
        ends = [rng.choice(np.array([0, 2**62, 2**63, 2**64 - 4], "u8"), size) for size in sizes]
        a, b = ((end + rng.integers(4, size=end.size, dtype="u8")).astype(kind) for end, kind in zip(ends, kinds))
        found = np.array([value in b.tolist() for value in a.tolist()])  # NumPy itself rounds at some sizes
        same(sh.isin(put(a), put(b)), found)
        same(sh.isin(put(a), put(b), invert=True), ~found)
        same(sh.setdiff1d(put(a), put(b)), np.unique(a[~found]))
        for name in "intersect1d", "setxor1d", "union1d":
            same(getattr(sh, name)(put(a), put(b)), getattr(np, name)(a, b))
        for name in "less", "equal":
            same(getattr(sh, name)(put(a[:, None]), put(b)), getattr(np, name)(a[:, None], b))
        same(sh.searchsorted(put(np.sort(b)), put(a)), np.searchsorted(np.sort(b), a))
        for bins in np.sort(b), np.sort(b)[::-1]:
            same(sh.digitize(put(a), put(bins)), np.digitize(a, bins))


def test_sets_of_floats(put):
    rng = np.random.default_rng(4)
    pool = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e308, 5e-324, 1.0, 0.1]
    for sizes in (12, 7), (3, 12):
        a, b = rng.choice(pool, sizes[0]), rng.choice(pool, sizes[1]).astype("f4")
        for name in "isin", "intersect1d", "setdiff1d", "setxor1d", "union1d":
            same(getattr(sh, name)(put(a), put(b)), getattr(np, name)(a, b))
