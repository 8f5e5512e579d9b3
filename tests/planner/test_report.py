"""What a plan tells a person: memory, FLOPs, totals, lines, and accelerators."""

import dataclasses
import pickle
import threading
import tracemalloc

import numpy as np
import pytest

import sharded as sh
from sharded.stages.stage import Duration, Stage
from sharded.stages.tuning import TUNING
from tests.harness import assert_same, normal, use

P, MIB, GIB = sh.P, 1 << 20, 1 << 30
CHIPS = sh.ClusterModel.accelerators


def mesh_of(shape):
    use(int(np.prod(shape)))
    mesh = sh.make_mesh(shape, ("data", "model"))
    return lambda *spec: sh.NamedSharding(mesh, P(*spec))


def line(function, offset):
    return f"test_report.py:{function.__code__.co_firstlineno + offset}"


def layer(x, up, down):
    hidden = sh.tanh(x @ up)
    return x + hidden @ down


def gradients(on, layers=1, apply=layer):
    def loss(weights, x):
        for up, down in weights:
            x = apply(x, up, down)
        return (x * x).sum()

    with sh.dry_run():
        weights = [
            (sh.zeros((256, 1024), "f4", device=on(None, "model")), sh.zeros((1024, 256), "f4", device=on("model")))
            for _ in range(layers)
        ]
        return sh.grad(loss, (0, 1))(weights, sh.zeros((512, 256), "f4", device=on("data")))


def test_the_summary_has_the_needed_memory_beside_the_limit():
    on = mesh_of((4, 1))
    with sh.dry_run():
        y = sh.zeros((4, 1 << 28), "float32", device=on("data")) * 2
    plan = sh.explain(y, cluster=sh.ClusterModel(1, 4, memory_limit="1GiB"))
    assert 2 * GIB < plan.needed_bytes_per_device < 2.1 * GIB and plan.peak_bytes_per_device == plan.memory_limit == GIB
    assert not plan.fits and "of 1 GiB per device (1.0" in str(plan).splitlines()[0]
    assert sh.explain(y, cluster=sh.ClusterModel(1, 4, memory_limit="3GiB")).fits

    for limit, fits in (("1KiB", False), ("2GiB", True)):
        plan = sh.explain(y, cluster=CHIPS(1, 4, memory_limit=limit))
        assert (plan.fits, plan.spill_bytes_per_device, plan.stages[0].blocks_per_device) == (fits, 0, 1)
        assert plan.memory() == {"inputs": GIB, "results": GIB} and ("too much" in str(plan)) != fits


@pytest.mark.parametrize("cluster", [None, sh.ClusterModel(2, 2), CHIPS(2, 2)])
def test_the_totals_add_up(cluster):
    plan = sh.explain(gradients(mesh_of((2, 2)), 2), cluster=cluster)
    assert plan.flops == 6 * (2 * 2 * 256 * 1024) * 512
    for by in ("kind", "axes", "line"):
        counts, sizes, seconds = zip(*plan.traffic(by).values())
        assert (sum(counts), sum(sizes)) == (len(plan.collectives), plan.bytes_moved)
        assert cluster is None or sum(seconds) == pytest.approx(plan.collective_seconds)
    assert sum(plan.memory().values()) == sum(plan.memory("line").values()) == plan.needed_bytes_per_device
    if cluster:
        assert plan.compute_seconds + plan.collective_seconds + 4 * cluster.run_overhead == pytest.approx(plan.seconds)
    else:
        assert plan.compute_seconds is plan.collective_seconds is None
    assert pickle.loads(pickle.dumps(plan)).full_text() == plan.full_text()
    for total in plan.traffic, plan.memory:
        with pytest.raises(ValueError, match="not by 'size'"):
            total("size")


def test_flops_count_uneven_shards_replicas_and_the_steps_of_a_loop():
    on = mesh_of((2, 2))
    x, w = sh.zeros((1001, 1024), device=on("data")), sh.ones((1024, 1024), device=on())
    assert sh.explain(x @ w).flops == pytest.approx(2 * 2 * 1001 * 1024**2)
    plan = sh.explain(sh.fori_loop(0, 5, lambda _, x: x @ w, x), cluster=CHIPS(1, 4, flops=1e6))
    assert plan.flops == pytest.approx(5 * 2 * 2 * 1001 * 1024**2)
    assert plan.seconds == pytest.approx(5 * 2 * 501 * 1024**2 / 1e6, rel=0.01)


def scanned(x, up, down):
    return sh.scan(lambda x, _: (layer(x, up, down), None), x, None, length=3)[0]


def mapped(x, up, down):
    return sh.vmap(layer, (0, None, None))(x, up, down)


