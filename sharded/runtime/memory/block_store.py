"""A device's blocks, kept within its memory limit by spilling the oldest to disk."""

from __future__ import annotations

import itertools
import operator
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sharded.kernels.fused.copying import Copier, plain_copy
from sharded.kernels.points import take_by_cells, take_points
from sharded.runtime.memory import buffer_pool, malloc
from sharded.runtime.memory.buffer_pool import BufferPool, is_pooled
from sharded.runtime.memory.spill import FILE_BYTES, SpillFile, SpillFolder
from sharded.sharding.box import (
    Box,
    Shape,
    blocks,
    contains,
    index_within,
    intersect,
    part_of,
    shape_of,
    size_of,
    split,
    whole,
    within,
)
from sharded.sharding.reshape import count_runs
from sharded.stages.limits import Limits
from sharded.storage.cache import KeptChunks

LISTING_BYTES = 512
"""What the Python objects that describe a block take, also while it is on disk."""
_EDITED_SHARE = 4
"""The undos that lead to a block take at most this part of its size. Then it is copied, and the copy has none."""
_UNDOS_FOLLOWED = 8
"""For a read of a few rows. A block that is further behind is restored."""

Writes = Sequence[tuple[tuple, np.ndarray]]
"""Indices of a block, each with its data."""


class Block:
    """The data of one box: in memory, in a spill file, or as the `Undo` of a write that has taken its memory.

    What it reads as never changes, and it is shared by the shards that have it.
    """

    __slots__ = ("data", "file", "nbytes", "offset", "spiller", "undo", "undone_bytes", "users")

    def __init__(self, data: np.ndarray, spiller: Spiller) -> None:
        self.data: np.ndarray | None = data
        self.nbytes, self.spiller = data.nbytes, spiller
        self.file: SpillFile | None = None
        self.undo: Undo | None = None
        self.offset = self.users = 0
        self.undone_bytes = 0
        """If the undo of an earlier block leads to this one: a bound on those of all the earlier ones that do."""


class Undo(NamedTuple):
    """What a block was before it became a `later` one: the indices that were written, and what they held."""

    later: Block
    overwritten: Writes
    shape: Shape
    dtype: np.dtype


def _undos(block: Block) -> Iterator[Undo]:
    """Those that lead from a block to one that has its own data."""
    while block.undo is not None and block.data is None:
        yield block.undo
        block = block.undo.later


def _undo_bytes(written: Sequence[int]) -> int:
    return sum(written) + LISTING_BYTES * (1 + len(written))


def is_worth_editing(written: Sequence[int], nbytes: int) -> bool:
    """Whether writes of these sizes cost less than a copy of their block. Each is made, saved and copied."""
    return nbytes >= buffer_pool.POOLED_FROM and _EDITED_SHARE * sum(written) <= nbytes


class Spiller:
    """Keeps the blocks of one array together on disk, so that their files go when it does."""

    file: SpillFile | None = None


class Shard:
    """A device's part of an array: blocks on a grid, which only `pieces` of a shuffle leave gaps in."""

    notes: tuple[Any, ...] = ()
    """What peers need to know to find their data in it: this device's own, and then those that it passes on."""
    buckets: Mapping[Box, Any] = {}
    """If it holds the records of a route: their `Buckets`, by lane."""
    _cuts: list[list[int]] | None = None

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.blocks: dict[Box, Block] = {}
        self.spiller = Spiller()

    @property
    def cuts(self) -> list[list[int]]:
        """For a shard that has all its blocks."""
        if self._cuts is None:
            spans = map(set, zip(*self.blocks))
            self._cuts = [sorted({end for span in own for end in (span.start, span.stop)}) for own in spans]
        return self._cuts

    def locate(self, box: Box) -> Iterator[tuple[Box, Box]]:
        """The blocks that a non-empty box meets, each with its part of that."""
        return ((self.block_box(place), part) for place, part in split(box, self.cuts))

    def block_box(self, place: Sequence[int]) -> Box:
        return tuple([range(points[i], points[i + 1]) for points, i in zip(self.cuts, place)])


