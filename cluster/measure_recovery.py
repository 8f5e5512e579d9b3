"""Times workloads on Ray with and without lineage and checkpoints, in turns, and prints what being recoverable adds."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import numpy as np

import sharded as sh
from sharded.runtime import session
from sharded.runtime.driver.dispatcher import Dispatcher
from sharded.runtime.recovery.dispatcher import RecoveringDispatcher

TURNS = 9
WORKLOADS: dict[str, tuple[tuple[int, ...], Callable[[sh.Array], sh.Array], int]] = {
    "small steps": ((1 << 18,), lambda a: a - 0.5 * a.mean(), 300),
    "stencil": ((4096, 4096), lambda u: (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) * 0.25, 10),
    "z-score": ((4096, 8192), lambda a: (a - a.mean(axis=0)) / a.std(axis=0), 2),
}


def seconds(kind: type[Dispatcher], value: np.ndarray, step: Callable[[sh.Array], sh.Array], steps: int) -> list[float]:
    """The time of the upload, and of the steps. The same devices serve both kinds, so only the recording differs."""
    session.current().dispatcher.__class__ = kind
    began = time.perf_counter()
    x = sh.asarray(value)
    uploaded = time.perf_counter()
    for _ in range(steps):
        x = step(x).block_until_ready()
    return [uploaded - began, time.perf_counter() - uploaded]


if __name__ == "__main__":
    with sh.init():
        for name, (shape, step, steps) in WORKLOADS.items():
            value = np.random.default_rng(0).random(shape)
            turns = [
                [seconds(kind, value, step, steps) for kind in (Dispatcher, RecoveringDispatcher)] for _ in range(TURNS)
            ]
            for part, label in enumerate([f"upload of {value.nbytes >> 20} MiB", name]):
                plain = statistics.median(turn[0][part] for turn in turns)
                ratio = statistics.median(turn[1][part] / turn[0][part] for turn in turns)
                print(f"{label:20} {1e3 * plain:7.1f} ms {ratio - 1:+7.1%}", flush=True)