@pytest.mark.parametrize("apply", [layer, sh.jit(layer), sh.checkpoint(layer), scanned, mapped])
def test_a_backward_collective_names_its_forward_line(apply):
    plan = sh.explain(gradients(mesh_of((2, 2)), apply=apply), cluster=CHIPS(1, 4))
    found = {(each.line, each.axes, each.backward) for each in plan.collectives if "reduce" in each.kind}
    up, down = line(layer, 1), line(layer, 2)
    assert found >= {(down, ("model",), False), (up, ("model",), True), (up, ("data",), True), (down, ("data",), True)}


def test_the_transpose_of_a_collective_in_shard_map_has_its_line():
    on = mesh_of((4, 1))

    def body(w, x):
        whole = sh.all_gather(w, "data", tiled=True)
        return sh.tanh(x @ whole)

    apply = sh.shard_map(body, mesh=on().mesh, in_specs=P("data"), out_specs=P("data"))
    w, x = (sh.zeros((64, 64), device=on("data")) for _ in range(2))
    plan = sh.explain(sh.grad(lambda w: apply(w, x).sum())(w), cluster=CHIPS(1, 4))
    assert {each.line for each in plan.collectives} <= {line(body, 1), line(body, 2)}
    assert {each.backward for each in plan.collectives} == {False, True}


def test_a_helper_of_one_line_gives_way_to_its_callers():
    on = mesh_of((4, 1))

    def move(x, *spec):
        return sh.reshard(x, on(*spec))

    def there_and_back(x):
        y = move(x, None, "data").cumsum(0)
        return move(y, "data")

    x = sh.zeros((64, 64), device=on("data"))
    lines = sh.explain(there_and_back(x), cluster=CHIPS(1, 4)).traffic("line")
    assert set(lines) == {line(there_and_back, 1), line(there_and_back, 2)}

    def total(x):
        return x.sum(0)

    def once(x):
        return move(total(x), "data"), move(x)

    assert set(sh.explain(once(x), cluster=CHIPS(1, 4)).traffic("line")) >= {line(total, 1), line(once, 1)}


def test_a_long_plan_prints_on_a_screen_and_text_stays_text():
    scope = {"sh": sh}
    exec(compile("def apply(x, up, down):\n    y = x @ up\n    return y @ down", "<b>&.py", "exec"), scope)
    plan = sh.explain(gradients(mesh_of((2, 2)), 12, scope["apply"]), cluster=CHIPS(2, 2))
    text, html = str(plan), plan._repr_html_()
    assert len(text.splitlines()) < 70 < len(plan.stages) < len(plan.full_text().splitlines())
    for heading in ("by kind", "by mesh axis", "by line", "Memory at stage", "full_text"):
        assert heading in text and heading in html
    assert "<b>&.py:2" in text and "<b>&" not in html and "&lt;b&gt;&amp;.py:2" in html


def test_an_accelerator_takes_the_larger_of_arithmetic_and_memory_traffic():
    on = mesh_of((4, 1))
    x, w = sh.zeros((1 << 16, 4096), "f4", device=on("data")), sh.zeros((4096, 4096), "f4", device=on())
    model = CHIPS(1, 4, block_overhead=0, flops_by_dtype={np.float64: 1e12})
    assert sh.explain(x * 2, cluster=model).seconds == pytest.approx(2 * x.nbytes / 4 / 3e12)
    flops = 2 * (1 << 14) * 4096**2
    assert sh.explain(x @ w, cluster=model).seconds == pytest.approx(flops / 5e14, rel=0.03)
    assert sh.explain(x.astype(float) @ w, cluster=model).seconds == pytest.approx(flops / 1e12, rel=0.03)
    assert hash(model) == hash(dataclasses.replace(model)) and model == dataclasses.replace(model)


def test_an_accelerator_frees_a_donated_input_after_its_last_use():
    on = mesh_of((4, 1))

    def needed(cluster, **options):
        def step(state, frozen):
            return [x @ frozen for x in state]

        with sh.dry_run():
            state = [sh.zeros((4096, 1024), "f4", device=on("data")) for _ in range(5)]
            result = sh.jit(**options)(step)(state, sh.ones((1024, 1024), "f4", device=on()))
        return sh.explain(result, cluster=cluster).needed_bytes_per_device / (4 * MIB)

    assert needed(CHIPS(1, 4)) == 5 + 1 + 5
    assert needed(CHIPS(1, 4), donate_argnums=0) == needed(CHIPS(1, 4), donate_argnames="state") == 5 + 1 + 1
    assert needed(sh.ClusterModel(1, 4), donate_argnums=0) == needed(sh.ClusterModel(1, 4))


