"""Copies arrays straight from the memory of another process of this machine, where a socket would copy twice.

Linux allows it between processes of one user, unless the machine's policy forbids that. The caller then uses TCP.
"""

from __future__ import annotations

import ctypes
import functools
import os
import secrets
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sharded.kernels.fused.copying import Copier
from sharded.sharding.box import Shape, as_slices, blocks, fit_block, whole

_MOST_SEGMENTS = 1024
"""In one system call."""
_SHORTEST_SEGMENT = 768
"""Shorter segments cost more than a copy that packs them."""
_STAGED_BYTES = 512 << 10
"""What goes to a place with short segments passes through a buffer that stays in cache."""

SWITCH = "SHARDED_DIRECT_COPIES"
"""The environment variable that turns this off, with the value 0."""

_read_memory = getattr(ctypes.CDLL(None), "process_vm_readv", None)
if _read_memory is not None:
    _read_memory.argtypes = [ctypes.c_int, *[ctypes.c_char_p, ctypes.c_ulong] * 2, ctypes.c_ulong]
    _read_memory.restype = ctypes.c_ssize_t


Location = tuple[int, Shape]
"""The address and the strides of a non-empty array in its process."""


class Loan(NamedTuple):
    """Arrays that a process keeps alive and unchanged until it is told that they have been copied."""

    pid: int
    token: tuple[int, bytes]
    """An address, and what lies there until the loan ends. The same number may be a process of another container."""
    locations: list[Location]


def is_wanted() -> bool:
    return os.environ.get(SWITCH) != "0"


def _segment(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """An array is contiguous segments on a grid of its first axes: the number of those, and the bytes in a segment."""
    axes, nbytes = len(shape), itemsize
    while axes and (shape[axes - 1] == 1 or strides[axes - 1] == nbytes):
        axes, nbytes = axes - 1, nbytes * shape[axes - 1]
    return axes, nbytes


def _has_long_segments(array: np.ndarray) -> bool:
    return array.flags.c_contiguous or _segment(array.shape, array.strides, array.itemsize)[1] >= _SHORTEST_SEGMENT


def _location(array: np.ndarray) -> Location:
    return array.ctypes.data, array.strides


def lend(arrays: Sequence[np.ndarray], allocate: Callable[[int], np.ndarray]) -> tuple[Loan, list[np.ndarray]]:
    """Also returns what the lender must keep. `allocate` gives bytes to pack arrays in."""
    kept = list(arrays)
    scattered = [at for at, array in enumerate(kept) if not _has_long_segments(array)]
    room, offset = allocate(sum(kept[at].nbytes for at in scattered)), 0
    for at in scattered:
        kept[at] = np.ndarray(arrays[at].shape, arrays[at].dtype, room, offset)
        kept[at][...] = arrays[at]
        offset += kept[at].nbytes
    token = np.frombuffer(bytearray(secrets.token_bytes(16)), np.uint8)
    return Loan(os.getpid(), (token.ctypes.data, token.tobytes()), list(map(_location, kept))), [*kept, token]


def recall(kept: Sequence[np.ndarray]) -> None:
    """Ends a loan whose borrower may still be copying, so that it does not trust what it gets."""
    kept[-1].fill(0)


def _stands(loan: Loan) -> bool:
    address, expected = loan.token
    token = np.empty(len(expected), np.uint8)
    return _read(loan.pid, (address, (1,)), token) and token.tobytes() == expected


def copy_loan(loan: Loan, outs: Sequence[np.ndarray], copy: Copier) -> bool:
    """Fills arrays of the same shapes and types as those lent. False if that is not allowed, or was recalled."""
    if _read_memory is None or not is_wanted() or not _stands(loan):
        return False
    stage = np.empty(0, np.uint8)
    for (address, strides), out in zip(loan.locations, outs):
        is_direct = _has_long_segments(out)
        most = _MOST_SEGMENTS * _segment(out.shape, out.strides, out.itemsize)[1] if is_direct else _STAGED_BYTES
        for index, offset in _batches(out.shape, strides, out.itemsize, most):
            landing = target = out[index]
            if not is_direct:
                stage = stage if stage.nbytes >= target.nbytes else np.empty(target.nbytes, np.uint8)
                landing = np.ndarray(target.shape, target.dtype, stage)
            if not _read(loan.pid, (address + offset, strides), landing):
                return False
            if not is_direct:
                copy(target, landing)
    return _stands(loan)


@functools.lru_cache(maxsize=64)
def _batches(shape: Shape, strides: Shape, itemsize: int, most: int) -> list[tuple[tuple, int]]:
    """The index and the offset of each part of an array that one system call reads: at most `most` bytes."""
    most = min(most, _MOST_SEGMENTS * _segment(shape, strides, itemsize)[1])
    parts = blocks(whole(shape), fit_block(shape, most // itemsize))
    return [((*as_slices(part), ...), sum(span.start * step for span, step in zip(part, strides))) for part in parts]


def _read(pid: int, source: Location, out: np.ndarray) -> bool:
    assert _read_memory is not None
    ours, theirs = _segments(_location(out), out), _segments(source, out)
    return _read_memory(pid, *ours, *theirs, 0) == out.nbytes


def _segments(location: Location, like: np.ndarray) -> tuple[bytes, int]:
    """The address and length of each segment, as the system takes them, and their number."""
    address, strides = location
    axes, nbytes = _segment(like.shape, strides, like.itemsize)
    if not axes:
        return struct.pack("PN", address, nbytes), 1
    starts = np.arange(len(like)) * strides[0] + address
    for length, stride in zip(like.shape[1:axes], strides[1:]):
        starts = np.add.outer(starts, np.arange(length) * stride)
    segments = np.empty((starts.size, 2), np.intp)
    segments[:, 0], segments[:, 1] = starts.reshape(-1), nbytes
    return segments.tobytes(), len(segments)
