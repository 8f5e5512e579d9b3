"""Collectives beside a textbook's: levels, the dtypes that travel, pending sums, and indexing that is local."""

import dataclasses
import threading
from collections import Counter

import numpy as np
import pytest

import sharded as sh
from sharded.runtime.backends.local import LocalBackend
from sharded.runtime.settings import Settings
from tests.harness import counted, normal, use, without_overheads
from tests.planner.test_traffic import check_bytes
from tests.planner.test_training_steps import floats

P = sh.P
FREE = {"flops": 1e18, "additions": 1e18, "memory_bandwidth": 1e18, "block_overhead": 0, "run_overhead": 0}


@pytest.fixture
def put():
    use(8, split_above=1 << 20)
    line, grid = sh.make_mesh((8,), ("i",)), sh.make_mesh((2, 4), ("a", "b"))
    return lambda value, *spec: sh.device_put(
        value, sh.NamedSharding(grid if "a" in spec else line, P(*spec))
    ).block_until_ready()


def on_hosts(monkeypatch, hosts):
    """Starts devices on these hosts. Returns the bytes that each will have sent to another host."""
    limits, request, sent = Settings.limits, LocalBackend.request, Counter()
    monkeypatch.setattr(Settings, "limits", lambda *args: dataclasses.replace(limits(*args), hosts=tuple(hosts)))

    def counting(backend, device, message):
        answer = request(backend, device, message)
        if message.method.startswith("read") and hosts[int(threading.current_thread().name[-1])] != hosts[device]:
            sent[device] += answer.nbytes
        return answer

    monkeypatch.setattr(LocalBackend, "request", counting)
    without_overheads(monkeypatch)
    sh.init(devices=len(hosts), backend="local", split_above=0)
    mesh = sh.make_mesh((len(hosts),), ("i",))
    return sent, lambda *spec: sh.NamedSharding(mesh, P(*spec))


def everywhere(x, expected, atol=1e-4):
    for shard in x.addressable_shards:
        np.testing.assert_allclose(np.asarray(shard.data), expected[shard.index], atol=atol)


def test_each_device_carries_a_share_of_what_crosses_to_other_hosts(stopped, monkeypatch):
    sent, on = on_hosts(monkeypatch, "aaabbbccc")
    value = floats(9, 36, 20)
    x, total = sh.device_put(value, on("i")).block_until_ready(), value.sum(axis=0)
    for result, expected, crossing in [
        (sh.einsum("ijk->jk", x, out_sharding=on()), total, 4 * total.nbytes),
        (sh.einsum("ijk->jk", x, out_sharding=on("i")), total, 2 * total.nbytes),
        (sh.reshard(x, on()), value, 2 * value.nbytes),
    ]:
        sent.clear()
        check_bytes(result)
        assert sent.total() == crossing and max(sent.values()) <= crossing / 6
        everywhere(result, expected)


@pytest.mark.parametrize("hosts", ["aabbcc", "aaabbc", "ababab", "abcdef"])
def test_levels_give_the_same_values_on_any_hosts(stopped, monkeypatch, hosts):
    _, on = on_hosts(monkeypatch, hosts)
    grid = sh.make_mesh((3, 2), ("a", "b"))
    for shape in (13, 7, 5), (5, 2, 1):
        value = floats(*shape)
        for sharding in on("i"), sh.NamedSharding(grid, P("a", "b")), sh.NamedSharding(grid, P("b")):
            x = sh.device_put(value, sharding).block_until_ready()
            results = x.sum(axis=0), x.var(axis=0), x.argmax(axis=0), sh.reshard(x, on()), sh.reshard(x[0], on())
            check_bytes(*results)
            for result, expected in zip(results, (value.sum(0), value.var(0), value.argmax(0), value, value[0])):
                everywhere(result, expected)


def test_fetches_in_a_window_give_the_same_values_and_bytes(stopped, monkeypatch):
    monkeypatch.setattr(LocalBackend, "gives_views", False)
    use(20)
    value = floats(40, 20, 3)
    x = sh.device_put(value, on := sh.NamedSharding(sh.make_mesh((20,), ("i",)), P("i"))).block_until_ready()
    results = sh.reshard(x, sh.NamedSharding(on.mesh, P(None, "i"))), sh.einsum("ijk->jk", x, out_sharding=on), x.sum(0)
    check_bytes(*results)
    for result, expected in zip(results, (value, value.sum(0), value.sum(0))):
        everywhere(result, expected)


