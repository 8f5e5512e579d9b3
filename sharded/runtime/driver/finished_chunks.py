"""Tells each attempt at a save what is written already, by an earlier program or before a device was lost."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sharded.runtime.driver.dispatcher import Call, Dispatcher, Held
from sharded.runtime.protocol import FromDriver, message
from sharded.sharding.box import Box, size_of
from sharded.stages.schedule import Schedule
from sharded.storage.draft import Destination
from sharded.storage.resuming.journal import Journaled, Record, with_finished

CHECKED_ELEMENTS = 1 << 25
CHECKED_RECORDS = 1024
"""At most these are checked in one call, which Ctrl-C must wait for."""

_log = logging.getLogger("sharded")


def with_progress(dispatcher: Dispatcher, drafts: Sequence[Destination]) -> list[Destination]:
    """The driver reads the journals, and the devices check what those name."""

    def calls(arrays: Sequence[tuple[Journaled, list[Record]]]) -> Iterator[Call]:
        devices = itertools.cycle(dispatcher.devices)
        for array, records in arrays:
            if records:
                count = max(1, min(CHECKED_RECORDS, CHECKED_ELEMENTS // size_of(records[0].box)))
                for first in range(0, len(records), count):
                    yield next(devices), message(FromDriver.check_written, array, records[first : first + count])

    def check(arrays: Sequence[tuple[Journaled, list[Record]]]) -> Iterator[tuple[int, Sequence[Box]]]:
        for (_, asked), reply in dispatcher.replies(calls(arrays), window=2 * len(dispatcher.devices), counted=False):
            yield asked.args[0].number, reply.intact

    renewed = iter(with_finished([each for each in drafts if isinstance(each, Journaled)], check))
    return [next(renewed) if isinstance(each, Journaled) else each for each in drafts]


class Attempts:
    """The drafts for each attempt at a run.

    A user's function may give other values when it is called again. A chunk that it makes by itself is as good from one
    call as from another. But a mean or a sort of its results would not be that of the finished chunks, so then the save
    starts again, unless the user has vouched for the function by `resume=True`.
    """

    def __init__(
        self, dispatcher: Dispatcher, drafts: Sequence[Destination], schedule: Schedule, inputs: Sequence[Held]
    ) -> None:
        self._dispatcher, self._drafts, self._schedule, self._inputs = dispatcher, drafts, schedule, inputs
        self._count, self._may_mix = 0, True

    def next_drafts(self) -> Sequence[Destination]:
        self._count += 1
        if self._count == 2 and not any(each.journal.is_resumable for each in self._journaled):
            calling = [stage for stage in self._schedule.stages if stage.calls_users_code]
            stores = any(stage.outputs for stage in calling)
            self._may_mix = not stores and not self._dispatcher.replays_users_code(self._inputs)
            self._drafts = [
                replace(each, rewrites=bool(calling)) if isinstance(each, Journaled) else each for each in self._drafts
            ]
            if not self._may_mix:
                _log.info("the save starts again, since it stores or reduces what a function of yours returns")
        if self._count > 1 and self._may_mix:
            self._drafts = with_progress(self._dispatcher, self._drafts)
        return self._drafts

    def progress(self) -> int:
        """The elements that were finished when the latest attempt began."""
        return sum(each.finished.size for each in self._journaled if each.finished)

    @property
    def _journaled(self) -> list[Journaled]:
        return [each for each in self._drafts if isinstance(each, Journaled)]
