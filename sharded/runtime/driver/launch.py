"""One run of a blueprint: one call to each device."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from sharded.planner.planner import CACHED_BLUEPRINTS, Blueprint
from sharded.runtime.device.context import Order
from sharded.runtime.device.timeline import Span
from sharded.runtime.driver.dispatcher import Call, Dispatcher, Held
from sharded.runtime.driver.host_transfer import first_owners
from sharded.runtime.driver.progress import watching
from sharded.sharding.box import Box, part_of
from sharded.storage.draft import Destination


def launch(
    dispatcher: Dispatcher,
    blueprint: Blueprint,
    inputs: Sequence[Held],
    arguments: Sequence[np.ndarray],
    drafts: Sequence[Destination],
    values: Mapping[int, np.ndarray],
    timelines: dict[int, Sequence[Span]] | None = None,
) -> dict[int, Held]:
    """Returns the entries that the run keeps. `values` has an array to fill for each that is to come home too."""
    run = next(dispatcher.serials)
    held = {
        entry: Held(dispatcher, (run, read.slot), read.layout, read.block) for entry, read in blueprint.kept.items()
    }
    riding: dict[int, list[tuple[int, Box]]] = defaultdict(list)
    for entry in values:
        for device, box in first_owners(held[entry].layout).items():
            riding[device].append((entry, box))

    names = [each.name for each in inputs]
    calls: list[Call] = []
    try:
        for device, free in dispatcher.take_frees(blueprint.devices).items():
            fetch = [(held[entry].name[1], box) for entry, box in riding[device]]
            order = Order(run, blueprint.number, None, names, arguments, drafts, fetch, free)
            order.profiled = timelines is not None
            calls.append((device, "run", (order,)))
            _attach_schedule(order, dispatcher.blueprints[device], blueprint)
        with watching(dispatcher.backend, blueprint) as watch:
            for (device, _, _), reply in dispatcher.replies(calls, run=run, watch=watch):
                if timelines is not None:
                    timelines[device] = reply.spans
                for (entry, box), data in zip(riding[device], reply.fetched):
                    part_of(values[entry], box)[...] = data
    except BaseException:
        _clean_up(dispatcher, run, blueprint, calls)
        raise
    if blueprint.leftovers:
        dispatcher.discard([(run, slot) for slot in blueprint.leftovers], blueprint.devices)
    return held


def _attach_schedule(order: Order, sent: OrderedDict[int, None], blueprint: Blueprint) -> None:
    if blueprint.number not in sent:
        order.schedule, sent[blueprint.number] = blueprint.schedule, None
    sent.move_to_end(blueprint.number)
    if len(sent) > CACHED_BLUEPRINTS:
        order.forget = [sent.popitem(last=False)[0]]


def _clean_up(dispatcher: Dispatcher, run: int, blueprint: Blueprint, calls: Sequence[Call]) -> None:
    """It is not known which devices got their order, or how far they came."""
    made = [(run, read.slot) for stage in blueprint.schedule.stages for read, _ in stage.outputs]
    for device, _, (order,) in calls:
        dispatcher.blueprints[device].pop(blueprint.number, None)
        dispatcher.discard([*made, *order.free], [device])
