import functools
import pickle

import numpy as np
import pytest

import sharded as sh
from sharded.kernels.compiled.loop import CompiledLoop
from sharded.kernels.compiled.math.vector_math import FUNCTIONS
from sharded.kernels.elementwise import VECTOR_MATH, ufunc_kernel
from sharded.kernels.program import Instruction, Program
from sharded.kernels.vector_functions import CUBE, VECTOR_MATH_ABOVE, for_array
from sharded.sharding.box import whole
from tests.harness import use

pytestmark = pytest.mark.parametrize("dtype", [np.dtype("f4"), np.dtype("f8")], ids=str)

NAMES = sorted(VECTOR_MATH | (FUNCTIONS.keys() - {CUBE.name}))
UNARY = [name for name in NAMES if getattr(np, name).nin == 1]
BINARY = [name for name in NAMES if name not in UNARY]
CANCELLING = ["logaddexp", "logaddexp2"]
COUNT = 20_480
"""A multiple of every lane width, so that most tests compile one loop."""


def evaluate(name, *operands):
    dtype = operands[0].dtype
    kernel = for_array(ufunc_kernel(getattr(np, name)), VECTOR_MATH_ABOVE + 1, dtype)
    assert kernel.vector
    out = np.empty(operands[0].shape, dtype)
    pickle.loads(pickle.dumps(kernel)).function(*operands, out=out)
    return out


def padded(x):
    return np.resize(x, -(-x.size // 64) * 64)


def widened(x):
    if np.finfo(np.longdouble).nmant <= np.finfo(x.dtype).nmant:
        pytest.skip("this platform has no wider type to compare with")
    return x.astype(np.longdouble if x.dtype == "f8" else "f8")


@functools.cache
def numbers(dtype):
    rng = np.random.default_rng(0)
    any_bits = np.frombuffer(rng.bytes(COUNT * dtype.itemsize), dtype)
    # Adding zero quiets the signalling NaNs, which the C library's `pow` and `hypot` treat apart.
    spread = [any_bits + 0] + [rng.uniform(-limit, limit, COUNT) for limit in (0.7, 1, 3, 40, 160, 1100, 1.2e6)]
    small = rng.normal(size=COUNT) * 2.0 ** rng.integers(-60, 0, COUNT)
    subnormal = rng.random(COUNT) * float(np.finfo(dtype).smallest_normal)
    quarter_turns = rng.integers(1, 700_000, COUNT) * np.longdouble(np.pi) / 2
    near_overflow = np.log(np.finfo(dtype).max) + rng.uniform(-1, 2, COUNT)
    return np.concatenate([*spread, small, 1 + small, subnormal, quarter_turns, near_overflow], dtype=dtype)


def arguments(name, dtype):
    x, rng = numbers(dtype), np.random.default_rng(1)
    if getattr(np, name).nin == 1:
        return [x]
    unrelated, alike = rng.permutation(x), x * rng.uniform(-3, 3, x.size)
    if name == "power":
        info = np.finfo(dtype)
        in_range = rng.uniform(info.minexp - info.nmant - 3, info.maxexp + 3, x.size) / np.log2(abs(x))
        alike = np.where(x < 0, np.rint(in_range), in_range)
    return [np.tile(x, 2), np.concatenate([unrelated, alike], dtype=dtype)]


def special_pairs(dtype):
    info = np.finfo(dtype)
    tiny = info.smallest_subnormal
    sizes = [0, tiny, 3 * tiny, info.smallest_normal, 0.1, 0.5, 1, 2, 2.5, 3, 2 / info.eps - 1, 2 / info.eps]
    sizes = np.array([*sizes, info.max / 1.5, info.max, np.inf, np.nan], dtype)
    return [grid.ravel() for grid in np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)]


def worst_error(result, exact):
    """In ulp. Results that are not finite must be equal."""
    rounded = exact.astype(result.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    below_largest = np.nextafter(np.finfo(result.dtype).max, 0)
    return (abs(result[finite] - exact[finite]) / np.spacing(np.minimum(abs(rounded[finite]), below_largest))).max()


def assert_same_signs(result, expected):
    assert ((np.signbit(result) == np.signbit(expected)) | np.isnan(expected)).all()


@pytest.mark.parametrize("name", [name for name in NAMES if name not in CANCELLING])
def test_within_two_ulp(name, dtype):
    operands = arguments(name, dtype)
    assert worst_error(evaluate(name, *operands), getattr(np, name)(*map(widened, operands))) < 2


@pytest.mark.parametrize("name", CANCELLING)
def test_logarithms_of_sums_are_within_a_few_ulp_of_their_larger_term(name, dtype):
    x, y = arguments(name, dtype)
    result, expected = evaluate(name, x, y), getattr(np, name)(x, y)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~finite], expected[~finite])
    terms = np.maximum(abs(expected), abs(np.maximum(x, y)))
    assert (abs(result - expected) <= 4 * np.spacing(terms))[finite].all()


