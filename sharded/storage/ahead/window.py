"""The window of pieces that a device has in flight, in the order in which its loop will use them."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np

from sharded.kernels.points import take_points
from sharded.sharding.box import Box, Shape, index_within, intersect, shape_of, size_of
from sharded.storage.ahead.pieces import Piece, Points, pieces_at, pieces_of
from sharded.storage.cache import ChunkCache
from sharded.storage.grid import Indices
from sharded.storage.stored import StoredArray

PIECES_PER_THREAD = 4
"""More than one, so that the threads have work while the loop computes."""
_CHECK_EVERY_S = 0.1

Reads = Iterable[tuple[StoredArray, Box | Points]]


@dataclass
class _Flight:
    """A piece's stored numbers, which may be yet to come."""

    data: Future[np.ndarray]
    nbytes: int
    is_new: bool
    """Whether it has still to be counted as read."""
    users: int = 0


@dataclass
class _Read:
    """A read that is expected, at a `turn` of the loop, or under way."""

    array: StoredArray
    part: Box | Points
    turn: int
    started: deque[Piece] = field(default_factory=deque)
    waiting: Piece | None = None
    """The next piece, for which there was no room."""

    @functools.cached_property
    def pieces(self) -> Iterator[Piece]:
        if isinstance(part := self.part, Points):
            return pieces_at(self.array, part.axes, part.indices, part.rest)
        return pieces_of(self.array, part)


