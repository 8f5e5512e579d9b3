"""Transforms along one axis, with NumPy's arguments and dtypes."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, node_of
from sharded.fft.fibers import resized, transform
from sharded.kernels.dtypes import kind_of
from sharded.kernels.libraries.fourier import Fourier, Kind
from sharded.ops.base.array_steps import converted
from sharded.ops.base.operands import ArrayLike, as_array, deliver

_FORWARD_POWERS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}


def _forward_power(norm: str | None) -> float:
    """The power of the length that a forward transform divides by. Its inverse divides by the rest."""
    if norm not in _FORWARD_POWERS:
        raise ValueError(f'Invalid norm value {norm!r}; should be "backward", "ortho" or "forward".')
    return _FORWARD_POWERS[norm]


def _transformed(kind: Kind, a: ArrayLike, n: int | None, axis: int, power: float) -> Array:
    x = as_array(a)
    axis = normalize_axis_index(axis, x.ndim)
    if n is None:
        n = 2 * (x.shape[axis] - 1) if kind == "irfft" else x.shape[axis]
    if (n := operator.index(n)) < 1:
        raise ValueError(f"Invalid number of FFT data points ({n}) specified.")
    if kind_of(x.dtype) not in ("biuf" if kind == "rfft" else "biufc"):
        raise TypeError(f"{kind} takes {'real ' if kind == 'rfft' else ''}numbers, not dtype {x.dtype}")
    dtype = np.result_type(x.dtype, 1j)
    taken = converted(x, np.finfo(dtype).dtype if kind == "rfft" else dtype)
    result = transform(Fourier(kind, n, axis, power), resized(taken, axis, n // 2 + 1 if kind == "irfft" else n))
    return converted(result, np.result_type(x.real.dtype, 1.0)) if kind == "irfft" else result


def delivered(result: Array, out: Any) -> Array:
    return deliver(node_of(result), out, "same_kind")


def fft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Array:
    """The discrete Fourier transform along an axis, which is first cut or padded to length `n`."""
    return delivered(_transformed("fft", a, n, axis, _forward_power(norm)), out)


def ifft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Array:
    """The inverse of `fft`."""
    return delivered(_transformed("ifft", a, n, axis, 1 - _forward_power(norm)), out)


def rfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Array:
    """The terms of `fft` at frequencies that are not negative, for real input."""
    return delivered(_transformed("rfft", a, n, axis, _forward_power(norm)), out)


def irfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Array:
    """The inverse of `rfft`. `n` is the length of the result, and is needed if that is odd."""
    return delivered(_transformed("irfft", a, n, axis, 1 - _forward_power(norm)), out)


def hfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Array:
    """The real spectrum of a Hermitian signal, given its first half."""
    return delivered(_transformed("irfft", as_array(a).conj(), n, axis, _forward_power(norm)), out)


def ihfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Array:
    """The inverse of `hfft`."""
    return delivered(_transformed("rfft", a, n, axis, 1 - _forward_power(norm)).conj(), out)
