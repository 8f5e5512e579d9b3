"""A progress bar for long runs, on a terminal or in a notebook. Elsewhere nothing is shown or asked."""

from __future__ import annotations

import contextlib
import os
import sys
import time
import warnings
from collections import Counter
from functools import cached_property
from typing import Any

from sharded.planner.explain.explain import operations_of
from sharded.runtime.backend import Backend, Ticket
from sharded.runtime.protocol import FromDriver, Progress, Reply, message
from sharded.sizes import format_bytes
from sharded.stages.control import ControlStage, SerialStage
from sharded.stages.kinds import MergeStage, ShuffleStage
from sharded.stages.loop import count_blocks
from sharded.stages.schedule import Schedule
from sharded.stages.stage import Stage

SHOW_AFTER_S = 0.5
_FORMAT = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


def _is_watched() -> bool:
    if setting := os.environ.get("SHARDED_PROGRESS"):
        return setting != "0"
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _blocks_of(stage: Stage) -> int:
    """About as many as its busiest device will count."""
    if isinstance(stage, ControlStage):
        return max(1, (stage.length or 0) if isinstance(stage, SerialStage) else round(stage.work.blocks))
    total = sum(map(count_blocks, stage.loops))
    if isinstance(stage, MergeStage) or (isinstance(stage, ShuffleStage) and len(stage.loops) == 1):
        total += count_blocks(stage.outputs[0][0])
    return total


class Bar:
    """What the devices have said of one run, and the line that shows it."""

    def __init__(self, backend: Backend, schedule: Schedule, run: int) -> None:
        self._backend, self._schedule, self._run = backend, schedule, run
        self._start = time.monotonic()
        self._asked: dict[int, Ticket[Progress]] = {}
        self._latest: dict[int, Progress] = {}
        self._finished: dict[int, Counter[str]] = {}
        self._line: Any = None

    def note_reply(self, device: int, reply: Reply) -> None:
        self._finished[device] = Counter(reply.counts)

    def update(self) -> None:
        """To be called now and then while waiting. It waits for no device, since one may hold its GIL for long."""
        if time.monotonic() - self._start < SHOW_AFTER_S - 0.2:
            return
        backend, has_asked = self._backend, bool(self._asked)
        for device in self._schedule.devices:
            if (ticket := self._asked.get(device)) is not None:
                if not backend.wait([ticket], 0):
                    continue
                self._note(device, backend.result(ticket))
            self._asked[device] = backend.interject(device, message(FromDriver.progress))
        if has_asked:
            self._draw()

    def _note(self, device: int, progress: Progress) -> None:
        """A device's counts start again when it replies, which the driver may not yet have seen."""
        if progress.run == self._run:
            before = self._latest.get(device, progress)
            self._latest[device] = progress._replace(
                bytes_read=max(before.bytes_read, progress.bytes_read),
                bytes_spilled=max(before.bytes_spilled, progress.bytes_spilled),
            )

    def _progress_of(self, device: int) -> Progress:
        latest = self._latest.get(device) or Progress(self._run, 0, 0, 0, 0, 0)
        if (counts := self._finished.get(device)) is None:
            return latest
        end = len(self._schedule.stages)
        return Progress(self._run, end, 0, counts["bytes_read"], counts["bytes_spilled"], latest.memory)

    @cached_property
    def _blocks(self) -> list[int]:
        return list(map(_blocks_of, self._schedule.stages))

    def _draw(self) -> None:
        stages = self._schedule.stages
        devices = {device: self._progress_of(device) for device in self._schedule.devices}
        done = 0
        for number, (stage, blocks) in enumerate(zip(stages, self._blocks)):
            for own in map(devices.__getitem__, stage.devices):
                done += blocks if own.stage > number else min(own.blocks, blocks) if own.stage == number else 0
        number = min(len(stages) - 1, *(own.stage for own in devices.values()))
        self._line = line = self._new_line() if self._line is None else self._line
        line.n = done
        line.set_postfix_str(
            f"stage {number + 1}/{len(stages)}, read {format_bytes(sum(own.bytes_read for own in devices.values()))}, "
            f"memory {format_bytes(max(own.memory for own in devices.values()))}, "
            f"spill {format_bytes(sum(own.bytes_spilled for own in devices.values()))}: "
            + ", ".join(operations_of(stages[number]))
        )

    def _new_line(self) -> Any:
        with warnings.catch_warnings(action="ignore"):  # that a notebook without ipywidgets gets the bar as text
            from tqdm.auto import tqdm

        total = sum(blocks * len(stage.devices) for stage, blocks in zip(self._schedule.stages, self._blocks))
        # A terminal cuts off the end of a long line, and would first squeeze a bar of no set width to nothing.
        is_widget = any(base.__module__ == "tqdm.notebook" for base in tqdm.__mro__)
        layout = _FORMAT if is_widget else _FORMAT.replace("{bar}", "{bar:10}")
        line = tqdm(total=total, leave=False, bar_format=layout, dynamic_ncols=True)
        line.start_t -= time.monotonic() - self._start
        return line

    def close(self) -> None:
        if self._line is not None:
            self._line.n = self._line.total  # or a notebook would keep it, in red
            self._line.close()


def watching(backend: Backend, schedule: Schedule, run: int) -> contextlib.AbstractContextManager[Bar | None]:
    is_shown = schedule.stages and _is_watched()
    return contextlib.closing(Bar(backend, schedule, run)) if is_shown else contextlib.nullcontext()
