"""Monoids in SIMD form.

A short *strip* of vectors is accumulated in registers, lane by lane, and closed to a state of the monoid,
which is then merged into the state in memory. There, sums and means carry a *residual*, what rounding
has lost so far, so that their error does not grow with the number of strips.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from sharded.kernels.binned_sums import bins
from sharded.kernels.binned_sums.monoid import BinnedSum
from sharded.kernels.compiled.arithmetic import OPERATIONS
from sharded.kernels.compiled.ir import (
    BOOL,
    FLOAT64,
    INT64,
    Code,
    Lanes,
    fma,
    is_representable,
    two_sum,
    where,
)
from sharded.kernels.dtypes import BFLOAT16, kind_of, working_dtype
from sharded.kernels.magnitudes import ABOVE_ONE, BoundedTotal, Product
from sharded.kernels.monoids import ArgExtremum, Monoid, UfuncMonoid, Variance, neutral

Parts = Sequence[Lanes]

_LARGEST = {"maximum": True, "fmax": True, "minimum": False, "fmin": False}


class LaneFold(ABC):
    """Emits the code of one monoid, for a state in each lane."""

    has_residual = False
    is_indexed = False
    resumes = False

    def __init__(self, monoid: Monoid, identity: Sequence[Any]) -> None:
        self.identity = identity
        self.dtypes = monoid.state_dtypes

    def begin(self, code: Code, width: int) -> Parts:
        """The accumulators of an empty strip."""
        return [code.constant(number, working_dtype(dtype), width) for number, dtype in zip(self.identity, self.dtypes)]

    def resume(self, held: Lanes) -> Parts:
        """For a fold that `resumes`: the same, given the first part of the state that it will be merged into."""
        raise NotImplementedError

    @abstractmethod
    def step(self, strip: Parts, operands: Parts, counter: Lanes) -> Parts: ...

    def close(self, strip: Parts, steps: Lanes, index: Parts) -> Parts:
        """The state of a strip. An indexed fold gets each lane's first index and the step to the next."""
        return strip

    @abstractmethod
    def merge(self, a: Parts, b: Parts) -> Parts:
        """If `a` ends with a residual, so does the result."""


def _integer_like(dtype: np.dtype) -> np.dtype:
    """Masks and counters of this type line up with the lanes of `dtype`, without shuffles."""
    return np.dtype(f"i{dtype.itemsize}")


def _add_carrying(total: Lanes, term: Lanes, residual: Parts) -> Parts:
    if not residual:
        return [total + term]
    total, lost = two_sum(total, term + residual[0])
    return [total, where(lost.isnan(), lost.like(0), lost)]


class _Plain(LaneFold):
    def __init__(self, monoid: UfuncMonoid) -> None:
        super().__init__(monoid, [neutral(monoid.ufunc, monoid.dtype)])
        self._operation = OPERATIONS[monoid.ufunc.__name__][1]

    def step(self, strip: Parts, operands: Parts, counter: Lanes) -> Parts:
        return self.merge(strip, [operands[0].astype(strip[0].dtype)])

    def merge(self, a: Parts, b: Parts) -> Parts:
        return [self._operation(a[0], b[0])]


class _FloatSum(_Plain):
    has_residual = True

    def merge(self, a: Parts, b: Parts) -> Parts:
        return _add_carrying(a[0], b[0], a[1:])


class _BinnedSum(LaneFold):
    """A strip has a level, its scale, and the totals of the biased digits. It seldom leaves its first level."""

    resumes = True

    def __init__(self, monoid: BinnedSum) -> None:
        super().__init__(monoid, [0] * len(monoid.state_dtypes))

    def begin(self, code: Code, width: int) -> Parts:
        return self.resume(code.constant(0, INT64, width))

    def resume(self, held: Lanes) -> Parts:
        level = held.astype(INT64)
        return [level, bins.scale_of(level), *[level.like(0)] * bins.BINS]

    def step(self, strip: Parts, operands: Parts, counter: Lanes) -> Parts:
        x = operands[0].astype(FLOAT64)

        def raised() -> Parts:
            level = bins.larger(strip[0], bins.level_of(x))
            scale = bins.scale_of(level)

            def moved() -> Parts:
                return self._biased(bins.raised(self._biased(strip[2:], -counter), level - strip[0]), counter)

            (term,) = bins.if_any(~x.isfinite(), lambda: [bins.scaled(x, scale)], [x * scale])
            return [term, level, scale, *bins.if_any((counter > 0).splat(1), moved, strip[2:])]

        term = x * strip[1]
        term, level, scale, *totals = bins.if_any(~(abs(term) < bins.LARGEST), raised, [term, *strip])
        return [level, scale, *(total + digit for total, digit in zip(totals, bins.biased_digits(term)))]

    @staticmethod
    def _biased(totals: Parts, times: Lanes) -> Parts:
        return [total + (times * bias).splat(total.width) for total, bias in zip(totals, bins.BIASES)]

    def close(self, strip: Parts, steps: Lanes, index: Parts) -> Parts:
        state = [strip[0], *self._biased(strip[2:], -steps)]
        return state + [strip[0].like(0)] * (len(self.dtypes) - len(state))

    def merge(self, a: Parts, b: Parts) -> Parts:
        return bins.merged(*a, *b)


