"""One run of a schedule: one call to each device."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from sharded.runtime.backend import Ticket
from sharded.runtime.driver.dispatcher import Call, Dispatcher, Held
from sharded.runtime.driver.host_transfer import first_owners
from sharded.runtime.driver.progress import watching
from sharded.runtime.net.serialization import Encoded, as_bytes, decode, encode
from sharded.runtime.protocol import FromDriver, Order, Span, message
from sharded.sharding.box import Box, part_of
from sharded.stages.lengths import kept_by
from sharded.stages.schedule import Schedule
from sharded.storage.draft import Destination


class _Parcel:
    """Unpickles as its value, which it encodes only once, for all devices."""

    def __init__(self, value: object) -> None:
        self._value = value

    @functools.cached_property
    def _encoded(self) -> Encoded:
        pickled, arrays = encode(self._value)
        return Encoded(pickled, list(map(as_bytes, arrays)))

    def __reduce__(self) -> tuple:
        return decode, (self._encoded,)


class _FirstOrder(Order):
    """One that brings its schedule. To pickle that takes time for each device that it lists."""

    parcel: _Parcel

    def __reduce__(self) -> tuple:
        return Order, tuple(self.parcel if x.name == "schedule" else getattr(self, x.name) for x in fields(self))


class Run:
    """A run that the devices have been given."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        schedule: Schedule,
        arguments: Sequence[np.ndarray],
        values: Mapping[int, np.ndarray],
    ) -> None:
        self._dispatcher, self._schedule, self._values = dispatcher, schedule, values
        self._number = run = next(dispatcher.serials)
        self.held = {
            entry: Held(dispatcher, (run, read.slot), read.layout, read.block)
            for entry, read in kept_by(schedule, arguments).items()
        }
        """The entries that it keeps."""
        self.receipts: list[Any] = []
        self.timelines: dict[int, Sequence[Span]] = {}
        self.pending: dict[Ticket, Call] = {}
        self._orders: dict[int, Order] = {}
        self._riding: dict[int, list[tuple[int, Box]]] = defaultdict(list)
        for entry in values:
            for device, box in first_owners(self.held[entry].layout).items():
                self._riding[device].append((entry, box))

    def send(
        self, inputs: Sequence[Held], arguments: Sequence[np.ndarray], drafts: Sequence[Destination], profiled: bool
    ) -> None:
        dispatcher, schedule, orders = self._dispatcher, self._schedule, self._orders
        names, parcel, alive = [each.name for each in inputs], _Parcel(schedule), set[int]()
        try:
            for device, free in dispatcher.take_frees(schedule.devices).items():
                fetch = [(self.held[entry].name[1], box) for entry, box in self._riding[device]]
                orders[device] = order = Order(
                    self._number, schedule.number, None, names, arguments, drafts, fetch, free
                )
                order.profiled = profiled
                if schedule.number not in (known := dispatcher.schedules[device]):
                    known.add(schedule.number)
                    known &= (alive := alive or {*dispatcher.cached_schedules, *dispatcher.replayed_schedules})
                    orders[device] = order = _FirstOrder(**vars(order))
                    order.schedule, order.remember, order.parcel = schedule, tuple(known), parcel
            for device, order in orders.items():
                dispatcher.submit((device, message(FromDriver.run, order)), self.pending)
        except BaseException:
            self.abandon()
            raise

    def wait(self) -> Run:
        """Until every device has replied. The values that were to come home have then been filled."""
        dispatcher, schedule, run = self._dispatcher, self._schedule, self._number
        try:
            with watching(dispatcher.backend, schedule, run) as bar:
                watch = bar.update if bar else None
                for (device, _), reply in dispatcher.replies((), self.pending, run=run, watch=watch):
                    if bar:
                        bar.note_reply(device, reply)
                    self.receipts += reply.receipts
                    self.timelines[device] = reply.spans
                    for (entry, box), data in zip(self._riding[device], reply.fetched):
                        part_of(self._values[entry], box)[...] = data
        except BaseException:
            self._clean_up()
            raise
        if schedule.leftovers:
            dispatcher.discard([(run, slot) for slot in schedule.leftovers], schedule.devices)
        return self

    def abandon(self) -> None:
        """Ends it as Ctrl-C does."""
        try:
            self._dispatcher.interrupt(self._number, self.pending)
        finally:
            self._clean_up()

    def _clean_up(self) -> None:
        """It is not known which devices got their order, or how far they came."""
        made = [(self._number, read.slot) for stage in self._schedule.stages for read, _ in stage.outputs]
        for device, order in self._orders.items():
            self._dispatcher.schedules[device].discard(self._schedule.number)
            self._dispatcher.discard([*made, *order.free], [device])
        self.held = {}


def launch(
    dispatcher: Dispatcher,
    schedule: Schedule,
    inputs: Sequence[Held],
    arguments: Sequence[np.ndarray],
    drafts: Sequence[Destination],
    values: Mapping[int, np.ndarray],
    profiled: bool = False,
) -> Run:
    """Starts a run. `values` has an array to fill for each kept entry that is to come home too."""
    run = Run(dispatcher, schedule, arguments, values)
    run.send(inputs, arguments, drafts, profiled)
    return run
