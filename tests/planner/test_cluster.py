"""Plans for clusters that are not here."""

import dataclasses
import threading

import numpy as np
import pytest

import sharded as sh
from sharded.planner.explain import flows
from sharded.runtime.backends.local import LocalBackend
from sharded.runtime.settings import Settings
from tests.harness import assert_same, counted, normal, use

P = sh.P
FREE = {"latency": 0, "local_latency": 0, "block_overhead": 0, "run_overhead": 0}


def mesh_of(shape):
    use(int(np.prod(shape)))
    mesh = sh.make_mesh(shape, ("data", "model"))
    return lambda *spec: sh.NamedSharding(mesh, P(*spec))


def test_a_training_step_on_4096_devices_is_explained_without_running_anything(stopped):
    threads = threading.active_count()
    on = mesh_of((64, 64))
    width, hidden, batch = 1 << 14, 1 << 16, 1 << 19
    up = sh.zeros((width, hidden), device=on(None, "model"))
    down = sh.zeros((hidden, width), device=on("model"))
    x = sh.zeros((batch, width), device=on("data"))
    gradients = sh.grad(lambda up, down: ((sh.tanh(x @ up) @ down) ** 2).mean(), argnums=(0, 1))(up, down)
    model = sh.ClusterModel(512, 8, "25GB", 1e-4, memory_limit="64GiB")
    plan = sh.explain(gradients, cluster=model)

    reductions = [(each.axes, each.bytes) for each in plan.collectives if "reduce" in each.kind]
    for axis, nbytes in (("model", x.nbytes), ("data", up.nbytes + down.nbytes)):
        # Each of the 64 parts travels once, but for the share that stays with its owner.
        assert 63 * nbytes <= sum(size for axes, size in reductions if axes == (axis,)) < 64 * nbytes
    assert (x.nbytes + 2 * up.nbytes + 2 * down.nbytes) / 64 < plan.peak_bytes_per_device < 64 << 30
    assert plan.seconds > sum(stage.seconds for stage in plan.stages) > 10 * batch * width * hidden / 4096 / model.flops
    assert sh.stats().driver_calls == 0 and threading.active_count() <= threads + 1


def test_placed_arrays_count_as_held_only_for_a_cluster():
    on, model = mesh_of((4, 1)), sh.ClusterModel(4, 1, memory_limit="1GiB")
    made = [
        sh.ones((1 << 20, 1 << 12), device=on("data")),
        sh.device_put(sh.random.default_rng(0).normal(size=(1 << 20, 1 << 12)), on("data")),
    ]
    for x in made:
        columns = sh.reshard(x, on(None, "data"))
        plan = sh.explain(columns, cluster=model)
        assert plan.bytes_moved == x.nbytes * 3 // 4 and plan.spill_bytes_per_device == x.nbytes // 2
        assert sh.explain(columns).bytes_moved == 0 and sh.explain(columns).seconds is None
    assert sh.explain(sh.ones((1 << 20, 1 << 12)).sum(), cluster=model).spill_bytes_per_device == 0


def test_an_estimate_changes_nothing():
    on = mesh_of((4, 1))
    x = sh.full((8, 3), 2.0, device=on("data"))
    y = x + sh.device_put(normal(8, 3), on("data"))
    assert counted(lambda: sh.explain(y.sum(), cluster=sh.ClusterModel(2, 2))).driver_calls == 0
    np.testing.assert_array_equal(y, 2 + normal(8, 3))


