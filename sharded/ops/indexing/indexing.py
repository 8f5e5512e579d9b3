"""NumPy's functions that read and write by index."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, node_of, rebind, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise
from sharded.kernels.elementwise import ufunc_kernel
from sharded.kernels.indexing import take_in_rows
from sharded.ops.base.array_steps import along, as_fibers, counting, laid_along, replaced
from sharded.ops.base.composite import shortcut
from sharded.ops.base.driver.remembering import remembered
from sharded.ops.base.gather_scatter import Points, checked, count_true, select
from sharded.ops.base.index_keys import Index, as_index
from sharded.ops.base.operands import BOOL, WEAK, ArrayLike, DTypeLike, aligned, as_array, as_node, deliver, promoted
from sharded.ops.base.shapes import broadcast_to, flatten, reshape, strides_of
from sharded.ops.base.subscripts import check_writeable, setitem
from sharded.ops.base.ufunc_call import as_mask
from sharded.ops.base.views import Derivation
from sharded.ops.indexing.at import At
from sharded.ops.indexing.coordinates import (
    argwhere,
    as_integers,
    bounded,
    flatnonzero,
    nonzero,
    ravel_multi_index,
    unravel_index,
    within,
)
from sharded.ops.indexing.flat import Flat, cycled, put_flat

__all__ = [
    "argwhere", "choose", "compress", "copyto", "diagonal", "extract", "fill_diagonal", "flatnonzero", "nonzero",
    "place", "put", "put_along_axis", "putmask", "ravel_multi_index", "take", "take_along_axis", "trace",
    "unravel_index",
]  # fmt: skip

MOST_CHAINED = 32
"""Up to this many choices fuse into one loop. More are stacked and gathered from."""


def _target(x: Any, function: str) -> Array:
    if not isinstance(x, Array):
        raise TypeError(f"{function} writes to a sharded array, not to {type(x).__name__}: convert it with sh.asarray")
    check_writeable(x)
    return x


def _resolved(index: Index, length: int, axis: int, mode: str | None, at_once: bool) -> Index:
    if index.size and not length:
        raise IndexError(f"cannot index axis {axis}, which has size 0")
    return checked(index, length, axis, at_once) if mode in (None, "raise") else bounded(index, length, str(mode))


@remembered
def take(
    a: ArrayLike,
    indices: ArrayLike,
    axis: int | None = None,
    out: Any = None,
    mode: str | None = "raise",
    *,
    fill_value: Any = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
) -> Array:
    """The slices at `indices` along an axis. `mode` is "raise", "wrap", "clip", or "fill" with `fill_value`."""
    (x, axis), index = as_fibers(a, axis), as_integers(indices)
    if mode == "fill":
        return deliver(node_of(At(x)[*[slice(None)] * axis, index].get(mode=mode, fill_value=fill_value)), out)
    index = _resolved(index, x.shape[axis], axis, mode, at_once=out is not None)
    return deliver(Points([index], [axis], axis).read(node_of(x)), out)


def _fibers(x: Array, indices: ArrayLike, axis: int) -> tuple[Index, ...]:
    """The key that applies each fiber of `indices` to the matching fiber of `x`."""
    index = as_index(indices)
    if index.dtype.kind not in "iu":
        raise IndexError(f"`indices` must be an integer array, not one of {index.dtype}")
    if index.ndim != x.ndim:
        raise ValueError(f"`indices` and `arr` must have the same number of dimensions, not {index.ndim} and {x.ndim}")
    return tuple(
        index if each == axis else laid_along(counting(length, x), each, x.ndim) for each, length in enumerate(x.shape)
    )


def _fiber_points(x: Array, indices: ArrayLike, axis: int, mode: str | None, at_once: bool) -> Points:
    key = list(_fibers(x, indices, axis))
    key[axis] = _resolved(as_integers(key[axis]), x.shape[axis], axis, mode, at_once)
    return Points(key, range(x.ndim), 0)


def _taken_in_rows(x: Array, index: Array) -> Array:
    return wrap(Points(_fibers(x, index, x.ndim - 1), range(x.ndim), 0).read(node_of(x)))


def take_along_axis(
    arr: ArrayLike, indices: ArrayLike, axis: int | None = -1, *, mode: str | None = None, fill_value: Any = None
) -> Array:
    """Indexes each fiber along an axis by the matching fiber of `indices`, such as `argsort` gives."""
    x, axis = as_fibers(arr, axis)
    if mode == "fill":
        return At(x)[_fibers(x, indices, axis)].get(mode=mode, fill_value=fill_value)
    table, points = node_of(x), _fiber_points(x, indices, axis, mode, at_once=False)
    index = points.indices[axis]
    if axis < x.ndim - 1 or x.shape[:-1] != index.shape[:-1] or table.placement.grid[-1] > 1 or not index.size:
        return wrap(points.read(table))
    rows = tuple(range(axis))  # each row of indices needs just one row, which its device has
    op = Blockwise(take_in_rows, ((*rows, "fiber"), (*rows, axis)), (*rows, axis), frozenset(["fiber"]), cost=4)
    taken = build.blockwise(op, [table, as_node(index)], x.dtype)
    return shortcut(taken, 4 * max(x.shape[-1], index.shape[-1]) * x.itemsize, _taken_in_rows, stacks=(True, True))


def put_along_axis(arr: Array, indices: ArrayLike, values: ArrayLike, axis: int | None) -> None:
    """Writes to each fiber along an axis, at the matching fiber of `indices`."""
    x, axis = as_fibers(_target(arr, "put_along_axis"), axis)
    result = _fiber_points(x, indices, axis, "raise", at_once=True).write(node_of(x), as_node(values, x.dtype))
    rebind(arr, build.reshape(result, arr.shape))


def put(a: Array, ind: ArrayLike, v: ArrayLike, mode: str = "raise") -> None:
    """Writes values, which repeat if they are too few, at row-major positions."""
    x = _target(a, "put")
    put_flat(x, _resolved(as_integers(ind), x.size, 0, mode, at_once=True), as_array(v, x.dtype))


def _mask_like(x: Array, mask: ArrayLike, function: str) -> Array:
    result = as_array(mask, BOOL)
    if result.size != x.size:
        raise ValueError(f"{function}: mask and data must be the same size, not {result.size} and {x.size}")
    return reshape(result, x.shape)


def putmask(a: Array, /, mask: ArrayLike, values: ArrayLike) -> None:
    """Sets `a.flat[n]` to `values[n]` where the mask is true. The values repeat if they are too few."""
    x = _target(a, "putmask")
    mask, values = _mask_like(x, mask, "putmask"), as_array(values, x.dtype)
    if values.size:
        filler = reshape(values, ()) if values.size == 1 else reshape(cycled(values, x.size), x.shape)
        rebind(x, node_of(replaced(x, mask, filler)))


def place(arr: Array, mask: ArrayLike, vals: ArrayLike) -> None:
    """Writes values in turn to the elements where the mask is true. They repeat if they are too few."""
    x = _target(arr, "place")
    mask, values = _mask_like(x, mask, "place"), as_array(vals, x.dtype)
    if values.size == 1:
        setitem(x, mask, reshape(values, ()))
    elif count := count_true(mask):
        if not values.size:
            raise ValueError("Cannot insert from an empty array!")
        setitem(x, mask, cycled(values, count))


def copyto(dst: Array, src: ArrayLike, casting: Any = "same_kind", where: ArrayLike = True) -> None:
    """Writes `src`, broadcast, over `dst`: everywhere, or where a mask is true."""
    x = _target(dst, "copyto")
    source = src if type(src) in WEAK else as_array(src)
    np.copyto(np.empty(0, x.dtype), np.empty(0, source.dtype) if isinstance(source, Array) else source, casting)
    value = aligned(as_node(source, x.dtype), x.shape)
    if where is not True:
        value = node_of(replaced(x, broadcast_to(wrap(as_mask(where)), x.shape), wrap(value)))
    rebind(x, value)


def choose(a: ArrayLike, choices: ArrayLike, out: Any = None, mode: str = "raise") -> Array:
    """Each element from the array among `choices` that the matching element of `a` names."""
    if not (count := len(choices)):
        raise ValueError("choose needs at least one array to choose from")
    index = as_array(within(as_integers(a), count, mode, "invalid entry in choice array"))
    if count <= MOST_CHAINED:
        first, *others = options = list(map(wrap, promoted(*choices)))
        result = broadcast_to(first, build.broadcast_shape([index.shape, *(option.shape for option in options)]))
        for number, option in enumerate(others, 1):
            result = replaced(result, index == number, option)
        return deliver(node_of(result), out)
    if isinstance(choices, list | tuple):
        nodes = promoted(*choices)
        shape = build.broadcast_shape([node.shape for node in nodes])
        choices = [wrap(build.broadcast(node, shape)) for node in nodes]
    table = as_array(choices)
    shape = build.broadcast_shape([index.shape, table.shape[1:]])
    table = table[:, *[None] * (len(shape) + 1 - table.ndim)]
    return deliver(node_of(take_along_axis(table, broadcast_to(index, (1, *shape)), 0)[0]), out)


def compress(
    condition: ArrayLike,
    a: ArrayLike,
    axis: int | None = None,
    out: Any = None,
    *,
    size: int | None = None,
    fill_value: Any = 0,
) -> Array:
    """The slices along an axis where `condition` is true. With `size`, that many: cut short or padded."""
    (x, axis), mask = as_fibers(a, axis), as_array(condition, BOOL)
    if mask.ndim != 1:
        raise ValueError(f"condition must be a 1-d array, not one of shape {mask.shape}")
    length = min(mask.size, x.shape[axis])
    if count_true(mask[length:]):
        raise IndexError(f"condition is true beyond the end of axis {axis}, which has size {length}")
    if size is not None:
        positions = flatnonzero(mask, size=size, fill_value=x.shape[axis])
        return take(x, positions, axis, out, "fill", fill_value=fill_value)
    return deliver(select(node_of(along(x, axis, slice(length))), as_index(mask[:length]), axis, axis), out)


def extract(condition: ArrayLike, arr: ArrayLike, *, size: int | None = None, fill_value: Any = 0) -> Array:
    """The elements where `condition` is true, in row-major order."""
    return compress(flatten(condition), arr, size=size, fill_value=fill_value)


@dataclass(frozen=True)
class _Diagonal(Derivation):
    starts: tuple[tuple[int, int], ...]
    """Each of its axes, ascending, with the index at which it begins there."""

    def _points(self, parent: Node) -> Points:
        length = max(0, min(parent.shape[axis] - start for axis, start in self.starts))
        steps, fleet = node_of(counting(length, parent)), parent.placement.fleet
        # With handles the driver would compute these, and devices could not make any part of them by themselves.
        indices = [
            build.elementwise(ufunc_kernel(np.add), [steps, build.scalar(start, steps.dtype, fleet)], steps.dtype)
            for _, start in self.starts
        ]
        return Points(indices, [axis for axis, _ in self.starts], parent.ndim - len(indices))

    def __call__(self, parent: Node) -> Node:
        return self._points(parent).read(parent)

    def write(self, parent: Node, value: Node) -> Node:
        return self._points(parent).write(parent, value)


def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A read-only view of a diagonal of two axes, which becomes the last axis."""
    x, offset = as_array(a), operator.index(offset)
    if x.ndim < 2:
        raise ValueError(f"diag requires an array of at least two dimensions, not one of shape {x.shape}")
    first, second = normalize_axis_index(axis1, x.ndim, "axis1"), normalize_axis_index(axis2, x.ndim, "axis2")
    if first == second:
        raise ValueError("axis1 and axis2 cannot be the same")
    starts = tuple(sorted([(first, max(-offset, 0)), (second, max(offset, 0))]))
    strides = strides_of(x)
    others = [stride for axis, stride in enumerate(strides) if axis not in (first, second)]
    return _Diagonal(starts).view(x, (*others, strides[first] + strides[second]), writeable=False)


def trace(
    a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike = None, out: Any = None
) -> Array:
    """The sum along a diagonal of two axes."""
    return diagonal(a, offset, axis1, axis2).sum(axis=-1, dtype=dtype, out=out)


def fill_diagonal(a: Array, val: ArrayLike, wrap: bool = False) -> None:
    """Writes values, which repeat, to the main diagonal. With `wrap` it starts again further down a tall matrix."""
    x = _target(a, "fill_diagonal")
    if x.ndim < 2:
        raise ValueError("array must be at least 2-d")
    if x.ndim > 2 and len(set(x.shape)) > 1:
        raise ValueError(f"All dimensions of input must be of equal length, not {x.shape}")
    values = as_array(val, x.dtype)
    if wrap and x.ndim == 2:
        Flat(x)[:: x.shape[1] + 1] = values
    elif values.size:
        main = _Diagonal(tuple((axis, 0) for axis in range(x.ndim)))
        rebind(x, main.write(node_of(x), node_of(cycled(values, min(x.shape)))))
