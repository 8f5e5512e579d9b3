"""Loops and branches on the devices. `test_against_jax.py` compares their values and derivatives with JAX's."""

import functools
import types

import numpy as np
import pytest

import sharded as sh
from sharded import P
from sharded.array import node_of
from sharded.planner.control import lowering
from sharded.runtime import session
from sharded.stages.control import RepeatStage
from tests.harness import assert_same, counted, normal, use
from tests.runtime.allocations import metered
from tests.transforms.loop_programs import BIAS, H0, XS, U, W, conjugate_gradients, rnn


def python_scan(f, carry, xs):
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, sh.stack(ys)


IN_PYTHON = types.SimpleNamespace(scan=python_scan, cond=lambda pred, yes, no, x: sh.where(pred, yes(x), no(x)))


def smoothed(_, u):
    u[1:-1] = (u[2:] + u[:-2]) / 2
    return u


def smoothed_in_numpy(u, steps):
    return functools.reduce(lambda u, i: smoothed(i, u), range(steps), u.copy())


def schedules():
    return set(session.current()._planner.cached)


def test_a_body_is_traced_once_planned_once_and_run_by_one_call(form):
    traced = []

    def run(u, rate):
        return sh.fori_loop(0, 40, lambda i, u: traced.append(i) or smoothed(i, u) * rate, u).block_until_ready()

    value = normal(12, 2)
    u = sh.asarray(value).block_until_ready()
    assert_same(run(u, 0.5), smoothed_in_numpy(value, 40) * 0.5**40)
    before = schedules()
    assert counted(lambda: run(u, 0.75)).driver_calls <= 3
    assert len(traced) == 2 and schedules() == before
    assert_same(u, value)


def test_a_body_closes_over_lazy_arrays_and_files(form, tmp_path):
    np.save(tmp_path / "x.npy", value := normal(9, 4))
    stored, lazy = sh.load(tmp_path / "x.npy"), sh.arange(4.0) ** 2
    last, ys = sh.scan(lambda c, x: (c + x * lazy, stored.T @ stored @ c), sh.zeros(4), stored, reverse=True)
    carries = np.cumsum(value[::-1] * np.arange(4.0) ** 2, axis=0)
    assert_same(last, carries[-1])
    assert_same(ys, np.vstack([np.zeros(4), carries[:-1]])[::-1] @ value.T @ value)
    assert_same(sh.fori_loop(2, 9, lambda i, total: total + stored[i], sh.zeros(4)), value[2:].sum(axis=0))


def test_only_the_branch_that_is_taken_runs(form, tmp_path):
    np.save(tmp_path / "x.npy", normal(90, 4))
    stored, x = sh.load(tmp_path / "x.npy"), sh.arange(6.0).block_until_ready()

    def chosen(limit):
        return sh.cond(x.sum() > limit, lambda: x[sh.arange(6) + 1] + stored.sum(), lambda: -x)

    assert counted(lambda: assert_same(chosen(99), -np.arange(6.0))).bytes_read == 0
    with pytest.raises(IndexError, match=r"index 6 is out of bounds.*test_control_flow"):
        chosen(0).block_until_ready()
    assert_same(sh.cond(False, lambda x: x[sh.arange(6) + 1], sh.negative, x), -np.arange(6.0))


def test_a_failed_step_leaves_nothing_behind(form):
    x = sh.arange(12.0).block_until_ready()
    held = sh.stats().bytes_held
    with pytest.raises(IndexError, match="index 12 is out of bounds"):
        sh.fori_loop(0, 20, lambda i, u: smoothed(i, u) + x[i], x).block_until_ready()
    assert sh.stats().bytes_held == held
    assert_same(x, np.arange(12.0))


def test_writes_in_place_reach_no_other_value(form):
    def step(carry, i):
        x, earlier = carry
        old, y = x[i], x.at[i].set(-1.0)
        y = y.at[i - 1].add(old)
        return (y, y[::-1]), (old, earlier + 0, x.sum())

    x, earlier, expected = np.arange(6.0), np.zeros(6), []
    _, ys = sh.scan(step, (x, earlier), np.arange(6))
    for i in range(6):
        expected.append((old := x[i], earlier, x.sum()))
        x[i] = -1
        x[i - 1] += old
        earlier = x[::-1].copy()
    for ours, theirs in zip(ys, zip(*expected)):
        assert_same(ours, np.array(theirs))


