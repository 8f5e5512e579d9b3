"""A device's blocks, kept within its memory limit by spilling the oldest to disk."""

from __future__ import annotations

import itertools
import operator
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from sharded.kernels.fused.copying import Copier, plain_copy
from sharded.kernels.points import take_by_cells, take_points
from sharded.runtime.memory import malloc
from sharded.runtime.memory.buffer_pool import BufferPool, is_pooled
from sharded.runtime.memory.spill import FILE_BYTES, SpillFile, SpillFolder
from sharded.sharding.box import Box, Shape, blocks, index_within, shape_of, size_of, split
from sharded.sharding.reshape import count_runs
from sharded.stages.limits import Limits

LISTING_BYTES = 512
"""What the Python objects that describe a block take, also while it is on disk."""


class Block:
    """The data of one box, in memory or in a spill file. It is immutable, and shared by the shards that have it."""

    __slots__ = ("data", "file", "nbytes", "offset", "spiller", "users")

    def __init__(self, data: np.ndarray, spiller: Spiller) -> None:
        self.data: np.ndarray | None = data
        self.nbytes, self.spiller = data.nbytes, spiller
        self.file: SpillFile | None = None
        self.offset = self.users = 0


class Spiller:
    """Keeps the blocks of one array together on disk, so that their files go when it does."""

    def __init__(self) -> None:
        self.file: SpillFile | None = None