def test_collectives_take_the_time_of_a_ring_in_each_node_and_one_across_them():
    use(64, split_above=1 << 20)
    mesh = sh.make_mesh((64,), ("i",))
    whole, rows = sh.NamedSharding(mesh, P()), sh.NamedSharding(mesh, P("i"))

    def seconds(x, bandwidth, local_bandwidth, latency=0):
        options = FREE | {"local_bandwidth": local_bandwidth, "local_latency": 0, "memory_limit": "80GiB"}
        return sh.explain(x, cluster=sh.ClusterModel(8, 8, bandwidth, latency, **options)).seconds

    with sh.dry_run():
        x, small = sh.zeros((64, 1 << 26), "float32", device=rows), sh.zeros((64, 64), "float32", device=rows)
        total, scattered = (sh.einsum("ij->j", x, out_sharding=own) for own in (whole, rows))
        gathered, ring = sh.reshard(sh.zeros(1 << 26, "float32", device=rows), whole), 7 / 8 * total.nbytes
        for result, passes in (total, 2), (scattered, 1), (gathered, 1):
            assert seconds(result, 1e9, 1e15) == pytest.approx(passes * ring / 1e9, rel=0.01)
            assert seconds(result, 1e15, 1e9) == pytest.approx(passes * ring / 1e9, rel=0.15)
        assert seconds(small.sum(axis=0), 1e15, 1e15, latency=1) == pytest.approx(3)  # two levels, and a broadcast
        columns = sh.reshard(small, sh.NamedSharding(mesh, P(None, "i")))
        assert seconds(columns, 1e15, 1e15, 1) == pytest.approx(1)  # one window across the nodes, and one within each


@pytest.mark.parametrize(("dtype", "itemsize"), [("float32", 4), ("bfloat16", 2), ("float16", 4), ("complex64", 8)])
def test_partial_sums_travel_in_their_own_dtype_if_that_has_the_range(put, dtype, itemsize):
    x = put(np.ones((8 * 512, 16), dtype), "i")
    for total in x.sum(axis=0), sh.einsum("ij,ij->j", x, x, out_sharding=P()):
        assert check_bytes(total).bytes_moved <= 2 * 7 * 16 * itemsize
        assert total.dtype == dtype and (np.asarray(total) == 4096).all()


def test_a_device_adds_the_parts_that_it_receives_in_a_wide_dtype(put):
    value = np.repeat([256, *[1] * 6, 0], 8).reshape(8, 8).astype("bfloat16")  # 256 + 1 is 256
    x = put(value, "i")
    assert (np.asarray(sh.einsum("ij->j", x, out_sharding=P("i"))) == 262).all()


LINEAR = {
    "scaled": lambda a, b, c: 0.5 * a - b / 4 + -c,
    "accumulated": lambda a, b, c: sum([a, b, c], np.ones(a.shape, "float32")) / 3,
    "transposed": lambda a, b, c: 1 - a.T - (b + c).T,
    "reshaped": lambda a, b, c: (a + b).reshape(-1) + c.T.reshape(-1),
    "widened": lambda a, b, c: a.astype("float64") + b + c,
}


