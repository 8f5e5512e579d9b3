"""Reducing and accumulating by a ufunc, with NumPy's own choice of dtype and its errors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.graph.selections import Unselection, can_be_masked
from sharded.kernels.elementwise import WHERE, ufunc_kernel
from sharded.kernels.magnitudes import is_float_product, reduction_monoid
from sharded.kernels.monoids import Monoid, UfuncMonoid, neutral, without_axes
from sharded.kernels.refusal import Refusal
from sharded.ops.base.array_steps import to_front
from sharded.ops.base.driver import primitives as on_driver
from sharded.ops.base.operands import (
    INDEX,
    ArrayLike,
    Axes,
    DTypeLike,
    as_axes,
    as_dtype,
    as_node,
    broadcast_to_shape,
    check_out,
    deliver,
)
from sharded.ops.base.ufunc_call import as_mask
from sharded.running import fetch_nodes
from sharded.sharding.box import Shape

ASSOCIATIVE = frozenset(
    getattr(np, name)
    for name in """add multiply minimum maximum fmin fmax logical_and logical_or logical_xor bitwise_and bitwise_or
    bitwise_xor gcd hypot logaddexp logaddexp2""".split()  # noqa: SIM905
)
"""These are commutative too, so devices may reduce their own parts at once."""

UNSET: Any = np._NoValue
"""NumPy's own marker for an argument left out, so that its functions can pass theirs on."""


def extremes(*arrays: Array) -> list[np.ndarray]:
    """The least and the greatest element of each array, found in one run and brought to the driver."""
    ends = fetch_nodes([as_node(end) for x in arrays for end in (x.min(), x.max())])
    return [np.array(pair) for pair in zip(ends[::2], ends[1::2])]


def stand_in(x: Node | Array) -> np.ndarray:
    """A tiny host array on which NumPy makes the same checks and choices as it would on `x`."""
    return np.zeros([min(length, 1) for length in x.shape], x.dtype)


def filled(value: object, shape: Shape, dtype: np.dtype, like: Node) -> Node:
    """A constant on the devices of `like`."""
    return build.broadcast(build.scalar(value, dtype, like.placement.fleet), shape)


def reduced_to(value: object, x: Node, axes: Sequence[int], dtype: np.dtype) -> Node:
    """A constant with the shape and the placement of a reduction of `x`."""
    shape, split = without_axes(x.shape, tuple(axes)), without_axes(x.placement.axes, tuple(axes))
    return build.full(value, shape, dtype, x.placement.with_axes(split))


def refuse_where(is_bad: ArrayLike, x: Node, error: type[Exception], message: str) -> Node:
    """`x`, whose computation raises if any element of `is_bad` is true."""
    labels = tuple(range(x.ndim))
    flags = build.broadcast(as_node(is_bad), x.shape)
    checked = build.blockwise(p.Blockwise(Refusal(error, message), (labels,), labels), [flags], flags.dtype)
    return build.elementwise(WHERE, [checked, x, x], x.dtype)


def reduced_axes(axis: Axes, x: Node) -> tuple[int, ...]:
    """NumPy's reductions let a 0-d array have an axis 0, or -1."""
    return () if not x.ndim and axis in (0, -1) else tuple(sorted(as_axes(axis, x.ndim)))


