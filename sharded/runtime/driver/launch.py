"""One run of a schedule: one call to each device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sharded.runtime.driver.dispatcher import Dispatcher, Held
from sharded.runtime.driver.host_transfer import first_owners
from sharded.runtime.driver.progress import watching
from sharded.runtime.protocol import FromDriver, Order, Span, message
from sharded.sharding.box import Box, part_of
from sharded.stages.ir import Schedule
from sharded.storage.draft import Destination


def launch(
    dispatcher: Dispatcher,
    schedule: Schedule,
    inputs: Sequence[Held],
    arguments: Sequence[np.ndarray],
    drafts: Sequence[Destination],
    values: Mapping[int, np.ndarray],
    timelines: dict[int, Sequence[Span]] | None = None,
    receipts: list[Any] | None = None,
) -> dict[int, Held]:
    """Returns the entries that the run keeps. `values` has an array to fill for each that is to come home too."""
    run = next(dispatcher.serials)
    held = {entry: Held(dispatcher, (run, read.slot), read.layout, read.block) for entry, read in schedule.kept.items()}
    riding: dict[int, list[tuple[int, Box]]] = defaultdict(list)
    for entry in values:
        for device, box in first_owners(held[entry].layout).items():
            riding[device].append((entry, box))

    names = [each.name for each in inputs]
    orders: dict[int, Order] = {}
    try:
        for device, free in dispatcher.take_frees(schedule.devices).items():
            fetch = [(held[entry].name[1], box) for entry, box in riding[device]]
            orders[device] = order = Order(run, schedule.number, None, names, arguments, drafts, fetch, free)
            order.profiled = timelines is not None
            if schedule.number not in (known := dispatcher.schedules[device]):
                known.add(schedule.number)
                known &= dispatcher.cached_schedules
                order.schedule, order.remember = schedule, tuple(known)
        calls = [(device, message(FromDriver.run, order)) for device, order in orders.items()]
        with watching(dispatcher.backend, schedule, run) as bar:
            for (device, _), reply in dispatcher.replies(calls, run=run, watch=bar.update if bar else None):
                if bar:
                    bar.note_reply(device, reply)
                if receipts is not None:
                    receipts += reply.receipts
                if timelines is not None:
                    timelines[device] = reply.spans
                for (entry, box), data in zip(riding[device], reply.fetched):
                    part_of(values[entry], box)[...] = data
    except BaseException:
        _clean_up(dispatcher, run, schedule, orders)
        raise
    if schedule.leftovers:
        dispatcher.discard([(run, slot) for slot in schedule.leftovers], schedule.devices)
    return held


def _clean_up(dispatcher: Dispatcher, run: int, schedule: Schedule, orders: Mapping[int, Order]) -> None:
    """It is not known which devices got their order, or how far they came."""
    made = [(run, read.slot) for stage in schedule.stages for read, _ in stage.outputs]
    for device, order in orders.items():
        dispatcher.schedules[device].discard(schedule.number)
        dispatcher.discard([*made, *order.free], [device])