def test_two_writes_to_one_carry_stay_apart(form):
    def step(i, x):
        return (x.at[0].set(i) * 2 + x.at[1].set(-i)).at[2].set(1.0)

    assert sh.fori_loop(0, 3, step, sh.ones(4)).tolist() == [7, 4, 1, 27]


def test_the_index_of_a_branch_in_a_loop_waits_for_all_devices(monkeypatch):
    monkeypatch.setattr(lowering._Forms, "serial", lambda *_: None)
    use(3)
    flag = sh.arange(6).sum() > 0
    x = sh.fori_loop(0, 2, lambda _, x: sh.cond(flag, lambda x: x + 1, lambda x: x, x), sh.zeros(6))
    _, schedule = session.current()._planner.plan([node_of(x)], exactly=True)
    (loop,) = (stage for stage in schedule.stages if isinstance(stage, RepeatStage))
    (index,) = (read for read in loop.inputs if not read.layout.shape)
    assert index.slot in schedule.leftovers and x.tolist() == [2] * 6


def test_a_body_computes_nothing_in_a_dry_run(form):
    with sh.dry_run(), pytest.raises(RuntimeError, match="dry_run"):
        sh.fori_loop(0, 3, lambda _, x: x * float(sh.ones(4).sum()), 1.0)


def test_empty_arrays_and_other_dtypes_are_carried(form):
    init = (sh.zeros((0, 3)), np.datetime64("2000-01-01"), np.array(["a", "b"]), 1j, True)
    last, ys = sh.scan(lambda c, x: ((c[0] * 2, c[1] + 1, c[2][::-1], c[3] * 1j, ~c[4]), x), init, np.zeros((3, 0)))
    assert [x.tolist() for x in last[2:]] == [["b", "a"], 1, False]
    assert last[0].shape == (0, 3) and ys.shape == (3, 0) and last[1] == np.datetime64("2000-01-04")


def test_small_arrays_wait_for_their_branch_and_an_index_is_a_python_number(stopped):
    sh.init(2, backend="local")
    x = sh.ones(4, "f4")
    assert sh.cond(x[0] > 1, lambda: x[sh.arange(1) + 9].sum(), lambda: 0.0) == 0
    assert_same(
        sh.vmap(lambda n: sh.fori_loop(0, n, lambda i, y: y + i, x[0]))(sh.arange(4)), np.array([1, 1, 2, 4], "f4")
    )


def test_unused_results_are_not_made(form):
    x = sh.arange(6.0).block_until_ready()
    last = sh.scan(lambda c, _: ((c[0] + 1, sh.sin(c[1])), sh.cos(c[0])), (x, x), length=9)[0][0]
    plan = str(sh.explain(last))
    assert "add" in plan and "sin" not in plan and "cos" not in plan


def test_a_gradient_runs_the_loop_once_each_way_and_sums_the_weights_gradients_outside():
    use(3, block_bytes=128)
    results = sh.value_and_grad(lambda w, b: rnn(sh, sh, w, U, b, sh.asarray(XS), H0), (0, 1))(W, BIAS)
    _, backward = [stage for stage in sh.explain(results[0], *results[1]).stages if stage.bodies is not None]
    assert "contraction" in str(backward.bodies or backward.operations)
    assert "reduce" not in str(backward.bodies or backward.operations)
    assert all(each.shape == H0.shape or len(each.shape) == 3 for body in backward.bodies for each in body)


def test_vjp_and_backward_can_go_through_a_loop(form):
    def power(x):
        return sh.fori_loop(0, 3, lambda _, y: y * x, x)

    y, pull_back = sh.vjp(power, H0)
    assert_same(y, H0**4)
    for scale in (1.0, 2.0):
        assert_same(pull_back(np.full(H0.shape, scale))[0], 4 * scale * H0**3)
    x = sh.asarray(H0)
    x.requires_grad = True
    power(x).sum().backward()
    assert_same(x.grad, 4 * H0**3)


