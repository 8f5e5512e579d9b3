"""Requests for chunks, in the forms that Dask takes, and the arrays that carry them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.array import Array, node_of, wrap
from sharded.graph import build
from sharded.graph.chunk_rules import chunks_of
from sharded.sharding.box import Shape
from sharded.sharding.chunking import Chunked, Chunks, Standing, unified
from sharded.sizes import parse_bytes
from sharded.storage.saving import DEFAULT_CHUNK_BYTES


def declared(x: Array) -> Chunks:
    return chunks_of(node_of(x))


def with_chunks(x: Array, chunks: Sequence[Chunked] | None) -> Array:
    """An independent array with the same values."""
    return wrap(build.declare(node_of(x), None if chunks is None else tuple(chunks)), is_value=False)


def per_axis(request: Any, ndim: int) -> list[Any]:
    if isinstance(request, Mapping):
        by_axis = {normalize_axis_index(axis, ndim): own for axis, own in request.items()}
        return [by_axis.get(axis) for axis in range(ndim)]
    if isinstance(request, str) or not np.iterable(request):
        return [request] * ndim
    entries = list(request)
    if ndim == 1 and len(entries) > 1:
        return [entries]
    if len(entries) != ndim:
        raise ValueError(f"chunks={request!r} must have an entry for each of the {ndim} axes")
    return entries


def _whole_number(value: Any) -> int | None:
    return int(float(value)) if isinstance(value, numbers.Real) and float(value).is_integer() else None


def along_axis(request: Any, length: int, standing: Standing) -> Chunked:
    """From the length of a chunk, -1 for the whole axis, or the lengths of all the chunks."""
    if (unit := _whole_number(request)) is not None and unit >= -1:
        return Chunked.every(length if unit <= 0 else unit, length, standing)
    lengths: list[Any] = list(map(_whole_number, request)) if np.iterable(request) else [None]
    if None in lengths or min(lengths, default=-1) < 0 or sum(lengths) != length:
        raise ValueError(
            f"chunks of {request!r} do not suit an axis of length {length}: give a positive integer, -1 for the whole "
            "axis, 'auto', a size such as '8MiB', or lengths that add up to it"
        )
    return Chunked.of_lengths(lengths, standing)


def requested(request: Any, shape: Shape, dtype: np.dtype, previous: Sequence[Chunked]) -> Chunks:
    """An axis that the request leaves out, or for which it has None, keeps its `previous` chunks."""
    requests = per_axis(request, len(shape))
    automatic = [axis for axis, own in enumerate(requests) if isinstance(own, str)]
    chunks = [
        before if own is None or axis in automatic else along_axis(own, length, Standing.ASKED)
        for axis, (own, length, before) in enumerate(zip(requests, shape, previous))
    ]
    if automatic:
        sizes = [parse_bytes(requests[axis], "a chunk's size") for axis in automatic if requests[axis] != "auto"]
        longest = [max(1, own.longest(length)) for own, length in zip(chunks, shape)]
        elements = min(sizes, default=DEFAULT_CHUNK_BYTES) / max(1, dtype.itemsize)
        for axis, unit in _scaled(longest, shape, automatic, elements).items():
            chunks[axis] = Chunked.every(unit, shape[axis], Standing.FOUND)
    return tuple(chunks)


def _scaled(chunk: list[int], shape: Shape, axes: Sequence[int], elements: float) -> dict[int, int]:
    """Scales a chunk alike along `axes`, to at most so many elements. It grows by whole multiples."""
    is_growing = math.prod(chunk) <= elements
    # An axis that soon reaches its end, or 1, leaves the rest of its share to the others.
    order = sorted(axes, key=lambda axis: shape[axis] / chunk[axis] if is_growing else chunk[axis])
    for done, axis in enumerate(order):
        factor = (elements / math.prod(chunk)) ** (1 / (len(order) - done))
        wanted = chunk[axis] * factor
        chunk[axis] = max(1, shape[axis] if wanted >= shape[axis] else chunk[axis] * int(factor) or int(wanted))
    return {axis: chunk[axis] for axis in axes}


def rechunk(x: Array, request: Any) -> Array:
    return with_chunks(x, requested(request, x.shape, x.dtype, declared(x)))


def common_chunks(arrays: Iterable[tuple[Array, Sequence[Hashable]]]) -> dict[Hashable, Chunked]:
    """For arrays with the names of their dimensions: each is cut wherever one of them cuts it."""
    found: dict[Hashable, list[Chunked]] = {}
    for x, dims in arrays:
        for dim, own in zip(dims, declared(x)):
            found.setdefault(dim, []).append(own)
    return {dim: unified(each) for dim, each in found.items()}
