"""Which files of a Zarr array hold a box, on a regular grid or on a rectilinear one, whose lengths vary."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sharded.sharding.box import Box, Shape


def is_rectilinear(array: Any) -> bool:
    return array.metadata.zarr_format == 3 and array.metadata.chunk_grid.to_dict()["name"] == "rectilinear"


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


@dataclass(frozen=True)
class FileGrid:
    edges: tuple[Sequence[int], ...]
    """For each axis, where each file starts and the last one ends."""
    is_regular: bool

    @classmethod
    def of(cls, array: Any) -> FileGrid:
        edges = (
            range(0, extent + axis, axis) if isinstance(axis, int) else list(itertools.accumulate(axis, initial=0))
            for axis, extent in zip(_file_lengths(array), array.shape)
        )
        return cls(tuple(edges), not is_rectilinear(array))

    def cells(self, box: Box) -> Iterator[tuple[Shape, Box]]:
        """The coordinates of each file that an unstrided box touches, with the part of the box that it holds."""
        touched = (
            range(bisect.bisect(edges, span.start) - 1, bisect.bisect_left(edges, span.stop))
            for edges, span in zip(self.edges, box)
        )
        for cell in itertools.product(*touched):
            spans = zip(self.edges, cell, box)
            yield (
                cell,
                tuple(range(max(edges[i], span.start), min(edges[i + 1], span.stop)) for edges, i, span in spans),
            )

    def declared_shape(self, cell: Shape) -> Shape:
        return tuple(edges[i + 1] - edges[i] for edges, i in zip(self.edges, cell))
