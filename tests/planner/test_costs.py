"""What runs cost, in counts: passes, calls, bytes and plans."""

import gc

import numpy as np
import pytest

import sharded as sh
from sharded.graph.node import Node
from sharded.runtime import session
from sharded.runtime.memory.block_store import BlockStore
from tests.harness import assert_same, counted, normal, use

VALUE = normal(96, 64)


@pytest.fixture
def file(tmp_path):
    use(2, block_bytes=2048, split_above=1024)
    np.save(tmp_path / "x.npy", VALUE)
    return sh.load(tmp_path / "x.npy")


def test_sibling_reductions_read_each_byte_once(file):
    results = [file.mean(), file.std(), file.max(), (file * file).sum()]
    assert counted(lambda: sh.compute(*results)).bytes_read == VALUE.nbytes
    assert_same(results, [VALUE.mean(), VALUE.std(), VALUE.max(), (VALUE * VALUE).sum()])


def test_row_reductions_and_products_fuse_with_their_users(file):
    def softmax(x):
        e = sh.exp(x - x.max(axis=1, keepdims=True))
        return e / e.sum(axis=1, keepdims=True)

    assert counted(lambda: softmax(file).block_until_ready()).bytes_read == VALUE.nbytes
    w = sh.ones(64)
    assert counted(lambda: (file.T @ sh.tanh(file @ w)).block_until_ready()).bytes_read == VALUE.nbytes


def kmeans_step(xp, x):
    centres = xp.asarray(normal(3, 8))
    member = (((centres**2).sum(axis=1) - 2 * (x @ centres.T)).argmin(axis=1)[:, None] == xp.arange(3)) * 1.0
    return [member.T @ x / member.sum(axis=0)[:, None]]


def network_gradients(xp, x):
    first, second = xp.asarray(normal(8, 5)), xp.asarray(normal(5))
    hidden = xp.tanh(x @ first)
    error = hidden @ second - x[:, 0]
    back = error[:, None] * second * (1 - hidden**2)
    return [(error**2).mean(), hidden.T @ error, x.T @ back, back.sum(axis=0)]


def covariance_sums(xp, x):
    return [x.T @ x, x.mean(axis=0), x.argmax(axis=0), (x**2).sum(axis=1).max()]


@pytest.mark.parametrize("name", ["tall.npy", "tall.zarr"])
@pytest.mark.parametrize("program", [kmeans_step, network_gradients, covariance_sums])
def test_products_and_reductions_along_the_rows_share_one_pass(program, name, tmp_path):
    use(2, block_bytes=8192, split_above=1024, memory_limit=1 << 18)
    value = normal(10_000, 8)
    sh.save(tmp_path / name, value, **({"chunks": (128, 8)} if name == "tall.zarr" else {}))
    results = program(sh, sh.load(tmp_path / name))
    cost = counted(lambda: sh.compute(*results))
    assert cost.bytes_spilled == 0
    assert cost.bytes_read <= value.nbytes * 1.01
    assert_same(results, program(np, value))


@pytest.mark.parametrize("limit", ["32MiB", "4GiB"])
def test_many_wide_products_keep_long_blocks_and_fit(limit):
    use(2, memory_limit=limit, split_above=1 << 20)
    x = sh.ones((1 << 16, 300))
    plan = sh.explain((x * x).sum(), *[x.T @ (x + shift) for shift in range(15)])
    assert all(max(stage.block) >= 128 for stage in plan.stages if "contraction" in stage.operations)


def test_a_row_reduction_reads_stored_blocks_in_place(monkeypatch):
    use(2, block_bytes=1 << 20)
    x = (sh.ones((2048, 1024)) * 2).block_until_ready()
    monkeypatch.setattr(BlockStore, "parts", lambda *args: pytest.fail("a box was put together from several blocks"))
    assert_same((sh.exp(x) * x).mean(axis=1).block_until_ready()[:1], np.array([2 * np.exp(2)]))


def test_a_product_down_the_columns_streams_the_rows():
    use(1, block_bytes=1 << 20)
    x = sh.ones((1 << 16, 32)).block_until_ready()
    assert sh.explain(1 - x.T @ sh.tanh(x @ sh.ones(32))).peak_bytes_per_device < 1.6 * x.nbytes


@pytest.mark.parametrize("program", [lambda x: x @ sh.ones(1024), lambda x: sh.ones(2048) @ x])
def test_a_matrix_times_a_vector_keeps_its_rows_whole(program):
    use(1, block_bytes=1 << 18)
    x = (sh.ones((2048, 1024)) * 2).block_until_ready()
    (stage,) = (stage for stage in sh.explain(program(x)).stages if "contraction" in stage.operations)
    assert 1024 in stage.block and stage.blocks_per_device > 1


SELECTIONS = [
    lambda xp, x, keep: (x[keep] ** 2).sum(),
    lambda xp, x, keep: (x[keep] * (x + 1)[keep]).mean(),
    lambda xp, x, keep: xp.log(x[keep]).std(),
    lambda xp, x, keep: abs(x[keep] - x[keep].mean()).max(),
    lambda xp, x, keep: (x[keep[:, 0]] * x[0] > 0.5).sum(axis=0),
]


@pytest.mark.parametrize("program", SELECTIONS)
def test_a_selection_that_is_only_reduced_is_never_built(program, file):
    result = program(sh, file, file > 0)
    assert not any("select" in stage.operations for stage in sh.explain(result).stages)
    assert_same(result, program(np, VALUE, VALUE > 0))


