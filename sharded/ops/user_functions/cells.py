"""Calling a function once for each cell of a fixed grid, such as declared chunks, whatever the planner's blocks are.

Each axis that the grid cuts becomes two, the number of the cell and the place in it, of which the second is whole.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.graph.primitives import Label
from sharded.kernels.user_functions import EachCell, Shipped
from sharded.ops.base.array_steps import along, joined, reshaped, with_length
from sharded.ops.creation.arrays import zeros
from sharded.ops.creation.ranges import arange
from sharded.ops.user_functions.gufuncs import record_gufunc
from sharded.sharding.chunking import Lengths


class CellResult(NamedTuple):
    """One result of `map_cells`."""

    labels: Sequence[Label]
    lengths: Sequence[Lengths]
    """For each axis, its length in each cell. An axis that the grid does not cut has one."""
    dtype: np.dtype


def _stretches(lengths: Lengths) -> list[tuple[int, int]]:
    """The lengths of runs of cells, each with the filler that makes its last cell as long as the longest."""
    longest, stretches, length = max(lengths), [], 0
    for number, own in enumerate(lengths, 1):
        length += own
        if own < longest or number == len(lengths):
            stretches.append((length, longest - own))
            length = 0
    return stretches


def _evened(x: Array, axis: int, lengths: Lengths) -> Array:
    parts, start = [], 0
    for length, filler in _stretches(lengths):
        parts.append(along(x, axis, slice(start, start := start + length)))
        parts += [zeros(with_length(x.shape, axis, filler), x.dtype)] if filler else []
    return joined(parts, axis) if parts[1:] else x


def _without_fillers(x: Array, axis: int, lengths: Lengths) -> Array:
    parts, start = [], 0
    for length, filler in _stretches(lengths):
        parts.append(along(x, axis, slice(start, start + length)))
        start += length + filler
    return joined(parts, axis) if parts[1:] else parts[0]


def _stacked(x: Array, labels: Sequence[Label], cut: Mapping[Label, Lengths]) -> Array:
    """The numbers of the cells come first, with length 1 for a label that `x` lacks."""
    x, own = wrap(build.declare(node_of(x), None)), [cut.get(label, (n,)) for label, n in zip(labels, x.shape)]
    for axis, lengths in enumerate(own):
        x = _evened(x, axis, lengths)
    pairs = node_of(reshaped(x, tuple(itertools.chain(*((len(lengths), max(lengths)) for lengths in own)))))
    loop, shape = list(cut), [len(lengths) if label in labels else 1 for label, lengths in cut.items()]
    axes = []
    for axis, label in enumerate(labels):
        axes += [(loop.index(label) if label in cut else None, 0, 1), (len(loop) + axis, 0, 1)]
    return wrap(build.view(pairs, axes, (*shape, *map(max, own))))


def _unstacked(x: Array, result: CellResult, cut: Mapping[Label, Lengths]) -> Array:
    """Along a label that the result lacks, the first cell stands for all."""
    labels = list(result.labels)
    axes = [(2 * labels.index(label) if label in labels else None, 0, 1) for label in cut]
    axes += [(2 * axis + 1, 0, 1) for axis in range(len(labels))]
    pairs = build.view(node_of(x), axes, tuple(itertools.chain(*((len(own), max(own)) for own in result.lengths))))
    x = reshaped(wrap(pairs), tuple(len(own) * max(own) for own in result.lengths))
    for axis, lengths in enumerate(result.lengths):
        x = _without_fillers(x, axis, lengths)
    return wrap(node_of(x), is_value=False)


def map_cells(
    function: Callable[..., Sequence[Any]],
    arrays: Sequence[Array],
    labels: Sequence[Sequence[Label]],
    grid: Mapping[Label, Lengths],
    results: Sequence[CellResult],
) -> list[Array]:
    """Calls `function(numbers, *cells)` on the devices, which returns a cell of each result.

    `labels` name the axes of each array, and `grid` has the lengths of the cells for those that are cut. `numbers`
    says, for each label with several cells, which one this is.
    """
    cut = {label: lengths for label, lengths in grid.items() if len(lengths) > 1}
    nodes = [node_of(_stacked(x, own, cut)) for x, own in zip(arrays, labels)]
    for axis, lengths in enumerate(cut.values()):
        nodes.append(node_of(reshaped(arange(len(lengths)), with_length((1,) * len(cut), axis, len(lengths)))))
    inputs = tuple(
        tuple((label, cut.get(label, (n,))) for label, n in zip(own, x.shape)) for x, own in zip(arrays, labels)
    )
    outputs = tuple((tuple(zip(own.labels, own.lengths)), own.dtype) for own in results)
    kernel = EachCell(Shipped(function), tuple(cut), inputs, outputs)
    # A core dimension is named by its length, since nothing is computed from which of them are the same.
    given = [tuple(map(str, x.shape[len(cut) :])) for x in nodes]
    cores = [tuple(str(max(lengths)) for lengths in own.lengths) for own in results]
    sizes = {name: int(name) for core in (*given, *cores) for name in core}
    made = record_gufunc(kernel, nodes, given, cores, [own.dtype for own in results], sizes)
    return [_unstacked(wrap(x), result, cut) for x, result in zip(made, results)]
