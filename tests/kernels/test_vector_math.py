import pickle

import numpy as np
import pytest

from sharded.kernels.compiled.vector_math import FUNCTIONS
from sharded.kernels.elementwise import VECTOR_MATH, VECTOR_MATH_ABOVE, ufunc_kernel

pytestmark = [
    pytest.mark.parametrize("name", sorted(VECTOR_MATH | FUNCTIONS.keys())),
    pytest.mark.parametrize("dtype", [np.dtype("f4"), np.dtype("f8")], ids=str),
]
COUNT = 40_000


def evaluate(name, x):
    kernel = ufunc_kernel(getattr(np, name)).for_array(VECTOR_MATH_ABOVE + 1, x.dtype)
    assert kernel.vector
    out = np.empty(x.shape, x.dtype)
    pickle.loads(pickle.dumps(kernel)).function(x, out=out)
    return out


def arguments(dtype):
    rng = np.random.default_rng(0)
    any_bits = np.frombuffer(rng.bytes(COUNT * dtype.itemsize), dtype)
    spread = [rng.uniform(-limit, limit, COUNT) for limit in (0.7, 3, 40, 160, 1100, 1.2e6)]
    small = rng.normal(size=COUNT) * 2.0 ** rng.integers(-60, 0, COUNT)
    subnormal = rng.random(COUNT) * float(np.finfo(dtype).smallest_normal)
    quarter_turns = rng.integers(1, 700_000, COUNT) * np.longdouble(np.pi) / 2
    return np.concatenate([any_bits, *spread, small, 1 + small, subnormal, quarter_turns], dtype=dtype)


def test_within_two_ulp(name, dtype):
    if np.finfo(np.longdouble).nmant <= np.finfo(dtype).nmant:
        pytest.skip("this platform has no wider type to compare with")
    x = arguments(dtype)
    exact = getattr(np, name)(x.astype(np.longdouble if dtype == "f8" else "f8"))
    rounded, result = exact.astype(dtype), evaluate(name, x)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    assert (abs(result - exact) / np.spacing(abs(rounded)))[finite].max() < 2


def test_special_values_and_exact_results(name, dtype):
    info = np.finfo(dtype)
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, info.max, info.min, info.smallest_subnormal], dtype)
    whole_results = {
        "exp2": np.arange(info.minexp - info.nmant, info.maxexp + 1),
        "log2": np.ldexp(1.0, np.arange(info.minexp - info.nmant, info.maxexp)),
        "log10": [10**power for power in range(11)],
        "log": [1, -1],
        "log1p": [-1, -2],
    }
    x = np.concatenate([x, whole_results.get(name, [])], dtype=dtype)
    result, expected = evaluate(name, x), getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
    inexact = np.isin(x, x[5:8]) & (expected != np.rint(expected))
    np.testing.assert_array_equal(result[~inexact], expected[~inexact])
    np.testing.assert_array_max_ulp(result[inexact], expected[inexact], 2)
    assert ((np.signbit(result) == np.signbit(expected)) | np.isnan(expected)).all()


def test_the_scalar_tail_gives_the_same_bits(name, dtype):
    x = arguments(dtype)[::997].copy()
    np.testing.assert_array_equal(
        np.concatenate([evaluate(name, x[at : at + 3]) for at in range(0, len(x), 3)]), evaluate(name, x)
    )
