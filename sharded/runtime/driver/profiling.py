"""Collects the devices' timelines as events of the Chrome trace format, which Perfetto opens."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from sharded.planner.explain.explain import line_of, operations_of
from sharded.planner.snapshot import Snapshot
from sharded.runtime.protocol import Span
from sharded.stages.schedule import Schedule

RECORDINGS: list[Recording] = []
"""Those in progress."""

_DRIVER = -1
_MOST_NAMED = 6


class Recording:
    """The events of one `sh.profile` block."""

    def __init__(self) -> None:
        self._start = time.time_ns()
        self._events: list[dict[str, Any]] = []
        self._tracks: dict[int, str] = {_DRIVER: "driver"}
        self._runs = 0

    def add_run(
        self, start: int, schedule: Schedule, snapshot: Snapshot, timelines: Mapping[int, Sequence[Span]]
    ) -> None:
        """A run that began, with its planning, at `start` and has just ended."""
        if start < self._start:  # it was not waited for
            return
        self._runs += 1
        stages = schedule.stages
        self._add(_DRIVER, "run", Span(start, time.time_ns(), f"run {self._runs}", {"stages": len(stages)}))
        labels = [(operations_of(stage), line_of(stage.origin, snapshot)) for stage in stages]
        for device, spans in timelines.items():
            self._tracks[device] = f"device {device}"
            for span in spans:
                if isinstance(span.what, str):
                    self._add(device, "peer", span)
                    continue
                operations, line = labels[span.what]
                name = ", ".join(operations[:_MOST_NAMED]) + ", ..." * (len(operations) > _MOST_NAMED)
                details = {"run": self._runs, "stage": span.what + 1, "line": line, **span.details}
                self._add(device, "stage", span._replace(what=f"{name} at {line}", details=details))

    def _add(self, device: int, category: str, span: Span) -> None:
        times = {"ts": (span.start - self._start) / 1e3, "dur": (span.end - span.start) / 1e3}
        self._events.append(
            {"ph": "X", "cat": category, "name": span.what, **_track(device), **times, "args": span.details}
        )

    def trace(self) -> dict[str, Any]:
        names = [{"ph": "M", "name": "process_name", **_track(_DRIVER), "args": {"name": "sharded"}}]
        for device, name in sorted(self._tracks.items()):
            names.append({"ph": "M", "name": "thread_name", **_track(device), "args": {"name": name}})
            names.append({"ph": "M", "name": "thread_sort_index", **_track(device), "args": {"sort_index": device}})
        events = sorted(self._events, key=lambda event: (event["ts"], -event["dur"]))
        return {"displayTimeUnit": "ms", "traceEvents": names + events}


def _track(device: int) -> dict[str, int]:
    """Viewers take thread 0 for the idle thread."""
    return {"pid": 1, "tid": device - _DRIVER + 1}
