"""Sliding windows and convolution. Only the halo of each shard crosses devices."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from sharded.array import Array, node_of, wrap
from sharded.graph import build, sliding
from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise
from sharded.graph.results import ResultType
from sharded.graph.sharding_rules import place_result
from sharded.kernels.dtypes import FLOAT32, is_ml_float
from sharded.kernels.windows import OverhangingDot, SlidingDot
from sharded.ops.base.array_steps import along, converted, counting, joined, reshaped, to_back, with_length
from sharded.ops.base.composite import Operation, shortcut
from sharded.ops.base.operands import ArrayLike, Axes, as_array, as_shape
from sharded.ops.base.strides import strides_of
from sharded.ops.base.views import Derivation
from sharded.ops.creation.arrays import array
from sharded.ops.manipulation.padding import pad
from sharded.sharding.box import Shape
from sharded.stages.limits import Limits

__all__ = ["convolve", "correlate", "sliding_window_view"]

MOST_SHIFTS = 64
"""For derivatives, windows up to this long are shifted slices, and longer ones are read by index."""
FEWEST_WEIGHTS = 64
"""A kernel takes this many weights at once, however small blocks are."""


def _composed_windows(x: Array, window: Shape, axes: tuple[int, ...]) -> Array:
    """From primitives that have derivatives."""
    for width, axis in zip(window, [axis % x.ndim for axis in axes]):
        count = x.shape[axis] - width + 1
        if width <= MOST_SHIFTS:
            shape = with_length(x.shape, axis, 1, count)
            shifts = [reshaped(along(x, axis, slice(i, i + count)), shape) for i in range(width)]
            x, position = joined(shifts, axis), axis
        else:
            x, position = along(x, axis, reshaped(counting(count, x), (count, 1)) + counting(width, x)), axis + 1
        x = wrap(to_back(node_of(x), [position]))
    return x


def _windows(x: Node, window: Shape, axes: tuple[int, ...], block_bytes: int = 0) -> Node:
    """A view, wherever a block may have `block_bytes`."""
    if 0 in window:
        shape = (*map(operator.sub, x.shape, sliding.halo_of(x.ndim, window, axes)), *window)
        return build.full(np.zeros((), x.dtype), shape, x.dtype, x.placement.with_axes([()] * len(shape)))
    view, axes = sliding.windows(x, window, axes), tuple(axis - x.ndim for axis in axes)
    return node_of(shortcut(view, block_bytes, _composed_windows, window, axes, stacks=(True,)))


@dataclass(frozen=True)
class _Sliding(Derivation):
    window: Shape
    axes: tuple[int, ...]

    def __call__(self, parent: Node) -> Node:
        return _windows(parent, self.window, self.axes)

    def write(self, parent: Node, value: Node) -> Node:
        raise ValueError("sliding windows overlap, so they are read-only: write to the array itself")


def sliding_window_view(
    x: ArrayLike, window_shape: Any, axis: Axes = None, *, subok: bool = False, writeable: bool = False
) -> Array:
    """A read-only view of every window of the given shape, along new last axes."""
    base, window = as_array(x), as_shape(window_shape)
    if writeable:
        raise ValueError("sliding windows cannot be writeable: write to the array itself")
    axes = tuple(range(base.ndim)) if axis is None else normalize_axis_tuple(axis, base.ndim, allow_duplicate=True)
    if len(window) != len(axes):
        raise ValueError(f"window_shape has {len(window)} elements, but there are {len(axes)} axes to slide along")
    remaining = list(base.shape)
    for width, own in zip(window, axes):
        if width > remaining[own]:
            raise ValueError("window shape cannot be larger than input array shape")
        remaining[own] -= width - 1
    strides = strides_of(base)
    return _Sliding(window, axes).view(base, (*strides, *(strides[own] for own in axes)), writeable=False)


def _sliding_dot(x: Array, weights: Array, most: int) -> Array:
    """For each window that lies within `x`. A kernel takes at `most` so many weights."""
    width, count = len(weights), len(x) - len(weights) + 1
    if width <= most:
        kernel = SlidingDot.for_windows(count, width, x.itemsize)
        op = Blockwise(kernel, (("i",), ("k",)), ("i",), frozenset("k"), halo=(width - 1,))
        return wrap(build.blockwise(op, [node_of(x), node_of(weights)], x.dtype))
    if count <= most:  # few sums over many weights: a reduction, which streams them
        return (sliding_window_view(x, count) * reshaped(weights, (width, 1))).sum(axis=0, dtype=x.dtype)
    half = width // 2
    return _sliding_dot(x[: half + count - 1], weights[:half], most) + _sliding_dot(x[half:], weights[half:], most)


def _overhanging_dot(x: Array, weights: Array, count: int) -> Array:
    op = Blockwise(OverhangingDot(count), (("j",), ("k",)), ("i",), frozenset("ijk"), workspace=2)
    return wrap(build.blockwise(op, [node_of(x[: len(weights)]), node_of(weights)], x.dtype, {"i": count}))


@dataclass(frozen=True)
class _Correlation(Operation):
    """The weights' dot product with each window. Windows overhang the ends by up to `before` and `after`."""

    before: int
    after: int

    def _padded(self, x: Array) -> Array:
        return pad(x, (self.before, self.after)) if self.before else x

    def definition(self, x: Array, weights: Array) -> Array:  # type: ignore[override]
        x, width = self._padded(x), len(weights)
        shorter = min(width, len(x) - width + 1)
        windows = wrap(_windows(node_of(x), (shorter,), (0,), 8 * shorter * x.itemsize))
        if shorter < width:
            return (windows * reshaped(weights, (width, 1))).sum(axis=0, dtype=x.dtype)
        return (windows * weights).sum(axis=1, dtype=x.dtype)

    def fast_form(self, limits: Limits, x: Array, weights: Array) -> Array:  # type: ignore[override]
        most = max(FEWEST_WEIGHTS, limits.elements(x.itemsize) // 8)
        if not self.before or len(weights) > most:
            return _sliding_dot(self._padded(x), weights, most)
        # Padding would multiply zeros by weights that may not be finite.
        last = _overhanging_dot(x[::-1], weights[::-1], self.after)[::-1]
        return joined([_overhanging_dot(x, weights, self.before), _sliding_dot(x, weights, most), last], 0)


def _correlation(x: Array, weights: Array, mode: Any) -> Array:
    """`x` is at least as long as the weights."""
    if is_ml_float(x.dtype):
        return converted(_correlation(converted(x, FLOAT32), converted(weights, FLOAT32), mode), x.dtype)
    width = len(weights)
    overhangs = {"valid": (0, 0), "same": (width // 2, (width - 1) // 2), "full": (width - 1, width - 1)}
    mode = list(overhangs)[mode] if mode in (0, 1, 2) else mode
    if mode not in overhangs:
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    shape = (len(x) - width + 1 + sum(overhangs[mode]),)
    operands = (node_of(x).placement, x.nbytes, (0,)), (node_of(weights).placement, weights.nbytes, (None,))
    result = ResultType(shape, x.dtype, place_result(operands, (0,), shape, x.itemsize))
    return _Correlation(*overhangs[mode])([x, weights], result)[0]


def _vectors(a: ArrayLike, v: ArrayLike, ndmin: int) -> list[Array]:
    vectors = [array(a, ndmin=ndmin), array(v, ndmin=ndmin)]
    for name, x in zip("av", vectors):
        if x.ndim != 1 or not x.size:
            raise ValueError(f"{name} must be 1-dimensional and not empty, but it has shape {x.shape}")
    dtype = np.result_type(*(x.dtype for x in vectors))
    return [converted(x, dtype) for x in vectors]


def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Array:
    """The discrete convolution of two vectors."""
    longer, shorter = sorted(_vectors(a, v, ndmin=1), key=len, reverse=True)
    return _correlation(longer, shorter[::-1], mode)


def correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid") -> Array:
    """The cross-correlation of two vectors."""
    x, weights = _vectors(a, v, ndmin=0)
    weights = weights.conj() if weights.dtype.kind == "c" else weights
    if len(x) >= len(weights):
        return _correlation(x, weights, mode)
    return array(_correlation(weights, x, mode)[::-1])
