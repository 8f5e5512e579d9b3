"""Refuses a run that would fill a spill disk, before it starts."""

from __future__ import annotations

import errno
from collections import defaultdict

from sharded.runtime.driver.dispatcher import Dispatcher
from sharded.runtime.protocol import FromDriver, message
from sharded.sizes import format_bytes
from sharded.stages.schedule import Schedule


def require_spill_space(dispatcher: Dispatcher, schedule: Schedule) -> None:
    """The devices of a host share its disk. They are asked only about a run that cannot stay in memory."""
    if not schedule.least_spill:
        return
    backend, devices_on = dispatcher.backend, defaultdict(list)
    for device in schedule.least_spill:
        devices_on[backend.devices[device].host].append(device)
    dispatcher.free_now()  # the files of dead arrays
    answers = [backend.submit(devices[0], message(FromDriver.spill_space)) for devices in devices_on.values()]
    for (host, devices), (folder, free) in zip(devices_on.items(), list(map(backend.result, answers))):
        if free is not None and (needed := sum(schedule.least_spill[device] for device in devices)) > free:
            raise OSError(
                errno.ENOSPC,
                f"this work needs at least {format_bytes(needed)} of spill space on node {host}, but {folder} has "
                f"{format_bytes(free)} free: choose a spill_dir on a larger disk, raise memory_limit, add nodes, "
                "or stream a large result to a file with sh.save rather than keep it",
            )