def test_collectives_in_a_body(form):
    mesh = sh.Mesh(np.array(sh.devices()[:2]), ("i",))

    def local(lax, w, xs, h):
        def step(carry, x):
            h = sh.tanh(sh.ppermute(carry[0], "i", [(0, 1), (1, 0)]) @ w + x * carry[1])
            h = lax.cond(sh.axis_index("i") == 0, lambda h: h @ w, lambda h: 2 * h, h)
            return (h, sh.pmean(h.sum(), "i"), carry[2] + h), sh.psum((carry[2] * h).sum(), "i")

        (_, mean, _), sums = lax.scan(step, (h, 1.0, sh.zeros(h.shape)), xs)
        return mean + sums.sum()

    def gradients(lax):
        f, specs = functools.partial(local, lax), (P(), P(None, "i"), P("i"))
        outside = sh.grad(sh.shard_map(f, mesh, specs, P()), (0, 2))
        inside = sh.shard_map(sh.grad(f, (0, 2)), mesh, specs, (P(), P("i")))
        return [*outside(W, XS[:3], H0), *inside(W, XS[:3], H0)]

    for ours, theirs in zip(gradients(sh), sh.device_get(gradients(IN_PYTHON))):
        assert_same(ours, theirs)

    def solve(b):
        return conjugate_gradients(sh, lambda p: p * (1 + sh.axis_index("i")), lambda a, b: sh.psum(a @ b, "i"), b)

    x, count = sh.shard_map(solve, mesh, P("i"), (P("i"), P()))(np.ones(4))
    assert_same(x, np.array([1, 1, 0.5, 0.5]))
    assert count == 2
    with pytest.raises(ValueError, match="may vary"):
        sh.shard_map(lambda x: sh.fori_loop(0, 2, lambda _, c: c + x.sum(), 0.0), mesh, P("i"), P())(np.ones(4))


def test_a_carry_follows_the_placement_of_its_next_value(form):
    rows = sh.NamedSharding(sh.Mesh(np.array(sh.devices()[1:]), ("i",)), P(None, "i"))
    last, ys = sh.scan(lambda h, x: (sh.tanh(h @ W) + x,) * 2, np.zeros(H0.shape), sh.device_put(XS, rows))
    assert last.committed and last.sharding.spec == P("i") and ys.sharding == rows
    assert_same(ys, np.asarray(python_scan(lambda h, x: (np.tanh(h @ W) + x,) * 2, np.zeros(H0.shape), XS)[1]))


def test_explain_shows_the_body_and_counts_what_all_steps_move():
    use(2, block_bytes=256)
    u = sh.asarray(normal(64, 4)).block_until_ready()
    result = sh.fori_loop(0, 10, smoothed, u)
    plan = sh.explain(result)
    assert str(plan).splitlines()[1] == "  1. loop of 10 steps: on 2 devices"
    assert "divide" in plan.stages[0].bodies[0][0].operations
    assert plan.bytes_moved == counted(result.block_until_ready).bytes_moved == 10 * 2 * 4 * 8
    assert sh.explain(sh.fori_loop(0, 10, smoothed, u), cluster=sh.ClusterModel(1, 2)).seconds > 0
    assert "branch 1:" in str(sh.explain(sh.cond(u.sum() > 0, sh.sin, sh.cos, u)))
    fused = sh.explain(sh.fori_loop(0, 35, lambda _, u: u * u, u)).stages
    assert [stage.operations for stage in fused] == [("loop of 2 x 16 steps",), ("loop of 3 steps",)]


def test_each_step_draws_other_numbers(form):
    def draws(seed):
        rng = sh.random.default_rng(seed)

        def inner(_, x):
            return None, (rng.random(4), sh.random.default_rng(5).random(4))

        return sh.device_get(sh.scan(lambda *_: sh.scan(inner, None, length=3), None, length=3)[1])

    (numbers, seeded), (again, _) = draws(0), draws(0)
    assert len(np.unique([numbers, draws(1)[0]])) == 72 and (numbers == again).all()
    assert len(np.unique(sh.device_get(sh.scan(lambda *_: (None, sh.random.rand()), None, length=3)[1]))) == 3
    assert (seeded == np.asarray(sh.random.default_rng(5).random(4))).all()


def test_draws_in_a_loop_are_independent_and_are_those_that_its_gradient_sees():
    use(3)
    rng = sh.random.default_rng(0)
    steps = np.asarray(sh.scan(lambda *_: (None, rng.normal(size=50)), None, length=200)[1])
    assert abs(steps.std() - 1) < 0.03 and abs((steps[1:] * steps[:-1]).mean()) < 0.04
    value, slope = sh.value_and_grad(lambda x: sh.fori_loop(0, 5, lambda _, y: y * rng.random(), x))(1.0)
    assert_same(value, np.asarray(slope))


