"""Transforms over several axes, one axis at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array
from sharded.fft.one_dimensional import delivered, fft, ifft, irfft, rfft
from sharded.ops.base.operands import ArrayLike, as_array

Integers = Sequence[int] | None
Step = tuple[int | None, int]
"""The `n` and the `axis` of one transform."""


def _steps(x: Array, s: Integers, axes: Integers) -> list[Step]:
    if axes is None:
        axes = range(-(x.ndim if s is None else len(s)), 0)
    if s is not None and len(s) != len(axes):
        raise ValueError(f"Shape and axes have different lengths: s={s}, axes={axes}")
    axes = [normalize_axis_index(axis, x.ndim) for axis in axes]
    return [(x.shape[axis] if n == -1 else n, axis) for n, axis in zip([-1] * len(axes) if s is None else s, axes)]


def _real_steps(x: Array, s: Integers, axes: Integers) -> list[Step]:
    if not (steps := _steps(x, s, axes)):
        raise IndexError("a real transform needs at least one axis")
    return steps


def _in_turn(function: Callable[..., Array], x: Array, steps: Sequence[Step], norm: str | None) -> Array:
    for n, axis in steps:
        x = function(x, n, axis, norm)
    return x


def fftn(a: ArrayLike, s: Integers = None, axes: Integers = None, norm: str | None = None, out: Any = None) -> Array:
    """The discrete Fourier transform over several axes, by default all, cut or padded to shape `s`."""
    x = as_array(a)
    return delivered(_in_turn(fft, x, _steps(x, s, axes)[::-1], norm), out)


def ifftn(a: ArrayLike, s: Integers = None, axes: Integers = None, norm: str | None = None, out: Any = None) -> Array:
    """The inverse of `fftn`."""
    x = as_array(a)
    return delivered(_in_turn(ifft, x, _steps(x, s, axes)[::-1], norm), out)


def rfftn(a: ArrayLike, s: Integers = None, axes: Integers = None, norm: str | None = None, out: Any = None) -> Array:
    """`fftn` of real input, without the negative frequencies of the last of the axes."""
    x = as_array(a)
    *others, last = _real_steps(x, s, axes)
    return delivered(_in_turn(fft, rfft(x, *last, norm), others[::-1], norm), out)


def irfftn(a: ArrayLike, s: Integers = None, axes: Integers = None, norm: str | None = None, out: Any = None) -> Array:
    """The inverse of `rfftn`. `s` is the shape of the result along the axes."""
    x = as_array(a)
    *others, (n, axis) = _real_steps(x, s, axes)
    return irfft(_in_turn(ifft, x, others, norm), None if s is None else n, axis, norm, out)


def fft2(
    a: ArrayLike, s: Integers = None, axes: Integers = (-2, -1), norm: str | None = None, out: Any = None
) -> Array:
    """`fftn`, by default over the last two axes."""
    return fftn(a, s, axes, norm, out)


def ifft2(
    a: ArrayLike, s: Integers = None, axes: Integers = (-2, -1), norm: str | None = None, out: Any = None
) -> Array:
    """`ifftn`, by default over the last two axes."""
    return ifftn(a, s, axes, norm, out)


def rfft2(
    a: ArrayLike, s: Integers = None, axes: Integers = (-2, -1), norm: str | None = None, out: Any = None
) -> Array:
    """`rfftn`, by default over the last two axes."""
    return rfftn(a, s, axes, norm, out)


def irfft2(
    a: ArrayLike, s: Integers = None, axes: Integers = (-2, -1), norm: str | None = None, out: Any = None
) -> Array:
    """`irfftn`, by default over the last two axes."""
    return irfftn(a, s, axes, norm, out)
