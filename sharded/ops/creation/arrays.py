"""New arrays from data, and constant ones, which take no memory until they are used."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.ops.base.operands import (
    ArrayLike,
    DTypeLike,
    aligned,
    as_dtype,
    as_node,
    as_shape,
    cast_dtype,
    holds_sources,
    host_array,
    is_sharded,
    new_node,
    new_placement,
    unwrapped,
)
from sharded.ops.base.out_sharding import takes_out_sharding
from sharded.ops.base.sources import is_source
from sharded.ops.base.strides import axis_order, is_dense, laid_out
from sharded.running import DRY_RUN
from sharded.sharding.box import Shape
from sharded.sharding.placement import Placement, default_placement

__all__ = [
    "array", "asanyarray", "asarray", "ascontiguousarray", "asfortranarray", "copy", "empty", "empty_like",
    "from_dlpack", "frombuffer", "fromiter", "full", "full_like", "ones", "ones_like", "zeros", "zeros_like",
]  # fmt: skip


def _axis_order(order: str | None, x: Array, source: Any) -> list[int]:
    """The axes from slowest to fastest in the memory that NumPy would allocate. Only views depend on it."""
    letter = "K" if order is None else order
    if isinstance(source, Array) and source.ndim == x.ndim:
        return axis_order(source, letter)
    is_fortran = isinstance(source, np.ndarray) and source.flags.fnc
    return axis_order(x, "F" if is_fortran and letter in ("A", "K") else letter)


def _new(node: Node, order: str | None, source: Any = None) -> Array:
    x = wrap(node, is_value=False)
    return laid_out(x, _axis_order(order, x, source))


def _has_order(x: Array, order: str | None) -> bool:
    return order in (None, "A", "K") or is_dense(x, axis_order(x, order))


@takes_out_sharding
def array(
    object: ArrayLike,
    dtype: DTypeLike = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Any = None,
    device: Any = None,
) -> Array:
    """An array with the given data. Host data is always copied, and so is a source unless `copy` is None."""
    x = unwrapped(object)
    reusable = (
        not copy
        and isinstance(x, Array)
        and (dtype is None or cast_dtype(as_node(x), dtype) == x.dtype)
        and (device is None or device in (x.device, x.sharding))
        and _has_order(x, order)
    )
    if copy is False and not reusable:
        raise ValueError("Unable to avoid copy while creating an array as requested: pass copy=None to allow one")
    if not reusable or x._is_value:
        x = _new(new_node(x, dtype, device), order, x)
    if copy and holds_sources(object) and not DRY_RUN.get():
        x.block_until_ready()
    return x[(None,) * (ndmin - x.ndim) + (...,)] if x.ndim < ndmin else x


@takes_out_sharding
def asarray(
    a: ArrayLike,
    dtype: DTypeLike = None,
    order: str | None = None,
    *,
    device: Any = None,
    copy: bool | None = None,
    like: Any = None,
) -> Array:
    """The array itself if it is already as requested, and otherwise a new one.

    A source, such as a Dask or Zarr array, an h5py dataset or any object with a shape, a dtype and slicing, is read
    by the devices when its values are needed. With `copy=True` they read it now.
    """
    return array(a, dtype, copy=copy, order=order, device=device)


asanyarray = asarray


def ascontiguousarray(a: ArrayLike, dtype: DTypeLike = None, *, like: Any = None) -> Array:
    """An array with at least one axis, that reshapes to a view in C order."""
    return array(a, dtype, copy=None, order="C", ndmin=1)


def asfortranarray(a: ArrayLike, dtype: DTypeLike = None, *, like: Any = None) -> Array:
    """An array with at least one axis, that reshapes to a view in Fortran order."""
    return array(a, dtype, copy=None, order="F", ndmin=1)


def copy(a: ArrayLike, order: str | None = "K", subok: bool = False) -> Array:
    """An independent array. It shares its blocks with `a` until one of the two is written to."""
    return array(a, order=order)


def frombuffer(
    buffer: Any, dtype: DTypeLike = float, count: int = -1, offset: int = 0, *, like: Any = None, device: Any = None
) -> Array:
    """A copy of the bytes in a buffer, as a 1-d array."""
    return array(np.frombuffer(buffer, dtype, count, offset), device=device)


def fromiter(iter: Iterable[Any], dtype: DTypeLike, count: int = -1, *, like: Any = None, device: Any = None) -> Array:
    """A 1-d array of the items of an iterable."""
    return array(np.fromiter(iter, dtype, count), device=device)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """An array with the data of any object that speaks DLPack."""
    if isinstance(x, Array):
        return array(x, copy=copy, device=device)
    if copy is False:
        raise BufferError("host data cannot become a sharded array without a copy: pass copy=None")
    return array(np.from_dlpack(x), device=device)


def _filler(fill_value: ArrayLike, dtype: DTypeLike) -> Node:
    if is_sharded(fill_value):
        return as_node(fill_value, dtype)
    return as_node(np.full(np.shape(fill_value), fill_value, dtype))


def _filled(filler: Node, shape: Shape, placement: Placement) -> Node:
    if not filler.shape and filler.value is not None and not filler.traces:
        return build.full(filler.value, shape, filler.dtype, placement)
    return build.pin(aligned(filler, shape), placement)


@takes_out_sharding
def full(
    shape: Any,
    fill_value: ArrayLike,
    dtype: DTypeLike = None,
    order: str | None = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Array:
    """An array with `fill_value`, which broadcasts, everywhere."""
    shape, filler = as_shape(shape), _filler(fill_value, dtype)
    if device is None and filler.placement.committed:
        device = filler.placement.mesh
    return _new(_filled(filler, shape, new_placement(shape, filler.dtype, device)), order)


@takes_out_sharding
def zeros(
    shape: Any, dtype: DTypeLike = None, order: str | None = "C", *, device: Any = None, like: Any = None
) -> Array:
    """An array of zeros."""
    return full(shape, np.zeros((), as_dtype(dtype)), order=order, device=device)


@takes_out_sharding
def ones(
    shape: Any, dtype: DTypeLike = None, order: str | None = "C", *, device: Any = None, like: Any = None
) -> Array:
    """An array of ones."""
    return full(shape, np.ones((), as_dtype(dtype)), order=order, device=device)


@takes_out_sharding
def empty(
    shape: Any, dtype: DTypeLike = None, order: str | None = "C", *, device: Any = None, like: Any = None
) -> Array:
    """An array that is meant to be filled. It starts as zeros, which cost nothing."""
    return zeros(shape, dtype, order, device=device)


def _model(a: ArrayLike) -> Array | np.ndarray:
    if is_source(a := unwrapped(a)):
        return np.broadcast_to(np.empty((), a.dtype), a.shape)
    return asarray(a) if is_sharded(a) else host_array(a)


def _like_placement(model: Array | np.ndarray, shape: Shape, dtype: np.dtype, device: Any) -> Placement:
    if not isinstance(model, Array) or (device is not None and device != model.device):
        return new_placement(shape, dtype, device)
    own = node_of(model).placement
    if shape == model.shape or (len(shape) == model.ndim and own.is_split):
        return own
    return default_placement(own.mesh, shape, dtype.itemsize, own.committed)


@takes_out_sharding
def full_like(
    a: ArrayLike,
    fill_value: ArrayLike,
    dtype: DTypeLike = None,
    order: str | None = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Array:
    """An array of `fill_value` with the shape, dtype and sharding of `a`."""
    model = _model(a)
    shape = model.shape if shape is None else as_shape(shape)
    filler = _filler(fill_value, model.dtype if dtype is None else dtype)
    chunks = node_of(model).chunks if isinstance(model, Array) and shape == model.shape else None
    filled = _filled(filler, shape, _like_placement(model, shape, filler.dtype, device))
    return _new(build.declare(filled, chunks), order, model)


@takes_out_sharding
def zeros_like(
    a: ArrayLike,
    dtype: DTypeLike = None,
    order: str | None = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Array:
    """An array of zeros with the shape, dtype and sharding of `a`."""
    model = _model(a)
    zero = np.zeros((), model.dtype if dtype is None else as_dtype(dtype))
    return full_like(model, zero, zero.dtype, order, shape=shape, device=device)


@takes_out_sharding
def ones_like(
    a: ArrayLike,
    dtype: DTypeLike = None,
    order: str | None = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Array:
    """An array of ones with the shape, dtype and sharding of `a`."""
    return full_like(a, 1, dtype, order, shape=shape, device=device)


def empty_like(
    prototype: ArrayLike,
    /,
    dtype: DTypeLike = None,
    order: str | None = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Array:
    """An array that is meant to be filled, with the shape, dtype and sharding of `prototype`."""
    return zeros_like(prototype, dtype, order, shape=shape, device=device)
