"""The frequencies of a transform's terms, and their order."""

from __future__ import annotations

from typing import Any

import numpy as np

from sharded.array import Array
from sharded.ops.base.operands import ArrayLike, Axes, DTypeLike, as_array
from sharded.ops.creation.ranges import arange
from sharded.ops.manipulation.rearranging import roll


def _checked(n: Any) -> int:
    if not isinstance(n, int | np.integer) or n < 0:
        raise ValueError(f"n should be an integer that is not negative, not {n!r}")
    return int(n)


def fftfreq(n: int, d: ArrayLike = 1.0, device: Any = None, *, dtype: DTypeLike = None) -> Array:
    """The frequency of each term of `fft`, for `n` samples that are `d` apart."""
    k = arange(n := _checked(n), device=device)
    return as_array((k - (2 * k >= n) * n) * (1.0 / (n * d)), dtype)


def rfftfreq(n: int, d: ArrayLike = 1.0, device: Any = None, *, dtype: DTypeLike = None) -> Array:
    """The frequency of each term of `rfft`, for `n` samples that are `d` apart."""
    return as_array(arange(_checked(n) // 2 + 1, device=device) * (1.0 / (n * d)), dtype)


def _rolled_by_half(x: Array, axes: Axes, direction: int) -> Array:
    chosen = tuple(range(x.ndim) if axes is None else np.atleast_1d(axes).tolist())
    return roll(x, [direction * (x.shape[axis] // 2) for axis in chosen], chosen) if chosen else x.copy()


def fftshift(x: ArrayLike, axes: Axes = None) -> Array:
    """Moves the zero frequency to the middle."""
    return _rolled_by_half(as_array(x), axes, 1)


def ifftshift(x: ArrayLike, axes: Axes = None) -> Array:
    """The inverse of `fftshift`."""
    return _rolled_by_half(as_array(x), axes, -1)
