"""A device's part in checkpoints: it copies shards between stores and files.

A checkpoint file holds one shard: `HEADER`, then the bytes of each of the `Copy`'s pieces in row-major order.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sharded.runtime.execution import Name
from sharded.runtime.messages import as_bytes
from sharded.sharding.box import Box, Shape, blocks, shape_of

if TYPE_CHECKING:
    from sharded.runtime.worker import Worker

HEADER = b"sharded checkpoint, version 1\n"

Place = Name | str
"""An array in a device's store, or a file. A relative path is in that device's own folder."""


class Copy(NamedTuple):
    """A non-empty shard for a device to get, from itself or from a peer."""

    holder: int
    source: Place
    target: Place
    box: Box
    piece: Shape
    block: Shape
    dtype: np.dtype


class Vault:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._store = worker, worker.store

    def copy(self, run: int, copy: Copy) -> None:
        if isinstance(copy.target, str):
            with open(self._path(copy.target), "wb") as file:
                file.write(HEADER)
                for _, data in self._pieces(run, copy):
                    file.write(as_bytes(data).data)
        else:
            shard = self._worker.begin(copy.target, copy.dtype)
            for box, data in self._pieces(run, copy):
                self._store.put(shard, box, data, copy.block)
            self._worker.publish(copy.target)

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
        self._store.folder.delete(name)

    def _path(self, name: str) -> str:
        return name if os.path.isabs(name) else os.path.join(self._store.folder.path(), name)

    def _pieces(self, run: int, copy: Copy) -> Iterator[tuple[Box, np.ndarray]]:
        worker, offset = self._worker, 0

        def ask(method: str, *args: object) -> np.ndarray:
            if copy.holder == worker.device:
                return getattr(worker, method)(*args)
            return worker.peers.request(copy.holder, method, *args)

        for box in blocks(copy.box, copy.piece):
            worker.check(run)
            if isinstance(copy.source, str):
                data = ask("read_checkpoint", copy.source, offset, shape_of(box), copy.dtype)
            else:
                data = ask("read", run, copy.source, box)
            offset += data.nbytes
            yield box, data
