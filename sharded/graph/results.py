"""Nodes with several results."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sharded.graph.node import Node
from sharded.graph.primitives import Blockwise, Primitive, Result
from sharded.kernels.monoids import without_axes
from sharded.sharding.box import Shape
from sharded.sharding.index_map import IndexMap
from sharded.sharding.placement import Placement

WORD = np.dtype(np.uint64)
"""Blocks are sized in elements of at least 8 bytes, so a call counted in bytes would get blocks 8 times too small."""


class ResultType(NamedTuple):
    """What is known of a result before it is computed."""

    shape: Shape
    dtype: np.dtype
    placement: Placement

    @classmethod
    def of(cls, x: Node) -> ResultType:
        return cls(x.shape, x.dtype, x.placement)


class Call(Node):
    """A node with several results, each of which is a `Result` node that has it as its input. It is never held.

    Its own shape is that of the axes which the results share, and then one for their size in words at each such index.
    """

    __slots__ = ("_results", "shared", "types")
    _results: list[weakref.ref[Node]]
    shared: tuple[int, ...]
    types: tuple[ResultType, ...]

    def live_results(self) -> list[Node]:
        return [node for reference in self._results if (node := reference()) is not None]


def record(
    op: Primitive, inputs: Sequence[Node], types: Sequence[ResultType], shared: Sequence[int] = ()
) -> list[Node]:
    """The results of one primitive. Along their `shared` axes they have the same lengths, and are made together."""
    if len(types) == 1:
        return [Node(op, tuple(inputs), *types[0])]
    shape, _, placement = max(types, key=lambda own: own.dtype.itemsize * math.prod(own.shape))
    nbytes = sum(own.dtype.itemsize * math.prod(without_axes(own.shape, tuple(shared))) for own in types)
    others = sum(without_axes(placement.axes, tuple(shared)), ())
    placement = placement.with_axes([*(placement.axes[axis] for axis in shared), others])
    call = Call(op, tuple(inputs), (*(shape[axis] for axis in shared), -(-nbytes // WORD.itemsize)), WORD, placement)
    shared_map = IndexMap.following((*shared, None))
    results = [Node(Result(index, shared_map), (call,), *own) for index, own in enumerate(types)]
    call.shared, call.types, call._results = tuple(shared), tuple(types), list(map(weakref.ref, results))
    return results


def call_of(x: Node) -> tuple[Node, int]:
    """The node whose primitive makes `x`, and which of its results `x` is."""
    op, inputs = x.op, x.inputs
    return (inputs[0], op.index) if isinstance(op, Result) else (x, 0)


def again(call: Node, inputs: Sequence[Node]) -> list[Node]:
    """The results of the same primitive, on other inputs of the same types."""
    if isinstance(call, Call):
        return record(call.op, inputs, call.types, call.shared)
    return [Node(call.op, tuple(inputs), call.shape, call.dtype, call.placement)]


def types_of(call: Node) -> Sequence[ResultType]:
    return call.types if isinstance(call, Call) else [ResultType.of(call)]


def blockwise(op: Blockwise, inputs: Sequence[Node], types: Sequence[ResultType], shared: Sequence[int]) -> list[Node]:
    """For a kernel that returns a tuple if there are several `types`. `op.output` labels the axes of the first.

    Only the `shared` axes are parallel: the kernel gives all others whole.
    """
    if len(types) > 1:
        output = (*(op.output[axis] for axis in shared), "words")
        op = replace(op, output=output, whole=op.whole | {"words"}, results=len(types))
    return record(op, inputs, types, shared)
