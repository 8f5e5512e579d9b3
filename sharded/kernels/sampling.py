"""Samplers that need a loop. Each element draws from a stream of its own, so blocks never affect a value."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.kernels.elementwise import Kernel

GOLDEN = 0x9E3779B97F4A7C15
"""2**64 over the golden ratio: consecutive multiples of it are far apart."""
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 0xD6E8FEB86659FD93))
"""The shift and the multiplier of each round of mixing. The first two are SplitMix64's."""

_CHUNK = 8192
"""Samplers hold a few dozen temporaries, which at this length come to a megabyte or two."""
_WORKSPACE = 32 * 8
"""Their bytes for each element."""
_SEARCH_BELOW = 10
"""Counts with a smaller mean are found by summing probabilities, and the others by rejection."""
_COST = 60

Floats = np.ndarray


def mix(state: Any, shift: int, multiplier: int) -> Any:
    """One invertible round over uint64, for NumPy arrays and sharded ones alike."""
    return (state ^ (state >> shift)) * multiplier


def _uniform(seeds: np.ndarray, number: int) -> Floats:
    """Each element's `number`-th draw, strictly between 0 and 1."""
    state = seeds + np.uint64(GOLDEN * (number + 1) % 2**64)
    for shift, multiplier in ROUNDS:
        state = mix(state, shift, multiplier)
    return ((state >> 12).view(np.int64) + 0.5) * 2.0**-52


def _until_accepted(
    propose: Callable[..., tuple[Floats, np.ndarray]], seeds: np.ndarray, *parameters: Floats
) -> Floats:
    result, waiting, attempt = np.empty(len(seeds)), np.arange(len(seeds)), 0
    while len(waiting):
        attempt += 1
        result[waiting], accepted = propose(seeds, 3 * attempt, *parameters)
        again = np.flatnonzero(~accepted)
        waiting, seeds, parameters = waiting[again], seeds[again], tuple(each[again] for each in parameters)
    return result


def _propose_gamma(seeds: np.ndarray, number: int, d: Floats) -> tuple[Floats, np.ndarray]:
    """Marsaglia and Tsang (2000)."""
    normal = np.sqrt(-2 * np.log(_uniform(seeds, number))) * np.cos(2 * np.pi * _uniform(seeds, number + 1))
    root = 1 + normal / np.sqrt(9 * d)
    cube = root * root * root
    bound = normal * normal / 2 + d * (1 - cube + np.log(cube))
    return d * cube, ~np.isfinite(d) | (np.log(_uniform(seeds, number + 2)) < bound)


def _log_gamma_variate(seeds: np.ndarray, shape: Floats) -> Floats:
    """As a logarithm, because variates of a small shape underflow."""
    small = shape < 1
    boosted = np.log(_until_accepted(_propose_gamma, seeds, shape + small - 1 / 3))
    return np.where(small, boosted + np.log(_uniform(seeds, 0)) / shape, boosted) if small.any() else boosted


def _stirling(k: Floats) -> Floats:
    return (k + 0.5) * np.log(k + 1) - (k + 1) + math.log(2 * math.pi) / 2


_EXACT_TAILS = np.array([math.lgamma(k + 1) for k in range(32)]) - _stirling(np.arange(32.0))


def _stirling_tail(k: Floats) -> Floats:
    """What `_stirling(k)` lacks of log(k!)."""
    square = (k + 1) * (k + 1)
    series = (1 / 12 - (1 / 360 - 1 / 1260 / square) / square) / (k + 1)
    return np.where(k < len(_EXACT_TAILS), _EXACT_TAILS.take(k.astype(np.intp), mode="clip"), series)


def _search(seeds: np.ndarray, first: Floats, rate: Floats, decline: Floats) -> Floats:
    """Inverts a distribution of counts with P(0) = first and P(k + 1) / P(k) = (rate - k * decline) / (k + 1)."""
    left, mass, counts, k = _uniform(seeds, 0), first, np.zeros(len(seeds)), 0
    while True:
        left = left - mass
        mass = mass * np.maximum(rate - k * decline, 0) / (k := k + 1)
        if not (further := (left > 0) & (mass > 1e-20)).any():
            return counts
        counts += further


