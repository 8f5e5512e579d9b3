"""Looking needles up in a table: the algorithms that `searchsorted`, `isin` and `interp` share."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sharded.array import Array, wrap
from sharded.autodiff import axes
from sharded.autodiff.batching import batch
from sharded.graph import build
from sharded.graph import primitives as p
from sharded.graph.node import Node
from sharded.graph.results import ResultType
from sharded.kernels.monoids import UfuncMonoid
from sharded.kernels.ordering.lookups import TableKernel
from sharded.ops.base.composite import Operation
from sharded.ops.base.operands import INDEX, as_node
from sharded.ops.ordering import costs
from sharded.stages.cost import Work
from sharded.stages.limits import Limits

_WORKSPACE = 3
"""Contiguous needles, a tile's temporaries, and the table's index."""
_MOST_PASSES = 16
"""Each is a stage of its own, and the plan must not grow with the data."""


def unsorted(values: Node, order: Node) -> Node:
    """Sends `values[i]` back to place `order[i]`, where `order` is a permutation."""
    return build.scatter(None, build.full(0, values.shape, values.dtype, values.placement), values, [order])


@dataclass(frozen=True)
class Search(Operation):
    """A kernel on needles and the columns of a table. Its definition is for when neither fits on a device."""

    kernel: TableKernel
    combine: UfuncMonoid | None = None
    """Merges the answers from the blocks of a table, if that can be done."""

    @abstractmethod
    def defined_work(self, limits: Limits, needles: Array, *table: Array) -> Work: ...

    def apply(self, needles: Node, *table: Node) -> Array:
        inputs = list(map(wrap, (needles, *table)))
        described = as_node(self._by_blocks(not self.combine or table[0].size <= needles.size, *inputs))
        if not table[0].size or not needles.size:
            return wrap(build.full(0, needles.shape, described.dtype, needles.placement))
        return self(inputs, ResultType.of(described))[0]

    def fast_form(self, limits: Limits, *inputs: Array) -> Array | None:
        return costs.cheapest(limits, self.algorithms(limits, *inputs))

    def algorithms(self, limits: Limits, needles: Array, *table: Array) -> Iterator[costs.Algorithm[Array | None]]:
        length, row_bytes = table[0].size, sum(x.itemsize for x in table)
        result_bytes = self.kernel.dtype(*(x.dtype for x in table)).itemsize
        own, entries = needles.size / parts_of(needles), length / parts_of(table[0])
        reading = costs.in_blocks(limits, own, needles.itemsize)
        fetching = Work(moved_bytes=(length - entries) * row_bytes, messages=parts_of(table[0]) - 1)
        fetching = fetching.plus(costs.in_blocks(limits, length, row_bytes))
        preparing = self._preparing(limits, length, row_bytes)
        room = limits.scratch // 2  # the rest is for the blocks

        if length * row_bytes <= limits.block_bytes:
            work = self._finding(limits, own, length, row_bytes).plus(
                reading, fetching, preparing.times(reading.blocks)
            )
            yield work, lambda: self._by_blocks(True, needles, *table)

        passes = max(1, -(-(1 + self.kernel.index_copies) * length * row_bytes // max(1, room)))
        if passes <= (min(_MOST_PASSES, length // 2 or 1) if self.combine else 1):
            stored = costs.storing(limits, passes * own, result_bytes), costs.shuffling(limits, entries, row_bytes, 1)
            each = self._finding(limits, own, length / passes, row_bytes).plus(reading)
            each = each.plus(Work(messages=2 * (parts_of(needles) - 1)))
            yield (
                fetching.plus(preparing, *stored, each.times(passes)),
                lambda: self._in_passes(passes, needles, *table),
            )

        if self.combine and (1 + _WORKSPACE) * needles.size * (needles.itemsize + result_bytes) <= room:
            loop, block = costs.in_blocks(limits, entries, row_bytes), min(entries, limits.elements(row_bytes))
            sums = Work(memory_bytes=needles.size * (needles.itemsize + 3 * result_bytes))
            each = self._finding(limits, needles.size, block, row_bytes).plus(sums)
            moved = (needles.size - own) * needles.itemsize + needles.size * result_bytes * (entries < length)
            exchange = Work(moved_bytes=moved, messages=parts_of(needles) + parts_of(table[0]) - 2)
            work = loop.plus(each.plus(self._preparing(limits, block, row_bytes)).times(loop.blocks), exchange)
            yield work, lambda: self._by_blocks(False, needles, *table)

        yield self.defined_work(limits, needles, *table), lambda: None

    def _preparing(self, limits: Limits, length: float, row_bytes: int) -> Work:
        sorting = costs.halving(limits, length * self.kernel.index_copies, length)
        return sorting.plus(Work(memory_bytes=2 * length * row_bytes))

    def _finding(self, limits: Limits, needles: float, length: float, row_bytes: int) -> Work:
        """The steps of a search that lie further apart than a block is long miss the cache."""
        misses = needles * math.log2(1 + length / limits.elements(row_bytes))
        return costs.halving(limits, needles, length).plus(Work(misses=misses))

    def _by_blocks(self, sends_table: bool, needles: Array, *table: Array) -> Array:
        """Sends all of the one to each block of the other."""
        labels = tuple(range(needles.ndim))
        whole, combine = (["entry"], None) if sends_table else (labels, self.combine)
        op = p.Blockwise(
            self.kernel, (labels, *[("entry",)] * len(table)), labels, frozenset(whole), combine, _WORKSPACE
        )
        dtype = self.kernel.dtype(*(x.dtype for x in table))
        return wrap(build.blockwise(op, list(map(as_node, (needles, *table))), dtype))

    def _in_passes(self, passes: int, needles: Array, *table: Array) -> Array:
        """Each device takes a part of the table once, and goes over its needles."""
        described, rows = ResultType.of(as_node(self._by_blocks(True, needles, *table))), -(-table[0].size // passes)
        parts = ([as_node(x[start : start + rows]) for x in table] for start in range(0, table[0].size, rows))
        found = [wrap(Node(p.LookUp(self.kernel), (as_node(needles), *part), *described)) for part in parts]
        return functools.reduce(self.combine.ufunc, found) if self.combine else found[0]

    def batched(self, mapped: tuple[bool, ...]) -> Operation | None:
        if not any(mapped[1:]):
            return self
        return _SearchEach(self, mapped) if self.combine else None


@dataclass(frozen=True)
class _SearchEach(Operation):
    """A search in each of a stack of tables. They are sorted with the needles, unless a call for each costs less."""

    search: Search
    mapped: tuple[bool, ...]

    def _for_each(self, function: Callable[..., Any], inputs: Sequence[Array]) -> Array:
        axis = axes.Axis(None, len(inputs[1]))
        rows = [wrap(axes.spread(axis, as_node(x))) if own else x for x, own in zip(inputs, self.mapped)]
        with axes.opened([axis]):
            result = as_node(function(*rows))
        return wrap(batch(axis, [result])[0].rows)

    def definition(self, *inputs: Array) -> Array:
        return self._for_each(self.search.definition, inputs)

    def fast_form(self, limits: Limits, needles: Array, tables: Array) -> Array | None:  # type: ignore[override]
        (count, length), search = tables.shape, self.search
        each = needles.size // count if self.mapped[0] else needles.size
        one = search._finding(limits, each, length, tables.itemsize).plus(
            search._preparing(limits, length, tables.itemsize), Work(pieces=1)
        )
        is_cheaper = limits.cost(one) * count / parts_of(tables) < limits.cost(
            sorting_together(limits, needles, tables)
        )
        if not is_cheaper or min(each, length) > limits.elements(tables.itemsize):
            return None
        return self._for_each(functools.partial(search._by_blocks, length <= each), [needles, tables])


def parts_of(x: Array) -> int:
    return math.prod(as_node(x).placement.grid)


def sorting_together(limits: Limits, needles: Array, table: Array) -> Work:
    """The work of sorting both with their indices, a scan along the result, and sending its values back."""
    devices, total = max(parts_of(needles), parts_of(table)), needles.size + table.size
    own, itemsize = total / devices, table.itemsize + INDEX.itemsize
    shuffles = costs.shuffling(limits, own, itemsize, devices).times(2)
    passes = costs.storing(limits, own, INDEX.itemsize), Work(2 * own * limits.tuning.opaque_cost, misses=2 * own)
    return costs.halving(limits, 2 * own, total).plus(shuffles, *passes)
