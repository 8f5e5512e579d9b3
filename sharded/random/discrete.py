"""Distributions over the integers."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from sharded.array import Array
from sharded.kernels.sampling import BINOMIAL_VARIATE, HYPERGEOMETRIC_VARIATE, POISSON_VARIATE, ZIPF_VARIATE
from sharded.ops.base.array_steps import converted, joined, placed, replaced, reshaped, stretched
from sharded.ops.base.joining import stack
from sharded.ops.base.operands import ArrayLike, DTypeLike, as_array, as_dtype
from sharded.ops.base.ufuncs import ceil, exp, floor, log1p, maximum, minimum
from sharded.ops.manipulation.padding import pad
from sharded.random.continuous import gamma_variates, positive
from sharded.random.streams import WORD, Draw, Stream, parameter, refuse

_LOW_HALF = 2**32 - 1
_LARGEST_MEAN = 2.0**63 - 10 * 2.0**31.5
"""Ten standard deviations below the limit of int64."""


def _high_product(a: Array, b: Array) -> Array:
    """The upper 64 bits of the 128-bit product."""
    a_high, a_low, b_high, b_low = a >> 32, a & _LOW_HALF, b >> 32, b & _LOW_HALF
    middle = a_high * b_low + ((a_low * b_low) >> 32)
    return a_high * b_high + (middle >> 32) + ((a_low * b_high + (middle & _LOW_HALF)) >> 32)


def _up_to(draw: Draw, largest: Any) -> Array:
    """Integers from 0 to `largest`, by scaling a random fraction with at least 32 more bits than the range has."""
    bits = draw.bits()
    if not isinstance(largest, Array) and (largest < _LOW_HALF).all():
        count = largest + 1
        return ((bits >> 32) * count + (((bits & _LOW_HALF) * count) >> 32)) >> 32
    count = as_array(largest) + 1
    low = bits * count
    carry = low + _high_product(draw.bits(), count) < low
    return replaced(_high_product(bits, count) + carry, count == 0, bits)


def _bound(value: ArrayLike) -> Any:
    """An integer array. Python's integers stay exact, since a bound may lie just outside every dtype."""
    bound = parameter(value, None)
    if isinstance(bound, Array):
        return bound if bound.dtype.kind in "iu" else converted(bound, np.int64)
    if bound.dtype.kind in "iu" and bound.ndim:
        return bound
    return np.asarray(np.frompyfunc(int, 1, 1)(np.array(value, object)), object)


def _as_word(bound: Any, shift: int = 0) -> Any:
    """`bound - shift` modulo 2**64."""
    if bound.dtype == object:
        return np.asarray((bound - shift) % 2**64).astype(WORD)
    return bound.astype(WORD) - shift


def _probability(p: ArrayLike, allow_zero: bool) -> Any:
    p = parameter(p)
    refuse(~((p >= 0 if allow_zero else p > 0) & (p <= 1)), f"p {'<' if allow_zero else '<='} 0, p > 1 or p is NaN")
    return p


