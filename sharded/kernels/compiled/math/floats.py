"""What the SIMD functions share: constants in two parts, exact products and sums, and powers of two."""

from __future__ import annotations

import math
from decimal import Context
from fractions import Fraction

import numpy as np

from sharded.kernels.compiled.ir import Lanes, fma, where

LN2, LN10 = (Fraction(Context(prec=50).ln(base)) for base in (2, 10))
HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510") / 2

Pair = tuple[Lanes, Lanes]
"""A number to about twice the precision, as a sum whose second term is small."""


def split(constant: Fraction, x: Lanes, spare_bits: int = 0) -> tuple[float, float]:
    """The nearest number of `x`'s type whose product with an integer of `spare_bits` is exact, and the rest."""
    unit = Fraction(2) ** (math.frexp(constant)[1] - np.finfo(x.dtype).nmant - 1 + spare_bits)
    high = round(constant / unit) * unit
    return float(high), float(constant - high)


def ordered_sum(larger: Lanes, smaller: Lanes) -> Pair:
    """As `two_sum` in half the steps. The first term may also be zero."""
    total = larger + smaller
    return total, smaller - (total - larger)


def two_product(x: Lanes, y: Lanes) -> Pair:
    """The rounded product, and exactly what the rounding lost."""
    product = x * y
    return product, fma(x, y, -product)


def clamp(x: Lanes, low: float, high: float) -> Lanes:
    """Lets NaN through."""
    x = where(x < low, x.like(low), x)
    return where(x > high, x.like(high), x)


def nearest_integer(x: Lanes, factor: float) -> tuple[Lanes, Lanes]:
    """`x * factor` rounded: as a float, and in the low bits of an integer."""
    shifter = 1.5 * 2.0 ** np.finfo(x.dtype).nmant
    shifted = fma(x, factor, shifter)
    return shifted - shifter, shifted.bits()


def power_of_two(exponent: Lanes, dtype: np.dtype, offset: int = 0) -> Lanes:
    info = np.finfo(dtype)
    return ((exponent + (info.maxexp - 1 + offset)) << info.nmant).view(dtype)


def scale(x: Lanes, exponent: Lanes) -> Lanes:
    """`x * 2**exponent` in two steps, which reach the subnormals and infinity."""
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)
