"""Copies arrays straight from the memory of another process of this machine, where a socket would copy twice.

Linux allows it between processes of one user, unless the machine's policy forbids that. The caller then uses TCP.
"""

from __future__ import annotations

import ctypes
import math
import os
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sharded.sharding.box import Shape

_MOST_SEGMENTS = 1024
"""In one system call."""
_SHORTEST_SEGMENT = 8192
"""Shorter segments cost more than a copy that packs them."""

_TOKEN = np.frombuffer(secrets.token_bytes(16), np.uint8)
_read_memory = getattr(ctypes.CDLL(None), "process_vm_readv", None)
if _read_memory is not None:
    _read_memory.argtypes = [ctypes.c_int, *[ctypes.c_void_p, ctypes.c_ulong] * 2, ctypes.c_ulong]
    _read_memory.restype = ctypes.c_ssize_t


class Location(NamedTuple):
    """Where a non-empty array lies in its process: segments of bytes along its last axes, on a grid of the others."""

    address: int
    strides: Shape
    """Of the grid."""

    @classmethod
    def of(cls, array: np.ndarray) -> Location:
        axis, segment = array.ndim, array.itemsize
        while axis and (array.shape[axis - 1] == 1 or array.strides[axis - 1] == segment):
            axis, segment = axis - 1, segment * array.shape[axis - 1]
        return cls(array.ctypes.data, array.strides[:axis])


class Loan(NamedTuple):
    """Arrays that a process keeps alive and unchanged until it is told that they have been copied."""

    pid: int
    token: tuple[int, bytes]
    """An address and what lies there, since the same number may be another process in another container."""
    locations: list[Location]


def _segment_bytes(array: np.ndarray, first_axis: int) -> int:
    return math.prod(array.shape[first_axis:]) * array.itemsize


def _has_long_segments(array: np.ndarray) -> bool:
    return array.flags.c_contiguous or _segment_bytes(array, len(Location.of(array).strides)) >= _SHORTEST_SEGMENT


def lend(arrays: Sequence[np.ndarray], allocate: Callable[[int], np.ndarray]) -> tuple[Loan, list[np.ndarray]]:
    """Also returns what the lender must keep. `allocate` gives bytes to pack arrays in."""
    kept = list(arrays)
    scattered = [at for at, array in enumerate(kept) if not _has_long_segments(array)]
    room, offset = allocate(sum(kept[at].nbytes for at in scattered)), 0
    for at in scattered:
        kept[at] = np.ndarray(arrays[at].shape, arrays[at].dtype, room, offset)
        kept[at][...] = arrays[at]
        offset += kept[at].nbytes
    return Loan(os.getpid(), (_TOKEN.ctypes.data, _TOKEN.tobytes()), list(map(Location.of, kept))), kept


def copy_loan(loan: Loan, outs: Sequence[np.ndarray]) -> bool:
    """Fills arrays of the same shapes and types as those lent. Returns False if the system does not allow it."""
    address, expected = loan.token
    token = np.empty(len(expected), np.uint8)
    if not _copy(loan.pid, [Location(address, ())], [token]) or token.tobytes() != expected:
        return False
    targets = [out if _has_long_segments(out) else np.empty(out.shape, out.dtype) for out in outs]
    if not _copy(loan.pid, loan.locations, targets):
        return False
    for out, target in zip(outs, targets):
        if target is not out:
            out[...] = target
    return True


def _copy(pid: int, locations: Sequence[Location], outs: Sequence[np.ndarray]) -> bool:
    if _read_memory is None:
        return False
    ours, theirs = np.concatenate([_segments(*pair) for pair in zip(locations, outs)], axis=1)
    for first in range(0, len(ours), _MOST_SEGMENTS):
        local, remote = ours[first : first + _MOST_SEGMENTS], theirs[first : first + _MOST_SEGMENTS]
        if _read_memory(pid, local.ctypes.data, len(local), remote.ctypes.data, len(remote), 0) != local[:, 1].sum():
            return False
    return True


def _segments(source: Location, out: np.ndarray) -> np.ndarray:
    """The address and length of each segment that is contiguous on both sides: first here, and then there."""
    grid = out.shape[: max(len(source.strides), len(Location.of(out).strides))]
    segments = np.empty((2, *grid, 2), np.intp)
    segments[..., 1] = length = _segment_bytes(out, len(grid))
    segments[0, ..., 0], segments[1, ..., 0] = out.ctypes.data, source.address
    for axis in reversed(range(len(grid))):
        steps = np.arange(grid[axis]).reshape(-1, *[1] * (len(grid) - axis - 1))
        segments[0, ..., 0] += steps * out.strides[axis]
        segments[1, ..., 0] += steps * (source.strides[axis] if axis < len(source.strides) else length)
        length *= grid[axis]
    return segments.reshape(2, -1, 2)