@pytest.mark.parametrize("name", LINEAR)
def test_sums_stay_pending_through_what_is_linear(put, name):
    x, y, z = floats(20, 16), floats(20, 8, seed=1), floats(9, 16, 8)
    left, right, stack = put(x, "i"), put(y, "i"), put(z, "i")
    products = (sh.matmul(left.T, own, out_sharding=P()) for own in (right, 2 * right))
    total = LINEAR[name](*products, stack.sum(axis=0))
    assert check_bytes(total).bytes_moved == 2 * 7 * 16 * 8 * (8 if name == "widened" else 4)
    np.testing.assert_allclose(total, LINEAR[name](x.T @ y, 2 * x.T @ y, z.sum(axis=0)), atol=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn"])
def test_a_cast_rounds_the_whole_sum_and_not_its_parts(put, dtype):
    value = np.outer(np.ones(8), [1 + 2.0**-12, 3.1, 1e4, -7]).astype("float32")
    x = put(value, "i")
    total = x.sum(axis=0).astype(dtype).astype("float32") + (0 * x).sum(axis=0)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(total, (8 * value[0]).astype(dtype).astype("float32"))


def test_a_sum_that_is_placed_apart_from_its_terms_moves_in_their_place(put):
    value = floats(16, 32)
    x = put(value, None, "i")
    total = 1 + sh.einsum("ij->j", sh.exp(x), out_sharding=P())
    assert check_bytes(total).bytes_moved == 7 * total.nbytes
    everywhere(total, 1 + np.exp(value).sum(axis=0))


def test_an_operand_that_loses_one_mesh_axis_keeps_its_others(put):
    table = sh.reshard(put(floats(16, 8), "a"), P(None, "b"))
    tokens = sh.reshard(put(np.arange(8), "a"), P(("a", "b")))
    assert table[tokens].sharding.spec == P("a", "b")
    np.testing.assert_array_equal(table[tokens], floats(16, 8)[:8])


def test_a_pending_sum_is_merged_where_it_is_smallest(put):
    x = floats(16, 256)
    held = put(x, "i")
    split = sh.reshard(2 * sh.matmul(held.T, held, out_sharding=P()), held.sharding)
    assert check_bytes(split).bytes_moved == 7 * split.nbytes
    sums = sh.matmul(held.T, held, out_sharding=P()).sum(axis=1)
    assert check_bytes(sums).bytes_moved == 2 * 7 * sums.nbytes
    np.testing.assert_allclose(split, 2 * x.T @ x, atol=1e-4)
    np.testing.assert_allclose(sums, (x.T @ x).sum(axis=1), atol=1e-3)


def test_a_computed_factor_is_applied_to_the_sum(put):
    x, zero = put(np.eye(8), "i"), put(np.zeros(()))
    assert np.isposinf(np.asarray(x.sum(axis=0) / zero + (2 * x).sum(axis=0))).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gradients_of_micro_batches_are_merged_once(put, dtype):
    table, batches = put(floats(16, 8).astype(dtype)), [put(np.arange(512) % n, "i") for n in (16, 5, 3)]
    gradient = sh.grad(lambda w, tokens: sh.tanh(w[tokens] @ w.T).sum())
    apart = [np.asarray(gradient(table, tokens)).astype(float) for tokens in batches]
    total = sum(gradient(table, tokens) for tokens in batches) / 3
    assert check_bytes(total).bytes_moved == 2 * 7 * table.nbytes
    np.testing.assert_allclose(np.asarray(total).astype(float), sum(apart) / 3, atol=0.02 * np.abs(apart).max())


def test_psums_that_are_added_are_one(put):
    value = floats(8, 16)
    x = put(value, "i")
    add = sh.shard_map(
        lambda x: sh.psum(x, "i") + sh.pmean(x * x, "i"), mesh=x.sharding.mesh, in_specs=P("i"), out_specs=P()
    )
    total = add(x)
    assert check_bytes(total).bytes_moved == 2 * 7 * total.nbytes
    np.testing.assert_allclose(total[0], value.sum(axis=0) + (value * value).mean(axis=0), atol=1e-5)


def each(xp, function, *arrays):
    return sh.vmap(function)(*arrays) if xp is sh else np.stack(list(map(function, *arrays)))


def updated(x, key, rows, ufunc=None):
    if isinstance(x, sh.Array):
        return x.at[key].add(rows) if ufunc else x.at[key].set(rows)
    x = x.copy()
    ufunc.at(x, key, rows) if ufunc else x.__setitem__(key, rows)
    return x


LOCAL = {
    "take_along_axis": lambda xp, x, at: xp.take_along_axis(x, at[..., None], 1),
    "by arange": lambda xp, x, at: (2 * x)[xp.arange(16)[:, None], at],
    "by NumPy's arange": lambda xp, x, at: x[np.arange(16), :, at[:, 0] % 3],
    "along a later axis": lambda xp, x, at: x.transpose(1, 0, 2)[at.T, xp.arange(16)],
    "mapped gather": lambda xp, x, at: each(xp, lambda x, at: x[at], x, at),
    "mapped set": lambda xp, x, at: each(xp, lambda x, at: updated(x, at, x[:5]), x, at),
    "mapped add": lambda xp, x, at: each(xp, lambda x, at: updated(x, (at, at % 3), x[:5, 0], np.add), x, at),
    "add by arange": lambda xp, x, at: updated(x, (np.arange(16)[:, None], at), x[:, :5], np.add),
    "slices": lambda xp, x, at: x[:, 1:, ::-1] - x[:, :-1],
    "one_hot": lambda xp, x, at: sh.nn.one_hot(at, 7) if xp is sh else np.eye(7)[at],
}


@pytest.mark.parametrize("name", LOCAL)
def test_indexing_within_shards_plans_no_collective(put, name):
    value, places = (
        normal(16, 7, 3),
        np.random.default_rng(0).integers(-7, 7, (16, 5)) % (7 if name == "one_hot" else -7),
    )
    x, at = put(value, "i"), put(places, "i")
    result, gradient = LOCAL[name](sh, x, at), sh.grad(lambda x: (LOCAL[name](sh, x, at) ** 2).sum())(x)
    assert not check_bytes(result, gradient).collectives
    np.testing.assert_allclose(result, LOCAL[name](np, value, places))
    direction = normal(16, 7, 3, seed=1)
    ends = [(LOCAL[name](np, value + sign * direction, places) ** 2).sum() for sign in (1, -1)]
    np.testing.assert_allclose((np.asarray(gradient) * direction).sum(), (ends[0] - ends[1]) / 2, atol=1e-8)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8"])
def test_a_pick_from_a_split_vocabulary_is_one_all_reduce_of_the_picks(put, dtype):
    value, labels = (10 * abs(floats(4, 6, 30))).astype(dtype), np.arange(24).reshape(4, 6, 1) * 7 % 30
    if dtype != "uint8":
        value[0, :3] = np.array([-0.0, np.inf, np.nan])[:, None]
    picked = sh.take_along_axis(put(value, "a", None, "b"), put(labels, "a"), -1)
    plan = check_bytes(picked)
    assert all(each.exact and each.axes == ("b",) for each in plan.collectives)
    assert plan.bytes_moved <= 4 * 3 * picked.nbytes
    assert np.asarray(picked).tobytes() == np.take_along_axis(value, labels, -1).tobytes()


def test_weights_are_cast_before_they_are_gathered_and_gathered_when_they_are_used():
    use(8)
    mesh = sh.make_mesh((8,), ("i",))
    whole, rows = sh.NamedSharding(mesh, P()), sh.NamedSharding(mesh, P("i"))

    def plan(layers, gathered):
        with sh.dry_run():
            x = sh.zeros((1 << 15, 4096), "bfloat16", device=rows)
            for _ in range(layers):
                x = sh.tanh(x @ gathered(sh.zeros((4096, 4096), "float32", device=rows).astype("bfloat16")))
        return sh.explain(x, cluster=sh.ClusterModel(1, 8, memory_limit="8GiB"))

    for gathered in (lambda w: w), (lambda w: sh.reshard(w, whole)):
        few, many, weight = plan(4, gathered), plan(12, gathered), 2 * 4096 * 4096
        assert many.bytes_moved == 12 * 7 * weight
        assert many.peak_bytes_per_device - few.peak_bytes_per_device < 3 * weight  # their float32 shards take 2


def test_a_mask_is_made_where_it_is_needed(put):
    x = put(floats(8, 1, 1), "i")
    first = sh.where(sh.tri(2048, dtype=bool), x, 0).max()
    assert sh.explain(sh.where(sh.tri(2048, dtype=bool), x + first, 0).max()).bytes_moved < 2048 * 2048 / 8


def test_a_mask_that_many_layers_share_is_not_gathered_for_each(put):
    x = put(floats(8, 1, 1), "i")
    with sh.dry_run():
        for _ in range(70):
            x = sh.where(sh.tri(2048, dtype=bool), x, 0).max(axis=(1, 2), keepdims=True)
    assert sh.explain(x, cluster=sh.ClusterModel.accelerators(1, 8)).bytes_moved < 7 * 2048 * 2048


def test_experts_stay_where_they_are_and_tokens_travel(put):
    tokens, experts = floats(8, 8, 2, 16), floats(8, 16, 64)
    x, w = put(tokens, "i"), put(experts, "i")
    result = sh.tanh(sh.einsum("egcm,emh->egch", x, w, out_sharding=P(None, "i")))
    assert check_bytes(result).bytes_moved == result.nbytes * 7 // 8
    np.testing.assert_allclose(result, np.tanh(np.einsum("egcm,emh->egch", tokens, experts)), atol=1e-5)


def test_many_updates_of_a_replicated_array_are_not_all_sent_to_every_device(put):
    rows, at = floats(1 << 15, 64), np.arange(1 << 15) * 7 % 500
    updated = put(np.zeros((512, 64), "float32")).at[put(at, "i")].set(put(rows, "i"))
    assert counted(updated.block_until_ready).bytes_moved < 2 * rows.nbytes
    (expected := np.zeros((512, 64), "float32"))[at] = rows
    everywhere(updated, expected)


def test_an_exchange_that_two_loops_need_is_made_once(put):
    a, b = floats(16, 8, 24), floats(8, 24, 24, seed=1)
    x, w = put(a, "i"), put(b, "i")
    sent = sh.cumsum(x, axis=2).transpose(1, 0, 2)
    results = [sh.matmul(sent, own, out_sharding=P("i")) for own in (w, 2 * w)]
    del sent
    assert check_bytes(*results).bytes_moved == x.nbytes * 7 // 8
    np.testing.assert_allclose(results[0], a.cumsum(axis=2).transpose(1, 0, 2) @ b, atol=1e-4)


def test_a_replayed_step_hands_its_pending_parts_on(put):
    a, b = floats(8, 16), floats(16, 6, seed=1)
    for dtype in "float32", "bfloat16":
        x, w = put(a.astype(dtype), None, "i"), put(b.astype(dtype), "i")
        step = sh.jit(lambda x, w: x @ w + sh.tanh(x) @ w + (x[:, :, None] * w).sum(axis=1), replay=True)
        for _ in range(2):
            everywhere(step(x, w).astype("float32"), (2 * a + np.tanh(a)) @ b, 1e-4 if dtype == "float32" else 0.2)
