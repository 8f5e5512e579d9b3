"""The arithmetic of a binned sum, after Demmel and Nguyen, written once for NumPy's arrays and for SIMD lanes.

The exponents are cut into fixed *bins* of 48 bits, and a term into a signed integer *digit* for each bin. A sum keeps
the totals of three bins, from the *level* of its largest term down. No digit depends on the other terms, and nothing
passes between bins before the end, so those totals are the same for every order.

A state is the level, the totals, and for a long sum what each total has carried out of its 48 bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Parts = Sequence[Any]

FLOAT64, INT64, LEVEL = np.dtype(np.float64), np.dtype(np.int64), np.dtype(np.int8)
BINS, BITS = 3, 48
MOST_UNCARRIED = 1 << 15
"""So many digits add up inside an int64."""
LARGEST = 2.0 ** (BITS - 1)
"""A scaled term of this size needs a higher level."""
_LOWEST_UNIT = -984
"""The exponent of the top bin at level 0. Its last bin holds every subnormal, and no level ends near 1."""
_NOT_FINITE = 44
"""A level that drops all finite terms. Its first bin counts +inf, its second -inf, and both count NaN."""
_ARRAYS = (np.ndarray, np.generic)
_ROUNDERS = [1.5 * 2.0 ** (52 - BITS * at) for at in range(BINS)]
"""Adding one rounds to a bin's unit, and leaves the digit in the low bits."""
BIASES = [int(np.float64(rounder).view(INT64)) for rounder in _ROUNDERS]


def _where(condition: Any, x: Any, y: Any) -> Any:
    return np.where(condition, x, y) if isinstance(condition, _ARRAYS) else condition.select(x, y)


def if_any(condition: Any, then: Callable[[], Parts], otherwise: Parts) -> Parts:
    """The two must agree where the condition does not hold."""
    if isinstance(condition, _ARRAYS):
        return then() if condition.any() else otherwise
    return condition.code.if_any_of(condition, then, lambda: otherwise)


def larger(a: Any, b: Any) -> Any:
    return _where(a > b, a, b)


def level_of(x: Any) -> Any:
    """The lowest at which a float64 scales to less than `LARGEST`."""
    exponent, first = x.view(INT64) >> 52 & 2047, _LOWEST_UNIT + 1022
    level = _where(exponent > first, exponent - first, 0) * (2**20 // BITS + 1) >> 20
    return _where(exponent < 2047, level, _NOT_FINITE)


def scale_of(level: Any) -> Any:
    """What makes the unit of the top bin 1."""
    return _where(level < _NOT_FINITE, 1023 - _LOWEST_UNIT - level * BITS << 52, 0).view(FLOAT64)


def scaled(x: Any, scale: Any) -> Any:
    """With what is not finite as the digits that count it."""
    product, second = x * scale, 2.0**-BITS
    return _where(x >= np.inf, 1, _where(x <= -np.inf, second, _where(abs(x) < np.inf, product, 1 + second)))


def biased_digits(rest: Any) -> Parts:
    """Of a scaled term, each plus its one of `BIASES`. Totals of them may wrap around."""
    digits = []
    for rounder in _ROUNDERS:
        digits.append((rounded := rest + rounder).view(INT64))
        if len(digits) < BINS:
            rest = rest - (rounded - rounder)
    return digits


def raised(totals: Parts, rise: Any) -> Parts:
    """The totals of the bins, seen from a level that is higher by `rise`."""
    for least in range(BINS):
        moves = rise > least
        totals = [*totals[:least], *(_where(moves, a, b) for a, b in zip([0, *totals[least:]], totals[least:]))]
    return totals


def merged(*parts: Any) -> Parts:
    """Takes the parts of two states, one after the other."""
    size = len(parts) // 2
    parts = tuple(part if at % size else part.astype(INT64) for at, part in enumerate(parts))

    def aligned() -> Parts:
        level, result = larger(parts[0], parts[size]), []
        for own, *totals in (parts[:size], parts[size:]):
            rise = level - own
            result += [level, *(x for at in range(0, size - 1, BINS) for x in raised(totals[at : at + BINS], rise))]
        return result

    both = if_any((parts[0] ^ parts[size]) > 0, aligned, parts)
    totals = [a + b for a, b in zip(both[1:size], both[size + 1 :])]
    if not (carried := totals[BINS:]):
        return [both[0], *totals]
    return [both[0], *(x & 2**BITS - 1 for x in totals[:BINS]), *(own + (x >> BITS) for own, x in zip(carried, totals))]


def _two_sum(x: Any, y: Any) -> Parts:
    """The rounded sum and what it lost, if the first is zero or the larger."""
    total = x + y
    return total, y - (total - x)


def finished(level: Any, *totals: Any) -> Parts:
    """The one float64 that a state comes to. Its digits are first made unique, however the totals were carried."""
    carry: Any = 0
    level, carried, digits = level.astype(INT64), totals[BINS:], []
    for at in reversed(range(BINS)):
        total = totals[at] + carry
        carry = total + 2 ** (BITS - 1) >> BITS
        digits.append((total - (carry << BITS)).astype(FLOAT64) * 2.0 ** (-BITS * at))
        carry = carry + carried[at] if carried else carry
    low, low_lost = _two_sum(digits[1], digits[0])
    high, high_lost = _two_sum(carry.astype(FLOAT64) * 2.0**BITS, digits[2])
    total, lost = _two_sum(high, low)
    value = (total + (lost + (high_lost + low_lost))) * (level * BITS + (1023 + _LOWEST_UNIT) << 52).view(FLOAT64)

    def with_infinities() -> Parts:
        above, below = ((totals[at] | carried[at] if carried else totals[at]) > 0 for at in range(2))
        special = _where(above & below, np.nan, _where(above, np.inf, _where(below, -np.inf, value)))
        return [_where(level < _NOT_FINITE, value, special)]

    return if_any(level >= _NOT_FINITE, with_infinities, [value])
