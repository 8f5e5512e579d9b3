"""The binned sum: its value, and that no order, grouping or tier changes its bits."""

import functools
import math
from fractions import Fraction

import numpy as np
import pytest

from sharded.kernels import reproducible as sums
from sharded.kernels.binned_sums import bins
from sharded.kernels.binned_sums.monoid import BinnedSum
from sharded.kernels.reproducible import ReproducibleSum

FLOAT64 = np.dtype(float)
HUGE, TINY = np.finfo(float).max, 5e-324
FORMS = [kind(np.add, FLOAT64, carries) for kind in (BinnedSum, ReproducibleSum) for carries in (False, True)]


@pytest.fixture(autouse=True)
def _compiled(monkeypatch):
    monkeypatch.setattr(sums, "_patience", 0)


def total(monoid, *parts, axis=0):
    return monoid.finish(functools.reduce(monoid.merge, [monoid.lift([x], (axis,), (), ()) for x in parts]))


def test_terms_near_the_largest_give_the_rounded_exact_sum_at_every_exponent():
    rng = np.random.default_rng(0)
    x = np.ldexp(rng.uniform(-1, 1, (64, 2100)), rng.integers(-40, 0, (64, 2100)) + np.arange(-1080, 1020))
    x[32:48] = -x[:16]
    for monoid in FORMS:
        assert total(monoid, x[:9], x[9:]).tolist() == list(map(math.fsum, x.T))


def test_no_order_or_grouping_changes_what_is_dropped():
    rng = np.random.default_rng(1)
    # Few bits, so that many digits are ties. The larger half cancels, which leaves only what the last bin has.
    x = np.ldexp(rng.integers(-8, 9, (96, 700)), rng.integers(-150, 0, (96, 700)) + np.arange(-1080, 1020, 3))
    x = np.sort(abs(x), 0) * rng.choice([-1, 1], x.shape)
    x = np.concatenate([x, -x[48:]])
    expected = total(FORMS[0], x)
    assert (
        abs(expected - list(map(math.fsum, x.T))) <= 2.0**-95 * len(x) * abs(x).max(0) + abs(expected) / 2**52
    ).all()
    for monoid in FORMS:
        for terms in x, x[::-1], rng.permuted(x, axis=0):
            assert total(monoid, *np.split(terms, [1, 8, 70])).tobytes() == expected.tobytes()
            assert total(monoid, terms.T.copy(), axis=1).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ([HUGE, HUGE, -HUGE], HUGE),
        ([HUGE, 2.0**970], np.inf),
        ([-HUGE, -(2.0**969)], -HUGE),
        ([HUGE, HUGE, -np.inf], -np.inf),
        ([np.inf, 1, np.inf], np.inf),
        ([np.inf, 1, -np.inf], np.nan),
        ([1, -np.nan, np.inf], np.nan),
        ([-0.0, -0.0], 0.0),
        ([TINY, 3 * TINY, -2 * TINY], 2 * TINY),
        ([1e16, 1, -1e16], 1),
        ([1, 2.0**-53, 2.0**-90], 1 + 2.0**-52),
    ],
)
def test_extreme_values(terms, expected):
    spread = np.zeros((len(terms), 100))
    spread[:, 0] = terms
    for monoid in FORMS:
        for parts in np.array(terms)[:, None], np.array(terms)[::-1, None], [spread.ravel()], spread:
            assert total(monoid, *parts).tobytes() == np.float64(expected).tobytes()


@pytest.mark.parametrize("term", [np.nextafter(2.0**23, 0), -np.nextafter(2.0**23, 0), 0.1, 2.0**-25, np.inf])
def test_the_largest_digits_do_not_overflow(term):
    x = np.full(bins.MOST_UNCARRIED, term)
    for monoid in FORMS:
        assert total(monoid, x) == term * len(x)
    for monoid in FORMS[1::2]:
        state, count = monoid.lift([x], (0,), (), ()), len(x)
        for _ in range(35):
            state = monoid.merge(tuple(map(np.array, state)), state)
            state, count = monoid.merge(state, monoid.lift([x[:1]], (0,), (), ())), 2 * count + 1
        assert monoid.finish(state) == (float(count * Fraction(term)) if term < np.inf else term)