@pytest.mark.parametrize("most_flows", [flows.MOST_FLOWS, 16])
def test_an_exchange_takes_as_long_as_its_slowest_link(most_flows, monkeypatch):
    monkeypatch.setattr(flows, "MOST_FLOWS", most_flows)
    on = mesh_of((8, 1))
    x = sh.zeros((4096, 4096), device=on("data"))
    piece = x.nbytes / 64

    def seconds(nodes, **options):
        model = sh.ClusterModel(nodes, 8 // nodes, 1e6, **{**FREE, "local_bandwidth": 1e8, **options})
        return sh.explain(sh.reshard(x, on(None, "data")), cluster=model).collectives[0].seconds

    slack = 1e-9 if most_flows > 64 else 1  # a sample of three receivers may have two on one node
    assert seconds(1) == pytest.approx(7 * piece / 1e8, rel=slack)
    assert seconds(2) == pytest.approx(4 * 4 * piece / 1e6, rel=slack)
    assert seconds(8, latency=100) == pytest.approx(7 * (100 + piece / 1e6), rel=slack / 100)


def test_the_models_nodes_shape_the_plan():
    on = mesh_of((8, 1))
    total = sh.zeros((64, 64), device=on("data")).sum()
    first_merges = [sh.explain(total, cluster=sh.ClusterModel(nodes, 8 // nodes)).stages[1] for nodes in (2, 4)]
    assert [stage.devices for stage in first_merges] == [2, 4]


def test_a_product_is_timed_by_its_flops():
    on = mesh_of((4, 1))
    product = sh.zeros((8192, 2048), device=on("data")) @ sh.zeros((2048, 1024), device=on())
    model = sh.ClusterModel(1, 4, flops=1e6, **FREE)
    assert sh.explain(product, cluster=model).seconds == pytest.approx(2 * 2048 * 2048 * 1024 / 1e6, rel=1e-3)
    assert "about 2.39 h" in str(sh.explain(product, cluster=model))
    assert sh.explain(product, cluster=dataclasses.replace(model, flops=1e9)).seconds < 10


def test_a_dry_run_records_any_number_of_steps():
    on = mesh_of((4, 1))
    before = sh.stats().driver_calls
    with sh.dry_run():
        x = sh.zeros(8, device=on("data"))
        for _ in range(250):
            x = x + 1
        with pytest.raises(RuntimeError, match="dry_run"):
            float(x[0])
    doubled = 2 * x
    assert sh.explain(doubled, cluster=sh.ClusterModel(1, 4)).stages and sh.stats().driver_calls == before
    assert float(doubled[0]) == 500


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sh.ClusterModel(0, 4), ValueError, "nodes must be a whole number"),
        (lambda: sh.ClusterModel(2, 1.5), ValueError, "devices_per_node"),
        (lambda: sh.ClusterModel(2, 2, "fast"), ValueError, "bandwidth"),
        (lambda: sh.ClusterModel(2, 2, 0), ValueError, "bandwidth must be a number above 0"),
        (lambda: sh.ClusterModel(2, 2, 1e9, -1), ValueError, "latency must be a number of seconds"),
        (lambda: sh.explain(sh.ones(8) + 1, cluster=4), TypeError, "ClusterModel"),
        (lambda: sh.explain(sh.ones(8) + 1, cluster=sh.ClusterModel(1, 2)), ValueError, "more nodes"),
    ],
)
def test_bad_models_are_explained(call, error, message):
    use(4)
    with pytest.raises(error, match=message):
        call()


def test_data_crosses_to_each_node_once_and_sums_merge_within_it_first(stopped, monkeypatch):
    limits = Settings.limits
    monkeypatch.setattr(Settings, "limits", lambda *args: dataclasses.replace(limits(*args), hosts=tuple("aaabbb")))
    crossed, request = [], LocalBackend.request

    def counting(backend, device, message):
        answer = request(backend, device, message)
        if message.method == "read" and int(threading.current_thread().name[-1]) // 3 != device // 3:
            crossed.append(answer.nbytes)
        return answer

    monkeypatch.setattr(LocalBackend, "request", counting)
    sh.init(devices=6, backend="local", split_above=0)
    value = normal(12, 60)
    x = sh.device_put(value, mesh := sh.make_mesh((6,), ("x",)))
    assert_same(sh.device_put(x, sh.NamedSharding(mesh, sh.P())), value)
    assert sum(crossed) == value.nbytes
    crossed.clear()
    assert_same(x.sum(axis=0), value.sum(axis=0))
    assert sum(crossed) == value[0].nbytes


def test_the_replicas_of_a_split_sum_share_the_merging():
    use(12)
    value = normal(12, 7, 25)
    x = sh.device_put(value, sh.NamedSharding(sh.make_mesh((6, 2), ("a", "b")), sh.P("a", "b")))
    assert [collective.kind for collective in sh.explain(x.sum(axis=0)).collectives] == ["reduce_scatter", "all_gather"]
    assert_same(x.sum(axis=0), value.sum(axis=0), shards=True)