class Shard:
    """A device's part of an array: blocks on a grid, which only `pieces` of a shuffle leave gaps in."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.blocks: dict[Box, Block] = {}
        self.cuts: list[list[int]] = []
        self.notes: Any = None
        """What peers need to know to find their data in it."""
        self.buckets: dict[Box, Any] = {}
        """If it holds the records of a route: their `Buckets`, by lane."""
        self.spiller = Spiller()

    def seal(self) -> None:
        self.cuts = [
            sorted({end for span in set(spans) for end in (span.start, span.stop)}) for spans in zip(*self.blocks)
        ]

    def block_box(self, place: Sequence[int]) -> Box:
        return tuple([range(points[i], points[i + 1]) for points, i in zip(self.cuts, place)])


class BlockStore:
    """All the blocks of a device. Only the compute thread changes it, but those that serve peers read it too."""

    def __init__(self, limits: Limits, spill_dir: str | None) -> None:
        self.limits = limits
        self.pool = BufferPool(limits.room(0))
        self.folder = SpillFolder(spill_dir)
        self.held_bytes = self.spilled_bytes = self.peak_bytes = 0
        self._resident: OrderedDict[Block, None] = OrderedDict()
        self._resident_bytes = self._listing_bytes = self._scratch = 0
        self._compute_thread = 0

    @property
    def used_bytes(self) -> int:
        """Of memory: the blocks that are in it, and the scratch of the stage."""
        return self._resident_bytes + self._scratch

    def reserve(self, scratch: int) -> None:
        """Makes room for a stage's scratch, until the next call."""
        if self._scratch > max(scratch, self.limits.memory // 8):  # blocks are about to take its place
            malloc.release_free_memory()
        self._scratch, self._compute_thread = scratch, threading.get_ident()
        self._make_room(0)
        self.pool.trim(self.limits.room(scratch))  # kernels allocate much of their scratch outside the pool

    def put(self, shard: Shard, box: Box, data: np.ndarray, block: Shape, copy: Copier = plain_copy) -> None:
        """Stores `data`, cut at the multiples of `block`. A whole buffer of the pool is taken over.

        Anything else is copied into one, or the pool's idle buffers and the blocks could each fill the limit.
        """
        for part in blocks(box, block):
            piece = data[index_within(part, box)] if part != box else data
            if part != box or not is_pooled(data):
                own = self.pool.empty(piece.shape, shard.dtype)
                copy(own, piece)
                piece = own
            stored = Block(piece, shard.spiller)
            self.share(shard, part, stored)
            self.held_bytes += stored.nbytes
            self._add_listing(LISTING_BYTES)
            if self._make_room(stored.nbytes):
                self._admit(stored)
            else:
                self._spill(stored)

    def share(self, shard: Shard, box: Box, block: Block) -> None:
        shard.blocks[box] = block
        block.users += 1

    def move(self, source: Shard, target: Shard) -> None:
        target.blocks, source.blocks = source.blocks, {}

    def free(self, shard: Shard) -> None:
        for block in shard.blocks.values():
            block.users -= 1
            if not block.users:
                self.held_bytes -= block.nbytes
                self._add_listing(-LISTING_BYTES)
                if block in self._resident:
                    self._evict(block)
                block.data = None
                if block.file is not None:
                    block.file.release()
        shard.blocks, shard.buckets = {}, {}  # the buckets refer to the shard

    def read(self, shard: Shard, box: Box, out: np.ndarray | None = None, copy: Copier = plain_copy) -> np.ndarray:
        """A non-empty box: a view where it lies in one block that is in memory. Several are joined in `out`."""
        if box in shard.blocks:
            return self._read_part(shard, box, box)
        place, first = next(split(box, shard.cuts))
        if first == box:
            return self._read_part(shard, shard.block_box(place), box)
        return self.read_into(shard, box, self.pool.empty(shape_of(box), shard.dtype) if out is None else out, copy)

    def read_into(self, shard: Shard, box: Box, out: np.ndarray, copy: Copier) -> np.ndarray:
        for index, part in self.parts(shard, box):
            copy(out[index], part)
        return out

    def parts(self, shard: Shard, box: Box) -> Iterator[tuple[tuple, np.ndarray]]:
        """What each block has of a box, with its index in that."""
        parts = [(shard.block_box(place), part) for place, part in split(box, shard.cuts)]
        for own, part in parts[1:]:  # all at once, so that the disk has a queue
            block = shard.blocks[own]
            if (
                block.data is None
                and block.file
                and block.nbytes >= self.limits.tuning.disk_read_bytes
                and 2 * size_of(part) > size_of(own)
            ):
                block.file.will_read(block.offset, block.nbytes)
        for own, part in parts:
            yield index_within(part, box), self._read_part(shard, own, part)

    def take(
        self, shard: Shard, axes: Sequence[int], indices: Sequence[np.ndarray], rest: Box, out: np.ndarray
    ) -> np.ndarray:
        def from_block(place: Sequence[int], own: Sequence[np.ndarray], part: Box, into: np.ndarray) -> None:
            box = shard.block_box(place)
            take_points(self._contents(shard, box), box, axes, own, part, into)

        def at_hand(place: Sequence[int]) -> tuple[np.ndarray | None, Box]:
            box = shard.block_box(place)
            return shard.blocks[box].data, box

        return take_by_cells(shard.cuts, axes, indices, rest, out, from_block, self.pool.empty, at_hand)

    def read_bytes(self, pieces: Iterable[tuple[Block, int, slice]], out: np.ndarray) -> None:
        """Fills slices of an array of bytes, each from an offset in a block of bytes."""
        spilled, memory = [], out.data
        for block, start, place in pieces:
            if (data := block.data) is None:
                spilled.append((block.file, block.offset + start, memory[place]))
            else:
                memory[place] = data.data[start : start + place.stop - place.start]
        for file, own in itertools.groupby(spilled, operator.itemgetter(0)):
            file.read_ranges([piece[1:] for piece in own])

    def _contents(self, shard: Shard, box: Box) -> np.ndarray:
        block = shard.blocks[box]
        if (data := block.data) is not None:
            return data
        assert block.file is not None
        return block.file.mapped(block.offset, shape_of(box), shard.dtype, block.nbytes)

    def _read_part(self, shard: Shard, box: Box, part: Box) -> np.ndarray:
        block = shard.blocks[box]
        if (data := block.data) is not None:
            return data if part is box else data[index_within(part, box)]
        assert block.file is not None
        shape = shape_of(box)
        if any(span.step > 1 for span in part) or count_runs(shape_of(part), shape) > 1:
            # With the strides that it would have in memory, on which the last bits of a sum can depend.
            return self._contents(shard, box)[index_within(part, box)]
        out = self.pool.empty(shape_of(part), shard.dtype)
        first = np.ravel_multi_index([own.start - span.start for own, span in zip(part, box)], shape) if shape else 0
        block.file.read(block.offset + int(first) * shard.dtype.itemsize, out)
        # Only into free room: pushing other blocks out would make every pass over a large array miss them all.
        has_room = self._resident_bytes + block.nbytes <= self._room()
        if out.shape == shape and has_room and threading.get_ident() == self._compute_thread:
            block.data = out
            self._admit(block)
        return out

    def _admit(self, block: Block) -> None:
        self._resident[block] = None
        self._add_resident(block.nbytes)
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)

    def _evict(self, block: Block) -> None:
        del self._resident[block]
        self._add_resident(-block.nbytes)

    def _add_resident(self, nbytes: int) -> None:
        self._resident_bytes += nbytes
        self.pool.count_if_small(nbytes)

    def _add_listing(self, nbytes: int) -> None:
        self._listing_bytes += nbytes
        self.pool.count_if_small(nbytes)

    def _room(self) -> int:
        """For the data of blocks."""
        return self.limits.room(self._scratch) - self._listing_bytes

    def _make_room(self, nbytes: int) -> bool:
        room = self._room() - nbytes
        while self._resident and self._resident_bytes > room:
            block = next(iter(self._resident))
            self._spill(block)
            self._evict(block)
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        return room >= 0

    def _spill(self, block: Block) -> None:
        if block.file is not None and not block.file.is_intact():
            block.file.release()
            block.file = None
        if block.file is None:
            spiller = block.spiller
            if spiller.file is None or spiller.file.size >= FILE_BYTES or not spiller.file.is_intact():
                spiller.file = self.folder.new_file()
            assert block.data is not None
            block.offset = spiller.file.append(block.data)
            block.file = spiller.file
            self.spilled_bytes += block.nbytes
        block.data = None
