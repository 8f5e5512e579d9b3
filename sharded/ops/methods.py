"""Attaches the public functions to `Array` as its methods, attributes and operators."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from sharded.array import Array, extends_array, node_of, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.kernels.dtypes import kind_of
from sharded.ops.base import dtype_views, elementwise, shapes, ufuncs
from sharded.ops.base.caller import drops_result
from sharded.ops.base.driver.primitives import copied
from sharded.ops.base.operands import ArrayLike, DTypeLike, as_array, as_shape
from sharded.ops.base.out_sharding import takes_out_sharding
from sharded.ops.base.strides import strides_of
from sharded.ops.creation import arrays
from sharded.ops.indexing import coordinates, driver_subscripts, indexing
from sharded.ops.indexing.at import At
from sharded.ops.indexing.flat import Flat
from sharded.ops.manipulation import rearranging
from sharded.ops.manipulation.memory import Flags
from sharded.ops.math import products
from sharded.ops.operators import OPERATORS
from sharded.ops.ordering import searching, sorting
from sharded.ops.placement import device_put
from sharded.ops.reductions import reductions, scans
from sharded.running import compute_nodes, fetch_nodes
from sharded.sharding.shardings import Sharding

_SAME_AS_FUNCTIONS = {
    coordinates: "nonzero",
    elementwise: "round",
    indexing: "choose diagonal take trace",
    products: "dot",
    rearranging: "repeat",
    reductions: "all any argmax argmin max mean min prod ptp std sum var",
    scans: "cumprod cumsum",
    searching: "searchsorted",
    dtype_views: "view",
    shapes: "flatten ravel squeeze swapaxes",
    sorting: "argpartition argsort",
}
_FETCHED_AT_ONCE = 4096
"""How many elements of a computed vector iteration brings home at a time."""


def _one_or_many(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values


def _items(x: Array) -> Iterator[Array]:
    """Elements of a vector that is already computed come home in batches, rather than by a run for each."""
    source, start, batch = None, 0, np.empty(0)
    for i in range(len(x)):
        node = x._node if x._data is None and x.ndim == 1 else None
        if node is None or node.traces or node.held is None or (source is not None and source is not node):
            yield x[i]
            continue
        if i >= start + len(batch):
            box = [range(len(x))[i : i + _FETCHED_AT_ONCE]]
            source, start, batch = node, i, fetch_nodes([build.take_box(node, box)])[0]
        yield wrap(build.literal(batch[i - start, ...].copy(), node.placement.with_axes(())))


def _compute_quietly(node: Node) -> None:
    with contextlib.suppress(Exception):  # the node stays pending, so whatever uses it meets the error again
        compute_nodes([node])


@extends_array
class _Attributes:
    T = property(shapes.transpose, doc="A view with the axes reversed.")
    mT = property(shapes.matrix_transpose, doc="A view with the last two axes exchanged.")
    at = property(At, doc="`x.at[index].set(value)` and its kin, which return a new array.")
    flags = property(Flags, doc="What NumPy would say of its memory. `flags.writeable` can be set.")
    strides = property(strides_of, doc="The strides that NumPy's array would have, in bytes.")

    @property
    def base(self: Any) -> Array | None:
        """The array that this one is a view of, or None."""
        return self._base

    @property
    def real(self: Any) -> Array:
        """The real part, as a view."""
        return shapes.real(self)

    @real.setter
    def real(self: Any, value: ArrayLike) -> None:
        shapes.real(self)[...] = value

    @property
    def imag(self: Any) -> Array:
        """The imaginary part, as a view."""
        return shapes.imag(self)

    @imag.setter
    def imag(self: Any, value: ArrayLike) -> None:
        if self.dtype.kind != "c":
            raise TypeError(f"an array of dtype {self.dtype} has no imaginary part to set")
        shapes.imag(self)[...] = value

    @property
    def flat(self: Any) -> Flat:
        """The elements by their row-major position, to read, assign or iterate over."""
        return Flat(self)

    @flat.setter
    def flat(self: Any, value: ArrayLike) -> None:
        Flat(self)[...] = value


@extends_array
class _Methods:
    """Those whose arguments differ from the function's, or that have no function."""

    def __new__(  # type: ignore[misc]
        cls: Any,
        shape: Any,
        dtype: DTypeLike = float,
        buffer: Any = None,
        offset: int = 0,
        strides: Any = None,
        order: Any = None,
    ) -> Array:
        """As `empty`, or a copy of what NumPy would see in `buffer`."""
        if buffer is not None:
            return arrays.array(np.ndarray(shape, dtype, buffer, offset, strides, order))
        try:
            lengths = as_shape(shape)
        except TypeError as error:
            raise TypeError(f"sh.ndarray takes a shape, and sh.asarray takes data: {error}") from None
        return arrays.empty(lengths, dtype, order)

    def astype(
        self: Any,
        dtype: DTypeLike,
        order: str = "K",
        casting: Any = "unsafe",
        subok: bool = True,
        copy: bool = True,
        *,
        device: Any = None,
    ) -> Array:
        """The array converted to another dtype."""
        result = elementwise.astype(self, dtype, copy=copy, device=device, casting=casting)
        return result if order == "K" else arrays.array(result, copy=None, order=order)

    def clip(self: Any, min: ArrayLike = None, max: ArrayLike = None, out: Any = None, **options: Any) -> Array:
        """Limits the values to an interval. A bound of None is no bound."""
        return elementwise.clip(self, min, max, out, **options)

    def compress(self: Any, condition: ArrayLike, axis: int | None = None, out: Any = None, **options: Any) -> Array:
        """The slices along an axis for which `condition` is true. It also takes `size` and `fill_value`."""
        return indexing.compress(condition, self, axis, out, **options)

    def conjugate(self: Any) -> Array:
        """The complex conjugate. A real array is its own."""
        return self if kind_of(self.dtype) in "biuf" else ufuncs.conjugate(self)

    conj = conjugate

    def copy(self: Any, order: str = "C") -> Array:
        """An independent array, which shares its blocks with this one until either is written to."""
        if order == "C" and (result := copied(self)) is not None:
            return result
        return wrap(node_of(self)) if self._is_value else arrays.copy(self, order)

    def fill(self: Any, value: ArrayLike) -> None:
        """Sets every element to one value."""
        if shapes.ndim(value):
            raise ValueError(f"fill takes one value, not an array of shape {shapes.shape(value)}: assign x[...] = v")
        self[...] = value

    def partition(self: Any, kth: ArrayLike, axis: int = -1, kind: str = "introselect", order: Any = None) -> None:
        """Moves the `kth` elements to their sorted positions, in place."""
        self[...] = sorting.partition(self, kth, axis, kind, order)

    def put(self: Any, indices: ArrayLike, values: ArrayLike, mode: str = "raise") -> None:
        """Writes values at row-major positions, in place."""
        indexing.put(self, indices, values, mode)

    @takes_out_sharding
    def reshape(self: Any, *shape: Any, order: str = "C", copy: bool | None = None) -> Array:
        """The same elements in a new shape, given as a tuple or as separate lengths. A view where NumPy's is."""
        if not shape:
            raise TypeError("reshape() needs a shape")
        return shapes.reshape(self, _one_or_many(shape), order, copy=copy)

    def setflags(self: Any, write: bool | None = None) -> None:
        """Allows or forbids writes."""
        if write is not None:
            self.flags.writeable = write

    def sort(
        self: Any,
        axis: int | None = -1,
        kind: str | None = None,
        order: Any = None,
        *,
        stable: bool | None = None,
        descending: bool = False,
    ) -> Array:
        """A sorted copy, as in JAX. NumPy sorts in place, so it warns if the result is dropped."""
        if drops_result(sys._getframe(1)):
            warnings.warn("x.sort() returns a sorted copy: to sort in place, write x[...] = x.sort()", stacklevel=2)
        return sorting.sort(self, axis, kind, order, stable=stable, descending=descending)

    def transpose(self: Any, *axes: Any) -> Array:
        """A view with the axes in the given order, or reversed."""
        return shapes.transpose(self, _one_or_many(axes) if axes else None)

    def to_device(self: Any, device: Any, /, *, stream: Any = None) -> Array:
        """The array on a `Device`, a `Mesh`, a sharding or another array's `.device`: itself if it is there already."""
        if stream is not None:
            raise ValueError(f"devices have no streams, so stream must be None, not {stream!r}")
        is_there = device == (self.sharding if isinstance(device, Sharding) else self.device)
        return self if is_there else device_put(self, device)

    def copy_to_host_async(self: Any) -> None:
        """Starts computing the array, and does not wait for it."""
        if not (node := node_of(self)).is_known:
            threading.Thread(target=_compute_quietly, args=(node,), name="sharded prefetch", daemon=True).start()

    def item(self: Any, *index: Any) -> Any:
        """One element as a Python scalar: the only one, or that at a row-major position or an index."""
        if not index and self.size != 1:
            raise ValueError(f"can only convert an array of size 1 to a Python scalar, not shape {self.shape}")
        key = index[0] if len(index) == 1 and isinstance(index[0], tuple) else index
        if len(key) not in (0, 1, self.ndim):
            raise ValueError(f"incorrect number of indices for an array of shape {self.shape}: {key}")
        element = self if not key else self.flat[key[0]] if len(key) == 1 else self[key]
        return np.asarray(element).item()

    def tolist(self: Any) -> Any:
        """The elements as nested lists of Python scalars, within `gather_limit`."""
        return np.asarray(self).tolist()

    def tobytes(self: Any, order: Any = "C") -> bytes:
        """The raw bytes of the elements, within `gather_limit`."""
        is_fortran = order in ("F", "f") or (order in ("A", "a") and self.flags.f_contiguous)
        return np.asarray(self).tobytes("F" if is_fortran else order)

    def __iter__(self: Any) -> Iterator[Array]:
        if self._is_value and self.dtype.names:
            return (self[name] for name in self.dtype.names)
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return _items(self)

    def __contains__(self: Any, value: Any) -> bool:
        return bool(reductions.any(as_array(self == value)))

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        if ndigits is None and not self.ndim:
            return round(self.item())
        return elementwise.round(self, ndigits or 0)

    def __trunc__(self: Any) -> int:
        return int(self)

    def __floor__(self: Any) -> int:
        return math.floor(self._scalar().item())

    def __ceil__(self: Any) -> int:
        return math.ceil(self._scalar().item())

    def __delitem__(self: Any, key: Any) -> None:
        raise ValueError("cannot delete array elements: sh.delete gives a copy without them")

    def __copy__(self: Any) -> Array:
        return self.copy("K")

    def __deepcopy__(self: Any, memo: object) -> Array:
        duplicate = self.copy("K")
        duplicate.name = self.name
        return duplicate


for _name, _function in {
    **{name: getattr(module, name) for module, names in _SAME_AS_FUNCTIONS.items() for name in names.split()},
    **OPERATORS,
    "__getitem__": driver_subscripts.get_item,
    "__setitem__": driver_subscripts.set_item,
    "_set_shape": shapes.set_shape,
}.items():
    setattr(Array, _name, _function)
