"""Finite differences, and sums of neighbours, along an axis."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.ops.base import ufuncs
from sharded.ops.base.array_steps import along, laid_along, with_length
from sharded.ops.base.driver.remembering import remembered
from sharded.ops.base.elementwise import where
from sharded.ops.base.joining import concatenate
from sharded.ops.base.operands import ArrayLike, Axes, as_array, as_axes, as_node, broadcast_to_shape, is_sharded
from sharded.ops.base.ufunc_reduce import UNSET
from sharded.ops.reductions import reductions
from sharded.ops.reductions.scans import cumsum

__all__ = ["diff", "ediff1d", "gradient", "trapezoid", "unwrap"]


def _part(x: Array, axis: int, start: int | None, stop: int | None) -> Array:
    return along(x, axis, slice(start, stop))


@remembered
def diff(a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike = UNSET, append: ArrayLike = UNSET) -> Array:
    """The difference of neighbours along an axis, taken `n` times."""
    x = as_array(a)
    if n == 0:
        return x
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n!r}")
    if not x.ndim:
        raise ValueError("diff requires input that is at least one dimensional")
    axis = normalize_axis_index(axis, x.ndim)
    if prepend is not UNSET or append is not UNSET:
        slab = with_length(x.shape, axis, 1)
        parts = [as_node(part) for part in (prepend, x, append) if part is not UNSET]
        x = concatenate([wrap(part if part.ndim else broadcast_to_shape(part, slab)) for part in parts], axis)
    subtract = ufuncs.not_equal if x.dtype.kind == "b" else ufuncs.subtract
    for _ in range(n):
        x = subtract(_part(x, axis, 1, None), _part(x, axis, None, -1))
    return x


def ediff1d(ary: ArrayLike, to_end: ArrayLike = None, to_begin: ArrayLike = None) -> Array:
    """The differences of neighbours in the flattened array, between optional first and last values."""
    x = as_array(ary).reshape(-1)
    steps = ufuncs.subtract(_part(x, 0, 1, None), _part(x, 0, None, -1))
    parts = [as_array(part) for part in (to_begin, steps, to_end) if part is not None]
    return concatenate(parts, None, dtype=steps.dtype)


def _spacing(given: ArrayLike, length: int) -> ArrayLike:
    """A scalar step, or the steps between coordinates."""
    if isinstance(given, int | float):
        return given
    spacing = as_array(given)
    if not spacing.ndim:
        return spacing
    if spacing.ndim != 1:
        raise ValueError("distances must be either scalars or 1d")
    if len(spacing) != length:
        raise ValueError("when 1d, distances must match the length of the corresponding dimension")
    if not is_sharded(given) and length > 1:  # as in NumPy, even steps leave the middle point, NaN or not, out
        steps = np.diff(np.asarray(given, float if spacing.dtype.kind in "iu" else None))
        if (steps == steps[0]).all():
            return steps[0]
    return diff(as_array(spacing, float) if spacing.dtype.kind in "iu" else spacing)


def _slope(f: Array, axis: int, spacing: ArrayLike, edge_order: int) -> Array:
    is_even = not getattr(spacing, "ndim", 0)

    def values(start: int | None, stop: int | None) -> Array:
        return _part(f, axis, start, stop)

    def steps(start: int | None, stop: int | None) -> ArrayLike:
        return spacing if is_even else laid_along(_part(spacing, 0, start, stop), axis, f.ndim)

    def at_end(near: ArrayLike, far: ArrayLike, end: Array, middle: Array, inner: Array) -> Array:
        """The slope, going inwards, of the parabola through the three outermost points."""
        if is_even:
            return -1.5 / near * end + 2.0 / near * middle - 0.5 / near * inner
        span = near + far
        return -(near + span) / (near * span) * end + span / (near * far) * middle - near / (far * span) * inner

    if is_even:
        interior = (values(2, None) - values(None, -2)) / (2.0 * spacing)
    else:
        left, right = steps(None, -1), steps(1, None)
        interior = (
            -right / (left * (left + right)) * values(None, -2)
            + (right - left) / (left * right) * values(1, -1)
            + left / (right * (left + right)) * values(2, None)
        )
    if edge_order == 1:
        first = (values(1, 2) - values(0, 1)) / steps(0, 1)
        last = (values(-1, None) - values(-2, -1)) / steps(-1, None)
    else:
        first = at_end(steps(0, 1), steps(1, 2), values(0, 1), values(1, 2), values(2, 3))
        last = -at_end(steps(-1, None), steps(-2, -1), values(-1, None), values(-2, -1), values(-3, -2))
    return concatenate([first, interior, last], axis, dtype=f.dtype, casting="unsafe")


def gradient(f: ArrayLike, *varargs: ArrayLike, axis: Axes = None, edge_order: int = 1) -> Any:
    """Central differences along each axis, given scalar steps or coordinates. Several axes give a tuple."""
    x = as_array(f)
    axes = as_axes(axis, x.ndim)
    if len(varargs) == 1 and not as_node(varargs[0]).ndim:
        varargs *= len(axes)
    elif varargs and len(varargs) != len(axes):
        raise TypeError(f"gradient takes one scalar spacing, or one spacing for each of {len(axes)} axes")
    spacings = [_spacing(given, x.shape[own]) for own, given in zip(axes, varargs or [1.0] * len(axes))]
    if edge_order > 2:
        raise ValueError("'edge_order' greater than 2 not supported")
    if any(x.shape[own] <= edge_order for own in axes):
        raise ValueError(f"shape {x.shape} is too small for a gradient: each axis needs edge_order + 1 elements")
    if x.dtype.kind == "M":
        x = as_array(x, x.dtype.str.replace("M", "m", 1))
    elif x.dtype.kind in "iu":
        x = as_array(x, float)
    slopes = tuple(_slope(x, own, spacing, edge_order) for own, spacing in zip(axes, spacings))
    if chunks := node_of(x).chunks:  # the slices that were combined have cut each chunk at its ends
        slopes = tuple(wrap(build.declare(node_of(slope), chunks)) for slope in slopes)
    return slopes[0] if len(slopes) == 1 else slopes


def trapezoid(y: ArrayLike, x: ArrayLike = None, dx: ArrayLike = 1.0, axis: int = -1) -> Array:
    """The integral along an axis by the trapezoidal rule, at coordinates `x` or at steps of `dx`."""
    y = as_array(y)
    own = normalize_axis_index(axis, y.ndim)
    if x is not None:
        x = as_array(x)
        dx = laid_along(diff(x), own, y.ndim) if x.ndim == 1 else diff(x, axis=axis)
    return reductions.sum(ufuncs.multiply(dx, _part(y, own, 1, None) + _part(y, own, None, -1)) / 2.0, axis)


def unwrap(p: ArrayLike, discont: float | None = None, axis: int = -1, *, period: float = 2 * np.pi) -> Array:
    """Adds multiples of the period so that no step along an axis is larger than half of it, or than `discont`."""
    x = as_array(p)
    step = diff(x, axis=axis)
    axis, dtype = normalize_axis_index(axis, x.ndim), np.result_type(step.dtype, period)
    half = period // 2 if dtype.kind in "iu" else period / 2
    wrapped = (step + half) % period - half
    if dtype.kind not in "iu" or period % 2 == 0:  # a step of exactly half a period keeps its sign
        wrapped = where((wrapped == -half) & (step > 0), half, wrapped)
    correction = where(abs(step) < (period / 2 if discont is None else discont), 0, wrapped - step)
    rest = _part(x, axis, 1, None) + cumsum(correction, axis)
    return concatenate([_part(x, axis, 0, 1), rest], axis, dtype=dtype, casting="unsafe")
