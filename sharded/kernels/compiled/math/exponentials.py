"""Exponentials and hyperbolic functions in SIMD form."""

from __future__ import annotations

import functools
import math
from fractions import Fraction

import numpy as np

from sharded.kernels.compiled.ir import Lanes, fma, where
from sharded.kernels.compiled.math.floats import (
    LN2,
    Pair,
    clamp,
    nearest_integer,
    ordered_sum,
    power_of_two,
    scale,
    split,
)
from sharded.kernels.compiled.math.polynomials import approximate


def _exp_series(power: int) -> Fraction:
    return Fraction(1, math.factorial(power + 2))


def _exp_curvature(r: Lanes, epsilons: float = 0.5) -> Lanes:
    """`(exp(r) - 1 - r) / r**2`."""
    return approximate(_exp_series, r, -0.347, 0.347, epsilons)


def _exp_near_zero(r: Lanes, epsilons: float = 0.5) -> Lanes:
    return fma(fma(_exp_curvature(r, epsilons), r, 1), r, 1)


def _exponent_range(x: Lanes) -> tuple[int, int]:
    """The powers of two that round to zero and to infinity."""
    info = np.finfo(x.dtype)
    return info.minexp - info.nmant - 2, info.maxexp + 1


def _exp_parts(x: Lanes) -> tuple[Lanes, Lanes]:
    """`exp(x)` as a number near 1 and an exponent of two."""
    k, exponent = nearest_integer(x, float(1 / LN2))
    high, low = split(-LN2, x)
    return _exp_near_zero(fma(k, low, fma(k, high, x))), exponent


def _scale_normal(x: Lanes, exponent: Lanes) -> Lanes:
    """`x * 2**exponent`, where that is a normal number."""
    return (x.bits() + (exponent << np.finfo(x.dtype).nmant)).view(x.dtype)


def _normal_exp(x: Lanes) -> Lanes:
    return _scale_normal(*_exp_parts(x))


def _is_extreme(x: Lanes) -> Lanes:
    """Whether `exp(x)` may be anything but a normal number."""
    return ~(abs(x) < float((-np.finfo(x.dtype).minexp - 2) * LN2))


def exp(x: Lanes) -> Lanes:
    def anywhere() -> Lanes:
        return scale(*_exp_parts(clamp(x, *(float(limit * LN2) for limit in _exponent_range(x)))))

    return x.code.if_any(_is_extreme(x), anywhere, lambda: _normal_exp(x))


def exp_of_pair(pair: Pair) -> Lanes:
    """Within half an ulp before its last rounding, so a result that the type can hold is exact."""
    x, x_low = pair
    k, exponent = nearest_integer(x, float(1 / LN2))
    high, low = split(-LN2, x)
    r, r_low = fma(k, high, x), fma(k, low, x_low)
    linear, lost = ordered_sum(r.like(1), r)
    tail = fma(r * r, _exp_curvature(r), lost)
    near_one = linear + fma(r_low, linear + tail, tail)

    def anywhere() -> Lanes:
        lowest, highest = (float(limit * LN2) for limit in _exponent_range(x))
        return where(x < lowest, x.like(0), where(x > highest, x.like(np.inf), scale(near_one, exponent)))

    return x.code.if_any(_is_extreme(x), anywhere, lambda: _scale_normal(near_one, exponent))


def single_exp(x: Lanes) -> Lanes:
    """From float64 to float32, with just the precision to make exact a result that float32 can hold."""
    x = clamp(x, -128, 128)
    k, exponent = nearest_integer(x, float(1 / LN2))
    near_one = _exp_near_zero(fma(k, -float(LN2), x), 2.0**26)
    return (near_one * power_of_two(exponent, x.dtype)).astype(np.dtype("f4"))


def exp2(x: Lanes) -> Lanes:
    x = clamp(x, *_exponent_range(x))
    k, exponent = nearest_integer(x, 1)
    high, low = split(LN2, x)
    fraction = x - k
    return scale(_exp_near_zero(fma(fraction, high, fraction * low)), exponent)


def expm1(x: Lanes) -> Lanes:
    info = np.finfo(x.dtype)
    clamped = clamp(x, -info.nmant, float(info.maxexp * LN2) + 0.25)
    k, exponent = nearest_integer(clamped, float(1 / LN2))
    high, low = split(-LN2, x)
    r = fma(k, high, clamped)
    tail = r * r * _exp_curvature(r)
    tail = fma(k * low, r + tail + 1, tail)
    # Half of 2**k is finite wherever the result is.
    half = power_of_two(exponent, x.dtype, -1)
    result = fma(half, tail, fma(half, r, half - 0.5)) * 2
    return where(abs(x) < float(info.eps) / 4, x, result)


@functools.cache
def _tanh_taylor(n: int) -> Fraction:
    """The coefficient of `x**(2n + 1)`, from `tanh' = 1 - tanh**2`."""
    if n == 0:
        return Fraction(1)
    return Fraction(-sum(_tanh_taylor(i) * _tanh_taylor(n - 1 - i) for i in range(n)), 2 * n + 1)


def _tanh_series(power: int) -> Fraction:
    return _tanh_taylor(power + 1)


def tanh(x: Lanes) -> Lanes:
    size, square = abs(x), x * x
    small = fma(size * square, approximate(_tanh_series, square, 0, 0.391, 0.25), size)
    large = 1 - 2 / (_normal_exp(where(size < 20, size + size, 40)) + 1)
    return where(size >= 0.625, large, small).intrinsic("copysign", x)


def _half_exp(size: Lanes) -> Lanes:
    """`exp(size) / 2`, which is finite a little further than `exp`."""
    highest = float((np.finfo(size.dtype).maxexp + 2) * LN2)
    near_one, exponent = _exp_parts(where(size > highest, size.like(highest), size))
    return near_one * power_of_two(exponent, size.dtype, -3) * 4


def cosh(x: Lanes) -> Lanes:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _sinh_series(power: int) -> Fraction:
    return Fraction(1, math.factorial(2 * power + 3))


def sinh(x: Lanes) -> Lanes:
    size, square = abs(x), x * x
    small = fma(size * square, approximate(_sinh_series, square, 0, 1, 0.125), size)
    half = _half_exp(size)
    return where(size < 1, small, half - 0.25 / half).intrinsic("copysign", x)
