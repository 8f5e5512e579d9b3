"""Trigonometric functions and their inverses in SIMD form."""

from __future__ import annotations

import functools
import math
from fractions import Fraction

from sharded.kernels.compiled.ir import FLOAT64, Lanes, fma, two_sum, where
from sharded.kernels.compiled.math.floats import HALF_PI, nearest_integer, ordered_sum, split
from sharded.kernels.compiled.math.polynomials import approximate

_REDUCIBLE_BITS = 20
"""Angles below 2 to this power are reduced in SIMD. The C library takes the larger ones."""


def _sin_series(power: int) -> Fraction:
    return Fraction((-1) ** (power + 1), math.factorial(2 * power + 3))


def _cos_series(power: int) -> Fraction:
    return Fraction((-1) ** power, math.factorial(2 * power + 4))


def _reduce_angle(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """The nearest multiple of a quarter turn, and the angle from it as a sum of two numbers."""
    wide = x.astype(FLOAT64)
    k, quarters = nearest_integer(wide, float(1 / HALF_PI))
    first = float(HALF_PI)
    rest = HALF_PI - Fraction(first)
    # The second part has few enough bits that its product with `k` is exact.
    second, third = split(-rest, wide, _REDUCIBLE_BITS)
    exact = fma(k, -first, wide)
    if x.dtype == FLOAT64:
        high, low = two_sum(exact, k * second)
        return quarters, high, fma(k, third, low)
    angle = fma(k, -float(rest), exact)
    high = angle.astype(x.dtype)
    return quarters.astype(x.bits().dtype), high, (angle - high.astype(FLOAT64)).astype(x.dtype)


def _unless_huge(name: str, x: Lanes, result: Lanes) -> Lanes:
    huge = abs(x) >= 2.0**_REDUCIBLE_BITS
    return x.code.if_any(
        huge, lambda: where(huge, x.astype(FLOAT64).intrinsic(name).astype(x.dtype), result), lambda: result
    )


def _sinusoid(name: str, quarters_ahead: int, x: Lanes) -> Lanes:
    quarters, r, low = _reduce_angle(x)
    quarters += quarters_ahead
    square = r * r
    sine = r + fma(r * square, approximate(_sin_series, square, 0, 0.617, 0.125), low)
    bend = fma(approximate(_cos_series, square, 0, 0.617, 0.125), square, -0.5)
    cosine = fma(square, bend, -(r * low)) + 1
    sign = (quarters & 2) << (8 * x.dtype.itemsize - 2)
    return _unless_huge(name, x, (where((quarters & 1).equals(0), sine, cosine).bits() ^ sign).view(x.dtype))


def sin(x: Lanes) -> Lanes:
    return where(x.equals(0), x, _sinusoid("sin", 0, x))


def cos(x: Lanes) -> Lanes:
    return _sinusoid("cos", 1, x)


@functools.cache
def _cot_series(power: int) -> Fraction:
    """`(1 - r * cot(r)) / r**2` in powers of `r**2`, from `cot' = -1 - cot**2`."""
    if power == 0:
        return Fraction(1, 3)
    return Fraction(sum(_cot_series(i) * _cot_series(power - 1 - i) for i in range(power)), 2 * power + 3)


def tan(x: Lanes) -> Lanes:
    """The quotient of `r` and `r * cot(r)`, whose series is short, one way up or the other."""
    quarters, *angle = _reduce_angle(x)
    r, r_low = ordered_sum(*angle)
    square = r * r
    bend = approximate(_cot_series, square, 0, 0.617, 0.25)
    run = fma(-square, bend, 1)
    # The slope of `r * cot(r)` is close to `-0.7 * r`.
    run_low = fma(r * r_low, -0.7, fma(-square, bend, 1 - run))
    even = (quarters & 1).equals(0)
    above, above_low = where(even, r, -run), where(even, r_low, -run_low)
    below, below_low = where(even, run, r), where(even, run_low, r_low)
    inverse = 1 / below
    ratio = above * inverse
    residual = fma(-ratio, below_low, fma(-ratio, below, above) + above_low)
    return _unless_huge("tan", x, where(x.equals(0), x, fma(residual, inverse, ratio)))


def _turned(eighths: Lanes, t: Lanes, excess: Lanes) -> Lanes:
    """Up to four eighths of a turn, plus the smaller angle `t * (1 + excess)`."""
    high, low = split(HALF_PI / 2, t, spare_bits=2)
    total, lost = ordered_sum(eighths * high, t)
    return total + fma(t, excess, fma(eighths, low, lost))


def _arctan_series(power: int) -> Fraction:
    return Fraction((-1) ** (power + 1), 2 * power + 3)


def _arctan_excess(t: Lanes) -> Lanes:
    square = t * t
    return square * approximate(_arctan_series, square, 0, 0.25, 0.5)


def arctan(x: Lanes) -> Lanes:
    """Measured from the nearest axis or from the diagonal, whichever leaves a tangent of at most a half."""
    size = abs(x)
    flat, steep = size < 0.5, size > 2
    rise = where(flat, size, where(steep, x.like(-1), size - 1))
    t = rise / where(flat, x.like(1), where(steep, size, size + 1))
    eighths = where(flat, x.like(0), where(steep, x.like(2), 1))
    return _turned(eighths, t, _arctan_excess(t)).intrinsic("copysign", x)


def arctan2(y: Lanes, x: Lanes) -> Lanes:
    a, b = abs(y), abs(x)
    flat, steep = (a < b * 0.5) | a.equals(0), (b < a * 0.5) | b.equals(0)
    # Halved where the sum might overflow.
    factor = where(a > 1, a.like(0.5), 1)
    rise = where(flat, a, where(steep, -b, (a - b) * factor))
    run = where(flat, b, where(steep, a, fma(a, factor, b * factor)))
    # Two zeros or two infinities have an angle but no quotient.
    t = where(a.equals(b), a.like(0), rise / run)
    eighths = where(flat, a.like(0), where(steep, a.like(2), 1))
    side = x.like(1).intrinsic("copysign", x)
    return _turned(fma(eighths - 2, side, 2), t * side, _arctan_excess(t)).intrinsic("copysign", y)


def _arcsin_series(power: int) -> Fraction:
    n = power + 1
    return Fraction(math.comb(2 * n, n), 4**n * (2 * n + 1))


def _arcsin_parts(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Whether `abs(x) > 0.5`, and `t * (1 + excess)`: there `arccos(abs(x))`, elsewhere `arcsin(abs(x))`."""
    size = abs(x)
    outer = size > 0.5
    square = where(outer, fma(size, -0.5, 0.5), x * x)
    t = where(outer, square.intrinsic("sqrt") * 2, size)
    return outer, t, square * approximate(_arcsin_series, square, 0, 0.25, 0.5)


def arcsin(x: Lanes) -> Lanes:
    outer, t, excess = _arcsin_parts(x)
    return _turned(where(outer, x.like(2), 0), where(outer, -t, t), excess).intrinsic("copysign", x)


def arccos(x: Lanes) -> Lanes:
    outer, t, excess = _arcsin_parts(x)
    signed = t.intrinsic("copysign", x)
    eighths = where(outer, where(x < 0, x.like(4), 0), 2)
    return _turned(eighths, where(outer, signed, -signed), excess)
