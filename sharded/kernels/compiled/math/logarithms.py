"""Logarithms, and the inverse hyperbolic functions that are made of them, in SIMD form."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from sharded.kernels.compiled.ir import FLOAT64, Lanes, fma, two_sum, where
from sharded.kernels.compiled.math.exponentials import exp, exp2
from sharded.kernels.compiled.math.floats import LN2, Pair, ordered_sum, split, two_product
from sharded.kernels.compiled.math.polynomials import approximate

_LogParts = tuple[Lanes, Lanes, Lanes]
"""`k`, `f` and a small `c` such that a logarithm is `k * log(2) + f + c`."""


def _decompose_normal(x: Lanes) -> tuple[Lanes, Lanes]:
    info = np.finfo(x.dtype)
    shifter, bias = 2.0**info.nmant, info.maxexp - 1
    lowest = x.like(math.sqrt(0.5)).bits()
    bits = x.bits() + (x.like(1).bits() - lowest)
    k = ((bits >> info.nmant) | x.like(shifter).bits()).view(x.dtype) - (shifter + bias)
    return k, ((bits & ((1 << info.nmant) - 1)) + lowest).view(x.dtype) - 1


def decompose(x: Lanes) -> tuple[Lanes, Lanes]:
    """A whole `k` and an `f` between -0.293 and 0.415 such that a positive finite `x` is `2**k * (1 + f)`."""
    info = np.finfo(x.dtype)
    tiny = x < float(info.smallest_normal)
    k, f = _decompose_normal(where(tiny, x * 2.0**info.nmant, x))
    return k - where(tiny, x.like(info.nmant), 0), f


def _atanh_series(power: int) -> Fraction:
    return Fraction(2, 2 * power + 3)


def _log_parts(k: Lanes, f: Lanes, epsilons: float = 4) -> _LogParts:
    s = f / (f + 2)
    square = s * s
    return k, f, s * fma(square, approximate(_atanh_series, square, 0, 0.0295, epsilons), -f)


def _logarithm(x: Lanes, total: Callable[[_LogParts], Lanes]) -> Lanes:
    def anywhere() -> Lanes:
        limit = where(x.equals(0), x.like(-np.inf), np.nan)
        return where(x <= 0, limit, where(x < np.inf, total(_log_parts(*decompose(x))), x))

    unusual = (x < float(np.finfo(x.dtype).smallest_normal)) | ~(x < np.inf)
    return x.code.if_any(unusual, anywhere, lambda: total(_log_parts(*_decompose_normal(x))))


def log(x: Lanes, correction: Lanes | None = None) -> Lanes:
    high, low = split(LN2, x)

    def total(parts: _LogParts) -> Lanes:
        k, f, c = parts
        return fma(k, high, f + fma(k, low, c if correction is None else c + correction))

    return _logarithm(x, total)


def log1p(x: Lanes) -> Lanes:
    rounded = x + 1
    result = log(rounded, (x - (rounded - 1)) / rounded)
    return where(rounded.equals(1), x, result)


def log_to_base(log_of_base: Fraction, x: Lanes) -> Lanes:
    k_high, k_low = split(LN2 / log_of_base, x)
    high, low = split(1 / log_of_base, x)

    def total(parts: _LogParts) -> Lanes:
        k, f, c = parts
        # Summed with its rounding error, so that the logarithm of a power of the base is whole.
        whole = k * k_high
        small = fma(c, high, fma(f + c, low, fma(k, k_low, fma(k, k_high, -whole))))
        return whole + fma(f, high, small)

    return _logarithm(x, total)


def single_log(x: Lanes) -> Lanes:
    """From a positive finite float32 to float64, to about 36 bits."""
    k, f, c = _log_parts(*_decompose_normal(x.astype(FLOAT64)), 2.0**22)
    return fma(k, float(LN2), f + c)


def _later_atanh_series(power: int) -> Fraction:
    return _atanh_series(power + 1)


def log_as_pair(x: Lanes) -> Pair:
    """For a positive finite float64, to about 64 bits: `log(1 + f)` is `2s + 2s**3/3 + ...` in pairs."""
    k, f = decompose(x)
    inverse = 1 / (f + 2)
    s = f * inverse
    twice = s + s
    s_low = fma(-s, f, f - twice) * inverse
    square, square_low = two_product(s, s)
    cube, cube_low = two_product(s, square)

    first, first_low = split(_atanh_series(0), x)
    later = approximate(_later_atanh_series, square, 0, 0.0295, 0.25)
    factor = fma(square, later, first)
    factor_low = fma(square, later, first - factor) + first_low
    tail, low = two_product(cube, factor)
    low = fma(cube, factor_low, fma(fma(s, square_low, cube_low), factor, low))
    low = fma(s_low + s_low, fma(square, square + 1, 1), low)

    ln2, ln2_low = split(LN2, x, spare_bits=11)
    fraction, lost = ordered_sum(twice, tail)
    total, also_lost = ordered_sum(k * ln2, fraction)
    return total, fma(k, ln2_low, low + lost + also_lost)


def _log_of_sum(x: Lanes, y: Lanes, log_of_base: Fraction, exponential: Callable[[Lanes], Lanes]) -> Lanes:
    """NumPy's formula. Like it, this loses relative precision where the result is near zero."""
    excess = log1p(exponential(-abs(x - y))) * float(1 / log_of_base)
    return where(x > y, x, y) + where(x.equals(y), x.like(float(LN2 / log_of_base)), excess)


def logaddexp(x: Lanes, y: Lanes) -> Lanes:
    return _log_of_sum(x, y, Fraction(1), exp)


def logaddexp2(x: Lanes, y: Lanes) -> Lanes:
    return _log_of_sum(x, y, LN2, exp2)


def _log_with_root(x: Lanes, offset: int) -> Lanes:
    """`log(x + sqrt(x**2 + offset))`, with every rounding error carried into the logarithm."""
    square, square_low = two_product(x, x)
    radicand, radicand_low = two_sum(square, x.like(offset))
    root = radicand.intrinsic("sqrt")
    total, total_low = two_sum(x, root)
    residual = fma(-root, root, radicand) + (radicand_low + square_low)
    correction = fma(total_low, root, residual * 0.5) / (root * total)
    huge = x > 1 / float(np.finfo(x.dtype).eps)
    return log(where(huge, x, total), where(huge, x.like(float(LN2)), correction))


def _odd(x: Lanes, of_size: Lanes) -> Lanes:
    """Completes an odd function that is `x` to first order."""
    return where(abs(x) < math.sqrt(np.finfo(x.dtype).eps) / 2, x, of_size.intrinsic("copysign", x))


def arcsinh(x: Lanes) -> Lanes:
    return _odd(x, _log_with_root(abs(x), 1))


def arccosh(x: Lanes) -> Lanes:
    return where(x > 1, _log_with_root(x, -1), where(x.equals(1), x.like(0), np.nan))


def arctanh(x: Lanes) -> Lanes:
    above, above_low = ordered_sum(x.like(1), abs(x))
    below, below_low = ordered_sum(x.like(1), -abs(x))
    ratio = above / below
    residual = fma(-ratio, below_low, fma(-ratio, below, above) + above_low)
    return _odd(x, log(ratio, residual / above) * 0.5)
