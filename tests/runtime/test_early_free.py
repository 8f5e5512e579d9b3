"""What a reader gets for an array that is gone."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sharded as sh
from sharded.array import node_of
from sharded.runtime import session
from sharded.runtime.protocol import FromDriver, message
from sharded.stages.schedule import Release


@pytest.fixture
def in_time(stopped):
    """Runs a function on another thread, so that a hang fails the test."""
    with ThreadPoolExecutor(1) as pool, sh.init(2, backend="local", split_above=0):
        yield lambda function: pool.submit(function).result(60)


def test_a_temporary_that_was_freed_too_early_raises(in_time):
    x = sh.arange(100).block_until_ready()
    reader, owner = session.current().dispatcher.backend._workers
    freed, run, read, free = threading.Event(), owner.run, reader.run, owner.store.free

    def run_hastily(order):
        stages, releases = order.schedule.stages, order.schedule.releases
        hasty = Release(tuple(target.slot for target, _ in stages[0].outputs))
        order.schedule = dataclasses.replace(order.schedule, releases=(hasty, *releases[1:]))
        return run(order)

    owner.store.free = lambda shard: (free(shard), freed.set())
    owner.run, reader.run = run_hastily, lambda order: freed.wait(60) and read(order)
    with pytest.raises(RuntimeError, match="device 1 freed array"):
        in_time(lambda: int(x.sum()))
    del owner.run, reader.run
    assert in_time(lambda: int(x.sum())) == 4950


def test_an_input_that_was_freed_too_early_raises(in_time):
    x, backend = sh.asarray(np.arange(100)), session.current().dispatcher.backend
    backend.result(backend.submit(1, message(FromDriver.free, [node_of(x).held.name])))
    with pytest.raises(RuntimeError, match="device 1 freed array"):
        in_time(lambda: np.asarray(sh.device_put(x, sh.devices()[0])))
