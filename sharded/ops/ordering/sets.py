"""Distinct values, and arrays as sets. Results are sorted, and only their lengths come to the driver."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise
from sharded.kernels.dtypes import kind_of
from sharded.kernels.indexing import JoinItems
from sharded.kernels.monoids import UfuncMonoid
from sharded.kernels.ordering.lookups import DIFFERS, IsIn
from sharded.ops.base.array_steps import along, counting, flattened, joined, reshaped, rows_at, to_front, with_length
from sharded.ops.base.elementwise import where
from sharded.ops.base.joining import concatenate
from sharded.ops.base.operands import BOOL, INDEX, ArrayLike, as_array, as_node
from sharded.ops.ordering.sorting import argsort, sort, sorted_by
from sharded.ops.ordering.tables import Search, sorting_together, unsorted
from sharded.ops.reductions.segments import binned
from sharded.stages.cost import Work
from sharded.stages.limits import Limits

__all__ = [
    "intersect1d",
    "isin",
    "setdiff1d",
    "setxor1d",
    "union1d",
    "unique",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


def _differs(a: Array, b: Array) -> Array:
    return wrap(build.elementwise(DIFFERS, [as_node(a), as_node(b)], BOOL)) if kind_of(a.dtype) == "V" else a != b


def _sorted_and_order(keys: Array, is_order_used: bool) -> list[Array]:
    """Values alone are much faster to sort, so they carry their indices only if those will be used."""
    return sorted_by(keys, 0, keys, None) if is_order_used else [sort(keys), argsort(keys)]


def _length(x: Array, most: int) -> int:
    """Brings a length to the driver."""
    return int(x.astype(np.min_scalar_type(most)))


class _Groups(ABC):
    """The groups of equal keys, in their sorted order. Each has one true element of a mask."""

    def __init__(self, mask: Array) -> None:
        self._mask, self._count = mask, _length(mask.sum(), mask.size)

    def _chosen(self, x: Array) -> Array:
        return wrap(build.select(as_node(x), as_node(self._mask), self._count)) if self._count else x

    def _numbers(self) -> Array:
        return wrap(build.scan(np.add, as_node(self._mask, INDEX), 0)) - 1

    @abstractmethod
    def values(self) -> Array: ...

    @abstractmethod
    def indices(self) -> Array: ...

    @abstractmethod
    def inverse(self) -> Node: ...

    @abstractmethod
    def counts(self) -> Array: ...


class _SortedGroups(_Groups):
    """The mask has the first of each, among the sorted keys."""

    def __init__(self, keys: Array, equal_nan: bool, with_order: bool) -> None:
        self._sorted, self._order = _sorted_and_order(keys, with_order)
        earlier, later = self._sorted[:-1], self._sorted[1:]
        changes = _differs(earlier, later)
        if equal_nan and kind_of(keys.dtype) in "fcmM":
            changes = changes & (earlier == earlier)  # only NaN follows NaN
        super().__init__(concatenate([np.ones(min(keys.size, 1), bool), changes]))

    def values(self) -> Array:
        return self._chosen(self._sorted)

    def indices(self) -> Array:
        return self._chosen(self._order)

    def inverse(self) -> Node:
        return unsorted(as_node(self._numbers()), as_node(self._order))

    def counts(self) -> Array:
        length = self._sorted.size
        bounds = concatenate([self._chosen(counting(length, self._sorted)), [length]])
        return bounds[1:] - bounds[:-1]


class _BinnedGroups(_Groups):
    """For integers, with a bin for each from the least on. The mask has the bins that are not empty."""

    def __init__(self, keys: Array, least: Array, bins: int) -> None:
        self._keys, self._least = keys, least
        self._sizes = binned(self._bins(), bins)
        super().__init__(self._sizes > 0)

    def _bins(self) -> Array:
        return self._keys.astype(INDEX) - self._least

    def values(self) -> Array:
        return self._chosen((counting(self._mask.size, self._keys) + self._least).astype(self._keys.dtype))

    def indices(self) -> Array:
        return self._chosen(binned(self._bins(), self._mask.size, counting(self._keys.size, self._keys), np.minimum))

    def inverse(self) -> Node:
        return as_node(rows_at(self._numbers(), self._bins()))

    def counts(self) -> Array:
        return self._chosen(self._sizes)


def _groups(keys: Array, equal_nan: bool, with_order: bool) -> _Groups:
    """Integers need no sort if there are more of them than bins in their range."""
    if keys.dtype.kind in "biu" and keys.size:
        least = keys.min().astype(INDEX)
        span = (keys.max().astype(INDEX) - least).astype(np.uint64)  # right even where the difference wraps around
        if (bins := _length(span.clip(max=keys.size), keys.size) + 1) <= keys.size:
            return _BinnedGroups(keys, least, bins)
    return _SortedGroups(keys, equal_nan, with_order)


def _records(x: Node, axis: int) -> Array:
    """One key for each slice along an axis."""
    width = math.prod(with_length(x.shape, axis))
    if not width:
        return wrap(build.full(False, (x.shape[axis],), BOOL, x.placement.with_axes([x.placement.axes[axis]])))
    rows = build.reshape(to_front(x, [axis]), (x.shape[axis], width))
    record = np.dtype([(f"f{column}", x.dtype) for column in range(width)])
    op = Blockwise(JoinItems(record), (("row", "column"),), ("row",), frozenset(["column"]))
    return wrap(build.blockwise(op, [rows], record))


def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct elements, always sorted; or the distinct slices along `axis`, each of which must fit a device."""
    x = as_node(ar)
    axis = None if axis is None else normalize_axis_index(axis, x.ndim)
    if axis is None or x.ndim == 1:
        groups = _groups(flattened(wrap(x)), equal_nan, return_index or return_inverse)
        results, shape = [groups.values()], x.shape
    else:
        groups = _groups(_records(x, axis), equal_nan, True)
        results, shape = [along(wrap(x), axis, groups.indices())], (x.shape[axis],)
    if return_index:
        results.append(groups.indices())
    if return_inverse:
        results.append(wrap(build.reshape(groups.inverse(), shape), is_value=False))
    if return_counts:
        results.append(groups.counts())
    return tuple(results) if len(results) > 1 else results[0]


