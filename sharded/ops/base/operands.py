"""From what users pass to nodes, and from a result back to what they asked for."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from sharded.array import Array, node_of, rebind, wrap
from sharded.driver_memory import LITERAL_BYTES
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.graph.primitives import File
from sharded.kernels.dates import UNITS, finest_unit
from sharded.kernels.dtypes import kind_of
from sharded.kernels.monoids import UfuncMonoid
from sharded.ops.base.sources import is_dask, is_source, source_node
from sharded.running import current_fleet, put
from sharded.sharding.box import Shape
from sharded.sharding.placement import Placement, default_placement
from sharded.sharding.shardings import requested_placement
from sharded.storage import StoredArray, from_memmap
from sharded.trees import hidden, is_branch

ArrayLike = Any
DTypeLike = Any
Axes = int | tuple[int, ...] | None

BOOL = np.dtype(bool)
INDEX = build.INDEX
WEAK = (bool, int, float, complex)
"""Python's own numbers take the precision of the arrays that they meet."""


class Elements:
    """Not an array, but an operand that stands for one, as `x.flat` does."""

    __slots__ = ()
    copy: Callable[[], Array]


def as_dtype(dtype: DTypeLike) -> np.dtype:
    """In native byte order, which is all that the devices hold."""
    result = np.dtype(dtype)
    if result.hasobject:
        raise TypeError(f"sharded arrays cannot hold dtype {result}: convert it to numbers or fixed-width strings")
    return result if result.isnative else result.newbyteorder("=")


def as_lengths(shape: Any) -> Shape:
    """From an integer or a sequence of them, of either sign."""
    is_sequence = isinstance(shape, Iterable) and getattr(shape, "ndim", None) != 0
    return tuple(map(operator.index, shape if is_sequence else [shape]))


def as_shape(shape: Any) -> Shape:
    lengths = as_lengths(shape)
    if any(length < 0 for length in lengths):
        raise ValueError(f"negative dimensions are not allowed: {lengths}")
    return lengths


def as_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """None means all of them."""
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def new_placement(shape: Shape, dtype: np.dtype, device: Any = None) -> Placement:
    if device is None:
        return default_placement(current_fleet().mesh, shape, dtype.itemsize)
    return requested_placement(device, shape, dtype.itemsize)


def unwrapped(x: Any) -> Any:
    """The sharded or Dask array inside one of xarray's arrays, or else `x` itself."""
    data = getattr(getattr(x, "variable", x), "_data", None) if _is_xarrays(type(x)) else None
    return data if isinstance(data, Array) or is_dask(data) else x


def _is_xarrays(kind: type) -> bool:
    xarray = sys.modules.get("xarray")
    return issubclass(kind, (getattr(xarray, "DataArray", ()), getattr(xarray, "Variable", ())))


def is_jax(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("jax"), "Array", ()))


def holds_arrays(x: Any) -> bool:
    """Whether nested lists have a sharded array somewhere, which NumPy's conversion would gather."""
    kinds = set(map(type, x))
    if any(map(_is_xarrays, kinds)):
        kinds.update(type(unwrapped(item)) for item in x)
    return Array in kinds or (
        not kinds.isdisjoint((list, tuple)) and any(isinstance(item, list | tuple) and holds_arrays(item) for item in x)
    )


def is_sharded(x: Any) -> bool:
    """Whether NumPy's conversion of an operand would fetch from the devices."""
    return isinstance(unwrapped(x), Array | Elements) or (isinstance(x, list | tuple) and holds_arrays(x))


def host_array(x: Any, dtype: DTypeLike = None) -> np.ndarray:
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask: pass x.filled(value) instead")
    value = np.asarray(x, dtype)
    if (value.dtype.hasobject and not value.ndim and value[()] is x) or (value.ndim == 1 and _is_mapping(x)):
        _refuse_object(x)
    return value.astype(as_dtype(value.dtype), copy=False)


def _is_mapping(x: Any) -> bool:
    """NumPy would make an array of its keys."""
    return type(x) not in (np.ndarray, list) and isinstance(x, Mapping) and not hasattr(x, "__array__")


def _refuse_object(x: Any) -> None:
    hidden.refuse_hidden(x)
    if is_branch(x) and x is not None:
        remedy = "apply the function to its leaves with sh.tree.map"
    elif hasattr(x, "nnz"):
        remedy = "use sh.sparse for a sparse matrix, or make it dense"
    elif hidden.holds_arrays(x, np.ndarray):
        remedy = hidden.remedy_for(x)
    else:
        remedy = "convert it to numbers or fixed-width strings"
    raise TypeError(f"sharded arrays cannot hold dtype object, which this {type(x).__name__} would need: {remedy}")


def file_node(stored: StoredArray) -> Node:
    return build.source(File(stored), stored.shape, stored.dtype, new_placement(stored.shape, stored.dtype))


