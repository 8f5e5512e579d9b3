"""Products in which one factor is a sparse array: SciPy's, pydata's or our own."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharded.array import Array, node_of, wrap
from sharded.graph import build, contract
from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise, Composite, Label
from sharded.graph.results import ResultType
from sharded.graph.sharding_rules import place_result
from sharded.kernels.dtypes import is_narrow
from sharded.kernels.libraries.sparse import SparseProduct
from sharded.ops.base.array_steps import reshaped, rows_at, to_back, to_front
from sharded.ops.base.composite import Operation
from sharded.ops.base.operands import INDEX, ArrayLike, as_array, as_node, new_placement
from sharded.ops.reductions.segments import binned
from sharded.sharding.box import Shape
from sharded.stages.limits import Limits

_COPIES = 3
"""Of its operands and its result, that SciPy may hold at once."""


def is_foreign_sparse(kind: type) -> bool:
    """Whether it is a class of SciPy's or pydata's sparse arrays. It imports neither."""
    names = ("scipy.sparse", "sparray"), ("scipy.sparse", "spmatrix"), ("sparse", "SparseArray")
    return issubclass(kind, tuple(getattr(sys.modules.get(module), name, ()) for module, name in names))


def _ravelled(coordinates: Sequence[Array], shape: Shape, like: Array) -> Array:
    index = coordinates[0] if coordinates else wrap(build.full(0, like.shape, INDEX, node_of(like).placement))
    for own, length in zip(coordinates[1:], shape[1:]):
        index = index * length + own
    return index


@dataclass(frozen=True)
class _Densified(Operation):
    """The array with the given entries, from their values and their coordinates. Products look through it."""

    shape: Shape

    def definition(self, data: Array, *coordinates: Array) -> Array:  # type: ignore[override]
        return reshaped(binned(_ravelled(coordinates, self.shape, data), math.prod(self.shape), data), self.shape)

    def fast_form(self, limits: Limits, *inputs: Array) -> None:
        return None


def from_entries(data: Array, coordinates: Sequence[Array], shape: Shape) -> Node:
    """As a dense array, which a product never makes."""
    result = ResultType(shape, data.dtype, new_placement(shape, data.dtype))
    return node_of(_Densified(shape)([data, *coordinates], result)[0])


def as_factor(x: ArrayLike) -> Node:
    """As `as_node`, but it takes sparse arrays too."""
    if isinstance(x, Array) or not is_foreign_sparse(type(x)):
        return as_node(x)
    if getattr(x, "fill_value", 0) != 0:
        raise ValueError(f"a sparse factor must have the fill value 0, not {x.fill_value}")
    entries = x.asformat("coo")
    return from_entries(as_array(entries.data), [as_array(own, INDEX) for own in entries.coords], x.shape)


def _entries(x: Node) -> list[Array]:
    op, inputs = x.op, x.inputs
    return list(map(wrap, inputs)) if isinstance(op, Composite) and isinstance(op.operation, _Densified) else []


def cast_factor(x: Node, dtype: np.dtype) -> Node:
    if x.dtype == dtype or not (entries := _entries(x)):
        return build.cast(x, dtype)
    return from_entries(as_array(entries[0], dtype), entries[1:], x.shape)


@dataclass(frozen=True)
class _SparseProduct(Operation):
    """As the kernel of that name. Its inputs are the dense array, and the entries' values, rows and columns."""

    axes: int
    shape: Shape

    def definition(self, x: Array, data: Array, row: Array, column: Array) -> Array:  # type: ignore[override]
        others = x.shape[: x.ndim - self.axes]
        table = wrap(to_front(node_of(x), range(len(others), x.ndim)))
        terms = rows_at(reshaped(table, (x.size // math.prod(others), *others)), column)
        totals = binned(row, math.prod(self.shape), terms * reshaped(data, data.shape + (1,) * len(others)))
        return wrap(to_back(node_of(reshaped(totals, self.shape + others)), range(len(self.shape))))

    def fast_form(self, limits: Limits, x: Array, *entries: Array) -> Array | None:  # type: ignore[override]
        """Where a block has room for all the entries and for some vectors, and each device has vectors of its own."""
        kept = x.ndim - self.axes
        vector = x.itemsize * (math.prod(x.shape[kept:]) + math.prod(self.shape))
        is_divided = math.prod(x.shape[:kept]) >= max(math.prod(node_of(own).placement.grid) for own in (x, *entries))
        has_room = 2 * (1 + _COPIES) * (vector + sum(own.nbytes for own in entries)) <= limits.scratch
        if not (has_room and is_divided) or is_narrow(x.dtype):
            return None
        labels, rows = tuple(range(x.ndim)), dict[Label, int](enumerate(self.shape, x.ndim))
        inputs, whole = (labels, *[("entry",)] * len(entries)), frozenset(["entry", *labels[kept:], *rows])
        op = Blockwise(SparseProduct(self.axes, self.shape), inputs, (*labels[:kept], *rows), whole, workspace=_COPIES)
        return wrap(build.blockwise(op, list(map(node_of, (x, *entries))), x.dtype, rows))


def contract_factors(a: Node, left: Sequence[Label], b: Node, right: Sequence[Label], output: Sequence[Label]) -> Node:
    """As `contract`. What a sparse factor does not store takes no part, even beside a NaN."""
    x, labels, sparse, own = (b, right, a, left) if _entries(a) else (a, left, b, right)
    if not (entries := _entries(sparse)) or not (x.size and sparse.size):
        return contract.contract(a, left, b, right, output)
    data, coordinates, sizes = entries[0], dict(zip(own, entries[1:])), dict(zip(own, sparse.shape))
    shared, rows = [label for label in labels if label in own], [label for label in output if label in own]
    others = [label for label in labels if label in output and label not in own]
    x = contract.sum_to_labels(x, labels, others + shared)
    indices: Any = [
        _ravelled([coordinates[label] for label in each], tuple(sizes[label] for label in each), data)
        for each in (rows, shared)
    ]
    shape = x.shape[: len(others)] + tuple(sizes[label] for label in rows)
    operands = (x.placement, x.nbytes, tuple(others + shared)), (node_of(data).placement, data.nbytes, (None,))
    result = ResultType(shape, x.dtype, place_result(operands, tuple(others + rows), shape, x.dtype.itemsize))
    (made,) = _SparseProduct(len(shared), shape[len(others) :])([wrap(x), data, *indices], result)
    return contract.sum_to_labels(node_of(made), others + rows, output)
