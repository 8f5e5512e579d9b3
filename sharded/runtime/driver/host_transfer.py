"""Whole arrays between the driver and the devices, in bounded batches."""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from sharded.kernels.fused.copying import plain_copy
from sharded.runtime.driver.dispatcher import Call, Dispatcher, Held
from sharded.runtime.net.process_memory import copy_loan
from sharded.runtime.protocol import FromDriver, message
from sharded.sharding.box import (
    Box,
    Shape,
    blocks,
    fit_block,
    index_within,
    intersect,
    part_of,
    shape_of,
    size_of,
    whole,
)
from sharded.sharding.layout import Layout
from sharded.stages.limits import BORROWED_FROM, Limits

CALLS_IN_FLIGHT = 4


def first_owners(layout: Layout) -> dict[int, Box]:
    """One device for each non-empty shard."""
    return {owners[0]: layout.boxes[owners[0]] for owners in layout.filled_owners}


def _batches(box: Box, layout: Layout, block: Shape, itemsize: int, limits: Limits) -> Iterator[Box]:
    batch = fit_block(layout.shape, limits.transfer_bytes // max(1, itemsize), block)
    if limits.transfer_bytes >= layout.shard_size * itemsize:
        batch = tuple(max(1, length) for length in layout.shape)
    return blocks(box, batch)


def _in_turns(calls: Iterable[Iterable[Call]]) -> Iterator[Call]:
    return (call for turn in itertools.zip_longest(*calls) for call in turn if call is not None)


def upload(
    dispatcher: Dispatcher, limits: Limits, value: np.ndarray, layout: Layout, block: Shape | None = None
) -> Held:
    """The devices have their own copies by the time it returns."""
    block = layout.standard_block(limits.elements(value.itemsize)) if block is None else block

    def calls(device: int, shard: Box) -> Iterator[Call]:
        for box in _batches(shard, layout, block, value.itemsize, limits):
            last = all(own.stop == span.stop for own, span in zip(box, shard))
            yield device, message(FromDriver.upload, held.name, box, part_of(value, box), block, last)

    with dispatcher.lock:
        dispatcher.free_now()
        held = Held(dispatcher, (next(dispatcher.serials), 0), layout, block)
        window = CALLS_IN_FLIGHT if value.nbytes > limits.transfer_bytes else None
        for _ in dispatcher.replies(_in_turns(itertools.starmap(calls, layout.boxes.items())), window=window):
            pass
    return held


def download(
    dispatcher: Dispatcher, limits: Limits, held: Held, dtype: np.dtype, part: Box | None = None
) -> np.ndarray:
    """All of an array, or a non-empty part without gaps."""
    wanted = whole(held.layout.shape) if part is None else part

    def calls(device: int, shard: Box) -> Iterator[Call]:
        if all(own := intersect(shard, wanted)):
            is_short = size_of(own) * dtype.itemsize <= limits.transfer_bytes
            for box in [own] if is_short else _batches(own, held.layout, held.block, dtype.itemsize, limits):
                yield device, message(FromDriver.download, held.name, box)

    out = np.empty(shape_of(wanted), dtype)
    window = CALLS_IN_FLIGHT if out.nbytes > limits.transfer_bytes else None
    with dispatcher.lock:
        requests = list(_in_turns(itertools.starmap(calls, first_owners(held.layout).items())))
        if out.nbytes >= BORROWED_FROM and not dtype.hasobject:
            requests = _borrow(dispatcher, requests, wanted, out)
        for (_, asked), reply in dispatcher.replies(requests, window=window):
            out[index_within(asked.args[1], wanted)] = reply.fetched[0]
    return out


def _borrow(dispatcher: Dispatcher, requests: list[Call], wanted: Box, out: np.ndarray) -> list[Call]:
    """Copies boxes straight from the memory of other processes on this host. Returns the requests that remain."""
    infos, remaining = dispatcher.backend.devices, []
    waiting = deque(requests)
    while waiting:
        turn: dict[int, Call] = {}  # a loan lasts until the device's next call
        while waiting and waiting[0][0] not in turn:
            device, _ = call = waiting.popleft()
            if infos[device].pid == os.getpid() or infos[device] in dispatcher.out_of_reach:
                remaining.append(call)
            else:
                turn[device] = call
        loans = [(device, message(FromDriver.lend, *asked.args)) for device, asked in turn.values()]
        for (device, asked), reply in dispatcher.replies(loans):
            place, (indices, loan) = out[index_within(asked.args[1], wanted)], reply.loan
            if copy_loan(loan, [place[index] for index in indices], plain_copy):
                dispatcher.totals["bytes_to_driver"] += place.nbytes
            else:
                dispatcher.out_of_reach.append(infos[device])
                remaining.append(turn[device])
    return remaining
