"""The policy, on made-up times."""

from types import SimpleNamespace

import numpy as np
import pytest

from sharded.runtime.driver.dispatcher import Held
from sharded.runtime.recovery import checkpoint_policy
from sharded.runtime.recovery.lineage import Ledger, Lineage, RunRecord
from sharded.sharding.layout import Layout

DISPATCHER = SimpleNamespace(losses=[], discard=lambda names, devices: None)


def step(ledger, nbytes, seconds, before):
    held = Held(DISPATCHER, (0, 0), Layout([(0, nbytes)], [(0,)]), (nbytes,))
    inputs = [before.lineage] if before else []
    earlier, depth = (before.lineage.seconds, before.lineage.depth) if before else (0, 0)
    held.lineage = Lineage(
        held, np.dtype("u1"), RunRecord(ledger, 1, 0, None, inputs, [], 0), earlier + seconds, depth + 1
    )
    return held


@pytest.mark.parametrize(("nbytes", "seconds", "slowness"), [(800, 1e-3, 1), (10**8, 0.05, 1), (10**8, 0.05, 3)])
def test_a_loop_is_cut_often_for_a_small_share_of_its_time(nbytes, seconds, slowness):
    ledger = Ledger(None, 1)
    policy, state, scalar, spent, deepest = checkpoint_policy.CheckpointPolicy(ledger, True), None, None, 0, 0
    for _ in range(8000):
        if policy.is_due():
            chosen = policy.choose()
            cost = slowness * sum(map(checkpoint_policy.estimate, chosen))
            for held in chosen:
                held.lineage.cut(None)
            policy.charge(cost)
            spent += cost
        state = step(ledger, nbytes, seconds, state)
        scalar = step(ledger, 8, 0, state)  # cheap and always worthwhile, yet it must not starve the state
        policy.add_work(seconds, [state.lineage.held, scalar.lineage.held])
        deepest = max(deepest, state.lineage.depth)
    assert spent < 0.025 * 8000 * seconds and deepest < 2500


def test_a_very_long_chain_is_freed_without_recursion():
    ledger, state = Ledger(None, 1), None
    held = step(ledger, 8, 0, None)
    for _ in range(100_000):
        state = Lineage(held, None, RunRecord(ledger, 1, 0, None, [state], [], 0), 0, 0)
    del held
    assert ledger.record_bytes == 100_000
    del state
    assert ledger.record_bytes == 0
