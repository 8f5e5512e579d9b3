import numpy as np
import pytest

from sharded.kernels.ordering.sorting import RankFinder, sort_order, sort_values


@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "u4", "i2"])
@pytest.mark.parametrize("axis", [0, 1])
def test_fast_sorts_are_stable(dtype, axis):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 9, (300, 70)).astype(dtype)
    if x.dtype.kind == "f":
        x = np.where(x == 8, np.nan, x * rng.choice([-1, 1], x.shape)).astype(dtype)
    np.testing.assert_array_equal(sort_order(x, axis), np.argsort(x, axis, stable=True))
    values, expected = sort_values(x, axis), np.sort(x, axis, stable=True)
    np.testing.assert_array_equal(values, expected)
    np.testing.assert_array_equal(np.signbit(values[values == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("distinct", [1, 3, 10_000])
def test_samples_bound_a_range_of_ranks_tightly(distinct):
    rng, spacing = np.random.default_rng(distinct), 5
    runs = [np.sort(rng.integers(0, distinct, length)) for length in (200, 3, 77, 150)]
    samples = [np.append(run[spacing - 1 : -1 : spacing], run[-1]) for run in runs]
    finder = RankFinder(samples, list(map(len, runs)), spacing)
    ranks = np.split(np.argsort(np.argsort(np.concatenate(runs), stable=True)), [200, 203, 280])
    for start in range(0, 430, 43):
        firsts, lasts = finder.ranges(start, start + 43)
        for own, first, last in zip(ranks, firsts, lasts):
            assert (own[:first] < start).all() and (own[last:] >= start + 43).all()
        assert (lasts - firsts).sum() <= 43 + 2 * len(runs) * spacing