class Discrete(Stream):
    """The methods of `Generator` that give integers."""

    def integers(
        self,
        low: ArrayLike,
        high: ArrayLike = None,
        size: Any = None,
        dtype: DTypeLike = np.int64,
        endpoint: bool = False,
        *,
        device: Any = None,
    ) -> Array:
        """Uniform in [low, high), or [low, high] with `endpoint`. With one bound, from 0 up to that."""
        dtype = as_dtype(dtype)
        if dtype.kind not in "biu":
            raise TypeError(f"Unsupported dtype {dtype!r} for integers")
        low, high = map(_bound, (0, low) if high is None else (low, high))
        excluded = int(not endpoint)
        if size is not None and 0 in np.atleast_1d(size):
            draw = self._draw(size, device, dtype=dtype)
            return draw.result(draw.bits())
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        refuse(low < least, f"low is out of bounds for {dtype}")
        refuse(high > most + excluded, f"high is out of bounds for {dtype}")
        exact = [each.tolist() if each.dtype == object else each for each in (low, high)]
        if not any(isinstance(each, Array) for each in exact):
            exact = [low, high]
        refuse(exact[0] > exact[1] if endpoint else exact[0] >= exact[1], "low > high" if endpoint else "low >= high")
        draw = self._draw(size, device, low, high, dtype=dtype)
        with np.errstate(over="ignore"):
            first = _as_word(low)
            largest = _as_word(high, excluded) - first
        return draw.result(_up_to(draw, largest) + first)

    def bytes(self, length: int) -> bytes:
        """Random bytes, on the driver."""
        return np.asarray(self.integers(256, size=operator.index(length), dtype=np.uint8)).tobytes()

    def geometric(self, p: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """The number of trials up to the first success."""
        p = _probability(p, allow_zero=False)
        draw = self._draw(size, device, p, dtype=np.int64)
        certain = p == 1
        trials = replaced(ceil(draw.exponential() / -log1p(certain / 2 - p)), certain, 1)
        return draw.result(minimum(maximum(trials, 1), np.nextafter(2.0**63, 0)))

    def poisson(self, lam: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Array:
        """The number of events in an interval, with mean `lam`."""
        lam = parameter(lam)
        refuse(~((lam >= 0) & (lam <= _LARGEST_MEAN)), "lam < 0, lam is NaN or lam is too large")
        draw = self._draw(size, device, lam, dtype=np.int64)
        return draw.result(draw.sample(POISSON_VARIATE, np.int64, lam))

    def binomial(self, n: ArrayLike, p: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """The number of successes in `n` trials."""
        n, p = parameter(int(n) if isinstance(n, float) else n, np.int64), _probability(p, allow_zero=True)
        refuse(n < 0, "n < 0")
        draw = self._draw(size, device, n, p, dtype=np.int64)
        return draw.result(draw.sample(BINOMIAL_VARIATE, np.int64, n, p))

    def multinomial(self, n: ArrayLike, pvals: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """How often each outcome occurs in `n` trials, along a new last axis. The last takes the probability left."""
        n, pvals = parameter(n, np.int64), _probability(pvals, allow_zero=True)
        if not pvals.ndim or not pvals.shape[-1]:
            raise ValueError(f"pvals must have a last axis of length 1 or more, not shape {pvals.shape}")
        refuse(n < 0, "n < 0")
        refuse(pvals[..., :-1].sum(-1) > 1 + 1e-12, "sum(pvals[:-1]) > 1.0")
        batch = self._draw(size, None, n, pvals[..., 0]).shape
        outcomes, weights = pvals.shape[-1], as_array(pvals)[..., :-1]
        weights = joined([weights, maximum(1 - weights.sum(-1, keepdims=True), 0)], pvals.ndim - 1)
        levels = (outcomes - 1).bit_length()
        weights = pad(weights, {-1: (0, 2**levels - outcomes)})
        counts = stretched(as_array(n)[..., None], (*batch, 1))
        for level in range(levels):  # each group of outcomes splits its trials between its halves
            halves = reshaped(weights, (*pvals.shape[:-1], 2**level, 2, 2 ** (levels - level - 1))).sum(-1)
            total = halves.sum(-1)
            share = halves[..., 0] / replaced(total, total == 0, 1)
            first = self._draw(counts.shape, None, counts).sample(BINOMIAL_VARIATE, np.int64, counts, share)
            counts = reshaped(stack([first, counts - first], -1), (*batch, 2 ** (level + 1)))
        return placed(counts[..., :outcomes], device)

    def negative_binomial(self, n: ArrayLike, p: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """The number of failures before the `n`-th success."""
        n, p = positive(n, "n"), _probability(p, allow_zero=False)
        odds = (1 - p) / p
        refuse(~(odds * (n + 10 * n**0.5) <= _LARGEST_MEAN), "n is NaN, n too large or p too small")
        draw = self._draw(size, device, n, p, dtype=np.int64)
        return draw.result(draw.sample(POISSON_VARIATE, np.int64, gamma_variates(draw, n) * odds))

    def hypergeometric(
        self, ngood: ArrayLike, nbad: ArrayLike, nsample: ArrayLike, size: Any = None, *, device: Any = None
    ) -> Array:
        """The number of good items among `nsample` that are taken without replacement."""
        ngood, nbad, nsample = (parameter(each, np.int64) for each in (ngood, nbad, nsample))
        refuse((ngood < 0) | (nbad < 0) | (nsample < 0), "ngood, nbad and nsample must not be negative")
        refuse((ngood >= 10**9) | (nbad >= 10**9), "both ngood and nbad must be less than 1000000000")
        refuse(ngood + nbad < nsample, "ngood + nbad < nsample")
        draw = self._draw(size, device, ngood, nbad, nsample, dtype=np.int64)
        return draw.result(draw.sample(HYPERGEOMETRIC_VARIATE, np.int64, ngood, nbad, nsample))

    def logseries(self, p: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """Counts from 1, with probabilities in proportion to `p ** k / k`."""
        p = parameter(p)
        refuse(~((p >= 0) & (p < 1)), "p < 0, p >= 1 or p is NaN")
        draw = self._draw(size, device, p, dtype=np.int64)
        success = exp(draw.open_uniform() * log1p(-p))  # geometric, with a chance that is itself drawn (Kemp, 1981)
        return draw.result(floor(draw.exponential() / -log1p(-minimum(success, 1 - 2.0**-53)) * (success < 1)) + 1)

    def zipf(self, a: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """Counts from 1, with probabilities in proportion to `k ** -a`."""
        a = parameter(a)
        refuse(~(a > 1), "a <= 1 or a is NaN")
        draw = self._draw(size, device, a, dtype=np.int64)
        return draw.result(draw.sample(ZIPF_VARIATE, np.int64, a))
