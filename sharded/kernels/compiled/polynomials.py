"""Near-minimax polynomials, derived from power series in exact arithmetic."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from sharded.kernels.compiled.lanes import Lanes, fma

Series = Callable[[int], Fraction]
"""The coefficient of each power."""

_SERIES_TERMS = 26


def _chebyshev(low: Fraction, high: Fraction, count: int) -> list[list[Fraction]]:
    """The coefficients of the first Chebyshev polynomials, moved to the interval."""
    slope, shift = 2 / (high - low), (low + high) / (low - high)
    rows = [[Fraction(1)], [shift, slope]]
    while len(rows) < count:
        terms = itertools.zip_longest(rows[-1], [Fraction(0), *rows[-1]], rows[-2], fillvalue=Fraction(0))
        rows.append([2 * (shift * same + slope * lower) - older for same, lower, older in terms])
    return rows


@functools.cache
def economize(series: Series, low: float, high: float, tolerance: float) -> tuple[float, ...]:
    """Lowers a series' degree, by taking off Chebyshev polynomials, while it stays within `tolerance`."""
    coefficients = [series(power) for power in range(_SERIES_TERMS)]
    error = Fraction(0)
    for row in reversed(_chebyshev(Fraction(str(low)), Fraction(str(high)), _SERIES_TERMS)):
        weight = coefficients[-1] / row[-1]
        error += abs(weight)
        if error > tolerance:
            break
        coefficients = [coefficient - weight * term for coefficient, term in zip(coefficients[:-1], row)]
    return tuple(map(float, coefficients))


def _horner(coefficients: Sequence[float], x: Lanes) -> Lanes:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def approximate(series: Series, x: Lanes, low: float, high: float, epsilons: float) -> Lanes:
    """The sum of a series for `low <= x <= high`, with an absolute error of `epsilons` before rounding."""
    coefficients = economize(series, low, high, epsilons * float(np.finfo(x.dtype).eps))
    # Two interleaved chains keep the processor busy, where one would wait on each step.
    square = x * x
    higher = fma(_horner(coefficients[2::2], square), x, _horner(coefficients[1::2], square))
    return fma(higher, x, coefficients[0])