@pytest.mark.parametrize("name", UNARY)
def test_special_values_and_exact_results(name, dtype):
    info = np.finfo(dtype)
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, info.max, info.min, info.smallest_subnormal], dtype)
    whole_results = {
        "exp2": np.arange(info.minexp - info.nmant, info.maxexp + 1),
        "log2": np.ldexp(1.0, np.arange(info.minexp - info.nmant, info.maxexp)),
        "log10": [10**power for power in range(11)],
        "log": [1, -1],
        "log1p": [-1, -2],
        "cbrt": np.outer(np.arange(-255, 256), [2.0**-48, 1, 2.0**30]).ravel() ** 3,
        **{inverse: [1, -1] for inverse in ("arcsin", "arccos", "arctan", "arccosh", "arctanh")},
    }
    x = padded(np.concatenate([x, whole_results.get(name, [])], dtype=dtype))
    result, expected = evaluate(name, x), getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
    inexact = np.isin(x, x[5:8]) & (expected != np.rint(expected))
    np.testing.assert_array_equal(result[~inexact], expected[~inexact])
    np.testing.assert_array_max_ulp(result[inexact], expected[inexact], 2)
    assert_same_signs(result, expected)


@pytest.mark.parametrize("name", BINARY)
def test_pairs_of_special_values(name, dtype):
    x, y = special_pairs(dtype)
    result, exact = evaluate(name, x, y), getattr(np, name)(widened(x), widened(y))
    limits = (x == 0) | (y == 0) | np.isinf(x) | np.isinf(y)
    if name in CANCELLING:
        limits = np.isinf(x) | np.isinf(y) | (x == y)
        exact = np.where(limits, getattr(np, name)(x, y), result)
    assert worst_error(result, exact) < 2
    np.testing.assert_array_equal(result[limits], exact.astype(dtype)[limits])
    assert_same_signs(result, exact)


def test_powers_that_the_type_can_hold_are_exact(dtype):
    info = np.finfo(dtype)
    cases = [(base, n, base**n) for base in range(-300, 301) for n in range(34) if abs(base**n) < 2**info.nmant]
    cases += [(base**n, 1 / n, base) for base in range(60) for n in (2, 4)]
    cases += [(2, n, 2.0**n) for n in range(info.minexp - info.nmant, info.maxexp)]
    cases += [(x, 1, x) for x in numbers(dtype)[::50]]
    x, y, expected = (padded(np.array(column, dtype)) for column in zip(*cases))
    np.testing.assert_array_equal(evaluate("power", x, y), expected)


def test_right_triangles_with_whole_sides_are_exact_at_any_scale(dtype):
    info = np.finfo(dtype)
    m, n = np.indices((32, 32)).reshape(2, -1).astype(dtype)
    for scale in info.smallest_subnormal, dtype.type(1), dtype.type(2.0 ** (info.maxexp - 12)):
        result = evaluate("hypot", (m * m - n * n) * scale, 2 * m * n * scale)
        np.testing.assert_array_equal(result, (m * m + n * n) * scale)


@pytest.mark.parametrize("name", NAMES)
def test_neither_the_scalar_tail_nor_the_neighbours_change_the_bits(name, dtype):
    operands = [padded(x[::997]) for x in arguments(name, dtype)]
    alone = [evaluate(name, *(x[at : at + 1] for x in operands)) for at in range(operands[0].size)]
    np.testing.assert_array_equal(np.concatenate(alone), evaluate(name, *operands))


@pytest.mark.parametrize("name", ["fmod", "remainder", "floor_divide"])
def test_compiled_division_gives_the_bits_of_numpy(name, dtype):
    rng = np.random.default_rng(2)
    steps = numbers(dtype)
    nearly_multiples = steps * np.rint(2 ** rng.uniform(0, np.finfo(dtype).nmant - 1, steps.size)).astype(dtype)
    loop = CompiledLoop(Program((dtype, dtype), (Instruction(ufunc_kernel(getattr(np, name)), (0, 1), dtype),), (2,)))
    specials = [np.repeat(x, 32) for x in special_pairs(dtype)]
    for x, y in arguments(name, dtype), (nearly_multiples, steps), specials:
        result, expected = np.empty_like(x), getattr(np, name)(x, y)
        loop.run([x, y], [result], whole(x.shape), x.shape)
        np.testing.assert_array_equal(result, expected)
        assert_same_signs(result, expected)


@pytest.mark.parametrize("exponent", [3, 4])
def test_small_whole_powers_of_a_large_array(exponent, dtype):
    use(2)
    edge = widened(np.finfo(dtype).max) ** (1 / np.longdouble(exponent))
    near_overflow = edge * (1 + np.arange(-8, 9) * widened(np.finfo(dtype).eps) / 2)
    x = np.concatenate([numbers(dtype), special_pairs(dtype)[0], near_overflow], dtype=dtype)
    result = np.asarray((sh.asarray(np.resize(x, VECTOR_MATH_ABOVE + x.size)) ** exponent)[: x.size])
    exact = widened(x) ** exponent
    assert worst_error(result, exact) < 2
    assert_same_signs(result, exact)


def test_a_large_expression_and_its_gradient(dtype):
    def function(xp, a):
        return a**3 + a**4 + xp.hypot(a, 2) ** 1.5 + xp.arctan2(a, 2) + 2**a

    use(2)
    sample = np.random.default_rng(3).uniform(-2, 2, 4096).astype(dtype)
    a, x = sh.asarray(np.resize(sample, VECTOR_MATH_ABOVE + 1)), sample.astype("f8")
    slope = 3 * x**2 + 4 * x**3 + 1.5 * x / np.hypot(x, 2) ** 0.5 + 2 / (x * x + 4) + np.log(2) * 2**x
    results = function(sh, a), sh.grad(lambda a: function(sh, a).sum())(a)
    for result, expected in zip(results, [function(np, x), slope]):
        assert result.dtype == dtype
        np.testing.assert_allclose(np.asarray(result)[: x.size], expected, rtol=0, atol=200 * np.finfo(dtype).eps)