def _split(x: Lanes) -> Parts:
    """A float64 as a mantissa below 4 and an exponent. Zeros, infinities and NaNs stay as they are."""
    field = x.view(INT64) >> 52 & 2047
    field = where(field < 2045, field, 2045)
    return [x * (2046 - field << 52).view(FLOAT64), field - 1023]


class _Product(LaneFold):
    def __init__(self, monoid: Product) -> None:
        super().__init__(monoid, [1, 0])

    def step(self, strip: Parts, operands: Parts, counter: Lanes) -> Parts:
        x, exponent = operands[0].astype(FLOAT64), strip[1]
        if operands[0].dtype == FLOAT64:  # a subnormal number has no exponent of its own
            is_subnormal = abs(x) < np.finfo(FLOAT64).smallest_normal
            x, exponent = where(is_subnormal, x * 2.0**52, x), where(is_subnormal, exponent - 52, exponent)
        mantissa, own = _split(x)
        return [strip[0] * mantissa, exponent + own]

    def merge(self, a: Parts, b: Parts) -> Parts:
        mantissa, exponent = _split(a[0] * b[0])
        return [mantissa, a[1] + b[1] + exponent]


class _BoundedTotal(LaneFold):
    """It needs no residual, since the scan that goes on from it rounds at every step."""

    def __init__(self, monoid: BoundedTotal) -> None:
        super().__init__(monoid, [monoid.ufunc.identity] * 2)
        self._ufunc = monoid.ufunc

    def step(self, strip: Parts, operands: Parts, counter: Lanes) -> Parts:
        x = operands[0].astype(FLOAT64)
        size = abs(x)
        if self._ufunc is np.multiply:
            size = where(size <= 1, where(x < 0, x.like(ABOVE_ONE), x.like(1)), size)
        return self.merge(strip, [x, size])

    def merge(self, a: Parts, b: Parts) -> Parts:
        return list(map(OPERATIONS[self._ufunc.__name__][1], a, b))


class _FloatExtremum(_Plain):
    """Within a strip, NaN is tracked apart from the extremum, which takes fewer instructions."""

    def __init__(self, monoid: UfuncMonoid) -> None:
        self._largest = _LARGEST[monoid.ufunc.__name__]
        self._skips_nan = monoid.ufunc in (np.fmax, np.fmin)
        super().__init__(monoid)

    def begin(self, code: Code, width: int) -> Parts:
        dtype = working_dtype(self.dtypes[0])
        best = code.constant(-np.inf if self._largest else np.inf, dtype, width)
        return [best, code.constant(-self._skips_nan, _integer_like(dtype), width)]

    def step(self, strip: Parts, operands: Parts, counter: Lanes) -> Parts:
        (best, gives_nan), (x,) = strip, operands
        is_nan = x.isnan().convert("sext", gives_nan.dtype)
        best = where(x > best if self._largest else x < best, x, best)
        return [best, gives_nan & is_nan if self._skips_nan else gives_nan | is_nan]

    def close(self, strip: Parts, steps: Lanes, index: Parts) -> Parts:
        return [where(strip[1] >= 0, strip[0], np.nan)]