def _propose_poisson(seeds: np.ndarray, number: int, mean: Floats) -> tuple[Floats, np.ndarray]:
    """Hörmann's transformed rejection (1993)."""
    u, v = _uniform(seeds, number) - 0.5, _uniform(seeds, number + 1)
    b = 0.931 + 2.53 * np.sqrt(mean)
    a, edge = -0.059 + 0.02483 * b, 0.5 - abs(u)
    k = np.floor((2 * a / edge + b) * u + mean + 0.43)
    accepted = (edge >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
    proposal, doubtful = k, np.flatnonzero(~accepted)
    k, mean, a, b, edge, v = (each[doubtful] for each in (k, mean, a, b, edge, v))
    excess = k + 1 - mean
    log_mass = excess - k * np.log1p(excess / mean) - np.log(2 * np.pi * (k + 1)) / 2 - _stirling_tail(k)
    hat = (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
    accepted[doubtful] = (k >= 0) & (np.log(v * hat) <= log_mass)
    return proposal, accepted


def _poisson(seeds: np.ndarray, mean: Floats) -> Floats:
    if not ((mean >= 0) & (mean < 2.0**63)).all():
        raise ValueError("the mean of a Poisson distribution must be between 0 and 2**63")
    counts, few = np.empty(len(seeds)), mean < _SEARCH_BELOW
    counts[few] = _search(seeds[few], np.exp(-mean[few]), mean[few], np.zeros(()))
    counts[~few] = _until_accepted(_propose_poisson, seeds[~few], mean[~few])
    return counts


def _propose_binomial(seeds: np.ndarray, number: int, n: Floats, p: Floats) -> tuple[Floats, np.ndarray]:
    """Hörmann's transformed rejection (1993), for p up to a half."""
    u, v = _uniform(seeds, number) - 0.5, _uniform(seeds, number + 1)
    spread, odds, mode = np.sqrt(n * p * (1 - p)), p / (1 - p), np.floor((n + 1) * p)
    b = 1.15 + 2.53 * spread
    a, edge = -0.0873 + 0.0248 * b + 0.01 * p, 0.5 - abs(u)
    k = np.floor((2 * a / edge + b) * u + n * p + 0.5)
    accepted = (edge >= 0.07) & (v <= 0.92 - 4.2 / b)
    proposal, doubtful = k, np.flatnonzero(~accepted)
    k, n, spread, odds, mode, a, b, edge, v = (each[doubtful] for each in (k, n, spread, odds, mode, a, b, edge, v))
    log_ratio = (
        (k - mode) * np.log(odds * (n - k + 1) / (k + 1))
        - (mode + 0.5) * np.log1p((k - mode) / (mode + 1))
        + (n - mode + 0.5) * np.log1p((k - mode) / (n - k + 1))
        + (_stirling_tail(mode) + _stirling_tail(n - mode) - _stirling_tail(k) - _stirling_tail(n - k))
    )
    hat = (2.83 + 5.1 / b) * spread / (a / (edge * edge) + b)
    accepted[doubtful] = (k >= 0) & (k <= n) & (np.log(v * hat) <= log_ratio)
    return proposal, accepted


def _binomial(seeds: np.ndarray, trials: np.ndarray, chance: Floats) -> np.ndarray:
    if not ((trials >= 0) & (chance >= 0) & (chance <= 1)).all():
        raise ValueError("a binomial distribution needs n >= 0 and p between 0 and 1")
    n, p = trials.astype(float), np.minimum(chance, 1 - chance)
    counts, few = np.empty(len(seeds), np.int64), n * p < _SEARCH_BELOW
    odds = (p / (1 - p))[few]
    counts[few] = _search(seeds[few], np.exp(n * np.log1p(-p))[few], n[few] * odds, odds)
    counts[~few] = _until_accepted(_propose_binomial, seeds[~few], n[~few], p[~few])
    return np.where(chance > 0.5, trials - counts, counts)


def _propose_von_mises(seeds: np.ndarray, number: int, kappa: Floats) -> tuple[Floats, np.ndarray]:
    """From a wrapped Cauchy distribution, as Best and Fisher (1979), in half angles so that no digits cancel."""
    excess = 1 / (np.hypot(0.5, kappa) + kappa) + 1  # twice kappa times (their r - 1)
    slope = np.sqrt(excess / (excess + 4 * kappa))
    half = np.arctan(slope * np.tan(np.pi * (_uniform(seeds, number) - 0.5)))
    c = excess / 2 + 2 * kappa * np.sin(half) ** 2
    return 2 * half, ~np.isfinite(c) | (np.log(c / _uniform(seeds, number + 1)) + 1 >= c)


def _von_mises(seeds: np.ndarray, kappa: Floats) -> Floats:
    return _until_accepted(_propose_von_mises, seeds, np.minimum(kappa, 1e300))


def _propose_zipf(seeds: np.ndarray, number: int, excess: Floats) -> tuple[Floats, np.ndarray]:
    """From a Pareto distribution that ends with int64 (Devroye, 1986)."""
    k = np.floor(np.exp(-np.log1p(_uniform(seeds, number) * np.expm1(-63 * math.log(2) * excess)) / excess))
    ratio = np.expm1(-excess * math.log(2)) / (k * np.expm1(-excess * np.log1p(1 / k)))
    return k, (k < 2.0**63) & (_uniform(seeds, number + 1) <= ratio)


def _zipf(seeds: np.ndarray, a: Floats) -> Floats:
    if not (a > 1).all():
        raise ValueError("a Zipf distribution needs a > 1")
    return _until_accepted(_propose_zipf, seeds, np.minimum(a - 1, 1e300))


def _propose_hypergeometric(
    seeds: np.ndarray, number: int, good: Floats, bad: Floats, n: Floats
) -> tuple[Floats, np.ndarray]:
    """Stadlober's ratio of uniforms (1990), for at most half of the items, of which at most half are good."""

    def log_inverse_mass(k: Floats) -> Floats | int:
        a, b, c, d = (_stirling(x) + _stirling_tail(x) for x in (k, good - k, n - k, bad - n + k))
        return a + b + c + d

    u, v = _uniform(seeds, number), _uniform(seeds, number + 1) - 0.5
    total = np.maximum(good + bad, 2)
    variance = n * (good / total) * (bad / total) * (total - n) / (total - 1)
    width = np.sqrt(8 / math.e * (variance + 0.5)) + 3 - math.sqrt(12 / math.e)
    k, mode = np.floor(n * good / total + 0.5 + width * v / u), np.floor((n + 1) * (good + 1) / (total + 2))
    possible = np.clip(k, 0, np.minimum(n, good))
    return k, (k == possible) & (2 * np.log(u) <= log_inverse_mass(mode) - log_inverse_mass(possible))


def _hypergeometric(seeds: np.ndarray, good: np.ndarray, bad: np.ndarray, n: np.ndarray) -> Floats:
    if not ((good >= 0) & (bad >= 0) & (n >= 0) & (n <= good + bad)).all():
        raise ValueError("a hypergeometric distribution needs counts that are not negative, and enough items to take")
    taken = np.minimum(n, good + bad - n)
    smaller = (np.minimum(good, bad), np.maximum(good, bad), taken)
    counts = _until_accepted(_propose_hypergeometric, seeds, *(each.astype(float) for each in smaller))
    counts = np.where(good > bad, taken - counts, counts)
    return np.where(taken < n, good - counts, counts)


@dataclass(frozen=True)
class _Sampler:
    sample: Callable[..., np.ndarray]

    def __call__(self, *operands: np.ndarray, out: np.ndarray) -> None:
        flat = [np.broadcast_to(x, out.shape).ravel() for x in operands]
        result = np.empty(out.size, out.dtype)
        with np.errstate(all="ignore"):  # proposals outside the support give NaN, and are rejected
            for start in range(0, out.size, _CHUNK):
                result[start : start + _CHUNK] = self.sample(*(x[start : start + _CHUNK] for x in flat))
        out[...] = result.reshape(out.shape)


# Each takes uint64 seeds and then the parameters.
LOG_GAMMA_VARIATE = Kernel("log_gamma_variate", _Sampler(_log_gamma_variate), _COST, workspace=_WORKSPACE)
POISSON_VARIATE = Kernel("poisson_variate", _Sampler(_poisson), _COST, workspace=_WORKSPACE)
BINOMIAL_VARIATE = Kernel("binomial_variate", _Sampler(_binomial), _COST, workspace=_WORKSPACE)
HYPERGEOMETRIC_VARIATE = Kernel("hypergeometric_variate", _Sampler(_hypergeometric), _COST, workspace=_WORKSPACE)
VON_MISES_VARIATE = Kernel("von_mises_variate", _Sampler(_von_mises), _COST, workspace=_WORKSPACE)
ZIPF_VARIATE = Kernel("zipf_variate", _Sampler(_zipf), _COST, workspace=_WORKSPACE)
