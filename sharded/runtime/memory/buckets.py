"""Records that are stored batch by batch, and read bucket by bucket."""

from __future__ import annotations

import array
import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from sharded.kernels.points import Grouping
from sharded.runtime.memory.block_store import Block, BlockStore, Shard
from sharded.runtime.protocol import Parts
from sharded.sharding.box import Shape

BYTE = np.dtype(np.uint8)
Columns = Sequence[np.ndarray]
"""A batch of records: arrays with a row for each."""


class Record:
    """The dtype and the shape of a row in each column. Packed, the columns of a batch lie one after another."""

    def __init__(self, columns: Sequence[tuple[np.dtype, Shape]]) -> None:
        self._columns = columns
        self.sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in columns]
        *self.offsets, self.nbytes = itertools.accumulate(self.sizes, initial=0)

    def unpacked(self, packed: np.ndarray) -> Columns:
        count = len(packed) // self.nbytes
        columns = zip(self._columns, self.offsets)
        return [np.ndarray((count, *shape), dtype, packed, count * offset) for (dtype, shape), offset in columns]

    def batches(self, parts: Parts) -> list[Columns]:
        """From the bytes of each column of each of some pieces, or else of one packed batch."""
        if len(parts) == 1:
            return [self.unpacked(parts[0][1])]
        pieces = zip(*[(data for _, data in parts)] * len(self._columns))
        counts = (len(data) // self.sizes[0] for _, data in parts[:: len(self._columns)])
        return [
            [np.ndarray((count, *shape), dtype, data) for (dtype, shape), data in zip(self._columns, piece)]
            for count, piece in zip(counts, pieces)
        ]


class Buckets:
    """Each batch is one block of bytes in a shard, ordered by bucket. A bucket keeps the order of its records."""

    def __init__(self, store: BlockStore, shard: Shard, record: Record, count: int) -> None:
        self._store, self._shard, self.record = store, shard, record
        self._blocks: list[Block] = []
        self._width = count + 1
        self._table = array.array("q", bytes(8 * self._width))
        """For each batch and bucket: how many records lie in earlier buckets of earlier batches."""

    def add(self, grouping: Grouping, columns: Columns) -> None:
        packed = self._store.pool.empty((len(columns[0]) * self.record.nbytes,), BYTE)
        for column, out in zip(columns, self.record.unpacked(packed)):
            grouping.group(column, out)
        start = next(reversed(self._shard.blocks))[0].stop if self._shard.blocks else 0
        box = (range(start, start + len(packed)),)
        self._store.keep(self._shard, box, packed)
        self._blocks.append(self._shard.blocks[box])
        self._table.frombytes((grouping.starts + self._table[-self._width :]).tobytes())

    def counts(self) -> np.ndarray:
        """Of the records in each bucket."""
        return np.diff(self._table[-self._width :])

    def _pieces(self, bucket: int, rows: range) -> Iterator[tuple[Block, int, slice]]:
        """Where some of a bucket's records lie: in which block, from which byte, and where they go once packed."""
        table, width, record = self._table, self._width, self.record

        def before(batch: int) -> int:
            return table[batch * width + bucket + 1] - table[batch * width + bucket]

        batches = range(len(self._blocks) + 1)
        first, last = bisect_right(batches, rows.start, key=before) - 1, bisect_left(batches, rows.stop, key=before)
        for block, at in zip(self._blocks[first:last], itertools.count(first * width + bucket, width)):
            passed = table[at + 1] - table[at]
            start, stop = max(passed, rows.start), min(table[at + width + 1] - table[at + width], rows.stop)
            if start < stop:
                source, count = table[at + width] - table[at] + start - passed, block.nbytes // record.nbytes
                for offset, size in zip(record.offsets, record.sizes):
                    target = len(rows) * offset + (start - rows.start) * size
                    yield block, count * offset + source * size, slice(target, target + (stop - start) * size)

    def parts(self, bucket: int, rows: range, least: float) -> Parts:
        """Some of a bucket's records, packed; or as views, if they are in memory in pieces of about `least` bytes."""
        parts: Parts = []
        for block, start, place in self._pieces(bucket, rows):
            if (data := block.data) is None or (1 + len(parts)) * least > len(rows) * self.record.nbytes:
                out = self._store.pool.empty((len(rows) * self.record.nbytes,), BYTE)
                self._store.read_bytes(self._pieces(bucket, rows), out)
                return [((...,), out)]
            parts.append(((place,), data[start : start + place.stop - place.start]))
        return parts
