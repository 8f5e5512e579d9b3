"""The plans of a training step: how its gradients are merged, and how few loops its optimiser takes."""

import numpy as np
import pytest

import sharded as sh
from sharded.runtime.memory.block_store import BlockStore
from tests.harness import normal, use
from tests.planner.test_traffic import check_bytes

P = sh.P


@pytest.fixture
def put():
    use(8)
    line, grid = sh.make_mesh((8,), ("i",)), sh.make_mesh((2, 4), ("a", "b"))

    def put(value, *spec):
        mesh = grid if {"a", "b"} & set(spec) else line
        return sh.device_put(value, sh.NamedSharding(mesh, P(*spec))).block_until_ready()

    return put


def floats(*shape, seed=0):
    return normal(*shape, seed=seed).astype(np.float32)


def kinds(plan):
    return [each.kind for each in plan.collectives]


def merges(plan):
    return [number for number, stage in enumerate(plan.stages) if stage.operations[0].startswith("merge")]


def test_a_large_all_reduce_is_scattered_and_gathered_in_its_own_dtype(put):
    a, b = floats(16, 512), floats(16, 512, seed=1)
    product = sh.matmul(put(a, "i").T, put(b, "i"), out_sharding=P())
    plan = check_bytes(product)
    assert kinds(plan) == ["reduce_scatter", "all_gather"] and plan.bytes_moved == 2 * 7 * product.nbytes
    np.testing.assert_allclose(product, a.T @ b, atol=1e-4)
    assert all(np.array_equal(np.asarray(shard.data), np.asarray(product)) for shard in product.addressable_shards)


def test_a_small_all_reduce_goes_straight_from_its_root_to_its_one_user(put):
    x, w = floats(16, 6), floats(6)
    updated = put(w) - sh.einsum("ij->j", put(x, "i"), out_sharding=P())
    plan = check_bytes(updated)
    assert kinds(plan) == ["tree_reduce", "tree_reduce", "broadcast"] and len(plan.stages) == 4
    np.testing.assert_allclose(updated, w - x.sum(axis=0), atol=1e-5)


def network(xp, weights, x):
    for w in weights:
        x = xp.tanh(x @ w)
    return (x * x).sum()


def test_the_gradients_of_all_layers_are_merged_after_the_last_is_made(put):
    weights = [put(floats(6, 6, seed=seed)) for seed in range(5)]
    numbers = merges(check_bytes(*sh.grad(lambda weights: network(sh, weights, put(floats(16, 6), "i")))(weights)))
    assert numbers == list(range(numbers[0], numbers[0] + 10))


def test_merges_are_not_put_off_where_memory_is_short(stopped):
    def count_runs_of_merges(limit):
        sh.shutdown()
        sh.init(devices=2, backend="local", memory_limit=limit, split_above=0)
        x = sh.asarray(normal(400, 100)).block_until_ready()
        totals = []
        for _ in range(16):
            x = sh.cumsum(x, axis=1)
            totals.append(sh.matmul(x.T, x, out_sharding=P()).max())
        del x
        numbers = merges(sh.explain(*totals))
        return sum(number - 1 not in numbers for number in numbers)

    assert count_runs_of_merges("1GiB") == 1 and count_runs_of_merges("2MiB") > 8


def test_an_optimiser_updates_a_weight_and_its_moments_in_one_loop(put):
    state = [[put(floats(8, 4, seed=3 * seed + own) ** 2) for own in range(4)] for seed in range(12)]
    moments = [(0.9 * m + 0.1 * g, 0.9 * v + 0.1 * g * g) for _, m, v, g in state]
    weights = [w - m / sh.sqrt(v) for (w, *_), (m, v) in zip(state, moments)]
    assert len(sh.explain(*(m for m, _ in moments), *weights, *(v for _, v in moments)).stages) == 12


@pytest.mark.parametrize("inner", [8, 24, 20])
@pytest.mark.parametrize(
    ("left", "right", "result"),
    [((None, "i"), ("i",), ()), ((None, "i"), ("i",), ("i",)), (("a", "b"), ("b",), ("a",))],
)
def test_a_sum_of_products_is_merged_once(put, inner, left, right, result):
    pairs = [(floats(8, inner, seed=seed), floats(inner, 6, seed=seed + 3)) for seed in range(3)]
    placed = [(put(a, *left), put(b, *right)) for a, b in pairs]

    def term(number):
        a, b = placed[number]
        return sh.matmul(a, b, out_sharding=sh.NamedSharding(a.sharding.mesh, P(*result)))

    one, total = sh.explain(term(0)).bytes_moved, term(0) + term(1) - term(2)
    assert check_bytes(total).bytes_moved == one
    np.testing.assert_allclose(total, sum(sign * a @ b for sign, (a, b) in zip((1, 1, -1), pairs)), atol=1e-4)


