"""A plan's collectives against what runs then count."""

import inspect
import os

import numpy as np
import pytest

import sharded as sh
from sharded.planner.traffic import remote_reads, tracing
from tests.harness import counted, normal, use, without_overheads
from tests.planner.test_random_graphs import Programs

ROUNDS = int(os.environ.get("SHARDED_TEST_ROUNDS", "20"))
P = sh.P


def check_bytes(*arrays):
    plan = sh.explain(*arrays)
    moved = counted(lambda: sh.compute(*arrays)).bytes_moved
    exact = sum(each.bytes for each in plan.collectives if each.exact)
    assert moved == exact if all(each.exact for each in plan.collectives) else moved >= exact, plan
    return plan


class StaticPrograms(Programs):
    """Without the steps whose data decides where it goes."""

    STEPS = tuple(step for step in Programs.STEPS if step.__name__ not in ("gather", "scatter", "select", "sort"))


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_random_graphs_move_what_their_plans_say(seed, tmp_path, monkeypatch, stopped):
    rng = np.random.default_rng(seed)
    shape = [(2,), (3,), (2, 2), (2, 3), (7,)][rng.integers(5)]
    options = {"block_bytes": int(rng.choice([40, 200, 1 << 20])), "split_above": int(rng.choice([0, 300]))}
    if seed % 2:
        without_overheads(monkeypatch)
    if seed % 4 < 2:  # as for many devices
        monkeypatch.setattr(tracing, "FEWEST_ROWS", -100)
    sh.init(devices=int(np.prod(shape)), backend="local", **options)
    plans, fetch = [], sh.device_get
    monkeypatch.setattr(sh, "device_get", lambda arrays: plans.append(check_bytes(*arrays)) or fetch(arrays))
    mesh = sh.make_mesh(shape, ("a", "b")[: len(shape)])
    for program in range(5):
        StaticPrograms([seed, program], mesh, tmp_path).run()
    assert all(each.exact for plan in plans for each in plan.collectives)
    Programs([seed, 5], mesh, tmp_path).run()


@pytest.fixture
def on():
    use(8, block_bytes=1024)
    mesh = sh.make_mesh((2, 4), ("a", "b"))
    return lambda *spec: sh.NamedSharding(mesh, P(*spec))


def per_device(function, out_specs):
    return lambda x, on: sh.shard_map(function, mesh=on().mesh, in_specs=P("b"), out_specs=out_specs)(x)


RING = [(i, (i + 1) % 4) for i in range(4)]
TEXTBOOK = {
    "sum": (("a", "b"), lambda x, on: x.sum(axis=1), "tree_reduce", ("b",)),
    "replicate": (("b",), lambda x, on: sh.reshard(x, on()), "all_gather", ("b",)),
    "unsplit one axis": (("a", "b"), lambda x, on: sh.reshard(x, on(None, "b")), "all_gather", ("a",)),
    "rows to columns": (("b",), lambda x, on: sh.reshard(x, on(None, "b")), "all_to_all", ("b",)),
    "tiles to columns": (("a", "b"), lambda x, on: sh.reshard(x, on(None, ("b", "a"))), "all_to_all", ("a",)),
    "other order": ((("a", "b"),), lambda x, on: sh.reshard(x, on(("b", "a"))), "permute", ("a", "b")),
    "halo": (("b",), lambda x, on: x[2:] - x[:-2], "permute", ("b",)),
    "roll": ((None, "a"), lambda x, on: sh.roll(x, 1, axis=1), "permute", ("a",)),
    "one row": (("b",), lambda x, on: x - x[0], "broadcast", ("b",)),
    "product": (("b",), lambda x, on: x.T @ x, "reduce_scatter", ("b",)),
    "psum": (("b",), per_device(lambda x: sh.psum(x.sum(), "b"), P()), "tree_reduce", ("b",)),
    "all_gather": (("b",), per_device(lambda x: sh.all_gather(x, "b", tiled=True), P("b")), "all_gather", ("b",)),
    "psum_scatter": (
        ("b",),
        per_device(lambda x: sh.psum_scatter(x, "b", tiled=True), P("b")),
        "reduce_scatter",
        ("b",),
    ),
    "all_to_all": (("b",), per_device(lambda x: sh.all_to_all(x, "b", 1, 0, tiled=True), P("b")), "all_to_all", ("b",)),
    "ppermute": (("b",), per_device(lambda x: sh.ppermute(x, "b", RING), P("b")), "permute", ("b",)),
}


