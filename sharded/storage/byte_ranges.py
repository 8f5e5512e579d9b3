"""Reads and writes boxes of an array that lies in a file in row-major order."""

from __future__ import annotations

import fcntl
import itertools
import math
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from sharded.kernels.points import group_starts
from sharded.sharding.box import Box, Shape, shape_of
from sharded.storage.page_cache import read_ahead
from sharded.storage.stored import PAGE_BYTES, WINDOW_BYTES, bytes_of

GAP_BYTES = 2 * PAGE_BYTES
"""Reading through a gap this long costs about as much as one more system call."""


def read_box(fd: int, offset: int, shape: Shape, box: Box, out: np.ndarray) -> None:
    """Long byte ranges go straight into the C-contiguous `out`; short ones are picked from windows."""
    start, counts, steps, length = _ranges(shape, box, out.itemsize)
    start += offset
    memory = bytes_of(out)
    limit = min(WINDOW_BYTES, max(PAGE_BYTES, out.nbytes))
    axis, taken, extent = _window(counts, steps, length, limit)
    if extent == length:
        for number, position in enumerate(_positions(start, counts, steps)):
            read_exactly(fd, memory[number * length : (number + 1) * length], position)
        if not counts and length >= WINDOW_BYTES:
            read_ahead(fd, start + length, length)
        return
    unit = np.dtype(f"u{length}" if length in (1, 2, 4, 8) else f"V{length}")
    window = np.empty(extent, np.uint8)
    source = np.ndarray((taken, *counts[axis + 1 :]), unit, window, strides=steps[axis:])
    targets = np.frombuffer(memory, unit).reshape(-1, *counts[axis:])
    for target, position in zip(targets, _positions(start, counts[:axis], steps[:axis])):
        for first in range(0, counts[axis], taken):
            rows = min(taken, counts[axis] - first)
            read_exactly(fd, window.data[: extent - (taken - rows) * steps[axis]], position + first * steps[axis])
            target[first : first + rows] = source[:rows]


def read_rows(fd: int, offset: int, shape: Shape, rows: np.ndarray, rest: Box, out: np.ndarray) -> bool:
    """Fills the C-contiguous `out` with a box of each of some rows, which have `shape`.

    Returns False, having read nothing, if that box has long gaps.
    """
    start, counts, steps, length = _ranges(shape, rest, out.itemsize)
    span = length + sum((count - 1) * step for count, step in zip(counts, steps))
    if counts and span > GAP_BYTES:
        return False
    start, pitch, memory = start + offset, math.prod(shape) * out.itemsize, bytes_of(out)
    if span > GAP_BYTES:
        for number, row in enumerate(rows):
            read_exactly(fd, memory[number * length : (number + 1) * length], start + int(row) * pitch)
        return True
    unit = np.dtype(f"u{length}" if length in (1, 2, 4, 8) else f"V{length}")
    targets, order = np.frombuffer(memory, unit).reshape(-1, *counts), np.argsort(rows)
    limit = min(WINDOW_BYTES, max(PAGE_BYTES, out.nbytes // 3))
    batch = limit // 32  # the bookkeeping for a point takes several times those bytes
    for members in (order[first : first + batch] for first in range(0, len(order), batch)):
        for own, data, places in _pieces(fd, start + rows[members] * pitch, span, limit):
            source = np.ndarray((len(data) - span + 1, *counts), unit, data, strides=(1, *steps))
            targets[members[own]] = source[places]
    return True


def _pieces(fd: int, starts: np.ndarray, length: int, limit: int) -> Iterator[tuple[slice, bytes, np.ndarray]]:
    """For some ascending ranges at a time: which they are, about `limit` bytes that hold them, and where in those."""
    is_first = np.r_[True, (np.diff(starts) > length + GAP_BYTES) | (np.diff(starts // limit) != 0), True]
    firsts = np.flatnonzero(is_first)
    begins = starts[firsts[:-1]]
    sizes = starts[firsts[1:] - 1] + length - begins
    packed = np.cumsum(sizes) - sizes
    places = starts - np.repeat(begins - packed, np.diff(firsts))
    for first, last in itertools.pairwise(group_starts(packed // limit).tolist()):
        own = sizes[first:last].tolist()
        data = b"".join(map(os.pread, itertools.repeat(fd), own, begins[first:last].tolist()))
        if len(data) < sum(own):  # a read may stop short
            memory = memoryview(data := bytearray(sum(own)))  # type: ignore[assignment]
            for at, size, position in zip(itertools.accumulate(own, initial=0), own, begins[first:last].tolist()):
                read_exactly(fd, memory[at : at + size], position)
        members = slice(firsts[first], firsts[last])
        yield members, data, places[members] - packed[first]


def lock_box(fd: int, offset: int, shape: Shape, box: Box, itemsize: int) -> None:
    """Locks the pages from a box's first byte to its last, until the file is closed.

    Without a lock, an NFS client widens a write to whole pages, and so undoes what another host wrote in them.
    """
    start, counts, steps, length = _ranges(shape, box, itemsize)
    stop = offset + start + sum((count - 1) * step for count, step in zip(counts, steps)) + length
    first = (offset + start) // mmap.PAGESIZE * mmap.PAGESIZE
    with suppress(OSError):  # Lustre and others may have no locks, but then they keep the hosts' pages coherent
        fcntl.lockf(fd, fcntl.LOCK_EX, stop + -stop % mmap.PAGESIZE - first, first)


def write_box(fd: int, offset: int, shape: Shape, box: Box, data: np.ndarray) -> None:
    """Touches no byte outside the box, so other processes may write other boxes, each under `lock_box`."""
    start, counts, steps, length = _ranges(shape, box, data.itemsize)
    memory = bytes_of(data)
    for number, position in enumerate(_positions(offset + start, counts, steps)):
        rest = memory[number * length : (number + 1) * length]
        while rest:
            written = os.pwrite(fd, rest, position)
            rest, position = rest[written:], position + written


def read_exactly(fd: int, memory: memoryview, position: int) -> None:
    while memory:
        count = os.preadv(fd, [memory], position)
        if not count:
            raise EOFError("the file ends too soon")
        memory, position = memory[count:], position + count


def _ranges(shape: Shape, box: Box, itemsize: int) -> tuple[int, list[int], list[int], int]:
    """A box as a grid of byte ranges: the first position, counts and steps by axis, and a range's length."""
    strides = [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    start = sum(span.start * stride for span, stride in zip(box, strides))
    counts = [count for count in shape_of(box) if count > 1]
    steps = [span.step * stride for span, stride in zip(box, strides) if len(span) > 1]
    length = itemsize
    while steps and steps[-1] == length:
        length = steps.pop() * counts.pop()
    return start, counts, steps, length


def _window(counts: Sequence[int], steps: Sequence[int], length: int, limit: int) -> tuple[int, int, int]:
    """The most ranges worth one read: the slowest axis spanned, how much of that axis, and the extent."""
    axis, taken, extent = len(counts), 1, length
    while axis and length < GAP_BYTES and steps[axis - 1] - extent <= GAP_BYTES:
        fitting = min(counts[axis - 1], (limit - extent) // steps[axis - 1] + 1)
        if fitting < 2:
            break
        axis, taken, extent = axis - 1, fitting, extent + (fitting - 1) * steps[axis - 1]
        if taken < counts[axis]:
            break
    return axis, taken, extent


def _positions(start: int, counts: Sequence[int], steps: Sequence[int]) -> Iterator[int]:
    if not counts:
        yield start
        return
    for first in _positions(start, counts[:-1], steps[:-1]):
        yield from range(first, first + counts[-1] * steps[-1], steps[-1])
