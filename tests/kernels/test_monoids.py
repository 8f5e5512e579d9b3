import itertools
import math
import pickle
import warnings

import numpy as np
import pytest

from sharded.kernels.monoids import Accumulator, ArgExtremum, UfuncMonoid, Variance
from sharded.sharding.box import as_slices, whole

SHAPES = [(), (1,), (70,), (37, 3), (2, 41), (5, 19, 4)]


def sample(rng, shape, dtype, nans=0.0):
    dtype = np.dtype(dtype)
    x = np.asarray(rng.integers(-3, 4, shape))
    if dtype.kind == "c":
        x = np.asarray(x + 1j * rng.integers(-1, 2, shape))
    x = x.astype(dtype)
    if dtype.kind in "fcmM":
        x[rng.random(shape) < nans] = "NaT" if dtype.kind in "mM" else np.nan
    return x


def cases():
    for shape in SHAPES:
        for count in range(len(shape) + 1):
            for axes in itertools.combinations(range(len(shape)), count):
                yield shape, axes


def reduce_in_pieces(rng, monoid, operands, axes):
    """Cuts the reduced axes at random, into runs or strided combs, and merges in a random order."""
    shape = operands[0].shape
    spans = [[span] for span in whole(shape)]
    for axis in axes:
        span, cut = range(shape[axis]), int(rng.integers(1, shape[axis] + 1))
        pieces = [span[:cut], span[cut:]] if rng.random() < 0.5 else [span[i::3] for i in range(3)]
        spans[axis] = [piece for piece in pieces if piece]
    boxes = list(itertools.product(*spans))
    total = Accumulator(monoid)
    with np.errstate(all="ignore"):
        for position in rng.permutation(len(boxes)):
            box = boxes[position]
            state = monoid.lift([x[*as_slices(box), ...] for x in operands], axes, box, shape)
            assert tuple(part.dtype for part in state) == monoid.state_dtypes
            for part in state:
                assert isinstance(part, np.ndarray)
                assert not np.shares_memory(part, operands[0])
                part.flags.writeable = False
            total.add(state)
        result = monoid.finish(total.result())
    assert isinstance(result, np.ndarray)
    assert result.dtype == monoid.dtype
    return result


@pytest.mark.parametrize(
    ("ufunc", "dtype"),
    [
        *itertools.product([np.add], ["i1", "u8", "f2", "f4", "f8", "c8", "m8[s]", "?"]),
        *itertools.product([np.minimum, np.maximum, np.fmin, np.fmax], ["i2", "f4", "c16", "M8[D]", "?"]),
        *itertools.product([np.multiply, np.bitwise_and, np.bitwise_xor, np.gcd], ["i4"]),
        *itertools.product([np.logical_and, np.logical_or, np.logical_xor], ["?"]),
        *itertools.product([np.logaddexp, np.hypot, np.multiply], ["f8"]),
    ],
)
def test_ufunc_monoids_match_numpy(ufunc, dtype):
    rng = np.random.default_rng(0)
    for shape, axes in cases():
        x = sample(rng, shape, dtype, nans=0.02)
        expected = ufunc.reduce(x, axes, None if x.dtype.kind in "mM" else x.dtype)
        result = reduce_in_pieces(rng, UfuncMonoid(ufunc, x.dtype), [x], axes)
        if x.dtype.kind == "f":
            np.testing.assert_allclose(result, expected, rtol=1e-13, atol=1e-13)
        else:
            np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("shape", [(1 << 20, 2), (1001, 1003, 2)])
def test_sums_are_pairwise_along_leading_axes(shape):
    x = np.full(shape, 0.1)
    (total,) = UfuncMonoid(np.add, x.dtype).lift([x], tuple(range(x.ndim - 1)), whole(shape), shape)
    np.testing.assert_allclose(total, math.prod(shape[:-1]) * 0.1, rtol=2e-15)


@pytest.mark.parametrize("dtype", ["f4", "f8", "g", "c16"])
@pytest.mark.parametrize("masked", [False, True])
def test_variance_matches_numpy(dtype, masked):
    rng = np.random.default_rng(1)
    for (shape, axes), ddof in itertools.product(cases(), [0, 1.5]):
        x = sample(rng, shape, dtype, nans=0.02)
        x += 1e6
        x[rng.random(shape) < 0.01] = np.inf
        mask = np.asarray(rng.random(shape) < (0.5 if masked else 1))
        monoid = Variance(x.dtype, x.real.dtype, ddof)
        with warnings.catch_warnings(action="ignore"):
            expected = x.astype(monoid.state_dtypes[1]).var(axes, ddof=ddof, where=mask)
        result = reduce_in_pieces(rng, monoid, [x, mask] if masked else [x], axes)
        np.testing.assert_allclose(result, expected, rtol=1e-6 if dtype == "f4" else 1e-9)


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f4", "c16", "M8[s]", "U2"])
@pytest.mark.parametrize("largest", [False, True])
def test_arg_extremum_matches_numpy(dtype, largest):
    rng = np.random.default_rng(2)
    for shape, axes in cases():
        x = sample(rng, shape, dtype, nans=0.05)
        fibers = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))
        fibers = fibers.reshape(*fibers.shape[: x.ndim - len(axes)], -1)
        result = reduce_in_pieces(rng, ArgExtremum(largest, x.dtype), [x], axes)
        np.testing.assert_array_equal(result, fibers.argmax(-1) if largest else fibers.argmin(-1))


def test_accumulator_keeps_the_error_bound_of_pairwise_summation():
    total = Accumulator(UfuncMonoid(np.add, np.dtype("f8")))
    for _ in range(10_000):
        total.add((np.array(0.1),))
    assert total.result()[0] == pytest.approx(1000, rel=np.log2(10_000) * 2.0**-53, abs=0)


def test_monoids_survive_pickling():
    double = np.dtype("f8")
    monoids = {UfuncMonoid(np.add, double), Variance(double, double, 1), ArgExtremum(True, double)}
    assert pickle.loads(pickle.dumps(monoids)) == monoids


def test_large_variance_states_merge_in_tiles():
    x, monoid = np.random.default_rng(0).random((5, 3, 7001)), Variance(np.dtype("f8"), np.dtype("f8"), 0)
    states = [monoid.lift([part], (0,), tuple(map(range, part.shape)), x.shape) for part in (x[:2], x[2:])]
    np.testing.assert_allclose(monoid.finish(monoid.merge(*states)), x.var(axis=0))
