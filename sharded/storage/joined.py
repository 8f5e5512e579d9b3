"""The arrays of many files as one stored array, so that a plan does not grow with their number."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from sharded.kernels.points import group_points, intervals_of
from sharded.sharding.box import Box, Shape, index_within, span_within, split_span
from sharded.storage.cache import ChunkCache
from sharded.storage.grid import Indices
from sharded.storage.stored import StoredArray


@dataclass(frozen=True, kw_only=True)
class JoinedArray(StoredArray):
    """Arrays end to end along an axis. Each file is opened only to be read, and makes its own checks and errors.

    `path` is that of the file with the largest chunks. The chunks of each file start where it does.
    """

    parts: tuple[StoredArray, ...] = field(repr=False, hash=False)
    axis: int
    is_stacked: bool
    """Whether the parts lack that axis."""
    cuts: tuple[int, ...] = field(repr=False, compare=False)
    longest: int
    most_scratch: int
    most_chunk_scratch: int

    @property
    def members(self) -> Sequence[StoredArray]:
        return self.parts

    @property
    def metadata_bytes(self) -> int:
        return sum(part.metadata_bytes for part in self.parts)

    @functools.cached_property
    def carried_bytes(self) -> int:
        return sum(part.carried_bytes for part in self.parts)

    @property
    def file_shape(self) -> Shape:
        return (*self.shape[: self.axis], self.longest, *self.shape[self.axis + 1 :])

    @property
    def title(self) -> str:
        return self.parts[0].title + f" and {len(self.parts) - 1:,} more" * (len(self.parts) > 1)

    @property
    def scratch_bytes(self) -> int:
        return self.most_scratch

    @property
    def chunk_scratch(self) -> int:
        return self.most_chunk_scratch

    def read(self, box: Box, out: np.ndarray, cache: ChunkCache) -> int:
        before, after, nbytes = box[: self.axis], box[self.axis + 1 :], 0
        for number, span in split_span(box[self.axis], self.cuts):
            target = out[index_within((*before, span, *after), box)]
            if self.is_stacked:
                nbytes += self.parts[number].read(before + after, target.squeeze(self.axis), cache)
            else:
                own = span_within(span, range(*self.cuts[number : number + 2]))
                nbytes += self.parts[number].read((*before, own, *after), target, cache)
        return nbytes

    def take(self, axes: Sequence[int], indices: Indices, rest: Box, out: np.ndarray, cache: ChunkCache) -> int:
        own_axes = [axis - (self.is_stacked and axis > self.axis) for axis in axes]
        nbytes = 0
        if self.axis not in axes:
            at = self.axis - sum(axis < self.axis for axis in axes)
            for number, span in split_span(rest[at], self.cuts):
                target = out[:, *index_within((*rest[:at], span, *rest[at + 1 :]), rest)]
                spans = [] if self.is_stacked else [span_within(span, range(*self.cuts[number : number + 2]))]
                target = target.squeeze(1 + at) if self.is_stacked else target
                nbytes += self.parts[number].take(
                    own_axes, indices, (*rest[:at], *spans, *rest[at + 1 :]), target, cache
                )
            return nbytes
        at = axes.index(self.axis)
        if self.is_stacked:
            del own_axes[at]
        for members, (number,) in group_points([intervals_of(indices[at], self.cuts)]):
            own = [index[members] for index in indices]
            own[at : at + 1] = [] if self.is_stacked else [own[at] - self.cuts[number]]
            taken = np.empty((len(own[0]) if own else 1, *out.shape[1:]), out.dtype)
            part = self.parts[number]
            nbytes += part.take(own_axes, own, rest, taken, cache) if own else part.read(rest, taken[0, ...], cache)
            out[members] = taken
        return nbytes

    def _open(self) -> NoReturn:
        raise TypeError("the parts of a joined array are opened one by one")


def join(arrays: Sequence[StoredArray], axis: int, is_stacked: bool = False) -> list[StoredArray]:
    """One array for each run of those that are stored alike. Their shapes may differ only along `axis`."""

    def kind(array: StoredArray) -> Hashable:
        chunks = array.chunks
        across = chunks if is_stacked or chunks is None else chunks[:axis] + chunks[axis + 1 :]
        return array.dtype, array.fortran, across, array.is_remote, array.reads_in_parallel

    runs = (tuple(run) for _, run in itertools.groupby(arrays, kind))
    return [_joined(run, axis, is_stacked) if len(run) > 1 or is_stacked else run[0] for run in runs]


def _joined(parts: tuple[StoredArray, ...], axis: int, is_stacked: bool) -> JoinedArray:
    def with_length(shape: Shape, length: int) -> Shape:
        return (*shape[:axis], length, *shape[axis + (not is_stacked) :])

    lengths = [1 if is_stacked else part.shape[axis] for part in parts]
    cuts = tuple(itertools.accumulate(lengths, initial=0))
    widest = max(parts, key=lambda part: math.prod(part.chunks or ()))
    chunks = widest.chunks
    return JoinedArray(
        path=widest.path,
        name=widest.name,
        format=widest.format,
        shape=with_length(widest.shape, cuts[-1]),
        stored_dtype=widest.dtype,
        stamp=None,
        stored_chunks=None if chunks is None else with_length(chunks, 1 if is_stacked else chunks[axis]),
        fortran=widest.fortran,
        parts=parts,
        axis=axis,
        is_stacked=is_stacked,
        cuts=cuts,
        longest=max(lengths),
        most_scratch=max(part.scratch_bytes for part in parts),
        most_chunk_scratch=max(part.chunk_scratch for part in parts),
    )
