"""Powers and roots in SIMD form."""

from __future__ import annotations

import functools
import math
from fractions import Fraction

import numpy as np

from sharded.kernels.compiled.ir import FLOAT64, Lanes, fma, where
from sharded.kernels.compiled.math.exponentials import exp_of_pair, single_exp
from sharded.kernels.compiled.math.floats import nearest_integer, power_of_two, two_product
from sharded.kernels.compiled.math.logarithms import decompose, log_as_pair, single_log
from sharded.kernels.compiled.math.polynomials import approximate


def _positive_power(x: Lanes, y: Lanes) -> Lanes:
    """`exp` multiplies the relative error of the logarithm by up to 745, hence the extra precision."""
    if x.dtype != FLOAT64:
        return single_exp(single_log(x) * y.astype(FLOAT64))
    high, low = log_as_pair(x)
    product, lost = two_product(y, high)
    return exp_of_pair((product, fma(y, low, lost)))


def _is_whole(x: Lanes) -> Lanes:
    return x.intrinsic("rint").equals(x)


def power(x: Lanes, y: Lanes) -> Lanes:
    size = abs(x)
    usual = _positive_power(size, y)

    def anywhere() -> Lanes:
        whole, ordinary = _is_whole(y), (size > 0) & (size < np.inf)
        limit = where((size > 1) ^ (y > 0), x.like(0), np.inf)
        result = where(size.equals(1), size, where(ordinary, usual, limit))
        result = where(whole & ~_is_whole(y * 0.5), result.intrinsic("copysign", x), result)
        undefined = x.isnan() | y.isnan() | ((x < 0) & ordinary & ~whole)
        return where(x.equals(1) | y.equals(0), x.like(1), where(undefined, x.like(np.nan), result))

    return x.code.if_any(~((x > 0) & (x < np.inf) & y.isfinite()), anywhere, lambda: usual)


def cube(x: Lanes) -> Lanes:
    """In effect rounded once: two plain products would overflow for the largest float32 with a finite cube."""
    square, lost = two_product(x, x)
    return where(square < np.inf, fma(square, x, lost * x), square).intrinsic("copysign", x)


def hypot(x: Lanes, y: Lanes) -> Lanes:
    info = np.finfo(x.dtype)
    # Sorted, so that the order of the operands cannot change the rounding.
    x, y = abs(x), abs(y)
    larger, smaller = where(x > y, x, y), where(x > y, y, x)
    total = fma(larger, larger, smaller * smaller)
    tiny, huge = total < float(info.smallest_normal / info.eps), ~(total < np.inf)

    def anywhere() -> Lanes:
        shift = 2.0 ** (info.maxexp * 3 // 4)
        up, down = x.like(shift), x.like(1 / shift)
        factor = where(tiny, up, where(huge, down, 1))
        a, b = larger * factor, smaller * factor
        result = fma(a, a, b * b).intrinsic("sqrt") * where(tiny, down, where(huge, up, 1))
        return where(x.equals(np.inf) | y.equals(np.inf), x.like(np.inf), result)

    return x.code.if_any(tiny | huge, anywhere, lambda: total.intrinsic("sqrt"))


@functools.cache
def _cube_root_series(power: int) -> Fraction:
    return _cube_root_series(power - 1) * (Fraction(4, 3) - power) / power if power else Fraction(1)


def cbrt(x: Lanes) -> Lanes:
    """A polynomial gives half of the digits, and one step of Newton's method the rest."""
    k, f = decompose(abs(x))
    thirds, exponent = nearest_integer(k, 1 / 3)
    left_over = fma(thirds, -3, k)

    def to_left_over(base: float) -> Lanes:
        return where(left_over > 0, x.like(base), where(left_over < 0, x.like(1 / base), 1))

    epsilons = 1 / (16 * math.sqrt(np.finfo(x.dtype).eps))
    root = approximate(_cube_root_series, f, -0.293, 0.415, epsilons) * to_left_over(2 ** (1 / 3))
    square, square_low = two_product(root, root)
    residual = fma(-root, square_low, fma(-root, square, (f + 1) * to_left_over(2)))
    result = (root + residual / (square * 3)) * power_of_two(exponent, x.dtype)
    return where(x.differs(0) & x.isfinite(), result.intrinsic("copysign", x), x)