@pytest.mark.parametrize("replay", [False, True])
def test_an_elementwise_update_overwrites_a_donated_input(replay):
    on = mesh_of((4, 1))

    def needed(update, **options):
        with sh.dry_run():
            state = [sh.zeros((4096, 1024), "f4", device=on("data")) for _ in range(5)]
            result = sh.jit(lambda state: [update(x) for x in state], replay=replay, **options)(state)
        return sh.explain(result, cluster=CHIPS(1, 4)).needed_bytes_per_device / (4 * MIB)

    assert (needed(sh.sin), needed(sh.sin, donate_argnums=0)) == (10, 5)
    assert needed(sh.grad(lambda x: sh.sin(x).sum()), donate_argnums=0) == 5
    assert needed(lambda x: x + x[:, ::-1], donate_argnums=0) > 5


@pytest.mark.parametrize("bad", [{"spills": "no"}, {"flops_by_dtype": 1e12}, {"flops_by_dtype": {"f4": 0}}])
def test_bad_accelerators_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        CHIPS(1, **bad)


def test_a_dry_run_sends_nothing_and_its_arrays_compute_afterwards(stopped):
    on = mesh_of((4, 1))
    threads = set(threading.enumerate())
    sources = [normal(600, 512), normal(8, 3), np.zeros((8, 2)), np.full((4, 2), -0.0), np.array(["a", "", "bc", ""])]
    sources += [np.broadcast_to(normal(n), (8, n)) for n in (3, 1000)] + [normal(64, 64).T[::2], np.ones((4, 2), bool)]
    expected = [x.copy() for x in sources]
    with sh.dry_run():
        placed = [sh.device_put(x, on("data")) for x in sources]
        product, scalar = placed[0] * sources[0], sh.device_put(np.float32(3), on())
        plans = [sh.explain(product.sum(0)), sh.explain(placed, product, cluster=CHIPS(1, 4))]
    sources[0][:] = sources[1][:] = sources[2][:] = 7
    assert sh.explain(product.sum(0)).bytes_moved == plans[0].bytes_moved
    assert sh.stats().bytes_held == sh.stats().driver_calls == 0 and set(threading.enumerate()) <= threads

    assert_same(product.sum(0), (expected[0] ** 2).sum(0))
    assert sh.stats().bytes_moved == plans[0].bytes_moved
    for x, value in zip(placed, expected):
        assert x.sharding == on("data") and x.committed
        assert_same(x, value, shards=True)
    assert np.signbit(np.asarray(placed[3])).all() and float(scalar) == 3


def test_dry_runs_and_plans_change_no_later_result():
    def train(is_probed):
        on, rng = mesh_of((2, 2)), sh.random.default_rng(0)
        w = [sh.device_put(normal(8, 16), on(None, "model")), sh.device_put(normal(16, 8), on("model"))]
        gradient = sh.grad(lambda w, x: sh.checkpoint(layer)(x, *w).mean())
        step = sh.jit(lambda w, x: sh.tree.map(sh.subtract, w, gradient(w, x)), replay=True, donate_argnums=0)
        for _ in range(3):
            x = rng.random((12, 8), device=on("data"))
            if is_probed:
                with sh.dry_run():
                    sh.explain(step(w, x)), sh.explain(step(w, x), cluster=CHIPS(1, 4))
            w = step(w, x)
        return [(x.tolist(), x.sharding.spec) for x in w]

    assert train(True) == train(False)


def test_a_seed_on_the_devices_serves_in_a_dry_run():
    seed = sh.device_put(np.array([3, 1 << 40]), mesh_of((4, 1))())
    with sh.dry_run():
        drawn = sh.random.default_rng(seed + 1).random(5)
    assert drawn.tolist() == sh.random.default_rng([4, (1 << 40) + 1]).random(5).tolist()


def test_a_dry_run_leaves_the_check_of_indices_to_the_run():
    on = mesh_of((4, 1))
    with sh.dry_run():
        good, bad = (sh.zeros(4).at[sh.device_put(np.array([0, -1, 0, last]), on("data"))].add(1) for last in (2, 4))
    assert good.tolist() == [2, 0, 1, 1]
    with pytest.raises(IndexError):
        bad.block_until_ready()


def test_zeros_and_broadcast_views_take_no_memory_in_a_dry_run():
    on = mesh_of((4, 1))
    sources = np.zeros((4, 8 * MIB), "f4"), np.broadcast_to(np.float32(1), (4, GIB))
    tracemalloc.start()
    with sh.dry_run():
        placed = sh.device_put(sources, on("data"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < MIB
    assert sh.explain([x + 1 for x in placed], cluster=CHIPS(1, 4)).memory()["inputs"] == 32 * MIB + 4 * GIB


def test_a_stage_is_brief_by_the_tuning_of_its_limits():
    stage = Stage(scratch=1000)
    assert stage.duration(TUNING) is Duration.BRIEF
    assert stage.duration(dataclasses.replace(TUNING, brief_bytes=10)) is Duration.SHORT
