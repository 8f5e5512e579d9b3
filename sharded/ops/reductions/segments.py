"""Reductions by group: each element names the bin that it goes to."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass

import numpy as np

from sharded.array import Array, wrap
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.graph.results import ResultType
from sharded.graph.sharding_rules import common_mesh
from sharded.kernels.binning import BinCounts, BinTotals
from sharded.kernels.dtypes import kind_of
from sharded.kernels.magnitudes import is_float_product
from sharded.kernels.monoids import UfuncMonoid, neutral
from sharded.ops.base import ufuncs
from sharded.ops.base.composite import Operation
from sharded.ops.base.elementwise import where
from sharded.ops.base.operands import INDEX, ArrayLike, as_array, as_node
from sharded.ops.base.out_sharding import takes_out_sharding
from sharded.ops.base.ufunc_reduce import extremes, filled
from sharded.ops.reductions import reductions
from sharded.sharding.placement import default_placement
from sharded.stages.limits import Limits
from sharded.stages.routes import are_tables_cheaper

__all__ = ["bincount", "segment_max", "segment_mean", "segment_min", "segment_prod", "segment_sum"]


def binned(index: Array, length: int, values: Array | None = None, ufunc: np.ufunc = np.add) -> Array:
    """Combines the values, or else counts, in `length` bins. An index of `length` discards its element.

    The values have the index's axes, then any others, which the result keeps.
    """
    bins = as_node(index, INDEX)
    terms = filled(1, bins.shape, INDEX, bins) if values is None else as_node(values)
    monoid = UfuncMonoid(ufunc, terms.dtype)
    (wide,) = monoid.state_dtypes
    terms = build.cast(terms, wide)
    # A block's own product may be out of range.
    if not (length and terms.size and bins.ndim) or is_float_product(ufunc, wide):
        return as_array(_scattered(wrap(bins), wrap(terms), length, ufunc), monoid.dtype)
    operation, inputs = Binned(length, ufunc), [bins] if values is None else [bins, terms]
    (totals,) = operation(list(map(wrap, inputs)), ResultType.of(operation.by_tables(*inputs)))
    return as_array(totals, monoid.dtype)


@dataclass(frozen=True)
class Binned(Operation):
    """Its inputs are the index and, unless it counts, the values."""

    length: int
    ufunc: np.ufunc

    def definition(self, *inputs: Array) -> Array:
        index, *values = inputs
        terms = values[0] if values else wrap(filled(1, index.shape, INDEX, as_node(index)))
        return _scattered(index, terms, self.length, self.ufunc)

    def fast_form(self, limits: Limits, *inputs: Array) -> Array | None:
        nodes = list(map(as_node, inputs))
        tables, senders = self.by_tables(*nodes), max(math.prod(x.placement.grid[: nodes[0].ndim]) for x in nodes)
        row_bytes, cells = tables.nbytes // self.length, math.prod(tables.placement.grid)
        # The definition fills a base, and cuts off its last bin.
        is_cheaper = are_tables_cheaper(limits, nodes[0].size, self.length, row_bytes, senders, cells, passes=2)
        return wrap(tables) if is_cheaper else None

    def by_tables(self, index: Node, *values: Node) -> Node:
        """Each block fills a table of its own, and the tables merge."""
        labels, dtype = tuple(tuple(range(x.ndim)) for x in (index, *values)), (index, *values)[-1].dtype
        kernel = BinTotals(self.ufunc, self.length) if values else BinCounts(self.length)
        output, monoid = ("bin", *labels[-1][index.ndim :]), UfuncMonoid(self.ufunc, dtype)
        op = p.Blockwise(kernel, labels, output, frozenset(["bin"]), monoid)
        return build.blockwise(op, [index, *values], dtype, {"bin": self.length})


def _scattered(index: Array, values: Array, length: int, ufunc: np.ufunc) -> Array:
    bins, terms = as_node(index), as_node(values)
    rest = terms.shape[bins.ndim :]
    shape, dtype = (length + 1, *rest), terms.dtype
    mesh, committed = common_mesh([(x.placement, x.nbytes, ()) for x in (bins, terms)])
    base = build.full(neutral(ufunc, dtype), shape, dtype, default_placement(mesh, shape, dtype.itemsize, committed))
    totals = build.scatter(ufunc, base, build.reshape(terms, (bins.size, *rest)), [build.reshape(bins, (bins.size,))])
    return wrap(build.take_box(totals, [range(length), *map(range, rest)]))


@takes_out_sharding
def bincount(x: ArrayLike, /, weights: ArrayLike = None, minlength: int = 0, *, length: int | None = None) -> Array:
    """How often each non-negative integer occurs, or the sum of its weights.

    With `length`, as in JAX, nothing runs to find the size: larger values are dropped and negative ones count as 0.
    """
    index = as_array(x, INDEX if isinstance(x, list | tuple) and not x else None)
    if index.ndim != 1:
        raise ValueError(f"bincount needs a 1-d array, not shape {index.shape}")
    if index.dtype.kind not in "biu":
        raise TypeError(f"bincount needs integers, not dtype {index.dtype}")
    if operator.index(minlength) < 0:
        raise ValueError("'minlength' must not be negative")
    if weights is not None:
        weights = as_array(weights)
        if weights.shape != index.shape:
            raise ValueError("The weights and list don't have the same length.")
        if not np.can_cast(weights.dtype, float):
            raise TypeError(f"weights of dtype {weights.dtype} cannot be cast safely to float64")
        weights = as_array(weights, float)
    if length is not None:
        return binned(as_array(index, INDEX).clip(0, length), operator.index(length), weights)
    least, greatest = extremes(index)[0].tolist() if index.size else (0, -1)
    if least < 0:
        raise ValueError(f"bincount needs non-negative integers, but one is {least}")
    return binned(index, max(greatest + 1, int(minlength)), weights)


def _segments(data: Array, segment_ids: ArrayLike, count: int | None, mode: str | None) -> tuple[Array, int]:
    ids = as_array(segment_ids)
    if ids.dtype.kind not in "iu":
        raise TypeError(f"segment_ids must be integers, not dtype {ids.dtype}")
    if data.shape[: ids.ndim] != ids.shape:
        raise ValueError(f"segment_ids of shape {ids.shape} must match the leading axes of data of shape {data.shape}")
    if mode not in (None, "drop", "fill", "clip", "promise_in_bounds"):
        raise ValueError(f"mode must be 'drop', 'fill', 'clip' or 'promise_in_bounds', not {mode!r}")
    ids = as_array(ids, INDEX)
    count = int(reductions.max(ids, initial=-1)) + 1 if count is None else operator.index(count)
    if count < 0:
        raise ValueError(f"num_segments must be non-negative, not {count}")
    if mode == "clip" and count:
        return ids.clip(0, count - 1), count
    return where((ids >= 0) & (ids < count), ids, count), count


def _reduce_segments(ufunc: np.ufunc, data: ArrayLike, ids: ArrayLike, count: int | None, mode: str | None) -> Array:
    values = as_array(data)
    return binned(*_segments(values, ids, count, mode), values, ufunc)


def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: str | None = None,
) -> Array:
    """The sum of the rows that share each id. Ids out of range are dropped, unless `mode` is "clip".

    `indices_are_sorted`, `unique_indices` and `bucket_size` are JAX's hints, and change nothing.
    """
    return _reduce_segments(np.add, data, segment_ids, num_segments, mode)


def segment_prod(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: str | None = None,
) -> Array:
    """The product of the rows that share each id, as in `segment_sum`."""
    return _reduce_segments(np.multiply, data, segment_ids, num_segments, mode)


def segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: str | None = None,
) -> Array:
    """The least of the rows that share each id. An empty segment has the dtype's greatest value."""
    return _reduce_segments(np.minimum, data, segment_ids, num_segments, mode)


def segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: str | None = None,
) -> Array:
    """The greatest of the rows that share each id. An empty segment has the dtype's least value."""
    return _reduce_segments(np.maximum, data, segment_ids, num_segments, mode)


def segment_mean(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: str | None = None,
) -> Array:
    """The mean of the rows that share each id. An empty segment has NaN."""
    values = as_array(data)
    dtype = np.dtype(float) if values.dtype.kind in "biu" else values.dtype
    index, count = _segments(values, segment_ids, num_segments, mode)
    totals = binned(index, count, as_array(values, np.promote_types(dtype, float) if kind_of(dtype) in "fc" else dtype))
    sizes = binned(index, count).reshape(count, *[1] * (totals.ndim - 1))
    return as_array(ufuncs.divide(totals, sizes), dtype)
