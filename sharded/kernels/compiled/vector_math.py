"""Transcendental functions in SIMD form, for float32 and float64, within 2 ulp.

Each reduces its argument to a short interval, with the constants split in two so that the reduction
loses nothing, and evaluates a polynomial there.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from decimal import Context
from fractions import Fraction

import numpy as np

from sharded.kernels.compiled.lanes import FLOAT64, Lanes, fma, two_sum, where
from sharded.kernels.compiled.polynomials import approximate

_LN2, _LN10 = (Fraction(Context(prec=50).ln(base)) for base in (2, 10))
_HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510") / 2
_REDUCIBLE_BITS = 20
"""Angles below 2 to this power are reduced in SIMD. The C library takes the larger ones."""
_LogParts = tuple[Lanes, Lanes, Lanes]
"""`k`, `f` and a small `c` such that a logarithm is `k * log(2) + f + c`."""


def _split(constant: Fraction, x: Lanes) -> tuple[float, float]:
    """The nearest number of `x`'s type, and the rest."""
    high = float(x.dtype.type(float(constant)))
    return high, float(constant - Fraction(high))


def _clamp(x: Lanes, low: float, high: float) -> Lanes:
    """Lets NaN through."""
    x = where(x < low, x.like(low), x)
    return where(x > high, x.like(high), x)


def _nearest_integer(x: Lanes, factor: float) -> tuple[Lanes, Lanes]:
    """`x * factor` rounded: as a float, and in the low bits of an integer."""
    shifter = 1.5 * 2.0 ** np.finfo(x.dtype).nmant
    shifted = fma(x, factor, shifter)
    return shifted - shifter, shifted.bits()


def _power_of_two(exponent: Lanes, dtype: np.dtype, offset: int = 0) -> Lanes:
    info = np.finfo(dtype)
    return ((exponent + (info.maxexp - 1 + offset)) << info.nmant).view(dtype)


def _scale(x: Lanes, exponent: Lanes) -> Lanes:
    """`x * 2**exponent` in two steps, which reach the subnormals and infinity."""
    half = exponent >> 1
    return x * _power_of_two(half, x.dtype) * _power_of_two(exponent - half, x.dtype)


def _exp_series(power: int) -> Fraction:
    return Fraction(1, math.factorial(power + 2))


def _exp_curvature(r: Lanes) -> Lanes:
    """`(exp(r) - 1 - r) / r**2`."""
    return approximate(_exp_series, r, -0.347, 0.347, 0.5)


def _exp_near_zero(r: Lanes) -> Lanes:
    return fma(fma(_exp_curvature(r), r, 1), r, 1)


def _exponent_range(x: Lanes) -> tuple[int, int]:
    """The powers of two that round to zero and to infinity."""
    info = np.finfo(x.dtype)
    return info.minexp - info.nmant - 2, info.maxexp + 1


def _exp_parts(x: Lanes) -> tuple[Lanes, Lanes]:
    """`exp(x)` as a number near 1 and an exponent of two."""
    k, exponent = _nearest_integer(x, float(1 / _LN2))
    high, low = _split(-_LN2, x)
    return _exp_near_zero(fma(k, low, fma(k, high, x))), exponent


def _normal_exp(x: Lanes) -> Lanes:
    """Where the result is a normal number."""
    near_one, exponent = _exp_parts(x)
    return (near_one.bits() + (exponent << np.finfo(x.dtype).nmant)).view(x.dtype)


def exp(x: Lanes) -> Lanes:
    def anywhere() -> Lanes:
        return _scale(*_exp_parts(_clamp(x, *(float(limit * _LN2) for limit in _exponent_range(x)))))

    extreme = ~(abs(x) < float((-np.finfo(x.dtype).minexp - 2) * _LN2))
    return x.code.if_any(extreme, anywhere, lambda: _normal_exp(x))


def exp2(x: Lanes) -> Lanes:
    x = _clamp(x, *_exponent_range(x))
    k, exponent = _nearest_integer(x, 1)
    high, low = _split(_LN2, x)
    fraction = x - k
    return _scale(_exp_near_zero(fma(fraction, high, fraction * low)), exponent)


def expm1(x: Lanes) -> Lanes:
    info = np.finfo(x.dtype)
    clamped = _clamp(x, -info.nmant, float(info.maxexp * _LN2) + 0.25)
    k, exponent = _nearest_integer(clamped, float(1 / _LN2))
    high, low = _split(-_LN2, x)
    r = fma(k, high, clamped)
    tail = r * r * _exp_curvature(r)
    tail = fma(k * low, r + tail + 1, tail)
    # Half of 2**k is finite wherever the result is.
    half = _power_of_two(exponent, x.dtype, -1)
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


def _atanh_series(power: int) -> Fraction:
    return Fraction(2, 2 * power + 3)


