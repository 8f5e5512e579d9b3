"""Reductions that take their axes as a list. All accept complex input, which is ordered as NumPy orders it."""

from __future__ import annotations

from collections.abc import Sequence

from sharded.array import Array, wrap
from sharded.ops.base.operands import ArrayLike, as_axes, as_node
from sharded.ops.reductions import reductions

__all__ = ["mean", "reduce_add", "reduce_argmax", "reduce_argmin", "reduce_max", "reduce_min", "std", "sum", "variance"]


def reduce_add(x: ArrayLike, axis: Sequence[int]) -> Array:
    """The sum over the listed axes."""
    return reductions.sum(x, tuple(axis))


def sum(x: ArrayLike) -> Array:
    """The sum of all elements."""
    return reductions.sum(x)


def mean(x: ArrayLike, axes: Sequence[int], keepdims: bool = False) -> Array:
    """The mean over the listed axes."""
    return reductions.mean(x, tuple(axes), keepdims=keepdims)


def variance(x: ArrayLike, axes: Sequence[int], unbiased: bool = True, keepdims: bool = False) -> Array:
    """The variance over the listed axes. An unbiased one divides by one less than the count."""
    return reductions.var(x, tuple(axes), ddof=int(unbiased), keepdims=keepdims)


def std(x: ArrayLike, axes: Sequence[int], unbiased: bool = True, keepdims: bool = False) -> Array:
    """The square root of `variance`."""
    return reductions.std(x, tuple(axes), ddof=int(unbiased), keepdims=keepdims)


def reduce_min(x: ArrayLike, axes: Sequence[int], keepdims: bool = False) -> Array:
    """The least element over the listed axes."""
    return reductions.min(x, tuple(axes), keepdims=keepdims)


def reduce_max(x: ArrayLike, axes: Sequence[int], keepdims: bool = False) -> Array:
    """The greatest element over the listed axes."""
    return reductions.max(x, tuple(axes), keepdims=keepdims)


def _locate(largest: bool, x: ArrayLike, axes: Sequence[int]) -> Array:
    node = as_node(x)
    return wrap(reductions.arg_extremum(largest, node, as_axes(axes, node.ndim)))


def reduce_argmin(x: ArrayLike, axes: Sequence[int]) -> Array:
    """The row-major index, within the listed axes, of the first least element."""
    return _locate(False, x, axes)


def reduce_argmax(x: ArrayLike, axes: Sequence[int]) -> Array:
    """The row-major index, within the listed axes, of the first greatest element."""
    return _locate(True, x, axes)
