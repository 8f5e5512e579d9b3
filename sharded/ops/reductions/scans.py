"""Running sums and products."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.ops.base.array_steps import as_fibers, with_length
from sharded.ops.base.driver.remembering import remembered
from sharded.ops.base.operands import ArrayLike, DTypeLike, as_node, deliver
from sharded.ops.base.ufunc_reduce import accumulate_by, filled
from sharded.ops.reductions.skip_nan import replace_nan

__all__ = ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "nancumprod", "nancumsum"]


def _running(ufunc: np.ufunc, a: ArrayLike, axis: int | None, dtype: DTypeLike, out: Any) -> Array:
    return accumulate_by(ufunc, *as_fibers(a, axis), dtype, out)


def _cumulative(
    ufunc: np.ufunc, a: ArrayLike, axis: int | None, dtype: DTypeLike, out: Any, include_initial: bool
) -> Array:
    x = as_node(a)
    if axis is None and x.ndim > 1:
        raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
    if not include_initial:
        return _running(ufunc, wrap(x), axis, dtype, out)
    running = as_node(_running(ufunc, wrap(x), axis, dtype, None))
    along = normalize_axis_index(axis or 0, running.ndim)
    first = filled(ufunc.identity, with_length(running.shape, along, 1), running.dtype, running)
    return deliver(build.concatenate([first, running], along), out)


@remembered
def cumsum(a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None, out: Any = None) -> Array:
    """The running sum along an axis, or of the flattened array."""
    return _running(np.add, a, axis, dtype, out)


def nancumsum(a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None, out: Any = None) -> Array:
    """The running sum, with NaN as zero."""
    return _running(np.add, replace_nan(a, 0), axis, dtype, out)


def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: DTypeLike = None, out: Any = None, include_initial: bool = False
) -> Array:
    """The running sum along an axis, which starts at zero with `include_initial`."""
    return _cumulative(np.add, x, axis, dtype, out, include_initial)


def cumprod(a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None, out: Any = None) -> Array:
    """The running product along an axis, or of the flattened array."""
    return _running(np.multiply, a, axis, dtype, out)


def nancumprod(a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None, out: Any = None) -> Array:
    """The running product, with NaN as one."""
    return _running(np.multiply, replace_nan(a, 1), axis, dtype, out)


def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: DTypeLike = None, out: Any = None, include_initial: bool = False
) -> Array:
    """The running product along an axis, which starts at one with `include_initial`."""
    return _cumulative(np.multiply, x, axis, dtype, out, include_initial)
