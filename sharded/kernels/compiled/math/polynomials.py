"""Near-minimax polynomials, derived from power series."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from decimal import Context, Decimal, localcontext
from fractions import Fraction

import numpy as np

from sharded.kernels.compiled.ir import Lanes, fma

Series = Callable[[int], Fraction]
"""The coefficient of each power."""

_SERIES_TERMS = 26
_DIGITS = 60
"""Enough that the coefficients round as exact fractions would, in a tenth of the time."""


def _chebyshev(low: Decimal, high: Decimal, count: int) -> list[list[Decimal]]:
    """The coefficients of the first Chebyshev polynomials, moved to the interval."""
    slope, shift = 2 / (high - low), (low + high) / (low - high)
    rows = [[Decimal(1)], [shift, slope]]
    while len(rows) < count:
        terms = itertools.zip_longest(rows[-1], [Decimal(0), *rows[-1]], rows[-2], fillvalue=Decimal(0))
        rows.append([2 * (shift * same + slope * lower) - older for same, lower, older in terms])
    return rows


@functools.cache
def economize(series: Series, low: float, high: float, tolerance: float) -> tuple[float, ...]:
    """Lowers a series' degree, by taking off Chebyshev polynomials, while it stays within `tolerance`."""
    with localcontext(Context(prec=_DIGITS, traps=[])):
        coefficients = [Decimal(exact.numerator) / exact.denominator for exact in map(series, range(_SERIES_TERMS))]
        error = Decimal(0)
        for row in reversed(_chebyshev(Decimal(str(low)), Decimal(str(high)), _SERIES_TERMS)):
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
