"""A device's part in checkpoints: it copies shards between stores and files.

A checkpoint file holds one shard: `HEADER`, then the bytes of each of the `Copy`'s pieces in row-major order.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator

import numpy as np

from sharded.runtime.device.state import DeviceState
from sharded.runtime.memory.spill import PREFIX, SpillFolder
from sharded.runtime.net.serialization import as_bytes
from sharded.runtime.protocol import Copy, FromPeer, message
from sharded.sharding.box import Box, Shape, blocks, shape_of

HEADER = b"sharded checkpoint, version 1\n"


class HostFolder:
    """A runtime's checkpoints on one host, beside the spill folders. It belongs to no process, so it outlasts any.

    Each process that uses it shares its lock, and it is swept like a spill folder once none does.
    """

    def __init__(self, beside: SpillFolder) -> None:
        self._beside = beside
        self._lock: int | None = None

    def path(self, name: str) -> str:
        return os.path.join(os.path.dirname(self._beside.path()), f"{PREFIX}{name}@{socket.gethostname()}")

    def hold(self, name: str) -> None:
        """Makes it if need be, and keeps sweeps away from it."""
        os.makedirs(path := self.path(name), 0o700, exist_ok=True)
        lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(lock, fcntl.LOCK_SH)
        self.release()
        self._lock = lock
        if os.fstat(lock).st_uid != os.getuid():
            raise PermissionError(f"{path} belongs to another user")

    def release(self) -> bool:
        """Returns whether it was held."""
        lock, self._lock = self._lock, None
        if lock is not None:
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child may have the descriptor too
            os.close(lock)
        return lock is not None


class CheckpointFiles:
    """A device's reader and writer of checkpoint files."""

    def __init__(self, state: DeviceState) -> None:
        self._state, self._store = state, state.store
        self.folder = HostFolder(state.store.folder)

    def copy(self, run: int, copy: Copy) -> None:
        if isinstance(copy.target, str):
            if not os.path.isabs(copy.target):
                self.folder.hold(os.path.dirname(copy.target))
            with open(self._path(copy.target), "wb") as file:
                file.write(HEADER)
                for _, data in self._pieces(run, copy):
                    file.write(as_bytes(data).data)
        else:
            shard = self._state.begin(copy.target, copy.dtype)
            for box, data in self._pieces(run, copy):
                self._store.put(shard, box, data, copy.block)
            self._state.publish(copy.target)

    def read(self, name: str, offset: int, shape: Shape, dtype: np.dtype) -> np.ndarray:
        out = self._store.pool.empty(shape, dtype)
        with open(self._path(name), "rb") as file:
            if file.read(len(HEADER)) != HEADER:
                raise OSError(f"{file.name} is not a checkpoint of this version")
            file.seek(offset, os.SEEK_CUR)
            if file.readinto(as_bytes(out).data) < out.nbytes:
                raise OSError(f"the checkpoint {file.name} was cut short")
        return out

    def delete(self, name: str) -> None:
        with contextlib.suppress(OSError):  # what is left goes with its folder
            os.unlink(self._path(name))

    def _path(self, name: str) -> str:
        folder, file = os.path.split(name)
        return name if os.path.isabs(name) else os.path.join(self.folder.path(folder), file)

    def _pieces(self, run: int, copy: Copy) -> Iterator[tuple[Box, np.ndarray]]:
        state, offset = self._state, 0
        for box in blocks(copy.box, copy.piece):
            state.check(run)
            if isinstance(copy.source, str):
                ask = message(FromPeer.read_checkpoint, copy.source, offset, shape_of(box), copy.dtype)
            else:
                ask = message(FromPeer.read, run, copy.source, box)
            data = ask.deliver(state) if copy.holder == state.device else state.peers.request(copy.holder, ask)
            offset += data.nbytes
            yield box, data
