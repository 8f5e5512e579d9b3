"""An array whose chunks are remote objects, or ranges of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from sharded.sharding.box import Box, Shape, as_slices, blocks, fit_block, index_within, whole
from sharded.storage.remote.clients import SIDE_REQUESTS, Reply, Version
from sharded.storage.remote.versions import Folder
from sharded.storage.stored import Fetch, StoredArray

T = TypeVar("T")

REQUEST_BYTES = 4 << 20
"""The most that is asked for at once of an object with several chunks."""
SKIPPED_BYTES = 256 << 10
"""What a fetch may read in vain to save requests, beyond as much again as it needs."""


@dataclass(frozen=True, kw_only=True)
class RemoteArray(StoredArray):
    """An array in a `Folder`, which checks each object that it gets."""

    folder: Folder = field(repr=False)

    is_remote = True

    @property
    def chunk_scratch(self) -> int:
        return 3 * math.prod(self.stored_chunks or ()) * self.stored_dtype.itemsize  # fetched, decoded and in place

    def piece_bytes(self, extent: Shape) -> int:
        return self.scratch_for(extent) + SKIPPED_BYTES * (math.prod(extent) > math.prod(self.chunks or ()))

    @property
    def version(self) -> RemoteArray | None:
        return self

    def check_kept(self, box: Box) -> None:
        self.folder.get(self._key_of(box), range(1))

    def _key_of(self, box: Box) -> str:
        """Of the object that one fetch reads."""
        return ""

    def _chunks_within(self, shape: Shape) -> Shape:
        """As many chunks as one request should bring, of an object that holds this shape."""
        elements = int(REQUEST_BYTES / max(1, self.stored_dtype.itemsize * self._padding))
        return fit_block(shape, elements, self.chunks, self.order)

    @contextmanager
    def _open(self) -> Iterator[Fetch]:
        yield self._fetch_chunks

    def _fetch_chunks(self, box: Box, out: np.ndarray) -> None:
        assert self.stored_chunks is not None
        for chunk, encoded in self._encoded(list(blocks(box, self.stored_chunks))):
            place = out[index_within(chunk, box)]
            if encoded is None:
                place[...] = self._fill_item()
            elif place.shape == self.stored_chunks and place.flags.c_contiguous:
                self._decode_chunk(encoded, place)
            else:
                self._decode_chunk(encoded, padded := np.empty(self.stored_chunks, out.dtype))
                place[...] = padded[as_slices(whole(place.shape))]

    def _encoded(self, chunks: Sequence[Box]) -> Iterator[tuple[Box, memoryview | None]]:
        """Each with its bytes, or None if it was never written."""
        raise NotImplementedError

    def _decode_chunk(self, encoded: memoryview, out: np.ndarray) -> None:
        """Into a C-contiguous array with the full shape of a chunk."""
        raise NotImplementedError

    def _fill_item(self) -> np.ndarray:
        raise NotImplementedError

    def _ranges(
        self, key: str, spans: Sequence[tuple[T, range]], version: Version | None = None
    ) -> Iterator[tuple[T, memoryview]]:
        """The bytes of some chunks of one object, which must have this `version`. Neighbours share a request."""
        chunk_bytes = math.prod(self.stored_chunks or ()) * self.stored_dtype.itemsize
        runs = runs_of(spans, max(0, (2 * len(spans) - 1) * chunk_bytes + SKIPPED_BYTES))
        hulls = [range(run[0][1].start, max(span.stop for _, span in run)) for run in runs]
        others = [SIDE_REQUESTS.submit(self.folder.get, key, hull) for hull in hulls[1:]]
        replies: Iterator[Reply | None] = itertools.chain(
            (self.folder.get(key, hull) for hull in hulls[:1]), (each.result() for each in others)
        )
        for run, hull, reply in zip(runs, hulls, replies):
            if reply is None or (version is not None and reply.version.differs(version)):
                raise self.folder.changed()
            if len(reply.data) != len(hull):
                raise ValueError("it is truncated")
            for item, span in run:
                yield item, reply.data[span.start - hull.start : span.stop - hull.start]


def runs_of(spans: Sequence[tuple[T, range]], most_bytes: int) -> list[list[tuple[T, range]]]:
    """Groups ranges that are best read as one: over the shortest gaps, while all takes at most `most_bytes`."""
    spans = sorted(spans, key=lambda each: each[1].start)
    gaps = [max(0, after.start - before.stop) for (_, before), (_, after) in itertools.pairwise(spans)]
    spare, cuts = max(0, most_bytes - sum(len(span) for _, span in spans)), []
    for number in sorted(range(len(gaps)), key=gaps.__getitem__):
        if (spare := spare - gaps[number]) < 0:
            cuts.append(number + 1)
    return [spans[start:stop] for start, stop in itertools.pairwise([0, *sorted(cuts), len(spans)]) if start < stop]
