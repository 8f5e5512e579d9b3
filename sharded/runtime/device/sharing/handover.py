"""What taken blocks give, on its way to their owner: it waits in the taker's store until the owner pulls it."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from sharded.runtime.device.context import Execution
from sharded.runtime.device.sharing.stand_in import count_taken, fetch
from sharded.runtime.protocol import FromPeer, Handover, Name, Parcel, message
from sharded.sharding.box import Box, Shape, blocks, fit_block, index_within, size_of, whole
from sharded.stages.limits import BORROWED_FROM, Limits

_SLOT = -sys.maxsize
"""In the names of parcels. No schedule and no loop has it."""


def _block_of(shape: Shape, dtype: np.dtype, limits: Limits) -> Shape:
    return fit_block(shape, limits.elements(dtype.itemsize))


class Outbox:
    """The results of all the blocks that a device takes in one stage."""

    def __init__(self, execution: Execution) -> None:
        self._execution, self._names = execution, list[Name]()
        self.handovers: list[Handover] = []
        """Those of the present portion."""

    def add(self, slot: int, box: Box, arrays: Sequence[np.ndarray] = (), count: int = 0) -> None:
        self.handovers.append(Handover(slot, box, count, tuple(map(self._parcel, arrays))))

    def _parcel(self, array: np.ndarray) -> Parcel:
        execution, state = self._execution, self._execution.state
        execution.check()
        state.has_inner_arrays = True  # so that they go after a failure too
        self._names.append(name := (execution.order.run, _SLOT, *execution.path, execution.stage, len(self._names)))
        shard = state.begin(name, array.dtype)
        execution.store.put(shard, whole(array.shape), array, _block_of(array.shape, array.dtype, execution.limits))
        state.publish(name)
        return Parcel(name, array.shape, array.dtype)

    def free(self) -> None:
        self._execution.check()
        for name in self._names:
            self._execution.store.free(self._execution.state.shards.pop(name))


def _bytes_of(parcel: Parcel) -> int:
    return size_of(whole(parcel.shape)) * parcel.dtype.itemsize


def arrays_of(execution: Execution, taker: int, handovers: Sequence[Handover]) -> Iterator[np.ndarray]:
    """New arrays for all their parcels, in order. Small ones come many in a call."""
    limits, parcels = execution.limits, (parcel for each in handovers for parcel in each.parcels)
    batch: list[Parcel] = []
    nbytes = 0
    for parcel in parcels:
        is_small = 0 < _bytes_of(parcel) < min(BORROWED_FROM, limits.transfer_bytes) and not parcel.dtype.hasobject
        if not is_small or nbytes + _bytes_of(parcel) > limits.transfer_bytes:
            yield from _unpacked(execution, taker, batch)
            batch, nbytes = [], 0
        if is_small:
            batch.append(parcel)
            nbytes += _bytes_of(parcel)
        else:
            yield _fetched(execution, taker, parcel)
    yield from _unpacked(execution, taker, batch)


def _fetched(execution: Execution, taker: int, parcel: Parcel) -> np.ndarray:
    out, box = execution.empty(parcel.shape, parcel.dtype), whole(parcel.shape)
    for part in blocks(box, _block_of(parcel.shape, parcel.dtype, execution.limits)):
        fetch(execution, taker, parcel.name, part, out[index_within(part, box)])
    return out


def _unpacked(execution: Execution, taker: int, parcels: Sequence[Parcel]) -> Iterator[np.ndarray]:
    if not parcels:
        return
    boxes = [(parcel.name, whole(parcel.shape)) for parcel in parcels]
    packed = execution.peers.request(taker, message(FromPeer.read_packed, execution.order.run, boxes))
    count_taken(execution, packed.nbytes)
    for parcel, offset in zip(parcels, itertools.accumulate(map(_bytes_of, parcels), initial=0)):
        yield np.ndarray(parcel.shape, parcel.dtype, packed, offset).copy()