@pytest.mark.parametrize("name", TEXTBOOK)
def test_textbook_collectives(on, name):
    spec, function, kind, axes = TEXTBOOK[name]
    collectives = check_bytes(function(sh.device_put(normal(32, 32), on(*spec)), on)).collectives
    assert (collectives[0].kind, collectives[0].axes) == (kind, axes)
    assert all(each.exact for each in collectives)


def test_a_collective_names_the_line_that_needs_it(on):
    x, y = sh.device_put(normal(32, 32), on("b")), sh.device_put(normal(32, 32, seed=1), on(None, "b"))
    doubled = 2 * x
    rolled, first = sh.roll(doubled, 1, axis=0), inspect.currentframe().f_lineno
    negative = -y
    mixed = sh.exp(rolled) + negative
    squared = mixed**2
    lines = {(each.kind, each.line) for each in sh.explain(squared.sum()).collectives if each.kind != "broadcast"}
    expected = [("permute", first), ("all_to_all", first + 2), ("tree_reduce", first + 4)]
    assert lines == {(kind, f"test_traffic.py:{line}") for kind, line in expected}


def test_an_operand_too_large_to_keep_is_counted_each_time_it_is_fetched(stopped, tmp_path):
    sh.init(devices=2, backend="local", memory_limit="64KiB", block_bytes=2048, split_above=0, spill_dir=tmp_path)
    x = sh.asarray(normal(128, 128))
    assert check_bytes(x @ x).bytes_moved > 2 * x.nbytes


def test_boxes_that_a_broadcast_makes_equal_are_fetched_once(stopped, monkeypatch):
    monkeypatch.setattr(tracing, "FEWEST_ROWS", -100)
    sh.init(devices=6, backend="local", block_bytes=40, split_above=0)
    x = sh.device_put(normal(2, 10, 3), sh.NamedSharding(sh.make_mesh((6,), ("a",)), P(None, "a")))
    plan = check_bytes(sh.broadcast_to(x.reshape(60, 1, 1), (60, 3, 3)).reshape(60, 9) + 1)
    assert all(each.exact for each in plan.collectives)


def test_too_many_irregular_blocks_give_an_estimate_that_says_so(on, monkeypatch):
    monkeypatch.setattr(remote_reads, "MOST_PROBES", 4)
    x = sh.device_put(normal(64, 64), on("b"))
    (collective,) = sh.explain(sh.roll(x, 16, axis=0)).collectives
    assert not collective.exact and collective.bytes == 2 * x.nbytes and "about" in str(collective)


WORKLOADS = {
    "anomaly": lambda x: (x - x.mean(axis=0)) / x.std(axis=0),
    "transpose": lambda x: sh.reshard(x.T, x.sharding) + x,
    "products": lambda x: x @ (x @ (x @ x)),
    "scans": lambda x: x.cumsum(axis=0).cumsum(axis=1).cumsum(axis=0),
    "sort": lambda x: sh.sort(x.reshape(-1)),
    "argsort": lambda x: sh.argsort(x, axis=0),
}


@pytest.mark.parametrize("limit", ["96KiB", "16MiB"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_memory_and_spilling_stay_within_the_plan(name, limit, stopped, tmp_path):
    sh.init(devices=2, backend="local", memory_limit=limit, block_bytes=4096, split_above=0, spill_dir=tmp_path)
    x = sh.arange(160.0 * 160).reshape(160, 160)
    x = sh.sin(x).block_until_ready()
    result = WORKLOADS[name](x)
    plan = sh.explain(result)
    spilled = counted(result.block_until_ready).bytes_spilled
    assert sh.stats().peak_bytes_per_device <= plan.peak_bytes_per_device
    assert spilled <= 2 * plan.spill_bytes_per_device
    assert (spilled > 0) == (plan.spill_bytes_per_device > 0) == (limit == "96KiB")
