"""`map_blocks` for a function that asks where its block is, or gives it another shape. Its blocks are chunks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.graph.node import Node
from sharded.kernels.user_functions import Located
from sharded.ops.base.array_steps import along
from sharded.ops.creation.arrays import zeros
from sharded.ops.user_functions.cells import CellResult, map_cells
from sharded.sharding.box import fit_block
from sharded.sharding.chunking import FREE, Chunked, Chunks, Lengths, Standing, unified

DEFAULT_ELEMENTS = 1 << 17
"""In a chunk of arrays that declare none. It depends on no limit, so that a block's number means the same anywhere."""


def places_asked(func: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> tuple[str, ...]:
    """Which of `block_info` and `block_id` are parameters of `func` that the call leaves open."""
    with suppress(TypeError, ValueError):  # it has no signature, or the call does not fit it
        signature = inspect.signature(func)
        if names := [name for name in ("block_info", "block_id") if name in signature.parameters]:
            return tuple(name for name in names if name not in signature.bind_partial(*args, **options).arguments)
    return ()


def chunks_for(nodes: Sequence[Node], whole: set[int]) -> Chunks:
    """Those that the operands declare, or else slabs, which stand as `FREE`."""
    shape = nodes[0].shape
    chunks = [unified(x.chunks[axis] for x in nodes if x.chunks) for axis in range(len(shape))]
    if not any(own.standing for own in chunks):
        grain = tuple(length if axis in whole else 1 for axis, length in enumerate(shape))
        slab = fit_block(shape, DEFAULT_ELEMENTS, grain)
        chunks = [Chunked.every(unit, length, Standing.FREE) for unit, length in zip(slab, shape)]
    return tuple(own._replace(cuts=FREE.cuts) if axis in whole else own for axis, own in enumerate(chunks))


def resized(lengths: Lengths, entry: Any) -> Lengths:
    """Those of a result's chunks, from its entry in `chunks`. The length of the first chunk stands for no change."""
    if isinstance(entry, tuple | list):
        if len(entry) != len(lengths):
            raise ValueError(f"chunks has {len(entry)} lengths for an axis with {len(lengths)} chunks")
        return tuple(map(int, entry))
    return lengths if entry in (None, -1, lengths[0]) else (int(entry),) * len(lengths)


def with_overlap(
    padded: Sequence[Node], grid: Sequence[Lengths], depths: Sequence[tuple[int, int]], open_axes: Sequence[int]
) -> tuple[list[Node], list[np.ndarray]]:
    """Arrays of all the chunks with their halos, and along each axis what each has before and after itself."""
    arrays, halos = [wrap(x) for x in padded], []
    for axis, (lengths, (before, after)) in enumerate(zip(grid, depths)):
        stops = before + np.cumsum(lengths)
        starts = stops - lengths
        low, high = (before, stops[-1]) if axis in open_axes else (0, stops[-1] + after)
        first, last = np.maximum(starts - before, low), np.minimum(stops + after, high)
        halos.append(np.c_[starts - first, last - stops])
        if before or after:
            index = np.concatenate(list(map(np.arange, first, last)))
            arrays = [along(x, axis, index) for x in arrays]
    return list(map(node_of, arrays)), halos


def map_located(kernel: Located, nodes: Sequence[Node], standing: Standing) -> Array:
    """The result declares its chunks with this `standing`."""
    assert kernel.dtype is not None
    labels, lengths = tuple(kernel.output), list(kernel.output.values())
    if not all(map(sum, (*kernel.grid, *lengths))):
        return zeros(tuple(map(sum, lengths)), kernel.dtype)
    arrays = [wrap(x) for x in nodes] or [zeros(())]
    axes = [range(x.ndim) for x in arrays]
    (x,) = map_cells(kernel, arrays, axes, dict(enumerate(kernel.grid)), [CellResult(labels, lengths, kernel.dtype)])
    chunks = tuple(Chunked.of_lengths(own, standing) for own in lengths) if standing else None
    return wrap(build.declare(node_of(x), chunks or None), is_value=False)