def test_rows_that_a_mask_leaves_out_have_no_effect(file):
    powers = (file * 3).astype(int)
    expected = (VALUE * 3).astype(int)
    assert_same((2 ** powers[powers >= 0]).sum(), (2 ** expected[expected >= 0]).sum())
    slope = sh.grad(lambda x: sh.sqrt(x[x > 0]).sum())(file)
    assert_same(slope, np.where(VALUE > 0, 0.5 / np.sqrt(abs(VALUE)), 0))
    keep = file > 0
    assert_same((file[keep] * file[keep[::-1]]).sum(), (VALUE[VALUE > 0] * VALUE[VALUE[::-1] > 0]).sum())


def test_what_is_fused_is_never_stored(file):
    y = (file * 2 + 1) ** 2
    total = y.sum()
    assert counted(total.block_until_ready).bytes_held <= 16
    assert sh.explain(y).stages and not sh.explain(total).stages


def test_an_expensive_array_that_a_loop_uses_is_kept(file):
    y = sh.exp(file) * sh.cos(file)
    assert counted(lambda: [float((y * step).sum()) for step in range(10)]).bytes_read <= 2 * VALUE.nbytes


def test_a_slice_is_pushed_down_to_the_file(file):
    assert counted(lambda: (sh.exp(file) + 1)[10:12].block_until_ready()).bytes_read == VALUE[10:12].nbytes


def test_a_reduction_of_a_slice_moves_only_partial_results(file):
    x = file.block_until_ready()
    assert counted(lambda: float(x[20:60].sum())).bytes_moved == 16


def test_shifted_slices_exchange_only_halos(file):
    x = file.block_until_ready()
    result = x[2:] + x[:-2]
    assert [collective.kind for collective in sh.explain(result).collectives] == ["permute"]
    assert counted(result.block_until_ready).bytes_moved == 2 * VALUE[0].nbytes


def test_driver_calls_do_not_grow_with_the_blocks():
    use(2, block_bytes=80)
    few, many = (sh.arange(10 * blocks).block_until_ready() for blocks in (10, 10_000))
    assert counted(lambda: int(few.sum())).driver_calls == counted(lambda: int(many.sum())).driver_calls == 2
    assert sh.explain(many.sum()).stages[0].blocks_per_device == 5000


def test_a_petabyte_is_planned_without_touching_it():
    use(4, memory_limit="256MiB")
    x = sh.ones((1 << 27, 1 << 20))
    plan = sh.explain((x * 2).std(axis=0), x.sum())
    assert x.nbytes == 1 << 50 and plan.peak_bytes_per_device <= 256 << 20 and plan.spill_bytes_per_device == 0


def test_a_long_loop_plans_once_and_holds_a_bounded_graph():
    use(2)
    x, most = sh.zeros(8), 0
    for step in range(3000):
        x = x * 0.5 + (step + 0.25)
        if step % 1000 == 999:
            most = max(most, sum(issubclass(type(each), Node) for each in gc.get_objects()))
    planned = len(session.current()._planner._cache)
    for step in range(3000, 4000):
        x = x * 0.5 + (step + 0.25)
    assert len(session.current()._planner._cache) == planned and most < 2000
    np.testing.assert_allclose(x, np.full(8, 2 * 3998.25))


@pytest.mark.parametrize("compile_above", [0, 1 << 30])
def test_an_element_does_not_depend_on_how_it_was_fused(compile_above):
    use(2, compile_above=compile_above, block_bytes=4096)
    a, b = sh.asarray(VALUE), sh.asarray(VALUE[::-1].copy())

    def formula():
        return sh.exp(a * b + a) / 3 - b * 0.1

    stored = formula().block_until_ready()
    assert int((formula() == formula().max()).sum()) == 1
    assert bool((formula() == stored).all()) and bool((formula().T[::-1] == stored.T[::-1]).all())
    np.testing.assert_array_equal(a * b + a, VALUE * VALUE[::-1] + VALUE)


def test_a_chain_of_writes_needs_the_scratch_of_one():
    use(2, block_bytes=VALUE.nbytes)
    x, expected = sh.asarray(VALUE), VALUE.copy()
    for row in range(90):
        x[row] = expected[row] = row
        if row == 40:
            earlier, expected_earlier = x + 0, expected.copy()
    assert sh.explain(x).peak_bytes_per_device < 5 * VALUE.nbytes
    assert_same(sh.compute(x + earlier, x), [expected + expected_earlier, expected])


def test_a_slice_of_shifted_operands_is_right_across_large_blocks():
    use(2, block_bytes=1 << 20)
    value = normal(1024, 512)
    x = sh.asarray(value).block_until_ready()
    assert_same((x[3:] - x[:-3])[50:], (value[3:] - value[:-3])[50:])


def test_shifted_and_joined_operands_are_right_across_large_blocks():
    use(3, block_bytes=1 << 17)
    value = normal(401, 300)
    x = sh.asarray(value)
    assert_same(sh.roll(x, 7, axis=0) * x[::-1] + x[:300].T[:1], np.roll(value, 7, 0) * value[::-1] + value[:300, 0])
    x[1:-1, 1:-1] = x[2:, 1:-1] - x[:-2, 2:]
    value[1:-1, 1:-1] = value[2:, 1:-1] - value[:-2, 2:]
    assert_same((x, (x[:300] + x[:300].T).var(axis=0)), (value, (value[:300] + value[:300].T).var(axis=0)))
