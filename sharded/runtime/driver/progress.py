"""A progress bar for long runs, on a terminal or in a notebook. Elsewhere nothing is shown or asked."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from sharded.runtime.backend import Backend
from sharded.runtime.protocol import FromDriver, message
from sharded.stages.ir import MergeStage, Schedule, ShuffleStage, count_blocks

SHOW_AFTER_S = 0.5
_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def _is_watched() -> bool:
    if setting := os.environ.get("SHARDED_PROGRESS"):
        return setting != "0"
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _blocks_of(schedule: Schedule, device: int) -> int:
    """About as many as the device will count."""
    total = 0
    for stage in schedule.stages:
        if device in stage.devices:
            total += sum(map(count_blocks, stage.loops))
            if isinstance(stage, MergeStage) or (isinstance(stage, ShuffleStage) and len(stage.loops) == 1):
                total += count_blocks(stage.outputs[0][0])
    return total


@contextlib.contextmanager
def watching(backend: Backend, schedule: Schedule) -> Iterator[Callable[[], None] | None]:
    """Gives a function to call now and then while waiting. The first device stands for all."""
    if not _is_watched():
        yield None
        return
    start = time.monotonic()
    bar: Any = None
    asked = None

    def update() -> None:
        nonlocal bar, asked
        device = schedule.devices[0]
        if asked is not None and backend.wait([asked], 0):
            if bar is None:
                from tqdm.auto import tqdm

                bar = tqdm(total=_blocks_of(schedule, device), desc="sharded", leave=False, bar_format=_FORMAT)
            bar.update(min(backend.result(asked), bar.total) - bar.n)
            asked = None
        if asked is None and time.monotonic() - start > SHOW_AFTER_S - 0.2:
            asked = backend.interject(device, message(FromDriver.progress))

    try:
        yield update
    finally:
        if bar is not None:
            bar.close()
