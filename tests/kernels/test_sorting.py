import numpy as np
import pytest

from sharded.kernels.ordering import sorting
from sharded.kernels.ordering.runs import RankFinder


def keys_of(dtype, shape):
    """With ties, the ends of the range, and neighbours that differ only in their last bits."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    small = rng.integers(0, 60, shape)
    if dtype.kind == "f":
        near = (1 + small * np.finfo(dtype).eps) * rng.choice([-1, 1, 3], shape)
        awkward = rng.choice([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf], shape)
        return [x.astype(dtype) for x in (rng.random(shape), near, np.where(small < 9, awkward, near), small * np.nan)]
    limits = np.iinfo(dtype if dtype.kind in "iu" else "i8")
    ends = rng.choice(np.array([limits.min, limits.max - 60], limits.dtype), shape)
    return [small.astype(dtype), (ends + small.astype(limits.dtype)).astype(dtype)]


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "i8", "u8", "u4", "i2", "i1", "m8[s]"])
@pytest.mark.parametrize(("shape", "axis"), [((300, 7), 0), ((2, 150, 3), 1), ((300, 7), 1), ((900,), 0), ((1,), 0)])
def test_fast_sorts_are_stable(dtype, shape, axis, monkeypatch):
    monkeypatch.setattr(sorting, "_TILE", 200)
    length = shape[axis]
    for x in keys_of(dtype, shape):
        order = np.argsort(x, axis, stable=True)
        for ranks in range(length), range(1), range(length - 1, length), range(length // 3, length // 3 * 2 + 1):
            expected = order.take(ranks, axis)
            keys = np.take_along_axis(x, expected, axis)
            for gives in (0,), (None,), (1, None, 0):
                for own, found in zip(gives, sorting.sort_columns([x, x], axis, gives, ranks)):
                    np.testing.assert_array_equal(found, expected if own is None else keys, strict=True)
                    if own is not None and x.dtype.kind == "f":
                        np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(keys[keys == 0]))


@pytest.mark.parametrize(
    "dtypes", [["i1", "?", "u4"], ["f8", "f8", "i8"], ["i8", "f4", "m8[s]", "u8"], ["i1", "U1"], ["f2", "i1"]]
)
def test_records_sort_field_by_field(dtypes):
    rng = np.random.default_rng(0)
    pools = [keys_of("i2" if own in "?U1" else own, (99,))[-2 if "f" in own else -1].astype(own) for own in dtypes]
    for distinct in 4, 99:
        records = np.rec.fromarrays([rng.choice(pool[:distinct], (2, 300)) for pool in pools])
        (order,) = sorting.sort_columns([np.asarray(records)], 1, [None])
        np.testing.assert_array_equal(order, np.argsort(records, stable=True))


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
