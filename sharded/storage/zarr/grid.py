"""How a Zarr array is cut into files, on a regular grid or on a rectilinear one, whose lengths vary."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from sharded.sharding.box import Cuts, Shape


def is_rectilinear(array: Any) -> bool:
    return array.metadata.zarr_format == 3 and hasattr(array.metadata.chunk_grid, "chunk_shapes")


def largest_chunk(array: Any) -> Shape:
    """A shape that holds any chunk of a `zarr.Array`. The chunks inside shards are always regular."""
    try:
        return array.chunks
    except NotImplementedError:
        return largest_file(array)


def largest_file(array: Any) -> Shape:
    return tuple(axis if isinstance(axis, int) else max(axis) for axis in _file_lengths(array))


def _file_lengths(array: Any) -> Sequence[int | Sequence[int]]:
    """For each axis, one length for all the chunks or shards, or each one's."""
    if not is_rectilinear(array):
        return array.shards or array.chunks
    axes = array.metadata.chunk_grid.to_dict()["configuration"]["chunk_shapes"]
    return [axis if isinstance(axis, int) else list(_expand(axis)) for axis in axes]


def _expand(lengths: Sequence[int | Sequence[int]]) -> Iterator[int]:
    """A length may come with a count of repeats."""
    for each in lengths:
        yield from [each] if isinstance(each, int) else itertools.repeat(*each)


def file_cuts(array: Any) -> list[Cuts]:
    """For each axis, where each file starts and the last one ends."""
    return [
        range(0, extent + axis, axis) if isinstance(axis, int) else list(itertools.accumulate(axis, initial=0))
        for axis, extent in zip(_file_lengths(array), array.shape)
    ]