class Window:
    """Fetches and decodes pieces on `threads`, in at most `room` bytes. Only one thread may call it.

    `turns` has the reads of each turn of a loop. They are fetched ahead once the loop has `reach`ed its first turn.
    A None among them says that the next is not worth fetching yet.
    Other reads are served too, with their own pieces in flight together. `check` raises if the run is given up.
    """

    def __init__(
        self,
        room: int,
        threads: int,
        cache: ChunkCache,
        turns: Iterable[Reads | None] = (),
        empty: Callable[[Shape, np.dtype], np.ndarray] = np.empty,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self._room, self._room_ahead, self._used = room, room, 0
        self._most, self._started = PIECES_PER_THREAD * threads, 0
        self._threads = ThreadPoolExecutor(threads, "sharded-read")  # they end when this object dies
        self._cache, self._empty, self._check = cache, empty, check
        self._turns, self._turn, self._last_queued = iter(turns), -1, -1
        self._reads: deque[_Read] = deque()
        self._flights: dict[tuple[StoredArray, Box], _Flight] = {}
        self._anchors: dict[StoredArray, Future[None] | None] = {}

    def __del__(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def reach(self, turn: int | None) -> None:
        """Forgets the reads of earlier turns. None ends the fetching ahead, for a loop that goes another way."""
        if turn is None:
            self._turns, turn = iter(()), self._last_queued + 1
        self._turn = turn
        while self._reads and self._reads[0].turn < turn:
            self._drop(self._reads.popleft())
        while self._last_queued < turn and self._queue_turn():
            pass

    def close(self) -> None:
        """Gives up what it has fetched ahead, for a loop that ends early."""
        while self._reads:
            self._drop(self._reads.pop())

    def read(self, array: StoredArray, box: Box, out: np.ndarray) -> int:
        """As `StoredArray.read`."""
        nbytes = 0
        for piece, stored, new_bytes in self._stream(array, box):
            part = intersect(box, piece.at)
            piece.array.decode(stored[index_within(part, piece.at)], out[index_within(part, box)])
            if part != piece.at:
                self._keep(piece, stored)
            nbytes += new_bytes
            del stored  # or it would outlive the next allocation
        return nbytes

    def take(self, array: StoredArray, axes: Sequence[int], indices: Indices, rest: Box, out: np.ndarray) -> int:
        """As `StoredArray.take`."""
        if array.chunks is None:
            return array.take(axes, indices, rest, out, self._cache)
        nbytes = 0
        for piece, stored, new_bytes in self._stream(array, Points(axes, indices, rest)):
            part = intersect(rest, tuple(span for axis, span in enumerate(piece.at) if axis not in axes))
            taken = take_points(stored, piece.at, axes, [index[piece.points] for index in indices], part)
            out[:, *index_within(part, rest)][piece.points] = piece.array.decoded(taken)
            self._keep(piece, stored)
            nbytes += new_bytes
            del stored, taken
        return nbytes

    def _keep(self, piece: Piece, stored: np.ndarray) -> None:
        self._cache.add(piece.array, piece.box, stored.reshape(shape_of(piece.box)))

    def _stream(self, array: StoredArray, part: Box | Points) -> Iterator[tuple[Piece, np.ndarray, int]]:
        """Each piece of a read, with its stored numbers and the bytes that were read for it."""
        now = itertools.takewhile(lambda own: own.turn == self._turn, self._reads)
        read = next((own for own in now if own.array is array and own.part == part), None)
        if read is None:
            self._room_ahead = self._room // 2  # more such reads may follow
            self._reads.appendleft(read := _Read(array, part, self._turn))
        while self._reads[0] is not read:
            self._drop(self._reads.popleft())
        while self._fill() or read.started:
            piece = read.started[0]
            flight = self._flights[piece.array, piece.box]
            if anchor := self._anchors.get(piece.array):
                self._wait(anchor)
                self._anchors[piece.array] = None
            new_bytes = flight.is_new * size_of(piece.box) * piece.array.stored_dtype.itemsize
            flight.is_new = False
            yield piece, self._wait(flight.data).reshape(shape_of(piece.at)), new_bytes
            del flight
            self._release(read.started.popleft())
        self._reads.popleft()

    def _fill(self) -> bool:
        """Starts pieces in order, while there is room. Returns whether the first read has any."""
        number = 0
        while number < len(self._reads) or (self._turn >= 0 and len(self._reads) < self._most and self._queue_turn()):
            if number == len(self._reads):
                continue
            read = self._reads[number]
            while piece := read.waiting or next(read.pieces, None):
                is_needed_now = not number and not read.started  # the planner allows for one beside the window
                room, count = (self._room_ahead, self._started) if number else (self._room, len(read.started))
                if count >= self._most or not self._start(piece, room, is_needed_now):
                    read.waiting = piece
                    return bool(self._reads[0].started)
                read.waiting = None
                read.started.append(piece)
            number += 1
        return bool(self._reads[0].started)

    def _queue_turn(self) -> bool:
        if (reads := next(self._turns, None)) is None:
            return False
        self._last_queued += 1
        if self._last_queued >= self._turn:
            self._reads.extend(_Read(array, part, self._last_queued) for array, part in reads)
        return True

    def _start(self, piece: Piece, room: int, is_needed_now: bool) -> bool:
        array, box, extent = piece.array, piece.box, shape_of(piece.box)
        if (flight := self._flights.get((array, box))) is None:
            own = self._cache.get((array, box))
            cached = self._cache.find_kept(array, box) if own is None else own
            nbytes = array.piece_bytes(extent) if cached is None else cached.nbytes
            if self._used + nbytes > room and not is_needed_now:
                return False
            if array not in self._anchors:
                self._anchors[array] = array.start_check()
            data: Future[np.ndarray] = Future()
            if cached is None:
                stored = self._empty(extent[::-1] if array.fortran else extent, array.stored_dtype)
                data = self._threads.submit(array.fetch_piece, box, stored.T if array.fortran else stored)
            elif own is None:
                data = self._threads.submit(_checked, array, box, cached)
            else:
                data.set_result(cached)
            flight = self._flights[array, box] = _Flight(data, nbytes, cached is None)
            self._used += nbytes
        flight.users += 1
        self._started += 1
        return True

    def _release(self, piece: Piece) -> None:
        flight = self._flights[piece.array, piece.box]
        flight.users -= 1
        self._started -= 1
        if not flight.users:
            if not flight.data.cancel():
                self._outlast(flight.data)  # it has its memory until then
            del self._flights[piece.array, piece.box]
            self._used -= flight.nbytes

    def _drop(self, read: _Read) -> None:
        for piece in reversed(read.started):
            self._release(piece)

    def _outlast(self, future: Future) -> None:
        while not future.done() and not wait([future], _CHECK_EVERY_S).done:
            self._check()

    def _wait(self, future: Future) -> np.ndarray:
        self._outlast(future)
        return future.result()


def _checked(array: StoredArray, box: Box, kept: np.ndarray) -> np.ndarray:
    array.check_kept(box)
    return kept