def _log_parts(x: Lanes, doublings: Lanes | None) -> _LogParts:
    """For a positive normal `x`, which is the argument after so many `doublings`."""
    info = np.finfo(x.dtype)
    shifter, bias = 2.0**info.nmant, info.maxexp - 1
    lowest = x.like(math.sqrt(0.5)).bits()
    bits = x.bits() + (x.like(1).bits() - lowest)
    k = ((bits >> info.nmant) | x.like(shifter).bits()).view(x.dtype) - (shifter + bias)
    f = ((bits & ((1 << info.nmant) - 1)) + lowest).view(x.dtype) - 1
    s = f / (f + 2)
    square = s * s
    c = s * fma(square, approximate(_atanh_series, square, 0, 0.0295, 4), -f)
    return k if doublings is None else k - doublings, f, c


def _logarithm(x: Lanes, total: Callable[[_LogParts], Lanes]) -> Lanes:
    info = np.finfo(x.dtype)
    tiny = x < float(info.smallest_normal)

    def anywhere() -> Lanes:
        result = total(_log_parts(where(tiny, x * 2.0**info.nmant, x), where(tiny, x.like(info.nmant), 0)))
        limit = where(x.equals(0), x.like(-np.inf), np.nan)
        return where(x <= 0, limit, where(x < np.inf, result, x))

    return x.code.if_any(tiny | ~(x < np.inf), anywhere, lambda: total(_log_parts(x, None)))


def _natural_log(x: Lanes, correction: Lanes | None) -> Lanes:
    high, low = _split(_LN2, x)

    def total(parts: _LogParts) -> Lanes:
        k, f, c = parts
        return fma(k, high, f + fma(k, low, c if correction is None else c + correction))

    return _logarithm(x, total)


def log1p(x: Lanes) -> Lanes:
    rounded = x + 1
    result = _natural_log(rounded, (x - (rounded - 1)) / rounded)
    return where(rounded.equals(1), x, result)


def _log_to_base(log_of_base: Fraction, x: Lanes) -> Lanes:
    k_high, k_low = _split(_LN2 / log_of_base, x)
    high, low = _split(1 / log_of_base, x)

    def total(parts: _LogParts) -> Lanes:
        k, f, c = parts
        # Summed with its rounding error, so that the logarithm of a power of the base is whole.
        whole = k * k_high
        small = fma(c, high, fma(f + c, low, fma(k, k_low, fma(k, k_high, -whole))))
        return whole + fma(f, high, small)

    return _logarithm(x, total)


def _sin_series(power: int) -> Fraction:
    return Fraction((-1) ** (power + 1), math.factorial(2 * power + 3))


def _cos_series(power: int) -> Fraction:
    return Fraction((-1) ** power, math.factorial(2 * power + 4))


def _reduce_angle(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """The nearest multiple of a quarter turn, and the angle from it as a sum of two numbers."""
    wide = x.astype(FLOAT64)
    k, quarters = _nearest_integer(wide, float(1 / _HALF_PI))
    first = float(_HALF_PI)
    rest = _HALF_PI - Fraction(first)
    # The second part has few enough bits that its product with `k` is exact.
    unit = Fraction(math.ulp(float(rest))) * 2**_REDUCIBLE_BITS
    second = round(rest / unit) * unit
    exact = fma(k, -first, wide)
    if x.dtype == FLOAT64:
        high, low = two_sum(exact, k * -float(second))
        return quarters, high, fma(k, float(second - rest), low)
    angle = fma(k, -float(rest), exact)
    high = angle.astype(x.dtype)
    return quarters.astype(x.bits().dtype), high, (angle - high.astype(FLOAT64)).astype(x.dtype)


def _sinusoid(name: str, quarters_ahead: int, x: Lanes) -> Lanes:
    quarters, r, low = _reduce_angle(x)
    quarters += quarters_ahead
    square = r * r
    sine = r + fma(r * square, approximate(_sin_series, square, 0, 0.617, 0.125), low)
    bend = fma(approximate(_cos_series, square, 0, 0.617, 0.125), square, -0.5)
    cosine = fma(square, bend, -(r * low)) + 1
    sign = (quarters & 2) << (8 * x.dtype.itemsize - 2)
    result = (where((quarters & 1).equals(0), sine, cosine).bits() ^ sign).view(x.dtype)
    huge = abs(x) >= 2.0**_REDUCIBLE_BITS
    return x.code.if_any(
        huge, lambda: where(huge, x.astype(FLOAT64).intrinsic(name).astype(x.dtype), result), lambda: result
    )


FUNCTIONS: dict[str, Callable[[Lanes], Lanes]] = {
    "exp": exp,
    "exp2": exp2,
    "expm1": expm1,
    "tanh": tanh,
    "log": lambda x: _natural_log(x, None),
    "log1p": log1p,
    "log2": functools.partial(_log_to_base, _LN2),
    "log10": functools.partial(_log_to_base, _LN10),
    "sin": lambda x: where(x.equals(0), x, _sinusoid("sin", 0, x)),
    "cos": functools.partial(_sinusoid, "cos", 1),
}
