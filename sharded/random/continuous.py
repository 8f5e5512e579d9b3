"""Distributions over the real numbers."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from sharded.array import Array, node_of
from sharded.kernels.dtypes import is_ml_float
from sharded.kernels.sampling import LOG_GAMMA_VARIATE, POISSON_VARIATE, VON_MISES_VARIATE
from sharded.ops.base.array_steps import placed, replaced, reshaped
from sharded.ops.base.operands import ArrayLike, DTypeLike, as_array, as_shape, check_out, deliver
from sharded.ops.base.ufuncs import exp, expm1, log, maximum, sqrt, tan
from sharded.random.streams import DOUBLE, Draw, Stream, batch_shape, parameter, refuse


def not_negative(value: ArrayLike, name: str) -> Any:
    value = parameter(value)
    refuse(value < 0, f"{name} < 0")
    return value


def positive(value: ArrayLike, name: str) -> Any:
    value = parameter(value)
    refuse(value <= 0, f"{name} <= 0")
    return value


def _log_gamma_variates(draw: Draw, shape: Any) -> Array:
    return draw.sample(LOG_GAMMA_VARIATE, DOUBLE, shape)


def gamma_variates(draw: Draw, shape: Any) -> Array:
    return exp(_log_gamma_variates(draw, shape))


def _mean_square(draw: Draw, df: Any) -> Array:
    """A chi-square variate over its degrees of freedom."""
    return gamma_variates(draw, df / 2) / (df / 2)


def _noncentral_squares(draw: Draw, df: Any, nonc: Any) -> Array:
    """A chi-square variate with twice a Poisson count more degrees of freedom."""
    return 2 * gamma_variates(draw, draw.sample(POISSON_VARIATE, DOUBLE, nonc / 2) + df / 2)


class Continuous(Stream):
    """The methods of `Generator` that give floats."""

    def _standard(
        self, sample: Callable[[Draw], Array], size: Any, dtype: DTypeLike, out: Any, device: Any, *parameters: Any
    ) -> Array:
        if np.dtype(dtype) not in (np.float32, np.float64) and not is_ml_float(np.dtype(dtype)):
            raise TypeError(f"Unsupported dtype {np.dtype(dtype)!r}: use float32, float64 or bfloat16")
        if out is not None:
            if check_out(out).dtype != dtype:
                raise TypeError(f"Supplied output array has the wrong type. Expected {dtype}, got {out.dtype}")
            if size is not None and as_shape(size) != out.shape:
                raise ValueError("size must match out.shape when used together")
            size = out.shape
        draw = self._draw(size, device, *parameters, dtype=dtype)
        return deliver(node_of(draw.result(sample(draw))), out)

    def random(self, size: Any = None, dtype: DTypeLike = np.float64, out: Any = None, *, device: Any = None) -> Array:
        """Uniform in [0, 1)."""
        return self._standard(lambda draw: draw.uniform(draw.dtype), size, dtype, out, device)

    def standard_normal(
        self, size: Any = None, dtype: DTypeLike = np.float64, out: Any = None, *, device: Any = None
    ) -> Array:
        """Normal, with mean 0 and standard deviation 1."""
        return self._standard(Draw.normal, size, dtype, out, device)

    def standard_exponential(
        self,
        size: Any = None,
        dtype: DTypeLike = np.float64,
        method: str = "zig",
        out: Any = None,
        *,
        device: Any = None,
    ) -> Array:
        """Exponential, with mean 1. Every `method` gives the same values."""
        return self._standard(Draw.exponential, size, dtype, out, device)

    def standard_gamma(
        self, shape: ArrayLike, size: Any = None, dtype: DTypeLike = np.float64, out: Any = None, *, device: Any = None
    ) -> Array:
        """Gamma, with scale 1."""
        shape = not_negative(shape, "shape")
        return self._standard(lambda draw: gamma_variates(draw, shape), size, dtype, out, device, shape)

    def _shifted(self, sample: Callable[[Draw], Array], loc: Any, scale: Any, size: Any, device: Any) -> Array:
        loc, scale = parameter(loc), not_negative(scale, "scale")
        draw = self._draw(size, device, loc, scale)
        return draw.result(sample(draw) * scale + loc)

    def _between(self, low: ArrayLike, high: ArrayLike, size: Any, device: Any, ascending: bool = False) -> Array:
        low = parameter(low)
        width = parameter(high) - low
        refuse(~(abs(width) < math.inf), "high - low range exceeds valid bounds", OverflowError)
        draw = self._draw(size, device, low, not_negative(width, "high - low") if ascending else width)
        return draw.result(draw.uniform() * width + low)

    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Array:
        """Uniform in [low, high)."""
        return self._between(low, high, size, device, ascending=True)

    def normal(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Array:
        """Normal, with mean `loc` and standard deviation `scale`."""
        return self._shifted(Draw.normal, loc, scale, size, device)

    def lognormal(
        self, mean: ArrayLike = 0.0, sigma: ArrayLike = 1.0, size: Any = None, *, device: Any = None
    ) -> Array:
        """The exponential of a normal variate."""
        return exp(self.normal(mean, not_negative(sigma, "sigma"), size, device=device))

    def exponential(self, scale: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Array:
        """Exponential, with mean `scale`."""
        return self._shifted(Draw.exponential, 0.0, scale, size, device)

    def laplace(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Array:
        """Exponential on either side of `loc`."""
        return self._shifted(lambda draw: log(draw.open_uniform() / draw.open_uniform()), loc, scale, size, device)

    def logistic(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Array:
        """Logistic, centred on `loc`."""
        return self._shifted(lambda draw: log((u := draw.open_uniform()) / (1 - u)), loc, scale, size, device)

    def gumbel(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Array:
        """The limiting distribution of maxima, with mode `loc`."""
        return self._shifted(lambda draw: -log(draw.exponential()), loc, scale, size, device)

    def rayleigh(self, scale: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Array:
        """The length of a vector of two normal variates."""
        return self._shifted(lambda draw: sqrt(2 * draw.exponential()), 0.0, scale, size, device)

    def standard_cauchy(self, size: Any = None, *, device: Any = None) -> Array:
        """Cauchy, with mode 0 and scale 1."""
        draw = self._draw(size, device)
        return draw.result(tan(math.pi * (draw.open_uniform() - 0.5)))

    def weibull(self, a: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """Weibull, with shape `a` and scale 1."""
        draw = self._draw(size, device, a := not_negative(a, "a"))
        return draw.result(replaced(exp(log(draw.exponential()) / (a + (a == 0))), a == 0, 0))

    def pareto(self, a: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """Pareto of the second kind (Lomax), with shape `a`."""
        draw = self._draw(size, device, a := positive(a, "a"))
        return draw.result(expm1(draw.exponential() / a))

    def power(self, a: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """In [0, 1], with a density in proportion to `x ** (a - 1)`."""
        draw = self._draw(size, device, a := positive(a, "a"))
        return draw.result(exp(-draw.exponential() / a))

    def triangular(
        self, left: ArrayLike, mode: ArrayLike, right: ArrayLike, size: Any = None, *, device: Any = None
    ) -> Array:
        """With a density that rises from `left` to `mode` and falls to `right`."""
        left, mode, right = map(parameter, (left, mode, right))
        refuse(left > mode, "left > mode")
        refuse(mode > right, "mode > right")
        refuse(left == right, "left == right")
        draw = self._draw(size, device, left, mode, right)
        u, base = draw.uniform(), right - left
        rising = u * base <= mode - left
        offset = sqrt(replaced((1 - u) * (right - mode), rising, u * (mode - left)) * base)
        return draw.result(replaced(-offset + right, rising, offset + left))

    def wald(self, mean: ArrayLike, scale: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """Inverse Gaussian."""
        mean, scale = positive(mean, "mean"), positive(scale, "scale")
        draw = self._draw(size, device, mean, scale)
        half = draw.normal() ** 2 * (mean / (2 * scale))
        ratio = 1 + half + sqrt(half * (half + 2))
        return draw.result(replaced(ratio, draw.uniform() * (1 + ratio) <= ratio, 1 / ratio) * mean)

    def gamma(self, shape: ArrayLike, scale: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Array:
        """Gamma, with mean `shape * scale`."""
        shape, scale = not_negative(shape, "shape"), not_negative(scale, "scale")
        draw = self._draw(size, device, shape, scale)
        return draw.result(gamma_variates(draw, shape) * scale)

    def beta(self, a: ArrayLike, b: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """In [0, 1], with mean `a / (a + b)`."""
        a, b = positive(a, "a"), positive(b, "b")
        draw = self._draw(size, device, a, b)
        first, second = _log_gamma_variates(draw, a), _log_gamma_variates(draw, b)
        larger = maximum(first, second)
        first, second = exp(first - larger), exp(second - larger)
        return draw.result(first / (first + second))

    def chisquare(self, df: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """The sum of `df` squared normal variates."""
        return self.gamma(positive(df, "df") / 2, 2.0, size, device=device)

    def standard_t(self, df: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """Student's t, with `df` degrees of freedom."""
        draw = self._draw(size, device, df := positive(df, "df"))
        return draw.result(draw.normal() / sqrt(_mean_square(draw, df)))

    def f(self, dfnum: ArrayLike, dfden: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """The ratio of two chi-square variates, each over its degrees of freedom."""
        dfnum, dfden = positive(dfnum, "dfnum"), positive(dfden, "dfden")
        draw = self._draw(size, device, dfnum, dfden)
        return draw.result(_mean_square(draw, dfnum) / _mean_square(draw, dfden))

    def noncentral_chisquare(self, df: ArrayLike, nonc: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """The sum of `df` squared normal variates, whose squared means add up to `nonc`."""
        df, nonc = positive(df, "df"), not_negative(nonc, "nonc")
        draw = self._draw(size, device, df, nonc)
        return draw.result(_noncentral_squares(draw, df, nonc))

    def noncentral_f(
        self, dfnum: ArrayLike, dfden: ArrayLike, nonc: ArrayLike, size: Any = None, *, device: Any = None
    ) -> Array:
        """As `f`, with a noncentral numerator."""
        dfnum, dfden, nonc = positive(dfnum, "dfnum"), positive(dfden, "dfden"), not_negative(nonc, "nonc")
        draw = self._draw(size, device, dfnum, dfden, nonc)
        return draw.result(_noncentral_squares(draw, dfnum, nonc) / dfnum / _mean_square(draw, dfden))

    def vonmises(self, mu: ArrayLike, kappa: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """Angles in [-pi, pi], with mode `mu` and concentration `kappa`."""
        mu, kappa = parameter(mu), not_negative(kappa, "kappa")
        draw = self._draw(size, device, mu, kappa)
        return draw.result((draw.sample(VON_MISES_VARIATE, DOUBLE, kappa) + mu + math.pi) % math.tau - math.pi)

    def dirichlet(self, alpha: ArrayLike, size: Any = None, *, device: Any = None) -> Array:
        """Vectors that sum to 1, along a new last axis."""
        alpha = not_negative(alpha, "alpha")
        if alpha.ndim != 1:
            raise ValueError(f"alpha must be 1-dimensional, not of shape {alpha.shape}")
        draw = self._draw((*batch_shape(size), len(alpha)), device, alpha)
        logs = _log_gamma_variates(draw, alpha)
        weights = exp(logs - logs.max(axis=-1, keepdims=True))
        return draw.result(weights / weights.sum(axis=-1, keepdims=True))

    def multivariate_normal(
        self,
        mean: ArrayLike,
        cov: ArrayLike,
        size: Any = None,
        check_valid: str = "warn",
        tol: float = 1e-8,
        *,
        method: str = "svd",
        device: Any = None,
    ) -> Array:
        """Correlated normal vectors, along a new last axis. The driver factors `cov`."""
        mean, cov = parameter(mean), np.asarray(parameter(cov))
        if mean.ndim != 1 or cov.shape != 2 * mean.shape:
            raise ValueError(f"mean must be a vector and cov a square of its length, not {mean.shape} and {cov.shape}")
        factor = _covariance_factor(cov, method, check_valid, tol)
        shape = (*batch_shape(size), len(mean))
        draw = self._draw((math.prod(shape[:-1]), len(mean)), None, mean)
        values = draw.normal() @ as_array(factor.T) + mean
        return placed(reshaped(values, shape), device)


def _covariance_factor(cov: np.ndarray, method: str, check_valid: str, tol: float) -> np.ndarray:
    if method not in ("svd", "eigh", "cholesky"):
        raise ValueError("method must be one of {'eigh', 'svd', 'cholesky'}")
    if check_valid not in ("warn", "raise", "ignore"):
        raise ValueError("check_valid must equal 'warn', 'raise', or 'ignore'")
    if method == "cholesky":
        return np.linalg.cholesky(cov)
    variances, directions = np.linalg.eigh(cov)
    factor = directions * np.sqrt(abs(variances))
    if check_valid != "ignore" and not np.allclose(factor @ factor.T, cov, rtol=tol, atol=tol):
        message = "covariance is not symmetric positive-semidefinite."
        if check_valid == "raise":
            raise ValueError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return factor
