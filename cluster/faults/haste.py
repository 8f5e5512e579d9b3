"""Makes a runtime do in runs of milliseconds what it does in long ones. Devices import this, so it imports little."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sharded.runtime import scheduler
from sharded.runtime.net import liveness
from sharded.runtime.recovery import checkpoint_policy

_REAL_SECONDS = liveness.QUIET_SECONDS, liveness.PATIENCE_SECONDS
_SHORT_SECONDS = 0.25, 1.5
_LAG_SECONDS = 0.002


class Factory(scheduler._WorkerFactory):
    """Gives each device the driver's patience, and has it take over blocks early."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._seconds = liveness.QUIET_SECONDS, liveness.PATIENCE_SECONDS

    def __call__(self, *args: Any) -> Any:
        liveness.QUIET_SECONDS, liveness.PATIENCE_SECONDS = self._seconds
        worker = super().__call__(*args)
        adopt: Any = worker.adopt_limits
        vars(worker)["adopt_limits"] = lambda own: adopt(replace(own, tuning=replace(own.tuning, lag_s=_LAG_SECONDS)))
        worker.adopt_limits(worker.limits)
        return worker


def hasten(is_patient: bool) -> None:
    """For the runtime that starts next."""
    scheduler._WorkerFactory = Factory  # type: ignore[misc]
    checkpoint_policy.SHARE, checkpoint_policy.ROUND_SECONDS = 0.2, 0.03
    liveness.QUIET_SECONDS, liveness.PATIENCE_SECONDS = _REAL_SECONDS if is_patient else _SHORT_SECONDS