class Remains(Shard):
    """What is left of a shard for the peers that read its halo: slabs, one of which has any box that they ask for."""

    def locate(self, box: Box) -> Iterator[tuple[Box, Box]]:
        for slab in self.blocks:
            if contains(slab, box):
                return iter([(slab, box)])
        raise RuntimeError(f"{box} was freed before it had been read: this is a bug in sharded")


class BlockStore:
    """All the blocks of a device. Only the compute thread changes it, but those that serve peers read it too."""

    def __init__(self, limits: Limits, spill_dir: str | None) -> None:
        self.limits = limits
        self.pool = BufferPool(limits.room(0))
        self.folder = SpillFolder(spill_dir)
        self.held_bytes = self.spilled_bytes = self.peak_bytes = 0
        self._resident: OrderedDict[Block, int] = OrderedDict()
        """Each with the bytes that it takes, oldest first."""
        self._undoing = threading.Lock()
        """Held to follow undos, and to change them or the blocks that they lead to."""
        self._resident_bytes = self._listing_bytes = self._scratch = 0
        self._compute_thread, self._stage_room = 0, limits.room(0)
        self.chunks = KeptChunks(self._room_for_chunks, self.pool.count)
        """Decoded chunks of files, which give way to blocks and to scratch."""

    @property
    def used_bytes(self) -> int:
        """Of memory: the blocks that are in it, and the scratch of the stage."""
        return self._resident_bytes + self._scratch

    @property
    def scratch(self) -> int:
        return self._scratch

    def reserve(self, scratch: int) -> None:
        """Makes room for a stage's scratch, until the next call."""
        if self._scratch > scratch and self._scratch > self.limits.memory // 8:  # blocks are about to take its place
            malloc.release_free_memory()
        self._scratch, self._compute_thread = scratch, threading.get_ident()
        self._stage_room = self.limits.room(scratch)
        self._make_room(0)
        self.pool.trim(self._stage_room)  # kernels allocate much of their scratch outside the pool

    def put(self, shard: Shard, box: Box, data: np.ndarray, block: Shape, copy: Copier = plain_copy) -> None:
        """Stores `data`, cut at the multiples of `block`."""
        for part in blocks(box, block):
            if part == box:
                self.keep(shard, box, self.owned(data, shard.dtype, copy))
            else:
                self.keep(shard, part, self._copied(data[index_within(part, box)], shard.dtype, copy))

    def owned(self, data: np.ndarray, dtype: np.dtype, copy: Copier) -> np.ndarray:
        """A whole buffer of the pool as it is, and anything else as a copy.

        Otherwise the pool's idle buffers and the blocks could each fill the limit.
        """
        if data.nbytes < buffer_pool.POOLED_FROM and data.dtype == dtype:
            return data.copy()
        return data if is_pooled(data) else self._copied(data, dtype, copy)

    def _copied(self, data: np.ndarray, dtype: np.dtype, copy: Copier) -> np.ndarray:
        copy(own := self.pool.empty(data.shape, dtype), data)
        return own

    def keep(self, shard: Shard, box: Box, data: np.ndarray) -> None:
        """Takes an array from the pool over as a block."""
        self._list(shard, box, block := Block(data, shard.spiller))
        self._settle(block)

    def edit(self, shard: Shard, box: Box, old: Block, writes: Writes) -> bool:
        """Stores a block with these writes in its own memory, unless that is on disk or anything has a view of it.

        The old one keeps what they overwrite, so it is not lost to a peer, to another array, or if the run fails.
        """
        if not is_worth_editing(written := [piece.nbytes for _, piece in writes], old.nbytes):
            return False
        undo_bytes = _undo_bytes(written)
        self._make_room(undo_bytes + LISTING_BYTES)
        if old.data is None or not is_pooled(old.data) or old.undone_bytes * _EDITED_SHARE > old.nbytes:
            return False
        overwritten = [(index, self._copied(old.data[index], shard.dtype, plain_copy)) for index, _ in writes]
        with self._undoing:
            new = Block(old.data, shard.spiller)
            old.undo, old.data = Undo(new, overwritten, shape_of(box), shard.dtype), None
            if not _is_unseen(new):  # from here on, a peer waits for the lock
                old.data, old.undo = new.data, None
                return False
            new.undone_bytes = old.undone_bytes + undo_bytes
            for index, piece in writes:
                new.data[index] = piece  # type: ignore[index]
        self._evict(old)
        self._admit(old, undo_bytes)
        self._list(shard, box, new)
        self._admit(new, new.nbytes)
        return True

    def _list(self, shard: Shard, box: Box, block: Block) -> None:
        self.share(shard, box, block)
        self.held_bytes += block.nbytes
        self._listing_bytes += LISTING_BYTES
        self.pool.count_if_small(LISTING_BYTES)

    def _settle(self, block: Block) -> None:
        if self._make_room(block.nbytes):
            self._admit(block, block.nbytes)
        else:
            self._spill(block)

    def share(self, shard: Shard, box: Box, block: Block) -> None:
        shard.blocks[box] = block
        block.users += 1

    def move(self, source: Shard, target: Shard) -> None:
        target.blocks, source.blocks = source.blocks, {}

    def remains(self, shard: Shard, slabs: Sequence[Box]) -> Remains:
        remains = Remains(shard.dtype)
        for slab in slabs:
            out = self.pool.empty(shape_of(slab), shard.dtype)
            if (data := self.read(shard, slab, out)) is not out:
                out[...] = data
            self.keep(remains, slab, out)
        return remains

    def free(self, shard: Shard) -> None:
        for block in shard.blocks.values():
            block.users -= 1
            if not block.users:
                self.held_bytes -= block.nbytes
                if not block.undone_bytes:
                    self._discard(block)
        shard.blocks, shard.buckets = {}, {}  # the buckets refer to the shard

    def _discard(self, block: Block | None) -> None:
        """Lets go of a block that nothing needs, and of the later ones that only its undo needed."""
        while block is not None:
            self._listing_bytes -= LISTING_BYTES
            self.pool.count_if_small(-LISTING_BYTES)
            self._evict(block)
            block.data = None
            if block.file is not None:
                block.file.release()
            block = block.undo and self._without_undo(block)

    def _without_undo(self, block: Block) -> Block | None:
        """Returns the later block if nothing needs that any more."""
        with self._undoing:
            assert block.undo is not None
            later, block.undo = block.undo.later, None
        later.undone_bytes = 0
        return None if later.users else later

    def read(self, shard: Shard, box: Box, out: np.ndarray | None = None, copy: Copier = plain_copy) -> np.ndarray:
        """A non-empty box: a view where it lies in one block that is in memory. Several are joined in `out`."""
        if (block := shard.blocks.get(box)) is not None:
            return self._read_part(shard, box, box) if (data := block.data) is None else data
        if len(shard.blocks) == 1 and type(shard) is Shard:
            return self._read_part(shard, next(iter(shard.blocks)), box)
        own, first = next(shard.locate(box))
        if first == box:
            return self._read_part(shard, own, box)
        return self.read_into(shard, box, self.pool.empty(shape_of(box), shard.dtype) if out is None else out, copy)

    def read_into(self, shard: Shard, box: Box, out: np.ndarray, copy: Copier) -> np.ndarray:
        for index, part in self.parts(shard, box):
            copy(out[index], part)
        return out

    def parts(self, shard: Shard, box: Box) -> Iterator[tuple[tuple, np.ndarray]]:
        """What each block has of a box, with its index in that."""
        parts = list(shard.locate(box))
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
        if (data := block.data) is not None or (data := self._read_edited(block, box, box)) is not None:
            return data
        assert block.file is not None
        return block.file.mapped(block.offset, shape_of(box), shard.dtype, block.nbytes)

    def _read_edited(self, block: Block, box: Box, part: Box) -> np.ndarray | None:
        """A part of a block that was not in memory just now. None if it is on disk."""
        if threading.get_ident() == self._compute_thread and block.undo is not None:
            is_run = all(span.step == 1 for span in part) and count_runs(shape_of(part), shape_of(box)) == 1
            is_far = any(itertools.islice(_undos(block), _UNDOS_FOLLOWED, None))
            if is_far or not is_run or _EDITED_SHARE * size_of(part) > size_of(box):
                self._restore(block)  # with the strides that it had, on which the last bits of a sum can depend
        with self._undoing:
            if block.data is not None:
                return block.data[index_within(part, box)]
            return None if block.undo is None else self._undone(block, within(part, box))

    def _restore(self, block: Block) -> None:
        """Gives an edited block memory of its own again."""
        assert block.undo is not None
        self._evict(block)
        with self._undoing:
            block.data = self._undone(block, whole(block.undo.shape))
        self._discard(self._without_undo(block))
        self._settle(block)

    def _undone(self, block: Block, part: Box) -> np.ndarray:
        """A new array with these positions of an edited block: those of the latest, with the undos over them."""
        undos = list(_undos(block))
        block, _, shape, dtype = undos[-1]
        if (latest := block.data) is None:
            assert block.file is not None
            latest = block.file.mapped(block.offset, shape, dtype, block.nbytes)
        out = self._copied(part_of(latest, part), dtype, plain_copy)
        for undo in reversed(undos):
            for index, data in undo.overwritten:
                written = tuple(range(length)[own] for length, own in zip(shape, index))
                if all(shared := intersect(written, part)):
                    out[index_within(shared, part)] = data[index_within(shared, written)]
        return out

    def _read_part(self, shard: Shard, box: Box, part: Box) -> np.ndarray:
        block = shard.blocks[box]
        if (data := block.data) is not None:
            return data if part is box else data[index_within(part, box)]
        if (data := self._read_edited(block, box, part)) is not None:
            return data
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
            self._admit(block, block.nbytes)
        return out

    def _admit(self, block: Block, nbytes: int) -> None:
        self._resident[block] = nbytes
        self._resident_bytes += nbytes
        self.pool.count_if_small(nbytes)
        if self.chunks.nbytes:
            self.chunks.trim(self._room_for_chunks())
        if (used := self._resident_bytes + self._scratch) > self.peak_bytes:
            self.peak_bytes = used

    def _evict(self, block: Block) -> None:
        if nbytes := self._resident.pop(block, 0):
            self._resident_bytes -= nbytes
            self.pool.count_if_small(-nbytes)

    def _room(self) -> int:
        """For the data of blocks."""
        return self._stage_room - self._listing_bytes

    def _room_for_chunks(self) -> int:
        return min(self._room() - self._resident_bytes, self.limits.memory // 4, self.limits.tuning.kept_chunk_bytes)

    def _make_room(self, nbytes: int) -> bool:
        room = self._stage_room - self._listing_bytes - nbytes
        if self.chunks.nbytes:
            self.chunks.trim(room - self._resident_bytes)
        while self._resident_bytes > room and self._resident:
            block = next(iter(self._resident))
            self._spill(block)
            self._evict(block)
        if (used := self._resident_bytes + self._scratch) > self.peak_bytes:
            self.peak_bytes = used
        return room >= 0

    def _spill(self, block: Block) -> None:
        if block.file is not None and not block.file.is_intact():
            block.file.release()
            block.file = None
        if block.file is None:
            spiller = block.spiller
            if spiller.file is None or spiller.file.size >= FILE_BYTES or not spiller.file.is_intact():
                spiller.file = self.folder.new_file()
            data = block.data if block.undo is None else self._undone(block, whole(block.undo.shape))
            assert data is not None
            block.offset = spiller.file.append(data)
            block.file = spiller.file
            self.spilled_bytes += block.nbytes
        block.data = None
        if block.undo is not None:
            self._discard(self._without_undo(block))


def _is_unseen(block: Any) -> bool:
    """Whether nothing else refers to a block's array or to its buffer, as every view would. The call holds one too."""
    return sys.getrefcount(block.data) == 2 and sys.getrefcount(block.data.base) == 2 and block.data.flags.writeable