def unique_values(x: ArrayLike, /) -> Array:
    """The distinct elements. Each NaN is distinct."""
    return unique(x, equal_nan=False)


def unique_counts(x: ArrayLike, /) -> UniqueCountsResult:
    """The distinct elements, and how often each occurs."""
    return UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


def unique_inverse(x: ArrayLike, /) -> UniqueInverseResult:
    """The distinct elements, and the indices into them that rebuild `x`."""
    return UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


def unique_all(x: ArrayLike, /) -> UniqueAllResult:
    """The distinct elements, where each first occurs, the indices that rebuild `x`, and the counts."""
    return UniqueAllResult(*unique(x, return_index=True, return_inverse=True, return_counts=True, equal_nan=False))


@dataclass(frozen=True)
class _IsIn(Search):
    def definition(self, needles: Array, table: Array) -> Array:  # type: ignore[override]
        """In a stable sort of both, a needle is found if the first of its equals is an entry."""
        both = joined([table, flattened(needles)], 0)
        keys, order = sorted_by(both, 0, both, None)
        is_first = concatenate([[True], _differs(keys[:-1], keys[1:])])
        marks = where(is_first, 2 * counting(both.size, both) + (order < table.size), 0)
        is_found = wrap(build.scan(np.maximum, as_node(marks), 0)) & 1 == 1
        return reshaped(wrap(unsorted(as_node(is_found), as_node(order)))[table.size :], needles.shape)

    def defined_work(self, limits: Limits, needles: Array, *table: Array) -> Work:
        return sorting_together(limits, needles, *table)


def _compared_as(needles: Node, table: Node) -> np.dtype | None:
    """None if the two can have nothing in common."""
    kinds = {kind_of(needles.dtype), kind_of(table.dtype)}
    # Text equals no other kind, but NumPy converts both if it sorts, which it does by this rule.
    if len(kinds) > 1 and kinds & {"S", "U"} and table.size < 10 * needles.size**0.145:
        return None
    try:
        dtype = np.result_type(needles.dtype, table.dtype)
    except TypeError:
        return None
    return None if kinds == {"m", "M"} else dtype


def isin(
    element: ArrayLike,
    test_elements: ArrayLike,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> Array:
    """Whether each element is among `test_elements`. The sizes choose the algorithm, whatever `kind` asks."""
    needles, table = as_node(element), as_node(flattened(test_elements))
    np.isin(np.zeros(1, needles.dtype), np.zeros(1, table.dtype), kind=kind)  # type: ignore[arg-type]  # its errors
    if {needles.dtype.kind, table.dtype.kind} == {"i", "u"} and np.result_type(needles.dtype, table.dtype).kind == "f":
        # No integer holds both, and a float would round them. They can agree only on what both can hold.
        values, wrapped = wrap(needles), as_array(wrap(table), np.uint64)
        is_shared = (values >= 0) & (values <= np.iinfo(np.int64).max)
        found = isin(as_array(values, np.uint64), wrapped) & is_shared
        return wrap(as_node(~found if invert else found), is_value=False)
    if (dtype := _compared_as(needles, table)) is None:
        return wrap(build.full(invert, needles.shape, BOOL, needles.placement), is_value=False)
    found = _IsIn(IsIn(), UfuncMonoid(np.logical_or, BOOL)).apply(build.cast(needles, dtype), build.cast(table, dtype))
    return wrap(as_node(~found if invert else found), is_value=False)


def _as_set(a: ArrayLike, assume_unique: bool) -> Array:
    return flattened(a) if assume_unique else unique(a)


def union1d(ar1: ArrayLike, ar2: ArrayLike) -> Array:
    """The values that are in either array."""
    return unique(concatenate([ar1, ar2], axis=None))


def intersect1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False, return_indices: bool = False) -> Any:
    """The values that are in both arrays, and on request where they first occur in each."""
    with_places = return_indices and not assume_unique
    (first, *first_places), (second, *second_places) = (
        unique(x, return_index=True) if with_places else [_as_set(x, assume_unique)] for x in (ar1, ar2)
    )
    both = concatenate([first, second])
    ordered, order = _sorted_and_order(both, return_indices)
    is_shared = ~_differs(ordered[:-1], ordered[1:])
    if not return_indices:
        return ordered[:-1][is_shared]
    in_first, in_second = order[:-1][is_shared], order[1:][is_shared] - first.size
    if with_places:
        in_first, in_second = first_places[0][in_first], second_places[0][in_second]
    return ordered[:-1][is_shared], in_first, in_second


def setdiff1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Array:
    """The values of the first array that are not in the second."""
    values = _as_set(ar1, assume_unique)
    return values[isin(values, ar2, invert=True)]


def setxor1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Array:
    """The values that are in just one of the arrays."""
    ordered = sort(concatenate([_as_set(ar1, assume_unique), _as_set(ar2, assume_unique)]))
    if not ordered.size:
        return ordered
    changes = concatenate([[True], _differs(ordered[:-1], ordered[1:]), [True]])
    return ordered[changes[:-1] & changes[1:]]