def fiber_length(x: Node, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def where_mask(where: ArrayLike, x: Node) -> Node | None:
    return None if where is True or where is UNSET else broadcast_to_shape(as_mask(where), x.shape)


def reduce_nodes(monoid: Monoid, inputs: Sequence[Node], axes: Sequence[int]) -> Node:
    """As `build.reduce`, which here may also have no axes, or an empty result."""
    if not inputs[0].size:
        return reduced_to(np.zeros((), monoid.dtype), inputs[0], axes, monoid.dtype)
    if not axes:
        inputs, axes = [build.expand_dims(x, [x.ndim]) for x in inputs], [inputs[0].ndim]
    if can_be_masked(monoid, len(inputs), axes) and not inputs[0].traces:  # a derivative would see the other rows
        whole = Unselection.of(inputs[0])
        if whole and whole.is_cheap:  # here, and not in a rewrite, so that every count has the same plan
            placement = build.reduce(monoid, inputs, axes).placement
            return build.placed(whole.reduced(monoid, axes), placement).made_from(*inputs)
    return build.reduce(monoid, inputs, axes)


def deliver_reduced(result: Node, axes: Sequence[int], keepdims: bool, out: Any) -> Array:
    return deliver(build.expand_dims(result, axes) if keepdims and keepdims is not UNSET else result, only_out(out))


def only_out(out: Any) -> Array | None:
    """The methods of ufuncs also take their output in a tuple."""
    if isinstance(out, tuple):
        (out,) = out
    return None if out is None or out is ... else check_out(out)


def loop_dtype(ufunc: np.ufunc, x: Node, dtype: DTypeLike, out: Any) -> np.dtype:
    """The dtype in which NumPy would reduce or accumulate."""
    out = only_out(out)
    requested = None if dtype is None else as_dtype(dtype)
    return _resolved(ufunc, x.dtype, None if requested is None else type(requested), None if out is None else out.dtype)


@functools.lru_cache(maxsize=1024)
def _resolved(ufunc: np.ufunc, own: np.dtype, requested: Any, out: np.dtype | None) -> np.dtype:
    signature = (requested, None, None)
    return as_dtype(ufunc.resolve_dtypes((out, own, None), signature=signature, casting="unsafe", reduction=True)[0])


def as_initial(initial: ArrayLike, dtype: np.dtype) -> Node | None:
    if initial is UNSET or initial is None:
        return None
    if (start := as_node(initial, dtype)).shape:
        raise ValueError(f"initial must be a scalar, not an array of shape {start.shape}")
    return start


def reduce_by(
    ufunc: np.ufunc,
    a: ArrayLike,
    axis: Axes = 0,
    dtype: DTypeLike = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = UNSET,
    where: ArrayLike = True,
) -> Array:
    """`ufunc.reduce`, for any NumPy ufunc of two operands."""
    is_usual = out is None and initial is UNSET and where is True and dtype is None and ufunc in ASSOCIATIVE
    if is_usual and (quick := on_driver.reduced(ufunc, a, axis, keepdims)) is not None:
        return quick
    x = as_node(a)
    mask = where_mask(where, x)
    trial: Any = stand_in(x)
    trial_initial = stand_in(initial) if isinstance(initial, Array) else initial
    with np.errstate(all="ignore"):
        ufunc.reduce(trial, axis, dtype, initial=trial_initial, where=True if mask is None else stand_in(mask))
    axes, loop = reduced_axes(axis, x), loop_dtype(ufunc, x, dtype, out)
    start = as_initial(initial, loop)
    if ufunc in ASSOCIATIVE:
        result = _reduce_at_once(ufunc, x, axes, loop, start, mask)
    else:
        if start is None and ufunc.identity is not None:
            start = as_node(ufunc.identity, loop)
        result = reduce_in_order(ufunc, build.cast(x, loop), axes, start, mask)
    return deliver_reduced(result, axes, keepdims, out)


def _reduce_at_once(
    ufunc: np.ufunc, x: Node, axes: tuple[int, ...], dtype: np.dtype, start: Node | None, mask: Node | None
) -> Node:
    if fiber_length(x, axes):
        x = build.cast(x, dtype)
        if mask is not None:
            x = build.elementwise(WHERE, [mask, x, filled(neutral(ufunc, dtype), (), dtype, x)], dtype)
        if start is not None and x.size and is_float_product(ufunc, dtype):  # the rest alone may be out of range
            first = tuple(range(1 if axis in axes else length) for axis, length in enumerate(x.shape))
            started = build.elementwise(ufunc_kernel(ufunc), [start, build.take_box(x, first)], dtype)
            x, start = build.overwrite(x, first, started), None
        result = reduce_nodes(reduction_monoid(ufunc, dtype), [x], axes)
    else:
        result = reduced_to(neutral(ufunc, dtype), x, axes, dtype)
    return result if start is None else build.elementwise(ufunc_kernel(ufunc), [start, result], dtype)


def reduce_in_order(combine: Any, x: Node, axes: tuple[int, ...], start: Node | None, mask: Node | None) -> Node:
    """Combines the elements of each fiber one after another. A mask or an empty fiber needs a `start`."""
    kept = without_axes(x.shape, axes)

    def as_fibers(node: Node) -> Node:
        return build.reshape(to_front(node, axes), (fiber_length(x, axes), *kept))

    if not x.size:
        return filled(0, kept, x.dtype, x) if start is None else build.broadcast(start, kept)
    fibers = as_fibers(x)
    if mask is not None:  # the elements that count move to the front, and the scan is read where they end
        mask = as_fibers(mask)
        (fibers,) = build.sort_by(as_node(~wrap(mask)), [fibers], 0, [1])
    if start is not None:
        fibers = build.concatenate([build.broadcast(start, (1, *kept)), fibers], 0)
    running = build.scan(combine, fibers, 0, associative=False)
    if mask is not None:
        return _pick(running, build.reduce(UfuncMonoid(np.add, INDEX), [build.cast(mask, INDEX)], [0]))
    return build.view(running, [(None, fibers.shape[0] - 1, 0), *((axis, 0, 1) for axis in range(len(kept)))], kept)


def _pick(fibers: Node, position: Node) -> Node:
    """Each fiber runs down axis 0, and gives the element at its own position."""
    others = [
        build.view(build.iota(length, fibers.placement.fleet), [(axis, 0, 1)], position.shape)
        for axis, length in enumerate(position.shape)
    ]
    return build.gather(fibers, [position, *others], range(fibers.ndim))


def accumulate_by(ufunc: np.ufunc, a: ArrayLike, axis: int = 0, dtype: DTypeLike = None, out: Any = None) -> Array:
    """`ufunc.accumulate`, for any NumPy ufunc of two operands."""
    x = as_node(a)
    ufunc.accumulate(stand_in(x), axis, dtype)
    (along,) = as_axes(axis, x.ndim)
    x = build.cast(x, loop_dtype(ufunc, x, dtype, out))
    return deliver(build.scan(ufunc, x, along, ufunc in ASSOCIATIVE) if x.size else x, only_out(out))
