"""A layer that repeats is planned once, and gets the plan that it would have had by itself."""

import gc
from collections import Counter

import numpy as np
import pytest

import sharded as sh
from sharded.garbage import collector_paused
from sharded.planner import planner
from sharded.planner.blocking.block_shape import Blocking
from sharded.planner.explain import explain
from sharded.planner.explain.flows import Flows
from sharded.planner.lowering.lowering import Lowering
from sharded.planner.lowering.repeats import RepeatingLowering
from sharded.planner.traffic import transfers
from sharded.sharding.layout import Layout
from sharded.stages.limits import Limits
from tests.harness import counted

pytestmark = pytest.mark.usefixtures("stopped")
P = sh.P
CLUSTER = sh.ClusterModel(2, 4, "10GB", 1e-5, memory_limit="64MiB")
WEIGHTS = {"dp": (P(), P()), "2d": (P("data", "model"), P("model", "data"))}


def loss(weights, x, xp=sh):
    for number, (up, down) in enumerate(weights):
        h = x / xp.sqrt((x * x).mean(-1, keepdims=True) + 1) * np.linspace(1, 2 + number, x.shape[1])
        h = h @ up
        half = h.shape[1] // 2
        x = x + xp.tanh(xp.concatenate([h[:, half:], -h[:, :half]], axis=1)) @ down
    return (x * x).mean()


def model(layers, layout, make, width):
    mesh = sh.make_mesh((4, 2), ("data", "model"))
    shapes = (width, 2 * width), (2 * width, width)
    weights = [
        [make(shape, sh.NamedSharding(mesh, spec)) for shape, spec in zip(shapes, WEIGHTS[layout])]
        for _ in range(layers)
    ]
    return weights, make((8 * width, width), sh.NamedSharding(mesh, P("data")))


def explained(layers, layout):
    with sh.dry_run():
        weights, x = model(layers, layout, lambda shape, sharding: sh.zeros(shape, device=sharding), 1024)
        return sh.explain(sh.value_and_grad(loss)(weights, x), cluster=CLUSTER)


@pytest.mark.parametrize("layout", WEIGHTS)
def test_a_deep_model_takes_no_more_decisions_than_a_shallow_one(layout, monkeypatch):
    sh.init(devices=8, backend="local")
    calls = Counter()
    for owner, name in (Blocking, "__init__"), (transfers, "transfers_of"), (explain, "flows_of"), (explain, "work_of"):

        def counting(*args, function=getattr(owner, name), name=name, **options):  # noqa: B008
            calls[name] += 1
            return function(*args, **options)

        monkeypatch.setattr(owner, name, counting)
    counts = {}
    for layers in 2, 8, 24:
        calls.clear()
        counts[layers] = Counter(stages=len(explained(layers, layout).stages)) + calls
    assert counts[24].pop("stages") > 10 * counts[2]["stages"] and len(counts[24]) == 4
    for name, count in counts[24].items():  # two layers are a first and a last, with none between
        assert counts[8][name] <= 2 * counts[2][name] and count <= 1.2 * counts[8][name], counts


@pytest.mark.parametrize("layout", WEIGHTS)
def test_repeats_get_the_stages_and_the_report_that_they_would_by_themselves(layout, monkeypatch):
    sh.init(devices=8, backend="local")
    schedules, plans, plan = [], [], planner._plan
    monkeypatch.setattr(planner, "_plan", lambda *args: schedules.append(plan(*args)) or schedules[-1])
    for lower in RepeatingLowering.lower, Lowering.lower:
        monkeypatch.setattr(RepeatingLowering, "lower", lower)
        plans.append(explained(4, layout))
    copied, plain = schedules
    assert any(stage.model for stage in copied.stages) and not any(stage.model for stage in plain.stages)
    assert (copied.stages, copied.releases, copied.kept) == (plain.stages, plain.releases, plain.kept)
    assert plans[0] == plans[1]


def test_repeats_compute_with_their_own_arrays_and_move_what_is_planned():
    sh.init(devices=8, backend="local", split_above=0)
    rng = np.random.default_rng(0)
    weights, x = sh.compute(
        *model(5, "2d", lambda shape, sharding: sh.device_put(rng.normal(size=shape) / 4, sharding), 8)
    )
    value = loss(weights, x)
    assert sh.explain(value).bytes_moved == counted(value.block_until_ready).bytes_moved
    assert float(value) == pytest.approx(loss(*sh.device_get((weights, x)), xp=np))


def test_repeats_leave_their_own_partial_results():
    sh.init(devices=4, backend="local", split_above=0)
    arrays = [np.arange(64) * number for number in range(1, 4)]
    held = sh.compute(*map(sh.asarray, arrays))
    results = sh.device_get([(x.sum(), x.cumsum(), (2 * x).cumsum()) for x in held])
    np.testing.assert_equal(results, [(x.sum(), x.cumsum(), (2 * x).cumsum()) for x in arrays])


def test_flows_come_from_the_owners_that_devices_would_ask():
    limits = Limits(1 << 20, 1 << 10, tuple("aaabbcdd"))
    layout = Layout([(0, 1, 2, 3)], [(0, 2, 3), (6,), (1, 4, 7)])
    pairs = [(own, cell) for cell, owners in enumerate(layout.owners) for own in range(8) if own not in owners]
    senders = Flows(layout, *np.transpose(pairs), np.ones(len(pairs)), 1).senders(limits)
    assert senders.tolist() == [limits.sender(layout.owners[cell], own) for own, cell in pairs]


def test_the_collector_is_left_as_it_was_once_all_pauses_end():
    first, second = collector_paused(), collector_paused()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert not gc.isenabled()
    second.__exit__(None, None, None)
    assert gc.isenabled()
    gc.disable()
    try:
        with collector_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
