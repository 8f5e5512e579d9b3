"""Views that change the dtype: parts of complex numbers, fields, and the same bytes as another type."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise, Label
from sharded.kernels.elementwise import BITCAST, COMPLEX, IMAG, REAL
from sharded.kernels.indexing import GetField, JoinItems, SetField, SplitItems
from sharded.ops.base.operands import ArrayLike, DTypeLike, as_array, as_dtype
from sharded.ops.base.strides import c_strides, strides_of
from sharded.ops.base.views import Derivation


@dataclass(frozen=True)
class _Part(Derivation):
    imaginary: bool

    def __call__(self, parent: Node) -> Node:
        return build.elementwise(IMAG if self.imaginary else REAL, [parent], np.finfo(parent.dtype).dtype)

    def write(self, parent: Node, value: Node) -> Node:
        other = _Part(not self.imaginary)(parent)
        return build.elementwise(COMPLEX, [other, value] if self.imaginary else [value, other], parent.dtype)

    def of(self, x: Array) -> Array:
        return wrap(self(node_of(x))) if x._is_value else self.view(x, strides_of(x))


def real(val: ArrayLike) -> Array:
    """The real part, as a view."""
    x = as_array(val)
    return _Part(imaginary=False).of(x) if x.dtype.kind == "c" else x


def imag(val: ArrayLike) -> Array:
    """The imaginary part: a view if the array is complex, and otherwise read-only zeros."""
    x = as_array(val)
    if x.dtype.kind == "c":
        return _Part(imaginary=True).of(x)
    zeros = wrap(build.full(np.zeros((), x.dtype), x.shape, x.dtype, node_of(x).placement))
    zeros._writeable = zeros._is_value
    return zeros


def _reinterpreted(x: Node, dtype: np.dtype) -> Node:
    """Goes by way of the largest unit that both item sizes are made of."""
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new:
        return x if x.dtype == dtype else build.elementwise(BITCAST, [x], dtype)
    unit, leading, total = math.gcd(old, new), x.shape[:-1], x.shape[-1] * old
    labels, whole = tuple(range(x.ndim)), frozenset(["piece"])
    if old > unit:
        small = dtype if new == unit else np.dtype(f"V{unit}")
        split = Blockwise(SplitItems(small), (labels,), (*labels, "piece"), whole)
        x = build.blockwise(split, [x], small, {"piece": old // unit})
    if new == unit:
        return build.reshape(x, (*leading, total // new))
    x = build.reshape(x, (*leading, total // new, new // unit))
    return build.blockwise(Blockwise(JoinItems(dtype), ((*labels, "piece"),), labels, whole), [x], dtype)


@dataclass(frozen=True)
class _Bytes(Derivation):
    dtype: np.dtype

    def __call__(self, parent: Node) -> Node:
        return _reinterpreted(parent, self.dtype)

    def write(self, parent: Node, value: Node) -> Node:
        return _reinterpreted(value, parent.dtype)


def _is_array_class(candidate: Any) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, Array | np.ndarray)


def view(a: ArrayLike, dtype: DTypeLike = None, type: Any = None) -> Array:
    """The same bytes as another dtype. If the item size changes, so does the length of the last axis."""
    x = as_array(a)
    if type is None and _is_array_class(dtype):
        dtype, type = None, dtype
    if type not in (None, Array, np.ndarray):
        raise TypeError(f"a sharded array has no view of type {type!r}: fetch it first with np.asarray")
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    if dtype != as_dtype(dtype) or dtype.shape:
        raise TypeError(f"a view needs a dtype in native byte order and without a shape, not {dtype}")
    strides = strides_of(x)
    if dtype.itemsize != x.itemsize:
        if not x.ndim:
            raise ValueError("Changing the dtype of a 0d array is only supported if the itemsize is unchanged")
        if x.size and x.shape[-1] != 1 and strides[-1] != x.itemsize:
            raise ValueError("To change to a dtype of a different size, the last axis must be contiguous")
        available = x.itemsize if dtype.itemsize < x.itemsize else x.shape[-1] * x.itemsize
        if not dtype.itemsize or available % dtype.itemsize:
            raise ValueError(
                f"cannot view {x.dtype} as {dtype}: {dtype.itemsize} is not a divisor of {available} bytes"
            )
        strides = (*strides[:-1], dtype.itemsize)
    return _Bytes(dtype).view(x, strides)


@dataclass(frozen=True)
class Field(Derivation):
    """Fields of a structured array. One that has a shape adds its axes at the end."""

    kernel: GetField

    def _sample(self, dtype: np.dtype) -> np.ndarray:
        return self.kernel.select(np.zeros((), dtype))

    def __call__(self, parent: Node) -> Node:
        sample = self._sample(parent.dtype)
        labels = tuple(range(parent.ndim))
        inner: dict[Label, int] = dict(enumerate(sample.shape, parent.ndim))
        op = Blockwise(self.kernel, (labels,), (*labels, *inner), frozenset(inner))
        return build.blockwise(op, [parent], sample.dtype, inner)

    def write(self, parent: Node, value: Node) -> Node:
        labels = tuple(range(value.ndim))
        outer, inner = labels[: parent.ndim], frozenset(labels[parent.ndim :])
        op = Blockwise(SetField(self.kernel), (outer, labels), outer, inner)
        return build.blockwise(op, [parent, value], parent.dtype)

    def of(self, x: Array) -> Array:
        sample = self._sample(x.dtype)
        return self.view(x, strides_of(x) + c_strides(sample.shape, sample.itemsize))