def test_a_replayed_function_runs_its_loop_with_new_arguments_and_draws(form):
    rng = sh.random.default_rng(0)
    walk = sh.jit(lambda x, size: sh.fori_loop(0, 3, lambda _, x: x + size * rng.random(4), x), replay=True)
    assert len(np.unique([np.asarray(walk(sh.zeros(4), 1.0)) for _ in range(3)])) == 12
    assert_same(walk(sh.ones(4), 0.0), np.ones(4))


@pytest.mark.parametrize(("steps", "block_bytes"), [(100_000, 1 << 20), (1500, 64)])
def test_a_long_loop_stays_in_constant_memory(stopped, steps, block_bytes):
    sh.init(2, backend="local", split_above=0, block_bytes=block_bytes)
    total = sh.fori_loop(0, steps, lambda i, x: x[::-1] + i, sh.zeros(16))
    assert_same(total, np.full(16, steps * (steps - 1) / 2))
    assert sh.stats().peak_bytes_per_device < 64 << 10 and sh.stats().bytes_held == total.nbytes


@pytest.mark.parametrize(("steps", "rows"), [(3, 1 << 19), (256, 1 << 12)])
def test_carries_stacks_and_residuals_spill(stopped, tmp_path, steps, rows):
    sh.init(2, backend="local", memory_limit=(limit := 2 << 20), spill_dir=tmp_path, split_above=1 << 14)
    xs = sh.asarray(value := normal(steps, rows) / 10 + 1)

    def gradient():
        return sh.grad(lambda xs: sh.scan(lambda c, x: (c * x, None), sh.ones(rows), xs)[0].sum())(xs)

    np.testing.assert_allclose(gradient(), value.prod(axis=0) / value)
    assert sh.stats().bytes_spilled > 0 and sh.stats().peak_bytes_per_device <= limit
    result = gradient()
    assert sh.explain(result).spill_bytes_per_device > 0
    with metered() as meter:
        result.block_until_ready()
    assert meter.peak <= limit


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: sh.fori_loop(0, 2, lambda _, c: c[1:], x),
            TypeError,
            r"in as float64\[4\] and comes out as float64\[3\]",
        ),
        (lambda x: sh.fori_loop(0, 2, lambda _, c: (c[0], c[1] > 0), (x, x)), TypeError, r"leaf 1 .* as bool\[4\]"),
        (lambda x: sh.fori_loop(0, 2, lambda _, c: c + x, 0.0), TypeError, r"in as float64\[\] and comes out"),
        (lambda x: sh.while_loop(lambda c: False, lambda c: [c], x), TypeError, r"one is \* and the other \[\*\]"),
        (lambda x: sh.while_loop(lambda c: c > 0, sh.sin, x), TypeError, r"must be a boolean scalar, not bool\[4\]"),
        (lambda x: sh.fori_loop(0, 2, lambda i, c: c if i else -c, x), TypeError, "not concrete.*sh.cond"),
        (lambda x: sh.fori_loop(0, 2, lambda i, c: c + x[i : i + 1], x), TypeError, "dynamic_slice"),
        (lambda x: sh.fori_loop(0, 3, lambda i, _: x[1:].fill(i), None), TypeError, "closes over"),
        (lambda x: sh.fori_loop(0, 2.5, max, x), TypeError, "must be an integer scalar"),
        (lambda x: sh.scan(lambda c, row: c + row, 0.0, x), TypeError, r"a pair \(carry, y\)"),
        (lambda x: sh.scan(max, 0.0, (x, x[1:])), ValueError, r"\[4, 3\]"),
        (lambda x: sh.scan(max, 0.0), ValueError, "or a length"),
        (lambda x: sh.scan(max, 0.0, x[0]), ValueError, "has a scalar"),
        (lambda x: sh.scan(x, 0.0, x), TypeError, "needs a function"),
        (lambda x: sh.cond(True, sh.sin, sh.sum, x), TypeError, r"float64\[\] and float64\[4\]"),
        (lambda x: sh.cond(True, sh.sin, lambda x: (x,), x), TypeError, "same tuples"),
        (lambda x: sh.cond(x > 0, sh.sin, sh.cos, x), TypeError, "predicate of cond must be"),
        (lambda x: sh.switch(0, [], x), ValueError, "at least one"),
        (sh.grad(lambda x: sh.while_loop(lambda c: c.sum() < 9, sh.exp, x).sum()), ValueError, "use sh.scan"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    use(3)
    with pytest.raises(error, match=message):
        call(sh.arange(4.0))