def test_products_of_large_operands_are_merged_apart(stopped):
    use(2)
    a, b = sh.compute(sh.ones(1 << 20), sh.full(1 << 20, 2.0))
    assert not any("add_parts" in stage.operations for stage in sh.explain(a @ a + a @ b).stages)


def test_tables_of_halves_do_not_overflow_as_they_merge(stopped):
    use(2, block_bytes=4096)
    table, updates = sh.zeros(4, np.float16), np.repeat(np.float16([128, -128]), 8192)
    sh.add.at(table, sh.arange(len(updates)) % 4, sh.asarray(updates))
    np.testing.assert_array_equal(table, 0)


def test_a_product_that_is_still_wanted_is_not_made_twice(put):
    a, b = put(floats(8, 16), None, "i"), put(floats(16, 6), "i")
    first = sh.matmul(a, b, out_sharding=P())
    plan = sh.explain(first + sh.matmul(2 * a, b, out_sharding=P()))
    assert not any("add_parts" in stage.operations for stage in plan.stages)


def test_a_product_whose_heads_are_reduced_is_not_made_twice(put):
    y = put(floats(16, 8), "i") @ put(floats(8, 64))
    heads, rows = y.reshape(16, 4, 16).max(axis=2), sh.tanh(y)
    del y
    assert sum("contraction" in stage.operations for stage in sh.explain(heads, rows).stages) == 1


def test_an_embeddings_gradient_is_one_all_reduce(put):
    tokens, weights = np.arange(8 * 64).reshape(8, 64) % 16, floats(8, 64, 32)
    table, at, factors = put(floats(16, 32)), put(tokens, "i"), put(weights, "i")
    gradient = sh.grad(lambda table: (table[at] * factors).sum())(table)
    assert check_bytes(gradient).bytes_moved == 2 * 7 * table.nbytes
    np.add.at(expected := np.zeros((16, 32)), tokens, weights)
    np.testing.assert_allclose(gradient, expected, atol=1e-4)


LABELS = np.arange(16) * 5 % 7 - 1
PICKS = {
    "along the last axis": lambda xp, x, at: xp.take_along_axis(x, at[:, None, None] + 0 * x[..., :1].astype(int), -1),
    "by arange": lambda xp, x, at: x[xp.arange(16), :, at],
    "by NumPy's arange": lambda xp, x, at: x[np.arange(16), at % 3, at],
    "not each row": lambda xp, x, at: x[np.arange(16) // 2, :, at],
    "two of each row": lambda xp, x, at: x[xp.arange(16)[:, None], 0, xp.stack([at, at], 1)],
}


@pytest.mark.parametrize("name", PICKS)
def test_the_gradient_of_one_pick_from_each_row_moves_nothing(put, name):
    value = floats(16, 3, 7)
    places = PICKS[name](np, np.arange(value.size).reshape(value.shape), LABELS)
    weights = floats(*places.shape, seed=1)
    x, labels, factors = put(value, "i"), put(LABELS, "i"), put(weights, "i")
    gradient = sh.grad(lambda x: (PICKS[name](sh, x, labels) * factors).sum())(x)
    assert (not sh.explain(gradient).collectives) == (name != "not each row")
    np.add.at(expected := np.zeros(value.size), places, weights)
    np.testing.assert_allclose(gradient, expected.reshape(value.shape), atol=1e-6)


def test_a_replayed_step_keeps_its_small_temporaries_out_of_the_store(put, monkeypatch):
    def step(weights, x):
        value, gradients = sh.value_and_grad(lambda weights: network(sh, weights, x))(weights)
        return value, [w - 0.1 * g for w, g in zip(weights, gradients)]

    x, stored, keep = put(floats(20, 8), "a", "b"), [], BlockStore.keep
    weights = [sh.device_put(floats(8, 8, seed=seed), sh.NamedSharding(x.sharding.mesh, P())) for seed in range(3)]
    expected = sh.device_get(step(sh.block_until_ready(weights), x))
    monkeypatch.setattr(BlockStore, "keep", lambda *args: stored.append(1) or keep(*args))
    counts = []
    for function in sh.jit(step), sh.jit(step, replay=True):
        sh.block_until_ready(function(weights, x))
        stored.clear()
        value, updated = sh.device_get(sh.block_until_ready(function(weights, x)))
        counts.append(len(stored))
        np.testing.assert_allclose([value], [expected[0]], rtol=1e-5)
        np.testing.assert_allclose(updated, expected[1], atol=1e-5)
    assert counts[1] < counts[0]