class _Variance(LaneFold):
    """A strip sums deviations from its first element, which is close enough to the mean of so few."""

    has_residual = True

    def __init__(self, monoid: Variance, masked: bool) -> None:
        super().__init__(monoid, [0, 0, 0])
        self._masked = masked

    def begin(self, code: Code, width: int) -> Parts:
        return [code.constant(0, FLOAT64, width)] * (3 + self._masked)

    def step(self, strip: Parts, operands: Parts, counter: Lanes) -> Parts:
        origin, total, squares, *count = strip
        x = operands[0].astype(FLOAT64)
        if self._masked:
            x = where(operands[1], x, origin)
            origin = where(count[0].equals(0), x, origin)
            count = [count[0] + operands[1].astype(FLOAT64)]
        else:
            origin = where(counter.splat(x.width).equals(0), x, origin)
        deviation = x - origin
        return [origin, total + deviation, fma(deviation, deviation, squares), *count]

    def close(self, strip: Parts, steps: Lanes, index: Parts) -> Parts:
        origin, total, squares = strip[:3]
        if self._masked:
            count = strip[3]
            offset = total / where(count > 1, count, 1)
        else:
            count = steps.astype(FLOAT64).splat(total.width)
            offset = total * (1 / count)
        overflowed = squares.equals(np.inf) & total.isfinite()
        return [count, origin + offset, where(overflowed, squares, fma(-total, offset, squares))]

    def merge(self, a: Parts, b: Parts) -> Parts:
        count, mean, squares, *residual = a
        together = count + b[0]
        share = b[0] / where(together > 1, together, 1)
        delta = b[1] - mean - residual[0] if residual else b[1] - mean
        mean, *residual = _add_carrying(mean, delta * share, residual)
        return [together, mean, fma(delta, delta * (count * share), squares + b[2]), *residual]


class _ArgExtremum(LaneFold):
    is_indexed = True

    def __init__(self, monoid: ArgExtremum) -> None:
        weakest = neutral(np.maximum if monoid.largest else np.minimum, monoid.operand_dtype)
        super().__init__(monoid, [weakest, np.iinfo(INT64).max])
        self._largest = monoid.largest

    def _beats(self, rival: Lanes, best: Lanes) -> Lanes:
        return ~(rival <= best if self._largest else rival >= best) & best.equals(best)

    def begin(self, code: Code, width: int) -> Parts:
        dtype = working_dtype(self.dtypes[0])
        return [code.constant(self.identity[0], dtype, width), code.constant(0, _integer_like(dtype), width)]

    def step(self, strip: Parts, operands: Parts, counter: Lanes) -> Parts:
        (best, at), (x,) = strip, operands
        wins = self._beats(x, best)
        return [where(wins, x, best), where(wins, counter.astype(at.dtype).splat(x.width), at)]

    def close(self, strip: Parts, steps: Lanes, index: Parts) -> Parts:
        return [strip[0], index[0] + strip[1].astype(INT64) * index[1]]

    def merge(self, a: Parts, b: Parts) -> Parts:
        wins = self._beats(b[0], a[0]) | (~self._beats(a[0], b[0]) & (b[1] < a[1]))
        return [where(wins, b[0], a[0]), where(wins, b[1], a[1])]


def _ufunc_fold(monoid: UfuncMonoid) -> LaneFold | None:
    name, dtype = monoid.ufunc.__name__, monoid.dtype
    if name in _LARGEST:
        return _FloatExtremum(monoid) if kind_of(dtype) == "f" else _Plain(monoid)
    if monoid.ufunc is np.add and kind_of(dtype) == "f":
        return _FloatSum(monoid)
    if name not in OPERATIONS or monoid.ufunc.identity is None or (name.startswith("logical") and dtype != BOOL):
        return None
    return _Plain(monoid)


def lane_fold(monoid: Monoid, operands: Sequence[np.dtype]) -> LaneFold | None:
    """The SIMD form of a monoid, if it has one for these types."""
    if not all(is_representable(dtype) or dtype == BFLOAT16 for dtype in (*operands, *monoid.state_dtypes)):
        return None
    if isinstance(monoid, Variance):
        return _Variance(monoid, masked=len(operands) > 1)
    if isinstance(monoid, BinnedSum):
        return _BinnedSum(monoid)
    if isinstance(monoid, Product):
        return _Product(monoid)
    if isinstance(monoid, BoundedTotal):
        return _BoundedTotal(monoid)
    if isinstance(monoid, ArgExtremum):
        return _ArgExtremum(monoid)
    return _ufunc_fold(monoid) if isinstance(monoid, UfuncMonoid) else None