def as_node(x: ArrayLike, dtype: DTypeLike = None) -> Node:
    """The node of an operand: an array, a source, or anything that NumPy can convert, which is copied."""
    if isinstance(x, Array) or isinstance(x := unwrapped(x), Array):
        node = node_of(x)
    elif isinstance(x, list | tuple) and (holds_arrays(x) or holds_sources(x)):
        node = _stacked([as_node(item, dtype) for item in x])
    elif isinstance(x, Elements):
        node = node_of(x.copy())
    elif isinstance(x, np.memmap) and (stored := from_memmap(x)) is not None:
        node = file_node(stored)
    elif is_source(x):
        node = source_node(x, _uploaded)
    else:
        return _uploaded(x, dtype)
    return node if dtype is None else build.cast(node, cast_dtype(node, dtype))


def new_node(x: ArrayLike, dtype: DTypeLike = None, device: Any = None) -> Node:
    """As `as_node`, for an array that the user asked for: host data goes straight to its place."""
    if is_sharded(x) or isinstance(x, np.memmap) or holds_sources(x):
        node = as_node(x, dtype)
        return node if device is None else build.pin(node, new_placement(node.shape, node.dtype, device))
    value = host_array(x, dtype)
    return put(value, new_placement(value.shape, value.dtype, device))


def cast_dtype(x: Node, requested: DTypeLike) -> np.dtype:
    """What NumPy makes of a dtype with no length or unit, such as `str`."""
    dtype = as_dtype(requested)
    if dtype == np.dtype("M8") and x.dtype.kind in "SU" and x.size:  # the text decides, so it is read now
        op = p.Blockwise(finest_unit, (tuple(range(x.ndim)),), (), combine=UfuncMonoid(np.maximum, INDEX), workspace=2)
        return np.dtype(f"M8[{UNITS[int(wrap(build.blockwise(op, [x], INDEX)))]}]")
    return np.empty(0, x.dtype).astype(dtype).dtype if kind_of(dtype) in "SUVmM" else dtype


def _uploaded(x: Any, dtype: DTypeLike = None) -> Node:
    value = host_array(x, dtype)
    itemsize = value.itemsize if value.nbytes > LITERAL_BYTES else 0
    return put(value, default_placement(current_fleet().mesh, value.shape, itemsize))


def holds_sources(x: Any) -> bool:
    """Whether it is a source, or nested lists that begin with one."""
    while isinstance(x, list | tuple) and x:
        x = x[0]
    return is_source(unwrapped(x))


def _stacked(parts: list[Node]) -> Node:
    if len({part.shape for part in parts}) > 1:
        raise ValueError(f"cannot make an array of parts with shapes {[part.shape for part in parts]}")
    dtype = np.result_type(*{part.dtype for part in parts})
    return build.concatenate([build.expand_dims(build.cast(part, dtype), [0]) for part in parts], 0)


def as_array(x: ArrayLike, dtype: DTypeLike = None) -> Array:
    """The array itself, if it is one of that dtype already."""
    if isinstance(x, Array) and (dtype is None or x.dtype == dtype):
        return x
    return wrap(as_node(x, dtype), is_value=False)


def promoted(*operands: ArrayLike) -> list[Node]:
    """Nodes of the operands' common dtype."""
    nodes = [x if type(x) in WEAK else as_node(x) for x in operands]
    typed = [build.number_type(x)() if build.is_weak(x) else x for x in nodes]
    dtype = np.result_type(*(x.dtype if isinstance(x, Node) else x for x in typed))
    return [build.cast(x, dtype) if isinstance(x, Node) else as_node(x, dtype) for x in nodes]


def broadcasts_to(own: Shape, shape: Shape) -> bool:
    return len(own) <= len(shape) and all(each in (1, length) for each, length in zip(own[::-1], shape[::-1]))


def broadcast_to_shape(x: Node, shape: Shape) -> Node:
    if not broadcasts_to(x.shape, shape):
        raise ValueError(f"could not broadcast input array from shape {x.shape} into shape {shape}")
    return build.broadcast(x, shape)


def aligned(value: Node, shape: Shape) -> Node:
    """A value to assign, broadcast. As in NumPy, it may have extra leading axes of length 1."""
    extra = value.ndim - len(shape)
    if extra > 0 and math.prod(value.shape[:extra]) == 1:
        value = build.reshape(value, value.shape[extra:])
    return broadcast_to_shape(value, shape)


def check_out(out: Any) -> Array:
    if not isinstance(out, Array):
        raise TypeError(
            f"out must be a sharded array, not {type(out).__name__}: to fill a NumPy array, assign np.asarray(result)"
        )
    return out


def deliver(result: Node, out: Any = None, casting: Any = "unsafe") -> Array:
    """A new array, or `out` with the result written to it."""
    if out is None:
        return wrap(result)
    if check_out(out).shape != result.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {result.shape}")
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(f"cannot cast the result from {result.dtype} to {out.dtype} with casting rule {casting!r}")
    rebind(out, build.cast(result, out.dtype))
    return out
